//! `map`, `reduce`, `gather` and `scatter`.

use std::f64::consts::{PI, SQRT_2};

use stream_executor_sdk::Operand;
use stream_executor_sdk::expr::{Binary, Step, Unary};
use stream_executor_sdk::ops::{Activation, Gather, Map, Reduce, ReduceMode, Scatter};

use super::{Array, Thunk, largest, max, min, total};
use crate::Layout;

/// The arithmetic of an expression.
trait Number: Copy + Default + PartialOrd {
    fn whole(value: i64) -> Self;
    fn real(value: f64) -> Self;
    fn unary(self, op: Unary) -> Self;
    /// Any operation but a comparison.
    fn binary(self, op: Binary, other: Self) -> Self;
}

impl Number for f64 {
    fn whole(value: i64) -> Self {
        value as f64
    }

    fn real(value: f64) -> Self {
        value
    }

    fn unary(self, op: Unary) -> Self {
        let x = self;
        match op {
            Unary::Negate => -x,
            Unary::Abs => x.abs(),
            Unary::Sqrt => x.sqrt(),
            Unary::Rsqrt => 1.0 / x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::Log => x.ln(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => libm::erf(x),
            Unary::Floor => x.floor(),
            Unary::RoundF16 => half::f16::from_f32(x as f32).into(),
            Unary::RoundBf16 => half::bf16::from_f32(x as f32).into(),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Unary::Relu => max(x, 0.0),
            Unary::Gelu => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
            Unary::GeluTanh => {
                x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Unary::Silu => x / (1.0 + (-x).exp()),
            other => unreachable!("{other:?} is newer than the SDK that this is pinned to"),
        }
    }

    fn binary(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Add => self + other,
            Binary::Subtract => self - other,
            Binary::Multiply => self * other,
            Binary::Divide => self / other,
            Binary::Pow => self.powf(other),
            Binary::Min => min(self, other),
            _ => max(self, other),
        }
    }
}

/// The parser gives an integer expression only the operations that are here.
impl Number for i64 {
    fn whole(value: i64) -> Self {
        value
    }

    fn real(value: f64) -> Self {
        value as i64
    }

    fn unary(self, op: Unary) -> Self {
        if op == Unary::Negate { self.wrapping_neg() } else { self.wrapping_abs() }
    }

    fn binary(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Add => self.wrapping_add(other),
            Binary::Subtract => self.wrapping_sub(other),
            Binary::Multiply => self.wrapping_mul(other),
            Binary::Min => self.min(other),
            _ => self.max(other),
        }
    }
}

pub(super) fn activate(activation: Option<Activation>, x: f64) -> f64 {
    activation.map_or(x, |activation| x.unary(activation.into()))
}

pub(super) fn map(thunk: &mut Thunk<'_>, op: &Map) {
    if op.arithmetic.is_integer() {
        let out = evaluate_all(thunk, op, Array::integer);
        thunk.store(&op.out, out, Array::set_integer);
    } else {
        let out = evaluate_all(thunk, op, Array::real);
        thunk.store_reals(&op.out, out);
    }
}

fn evaluate_all<N: Number>(thunk: &Thunk<'_>, op: &Map, get: fn(&Array, usize) -> N) -> Vec<N> {
    let inputs: Vec<_> = op.inputs.iter().map(|input| thunk.load(input, get)).collect();
    let dense = Layout::dense(op.out.dtype, op.out.shape.clone());
    let evaluate = |at: usize| {
        let mut stack = Vec::<N>::new();
        for step in op.expr.steps() {
            let mut pop = || stack.pop().unwrap_or_default();
            let value = match *step {
                Step::Real(value) => N::real(value),
                Step::Integer(value) => N::whole(value),
                Step::Input(input) => inputs[input][at],
                Step::Index(axis) => {
                    N::whole((at / dense.strides[axis] % dense.shape[axis]) as i64)
                }
                Step::Unary(op) => pop().unary(op),
                Step::Binary(op) => {
                    let (right, left) = (pop(), pop());
                    apply(left, op, right)
                }
                Step::Select => {
                    let (otherwise, then, condition) = (pop(), pop(), pop());
                    if condition != N::whole(0) { then } else { otherwise }
                }
            };
            stack.push(value);
        }
        stack.pop().unwrap_or_default()
    };
    (0..op.out.len()).map(evaluate).collect()
}

fn apply<N: Number>(a: N, op: Binary, b: N) -> N {
    let holds = match op {
        Binary::Less => a < b,
        Binary::LessEqual => a <= b,
        Binary::Greater => a > b,
        Binary::GreaterEqual => a >= b,
        Binary::Equal => a == b,
        Binary::NotEqual => a != b,
        _ => return a.binary(op, b),
    };
    N::whole(holds.into())
}

pub(super) fn reduce(thunk: &mut Thunk<'_>, op: &Reduce) {
    // With the reduced axes last, each result comes from one run of values.
    let mut x = op.x.clone();
    (x.layout.shape, x.layout.strides) = op.kept.axes().chain(op.reduced.axes()).unzip();
    let (x, len) = (thunk.reals(&x), op.reduced.len());
    let out = (0..op.out.len()).map(|at| {
        let values = || x[at * len..(at + 1) * len].iter().copied();
        match op.mode {
            ReduceMode::Sum => total(values()),
            ReduceMode::Mean => total(values()) / len as f64,
            ReduceMode::Max => largest(values()),
            ReduceMode::Min => values().fold(f64::INFINITY, min),
            ReduceMode::Argmax => {
                let best = largest(values());
                values().take_while(|&value| !value.is_nan() && value != best).count() as f64
            }
        }
    });
    thunk.store_reals(&op.out, out);
}

/// The bits of each element, so that no value passes through a float.
fn elements(thunk: &Thunk<'_>, operand: &Operand) -> Vec<Vec<u8>> {
    thunk.load(operand, |array, at| array.bits(at).to_vec())
}

pub(super) fn gather(thunk: &mut Thunk<'_>, op: &Gather) {
    let (table, width) = (elements(thunk, &op.table), op.table.shape[1..].iter().product());
    let last = op.table.shape[0].saturating_sub(1) as i64;
    let rows = (thunk.load(&op.indices, Array::integer).into_iter())
        .flat_map(|index| &table[index.clamp(0, last) as usize * width..][..width]);
    thunk.store(&op.out, rows, |array, at, bits| array.set_bits(at, bits));
}

pub(super) fn scatter(thunk: &mut Thunk<'_>, op: &Scatter) {
    let (updates, mut out) = (elements(thunk, &op.updates), elements(thunk, &op.out));
    let width = op.out.shape[1..].iter().product();
    for (update, index) in thunk.load(&op.indices, Array::integer).into_iter().enumerate() {
        if (0..op.out.shape[0] as i64).contains(&index) {
            let row = &updates[update * width..][..width];
            out[index as usize * width..][..width].clone_from_slice(row);
        }
    }
    thunk.store(&op.out, out, |array, at, bits| array.set_bits(at, &bits));
}
