//! An initialized program. Executing it only enqueues.

mod bind;
mod headroom;
mod initialize;
mod lanes;
mod launch;
mod replay;
mod store;
mod verify;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use indexmap::IndexMap;
use stream_executor_sdk::{ALIGNMENT, quoted};

use crate::base::error::list;
use crate::plugin::{RawEvent, RawStream};
use crate::runtime::buffer::{bindings, check_disjoint};
use crate::runtime::order::{Claim, Member, Resource, refuse_misuse};
use crate::{Buffer, Device, Error, Kind, Result, Stream};
use launch::{Launch, Port, Step};
pub use store::Store;

/// A program with all its plans and memory, for one device.
///
/// Its executions run one after another, even on different streams. It may be dropped while they
/// are queued.
pub struct Executable {
    steps: Vec<Step>,
    ports: Vec<Port>,
    port_named: HashMap<String, usize>,
    state: IndexMap<String, Buffer>,
    /// The addresses of the state's resources and the arena's, sorted. A host can get handles to
    /// those, but binding one would let a thunk's operands overlap.
    own_memory: Vec<usize>,
    /// The plans with their constants, and the arena.
    owned: [Arc<Resource>; 2],
    /// Empty between executions. It is kept for its capacity.
    claims: Vec<Claim>,
    summary: Summary,
    device: Device,
}

/// How one thunk is computed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ThunkInfo {
    /// The name that the program gave it.
    pub name: Option<String>,
    /// Its op.
    pub op: String,
    /// The provider that built its plan, or `host`.
    pub provider: String,
    /// The provider's name for the way it is computed.
    pub algorithm: String,
    /// The scratch memory that it needs, staged copies included.
    pub workspace_bytes: usize,
    /// The position of the later thunk whose plan does its work too.
    pub fused_into: Option<usize>,
    /// Whether it is replayed as part of a graph.
    pub is_in_graph: bool,
}

struct Summary {
    pub thunks: Vec<ThunkInfo>,
    pub providers: Vec<(Kind, String)>,
    pub arena_bytes: usize,
}

impl Executable {
    fn new(
        device: Device,
        steps: Vec<Step>,
        ports: Vec<Port>,
        state: Vec<(String, Buffer)>,
        owned: [Arc<Resource>; 2],
        summary: Summary,
    ) -> Self {
        let port_named = ports.iter().enumerate().map(|(i, port)| (port.name.clone(), i)).collect();
        let claims = Vec::with_capacity(ports.len() + state.len() + owned.len() + 1);
        let resources = state.iter().map(|(_, buffer)| &buffer.block.resource).chain(&owned);
        let mut own_memory: Vec<_> =
            resources.map(|resource| Arc::as_ptr(resource).addr()).collect();
        own_memory.sort_unstable();
        Self {
            steps,
            ports,
            port_named,
            state: state.into_iter().collect(),
            own_memory,
            owned,
            claims,
            summary,
            device,
        }
    }

    /// Enqueues one execution, with a buffer for each input and each output.
    ///
    /// It builds no plan, allocates nothing, and blocks only if the stream's queue is full.
    /// Replicas may fill theirs while they wait for each other, so give each a thread of its own.
    /// One that fails here aborts its group, unless it is only given the wrong buffers.
    pub fn execute(
        &mut self,
        stream: &Stream,
        inputs: &[(&str, &Buffer)],
        outputs: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        self.with_bound(stream, inputs, outputs, |this| this.enqueue(stream))
    }

    /// Executes once, thunk by thunk and with no graph, and waits for that. Gives the time on the
    /// device's clock in which each thunk ran. That of one that is fused into another is empty.
    pub fn profile(
        &mut self,
        stream: &Stream,
        inputs: &[(&str, &Buffer)],
        outputs: &mut [(&str, &mut Buffer)],
    ) -> Result<Vec<Range<Duration>>> {
        refuse_misuse()?;
        let device = self.device.open.clone();
        let events = (0..=self.thunks().len()).map(|_| device.raw.create_event(true));
        let events = events.collect::<Result<Vec<_>, _>>().map_err(|error| device.error(error))?;
        let enqueued =
            self.with_bound(stream, inputs, outputs, |this| this.enqueue_timed(stream, &events));
        enqueued.and(stream.synchronize())?;

        let (mut spans, mut end) = (Vec::new(), Duration::ZERO);
        for (thunk, event) in self.thunks().iter().zip(&events[1..]) {
            let start = end;
            if thunk.fused_into.is_none() {
                end = event.elapsed_since(&events[0]).map_err(|error| device.error(error))?;
            }
            spans.push(start..end);
        }
        Ok(spans)
    }

    fn with_bound(
        &mut self,
        stream: &Stream,
        inputs: &[(&str, &Buffer)],
        outputs: &mut [(&str, &mut Buffer)],
        enqueue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.device.check_owns(stream.device(), || "the stream".to_owned())?;
        refuse_misuse()?;
        check_disjoint(bindings(inputs, outputs))?;
        // A host's thunk may have panicked out of the last execution.
        self.unbind();
        let outcome = self.bind(bindings(inputs, outputs)).and_then(|()| {
            enqueue(self).map_err(|error| match self.member() {
                Some(member) => member.abort(error),
                None => error,
            })
        });
        self.unbind();
        outcome
    }

