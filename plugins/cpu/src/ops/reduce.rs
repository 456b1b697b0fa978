//! `reduce`, in `f64` whatever the type: memory is the limit, and long sums stay accurate.

use std::ops::Range;

use stream_executor_sdk::ops::{Reduce, ReduceMode};
use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Number, each_with, fold, largest, sum, unsupported_type};
use crate::view::{BLOCK, View};

/// A reduction with fewer tasks than this is split into parts.
const ENOUGH_TASKS: usize = 64;
/// The fewest elements that are worth a part.
const MIN_PART_LEN: usize = 32_768;

/// The results so far for up to a block of outputs.
struct Partials<'a> {
    values: &'a mut [f64],
    /// Where each value was found. Only `argmax` keeps them.
    positions: &'a mut [i64],
}

struct Reduction {
    machine: &'static Machine,
    op: Reduce,
    kept: View,
    reduced: View,
    out: View,
    /// Whether neighbours in memory go to different outputs, so that vectors run across those.
    across_outputs: bool,
    /// With few outputs, each is reduced in this many parts. It depends on the shape alone, so that
    /// the result does not change with the number of threads.
    parts: usize,
    values: Region<f64>,
    positions: Region<i64>,
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: &Reduce) -> Result<Box<dyn Plan>> {
    // An `f64` does not hold every integer.
    if !op.x.dtype.is_float() {
        return Err(unsupported_type(op.x.dtype));
    }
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
    Ok(Box::new(Reduction {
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
    }))
}

impl Reduction {
    fn identity(&self) -> f64 {
        match self.op.mode {
            ReduceMode::Sum | ReduceMode::Mean => 0.0,
            ReduceMode::Min => f64::INFINITY,
            ReduceMode::Max | ReduceMode::Argmax => f64::NEG_INFINITY,
        }
    }

    /// Takes one later value into each partial result.
    #[inline(always)]
    fn merge(&self, into: &mut Partials<'_>, values: &[f64], position: impl Fn(usize) -> i64) {
        match self.op.mode {
            ReduceMode::Sum | ReduceMode::Mean => each_with(into.values, values, |a, b| a + b),
            ReduceMode::Max => each_with(into.values, values, f64::larger),
            ReduceMode::Min => each_with(into.values, values, f64::smaller),
            ReduceMode::Argmax => {
                for (i, (best, &value)) in into.values.iter_mut().zip(values).enumerate() {
                    if value > *best || (value.is_nan() && !best.is_nan()) {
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
    unsafe fn reduce(&self, x: Address, first: usize, span: Range<usize>, into: &mut Partials<'_>) {
        let isa = self.machine.isa;
        let mut buffer = [0.0; BLOCK];
        into.values.fill(self.identity());
        into.positions.fill(span.start as i64);
        if self.across_outputs {
            let buffer = &mut buffer[..into.values.len()];
            for position in span {
                // SAFETY: the input lies at `x`, and has this reduced position for each of the
                // outputs.
                unsafe { self.kept.read(isa, self.reduced.at(x, position), first, buffer) };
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
                unsafe { self.reduced.read(isa, self.kept.at(x, first + output), start, block) };
                let value = match self.op.mode {
                    ReduceMode::Sum | ReduceMode::Mean => sum(block),
                    ReduceMode::Min => fold(block, f64::INFINITY, |x| x, f64::smaller),
                    ReduceMode::Max | ReduceMode::Argmax => largest(block),
                };
                let found = |_| block.iter().position(|&x| x == value || x.is_nan()).unwrap_or(0);
                self.merge(&mut one, &[value], |i| (start + found(i)) as i64);
            }
        }
    }

    /// # Safety
    /// The result lies at `out`.
    unsafe fn store(&self, out: Address, first: usize, results: Partials<'_>) {
        if self.op.mode == ReduceMode::Mean {
            for sum in results.values.iter_mut() {
                *sum /= self.reduced.walk.len as f64;
            }
        }
        // SAFETY: the result lies at `out`, and has an element for each of `results` from `first`
        // on.
        unsafe {
            match self.op.mode {
                ReduceMode::Argmax => {
                    self.out.write(self.machine.isa, out, first, results.positions)
                }
                ReduceMode::Sum | ReduceMode::Mean | ReduceMode::Max | ReduceMode::Min => {
                    self.out.write(self.machine.isa, out, first, results.values)
                }
            }
        }
    }
}

impl Plan for Reduction {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads } = self.machine;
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
                    self.values.address(workspace, 0).get::<f64>().add(part * outputs + first),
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
                    let mut values = [0.0; BLOCK];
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
