//! The ops of the program format as methods, with their options.

use stream_executor_sdk::ops::{FftMode, Gemm, NormMode, PoolMode, Precision, Window};

use super::{Call, Value};
use crate::{
    Activation, Attribute, Combine, DType, Descriptor, Interpolation, Outside, ScatterMode,
};

/// The ops that a [`Call`] can stand for. Each has its own options.
pub mod op {
    macro_rules! markers {
        ($($name:ident $op:literal),*) => {$(
            #[doc = concat!("The options of ", $op, ".")]
            #[derive(Debug)]
            pub enum $name {}
        )*};
    }

    markers!(
        Gemm "`gemm`", Conv "`conv`", ConvGrad "a convolution's gradients", Pool "`pool`",
        Norm "`norm`", Attention "`attention`", Map "`map`", Gather "the gathers",
        Scatter "the scatters", Scan "`scan`", Resize "`resize`", GridSample "`grid_sample`",
        QuantizedGemm "`quantized_gemm`", IntegerGemm "`integer_gemm`"
    );
}

/// Defines each option once, for all the ops that have it.
macro_rules! options {
    ($([$($op:ident),*] $methods:tt)*) => {$($(
        impl Call<'_, op::$op> $methods
    )*)*};
}

options! {
    [Gemm, QuantizedGemm, Conv, Norm] {
        /// Adds a vector along the last axis.
        #[track_caller]
        pub fn bias(self, bias: Value<'_>) -> Self {
            self.operand("bias", bias)
        }
    }
    [Gemm, Conv] {
        /// Applies a function last of all.
        pub fn activation(self, activation: Activation) -> Self {
            self.attribute("activation", activation)
        }
    }
    [Conv, Norm] {
        /// Adds a value: to a convolution's result, or to a norm's input.
        #[track_caller]
        pub fn residual(self, residual: Value<'_>) -> Self {
            self.operand("residual", residual)
        }
    }
    [Gemm, Conv, ConvGrad, Attention] {
        /// Lets `f32` products round their inputs, as TF32 does.
        pub fn fast(self) -> Self {
            self.attribute("precision", Precision::Fast)
        }
    }
    [QuantizedGemm] {
        /// Lets the product round each block of a row of its left factor to 8 bits.
        pub fn fast(self) -> Self {
            self.attribute("precision", Precision::Fast)
        }
    }
    [Conv, ConvGrad, Pool] {
        /// The step of the window along each spatial axis.
        pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
            self.attribute("stride", stride.as_ref())
        }

        /// The padding before and after each spatial axis.
        pub fn padding(self, padding: impl AsRef<[[usize; 2]]>) -> Self {
            self.attribute("padding", padding.as_ref().as_flattened())
        }

        /// The step between taps along each spatial axis.
        pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
            self.attribute("dilation", dilation.as_ref())
        }

        /// The same padding on every side.
        pub fn pad(self, amount: usize) -> Self {
            let rank = self.spatial_rank();
            self.padding(vec![[amount; 2]; rank])
        }
    }
    [Conv, ConvGrad] {
        /// Splits the channels and the filters into groups.
        pub fn groups(self, groups: usize) -> Self {
            self.attribute("groups", groups)
        }
    }
    [Gemm] {
        /// Scales the product.
        pub fn alpha(self, alpha: f64) -> Self {
            self.attribute("alpha", alpha)
        }

        /// Adds `c`, which is shaped like the result.
        #[track_caller]
        pub fn plus(self, c: Value<'_>) -> Self {
            self.operand("c", c)
        }

        /// Scales `c`.
        pub fn beta(self, beta: f64) -> Self {
            self.attribute("beta", beta)
        }

        /// Gives an `f32` result for 16-bit inputs.
        pub fn widen(mut self) -> Self {
            self.dtype = self.dtype.accumulator();
            self
        }
    }
    [Pool] {
        /// Counts the padding in an average.
        pub fn count_padding(self) -> Self {
            self.attribute("count_padding", true)
        }

        /// Also writes where each maximum is, as a row-major position among the spatial axes.
        #[track_caller]
        pub fn indices_into(self, indices: Value<'_>) -> Self {
            self.operand("indices", indices)
        }
    }
    [Norm] {
        /// Multiplies by a vector along the last axis.
        #[track_caller]
        pub fn scale(self, scale: Value<'_>) -> Self {
            self.operand("scale", scale)
        }

        /// What is added to the variance.
        pub fn epsilon(self, epsilon: f64) -> Self {
            self.attribute("epsilon", epsilon)
        }

        /// Also writes the input plus the residual to `sum`.
        #[track_caller]
        pub fn sum_into(self, sum: Value<'_>) -> Self {
            self.operand("sum", sum)
        }
    }
    [Attention] {
        /// The number of keys that count in each sequence, as `i32`.
        #[track_caller]
        pub fn lengths(self, lengths: Value<'_>) -> Self {
            self.operand("lengths", lengths)
        }

        /// Hides from each query the keys after it. The last query lines up with the last key.
        pub fn causal(self) -> Self {
            self.attribute("causal", true)
        }

        /// Scales the scores, in place of one over the root of the depth.
        pub fn scale(self, scale: f64) -> Self {
            self.attribute("scale", scale)
        }

        /// Says which keys are seen if it is `bool`, and is added to the scores otherwise. It
        /// broadcasts to `[B, H, S, T]`.
        #[track_caller]
        pub fn mask(self, mask: Value<'_>) -> Self {
            self.operand("mask", mask)
        }

        /// Lets each query see only this many keys up to the one that it lines up with.
        pub fn window(self, keys: usize) -> Self {
            self.attribute("window", keys)
        }

        /// Keeps the scaled scores within `±bound`, as `bound·tanh(score / bound)`.
        pub fn softcap(self, bound: f64) -> Self {
            self.attribute("softcap", bound)
        }
    }
    [Gather, Scatter] {
        /// Has a negative index count from the end of its axis.
        pub fn count_from_end(self) -> Self {
            self.attribute("from_end", true)
        }
    }
    [Scatter] {
        /// Combines each update with the element that it lands on, and does not replace that.
        pub fn mode(self, mode: ScatterMode) -> Self {
            self.attribute("mode", mode)
        }
    }
    [Scan] {
        /// Runs from the end of each row.
        pub fn reverse(self) -> Self {
            self.attribute("reverse", true)
        }

        /// Leaves each element out of its own result.
        pub fn exclusive(self) -> Self {
            self.attribute("exclusive", true)
        }
    }
    [Resize] {
        /// Samples at `start + i·step`. By default the outer edges of both ends stay in place.
        pub fn positions(self, start: f64, step: f64) -> Self {
            self.attribute("start", start).attribute("step", step)
        }

        /// Widens the filter by this factor. Against aliasing, it is the factor of shrinking.
        pub fn stretch(self, factor: f64) -> Self {
            self.attribute("stretch", factor)
        }

        /// The parameter of the cubic filter, in place of -0.75.
        pub fn cubic_a(self, a: f64) -> Self {
            self.attribute("cubic_a", a)
        }

        /// Leaves out the taps past either end, which otherwise repeat the last element.
        pub fn exclude_outside(self) -> Self {
            self.attribute("exclude_outside", true)
        }
    }
    [GridSample] {
        /// What lies outside the image, in place of zeros.
        pub fn outside(self, outside: Outside) -> Self {
            self.attribute("outside", outside)
        }

        /// Puts -1 and 1 at the centres of the outermost pixels, and not at their outer edges.
        pub fn align_corners(self) -> Self {
            self.attribute("align_corners", true)
        }
    }
    [QuantizedGemm] {
        /// The zero point of each block, in place of the middle of the range.
        #[track_caller]
        pub fn zero_points(self, zero_points: Value<'_>) -> Self {
            self.operand("zero_points", zero_points)
        }
    }
    [IntegerGemm] {
        /// Is taken off the left factor. It broadcasts to `[.., M, 1]`.
        #[track_caller]
        pub fn a_zero_point(self, zero_point: Value<'_>) -> Self {
            self.operand("a_zero_point", zero_point)
        }

        /// Is taken off the right factor. It broadcasts to `[.., 1, N]`.
        #[track_caller]
        pub fn b_zero_point(self, zero_point: Value<'_>) -> Self {
            self.operand("b_zero_point", zero_point)
        }
    }
}

