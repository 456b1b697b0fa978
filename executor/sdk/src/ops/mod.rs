//! The ops of the program format, checked and typed.
//!
//! The host validates with [`Op::parse`] before any plugin sees a descriptor, and a plugin calls
//! it again for the typed form. Their meaning is in `docs/program-format.md`.
//!
//! An op's modes are closed, so that a plugin can match them all: a new one would be a new op.
//! Activations and the functions of expressions may grow, and a plugin refuses those it lacks.

// Each field is the program format's field of the same name.
#![allow(missing_docs)]

mod attention;
mod collective;
mod fft;
mod fields;
mod gemm;
mod kernels;
mod rows;
mod window;

pub use attention::Attention;
pub use collective::{Collective, Combine, Pattern};
pub use fft::{Fft, FftMode};
use fields::Fields;
pub use fields::Invalid;
pub(crate) use fields::Named;
pub use gemm::Gemm;
pub use kernels::{Gather, Map, Reduce, ReduceMode, Scatter};
pub use rows::{Norm, NormMode, Softmax};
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
/// those that may be in place, how it writes which operands, and its variant of [`Op`] and parser.
macro_rules! schemas {
    ($(
        $kind:ident $op:literal $reads:tt $in_place:tt $access:ident $writes:tt
        $variant:ident($parse:expr);
    )*) => {
        const SCHEMAS: &[Schema] = &[$(Schema {
            op: $op,
            kind: Kind::$kind,
            reads: &$reads,
            in_place: &$in_place,
            writes: &$writes,
            write_access: Access::$access,
            parse: |fields| $parse(fields).map(Op::$variant),
        }),*];
    };
}

schemas! {
    BLAS "gemm" ["a", "b", "bias"] ["c"] Write ["out"] Gemm(Gemm::parse);
    DNN "conv" ["x", "w", "bias"] ["residual"] Write ["out"] Conv(Conv::forward);
    DNN "conv_grad_input" ["dy", "w"] [] Write ["out"] Conv(Conv::grad_input);
    DNN "conv_grad_filter" ["x", "dy"] [] Write ["out"] Conv(Conv::grad_filter);
    DNN "pool" ["x"] [] Write ["out"] Pool(Pool::parse);
    DNN "norm" ["scale", "bias"] ["x", "residual"] Write ["out", "sum"] Norm(Norm::parse);
    DNN "softmax" [] ["x"] Write ["out"] Softmax(Softmax::parse);
    DNN "attention" ["q", "k", "v", "lengths"] [] Write ["out"] Attention(Attention::parse);
    FFT "fft" [] ["x"] Write ["out"] Fft(Fft::parse);
    KERNELS "map" [] [] Write ["out"] Map(Map::parse);
    KERNELS "reduce" ["x"] [] Write ["out"] Reduce(Reduce::parse);
    KERNELS "gather" ["table", "indices"] [] Write ["out"] Gather(Gather::parse);
    KERNELS "scatter" ["updates", "indices"] [] Update ["out"] Scatter(Scatter::parse);
    COLLECTIVES "all_reduce" [] ["x"] Write ["out"] Collective(Collective::all_reduce);
    COLLECTIVES "all_gather" ["x"] [] Write ["out"] Collective(Collective::all_gather);
    COLLECTIVES "reduce_scatter" ["x"] [] Write ["out"] Collective(Collective::reduce_scatter);
    COLLECTIVES "broadcast" [] ["x"] Write ["out"] Collective(Collective::broadcast);
}

impl Schema {
    /// The schema of every op.
    pub const ALL: &[Self] = SCHEMAS;

    /// The schema of the op of this name.
    pub fn of(op: &str) -> Result<&'static Self, Invalid> {
        SCHEMAS.iter().find(|schema| schema.op == op).ok_or_else(|| {
            let known: Vec<_> = SCHEMAS.iter().map(|schema| schema.op).collect();
            Invalid::new("op", format!("is {}; the ops are {}", quoted(op), known.join(", ")))
        })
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
