//! Turns recipes into launches with addresses.

use std::mem::take;
use std::ptr;

use super::Store;
use super::lanes::Footprint;
use super::launch::{Address, HostStep, Launch, Port, Source, Step};
use super::replay::{Replayer, Unit};
use super::verify::{Effects, Variation, View};
use crate::compiler::arena::Lifetime;
use crate::planning::lowered::{Recipe, Slot};
use crate::program::thunk::AnyThunk;
use crate::program::{Node, Program, Role};
use crate::runtime::allocator::Block;
use crate::{Buffer, Operand, Result};

pub(super) struct Binder<'a, 'data> {
    program: &'a Program,
    store: &'a mut Store<'data>,
    arena: &'a Block,
    /// Into the arena: of each buffer, and then of each recipe's scratch.
    offsets: Vec<usize>,
    /// Of each buffer in the arena.
    lifetimes: &'a [Lifetime],
    /// Whether each buffer is a port with a copy in the arena.
    mirrors: Vec<bool>,
    /// Each buffer's place in `ports` or in `state`.
    places: Vec<usize>,
    pub ports: Vec<Port>,
    pub state: Vec<(String, Buffer)>,
    pub constants: Vec<Block>,
    /// The constant that was last packed, since the next thunk may want another slice of it.
    last_source: Option<Block>,
    /// Each of the host's thunks and its position, after the units that come before it.
    stretches: Vec<(Vec<Unit<'a>>, usize, HostStep)>,
    /// Those since the last of the host's thunks.
    units: Vec<Unit<'a>>,
}

impl<'a, 'data> Binder<'a, 'data> {
    pub fn new(
        program: &'a Program,
        store: &'a mut Store<'data>,
        arena: &'a Block,
        offsets: Vec<usize>,
        lifetimes: &'a [Lifetime],
        mirrors: Vec<bool>,
    ) -> Result<Self> {
        let (mut places, mut ports, mut state) = (Vec::new(), Vec::new(), Vec::new());
        for spec in &program.buffers {
            places.push(if spec.role == Role::State { state.len() } else { ports.len() });
            match spec.role {
                Role::Input | Role::Output | Role::InOut => ports.push(Port::new(spec)),
                Role::State => state.push((spec.name.clone(), store.state(spec)?)),
                Role::Constant | Role::Temp => {}
            }
        }
        let (constants, stretches, units) = (Vec::new(), Vec::new(), Vec::new());
        Ok(Self {
            program,
            store,
            arena,
            offsets,
            lifetimes,
            mirrors,
            places,
            ports,
            state,
            constants,
            stretches,
            units,
            last_source: None,
        })
    }

    /// The memory of a buffer, unless each execution brings its own.
    fn memory(&mut self, buffer: usize) -> Result<Option<Block>> {
        let spec = &self.program.buffers[buffer];
        Ok(match spec.role {
            Role::Input | Role::Output if !self.mirrors[buffer] => None,
            Role::State => Some(self.state[self.places[buffer]].1.block.clone()),
            Role::Constant => {
                let block = self.store.constant(spec)?;
                self.constants.push(block.clone());
                Some(block)
            }
            _ => Some(Block {
                address: self.arena.address + self.offsets[buffer],
                ..self.arena.clone()
            }),
        })
    }

