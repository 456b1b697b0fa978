//! The gathers and the scatters. Those of whole rows have a kernel that moves vectors.

use stream_executor_sdk::ops::{Gather, Indexing, Scatter, ScatterMode};
use stream_executor_sdk::{DType, Layout, Operand, Result};

use super::source::{common_power_of_two, is_packed, longest_run};
use super::{Planner, Source};
use crate::pipeline::Tensor;

impl Planner<'_> {
    pub fn gather(&mut self, op: &Gather) -> Result<()> {
        self.launch(rows_by_index(
            RowKernel::Gather,
            [&op.indices, &op.table, &op.out],
            None,
            false,
        ))
    }

    /// Launches a scatter. With `is_ordered`, the last of equal indices wins, in a time that grows
    /// with the square of the number of indices.
    pub fn scatter(&mut self, op: &Scatter, is_ordered: bool) -> Result<()> {
        let operands = [&op.indices, &op.out, &op.updates];
        self.pipeline.has_race = !is_ordered && op.indices.len() > 1;
        // Racing writes to one row could mix two updates, unless a row is a single element.
        let may_mix = self.pipeline.has_race && op.updates.len() > op.indices.len();
        let claims = may_mix.then(|| self.pipeline.scratch(DType::I64, [op.out.shape[0]]));
        if may_mix {
            self.launch(rows_by_index(RowKernel::Claim, operands, claims.as_ref(), false))?;
        }
        self.launch(rows_by_index(RowKernel::Scatter, operands, claims.as_ref(), is_ordered))
    }

    /// Launches any gather or scatter. With `is_ordered`, one thread applies all the updates that
    /// may land on an element, in order. Otherwise each update has a thread, and is atomic.
    pub fn indexing(&mut self, op: &Indexing, is_ordered: bool) -> Result<()> {
        let operand = Tensor::from(&op.table);
        let combines = op.scatter.is_some_and(|mode| mode != ScatterMode::Replace);
        let is_wide_enough = operand.dtype.size() >= 4 && !op.has_long_sums();
        if op.list.is_empty() || !combines || is_wide_enough {
            return self.index_elements(op, &operand, is_ordered);
        }
        // Atomics need 32 bits, and so do the sums of 16-bit floats. Long sums of `f32` need 64.
        let wide = if op.has_long_sums() {
            DType::F64
        } else if operand.dtype.is_float() {
            DType::F32
        } else {
            DType::I32
        };
        let table = self.pipeline.scratch(wide, operand.shape.clone());
        self.copy(&table, &operand)?;
        self.index_elements(op, &table, is_ordered)?;
        self.copy(&operand, &table)
    }

    fn index_elements(&mut self, op: &Indexing, table: &Tensor, is_ordered: bool) -> Result<()> {
        // The axes along which updates may meet come last if one thread takes them all.
        let may_meet = |axis: &usize| op.scatter.is_some() && op.table_axes[*axis].is_none();
        let meeting: Vec<_> = (0..op.list.rank()).filter(may_meet).collect();
        let meeting_len: usize = meeting.iter().map(|&axis| op.list.shape[axis]).product();
        let mut order = op.list.axes_by_stride();
        if is_ordered {
            order.retain(|axis| !may_meet(axis));
            order.extend(meeting);
        }
        let is_exact = op.table.dtype.is_integer() && op.scatter != Some(ScatterMode::Replace);
        let is_extreme = matches!(op.scatter, Some(ScatterMode::Max | ScatterMode::Min));
        self.pipeline.has_race = !is_ordered && meeting_len > 1 && !is_exact && !is_extreme;

        let along_list = |tensor: &Tensor, strides: Vec<usize>| {
            let view = Layout::strided(tensor.dtype, op.list.shape.clone(), strides);
            view.at(tensor.offset).with_axes(order.iter().copied())
        };
        let list = Tensor::from(&op.list);
        let indices = Tensor::from(&op.indices);
        let in_table = along_list(table, op.table_strides(table));
        let in_indices = along_list(&indices, op.index_strides.clone());
        let list = list.view(along_list(&list, list.strides.clone()));
        let lanes = gathered_lanes(op, &list, &table.view(in_table.clone()), &in_indices);
        let per_thread = if is_ordered { meeting_len.max(1) } else { lanes };
        let mut look_ups = String::new();
        for (coordinate, axis) in op.indexed.clone().enumerate() {
            let step = coordinate * op.coordinate_stride;
            look_ups +=
                &format!("look_up({step}, {}, {}); ", table.shape[axis], table.strides[axis]);
        }

        let mut source =
            Source::new("indexing", include_str!("indexing.cu"), table.dtype.arithmetic());
        source
            .items(list.len() / per_thread)
            .tensor("list", &list)
            .define("LANES", lanes)
            .pointer("table", Some(table))
            .without_prefetch("table")
            .pointer("indices", Some(&indices))
            .offsets("table_at", &in_table.shape, &in_table.strides)
            .offsets("indices_at", &in_indices.shape, &in_indices.strides)
            .argument("COUNT", list.len())
            .sizes(&[("PER_THREAD", per_thread)])
            .define("LOOK_UPS", look_ups)
            .flag("FROM_END", op.from_end)
            .flag("IS_GATHER", op.scatter.is_none())
            .flag("IS_REPLACING", op.scatter == Some(ScatterMode::Replace))
            .flag("IS_ADDING", op.scatter == Some(ScatterMode::Add))
            .flag("IS_ATOMIC", !is_ordered)
            .define(
                "COMBINE",
                match op.scatter {
                    None | Some(ScatterMode::Replace | ScatterMode::Add) => "plus",
                    Some(ScatterMode::Multiply) => "times",
                    Some(ScatterMode::Max) => "larger",
                    Some(ScatterMode::Min) => "smaller",
                },
            );
        self.launch(source)
    }
}

