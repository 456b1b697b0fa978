//! The spots of a `gemm` or a convolution.

use std::ops::Add;

use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::{Activation, Conv, ConvPass, Gemm, Op, Precision, Window};

use super::{MAX_SPOTS, MAX_TERMS, MIN_SPOTS, Patterns, SpotCheck, offset, random_index};
use crate::reference::array::Array;
use crate::reference::compare::Tolerance;
use crate::reference::expr::activate;
use crate::{DType, Descriptor, Result};

/// An offset into each of the two factors.
#[derive(Clone, Copy)]
struct Offsets {
    a: usize,
    b: usize,
}

impl Add for Offsets {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { a: self.a + other.a, b: self.b + other.b }
    }
}

/// The iterations of one loop of a nest. A term lies at the sum of one entry from each loop.
type Loop = Vec<Offsets>;
/// Gives the loop nest that visits the terms of the result at an index.
type LoopsAt<'a> = dyn Fn(&[usize]) -> Vec<Loop> + 'a;

/// A `gemm` or a convolution, as `activation(alpha · Σ a·b + beta · addend + bias)`.
pub(super) struct SumOfProducts<'a> {
    factors: [&'a Operand; 2],
    pub out: &'a Operand,
    alpha: f64,
    beta: f64,
    addend: Option<&'a Operand>,
    bias: Option<&'a Operand>,
    activation: Option<Activation>,
    precision: Precision,
    /// The number of terms in each result, padding included.
    pub terms: usize,
    loops: Box<LoopsAt<'a>>,
}

impl<'a> SumOfProducts<'a> {
    /// `None` for an op that is not a sum of products of real floats.
    pub fn of(op: &'a Op) -> Option<Self> {
        match op {
            Op::Gemm(op) if op.a.dtype.is_float() => Some(Self {
                factors: [&op.a, &op.b],
                out: &op.out,
                alpha: op.alpha,
                beta: op.beta,
                addend: op.c.as_ref(),
                bias: op.bias.as_ref(),
                activation: op.activation,
                precision: op.precision,
                terms: op.k,
                loops: Box::new(|index| gemm_loops(op, index)),
            }),
            Op::Conv(op) => {
                let filter_size = op.w.len() / op.w.shape[0].max(1);
                let all_terms = op.y.len().saturating_mul(filter_size);
                Some(Self {
                    factors: factors(op, [&op.x, &op.w, &op.y]),
                    out: op.out(),
                    alpha: 1.0,
                    beta: 1.0,
                    addend: op.residual.as_ref(),
                    bias: op.bias.as_ref(),
                    activation: op.activation,
                    precision: op.precision,
                    terms: all_terms.div_ceil(op.out().len().max(1)),
                    loops: Box::new(|index| conv_loops(op, index)),
                })
            }
            _ => None,
        }
    }

    pub fn check(&self, descriptor: &Descriptor) -> Result<SpotCheck> {
        let patterns = Patterns::new(descriptor)?;
        let spots = (MAX_TERMS / self.terms.max(1)).clamp(MIN_SPOTS, MAX_SPOTS);
        let mut offsets = Vec::new();
        let mut expected = Array::zeros(self.out.dtype, spots + 1)?;
        for spot in 0..spots {
            let index = random_index(spot, &self.out.shape);
            expected.set_real(spot, self.result_at(&index, &patterns)?);
            offsets.push(offset(self.out, &index));
        }
        let typical_magnitude = self.alpha * (self.terms as f64).sqrt() / 3.0;
        expected.set_real(spots, typical_magnitude);
        Ok(SpotCheck { patterns, offsets, expected, tolerance: self.tolerance()? })
    }

    fn result_at(&self, index: &[usize], patterns: &Patterns) -> Result<f64> {
        let [a, b] = self.factors;
        let term = |at: Offsets| patterns.value(a, at.a) * patterns.value(b, at.b);
        let sum = sum_over(&(self.loops)(index), Offsets { a: 0, b: 0 }, &term);
        let mut result = self.alpha * sum;
        if let Some(addend) = self.addend {
            result += self.beta * patterns.value(addend, offset(addend, index));
        }
        if let Some(bias) = self.bias {
            result += patterns.value(bias, offset(bias, &index[index.len() - 1..]));
        }
        activate(self.activation, result)
    }

