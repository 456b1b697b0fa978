//! Keeps the contents of the state while a graph is checked on made-up values in its place.
//!
//! The state may be shared with programs that already run. So it is saved, overwritten and restored
//! in one submission that claims it, and their work comes wholly before or after that.

use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::{self as sdk, Direction, Space};

use super::ranges;
use crate::Result;
use crate::executable::bound::BoundThunk;
use crate::planning::bump::Bump;
use crate::plugin::RawStream;
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::{Claim, Resource};

#[derive(Default)]
pub(super) struct StateBackup {
    /// `None` if the segment uses no state.
    memory: Option<Block>,
    /// Those of the state buffers.
    resources: Vec<Arc<Resource>>,
    parts: Vec<Part>,
}

/// A range of a state buffer, and the address of its copy.
struct Part {
    state: Range<usize>,
    copy: usize,
}

impl StateBackup {
    /// As large as the state that `thunks` touch.
    pub fn new(device: &OpenDevice, thunks: &[BoundThunk<'_>]) -> Result<Self> {
        let touched = ranges::in_state(thunks);
        if touched.is_empty() {
            return Ok(Self::default());
        }
        let mut size = Bump::default();
        let offsets: Vec<_> = touched.iter().map(|range| size.take(range.len())).collect();
        let memory = device.allocate(Space::Device, size.bytes)?;
        let place = |(state, offset)| Part { state, copy: memory.address + offset };
        let parts = touched.into_iter().zip(offsets).map(place).collect();
        let views = thunks.iter().flat_map(|thunk| &thunk.effects.views);
        let resources = views.filter_map(|view| view.state.clone()).collect();
        Ok(Self { memory: Some(memory), resources, parts })
    }

    /// What a submission needs for [`Self::around`]. It reads the state too, so that one whose last
    /// write failed is not taken for a good one afterwards.
    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        let own = self.memory.iter().map(|memory| Claim::write(&memory.resource));
        self.resources.iter().map(Claim::update).chain(own)
    }

    /// Enqueues `work` between saving the state and restoring it, also if `work` fails.
    ///
    /// The inner error is of a failure that leaves the state as it was. The outer one means that the
    /// state is lost. It must fail the submission, so that every later read of the state fails too.
    ///
    /// # Safety
    /// The submission on `stream` holds [`Self::claims`].
    pub unsafe fn around(
        &self,
        stream: &RawStream,
        work: impl FnOnce() -> sdk::Result<()>,
    ) -> sdk::Result<sdk::Result<()>> {
        let copy = |to: usize, from: usize, part: &Part| {
            // SAFETY: the part and its copy are equally long, each lies in one allocation, and the
            // caller's claims keep both alive and unused by other work.
            unsafe { stream.copy(Direction::OnDevice, to, from, part.state.len()) }
        };
        let save = |part: &Part| copy(part.copy, part.state.start, part);
        let restore = |part: &Part| copy(part.state.start, part.copy, part);

        if let Err(error) = self.parts.iter().try_for_each(save) {
            return Ok(Err(error));
        }
        let mut outcome = work();
        for part in &self.parts {
            if let Err(error) = restore(part) {
                // The only other copy of the state is about to be freed, so this gets a second try.
                restore(part)?;
                outcome = outcome.and(Err(error));
            }
        }
        Ok(outcome)
    }
}