/// The neighbours that a gather can move as one vector. `table` and `indices` are seen along the list.
fn gathered_lanes(op: &Indexing, list: &Tensor, table: &Tensor, indices: &Layout) -> usize {
    let neighbours_share_indices = indices.strides.last() == Some(&0);
    if op.scatter.is_some() || list.is_empty() || !neighbours_share_indices {
        return 1;
    }
    let Some(&width) = list.shape.last() else { return 1 };
    let steps = op.indexed.clone().map(|axis| op.table.strides[axis]);
    let lanes = longest_run(common_power_of_two(steps.chain([width])), [list, table]);
    if is_packed(list, lanes) && is_packed(table, lanes) { lanes } else { 1 }
}

/// The kernels of `rows_by_index.cu`.
#[derive(Clone, Copy, PartialEq)]
enum RowKernel {
    Gather,
    /// Picks one of the equal indices of a scatter for each row.
    Claim,
    Scatter,
}

/// `operands` are the indices, the table whose rows they choose, and the list with a row for each.
fn rows_by_index(
    kernel: RowKernel,
    operands: [&Operand; 3],
    claims: Option<&Tensor>,
    is_ordered: bool,
) -> Source {
    let [indices, table, list] = operands.map(Tensor::from);
    let width = table.shape[1..].iter().product();
    let is_claim = kernel == RowKernel::Claim;
    let name = match kernel {
        RowKernel::Gather => "gather",
        RowKernel::Claim => "claim",
        RowKernel::Scatter => "scatter",
    };
    let mut source = Source::new(name, include_str!("rows_by_index.cu"), table.dtype.arithmetic());
    let lanes = source.runs(width, &[("table", Some(&table)), ("list", Some(&list))]);
    source
        .items(if is_claim { indices.len() } else { list.len() / lanes })
        .without_prefetch("table")
        .tensor("indices", &indices)
        .tensor("claims", claims)
        .argument("COUNT", list.len())
        .sizes(&[("WIDTH", width), ("ROWS", table.shape[0])])
        .flag("IS_GATHER", kernel == RowKernel::Gather)
        .flag("IS_ORDERED", is_ordered)
        .flag("IS_CLAIM", is_claim);
    source
}
