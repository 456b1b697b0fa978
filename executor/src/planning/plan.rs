//! An operation that is ready to launch.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::ops::{Bundle, Invalid};
use stream_executor_sdk::{Direction, Operand, Space, quoted};

use super::candidates::Candidates;
use super::descriptor::{checked, invalid_descriptor, reduce_offsets};
use super::library::Library;
use super::lowered::LoweredOp;
use super::planner::{Need, Planner};
use super::warm_up::CollectiveWarmUps;
use crate::base::error::list;
use crate::runtime::allocator::Block;
use crate::runtime::buffer::{Spans, bindings, check_disjoint};
use crate::runtime::order::{Claim, Resource};
use crate::{Access, Buffer, Descriptor, Device, Error, Kind, Result, Stream};

/// One operation, built for one device, with its own workspace.
///
/// Launches of one plan run one after another, even on different streams.
pub struct Plan {
    descriptor: Descriptor,
    lowered: Arc<LoweredOp>,
    /// The address of each constant operand, and 0 for the others.
    constants: [usize; MAX_ARGUMENTS],
    scratch: usize,
    /// Holds the lowered op, the constants and the scratch memory.
    resource: Arc<Resource>,
    library: Library,
}

impl Library {
    /// Builds a plan. All compiling, loading, allocating and warming up happens here.
    ///
    /// Every op takes every legal view: where the library cannot, the plan stages a copy.
    ///
    /// Warming a collective up runs it, so connected replicas all plan theirs in the same order,
    /// each on a thread of its own.
    pub fn plan(&self, descriptor: &Descriptor) -> Result<Plan> {
        self.plan_with_constants(descriptor, &[])
    }

    /// Builds a plan that keeps its own copy of some read operands, in the layout that it likes
    /// best. A launch then leaves them out.
    pub fn plan_with_constants(
        &self,
        descriptor: &Descriptor,
        constants: &[(&str, &Buffer)],
    ) -> Result<Plan> {
        // To any other library, it is an op of its own.
        if descriptor.op == Bundle::OP && self.raw.takes_bundles {
            let invalid =
                Invalid::new("op", "is `bundle`, which only the compiler writes; use a program");
            return Err(invalid_descriptor(descriptor, invalid));
        }
        let mut descriptor = checked(self.kind(), descriptor)?;
        for (name, _) in constants {
            let mut operands = descriptor.operands.iter_mut();
            let operand = operands.find(|operand| operand.name == *name);
            match operand {
                Some(operand) if !operand.is_written() && operand.same_as.is_none() => {
                    operand.constant = true;
                }
                _ => {
                    let reason = "is no operand that the plan only reads";
                    return Err(Error::argument(quoted(name), reason));
                }
            }
        }
        let mut planned = descriptor.clone();
        reduce_offsets(&mut planned);

        let mut planner = Planner::new(&self.device);
        let request = planner.request(self, planned, Need::Required);
        planner.build().map_err(|failure| failure.error)?;
        planner.tune([request])?;
        let lowered = planner.lowered(request)?;
        CollectiveWarmUps::new(&self.device, &lowered.warm_up)?.run()?;
        Plan::new(self, lowered, descriptor, constants)
    }
}

impl Plan {
    /// A plan with the library's first algorithm that works, for a valid `descriptor`. If it is a
    /// collective, it has not been warmed up.
    pub(crate) fn untuned(library: &Library, descriptor: Descriptor) -> Result<Self> {
        let lowered = Candidates::new(library, descriptor.clone())?.first_that_works()?;
        Self::new(library, Arc::new(lowered), descriptor, &[])
    }

    fn new(
        library: &Library,
        lowered: Arc<LoweredOp>,
        descriptor: Descriptor,
        given: &[(&str, &Buffer)],
    ) -> Result<Self> {
        let device = &library.device;
        let scratch = device.open.allocate(Space::Device, lowered.scratch_bytes)?;
        let mut constants = [0; MAX_ARGUMENTS];
        let mut blocks = vec![scratch.clone()];
        for &(name, buffer) in given {
            let Some(operand) = descriptor.operand(name) else { continue };
            let offset = locate(device, operand, buffer)? - buffer.address();
            let block = match lowered.preparation(operand.index) {
                // SAFETY: `locate` has checked that the buffer holds the view, on this device.
                Some(preparation) => unsafe {
                    preparation.run(&device.open, buffer.block.at(offset))?
                },
                None => snapshot(buffer)?.at(offset),
            };
            constants[operand.index] = block.address;
            blocks.push(block);
        }
        Ok(Self {
            descriptor,
            resource: Resource::new((lowered.clone(), blocks), &device.open.retired),
            lowered,
            constants,
            scratch: scratch.address,
            library: library.clone(),
        })
    }