/// The shape after sliding a window of `sizes` over `x`, with the geometry in `descriptor`.
fn windowed(
    descriptor: &Descriptor,
    x: &[usize],
    sizes: &[usize],
    channels: Option<&usize>,
) -> Vec<usize> {
    let entry = |name, index: usize| {
        let Some(Attribute::Integers(values)) = descriptor.attribute(name) else { return None };
        values.get(index).map(|&value| value as usize)
    };
    let mut windows = Vec::new();
    for (axis, (&input, &size)) in x.iter().skip(1).zip(sizes).enumerate() {
        windows.push(Window {
            input,
            size,
            stride: entry("stride", axis).unwrap_or(1),
            dilation: entry("dilation", axis).unwrap_or(1),
            before: entry("padding", 2 * axis).unwrap_or(0),
            after: entry("padding", 2 * axis + 1).unwrap_or(0),
        });
    }
    Window::shape(x.first().copied().unwrap_or(0), &windows, channels.copied().unwrap_or(0))
}

impl<'p> Value<'p> {
    /// Starts a call of `op` with this value as its operand `field`, and a result of `shape`.
    #[track_caller]
    pub(super) fn call<O>(self, op: &str, field: &str, shape: Vec<usize>) -> Call<'p, O> {
        Call::new(self.builder, op, self.dtype(), |_| shape).operand(field, self)
    }

    /// The matrix product with `b`. Batch axes broadcast.
    #[track_caller]
    pub fn matmul(self, b: Value<'_>) -> Call<'p, op::Gemm> {
        self.call("gemm", "a", Gemm::shape(&self.shape(), &b.shape()).unwrap_or_default())
            .operand("b", b)
    }

    /// The product of these `[M, K]` values with the transpose of `N` rows of weights.
    ///
    /// `packed` has `u8` rows of numbers of 4 or 8 `bits`, the first in the low bits. Each `block`
    /// of them in a row has one of the `scales`, `[N, ceil(K / block)]`.
    #[track_caller]
    pub fn quantized_matmul(
        self,
        packed: Value<'_>,
        scales: Value<'_>,
        bits: usize,
        block: usize,
    ) -> Call<'p, op::QuantizedGemm> {
        let shape = with_last(self.shape(), |_| packed.shape().first().copied().unwrap_or(0));
        let call = self.call("quantized_gemm", "a", shape).operand("b", packed);
        call.operand("scales", scales).attribute("bits", bits).attribute("block", block)
    }

    /// The matrix product of 8-bit integers, in `i32`. Batch axes broadcast.
    #[track_caller]
    pub fn integer_matmul(self, b: Value<'_>) -> Call<'p, op::IntegerGemm> {
        let shape = Gemm::shape(&self.shape(), &b.shape()).unwrap_or_default();
        let mut call = self.call("integer_gemm", "a", shape).operand("b", b);
        call.dtype = DType::I32;
        call
    }

    /// The convolution of channels-last data with `filters`, `[K, *R, C / groups]`.
    #[track_caller]
    pub fn conv(self, filters: Value<'_>) -> Call<'p, op::Conv> {
        let x = self.shape();
        let w = filters.shape();
        let shape = move |descriptor: &Descriptor| {
            let taps = w.get(1..w.len().saturating_sub(1)).unwrap_or_default();
            windowed(descriptor, &x, taps, w.first())
        };
        Call::new(self.builder, "conv", self.dtype(), shape)
            .operand("x", self)
            .operand("w", filters)
    }

    /// From this gradient of a convolution's result, that of its input, which has `shape`. It is
    /// also the transposed convolution.
    #[track_caller]
    pub fn conv_grad_input(
        self,
        filters: Value<'_>,
        shape: impl Into<Vec<usize>>,
    ) -> Call<'p, op::ConvGrad> {
        self.call("conv_grad_input", "dy", shape.into()).operand("w", filters)
    }

    /// From this gradient of a convolution's result, that of its filters, which have `shape`.
    #[track_caller]
    pub fn conv_grad_filter(
        self,
        x: Value<'_>,
        shape: impl Into<Vec<usize>>,
    ) -> Call<'p, op::ConvGrad> {
        self.call("conv_grad_filter", "dy", shape.into()).operand("x", x)
    }

    /// The largest value in each window. The stride is 1 unless it is set.
    #[track_caller]
    pub fn max_pool(self, window: impl AsRef<[usize]>) -> Call<'p, op::Pool> {
        self.pool(PoolMode::Max, window.as_ref())
    }

    /// The mean of each window. The stride is 1 unless it is set.
    #[track_caller]
    pub fn avg_pool(self, window: impl AsRef<[usize]>) -> Call<'p, op::Pool> {
        self.pool(PoolMode::Avg, window.as_ref())
    }

    #[track_caller]
    fn pool(self, mode: PoolMode, window: &[usize]) -> Call<'p, op::Pool> {
        let x = self.shape();
        let sizes = window.to_vec();
        let shape = move |descriptor: &Descriptor| windowed(descriptor, &x, &sizes, x.last());
        Call::new(self.builder, "pool", self.dtype(), shape)
            .operand("x", self)
            .attribute("mode", mode)
            .attribute("window", window)
    }

    /// Interpolates along `axis`, to give it `length` elements. An image takes a call for each axis.
    #[track_caller]
    pub fn resize(self, axis: usize, length: usize, mode: Interpolation) -> Call<'p, op::Resize> {
        let mut shape = self.shape();
        if let Some(size) = shape.get_mut(axis) {
            *size = length;
        }
        self.call("resize", "x", shape).attribute("axis", axis).attribute("mode", mode)
    }

    /// Samples channels-last images at the points of `grid`, `[N, *O, rank]`. A point's
    /// coordinates go from -1 to 1, the last spatial axis first.
    #[track_caller]
    pub fn grid_sample(self, grid: Value<'_>, mode: Interpolation) -> Call<'p, op::GridSample> {
        let shape = with_last(grid.shape(), |_| self.shape().pop().unwrap_or(0));
        self.call("grid_sample", "x", shape).operand("grid", grid).attribute("mode", mode)
    }

    /// Layer normalization over the last axis.
    #[track_caller]
    pub fn layer_norm(self) -> Call<'p, op::Norm> {
        self.call("norm", "x", self.shape()).attribute("mode", NormMode::Layer)
    }

    /// Root-mean-square normalization over the last axis.
    #[track_caller]
    pub fn rms_norm(self) -> Call<'p, op::Norm> {
        self.call("norm", "x", self.shape()).attribute("mode", NormMode::Rms)
    }

    /// The softmax over the last axis.
    #[track_caller]
    #[must_use]
    pub fn softmax(self) -> Self {
        self.call::<()>("softmax", "x", self.shape()).emit()
    }

    /// The logarithm of the softmax over the last axis.
    #[track_caller]
    #[must_use]
    pub fn log_softmax(self) -> Self {
        self.call::<()>("softmax", "x", self.shape()).attribute("log", true).emit()
    }

    /// Attention of these queries, `[B, S, H, D]`, to `keys` and `values`, `[B, T, G, _]`.
    #[track_caller]
    pub fn attention(self, keys: Value<'_>, values: Value<'_>) -> Call<'p, op::Attention> {
        let shape = with_last(self.shape(), |_| values.shape().pop().unwrap_or(0));
        self.call("attention", "q", shape).operand("k", keys).operand("v", values)
    }

    /// The Fourier transform of complex values over the last `rank` axes.
    #[track_caller]
    #[must_use]
    pub fn fft(self, rank: usize) -> Self {
        self.transform(FftMode::Fft, rank, self.dtype(), self.shape())
    }

    /// The inverse of [`Self::fft`].
    #[track_caller]
    #[must_use]
    pub fn ifft(self, rank: usize) -> Self {
        self.transform(FftMode::Ifft, rank, self.dtype(), self.shape())
    }

    /// The Fourier transform of real values. The last axis keeps its `n / 2 + 1` first bins.
    #[track_caller]
    #[must_use]
    pub fn rfft(self, rank: usize) -> Self {
        // Any type but `f32` and `f64` is refused when the thunk is checked.
        let dtype = if self.dtype() == DType::F64 { DType::C128 } else { DType::C64 };
        self.transform(FftMode::Rfft, rank, dtype, with_last(self.shape(), |length| length / 2 + 1))
    }

    /// The inverse of [`Self::rfft`], for a last axis of `length`.
    #[track_caller]
    #[must_use]
    pub fn irfft(self, rank: usize, length: usize) -> Self {
        self.transform(
            FftMode::Irfft,
            rank,
            self.dtype().real(),
            with_last(self.shape(), |_| length),
        )
    }

    #[track_caller]
    fn transform(self, mode: FftMode, rank: usize, dtype: DType, shape: Vec<usize>) -> Self {
        let mut call =
            self.call::<()>("fft", "x", shape).attribute("mode", mode).attribute("rank", rank);
        call.dtype = dtype;
        call.emit()
    }

    /// The reduction of this value over all replicas.
    #[track_caller]
    #[must_use]
    pub fn all_reduce(self, mode: Combine) -> Self {
        self.call::<()>("all_reduce", "x", self.shape()).attribute("mode", mode).emit()
    }

    /// This value of each of the `replicas`, along a new first axis.
    #[track_caller]
    #[must_use]
    pub fn all_gather(self, replicas: usize) -> Self {
        self.call::<()>("all_gather", "x", [vec![replicas], self.shape()].concat()).emit()
    }

    /// For replica `r`, the reduction over all replicas of entry `r` of the first axis.
    #[track_caller]
    #[must_use]
    pub fn reduce_scatter(self, mode: Combine) -> Self {
        let shape = self.shape().into_iter().skip(1).collect();
        self.call::<()>("reduce_scatter", "x", shape).attribute("mode", mode).emit()
    }

    /// This value of the replica `root`.
    #[track_caller]
    #[must_use]
    pub fn broadcast_from(self, root: usize) -> Self {
        self.call::<()>("broadcast", "x", self.shape()).attribute("root", root).emit()
    }
}

pub(super) fn with_last(mut shape: Vec<usize>, change: impl FnOnce(usize) -> usize) -> Vec<usize> {
    if let Some(last) = shape.last_mut() {
        *last = change(*last);
    }
    shape
}
