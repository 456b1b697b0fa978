//! The ops that slide a window over channels-last data: convolution and pooling.

use super::fields::{Checked, FLOATS, Fields, Invalid, required};
use super::{Activation, Op, Precision};
use crate::Operand;
use crate::expr::named;

/// How a window moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The length of the input.
    pub input: usize,
    /// The number of taps.
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding ahead of the input.
    pub before: usize,
    /// The padding behind the input.
    pub after: usize,
}

impl Window {
    /// An axis of length 1, which gives a problem more axes and leaves it the same.
    pub const UNIT: Self = Self { input: 1, size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    /// The length of the input with its padding.
    pub fn padded(&self) -> usize {
        self.input.saturating_add(self.before).saturating_add(self.after)
    }

    /// The distance from the first tap to just past the last.
    pub fn reach(&self) -> usize {
        self.dilation.saturating_mul(self.size.saturating_sub(1)).saturating_add(1)
    }

    /// The length of the output, which is 0 if the window does not fit.
    pub fn output(&self) -> usize {
        self.padded().checked_sub(self.reach()).map_or(0, |room| room / self.stride.max(1) + 1)
    }

    /// The padding behind the input that some window really covers.
    pub fn after_used(&self) -> usize {
        let end = self.output().saturating_sub(1) * self.stride + self.reach();
        end.saturating_sub(self.before + self.input)
    }

    /// Reads the windows over `x`, and checks `y` against them.
    fn parse(
        fields: &mut Fields<'_>,
        [x, y]: [&Operand; 2],
        sizes: &[usize],
        dilation: Option<Vec<usize>>,
        channels: usize,
    ) -> Checked<Vec<Self>> {
        let rank = sizes.len();
        let per_axis = |name: &str, given: Option<Vec<usize>>, default, each: usize| {
            let values = given.unwrap_or_else(|| vec![default; rank * each]);
            if values.len() == rank * each {
                return Ok(values);
            }
            let entry = if each == 2 { "a [before, after] pair" } else { "one number" };
            Err(Invalid::new(name, format!("needs {entry} for each of the {rank} spatial axes")))
        };
        let stride = per_axis("stride", fields.list("stride", 1)?, 1, 1)?;
        let dilation = per_axis("dilation", dilation, 1, 1)?;
        let padding = per_axis("padding", fields.list("padding", 0)?, 0, 2)?;
        let windows: Vec<_> = (0..rank)
            .map(|axis| Self {
                input: x.shape[axis + 1],
                size: sizes[axis],
                stride: stride[axis],
                dilation: dilation[axis],
                before: padding[2 * axis],
                after: padding[2 * axis + 1],
            })
            .collect();
        // A window may be up to one stride longer than the padded input. The output is then empty.
        let fits = |window: &Self| window.reach() <= window.padded() + window.stride;
        x.expect(windows.iter().all(fits), || {
            let reach: Vec<_> = windows.iter().map(Self::reach).collect();
            format!("with its padding hold a window of {reach:?}")
        })?;
        y.expect_type(&[x.dtype])?;
        y.expect_shape(&Self::shape(x.shape[0], &windows, channels))?;
        Ok(windows)
    }

    /// The shape of the result of sliding `windows`.
    #[doc(hidden)]
    pub fn shape(batch: usize, windows: &[Self], channels: usize) -> Vec<usize> {
        [batch].into_iter().chain(windows.iter().map(Self::output)).chain([channels]).collect()
    }
}

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// `conv`: writes `y`.
    Forward,
    /// `conv_grad_input`: writes `x`.
    GradInput,
    /// `conv_grad_filter`: writes `w`.
    GradFilter,
}

/// A convolution or one of its gradients, with the tensors named as in the forward pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conv {
    pub pass: ConvPass,
    /// `[N, *S, C]`.
    pub x: Operand,
    /// `[K, *R, C / groups]`.
    pub w: Operand,
    /// `[N, *O, K]`.
    pub y: Operand,
    pub bias: Option<Operand>,
    pub residual: Option<Operand>,
    pub windows: Vec<Window>,
    pub groups: usize,
    pub activation: Option<Activation>,
    pub precision: Precision,
}

impl Conv {
    /// The tensor that is written.
    pub fn out(&self) -> &Operand {
        match self.pass {
            ConvPass::Forward => &self.y,
            ConvPass::GradInput => &self.x,
            ConvPass::GradFilter => &self.w,
        }
    }

    /// The input channels of one group.
    pub fn group_channels(&self) -> usize {
        self.w.shape[self.w.rank() - 1]
    }

