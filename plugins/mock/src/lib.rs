//! Test a host without hardware.
//!
//! [`MockPlatform`] is a whole platform that records every call and fails where it is told to. Its
//! memory and copies are real, and its work is done as soon as it is enqueued, unless it is
//! [deferred](MockPlatform::deferring_work). Its plans compute nothing, unless a test scripts their
//! results. Its collectives wait for every replica, and those that only move data do move it.
//!
//! ```
//! use stream_executor::{DType::F32, Error, ProgramBuilder, Registry, Tensors};
//! use stream_executor_mock::{CallKind, MockPlatform};
//!
//! let mock = MockPlatform::new();
//! mock.on_launch("softmax", |launch| launch.write("out", &[0.25f32, 0.75]));
//! let device = Registry::with(&mock)?.open("mock")?;
//!
//! let p = ProgramBuilder::new();
//! p.output("y", p.input("x", F32, [2]).softmax());
//! let mut model = p.build()?.initialize(&device, &Tensors::new())?;
//! let stream = device.stream()?;
//! let x = device.zeros(F32, 2)?;
//! let mut y = device.zeros(F32, 2)?;
//! model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)])?;
//! assert_eq!(y.to_vec::<f32>()?, [0.25, 0.75]);
//! assert_eq!(mock.count(CallKind::Launch), 1);
//!
//! mock.lose_devices();
//! let lost = model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]);
//! assert!(matches!(lost, Err(Error::DeviceFailure { .. })));
//! # Ok::<(), Error>(())
//! ```
//!
//! For expectations on single calls, [`mocks`] has a `mockall` mock of each of the SDK's traits.

mod library;
pub mod mocks;
mod platform;
mod queue;
mod script;

use std::ffi::CStr;
use std::sync::Arc;

pub use bytemuck::Pod;
pub use library::Launched;
pub use script::{Call, CallKind};
use script::{PlannedFault, Script};
/// The failures that a mock can be told to report.
pub use stream_executor_sdk::Error as Fault;
use stream_executor_sdk::{DeviceInfo, Kind, Plugin, Registrar, Result, export_plugin};

/// A scriptable platform. Clones share their script and their record of calls.
#[derive(Clone)]
pub struct MockPlatform {
    name: String,
    priority: i32,
    kinds: Vec<Kind>,
    devices: Vec<DeviceInfo>,
    defers_work: bool,
    script: Arc<Script>,
}

impl Default for MockPlatform {
    fn default() -> Self {
        Self::new()
    }
}

impl MockPlatform {
    /// The platform `mock`, with one device of 1 GiB and every built-in kind. `auto` never takes it.
    pub fn new() -> Self {
        let devices = vec![DeviceInfo::new("Mock device", "mock", 1 << 30)];
        Self {
            name: "mock".to_owned(),
            priority: -1,
            kinds: [Kind::STANDARD, &[Kind::COLLECTIVES]].concat(),
            devices,
            defers_work: false,
            script: Arc::default(),
        }
    }

    /// Stands in for another platform. `auto` takes it if `priority` is not negative.
    #[must_use]
    pub fn posing_as(self, name: &str, priority: i32) -> Self {
        Self { name: name.to_owned(), priority, ..self }
    }

    /// Provides only these kinds.
    #[must_use]
    pub fn with_kinds(self, kinds: impl IntoIterator<Item = Kind>) -> Self {
        Self { kinds: kinds.into_iter().collect(), ..self }
    }

