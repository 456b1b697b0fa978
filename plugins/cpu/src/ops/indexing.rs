//! `gather` and `scatter`: copies of whole rows, chosen by indices on the device.

use std::marker::PhantomData;

use stream_executor_sdk::ops::{Gather, Scatter};
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use crate::machine::Machine;
use crate::memory::Address;
use crate::number::Number;
use crate::view::{Transfer, View};

/// Moves rows between a table, where an index chooses them, and a list with one for each index.
struct IndexingPlan<T> {
    machine: &'static Machine,
    gathers: bool,
    indices: View,
    table: View,
    list: View,
    row: Transfer,
    /// The places among a launch's arguments of the indices, the table and the list.
    operands: [usize; 3],
    arithmetic: PhantomData<T>,
}

fn plan<T: Number>(
    machine: &'static Machine,
    [indices, table, list]: [&Operand; 3],
) -> Box<dyn Plan> {
    let in_table = View::of_axes(table, 1..table.rank());
    let in_list = View::of_axes(list, indices.rank()..list.rank());
    let gathers = list.is_written();
    Box::new(IndexingPlan::<T> {
        machine,
        gathers,
        indices: View::new(indices),
        table: View::of_axes(table, 0..1),
        list: View::of_axes(list, 0..indices.rank()),
        row: if gathers {
            Transfer { from: in_table, to: in_list }
        } else {
            Transfer { from: in_list, to: in_table }
        },
        operands: [indices.index, table.index, list.index],
        arithmetic: PhantomData,
    })
}

pub(super) fn gather<T: Number>(machine: &'static Machine, op: &Gather) -> Box<dyn Plan> {
    plan::<T>(machine, [&op.indices, &op.table, &op.out])
}

pub(super) fn scatter<T: Number>(machine: &'static Machine, op: &Scatter) -> Box<dyn Plan> {
    plan::<T>(machine, [&op.indices, &op.out, &op.updates])
}

impl<T: Number> Plan for IndexingPlan<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads } = self.machine;
        let [indices, table, list] = self.operands.map(|operand| Address::new(arguments[operand]));
        let count = self.indices.walk.len;
        let width = self.row.to.walk.len;
        let last = self.table.walk.len as i64 - 1;
        let copy = |position: usize, columns| {
            let mut index = [0i64];
            // SAFETY: the host passes views that fit the descriptor, and `row` is clamped into the
            // table. No two tasks write the same element.
            unsafe {
                self.indices.read(*isa, indices, position, &mut index);
                let row = index[0].clamp(0, last);
                let in_table = self.table.at(table, row as usize);
                let in_list = self.list.at(list, position);
                if self.gathers {
                    self.row.run_part::<T>(*isa, in_table, in_list, columns);
                } else if row == index[0] {
                    self.row.run_part::<T>(*isa, in_list, in_table, columns);
                }
            }
        };
        if self.gathers {
            threads.split(count, width, &|positions, _| {
                for position in positions {
                    copy(position, 0..width);
                }
            });
        } else {
            // Indices may repeat, so workers share out the columns: no two write one element.
            threads.split(width, count.min(32), &|columns, _| {
                for position in 0..count {
                    copy(position, columns.clone());
                }
            });
        }
        Ok(())
    }
}
