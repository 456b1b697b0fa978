//! How much two right runs of a segment may differ in each buffer.

use std::collections::HashMap;

use super::inputs;
use crate::executable::replay::Unit;
use crate::planning::lowered::Recipe;
use crate::reference::Tolerance;
use crate::{Attribute, DType, Descriptor};

/// However deep a model is, rounding does not explain more than this share of its largest result.
const MAX_TOLERANCE: f64 = 0.25;

/// How alike two runs on the same inputs are, from the most alike to the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Repeatability {
    /// They give the same bits.
    #[default]
    Exact,
    /// They differ by rounding, as when atomics add partial sums in any order.
    Approximate,
    /// Some elements may differ by any amount.
    Arbitrary,
    /// A race decides whole rows. Timing can favour one winner in a graph and another outside it.
    Racing,
}

/// How the result of a thunk varies between runs.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::executable) struct Variation {
    pub(super) repeatability: Repeatability,
    /// The error of one thunk in the coarsest type on the way, as a share of the largest result.
    pub(super) rounding: f64,
    /// The thunks on the longest way from one that is not reproducible, without that one.
    pub(super) depth: usize,
}

impl Variation {
    /// That of a thunk whose inputs do not vary.
    pub fn of(descriptor: &Descriptor, recipe: &Recipe) -> Self {
        let repeatability = if recipe.steps.iter().all(|step| step.plan.is_reproducible) {
            Repeatability::Exact
        } else if descriptor.op == "scatter" {
            // Among equal indices, any row may win.
            Repeatability::Racing
        } else {
            Repeatability::Approximate
        };
        let precision = descriptor.attribute("precision");
        let is_fast = matches!(precision, Some(Attribute::Text(text)) if text == "fast");
        // `precision: fast` keeps as many bits of each factor as `f16` has.
        let of_factors = if is_fast { rounding(DType::F16) } else { 0.0 };
        let of_operands = descriptor.operands.iter().map(|operand| rounding(operand.dtype));
        Self { repeatability, rounding: of_operands.fold(of_factors, f64::max), depth: 0 }
    }

    /// That of the same thunk, when one of its inputs varies as `input` does.
    fn after(self, input: Self) -> Self {
        if input.repeatability == Repeatability::Exact {
            return self;
        }
        Self {
            repeatability: self.repeatability.max(input.repeatability),
            rounding: self.rounding.max(input.rounding),
            depth: self.depth.max(input.depth + 1),
        }
    }

    /// The share of the largest result that rounding explains. The errors of the thunks are
    /// independent, so their sum grows with the root of their number.
    pub(super) fn tolerance(self) -> f64 {
        let thunks = (self.depth + 1) as f64;
        (self.rounding * thunks.sqrt()).min(MAX_TOLERANCE)
    }
}

/// The tolerance that `check` gives one op in this type. A type that has none must match exactly.
pub(super) fn rounding(dtype: DType) -> f64 {
    Tolerance::OfType.share(dtype).unwrap_or(0.0)
}

/// The variation of each buffer that the segment writes, at the segment's end.
pub(super) fn of_buffers(units: &[Unit<'_>]) -> HashMap<usize, Variation> {
    let mut buffers = HashMap::new();
    for unit in units {
        let views = &unit.effects.views;
        let mut own = unit.effects.variation;
        if own.repeatability == Repeatability::Racing && has_distinct_indices(unit, &buffers) {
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
fn has_distinct_indices(scatter: &Unit<'_>, written: &HashMap<usize, Variation>) -> bool {
    let indices = scatter.effects.views.iter().find(|view| view.operand.name == "indices");
    indices.is_some_and(|view| !written.contains_key(&view.buffer) && inputs::are_distinct(view))
}

#[cfg(test)]
mod tests {
    use super::Repeatability::{Approximate, Arbitrary, Exact, Racing};
    use super::*;
    use crate::DType::{F16, F32, I32};
    use crate::Layout;
    use crate::executable::verify::{Effects, View};

    /// The variations along a chain in which each thunk reads the buffer of the one before it.
    fn along(input: &str, chain: &[(DType, Repeatability)]) -> Vec<Variation> {
        let descriptor = |&(dtype, _): &(_, _)| {
            let out = Layout::dense(dtype, [4]);
            Descriptor::new("map").read(input, Layout::dense(I32, [4])).write("out", out)
        };
        let descriptors: Vec<_> = chain.iter().map(descriptor).collect();
        let mut units = Vec::new();
        for (index, descriptor) in descriptors.iter().enumerate() {
            let views = descriptor.operands.iter().map(|operand| View {
                operand,
                buffer: index + operand.index,
                address: 0,
                state: None,
                live_until: usize::MAX,
            });
            let mut variation = Variation::of(descriptor, &Recipe::default());
            variation.repeatability = chain[index].1;
            let effects = Effects { index, views: views.collect(), scratch: 0..0, variation };
            units.push(Unit { position: index, launches: Vec::new(), footprint: None, effects });
        }
        let buffers = of_buffers(&units);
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
