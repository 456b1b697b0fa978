//! Builds every plan of a program, and lays its memory out.

use std::borrow::Cow;
use std::sync::Arc;

use indexmap::IndexMap;
use stream_executor_sdk::{ALIGNMENT, Space};

use super::Summary;
use super::bind::Binder;
use super::replay::{LEAST_THUNKS, Replayer};
use super::{Executable, Store, ThunkInfo};
use crate::compiler::arena::{self, Lifetime};
use crate::compiler::fuse::Fused;
use crate::planning::autotune::{self, Request};
use crate::planning::lowered::Recipe;
use crate::planning::warm_up::Rehearsal;
use crate::program::{Node, Program, Role};
use crate::runtime::order::Resource;
use crate::{Descriptor, Device, Error, Library, Result, Tensors};

impl Program {
    /// Builds every plan, binds the constants and the initial state from `data`, and lays the
    /// temporaries out in one arena. Nothing is left for the first execution to do.
    pub fn initialize(&self, device: &Device, data: &Tensors) -> Result<Executable> {
        self.initialize_in(&mut Store::new(device, data))
    }

    /// Like [`Self::initialize`], sharing state and constants with the other programs of `store`.
    ///
    /// If one of its graphs uses state, this waits for the work that is queued on that state.
    pub fn initialize_in(&self, store: &mut Store<'_>) -> Result<Executable> {
        let (executable, rehearsal) = self.build(store)?;
        rehearsal.run().map(|()| executable)
    }

    /// Does all of initializing that needs no other replica, and gives the rest.
    pub(crate) fn build(&self, store: &mut Store<'_>) -> Result<(Executable, Rehearsal)> {
        let device = store.device.clone();
        // The quick refusals come before any plan is built.
        let temps = self.buffers.iter().filter(|buffer| buffer.role == Role::Temp);
        self.check_fits(&device, temps.map(|buffer| buffer.bytes()).max().unwrap_or(0))?;
        self.buffers.iter().try_for_each(|buffer| store.check(buffer))?;
        self.check_headroom(self.thunks.iter())?;
        let libraries = self.kinds().into_iter().map(|kind| device.library(&kind));
        let libraries = libraries.collect::<Result<Vec<_>>>()?;

        let mut thunks = if device.options().fuses { self.fused() } else { self.unfused() };
        // Fusion may have made thunks that were alike differ.
        self.check_headroom(running(&thunks).iter().map(|&(_, node)| node))?;
        let recipes = match self.recipes(&device, &libraries, &running(&thunks)) {
            Err((position, error @ Error::Unsupported { .. }))
                if matches!(thunks[position], Fused::Runs(Cow::Owned(_))) =>
            {
                tracing::warn!("using no fusion, since a merged thunk was refused: {error}");
                thunks = self.unfused();
                self.recipes(&device, &libraries, &running(&thunks))
            }
            planned => planned,
        };
        let recipes = recipes
            .map_err(|(position, error)| error.in_thunk(&self.thunks[position].place(position)))?;

        let nodes = running(&thunks);
        let capturable = recipes.iter().filter(|recipe| recipe.is_capturable());
        let replays = device.options().replays && capturable.count() >= LEAST_THUNKS;
        let mirrors = if replays { self.mirrors(&nodes) } else { vec![false; self.buffers.len()] };
        let lay_out = if replays { arena::lay_out_for_branches } else { arena::lay_out };
        let lifetimes = self.lifetimes(&nodes, &recipes, &mirrors);
        let (offsets, arena_bytes) = lay_out(&lifetimes);
        self.check_fits(&device, arena_bytes)?;
        let arena = device.open.allocate(Space::Device, arena_bytes)?;

        let mut binder = Binder::new(self, store, &arena, offsets, &lifetimes, mirrors)?;
        for (index, (&(position, node), recipe)) in nodes.iter().zip(&recipes).enumerate() {
            device.options().report("loading constants", index, nodes.len());
            let bound = binder.bind(index, position, node, recipe);
            bound.map_err(|error| error.in_thunk(&self.thunks[position].place(position)))?;
        }
        let mut replayer = Replayer::new(&device, &arena, replays);
        let steps = binder.steps(&mut replayer)?;

        let (Binder { ports, state, constants, .. }, Replayer { graphs, captured, .. }) =
            (binder, replayer);
        let summary = Summary {
            thunks: self.describe(&thunks, &libraries, &recipes, &captured),
            providers: libraries
                .iter()
                .map(|l| (l.kind().clone(), l.provider().to_owned()))
                .collect(),
            arena_bytes,
        };
        let rehearsal = Rehearsal::new(&device, recipes.iter().map(|recipe| &**recipe))?;
        // A graph goes before the plans and the memory that it names.
        let owned =
            [Resource::new((graphs, recipes, constants), &device.open.retired), arena.resource];
        Ok((Executable::new(device, steps, ports, state, owned, summary), rehearsal))
    }

