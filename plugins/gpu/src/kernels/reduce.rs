//! Shares the work of a reduction among threads, blocks and launches.

use stream_executor_sdk::ops::{Reduce, ReduceMode};
use stream_executor_sdk::{DType, Layout, Result, coalesce};

use super::source::THREADS;
use super::{Planner, Source};
use crate::pipeline::Tensor;

/// A few times as many blocks as a large GPU runs at once.
const ENOUGH_BLOCKS: usize = 4096;
/// The reads that a thread should have, to keep several in flight.
const READS: usize = 8;

/// One launch of the kernel.
struct Reduction<'a> {
    mode: ReduceMode,
    x: &'a Tensor,
    /// For the second launch of an `argmax`, where each value of `x` was found.
    found: Option<&'a Tensor>,
    kept: &'a Layout,
    reduced: &'a Layout,
}

/// The length and the stride of the innermost loop over a layout.
fn inner(layout: &Layout) -> (usize, usize) {
    coalesce(&layout.shape, &[&layout.strides])
        .pop()
        .map_or((1, 0), |axis| (axis.size, axis.strides[0]))
}

impl Reduction<'_> {
    /// The kernel, yet without its results, and the number of parts that would keep a GPU busy.
    fn source(&self) -> (Source, usize) {
        let Self { mode, x, found, kept, reduced } = *self;
        let ((outputs, between_outputs), (inputs, between_inputs)) = (inner(kept), inner(reduced));
        let is_across = outputs > 1 && (between_outputs < between_inputs || inputs == 1);
        let [slow, fast] = if is_across { [reduced, kept] } else { [kept, reduced] };
        let in_order = |tensor: &Tensor| {
            let (shape, strides): (Vec<_>, Vec<_>) = slow.axes().chain(fast.axes()).unzip();
            tensor.view(Layout::strided(tensor.dtype, shape, strides).at(tensor.offset))
        };

        let mut source = Source::new("reduce", include_str!("reduce.cu"), x.dtype.accumulator());
        let lanes = source.runs(fast.len(), &[("x", Some(&in_order(x)))]);
        let (slots, steps, most) = match is_across {
            true => {
                let slots = kept.len() / lanes;
                (slots, reduced.len(), THREADS / slots.next_power_of_two().min(32))
            }
            false => (kept.len(), reduced.len() / lanes, THREADS),
        };
        // Few outputs need every thread, whatever is left for each to read.
        let reads = if slots < ENOUGH_BLOCKS { 1 } else { READS };
        let team = steps.div_ceil(reads).next_power_of_two().min(most);
        source.blocks = slots.div_ceil(THREADS / team);
        source
            .sizes(&[("OUTPUTS", kept.len()), ("INPUTS", reduced.len()), ("TEAM", team)])
            .flag("ACROSS_OUTPUTS", is_across)
            .flag("IS_SUM", matches!(mode, ReduceMode::Sum | ReduceMode::Mean))
            .flag("IS_MIN", mode == ReduceMode::Min)
            .flag("IS_ARGMAX", mode == ReduceMode::Argmax)
            .tensor("found", found.map(in_order).as_ref());
        let parts = (ENOUGH_BLOCKS / source.blocks).min(steps / (2 * READS * team));
        (source, parts.max(1))
    }
}

impl Planner<'_> {
    pub fn reduce(&mut self, op: &Reduce) -> Result<()> {
        let (x, out, is_argmax) =
            (Tensor::from(&op.x), Tensor::from(&op.out), op.mode == ReduceMode::Argmax);
        let whole =
            Reduction { mode: op.mode, x: &x, found: None, kept: &op.kept, reduced: &op.reduced };
        let (mut source, parts) = whole.source();
        if parts > 1 {
            let partial = self.pipeline.scratch(x.dtype.accumulator(), [out.len(), parts]);
            let found = is_argmax.then(|| self.pipeline.scratch(DType::I64, [out.len(), parts]));
            self.finish_reduction(source, parts, 1, [Some(&partial), found.as_ref()])?;
            let (kept, reduced) =
                (&Layout::strided(x.dtype, [out.len()], [parts]), &Layout::dense(x.dtype, [parts]));
            source =
                Reduction { x: &partial, found: found.as_ref(), kept, reduced, ..whole }.source().0;
        }
        let divisor = if op.mode == ReduceMode::Mean { op.reduced.len() } else { 1 };
        let results = if is_argmax { [None, Some(&out)] } else { [Some(&out), None] };
        self.finish_reduction(source, 1, divisor, results)
    }

    fn finish_reduction(
        &mut self,
        mut source: Source,
        parts: usize,
        divisor: usize,
        [values, positions]: [Option<&Tensor>; 2],
    ) -> Result<()> {
        source.blocks *= parts;
        source.sizes(&[("PARTS", parts)]).real("DIVISOR", divisor as f64);
        self.launch(source.tensor("values", values).tensor("positions", positions))
    }
}
