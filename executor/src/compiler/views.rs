//! Arithmetic on views, for the passes that move an operand to another buffer or shape.

use stream_executor_sdk::coalesce;

use crate::Layout;

/// Kernels load a view with this alignment as quickly as a buffer of its own.
pub(super) const VECTOR_BYTES: usize = 16;

/// A view of the source with the elements that `outer` names in a dense copy of `inner`.
///
/// A view exists if each axis of `outer` moves along one coalesced dimension of `inner`, and stays
/// within it. In a copy of a transposed `[4, 4]`, the positions 1 and 2 lie in one row, and so are
/// a view of the source. The positions 3 and 4 are not.
pub(super) fn compose(inner: &Layout, outer: &Layout) -> Option<Layout> {
    if outer.dtype != inner.dtype {
        return None;
    }
    compose_positions(inner, outer)
}

/// Like [`compose`], where the copy may have another type. The result has the type of `inner`.
pub(super) fn compose_positions(inner: &Layout, outer: &Layout) -> Option<Layout> {
    if outer.is_empty() || inner.is_empty() {
        return None;
    }
    let mut composed = Layout { dtype: inner.dtype, offset: inner.offset, ..outer.clone() };
    // The distance in the copy between neighbours along the present dimension.
    let mut pitch = 1;
    for dimension in coalesce(&inner.shape, &[&inner.strides]).iter().rev() {
        let source_stride = dimension.strides[0];
        let start = outer.offset / pitch % dimension.size;
        let mut end = start;
        for (axis, (size, stride)) in outer.axes().enumerate() {
            if size == 1 || !(pitch..pitch * dimension.size).contains(&stride) {
                continue;
            }
            if !stride.is_multiple_of(pitch) {
                return None;
            }
            end += (size - 1) * (stride / pitch);
            composed.strides[axis] = stride / pitch * source_stride;
        }
        if end >= dimension.size {
            return None;
        }
        composed.offset += start * source_stride;
        pitch *= dimension.size;
    }
    Some(composed)
}

/// The same elements in the same order, in another shape, if a view can name them.
pub(super) fn reshape(view: &Layout, shape: &[usize]) -> Option<Layout> {
    let dense = Layout::dense(view.dtype, shape);
    if dense.len() == view.len() { compose(view, &dense) } else { None }
}

/// The view that has these axes of `view`, in this order.
pub(super) fn select_axes(view: &Layout, axes: &[usize]) -> Layout {
    view.with_axes(axes.iter().copied())
}

/// The axes that are longer than 1.
pub(super) fn long_axes(view: &Layout) -> Vec<usize> {
    (0..view.rank()).filter(|&axis| view.shape[axis] > 1).collect()
}

/// The axes from the largest stride to the smallest. One of length 1 keeps its place.
pub(super) fn memory_order(view: &Layout) -> Vec<usize> {
    let places = long_axes(view);
    let mut sorted = places.clone();
    sorted.sort_by_key(|&axis| std::cmp::Reverse(view.strides[axis]));
    let mut order: Vec<_> = (0..view.rank()).collect();
    for (place, axis) in places.into_iter().zip(sorted) {
        order[place] = axis;
    }
    order
}

/// Whether the elements along the last axis are neighbours in memory.
pub(super) fn has_dense_rows(view: &Layout) -> bool {
    view.axes().next_back().is_none_or(|(size, stride)| size == 1 || stride == 1)
}

/// Whether some axis repeats an element.
pub(super) fn is_broadcast(view: &Layout) -> bool {
    view.axes().any(|(size, stride)| size > 1 && stride == 0)
}

/// The one row of `width` elements that `view` repeats, if it does.
pub(super) fn as_row(view: &Layout, width: usize) -> Option<Layout> {
    let row = |stride| Layout::strided(view.dtype, [width], [stride]).at(view.offset);
    match &coalesce(&view.shape, &[&view.strides])[..] {
        [only] if only.strides[0] == 0 => Some(row(0)),
        [last] if last.size == width => Some(row(last.strides[0])),
        [rows, last] if rows.strides[0] == 0 && last.size == width => Some(row(last.strides[0])),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::DType::F32;
    use crate::reference::array::positions;

    fn views() -> impl Strategy<Value = Layout> {
        let axes = prop::collection::vec((1..5usize, 0..9usize), 0..4);
        (axes, 0..6usize).prop_map(|(axes, offset)| {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            Layout::strided(F32, shape, strides).at(offset)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_composed_view_names_the_elements_that_the_copy_would_give(
            inner in views(), outer in views()
        ) {
            if outer.offset + outer.span() <= inner.len() {
                let copied = positions(&inner);
                let expected: Vec<_> = positions(&outer).iter().map(|&at| copied[at]).collect();
                match compose(&inner, &outer) {
                    Some(composed) => prop_assert_eq!(positions(&composed), expected),
                    None => prop_assert!(!inner.is_dense()),
                }
            }
        }
    }
}
