//! `map`: a stack machine whose values are blocks of elements, so each step is a vector loop.

use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use stream_executor_sdk::expr::{Binary, Expr, Step, TypedStep};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{DType, Layout, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Number, binary, binary_with_number, require_binary, require_unary, unary};
use crate::view::{BLOCK, Line, View};

/// The words of one value on the stack. It holds a block of any [`Number`], and a cache line more,
/// so that the values do not all fall into the same sets of the cache.
const SLOT: usize = BLOCK + 8;

/// Evaluates `$body` with `$T` as the [`Number`] of the type `$dtype`, one of those of a
/// [`TypedStep`].
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            DType::F32 => {
                type $T = f32;
                $body
            }
            DType::F64 => {
                type $T = f64;
                $body
            }
            DType::U64 => {
                type $T = u64;
                $body
            }
            _ => {
                type $T = i64;
                $body
            }
        }
    };
}

/// One step of the expression, or two that are quicker as one.
#[derive(Clone, Copy)]
enum Instruction {
    Step(TypedStep),
    /// A number or an input, and an operator that has it on its right. It never goes on the stack.
    Apply {
        operation: Binary,
        right: RightOperand,
        dtype: DType,
    },
}

#[derive(Clone, Copy)]
enum RightOperand {
    Real(f64),
    Integer(i64),
    Input(usize),
}

impl RightOperand {
    fn of(step: Step) -> Option<Self> {
        match step {
            Step::Real(value) => Some(Self::Real(value)),
            Step::Integer(value) => Some(Self::Integer(value)),
            Step::Input(input) => Some(Self::Input(input)),
            _ => None,
        }
    }
}

fn instructions(steps: &[TypedStep]) -> Vec<Instruction> {
    use TypedStep::{Compute, Convert};
    let mut instructions = Vec::new();
    for &step in steps {
        let merged = match (instructions.last(), step) {
            // An input is read straight into the float that it is needed as.
            (
                Some(&Instruction::Step(Compute(input @ Step::Input(_), DType::I64 | DType::U64))),
                Convert { to, .. },
            ) if to.is_float() => Instruction::Step(Compute(input, to)),
            (
                Some(&Instruction::Step(Compute(last, _))),
                Compute(Step::Binary(operation), dtype),
            ) if let Some(right) = RightOperand::of(last) => {
                Instruction::Apply { operation, right, dtype }
            }
            _ => {
                instructions.push(Instruction::Step(step));
                continue;
            }
        };
        instructions.pop();
        instructions.push(merged);
    }
    instructions
}

pub(super) struct MapPlan {
    machine: &'static Machine,
    op: Map,
    instructions: Vec<Instruction>,
    inputs: Vec<View>,
    out: View,
    /// Whether `out` is dense and has the type of every value, so that it can hold the bottom one.
    out_fits_values: bool,
    /// How many elements pass between steps along each axis of `out`.
    periods: Vec<usize>,
    stack: Region<[u64; SLOT]>,
    workspace: Workspace,
}

/// The plan's regions follow those that `workspace` already has.
pub(super) fn plan(
    machine: &'static Machine,
    op: Map,
    mut workspace: Workspace,
) -> Result<MapPlan> {
    for &step in op.typed.steps() {
        match step {
            TypedStep::Compute(Step::Unary(operation), dtype) => {
                with_number!(dtype, T => require_unary::<T>(operation))?
            }
            TypedStep::Compute(Step::Binary(operation), dtype) => {
                with_number!(dtype, T => require_binary::<T>(operation))?
            }
            _ => {}
        }
    }
    let has_type_of_out =
        |step: &TypedStep| matches!(*step, TypedStep::Compute(_, dtype) if dtype == op.out.dtype);
    Ok(MapPlan {
        out_fits_values: op.out.is_dense() && op.typed.steps().iter().all(has_type_of_out),
        machine,
        instructions: instructions(op.typed.steps()),
        inputs: op.inputs.iter().map(|input| View::new(input)).collect(),
        out: View::new(&op.out),
        periods: Layout::dense(op.out.dtype, op.out.shape.clone()).strides,
        // A conversion needs a spare value.
        stack: workspace.per_worker(machine, op.typed.depth() + 1),
        workspace,
        op,
    })
}

/// The first `len` numbers of a value, whose memory is made of `E`.
#[inline(always)]
fn numbers<T: Number, E: Pod>(value: &mut [E], len: usize) -> &mut [T] {
    &mut bytemuck::cast_slice_mut(value)[..len]
}

