//! Launches a plan on zeros, so that a vendor does now what it would defer to the first launch.

use std::collections::HashSet;
use std::sync::Arc;

use stream_executor_sdk::{ALIGNMENT, Operand, Space};

use crate::planning::lowered::{Bump, Recipe, aligned};
use crate::plugin::RawPlan;
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::Claim;
use crate::{Descriptor, Device, Result};

#[derive(Clone)]
pub(crate) struct WarmUp {
    plan: Arc<RawPlan>,
    /// Where each argument lies in the memory.
    offsets: Vec<usize>,
    pub bytes: usize,
}

impl WarmUp {
    pub fn new(plan: &Arc<RawPlan>, descriptor: &Descriptor) -> Self {
        // Each operand keeps its offset from an aligned address, and all that are read share memory.
        let range = |operand: &Operand| match plan.packing(operand.index) {
            Some(packing) => 0..packing.bytes,
            None => {
                let start = operand.byte_range().start % ALIGNMENT;
                start..start + operand.byte_range().len()
            }
        };
        let operands = &descriptor.operands;
        let read_bytes = operands.iter().filter(|o| !o.is_written()).map(|o| range(o).end).max();
        let mut memory = Bump(aligned(read_bytes.unwrap_or(0)));
        let mut place = |operand: &Operand| {
            let base = if operand.is_written() { memory.take(range(operand).end) } else { 0 };
            base.saturating_add(range(operand).start)
        };
        let own: Vec<_> = operands.iter().map(&mut place).collect();
        let offsets = operands.iter().map(|operand| own[operand.same_as.unwrap_or(operand.index)]);
        let offsets = offsets.chain([memory.take(plan.workspace_bytes)]).collect();
        Self { plan: plan.clone(), offsets, bytes: memory.0 }
    }

    /// `memory` is this device's, and holds [`Self::bytes`].
    pub fn run(
        &self,
        device: &OpenDevice,
        memory: &Block,
        communicator: Option<Claim>,
    ) -> Result<()> {
        let mut claims: Vec<_> =
            communicator.into_iter().chain([Claim::write(&memory.resource)]).collect();
        // SAFETY: every argument lies in the claimed block, and `run_now` returns after the launch.
        device.run_now(&mut claims, |stream| unsafe {
            stream.zero(memory.address, self.bytes)?;
            stream.launch(self.plan.execute, self.offsets.iter().map(|at| memory.address + at))
        })
    }
}

/// The warm-ups of collectives. Their memory is allocated ahead, because a vendor may hold up any
/// other call until a collective ends, and that collective may be waiting for this very replica.
pub(crate) struct Rehearsal {
    warm_ups: Vec<WarmUp>,
    memory: Block,
    device: Device,
}

impl Rehearsal {
    pub fn new<'a>(device: &Device, recipes: impl IntoIterator<Item = &'a Recipe>) -> Result<Self> {
        let mut seen = HashSet::new();
        let warm_ups = recipes.into_iter().filter_map(|recipe| recipe.warm_up.as_ref());
        let warm_ups: Vec<_> =
            warm_ups.filter(|warm_up| seen.insert(Arc::as_ptr(&warm_up.plan))).cloned().collect();
        let bytes = warm_ups.iter().map(|warm_up| warm_up.bytes).max().unwrap_or(0);
        let memory = device.open.allocate(Space::Device, bytes)?;
        Ok(Self { warm_ups, memory, device: device.clone() })
    }

    pub fn run(&self) -> Result<()> {
        let Self { warm_ups, memory, device } = self;
        warm_ups.iter().try_for_each(|it| it.run(&device.open, memory, device.claim_communicator()))
    }
}