    /// The filters of one group.
    pub fn group_filters(&self) -> usize {
        self.w.shape[0] / self.groups
    }

    pub(super) fn forward(fields: &mut Fields<'_>) -> Checked<Self> {
        let conv = Self::parse(fields, ConvPass::Forward, ["x", "w", "out"])?;
        Ok(Self {
            bias: fields.optional_exactly("bias", conv.x.dtype, &conv.w.shape[..1])?,
            residual: fields.optional_exactly("residual", conv.x.dtype, &conv.y.shape)?,
            activation: fields.activation()?,
            ..conv
        })
    }

    pub(super) fn grad_input(fields: &mut Fields<'_>) -> Checked<Self> {
        Self::parse(fields, ConvPass::GradInput, ["out", "w", "dy"])
    }

    pub(super) fn grad_filter(fields: &mut Fields<'_>) -> Checked<Self> {
        Self::parse(fields, ConvPass::GradFilter, ["x", "out", "dy"])
    }

    fn parse(fields: &mut Fields<'_>, pass: ConvPass, [x, w, y]: [&str; 3]) -> Checked<Self> {
        let x = fields.operand(x)?;
        let w = fields.operand(w)?;
        let y = fields.operand(y)?;
        x.expect_type(FLOATS)?;
        x.expect_rank(3..=5)?;
        w.expect_type(&[x.dtype])?;
        w.expect_rank(x.rank()..=x.rank())?;
        let last = x.rank() - 1;
        let groups = fields.whole("groups", 1)?;
        let channels = x.shape[last];
        let sizes = &w.shape[1..last];
        if channels % groups != 0 || w.shape[0] % groups != 0 {
            let counts = format!("{channels} channels and {} filters", w.shape[0]);
            return Err(Invalid::new("groups", format!("is {groups}, but must divide {counts}")));
        }
        w.expect(w.shape[last] == channels / groups, || {
            format!("end in {}, the channels of one group", channels / groups)
        })?;
        w.expect(!sizes.contains(&0), || "have a tap along each spatial axis".to_owned())?;
        let dilation = fields.list("dilation", 1)?;
        let windows = Window::parse(fields, [&x, &y], sizes, dilation, w.shape[0])?;
        let precision = fields.precision()?;
        Ok(Self {
            pass,
            x,
            w,
            y,
            bias: None,
            residual: None,
            windows,
            groups,
            activation: None,
            precision,
        })
    }
}

named! {
    /// What pooling keeps of each window.
    PoolMode { Max "max", Avg "avg" }
}

/// The largest or the mean value of each window.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pool {
    pub x: Operand,
    pub out: Operand,
    pub mode: PoolMode,
    pub windows: Vec<Window>,
    pub count_padding: bool,
    /// Receives the row-major position among the spatial axes of each window's first maximum.
    pub indices: Option<Operand>,
}

impl Pool {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        x.expect_type(FLOATS)?;
        x.expect_rank(3..=5)?;
        let sizes = required("window", fields.list("window", 1)?)?;
        let rank = x.rank() - 2;
        if sizes.len() != rank {
            let reason = format!("needs one number for each of the {rank} spatial axes");
            return Err(Invalid::new("window", reason));
        }
        let dilation = fields.list("dilation", 1)?;
        let windows = Window::parse(fields, [&x, &out], &sizes, dilation, x.shape[rank + 1])?;
        if windows.iter().any(|window| window.before.max(window.after) >= window.reach()) {
            let reach: Vec<_> = windows.iter().map(Window::reach).collect();
            return Err(Invalid::new(
                "padding",
                format!("must be smaller than the window {reach:?}"),
            ));
        }
        x.expect(out.is_empty() || !x.is_empty(), || "have an element in each window".to_owned())?;
        let mode = fields.mode()?;
        let count_padding = fields.flag("count_padding")?;
        let indices = fields.optional("indices");
        if let Some(indices) = &indices {
            if mode != PoolMode::Max {
                return Err(Invalid::new("indices", "needs the mode `max`"));
            }
            indices.expect_positions_below(x.shape[1..=rank].iter().product())?;
            indices.expect_shape(&out.shape)?;
        }
        Ok(Self { x, out, mode, windows, count_padding, indices })
    }

    pub(super) fn into_op(self) -> Op {
        let is_dilated = self.windows.iter().any(|window| window.dilation > 1);
        if is_dilated || self.indices.is_some() { Op::ExtendedPool(self) } else { Op::Pool(self) }
    }
}
