//! How much the results of two right runs of a thunk may differ.

use stream_executor_sdk::ops::ScatterMode;

use crate::planning::lowered::LoweredOp;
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
pub(super) struct Variation {
    pub repeatability: Repeatability,
    /// The error of one thunk in the coarsest type on the way, as a share of the largest result.
    pub rounding: f64,
    /// The thunks on the longest way from one that is not reproducible, without that one.
    pub depth: usize,
}

impl Variation {
    /// The variation of a thunk whose inputs do not vary.
    pub fn of(descriptor: &Descriptor, op: &LoweredOp) -> Self {
        let repeatability = if op.calls.iter().all(|call| call.plan.is_reproducible) {
            Repeatability::Exact
        } else if is_replacing_scatter(descriptor) {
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

    /// The variation of the same thunk, when one of its inputs varies as `input` does.
    pub fn after(self, input: Self) -> Self {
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
    pub fn tolerance(self) -> f64 {
        let thunks = (self.depth + 1) as f64;
        (self.rounding * thunks.sqrt()).min(MAX_TOLERANCE)
    }
}

fn is_replacing_scatter(descriptor: &Descriptor) -> bool {
    let replace = Attribute::from(ScatterMode::Replace);
    descriptor.op.starts_with("scatter")
        && descriptor.attribute("mode").is_none_or(|it| *it == replace)
}

/// The tolerance that `check` gives one op in this type. A type that has none must match exactly.
pub(super) fn rounding(dtype: DType) -> f64 {
    Tolerance::OfType.share(dtype).unwrap_or(0.0)
}
