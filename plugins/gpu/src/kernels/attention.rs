//! Untiled attention, and what it shares with the tiled kernel.

use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{DType, Result};

use super::generate::optional;
use super::prelude::f32_arithmetic;
use super::{Planner, Source};
use crate::pipeline::Tensor;

const UNTILED: &str = concat!(include_str!("scores.cu"), include_str!("attention.cu"));

/// The rows of one group of heads: one for each head of each query.
pub(super) fn rows_of_group(op: &Attention) -> usize {
    op.queries * (op.heads / op.groups)
}

impl Source {
    /// Defines the sizes of `op`, and specializes `scores.cu`. The kernel serves any batch and any
    /// lengths of its sequences.
    pub(super) fn attention(&mut self, op: &Attention) -> &mut Self {
        for (name, operand) in [("q", &op.q), ("k", &op.k), ("v", &op.v), ("out", &op.out)] {
            self.varying_indices(name, operand, 1);
        }
        if let Some(mask) = &op.mask {
            self.varying_indices("mask", mask, 3);
        }
        self.pointer("mask", optional(&op.mask).as_ref())
            .tensor("lengths", optional(&op.lengths).as_ref())
            .argument("BATCH", op.batch)
            .argument("QUERIES", op.queries)
            .argument("KEYS", op.keys)
            .sizes(&[("HEADS", op.heads), ("GROUPS", op.groups)])
            .sizes(&[("DEPTH", op.depth), ("WIDTH", op.width)])
            .sizes(&[("WINDOW", op.window.unwrap_or(0))])
            .flag("IS_CAUSAL", op.causal)
            .flag("MASK_IS_BOOL", op.mask.as_ref().is_some_and(|mask| mask.dtype == DType::Bool))
            .real("MAX_HIDING_BIAS", Attention::MAX_HIDING_BIAS.into())
            .real("SOFTCAP", op.softcap.unwrap_or(0.0))
            .real("SCALE", op.scale)
    }
}

impl Planner<'_> {
    /// Launches untiled attention. With `shorter_than`, it computes only the sequences that have
    /// fewer keys than that.
    pub fn attention(&mut self, op: &Attention, shorter_than: Option<usize>) -> Result<()> {
        let [q, k, v, out] = [&op.q, &op.k, &op.v, &op.out].map(Tensor::from);
        let mut source = Source::new("attention", UNTILED, f32_arithmetic(q.dtype)?);
        source.threads = 128;
        let tile = op.queries.next_power_of_two().min(8);
        let columns = op.width.next_power_of_two().min(source.threads);
        source.blocks =
            op.batch * op.heads * op.queries.div_ceil(tile) * op.width.div_ceil(columns);
        if shorter_than.is_some() {
            // Most often there is no such sequence, and each block only finds that out.
            source.blocks = source.blocks.min(8 * self.gpu().compute_units);
        }
        source.runs(op.depth, &[("q", Some(&q)), ("k", Some(&k))]);
        source
            .pointer("v", Some(&v))
            .pointer("out", Some(&out))
            .attention(op)
            .argument("SHORTER_THAN", shorter_than.unwrap_or(op.keys + 1))
            .sizes(&[("COLUMNS", columns)])
            .define("TILE", tile);
        self.launch(source)
    }
}