    /// Its place in a group, if it has collectives.
    fn member(&self) -> Option<&Arc<Member>> {
        self.device
            .member()
            .filter(|_| self.providers().any(|(kind, _)| *kind == Kind::COLLECTIVES))
    }

    fn bind<'a>(&mut self, given: impl Iterator<Item = (&'a str, &'a Buffer, bool)>) -> Result<()> {
        for (name, buffer, written) in given {
            let index = self.port_named.get(name).filter(|&&i| self.ports[i].written == written);
            let index = *index.ok_or_else(|| self.misbound(name, "is not expected there"))?;
            let port = &mut self.ports[index];
            self.device.check_owns(buffer.device(), || quoted(name))?;
            buffer.check_holds(port.dtype, port.len, || quoted(name))?;
            if !buffer.address().is_multiple_of(ALIGNMENT) {
                let reason =
                    format!("is not aligned to {ALIGNMENT} bytes; copy it to a new buffer");
                return Err(Error::argument(quoted(name), reason));
            }
            if port.bound.replace(buffer.alias()).is_some() {
                return Err(self.misbound(name, "is given twice"));
            }
            if self.own_memory.binary_search(&Arc::as_ptr(&buffer.block.resource).addr()).is_ok() {
                return Err(Error::argument(
                    quoted(name),
                    "is the program's own memory; copy it first",
                ));
            }
            self.claims.push(if written { buffer.claim_write() } else { buffer.claim_read() });
        }
        if let Some(missing) = self.ports.iter().find(|port| port.bound.is_none()) {
            return Err(self.misbound(&missing.name, "is missing"));
        }
        self.claims.extend(self.state.values().map(|state| Claim::update(&state.block.resource)));
        self.claims.extend(self.owned.iter().map(Claim::write));
        self.claims.extend(self.member().and_then(|_| self.device.claim_communicator()));
        Ok(())
    }

    fn unbind(&mut self) {
        self.claims.clear();
        self.ports.iter_mut().for_each(|port| port.bound = None);
    }

    fn enqueue(&mut self, stream: &Stream) -> Result<()> {
        let Self { steps, ports, claims, .. } = self;
        steps.iter_mut().try_for_each(|step| match step {
            Step::Launches { all, .. } => {
                // SAFETY: `bind` has checked and claimed every buffer, the plans and the arena.
                stream.submit_marked(claims, |stream| unsafe { enqueue_all(all, stream, ports) })
            }
            Step::Host(_, step) => step.execute(stream, ports),
        })
    }

    /// Records the first of `events` at the start, and one more for each position after its thunk.
    fn enqueue_timed(&mut self, stream: &Stream, events: &[RawEvent]) -> Result<()> {
        // The device is held back, or it would wait for the host between short thunks. That cannot
        // last, since the queue may fill up.
        let (_held, released) = mpsc::channel::<()>();
        stream.call_host(move || _ = released.recv_timeout(Duration::from_millis(250)))?;
        let Self { steps, ports, claims, .. } = self;
        let record = |index: usize| stream.submit(&mut [], |stream| stream.record(&events[index]));
        stream.submit(claims, |_| Ok(())).and_then(|()| record(0))?;
        steps.iter_mut().try_for_each(|step| match step {
            Step::Launches { each, .. } => stream.submit(claims, |stream| {
                each.iter().try_for_each(|(position, launches)| {
                    // SAFETY: as in `enqueue`.
                    unsafe { enqueue_all(launches, stream, ports) }?;
                    stream.record(&events[position + 1])
                })
            }),
            Step::Host(position, step) => {
                step.execute(stream, ports).and_then(|()| record(*position + 1))
            }
        })
    }

    #[cold]
    fn misbound(&self, name: &str, problem: &str) -> Error {
        let names =
            |written| list(self.ports.iter().filter(|p| p.written == written).map(|p| &p.name));
        let ports = format!("the inputs are [{}] and the outputs [{}]", names(false), names(true));
        Error::argument(quoted(name), format!("{problem}; {ports}"))
    }

    /// A handle to a state buffer, through which the host can read, write or zero it.
    pub fn state(&self, name: &str) -> Result<Buffer> {
        self.state.get(name).map(Buffer::alias).ok_or_else(|| {
            let known = list(self.state.keys());
            Error::argument(quoted(name), format!("is no state buffer; the program has [{known}]"))
        })
    }

    /// The device that it was initialized on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How each thunk is computed.
    pub fn thunks(&self) -> &[ThunkInfo] {
        &self.summary.thunks
    }

    /// The provider of each kind that the program needs.
    pub fn providers(&self) -> impl Iterator<Item = (&Kind, &str)> {
        self.summary.providers.iter().map(|(kind, provider)| (kind, provider.as_str()))
    }

    /// The size of the memory that temporaries and workspaces share.
    pub fn arena_bytes(&self) -> usize {
        self.summary.arena_bytes
    }
}

/// # Safety
/// As for [`Launch::enqueue`].
unsafe fn enqueue_all(
    launches: &[Launch],
    stream: &RawStream,
    ports: &[Port],
) -> stream_executor_sdk::Result<()> {
    // SAFETY: the caller's promise.
    launches.iter().try_for_each(|launch| unsafe { launch.enqueue(stream, ports) })
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} thunks on {})", self.thunks().len(), self.device.name())
    }
}
