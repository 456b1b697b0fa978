//! The Rust types that buffers and tensors hold.

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use crate::DType;

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that has a [`DType`].
pub trait Element: Copy + sealed::Sealed {
    /// That type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f16: F16, bf16: Bf16, f32: F32, f64: F64, Complex32: C64, Complex64: C128);
elements!(i32: I32, i64: I64, u8: U8);
