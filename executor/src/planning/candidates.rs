//! The algorithms that a library offers for one op, and how each becomes a lowered op.
//!
//! A view that the library cannot take is staged: the op runs on a dense copy in scratch memory.

use std::sync::Arc;

use stream_executor_sdk::ops::{Map, Op, Schema};
use stream_executor_sdk::{self as sdk, Algorithm, Space};

use super::bump::Bump;
use super::descriptor::invalid_descriptor;
use super::library::Library;
use super::lowered::{Argument, DenseCopy, LoweredOp, PlanCall, Preparation};
use super::warm_up::WarmUp;
use crate::plugin::RawPlan;
use crate::{Access, Descriptor, Device, Error, Kind, Layout, Result};

pub(super) struct Candidates {
    pub library: Library,
    pub descriptor: Descriptor,
    /// The descriptor with the views that the library refused made dense.
    staged: Descriptor,
    /// In the order in which they are tried.
    pub algorithms: Vec<Algorithm>,
    writes_nothing: bool,
}

/// A search through the candidates, which has got as far as one that builds.
pub(super) struct Search {
    /// The candidate that built. It has not been warmed up.
    lowered: LoweredOp,
    /// Why each candidate before it failed.
    failures: Vec<Error>,
}

pub(super) fn log_passed_over(algorithm: &str, descriptor: &Descriptor, error: &Error) {
    if matches!(error, Error::Unsupported { .. }) {
        tracing::debug!("passing over {algorithm} for {descriptor}: {error}");
    } else {
        tracing::warn!("passing over {algorithm} for {descriptor}: {error}");
    }
}

impl Candidates {
    /// `descriptor` has been validated.
    pub fn new(library: &Library, descriptor: Descriptor) -> Result<Self> {
        let schema = Schema::in_library(library.kind(), &descriptor.op);
        if schema.is_some_and(|schema| schema.kind == Kind::COLLECTIVES)
            && let Ok(Op::Collective(op)) = Op::parse(&descriptor)
        {
            let checked = op.check_replicas(library.device.replica_count());
            checked.map_err(|invalid| invalid_descriptor(&descriptor, invalid))?;
        }
        let mut written = descriptor.operands.iter().filter(|operand| operand.is_written());
        let writes_nothing = schema.is_some() && written.all(|operand| operand.is_empty());

        let mut staged = descriptor.clone();
        // Vendors disagree on what an empty result means, so they never see one.
        let algorithms = if writes_nothing {
            Vec::new()
        } else {
            with_staging(library, &mut staged, |staged| library.raw.algorithms(staged))?
        };
        Ok(Self { library: library.clone(), descriptor, staged, algorithms, writes_nothing })
    }

    /// The names of the algorithms that are not a last resort.
    pub fn worth_timing(&self) -> impl Iterator<Item = &str> {
        let algorithms = self.algorithms.iter().filter(|algorithm| !algorithm.is_last_resort);
        algorithms.map(|algorithm| algorithm.name.as_str())
    }

    /// The first algorithm that builds, and that survives its warm-up.
    pub fn first_that_works(&self) -> Result<LoweredOp> {
        self.finish(self.start()?)
    }

    /// The first algorithm that builds. A library may put off compiling until a warm-up, so that
    /// one compile serves all the searches that have been started.
    pub fn start(&self) -> Result<Search> {
        if self.writes_nothing {
            let lowered = LoweredOp { algorithm: "empty".to_owned(), ..LoweredOp::default() };
            return Ok(Search { lowered, failures: Vec::new() });
        }
        self.next_that_builds(Vec::new())
    }

    /// Warms the search's candidate up, and goes on to later ones while that fails.
    pub fn finish(&self, mut search: Search) -> Result<LoweredOp> {
        while let Err(error) = self.warm_up(&mut search.lowered) {
            search.failures.push(error);
            search = self.next_that_builds(search.failures)?;
        }
        for (algorithm, error) in self.algorithms.iter().zip(&search.failures) {
            log_passed_over(&algorithm.name, &self.descriptor, error);
        }
        Ok(search.lowered)
    }

