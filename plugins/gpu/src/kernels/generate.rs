//! Specializes each fixed kernel to an op, and chooses how threads share its work.

use stream_executor_sdk::ops::{Conv, ConvPass, Fft, Gemm, Pool, PoolMode, Window};
use stream_executor_sdk::{Operand, Result};

use super::prelude::float_arithmetic;
use super::{Planner, Source};
use crate::pipeline::Tensor;

pub(super) fn optional(operand: &Option<Operand>) -> Option<Tensor> {
    operand.as_ref().map(Tensor::from)
}

impl Planner<'_> {
    pub fn pool(&mut self, op: &Pool) -> Result<()> {
        let x = Tensor::from(&op.x);
        let out = Tensor::from(&op.out);
        let channels = op.x.shape[op.x.rank() - 1];
        let mut source = Source::new("pool", include_str!("pool.cu"), float_arithmetic(x.dtype)?);
        let indices = optional(&op.indices);
        let tensors = [("x", Some(&x)), ("out", Some(&out)), ("indices", indices.as_ref())];
        let lanes = source.runs(channels, &tensors);
        let is_max = match op.mode {
            PoolMode::Max => true,
            PoolMode::Avg => false,
        };
        source
            .items(out.len() / lanes)
            .sizes(&[("COUNT", out.len()), ("CHANNELS", channels)])
            .windows(&op.windows)
            .image_indices("x", &x)
            .flag("IS_MAX", is_max)
            .flag("COUNT_PADDING", op.count_padding);
        self.launch(source)
    }

    /// Gives a copy of `x`, seen as rows of pixels with `channels`, in which each position of
    /// `window` is one pixel. That pixel has the channels of all its taps, and then zeros up to
    /// `padded`.
    pub fn unfold(
        &mut self,
        x: &Operand,
        window: Window,
        channels: usize,
        padded: usize,
    ) -> Result<Tensor> {
        let rows = x.len() / (window.input * channels);
        let out = self.pipeline.scratch(x.dtype, [rows, window.output(), padded]);
        let mut source =
            Source::new("unfold", include_str!("unfold.cu"), float_arithmetic(x.dtype)?);
        let lanes = source.runs(padded, &[("out", Some(&out))]);
        source
            .items(out.len() / lanes)
            .sizes(&[("COUNT", out.len()), ("CHANNELS", channels), ("PADDED", padded)])
            .windows(&[window])
            .tensor("x", &Tensor::from(x));
        self.launch(source).map(|()| out)
    }

    /// Launches `out = alpha·a@b`, without the rest of the epilogue.
    pub fn matrix_product(&mut self, op: &Gemm, out: &Tensor) -> Result<()> {
        let [a, b] = [&op.a, &op.b].map(|operand| Tensor::from(operand).as_real());
        let rows = op.batch().len();
        let mut source = product("gemm", [&a, &b, &out.as_real()], op.k, op.alpha)?;
        source
            .flag("IS_GEMM", true)
            .flag("IS_COMPLEX", out.dtype.is_complex())
            .sizes(&[("M", op.m), ("N", op.n), ("A_STEP", a.strides[rows + 1])])
            .sizes(&[("B_STEP", b.strides[rows]), ("B_COLUMN_STEP", b.strides[rows + 1])])
            .offsets("a_row_at", &a.shape[..=rows], &a.strides[..=rows])
            .offsets("b_matrix_at", &b.shape[..rows], &b.strides[..rows]);
        self.launch(source)
    }

    /// Launches the convolution into `out`, without its epilogue.
    pub fn convolution(&mut self, op: &Conv, out: &Tensor) -> Result<()> {
        let channels = op.group_channels();
        let filters = op.group_filters();
        let taps: usize = op.windows.iter().map(|window| window.size).product();
        let (a, b, depth) = match op.pass {
            ConvPass::Forward => (&op.x, &op.w, taps * channels),
            ConvPass::GradInput => (&op.y, &op.w, taps * filters),
            ConvPass::GradFilter => (&op.y, &op.x, op.y.shape[..op.y.rank() - 1].iter().product()),
        };
        let mut source = product("conv", [&a.into(), &b.into(), out], depth, 1.0)?;
        source
            .flag("IS_GEMM", false)
            .flag("IS_FORWARD", op.pass == ConvPass::Forward)
            .flag("IS_GRAD_INPUT", op.pass == ConvPass::GradInput)
            .sizes(&[("GROUPS", op.groups), ("CHANNELS", channels), ("FILTERS", filters)])
            .windows(&op.windows)
            .image_indices("a", a)
            .image_indices("b", b);
        self.launch(source)
    }

    /// Copies the input of a real inverse transform into the dense `out`, scaled and made
    /// Hermitian.
    pub fn hermitian(&mut self, op: &Fft, out: &Tensor) -> Result<()> {
        let length = |from_end: usize| op.lengths.iter().rev().nth(from_end).copied().unwrap_or(1);
        let mut source =
            Source::new("hermitian", include_str!("hermitian.cu"), float_arithmetic(op.out.dtype)?);
        source
            .items(out.len())
            .sizes(&[
                ("COUNT", out.len()),
                ("LENGTH", length(0)),
                ("INNER", length(1)),
                ("OUTER", length(2)),
            ])
            .real("FACTOR", 1.0 / op.lengths.iter().product::<usize>() as f64)
            .tensor("x", &Tensor::from(&op.x).as_real())
            .tensor("out", &out.as_real());
        self.launch(source)
    }
}

fn product(
    name: &'static str,
    [a, b, out]: [&Tensor; 3],
    depth: usize,
    alpha: f64,
) -> Result<Source> {
    let mut source = Source::new(name, include_str!("product.cu"), float_arithmetic(a.dtype)?);
    source.items(out.len()).sizes(&[("COUNT", out.len()), ("DEPTH", depth)]).real("ALPHA", alpha);
    source.tensor("a", a).tensor("b", b).tensor("out", out);
    Ok(source)
}
