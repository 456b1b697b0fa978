//! `reduce`. Floats are summed and multiplied in `f64`, so that long sums stay accurate.

use std::ops::Range;

use stream_executor_sdk::ops::{Reduction, ReductionMode as Mode};
use stream_executor_sdk::{DType, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Arithmetic, Number, each_with, fold};
use crate::view::{BLOCK, View};

/// A reduction with fewer tasks than this is split into parts.
const ENOUGH_TASKS: usize = 64;
/// The fewest elements that are worth a part.
const MIN_PART_LEN: usize = 32_768;

/// The results so far for up to a block of outputs.
struct Partials<'a, T> {
    values: &'a mut [T],
    /// Where each value was found. Only `argmax` and `argmin` keep them.
    positions: &'a mut [i64],
}

struct ReducePlan<T> {
    machine: &'static Machine,
    op: Reduction,
    kept: View,
    reduced: View,
    out: View,
    /// Whether neighbours in memory go to different outputs, so that vectors run across those.
    across_outputs: bool,
    /// With few outputs, each is reduced in this many parts. It depends on the shape alone, so that
    /// the result does not change with the number of threads.
    parts: usize,
    values: Region<T>,
    positions: Region<i64>,
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: Reduction) -> Result<Box<dyn Plan>> {
    let only_compares = !matches!(op.mode, Mode::Sum | Mode::Mean | Mode::Product);
    Ok(match Arithmetic::of(op.x.dtype)? {
        Arithmetic::F32 if only_compares => plan_in::<f32>(machine, &op),
        Arithmetic::F32 | Arithmetic::F64 => plan_in::<f64>(machine, &op),
        Arithmetic::I64 => plan_in::<i64>(machine, &op),
        Arithmetic::U64 => plan_in::<u64>(machine, &op),
    })
}

fn plan_in<T: Number>(machine: &'static Machine, op: &Reduction) -> Box<dyn Plan> {
    let kept = View::new(&op.kept);
    let reduced = View::new(&op.reduced);
    let (outputs_in_line, [between_outputs]) = kept.walk.inner();
    let (inputs_in_line, [between_inputs]) = reduced.walk.inner();
    let across_outputs =
        outputs_in_line >= 8 && (between_outputs < between_inputs || inputs_in_line < 16);
    let tasks = if across_outputs { kept.walk.len.div_ceil(BLOCK) } else { kept.walk.len };
    let parts = (ENOUGH_TASKS / tasks)
        .min(op.x.len() / tasks / MIN_PART_LEN)
        .clamp(1, reduced.walk.len.max(1));
    let mut workspace = Workspace::default();
    let held = if parts > 1 { parts * kept.walk.len } else { 0 };
    let values = workspace.shared(held);
    let positions = workspace.shared(held);
    Box::new(ReducePlan::<T> {
        machine,
        op: op.clone(),
        kept,
        reduced,
        out: View::new(&op.out),
        across_outputs,
        parts,
        values,
        positions,
        workspace,
    })
}

impl<T: Number> ReducePlan<T> {
    fn identity(&self) -> T {
        match self.op.mode {
            Mode::Sum | Mode::Mean => T::ZERO,
            Mode::Product => T::ONE,
            Mode::Min | Mode::Argmin => T::HIGHEST,
            Mode::Max | Mode::Argmax => T::LOWEST,
        }
    }

    /// Takes one later value into each partial result.
    #[inline(always)]
    fn merge(&self, into: &mut Partials<'_, T>, values: &[T], position: impl Fn(usize) -> i64) {
        match self.op.mode {
            Mode::Sum | Mode::Mean => each_with(into.values, values, T::plus),
            Mode::Product => each_with(into.values, values, T::times),
            Mode::Max => each_with(into.values, values, T::larger),
            Mode::Min => each_with(into.values, values, T::smaller),
            mode @ (Mode::Argmax | Mode::Argmin) => {
                for (i, (best, &value)) in into.values.iter_mut().zip(values).enumerate() {
                    let is_better =
                        if mode == Mode::Argmax { value > *best } else { value < *best };
                    if is_better || (value.is_unordered() && !best.is_unordered()) {
                        *best = value;
                        into.positions[i] = position(i);
                    }
                }
            }
        }
    }

