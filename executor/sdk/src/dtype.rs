//! The types of elements.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use stream_executor_abi as abi;

use crate::quoted;

/// Declares the enum, `ALL` and `name` from one list, so that neither can miss a type.
macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $code:path, $name:literal;)*) => {
        /// The type of an element.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i32)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant = $code,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in a program file.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

dtypes! {
    /// IEEE half precision.
    F16 = abi::F16, "f16";
    /// The upper half of an `f32`.
    Bf16 = abi::BF16, "bf16";
    /// Single precision.
    F32 = abi::F32, "f32";
    /// Double precision.
    F64 = abi::F64, "f64";
    /// A complex pair of `f32`.
    C64 = abi::C64, "c64";
    /// A complex pair of `f64`.
    C128 = abi::C128, "c128";
    /// A signed 32-bit integer.
    I32 = abi::I32, "i32";
    /// A signed 64-bit integer.
    I64 = abi::I64, "i64";
    /// A byte.
    U8 = abi::U8, "u8";
    /// A byte that is true unless it is 0. Arithmetic sees it as the integer 0 or 1.
    Bool = abi::BOOL, "bool";
    /// A signed 8-bit integer.
    I8 = abi::I8, "i8";
    /// A signed 16-bit integer.
    I16 = abi::I16, "i16";
    /// An unsigned 16-bit integer.
    U16 = abi::U16, "u16";
    /// An unsigned 32-bit integer.
    U32 = abi::U32, "u32";
    /// An unsigned 64-bit integer.
    U64 = abi::U64, "u64";
}

/// The kind of number that a type holds.
#[derive(Clone, Copy)]
enum Category {
    Float,
    Complex,
    Signed,
    Unsigned,
    Bool,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::C64 | Self::I64 | Self::U64 => 8,
            Self::C128 => 16,
        }
    }

    const fn category(self) -> Category {
        match self {
            Self::F16 | Self::Bf16 | Self::F32 | Self::F64 => Category::Float,
            Self::C64 | Self::C128 => Category::Complex,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => Category::Signed,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => Category::Unsigned,
            Self::Bool => Category::Bool,
        }
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.category(), Category::Float)
    }

    /// Whether this is `f16` or `bf16`. A size of two bytes does not tell, as an integer may have
    /// it.
    pub const fn is_16_bit_float(self) -> bool {
        self.is_float() && self.size() == 2
    }

    /// Whether this is `c64` or `c128`.
    pub const fn is_complex(self) -> bool {
        matches!(self.category(), Category::Complex)
    }

    /// Whether this is an integer type. `bool` counts as one.
    pub const fn is_integer(self) -> bool {
        matches!(self.category(), Category::Signed | Category::Unsigned | Category::Bool)
    }

    /// The values of an integer type.
    pub const fn integer_range(self) -> Option<RangeInclusive<i128>> {
        let count = 1i128 << (8 * self.real().size());
        match self.category() {
            Category::Signed => Some(-count / 2..=count / 2 - 1),
            Category::Unsigned => Some(0..=count - 1),
            Category::Bool => Some(0..=1),
            Category::Float | Category::Complex => None,
        }
    }

    /// The type that its elements are computed in: `f32`, `f64`, `i64` or `u64`. A complex type
    /// is computed part by part.
    pub const fn arithmetic(self) -> Self {
        match self {
            Self::U64 => Self::U64,
            _ if self.is_integer() => Self::I64,
            _ => self.real().accumulator(),
        }
    }

    /// The type of each part of a complex type. Any other type is its own.
    pub const fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            _ => self,
        }
    }

    /// The type that sums are kept in: `f32` for the 16-bit floats, else the type itself.
    pub const fn accumulator(self) -> Self {
        if self.is_16_bit_float() { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Reads a type from its [name](DType::name).
///
/// ```
/// # use stream_executor_sdk::DType;
/// assert_eq!("bf16".parse(), Ok(DType::Bf16));
/// ```
impl FromStr for DType {
    type Err = ParseDTypeError;

    fn from_str(name: &str) -> Result<Self, ParseDTypeError> {
        let found = Self::ALL.iter().find(|dtype| dtype.name() == name);
        found.copied().ok_or_else(|| ParseDTypeError { name: name.to_owned() })
    }
}

/// A text that is not the name of a [`DType`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not an element type; the types are {}", quoted(name), all_names())]
#[non_exhaustive]
pub struct ParseDTypeError {
    /// The text that was given.
    pub name: String,
}

fn all_names() -> String {
    let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_parsed_from_its_name() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string().parse(), Ok(dtype));
        }
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_list_of_types() {
        for name in ["float32", "F32", "f32 ", ""] {
            assert_eq!(name.parse::<DType>().unwrap_err().name, name);
        }
        let message = "half".parse::<DType>().unwrap_err().to_string();
        let (start, listed) = message.split_once("; the types are ").unwrap();
        assert_eq!(start, "`half` is not an element type");
        assert!(listed.split(", ").eq(DType::ALL.iter().map(|dtype| dtype.name())), "{message}");
    }
}
