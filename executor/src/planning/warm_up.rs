//! Launches a plan on zeros, so that a vendor does now what it would defer to the first launch.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::{ALIGNMENT, Operand, Space};

use super::bump::Bump;
use crate::plugin::RawPlan;
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::Claim;
use crate::{Descriptor, Device, Result};

#[derive(Clone)]
pub(crate) struct WarmUp {
    plan: Arc<RawPlan>,
    /// Where each argument lies in the warm-up's memory.
    offsets: Vec<usize>,
    /// The size of that memory.
    pub(super) bytes: usize,
}

impl WarmUp {
    pub(super) fn new(plan: &Arc<RawPlan>, descriptor: &Descriptor) -> Self {
        let operands = &descriptor.operands;
        // The operands that are only read all share the first range.
        let mut memory = Bump::default();
        let read = operands.iter().filter(|operand| !operand.is_written());
        memory.take(read.map(|operand| extent(plan, operand).end).max().unwrap_or(0));

        let mut own_offsets = Vec::new();
        for operand in operands {
            let extent = extent(plan, operand);
            let base = if operand.is_written() { memory.take(extent.end) } else { 0 };
            own_offsets.push(base.saturating_add(extent.start));
        }
        let offset = |operand: &Operand| own_offsets[operand.same_as.unwrap_or(operand.index)];
        let mut offsets: Vec<_> = operands.iter().map(offset).collect();
        offsets.push(memory.take(plan.workspace_bytes));
        Self { plan: plan.clone(), offsets, bytes: memory.bytes }
    }

    /// `memory` is this device's, and holds [`Self::bytes`]. A collective claims its communicator.
    pub(super) fn run(
        &self,
        device: &OpenDevice,
        memory: &Block,
        communicator: Option<Claim>,
    ) -> Result<()> {
        let mut claims = Vec::from_iter(communicator);
        claims.push(Claim::write(&memory.resource));
        let arguments = self.offsets.iter().map(|offset| memory.address + offset);
        // SAFETY: every argument lies in the claimed block, and `run_now` returns after the launch.
        device.run_now(&mut claims, |stream| unsafe {
            stream.zero(memory.address, self.bytes)?;
            stream.launch(self.plan.execute, arguments)
        })
    }
}

/// The bytes that an operand takes, counted from an aligned address so that it keeps its alignment.
fn extent(plan: &RawPlan, operand: &Operand) -> Range<usize> {
    if let Some(packing) = plan.packing(operand.index) {
        return 0..packing.bytes;
    }
    let start = operand.byte_range().start % ALIGNMENT;
    start..start + operand.byte_range().len()
}

/// The warm-ups of collectives, which all replicas run together.
///
/// Their memory is allocated ahead, because a vendor may hold up any other call until a collective
/// ends, and that collective may be waiting for this very replica.
pub(crate) struct CollectiveWarmUps {
    warm_ups: Vec<WarmUp>,
    memory: Block,
    device: Device,
}

impl CollectiveWarmUps {
    /// Each plan among `due` is warmed up once.
    pub fn new<'a>(device: &Device, due: impl IntoIterator<Item = &'a WarmUp>) -> Result<Self> {
        let mut seen = HashSet::new();
        let distinct = due.into_iter().filter(|warm_up| seen.insert(Arc::as_ptr(&warm_up.plan)));
        let warm_ups: Vec<_> = distinct.cloned().collect();
        let bytes = warm_ups.iter().map(|warm_up| warm_up.bytes).max().unwrap_or(0);
        let memory = device.open.allocate(Space::Device, bytes)?;
        Ok(Self { warm_ups, memory, device: device.clone() })
    }

    pub fn run(&self) -> Result<()> {
        for warm_up in &self.warm_ups {
            warm_up.run(&self.device.open, &self.memory, self.device.claim_communicator())?;
        }
        Ok(())
    }
}
