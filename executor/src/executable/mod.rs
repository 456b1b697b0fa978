//! An initialized program. Executing it only enqueues.

mod bind;
mod bound;
mod constants;
mod initialize;
mod launch;
mod replay;
mod staging;
mod store;
mod summary;
mod variation;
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
use crate::program::{BufferSpec, Role};
use crate::runtime::buffer::{Spans, bindings, check_disjoint};
use crate::runtime::order::{Claim, Member, Resource, refuse_misuse};
use crate::{Buffer, Device, Error, Kind, Result, Stream};
use bind::BoundProgram;
use launch::{Command, Launch, Port};
pub(crate) use store::SharedConstants;
pub use store::Store;
use summary::Summary;
pub use summary::ThunkInfo;

/// A program with all its plans and memory, for one device.
///
/// Its executions run one after another, even on different streams. It may be dropped while they
/// are queued.
pub struct Executable {
    commands: Vec<Command>,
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
    /// It too is kept for its capacity.
    spans: Spans,
    summary: Summary,
    device: Device,
}

impl Executable {
    fn new(
        device: Device,
        bound: BoundProgram,
        owned: [Arc<Resource>; 2],
        summary: Summary,
    ) -> Self {
        let BoundProgram { commands, ports, state } = bound;
        let port_names = ports.iter().map(|port| port.spec.name.clone());
        let resources = state.values().map(|buffer| &buffer.block.resource).chain(&owned);
        let mut own_memory: Vec<_> = resources.map(|it| Arc::as_ptr(it).addr()).collect();
        own_memory.sort_unstable();
        // The last claim is that of the communicator.
        let claims = Vec::with_capacity(ports.len() + state.len() + owned.len() + 1);
        Self {
            commands,
            spans: Spans::with_capacity(ports.len()),
            port_named: port_names.zip(0..).collect(),
            ports,
            state,
            own_memory,
            owned,
            claims,
            summary,
            device,
        }
    }

    /// Enqueues one execution, with a buffer for each input and each output. A buffer that the
    /// program both reads and writes ([`Role::InOut`]) is given among the outputs.
    ///
    /// It builds no plan, allocates nothing, and blocks only if the stream's queue is full.
    /// Replicas may fill theirs while they wait for each other, so give each a thread of its own.
    /// One that fails here aborts its group, unless it is only given the wrong buffers.
    ///
    /// Each pending collective or host op holds an event. A stream starts with 8, and makes another
    /// only when the host is further ahead than it has been before.
    pub fn execute(
        &mut self,
        stream: &Stream,
        inputs: &[(&str, &Buffer)],
        outputs: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        self.with_bound(stream, inputs, outputs, |this| this.enqueue(stream))
    }

    /// Executes once, thunk by thunk and with no graph, and waits for that. Gives the time on the
    /// device's clock in which each thunk ran. The span of a thunk that is fused or removed is empty.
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

        let mut spans = Vec::new();
        let mut end = Duration::ZERO;
        for (thunk, event) in self.thunks().iter().zip(&events[1..]) {
            let start = end;
            if thunk.is_launched() {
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
        check_disjoint(bindings(inputs, outputs), &mut self.spans)?;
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
        let has_collectives = self.providers().any(|(kind, _)| *kind == Kind::COLLECTIVES);
        if has_collectives { self.device.member() } else { None }
    }

    fn bind<'a>(&mut self, given: impl Iterator<Item = (&'a str, &'a Buffer, bool)>) -> Result<()> {
        for (name, buffer, written) in given {
            let index = self.port_named.get(name).copied();
            let index = index.filter(|&index| self.ports[index].is_written() == written);
            let index = index.ok_or_else(|| self.misbound(name, "is not expected there"))?;
            let port = &mut self.ports[index];
            self.device.check_owns(buffer.device(), || quoted(name))?;
            buffer.check_holds(port.spec.dtype, port.len, || quoted(name))?;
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
            self.claims.push(if !written {
                buffer.claim_read()
            } else if self.ports[index].spec.role == Role::InOut {
                buffer.claim_update()
            } else {
                buffer.claim_write()
            });
        }
        if let Some(missing) = self.ports.iter().find(|port| port.bound.is_none()) {
            return Err(self.misbound(&missing.spec.name, "is missing"));
        }
        self.claims.extend(self.state.values().map(Buffer::claim_update));
        self.claims.extend(self.owned.iter().map(Claim::write));
        self.claims.extend(self.member().and_then(|_| self.device.claim_communicator()));
        Ok(())
    }

