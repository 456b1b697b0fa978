//! `resize` and `grid_sample`.

use stream_executor_sdk::ops::{GridSample, Interpolation, Outside, Resize};
use stream_executor_sdk::{DType, Layout, Result};

use super::prelude::float_arithmetic;
use super::{Planner, Source};
use crate::pipeline::Tensor;

const RESIZE: &str = concat!(include_str!("filter.cu"), include_str!("resize.cu"));
const GRID_SAMPLE: &str = concat!(include_str!("filter.cu"), include_str!("grid_sample.cu"));

impl Source {
    /// Specializes `filter.cu`.
    fn filter(&mut self, mode: Interpolation, cubic_a: f64) -> &mut Self {
        self.flag("IS_NEAREST", mode == Interpolation::Nearest)
            .flag("IS_CUBIC", mode == Interpolation::Cubic)
            .real("CUBIC_A", cubic_a)
    }
}

impl Planner<'_> {
    pub fn resize(&mut self, op: &Resize) -> Result<()> {
        let x = Tensor::from(&op.x);
        let out = Tensor::from(&op.out);
        let order = op.out.axes_by_stride();
        let in_order = |view: &Layout| view.with_axes(order.iter().copied());
        let mut first_slice = Layout { shape: out.shape.clone(), ..x.layout.clone() };
        first_slice.strides[op.axis] = 0;
        // The results after which the position along the axis changes.
        let inner = order.iter().rev().take_while(|&&axis| axis != op.axis);
        let period: usize = inner.map(|&axis| out.shape[axis]).product();
        let stride = x.strides[op.axis];

        let mut source = Source::new("resize", RESIZE, float_arithmetic(x.dtype)?);
        let first_slice = x.view(in_order(&first_slice));
        let out = out.view(in_order(&out));
        // A run has to stay aligned from one slice to the next. The powers of two that divide
        // `period | stride` are those that divide both.
        let lanes = source.runs(period | stride, &[("x", Some(&first_slice)), ("out", Some(&out))]);
        source
            .items(out.len() / lanes)
            .allow_index(x.span())
            .argument("COUNT", out.len())
            .sizes(&[("PERIOD", period), ("STRIDE", stride), ("TAPS", op.taps())])
            .sizes(&[("INPUTS", x.shape[op.axis]), ("OUTPUTS", op.out.shape[op.axis])])
            .filter(op.mode, op.cubic_a)
            .real("START", op.start)
            .real("STEP", op.step)
            .real("RADIUS", op.radius())
            .real("STRETCH", op.stretch)
            .flag("EXCLUDES_OUTSIDE", op.exclude_outside);
        self.launch(source)
    }

    pub fn grid_sample(&mut self, op: &GridSample) -> Result<()> {
        let [x, grid, out] = [&op.x, &op.grid, &op.out].map(Tensor::from);
        let rank = x.rank() - 2;
        let channels = x.shape[rank + 1];
        let size = |from_end: usize| if from_end < rank { x.shape[rank - from_end] } else { 1 };
        let mut source = Source::new("grid_sample", GRID_SAMPLE, float_arithmetic(x.dtype)?);
        let lanes = source.runs(channels, &[("x", Some(&x)), ("out", Some(&out))]);
        // A coordinate of 32 bits times a size is exact only in 64, and rounding it could choose
        // another nearest pixel.
        let is_exact = op.mode == Interpolation::Nearest || x.dtype == DType::F64;
        source
            .items(out.len() / lanes)
            .tensor("grid", &grid)
            .alias("Position", if is_exact { DType::F64 } else { DType::F32 })
            .argument("COUNT", out.len())
            .sizes(&[("CHANNELS", channels), ("RANK", rank)])
            .sizes(&[("POINTS", out.shape[1..=rank].iter().product())])
            .sizes(&[("WIDTH", size(0)), ("HEIGHT", size(1)), ("DEPTH", size(2))])
            .image_indices("x", &x)
            .filter(op.mode, GridSample::CUBIC_A)
            .real("MAX_POSITION", GridSample::MAX_POSITION)
            .flag("HAS_BORDER", op.outside == Outside::Border)
            .flag("REFLECTS", op.outside == Outside::Reflection)
            .flag("ALIGNS_CORNERS", op.align_corners);
        self.launch(source)
    }
}
