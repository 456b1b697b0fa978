//! The gathers and the scatters.
//!
//! Each moves elements between a *table*, in which indices choose them, and a *list*, which has an
//! element for each choice. They differ only in how the list's axes line up with those of the
//! table and of the indices, so all of them have the one form [`Indexing`].

use std::ops::Range;

use super::Op;
use super::fields::{Checked, Fields, INDICES, Invalid};
use crate::expr::named;
use crate::{DType, Layout, Operand};

/// The rows of `table` at `indices`, which are clamped into range.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gather {
    pub table: Operand,
    pub indices: Operand,
    pub out: Operand,
}

/// Replaces the rows of `out` at `indices`. An index out of range is dropped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scatter {
    pub updates: Operand,
    pub indices: Operand,
    pub out: Operand,
}

named! {
    /// What a scatter does with an update and the element that it lands on.
    ScatterMode { Replace "replace", Add "add", Multiply "multiply", Max "max", Min "min" }
}

/// Any gather or scatter. A gather clamps an index into range, and a scatter drops one that is not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Indexing {
    /// A gather's `table`, or a scatter's `out`.
    pub table: Operand,
    /// A gather's `out`, or a scatter's `updates`.
    pub list: Operand,
    pub indices: Operand,
    /// `None` for a gather.
    pub scatter: Option<ScatterMode>,
    /// Whether a negative index counts from the end of its axis.
    pub from_end: bool,
    /// The axes of the table along which the indices choose, with one coordinate for each.
    pub indexed: Range<usize>,
    /// For each axis of the list, the axis of the table that moves with it.
    pub table_axes: Vec<Option<usize>>,
    /// For each axis of the list, the step to the next element's first coordinate.
    pub index_strides: Vec<usize>,
    /// The step from one coordinate of an element to its next.
    pub coordinate_stride: usize,
}

impl From<Gather> for Indexing {
    fn from(Gather { table, indices, out }: Gather) -> Self {
        Lineup::along(&table, &indices, 0).with(table, out, indices, None)
    }
}

impl From<Scatter> for Indexing {
    fn from(Scatter { updates, indices, out }: Scatter) -> Self {
        Lineup::along(&out, &indices, 0).with(out, updates, indices, Some(ScatterMode::Replace))
    }
}

/// The axes of a list, from the first.
#[derive(Default)]
struct Lineup {
    shape: Vec<usize>,
    table_axes: Vec<Option<usize>>,
    index_strides: Vec<usize>,
    indexed: Range<usize>,
    coordinate_stride: usize,
}

impl Lineup {
    fn push(&mut self, size: usize, table_axis: Option<usize>, index_stride: usize) {
        self.shape.push(size);
        self.table_axes.push(table_axis);
        self.index_strides.push(index_stride);
    }

    /// Adds axes of the table along which the indices stay the same.
    fn push_whole(&mut self, table: &Layout, axes: Range<usize>) {
        for axis in axes {
            self.push(table.shape[axis], Some(axis), 0);
        }
    }

    /// The axes of the indices take the place of `axis`.
    fn along(table: &Layout, indices: &Layout, axis: usize) -> Self {
        let mut lineup = Self { indexed: axis..axis + 1, ..Self::default() };
        lineup.push_whole(table, 0..axis);
        for (size, stride) in indices.axes() {
            lineup.push(size, None, stride);
        }
        lineup.push_whole(table, axis + 1..table.rank());
        lineup
    }

    fn parse_along(fields: &mut Fields<'_>, table: &Operand, indices: &Operand) -> Checked<Self> {
        Ok(Self::along(table, indices, fields.axis(table)?))
    }

    /// Each element has an index of its own along `axis`, and its own position along the others.
    fn parse_elements(
        fields: &mut Fields<'_>,
        table: &Operand,
        indices: &Operand,
    ) -> Checked<Self> {
        let indexed = fields.axis(table)?;
        indices.expect_rank(table.rank()..=table.rank())?;
        let mut lineup = Self { indexed: indexed..indexed + 1, ..Self::default() };
        for (axis, (size, stride)) in indices.axes().enumerate() {
            indices.expect(axis == indexed || size <= table.shape[axis], || {
                format!("fit in {:?} along each axis but {indexed}", table.shape)
            })?;
            lineup.push(size, (axis != indexed).then_some(axis), stride);
        }
        Ok(lineup)
    }

