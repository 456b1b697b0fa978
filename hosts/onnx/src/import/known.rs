//! A value whose elements are known before the program runs.

use stream_executor::{Bool, DType, Element, Tensor};

use crate::error::{Checked, invalid};
use crate::graph::ValueId;

#[derive(Clone)]
pub(crate) struct Known {
    pub tensor: Tensor,
    /// The constant of the model that it is. One that has been computed may differ between shapes.
    pub stored: Option<ValueId>,
}

impl Known {
    pub fn derived(tensor: Tensor) -> Self {
        Self { tensor, stored: None }
    }

    /// The elements of an integer tensor. A `u64` past the range of `i64` saturates.
    pub fn integers(&self) -> Checked<Vec<i64>> {
        fn read<T: Element>(tensor: &Tensor, widen: fn(T) -> i64) -> Checked<Vec<i64>> {
            Ok(tensor.to_vec::<T>()?.into_iter().map(widen).collect())
        }
        let tensor = &self.tensor;
        match tensor.dtype() {
            DType::I64 => read::<i64>(tensor, i64::from),
            DType::I32 => read::<i32>(tensor, i64::from),
            DType::I16 => read::<i16>(tensor, i64::from),
            DType::I8 => read::<i8>(tensor, i64::from),
            DType::U64 => read::<u64>(tensor, |number| number.try_into().unwrap_or(i64::MAX)),
            DType::U32 => read::<u32>(tensor, i64::from),
            DType::U16 => read::<u16>(tensor, i64::from),
            DType::U8 => read::<u8>(tensor, i64::from),
            DType::Bool => read::<Bool>(tensor, |truth| bool::from(truth).into()),
            other => invalid!("it is given {other} where it needs integers"),
        }
    }

    /// The elements of any tensor.
    pub fn reals(&self) -> Checked<Vec<f64>> {
        if self.tensor.dtype().is_float() {
            return Ok(self.tensor.to_vec()?);
        }
        Ok(self.integers()?.into_iter().map(|number| number as f64).collect())
    }
}
