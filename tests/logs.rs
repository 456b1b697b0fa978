//! Collects what is logged, for both test crates.

use std::sync::{Arc, Mutex};

/// What `body` logs at the level of a warning or above.
pub fn warnings(body: impl FnOnce()) -> String {
    logged(tracing::Level::WARN, body)
}

pub fn logged(level: tracing::Level, body: impl FnOnce()) -> String {
    struct Shared(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Shared {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let log = Arc::<Mutex<Vec<u8>>>::default();
    let writer = log.clone();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(level).with_writer(move || Shared(writer.clone()));
    // With a single subscriber, `tracing` lets a thread that has none decide for all of them.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(subscriber.finish(), body);
    String::from_utf8(log.lock().unwrap().clone()).unwrap()
}
