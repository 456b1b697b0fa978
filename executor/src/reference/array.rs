//! The contents of a buffer on the host, one number at a time.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use crate::{DType, Layout, Result, Tensor};

/// A buffer as its real parts: a complex element takes two positions.
#[derive(Clone)]
pub(crate) struct Array {
    dtype: DType,
    bytes: Vec<u8>,
}

impl Array {
    pub fn zeros(dtype: DType, elements: usize) -> Self {
        Self { dtype: dtype.real(), bytes: vec![0; elements * dtype.size()] }
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype().real(), bytes: tensor.bytes()?.into_owned() })
    }

    pub fn to_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_bytes(dtype, shape, self.bytes.clone())
    }

    /// Never a complex type.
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
        match self.dtype {
            DType::F16 => read::<f16>(self.bits(at)).into(),
            DType::Bf16 => read::<bf16>(self.bits(at)).into(),
            DType::F32 => read::<f32>(self.bits(at)).into(),
            DType::F64 => read(self.bits(at)),
            _ => self.integer(at) as f64,
        }
    }

    /// For an array of integers.
    pub fn integer(&self, at: usize) -> i64 {
        match self.dtype {
            DType::I64 => read(self.bits(at)),
            DType::I32 => read::<i32>(self.bits(at)).into(),
            _ => self.bits(at)[0].into(),
        }
    }

    /// Rounds to a float type. For an integer type it truncates and saturates, with NaN as 0.
    pub fn set_real(&mut self, at: usize, value: f64) {
        match self.dtype {
            DType::F16 => self.set_bits(at, &f16::from_f32(value as f32).to_ne_bytes()),
            DType::Bf16 => self.set_bits(at, &bf16::from_f32(value as f32).to_ne_bytes()),
            DType::F32 => self.set_bits(at, &(value as f32).to_ne_bytes()),
            DType::F64 => self.set_bits(at, &value.to_ne_bytes()),
            DType::I64 => self.set_integer(at, value as i64),
            DType::I32 => self.set_integer(at, (value as i32).into()),
            _ => self.set_integer(at, (value as u8).into()),
        }
    }

    /// For an array of integers. It wraps.
    pub fn set_integer(&mut self, at: usize, value: i64) {
        match self.dtype {
            DType::I64 => self.set_bits(at, &value.to_ne_bytes()),
            DType::I32 => self.set_bits(at, &(value as i32).to_ne_bytes()),
            _ => self.set_bits(at, &[value as u8]),
        }
    }

    /// One number, for a message.
    pub fn show(&self, at: usize) -> String {
        match self.dtype {
            DType::F64 => format!("{:?}", self.real(at)),
            dtype if dtype.is_float() => format!("{:?}", self.real(at) as f32),
            _ => self.integer(at).to_string(),
        }
    }
}

/// Where in its array each real part of a view lies, in row-major order.
pub(crate) fn positions(view: &Layout) -> Vec<usize> {
    let view = view.as_real();
    view.axes().fold(vec![view.offset], |outer, (size, stride)| {
        outer.iter().flat_map(|start| (0..size).map(move |step| start + step * stride)).collect()
    })
}