    /// What it computes.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.library.device
    }

    /// The provider that built it.
    pub fn provider(&self) -> &str {
        self.library.provider()
    }

    /// The provider's name for the way it is computed.
    pub fn algorithm(&self) -> &str {
        &self.lowered.algorithm
    }

    /// The scratch memory that it holds, staged copies included.
    pub fn workspace_bytes(&self) -> usize {
        self.lowered.scratch_bytes
    }

    /// The operands that a launch names.
    fn parameters(&self) -> impl Iterator<Item = &Operand> {
        self.descriptor
            .operands
            .iter()
            .filter(|operand| !operand.constant && operand.same_as.is_none())
    }

    #[cold]
    fn misbound(&self, name: &str, problem: &str) -> Error {
        let names = |written| {
            list(self.parameters().filter(|o| o.is_written() == written).map(|o| &o.name))
        };
        let reason =
            format!("{problem}; the plan reads [{}] and writes [{}]", names(false), names(true));
        Error::argument(quoted(name), reason)
    }
}

/// The address of the view `operand` in `buffer`, if the buffer holds it.
fn locate(device: &Device, operand: &Operand, buffer: &Buffer) -> Result<usize> {
    device.check_owns(buffer.device(), || quoted(&operand.name))?;
    let address = buffer.locate(operand, || quoted(&operand.name))?;
    if !address.is_multiple_of(operand.alignment) && !operand.is_empty() {
        let has = 1 << address.trailing_zeros();
        let needs = operand.alignment;
        let reason =
            format!("is aligned to {has} bytes, not {needs}; plan it with `aligned_to({has})`");
        return Err(Error::argument(quoted(&operand.name), reason));
    }
    Ok(address)
}

/// A copy of the buffer's present contents.
fn snapshot(buffer: &Buffer) -> Result<Block> {
    let device = &buffer.device().open;
    // The copy is aligned as the buffer is.
    let start = buffer.address() % stream_executor_sdk::ALIGNMENT;
    let mut copy = device.allocate(Space::Device, start + buffer.bytes())?;
    copy.address += start;
    // SAFETY: both ranges are claimed, and each is as long as the buffer.
    device.run_now(&mut [buffer.claim_read(), Claim::write(&copy.resource)], |stream| unsafe {
        stream.copy(Direction::OnDevice, copy.address, buffer.address(), buffer.bytes())
    })?;
    Ok(copy)
}

impl Stream {
    /// Enqueues a plan, with a buffer for each operand that it reads and each that it writes.
    ///
    /// An operand that is [in place](Descriptor::in_place) or constant is left out.
    pub fn launch(
        &self,
        plan: &Plan,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        let device = self.device();
        device.check_owns(&plan.library.device, || "the plan".to_owned())?;
        check_disjoint(bindings(reads, writes), &mut Spans::new())?;
        let operands = &plan.descriptor.operands;
        let mut addresses = plan.constants;
        let mut claims = SmallVec::<[Claim; MAX_ARGUMENTS]>::new();
        for (name, buffer, written) in bindings(reads, writes) {
            let operand = (plan.parameters())
                .find(|operand| operand.name == name && operand.is_written() == written)
                .ok_or_else(|| plan.misbound(name, "is not expected there"))?;
            let address = locate(device, operand, buffer)?;
            if addresses[operand.index] != 0 {
                return Err(plan.misbound(name, "is given twice"));
            }
            addresses[operand.index] = address;
            let replaces_all = operand.access == Access::Write
                && operand.len() * operand.dtype.size() == buffer.bytes()
                && operands.iter().all(|other| other.same_as != Some(operand.index));
            claims.push(match (written, replaces_all) {
                (false, _) => buffer.claim_read(),
                (true, true) => buffer.claim_write(),
                (true, false) => buffer.claim_update(),
            });
        }
        if let Some(missing) = plan.parameters().find(|operand| addresses[operand.index] == 0) {
            return Err(plan.misbound(&missing.name, "is missing"));
        }
        claims.push(Claim::write(&plan.resource));
        if *plan.library.kind() == Kind::COLLECTIVES {
            claims.extend(plan.library.device.claim_communicator());
        }

        let address = |index: usize| addresses[operands[index].same_as.unwrap_or(index)];
        self.submit(&mut claims, |stream| {
            // SAFETY: each view lies in a claimed buffer of this device, the written ones overlap
            // no other, and the claim on the plan keeps its calls, constants and scratch memory.
            unsafe { plan.lowered.enqueue(stream, address, plan.scratch) }
        })
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Plan({} by {} on {})",
            self.descriptor,
            self.algorithm(),
            self.library.device.name()
        )
    }
}
