//! The ops that interpolate between elements: `resize` and `grid_sample`.

use super::fields::{Checked, FLOATS, Fields, Invalid};
use crate::Operand;
use crate::expr::named;

/// The largest magnitude of a resize's `start` and `step`, so that no position overflows.
const MAX_COORDINATE: f64 = i32::MAX as f64;

named! {
    /// How a value between elements is made from its neighbours.
    Interpolation { Nearest "nearest", Linear "linear", Cubic "cubic" }
}

impl Interpolation {
    /// The distance from which an element has no weight.
    pub fn radius(self) -> f64 {
        match self {
            Self::Nearest => 0.5,
            Self::Linear => 1.0,
            Self::Cubic => 2.0,
        }
    }
}

/// Samples one axis at evenly spaced positions: result `i` lies at `start + i·step` in `x`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resize {
    pub x: Operand,
    pub out: Operand,
    pub axis: usize,
    pub mode: Interpolation,
    pub start: f64,
    pub step: f64,
    /// Widens the filter by this factor, against aliasing. It is 1 for `nearest`.
    pub stretch: f64,
    /// The parameter of Keys' cubic filter.
    pub cubic_a: f64,
    /// Whether a tap outside `x` is left out. Otherwise it takes the nearest element.
    pub exclude_outside: bool,
}

impl Resize {
    /// The distance from which an element has no weight. A result at `position` takes
    /// [`Self::taps`] elements, from the first one past `position - radius`.
    pub fn radius(&self) -> f64 {
        self.mode.radius() * self.stretch
    }

    /// The most elements that one result is made from.
    pub fn taps(&self) -> usize {
        (2.0 * self.radius()).ceil() as usize
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        x.expect_type(FLOATS)?;
        out.expect_type(&[x.dtype])?;
        out.expect_rank(x.rank()..=x.rank())?;
        let axis = fields.axis(&x)?;
        let mut shape = x.shape.clone();
        shape[axis] = out.shape[axis];
        out.expect_shape(&shape)?;
        x.expect(out.is_empty() || !x.is_empty(), || "have an element to sample".to_owned())?;

        let length = x.shape[axis] as f64;
        let mode = fields.mode()?;
        let step = fields.real("step")?.unwrap_or(length / out.shape[axis].max(1) as f64);
        let start = fields.real("start")?.unwrap_or(step / 2.0 - 0.5);
        for (name, value) in [("step", step), ("start", start)] {
            if value.abs() > MAX_COORDINATE {
                return Err(Invalid::new(name, format!("is {value}, past ±{MAX_COORDINATE}")));
            }
        }
        let stretch = fields.real("stretch")?.unwrap_or(1.0);
        let widest = if mode == Interpolation::Nearest { 1.0 } else { length.max(1.0) };
        if !(1.0..=widest).contains(&stretch) {
            let reason = format!("is {stretch}, but must be from 1 to {widest} here");
            return Err(Invalid::new("stretch", reason));
        }
        let cubic_a = fields.real("cubic_a")?.unwrap_or(GridSample::CUBIC_A);
        let exclude_outside = fields.flag("exclude_outside")?;
        Ok(Self { x, out, axis, mode, start, step, stretch, cubic_a, exclude_outside })
    }
}

named! {
    /// What lies outside an image: zeros, its nearest pixel, or its mirror image.
    Outside { Zeros "zeros", Border "border", Reflection "reflection" }
}

/// Samples channels-last images at the points of a grid.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GridSample {
    /// `[N, *S, C]`.
    pub x: Operand,
    /// `[N, *O, rank]`. A point's coordinates go from -1 to 1, the last spatial axis first.
    pub grid: Operand,
    /// `[N, *O, C]`.
    pub out: Operand,
    pub mode: Interpolation,
    pub outside: Outside,
    /// Whether -1 and 1 are the centres of the outermost pixels, and not their outer edges.
    pub align_corners: bool,
}

impl GridSample {
    /// The parameter of its cubic filter.
    pub const CUBIC_A: f64 = -0.75;
    /// A position is clamped to this many pixels on either side of 0. NaN counts as the lower end.
    pub const MAX_POSITION: f64 = (1 << 30) as f64;

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let grid = fields.operand("grid")?;
        x.expect_type(FLOATS)?;
        x.expect_rank(3..=5)?;
        grid.expect_type(FLOATS)?;
        grid.expect_rank(x.rank()..=x.rank())?;
        let last = x.rank() - 1;
        grid.expect(grid.shape[0] == x.shape[0] && grid.shape[last] == last - 1, || {
            format!("have a batch of {}, and end in {} coordinates", x.shape[0], last - 1)
        })?;
        let out =
            fields.exactly("out", x.dtype, &[&grid.shape[..last], &x.shape[last..]].concat())?;
        x.expect(out.is_empty() || !x.is_empty(), || "have a pixel to sample".to_owned())?;
        Ok(Self {
            mode: fields.mode()?,
            outside: fields.choice("outside")?.unwrap_or(Outside::Zeros),
            align_corners: fields.flag("align_corners")?,
            x,
            grid,
            out,
        })
    }
}
