//! Memory that takes the place of the state while a graph is checked.
//!
//! The state may be shared with programs that already run, so nothing touches it at initialize.
//! The check is of a second graph, captured from the same launches with these addresses.

use std::ops::Range;

use stream_executor_sdk::Space;

use super::ranges;
use crate::Result;
use crate::device::OpenDevice;
use crate::memory::Block;
use crate::program::launch::{Address, Launch};
use crate::program::replay::Unit;
use crate::recipe::Bump;

pub(in crate::program) struct StateSubstitute {
    pub memory: Block,
    /// Sorted.
    parts: Vec<Part>,
}

/// A range of the state, and where its substitute lies in the memory.
struct Part {
    state: Range<usize>,
    offset: usize,
}

impl StateSubstitute {
    /// As large as the state that `units` touch.
    pub fn new(device: &OpenDevice, units: &[Unit<'_>]) -> Result<Self> {
        let views = units.iter().flat_map(|unit| &unit.effects.views);
        let touched = ranges::merge(views.filter(|view| view.is_state).map(|view| view.range()));
        let mut size = Bump::default();
        let place = |state: Range<usize>| Part { offset: size.take(state.len()), state };
        let parts = touched.into_iter().map(place).collect();
        Ok(Self { memory: device.allocate(Space::Device, size.0)?, parts })
    }

    /// The same launches, on the substitute.
    pub fn apply<'a>(&self, unit: &Unit<'a>) -> Unit<'a> {
        let mut unit = unit.clone();
        for view in &mut unit.effects.views {
            view.address = self.relocate(view.address);
        }
        for launch in &mut unit.launches {
            let Launch::Plan { arguments, .. } = launch else { continue };
            for argument in arguments {
                if let Address::Fixed(address) = argument {
                    *address = self.relocate(*address);
                }
            }
        }
        unit
    }

    fn relocate(&self, address: usize) -> usize {
        let index = self.parts.partition_point(|part| part.state.end <= address);
        match self.parts.get(index).filter(|part| part.state.contains(&address)) {
            Some(part) => self.memory.address + part.offset + (address - part.state.start),
            None => address,
        }
    }
}
