//! The ops of the program format, checked and typed.
//!
//! The host validates with [`Op::parse`] before any plugin sees a descriptor, and a plugin calls
//! it again for the typed form. Their meaning is in `docs/program-format.md`.
//!
//! The meaning of each variant of [`Op`] is fixed, and its modes are closed, so that a plugin can
//! match them all. When an op gains a field or a mode, a descriptor that uses it gets a new variant,
//! which an older plugin refuses. It never computes the op without that field.
//! Activations and the functions of expressions may grow, and a plugin refuses those it lacks.

// Each field is the program format's field of the same name.
#![allow(missing_docs)]

mod attention;
mod bundle;
mod collective;
mod fft;
mod fields;
mod fused;
mod gemm;
mod indexing;
mod map;
mod quantized;
mod reduce;
mod rows;
mod sample;
mod sort;
mod window;

pub use attention::Attention;
pub use bundle::{Bundle, Overlap};
pub use collective::{Collective, Combine, Pattern};
pub use fft::{Fft, FftMode};
use fields::Fields;
pub use fields::Invalid;
pub(crate) use fields::Named;
pub use fused::Fused;
pub use gemm::Gemm;
pub use indexing::{Gather, Indexing, Scatter, ScatterMode};
pub use map::Map;
pub use quantized::{IntegerGemm, QuantizedGemm};
pub use reduce::{Reduce, ReduceMode, Reduction, ReductionMode, Scan, ScanMode};
pub use rows::{Norm, NormMode, Softmax};
pub use sample::{GridSample, Interpolation, Outside, Resize};
pub use sort::Sort;
pub use window::{Conv, ConvPass, Pool, PoolMode, Window};

use crate::expr::{Unary, named};
use crate::{Access, Descriptor, Kind, quoted};

named! {
    /// A function applied to each element of a result.
    #[non_exhaustive]
    Activation { Relu "relu", Gelu "gelu", GeluTanh "gelu_tanh", Silu "silu" }
}

impl From<Activation> for Unary {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Relu => Self::Relu,
            Activation::Gelu => Self::Gelu,
            Activation::GeluTanh => Self::GeluTanh,
            Activation::Silu => Self::Silu,
        }
    }
}

named! {
    /// Whether `f32` products may round their inputs, as TF32 does.
    #[non_exhaustive]
    Precision { Full "full", Fast "fast" }
}

impl Precision {
    /// Whether `f32` inputs may be rounded to TF32.
    pub const fn allows_tf32(self) -> bool {
        match self {
            Self::Full => false,
            Self::Fast => true,
        }
    }
}

/// The op that compiles a host's own GPU kernel, from the attributes `source`, `entry`, `grid` and
/// `block`. No program file and no safe call can ask for it.
pub const SOURCE_KERNEL: &str = "source_kernel";

/// A checked operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Op {
    Gemm(Gemm),
    /// A convolution, or one of its gradients.
    Conv(Conv),
    Pool(Pool),
    Norm(Norm),
    Softmax(Softmax),
    Attention(Attention),
    Fft(Fft),
    Map(Map),
    Reduce(Reduce),
    Gather(Gather),
    Scatter(Scatter),
    Collective(Collective),
    /// An `attention` with a mask, a window or a soft cap.
    MaskedAttention(Attention),
    /// A `pool` with dilation or indices.
    ExtendedPool(Pool),
    /// A `reduce` that is no [`Reduce`].
    Reduction(Reduction),
    /// A gather or a scatter that is no [`Gather`] or [`Scatter`].
    Indexing(Indexing),
    Scan(Scan),
    Sort(Sort),
    Resize(Resize),
    GridSample(GridSample),
    QuantizedGemm(QuantizedGemm),
    IntegerGemm(IntegerGemm),
}

/// What must be known of an op before its fields can be read.
#[derive(Debug)]
#[doc(hidden)]
pub struct Schema {
    pub op: &'static str,
    pub kind: Kind,
    /// The operands that are only read.
    reads: &'static [&'static str],
    /// The operands that are read, and may be the very same view as a written one.
    in_place: &'static [&'static str],
    writes: &'static [&'static str],
    /// Whether the op writes every element of its written operands, or only updates some.
    write_access: Access,
    parse: fn(&mut Fields<'_>) -> Result<Op, Invalid>,
}

/// Each line has the kind of library that serves an op, the op's name, the operands that it reads,
/// those that may be in place, how it writes which operands, its parser, and what makes an [`Op`].
macro_rules! schemas {
    ($(
        $kind:ident $op:literal $reads:tt $in_place:tt $access:ident $writes:tt
        $parse:path => $into_op:path;
    )*) => {
        const SCHEMAS: &[Schema] = &[$(Schema {
            op: $op,
            kind: Kind::$kind,
            reads: &$reads,
            in_place: &$in_place,
            writes: &$writes,
            write_access: Access::$access,
            parse: |fields| $parse(fields).map($into_op),
        }),*];
    };
}

