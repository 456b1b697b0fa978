//! Other ways to look at a value. None adds a thunk, unless it says so.

use std::ops::Range;

use super::{Value, View};
use crate::Layout;

impl Value<'_> {
    /// Any view of this value's buffer. The offset counts from the start of the buffer.
    #[track_caller]
    #[must_use]
    pub fn view(self, layout: Layout) -> Self {
        if let Err(reason) = layout.validate() {
            self.builder.mistake(format!("the view {reason}"));
            return self;
        }
        self.builder.value(View { layout, ..self.builder.resolve(self) })
    }

    /// The view that `change` gives. If it gives none, the mistake is that one cannot do `what`.
    #[track_caller]
    fn try_view(
        self,
        what: std::fmt::Arguments<'_>,
        change: impl FnOnce(Layout) -> Option<Layout>,
    ) -> Self {
        match change(self.layout()) {
            Some(layout) => self.view(layout),
            None => {
                self.builder.mistake(format!("cannot {what} of {}", self.layout()));
                self
            }
        }
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    #[must_use]
    pub fn permute(self, order: impl AsRef<[usize]>) -> Self {
        let order = order.as_ref();
        self.try_view(format_args!("take the axes {order:?}"), |old| {
            let is_permutation =
                order.len() == old.rank() && (0..old.rank()).all(|axis| order.contains(&axis));
            let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
            is_permutation.then(|| Layout {
                shape: pick(&old.shape),
                strides: pick(&old.strides),
                ..old
            })
        })
    }

    /// Swaps the last two axes.
    #[track_caller]
    #[must_use]
    pub fn transpose(self) -> Self {
        self.try_view(format_args!("swap the last two axes"), |mut layout| {
            let axis = layout.rank().checked_sub(2)?;
            layout.shape.swap(axis, axis + 1);
            layout.strides.swap(axis, axis + 1);
            Some(layout)
        })
    }

    /// A range along one axis.
    #[track_caller]
    #[must_use]
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.try_view(format_args!("take {range:?} along axis {axis}"), |mut layout| {
            if range.start > range.end || range.end > *layout.shape.get(axis)? {
                return None;
            }
            layout.shape[axis] = range.len();
            layout.offset += range.start * layout.strides[axis];
            Some(layout)
        })
    }

    /// Every `step`-th position along an axis, from the first.
    #[track_caller]
    #[must_use]
    pub fn step_by(self, axis: usize, step: usize) -> Self {
        self.try_view(format_args!("take steps of {step} along axis {axis}"), |mut layout| {
            let size = *layout.shape.get(axis).filter(|_| step > 0)?;
            layout.shape[axis] = size.div_ceil(step);
            layout.strides[axis] = layout.strides[axis].checked_mul(step.min(size.max(1)))?;
            Some(layout)
        })
    }

    /// Adds an axis of length 1, which is `axis` of the result.
    #[track_caller]
    #[must_use]
    pub fn unsqueeze(self, axis: usize) -> Self {
        self.try_view(format_args!("add the axis {axis} to those"), |mut layout| {
            if axis > layout.rank() {
                return None;
            }
            let stride = layout.axes().nth(axis).map_or(1, |(size, stride)| size * stride);
            layout.shape.insert(axis, 1);
            layout.strides.insert(axis, stride);
            Some(layout)
        })
    }

    /// One position along an axis, which the result lacks.
    #[track_caller]
    #[must_use]
    pub fn at(self, axis: usize, index: usize) -> Self {
        self.try_view(format_args!("take position {index} along axis {axis}"), |mut layout| {
            if index >= *layout.shape.get(axis)? {
                return None;
            }
            layout.shape.remove(axis);
            layout.offset += index * layout.strides.remove(axis);
            Some(layout)
        })
    }

    /// Repeats it to fill `shape`, by NumPy's rules.
    #[track_caller]
    #[must_use]
    pub fn broadcast(self, shape: impl AsRef<[usize]>) -> Self {
        let shape = shape.as_ref();
        self.try_view(format_args!("fill {shape:?} with repeats"), |layout| layout.broadcast(shape))
    }

    /// Cuts an axis into frames of `length` that start `step` apart, and may overlap. The frames
    /// take the axis's place, and their elements the one after it.
    #[track_caller]
    #[must_use]
    pub fn frames(self, axis: usize, length: usize, step: usize) -> Self {
        self.try_view(
            format_args!("cut frames of {length}, {step} apart, from axis {axis}"),
            |mut layout| {
                let count = layout.shape.get(axis)?.checked_sub(length)?.checked_div(step)? + 1;
                layout.shape.splice(axis..=axis, [count, length]);
                layout.strides.insert(axis, layout.strides[axis].checked_mul(step)?);
                Some(layout)
            },
        )
    }

    /// A complex value as its real parts, with a last axis of 2.
    #[track_caller]
    #[must_use]
    pub fn as_real(self) -> Self {
        self.view(self.layout().as_real())
    }

    /// The same elements in another shape. They are copied if no view can do that.
    #[track_caller]
    #[must_use]
    pub fn reshape(self, shape: impl Into<Vec<usize>>) -> Self {
        let old = self.layout();
        let new = Layout::dense(old.dtype, shape);
        if old.len() != new.len() {
            let shape = new.shape;
            self.builder
                .mistake(format!("cannot give the shape {shape:?} to the elements of {old}"));
            return self;
        }
        match regrouped_strides(&old, &new.shape) {
            Some(strides) => self.view(Layout { strides, ..new.at(old.offset) }),
            None => self.copy().view(new),
        }
    }
}

/// The strides under which `shape` visits the elements of `old` in the same order.
fn regrouped_strides(old: &Layout, shape: &[usize]) -> Option<Vec<usize>> {
    if old.is_dense() {
        return Some(Layout::dense(old.dtype, shape).strides);
    }
    // Each new axis has to fit within one evenly spaced run of the old ones.
    let mut runs = stream_executor_sdk::coalesce(&old.shape, &[&old.strides]);
    let mut strides = vec![0; shape.len()];
    // What is left of the current run, and the stride of the next axis that is cut from it.
    let mut left = 1;
    let mut stride = 1;
    for (axis, &size) in shape.iter().enumerate().rev() {
        if left == 1 && size != 1 {
            let run = runs.pop()?;
            left = run.size;
            stride = run.strides[0];
        }
        if left % size != 0 {
            return None;
        }
        strides[axis] = stride;
        left /= size;
        stride *= size;
    }
    Some(strides)
}
