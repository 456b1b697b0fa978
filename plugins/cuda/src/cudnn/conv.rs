//! The graph of a convolution, with as much of its epilogue as was asked for.

use std::ffi::c_int;

use stream_executor_gpu::{Call, ConvCall};
use stream_executor_sdk::ops::{Activation, ConvPass, Precision, Window};
use stream_executor_sdk::{DType, Layout, Result};

use super::Cudnn;
use super::api::*;
use super::descriptor::Value;
use super::engine::Demands;
use super::graph::{Graph, Tensor, signed, type_value};

pub(super) fn plan(library: &Cudnn, call: &ConvCall) -> Result<Box<dyn Call>> {
    let (mut graph, [x, w, y]) = (Graph::new(library), call.layouts());
    let (x, w, out) = (graph.operand(x, 0)?, graph.operand(w, 1)?, graph.operand(y.clone(), 2)?);

    // Each step of the epilogue, with its second input.
    let mut steps = Vec::new();
    if call.residual {
        steps.push((CUDNN_POINTWISE_ADD, Some(graph.operand(y.clone(), 3)?)));
    }
    if call.epilogue.bias {
        let along = |channels, others| {
            (0..y.rank()).map(|axis| if axis == 1 { channels } else { others }).collect::<Vec<_>>()
        };
        let bias = Layout::strided(call.dtype, along(call.filters, 1), along(1, call.filters));
        steps.push((CUDNN_POINTWISE_ADD, Some(graph.operand(bias, 4)?)));
    }
    steps.extend(call.epilogue.activation.map(|activation| (mode(activation), None)));

    let mut value = if steps.is_empty() { out } else { graph.like(out, DType::F32)? };
    convolve(&mut graph, call, [x, w, value])?;
    for (index, &(mode, other)) in steps.iter().enumerate() {
        let result = if index + 1 == steps.len() { out } else { graph.like(out, DType::F32)? };
        let keep_nan = (
            CUDNN_ATTR_POINTWISE_NAN_PROPAGATION,
            Value::Enum(CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN),
        );
        let extra = (mode == CUDNN_POINTWISE_RELU_FWD).then_some(keep_nan);
        value =
            graph.pointwise_into(mode, extra, &[&[value], other.as_slice()].concat(), result)?;
    }
    let exact_inputs = call.dtype == DType::F32 && call.precision == Precision::Full;
    graph.build(Demands { exact_inputs, last_resorts: steps.is_empty() })
}

fn mode(activation: Activation) -> c_int {
    match activation {
        Activation::Relu => CUDNN_POINTWISE_RELU_FWD,
        Activation::Gelu => CUDNN_POINTWISE_GELU_FWD,
        Activation::GeluTanh => CUDNN_POINTWISE_GELU_APPROX_TANH_FWD,
        Activation::Silu => CUDNN_POINTWISE_SWISH_FWD,
    }
}

fn convolve(graph: &mut Graph<'_>, call: &ConvCall, [x, w, y]: [Tensor; 3]) -> Result<()> {
    let each = |field: fn(&Window) -> usize| signed(call.windows.iter().map(field));
    // The number of groups follows from the shapes.
    let settings = graph.library.describe(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, type_value(call.dtype.accumulator())),
            (
                CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                Value::Enum(CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION),
            ),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integers(&[call.windows.len() as i64])),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&each(|window| window.before))),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&each(|window| window.after))),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&each(|window| window.dilation))),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&each(|window| window.stride))),
        ],
    )?;
    let (kind, [of_settings, of_x, of_w, of_y, alpha, beta]) = match call.pass {
        ConvPass::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvPass::GradInput => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvPass::GradFilter => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    };
    let scalar = |value: f32| {
        if call.dtype == DType::F64 { Value::Double(value.into()) } else { Value::Single(value) }
    };
    graph.operation(
        kind,
        (of_settings, settings),
        &[(of_x, x), (of_w, w), (of_y, y)],
        &[(alpha, scalar(1.0)), (beta, scalar(0.0))],
    )
}
