//! What a mock has been asked, and how it has been told to answer.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};
use stream_executor_sdk::{Error, Result};

use crate::Launched;
use crate::queue::Queue;

/// What a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after the SDK's method")]
pub enum CallKind {
    ListDevices,
    OpenDevice,
    Allocate,
    Free,
    CreateStream,
    CreateEvent,
    Copy,
    Zero,
    Launch,
    CallHost,
    Record,
    Wait,
    /// The host waits for a stream or for an event.
    Synchronize,
    Query,
    Probe,
    OpenLibrary,
    Plan,
    CreateGroup,
    Join,
    AbortGroup,
}

/// One call into the mock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What it asks for.
    pub kind: CallKind,
    /// The op of a plan or a launch, or the kind of a library. Otherwise it is empty.
    pub subject: String,
    /// The size of an allocation, a copy or a fill. Otherwise it is 0.
    pub bytes: usize,
}

pub(crate) type Response = Arc<dyn Fn(&mut Launched<'_>) + Send + Sync>;

pub(crate) type Hook = Arc<dyn Fn(&Call) -> Result<()> + Send + Sync>;

pub(crate) struct PlannedFault {
    pub kind: CallKind,
    /// The number of calls of this kind that still succeed.
    pub passes: usize,
    pub fault: Error,
}

#[derive(Default)]
pub(crate) struct Script {
    pub state: Mutex<State>,
    collective_ended: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub calls: Vec<Call>,
    pub is_muted: bool,
    pub faults: Vec<PlannedFault>,
    pub is_lost: bool,
    pub responses: HashMap<String, Response>,
    pub hook: Option<Hook>,
    pub live: usize,
    pub plans_stall: bool,
    collectives_in_flight: usize,
    /// Those of the streams that defer their work.
    queues: Vec<Weak<Queue>>,
}

impl Script {
    /// Records a call, and says whether it fails.
    pub fn call(&self, kind: CallKind, subject: &str, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_muted {
            state.calls.push(Call { kind, subject: subject.to_owned(), bytes });
        }
        if state.is_lost {
            return Err(Error::DeviceLost("the mock's devices are lost".to_owned()));
        }
        let mut due = None;
        state.faults.retain_mut(|planned| {
            if planned.kind != kind {
                return true;
            }
            if planned.passes == 0 && due.is_none() {
                due = Some(planned.fault.clone());
                return false;
            }
            planned.passes = planned.passes.saturating_sub(1);
            true
        });
        if let Some(fault) = due {
            return Err(fault);
        }
        let Some(hook) = state.hook.clone() else { return Ok(()) };
        drop(state);
        hook(&Call { kind, subject: subject.to_owned(), bytes })
    }

    pub fn start_collective(&self) -> RunningCollective<'_> {
        self.state.lock().collectives_in_flight += 1;
        RunningCollective(self)
    }

    pub fn wait_to_plan(&self) {
        let stalls = |state: &mut State| state.plans_stall && state.collectives_in_flight > 0;
        self.collective_ended.wait_while(&mut self.state.lock(), stalls);
    }

    pub fn create_queue(&self) -> Arc<Queue> {
        let queue = Arc::default();
        let queues = &mut self.state.lock().queues;
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        queue
    }

    pub fn queues(&self) -> Vec<Arc<Queue>> {
        self.state.lock().queues.iter().filter_map(Weak::upgrade).collect()
    }

    /// A call that makes an object.
    pub fn create(self: &Arc<Self>, kind: CallKind, subject: &str, bytes: usize) -> Result<Live> {
        self.call(kind, subject, bytes)?;
        self.state.lock().live += 1;
        Ok(Live(self.clone()))
    }
}

/// Counts as a collective in flight until it is dropped.
pub(crate) struct RunningCollective<'a>(&'a Script);

impl Drop for RunningCollective<'_> {
    fn drop(&mut self) {
        self.0.state.lock().collectives_in_flight -= 1;
        self.0.collective_ended.notify_all();
    }
}

/// Counts as a live object until it is dropped.
pub(crate) struct Live(Arc<Script>);

impl Drop for Live {
    fn drop(&mut self) {
        self.0.state.lock().live -= 1;
    }
}

impl std::ops::Deref for Live {
    type Target = Arc<Script>;

    fn deref(&self) -> &Arc<Script> {
        &self.0
    }
}
