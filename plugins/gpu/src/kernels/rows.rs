//! Specializes `rows.cu` to a `norm` or a `softmax`.

use stream_executor_sdk::ops::{Norm, NormMode, Softmax};
use stream_executor_sdk::{Operand, Result};

use super::generate::optional;
use super::prelude::float_arithmetic;
use super::source::THREADS;
use super::{Neighbours, Planner, Source};
use crate::pipeline::Tensor;

/// A kernel that is yet to be told how its threads share the rows.
struct Rows {
    source: Source,
    rows: usize,
    width: usize,
    /// The elements that a thread takes at once.
    lanes: usize,
}

impl Rows {
    fn of_norm(op: &Norm, maps: Neighbours<'_>) -> Result<Self> {
        let mut source =
            Source::new("norm", include_str!("rows.cu"), float_arithmetic(op.x.dtype)?);
        let is_layer = match op.mode {
            NormMode::Layer => true,
            NormMode::Rms => false,
        };
        source.flag("IS_SOFTMAX", false).flag("IS_LAYER", is_layer).real("EPSILON", op.epsilon);
        let others = [
            ("residual", &op.residual),
            ("sum", &op.sum),
            ("scale", &op.scale),
            ("bias", &op.bias),
        ];
        Self::new(source, [&op.x, &op.out], &others, maps)
    }

    fn new(
        mut source: Source,
        [x, out]: [&Operand; 2],
        others: &[(&str, &Option<Operand>)],
        maps: Neighbours<'_>,
    ) -> Result<Self> {
        let x = Tensor::from(x);
        let out = Tensor::from(out);
        let width = x.shape[x.rank() - 1];
        let mut broadcast = Vec::new();
        for &(name, operand) in others {
            broadcast.push((name, optional(operand).map(|tensor| tensor.broadcast(&x.shape))));
        }
        let mut tensors: Vec<_> =
            broadcast.iter().map(|(name, tensor)| (*name, tensor.as_ref())).collect();
        tensors.extend([("x", Some(&x)), ("out", Some(&out))]);
        let lanes = source.runs(width, &tensors);
        source.include_before(maps.before, &x, lanes)?.include_after(maps.after, lanes)?;
        Ok(Self { source, rows: x.len() / width, width, lanes })
    }

    /// The source, with at most `max_team` threads for a row.
    fn shared_among(mut self, max_team: usize, is_prologue: bool) -> Source {
        // With many rows, each thread takes four pieces of `lanes` elements. With few, each takes
        // one, so that enough threads are busy.
        let pieces = self.width / self.lanes;
        let wanted = pieces.div_ceil(if self.rows < 1024 { 1 } else { 4 }).next_power_of_two();
        let team = wanted.min(max_team);
        self.source.blocks = self.rows.div_ceil(self.source.threads / team);
        self.source.argument("ROWS", self.rows).flag("IS_PROLOGUE", is_prologue);
        self.source.sizes(&[("WIDTH", self.width), ("TEAM", team)]);
        self.source
    }

    fn into_kernel(mut self) -> Source {
        let threads = if self.width > 32 * THREADS { 2 * THREADS } else { THREADS };
        self.source.threads = threads;
        self.shared_among(threads, false)
    }
}

impl Source {
    /// A norm of a few rows, as a part that each block of another kernel runs whole.
    pub(super) fn norm_prologue(op: &Norm) -> Result<Self> {
        let rows = Rows::of_norm(op, Neighbours::default())?;
        let max_team = (THREADS / rows.rows.next_power_of_two()).max(1);
        Ok(rows.shared_among(max_team, true))
    }
}

impl Planner<'_> {
    pub fn norm(&mut self, op: &Norm, maps: Neighbours<'_>) -> Result<()> {
        self.launch(Rows::of_norm(op, maps)?.into_kernel())
    }

    pub fn softmax(&mut self, op: &Softmax, maps: Neighbours<'_>) -> Result<()> {
        let mut source =
            Source::new("softmax", include_str!("rows.cu"), float_arithmetic(op.x.dtype)?);
        source.flag("IS_SOFTMAX", true).flag("IS_LOG", op.log);
        self.launch(Rows::new(source, [&op.x, &op.out], &[], maps)?.into_kernel())
    }
}
