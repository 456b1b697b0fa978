//! Turns running out of the host's memory into an error.
//!
//! Initializing makes many small allocations, here and in plugins, and the process would abort at
//! the one that fails. So a long loop makes a large fallible allocation now and then, and stops
//! while the small ones still succeed.

use crate::{Error, Result};

/// The steps of a loop from one check to the next. A shorter loop is never checked.
const INTERVAL: usize = 128;
/// What has to be free for the steps until the next check.
const MARGIN_BYTES: usize = 32 << 20;
/// What has to be free for each item, so that the tables with an entry for each can be made.
const BYTES_PER_ITEM: usize = 512;

/// The memory that has to stay free while a loop works through some items.
#[derive(Clone, Copy)]
pub(crate) struct Headroom {
    bytes: usize,
}

impl Headroom {
    pub fn new(items: usize) -> Self {
        Self { bytes: MARGIN_BYTES + items * BYTES_PER_ITEM }
    }

    /// Fails if this step of the loop is due for a check, and the memory is not free.
    pub fn check(self, step: usize) -> Result<()> {
        if !(step + 1).is_multiple_of(INTERVAL) {
            return Ok(());
        }
        let Self { bytes } = self;
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(bytes).map_err(|_| Error::OutOfHostMemory { bytes })?;
        // The memory is never touched, and an allocation that nothing uses may be optimized away.
        std::hint::black_box(room);
        Ok(())
    }
}
