//! Builds every plan of a program, and gives each operand its memory.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use stream_executor_sdk::{ALIGNMENT, Space};

use super::arena::{self, Lifetime};
use super::executable::{Address, HostStep, Launch, Port, Source, Step, Summary};
use super::thunk::AnyThunk;
use super::{Executable, Node, Program, Role, Store, ThunkInfo};
use crate::device::Block;
use crate::order::Resource;
use crate::recipe::{Recipe, Slot};
use crate::warm_up::Rehearsal;
use crate::{Buffer, Descriptor, Device, Result, Tensors};

impl Program {
    /// Builds every plan, binds the constants and the initial state from `data`, and lays the
    /// temporaries out in one arena. Nothing is left for the first execution to do.
    pub fn initialize(&self, device: &Device, data: &Tensors) -> Result<Executable> {
        self.initialize_in(&mut Store::new(device, data))
    }

    /// Like [`Self::initialize`], sharing state and constants with the other programs of `store`.
    pub fn initialize_in(&self, store: &mut Store<'_>) -> Result<Executable> {
        let (executable, rehearsal) = self.build(store)?;
        rehearsal.run().map(|()| executable)
    }

    /// Does all of initializing that needs no other replica, and gives the rest.
    pub(crate) fn build(&self, store: &mut Store<'_>) -> Result<(Executable, Rehearsal)> {
        let device = store.device.clone();
        // The quick refusals come before any plan is built.
        let (temps, lasting): (Vec<_>, Vec<_>) =
            self.buffers.iter().partition(|buffer| buffer.role == Role::Temp);
        let largest_temp = temps.iter().map(|buffer| buffer.bytes()).max().unwrap_or(0);
        let lasting_bytes =
            lasting.iter().map(|buffer| buffer.bytes()).fold(0, usize::saturating_add);
        device.open.check_fits(lasting_bytes.saturating_add(largest_temp))?;
        self.buffers.iter().try_for_each(|buffer| store.check(buffer))?;
        let libraries = self.kinds().into_iter().map(|kind| device.library(&kind));
        let libraries = libraries.collect::<Result<Vec<_>>>()?;

        // Like thunks share one recipe.
        let mut known = HashMap::<Descriptor, Arc<Recipe>>::new();
        let (mut recipes, mut thunks) = (Vec::new(), Vec::new());
        for (position, node) in self.thunks.iter().enumerate() {
            let library = libraries.iter().find(|library| Some(library.kind()) == node.kind());
            let recipe = match library {
                Some(library) => match known.entry(self.descriptor(node)) {
                    Entry::Occupied(entry) => entry.get().clone(),
                    Entry::Vacant(entry) => {
                        let recipe = Recipe::new(library, entry.key());
                        let recipe =
                            recipe.map_err(|error| error.in_thunk(&node.place(position)))?;
                        entry.insert(Arc::new(recipe)).clone()
                    }
                },
                None => Arc::default(),
            };
            thunks.push(ThunkInfo {
                name: node.name.clone(),
                op: node.descriptor.op.clone(),
                provider: library.map_or("host", |library| library.provider()).to_owned(),
                algorithm: recipe.algorithm.clone(),
                workspace_bytes: recipe.scratch_bytes,
            });
            recipes.push(recipe);
        }

        let (offsets, arena_bytes) = arena::lay_out(&self.lifetimes(&recipes));
        device.open.check_fits(lasting_bytes.saturating_add(arena_bytes))?;
        let arena = device.open.allocate(Space::Device, arena_bytes)?;
        let mut binder = Binder::new(self, store, &arena, offsets)?;
        for (position, (node, recipe)) in self.thunks.iter().zip(&recipes).enumerate() {
            binder
                .bind(position, node, recipe)
                .map_err(|error| error.in_thunk(&node.place(position)))?;
        }

        let Binder { ports, state, constants, steps, .. } = binder;
        let rehearsal = Rehearsal::new(&device, recipes.iter().map(|recipe| &**recipe))?;
        let owned = Resource::new((known, constants), &device.open.retired);
        let providers =
            libraries.iter().map(|l| (l.kind().clone(), l.provider().to_owned())).collect();
        let summary = Summary { thunks, providers, arena_bytes };
        let owned = [owned, arena.resource];
        Ok((Executable::new(device, steps, ports, state, owned, summary), rehearsal))
    }

    /// What a library is asked to plan for a thunk.
    fn descriptor(&self, node: &Node) -> Descriptor {
        let mut descriptor = node.descriptor.clone();
        for (operand, &buffer) in descriptor.operands.iter_mut().zip(&node.buffers) {
            operand.constant = self.buffers[buffer].role == Role::Constant;
            // A plan depends on an offset only for its alignment. Dropping the rest lets thunks on
            // different slices share one.
            operand.layout.offset %= ALIGNMENT / operand.dtype.size();
        }
        descriptor
    }

