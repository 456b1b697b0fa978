//! Takes a program through each stage that it needs before its first execution.

use std::time::Instant;

use stream_executor_sdk::Space;

use super::bind::Binder;
use super::constants::Constants;
use super::replay::{MIN_THUNKS, Replayer};
use super::summary::Summary;
use super::{Executable, Store};
use crate::compiler::buffer_assignment::BufferAssignment;
use crate::compiler::{Compiled, compile};
use crate::planning::warm_up::CollectiveWarmUps;
use crate::program::{BufferSpec, Role};
use crate::runtime::order::Resource;
use crate::{Device, Error, Library, Pass, Program, Result, Tensors};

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
        let (executable, warm_ups) = self.build(store)?;
        warm_ups.run()?;
        Ok(executable)
    }

    /// Does all of initializing that needs no other replica, and gives the rest.
    pub(crate) fn build(&self, store: &mut Store<'_>) -> Result<(Executable, CollectiveWarmUps)> {
        let device = store.device.clone();
        // The quick refusals come before any plan is built.
        let temps = self.buffers.iter().filter(|spec| spec.role == Role::Temp);
        self.check_fits(&device, temps.map(BufferSpec::bytes).max().unwrap_or(0))?;
        for spec in &self.buffers {
            store.check(spec)?;
        }
        let libraries = self.kinds().into_iter().map(|kind| device.library(&kind));
        let libraries = libraries.collect::<Result<Vec<_>>>()?;

        let start = Instant::now();
        let compiled = compile(self, &device, &libraries)?;
        let has_folded = !compiled.folded.is_empty();
        let may_overflow = compiled.folded.iter().any(|folded| folded.thunk.may_overflow);
        let (pass, error) = match self.load(compiled, &libraries, store) {
            Err(error @ Error::OutOfMemory { .. }) if has_folded => (Pass::ConstantFolding, error),
            Err(error @ Error::InvalidData { .. }) if may_overflow => (Pass::ScaleFolding, error),
            outcome => return outcome,
        };
        tracing::warn!("skipping the pass `{pass}`, since its results do not fit: {error}");
        let time_left = device.options().tuning_budget.saturating_sub(start.elapsed());
        let options = device.options().clone().tuning_budget(time_left).skip_pass(pass);
        let unfolded = compile(self, &device.with_options(options), &libraries)?;
        self.load(unfolded, &libraries, store)
    }

    /// Gives a compiled program its memory, its constants and its graphs.
    fn load(
        &self,
        compiled: Compiled,
        libraries: &[Library],
        store: &mut Store<'_>,
    ) -> Result<(Executable, CollectiveWarmUps)> {
        let device = store.device.clone();
        let capturable = compiled.thunks.iter().filter(|thunk| thunk.op.is_capturable());
        let uses_graphs = device.options().replays && capturable.count() >= MIN_THUNKS;
        let assignment = BufferAssignment::new(&compiled, uses_graphs);
        self.check_fits(&device, assignment.arena_bytes)?;
        let constants = Constants::load(self, &compiled, store)?;
        let arena = device.open.allocate(Space::Device, assignment.arena_bytes)?;

        let binder = Binder::new(&compiled, &assignment, &constants, &arena, store)?;
        let mut replayer = Replayer::new(&device, &arena, uses_graphs);
        let bound = binder.bind_all(self, &mut replayer)?;
        let Replayer { graphs, captured, .. } = replayer;
        let summary = Summary::new(self, &compiled, libraries, &captured, assignment.arena_bytes);

        let ops: Vec<_> = compiled.thunks.iter().map(|thunk| thunk.op.clone()).collect();
        let due = ops.iter().filter_map(|op| op.warm_up.as_ref());
        let warm_ups = CollectiveWarmUps::new(&device, due)?;
        // The fields drop in order, so a graph goes before the plans and the memory that it names.
        let plans = Resource::new((graphs, ops, constants.into_blocks()), &device.open.retired);
        Ok((Executable::new(device, bound, [plans, arena.resource], summary), warm_ups))
    }

    /// Refuses a program whose buffers could never fit beside an arena of `arena_bytes`.
    fn check_fits(&self, device: &Device, arena_bytes: usize) -> Result<()> {
        let lasting = self.buffers.iter().filter(|spec| spec.role != Role::Temp);
        let bytes = lasting.map(BufferSpec::bytes).fold(arena_bytes, usize::saturating_add);
        device.open.check_fits(bytes)
    }
}
