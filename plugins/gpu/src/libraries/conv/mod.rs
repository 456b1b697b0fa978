//! Shapes a convolution into what vendors take: dense tensors, two or three spatial axes, and the
//! same padding on both sides.

mod candidates;
mod staging;
mod variant;

pub(super) use candidates::algorithms;
pub(super) use staging::plan;
use stream_executor_sdk::ops::{Conv, ConvPass, Precision, Window};
use stream_executor_sdk::{DType, Layout, Result};

use super::Epilogue;
use super::epilogue::{Addend, UnfusedEpilogue};
use crate::kernels::Planner;

/// Ends the name of a product that stands in for filters of one tap.
const POINTWISE: &str = "+1x1";

/// A convolution on dense tensors, aligned to 16 bytes. No size is 0.
#[derive(Clone, Debug)]
pub struct ConvCall {
    /// Which tensor is written.
    pub pass: ConvPass,
    /// The type of every tensor.
    pub dtype: DType,
    /// Whether the channels lie ahead of the spatial axes in memory, and not last.
    pub channels_first: bool,
    /// The number of images.
    pub batch: usize,
    /// The channels of the input, over all groups.
    pub channels: usize,
    /// The channels of the output, over all groups.
    pub filters: usize,
    /// The number of groups.
    pub groups: usize,
    /// The windows along two or three spatial axes, each with `before` equal to `after`.
    pub windows: Vec<Window>,
    /// Whether `f32` may be rounded.
    pub precision: Precision,
    /// Whether the call adds a residual, ahead of the epilogue.
    pub residual: bool,
    /// The bias and the activation that the vendor's call applies.
    pub epilogue: Epilogue,
}

impl ConvCall {
    fn new(op: &Conv) -> Self {
        let is_padded_by_a_copy = needs_explicit_padding(op);
        let mut windows = Vec::new();
        if op.windows.len() == 1 {
            windows.push(Window::UNIT);
        }
        for window in &op.windows {
            windows.push(if is_padded_by_a_copy {
                Window { input: padded_length(window), before: 0, after: 0, ..*window }
            } else {
                Window { after: window.before, ..*window }
            });
        }
        Self {
            pass: op.pass,
            dtype: op.x.dtype,
            channels_first: false,
            batch: op.x.shape[0],
            channels: op.group_channels() * op.groups,
            filters: op.w.shape[0],
            groups: op.groups,
            windows,
            precision: op.precision,
            residual: false,
            epilogue: Epilogue::default(),
        }
    }

    /// `x`, `w` and `y` as vendors describe them: the channels are the second axis.
    pub fn layouts(&self) -> [Layout; 3] {
        let layout = |outer: usize, length: fn(&Window) -> usize, channels: usize| {
            let mut shape = vec![outer];
            shape.extend(self.windows.iter().map(length));
            shape.push(channels);
            let mut layout = Layout::dense(self.dtype, shape);
            layout.shape[1..].rotate_right(1);
            layout.strides[1..].rotate_right(1);
            if self.channels_first { Layout::dense(self.dtype, layout.shape) } else { layout }
        };
        [
            layout(self.batch, |window| window.input, self.channels),
            layout(self.filters, |window| window.size, self.channels / self.groups),
            layout(self.batch, Window::output, self.filters),
        ]
    }
}

fn padded_length(window: &Window) -> usize {
    window.before + window.input + window.after_used()
}

/// Whether the image has to be copied with its padding. A vendor pads both sides alike, which is
/// right only if the output stays as long. Some algorithms also refuse padding that holds a whole
/// window.
fn needs_explicit_padding(op: &Conv) -> bool {
    op.windows.iter().any(|window| {
        let symmetric = Window { after: window.before, ..*window };
        symmetric.output() != window.output() || window.before >= window.reach()
    })
}

fn unfused_epilogue(op: &Conv) -> UnfusedEpilogue<'_> {
    UnfusedEpilogue {
        out: op.out(),
        addend: op.residual.as_ref().map(|operand| Addend { operand, factor: 1.0 }),
        bias: op.bias.as_ref(),
        activation: op.activation,
    }
}

/// Whether the residual is the result's own memory. A vendor's kernel may overwrite such a residual
/// before it has read it.
fn is_residual_in_place(op: &Conv) -> bool {
    op.residual.as_ref().is_some_and(|residual| residual.same_as.is_some())
}

pub(super) fn portable(planner: &mut Planner<'_>, op: &Conv) -> Result<()> {
    let unfused = unfused_epilogue(op);
    let result = unfused.target(planner);
    planner.convolution(op, &result)?;
    unfused.finish(planner, &result)
}
