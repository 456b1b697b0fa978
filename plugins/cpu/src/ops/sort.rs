//! `sort`: each row's positions are ordered by their values, and only as far as they are kept.

use stream_executor_sdk::ops::Sort;
use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::Number;
use crate::view::View;

/// The fewest candidates for the kept values that are worth a selection.
const MIN_CANDIDATES: usize = 64;

struct SortPlan<T> {
    machine: &'static Machine,
    op: Sort,
    x: View,
    out: View,
    indices: Option<View>,
    /// Each worker's row, and then the values that it keeps.
    values: Region<T>,
    positions: Region<i64>,
    workspace: Workspace,
}

pub(super) fn plan<T: Number>(machine: &'static Machine, op: Sort) -> Box<dyn Plan> {
    let mut workspace = Workspace::default();
    // A lone task runs as worker 0.
    let workers = if op.x.len() == op.length { 1 } else { machine.threads.count() };
    Box::new(SortPlan::<T> {
        machine,
        x: View::new(&op.x),
        out: View::new(&op.out),
        indices: op.indices.as_ref().map(|indices| View::new(indices)),
        values: workspace.take(op.length + op.kept, workers),
        positions: workspace.take(op.length, workers),
        workspace,
        op,
    })
}

impl<T: Number> SortPlan<T> {
    /// Puts the positions of the values that are kept at the start of `positions`, in order.
    fn order(&self, values: &[T], positions: &mut [i64]) {
        // Equal values are ordered by position, so an unstable sort, which needs no memory, will do.
        let compare = |first: &i64, second: &i64| {
            let [a, b] = [first, second].map(|&position| values[position as usize]);
            let ascending = a.partial_cmp(&b).unwrap_or(a.is_unordered().cmp(&b.is_unordered()));
            let by_value = if self.op.descending { ascending.reverse() } else { ascending };
            by_value.then(first.cmp(second))
        };
        // Candidates pile up behind the best so far, and are then cut back to the best. A value is
        // a candidate only if it comes before the first one that was cut.
        let kept = self.op.kept;
        let room = values.len().min(2 * kept + MIN_CANDIDATES);
        let mut count = 0;
        let mut first_cut = None;
        for position in 0..values.len() as i64 {
            if first_cut.is_some_and(|cut| compare(&position, &cut).is_gt()) {
                continue;
            }
            positions[count] = position;
            count += 1;
            if count == room && room > kept {
                first_cut = Some(*positions[..room].select_nth_unstable_by(kept, compare).1);
                count = kept;
            }
        }
        positions[..count].sort_unstable_by(compare);
    }
}

impl<T: Number> Plan for SortPlan<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let Sort { length, kept, .. } = self.op;
        let workspace = Address::workspace(arguments);
        let [x, out] = [&self.op.x, &self.op.out].map(|operand| Address::of(operand, arguments));
        let indices = self.op.indices.as_ref().map(|indices| Address::of(indices, arguments));
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own rows, and each worker its own regions.
        threads.split(self.op.x.len() / length, 16 * length, &|rows, worker| unsafe {
            let (values, sorted) = self.values.slice(workspace, worker).split_at_mut(length);
            let positions = self.positions.slice(workspace, worker);
            for row in rows {
                self.x.read(*isa, x, row * length, values);
                self.order(values, positions);
                for (value, &position) in sorted.iter_mut().zip(&*positions) {
                    *value = values[position as usize];
                }
                self.out.write(*isa, out, row * kept, sorted);
                if let Some((view, indices)) = self.indices.as_ref().zip(indices) {
                    view.write(*isa, indices, row * kept, &positions[..kept]);
                }
            }
        });
        Ok(())
    }
}
