//! Where a tensor's elements lie in memory.

use std::fmt;

use crate::DType;

/// A strided view of a buffer. Strides and the offset count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The type of each element.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The step along each axis.
    pub strides: Vec<usize>,
    /// Where the first element is. A plugin sees 0, and is given a pointer to that element.
    pub offset: usize,
}

impl Layout {
    /// The most axes that a shape may have.
    pub const MAX_RANK: usize = 8;

    /// A row-major layout with no gaps.
    pub fn dense(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        let shape = shape.into();
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self { dtype, shape, strides, offset: 0 }
    }

    /// A layout with the given strides.
    pub fn strided(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        strides: impl Into<Vec<usize>>,
    ) -> Self {
        Self { dtype, shape: shape.into(), strides: strides.into(), offset: 0 }
    }

    /// The same layout, starting at `offset`.
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements, or `usize::MAX` if that overflows.
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// Whether some axis has length 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The number of elements from the first to just past the last, saturating like [`Self::len`].
    pub fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        self.axes()
            .fold(1, |span, (size, stride)| span.saturating_add((size - 1).saturating_mul(stride)))
    }

    /// The bytes of a buffer that the view reaches over.
    pub fn byte_range(&self) -> std::ops::Range<usize> {
        let start = if self.is_empty() { 0 } else { self.offset };
        let bytes = |elements: usize| elements.saturating_mul(self.dtype.size());
        bytes(start)..bytes(start.saturating_add(self.span()))
    }

    /// The length and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        if self.is_empty() {
            return true;
        }
        let mut dense_stride = 1;
        for (size, stride) in self.axes().rev().filter(|&(size, _)| size > 1) {
            if stride != dense_stride {
                return false;
            }
            dense_stride = stride.saturating_mul(size);
        }
        true
    }

    /// Whether each axis steps past all those of smaller stride, so that no element is named twice.
    pub fn is_writable(&self) -> bool {
        if self.is_empty() {
            return true;
        }
        let mut axes: Vec<_> = self.axes().filter(|&(size, _)| size > 1).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let mut last_offset = 0usize;
        for (size, stride) in axes {
            if stride <= last_offset {
                return false;
            }
            last_offset = last_offset.saturating_add((size - 1).saturating_mul(stride));
        }
        true
    }

    /// Whether both name the same element at every position.
    pub fn is_same_view(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && self.offset == other.offset
            && self.axes().zip(&other.strides).all(|((size, a), &b)| size == 1 || a == b)
    }

    /// The view repeated to fill `shape`, by NumPy's rules, if it can be.
    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        let mut strides = vec![0; added];
        for ((size, stride), &wanted) in self.axes().zip(&shape[added..]) {
            if size == wanted {
                strides.push(stride);
            } else if size == 1 {
                strides.push(0);
            } else {
                return None;
            }
        }
        Some(Self::strided(self.dtype, shape, strides).at(self.offset))
    }

    /// The view whose axis `i` is this one's axis `order[i]`.
    ///
    /// # Panics
    /// If `order` names an axis that the view lacks.
    #[doc(hidden)]
    #[must_use]
    pub fn with_axes(&self, order: impl IntoIterator<Item = usize>) -> Self {
        let axes = order.into_iter().map(|axis| (self.shape[axis], self.strides[axis]));
        let (shape, strides) = axes.unzip();
        Self { shape, strides, ..*self }
    }

    /// Its axes as they lie in memory, from the one with the largest stride.
    #[doc(hidden)]
    pub fn axes_by_stride(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        order
    }

    /// A complex view as its real parts, with a last axis of 2. A real view stays as it is.
    #[must_use]
    pub fn as_real(&self) -> Self {
        if !self.dtype.is_complex() {
            return self.clone();
        }
        Self {
            dtype: self.dtype.real(),
            shape: self.shape.iter().copied().chain([2]).collect(),
            strides: self.strides.iter().map(|s| s.saturating_mul(2)).chain([1]).collect(),
            offset: self.offset.saturating_mul(2),
        }
    }

    /// Checks the limits that all index arithmetic relies on.
    pub fn validate(&self) -> Result<(), String> {
        // Leaves room to count in bytes, and to add two offsets, in a signed word.
        const MAX_ELEMENTS: usize = isize::MAX as usize / 64;
        if self.rank() > Self::MAX_RANK {
            return Err(format!("has {} axes; the limit is {}", self.rank(), Self::MAX_RANK));
        }
        if self.strides.len() != self.rank() {
            return Err(format!("has {} axes but {} strides", self.rank(), self.strides.len()));
        }
        let count = self.shape.iter().fold(1usize, |n, &size| n.saturating_mul(size.max(1)));
        let reach = self.axes().fold(self.offset, |reach, (size, stride)| {
            reach.saturating_add(size.saturating_sub(1).max(1).saturating_mul(stride))
        });
        if count.max(reach) > MAX_ELEMENTS {
            return Err(format!("is too large: the size of {self} overflows"));
        }
        Ok(())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if !self.is_dense() {
            write!(f, " with strides {:?}", self.strides)?;
        }
        if self.offset != 0 {
            write!(f, " at offset {}", self.offset)?;
        }
        Ok(())
    }
}

/// One loop over several views at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The number of steps.
    pub size: usize,
    /// The step in each view.
    pub strides: Vec<usize>,
}

/// The fewest loops that visit `shape` in row-major order, given the strides of each view.
///
/// Axes of length 1 are dropped, and neighbours merge where every view allows it. There is
/// always at least one loop.
pub fn coalesce(shape: &[usize], views: &[&[usize]]) -> Vec<Axis> {
    let mut loops: Vec<Axis> = Vec::new();
    for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
        let strides: Vec<usize> = views.iter().map(|strides| strides[axis]).collect();
        match loops.last_mut() {
            Some(outer) if outer.strides.iter().zip(&strides).all(|(&o, &i)| o == i * size) => {
                *outer = Axis { size: outer.size * size, strides };
            }
            _ => loops.push(Axis { size, strides }),
        }
    }
    if loops.is_empty() {
        loops.push(Axis { size: 1, strides: vec![0; views.len()] });
    }
    loops
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn offsets(axes: impl Iterator<Item = (usize, usize)>) -> Vec<usize> {
        axes.fold(vec![0], |outer, (size, stride)| {
            outer.iter().flat_map(|base| (0..size).map(move |i| base + i * stride)).collect()
        })
    }

    fn layouts() -> impl Strategy<Value = Layout> {
        prop::collection::vec((0..4usize, 0..10usize), 0..4).prop_map(|axes| {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            Layout::strided(DType::F32, shape, strides)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn layout_facts_agree_with_listing_every_element(layout in layouts()) {
            let all = offsets(layout.axes());
            prop_assert_eq!(layout.span(), all.iter().max().map_or(0, |last| last + 1));
            prop_assert_eq!(layout.is_dense(), all.iter().copied().eq(0..all.len()));
            if layout.is_writable() {
                let distinct: std::collections::HashSet<_> = all.iter().collect();
                prop_assert_eq!(distinct.len(), all.len());
            }
            let loops = coalesce(&layout.shape, &[&layout.strides]);
            prop_assert_eq!(offsets(loops.iter().map(|axis| (axis.size, axis.strides[0]))), all);
        }
    }

    #[test]
    fn an_empty_shape_cannot_hide_an_overflow() {
        assert!(Layout::dense(DType::U8, [0, 1 << 40, 1 << 40]).validate().is_err());
        assert!(Layout::strided(DType::U8, [1], [usize::MAX]).validate().is_err());
        assert!(Layout::dense(DType::U8, [0, 1 << 20]).validate().is_ok());
    }
}
