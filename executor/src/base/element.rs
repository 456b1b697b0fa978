//! The Rust types that buffers and tensors hold.

use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use crate::DType;

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that has a [`DType`].
pub trait Element: Copy + sealed::Sealed {
    /// The type of a buffer or a tensor whose elements are this Rust type.
    const DTYPE: DType;
}

/// An element of [`DType::Bool`]. Unlike a `bool`, it may hold any byte, and is true unless that
/// is 0.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(Bool(byte): Bool) -> Self {
        byte != 0
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        bool::from(*self) == bool::from(*other)
    }
}

impl Eq for Bool {}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {
        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$dtype;
            }
        )*

        #[test]
        fn every_type_has_an_element_of_its_size() {
            let sizes = [$((DType::$dtype, size_of::<$type>())),*];
            for &dtype in DType::ALL {
                assert!(sizes.contains(&(dtype, dtype.size())), "`{dtype}` has no `Element`");
            }
        }
    };
}

elements!(
    f16: F16, bf16: Bf16, f32: F32, f64: F64, Complex32: C64, Complex64: C128,
    i32: I32, i64: I64, u8: U8, Bool: Bool, i8: I8, i16: I16, u16: U16, u32: U32, u64: U64
);