    /// The last axis of the indices holds coordinates along the axes after the batch axes.
    fn parse_nd(fields: &mut Fields<'_>, table: &Operand, indices: &Operand) -> Checked<Self> {
        let batch = fields.whole("batch_axes", 0)?;
        if batch >= table.rank().min(indices.rank()) {
            let reason = format!("is {batch}, but `indices` and `{}` need more axes", table.name);
            return Err(Invalid::new("batch_axes", reason));
        }
        let last = indices.rank() - 1;
        let indexed = batch..batch + indices.shape[last];
        let has_batch = indices.shape[..batch] == table.shape[..batch];
        indices.expect(has_batch && indexed.end <= table.rank(), || {
            let most = table.rank() - batch;
            format!("start with {:?}, and end in at most {most} coordinates", &table.shape[..batch])
        })?;
        let mut lineup = Self { coordinate_stride: indices.strides[last], ..Self::default() };
        for (axis, (size, stride)) in indices.axes().take(last).enumerate() {
            lineup.push(size, (axis < batch).then_some(axis), stride);
        }
        lineup.push_whole(table, indexed.end..table.rank());
        Ok(Self { indexed, ..lineup })
    }

    fn with(
        self,
        table: Operand,
        list: Operand,
        indices: Operand,
        scatter: Option<ScatterMode>,
    ) -> Indexing {
        let Self { table_axes, index_strides, indexed, coordinate_stride, .. } = self;
        Indexing {
            table,
            list,
            indices,
            scatter,
            from_end: false,
            indexed,
            table_axes,
            index_strides,
            coordinate_stride,
        }
    }
}

impl Indexing {
    /// Whether it adds so many `f32` updates to each element, on average, that running sums would drift.
    /// Summing them in an `f64` copy of the table then costs little beside the updates.
    pub fn has_long_sums(&self) -> bool {
        const MAX_UPDATES: usize = 16;
        let is_f32_sum = self.scatter == Some(ScatterMode::Add) && self.table.dtype == DType::F32;
        is_f32_sum && self.list.len() / MAX_UPDATES > self.table.len()
    }

    /// For each axis of the list, the step in `table`, which has the shape of [`Self::table`]. It
    /// is 0 along the axes on which only the indices change.
    pub fn table_strides(&self, table: &Layout) -> Vec<usize> {
        self.table_axes.iter().map(|axis| axis.map_or(0, |axis| table.strides[axis])).collect()
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let op = fields.descriptor.op.as_str();
        let is_gather = op.starts_with("gather");
        let [table, list] = if is_gather { ["table", "out"] } else { ["out", "updates"] };
        let table = fields.operand(table)?;
        let indices = fields.operand("indices")?;
        table.expect_real()?;
        table.expect_rank(1..=Layout::MAX_RANK)?;
        indices.expect_type(INDICES)?;
        let lineup = match op {
            "gather_elements" | "scatter_elements" => Lineup::parse_elements,
            "gather_nd" | "scatter_nd" => Lineup::parse_nd,
            _ => Lineup::parse_along,
        }(fields, &table, &indices)?;
        let list = fields.exactly(list, table.dtype, &lineup.shape)?;
        let scatter = if is_gather {
            table
                .expect(list.is_empty() || !table.is_empty(), || "have a row to take".to_owned())?;
            None
        } else {
            Some(fields.choice("mode")?.unwrap_or(ScatterMode::Replace))
        };
        Ok(Self {
            from_end: fields.flag("from_end")?,
            ..lineup.with(table, list, indices, scatter)
        })
    }

    /// The typed form of a `gather` or a `scatter`.
    pub(super) fn into_op(self) -> Op {
        if self.indexed != (0..1) || self.from_end {
            return Op::Indexing(self);
        }
        match self {
            Self { scatter: None, table, indices, list: out, .. } => {
                Op::Gather(Gather { table, indices, out })
            }
            Self {
                scatter: Some(ScatterMode::Replace),
                table: out,
                indices,
                list: updates,
                ..
            } if indices.rank() == 1 => Op::Scatter(Scatter { updates, indices, out }),
            other => Op::Indexing(other),
        }
    }
}