/// The values of one block.
struct Stack<'a> {
    /// The bottom value, which ends as the result. It lies in a slot, or in `out` itself.
    bottom: &'a mut [u8],
    above: &'a mut [[u64; SLOT]],
}

impl Stack<'_> {
    /// The value at `height`, and the slots above it.
    #[inline(always)]
    fn split_at(&mut self, height: usize) -> (&mut [u8], &mut [[u64; SLOT]]) {
        let (up_to, above) = self.above.split_at_mut(height);
        match up_to.last_mut() {
            Some(slot) => (bytemuck::cast_slice_mut(slot), above),
            None => (self.bottom, above),
        }
    }
}

/// Fills `values` with the indices, from element `first` on, along an axis of `size` whose index
/// moves on after each `period` elements.
#[inline(always)]
fn fill_indices<T: Number>(mut values: &mut [T], first: usize, period: usize, size: usize) {
    let mut index = first / period % size;
    let mut left = period - first % period;
    while !values.is_empty() {
        // A run is of rising indices if they move on with each element, and else of one index.
        let run = if period == 1 { size - index } else { left };
        let (run, rest) = values.split_at_mut(run.min(values.len()));
        if period == 1 {
            for (value, index) in run.iter_mut().zip(index..) {
                *value = T::from_i64(index as i64);
            }
            index = 0;
        } else {
            run.fill(T::from_i64(index as i64));
            index = if index + 1 == size { 0 } else { index + 1 };
            left = period;
        }
        values = rest;
    }
}

/// Some consecutive elements of `out`.
#[derive(Clone, Copy)]
struct Block {
    first: usize,
    len: usize,
}

impl MapPlan {
    /// Leaves the values of `block` at the bottom of `stack`.
    ///
    /// # Safety
    /// The inputs lie at `inputs`.
    #[inline(always)]
    unsafe fn evaluate(&self, inputs: &[Address], block: Block, stack: &mut Stack<'_>) {
        let mut height = 0;
        for &instruction in &self.instructions {
            match instruction {
                Instruction::Apply { operation, right, dtype } => {
                    let (left, above) = stack.split_at(height - 1);
                    // SAFETY: the inputs lie at `inputs`.
                    with_number!(dtype, T => unsafe { self.apply::<T>(operation, right, inputs, block, left, &mut above[0]) });
                }
                Instruction::Step(TypedStep::Compute(step, dtype)) => {
                    height -= step.operands();
                    let (top, above) = stack.split_at(height);
                    // SAFETY: the inputs lie at `inputs`.
                    with_number!(dtype, T => unsafe { self.compute::<T>(step, inputs, block, top, above) });
                    height += 1;
                }
                Instruction::Step(TypedStep::Convert { from, to }) => {
                    let (top, above) = stack.split_at(height - 1);
                    let spare = &mut above[0];
                    spare[..block.len].copy_from_slice(numbers(top, block.len));
                    let start = Address::new(spare.as_mut_ptr().cast());
                    let source = Line { start, dtype: from, step: 1 };
                    let isa = self.machine.isa;
                    // SAFETY: the spare value holds a block of the type `from`.
                    with_number!(to, T => unsafe { source.read(isa, numbers::<T, _>(top, block.len)) });
                }
            }
        }
    }

    /// Does an [`Instruction::Apply`] to the value `left`.
    ///
    /// # Safety
    /// The inputs lie at `inputs`.
    #[inline(always)]
    unsafe fn apply<T: Number>(
        &self,
        operation: Binary,
        right: RightOperand,
        inputs: &[Address],
        Block { first, len }: Block,
        left: &mut [u8],
        spare: &mut [u64; SLOT],
    ) {
        let isa = self.machine.isa;
        let left = numbers::<T, _>(left, len);
        let spare = numbers::<T, _>(spare, len);
        let number = match right {
            RightOperand::Real(value) => T::from_f64(value),
            RightOperand::Integer(value) => T::from_i64(value),
            RightOperand::Input(input) => {
                let view = &self.inputs[input];
                let is_number = view.walk.inner() == (view.walk.len, [0]);
                let buffer = if is_number { &mut spare[..1] } else { &mut *spare };
                // SAFETY: this input lies at `inputs[input]`, and is broadcast to the shape of `out`.
                let values = unsafe { view.borrow(isa, inputs[input], first, buffer) };
                if !is_number {
                    binary(isa, operation, left, values);
                    return;
                }
                values[0]
            }
        };
        if !binary_with_number(operation, left, number) {
            spare.fill(number);
            binary(isa, operation, left, spare);
        }
    }

