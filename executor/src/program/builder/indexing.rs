//! The gathers and the scatters.
//!
//! A gather clamps an index into range, and a scatter drops one that is not. A scatter changes the
//! value that it is called on, and its `emit` gives that value back.

use super::{Call, Value, op};

impl<'p> Value<'p> {
    /// The rows of this table at `indices`, which are clamped into range.
    #[track_caller]
    #[must_use]
    pub fn gather(self, indices: Value<'_>) -> Self {
        self.gather_along(0, indices).emit()
    }

    /// The slices at `indices` along `axis`. The axes of the indices take its place.
    #[track_caller]
    pub fn gather_along(self, axis: usize, indices: Value<'_>) -> Call<'p, op::Gather> {
        let table = self.shape();
        let before = table.iter().take(axis).copied();
        let after = table.iter().skip(axis).skip(1).copied();
        let shape = before.chain(indices.shape()).chain(after).collect();
        self.start_gather("gather", indices, shape).unless_0("axis", axis)
    }

    /// An element for each index: the one at that index along `axis`, and at the index's own
    /// position along the other axes.
    #[track_caller]
    pub fn gather_elements(self, axis: usize, indices: Value<'_>) -> Call<'p, op::Gather> {
        self.start_gather("gather_elements", indices, indices.shape()).unless_0("axis", axis)
    }

    /// The slices at the coordinates that the last axis of `indices` holds. The first `batch_axes`
    /// of both are shared, and the coordinates count along the axes after those.
    #[track_caller]
    pub fn gather_nd(self, batch_axes: usize, indices: Value<'_>) -> Call<'p, op::Gather> {
        let mut shape = indices.shape();
        let coordinates = shape.pop().unwrap_or(0);
        shape.extend(self.shape().into_iter().skip(batch_axes).skip(coordinates));
        self.start_gather("gather_nd", indices, shape).unless_0("batch_axes", batch_axes)
    }

    #[track_caller]
    fn start_gather(self, op: &str, indices: Value<'_>, shape: Vec<usize>) -> Call<'p, op::Gather> {
        self.call(op, "table", shape).operand("indices", indices)
    }

    /// Replaces this value's rows at `indices` with `updates`. An index out of range is dropped.
    #[track_caller]
    pub fn scatter(self, indices: Value<'_>, updates: Value<'_>) {
        self.scatter_along(0, indices, updates).emit_into(self);
    }

    /// Writes `updates` where [`Self::gather_along`] reads.
    #[track_caller]
    pub fn scatter_along(
        self,
        axis: usize,
        indices: Value<'_>,
        updates: Value<'_>,
    ) -> Call<'p, op::Scatter> {
        self.start_scatter("scatter", indices, updates).unless_0("axis", axis)
    }

    /// Writes `updates` where [`Self::gather_elements`] reads.
    #[track_caller]
    pub fn scatter_elements(
        self,
        axis: usize,
        indices: Value<'_>,
        updates: Value<'_>,
    ) -> Call<'p, op::Scatter> {
        self.start_scatter("scatter_elements", indices, updates).unless_0("axis", axis)
    }

    /// Writes `updates` where [`Self::gather_nd`] reads.
    #[track_caller]
    pub fn scatter_nd(
        self,
        batch_axes: usize,
        indices: Value<'_>,
        updates: Value<'_>,
    ) -> Call<'p, op::Scatter> {
        self.start_scatter("scatter_nd", indices, updates).unless_0("batch_axes", batch_axes)
    }

    #[track_caller]
    fn start_scatter(
        self,
        op: &str,
        indices: Value<'_>,
        updates: Value<'_>,
    ) -> Call<'p, op::Scatter> {
        let mut call = Call::new(self.builder, op, self.dtype(), |_| Vec::new());
        call.target = Some(self);
        call.operand("updates", updates).operand("indices", indices)
    }
}

impl<O> Call<'_, O> {
    /// Sets an attribute whose default is 0. A plugin that predates it can run the op without it.
    fn unless_0(self, name: &str, value: usize) -> Self {
        if value == 0 { self } else { self.attribute(name, value) }
    }
}
