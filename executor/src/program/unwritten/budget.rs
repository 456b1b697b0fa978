//! Limits the search for unwritten reads, so that validation takes time linear in the program.

/// The steps that every search gets, however many the earlier ones took.
const STEPS_PER_SEARCH: usize = 32;
/// The size of the shared pool: enough to decide a small program exactly, and to follow one element
/// through all the thunks of a large one.
const POOL_STEPS: usize = 1 << 16;
const POOL_STEPS_PER_THUNK: usize = 32;

/// The steps that are left. There is one search for each operand that is read.
pub(super) struct Budget {
    /// What the current search has left of its own steps.
    own: usize,
    /// What all searches share.
    pool: usize,
    /// The part of the pool that is kept for later searches.
    reserved: usize,
}

impl Budget {
    pub fn new(thunks: usize) -> Self {
        Self { own: 0, pool: POOL_STEPS + POOL_STEPS_PER_THUNK * thunks, reserved: 0 }
    }

    /// Gives the next search its own steps, and half of the pool.
    pub fn start_search(&mut self) {
        self.own = STEPS_PER_SEARCH;
        self.reserved = self.pool / 2;
    }

    /// Takes one step, or gives `None` if the current search has to stop.
    #[must_use]
    pub fn spend(&mut self) -> Option<()> {
        if self.own > 0 {
            self.own -= 1;
        } else if self.pool > self.reserved {
            self.pool -= 1;
        } else {
            return None;
        }
        Some(())
    }
}
