//! Notices a `fork`. The child has none of the threads or driver state that devices rely on, and any
//! lock may be held by a thread that it lacks. So there each call fails, and each drop only leaks.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a copy of one that had already used a platform.
pub(crate) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

pub(crate) fn watch_for_fork() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores a flag. The C library forgets it if this code is unloaded.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}
