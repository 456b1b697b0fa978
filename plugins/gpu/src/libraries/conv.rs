//! Shapes a convolution into what vendors take: dense channels-last tensors, two or three spatial
//! axes, and the same padding on both sides.

use stream_executor_sdk::ops::{Conv, ConvPass, Precision, Window};
use stream_executor_sdk::{Algorithm, DType, Error, Layout, Result};

use super::epilogue::Leftover;
use super::{Dnn, Epilogue, FUSED, without};
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// In an algorithm's name, says that zeros fill the channels up to a whole vector.
const PADDED: &str = "+pad";
/// Says that the taps along the last spatial axis first become channels.
const UNFOLDED: &str = "+unfold";

/// A convolution on dense channels-last tensors, aligned to 16 bytes. No size is 0.
#[derive(Clone, Debug)]
pub struct ConvCall {
    /// Which tensor is written.
    pub pass: ConvPass,
    /// The type of every tensor.
    pub dtype: DType,
    /// The number of images.
    pub batch: usize,
    /// The channels of the input, over all groups.
    pub channels: usize,
    /// The channels of the output, over all groups.
    pub filters: usize,
    /// The number of groups.
    pub groups: usize,
    /// Two or three, each with `before` equal to `after`.
    pub windows: Vec<Window>,
    /// Whether `f32` may be rounded.
    pub precision: Precision,
    /// Whether it adds a residual, ahead of the epilogue.
    pub residual: bool,
    /// What else it does itself.
    pub epilogue: Epilogue,
}

impl ConvCall {
    fn new(op: &Conv) -> Self {
        let explicit = needs_explicit_padding(op);
        let windows = op.windows.iter().map(|window| match explicit {
            true => Window { input: padded_length(window), before: 0, after: 0, ..*window },
            false => Window { after: window.before, ..*window },
        });
        Self {
            pass: op.pass,
            dtype: op.x.dtype,
            batch: op.x.shape[0],
            channels: op.group_channels() * op.groups,
            filters: op.w.shape[0],
            groups: op.groups,
            windows: (op.windows.len() == 1)
                .then_some(Window::UNIT)
                .into_iter()
                .chain(windows)
                .collect(),
            precision: op.precision,
            residual: false,
            epilogue: Epilogue::default(),
        }
    }

    /// Matrix units read 16 bytes of channels at a time, and an image's three leave them idle. This
    /// gives it more channels, and says how the last spatial axis of the image is to be gathered.
    fn widen(&mut self, unfolds: bool) -> Window {
        let last = self.windows.len() - 1;
        let mut gathered = Window { input: self.windows[last].input, ..Window::UNIT };
        if unfolds {
            gathered = self.windows[last];
            self.windows[last] = Window { input: gathered.output(), ..Window::UNIT };
        }
        // Vendors have kernels of their own for four channels.
        let channels = self.channels * gathered.size;
        self.channels =
            channels.next_multiple_of(if channels <= 4 { 4 } else { 16 / self.dtype.size() });
        gathered
    }

