//! A thunk whose addresses are known, with what graphs need to know of it.

use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::Operand;

use super::launch::Launch;
use super::variation::Variation;
use crate::compiler::schedule::Footprint;
use crate::runtime::order::Resource;

#[derive(Clone)]
pub(super) struct BoundThunk<'a> {
    /// The position of the program's thunk in whose place it runs.
    pub position: usize,
    pub launches: Vec<Launch>,
    /// The memory that it touches, if it can be in a graph.
    pub footprint: Option<Footprint>,
    /// What it reads and writes, for checking a graph. A thunk that cannot be in one has none.
    pub effects: Effects<'a>,
}

impl BoundThunk<'_> {
    /// A thunk that cannot be in a graph.
    pub fn outside_graphs(position: usize, launches: Vec<Launch>) -> Self {
        Self { position, launches, footprint: None, effects: Effects::default() }
    }

    /// Whether it uses state, whose contents a timed run would spoil.
    pub fn has_state(&self) -> bool {
        self.effects.views.iter().any(|view| view.state.is_some())
    }
}

/// What one thunk does to the arena and the state.
#[derive(Clone, Default)]
pub(super) struct Effects<'a> {
    /// The thunk's place among those that run.
    pub index: usize,
    pub views: Vec<BoundView<'a>>,
    pub scratch: Range<usize>,
    pub variation: Variation,
}

/// An operand in the arena or in the state. It is not empty.
#[derive(Clone)]
pub(super) struct BoundView<'a> {
    pub operand: &'a Operand,
    pub buffer: usize,
    /// The address of its first element.
    pub address: usize,
    /// The resource of its buffer, if that is state.
    pub state: Option<Arc<Resource>>,
    /// The [`Effects::index`] until which its buffer keeps its contents.
    pub live_until: usize,
}

impl BoundView<'_> {
    /// The addresses that it reaches over.
    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.operand.byte_range().len()
    }
}