    /// Does one step, whose operands are `top` and the values above it, and whose result replaces `top`.
    ///
    /// # Safety
    /// The inputs lie at `inputs`.
    #[inline(always)]
    unsafe fn compute<T: Number>(
        &self,
        step: Step,
        inputs: &[Address],
        Block { first, len }: Block,
        top: &mut [u8],
        above: &mut [[u64; SLOT]],
    ) {
        let [second, above @ ..] = above else { return };
        let top = numbers::<T, _>(top, len);
        let second = numbers::<T, _>(second, len);
        match step {
            Step::Real(value) => top.fill(T::from_f64(value)),
            Step::Integer(value) => top.fill(T::from_i64(value)),
            // SAFETY: this input lies at `inputs[input]`, and is broadcast to the shape of `out`.
            Step::Input(input) => unsafe {
                self.inputs[input].read(self.machine.isa, inputs[input], first, top)
            },
            Step::Index(axis) => {
                fill_indices(top, first, self.periods[axis], self.op.out.shape[axis])
            }
            // `plan` has refused the operators for which these two give false.
            Step::Unary(operation) => _ = unary(self.machine.isa, operation, top),
            Step::Binary(operation) => _ = binary(self.machine.isa, operation, top, second),
            Step::Select => {
                let choices = second.iter().zip(&*numbers::<T, _>(&mut above[0], len));
                for (condition, (&a, &b)) in top.iter_mut().zip(choices) {
                    *condition = if *condition != T::ZERO { a } else { b };
                }
            }
        }
    }
}

/// The addresses of one launch.
pub(super) struct Launch {
    inputs: [Address; Expr::MAX_INPUTS],
    pub out: Address,
    /// Whether the bottom value lies in `out`. That saves a copy of each block.
    computes_in_out: bool,
    workspace: Address,
}

impl MapPlan {
    pub fn bind(&self, arguments: &[*mut u8]) -> Launch {
        let out = Address::of(&self.op.out, arguments);
        let mut inputs = [out; Expr::MAX_INPUTS];
        for (address, input) in inputs.iter_mut().zip(&self.op.inputs) {
            *address = Address::of(input, arguments);
        }
        let is_in_place =
            inputs[..self.op.inputs.len()].iter().any(|input| input.get::<u8>() == out.get());
        let computes_in_out = self.out_fits_values && !is_in_place;
        Launch { inputs, out, computes_in_out, workspace: Address::workspace(arguments) }
    }

    /// Computes some positions of `out`. In place, each block is read before it is written.
    ///
    /// # Safety
    /// The addresses are those of a launch. No other thread is `worker`, or has these positions.
    pub unsafe fn run(&self, launch: &Launch, positions: Range<usize>, worker: usize) {
        let isa = self.machine.isa;
        // SAFETY: the inputs and `out` have these positions, and only this worker uses its stack. `out` is
        // borrowed only if it is dense and is none of the inputs. An input that does not start where
        // `out` does shares no element with it.
        isa.vectorize(
            #[inline(always)]
            || unsafe {
                let [slot, above @ ..] = self.stack.slice(launch.workspace, worker) else { return };
                for first in positions.clone().step_by(BLOCK) {
                    let len = BLOCK.min(positions.end - first);
                    let bottom = if launch.computes_in_out {
                        let start = self.out.at(launch.out, first);
                        slice::from_raw_parts_mut(start.get(), len * self.out.dtype.size())
                    } else {
                        bytemuck::cast_slice_mut(slot)
                    };
                    self.evaluate(
                        &launch.inputs,
                        Block { first, len },
                        &mut Stack { bottom, above },
                    );
                    if !launch.computes_in_out {
                        with_number!(self.op.typed.result(), T => {
                            self.out.write(isa, launch.out, first, numbers::<T, _>(slot, len))
                        });
                    }
                }
            },
        );
    }
}

impl Plan for MapPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let launch = self.bind(arguments);
        let count = self.out.walk.len;
        let cost = BLOCK * self.op.typed.steps().len();
        self.machine.threads.split(count.div_ceil(BLOCK), cost, &|blocks, worker| {
            // SAFETY: the host passes views that fit the descriptor, and the workspace that was
            // asked for. Each task has its own blocks.
            unsafe {
                self.run(&launch, blocks.start * BLOCK..count.min(blocks.end * BLOCK), worker)
            }
        });
        Ok(())
    }
}
