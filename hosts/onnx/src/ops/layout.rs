//! Axes, shapes and views, as many ops need them.

use stream_executor::{DType, Layout, Value};

use crate::error::{Checked, invalid, require, unsupported};
use crate::limits::MAX_AXIS;

/// An axis that may count from the end, among `rank` axes.
pub(crate) fn axis_of(axis: i64, rank: usize) -> Checked<usize> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), "it names the axis {axis} of {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Different axes that may count from the end, among `rank` axes.
pub(super) fn axes_of(axes: &[i64], rank: usize) -> Checked<Vec<usize>> {
    let mut found = Vec::new();
    for &axis in axes {
        let axis = axis_of(axis, rank)?;
        require!(!found.contains(&axis), "it names the axis {axis} twice");
        found.push(axis);
    }
    Ok(found)
}

pub(super) fn check_rank(rank: usize) -> Checked {
    if rank > Layout::MAX_RANK {
        unsupported!("it needs {rank} axes, and the limit is {}", Layout::MAX_RANK);
    }
    Ok(())
}

/// The length of an axis, from a number that a model gives.
pub(super) fn length_of(number: i64) -> Checked<usize> {
    require!((0..=MAX_AXIS as i64).contains(&number), "it gives an axis the length {number}");
    Ok(number as usize)
}

pub(super) fn shape_of(numbers: &[i64]) -> Checked<Vec<usize>> {
    check_rank(numbers.len())?;
    numbers.iter().copied().map(length_of).collect()
}

/// The number of elements, or `usize::MAX` if that overflows.
pub(super) fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// The shape that both broadcast to.
pub(crate) fn broadcast_shape(a: &[usize], b: &[usize]) -> Checked<Vec<usize>> {
    let (shorter, longer) = if a.len() < b.len() { (a, b) } else { (b, a) };
    let mut shape = longer.to_vec();
    for (common, &size) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        match (*common, size) {
            (1, _) => *common = size,
            (common, size) if size == 1 || size == common => {}
            _ => invalid!("the shapes {a:?} and {b:?} do not broadcast together"),
        }
    }
    Ok(shape)
}

/// Views that the builder lacks a name for. Each takes axes that the value has.
pub(crate) trait Arrange: Sized {
    /// Itself if it has this type, and otherwise a cast.
    fn in_type(self, dtype: DType) -> Self;
    /// The view in which axis `from` stands at `to`, and the others keep their order.
    fn move_axis(self, from: usize, to: usize) -> Self;
    /// `[N, C, *S]` as `[N, *S, C]`.
    fn channels_last(self) -> Self;
    /// `[N, *S, C]` as `[N, C, *S]`.
    fn channels_first(self) -> Self;
    /// The elements of a vector, viewed to lie along `axis` of a tensor with `rank` axes.
    fn along(self, axis: usize, rank: usize) -> Self;
    /// A matrix whose rows count the axes before `axis`, and whose columns count the others.
    fn flatten(self, axis: usize) -> Self;
    /// The result of a call along the last axis, for one that is meant along `axis`.
    fn with_last(self, axis: usize, call: impl FnOnce(Self) -> Self) -> Self;
}

impl Arrange for Value<'_> {
    fn in_type(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.cast(dtype) }
    }

    fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.permute(order)
    }

    fn channels_last(self) -> Self {
        self.move_axis(1, self.rank().saturating_sub(1))
    }

    fn channels_first(self) -> Self {
        self.move_axis(self.rank().saturating_sub(1), 1)
    }

    fn along(self, axis: usize, rank: usize) -> Self {
        let length = self.layout().len();
        self.reshape(
            (0..rank).map(|other| if other == axis { length } else { 1 }).collect::<Vec<_>>(),
        )
    }

    fn flatten(self, axis: usize) -> Self {
        let shape = self.shape();
        let (rows, columns) = shape.split_at(axis.min(shape.len()));
        self.reshape([elements(rows), elements(columns)])
    }

    fn with_last(self, axis: usize, call: impl FnOnce(Self) -> Self) -> Self {
        let last = self.rank().saturating_sub(1);
        call(self.move_axis(axis, last)).move_axis(last, axis)
    }
}
