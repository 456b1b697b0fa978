//! The gathers and the scatters.

use std::marker::PhantomData;
use std::ops::Range;

use stream_executor_sdk::ops::{Indexing, ScatterMode};
use stream_executor_sdk::{DType, Layout, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Arithmetic, Number, each_with};
use crate::view::{BLOCK, Line, Transfer, View, Walk};

/// The offsets of one element in the list, the table and the indices.
type Offsets = [usize; 3];

struct IndexingPlan<T> {
    machine: &'static Machine,
    op: Indexing,
    /// The table that is worked on, which is the operand or its wide copy.
    table: Layout,
    wide: Option<WideCopy>,
    /// The axes of the list that tasks share out.
    shared: Walk<3>,
    /// The axes along which a scatter's updates may land on one element. A task goes through them
    /// in order.
    ordered: Walk<3>,
    workspace: Workspace,
    arithmetic: PhantomData<T>,
}

/// The `f32` copy in which the updates of a 16-bit table are combined.
struct WideCopy {
    region: Region<f32>,
    widen: Transfer,
    narrow: Transfer,
}

pub(super) fn plan(machine: &'static Machine, op: Indexing) -> Result<Box<dyn Plan>> {
    Ok(match Arithmetic::of(op.table.dtype)? {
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
    if accumulates && table.dtype.is_16_bit_float() {
        table = Layout::dense(DType::F32, table.shape);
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
    Box::new(IndexingPlan::<T> {
        machine,
        shared: walk(&shared),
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

impl<T: Number> IndexingPlan<T> {
    /// The offset in the table that the coordinates at `offset` give. A scatter has none for
    /// coordinates that are out of range.
    ///
    /// # Safety
    /// The indices lie at `indices`, and an element's first coordinate is at `offset`.
    #[inline(always)]
    unsafe fn look_up(&self, indices: Address, offset: usize) -> Option<usize> {
        let op = &self.op;
        let mut found = 0;
        for (coordinate, axis) in op.indexed.clone().enumerate() {
            let at = offset + coordinate * op.coordinate_stride;
            // SAFETY: the element has a coordinate for each indexed axis, of the indices' type.
            let index = unsafe {
                match op.indices.dtype {
                    DType::I32 => indices.get::<i32>().add(at).read().into(),
                    _ => indices.get::<i64>().add(at).read(),
                }
            };
            let size = self.table.shape[axis] as i64;
            let index = if op.from_end && index < 0 { index + size } else { index };
            if op.scatter.is_some() && !(0..size).contains(&index) {
                return None;
            }
            found += index.clamp(0, size - 1) as usize * self.table.strides[axis];
        }
        Some(found)
    }

    /// Handles `len` elements of the innermost shared loop, from the one at `start`.
    ///
    /// # Safety
    /// The tensors lie at `at`, and no other task writes what these elements write.
    #[inline(always)]
    unsafe fn run(&self, at: Addresses, start: Offsets, len: usize, buffers: &mut [[T; BLOCK]; 2]) {
        let (_, [list_step, table_step, index_step]) = self.shared.inner();
        // Elements that share their indices move together.
        let together = if index_step == 0 { len } else { 1 };
        for first in (0..len).step_by(together) {
            // SAFETY: the element is one of the list, and `look_up` keeps it inside the table.
            unsafe {
                let Some(found) = self.look_up(at.indices, start[2] + first * index_step) else {
                    continue;
                };
                let line = |base: Address, dtype, offset, step| Line {
                    start: base.add(offset + first * step, dtype),
                    dtype,
                    step,
                };
                let list = line(at.list, self.op.list.dtype, start[0], list_step);
                let table = line(at.table, self.table.dtype, start[1] + found, table_step);
                match self.op.scatter {
                    None => table.copy_to(list, together),
                    Some(ScatterMode::Replace) => list.copy_to(table, together),
                    Some(mode) => self.combine(mode, list, table, together, buffers),
                }
            }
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
        let mut buffers = [[T::ZERO; BLOCK]; 2];
        for outer in self.ordered.offsets_from(0).take(self.ordered.len) {
            self.shared.for_each_run(positions.clone(), |inner, len| {
                let start = std::array::from_fn(|tensor| outer[tensor] + inner[tensor]);
                // SAFETY: different positions of the shared axes write different elements.
                unsafe { self.run(at, start, len, &mut buffers) }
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
        let copy = |wide: &WideCopy| wide.region.address(Address::workspace(arguments), 0);
        let table = self.wide.as_ref().map_or(operand, copy);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own positions.
        unsafe {
            if let Some(wide) = &self.wide {
                wide.widen.run::<f32>(self.machine, operand, table);
            }
            let cost = self.ordered.len.min(32);
            self.machine.threads.split(self.shared.len, cost, &|positions, _| {
                self.run_task(Addresses { list, table, indices }, positions);
            });
            if let Some(wide) = &self.wide {
                wide.narrow.run::<f32>(self.machine, table, operand);
            }
        }
        Ok(())
    }
}
