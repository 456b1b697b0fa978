//! `sort`, as a merge sort of positions in which each element finds its own place.

use stream_executor_sdk::ops::Sort;
use stream_executor_sdk::{DType, Result};

use super::generate::optional;
use super::{Planner, Source};
use crate::pipeline::Tensor;

/// The length of the runs that the first launch sorts, by comparing every pair.
const FIRST_RUN: usize = 128;

impl Planner<'_> {
    pub fn sort(&mut self, op: &Sort) -> Result<()> {
        let x = Tensor::from(&op.x);
        let out = Tensor::from(&op.out);
        let indices = optional(&op.indices);
        let dtype = if op.length > 1 << 31 { DType::I64 } else { DType::I32 };
        let shape = [if op.length > FIRST_RUN { x.len() } else { 0 }];
        let positions = [(); 2].map(|()| self.pipeline.scratch(dtype, shape));

        // Each launch leaves sorted runs of twice the length, until one covers a row.
        for level in 0.. {
            let run = FIRST_RUN << level;
            let is_last = run >= op.length;
            let mut source = Source::new("sort", include_str!("sort.cu"), x.dtype.arithmetic());
            source
                .items(x.len())
                .tensor("x", &x)
                .pointer("halves", (level > 0).then_some(&positions[(level + 1) % 2]))
                .pointer("merged", (!is_last).then_some(&positions[level % 2]))
                .tensor("out", is_last.then_some(&out))
                .tensor("indices", indices.as_ref().filter(|_| is_last))
                .argument("COUNT", x.len())
                .argument("LENGTH", op.length)
                .argument("KEPT", op.kept)
                .argument("RUN", run)
                .flag("IS_DESCENDING", op.descending);
            self.launch(source)?;
            if is_last {
                break;
            }
        }
        Ok(())
    }
}
