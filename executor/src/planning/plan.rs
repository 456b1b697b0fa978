//! An operation that is ready to launch.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::{Direction, Operand, Space, quoted};

use crate::base::error::list;
use crate::planning::lowered::{Recipe, Slot};
use crate::runtime::allocator::Block;
use crate::runtime::buffer::{bindings, check_disjoint};
use crate::runtime::order::{Claim, Resource};
use crate::{Buffer, Descriptor, Device, Error, Kind, Library, Result, Stream};

/// One operation, built for one device, with its own workspace.
///
/// Launches of one plan run one after another, even on different streams.
pub struct Plan {
    descriptor: Descriptor,
    recipe: Arc<Recipe>,
    /// The address of each constant operand, and 0 for the others.
    constants: [usize; MAX_ARGUMENTS],
    scratch: usize,
    /// Holds the recipe, the constants and the scratch memory.
    resource: Arc<Resource>,
    library: Library,
}

impl Plan {
    pub(crate) fn new(
        library: &Library,
        recipe: Recipe,
        descriptor: Descriptor,
        given: &[(&str, &Buffer)],
    ) -> Result<Self> {
        let device = &library.device;
        let mut blocks = vec![device.open.allocate(Space::Device, recipe.scratch_bytes)?];
        let mut constants = [0; MAX_ARGUMENTS];
        for &(name, buffer) in given {
            let Some(operand) = descriptor.operand(name) else { continue };
            let address = locate(device, operand, buffer)?;
            let block = match recipe.preparations.iter().find(|p| p.operand == operand.index) {
                // SAFETY: `locate` has checked that the buffer holds the view.
                Some(preparation) => unsafe {
                    preparation.run(&device.open, Block { address, ..buffer.block.clone() })?
                },
                None => {
                    let copy = snapshot(buffer)?;
                    Block { address: copy.address + (address - buffer.address()), ..copy }
                }
            };
            constants[operand.index] = block.address;
            blocks.push(block);
        }
        let (recipe, scratch) = (Arc::new(recipe), blocks[0].address);
        let resource = Resource::new((recipe.clone(), blocks), &device.open.retired);
        Ok(Self { descriptor, recipe, constants, scratch, resource, library: library.clone() })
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
        &self.recipe.algorithm
    }

    /// The scratch memory that it holds, staged copies included.
    pub fn workspace_bytes(&self) -> usize {
        self.recipe.scratch_bytes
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
        let (has, needs) = (1 << address.trailing_zeros(), operand.alignment);
        let reason =
            format!("is aligned to {has} bytes, not {needs}; plan it with `aligned_to({has})`");
        return Err(Error::argument(quoted(&operand.name), reason));
    }
    Ok(address)
}

fn snapshot(buffer: &Buffer) -> Result<Block> {
    let device = &buffer.device().open;
    // The copy is aligned as the buffer is.
    let start = buffer.address() % stream_executor_sdk::ALIGNMENT;
    let mut copy = device.allocate(Space::Device, start + buffer.bytes())?;
    copy.address += start;
    // SAFETY: both ranges are claimed, and this long.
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
        check_disjoint(bindings(reads, writes))?;
        let operands = &plan.descriptor.operands;
        let mut addresses = plan.constants;
        let mut claims = SmallVec::<[Claim; MAX_ARGUMENTS]>::new();
        for (name, buffer, written) in bindings(reads, writes) {
            let operand = (plan.parameters())
                .find(|operand| operand.name == name && operand.is_written() == written)
                .ok_or_else(|| plan.misbound(name, "is not expected there"))?;
            if std::mem::replace(&mut addresses[operand.index], locate(device, operand, buffer)?)
                != 0
            {
                return Err(plan.misbound(name, "is given twice"));
            }
            let replaces_all = operand.access == crate::Access::Write
                && operand.len() * operand.dtype.size() == buffer.bytes()
                && operands.iter().all(|other| other.same_as != Some(operand.index));
            claims.push(match (written, replaces_all) {
                (false, _) => buffer.claim_read(),
                (true, true) => buffer.claim_write(),
                (true, false) => Claim::update(&buffer.block.resource),
            });
        }
        if let Some(missing) = plan.parameters().find(|operand| addresses[operand.index] == 0) {
            return Err(plan.misbound(&missing.name, "is missing"));
        }
        claims.push(Claim::write(&plan.resource));
        if *plan.library.kind() == Kind::COLLECTIVES {
            claims.extend(plan.library.device.claim_communicator());
        }

        let address = |slot: &Slot| match *slot {
            Slot::Operand(index) => addresses[operands[index].same_as.unwrap_or(index)],
            Slot::Scratch(offset) => plan.scratch + offset,
        };
        self.submit(&mut claims, |stream| {
            // SAFETY: each view lies in a claimed buffer of this device, the written ones overlap
            // no other, and the claim on the plan keeps its steps, constants and scratch memory.
            plan.recipe.steps.iter().try_for_each(|step| unsafe {
                stream.launch(step.plan.execute, step.arguments.iter().map(address))
            })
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
