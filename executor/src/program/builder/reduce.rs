//! Reductions, scans and sorting.

use stream_executor_sdk::ops::{ReductionMode, ScanMode};

use super::ops::with_last;
use super::{Call, Value, op};
use crate::DType;

/// The first values of each sorted row, and where they were.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sorted<'p> {
    /// The values, in order.
    pub values: Value<'p>,
    /// The position of each in its row, as `i64`. Equal values keep their order.
    pub indices: Value<'p>,
}

impl<'p> Value<'p> {
    /// The sum over `axes`, which the result lacks.
    #[track_caller]
    #[must_use]
    pub fn sum(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReductionMode::Sum, axes.as_ref(), self.dtype())
    }

    /// The mean over `axes`.
    #[track_caller]
    #[must_use]
    pub fn mean(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReductionMode::Mean, axes.as_ref(), self.dtype())
    }

    /// The largest value over `axes`.
    #[track_caller]
    #[must_use]
    pub fn max(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReductionMode::Max, axes.as_ref(), self.dtype())
    }

    /// The smallest value over `axes`.
    #[track_caller]
    #[must_use]
    pub fn min(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReductionMode::Min, axes.as_ref(), self.dtype())
    }

    /// The product over `axes`.
    #[track_caller]
    #[must_use]
    pub fn product(self, axes: impl AsRef<[usize]>) -> Self {
        self.reduce(ReductionMode::Product, axes.as_ref(), self.dtype())
    }

    /// The first position of the largest value along `axis`, as `i32`, or `i64` if it needs that.
    #[track_caller]
    #[must_use]
    pub fn argmax(self, axis: usize) -> Self {
        self.position_of(ReductionMode::Argmax, axis)
    }

    /// The first position of the smallest value along `axis`, in the type of [`Self::argmax`].
    #[track_caller]
    #[must_use]
    pub fn argmin(self, axis: usize) -> Self {
        self.position_of(ReductionMode::Argmin, axis)
    }

    #[track_caller]
    fn position_of(self, mode: ReductionMode, axis: usize) -> Self {
        let is_long = self.shape().get(axis).is_some_and(|&size| size > 1 << 31);
        self.reduce(mode, &[axis], if is_long { DType::I64 } else { DType::I32 })
    }

    #[track_caller]
    fn reduce(self, mode: ReductionMode, axes: &[usize], dtype: DType) -> Self {
        let kept = self.shape().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        let mut call = self.call::<()>("reduce", "x", kept.map(|(_, size)| size).collect());
        call.dtype = dtype;
        call.attribute("mode", mode).attribute("axes", axes).emit()
    }

    /// The running sum along the last axis.
    #[track_caller]
    pub fn cumulative_sum(self) -> Call<'p, op::Scan> {
        self.call("scan", "x", self.shape()).attribute("mode", ScanMode::Sum)
    }

    /// The running product along the last axis.
    #[track_caller]
    pub fn cumulative_product(self) -> Call<'p, op::Scan> {
        self.call("scan", "x", self.shape()).attribute("mode", ScanMode::Product)
    }

    /// Sorts along the last axis, from the smallest. NaN is the largest value.
    #[track_caller]
    #[must_use]
    pub fn sort(self) -> Sorted<'p> {
        self.bottom_k(self.shape().pop().unwrap_or(0))
    }

    /// The `k` largest values along the last axis, from the largest.
    #[track_caller]
    #[must_use]
    pub fn top_k(self, k: usize) -> Sorted<'p> {
        self.sorted(k, true)
    }

    /// The `k` smallest values along the last axis, from the smallest.
    #[track_caller]
    #[must_use]
    pub fn bottom_k(self, k: usize) -> Sorted<'p> {
        self.sorted(k, false)
    }

    #[track_caller]
    fn sorted(self, kept: usize, descending: bool) -> Sorted<'p> {
        let shape = with_last(self.shape(), |_| kept);
        let indices = self.builder.temp(DType::I64, shape.clone());
        let call = self.call::<()>("sort", "x", shape).attribute("descending", descending);
        Sorted { values: call.operand("indices", indices).emit(), indices }
    }
}
