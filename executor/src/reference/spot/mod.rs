//! Checks an operation of any size, by working out a few of its results on the host.
//!
//! Each operand repeats a short random pattern, so the host knows every element and holds none.

mod attention;
mod products;

use std::hash::{Hash, Hasher};

use products::Sum;
use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::Op;

use super::array::Array;
use super::compare::{Tolerance, difference};
use crate::{Descriptor, Layout, Tensor};

/// The length of a pattern. It is prime, so no two rows of a usual tensor are alike.
const PERIOD: usize = 8191;
const MIN_SPOTS: usize = 16;
const MAX_SPOTS: usize = 256;
/// The terms that are summed for all spots together, if fewer spots can keep to that.
const MAX_TERMS: usize = 1 << 21;
/// A result with more terms would take the host too long, even for the fewest spots.
const MAX_TERMS_OF_SPOT: usize = 1 << 22;

/// Some results of an operation, and the inputs that give them.
pub(crate) struct SpotCheck {
    patterns: Patterns,
    /// The offset of each spot in the written operand.
    pub offsets: Vec<usize>,
    /// The value at each spot, and then one of the usual size. The tolerance is a share of the
    /// largest, and the spots may all happen to be small.
    expected: Array,
    tolerance: Tolerance,
}

/// What each operand's memory repeats.
struct Patterns(Vec<Array>);

impl Patterns {
    /// Values from -1 to 1.
    fn new(descriptor: &Descriptor) -> Self {
        let pattern = |operand: &Operand| {
            let seed = operand.same_as.unwrap_or(operand.index);
            let mut array = Array::zeros(operand.dtype, PERIOD);
            (0..PERIOD).for_each(|at| array.set_real(at, random_real((seed, at))));
            array
        };
        Self(descriptor.operands.iter().map(pattern).collect())
    }

    /// Gives an operand other values, each made from a random one between -1 and 1.
    fn replace(&mut self, operand: &Operand, value: impl Fn(f64) -> f64) {
        for at in 0..PERIOD {
            self.0[operand.index].set_real(at, value(random_real((operand.index, at))));
        }
    }

    fn value(&self, operand: &Operand, offset: usize) -> f64 {
        self.0[operand.index].real(offset % PERIOD)
    }
}

fn offset(layout: &Layout, index: &[usize]) -> usize {
    index.iter().zip(&layout.strides).map(|(index, stride)| index * stride).sum()
}

fn random(seed: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

fn random_real(seed: impl Hash) -> f64 {
    random(seed) as i64 as f64 / i64::MAX as f64
}

/// Mistakes gather at the edges of a shape, so those come up far more often than by chance.
fn random_index(spot: usize, shape: &[usize]) -> Vec<usize> {
    let index = |(axis, &size): (usize, &usize)| match random((spot, axis)) as usize {
        roll if roll % 8 == 0 => 0,
        roll if roll % 8 == 1 => size - 1,
        roll => roll / 8 % size,
    };
    shape.iter().enumerate().map(index).collect()
}

impl SpotCheck {
    /// The multiplications that an operation takes, if it is one that can be checked.
    pub fn work(descriptor: &Descriptor) -> Option<usize> {
        let op = Op::parse(descriptor).ok()?;
        if let Op::Attention(op) = &op {
            return attention::work(op);
        }
        let sum = Sum::of(&op).filter(|sum| sum.depth <= MAX_TERMS_OF_SPOT)?;
        Some(sum.out.len().saturating_mul(sum.depth))
    }

    /// For an operation with some [`Self::work`].
    pub fn new(descriptor: &Descriptor) -> Option<Self> {
        match &Op::parse(descriptor).ok()? {
            Op::Attention(op) => Some(attention::check(descriptor, op)),
            op => Some(Sum::of(op)?.check(descriptor)),
        }
    }

    /// What an operand's memory repeats, from its first element on.
    pub fn pattern(&self, operand: &Operand) -> &[u8] {
        self.patterns.0[operand.index].bytes()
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
