//! How much two right runs of a segment may differ in each buffer.

use std::collections::HashMap;

use super::inputs;
use crate::executable::bound::BoundThunk;
use crate::executable::variation::{Repeatability, Variation};

/// The variation of each buffer that the segment writes, at the segment's end.
pub(super) fn variations(thunks: &[BoundThunk<'_>]) -> HashMap<usize, Variation> {
    let mut buffers = HashMap::new();
    for thunk in thunks {
        let views = &thunk.effects.views;
        let mut own = thunk.effects.variation;
        if own.repeatability == Repeatability::Racing && has_distinct_indices(thunk, &buffers) {
            own.repeatability = Repeatability::Exact;
        }
        let inputs = views.iter().filter_map(|view| buffers.get(&view.buffer).copied());
        let inherited = inputs.fold(own, Variation::after);
        for view in views.iter().filter(|view| view.operand.is_written()) {
            let mut variation = inherited;
            // The last bit of a float can decide an index, and so a whole row of a later thunk.
            if variation.repeatability != Repeatability::Exact && view.operand.dtype.is_integer() {
                variation.repeatability = variation.repeatability.max(Repeatability::Arbitrary);
            }
            buffers.insert(view.buffer, variation);
        }
    }
    buffers
}

/// Whether a scatter's indices are made up by the check, so that no two of its rows race.
fn has_distinct_indices(scatter: &BoundThunk<'_>, written: &HashMap<usize, Variation>) -> bool {
    let indices = scatter.effects.views.iter().find(|view| view.operand.name == "indices");
    indices.is_some_and(|view| !written.contains_key(&view.buffer) && inputs::are_distinct(view))
}

#[cfg(test)]
mod tests {
    use super::Repeatability::{Approximate, Arbitrary, Exact, Racing};
    use super::*;
    use crate::DType::{F16, F32, I32};
    use crate::executable::bound::{BoundView, Effects};
    use crate::executable::variation::rounding;
    use crate::planning::lowered::LoweredOp;
    use crate::{DType, Descriptor, Layout};

    /// The variations along a chain in which each thunk reads the buffer of the one before it.
    fn along(input: &str, chain: &[(DType, Repeatability)]) -> Vec<Variation> {
        let descriptor = |&(dtype, _): &(_, _)| {
            let out = Layout::dense(dtype, [4]);
            Descriptor::new("map").read(input, Layout::dense(I32, [4])).write("out", out)
        };
        let descriptors: Vec<_> = chain.iter().map(descriptor).collect();
        let mut thunks = Vec::new();
        for (index, descriptor) in descriptors.iter().enumerate() {
            let views = descriptor.operands.iter().map(|operand| BoundView {
                operand,
                buffer: index + operand.index,
                address: 0,
                state: None,
                live_until: usize::MAX,
            });
            let mut variation = Variation::of(descriptor, &LoweredOp::default());
            variation.repeatability = chain[index].1;
            let effects = Effects { index, views: views.collect(), scratch: 0..0, variation };
            thunks.push(BoundThunk {
                position: index,
                launches: Vec::new(),
                footprint: None,
                effects,
            });
        }
        let buffers = variations(&thunks);
        (1..=chain.len()).map(|buffer| buffers[&buffer]).collect()
    }

    fn repeatabilities(variations: &[Variation]) -> Vec<Repeatability> {
        variations.iter().map(|variation| variation.repeatability).collect()
    }

    #[test]
    fn rounding_noise_is_inherited_and_becomes_arbitrary_once_it_decides_an_index() {
        let chain = [(I32, Exact), (F32, Approximate), (F32, Exact), (I32, Exact), (F32, Exact)];
        let expected = [Exact, Approximate, Approximate, Arbitrary, Arbitrary];
        assert_eq!(repeatabilities(&along("x", &chain)), expected);
    }

    #[test]
    fn a_scatter_is_exact_on_made_up_indices_but_not_on_computed_ones() {
        assert_eq!(repeatabilities(&along("indices", &[(F32, Racing)])), [Exact]);
        let computed = along("indices", &[(I32, Exact), (F32, Racing)]);
        assert_eq!(repeatabilities(&computed), [Exact, Racing]);
    }

    #[test]
    fn the_tolerance_is_that_of_the_coarsest_type_since_the_noise_began() {
        let tolerance = |chain: &[_]| along("x", chain).pop().unwrap().tolerance();
        assert_eq!(tolerance(&[(F16, Exact), (F32, Approximate)]), rounding(F32));
        let chain = [(F32, Approximate), (F16, Exact), (F32, Exact), (F32, Exact)];
        assert_eq!(tolerance(&chain), 2.0 * rounding(F16));
    }
}
