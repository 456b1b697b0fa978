//! How much a device does at initialize to be fast afterwards.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::error::{Error, Result};
use super::pass::Pass;

/// What a [handle](crate::Device::with_options) to a device builds its plans and programs with.
///
/// ```
/// use stream_executor::{Options, Registry};
///
/// let device = Registry::discover()?.open("auto")?;
/// let device = device.with_options(Options::default().deterministic(true));
/// # Ok::<(), stream_executor::Error>(())
/// ```
#[derive(Clone)]
pub struct Options {
    pub(crate) tuning_budget: Duration,
    pub(crate) is_deterministic: bool,
    pub(crate) borrows_tuning: bool,
    pub(crate) allows_winograd: bool,
    skipped_passes: Vec<Pass>,
    pub(crate) replays: bool,
    progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    dump: Option<Arc<DumpSink>>,
}

type DumpSink = dyn Fn(&str) + Send + Sync;

/// How far a stage of initializing has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Words for people, as in `building plans`.
    pub stage: &'static str,
    /// The items that are done.
    pub done: usize,
    /// All of the stage's items.
    pub total: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tuning_budget: Duration::from_secs(30),
            is_deterministic: false,
            borrows_tuning: false,
            allows_winograd: true,
            skipped_passes: Vec::new(),
            replays: true,
            progress: None,
            is_cancelled: None,
            dump: None,
        }
    }
}

impl Options {
    /// After this long, 30 s by default, a program or a plan starts no more trials of algorithms.
    /// With none at all, it still takes the choices that are on disk.
    #[must_use]
    pub fn tuning_budget(self, tuning_budget: Duration) -> Self {
        Self { tuning_budget, ..self }
    }

    /// Tunes nothing, so that a program for a new shape is ready quickly. An op with no choice on
    /// disk takes that of the same op at a neighbouring shape, if this device has tuned one.
    #[must_use]
    pub fn borrow_tuning(self, borrows_tuning: bool) -> Self {
        Self { borrows_tuning, ..self }
    }

    /// Gives the same bits on every run with the same device and libraries: it takes the first
    /// algorithm that is reproducible, and never one chosen by timing.
    #[must_use]
    pub fn deterministic(self, is_deterministic: bool) -> Self {
        Self { is_deterministic, ..self }
    }

    /// Whether a convolution may use Winograd's method, or an FFT. It may by default.
    ///
    /// The method is faster, but a pixel that is NaN, infinite or far larger than its neighbours
    /// spoils results whose window does not hold it.
    #[must_use]
    pub fn winograd(self, allows_winograd: bool) -> Self {
        Self { allows_winograd, ..self }
    }

    /// Whether a `map` may be merged with the thunk before it. It may by default.
    #[must_use]
    pub fn fusion(mut self, fuses: bool) -> Self {
        self.skipped_passes.retain(|&pass| pass != Pass::Fusion);
        if fuses { self } else { self.skip_pass(Pass::Fusion) }
    }

    /// Leaves one of the compiler's passes out. All of them run by default.
    #[must_use]
    pub fn skip_pass(mut self, pass: Pass) -> Self {
        self.skipped_passes.push(pass);
        self
    }

    /// Has `sink` called with the text of a program's graph, before the passes and after each.
    /// The text is for people, and its form may change.
    #[must_use]
    pub fn dump_passes(self, sink: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { dump: Some(Arc::new(sink)), ..self }
    }

    /// Whether programs are replayed as graphs, where the platform has them. They are by default.
    #[must_use]
    pub fn graphs(self, replays: bool) -> Self {
        Self { replays, ..self }
    }

    /// Has `report` called, from any thread, as initializing goes on.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Has `is_cancelled` asked, from any thread, between the steps of initializing. Once it says
    /// yes, initializing ends with [`Error::Cancelled`]. A compile that has started is finished first.
    #[must_use]
    pub fn cancel_when(self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_cancelled: Some(Arc::new(is_cancelled)), ..self }
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        match &self.is_cancelled {
            Some(is_cancelled) if is_cancelled() => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }

    pub(crate) fn report(&self, stage: &'static str, done: usize, total: usize) {
        if let Some(report) = &self.progress {
            report(Progress { stage, done, total });
        }
    }

    pub(crate) fn runs(&self, pass: Pass) -> bool {
        !self.skipped_passes.contains(&pass)
    }

    /// `text` is only written out if the host has asked for dumps.
    pub(crate) fn dump(&self, text: fmt::Arguments<'_>) {
        if let Some(sink) = &self.dump {
            sink(&text.to_string());
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("tuning_budget", &self.tuning_budget)
            .field("deterministic", &self.is_deterministic)
            .field("borrow_tuning", &self.borrows_tuning)
            .field("winograd", &self.allows_winograd)
            .field("skipped_passes", &self.skipped_passes)
            .field("graphs", &self.replays)
            .finish_non_exhaustive()
    }
}