    /// The lifetime of each buffer, empty unless it is a temporary, then of each thunk's scratch.
    fn lifetimes(&self, recipes: &[Arc<Recipe>]) -> Vec<Lifetime> {
        let mut lifetimes =
            vec![Lifetime { bytes: 0, first: usize::MAX, last: 0 }; self.buffers.len()];
        for (position, node) in self.thunks.iter().enumerate() {
            for &buffer in node.buffers.iter().filter(|&&b| self.buffers[b].role == Role::Temp) {
                let (bytes, first) =
                    (self.buffers[buffer].bytes(), lifetimes[buffer].first.min(position));
                lifetimes[buffer] = Lifetime { bytes, first, last: position };
            }
        }
        let scratch = recipes.iter().map(|recipe| recipe.scratch_bytes).enumerate();
        lifetimes.extend(scratch.map(|(at, bytes)| Lifetime { bytes, first: at, last: at }));
        lifetimes
    }
}

/// Turns recipes into launches with addresses.
struct Binder<'a, 'data> {
    program: &'a Program,
    store: &'a mut Store<'data>,
    arena: &'a Block,
    /// Into the arena, in the order of [`Program::lifetimes`].
    offsets: Vec<usize>,
    /// Each buffer's place in `ports` or in `state`.
    places: Vec<usize>,
    ports: Vec<Port>,
    state: Vec<(String, Buffer)>,
    constants: Vec<Block>,
    steps: Vec<Step>,
}

impl<'a, 'data> Binder<'a, 'data> {
    fn new(
        program: &'a Program,
        store: &'a mut Store<'data>,
        arena: &'a Block,
        offsets: Vec<usize>,
    ) -> Result<Self> {
        let (mut places, mut ports, mut state) = (Vec::new(), Vec::new(), Vec::new());
        for spec in &program.buffers {
            places.push(if spec.role == Role::State { state.len() } else { ports.len() });
            match spec.role {
                Role::Input | Role::Output => ports.push(Port::new(spec)),
                Role::State => state.push((spec.name.clone(), store.state(spec)?)),
                Role::Constant | Role::Temp => {}
            }
        }
        let (constants, steps) = (Vec::new(), Vec::new());
        Ok(Self { program, store, arena, offsets, places, ports, state, constants, steps })
    }

    /// The memory of a buffer, unless each execution brings its own.
    fn memory(&mut self, buffer: usize) -> Result<Option<Block>> {
        let spec = &self.program.buffers[buffer];
        Ok(match spec.role {
            Role::Input | Role::Output => None,
            Role::State => Some(self.state[self.places[buffer]].1.block.clone()),
            Role::Temp => Some(Block {
                address: self.arena.address + self.offsets[buffer],
                ..self.arena.clone()
            }),
            Role::Constant => {
                let block = self.store.constant(spec)?;
                self.constants.push(block.clone());
                Some(block)
            }
        })
    }

    fn bind(&mut self, position: usize, node: &Node, recipe: &Recipe) -> Result<()> {
        if let Some(thunk) = &node.host {
            return self.bind_host(node, &**thunk);
        }
        let mut operands = Vec::new();
        for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
            let offset = operand.byte_range().start;
            let preparation = recipe.preparations.iter().find(|p| p.operand == operand.index);
            operands.push(if let Some(preparation) = preparation {
                let block =
                    self.store.prepared(&self.program.buffers[buffer], operand, preparation)?;
                self.constants.push(block.clone());
                Address::Fixed(block.address)
            } else if let Some(block) = self.memory(buffer)? {
                Address::Fixed(block.address + offset)
            } else {
                Address::InPort { port: self.places[buffer], offset }
            });
        }
        let scratch = self.arena.address + self.offsets[self.program.buffers.len() + position];
        let address = |slot: &Slot| match *slot {
            Slot::Operand(index) => operands[index],
            Slot::Scratch(offset) => Address::Fixed(scratch + offset),
        };
        let launches = recipe.steps.iter().map(|step| Launch {
            entry: step.plan.execute,
            arguments: step.arguments.iter().map(address).collect(),
        });
        match self.steps.last_mut() {
            Some(Step::Launches(run)) => run.extend(launches),
            _ => self.steps.push(Step::Launches(launches.collect())),
        }
        Ok(())
    }

    fn bind_host(&mut self, node: &Node, thunk: &dyn AnyThunk) -> Result<()> {
        let device = self.store.device.clone();
        let mut step = HostStep::new(thunk.initialize_any(&device, &node.descriptor)?);
        for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
            let spec = &self.program.buffers[buffer];
            let source = match self.memory(buffer)? {
                Some(block) => {
                    Source::Own(Buffer::within(block, spec.dtype, spec.elements(), &device))
                }
                None => Source::Port(self.places[buffer]),
            };
            step.add(operand, source);
        }
        self.steps.push(Step::Host(step));
        Ok(())
    }
}