    /// Runs the warm-ups that need no other replica.
    fn warm_up(&self, lowered: &mut LoweredOp) -> Result<()> {
        let device = &self.library.device.open;
        let mut due = std::mem::take(&mut lowered.copy_warm_ups);
        if *self.library.kind() != Kind::COLLECTIVES {
            due.extend(lowered.warm_up.take());
        }
        for warm_up in due {
            let _turn = device.warming_up.lock();
            let memory = device.allocate(Space::Device, warm_up.bytes)?;
            warm_up.run(device, &memory, None)?;
        }
        Ok(())
    }

    /// `failures` are those of the first algorithms, which are not tried again.
    fn next_that_builds(&self, mut failures: Vec<Error>) -> Result<Search> {
        for algorithm in &self.algorithms[failures.len()..] {
            match self.build(&algorithm.name) {
                Ok(lowered) => return Ok(Search { lowered, failures }),
                Err(error) => failures.push(error),
            }
        }
        // A real failure says more than an algorithm that does not apply.
        let is_unsupported = |error: &Error| matches!(error, Error::Unsupported { .. });
        Err(failures.into_iter().min_by_key(is_unsupported).unwrap_or_else(|| {
            let provider = self.library.provider();
            self.unsupported(format!("`{provider}` has no algorithm for {}", self.descriptor))
        }))
    }

    fn unsupported(&self, reason: String) -> Error {
        self.library.device.open.error(sdk::Error::Unsupported(reason))
    }

    /// Lowers the op with one algorithm, and does not warm it up.
    pub fn build(&self, algorithm: &str) -> Result<LoweredOp> {
        let library = &self.library;
        let mut staged = self.staged.clone();
        let plan = with_staging(library, &mut staged, |it| library.raw.plan(it, algorithm))?;
        if library.device.options().is_deterministic && !plan.is_reproducible {
            let fix = "turn the deterministic mode off";
            return Err(self.unsupported(format!("{algorithm} is not reproducible; {fix}")));
        }
        if plan.spreads_values && !library.device.options().allows_winograd {
            let fix = "allow that with `Options::winograd`, or leave `--no-winograd` out";
            let reason = format!("{algorithm} mixes pixels, as Winograd's method does; {fix}");
            return Err(self.unsupported(reason));
        }
        let lowered = self.lower(algorithm, Arc::new(plan), &staged)?;
        library.device.open.check_fits(lowered.scratch_bytes)?;
        Ok(lowered)
    }

    /// Surrounds `plan`, which was built for `staged`, with the copies that its operands need.
    fn lower(&self, algorithm: &str, plan: Arc<RawPlan>, staged: &Descriptor) -> Result<LoweredOp> {
        let mut copies = Copies::new(&self.library.device);
        let mut preparations = Vec::new();
        let mut arguments = Vec::new();
        let mut calls = Vec::new();
        let mut copies_back = Vec::new();
        for (given, taken) in self.descriptor.operands.iter().zip(&staged.operands) {
            let is_staged = given.layout != taken.layout && !given.is_empty();
            let bytes = taken.byte_range().end;
            let mut argument = Argument::Operand(given.index);
            if given.constant && (is_staged || plan.packing(given.index).is_some()) {
                let copy = is_staged.then(|| copies.plan(given, taken)).transpose()?;
                preparations.push(Preparation {
                    operand: given.index,
                    key: self.packing_key(&plan, given.index),
                    copy: copy.map(|plan| DenseCopy { plan, bytes }),
                    plan: plan.clone(),
                });
            } else if is_staged {
                let view = argument;
                argument = Argument::Scratch(copies.scratch.take(bytes));
                if given.access != Access::Write {
                    let copy_in = copies.plan(given, taken)?;
                    calls.push(copies.call(copy_in, view, argument));
                }
                if given.is_written() {
                    let copy_back = copies.plan(taken, given)?;
                    copies_back.push(copies.call(copy_back, argument, view));
                }
            }
            arguments.push(argument);
        }
        arguments.push(Argument::Scratch(copies.scratch.take(plan.workspace_bytes)));
        let warm_up = plan.needs_warm_up.then(|| WarmUp::new(&plan, staged));
        calls.push(PlanCall { plan, arguments });
        calls.append(&mut copies_back);
        Ok(LoweredOp {
            calls,
            preparations,
            scratch_bytes: copies.scratch.bytes,
            algorithm: algorithm.to_owned(),
            warm_up,
            copy_warm_ups: copies.warm_ups,
        })
    }

