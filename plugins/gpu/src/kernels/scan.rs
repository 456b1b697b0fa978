//! `scan`, as a tree: a row is cut into chunks, whose totals are scanned in the same way.

use stream_executor_sdk::Result;
use stream_executor_sdk::ops::{Scan, ScanMode};

use super::{Planner, Source};
use crate::pipeline::Tensor;

/// The elements that one thread accumulates.
const CHUNK: usize = 64;

/// One level of the tree.
#[derive(Clone, Copy)]
struct Level<'a> {
    x: &'a Tensor,
    mode: ScanMode,
    reverse: bool,
    exclusive: bool,
}

impl Level<'_> {
    fn length(&self) -> usize {
        self.x.shape[self.x.rank() - 1]
    }

    fn source(&self) -> Source {
        let rows = self.x.len() / self.length();
        let mut source = Source::new("scan", include_str!("scan.cu"), self.x.dtype.arithmetic());
        source
            .items(rows * self.length().div_ceil(CHUNK))
            .tensor("x", self.x)
            .argument("ROWS", rows)
            .argument("LENGTH", self.length())
            .sizes(&[("CHUNK", CHUNK)])
            .flag("IS_SUM", self.mode == ScanMode::Sum)
            .flag("IS_REVERSE", self.reverse)
            .flag("IS_EXCLUSIVE", self.exclusive);
        source
    }
}

impl Planner<'_> {
    pub fn scan(&mut self, op: &Scan) -> Result<()> {
        let Scan { mode, reverse, exclusive, .. } = *op;
        let x = &Tensor::from(&op.x);
        self.scan_level(Level { x, mode, reverse, exclusive }, &Tensor::from(&op.out))
    }

    fn scan_level(&mut self, level: Level<'_>, out: &Tensor) -> Result<()> {
        let mut carries = None;
        if level.length() > CHUNK {
            let shape = [level.x.len() / level.length(), level.length().div_ceil(CHUNK)];
            let totals = self.pipeline.scratch(level.x.dtype.arithmetic(), shape);
            let before = self.pipeline.scratch(totals.dtype, shape);
            let mut source = level.source();
            source.tensor("totals", &totals).tensor("carries", None).tensor("out", None);
            self.launch(source)?;
            self.scan_level(
                Level { x: &totals, reverse: false, exclusive: true, ..level },
                &before,
            )?;
            carries = Some(before);
        }
        let mut source = level.source();
        source.tensor("totals", None).tensor("carries", carries.as_ref()).tensor("out", out);
        self.launch(source)
    }
}
