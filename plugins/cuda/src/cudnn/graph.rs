//! Builds a graph of cuDNN's operations.

use std::ffi::c_int;

use stream_executor_gpu::Owned;
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::Cudnn;
use super::api::*;
use super::descriptor::Value;

/// Where a launch finds a tensor.
#[derive(Clone, Copy)]
pub(super) enum Binding {
    /// At this place among the call's pointers.
    Pointer(usize),
    /// The tensor is a scalar on the host, with these bits.
    Scalar(u32),
}

/// The index of a tensor in its graph.
#[derive(Clone, Copy)]
pub(super) struct Tensor(usize);

/// What a graph keeps of each of its tensors.
pub(super) struct TensorEntry {
    pub descriptor: Owned,
    layout: Layout,
    /// `None` for a tensor that exists only inside a kernel.
    pub binding: Option<Binding>,
}

pub(super) struct Graph<'a> {
    pub library: &'a Cudnn,
    /// A tensor's id is its index here, plus 1.
    pub tensors: Vec<TensorEntry>,
    pub operations: Vec<Owned>,
    /// The descriptors of settings that the operations refer to.
    pub settings: Vec<Owned>,
}

fn datatype(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F16 => Ok(CUDNN_DATA_HALF),
        DType::Bf16 => Ok(CUDNN_DATA_BFLOAT16),
        DType::F32 => Ok(CUDNN_DATA_FLOAT),
        DType::F64 => Ok(CUDNN_DATA_DOUBLE),
        DType::I32 => Ok(CUDNN_DATA_INT32),
        // Only the masks inside attention's graph are `u8`. No op gives cuDNN an operand of bytes.
        DType::U8 => Ok(CUDNN_DATA_BOOLEAN),
        other => Err(Error::Unsupported(format!("cuDNN is given no {other} tensors"))),
    }
}

pub(super) fn type_value(dtype: DType) -> Result<Value<'static>> {
    Ok(Value::Enum(CUDNN_TYPE_DATA_TYPE, datatype(dtype)?))
}

pub(super) fn signed(values: impl IntoIterator<Item = usize>) -> Vec<i64> {
    values.into_iter().map(|value| value as i64).collect()
}

impl<'a> Graph<'a> {
    pub fn new(library: &'a Cudnn) -> Self {
        Self { library, tensors: Vec::new(), operations: Vec::new(), settings: Vec::new() }
    }