    /// Names the packing of an operand. It is quoted and sized, so that no provider can name the
    /// packing of another.
    fn packing_key(&self, plan: &RawPlan, operand: usize) -> String {
        let Some(packing) = plan.packing(operand) else { return String::new() };
        let kind = self.library.kind();
        let provider = self.library.provider();
        format!("{kind:?} {provider:?} {:?} {}", packing.key, packing.bytes)
    }
}

/// Repeats `call`, and stages each operand whose view it refuses.
fn with_staging<T>(
    library: &Library,
    descriptor: &mut Descriptor,
    call: impl Fn(&Descriptor) -> sdk::Result<T>,
) -> Result<T> {
    loop {
        match call(descriptor) {
            Err(error) if stage(descriptor, &error) => {}
            outcome => return outcome.map_err(|error| library.device.open.error(error)),
        }
    }
}

/// Makes the operand that `error` names dense and aligned. Says whether that changed anything.
fn stage(descriptor: &mut Descriptor, error: &sdk::Error) -> bool {
    let sdk::Error::UnsupportedLayout { operand: name } = error else { return false };
    let Some(index) = descriptor.operand(name).map(|operand| operand.index) else { return false };
    let operand = &mut descriptor.operands[index];
    let dense = Layout::dense(operand.dtype, operand.shape.clone());
    // Copies are maps, so a map that needed one would never end.
    if operand.layout == dense || descriptor.op == "map" {
        return false;
    }
    operand.set_layout(dense);
    // The staged operand is no longer in place with any other.
    for other in &mut descriptor.operands {
        if other.index == index || other.same_as == Some(index) {
            other.same_as = None;
        }
    }
    true
}

/// Makes the staging copies of one op.
struct Copies<'a> {
    device: &'a Device,
    scratch: Bump,
    /// The warm-ups of the copies that have not run yet.
    warm_ups: Vec<WarmUp>,
}

impl<'a> Copies<'a> {
    fn new(device: &'a Device) -> Self {
        Self { device, scratch: Bump::default(), warm_ups: Vec::new() }
    }

    /// A plan that takes the source, the destination and a workspace.
    fn plan(&mut self, from: &Layout, to: &Layout) -> Result<Arc<RawPlan>> {
        let descriptor = Descriptor::new("map")
            .read(format!("{}x", Map::INPUT_PREFIX), from.as_real())
            .write("out", to.as_real())
            .set("expr", "x");
        let candidates = Candidates::new(&self.device.kernels()?, descriptor)?;
        let search = candidates.start()?;
        // A warm-up can wait unless its failure would choose another algorithm.
        let has_choice = candidates.algorithms.len() > 1;
        let mut lowered = if has_choice { candidates.finish(search)? } else { search.lowered };
        self.warm_ups.extend(lowered.warm_up.take());
        let call = lowered.calls.pop();
        call.map(|call| call.plan).ok_or_else(|| Error::argument("an empty view", "needs no copy"))
    }

    fn call(&mut self, plan: Arc<RawPlan>, from: Argument, to: Argument) -> PlanCall {
        let workspace = Argument::Scratch(self.scratch.take(plan.workspace_bytes));
        PlanCall { plan, arguments: vec![from, to, workspace] }
    }
}
