//! `scan`. All floats are accumulated in `f64`, so that long sums stay accurate.

use std::marker::PhantomData;

use stream_executor_sdk::ops::{Scan, ScanMode};
use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::Address;
use crate::number::{Arithmetic, Number};
use crate::view::{BLOCK, View};

struct ScanPlan<T> {
    machine: &'static Machine,
    op: Scan,
    x: View,
    out: View,
    arithmetic: PhantomData<T>,
}

pub(super) fn plan(machine: &'static Machine, op: Scan) -> Result<Box<dyn Plan>> {
    fn plan_in<T: Number>(machine: &'static Machine, op: Scan) -> Box<dyn Plan> {
        let x = View::new(&op.x);
        let out = View::new(&op.out);
        Box::new(ScanPlan::<T> { machine, op, x, out, arithmetic: PhantomData })
    }
    Ok(match Arithmetic::of(op.x.dtype)? {
        Arithmetic::F32 | Arithmetic::F64 => plan_in::<f64>(machine, op),
        Arithmetic::I64 => plan_in::<i64>(machine, op),
        Arithmetic::U64 => plan_in::<u64>(machine, op),
    })
}

impl<T: Number> ScanPlan<T> {
    /// Scans the next block of a row in place. `total` is that of the blocks before it.
    fn accumulate(&self, block: &mut [T], total: &mut T) {
        let step = |value: &mut T| {
            let before = *total;
            *total = match self.op.mode {
                ScanMode::Sum => before.plus(*value),
                ScanMode::Product => before.times(*value),
            };
            *value = if self.op.exclusive { before } else { *total };
        };
        if self.op.reverse {
            block.iter_mut().rev().for_each(step);
        } else {
            block.iter_mut().for_each(step);
        }
    }
}

impl<T: Number> Plan for ScanPlan<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let op = &self.op;
        let [x, out] = [&op.x, &op.out].map(|operand| Address::of(operand, arguments));
        let length = op.x.shape[op.x.rank() - 1];
        threads.split(op.x.len() / length, length, &|rows, _| {
            let mut buffer = [T::ZERO; BLOCK];
            for row in rows {
                let mut total = if op.mode == ScanMode::Sum { T::ZERO } else { T::ONE };
                for done in (0..length).step_by(BLOCK) {
                    let block = &mut buffer[..BLOCK.min(length - done)];
                    let start = if op.reverse { length - done - block.len() } else { done };
                    // SAFETY: the host passes views that fit the descriptor, and each task has its
                    // own rows.
                    unsafe {
                        self.x.read(*isa, x, row * length + start, block);
                        self.accumulate(block, &mut total);
                        self.out.write(*isa, out, row * length + start, block);
                    }
                }
            }
        });
        Ok(())
    }
}
