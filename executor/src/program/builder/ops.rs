//! The ops of the program format as methods, with their options.

use stream_executor_sdk::ops::{FftMode, Gemm, NormMode, PoolMode, Precision, ReduceMode, Window};

use super::{Call, Value};
use crate::{Activation, Attribute, Combine, DType, Descriptor};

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
        Norm "`norm`", Attention "`attention`", Map "`map`"
    );
}

/// Defines each option once, for all the ops that have it.
macro_rules! options {
    ($([$($op:ident),*] $methods:tt)*) => {$($(
        impl Call<'_, op::$op> $methods
    )*)*};
}

options! {
    [Gemm, Conv, Norm] {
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
    [Conv, ConvGrad, Pool] {
        /// The step of the window along each spatial axis.
        pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
            self.attribute("stride", stride.as_ref())
        }

        /// The padding before and after each spatial axis.
        pub fn padding(self, padding: impl AsRef<[[usize; 2]]>) -> Self {
            self.attribute("padding", padding.as_ref().as_flattened())
        }

        /// The same padding on every side.
        pub fn pad(self, amount: usize) -> Self {
            let rank = self.spatial_rank();
            self.padding(vec![[amount; 2]; rank])
        }
    }
    [Conv, ConvGrad] {
        /// The step between taps along each spatial axis.
        pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
            self.attribute("dilation", dilation.as_ref())
        }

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
    fn call<O>(self, op: &str, field: &str, shape: Vec<usize>) -> Call<'p, O> {
        Call::new(self.builder, op, self.dtype(), |_| shape).operand(field, self)
    }

    /// The matrix product with `b`. Batch axes broadcast.
    #[track_caller]
    pub fn matmul(self, b: Value<'_>) -> Call<'p, op::Gemm> {
        self.call("gemm", "a", Gemm::shape(&self.shape(), &b.shape()).unwrap_or_default())
            .operand("b", b)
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

    /// The sum over `axes`, which the result lacks.
    #[track_caller]
    #[must_use]
    pub fn sum(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReduceMode::Sum, axes.as_ref(), self.dtype())
    }

    /// The mean over `axes`.
    #[track_caller]
    #[must_use]
    pub fn mean(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReduceMode::Mean, axes.as_ref(), self.dtype())
    }

    /// The largest value over `axes`.
    #[track_caller]
    #[must_use]
    pub fn max(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReduceMode::Max, axes.as_ref(), self.dtype())
    }

    /// The smallest value over `axes`.
    #[track_caller]
    #[must_use]
    pub fn min(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReduceMode::Min, axes.as_ref(), self.dtype())
    }

    /// The first position of the largest value along `axis`, as `i32`, or `i64` if it needs that.
    #[track_caller]
    #[must_use]
    pub fn argmax(self, axis: usize) -> Self {
        let is_long = self.shape().get(axis).is_some_and(|&size| size > 1 << 31);
        self.reduce(ReduceMode::Argmax, &[axis], if is_long { DType::I64 } else { DType::I32 })
    }

    #[track_caller]
    fn reduce(self, mode: ReduceMode, axes: &[usize], dtype: DType) -> Self {
        let kept = self.shape().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        let mut call = self.call::<()>("reduce", "x", kept.map(|(_, size)| size).collect());
        call.dtype = dtype;
        call.attribute("mode", mode).attribute("axes", axes).emit()
    }

    /// The rows of this table at `indices`, which are clamped into range.
    #[track_caller]
    #[must_use]
    pub fn gather(self, indices: Value<'_>) -> Self {
        let shape = indices.shape().into_iter().chain(self.shape().into_iter().skip(1)).collect();
        self.call::<()>("gather", "table", shape).operand("indices", indices).emit()
    }

    /// Replaces this value's rows at `indices` with `updates`. An index out of range is dropped.
    #[track_caller]
    pub fn scatter(self, indices: Value<'_>, updates: Value<'_>) {
        let call = Call::<()>::new(self.builder, "scatter", self.dtype(), |_| Vec::new());
        call.operand("updates", updates).operand("indices", indices).emit_into(self);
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

fn with_last(mut shape: Vec<usize>, change: impl FnOnce(usize) -> usize) -> Vec<usize> {
    if let Some(last) = shape.last_mut() {
        *last = change(*last);
    }
    shape
}
