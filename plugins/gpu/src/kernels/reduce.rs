//! Shares the work of a reduction among threads, blocks and launches.

use stream_executor_sdk::ops::{Gemm, Reduce, ReduceMode};
use stream_executor_sdk::{DType, Layout, Result, coalesce};

use super::prelude::float_arithmetic;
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
    /// What each element is first multiplied by, with its kept and its reduced axes.
    factor: Option<(&'a Tensor, [&'a Layout; 2])>,
}

/// The length and the stride of the innermost loop over a layout.
fn inner(layout: &Layout) -> (usize, usize) {
    coalesce(&layout.shape, &[&layout.strides])
        .pop()
        .map_or((1, 0), |axis| (axis.size, axis.strides[0]))
}

impl Reduction<'_> {
    /// The kernel, yet without its results, and the number of parts that would keep a GPU busy.
    fn source(&self) -> Result<(Source, usize)> {
        let Self { mode, x, found, kept, reduced, factor } = *self;
        let ((outputs, between_outputs), (inputs, between_inputs)) = (inner(kept), inner(reduced));
        let is_across = outputs > 1 && (between_outputs < between_inputs || inputs == 1);
        let in_order = |tensor: &Tensor, [kept, reduced]: [&Layout; 2]| {
            let [slow, fast] = if is_across { [reduced, kept] } else { [kept, reduced] };
            let (shape, strides): (Vec<_>, Vec<_>) = slow.axes().chain(fast.axes()).unzip();
            tensor.view(Layout::strided(tensor.dtype, shape, strides).at(tensor.offset))
        };

        let mut source =
            Source::new("reduce", include_str!("reduce.cu"), float_arithmetic(x.dtype)?);
        let (own, factor) = ([kept, reduced], factor.map(|(tensor, axes)| in_order(tensor, axes)));
        let period = if is_across { kept.len() } else { reduced.len() };
        let lanes =
            source.runs(period, &[("x", Some(&in_order(x, own))), ("factor", factor.as_ref())]);
        let (slots, steps, most) = match is_across {
            true => {
                let slots = kept.len() / lanes;
                // A product is not split into parts, so it needs narrow blocks to have many.
                let widest = if factor.is_some() {
                    (slots / 128).next_power_of_two().clamp(4, 32)
                } else {
                    32
                };
                (slots, reduced.len(), THREADS / slots.next_power_of_two().min(widest))
            }
            false => (kept.len(), reduced.len() / lanes, THREADS),
        };
        // Few outputs need every thread, whatever is left for each to read.
        let reads = if slots < ENOUGH_BLOCKS { 1 } else { READS };
        let team = steps.div_ceil(reads).next_power_of_two().min(most);
        source.blocks = slots.div_ceil(THREADS / team);
        // With none of these flags, the kernel keeps the largest value.
        let mode_flag = match mode {
            ReduceMode::Sum | ReduceMode::Mean => Some("IS_SUM"),
            ReduceMode::Min => Some("IS_MIN"),
            ReduceMode::Argmax => Some("IS_ARGMAX"),
            ReduceMode::Max => None,
        };
        source
            .sizes(&[("OUTPUTS", kept.len()), ("INPUTS", reduced.len()), ("TEAM", team)])
            .flag("ACROSS_OUTPUTS", is_across);
        for flag in ["IS_SUM", "IS_MIN", "IS_ARGMAX"] {
            source.flag(flag, mode_flag == Some(flag));
        }
        source.tensor("found", found.map(|found| in_order(found, own)).as_ref());
        let parts = (ENOUGH_BLOCKS / source.blocks).min(steps / (2 * READS * team));
        Ok((source, parts.max(1)))
    }
}

impl Planner<'_> {
    pub fn reduce(&mut self, op: &Reduce) -> Result<()> {
        let (x, out, is_argmax) =
            (Tensor::from(&op.x), Tensor::from(&op.out), op.mode == ReduceMode::Argmax);
        let whole = Reduction {
            mode: op.mode,
            x: &x,
            found: None,
            kept: &op.kept,
            reduced: &op.reduced,
            factor: None,
        };
        let (mut source, parts) = whole.source()?;
        if parts > 1 {
            let partial = self.pipeline.scratch(x.dtype.accumulator(), [out.len(), parts]);
            let found = is_argmax.then(|| self.pipeline.scratch(DType::I64, [out.len(), parts]));
            self.finish_reduction(source, parts, 1, [Some(&partial), found.as_ref()])?;
            let (kept, reduced) =
                (&Layout::strided(x.dtype, [out.len()], [parts]), &Layout::dense(x.dtype, [parts]));
            source = Reduction { x: &partial, found: found.as_ref(), kept, reduced, ..whole }
                .source()?
                .0;
        }
        let divisor = if op.mode == ReduceMode::Mean { op.reduced.len() } else { 1 };
        let results = if is_argmax { [None, Some(&out)] } else { [Some(&out), None] };
        self.finish_reduction(source, 1, divisor, results)
    }

    /// A whole real `gemm`, as one dot product for each result.
    pub fn dots(&mut self, op: &Gemm) -> Result<()> {
        let (a, b, out, rank) =
            (Tensor::from(&op.a), Tensor::from(&op.b), Tensor::from(&op.out), op.batch().len());
        // A factor's strides along the results, with none along the axis that it lacks, and along k.
        let axes = |of: &Tensor, depth: usize| {
            let mut strides = of.strides.clone();
            let step = std::mem::take(&mut strides[depth]);
            [
                Layout::strided(of.dtype, out.shape.clone(), strides),
                Layout::strided(of.dtype, [op.k], [step]),
            ]
        };
        let (of_a, [kept, reduced]) = (axes(&a, rank + 1), &axes(&b, rank));
        let factor = Some((&a, of_a.each_ref()));
        let (mut source, _) =
            Reduction { mode: ReduceMode::Sum, x: &b, found: None, kept, reduced, factor }
                .source()?;
        let spread =
            |operand: &Option<_>| operand.as_ref().map(|it| Tensor::from(it).broadcast(&out.shape));
        source
            .real("ALPHA", op.alpha)
            .real("BETA", op.beta)
            .activation(op.activation)?
            .tensor("addend", spread(&op.c).as_ref())
            .tensor("bias", spread(&op.bias).as_ref());
        self.finish_reduction(source, 1, 1, [Some(&out), None])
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