    fn tolerance(&self) -> Result<Tolerance> {
        // A GPU's matrix units drop low bits from a long sum of 16-bit products. A 16-bit result
        // rounds that error away, but an `f32` result shows it.
        if self.out.dtype == DType::F32 && self.factors[0].dtype != DType::F32 {
            return Ok(Tolerance::Fast);
        }
        Tolerance::of_products(self.out.dtype, self.precision)
    }
}

/// Adds up `term` over a loop nest, whose offsets count from `start`.
fn sum_over(loops: &[Loop], start: Offsets, term: &impl Fn(Offsets) -> f64) -> f64 {
    match loops {
        [] => term(start),
        [outer, inner @ ..] => outer.iter().map(|&step| sum_over(inner, start + step, term)).sum(),
    }
}

fn gemm_loops(op: &Gemm, index: &[usize]) -> Vec<Loop> {
    let batch_axes = index.len() - 2;
    let batch = &index[..batch_axes];
    let row = index[batch_axes];
    let column = index[batch_axes + 1];
    let first = Offsets {
        a: offset(&op.a, &[batch, &[row, 0]].concat()),
        b: offset(&op.b, &[batch, &[0, column]].concat()),
    };
    let a_stride = op.a.strides[batch_axes + 1];
    let b_stride = op.b.strides[batch_axes];
    vec![(0..op.k).map(|k| first + Offsets { a: k * a_stride, b: k * b_stride }).collect()]
}

/// Picks, of one value each for `x`, `w` and `y`, those for the two tensors that the pass reads.
fn factors<T>(op: &Conv, [x, w, y]: [T; 3]) -> [T; 2] {
    match op.pass {
        ConvPass::Forward => [x, w],
        ConvPass::GradInput => [y, w],
        ConvPass::GradFilter => [x, y],
    }
}

/// The offsets in the factors that a position each in `x`, `w` and `y` along `axis` amounts to.
fn along_axis(op: &Conv, axis: usize, [x, w, y]: [usize; 3]) -> Offsets {
    let offsets = [x * op.x.strides[axis], w * op.w.strides[axis], y * op.y.strides[axis]];
    let [a, b] = factors(op, offsets);
    Offsets { a, b }
}

fn conv_loops(op: &Conv, index: &[usize]) -> Vec<Loop> {
    let mut loops = vec![outer_loop(op, index)];
    for (window, axis) in op.windows.iter().zip(1..) {
        loops.push(spatial_loop(op, window, axis, index[axis]));
    }
    loops
}

/// The loop over what a pass sums besides the spatial axes: channels, filters or images.
fn outer_loop(op: &Conv, index: &[usize]) -> Loop {
    let last = index.len() - 1;
    let channels = op.group_channels();
    let filters = op.group_filters();
    // `channel` counts within the filter's group.
    let term = |image: usize, filter: usize, channel: usize| {
        let input_channel = filter / filters * channels + channel;
        along_axis(op, 0, [image, filter, image])
            + along_axis(op, last, [input_channel, channel, filter])
    };
    match op.pass {
        ConvPass::Forward => {
            (0..channels).map(|channel| term(index[0], index[last], channel)).collect()
        }
        ConvPass::GradInput => {
            let first_filter = index[last] / channels * filters;
            let channel = index[last] % channels;
            (0..filters).map(|filter| term(index[0], first_filter + filter, channel)).collect()
        }
        ConvPass::GradFilter => {
            (0..op.x.shape[0]).map(|image| term(image, index[0], index[last])).collect()
        }
    }
}

/// The loop along one spatial axis, for the result at `position` along it. It skips the padding.
fn spatial_loop(op: &Conv, window: &Window, axis: usize, position: usize) -> Loop {
    let term = |tap: usize, output: usize| {
        let input = (output * window.stride + tap * window.dilation).checked_sub(window.before)?;
        let is_inside = input < window.input && output < window.output();
        is_inside.then(|| along_axis(op, axis, [input, tap, output]))
    };
    match op.pass {
        ConvPass::Forward => (0..window.size).filter_map(|tap| term(tap, position)).collect(),
        ConvPass::GradInput => {
            // A tap lies on this input position only if a window starts at the right distance.
            let term_of_tap = |tap: usize| {
                let start = (position + window.before).checked_sub(tap * window.dilation)?;
                if start.is_multiple_of(window.stride) {
                    term(tap, start / window.stride)
                } else {
                    None
                }
            };
            (0..window.size).filter_map(term_of_tap).collect()
        }
        ConvPass::GradFilter => {
            (0..window.output()).filter_map(|output| term(position, output)).collect()
        }
    }
}
