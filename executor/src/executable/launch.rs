//! What an execution enqueues, with the addresses that it still has to fill in.

use smallvec::SmallVec;
use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::{self as sdk, Direction, Operand};

use crate::plugin::{Entry, RawStream};
use crate::program::{BufferSpec, InitializedThunk, Role};
use crate::{Buffer, Result, Stream};

/// A buffer that each execution brings: an input, an output, or both.
pub(super) struct Port {
    pub spec: BufferSpec,
    /// The number of elements.
    pub len: usize,
    /// The host's buffer, during an execution.
    pub bound: Option<Buffer>,
}

impl Port {
    pub fn new(spec: &BufferSpec) -> Self {
        Self { spec: spec.clone(), len: spec.elements(), bound: None }
    }

    /// Whether the host gives it among the outputs.
    pub fn is_written(&self) -> bool {
        self.spec.role != Role::Input
    }
}

#[derive(Clone, Copy)]
pub(super) enum Address {
    Fixed(usize),
    InPort { port: usize, offset: usize },
}

#[derive(Clone)]
pub(super) enum Launch {
    /// A thunk's plan, or a graph.
    Plan { entry: Entry, arguments: Box<[Address]> },
    /// Between a port and its staging buffer.
    Copy { to: Address, from: Address, bytes: usize },
}

impl Launch {
    /// # Safety
    /// Every port that it names is bound, and all that it names stays valid and unused by other
    /// work until it is done.
    pub unsafe fn enqueue(&self, stream: &RawStream, ports: &[Port]) -> sdk::Result<()> {
        let resolve = |address: &Address| match *address {
            Address::Fixed(address) => address,
            Address::InPort { port, offset } => {
                ports[port].bound.as_ref().map_or(0, Buffer::address) + offset
            }
        };
        // SAFETY: the caller keeps the memory and the plan for this work. Validation keeps each view
        // inside its buffer, and clear of what the thunk writes.
        unsafe {
            match self {
                Self::Plan { entry, arguments } => {
                    stream.launch(*entry, arguments.iter().map(resolve))
                }
                Self::Copy { to, from, bytes } => {
                    stream.copy(Direction::OnDevice, resolve(to), resolve(from), *bytes)
                }
            }
        }
    }
}

/// A part of an execution.
pub(super) enum Command {
    /// Launches that are submitted as one.
    Launches {
        all: Vec<Launch>,
        /// The same work with no graph, for profiling.
        by_thunk: Vec<ThunkLaunches>,
    },
    /// A thunk of the host's own.
    Host(HostThunk),
}

/// The launches of the thunk at `position`.
pub(super) struct ThunkLaunches {
    pub position: usize,
    pub launches: Vec<Launch>,
}

/// Where a host's thunk gets one of its buffers.
pub(super) enum Source {
    Own(Buffer),
    Port(usize),
}

pub(super) struct HostThunk {
    pub position: usize,
    thunk: Box<dyn InitializedThunk>,
    reads: Vec<(String, Source)>,
    writes: Vec<(String, Source)>,
}

impl HostThunk {
    pub fn new(position: usize, thunk: Box<dyn InitializedThunk>) -> Self {
        Self { position, thunk, reads: Vec::new(), writes: Vec::new() }
    }

    pub fn add(&mut self, operand: &Operand, source: Source) {
        let list = if operand.is_written() { &mut self.writes } else { &mut self.reads };
        list.push((operand.name.clone(), source));
    }

    pub fn execute(&mut self, stream: &Stream, ports: &[Port]) -> Result<()> {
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
