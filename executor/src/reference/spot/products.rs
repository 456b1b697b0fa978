//! The spots of a `gemm` or a convolution.

use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::{Activation, Conv, ConvPass, Gemm, Op, Precision};

use super::{MAX_SPOTS, MAX_TERMS, MIN_SPOTS, Patterns, SpotCheck, offset, random_index};
use crate::reference::activate;
use crate::reference::array::Array;
use crate::reference::compare::Tolerance;
use crate::{DType, Descriptor};

/// The offsets in the two factors of each term, as a sum over each of several loops.
type Loops = Vec<Vec<[usize; 2]>>;
/// Gives them for the result at an index.
type LoopsAt<'a> = dyn Fn(&[usize]) -> Loops + 'a;

/// A `gemm` or a convolution, as `activation(alpha · Σ a·b + beta · addend + bias)`.
pub(super) struct Sum<'a> {
    factors: [&'a Operand; 2],
    pub out: &'a Operand,
    alpha: f64,
    addend: Option<(&'a Operand, f64)>,
    bias: Option<&'a Operand>,
    activation: Option<Activation>,
    precision: Precision,
    /// The terms of each result, padding included.
    pub depth: usize,
    loops: Box<LoopsAt<'a>>,
}

impl<'a> Sum<'a> {
    pub fn of(op: &'a Op) -> Option<Self> {
        match op {
            Op::Gemm(op) if op.a.dtype.is_float() => Some(Self {
                factors: [&op.a, &op.b],
                out: &op.out,
                alpha: op.alpha,
                addend: op.c.as_ref().map(|c| (c, op.beta)),
                bias: op.bias.as_ref(),
                activation: op.activation,
                precision: op.precision,
                depth: op.k,
                loops: Box::new(|at| gemm_loops(op, at)),
            }),
            Op::Conv(op) => Some(Self {
                factors: factors(op, [&op.x, &op.w, &op.y]),
                out: op.out(),
                alpha: 1.0,
                addend: op.residual.as_ref().map(|residual| (residual, 1.0)),
                bias: op.bias.as_ref(),
                activation: op.activation,
                precision: op.precision,
                depth: (op.y.len().saturating_mul(op.w.len() / op.w.shape[0].max(1)))
                    .div_ceil(op.out().len().max(1)),
                loops: Box::new(|at| conv_loops(op, at)),
            }),
            _ => None,
        }
    }
}

fn gemm_loops(op: &Gemm, at: &[usize]) -> Loops {
    let (batch, rank) = (&at[..at.len() - 2], at.len() - 2);
    let term = |k| {
        [
            offset(&op.a, &[batch, &[at[rank], k]].concat()),
            offset(&op.b, &[batch, &[k, at[rank + 1]]].concat()),
        ]
    };
    let (first, steps) = (term(0), [op.a.strides[rank + 1], op.b.strides[rank]]);
    vec![vec![first], (0..op.k).map(|k| steps.map(|step| k * step)).collect()]
}

/// Those of `x`, `w` and `y` that a pass reads.
fn factors<T: Copy>(op: &Conv, [x, w, y]: [T; 3]) -> [T; 2] {
    match op.pass {
        ConvPass::Forward => [x, w],
        ConvPass::GradInput => [y, w],
        ConvPass::GradFilter => [x, y],
    }
}

fn conv_loops(op: &Conv, at: &[usize]) -> Loops {
    let (last, channels, filters) = (at.len() - 1, op.group_channels(), op.group_filters());
    let step = |axis: usize, [x, w, y]: [usize; 3]| {
        factors(op, [x * op.x.strides[axis], w * op.w.strides[axis], y * op.y.strides[axis]])
    };
    let term = |image: usize, filter: usize, channel: usize| {
        let outer = step(0, [image, filter, image]);
        let inner = step(last, [filter / filters * channels + channel, channel, filter]);
        [outer[0] + inner[0], outer[1] + inner[1]]
    };
    let mut loops: Loops = vec![match op.pass {
        ConvPass::Forward => (0..channels).map(|channel| term(at[0], at[last], channel)).collect(),
        ConvPass::GradInput => (0..filters)
            .map(|filter| term(at[0], at[last] / channels * filters + filter, at[last] % channels))
            .collect(),
        ConvPass::GradFilter => {
            (0..op.x.shape[0]).map(|image| term(image, at[0], at[last])).collect()
        }
    }];
    for (window, axis) in op.windows.iter().zip(1..) {
        let meeting = |tap: usize, output: usize| {
            let input =
                (output * window.stride + tap * window.dilation).checked_sub(window.before)?;
            (input < window.input && output < window.output()).then_some([input, tap, output])
        };
        let reader = |tap: usize| {
            let start = (at[axis] + window.before).checked_sub(tap * window.dilation)?;
            meeting(tap, start / window.stride).filter(|meeting| meeting[0] == at[axis])
        };
        let meetings: Vec<_> = match op.pass {
            ConvPass::Forward => {
                (0..window.size).filter_map(|tap| meeting(tap, at[axis])).collect()
            }
            ConvPass::GradInput => (0..window.size).filter_map(reader).collect(),
            ConvPass::GradFilter => {
                (0..window.output()).filter_map(|to| meeting(at[axis], to)).collect()
            }
        };
        loops.push(meetings.into_iter().map(|meeting| step(axis, meeting)).collect());
    }
    loops
}

fn total(
    loops: &[Vec<[usize; 2]>],
    [a, b]: [usize; 2],
    term: &impl Fn(usize, usize) -> f64,
) -> f64 {
    match loops {
        [] => term(a, b),
        [outer, inner @ ..] => outer.iter().map(|[i, j]| total(inner, [a + i, b + j], term)).sum(),
    }
}

impl Sum<'_> {
    pub fn check(&self, descriptor: &Descriptor) -> SpotCheck {
        let patterns = Patterns::new(descriptor);
        let count = (MAX_TERMS / self.depth.max(1)).clamp(MIN_SPOTS, MAX_SPOTS);
        let mut offsets = Vec::new();
        let mut expected = Array::zeros(self.out.dtype, count + 1);
        expected.set_real(count, self.alpha * (self.depth as f64).sqrt() / 3.0);
        for spot in 0..count {
            let at = random_index(spot, &self.out.shape);
            let [a, b] = self.factors;
            let term = |i, j| patterns.value(a, i) * patterns.value(b, j);
            let mut result = self.alpha * total(&(self.loops)(&at), [0; 2], &term);
            if let Some((addend, beta)) = self.addend {
                result += beta * patterns.value(addend, offset(addend, &at));
            }
            if let Some(bias) = self.bias {
                result += patterns.value(bias, offset(bias, &at[at.len() - 1..]));
            }
            expected.set_real(spot, activate(self.activation, result));
            offsets.push(offset(self.out, &at));
        }
        // Matrix units cut digits off a long sum, which only a wider result than their inputs shows.
        let is_fast = self.out.dtype == DType::F32
            && (self.precision == Precision::Fast || self.factors[0].dtype != self.out.dtype);
        let tolerance = if is_fast { Tolerance::Fast } else { Tolerance::OfType };
        SpotCheck { patterns, offsets, expected, tolerance }
    }
}
