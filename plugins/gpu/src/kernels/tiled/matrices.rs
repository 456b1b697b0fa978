//! Describes a `gemm`, or a pass of a convolution, as a batch of matrix products.

use stream_executor_sdk::ops::{Activation, Conv, ConvPass, Gemm, Map, QuantizedGemm, Window};
use stream_executor_sdk::{DType, Operand};

use super::view::{Axes, Matrices};
use crate::kernels::Source;
use crate::pipeline::Tensor;

/// `out = activation(alpha · left·right + beta · addend + bias)`, with `left` of `m × k`. No size
/// is 0.
pub(crate) struct Products {
    pub(super) batch: usize,
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) left: Matrices,
    pub(super) right: Matrices,
    pub(super) out: Matrices,
    pub(super) epilogue: Epilogue,
    /// For a convolution, what `conv.cu` needs to locate its matrices.
    pub(super) geometry: Option<Geometry>,
    /// The op, if `right` has the bytes of quantized weights.
    pub(super) quantized: Option<QuantizedGemm>,
}

pub(super) struct Epilogue {
    pub alpha: f64,
    pub beta: f64,
    pub addend: Option<Matrices>,
    pub bias: Option<Matrices>,
    pub activation: Option<Activation>,
    /// What comes after the activation.
    pub map: Option<Map>,
}

impl Epilogue {
    const NONE: Self =
        Self { alpha: 1.0, beta: 1.0, addend: None, bias: None, activation: None, map: None };
}

pub(super) struct Geometry {
    pass: ConvPass,
    windows: Vec<Window>,
    groups: usize,
    x: Tensor,
    w: Tensor,
    y: Tensor,
}

/// How many products an axis of the input's gradient is split into. Without dilation, the pixels
/// that are a stride apart meet the same taps.
fn phases(window: &Window) -> usize {
    if window.dilation == 1 && window.stride <= window.input { window.stride } else { 1 }
}

impl Geometry {
    fn group_channels(&self) -> usize {
        self.w.shape[self.w.rank() - 1]
    }

    fn group_filters(&self) -> usize {
        self.w.shape[0] / self.groups
    }

    /// For each group, a row for each pixel and a column for each filter.
    fn like_output(&self, tensor: &Tensor) -> Matrices {
        let last = tensor.rank() - 1;
        let step = tensor.strides[last];
        Matrices::strided(
            tensor,
            Axes::one(self.groups, self.group_filters() * step),
            Axes::of(tensor, 0..last),
            Axes::one(self.group_filters(), step),
        )
    }

    /// For each group, a row for each filter and a column for each channel of each tap.
    fn filters(&self) -> Matrices {
        let step = self.w.strides[0];
        Matrices::strided(
            &self.w,
            Axes::one(self.groups, self.group_filters() * step),
            Axes::one(self.group_filters(), step),
            Axes::of(&self.w, 1..self.w.rank()),
        )
    }

    pub fn define_in(&self, source: &mut Source) {
        source
            .flag("IS_FORWARD", self.pass == ConvPass::Forward)
            .flag("IS_GRAD_INPUT", self.pass == ConvPass::GradInput)
            .sizes(&[("CHANNELS", self.group_channels()), ("FILTERS", self.group_filters())])
            .windows(&self.windows)
            .image_indices("image", &self.x)
            .image_indices("filters", &self.w)
            .image_indices("gradient", &self.y);
        let innermost_first = self.windows.iter().rev().chain(std::iter::repeat(&Window::UNIT));
        for (name, window) in ["W_PHASES", "H_PHASES", "D_PHASES"].iter().zip(innermost_first) {
            source.sizes(&[(name, phases(window))]);
            source.allow_index(window.padded().saturating_add(window.stride));
        }
    }
}

impl Products {
    pub fn of_gemm(op: &Gemm) -> Self {
        let row = op.batch().len();
        // Matrices that share their right factor are one taller matrix.
        let (stacked, batch): (Vec<_>, Vec<_>) =
            (0..row).partition(|&axis| op.b.strides[axis] == 0);
        let rows: Vec<_> = stacked.into_iter().chain([row]).collect();
        let matrices = |tensor: &Tensor, rows: &[usize]| {
            let axes = |axes: &[usize]| Axes::of(tensor, axes.iter().copied());
            Matrices::strided(tensor, axes(&batch), axes(rows), axes(&[row + 1]))
        };
        let like_out =
            |operand: &Operand| matrices(&Tensor::from(operand).broadcast(&op.out.shape), &rows);
        let out = like_out(&op.out);
        Self {
            batch: out.batch.len(),
            m: out.rows.len(),
            n: op.n,
            k: op.k,
            left: matrices(&Tensor::from(&op.a), &rows),
            right: matrices(&Tensor::from(&op.b), &[row]),
            out,
            epilogue: Epilogue {
                alpha: op.alpha,
                beta: op.beta,
                addend: op.c.as_ref().map(like_out),
                bias: op.bias.as_ref().map(like_out),
                activation: op.activation,
                map: None,
            },
            geometry: None,
            quantized: None,
        }
    }

