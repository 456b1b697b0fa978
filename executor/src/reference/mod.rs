//! The program format as plain loops in `f64`, rounding after each thunk.
//!
//! It is written to be read against the format, and for nothing else. Each op gathers its operands
//! into dense, row-major vectors before it stores anything, so views and in-place operands need no
//! thought here.

pub(crate) mod array;
pub(crate) mod compare;
mod fft;
mod kernels;
mod products;
mod rows;
mod spot;
mod window;

pub(crate) use compare::Tolerance;
use kernels::activate;
use num_complex::Complex64;
use rows::log_softmax;
pub(crate) use spot::SpotCheck;
use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::Op;

use crate::{Descriptor, Error, Result};
use array::{Array, positions};

/// Each buffer of a program.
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
        let thunk = &mut Thunk { memory: self, buffers };
        match Op::parse(descriptor) {
            Ok(Op::Gemm(op)) => products::gemm(thunk, &op),
            Ok(Op::Attention(op)) => products::attention(thunk, &op),
            Ok(Op::Conv(op)) => window::conv(thunk, &op),
            Ok(Op::Pool(op)) => window::pool(thunk, &op),
            Ok(Op::Norm(op)) => rows::norm(thunk, &op),
            Ok(Op::Softmax(op)) => rows::softmax(thunk, &op),
            Ok(Op::Fft(op)) => fft::fft(thunk, &op),
            Ok(Op::Map(op)) => kernels::map(thunk, &op),
            Ok(Op::Reduce(op)) => kernels::reduce(thunk, &op),
            Ok(Op::Gather(op)) => kernels::gather(thunk, &op),
            Ok(Op::Scatter(op)) => kernels::scatter(thunk, &op),
            _ => return Err(Error::program(&descriptor.op, "the reference has no such op")),
        }
        Ok(())
    }
}

/// The memory as one thunk sees it.
struct Thunk<'a> {
    memory: &'a mut Memory,
    /// The buffer behind each operand.
    buffers: &'a [usize],
}

impl Thunk<'_> {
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

    /// An optional operand repeated to `len` values, as along the last axis, or else `default`s.
    fn reals_or(&self, operand: &Option<Operand>, default: f64, len: usize) -> Vec<f64> {
        let values = operand.as_ref().map_or(vec![default], |operand| self.reals(operand));
        values.into_iter().cycle().take(len).collect()
    }

    /// A real operand has no imaginary parts.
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

    /// A real operand takes the real parts.
    fn store_complexes(&mut self, operand: &Operand, values: Vec<Complex64>) {
        let parts = if operand.dtype.is_complex() { 2 } else { 1 };
        self.store_reals(operand, values.iter().flat_map(|z| [z.re, z.im].into_iter().take(parts)));
    }
}

fn total(values: impl Iterator<Item = f64>) -> f64 {
    values.sum()
}

/// Unlike with [`f64::max`], NaN wins.
fn max(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

fn min(a: f64, b: f64) -> f64 {
    -max(-a, -b)
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::NEG_INFINITY, max)
}
