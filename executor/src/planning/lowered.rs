//! Turns a descriptor into launches, before any memory is bound.
//!
//! This is where an algorithm is built and warmed up, and where views that the library cannot
//! take are staged through dense copies. Eager plans and programs both start from a recipe.

use std::sync::Arc;

use stream_executor_sdk::ops::{Map, Op, Schema};
use stream_executor_sdk::{self as sdk, ALIGNMENT, Algorithm, Space};

use crate::planning::library::invalid_descriptor;
use crate::planning::warm_up::WarmUp;
use crate::plugin::{RawPacking, RawPlan};
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::Claim;
use crate::{Access, Descriptor, Device, Error, Kind, Layout, Library, Result};

/// Where one argument of a launch points.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    /// At an operand's first element, or at its prepared form.
    Operand(usize),
    /// This far into the recipe's scratch memory.
    Scratch(usize),
}

pub(crate) struct Step {
    pub plan: Arc<RawPlan>,
    pub arguments: Vec<Slot>,
}

/// What is done once to a constant operand: a dense copy, a packing, or one after the other.
pub(crate) struct Preparation {
    pub operand: usize,
    /// Equal views with equal keys have the same prepared form.
    pub key: String,
    copy: Option<(Arc<RawPlan>, usize)>,
    /// The plan whose packing it is.
    plan: Arc<RawPlan>,
}

#[derive(Default)]
pub(crate) struct Recipe {
    pub steps: Vec<Step>,
    pub preparations: Vec<Preparation>,
    pub scratch_bytes: usize,
    pub algorithm: String,
    /// One that is still due. A collective's has to wait until the other replicas are ready for it.
    pub warm_up: Option<WarmUp>,
    /// The warm-ups of its staging copies that are still due.
    copy_warm_ups: Vec<WarmUp>,
}

/// Hands out aligned ranges of one allocation. Sizes saturate, so too much is simply refused.
#[derive(Default)]
pub(crate) struct Bump(pub usize);

impl Bump {
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.0;
        self.0 = start.saturating_add(aligned(bytes));
        start
    }
}

pub(crate) fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

impl Recipe {
    /// The library's first choice that works. `descriptor` has been validated.
    pub fn new(library: &Library, descriptor: &Descriptor) -> Result<Self> {
        Menu::new(library, descriptor)?.first_that_works()
    }

    /// Whether it has launches, and all can be in a graph.
    pub fn is_capturable(&self) -> bool {
        !self.steps.is_empty() && self.steps.iter().all(|step| step.plan.is_capturable)
    }
}

/// The algorithms that a library offers for one operation.
pub(crate) struct Menu<'a> {
    library: &'a Library,
    pub descriptor: &'a Descriptor,
    /// As the library would take it.
    staged: Descriptor,
    pub algorithms: Vec<Algorithm>,
    writes_nothing: bool,
}

/// A search through the algorithms of a menu, which has got as far as one that builds.
pub(crate) struct Search {
    /// It has not been warmed up.
    recipe: Recipe,
    /// Why each algorithm before it failed.
    failures: Vec<Error>,
}

pub(crate) fn log_passed_over(algorithm: &str, descriptor: &Descriptor, error: &Error) {
    match error {
        Error::Unsupported { .. } => {
            tracing::debug!("passing over {algorithm} for {descriptor}: {error}")
        }
        _ => tracing::warn!("passing over {algorithm} for {descriptor}: {error}"),
    }
}

impl<'a> Menu<'a> {
    /// `descriptor` has been validated.
    pub fn new(library: &'a Library, descriptor: &'a Descriptor) -> Result<Self> {
        let schema = Schema::of(&descriptor.op).ok();
        if schema.is_some_and(|schema| schema.kind == Kind::COLLECTIVES)
            && let Ok(Op::Collective(op)) = Op::parse(descriptor)
        {
            let checked = op.check_replicas(library.device.replica_count());
            checked.map_err(|invalid| invalid_descriptor(descriptor, invalid))?;
        }
        let mut written = descriptor.operands.iter().filter(|operand| operand.is_written());
        let writes_nothing = schema.is_some() && written.all(|it| it.is_empty());
        let mut staged = descriptor.clone();
        let algorithms = loop {
            // Vendors disagree on what an empty result means, so they never see one.
            match if writes_nothing { Ok(Vec::new()) } else { library.raw.algorithms(&staged) } {
                Err(error) if stage(&mut staged, &error) => {}
                listed => break listed.map_err(|error| library.device.open.error(error))?,
            }
        };
        Ok(Self { library, descriptor, staged, algorithms, writes_nothing })
    }