    /// Adds the thunk at `position`, which has the recipe `index`.
    pub fn bind(
        &mut self,
        index: usize,
        position: usize,
        node: &'a Node,
        recipe: &Recipe,
    ) -> Result<()> {
        if let Some(thunk) = &node.host {
            return self.bind_host(position, node, &**thunk);
        }
        let scratch = self.arena.address + self.offsets[self.program.buffers.len() + index];
        // The launches of one plan may not overlap, as if each wrote to the plan itself.
        let plan = ptr::from_ref(recipe).addr();
        let mut footprint: Footprint =
            vec![(scratch..scratch + recipe.scratch_bytes, true), (plan..plan + 1, true)];
        let mut effects = Effects {
            index,
            views: Vec::new(),
            scratch: scratch..scratch + recipe.scratch_bytes,
            variation: Variation::of(&node.descriptor, recipe),
        };
        let (mut operands, mut is_fixed) = (Vec::new(), true);
        for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
            let range = operand.byte_range();
            let preparation = recipe.preparations.iter().find(|p| p.operand == operand.index);
            operands.push(if let Some(preparation) = preparation {
                let spec = &self.program.buffers[buffer];
                let block =
                    self.store.prepared(spec, operand, preparation, &mut self.last_source)?;
                self.constants.push(block.clone());
                Address::Fixed(block.address)
            } else if let Some(Block { address, .. }) = self.memory(buffer)? {
                footprint.push((address + range.start..address + range.end, operand.is_written()));
                effects.views.extend(self.view(operand, buffer, address + range.start));
                Address::Fixed(address + range.start)
            } else {
                is_fixed = false;
                Address::InPort { port: self.places[buffer], offset: range.start }
            });
        }
        let address = |slot: &Slot| match *slot {
            Slot::Operand(index) => operands[index],
            Slot::Scratch(offset) => Address::Fixed(scratch + offset),
        };
        let launches = recipe.steps.iter().map(|step| Launch::Plan {
            entry: step.plan.execute,
            arguments: step.arguments.iter().map(address).collect(),
        });
        let is_capturable = is_fixed && recipe.is_capturable();
        self.units.push(Unit {
            position,
            launches: launches.collect(),
            footprint: is_capturable.then_some(footprint),
            effects: if is_capturable { effects } else { Effects::default() },
        });
        Ok(())
    }

    /// The operand whose first element is at `address`, unless it is constant or empty.
    fn view(&self, operand: &'a Operand, buffer: usize, address: usize) -> Option<View<'a>> {
        let role = self.program.buffers[buffer].role;
        if role == Role::Constant || operand.is_empty() {
            return None;
        }
        let is_state = role == Role::State;
        let live_until = if is_state { usize::MAX } else { self.lifetimes[buffer].last };
        let state = is_state.then(|| self.state[self.places[buffer]].1.block.resource.clone());
        Some(View { operand, buffer, address, state, live_until })
    }

    fn bind_host(&mut self, position: usize, node: &Node, thunk: &dyn AnyThunk) -> Result<()> {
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
        self.stretches.push((take(&mut self.units), position, step));
        Ok(())
    }

    /// The copies into the mirrors of inputs, or out of those of outputs. They count as work of the
    /// thunk at `position`.
    fn copies(&self, role: Role, position: usize) -> Option<Unit<'a>> {
        let buffers = self.program.buffers.iter().enumerate();
        let copies = buffers.filter(|&(buffer, spec)| self.mirrors[buffer] && spec.role == role);
        let copies = copies.map(|(buffer, spec)| {
            let mirror = Address::Fixed(self.arena.address + self.offsets[buffer]);
            let port = Address::InPort { port: self.places[buffer], offset: 0 };
            let (to, from) = if role == Role::Input { (mirror, port) } else { (port, mirror) };
            Launch::Copy { to, from, bytes: spec.bytes() }
        });
        let launches: Vec<_> = copies.collect();
        (!launches.is_empty()).then_some(Unit {
            position,
            launches,
            footprint: None,
            effects: Effects::default(),
        })
    }

    /// All that has been bound, with graphs wherever `replayer` makes them.
    pub fn steps(&mut self, replayer: &mut Replayer<'_>) -> Result<Vec<Step>> {
        self.last_source = None;
        let mut last = take(&mut self.units);
        last.extend(self.copies(Role::Output, self.program.thunks.len().saturating_sub(1)));
        let stretches = take(&mut self.stretches).into_iter();
        let stretches = stretches.map(|(units, position, host)| (units, Some((position, host))));
        let mut steps = Vec::new();
        for (index, (mut units, host)) in stretches.chain([(last, None)]).enumerate() {
            let first = units.first().map(|unit| unit.position).or(host.as_ref().map(|it| it.0));
            units.splice(
                ..0,
                first.filter(|_| index == 0).and_then(|it| self.copies(Role::Input, it)),
            );
            if !units.is_empty() {
                let all = replayer.launches(&units)?;
                let each = units.into_iter().map(|unit| (unit.position, unit.launches)).collect();
                steps.push(Step::Launches { all, each });
            }
            steps.extend(host.map(|(position, host)| Step::Host(position, host)));
        }
        Ok(steps)
    }
}
