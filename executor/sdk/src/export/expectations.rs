//! Carries a mock's unmet expectation past the C ABI, so that it fails the test.
//!
//! A mock reports one by panicking when it is dropped, and `release` has to catch that. The message
//! is kept for the host, which panics with it on its own side. Any other panic is only logged.

use std::cell::Cell;

use crate::{Error, Result};

thread_local! {
    static HAS_DROPPED_MOCK: Cell<bool> = const { Cell::new(false) };
    static UNMET: Cell<Option<String>> = const { Cell::new(None) };
}

/// A mock calls this when it is dropped, before it checks its expectations.
pub fn note_dropped_mock() {
    HAS_DROPPED_MOCK.set(true);
}

/// Drops `value`, and catches a panic. That is kept for the host if a mock was dropped meanwhile.
pub(super) fn drop_caught<T>(value: T) -> Result<()> {
    // A mock may hold objects of the host's, whose release comes here again.
    let outer = HAS_DROPPED_MOCK.replace(false);
    let dropped = Error::catch(|| {
        drop(value);
        Ok(())
    });
    if HAS_DROPPED_MOCK.replace(outer)
        && let Err(Error::Panicked(message)) = &dropped
    {
        // A thread that is ending has no test left to fail.
        _ = UNMET.try_with(|unmet| unmet.set(Some(message.clone())));
    }
    dropped
}

/// The expectation that the object which this thread has just released did not meet.
pub fn take_unmet() -> Option<String> {
    UNMET.try_with(Cell::take).ok().flatten()
}