    pub fn worth_timing(&self) -> impl Iterator<Item = &str> {
        self.algorithms.iter().filter(|it| !it.is_last_resort).map(|it| it.name.as_str())
    }

    /// The first algorithm that builds, and that survives its warm-up.
    pub fn first_that_works(&self) -> Result<Recipe> {
        self.finish(self.start()?)
    }

    /// The first algorithm that builds. A library may put off compiling until a warm-up, so that
    /// one compile serves all the searches that have been started.
    pub fn start(&self) -> Result<Search> {
        if self.writes_nothing {
            let recipe = Recipe { algorithm: "empty".to_owned(), ..Recipe::default() };
            return Ok(Search { recipe, failures: Vec::new() });
        }
        self.next_that_builds(Vec::new())
    }

    /// Warms the search's recipe up, and goes on to later algorithms while that fails.
    pub fn finish(&self, mut search: Search) -> Result<Recipe> {
        while let Err(error) = self.warm_up(&mut search.recipe) {
            search.failures.push(error);
            search = self.next_that_builds(search.failures)?;
        }
        for (algorithm, error) in self.algorithms.iter().zip(&search.failures) {
            log_passed_over(&algorithm.name, self.descriptor, error);
        }
        Ok(search.recipe)
    }

    fn warm_up(&self, recipe: &mut Recipe) -> Result<()> {
        let device = &self.library.device.open;
        let is_due = *self.library.kind() != Kind::COLLECTIVES;
        let own = recipe.warm_up.take_if(|_| is_due);
        for warm_up in recipe.copy_warm_ups.drain(..).chain(own) {
            let _turn = device.warming_up.lock();
            warm_up.run(device, &device.allocate(Space::Device, warm_up.bytes)?, None)?;
        }
        Ok(())
    }

    /// `failures` are those of the first algorithms, which are not tried again.
    fn next_that_builds(&self, mut failures: Vec<Error>) -> Result<Search> {
        let Self { library, descriptor, .. } = *self;
        for algorithm in &self.algorithms[failures.len()..] {
            match self.build(&algorithm.name) {
                Ok(recipe) => return Ok(Search { recipe, failures }),
                Err(error) => failures.push(error),
            }
        }
        // A real failure says more than an algorithm that does not apply.
        let telling =
            failures.into_iter().min_by_key(|error| matches!(error, Error::Unsupported { .. }));
        Err(telling.unwrap_or_else(|| {
            let reason = format!("`{}` has no algorithm for {descriptor}", library.provider());
            library.device.open.error(sdk::Error::Unsupported(reason))
        }))
    }

