//! Collectives between the CPU devices of one process.

use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::ops::{Collective, Combine, Op, Pattern};
use stream_executor_sdk::{
    Algorithm, Descriptor, Error, Factory, GroupId, HostGroup, Library, Membership, NativeStream,
    Operands, Plan, Result,
};

use crate::machine::Machine;
use crate::memory::Address;
use crate::number::{Arithmetic, Real, each, each_with, unsupported_type};
use crate::view::{BLOCK, Line};

pub(crate) struct Collectives;

impl Factory for Collectives {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Member { group: Arc::new(HostGroup::alone()) }))
    }
}

/// The library of one replica.
struct Member {
    group: Arc<HostGroup>,
}

impl Library for Member {
    fn algorithms(&self, _: &Descriptor) -> Result<Vec<Algorithm>> {
        Ok(vec!["shared-memory".into()])
    }

    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        let Op::Collective(op) = Op::parse(descriptor)? else {
            return Err(Error::Unsupported(format!("`{}` is no collective", descriptor.op)));
        };
        op.require_dense(self.group.size())?;
        let reducer = match op.pattern {
            Pattern::AllGather | Pattern::Broadcast { .. } => None,
            Pattern::AllReduce(_) | Pattern::ReduceScatter(_) => {
                match Arithmetic::of(op.x.dtype)? {
                    Arithmetic::F32 => Some(Exchange::reduce::<f32> as Reducer),
                    Arithmetic::F64 => Some(Exchange::reduce::<f64> as Reducer),
                    Arithmetic::I64 | Arithmetic::U64 => return Err(unsupported_type(op.x.dtype)),
                }
            }
        };
        Ok(Box::new(Exchange { op, reducer, group: self.group.clone(), machine: Machine::get()? }))
    }

    fn create_group(&self) -> Result<GroupId> {
        Ok(HostGroup::create())
    }

    fn join(&self, membership: &Membership) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self { group: Arc::new(HostGroup::join(membership)?) }))
    }

    fn check_group(&self) -> Result<()> {
        self.group.check()
    }

    fn abort_group(&self) {
        self.group.abort();
    }
}

/// [`Exchange::reduce`] for one type of arithmetic.
type Reducer = unsafe fn(&Exchange, Combine, &[Operands], Range<usize>);

struct Exchange {
    op: Collective,
    /// `None` for a collective that only moves bytes, whatever their type.
    reducer: Option<Reducer>,
    group: Arc<HostGroup>,
    machine: &'static Machine,
}

impl Plan for Exchange {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let reduce = |combine, all: &[Operands]| {
            let reducer = self.reducer.expect("`plan` gives each reducing collective a reducer");
            // SAFETY: the group gives every replica's operands, and each task has its own part.
            self.machine.threads.split(self.op.count(), all.len(), &|part, _| unsafe {
                reducer(self, combine, all, part)
            });
        };
        // SAFETY: `plan` has checked the op against the group, and the arguments are host memory
        // that fits it.
        unsafe { self.group.run(&self.op, arguments, reduce) }
    }
}

impl Exchange {
    /// Combines in the order of the ranks, so every run and every replica gets the same bits.
    ///
    /// # Safety
    /// `all` are the operands of each replica, and nothing else uses this part of any share.
    unsafe fn reduce<T: Real>(&self, combine: Combine, all: &[Operands], part: Range<usize>) {
        let isa = self.machine.isa;
        let dtype = self.op.x.dtype;
        let line =
            |start, first| Line { start: Address::new(start).add(first, dtype), dtype, step: 1 };
        // The replicas that get each share of `x`.
        let is_scattered = matches!(self.op.pattern, Pattern::ReduceScatter(_));
        let shares = all.chunks(if is_scattered { 1 } else { all.len() });
        let mut totals = [T::ZERO; BLOCK];
        let mut buffer = [T::ZERO; BLOCK];
        for (share, receivers) in shares.enumerate() {
            for first in part.clone().step_by(BLOCK) {
                let count = BLOCK.min(part.end - first);
                let totals = &mut totals[..count];
                let x = |of: &Operands| line(of.x.cast_mut(), share * self.op.count() + first);
                // SAFETY: each operand is dense and holds this block, which no other task uses. A
                // block is read from all replicas before any is written.
                unsafe {
                    x(&all[0]).read(isa, totals);
                    for other in &all[1..] {
                        let values = x(other).borrow(isa, &mut buffer[..count]);
                        match combine {
                            Combine::Max => each_with(totals, values, T::larger),
                            Combine::Sum | Combine::Mean => each_with(totals, values, T::add),
                        }
                    }
                    if combine == Combine::Mean {
                        let replicas = T::from_i64(all.len() as i64);
                        each(totals, |total| total / replicas);
                    }
                    for receiver in receivers {
                        line(receiver.out, first).write(isa, totals);
                    }
                }
            }
        }
    }
}
