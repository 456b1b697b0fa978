//! Sends a loaded plugin's `tracing` events to the host, whose subscriber it cannot see.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use stream_executor_abi as abi;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::ffi;

static LOADED: AtomicBool = AtomicBool::new(false);

/// Notes that this copy of the SDK is in a loaded library, with `tracing` statics of its own.
pub(super) fn note_loaded() {
    LOADED.store(true, Ordering::Relaxed);
}

pub(super) fn forward_to(host: &abi::Host) {
    if LOADED.load(Ordering::Relaxed)
        && let Some(enabled) = host.log_enabled
        && let Some(log) = host.log
    {
        // This fails only when an earlier registry has set up the same forwarding.
        _ = tracing::subscriber::set_global_default(Forwarder { enabled, log });
    }
}

struct Forwarder {
    enabled: unsafe extern "C" fn(i32) -> i32,
    log: unsafe extern "C" fn(i32, abi::Text),
}

fn level(metadata: &Metadata<'_>) -> i32 {
    match *metadata.level() {
        Level::ERROR => abi::LOG_ERROR,
        Level::WARN => abi::LOG_WARN,
        Level::INFO => abi::LOG_INFO,
        Level::DEBUG => abi::LOG_DEBUG,
        Level::TRACE => abi::LOG_TRACE,
    }
}

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The host may change its filter at any time.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the header lets a plugin keep this function.
        metadata.is_event() && unsafe { (self.enabled)(level(metadata)) } != 0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        // SAFETY: the C header lets a plugin keep this function, and the string outlives the call.
        unsafe { (self.log)(level(event.metadata()), ffi::c_string(&line).as_ptr()) }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
