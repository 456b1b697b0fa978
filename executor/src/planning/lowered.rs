//! An op as the calls into plugins that compute it, before any memory is bound.
//!
//! Eager plans and programs both start from a lowered op.

use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::{self as sdk, Space};

use super::warm_up::WarmUp;
use crate::Result;
use crate::plugin::{Entry, RawPacking, RawPlan, RawStream};
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::Claim;

/// Where one argument of a call points.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    /// At the first element of the operand with this index, or at its prepared form.
    Operand(usize),
    /// This far into the op's scratch memory.
    Scratch(usize),
}

/// One launch of a plugin's plan.
#[derive(Clone)]
pub(crate) struct PlanCall {
    pub plan: Arc<RawPlan>,
    pub arguments: Vec<Argument>,
}

/// One algorithm's call, between the copies that stage the views which it cannot take.
#[derive(Clone, Default)]
pub(crate) struct LoweredOp {
    pub calls: Vec<PlanCall>,
    pub preparations: Vec<Preparation>,
    pub scratch_bytes: usize,
    pub algorithm: String,
    /// The warm-up launch, if it has not run yet. A collective's waits for the other replicas.
    pub warm_up: Option<WarmUp>,
    /// The warm-up launches of its staging copies that have not run yet.
    pub(super) copy_warm_ups: Vec<WarmUp>,
}

impl LoweredOp {
    /// Whether it has calls, and all of them can be in a graph.
    pub fn is_capturable(&self) -> bool {
        !self.calls.is_empty() && self.calls.iter().all(|call| call.plan.is_capturable)
    }

    /// What has to be done to the constant operand with this index, if anything.
    pub fn preparation(&self, operand: usize) -> Option<&Preparation> {
        self.preparations.iter().find(|preparation| preparation.operand == operand)
    }

    /// Enqueues its calls. `operand` gives the address of the operand with each index.
    ///
    /// # Safety
    /// Each address holds the view that the op was lowered for, or its prepared form, and
    /// `scratch` holds [`Self::scratch_bytes`]. That memory and `self` outlive the work, and no
    /// other work writes what it reads or touches what it writes.
    pub unsafe fn enqueue(
        &self,
        stream: &RawStream,
        operand: impl Fn(usize) -> usize,
        scratch: usize,
    ) -> sdk::Result<()> {
        let address = |argument: &Argument| match *argument {
            Argument::Operand(index) => operand(index),
            Argument::Scratch(offset) => scratch + offset,
        };
        for call in &self.calls {
            // SAFETY: the arguments are in the order of the plan's descriptor, and the caller
            // vouches for the memory at each.
            unsafe { stream.launch(call.plan.execute, call.arguments.iter().map(address)) }?;
        }
        Ok(())
    }
}

/// What is done once to a constant operand: a dense copy, a packing, or one after the other.
#[derive(Clone)]
pub(crate) struct Preparation {
    /// The operand's index.
    pub operand: usize,
    /// Equal views with equal keys have the same prepared form.
    pub key: String,
    pub(super) copy: Option<DenseCopy>,
    /// The plan that says whether and how the operand is packed.
    pub(super) plan: Arc<RawPlan>,
}

/// Copies a view into dense memory of `bytes`.
#[derive(Clone)]
pub(super) struct DenseCopy {
    pub plan: Arc<RawPlan>,
    pub bytes: usize,
}

impl Preparation {
    /// Makes the prepared form of the view that starts at `source`.
    ///
    /// # Safety
    /// `source` holds the whole view that the op was lowered for, on this device.
    pub unsafe fn run(&self, device: &OpenDevice, mut source: Block) -> Result<Block> {
        if let Some(DenseCopy { plan, bytes }) = &self.copy {
            let workspace = device.allocate(Space::Device, plan.workspace_bytes)?;
            // SAFETY: the copy reads the view, which `source` holds, and writes `bytes`.
            source = unsafe { transform(device, plan.execute, &source, *bytes, Some(&workspace)) }?;
        }
        if let Some(packing) = self.plan.packing(self.operand) {
            // SAFETY: the packing reads the operand as the plan takes it, which `source` now
            // holds, and writes `packing.bytes`.
            source = unsafe { transform(device, packing.pack, &source, packing.bytes, None) }?;
        }
        Ok(source)
    }

    /// Like [`Self::run`], for a view of `bytes` that is not on the device yet. If the plan can pack it
    /// a part at a time, only a small share of it is there at once.
    ///
    /// # Safety
    /// `load` gives memory of this device that holds the given bytes of the view.
    pub unsafe fn run_in_parts(
        &self,
        device: &OpenDevice,
        bytes: usize,
        load: impl Fn(Range<usize>) -> Result<Block>,
    ) -> Result<Block> {
        const PARTS: usize = 16;
        const MIN_PART_BYTES: usize = 2 << 20;
        let packing =
            self.plan.packing(self.operand).filter(|it| self.copy.is_none() && it.reach < bytes);
        // Neighbouring parts overlap by the reach, so a shorter step would read the view many times.
        let min_step = MIN_PART_BYTES.max(packing.map_or(0, |it| it.reach / 2));
        let step = (bytes / PARTS).max(min_step).next_multiple_of(sdk::ALIGNMENT);
        let packing = packing.filter(|it| step + it.reach < bytes);
        let Some(&RawPacking { bytes: packed_bytes, reach, pack_part: Some(entry), .. }) = packing
        else {
            // SAFETY: the loaded memory holds the whole view.
            return unsafe { self.run(device, load(0..bytes)?) };
        };
        let target = device.allocate(Space::Device, packed_bytes)?;
        for start in (0..bytes).step_by(step) {
            let part = load(start..bytes.min(start + step + reach))?;
            let origin = part.address.wrapping_sub(start);
            let arguments = [origin, target.address, part.address, part.address + step];
            let mut claims = [Claim::read(&part.resource), Claim::update(&target.resource)];
            // SAFETY: the part holds the view for `reach` bytes past each start that is named, and
            // both blocks are held until `run_now` has waited for the work.
            device.run_now(&mut claims, |stream| unsafe {
                stream.launch(entry, arguments.into_iter())
            })?;
        }
        Ok(target)
    }
}

/// Runs `entry` from `source` into new memory of `bytes`, and waits for it.
///
/// # Safety
/// `entry` takes a source, a target and `workspace` if there is one, and stays within them.
unsafe fn transform(
    device: &OpenDevice,
    entry: Entry,
    source: &Block,
    bytes: usize,
    workspace: Option<&Block>,
) -> Result<Block> {
    let target = device.allocate(Space::Device, bytes)?;
    let arguments = [source, &target].into_iter().chain(workspace).map(|block| block.address);
    let mut claims = [Claim::read(&source.resource), Claim::write(&target.resource)];
    // SAFETY: the entry stays within the blocks, which are held until `run_now` has waited for it.
    device.run_now(&mut claims, |stream| unsafe { stream.launch(entry, arguments) })?;
    Ok(target)
}