    /// Has these devices. Each refuses to allocate more than its memory.
    #[must_use]
    pub fn with_devices(self, devices: impl IntoIterator<Item = DeviceInfo>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// Does a stream's work only when the host waits for it, or at [`Self::run_next`], so that a host
    /// which forgets to wait fails at every run. Asking whether an event is done does no work.
    ///
    /// A launch is then recorded, answered and failed when it runs. A failed stream skips the rest.
    #[must_use]
    pub fn deferring_work(self) -> Self {
        Self { defers_work: true, ..self }
    }

    /// Does the next piece of deferred work of one stream. Of the streams that can go on, it takes the
    /// one at `choice` modulo their number. Says whether there was one.
    pub fn run_next(&self, choice: usize) -> bool {
        let ready: Vec<_> = self.script.queues().iter().filter_map(|it| it.next_ready()).collect();
        if ready.is_empty() {
            return false;
        }
        // A failure stays with the stream.
        _ = ready[choice % ready.len()].reach();
        true
    }

    /// Has `respond` called at each launch of `op`, to look at its inputs and write its results.
    pub fn on_launch(&self, op: &str, respond: impl Fn(&mut Launched<'_>) + Send + Sync + 'static) {
        self.script.state.lock().responses.insert(op.to_owned(), Arc::new(respond));
    }

    /// Has `hook` called at each call, on the caller's thread, to delay it or to fail it.
    pub fn on_call(&self, hook: impl Fn(&Call) -> Result<()> + Send + Sync + 'static) {
        self.script.state.lock().hook = Some(Arc::new(hook));
    }

    /// Makes building a plan block while any collective is in flight, as it does in cuDNN 9.
    pub fn stall_plans_during_collectives(&self) {
        self.script.state.lock().plans_stall = true;
    }

    /// Fails the next call of this kind.
    pub fn fail_next(&self, kind: CallKind, fault: Fault) {
        self.fail_after(kind, 0, fault);
    }

    /// Lets `passes` calls of this kind succeed, and fails the one after them.
    pub fn fail_after(&self, kind: CallKind, passes: usize, fault: Fault) {
        self.script.state.lock().faults.push(PlannedFault { kind, passes, fault });
    }

    /// Fails every call from now on, as when a GPU falls off the bus. The host's errors then say
    /// `is_device_lost`.
    pub fn lose_devices(&self) {
        self.script.state.lock().is_lost = true;
    }

    /// The calls so far, those that failed among them.
    pub fn calls(&self) -> Vec<Call> {
        self.script.state.lock().calls.clone()
    }

    /// The calls since this was last asked, which are then forgotten.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.script.state.lock().calls)
    }

    /// How many of [`Self::calls`] are of this kind.
    pub fn count(&self, kind: CallKind) -> usize {
        self.script.state.lock().calls.iter().filter(|call| call.kind == kind).count()
    }

    /// The devices, allocations, streams, events, libraries and plans that have not been released.
    pub fn live_objects(&self) -> usize {
        self.script.state.lock().live
    }
}

impl Plugin for MockPlatform {
    const NAME: &'static CStr = c"mock";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        let script = &self.script;
        registrar.platform(
            &self.name,
            self.priority,
            platform::ScriptedPlatform {
                devices: self.devices.clone(),
                defers_work: self.defers_work,
                script: script.clone(),
            },
        );
        for kind in &self.kinds {
            registrar.factory(
                &self.name,
                kind,
                &self.name,
                library::ScriptedFactory { kind: kind.clone(), script: script.clone() },
            );
        }
        Ok(())
    }
}

impl std::fmt::Debug for MockPlatform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MockPlatform")
            .field("name", &self.name)
            .field("kinds", &self.kinds)
            .finish_non_exhaustive()
    }
}

/// What a host gets by loading or linking this library, where no test holds the script.
struct Unscripted;

impl Plugin for Unscripted {
    const NAME: &'static CStr = MockPlatform::NAME;

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        let mut mock = MockPlatform::new();
        if let Ok(list) = std::env::var("STREAM_EXECUTOR_MOCK_KINDS") {
            let names: std::collections::BTreeSet<_> =
                list.split([',', ' ']).filter(|name| !name.is_empty()).collect();
            mock = mock.with_kinds(names.into_iter().map(Kind::new));
        }
        // Nobody can read the record, so it would only grow.
        mock.script.state.lock().is_muted = true;
        mock.register(registrar)
    }
}

export_plugin!(Unscripted);