    /// Reduces the positions `span` for the outputs from `first` on.
    ///
    /// # Safety
    /// The input lies at `x`.
    #[inline(always)]
    unsafe fn reduce(
        &self,
        x: Address,
        first: usize,
        span: Range<usize>,
        into: &mut Partials<'_, T>,
    ) {
        let isa = self.machine.isa;
        let mut buffer = [T::ZERO; BLOCK];
        into.values.fill(self.identity());
        into.positions.fill(span.start as i64);
        if self.across_outputs {
            let buffer = &mut buffer[..into.values.len()];
            // Few outputs make a short run, for which a call would take longer than the work.
            let (in_line, [step]) = self.kept.walk.inner();
            let is_dense_f32 = self.kept.dtype == DType::F32
                && step == 1
                && first % in_line + buffer.len() <= in_line;
            let start = self.kept.at(x, first).get::<f32>();
            for (position, [offset]) in span.clone().zip(self.reduced.walk.offsets_from(span.start))
            {
                // SAFETY: the input lies at `x`, and has this reduced position for each of the
                // outputs.
                unsafe {
                    if is_dense_f32 {
                        let values = std::slice::from_raw_parts(start.add(offset), buffer.len());
                        for (to, &value) in buffer.iter_mut().zip(values) {
                            *to = T::from_f32(value);
                        }
                    } else {
                        self.kept.read(isa, x.add(offset, self.kept.dtype), first, buffer);
                    }
                }
                self.merge(into, buffer, |_| position as i64);
            }
            return;
        }
        for output in 0..into.values.len() {
            let mut one = Partials {
                values: &mut into.values[output..=output],
                positions: &mut into.positions[output..=output],
            };
            for start in span.clone().step_by(BLOCK) {
                let block = &mut buffer[..BLOCK.min(span.end - start)];
                // SAFETY: the input lies at `x`, and has this block of positions for this output.
                let block = unsafe {
                    self.reduced.borrow(isa, self.kept.at(x, first + output), start, block)
                };
                let identity = self.identity();
                let value = match self.op.mode {
                    Mode::Sum | Mode::Mean => fold(block, identity, |x| x, T::plus),
                    Mode::Product => fold(block, identity, |x| x, T::times),
                    Mode::Min | Mode::Argmin => fold(block, identity, |x| x, T::smaller),
                    Mode::Max | Mode::Argmax => fold(block, identity, |x| x, T::larger),
                };
                let found =
                    |_| block.iter().position(|&x| x == value || x.is_unordered()).unwrap_or(0);
                self.merge(&mut one, &[value], |i| (start + found(i)) as i64);
            }
        }
    }

    /// # Safety
    /// The result lies at `out`.
    unsafe fn store(&self, out: Address, first: usize, results: Partials<'_, T>) {
        if self.op.mode == Mode::Mean {
            for sum in results.values.iter_mut() {
                *sum = T::from_f64(sum.to_f64() / self.reduced.walk.len as f64);
            }
        }
        // SAFETY: the result lies at `out`, and has an element for each of `results` from `first`
        // on.
        unsafe {
            if self.op.mode.is_position() {
                self.out.write(self.machine.isa, out, first, results.positions)
            } else {
                self.out.write(self.machine.isa, out, first, results.values)
            }
        }
    }
}

impl<T: Number> Plan for ReducePlan<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let workspace = Address::workspace(arguments);
        let [x, out] = [&self.op.x, &self.op.out].map(|operand| Address::of(operand, arguments));
        let outputs = self.kept.walk.len;
        let inputs = self.reduced.walk.len;
        let group =
            if self.across_outputs { BLOCK } else { (4096 / inputs.max(1)).clamp(1, BLOCK) };
        let groups = outputs.div_ceil(group);
        let part_len = inputs.div_ceil(self.parts);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each part of each output has its own place in the workspace.
        unsafe {
            let held = |part: usize, first: usize, len| Partials {
                values: std::slice::from_raw_parts_mut(
                    self.values.address(workspace, 0).get::<T>().add(part * outputs + first),
                    len,
                ),
                positions: std::slice::from_raw_parts_mut(
                    self.positions.address(workspace, 0).get::<i64>().add(part * outputs + first),
                    len,
                ),
            };
            threads.split(
                groups * self.parts,
                group.min(outputs).saturating_mul(part_len),
                &|tasks, _| {
                    let mut values = [T::ZERO; BLOCK];
                    let mut positions = [0; BLOCK];
                    for task in tasks {
                        let first = task % groups * group;
                        let part = task / groups;
                        let len = group.min(outputs - first);
                        let span = inputs.min(part * part_len)..inputs.min((part + 1) * part_len);
                        let mut results = match self.parts {
                            1 => Partials {
                                values: &mut values[..len],
                                positions: &mut positions[..len],
                            },
                            _ => held(part, first, len),
                        };
                        isa.vectorize(
                            #[inline(always)]
                            || self.reduce(x, first, span, &mut results),
                        );
                        if self.parts == 1 {
                            self.store(out, first, results);
                        }
                    }
                },
            );
            if self.parts > 1 {
                let mut results = held(0, 0, outputs);
                for later in (1..self.parts).map(|part| held(part, 0, outputs)) {
                    self.merge(&mut results, later.values, |i| later.positions[i]);
                }
                self.store(out, 0, results);
            }
        }
        Ok(())
    }
}
