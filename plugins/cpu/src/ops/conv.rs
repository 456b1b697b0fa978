//! A convolution and its gradients, each as a batch of products with one for each group.

use stream_executor_sdk::ops::{Conv, ConvPass, Window};
use stream_executor_sdk::{Error, Layout, Operand, Result};

use crate::machine::Machine;
use crate::memory::Workspace;
use crate::product::{Axes, Columns, Epilogue, Left, Problem, Product, ProductPlan, Right, Tiled};
use crate::view::Walk;

pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Conv) -> Result<Box<dyn ProductPlan>> {
    let problem = match op.pass {
        ConvPass::Forward => forward::<T>(op),
        ConvPass::GradInput => grad_input(op),
        ConvPass::GradFilter => grad_filter(op),
    };
    Ok(Box::new(Product::new(machine, problem?)))
}

pub(super) fn last_stride(layout: &Layout) -> usize {
    layout.strides[layout.rank() - 1]
}

pub(super) fn epilogue(op: &Conv) -> Epilogue {
    Epilogue {
        dtype: op.x.dtype,
        out: Columns::of(op.out()),
        c: op.residual.as_ref().map(Columns::of),
        bias: op.bias.as_ref().map(Columns::of),
        alpha: 1.0,
        beta: 1.0,
        activation: op.activation,
    }
}

/// One spatial axis of a zero-padded image: `size` long, with the image's pixels `step` apart from
/// `start` on.
struct PaddedAxis {
    size: usize,
    start: usize,
    step: usize,
}

/// Pads `image` with zeros. Gives the left matrix that holds the result, and its layout.
fn pad_image<T: Tiled>(
    workspace: &mut Workspace,
    image: &Operand,
    axes: &[PaddedAxis],
) -> Result<(Left<T>, Layout)> {
    let sizes: Vec<_> = axes.iter().map(|axis| axis.size).collect();
    let whole = Layout::dense(
        T::DTYPE,
        [&image.shape[..1], &sizes, &image.shape[axes.len() + 1..]].concat(),
    );
    if whole.shape == image.shape
        && image.dtype == T::DTYPE
        && (last_stride(image) == 1 || image.is_dense())
    {
        return Ok((Left::direct(image.index), image.layout.clone()));
    }
    whole.validate().map_err(|reason| Error::OutOfMemory(format!("the padded image {reason}")))?;
    let mut inside = Layout { shape: image.shape.clone(), ..whole.clone() };
    for (axis, stride) in axes.iter().zip(&mut inside.strides[1..]) {
        inside.offset += axis.start * *stride;
        *stride *= axis.step.min(axis.size);
    }
    Ok((Left::staged(workspace, image.index, image, &inside, whole.len()), whole))
}

fn padded<T: Tiled>(workspace: &mut Workspace, op: &Conv) -> Result<(Left<T>, Layout)> {
    let axis = |w: &Window| PaddedAxis {
        size: w.before + w.input + w.after_used(),
        start: w.before,
        step: 1,
    };
    pad_image(workspace, &op.x, &op.windows.iter().map(axis).collect::<Vec<_>>())
}

/// The strides of the batch and pixel axes of `image`, for windows that move by `step`.
fn pixel_strides(
    image: &Layout,
    windows: &[Window],
    step: impl Fn(&Window) -> usize,
) -> Vec<usize> {
    // A step that is never taken may be huge, so each is cut to the length of its axis.
    let spatial = windows
        .iter()
        .zip(image.axes().skip(1))
        .map(|(w, (size, stride))| step(w).min(size) * stride);
    image.strides[..1].iter().copied().chain(spatial).collect()
}

/// The taps of a window over `image`.
fn taps(image: &Layout, windows: &[Window]) -> Axes<1> {
    let strides = pixel_strides(image, windows, |window| window.dilation);
    windows.iter().zip(&strides[1..]).map(|(window, &stride)| (window.size, [stride])).collect()
}

/// The filters as columns, with a row for each channel of each tap.
pub(super) fn filter_columns(Conv { w, .. }: &Conv) -> Right {
    Right::new(w, Walk::new(&w.shape[1..], [&w.strides[1..]]), w.strides[0])
}

