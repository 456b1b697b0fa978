//! A host that stops an initialize.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use stream_executor::{Error, Options};

use crate::support::{cpu, every_kind};

#[test]
fn an_initialize_may_be_cancelled_at_each_of_its_steps_and_keeps_no_memory() {
    let device = cpu();
    let (program, weights) = every_kind();
    for allowed in 0.. {
        let asked = Arc::new(AtomicUsize::new(0));
        let counter = asked.clone();
        let options =
            Options::default().cancel_when(move || counter.fetch_add(1, Relaxed) >= allowed);
        let outcome = program.initialize(&device.with_options(options), &weights);
        if asked.load(Relaxed) <= allowed {
            assert!(outcome.is_ok() && allowed > 3, "{allowed} steps");
            return;
        }
        assert!(matches!(outcome, Err(Error::Cancelled)), "{allowed} steps: {outcome:?}");
        assert_eq!(device.memory_stats().in_use, 0);
    }
}