    /// `x`, `w` and `y` as vendors describe them: the channels are the second axis, of stride 1.
    pub fn layouts(&self) -> [Layout; 3] {
        let layout = |outer: usize, length: fn(&Window) -> usize, channels: usize| {
            let shape: Vec<_> = [outer]
                .into_iter()
                .chain(self.windows.iter().map(length))
                .chain([channels])
                .collect();
            let mut layout = Layout::dense(self.dtype, shape);
            layout.shape[1..].rotate_right(1);
            layout.strides[1..].rotate_right(1);
            layout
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

/// Dropping the second amount of padding is right only if the output stays as long. Padding that
/// holds a whole window is refused by some algorithms.
fn needs_explicit_padding(op: &Conv) -> bool {
    (op.windows.iter())
        .any(|w| Window { after: w.before, ..*w }.output() != w.output() || w.before >= w.reach())
}

fn leftover(op: &Conv) -> Leftover<'_> {
    Leftover {
        out: op.out(),
        addend: op.residual.as_ref().map(|r| (r, 1.0)),
        bias: op.bias.as_ref(),
        activation: op.activation,
    }
}

pub(super) fn algorithms(dnn: &dyn Dnn, op: &Conv) -> Result<Vec<Algorithm>> {
    if [&op.x, &op.w, &op.y].iter().any(|operand| operand.is_empty()) {
        return Ok(Vec::new());
    }
    let (plain, leftover) = (ConvCall::new(op), leftover(op));
    let list = |call: &ConvCall, suffix: &str| match dnn.conv_algorithms(call) {
        Err(Error::Unsupported(reason)) => {
            tracing::debug!("{reason}");
            Ok(Vec::new())
        }
        Err(error @ Error::Vendor { .. }) => {
            tracing::warn!("passing over the vendor's convolutions: {error}");
            Ok(Vec::new())
        }
        listed => listed
            .map(|names| names.into_iter().map(|name| Algorithm::from(name + suffix)).collect()),
    };
    // A kernel may write its result before it has read all of a residual that is in place.
    let in_place = op.residual.as_ref().is_some_and(|residual| residual.same_as.is_some());
    let fused = ConvCall {
        residual: op.residual.is_some(),
        epilogue: leftover.epilogue(),
        ..plain.clone()
    };
    let mut algorithms =
        if leftover.is_empty() || in_place { Vec::new() } else { list(&fused, FUSED)? };
    let (best, suffix) = if algorithms.is_empty() { (&plain, "") } else { (&fused, FUSED) };

    // A second pass over the result seldom wins.
    let worth_timing = if algorithms.is_empty() { usize::MAX } else { 2 };
    let unfused = list(&plain, "")?.into_iter().enumerate();
    algorithms.extend(unfused.map(|(place, algorithm)| match place < worth_timing {
        true => algorithm,
        false => Algorithm::last_resort(algorithm.name),
    }));
    let is_narrow = op.pass == ConvPass::Forward
        && op.groups == 1
        && op.x.dtype.size() == 2
        && !plain.channels.is_multiple_of(8)
        && !needs_explicit_padding(op);
    for (name, unfolds) in [(PADDED, false), (UNFOLDED, true)] {
        let mut call = best.clone();
        let gathered = call.widen(unfolds);
        let helps = if unfolds {
            gathered.size > 1 && plain.channels < 8
        } else {
            call.channels > plain.channels
        };
        if is_narrow && helps {
            algorithms.extend(list(&call, &format!("{name}{suffix}"))?);
        }
    }
    Ok(algorithms)
}

pub(super) fn portable(planner: &mut Planner<'_>, op: &Conv) -> Result<()> {
    let leftover = leftover(op);
    let result = leftover.target(planner);
    planner.convolution(op, &result)?;
    leftover.finish(planner, &result)
}

pub(super) fn plan(
    planner: &mut Planner<'_>,
    dnn: &dyn Dnn,
    op: &Conv,
    algorithm: &str,
) -> Result<()> {
    let (mut call, mut leftover, explicit) =
        (ConvCall::new(op), leftover(op), needs_explicit_padding(op));
    let (algorithm, is_fused) = without(algorithm, FUSED);
    let (algorithm, pads) = without(algorithm, PADDED);
    let (algorithm, unfolds) = without(algorithm, UNFOLDED);
    let gathered = (pads || unfolds).then(|| call.widen(unfolds));
    if is_fused {
        (call.residual, call.epilogue) = (leftover.addend.take().is_some(), leftover.fuse()?);
    }
    let residual = op.residual.as_ref().filter(|_| call.residual);
    for operand in
        [(!explicit).then_some(&op.x), Some(&op.w), Some(&op.y), residual].into_iter().flatten()
    {
        operand.require(operand.is_dense() && operand.alignment >= 16)?;
    }
    let prepared = dnn.conv(&call, algorithm)?;

    let (image, mut w) = (Tensor::from(&op.x), Tensor::from(&op.w));
    let (mut x, inside) =
        if explicit { padded(planner, op) } else { (image.clone(), image.clone()) };
    if let Some(window) = gathered {
        let channels = op.group_channels();
        x = planner.unfold(&op.x, window, channels, call.channels)?;
        w = planner.derived(&op.w, |planner| {
            planner.unfold(&op.w, Window::UNIT, channels * window.size, call.channels)
        })?;
    }
    if explicit && op.pass != ConvPass::GradInput {
        planner.assign(&x, "0", &[])?;
        planner.copy(&inside, &image)?;
    }
    let y = if op.pass == ConvPass::Forward { leftover.target(planner) } else { (&op.y).into() };
    let (residual, bias) = (
        residual.map(Tensor::from),
        op.bias.as_ref().filter(|_| call.epilogue.bias).map(Tensor::from),
    );
    planner
        .pipeline
        .push(prepared, [Some(&x), Some(&w), Some(&y), residual.as_ref(), bias.as_ref()]);
    if explicit && op.pass == ConvPass::GradInput {
        planner.copy(&image, &inside)?;
    }
    leftover.finish(planner, &y)
}

/// Room for the image with its padding, and the view of the image within it.
fn padded(planner: &mut Planner<'_>, op: &Conv) -> (Tensor, Tensor) {
    let mut shape = op.x.shape.clone();
    shape[1..].iter_mut().zip(&op.windows).for_each(|(size, window)| *size = padded_length(window));
    let whole = planner.pipeline.scratch(op.x.dtype, shape);
    let offset = op
        .windows
        .iter()
        .zip(&whole.strides[1..])
        .map(|(window, stride)| window.before * stride)
        .sum();
    let inside = whole
        .view(Layout::strided(whole.dtype, op.x.shape.clone(), whole.strides.clone()).at(offset));
    (whole, inside)
}
