//! Random numbers that depend only on a seed and on their position.

use std::f64::consts::TAU;

use super::Value;
use crate::{DType, Layout};

/// An expression for random number `counter` of the input `seed`, from 0 up to 1, with as many bits
/// as `dtype` holds.
fn uniform(dtype: DType, counter: &str) -> String {
    let bits = match dtype {
        DType::Bf16 => 8,
        DType::F16 => 11,
        DType::F64 => 53,
        _ => 24,
    };
    format!(
        "shift_right(u64(random_bits(seed, {counter})), {}) * {:?}",
        64 - bits,
        0.5f64.powi(bits)
    )
}

impl Value<'_> {
    /// Floats from 0 up to but not including 1, with this integer scalar as their seed.
    ///
    /// A seed gives the same bits on every device. For new numbers at each execution, make it an
    /// input, or a state that the program counts up.
    #[track_caller]
    #[must_use]
    pub fn random_uniform(self, dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        self.random(dtype, shape.into(), &uniform(dtype, "index(0)"))
    }

    /// Floats from the standard normal distribution, seeded as for [`Self::random_uniform`]. They
    /// are the same on every device but for rounding.
    #[track_caller]
    #[must_use]
    pub fn random_normal(self, dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        let first = uniform(dtype.accumulator(), "2 * index(0)");
        let second = uniform(dtype.accumulator(), "2 * index(0) + 1");
        // The transform of Box and Muller.
        let expr = format!("sqrt(-2 * log(1 - {first})) * cos({TAU} * {second})");
        self.random(dtype, shape.into(), &expr)
    }

    #[track_caller]
    fn random(self, dtype: DType, shape: Vec<usize>, expr: &str) -> Self {
        if !dtype.is_float() {
            self.builder.mistake(format!("random numbers are floats, and not {dtype}"));
        }
        let out = self.builder.temp(dtype, shape);
        let in_a_row = out.view(Layout::dense(dtype, [out.layout().len()]));
        self.builder.map(expr, &[("seed", self.reshape([]))]).emit_into(in_a_row);
        out
    }
}
