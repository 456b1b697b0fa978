//! Checks an op of any size, by working out a few of its results, the spots, on the host.
//!
//! Each operand repeats a short random pattern, so the host can compute any input element without
//! storing the operand.

mod attention;
mod epilogue;
mod products;

use std::hash::{Hash, Hasher};

use products::SumOfProducts;
use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::{Fused, Map, Op};

use super::array::Array;
use super::compare::{Tolerance, difference};
use crate::{Descriptor, Layout, Result, Tensor};

/// The length of a pattern. It is prime, so no two rows of a usual tensor are alike.
const PERIOD: usize = 8191;
const MIN_SPOTS: usize = 16;
const MAX_SPOTS: usize = 256;
/// The budget of terms for all spots together. It lowers the number of spots, down to `MIN_SPOTS`.
const MAX_TERMS: usize = 1 << 21;
/// An op with more terms in each result has no spot check, which would take the host too long.
const MAX_TERMS_OF_SPOT: usize = 1 << 22;

/// Some results of an operation, and the inputs that give them.
pub(crate) struct SpotCheck {
    patterns: Patterns,
    /// The offset of each spot in the written operand.
    pub offsets: Vec<usize>,
    /// The value at each spot, and then the typical magnitude of a result. The tolerance is a share
    /// of the largest value here, so that entry keeps it fair when all spots happen to be small.
    expected: Array,
    tolerance: Tolerance,
}

/// For each operand, the values that its memory repeats.
struct Patterns {
    arrays: Vec<Array>,
}

impl Patterns {
    /// Random values from -1 to 1. Operands that are the same view get the same values.
    fn new(descriptor: &Descriptor) -> Result<Self> {
        let mut arrays = Vec::new();
        for operand in &descriptor.operands {
            let seed = operand.same_as.unwrap_or(operand.index);
            let mut array = Array::zeros(operand.dtype, PERIOD)?;
            for at in 0..PERIOD {
                array.set_real(at, random_real((seed, at)));
            }
            arrays.push(array);
        }
        Ok(Self { arrays })
    }

    /// Gives an operand other values, each made from a random one between -1 and 1.
    fn replace(&mut self, operand: &Operand, value: impl Fn(f64) -> f64) {
        for at in 0..PERIOD {
            self.arrays[operand.index].set_real(at, value(random_real((operand.index, at))));
        }
    }

    fn value(&self, operand: &Operand, offset: usize) -> f64 {
        self.arrays[operand.index].real(offset % PERIOD)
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

/// A random index into `shape`. Kernels mostly go wrong at the edges, so the first and the last
/// position of each axis each come up at least one time in eight.
fn random_index(spot: usize, shape: &[usize]) -> Vec<usize> {
    let index = |(axis, &size): (usize, &usize)| match random((spot, axis)) as usize {
        roll if roll % 8 == 0 => 0,
        roll if roll % 8 == 1 => size - 1,
        roll => roll / 8 % size,
    };
    shape.iter().enumerate().map(index).collect()
}

/// An op of the format, and its general epilogue if it has one.
fn parse(descriptor: &Descriptor) -> Option<(Op, Option<Map>)> {
    match Fused::parse(descriptor).ok()? {
        Some(fused) => Some((Op::parse(&fused.product).ok()?, Some(fused.epilogue))),
        None => Some((Op::parse(descriptor).ok()?, None)),
    }
}

impl SpotCheck {
    /// The multiplications that an operation takes, if it is one that can be checked.
    pub fn work(descriptor: &Descriptor) -> Option<usize> {
        let (op, _) = parse(descriptor)?;
        if let Op::Attention(op) | Op::MaskedAttention(op) = &op {
            return attention::work(op);
        }
        let sum = SumOfProducts::of(&op).filter(|sum| sum.terms <= MAX_TERMS_OF_SPOT)?;
        Some(sum.out.len().saturating_mul(sum.terms))
    }

    /// The spot check of an op for which [`Self::work`] is `Some`.
    pub fn new(descriptor: &Descriptor) -> Option<Self> {
        let (op, epilogue) = parse(descriptor)?;
        let mut check = match &op {
            Op::Attention(op) | Op::MaskedAttention(op) => attention::check(descriptor, op),
            op => SumOfProducts::of(op)?.check(descriptor),
        };
        if let Some(map) = &epilogue {
            check = check.and_then(|check| check.followed_by(map));
        }
        check.inspect_err(|error| tracing::warn!("`{}` is not tuned: {error}", descriptor.op)).ok()
    }

    /// What an operand's memory repeats, from its first element on.
    pub fn pattern(&self, operand: &Operand) -> &[u8] {
        self.patterns.arrays[operand.index].bytes()
    }

    /// Says how the elements that were `found` at the spots are wrong, if they are.
    pub fn difference(&self, mut found: Vec<u8>) -> Option<String> {
        found.extend(self.expected.bits(self.offsets.len()));
        let written = vec![true; self.expected.len()];
        Tensor::from_bytes(self.expected.dtype(), [self.expected.len()], found)
            .and_then(|found| Array::of(&found))
            .and_then(|found| difference(&found, &self.expected, &written, self.tolerance))
            .unwrap_or_else(|error| Some(error.to_string()))
    }
}
