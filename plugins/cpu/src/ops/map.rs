//! `map`: a stack machine whose values are blocks of elements, so each step is a vector loop.

use stream_executor_sdk::expr::{Expr, Step};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{Layout, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Number, binary, require_binary, require_unary, unary};
use crate::view::{BLOCK, View};

struct MapPlan<T> {
    machine: &'static Machine,
    op: Map,
    inputs: Vec<View>,
    out: View,
    /// How many elements pass between steps along each axis of `out`.
    periods: Vec<usize>,
    stack: Region<T>,
    workspace: Workspace,
}

pub(super) fn plan<T: Number>(machine: &'static Machine, op: Map) -> Result<Box<dyn Plan>> {
    for &step in op.expr.steps() {
        match step {
            Step::Unary(operation) => require_unary::<T>(operation)?,
            Step::Binary(operation) => require_binary::<T>(operation)?,
            Step::Real(_) | Step::Integer(_) | Step::Input(_) | Step::Index(_) | Step::Select => {}
        }
    }
    let mut workspace = Workspace::default();
    Ok(Box::new(MapPlan::<T> {
        machine,
        inputs: op.inputs.iter().map(|input| View::new(input)).collect(),
        out: View::new(&op.out),
        periods: Layout::dense(op.out.dtype, op.out.shape.clone()).strides,
        stack: workspace.per_worker(machine, op.expr.depth() * BLOCK),
        workspace,
        op,
    }))
}

impl<T: Number> MapPlan<T> {
    /// Leaves the values of the `len` elements from `first` on at the bottom of `stack`.
    ///
    /// # Safety
    /// The inputs lie at `inputs`.
    #[inline(always)]
    unsafe fn evaluate(&self, inputs: &[Address], first: usize, len: usize, stack: &mut [T]) {
        let mut height = 0;
        for &step in self.op.expr.steps() {
            let taken = match step {
                Step::Unary(_) => 1,
                Step::Binary(_) => 2,
                Step::Select => 3,
                Step::Real(_) | Step::Integer(_) | Step::Input(_) | Step::Index(_) => 0,
            };
            let (top, above) = stack[(height - taken) * BLOCK..].split_at_mut(BLOCK);
            let top = &mut top[..len];
            height = height + 1 - taken;
            match step {
                Step::Real(value) => top.fill(T::from_f64(value)),
                Step::Integer(value) => top.fill(T::from_i64(value)),
                // SAFETY: this input lies at `inputs[input]`, and is broadcast to the shape of
                // `out`.
                Step::Input(input) => unsafe {
                    self.inputs[input].read(self.machine.isa, inputs[input], first, top)
                },
                Step::Index(axis) => {
                    for (position, value) in (first..).zip(top) {
                        *value = T::from_i64(
                            (position / self.periods[axis] % self.op.out.shape[axis]) as i64,
                        );
                    }
                }
                // `plan` has refused the operators for which these two give false.
                Step::Unary(operation) => _ = unary(self.machine.isa, operation, top),
                Step::Binary(operation) => _ = binary(operation, top, above),
                Step::Select => {
                    for (condition, (&a, &b)) in
                        top.iter_mut().zip(above.iter().zip(&above[BLOCK..]))
                    {
                        *condition = if *condition != T::default() { a } else { b };
                    }
                }
            }
        }
    }
}

impl<T: Number> Plan for MapPlan<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads } = self.machine;
        let workspace = Address::workspace(arguments);
        let out = Address::of(&self.op.out, arguments);
        let mut inputs = [out; Expr::MAX_INPUTS];
        for (address, input) in inputs.iter_mut().zip(&self.op.inputs) {
            *address = Address::of(input, arguments);
        }
        let count = self.out.walk.len;
        threads.split(
            count.div_ceil(BLOCK),
            BLOCK * self.op.expr.steps().len(),
            &|blocks, worker| {
                // SAFETY: the host passes views that fit the descriptor, and the workspace that was
                // asked for. Each task has its own blocks, and reads a block before it writes it.
                isa.vectorize(
                    #[inline(always)]
                    || unsafe {
                        let stack = self.stack.slice(workspace, worker);
                        for first in blocks.map(|block| block * BLOCK) {
                            let len = BLOCK.min(count - first);
                            self.evaluate(&inputs, first, len, stack);
                            self.out.write(*isa, out, first, &stack[..len]);
                        }
                    },
                );
            },
        );
        Ok(())
    }
}