schemas! {
    BLAS "gemm" ["a", "b", "bias"] ["c"] Write ["out"] Gemm::parse => Op::Gemm;
    BLAS "quantized_gemm" ["a", "b", "scales", "zero_points", "bias"] [] Write ["out"]
        QuantizedGemm::parse => Op::QuantizedGemm;
    BLAS "integer_gemm" ["a", "b", "a_zero_point", "b_zero_point"] [] Write ["out"]
        IntegerGemm::parse => Op::IntegerGemm;
    DNN "conv" ["x", "w", "bias"] ["residual"] Write ["out"] Conv::forward => Op::Conv;
    DNN "conv_grad_input" ["dy", "w"] [] Write ["out"] Conv::grad_input => Op::Conv;
    DNN "conv_grad_filter" ["x", "dy"] [] Write ["out"] Conv::grad_filter => Op::Conv;
    DNN "pool" ["x"] [] Write ["out", "indices"] Pool::parse => Pool::into_op;
    DNN "norm" ["scale", "bias"] ["x", "residual"] Write ["out", "sum"] Norm::parse => Op::Norm;
    DNN "softmax" [] ["x"] Write ["out"] Softmax::parse => Op::Softmax;
    DNN "attention" ["q", "k", "v", "lengths", "mask"] [] Write ["out"]
        Attention::parse => Attention::into_op;
    FFT "fft" [] ["x"] Write ["out"] Fft::parse => Op::Fft;
    KERNELS "map" [] [] Write ["out"] Map::parse => Op::Map;
    KERNELS "reduce" ["x"] [] Write ["out"] Reduction::parse => Reduction::into_op;
    KERNELS "scan" ["x"] [] Write ["out"] Scan::parse => Op::Scan;
    KERNELS "sort" ["x"] [] Write ["out", "indices"] Sort::parse => Op::Sort;
    KERNELS "gather" ["table", "indices"] [] Write ["out"] Indexing::parse => Indexing::into_op;
    KERNELS "gather_elements" ["table", "indices"] [] Write ["out"] Indexing::parse => Op::Indexing;
    KERNELS "gather_nd" ["table", "indices"] [] Write ["out"] Indexing::parse => Op::Indexing;
    KERNELS "scatter" ["updates", "indices"] [] Update ["out"] Indexing::parse => Indexing::into_op;
    KERNELS "scatter_elements" ["updates", "indices"] [] Update ["out"]
        Indexing::parse => Op::Indexing;
    KERNELS "scatter_nd" ["updates", "indices"] [] Update ["out"] Indexing::parse => Op::Indexing;
    KERNELS "resize" ["x"] [] Write ["out"] Resize::parse => Op::Resize;
    KERNELS "grid_sample" ["x", "grid"] [] Write ["out"] GridSample::parse => Op::GridSample;
    COLLECTIVES "all_reduce" [] ["x"] Write ["out"] Collective::all_reduce => Op::Collective;
    COLLECTIVES "all_gather" ["x"] [] Write ["out"] Collective::all_gather => Op::Collective;
    COLLECTIVES "reduce_scatter" ["x"] [] Write ["out"] Collective::reduce_scatter => Op::Collective;
    COLLECTIVES "broadcast" [] ["x"] Write ["out"] Collective::broadcast => Op::Collective;
}

/// The names that mean the format's op in a library of any kind. The list never grows, since a
/// plugin may already have an op of its own under any other name.
#[rustfmt::skip]
const RESERVED: &[&str] = &[
    "gemm", "conv", "conv_grad_input", "conv_grad_filter", "pool", "norm", "softmax", "attention",
    "fft", "map", "reduce", "gather", "scatter", "all_reduce", "all_gather", "reduce_scatter",
    "broadcast",
];

impl Schema {
    /// The schema of every op.
    pub const ALL: &[Self] = SCHEMAS;

    /// The schema of the op of this name.
    pub fn of(op: &str) -> Result<&'static Self, Invalid> {
        SCHEMAS.iter().find(|schema| schema.op == op).ok_or_else(|| {
            /// A longer name is no misspelt op, and would make the list too long for one line.
            const MAX_MISSPELT_BYTES: usize = 20;
            let known: Vec<_> = SCHEMAS.iter().map(|schema| schema.op).collect();
            let hint = if op.len() <= MAX_MISSPELT_BYTES {
                format!("the ops are {}", known.join(", "))
            } else {
                "the program format lists the ops".to_owned()
            };
            Invalid::new("op", format!("is {}; {hint}", quoted(op)))
        })
    }

    /// The schema of `op` in a library of `kind`, unless the op is that library's own.
    pub fn in_library(kind: &Kind, op: &str) -> Option<&'static Self> {
        let schema = SCHEMAS.iter().find(|schema| schema.op == op)?;
        (schema.kind == *kind || RESERVED.contains(&op)).then_some(schema)
    }

    /// Refuses an op of the format that belongs to another kind. The executor takes that for the
    /// library's own op, and so does not keep its empty results away.
    pub fn require_in_library(kind: &Kind, op: &str) -> Result<(), Invalid> {
        let schema = Self::of(op)?;
        if Self::in_library(kind, op).is_some() {
            return Ok(());
        }
        Err(Invalid::new("op", format!("is of the kind `{}`, and not of `{kind}`", schema.kind)))
    }

    /// What the op does with `field`, if that is one of its operands.
    pub fn access(&self, field: &str) -> Option<Access> {
        if self.writes.contains(&field) {
            return Some(self.write_access);
        }
        (self.reads.contains(&field) || self.allows_in_place(field)).then_some(Access::Read)
    }

    /// Whether the read operand `field` may be the very same view as a written one, so that the
    /// op overwrites that input with its result. It is false for a field that the op does not read.
    pub fn allows_in_place(&self, field: &str) -> bool {
        self.in_place.contains(&field) || (self.op == "map" && field.starts_with(Map::INPUT_PREFIX))
    }
}

impl Op {
    /// Checks `descriptor`, and gives its typed form.
    pub fn parse(descriptor: &Descriptor) -> Result<Self, Invalid> {
        let schema = Schema::of(&descriptor.op)?;
        let mut fields = Fields::new(descriptor, schema)?;
        let op = (schema.parse)(&mut fields)?;
        fields.finish()?;
        Ok(op)
    }
}
