//! Shares the work of a reduction among threads, blocks and launches.

use stream_executor_sdk::ops::{Gemm, Map, Reduction, ReductionMode};
use stream_executor_sdk::{DType, Layout, Result, coalesce};

use super::source::THREADS;
use super::{Consumer, Neighbours, Planner, Source};
use crate::pipeline::Tensor;

/// A few times as many blocks as a large GPU runs at once.
const ENOUGH_BLOCKS: usize = 4096;
/// About as many blocks as a large GPU has compute units.
const FEW_BLOCKS: usize = 128;
/// The reads that a thread should have, to keep several in flight.
const READS_PER_THREAD: usize = 8;

/// One launch of the kernel.
struct Launch<'a> {
    mode: ReductionMode,
    x: &'a Tensor,
    /// For the second launch of an `argmax` or `argmin`, where each value of `x` was found.
    found: Option<&'a Tensor>,
    kept: &'a Layout,
    reduced: &'a Layout,
    /// What each element is multiplied by before it is reduced.
    factor: Option<Factor<'a>>,
    /// The map that computes `x`.
    before: Option<&'a Map>,
}

/// The second factor of a dot product, with its kept and its reduced axes.
#[derive(Clone, Copy)]
struct Factor<'a> {
    tensor: &'a Tensor,
    kept: &'a Layout,
    reduced: &'a Layout,
}

/// Where a launch of the kernel writes.
struct Outputs<'a> {
    values: Option<&'a Tensor>,
    /// For an `argmax` or `argmin`, where each value was found.
    positions: Option<&'a Tensor>,
    /// The map that takes the values.
    after: Option<Consumer<'a>>,
}

/// The innermost loop over a layout.
struct InnerLoop {
    size: usize,
    stride: usize,
}

impl InnerLoop {
    fn of(layout: &Layout) -> Self {
        match coalesce(&layout.shape, &[&layout.strides]).pop() {
            Some(axis) => Self { size: axis.size, stride: axis.strides[0] },
            None => Self { size: 1, stride: 0 },
        }
    }
}

impl Launch<'_> {
    /// The kernel's source, still without its outputs, and the number of parts to split each
    /// reduction into so that the GPU is busy.
    fn source(&self) -> Result<(Source, usize)> {
        let Self { mode, x, found, kept, reduced, factor, before } = *self;
        let outputs = InnerLoop::of(kept);
        let inputs = InnerLoop::of(reduced);
        // Whether neighbours in memory belong to different outputs.
        let is_across = outputs.size > 1 && (outputs.stride < inputs.stride || inputs.size == 1);
        let in_order = |tensor: &Tensor, [kept, reduced]: [&Layout; 2]| {
            let [slow, fast] = if is_across { [reduced, kept] } else { [kept, reduced] };
            let (shape, strides): (Vec<_>, Vec<_>) = slow.axes().chain(fast.axes()).unzip();
            tensor.view(Layout::strided(tensor.dtype, shape, strides).at(tensor.offset))
        };

        let mut source = Source::new("reduce", include_str!("reduce.cu"), x.dtype.arithmetic());
        let own = [kept, reduced];
        let factor = factor.map(|factor| in_order(factor.tensor, [factor.kept, factor.reduced]));
        let period = if is_across { kept.len() } else { reduced.len() };
        let ordered = in_order(x, own);
        let lanes = source.runs(period, &[("x", Some(&ordered)), ("factor", factor.as_ref())]);
        source.include_before(before, &ordered, lanes)?;
        // A team of threads reduces each slot, which is one output or `lanes` neighbouring ones.
        let slots = if is_across { kept.len() / lanes } else { kept.len() };
        let steps = if is_across { reduced.len() } else { reduced.len() / lanes };
        let mut max_team = THREADS;
        if is_across {
            // A product is not split into parts, so only narrow blocks give it many.
            let max_slots_in_block =
                if factor.is_some() { (slots / 128).next_power_of_two().clamp(4, 32) } else { 32 };
            max_team /= slots.next_power_of_two().min(max_slots_in_block);
        }
        // With few outputs, a team is as large as it can be, however little is left for each thread
        // to read.
        let reads = if slots < ENOUGH_BLOCKS { 1 } else { READS_PER_THREAD };
        let team = steps.div_ceil(reads).next_power_of_two().min(max_team);
        source.blocks = slots.div_ceil(THREADS / team);
        if is_across {
            let position_bytes = if mode.is_position() { DType::I64.size() } else { 0 };
            source.declared_shared_bytes =
                THREADS * lanes * (x.dtype.arithmetic().size() + position_bytes);
        }
        let (combine, identity) = match mode {
            ReductionMode::Sum | ReductionMode::Mean => ("plus", "0"),
            ReductionMode::Product => ("times", "1"),
            ReductionMode::Max | ReductionMode::Argmax => ("larger", "lowest<Real>()"),
            ReductionMode::Min | ReductionMode::Argmin => ("smaller", "highest<Real>()"),
        };
        source
            .sizes(&[("OUTPUTS", kept.len()), ("INPUTS", reduced.len()), ("TEAM", team)])
            .flag("ACROSS_OUTPUTS", is_across)
            .flag("IS_SUM", matches!(mode, ReductionMode::Sum | ReductionMode::Mean))
            .flag("FINDS_POSITION", mode.is_position())
            .define("COMBINE", combine)
            .define("IDENTITY", identity);
        source.tensor("found", found.map(|found| in_order(found, own)).as_ref());
        let parts = (ENOUGH_BLOCKS / source.blocks).min(steps / (2 * READS_PER_THREAD * team));
        // Once there is a second launch, a few blocks would only wait for one read after another.
        let quick_parts = (FEW_BLOCKS / source.blocks).min(steps / (2 * team));
        Ok((source, if parts > 1 { parts.max(quick_parts) } else { 1 }))
    }
}