/// Rows are output pixels, the depth is the taps and channels, and columns are filters.
fn forward<T: Tiled>(op: &Conv) -> Result<Problem<T>> {
    let Conv { w, y, .. } = op;
    let mut workspace = Workspace::default();
    let (left, x) = padded(&mut workspace, op)?;
    let channels = op.group_channels();
    let filters = op.group_filters();
    let c = op.residual.as_ref().unwrap_or(y);
    let [out_step, c_step, bias_step] =
        [y, c, op.bias.as_ref().unwrap_or(y)].map(|o| filters * last_stride(o));
    let pixels = pixel_strides(&x, &op.windows, |window| window.stride).into_iter().enumerate();
    Ok(Problem {
        batch: vec![(
            op.groups,
            [channels * last_stride(&x), filters * w.strides[0], out_step, c_step, bias_step],
        )],
        rows: pixels
            .map(|(axis, step)| (y.shape[axis], [step, y.strides[axis], c.strides[axis]]))
            .collect(),
        depth: [taps(&x, &op.windows), vec![(channels, [last_stride(&x)])]].concat(),
        columns: filters,
        left,
        right: filter_columns(op),
        right_is_constant: w.constant,
        epilogue: epilogue(op),
        workspace,
    })
}

/// A forward pass of the mirrored filters over `dy`, spread out by the stride.
fn grad_input<T: Tiled>(op: &Conv) -> Result<Problem<T>> {
    let Conv { x, w, .. } = op;
    let mut workspace = Workspace::default();
    // Position `p` of the padded input gets its gradient from the padded `dy` between `p` and `p +
    // reach`.
    let axis = |w: &Window| PaddedAxis {
        size: w.padded() + w.reach() - 1,
        start: w.reach() - 1,
        step: w.stride,
    };
    let (left, dy) =
        pad_image(&mut workspace, &op.y, &op.windows.iter().map(axis).collect::<Vec<_>>())?;
    let skipped = op
        .windows
        .iter()
        .zip(&dy.strides[1..])
        .map(|(window, stride)| window.before * stride)
        .sum();
    let channels = op.group_channels();
    let filters = op.group_filters();
    let spatial = 1..w.rank() - 1;
    let tap_walk = Walk::new(
        &[&w.shape[spatial.clone()], &[filters]].concat(),
        [&[&w.strides[spatial], &w.strides[..1]].concat()],
    );
    Ok(Problem {
        batch: vec![(
            op.groups,
            [filters * last_stride(&dy), filters * w.strides[0], channels * last_stride(x), 0, 0],
        )],
        rows: (0..x.rank() - 1)
            .map(|axis| (x.shape[axis], [dy.strides[axis], x.strides[axis], 0]))
            .collect(),
        depth: [taps(&dy, &op.windows), vec![(filters, [last_stride(&dy)])]].concat(),
        columns: channels,
        left: left.skipping(skipped),
        right: Right { mirrored: Some(filters), ..Right::new(w, tap_walk, last_stride(w)) },
        right_is_constant: w.constant,
        epilogue: epilogue(op),
        workspace,
    })
}

/// Rows are the taps and channels, the depth is the output pixels, and columns are filters.
fn grad_filter<T: Tiled>(op: &Conv) -> Result<Problem<T>> {
    let Conv { w, y, .. } = op;
    let mut workspace = Workspace::default();
    let (left, x) = padded(&mut workspace, op)?;
    let channels = op.group_channels();
    let filters = op.group_filters();
    let pixels = y.rank() - 1;
    let rows = taps(&x, &op.windows)
        .into_iter()
        .chain([(channels, [last_stride(&x)])])
        .zip(&w.strides[1..]);
    let depth = y.shape.iter().zip(pixel_strides(&x, &op.windows, |window| window.stride));
    Ok(Problem {
        batch: vec![(
            op.groups,
            [channels * last_stride(&x), filters * last_stride(y), filters * w.strides[0], 0, 0],
        )],
        rows: rows.map(|((size, [in_x]), &in_w)| (size, [in_x, in_w, 0])).collect(),
        depth: depth.map(|(&size, stride)| (size, [stride])).collect(),
        columns: filters,
        left,
        right: Right::new(y, Walk::new(&y.shape[..pixels], [&y.strides[..pixels]]), last_stride(y)),
        right_is_constant: y.constant,
        epilogue: Epilogue {
            out: Columns { operand: w.index, step: w.strides[0] },
            ..epilogue(op)
        },
        workspace,
    })
}
