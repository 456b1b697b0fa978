//! Checks a sum of products of any size, by working out a few of its results on the host.
//!
//! Each operand repeats a short random pattern, so the host knows every element and holds none.

use std::hash::{Hash, Hasher};

use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::{Activation, Conv, ConvPass, Gemm, Op, Precision};

use super::array::Array;
use super::compare::{Tolerance, difference};
use super::reference::activate;
use crate::{Descriptor, Layout, Tensor};

/// The length of a pattern. It is prime, so no two rows of a usual tensor are alike.
const PERIOD: usize = 8191;
const MOST_SPOTS: usize = 256;
/// The terms that are summed for all spots together, if fewer spots can keep to that.
const MOST_TERMS: usize = 1 << 21;

/// A longer sum would take the host too long, even for the fewest spots.
const DEEPEST: usize = 1 << 22;

/// Some results of an operation, and the inputs that give them.
pub(crate) struct SpotCheck {
    patterns: Vec<Array>,
    /// The offset of each spot in the written operand.
    pub offsets: Vec<usize>,
    expected: Array,
    tolerance: Tolerance,
}

/// The offsets in the two factors of each term, as a sum over each of several loops.
type Loops = Vec<Vec<[usize; 2]>>;
/// Gives them for the result at an index.
type LoopsAt<'a> = dyn Fn(&[usize]) -> Loops + 'a;

/// A `gemm` or a convolution, as `activation(alpha · Σ a·b + beta · addend + bias)`.
struct Sum<'a> {
    factors: [&'a Operand; 2],
    out: &'a Operand,
    alpha: f64,
    addend: Option<(&'a Operand, f64)>,
    bias: Option<&'a Operand>,
    activation: Option<Activation>,
    precision: Precision,
    /// The terms of each result, padding included.
    depth: usize,
    loops: Box<LoopsAt<'a>>,
}

impl<'a> Sum<'a> {
    fn of(op: &'a Op) -> Option<Self> {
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

fn offset(layout: &Layout, index: &[usize]) -> usize {
    index.iter().zip(&layout.strides).map(|(index, stride)| index * stride).sum()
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

fn random(seed: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

impl SpotCheck {
    /// The multiplications that an operation takes, if it is one that can be checked.
    pub fn work(descriptor: &Descriptor) -> Option<usize> {
        let op = Op::parse(descriptor).ok()?;
        Sum::of(&op)
            .filter(|sum| sum.depth <= DEEPEST)
            .map(|sum| sum.out.len().saturating_mul(sum.depth))
    }

    /// For an operation with some [`Self::work`].
    pub fn new(descriptor: &Descriptor) -> Option<Self> {
        let op = Op::parse(descriptor).ok()?;
        let sum = Sum::of(&op)?;
        let pattern = |operand: &Operand| {
            let (mut array, seed) =
                (Array::zeros(operand.dtype, PERIOD), operand.same_as.unwrap_or(operand.index));
            (0..PERIOD).for_each(|at| {
                array.set_real(at, random((seed, at)) as i64 as f64 / i64::MAX as f64)
            });
            array
        };
        let patterns: Vec<_> = descriptor.operands.iter().map(pattern).collect();
        let value = |operand: &Operand, at: usize| patterns[operand.index].real(at % PERIOD);

        let count = (MOST_TERMS / sum.depth.max(1)).clamp(16, MOST_SPOTS);
        let (mut offsets, mut expected) = (Vec::new(), Array::zeros(sum.out.dtype, count + 1));
        // The tolerance is a share of the largest value. One of the usual size stands beside the
        // spots, in case they all happen to be small.
        expected.set_real(count, sum.alpha * (sum.depth as f64).sqrt() / 3.0);
        for spot in 0..count {
            // Mistakes gather at the edges, so those come up far more often than by chance.
            let index = |(axis, &size): (usize, &usize)| match random((spot, axis)) as usize {
                roll if roll % 8 == 0 => 0,
                roll if roll % 8 == 1 => size - 1,
                roll => roll / 8 % size,
            };
            let at: Vec<_> = sum.out.shape.iter().enumerate().map(index).collect();
            let [a, b] = sum.factors;
            let result = sum.alpha
                * total(&(sum.loops)(&at), [0; 2], &|i, j| value(a, i) * value(b, j))
                + sum
                    .addend
                    .map_or(0.0, |(addend, beta)| beta * value(addend, offset(addend, &at)))
                + sum.bias.map_or(0.0, |bias| value(bias, offset(bias, &at[at.len() - 1..])));
            expected.set_real(spot, activate(sum.activation, result));
            offsets.push(offset(sum.out, &at));
        }
        // Matrix units cut digits off a long sum, which only a wider result than their inputs shows.
        let is_fast = sum.out.dtype == crate::DType::F32
            && (sum.precision == Precision::Fast || sum.factors[0].dtype != sum.out.dtype);
        let tolerance = if is_fast { Tolerance::Fast } else { Tolerance::OfType };
        Some(Self { patterns, offsets, expected, tolerance })
    }

    /// What an operand's memory repeats, from its first element on.
    pub fn pattern(&self, operand: &Operand) -> &[u8] {
        self.patterns[operand.index].bytes()
    }

    /// Says how the elements that were `found` at the spots are wrong, if they are.
    pub fn difference(&self, mut found: Vec<u8>) -> Option<String> {
        found.extend(self.expected.bits(self.offsets.len()));
        let count = self.expected.len();
        let found = Tensor::from_bytes(self.expected.dtype(), [count], found);
        match found.and_then(|found| Array::of(&found)) {
            Ok(found) => difference(&found, &self.expected, &vec![true; count], self.tolerance),
            Err(error) => Some(error.to_string()),
        }
    }
}
