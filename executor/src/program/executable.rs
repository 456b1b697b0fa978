//! An initialized program. Executing it only enqueues.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;
use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::{Operand, quoted};

use super::{BufferSpec, InitializedThunk, Role};
use crate::buffer::{bindings, check_disjoint};
use crate::error::list;
use crate::order::{Claim, Member, Resource};
use crate::plugin::Entry;
use crate::{Buffer, DType, Device, Error, Kind, Result, Stream};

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
}

pub(super) struct Summary {
    pub thunks: Vec<ThunkInfo>,
    pub providers: Vec<(Kind, String)>,
    pub arena_bytes: usize,
}

/// An input or an output.
pub(super) struct Port {
    name: String,
    dtype: DType,
    len: usize,
    written: bool,
    /// The host's buffer, during an execution.
    bound: Option<Buffer>,
}

impl Port {
    pub fn new(spec: &BufferSpec) -> Self {
        let (name, written) = (spec.name.clone(), spec.role == Role::Output);
        Self { name, dtype: spec.dtype, len: spec.elements(), written, bound: None }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Address {
    Fixed(usize),
    InPort { port: usize, offset: usize },
}

pub(super) struct Launch {
    pub entry: Entry,
    pub arguments: Box<[Address]>,
}

pub(super) enum Step {
    /// Launches that are submitted as one.
    Launches(Vec<Launch>),
    Host(HostStep),
}

/// Where a host's thunk gets one of its buffers.
pub(super) enum Source {
    Own(Buffer),
    Port(usize),
}

pub(super) struct HostStep {
    thunk: Box<dyn InitializedThunk>,
    reads: Vec<(String, Source)>,
    writes: Vec<(String, Source)>,
}

impl HostStep {
    pub fn new(thunk: Box<dyn InitializedThunk>) -> Self {
        Self { thunk, reads: Vec::new(), writes: Vec::new() }
    }

    pub fn add(&mut self, operand: &Operand, source: Source) {
        let list = if operand.is_written() { &mut self.writes } else { &mut self.reads };
        list.push((operand.name.clone(), source));
    }

    fn execute(&mut self, stream: &Stream, ports: &[Port]) -> Result<()> {
        type List<'a, B> = SmallVec<[(&'a str, B); MAX_ARGUMENTS]>;
        fn resolve<'a>(list: &'a [(String, Source)], ports: &'a [Port]) -> List<'a, &'a Buffer> {
            let resolved = list.iter().filter_map(|(name, source)| match source {
                Source::Own(buffer) => Some((name.as_str(), buffer)),
                Source::Port(port) => Some((name, ports[*port].bound.as_ref()?)),
            });
            resolved.collect()
        }
        // The thunk gets handles of its own, so it cannot swap out the ones that launches rely on.
        let mut handles: List<'_, Buffer> = resolve(&self.writes, ports)
            .into_iter()
            .map(|(name, buffer)| (name, buffer.alias()))
            .collect();
        let mut writes: List<'_, _> =
            handles.iter_mut().map(|(name, buffer)| (*name, buffer)).collect();
        self.thunk.execute(stream, &resolve(&self.reads, ports), &mut writes)
    }
}

impl Executable {
    pub(super) fn new(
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
        self.device.check_owns(stream.device(), || "the stream".to_owned())?;
        check_disjoint(bindings(inputs, outputs))?;
        // A host's thunk may have panicked out of the last execution.
        self.unbind();
        let outcome = self.bind(bindings(inputs, outputs)).and_then(|()| {
            self.enqueue(stream).map_err(|error| match self.member() {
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
        self.claims.extend(self.member().and_then(|_| self.device.claim_seat()));
        Ok(())
    }

    fn unbind(&mut self) {
        self.claims.clear();
        self.ports.iter_mut().for_each(|port| port.bound = None);
    }

    fn enqueue(&mut self, stream: &Stream) -> Result<()> {
        let ports = &self.ports;
        let resolve = |address: &Address| match *address {
            Address::Fixed(address) => address,
            Address::InPort { port, offset } => {
                ports[port].bound.as_ref().map_or(0, Buffer::address) + offset
            }
        };
        self.steps.iter_mut().try_for_each(|step| match step {
            Step::Launches(launches) => stream.submit_marked(&mut self.claims, |stream| {
                // SAFETY: validation keeps each view inside its buffer and clear of what the thunk
                // writes. `bind` has checked and claimed every buffer, the plans and the arena.
                launches.iter().try_for_each(|launch| unsafe {
                    stream.launch(launch.entry, launch.arguments.iter().map(resolve))
                })
            }),
            Step::Host(step) => step.execute(stream, ports),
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

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} thunks on {})", self.thunks().len(), self.device.name())
    }
}
