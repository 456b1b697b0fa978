//! The gathers and the scatters.

use std::marker::PhantomData;
use std::ops::Range;

use stream_executor_sdk::ops::{Indexing, ScatterMode};
use stream_executor_sdk::{DType, Layout, NativeStream, Plan, Result};

use crate::machine::{Isa, Machine};
use crate::memory::{Address, Region, Workspace};
use crate::number::{Arithmetic, Number, each_with};
use crate::view::{BLOCK, Line, Transfer, View, Walk, refused_at_planning};

/// The offsets of one element in the list, the table and the indices.
type Offsets = [usize; 3];

/// The indices that are looked up before any of their elements is moved. The processor can then
/// wait for many scattered elements at once.
const LOOKUPS: usize = 256;
/// Fewer indices than this are looked up more quickly one by one.
const MIN_VECTOR_LOOKUPS: usize = 32;
/// The longest run of elements with one index that tasks do not split.
const MAX_ROW: usize = 64;
/// The offset of an update whose index is out of range.
const SKIPPED: usize = usize::MAX;

/// Elements that have one index.
#[derive(Clone, Copy)]
struct Row {
    len: usize,
    list_step: usize,
    table_step: usize,
}

/// Evenly spaced rows of the list.
#[derive(Clone, Copy)]
struct Rows {
    start: Offsets,
    strides: Offsets,
    count: usize,
    row: Row,
}

struct IndexingPlan<T> {
    machine: &'static Machine,
    op: Indexing,
    /// The table that is worked on, which is the operand or its wide copy.
    table: Layout,
    wide: Option<WideCopy<T>>,
    /// The short run of elements that each index stands for. The walks below leave it out.
    row: Row,
    /// The axes of the list that tasks share out.
    shared: Walk<3>,
    /// The axes along which a scatter's updates may land on one element. A task goes through them
    /// in order.
    ordered: Walk<3>,
    workspace: Workspace,
    arithmetic: PhantomData<T>,
}

/// The copy in which updates are combined, where the table's own type would lose too much.
struct WideCopy<T> {
    region: Region<T>,
    widen: Transfer,
    narrow: Transfer,
}

pub(super) fn plan(machine: &'static Machine, op: Indexing) -> Result<Box<dyn Plan>> {
    Ok(match Arithmetic::of(op.table.dtype)? {
        Arithmetic::F32 if op.has_long_sums() => plan_in::<f64>(machine, op),
        Arithmetic::F32 => plan_in::<f32>(machine, op),
        Arithmetic::F64 => plan_in::<f64>(machine, op),
        Arithmetic::I64 => plan_in::<i64>(machine, op),
        Arithmetic::U64 => plan_in::<u64>(machine, op),
    })
}

fn plan_in<T: Number>(machine: &'static Machine, op: Indexing) -> Box<dyn Plan> {
    let mut workspace = Workspace::default();
    let mut table = op.table.layout.clone();
    let mut wide = None;
    let accumulates = matches!(op.scatter, Some(ScatterMode::Add | ScatterMode::Multiply));
    if accumulates && table.dtype.is_float() && table.dtype != T::DTYPE {
        table = Layout::dense(T::DTYPE, table.shape);
        wide = Some(WideCopy {
            region: workspace.shared(table.len()),
            widen: Transfer { from: View::new(&op.table), to: View::new(&table) },
            narrow: Transfer { from: View::new(&table), to: View::new(&op.table) },
        });
    }

    let table_strides = op.table_strides(&table);
    let walk = |axes: &[usize]| {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect::<Vec<_>>();
        let [list, table, indices] =
            [&op.list.strides, &table_strides, &op.index_strides].map(|strides| pick(strides));
        Walk::new(&pick(&op.list.shape), [&list, &table, &indices])
    };
    let is_ordered = |axis: &usize| op.scatter.is_some() && op.table_axes[*axis].is_none();
    let ordered: Vec<_> = (0..op.list.rank()).filter(is_ordered).collect();
    let mut shared = op.list.axes_by_stride();
    shared.retain(|axis| !is_ordered(axis));
    let mut shared = walk(&shared);
    let mut row = Row { len: 1, list_step: 0, table_step: 0 };
    if let (len @ 1..=MAX_ROW, [list_step, table_step, 0]) = shared.inner() {
        row = Row { len, list_step, table_step };
        shared = shared.without_inner();
    }
    Box::new(IndexingPlan::<T> {
        machine,
        row,
        shared,
        ordered: walk(&ordered),
        table,
        wide,
        op,
        workspace,
        arithmetic: PhantomData,
    })
}

/// Where the three tensors of a launch lie.
#[derive(Clone, Copy)]
struct Addresses {
    list: Address,
    table: Address,
    indices: Address,
}

