//! Gives each planned thunk its addresses, and groups the thunks into the commands of an execution.

use std::ptr;

use indexmap::IndexMap;

use super::Store;
use super::bound::{BoundThunk, BoundView, Effects};
use super::constants::{Constants, Form};
use super::launch::{Address, Command, HostThunk, Launch, Port, Source, ThunkLaunches};
use super::replay::Replayer;
use super::variation::Variation;
use crate::base::headroom::Headroom;
use crate::compiler::buffer_assignment::BufferAssignment;
use crate::compiler::schedule::Footprint;
use crate::compiler::{Compiled, LoweredThunk, PlannedThunk};
use crate::planning::lowered::Argument;
use crate::program::Role;
use crate::program::thunk::AnyThunk;
use crate::runtime::allocator::Block;
use crate::{Buffer, Device, Program, Result};

/// What an execution enqueues, and the memory that it is bound to.
pub(super) struct BoundProgram {
    pub commands: Vec<Command>,
    pub ports: Vec<Port>,
    pub state: IndexMap<String, Buffer>,
}

/// Where the thunks find a buffer.
enum Location {
    /// In the host's buffer for the port with this index.
    Port(usize),
    /// In the arena, until the thunk with the index `live_until` has run.
    Arena {
        offset: usize,
        live_until: usize,
    },
    State(Block),
    /// Among the [`Constants`], if any thunk names it.
    Constant,
}

/// The thunks up to one of the host's own, or up to the end.
#[derive(Default)]
struct Segment<'a> {
    thunks: Vec<BoundThunk<'a>>,
    host: Option<HostThunk>,
}

pub(super) struct Binder<'a> {
    compiled: &'a Compiled<'a>,
    assignment: &'a BufferAssignment,
    constants: &'a Constants<'a>,
    arena: &'a Block,
    device: Device,
    /// The location of each buffer.
    locations: Vec<Location>,
    ports: Vec<Port>,
    state: IndexMap<String, Buffer>,
    /// The copies from ports into their staging buffers, which start an execution.
    copies_in: Vec<Launch>,
    /// The copies from staging buffers to their ports, which end it.
    copies_out: Vec<Launch>,
}

impl<'a> Binder<'a> {
    /// Finds the location of every buffer, and takes the state from `store`.
    pub fn new(
        compiled: &'a Compiled<'a>,
        assignment: &'a BufferAssignment,
        constants: &'a Constants<'a>,
        arena: &'a Block,
        store: &mut Store<'_>,
    ) -> Result<Self> {
        let mut binder = Self {
            compiled,
            assignment,
            constants,
            arena,
            device: store.device.clone(),
            locations: Vec::new(),
            ports: Vec::new(),
            state: IndexMap::new(),
            copies_in: Vec::new(),
            copies_out: Vec::new(),
        };
        let headroom = Headroom::new(compiled.buffers.specs.len());
        for buffer in 0..compiled.buffers.specs.len() {
            headroom.check(buffer)?;
            let location = binder.locate(buffer, store)?;
            binder.locations.push(location);
        }
        Ok(binder)
    }

    fn locate(&mut self, buffer: usize, store: &mut Store<'_>) -> Result<Location> {
        let spec = &self.compiled.buffers.specs[buffer];
        let slot = self.assignment.buffers[buffer];
        let in_arena =
            slot.map(|slot| Location::Arena { offset: slot.offset, live_until: slot.live_until });
        Ok(match spec.role {
            Role::Input | Role::Output | Role::InOut => {
                let port = self.ports.len();
                self.ports.push(Port::new(spec));
                if let Some(slot) = slot {
                    self.add_staging_copies(port, slot.offset);
                }
                in_arena.unwrap_or(Location::Port(port))
            }
            Role::State => {
                let state = store.state(spec)?;
                let location = Location::State(state.block.clone());
                self.state.insert(spec.name.clone(), state);
                location
            }
            // A temporary that an execution uses is in the arena, unless it has been folded.
            Role::Constant | Role::Temp => in_arena.unwrap_or(Location::Constant),
        })
    }

    /// Adds the copies between a port and its staging buffer at `offset` in the arena.
    fn add_staging_copies(&mut self, port: usize, offset: usize) {
        let spec = &self.ports[port].spec;
        let bytes = spec.bytes();
        let staging = Address::Fixed(self.arena.address + offset);
        let given = Address::InPort { port, offset: 0 };
        if spec.role != Role::Output {
            self.copies_in.push(Launch::Copy { to: staging, from: given, bytes });
        }
        if spec.role != Role::Input {
            self.copies_out.push(Launch::Copy { to: given, from: staging, bytes });
        }
    }

    /// Binds every thunk, with graphs wherever `replayer` makes them.
    pub fn bind_all(self, program: &Program, replayer: &mut Replayer<'_>) -> Result<BoundProgram> {
        let headroom = Headroom::new(self.compiled.thunks.len());
        let mut commands = Vec::new();
        for Segment { thunks, host } in self.segments(program)? {
            if !thunks.is_empty() {
                let all = replayer.launches(&thunks, headroom)?;
                let by_thunk = thunks.into_iter().map(|thunk| ThunkLaunches {
                    position: thunk.position,
                    launches: thunk.launches,
                });
                commands.push(Command::Launches { all, by_thunk: by_thunk.collect() });
            }
            commands.extend(host.map(Command::Host));
        }
        Ok(BoundProgram { commands, ports: self.ports, state: self.state })
    }

