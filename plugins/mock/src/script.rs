//! What a mock has been asked, and how it has been told to answer.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use stream_executor_sdk::{Error, Result};

use crate::Launched;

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

#[derive(Default)]
pub(crate) struct Script {
    pub state: Mutex<State>,
    landed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub calls: Vec<Call>,
    pub is_muted: bool,
    /// Each with the number of calls of its kind that still pass.
    pub faults: Vec<(CallKind, usize, Error)>,
    pub is_lost: bool,
    pub responses: HashMap<String, Response>,
    pub hook: Option<Hook>,
    pub live: usize,
    pub plans_stall: bool,
    collectives_in_flight: usize,
}

impl Script {
    /// Records a call, and says whether it fails.
    pub fn call(&self, kind: CallKind, subject: &str, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_muted {
            state.calls.push(Call { kind, subject: subject.to_owned(), bytes });
        }
        if state.is_lost {
            return Err(Error::Failed("the mock's devices are lost".to_owned()));
        }
        let due = state.faults.iter().position(|fault| (fault.0, fault.1) == (kind, 0));
        let fault = due.map(|index| state.faults.remove(index).2);
        for later in state.faults.iter_mut().filter(|fault| fault.0 == kind) {
            later.1 = later.1.saturating_sub(1);
        }
        fault.map_or(Ok(()), Err)?;
        let Some(hook) = state.hook.clone() else { return Ok(()) };
        drop(state);
        hook(&Call { kind, subject: subject.to_owned(), bytes })
    }

    pub fn start_collective(&self) -> Flight<'_> {
        self.state.lock().collectives_in_flight += 1;
        Flight(self)
    }

    pub fn wait_to_plan(&self) {
        let stalls = |state: &mut State| state.plans_stall && state.collectives_in_flight > 0;
        self.landed.wait_while(&mut self.state.lock(), stalls);
    }

    /// A call that makes an object.
    pub fn create(self: &Arc<Self>, kind: CallKind, subject: &str, bytes: usize) -> Result<Live> {
        self.call(kind, subject, bytes)?;
        self.state.lock().live += 1;
        Ok(Live(self.clone()))
    }
}

/// Counts as a collective in flight until it is dropped.
pub(crate) struct Flight<'a>(&'a Script);

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.state.lock().collectives_in_flight -= 1;
        self.0.landed.notify_all();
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
