//! Shapes a convolution into what vendors take: dense tensors, two or three spatial axes, and the
//! same padding on both sides.

use stream_executor_sdk::ops::{Conv, ConvPass, Precision, Window};
use stream_executor_sdk::{Algorithm, DType, Error, Layout, Operand, Result};

use super::epilogue::Leftover;
use super::{Candidates, Dnn, Epilogue, FUSED, WIDE, gemm, pointwise, with_suffix, without};
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// In an algorithm's name, says that zeros fill the channels up to a whole vector.
const PADDED: &str = "+pad";
/// Says that the taps along the last spatial axis first become channels.
const UNFOLDED: &str = "+unfold";
/// Says that the tensors are transposed to channels-first around the vendor's call.
const CHANNELS_FIRST: &str = "+nchw";
/// Ends the name of a product that stands in for filters of one tap.
const POINTWISE: &str = "+1x1";

/// How many algorithms are timed of a kind that seldom wins.
const MAX_LONG_SHOTS: usize = 2;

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
            channels_first: false,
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

    /// The same on copies in `f32`, since vendors write the type that they read. TF32 holds every
    /// 16-bit number exactly, so it may be used.
    fn in_f32(self) -> Self {
        Self { dtype: DType::F32, precision: Precision::Fast, ..self }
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

    /// `x`, `w` and `y` as vendors describe them: the channels are the second axis.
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

/// The vendor's algorithms for `call`, with `suffix` on their names.
fn list(dnn: &dyn Dnn, call: &ConvCall, suffix: &str) -> Result<Vec<Algorithm>> {
    match dnn.conv_algorithms(call) {
        Ok(listed) => Ok(listed.into_iter().map(|it| with_suffix(it, suffix)).collect()),
        Err(Error::Unsupported(reason)) => {
            tracing::debug!("{reason}");
            Ok(Vec::new())
        }
        Err(error @ Error::Vendor { .. }) => {
            tracing::warn!("passing over the vendor's convolutions: {error}");
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}

/// As [`list`], for a call that needs copies of the tensors. A last resort is not worth those.
fn list_good(dnn: &dyn Dnn, call: &ConvCall, suffix: &str) -> Result<Vec<Algorithm>> {
    let mut algorithms = list(dnn, call, suffix)?;
    algorithms.retain(|algorithm| !algorithm.is_last_resort);
    Ok(algorithms)
}

pub(super) fn algorithms(dnn: &dyn Dnn, op: &Conv) -> Result<Candidates> {
    let mut candidates = Candidates::default();
    if [&op.x, &op.w, &op.y].iter().any(|operand| operand.is_empty()) {
        return Ok(candidates);
    }
    if pointwise::is_product(op)
        && let Some(blas) = dnn.products()
    {
        let products = gemm::algorithms(blas, &pointwise::product(op)?);
        let named = |algorithm| with_suffix(algorithm, POINTWISE);
        candidates.add(true, products.ahead.into_iter().map(named));
        candidates.add(false, products.behind.into_iter().map(named));
    }

    let plain = ConvCall::new(op);
    let leftover = leftover(op);
    let is_wide = leftover.needs_wide_product();
    let fused = ConvCall {
        residual: op.residual.is_some(),
        epilogue: leftover.epilogue(),
        ..plain.clone()
    };
    // With a residual in place a fused call needs a second pass too, and only saves a wide product.
    let is_worth_fusing = !leftover.is_empty() && (is_wide || !is_residual_in_place(op));
    let fused_algorithms = if is_worth_fusing { list(dnn, &fused, FUSED)? } else { Vec::new() };
    let can_fuse = !fused_algorithms.is_empty();
    candidates.add(true, fused_algorithms);

    let mut unfused = unfused_algorithms(dnn, &plain, is_wide)?;
    // A second pass over the result seldom beats a fused call, nor does `f32` beat 16 bits.
    if can_fuse || is_wide {
        let timed = unfused.ahead.iter_mut().chain(&mut unfused.behind);
        for algorithm in timed.filter(|it| !it.is_last_resort).skip(MAX_LONG_SHOTS) {
            algorithm.is_last_resort = true;
        }
    }
    let is_ahead = leftover.is_empty() || (!is_wide && dnn.leads_with_a_second_pass());
    candidates.add(is_ahead, unfused.ahead);

    if can_fuse {
        candidates.add(false, widened_algorithms(dnn, op, &fused, FUSED)?);
    } else if !is_wide {
        candidates.add(false, widened_algorithms(dnn, op, &plain, "")?);
    }
    candidates.add(false, unfused.behind);
    Ok(candidates)
}

/// A kernel may write its result before it has read all of such a residual.
fn is_residual_in_place(op: &Conv) -> bool {
    op.residual.as_ref().is_some_and(|residual| residual.same_as.is_some())
}

/// Those that leave the epilogue to a portable kernel.
fn unfused_algorithms(dnn: &dyn Dnn, plain: &ConvCall, is_wide: bool) -> Result<Candidates> {
    let call = if is_wide { plain.clone().in_f32() } else { plain.clone() };
    let suffix = if is_wide { WIDE } else { "" };
    let ahead = list(dnn, &call, suffix)?;
    if ahead.is_empty() {
        return Ok(Candidates::default());
    }
    let search = |call: &ConvCall, suffix: &str| {
        dnn.conv_search(call).map(|name| with_suffix(name.into(), suffix))
    };
    let mut behind = Vec::new();
    if dnn.takes_channels_first() && ahead.iter().all(|algorithm| algorithm.is_last_resort) {
        let transposed = ConvCall { channels_first: true, ..call.clone() };
        let suffix = format!("{CHANNELS_FIRST}{suffix}");
        behind = list_good(dnn, &transposed, &suffix)?;
        behind.extend(search(&transposed, &suffix));
    }
    behind.extend(search(&call, suffix));
    Ok(Candidates { ahead, behind })
}

/// Those that first give an image with very few channels more of them.
fn widened_algorithms(
    dnn: &dyn Dnn,
    op: &Conv,
    call: &ConvCall,
    suffix: &str,
) -> Result<Vec<Algorithm>> {
    let is_narrow = op.pass == ConvPass::Forward
        && op.groups == 1
        && op.x.dtype.size() == 2
        && !call.channels.is_multiple_of(8)
        && !needs_explicit_padding(op);
    let mut algorithms = Vec::new();
    for (name, unfolds) in [(PADDED, false), (UNFOLDED, true)] {
        let mut widened = call.clone();
        let gathered = widened.widen(unfolds);
        let helps = if unfolds {
            gathered.size > 1 && call.channels < 8
        } else {
            widened.channels > call.channels
        };
        if is_narrow && helps {
            algorithms.extend(list_good(dnn, &widened, &format!("{name}{suffix}"))?);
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
    if let Some(algorithm) = algorithm.strip_suffix(POINTWISE) {
        let blas = dnn.products().filter(|_| pointwise::is_product(op));
        let blas = blas.ok_or_else(|| Error::Unsupported("this is no product".to_owned()))?;
        pointwise::require_dense(op)?;
        return gemm::plan(planner, blas, &pointwise::product(op)?, algorithm);
    }
    let (algorithm, is_fused) = without(algorithm, FUSED);
    let (algorithm, is_wide) = without(algorithm, WIDE);
    let (algorithm, pads) = without(algorithm, PADDED);
    let (algorithm, unfolds) = without(algorithm, UNFOLDED);
    let (algorithm, channels_first) = without(algorithm, CHANNELS_FIRST);

    let mut leftover = leftover(op);
    let mut call = ConvCall { channels_first, ..ConvCall::new(op) };
    if is_wide {
        call = call.in_f32();
    }
    let gathered = (pads || unfolds).then(|| call.widen(unfolds));
    if is_fused {
        call.residual = leftover.addend.take().is_some();
        call.epilogue = leftover.fuse()?;
    }
    let copies_all = is_wide || channels_first;
    let copies_x = copies_all || needs_explicit_padding(op);
    let residual = op.residual.as_ref().filter(|_| call.residual);
    let uncopied = [(&op.x, copies_x), (&op.w, copies_all), (&op.y, copies_all)]
        .into_iter()
        .filter_map(|(operand, is_copied)| (!is_copied).then_some(operand));
    for operand in uncopied.chain(residual) {
        operand.require(operand.is_dense() && operand.alignment >= 16)?;
    }
    let prepared = dnn.conv(&call, algorithm)?;

    let x = match gathered {
        Some(window) => planner.unfold(&op.x, window, op.group_channels(), call.channels)?,
        None if copies_x => padded_image(planner, op, &call)?,
        None => Tensor::from(&op.x),
    };
    let w = match gathered {
        Some(window) => planner.derived(&op.w, |planner| {
            planner.unfold(&op.w, Window::UNIT, op.group_channels() * window.size, call.channels)
        })?,
        None if copies_all => planner.derived(&op.w, |planner| staged(planner, &op.w, &call))?,
        None => Tensor::from(&op.w),
    };
    let y = if copies_all || (is_fused && is_residual_in_place(op)) {
        staged(planner, &op.y, &call)?
    } else if op.pass == ConvPass::Forward {
        leftover.target(planner)
    } else {
        Tensor::from(&op.y)
    };
    let residual = residual.map(Tensor::from);
    let bias = op.bias.as_ref().filter(|_| call.epilogue.bias).map(Tensor::from);
    planner
        .pipeline
        .push(prepared, [Some(&x), Some(&w), Some(&y), residual.as_ref(), bias.as_ref()]);

    let result = match op.pass {
        ConvPass::Forward => y,
        ConvPass::GradInput if copies_x => without_padding(&x, op),
        ConvPass::GradInput => x,
        ConvPass::GradFilter => w,
    };
    leftover.finish(planner, &result)
}

/// Room for a tensor as `call` takes it, seen with its channels last.
fn scratch(planner: &mut Planner<'_>, mut shape: Vec<usize>, call: &ConvCall) -> Tensor {
    if !call.channels_first {
        return planner.pipeline.scratch(call.dtype, shape);
    }
    shape[1..].rotate_right(1);
    let mut tensor = planner.pipeline.scratch(call.dtype, shape);
    tensor.layout.shape[1..].rotate_left(1);
    tensor.layout.strides[1..].rotate_left(1);
    tensor
}

/// Room for `operand` as `call` takes it, with its values unless it is the result.
fn staged(planner: &mut Planner<'_>, operand: &Operand, call: &ConvCall) -> Result<Tensor> {
    let copy = scratch(planner, operand.shape.clone(), call);
    if !operand.is_written() {
        planner.copy(&copy, &operand.into())?;
    }
    Ok(copy)
}

/// As [`staged`], for the image with any padding that the vendor cannot add.
fn padded_image(planner: &mut Planner<'_>, op: &Conv, call: &ConvCall) -> Result<Tensor> {
    if !needs_explicit_padding(op) {
        return staged(planner, &op.x, call);
    }
    let mut shape = op.x.shape.clone();
    shape[1..].iter_mut().zip(&op.windows).for_each(|(size, window)| *size = padded_length(window));
    let whole = scratch(planner, shape, call);
    if !op.x.is_written() {
        planner.assign(&whole, "0", &[])?;
        planner.copy(&without_padding(&whole, op), &(&op.x).into())?;
    }
    Ok(whole)
}

/// The view of the image within what [`padded_image`] gave.
fn without_padding(whole: &Tensor, op: &Conv) -> Tensor {
    if !needs_explicit_padding(op) {
        return whole.clone();
    }
    let steps = op.windows.iter().zip(&whole.strides[1..]);
    let offset = steps.map(|(window, stride)| window.before * stride).sum();
    whole.view(Layout::strided(whole.dtype, op.x.shape.clone(), whole.strides.clone()).at(offset))
}
