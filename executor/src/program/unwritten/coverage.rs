//! Tracks which elements of a buffer may have been written, and lists those that surely have not.

use std::collections::VecDeque;

use super::budget::Budget;
use super::region::Region;
use crate::Layout;
use crate::program::BufferSpec;

/// The elements of one buffer that may hold a value.
pub(super) enum Coverage {
    Whole,
    /// The views written so far, the latest last.
    Parts(Vec<Region>),
}

impl Coverage {
    /// Before the first thunk.
    pub fn at_start(buffer: &BufferSpec) -> Self {
        if buffer.role.starts_filled() { Self::Whole } else { Self::Parts(Vec::new()) }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self, Self::Whole)
    }

    /// Adds a view that a thunk writes. One that a thunk only updates, as `scatter` does, counts
    /// in full, since any of its elements may be written.
    pub fn add(&mut self, view: &Layout, buffer: &BufferSpec) {
        let Self::Parts(parts) = self else { return };
        if view.is_dense() && view.byte_range() == (0..buffer.bytes()) {
            *self = Self::Whole;
            return;
        }
        let Some(mut region) = Region::of(view) else { return };
        // A buffer that is filled row by row stays one region.
        while let Some(joined) = parts.last().and_then(|last| last.joined(&region)) {
            parts.pop();
            region = joined;
        }
        let addresses = buffer.bytes() / buffer.dtype.real().size();
        if region.as_range() == Some(0..addresses) {
            *self = Self::Whole;
        } else {
            parts.push(region);
        }
    }

    /// The addresses in `read` that no thunk has written.
    pub fn gaps(&self, read: &Layout) -> Gaps<'_> {
        match self {
            Self::Whole => Gaps { written: &[], pending: VecDeque::new() },
            Self::Parts(written) => {
                Gaps { written, pending: Region::of(read).into_iter().collect() }
            }
        }
    }
}

/// A search for unwritten addresses, which subtracts the written regions from the read one.
pub(super) struct Gaps<'a> {
    written: &'a [Region],
    /// The parts of the read region that have not been looked at.
    pending: VecDeque<Region>,
}

impl Gaps<'_> {
    /// Another unwritten address, or `None` when there is none or the budget is spent.
    pub fn next(&mut self, budget: &mut Budget) -> Option<usize> {
        'pending: while let Some(region) = self.pending.pop_front() {
            budget.spend()?;
            for written in self.written.iter().rev() {
                budget.spend()?;
                if let Some(rest) = region.subtract(written) {
                    self.pending.extend(rest);
                    continue 'pending;
                }
            }
            self.pending.extend(region.without_start());
            return Some(region.start);
        }
        None
    }
}