impl Planner<'_> {
    pub fn reduce(&mut self, op: &Reduction, maps: Neighbours<'_>) -> Result<()> {
        let x = Tensor::from(&op.x);
        let out = Tensor::from(&op.out);
        let finds_position = op.mode.is_position();
        let whole = Launch {
            mode: op.mode,
            x: &x,
            found: None,
            kept: &op.kept,
            reduced: &op.reduced,
            factor: None,
            before: maps.before,
        };
        let (mut source, parts) = whole.source()?;
        if parts > 1 {
            let partial = self.pipeline.scratch(x.dtype.arithmetic(), [out.len(), parts]);
            let found =
                finds_position.then(|| self.pipeline.scratch(DType::I64, [out.len(), parts]));
            self.finish_reduction(
                source,
                parts,
                1,
                Outputs { values: Some(&partial), positions: found.as_ref(), after: None },
            )?;
            let kept = &Layout::strided(x.dtype, [out.len()], [parts]);
            let reduced = &Layout::dense(x.dtype, [parts]);
            let of_parts =
                Launch { x: &partial, found: found.as_ref(), kept, reduced, before: None, ..whole };
            (source, _) = of_parts.source()?;
        }
        let divisor = if op.mode == ReductionMode::Mean { op.reduced.len() } else { 1 };
        let results = if finds_position {
            Outputs { values: None, positions: Some(&out), after: None }
        } else {
            Outputs { values: Some(&out), positions: None, after: maps.after }
        };
        self.finish_reduction(source, 1, divisor, results)
    }

    /// Launches a real `gemm` with its epilogue, as one dot product for each result.
    pub fn dots(&mut self, op: &Gemm, epilogue: Option<&Map>) -> Result<()> {
        let a = Tensor::from(&op.a);
        let b = Tensor::from(&op.b);
        let out = Tensor::from(&op.out);
        let rank = op.batch().len();
        // A factor's kept and reduced axes. The kept ones have the shape of the result, with a
        // stride of 0 along the axis that this factor lacks.
        let axes = |of: &Tensor, depth: usize| {
            let mut strides = of.strides.clone();
            let step = std::mem::take(&mut strides[depth]);
            [
                Layout::strided(of.dtype, out.shape.clone(), strides),
                Layout::strided(of.dtype, [op.k], [step]),
            ]
        };
        let [a_kept, a_reduced] = &axes(&a, rank + 1);
        let [kept, reduced] = &axes(&b, rank);
        let factor = Some(Factor { tensor: &a, kept: a_kept, reduced: a_reduced });
        let (mut source, _) = Launch {
            mode: ReductionMode::Sum,
            x: &b,
            found: None,
            kept,
            reduced,
            factor,
            before: None,
        }
        .source()?;
        let spread =
            |operand: &Option<_>| operand.as_ref().map(|it| Tensor::from(it).broadcast(&out.shape));
        source
            .real("ALPHA", op.alpha)
            .real("BETA", op.beta)
            .activation(op.activation, out.dtype)?
            .tensor("addend", spread(&op.c).as_ref())
            .tensor("bias", spread(&op.bias).as_ref());
        let after = epilogue.map(|map| Consumer { map, input: 0 });
        self.finish_reduction(source, 1, 1, Outputs { values: Some(&out), positions: None, after })
    }

    fn finish_reduction(
        &mut self,
        mut source: Source,
        parts: usize,
        divisor: usize,
        Outputs { values, positions, after }: Outputs<'_>,
    ) -> Result<()> {
        source.blocks *= parts;
        source.sizes(&[("PARTS", parts)]).real("DIVISOR", divisor as f64);
        source.tensor("values", values).tensor("positions", positions).include_after(after, 1)?;
        self.launch(source)
    }
}