    /// A recipe that has not been warmed up.
    pub fn build(&self, algorithm: &str) -> Result<Recipe> {
        let (library, given, mut staged) = (self.library, self.descriptor, self.staged.clone());
        let device = &library.device;
        let plan = loop {
            match library.raw.plan(&staged, algorithm) {
                Err(error) if stage(&mut staged, &error) => {}
                planned => break Arc::new(planned.map_err(|error| device.open.error(error))?),
            }
        };
        if device.options().is_deterministic && !plan.is_reproducible {
            let reason =
                format!("{algorithm} is not reproducible; turn the deterministic mode off");
            return Err(device.open.error(sdk::Error::Unsupported(reason)));
        }

        let warm_up = plan.needs_warm_up.then(|| WarmUp::new(&plan, &staged));
        let mut recipe = Recipe { algorithm: algorithm.to_owned(), warm_up, ..Recipe::default() };
        let (mut scratch, mut arguments, mut after) = (Bump::default(), Vec::new(), Vec::new());
        let mut copy_warm_ups = Vec::new();
        for (operand, dense) in given.operands.iter().zip(&staged.operands) {
            let (index, bytes) = (operand.index, dense.byte_range().end);
            let is_staged = operand.layout != dense.layout && !operand.is_empty();
            let mut copy_in =
                || copy_plan(device, &dense.layout, &operand.layout, &mut copy_warm_ups);
            if operand.constant && (is_staged || plan.packing(index).is_some()) {
                let packed = |packing: &RawPacking| {
                    // Quoted and sized, so that no provider can name the packing of another.
                    format!(
                        "{:?}",
                        (library.kind(), library.provider(), &packing.key, packing.bytes)
                    )
                };
                recipe.preparations.push(Preparation {
                    operand: index,
                    key: plan.packing(index).map_or_else(String::new, packed),
                    copy: is_staged.then(copy_in).transpose()?.map(|copy| (copy, bytes)),
                    plan: plan.clone(),
                });
            } else if is_staged {
                let (view, copy) = (Slot::Operand(index), Slot::Scratch(scratch.take(bytes)));
                let mut step = |plan: Arc<RawPlan>, from, to| Step {
                    arguments: vec![from, to, Slot::Scratch(scratch.take(plan.workspace_bytes))],
                    plan,
                };
                if operand.access != Access::Write {
                    recipe.steps.push(step(copy_in()?, view, copy));
                }
                if operand.is_written() {
                    after.push(step(
                        copy_plan(device, &operand.layout, &dense.layout, &mut copy_warm_ups)?,
                        copy,
                        view,
                    ));
                }
                arguments.push(copy);
                continue;
            }
            arguments.push(Slot::Operand(index));
        }
        arguments.push(Slot::Scratch(scratch.take(plan.workspace_bytes)));
        recipe.steps.push(Step { plan, arguments });
        recipe.steps.append(&mut after);
        recipe.scratch_bytes = scratch.0;
        recipe.copy_warm_ups = copy_warm_ups;
        device.open.check_fits(scratch.0)?;
        Ok(recipe)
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
    for other in &mut descriptor.operands {
        other.same_as.take_if(|&mut twin| twin == index || other.index == index);
    }
    true
}

/// A plan that takes the source, the destination and a workspace. A warm-up that it still needs is
/// added to `due`.
fn copy_plan(
    device: &Device,
    to: &Layout,
    from: &Layout,
    due: &mut Vec<WarmUp>,
) -> Result<Arc<RawPlan>> {
    let descriptor = Descriptor::new("map")
        .read(format!("{}x", Map::INPUT_PREFIX), from.as_real())
        .write("out", to.as_real())
        .set("expr", "x");
    let kernels = device.kernels()?;
    let menu = Menu::new(&kernels, &descriptor)?;
    let search = menu.start()?;
    // A warm-up can wait unless its failure would choose another algorithm.
    let mut recipe = if menu.algorithms.len() > 1 { menu.finish(search)? } else { search.recipe };
    due.extend(recipe.warm_up.take());
    let step = recipe.steps.pop();
    step.map(|step| step.plan).ok_or_else(|| Error::argument("an empty view", "needs no copy"))
}

impl Preparation {
    /// Makes the prepared form of the view that starts at `source`.
    ///
    /// # Safety
    /// `source` holds the whole view that the recipe was made for, on this device.
    pub unsafe fn run(&self, device: &OpenDevice, mut source: Block) -> Result<Block> {
        let copy = self
            .copy
            .as_ref()
            .map(|(plan, bytes)| (plan.execute, *bytes, Some(plan.workspace_bytes)));
        let pack =
            self.plan.packing(self.operand).map(|packing| (packing.pack, packing.bytes, None));
        for (entry, bytes, workspace) in copy.into_iter().chain(pack) {
            let target = device.allocate(Space::Device, bytes)?;
            let workspace =
                workspace.map(|bytes| device.allocate(Space::Device, bytes)).transpose()?;
            let arguments =
                [&source, &target].into_iter().chain(&workspace).map(|block| block.address);
            let mut claims = [Claim::read(&source.resource), Claim::write(&target.resource)];
            // SAFETY: the caller's promise, fresh memory of the sizes asked for, and `run_now`
            // returns after the launch.
            device.run_now(&mut claims, |stream| unsafe { stream.launch(entry, arguments) })?;
            source = target;
        }
        Ok(source)
    }
}