    fn segments(&self, program: &Program) -> Result<Vec<Segment<'a>>> {
        let thunks = &self.compiled.thunks;
        let headroom = Headroom::new(thunks.len());
        let mut segments = Vec::new();
        let mut open = Segment::default();
        open.thunks.extend(copies(&self.copies_in, thunks.first()));
        for (index, planned) in thunks.iter().enumerate() {
            headroom.check(index)?;
            let thunk = &planned.thunk;
            if let Some(host) = &thunk.node.host {
                let bound = self.bind_host(thunk, &**host);
                let bound = bound.map_err(|it| it.in_thunk(&program.place(thunk.position())))?;
                open.host = Some(bound);
                segments.push(std::mem::take(&mut open));
            } else {
                open.thunks.push(self.bind(index, planned));
            }
        }
        open.thunks.extend(copies(&self.copies_out, thunks.last()));
        segments.push(open);
        Ok(segments)
    }

    /// `index` is the thunk's place among those that an execution runs.
    fn bind(&self, index: usize, PlannedThunk { thunk, op }: &'a PlannedThunk) -> BoundThunk<'a> {
        let node = &thunk.node;
        let scratch = self.arena.address + self.assignment.scratch_offsets[index];
        let is_capturable = op.is_capturable();
        let mut views = Vec::new();
        let mut addresses = Vec::new();
        for (operand, buffer) in node.operands() {
            let start = operand.byte_range().start;
            let mut in_memory = |base: usize, state: Option<&Block>, live_until| {
                let address = base + start;
                if is_capturable && !operand.is_empty() {
                    let state = state.map(|block| block.resource.clone());
                    views.push(BoundView { operand, buffer, address, state, live_until });
                }
                Address::Fixed(address)
            };
            addresses.push(match self.locations[buffer] {
                Location::Port(port) => Address::InPort { port, offset: start },
                Location::Arena { offset, live_until } => {
                    in_memory(self.arena.address + offset, None, live_until)
                }
                Location::State(ref block) => in_memory(block.address, Some(block), usize::MAX),
                Location::Constant => {
                    let block = self.constants.block(Form::read_by(op, operand, buffer));
                    // A prepared form holds only the view.
                    let is_prepared = op.preparation(operand.index).is_some();
                    Address::Fixed(block.address + if is_prepared { 0 } else { start })
                }
            });
        }

        let address = |argument: &Argument| match *argument {
            Argument::Operand(index) => addresses[index],
            Argument::Scratch(offset) => Address::Fixed(scratch + offset),
        };
        let launches = op.calls.iter().map(|call| Launch::Plan {
            entry: call.plan.execute,
            arguments: call.arguments.iter().map(address).collect(),
        });
        let mut bound = BoundThunk::outside_graphs(thunk.position(), launches.collect());
        let is_fixed = addresses.iter().all(|address| matches!(address, Address::Fixed(_)));
        if is_fixed && is_capturable {
            let effects = Effects {
                index,
                views,
                scratch: scratch..scratch + op.scratch_bytes,
                variation: Variation::of(&node.descriptor, op),
            };
            bound.footprint = Some(footprint(&effects, ptr::from_ref(&**op).addr()));
            bound.effects = effects;
        }
        bound
    }

    fn bind_host(&self, thunk: &LoweredThunk, host: &dyn AnyThunk) -> Result<HostThunk> {
        let node = &thunk.node;
        let initialized = host.initialize_any(&self.device, &node.descriptor)?;
        let mut bound = HostThunk::new(thunk.position(), initialized);
        for (operand, buffer) in node.operands() {
            let spec = &self.compiled.buffers.specs[buffer];
            let own = |block| {
                Source::Own(Buffer::within(block, spec.dtype, spec.elements(), &self.device))
            };
            let source = match self.locations[buffer] {
                Location::Port(port) => Source::Port(port),
                Location::Arena { offset, .. } => own(self.arena.at(offset)),
                Location::State(ref block) => own(block.clone()),
                Location::Constant => own(self.constants.block(Form::whole(buffer)).clone()),
            };
            bound.add(operand, source);
        }
        Ok(bound)
    }
}

/// The staging copies, if there are any. A trace counts them toward their neighbour `beside`.
fn copies<'a>(launches: &[Launch], beside: Option<&PlannedThunk>) -> Option<BoundThunk<'a>> {
    if launches.is_empty() {
        return None;
    }
    let position = beside?.thunk.position();
    Some(BoundThunk::outside_graphs(position, launches.to_vec()))
}

/// The memory that a thunk with `effects` touches. `plan` is the address of its lowered op.
fn footprint(effects: &Effects<'_>, plan: usize) -> Footprint {
    // The launches of one plan may not overlap, as if each wrote to the plan itself.
    let writes = vec![effects.scratch.clone(), plan..plan + 1];
    let mut footprint = Footprint { reads: Vec::new(), writes };
    for view in &effects.views {
        let is_written = view.operand.is_written();
        let ranges = if is_written { &mut footprint.writes } else { &mut footprint.reads };
        ranges.push(view.range());
    }
    footprint
}
