//! Fourier transforms and their windows. ONNX has a complex number as a last axis of 2.

use std::f64::consts::TAU;

use stream_executor::{DType, Value};

use super::arrange::with_length;
use super::layout::{Arrange, length_of};
use super::{Floats, Lowered, Op, axis_of, op};
use crate::error::{Checked, invalid, require};
use crate::file::element_type;
use crate::import::{Node, literal};

const WINDOW: &str = "output_datatype periodic";

pub(super) const OPS: &[Op] = &[
    op("DFT", dft)
        .attributes(&["axis inverse onesided"])
        .static_inputs(&[1, 2])
        .floats(Floats::Wide),
    op("STFT", stft).attributes(&["onesided"]).static_inputs(&[1, 3]).floats(Floats::Wide),
    op("HannWindow BlackmanWindow", window).attributes(&[WINDOW]).static_inputs(&[0]).foldable(),
    op("HammingWindow", window).attributes(&[WINDOW, "alpha beta"]).static_inputs(&[0]).foldable(),
];

/// A complex copy of `x`, whose last axis has the real parts and perhaps the imaginary ones.
fn complex(x: Value<'_>) -> Checked<Value<'_>> {
    let mut shape = x.shape();
    require!(matches!(shape.pop(), Some(1 | 2)), "its signal needs a last axis of 1 or 2");
    let dtype = if x.dtype() == DType::F64 { DType::C128 } else { DType::C64 };
    let copy = x.builder().temp(dtype, shape);
    copy.as_real().assign(with_length(x, x.rank() - 1, 2)?);
    Ok(copy)
}

/// The forward transform along the last axis but one.
fn forward(x: Value<'_>, is_onesided: bool) -> Checked<Value<'_>> {
    let shape = x.shape();
    let [.., length, parts] = shape[..] else { invalid!("its signal has too few axes") };
    let last = shape.len() - 1;
    let spectrum = if parts == 1 && is_onesided {
        x.at(last, 0).cast(x.dtype().accumulator()).rfft(1)
    } else {
        complex(x)?.fft(1).slice(last - 1, 0..if is_onesided { length / 2 + 1 } else { length })
    };
    Ok(spectrum.as_real())
}

fn dft<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, 2..)?;
    let default = if node.opset() < 20 { 1 } else { -2 };
    let axis = axis_of(
        if node.has(2) { node.known_int(2)? } else { node.int("axis", default)? },
        x.rank(),
    )?;
    let inner = x.rank() - 2;
    require!(axis <= inner, "it cannot transform its last axis");
    let is_onesided = node.flag("onesided")?;
    let is_inverse = node.flag("inverse")?;
    let given = x.shape()[axis];
    let natural = if is_inverse && is_onesided { 2 * given.saturating_sub(1) } else { given };
    let length = if node.has(1) { length_of(node.known_int(1)?)? } else { natural };

    let rows = x.move_axis(axis, inner);
    let result = match (is_inverse, is_onesided) {
        (true, true) => complex(with_length(rows, inner, length / 2 + 1)?)?
            .irfft(1, length)
            .unsqueeze(inner + 1),
        (true, false) => complex(with_length(rows, inner, length)?)?.ifft(1).as_real(),
        (false, _) => forward(with_length(rows, inner, length)?, is_onesided)?,
    };
    Ok(result.in_type(x.dtype()).move_axis(inner, axis).into())
}

fn stft<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let signal = node.floats(0, 2..=3)?;
    let signal = if signal.rank() == 2 { signal.unsqueeze(2) } else { signal };
    let window = node.has(2).then(|| node.ranked(2, 1..=1)).transpose()?;
    let length = match window {
        _ if node.has(3) => length_of(node.known_int(3)?)?,
        Some(window) => window.shape()[0],
        None => signal.shape()[1],
    };
    let frames = signal.frames(1, length, length_of(node.known_int(1)?)?);
    let frames = window.map_or(frames, |window| frames * window.unsqueeze(1));
    Ok(forward(frames, node.int("onesided", 1)? != 0)?.in_type(signal.dtype()).into())
}

fn window<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let length = length_of(node.known_int(0)?)?;
    let period = if node.int("periodic", 1)? != 0 { length } else { length.saturating_sub(1) };
    let weights = match node.op() {
        "HannWindow" => [0.5, 0.5, 0.0],
        "BlackmanWindow" => [0.42, 0.5, 0.08],
        _ if node.opset() < 29 => {
            [node.float("alpha", 25.0 / 46.0)?, node.float("beta", 21.0 / 46.0)?, 0.0]
        }
        _ => [node.float("alpha", 0.54)?, node.float("beta", 0.46)?, 0.0],
    };
    let [constant, first, second] = weights.map(literal);
    let angle = format!("{TAU} * index(0) / {period}");
    let text = format!("{constant} - {first} * cos({angle}) + {second} * cos(2 * {angle})");
    let dtype = element_type(node.int("output_datatype", 1)?)?;
    Ok(node.builder().fill(DType::F64, [length], &text).cast(dtype).into())
}
