//! The names of the compiler's passes.

use std::fmt;
use std::str::FromStr;

use stream_executor_sdk::quoted;

use super::error::{Error, list};

/// A rewrite of a program at initialize, which keeps what the program computes.
///
/// Each can be [skipped](crate::Options::skip_pass).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// Removes thunks whose results are never used.
    DeadCode,
    /// Removes a copy whose readers can take a view of its source.
    CopyElimination,
    /// Removes a thunk that repeats an earlier one.
    CommonSubexpressions,
    /// Makes one `attention` of two products with a softmax between them.
    Attention,
    /// Stores each temporary in the order that suits its readers, such as channels-last.
    Layout,
    /// Makes one `norm` of a layer or RMS norm that is spelled out, and of the sum before it.
    Norms,
    /// Runs the thunks that depend on constants alone once, and keeps only their results.
    ConstantFolding,
    /// Moves a constant scale and shift of each channel, such as a batch norm, into the weights
    /// and the bias of the product before it.
    ScaleFolding,
    /// Merges a `map` with the `map`, `gemm` or `conv` before it.
    Fusion,
    /// Finds GELU and SiLU where they are spelled out, so that a product can apply them.
    Activations,
    /// Makes one `gemm` of those that multiply the same matrix by constant weights.
    ProductMerging,
    /// Has a thunk write its result where a copy would put it, as in a concatenation.
    Placement,
    /// Has a product apply the whole `map` after it, if its library takes such epilogues.
    Epilogues,
    /// Gives a library the neighbouring thunks that it can do in one launch.
    Bundles,
}

impl Pass {
    /// Every pass, in the order in which they run.
    pub const ALL: &[Self] = &[
        Self::DeadCode,
        Self::CopyElimination,
        Self::CommonSubexpressions,
        Self::Attention,
        Self::Layout,
        Self::Norms,
        Self::ConstantFolding,
        Self::ScaleFolding,
        Self::Fusion,
        Self::Activations,
        Self::ProductMerging,
        Self::Placement,
        Self::Epilogues,
        Self::Bundles,
    ];

    /// How the command spells it, as in `dead-code`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::DeadCode => "dead-code",
            Self::CopyElimination => "copy-elimination",
            Self::CommonSubexpressions => "common-subexpressions",
            Self::Attention => "attention",
            Self::Layout => "layout",
            Self::Norms => "norms",
            Self::ConstantFolding => "constant-folding",
            Self::ScaleFolding => "scale-folding",
            Self::Fusion => "fusion",
            Self::Activations => "activations",
            Self::ProductMerging => "product-merging",
            Self::Placement => "placement",
            Self::Epilogues => "epilogues",
            Self::Bundles => "bundles",
        }
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Pass {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|pass| pass.name() == name).ok_or_else(|| {
            Error::argument(
                quoted(name),
                format!("is no pass; choose one of [{}]", list(Self::ALL)),
            )
        })
    }
}