    fn unbind(&mut self) {
        self.claims.clear();
        self.ports.iter_mut().for_each(|port| port.bound = None);
    }

    fn enqueue(&mut self, stream: &Stream) -> Result<()> {
        let Self { commands, ports, claims, .. } = self;
        commands.iter_mut().try_for_each(|command| match command {
            Command::Launches { all, .. } => {
                // SAFETY: `bind` has checked and claimed every buffer, the plans and the arena.
                stream
                    .submit_with_fence(claims, |stream| unsafe { enqueue_all(all, stream, ports) })
            }
            Command::Host(thunk) => thunk.execute(stream, ports),
        })
    }

    /// Records the first of `events` at the start, and one more for each position after its thunk.
    fn enqueue_timed(&mut self, stream: &Stream, events: &[RawEvent]) -> Result<()> {
        // The device is held back, or it would wait for the host between short thunks. The hold has
        // a time limit, since the queue may fill up and block this thread.
        let (_held, released) = mpsc::channel::<()>();
        stream.call_host(move || _ = released.recv_timeout(Duration::from_millis(250)))?;
        let Self { commands, ports, claims, .. } = self;
        let record = |index: usize| stream.submit(&mut [], |stream| stream.record(&events[index]));
        // The first event follows the waits for other streams, which this submission makes.
        stream.submit(claims, |_| Ok(()))?;
        record(0)?;
        for command in commands {
            match command {
                Command::Launches { by_thunk, .. } => stream.submit(claims, |stream| {
                    for thunk in by_thunk.iter() {
                        // SAFETY: `bind` has checked and claimed every buffer, the plans and the
                        // arena.
                        unsafe { enqueue_all(&thunk.launches, stream, ports) }?;
                        stream.record(&events[thunk.position + 1])?;
                    }
                    Ok(())
                })?,
                Command::Host(thunk) => {
                    thunk.execute(stream, ports)?;
                    record(thunk.position + 1)?;
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn misbound(&self, name: &str, problem: &str) -> Error {
        let inputs = list(self.inputs().map(|spec| &spec.name));
        let outputs = list(self.outputs().map(|spec| &spec.name));
        let reason = format!("{problem}; the inputs are [{inputs}] and the outputs [{outputs}]");
        Error::argument(quoted(name), reason)
    }

    /// The buffers that [`Self::execute`] takes as inputs, in the program's order.
    pub fn inputs(&self) -> impl Iterator<Item = &BufferSpec> {
        self.ports.iter().filter(|port| !port.is_written()).map(|port| &port.spec)
    }

    /// The buffers that [`Self::execute`] takes as outputs, in the program's order. Those with
    /// the role [`Role::InOut`] are among them.
    pub fn outputs(&self) -> impl Iterator<Item = &BufferSpec> {
        self.ports.iter().filter(|port| port.is_written()).map(|port| &port.spec)
    }

    /// The input of this name.
    pub fn input(&self, name: &str) -> Result<&BufferSpec> {
        let port = self.port(name).filter(|port| !port.is_written());
        port.map(|port| &port.spec).ok_or_else(|| self.misbound(name, "is no input"))
    }

    /// The output of this name.
    pub fn output(&self, name: &str) -> Result<&BufferSpec> {
        let port = self.port(name).filter(|port| port.is_written());
        port.map(|port| &port.spec).ok_or_else(|| self.misbound(name, "is no output"))
    }

    fn port(&self, name: &str) -> Option<&Port> {
        self.port_named.get(name).map(|&index| &self.ports[index])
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
    // SAFETY: the caller has bound the ports, and keeps all that the launches name for this work.
    launches.iter().try_for_each(|launch| unsafe { launch.enqueue(stream, ports) })
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} thunks on {})", self.thunks().len(), self.device.name())
    }
}
