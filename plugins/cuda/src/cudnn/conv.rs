//! The graph of a convolution, with as much of its epilogue as was asked for.

use std::ffi::c_int;

use stream_executor_gpu::{Call, ConvCall};
use stream_executor_sdk::ops::{ConvPass, Window};
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::Cudnn;
use super::api::*;
use super::descriptor::Value;
use super::engine::Requirements;
use super::graph::{Graph, Tensor, signed, type_value};

/// Before 9.3, some of cuDNN's kernels index a tensor with 32 bits, and fault on a larger one.
fn can_index(version: usize, elements: usize) -> bool {
    version >= 9_03_00 || i32::try_from(elements).is_ok()
}

pub(super) fn check_size(library: &Cudnn, call: &ConvCall) -> Result<()> {
    // SAFETY: the call only gives a number.
    let version = unsafe { library.api.cudnnGetVersion() };
    if call.layouts().iter().all(|layout| can_index(version, layout.len())) {
        return Ok(());
    }
    let reason = "this cuDNN may fault on 2^31 elements or more; install cuDNN 9.3 or later";
    Err(Error::Unsupported(reason.to_owned()))
}

pub(super) fn plan(library: &Cudnn, call: &ConvCall, variant: usize) -> Result<Box<dyn Call>> {
    let mut graph = Graph::new(library);
    let [x, w, y] = call.layouts();
    let x = graph.operand(x, 0)?;
    let w = graph.operand(w, 1)?;
    let out = graph.operand(y.clone(), 2)?;

    let mut addends = Vec::new();
    if call.residual {
        addends.push(graph.operand(y.clone(), 3)?);
    }
    if call.epilogue.bias {
        let along = |channels, others| {
            (0..y.rank()).map(|axis| if axis == 1 { channels } else { others }).collect::<Vec<_>>()
        };
        let bias = Layout::strided(call.dtype, along(call.filters, 1), along(1, call.filters));
        addends.push(graph.operand(bias, 4)?);
    }

    let is_plain = addends.is_empty() && call.epilogue.activation.is_none();
    let value = if is_plain { out } else { graph.like(out, DType::F32)? };
    convolve(&mut graph, call, [x, w, value])?;
    graph.epilogue(value, &addends, call.epilogue.activation, out)?;
    let exact_inputs = call.dtype == DType::F32 && !call.precision.allows_tf32();
    graph.build(call, Requirements { exact_inputs, allows_fallbacks: is_plain, variant })
}

/// cuDNN's kind of descriptor for one pass, and the attribute that takes each of its parts.
struct PassAttributes {
    kind: c_int,
    settings: c_int,
    x: c_int,
    w: c_int,
    y: c_int,
    alpha: c_int,
    beta: c_int,
}

impl PassAttributes {
    fn of(pass: ConvPass) -> Self {
        match pass {
            ConvPass::Forward => Self {
                kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                settings: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                x: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                w: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                y: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                alpha: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                beta: CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            },
            ConvPass::GradInput => Self {
                kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                settings: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                x: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                w: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                y: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                alpha: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                beta: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            },
            ConvPass::GradFilter => Self {
                kind: CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                settings: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                x: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                w: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                y: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                alpha: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                beta: CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            },
        }
    }
}

fn convolve(graph: &mut Graph<'_>, call: &ConvCall, [x, w, y]: [Tensor; 3]) -> Result<()> {
    let each = |field: fn(&Window) -> usize| signed(call.windows.iter().map(field));
    // The number of groups follows from the shapes.
    let settings = graph.library.describe(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, type_value(call.dtype.accumulator())?),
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
    let pass = PassAttributes::of(call.pass);
    let scalar: fn(f32) -> Value<'static> = match call.dtype {
        DType::F16 | DType::Bf16 | DType::F32 => Value::Single,
        DType::F64 => |value| Value::Double(value.into()),
        other => return Err(Error::Unsupported(format!("cuDNN has no {other} convolution"))),
    };
    graph.operation(
        pass.kind,
        (pass.settings, settings),
        &[(pass.x, x), (pass.w, w), (pass.y, y)],
        &[(pass.alpha, scalar(1.0)), (pass.beta, scalar(0.0))],
    )
}

#[test]
fn only_cudnn_9_3_and_later_gets_tensors_past_32_bits() {
    assert!(can_index(9_02_01, (1 << 31) - 1));
    assert!(!can_index(9_02_01, 1 << 31));
    assert!(can_index(9_03_00, 1 << 31));
}