    fn check_fits(&self, device: &Device, arena_bytes: usize) -> Result<()> {
        let lasting = self.buffers.iter().filter(|buffer| buffer.role != Role::Temp);
        device.open.check_fits(
            lasting.map(|buffer| buffer.bytes()).fold(arena_bytes, usize::saturating_add),
        )
    }

    /// A recipe for each node, or the position of the first that has none. Like thunks share one.
    fn recipes(
        &self,
        device: &Device,
        libraries: &[Library],
        nodes: &[(usize, &Node)],
    ) -> Result<Vec<Arc<Recipe>>, (usize, Error)> {
        let mut distinct = IndexMap::<Descriptor, (&Library, usize, usize)>::new();
        let mut place = |&(position, node): &(usize, &Node)| {
            let library = library_of(node, libraries)?;
            let entry = distinct.entry(self.descriptor(node));
            let place = entry.index();
            entry.or_insert((library, position, 0)).2 += 1;
            Some(place)
        };
        let places: Vec<_> = nodes.iter().map(&mut place).collect();
        let (requests, positions): (Vec<_>, Vec<_>) = (distinct.into_iter())
            .map(|(descriptor, (library, position, uses))| {
                (Request { library, descriptor, uses }, position)
            })
            .unzip();
        let recipes = autotune::plan_all(device, &requests)
            .map_err(|(index, error)| (positions[index], error))?;
        let recipes: Vec<_> = recipes.into_iter().map(Arc::new).collect();
        Ok(places
            .iter()
            .map(|place| place.map_or_else(Arc::default, |it| recipes[it].clone()))
            .collect())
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

    /// The lifetime of each buffer, empty unless it is in the arena, then of each node's scratch.
    fn lifetimes(
        &self,
        nodes: &[(usize, &Node)],
        recipes: &[Arc<Recipe>],
        mirrors: &[bool],
    ) -> Vec<Lifetime> {
        let mut lifetimes =
            vec![Lifetime { bytes: 0, first: usize::MAX, last: 0 }; self.buffers.len()];
        for (index, (_, node)) in nodes.iter().enumerate() {
            for &buffer in &node.buffers {
                let (spec, first) = (&self.buffers[buffer], lifetimes[buffer].first.min(index));
                let (first, last) = match spec.role {
                    Role::Temp => (first, index),
                    Role::Input if mirrors[buffer] => (0, index),
                    Role::Output if mirrors[buffer] => (first, nodes.len()),
                    _ => continue,
                };
                lifetimes[buffer] = Lifetime { bytes: spec.bytes(), first, last };
            }
        }
        let scratch = recipes.iter().map(|recipe| recipe.scratch_bytes).enumerate();
        lifetimes.extend(scratch.map(|(at, bytes)| Lifetime { bytes, first: at, last: at }));
        lifetimes
    }

    /// `recipes` are those of the thunks that run, and `captured` is sorted.
    fn describe(
        &self,
        thunks: &[Fused<'_>],
        libraries: &[Library],
        recipes: &[Arc<Recipe>],
        captured: &[usize],
    ) -> Vec<ThunkInfo> {
        let (mut infos, mut recipes) = (Vec::<ThunkInfo>::new(), recipes.iter().rev());
        for (position, (given, thunk)) in self.thunks.iter().zip(thunks).enumerate().rev() {
            let (name, op) = (given.name.clone(), given.descriptor.op.clone());
            infos.push(match thunk {
                Fused::Into(later) => {
                    let host = infos[thunks.len() - 1 - later].clone();
                    let fused_into = host.fused_into.or(Some(*later));
                    ThunkInfo { name, op, workspace_bytes: 0, fused_into, ..host }
                }
                Fused::Runs(node) => {
                    let recipe = recipes.next().cloned().unwrap_or_default();
                    ThunkInfo {
                        name,
                        op,
                        provider: library_of(node, libraries)
                            .map_or("host", Library::provider)
                            .to_owned(),
                        algorithm: recipe.algorithm.clone(),
                        workspace_bytes: recipe.scratch_bytes,
                        fused_into: None,
                        is_in_graph: captured.binary_search(&position).is_ok(),
                    }
                }
            });
        }
        infos.reverse();
        infos
    }
}

/// The thunks that run, with their positions.
fn running<'a>(thunks: &'a [Fused<'_>]) -> Vec<(usize, &'a Node)> {
    let node = |(position, thunk): (usize, &'a Fused<'_>)| match thunk {
        Fused::Runs(node) => Some((position, &**node)),
        Fused::Into(_) => None,
    };
    thunks.iter().enumerate().filter_map(node).collect()
}

fn library_of<'a>(node: &Node, libraries: &'a [Library]) -> Option<&'a Library> {
    libraries.iter().find(|library| Some(library.kind()) == node.kind())
}
