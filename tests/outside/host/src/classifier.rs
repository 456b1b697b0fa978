//! What this host does when a device fails it: a smaller batch, or a spare device.

use stream_executor::{Device, Error, Registry, Result};

use crate::session::{Sample, Scores, Session};

pub const LARGEST_BATCH: usize = 4096;

/// It is given its registry, so that a test can give it one of mocks.
pub struct Classifier<'a> {
    registry: &'a Registry,
    spares: &'a [&'a str],
    session: Session,
}

impl<'a> Classifier<'a> {
    /// Starts on `backend`. Whenever its device is lost, it moves to the next of `spares`.
    pub fn new(registry: &'a Registry, backend: &str, spares: &'a [&'a str]) -> Result<Self> {
        Ok(Self { registry, spares, session: largest_session(&registry.open(backend)?)? })
    }

    pub fn device(&self) -> &Device {
        self.session.device()
    }

    pub fn classify(&mut self, samples: &[Sample]) -> Result<Vec<Scores>> {
        loop {
            match (self.session.classify(samples), self.spares) {
                // The code is the same for a vendor's error, and for a stream that failed earlier.
                (Err(error), [spare, rest @ ..]) if error.code() == "device-failure" => {
                    self.spares = rest;
                    self.session = largest_session(&self.registry.open(spare)?)?;
                }
                (outcome, _) => return outcome,
            }
        }
    }
}

/// Halves the batch until it fits. Running out of memory leaves a device usable.
fn largest_session(device: &Device) -> Result<Session> {
    let mut batch = LARGEST_BATCH;
    loop {
        match Session::new(device, batch) {
            Err(Error::OutOfMemory { .. }) if batch > 1 => batch /= 2,
            outcome => return outcome,
        }
    }
}
