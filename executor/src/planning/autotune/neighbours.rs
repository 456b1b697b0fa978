//! Remembers the choices of tuning, for the same ops at other shapes.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3Default;

use crate::planning::candidates::Candidates;

/// An op borrows from one that has at most this many times its work, or that share of it.
const MAX_RATIO: usize = 4;

/// A hash of all that an op keeps when a model's batch or sequence changes.
fn family(Candidates { library, descriptor, .. }: &Candidates) -> u128 {
    let mut hasher = Xxh3Default::new();
    (library.kind(), library.provider(), &descriptor.op, &descriptor.attributes).hash(&mut hasher);
    for operand in &descriptor.operands {
        let features = if operand.is_written() { operand.shape.last() } else { None };
        let weights = operand.constant.then_some(&operand.shape);
        (&operand.name, operand.dtype, operand.rank(), features, weights).hash(&mut hasher);
    }
    hasher.digest128()
}

/// Notes the tuned choice for an op of `work` multiplications.
pub(super) fn remember(candidates: &Candidates, work: usize, algorithm: &str) {
    let mut tuned = candidates.library.device.open.tuned.lock();
    tuned.entry(family(candidates)).or_default().insert(work, algorithm.to_owned());
}

/// The name of an algorithm without the number of its variant, as in `cublaslt#2`.
fn without_variant(algorithm: &str) -> &str {
    algorithm.split_once('#').map_or(algorithm, |(name, _)| name)
}

/// The choice for the op of the same family that is nearest in work, if one is near and it is a
/// variant of the library's first choice. Any other kernel might have to be compiled for this shape.
pub(super) fn nearest(candidates: &Candidates, work: usize) -> Option<String> {
    let tuned = candidates.library.device.open.tuned.lock();
    let near =
        tuned.get(&family(candidates))?.range(work / MAX_RATIO..=work.saturating_mul(MAX_RATIO));
    let (_, algorithm) = near.min_by_key(|(other, _)| other.abs_diff(work))?;
    let first = &candidates.algorithms.first()?.name;
    (without_variant(algorithm) == without_variant(first)).then(|| algorithm.clone())
}