    pub fn of_quantized(op: &QuantizedGemm) -> Self {
        let matrix = |tensor: Tensor| {
            Matrices::strided(
                &tensor,
                Axes::default(),
                Axes::of(&tensor, [0]),
                Axes::of(&tensor, [1]),
            )
        };
        let spread = |bias| matrix(Tensor::from(bias).broadcast(&op.out.shape));
        Self {
            batch: 1,
            m: op.m,
            n: op.n,
            k: op.k,
            left: matrix(Tensor::from(&op.a)),
            right: matrix(Tensor::from(&op.b)).transposed(),
            out: matrix(Tensor::from(&op.out)),
            epilogue: Epilogue { bias: op.bias.as_ref().map(spread), ..Epilogue::NONE },
            geometry: None,
            quantized: Some(op.clone()),
        }
    }

    /// The same products, with `map` in place on their dense result.
    pub fn followed_by(mut self, map: Option<&Map>) -> Self {
        self.epilogue.map = map.cloned();
        self
    }

    /// `x` and `w` take the places of the op's own, and may have more channels.
    pub fn of_conv(op: &Conv, x: Tensor, w: Tensor) -> Self {
        let y = Tensor::from(&op.y);
        let geometry =
            Geometry { pass: op.pass, windows: op.windows.clone(), groups: op.groups, x, w, y };
        let problem = match op.pass {
            ConvPass::Forward => Self::forward(op, &geometry),
            ConvPass::GradInput => Self::grad_input(&geometry),
            ConvPass::GradFilter => Self::grad_filter(&geometry),
        };
        Self { geometry: Some(geometry), ..problem }
    }

    fn forward(op: &Conv, geometry: &Geometry) -> Self {
        let like_out =
            |operand: &Operand| geometry.like_output(&Tensor::from(operand).broadcast(&op.y.shape));
        let out = like_out(&op.y);
        let right = geometry.filters().transposed();
        Self {
            batch: geometry.groups,
            m: out.rows.len(),
            n: geometry.group_filters(),
            k: right.rows.len(),
            left: Matrices::gathered(&geometry.x, geometry.group_channels()),
            right,
            out,
            epilogue: Epilogue {
                addend: op.residual.as_ref().map(like_out),
                bias: op.bias.as_ref().map(like_out),
                activation: op.activation,
                ..Epilogue::NONE
            },
            geometry: None,
            quantized: None,
        }
    }

    fn grad_input(geometry: &Geometry) -> Self {
        let over_axes =
            |each: fn(&Window) -> usize| geometry.windows.iter().map(each).product::<usize>();
        Self {
            batch: geometry.groups * over_axes(phases),
            m: geometry.x.shape[0] * over_axes(|window| window.input.div_ceil(phases(window))),
            n: geometry.group_channels(),
            k: geometry.group_filters() * over_axes(|window| window.size.div_ceil(phases(window))),
            left: Matrices::gathered(&geometry.y, geometry.group_filters()),
            right: Matrices::gathered(&geometry.w, geometry.group_channels()),
            out: Matrices::gathered(&geometry.x, geometry.group_channels()),
            epilogue: Epilogue::NONE,
            geometry: None,
            quantized: None,
        }
    }

    fn grad_filter(geometry: &Geometry) -> Self {
        let left = geometry.like_output(&geometry.y).transposed();
        let out = geometry.filters();
        Self {
            batch: geometry.groups,
            m: geometry.group_filters(),
            n: out.columns.len(),
            k: left.columns.len(),
            left,
            right: Matrices::gathered(&geometry.x, geometry.group_channels()),
            out,
            epilogue: Epilogue::NONE,
            geometry: None,
            quantized: None,
        }
    }

    /// The type of both factors.
    pub fn dtype(&self) -> DType {
        self.left.tensor.dtype
    }

    /// Whether the right factor's neighbours in memory belong to different columns. Quantized weights
    /// are unpacked along their columns, however they lie.
    pub(super) fn is_right_across(&self) -> bool {
        self.quantized.is_none() && self.right.is_row_major()
    }

    /// How many neighbouring results the epilogue takes at once.
    pub(super) fn out_vector(&self) -> usize {
        let read = self.epilogue.addend.iter().chain(&self.epilogue.bias);
        read.map(Matrices::row_vector).fold(self.out.row_vector(), usize::min)
    }
}
