//! The contents of a buffer on the host, one number at a time.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::unknown;
use crate::{DType, Layout, Result, Tensor};

/// The real types that the reference can read and write.
///
/// Unlike [`DType`], this enum is closed, so the compiler finds each `match` that lacks a new type.
#[derive(Clone, Copy)]
enum Scalar {
    F16,
    Bf16,
    F32,
    F64,
    Bool,
    /// Any other integer type, with its least and its greatest value.
    Integer {
        least: i128,
        greatest: i128,
    },
}

impl Scalar {
    /// The type of each real part of an element.
    fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F16 => Ok(Self::F16),
            DType::Bf16 => Ok(Self::Bf16),
            DType::F32 | DType::C64 => Ok(Self::F32),
            DType::F64 | DType::C128 => Ok(Self::F64),
            DType::Bool => Ok(Self::Bool),
            other => {
                let range = other.integer_range().ok_or_else(|| unknown("type", other.name()))?;
                Ok(Self::Integer { least: *range.start(), greatest: *range.end() })
            }
        }
    }
}

/// A number of any real type, exactly.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Number {
    Real(f64),
    Integer(i128),
}

impl Number {
    pub fn is_nan(self) -> bool {
        matches!(self, Self::Real(value) if value.is_nan())
    }
}

/// The value of the integer type `dtype` that has the same low bits.
pub(super) fn wrap(value: i128, dtype: DType) -> i128 {
    let Some(range) = dtype.integer_range() else { return value };
    let (least, greatest) = range.into_inner();
    least + (value.wrapping_sub(least) & (greatest - least))
}

/// A buffer as its real parts: a complex element takes two positions.
#[derive(Clone)]
pub(crate) struct Array {
    dtype: DType,
    scalar: Scalar,
    bytes: Vec<u8>,
}

impl Array {
    fn from_bytes(dtype: DType, bytes: Vec<u8>) -> Result<Self> {
        Ok(Self { dtype: dtype.real(), scalar: Scalar::of(dtype)?, bytes })
    }

    pub fn zeros(dtype: DType, elements: usize) -> Result<Self> {
        Self::from_bytes(dtype, vec![0; elements * dtype.size()])
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        Self::from_bytes(tensor.dtype(), tensor.bytes()?.into_owned())
    }

    pub fn to_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_bytes(dtype, shape, self.bytes.clone())
    }

    /// The type of the number at each position, which is never a complex type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn bits(&self, at: usize) -> &[u8] {
        let size = self.dtype.size();
        &self.bytes[at * size..(at + 1) * size]
    }

    pub fn set_bits(&mut self, at: usize, bits: &[u8]) {
        self.bytes[at * bits.len()..(at + 1) * bits.len()].copy_from_slice(bits);
    }

    pub fn real(&self, at: usize) -> f64 {
        match self.scalar {
            Scalar::F16 => read::<f16>(self.bits(at)).into(),
            Scalar::Bf16 => read::<bf16>(self.bits(at)).into(),
            Scalar::F32 => read::<f32>(self.bits(at)).into(),
            Scalar::F64 => read(self.bits(at)),
            Scalar::Bool | Scalar::Integer { .. } => self.integer(at) as f64,
        }
    }

    /// Reads an integer exactly, and truncates a float.
    pub fn integer(&self, at: usize) -> i128 {
        match self.scalar {
            Scalar::Bool => (self.bits(at) != [0]).into(),
            Scalar::Integer { .. } => {
                let unsigned =
                    self.bits(at).iter().rfold(0, |high, &byte| high << 8 | i128::from(byte));
                wrap(unsigned, self.dtype)
            }
            Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64 => self.real(at) as i128,
        }
    }

    /// Rounds to a float type. For an integer type it truncates and saturates, with NaN as 0.
    pub fn set_real(&mut self, at: usize, value: f64) {
        match self.scalar {
            Scalar::F16 => self.set_bits(at, &f16::from_f32(value as f32).to_ne_bytes()),
            Scalar::Bf16 => self.set_bits(at, &bf16::from_f32(value as f32).to_ne_bytes()),
            Scalar::F32 => self.set_bits(at, &(value as f32).to_ne_bytes()),
            Scalar::F64 => self.set_bits(at, &value.to_ne_bytes()),
            Scalar::Bool => self.set_integer(at, (value != 0.0).into()),
            Scalar::Integer { least, greatest } => {
                self.set_integer(at, (value as i128).clamp(least, greatest))
            }
        }
    }

    /// Wraps to an integer type, and rounds to a float type.
    pub fn set_integer(&mut self, at: usize, value: i128) {
        match self.scalar {
            Scalar::Bool => self.set_bits(at, &[u8::from(value != 0)]),
            Scalar::Integer { .. } => self.set_bits(at, &value.to_le_bytes()[..self.dtype.size()]),
            Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64 => {
                self.set_real(at, value as f64);
            }
        }
    }

    pub fn number(&self, at: usize) -> Number {
        if self.dtype.is_integer() {
            Number::Integer(self.integer(at))
        } else {
            Number::Real(self.real(at))
        }
    }

    pub fn set_number(&mut self, at: usize, number: Number) {
        match number {
            Number::Real(value) => self.set_real(at, value),
            Number::Integer(value) => self.set_integer(at, value),
        }
    }

    /// Formats one number for a message.
    pub fn show(&self, at: usize) -> String {
        match self.scalar {
            Scalar::F64 => format!("{:?}", self.real(at)),
            Scalar::F16 | Scalar::Bf16 | Scalar::F32 => format!("{:?}", self.real(at) as f32),
            Scalar::Bool | Scalar::Integer { .. } => self.integer(at).to_string(),
        }
    }
}

/// Where in its array each real part of a view lies, in row-major order.
pub(crate) fn positions(view: &Layout) -> Vec<usize> {
    let view = view.as_real();
    let mut positions = vec![view.offset];
    for (size, stride) in view.axes() {
        let along_axis = |start: usize| (0..size).map(move |index| start + index * stride);
        positions = positions.into_iter().flat_map(along_axis).collect();
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_reads_and_writes_every_type() {
        for &dtype in DType::ALL {
            let mut array = Array::zeros(dtype, 2).unwrap();
            array.set_real(0, 1.5);
            array.set_integer(1, 3);
            let expected = if dtype.is_integer() { 1.0 } else { 1.5 };
            assert_eq!(array.real(0), expected, "{dtype}");
            let whole: u8 = if dtype == DType::Bool { 1 } else { 3 };
            assert_eq!(array.real(1), f64::from(whole), "{dtype}");
            assert_eq!(array.integer(1), whole.into(), "{dtype}");
        }
    }
}