/// A task's own memory.
struct Buffers<T> {
    found: [usize; LOOKUPS],
    values: [[T; BLOCK]; 2],
}

/// Evenly spaced rows of the list, and where each lies in the table.
#[derive(Clone, Copy)]
struct Moves<'a> {
    list: Address,
    list_stride: usize,
    table: Address,
    found: &'a [usize],
    row: Row,
}

/// For each unsafe method: the tensors have these rows, and no other task writes what they write.
impl Moves<'_> {
    /// Calls `visit` with the offsets of each row in the list and in the table.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for (index, &found) in self.found.iter().enumerate() {
            if found != SKIPPED {
                visit(index * self.list_stride, found);
            }
        }
    }

    /// Copies the bits of each row, into the table or out of it.
    #[inline(always)]
    unsafe fn copy<const INTO_TABLE: bool>(&self, dtype: DType) {
        // SAFETY: each arm copies elements of the tensors' size.
        unsafe {
            match dtype.size() {
                1 => self.copy_as::<u8, INTO_TABLE>(),
                2 => self.copy_as::<u16, INTO_TABLE>(),
                4 => self.copy_as::<u32, INTO_TABLE>(),
                8 => self.copy_as::<u64, INTO_TABLE>(),
                _ => refused_at_planning(dtype),
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_as<E: Copy, const INTO_TABLE: bool>(&self) {
        let Row { len, list_step, table_step } = self.row;
        // SAFETY: both tensors have the `len` elements at these offsets, and lie apart.
        let copy = |in_list: usize, in_table: usize, len: usize| unsafe {
            let [list, table] =
                [self.list.get::<E>().add(in_list), self.table.get::<E>().add(in_table)];
            if INTO_TABLE {
                table.copy_from_nonoverlapping(list, len)
            } else {
                list.copy_from_nonoverlapping(table, len)
            }
        };
        if len == 1 {
            self.for_each(|in_list, in_table| copy(in_list, in_table, 1));
        } else if list_step == 1 && table_step == 1 {
            self.for_each(|in_list, in_table| copy(in_list, in_table, len));
        } else {
            self.for_each(|in_list, in_table| {
                for i in 0..len {
                    copy(in_list + i * list_step, in_table + i * table_step, 1);
                }
            });
        }
    }

    /// Combines each row of the list, which is made of `L`, into the table, which is made of `T`.
    #[inline(always)]
    unsafe fn update<T: Copy, L: Copy>(&self, combine: impl Fn(T, L) -> T) {
        let Row { len, list_step, table_step } = self.row;
        self.for_each(|in_list, in_table| {
            for i in 0..len {
                // SAFETY: both tensors have element `i` of this row.
                unsafe {
                    let old = self.table.get::<T>().add(in_table + i * table_step);
                    *old = combine(*old, *self.list.get::<L>().add(in_list + i * list_step));
                }
            }
        });
    }
}

/// Adds each index's offset along an axis of `size` and `stride` to `found`, with vector instructions.
/// If any index is out of range, it does nothing and gives false.
fn add_if_in_range<I: Copy + Into<i64>>(
    isa: Isa,
    indices: &[I],
    size: i64,
    stride: usize,
    found: &mut [usize],
) -> bool {
    isa.vectorize(
        #[inline(always)]
        || {
            let indices = indices.iter().map(|&index| index.into());
            let are_in_range = indices.clone().fold(true, |all, it| all & (0..size).contains(&it));
            if are_in_range {
                for (found, index) in found.iter_mut().zip(indices) {
                    *found = found.saturating_add(index as usize * stride);
                }
            }
            are_in_range
        },
    )
}

/// [`IndexingPlan::take`] for elements of type `E`.
///
/// # Safety
/// The list and the indices have `count` neighbouring elements. The table has `size` elements,
/// which are `stride` apart.
unsafe fn take_as<I: Copy + Into<i64>, E>(
    at: Addresses,
    count: usize,
    size: usize,
    stride: usize,
) -> bool {
    let [list, table] = [at.list.get::<E>(), at.table.get::<E>()];
    for position in 0..count {
        // SAFETY: the caller vouches for the position, and the index is checked.
        unsafe {
            let index = at.indices.get::<I>().add(position).read().into() as usize;
            if index >= size {
                return false;
            }
            list.add(position).write(table.add(index * stride).read());
        }
    }
    true
}

impl<T: Number> IndexingPlan<T> {
    /// Adds to each of `found` the offset in the table that one row's coordinates give. A scatter's
    /// row is [`SKIPPED`] if one of them is out of range.
    ///
    /// # Safety
    /// The rows' first coordinates are `stride` apart from `indices` on.
    #[inline(always)]
    unsafe fn look_up<I: Copy + Into<i64>>(
        &self,
        indices: *const I,
        stride: usize,
        found: &mut [usize],
    ) {
        let op = &self.op;
        for (coordinate, axis) in op.indexed.clone().enumerate() {
            let size = self.table.shape[axis] as i64;
            let table_stride = self.table.strides[axis];
            let wrap = if op.from_end { size } else { 0 };
            let indices = indices.wrapping_add(coordinate * op.coordinate_stride);
            if stride == 1 && found.len() >= MIN_VECTOR_LOOKUPS {
                // SAFETY: each row has a coordinate for each indexed axis, and these are neighbours.
                let indices = unsafe { std::slice::from_raw_parts(indices, found.len()) };
                if add_if_in_range(self.machine.isa, indices, size, table_stride, found) {
                    continue;
                }
            }
            for (row, found) in found.iter_mut().enumerate() {
                // SAFETY: each row has a coordinate for each indexed axis.
                let mut index: i64 = unsafe { indices.add(row * stride).read() }.into();
                // A branch that is rarely taken costs less than clamping every index.
                if !(0..size).contains(&index) {
                    std::hint::cold_path();
                    index += if index < 0 { wrap } else { 0 };
                    if op.scatter.is_some() && !(0..size).contains(&index) {
                        *found = SKIPPED;
                        continue;
                    }
                    index = index.clamp(0, size - 1);
                }
                // A row that an earlier coordinate has skipped stays so.
                *found = found.saturating_add(index as usize * table_stride);
            }
        }
    }

    /// Gathers single elements in one pass. It gives up, with `false`, at an index that is out of
    /// range.
    ///
    /// # Safety
    /// The list and the indices have `count` neighbouring elements, and one axis of the table is indexed.
    unsafe fn take<I: Copy + Into<i64>>(&self, at: Addresses, count: usize) -> bool {
        let axis = self.op.indexed.start;
        let [size, stride] = [self.table.shape[axis], self.table.strides[axis]];
        // SAFETY: the caller vouches for the elements, and each arm copies ones of their size.
        unsafe {
            match self.table.dtype.size() {
                1 => take_as::<I, u8>(at, count, size, stride),
                2 => take_as::<I, u16>(at, count, size, stride),
                4 => take_as::<I, u32>(at, count, size, stride),
                8 => take_as::<I, u64>(at, count, size, stride),
                _ => refused_at_planning(self.table.dtype),
            }
        }
    }

    /// # Safety
    /// The tensors lie at `at` and have these rows, and no other task writes what they write.
    unsafe fn run(&self, at: Addresses, rows: Rows, buffers: &mut Buffers<T>) {
        let Rows { start, strides: [list_stride, table_stride, index_stride], count, row } = rows;
        let op = &self.op;
        let takes_single_elements = op.scatter.is_none()
            && op.indexed.len() == 1
            && (row.len, list_stride, table_stride, index_stride) == (1, 1, 0, 1);
        for first in (0..count).step_by(LOOKUPS) {
            let found = &mut buffers.found[..LOOKUPS.min(count - first)];
            let indices = at.indices.add(start[2] + first * index_stride, op.indices.dtype);
            let list = at.list.add(start[0] + first * list_stride, op.list.dtype);
            if takes_single_elements {
                let at = Addresses { list, table: at.table.add(start[1], op.list.dtype), indices };
                // SAFETY: the list and the indices have this many neighbouring elements.
                let is_done = unsafe {
                    match op.indices.dtype {
                        DType::I32 => self.take::<i32>(at, found.len()),
                        _ => self.take::<i64>(at, found.len()),
                    }
                };
                if is_done {
                    continue;
                }
            }
            for (found, row) in found.iter_mut().zip(first..) {
                *found = start[1] + row * table_stride;
            }
            // SAFETY: the rows are the list's, and `look_up` keeps them inside the table.
            unsafe {
                match self.op.indices.dtype {
                    DType::I32 => self.look_up::<i32>(indices.get(), index_stride, found),
                    _ => self.look_up::<i64>(indices.get(), index_stride, found),
                }
                let moves = Moves { list, list_stride, table: at.table, found, row };
                match self.op.scatter {
                    None => moves.copy::<false>(self.table.dtype),
                    Some(ScatterMode::Replace) => moves.copy::<true>(self.table.dtype),
                    Some(mode) => self.combine_rows(mode, moves, &mut buffers.values),
                }
            }
        }
    }

    /// # Safety
    /// The tensors have these rows, and no other task writes what they write.
    unsafe fn combine_rows(
        &self,
        mode: ScatterMode,
        moves: Moves<'_>,
        buffers: &mut [[T; BLOCK]; 2],
    ) {
        let Row { len, list_step, table_step } = moves.row;
        let [list_type, table_type] = [self.op.list.dtype, self.table.dtype];
        // SAFETY: the caller vouches for the rows. Each arm reads the type that the tensors have.
        unsafe {
            if [list_type, table_type] == [DType::F32, DType::F64] && len <= MAX_ROW {
                // Only sums have such a copy.
                return moves.update(|sum: f64, update: f32| sum + f64::from(update));
            }
            if [list_type, table_type] == [T::DTYPE; 2] && len <= MAX_ROW {
                return match mode {
                    ScatterMode::Replace => moves.update::<T, T>(|_, new| new),
                    ScatterMode::Add => moves.update(T::plus),
                    ScatterMode::Multiply => moves.update(T::times),
                    ScatterMode::Max => moves.update(T::larger),
                    ScatterMode::Min => moves.update(T::smaller),
                };
            }
            moves.for_each(|in_list, in_table| {
                let updates = Line {
                    start: moves.list.add(in_list, list_type),
                    dtype: list_type,
                    step: list_step,
                };
                let table = Line {
                    start: moves.table.add(in_table, table_type),
                    dtype: table_type,
                    step: table_step,
                };
                self.combine(mode, updates, table, len, buffers);
            });
        }
    }

    /// # Safety
    /// Both lines have `len` elements, and no other task touches those of the table.
    unsafe fn combine(
        &self,
        mode: ScatterMode,
        updates: Line,
        table: Line,
        len: usize,
        [old, new]: &mut [[T; BLOCK]; 2],
    ) {
        let isa = self.machine.isa;
        for first in (0..len).step_by(BLOCK) {
            let old = &mut old[..BLOCK.min(len - first)];
            let new = &mut new[..old.len()];
            // SAFETY: both lines have these elements.
            unsafe {
                table.skip(first).read(isa, old);
                updates.skip(first).read(isa, new);
                match mode {
                    ScatterMode::Replace => old.copy_from_slice(new),
                    ScatterMode::Add => each_with(old, new, T::plus),
                    ScatterMode::Multiply => each_with(old, new, T::times),
                    ScatterMode::Max => each_with(old, new, T::larger),
                    ScatterMode::Min => each_with(old, new, T::smaller),
                }
                table.skip(first).write(isa, old);
            }
        }
    }

    /// # Safety
    /// The tensors lie at `at`, and no other task has these positions of the shared axes.
    unsafe fn run_task(&self, at: Addresses, positions: Range<usize>) {
        let buffers = &mut Buffers { found: [0; LOOKUPS], values: [[T::ZERO; BLOCK]; 2] };
        let sum = |a: Offsets, b: Offsets| std::array::from_fn(|tensor| a[tensor] + b[tensor]);
        let (shared_len, shared_strides) = self.shared.inner();
        let (ordered_len, ordered_strides) = self.ordered.inner();
        let [list_step, table_step, index_step] = shared_strides;
        // The longer of the two walks' lines is the innermost loop.
        if shared_len < ordered_len.min(MAX_ROW) {
            for outer in self.shared.offsets_from(positions.start).take(positions.len()) {
                self.ordered.for_each_run(0..self.ordered.len, |inner, count| {
                    let rows = Rows {
                        start: sum(outer, inner),
                        strides: ordered_strides,
                        count,
                        row: self.row,
                    };
                    // SAFETY: different positions of the shared axes write different elements.
                    unsafe { self.run(at, rows, buffers) }
                });
            }
            return;
        }
        for outer in self.ordered.offsets_from(0).take(self.ordered.len) {
            self.shared.for_each_run(positions.clone(), |inner, count| {
                let mut rows = Rows {
                    start: sum(outer, inner),
                    strides: shared_strides,
                    count,
                    row: self.row,
                };
                if index_step == 0 && self.row.len == 1 {
                    rows =
                        Rows { count: 1, row: Row { len: count, list_step, table_step }, ..rows };
                }
                // SAFETY: different positions of the shared axes write different elements.
                unsafe { self.run(at, rows, buffers) }
            });
        }
    }
}

impl<T: Number> Plan for IndexingPlan<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let op = &self.op;
        if op.list.is_empty() {
            return Ok(());
        }
        let [list, operand, indices] =
            [&op.list, &op.table, &op.indices].map(|operand| Address::of(operand, arguments));
        let copy = |wide: &WideCopy<T>| wide.region.address(Address::workspace(arguments), 0);
        let table = self.wide.as_ref().map_or(operand, copy);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own positions.
        unsafe {
            if let Some(wide) = &self.wide {
                wide.widen.run::<T>(self.machine, operand, table);
            }
            let cost = self.ordered.len.min(32) * self.row.len;
            self.machine.threads.split(self.shared.len, cost, &|positions, _| {
                self.run_task(Addresses { list, table, indices }, positions);
            });
            if let Some(wide) = &self.wide {
                wide.narrow.run::<T>(self.machine, table, operand);
            }
        }
        Ok(())
    }
}
