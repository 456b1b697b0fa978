//! The program format as plain loops in `f64`, rounding after each thunk.
//!
//! The code is meant to be compared with the format's text, and is not fast. Each op copies its
//! operands into dense, row-major vectors before it stores anything, so no op has to handle views
//! or in-place operands.

pub(crate) mod array;
pub(crate) mod compare;
mod expr;
mod fft;
mod indexing;
mod kernels;
mod products;
mod rows;
mod sample;
mod spot;
mod window;

pub(crate) use compare::Tolerance;
pub(crate) use expr::split_mix;
use num_complex::Complex64;
pub(crate) use spot::SpotCheck;
use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::Op;

use crate::{Descriptor, Error, Result};
use array::{Array, positions};

/// The contents of each buffer of a program.
pub(crate) struct Memory {
    pub arrays: Vec<Array>,
    /// Whether some thunk stored to each position.
    pub written: Vec<Vec<bool>>,
}

impl Memory {
    /// Memory that holds `arrays`, none of which has been written.
    pub fn new(arrays: Vec<Array>) -> Self {
        let written = arrays.iter().map(|array| vec![false; array.len()]).collect();
        Self { arrays, written }
    }

    /// Evaluates one op. `buffers` gives the array behind each operand.
    pub fn evaluate(&mut self, descriptor: &Descriptor, buffers: &[usize]) -> Result<()> {
        let op =
            Op::parse(descriptor).map_err(|invalid| Error::program(&descriptor.op, invalid))?;
        let operands = &mut Operands { memory: self, buffers };
        match op {
            Op::Gemm(op) => products::gemm(operands, &op)?,
            Op::QuantizedGemm(op) => products::quantized_gemm(operands, &op),
            Op::IntegerGemm(op) => products::integer_gemm(operands, &op),
            Op::Attention(op) | Op::MaskedAttention(op) => products::attention(operands, &op),
            Op::Conv(op) => window::conv(operands, &op)?,
            Op::Pool(op) | Op::ExtendedPool(op) => window::pool(operands, &op),
            Op::Norm(op) => rows::norm(operands, &op),
            Op::Softmax(op) => rows::softmax(operands, &op),
            Op::Fft(op) => fft::fft(operands, &op),
            Op::Map(op) => kernels::map(operands, &op)?,
            Op::Reduce(op) => kernels::reduce(operands, &op.into())?,
            Op::Reduction(op) => kernels::reduce(operands, &op)?,
            Op::Scan(op) => kernels::scan(operands, &op)?,
            Op::Sort(op) => kernels::sort(operands, &op),
            Op::Gather(op) => indexing::apply(operands, &op.into())?,
            Op::Scatter(op) => indexing::apply(operands, &op.into())?,
            Op::Indexing(op) => indexing::apply(operands, &op)?,
            Op::Resize(op) => sample::resize(operands, &op),
            Op::GridSample(op) => sample::grid_sample(operands, &op),
            _ => return Err(unknown("op", &descriptor.op)),
        }
        Ok(())
    }
}

/// The error for a type, an operator or an op that the SDK has and the reference lacks.
///
/// It is not [`Error::Unsupported`], which `check` would report as the device's choice.
fn unknown(what: &str, name: &str) -> Error {
    Error::argument("the reference", format!("has no {what} `{name}`"))
}

/// Loads and stores the operands of one op.
struct Operands<'a> {
    memory: &'a mut Memory,
    /// The buffer behind each operand.
    buffers: &'a [usize],
}

impl Operands<'_> {
    fn load<T>(&self, operand: &Operand, get: impl Fn(&Array, usize) -> T) -> Vec<T> {
        let array = &self.memory.arrays[self.buffers[operand.index]];
        positions(operand).into_iter().map(|at| get(array, at)).collect()
    }

    fn store<T>(
        &mut self,
        operand: &Operand,
        values: impl IntoIterator<Item = T>,
        set: impl Fn(&mut Array, usize, T),
    ) {
        let buffer = self.buffers[operand.index];
        for (at, value) in positions(operand).into_iter().zip(values) {
            set(&mut self.memory.arrays[buffer], at, value);
            self.memory.written[buffer][at] = true;
        }
    }

    fn reals(&self, operand: &Operand) -> Vec<f64> {
        self.load(operand, Array::real)
    }

    /// The values of an optional operand, repeated until there are `len`. Without the operand,
    /// each value is `default`.
    fn reals_or(&self, operand: &Option<Operand>, default: f64, len: usize) -> Vec<f64> {
        let values = operand.as_ref().map_or(vec![default], |operand| self.reals(operand));
        values.into_iter().cycle().take(len).collect()
    }

    /// Loads complex values. Those of a real operand have an imaginary part of 0.
    fn complexes(&self, operand: &Operand) -> Vec<Complex64> {
        let parts = self.reals(operand);
        if operand.dtype.is_complex() {
            parts.chunks(2).map(|parts| Complex64::new(parts[0], parts[1])).collect()
        } else {
            parts.into_iter().map(Complex64::from).collect()
        }
    }

    fn store_reals(&mut self, operand: &Operand, values: impl IntoIterator<Item = f64>) {
        self.store(operand, values, Array::set_real);
    }

    /// Stores complex values. A real operand takes only their real parts.
    fn store_complexes(&mut self, operand: &Operand, values: Vec<Complex64>) {
        if operand.dtype.is_complex() {
            self.store_reals(operand, values.iter().flat_map(|z| [z.re, z.im]));
        } else {
            self.store_reals(operand, values.iter().map(|z| z.re));
        }
    }
}

fn total(values: impl Iterator<Item = f64>) -> f64 {
    values.sum()
}

/// The larger of two numbers. Unlike [`f64::max`], it gives NaN if either is NaN.
fn max(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

fn min(a: f64, b: f64) -> f64 {
    -max(-a, -b)
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::NEG_INFINITY, max)
}