    pub fn tensor(&mut self, layout: Layout, binding: Option<Binding>) -> Result<Tensor> {
        let is_scalar = matches!(binding, Some(Binding::Scalar(_)));
        let descriptor = self.library.describe(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_DATA_TYPE, type_value(layout.dtype)?),
                (
                    CUDNN_ATTR_TENSOR_DIMENSIONS,
                    Value::Integers(&signed(layout.shape.iter().copied())),
                ),
                (
                    CUDNN_ATTR_TENSOR_STRIDES,
                    Value::Integers(&signed(layout.strides.iter().copied())),
                ),
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(&[self.tensors.len() as i64 + 1])),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integers(&[16])),
                (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Value::Flag(binding.is_none())),
                (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Value::Flag(is_scalar)),
            ],
        )?;
        self.tensors.push(TensorEntry { descriptor, layout, binding });
        Ok(Tensor(self.tensors.len() - 1))
    }

    pub fn operand(&mut self, layout: Layout, pointer: usize) -> Result<Tensor> {
        self.tensor(layout, Some(Binding::Pointer(pointer)))
    }

    /// An `f32` or an `i32` for a graph of four axes.
    pub fn scalar(&mut self, dtype: DType, bits: u32) -> Result<Tensor> {
        self.tensor(Layout::dense(dtype, [1; 4]), Some(Binding::Scalar(bits)))
    }

    /// An intermediate result of the shape of `like`.
    pub fn like(&mut self, like: Tensor, dtype: DType) -> Result<Tensor> {
        self.tensor(Layout { dtype, ..self.tensors[like.0].layout.clone() }, None)
    }

    /// Adds an operation of `kind`. Its settings, its tensors and its other values each come with
    /// the attribute that takes them.
    pub fn operation(
        &mut self,
        kind: c_int,
        (settings_attribute, settings): (c_int, Owned),
        tensors: &[(c_int, Tensor)],
        others: &[(c_int, Value<'_>)],
    ) -> Result<()> {
        let mut attributes = vec![(settings_attribute, Value::Descriptor(&settings))];
        for &(attribute, Tensor(index)) in tensors {
            attributes.push((attribute, Value::Descriptor(&self.tensors[index].descriptor)));
        }
        attributes.extend_from_slice(others);
        self.operations.push(self.library.describe(kind, &attributes)?);
        self.settings.push(settings);
        Ok(())
    }

    /// An element-wise operation on up to three inputs, into `out`.
    pub fn pointwise_into(
        &mut self,
        mode: c_int,
        extra: Option<(c_int, Value<'_>)>,
        inputs: &[Tensor],
        out: Tensor,
    ) -> Result<Tensor> {
        let arithmetic = self.tensors[out.0].layout.dtype.accumulator();
        let basic = [
            (CUDNN_ATTR_POINTWISE_MODE, Value::Enum(CUDNN_TYPE_POINTWISE_MODE, mode)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, type_value(arithmetic)?),
        ];
        let settings = self.library.describe(
            CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
            &[&basic[..], extra.as_slice()].concat(),
        )?;
        let slots = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let tensors: Vec<_> = slots
            .into_iter()
            .zip(inputs.iter().copied())
            .chain([(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out)])
            .collect();
        let settings = (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings);
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, settings, &tensors, &[])
            .map(|()| out)
    }

    /// An element-wise operation whose result has `dtype`, and the shape of the first input.
    pub fn pointwise(&mut self, mode: c_int, inputs: &[Tensor], dtype: DType) -> Result<Tensor> {
        let out = self.like(inputs[0], dtype)?;
        self.pointwise_into(mode, None, inputs, out)
    }

    /// Adds each of `addends` to `value`, and applies `activation`. The last of these writes `out`.
    pub fn epilogue(
        &mut self,
        mut value: Tensor,
        addends: &[Tensor],
        activation: Option<Activation>,
        out: Tensor,
    ) -> Result<()> {
        let mode = |activation| match activation {
            Activation::Relu => Ok(CUDNN_POINTWISE_RELU_FWD),
            Activation::Gelu => Ok(CUDNN_POINTWISE_GELU_FWD),
            Activation::GeluTanh => Ok(CUDNN_POINTWISE_GELU_APPROX_TANH_FWD),
            Activation::Silu => Ok(CUDNN_POINTWISE_SWISH_FWD),
            other => Err(Error::Unsupported(format!("cuDNN has no {}", other.name()))),
        };
        let activation_mode = activation.map(mode).transpose()?;
        for (index, &addend) in addends.iter().enumerate() {
            let is_last = index + 1 == addends.len() && activation_mode.is_none();
            let sum = if is_last { out } else { self.like(out, DType::F32)? };
            value = self.pointwise_into(CUDNN_POINTWISE_ADD, None, &[value, addend], sum)?;
        }
        if let Some(mode) = activation_mode {
            let keep_nan = (
                CUDNN_ATTR_POINTWISE_NAN_PROPAGATION,
                Value::Enum(CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN),
            );
            let extra = if mode == CUDNN_POINTWISE_RELU_FWD { Some(keep_nan) } else { None };
            self.pointwise_into(mode, extra, &[value], out)?;
        }
        Ok(())
    }

    /// Each element's position along an axis of `of`.
    pub fn positions(&mut self, of: Tensor, axis: i64) -> Result<Tensor> {
        let out = self.like(of, DType::I32)?;
        self.pointwise_into(
            CUDNN_POINTWISE_GEN_INDEX,
            Some((CUDNN_ATTR_POINTWISE_AXIS, Value::Integers(&[axis]))),
            &[of],
            out,
        )
    }

    /// A reduction over the last axis, in `f32`.
    pub fn reduce_rows(&mut self, operator: c_int, x: Tensor) -> Result<Tensor> {
        let mut shape = self.tensors[x.0].layout.shape.clone();
        if let Some(last) = shape.last_mut() {
            *last = 1;
        }
        let out = self.tensor(Layout::dense(DType::F32, shape), None)?;
        let settings = self.library.describe(
            CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
            &[
                (
                    CUDNN_ATTR_REDUCTION_OPERATOR,
                    Value::Enum(CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator),
                ),
                (CUDNN_ATTR_REDUCTION_COMP_TYPE, type_value(DType::F32)?),
            ],
        )?;
        let tensors = [
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out),
        ];
        let settings = (CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings);
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, settings, &tensors, &[])
            .map(|()| out)
    }

    /// `out = a·b`, summed in `f32`. `limits` shorten some of its sizes for each matrix of the
    /// batch.
    pub fn matmul(&mut self, [a, b, out]: [Tensor; 3], limits: &[(c_int, Tensor)]) -> Result<()> {
        let settings = self.library.describe(
            CUDNN_BACKEND_MATMUL_DESCRIPTOR,
            &[(CUDNN_ATTR_MATMUL_COMP_TYPE, type_value(DType::F32)?)],
        )?;
        let tensors = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, out),
        ];
        let settings = (CUDNN_ATTR_OPERATION_MATMUL_DESC, settings);
        self.operation(
            CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
            settings,
            &[&tensors[..], limits].concat(),
            &[],
        )
    }
}

#[test]
fn every_type_is_refused_or_has_a_code_of_its_own() {
    let mut codes = std::collections::HashSet::new();
    for &dtype in DType::ALL {
        match datatype(dtype) {
            Ok(code) => assert!(codes.insert(code), "{dtype} has the code of another type"),
            Err(error) => assert!(!dtype.is_float(), "{error}"),
        }
    }
}
