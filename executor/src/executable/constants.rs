//! Puts a program's constants on the device, each in the forms that its plans read.
//!
//! A form that the store already has is shared. For the others, a tensor is uploaded, or the
//! folded thunks are run. Memory that only serves to make a form is freed as soon as it has. A tensor
//! that no thunk reads as it is goes to the device a part at a time, where its plans allow that.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use indexmap::IndexMap;
use stream_executor_sdk::{ALIGNMENT, Operand, Space};

use super::store::{ConstantKey, ConstantSource, SharedConstants, Store};
use crate::base::headroom::Headroom;
use crate::compiler::{Compiled, PlannedThunk};
use crate::planning::lowered::{LoweredOp, Preparation};
use crate::program::Role;
use crate::runtime::allocator::Block;
use crate::runtime::order::Claim;
use crate::{Buffer, DType, Error, Layout, Program, Result, f16};

/// A tensor is uploaded whole if uploading each view of it would read it more often than this.
const MAX_READS: usize = 4;

/// The memory of each form of a constant that some thunk reads.
pub(super) struct Constants<'a>(HashMap<Form<'a>, Block>);

/// A whole constant, or a view of it as a plan has had it prepared.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Form<'a> {
    buffer: usize,
    /// The view, and the key of its preparation.
    prepared: Option<(&'a Layout, &'a str)>,
}

impl<'a> Form<'a> {
    pub fn whole(buffer: usize) -> Self {
        Self { buffer, prepared: None }
    }

    /// The form in which `op` reads `operand`, a view of the constant `buffer`.
    pub fn read_by(op: &'a LoweredOp, operand: &'a Operand, buffer: usize) -> Self {
        let preparation = op.preparation(operand.index);
        Self { buffer, prepared: preparation.map(|it| (&operand.layout, it.key.as_str())) }
    }
}

impl<'a> Constants<'a> {
    pub fn load(program: &Program, compiled: &'a Compiled<'a>, store: &Store<'_>) -> Result<Self> {
        let mut shared = store.constants.lock();
        shared.forget_freed();
        let mut loader = Loader {
            program,
            compiled,
            store,
            shared: &mut shared,
            loaded: HashMap::new(),
            missing: IndexMap::new(),
            sources: HashMap::new(),
        };
        loader.find_missing()?;
        loader.load_missing()?;
        Ok(Self(loader.loaded))
    }

    /// `form` is one that a thunk of the program reads.
    pub fn block(&self, form: Form<'a>) -> &Block {
        &self.0[&form]
    }

    pub fn into_blocks(self) -> Vec<Block> {
        self.0.into_values().collect()
    }
}

/// A form that has to be made.
struct Demand<'a> {
    form: Form<'a>,
    preparation: Option<&'a Preparation>,
    /// The bytes of its buffer that the view which is to be prepared reaches over.
    view: Range<usize>,
    /// The position of the first thunk that reads it.
    position: usize,
}

struct Loader<'a, 'b, 'data> {
    program: &'b Program,
    compiled: &'a Compiled<'a>,
    store: &'b Store<'data>,
    shared: &'b mut SharedConstants,
    loaded: HashMap<Form<'a>, Block>,
    /// The forms of each buffer that are yet to be made.
    missing: IndexMap<usize, Vec<Demand<'a>>>,
    /// The whole buffers that forms are being made from.
    sources: HashMap<usize, Block>,
}

impl<'a> Loader<'a, '_, '_> {
    /// Takes from the store the forms that it has, and notes the others as missing.
    fn find_missing(&mut self) -> Result<()> {
        let compiled = self.compiled;
        let headroom = Headroom::new(compiled.thunks.len());
        let mut seen = HashSet::new();
        for (index, PlannedThunk { thunk, op }) in compiled.thunks.iter().enumerate() {
            headroom.check(index)?;
            let node = &thunk.node;
            for (operand, buffer) in node.operands() {
                let form = Form::read_by(op, operand, buffer);
                if !compiled.buffers.is_constant(buffer) || !seen.insert(form) {
                    continue;
                }
                if let Some(block) = self.shared.get(&self.key(form)) {
                    self.loaded.insert(form, block);
                } else {
                    let preparation = op.preparation(operand.index);
                    let view = operand.byte_range();
                    let demand = Demand { form, preparation, view, position: thunk.position() };
                    self.missing.entry(buffer).or_default().push(demand);
                }
            }
        }
        Ok(())
    }

    fn load_missing(&mut self) -> Result<()> {
        let folded = &self.compiled.folded;
        let FoldingSchedule { needed, last_use } = self.schedule_folding();
        let mut buffers: Vec<_> = self.missing.keys().copied().collect();
        // A buffer may be held beside its forms for a moment. The largest do that while little else is.
        buffers.sort_by_key(|&buffer| Reverse(self.compiled.buffers.specs[buffer].bytes()));
        let total = needed.len() + buffers.len();
        let headroom = Headroom::new(total);
        let device = self.store.device.clone();
        let start_step = |step| {
            device.options().report("loading constants", step, total);
            device.options().check_cancelled()?;
            headroom.check(step)
        };

        for (step, &index) in needed.iter().enumerate() {
            start_step(step)?;
            let thunk = &folded[index].thunk;
            let ran = self.run(&folded[index]);
            ran.map_err(|error| error.in_thunk(&self.program.place(thunk.position())))?;
            for buffer in thunk.node.buffers.iter().filter(|&buffer| last_use[buffer] == index) {
                self.finish(*buffer)?;
            }
        }
        for (step, buffer) in (needed.len()..).zip(buffers) {
            start_step(step)?;
            self.finish(buffer)?;
        }
        Ok(())
    }

    /// Finds the folded thunks that the missing forms depend on.
    fn schedule_folding(&self) -> FoldingSchedule {
        let mut schedule = FoldingSchedule::default();
        for (index, PlannedThunk { thunk, .. }) in self.compiled.folded.iter().enumerate().rev() {
            let node = &thunk.node;
            let is_wanted = |buffer: &usize| {
                self.missing.contains_key(buffer) || schedule.last_use.contains_key(buffer)
            };
            let mut written = node.descriptor.operands.iter().filter(|it| it.is_written());
            if written.any(|operand| is_wanted(&node.buffers[operand.index])) {
                schedule.needed.push(index);
                for &buffer in &node.buffers {
                    schedule.last_use.entry(buffer).or_insert(index);
                }
            }
        }
        schedule.needed.reverse();
        schedule
    }

    /// Runs a folded thunk, and waits for it.
    fn run(&mut self, PlannedThunk { thunk, op }: &PlannedThunk) -> Result<()> {
        let node = &thunk.node;
        let mut addresses = Vec::new();
        let mut claims = Vec::new();
        for (operand, buffer) in node.operands() {
            let block = self.source(buffer)?;
            addresses.push(block.address + operand.byte_range().start);
            let claim = if operand.is_written() { Claim::update } else { Claim::read };
            claims.push(claim(&block.resource));
        }
        let device = &self.store.device.open;
        let scratch = device.allocate(Space::Device, op.scratch_bytes)?;
        // SAFETY: each operand is a validated view of a whole buffer, which is claimed. The op was
        // lowered for those views with none prepared, and `run_now` returns after the work.
        device.run_now(&mut claims, |stream| unsafe {
            op.enqueue(stream, |index| addresses[index], scratch.address)
        })?;
        let mut written = node.operands().filter(|(operand, _)| operand.is_written());
        if thunk.may_overflow {
            written.try_for_each(|(_, it)| self.check_finite(it))
        } else {
            Ok(())
        }
    }

    /// Fails if a buffer of `f16` weights that a pass has scaled holds an infinity or a NaN.
    fn check_finite(&mut self, buffer: usize) -> Result<()> {
        let len = self.compiled.buffers.specs[buffer].elements();
        let weights = Buffer::within(self.source(buffer)?, DType::F16, len, &self.store.device);
        if weights.to_vec::<f16>()?.iter().all(|weight| weight.is_finite()) {
            return Ok(());
        }
        Err(Error::data("a weight", "is past the range of f16 once it is scaled"))
    }

    /// The memory of a whole buffer: a tensor's copy, or room for folded thunks to fill.
    fn source(&mut self, buffer: usize) -> Result<Block> {
        if let Some(block) = self.sources.get(&buffer) {
            return Ok(block.clone());
        }
        let spec = &self.compiled.buffers.specs[buffer];
        let block = if spec.role != Role::Constant {
            self.store.device.open.allocate(Space::Device, spec.bytes())?
        } else if let Some(shared) = self.shared.get(&self.key(Form::whole(buffer))) {
            shared
        } else {
            self.store.upload(spec)?.block
        };
        self.sources.insert(buffer, block.clone());
        Ok(block)
    }

    /// Makes the missing forms of a buffer that no folded thunk will touch again, and lets go of it.
    fn finish(&mut self, buffer: usize) -> Result<()> {
        let demands = self.missing.swap_remove(&buffer).unwrap_or_default();
        let is_needed_whole = self.is_needed_whole(buffer, &demands);
        for demand in demands {
            let made = match demand.preparation {
                Some(preparation) if !is_needed_whole => {
                    self.prepare_from_tensor(&demand, preparation)
                }
                _ => self.make(&demand),
            };
            let block = made.map_err(|it| it.in_thunk(&self.program.place(demand.position)))?;
            let key = self.key(demand.form);
            self.shared.share(key, &block);
            self.loaded.insert(demand.form, block);
        }
        self.sources.remove(&buffer);
        Ok(())
    }

    /// Whether all of a buffer is on the device anyway, or is best put there for these forms.
    fn is_needed_whole(&self, buffer: usize, demands: &[Demand<'_>]) -> bool {
        let spec = &self.compiled.buffers.specs[buffer];
        let read = demands.iter().map(|demand| demand.view.len()).fold(0, usize::saturating_add);
        spec.role != Role::Constant
            || self.sources.contains_key(&buffer)
            || demands.iter().any(|demand| demand.preparation.is_none())
            || read > spec.bytes().saturating_mul(MAX_READS)
            || self.shared.get(&self.key(Form::whole(buffer))).is_some()
    }

    /// Makes a prepared form from those parts of a tensor that its view reaches.
    fn prepare_from_tensor(&self, demand: &Demand<'_>, preparation: &Preparation) -> Result<Block> {
        let spec = &self.compiled.buffers.specs[demand.form.buffer];
        let upload = |part: Range<usize>| {
            // The view keeps the alignment that it was planned for.
            let start = demand.view.start + part.start;
            let end = (demand.view.start + part.end).next_multiple_of(ALIGNMENT).min(spec.bytes());
            let aligned = (start / ALIGNMENT * ALIGNMENT).min(end);
            Ok(self.store.upload_part(spec, aligned..end)?.block.at(start % ALIGNMENT))
        };
        // SAFETY: validation has kept the view inside its buffer, so each upload holds its part.
        unsafe { preparation.run_in_parts(&self.store.device.open, demand.view.len(), upload) }
    }

    fn make(&mut self, demand: &Demand<'_>) -> Result<Block> {
        let whole = self.source(demand.form.buffer)?;
        let Some(preparation) = demand.preparation else { return Ok(whole) };
        // SAFETY: validation has kept the view inside its buffer, all of which `whole` holds.
        unsafe { preparation.run(&self.store.device.open, whole.at(demand.view.start)) }
    }

    /// What the store calls a form.
    fn key(&self, form: Form<'_>) -> ConstantKey {
        let buffers = &self.compiled.buffers;
        let spec = &buffers.specs[form.buffer];
        let source = match buffers.derived.get(&form.buffer) {
            Some(&hash) => ConstantSource::Derived(hash),
            None => ConstantSource::Tensor(spec.name.clone()),
        };
        let prepared = form.prepared.map(|(view, key)| (view.clone(), key.to_owned()));
        ConstantKey { source, dtype: spec.dtype, bytes: spec.bytes(), prepared }
    }
}

#[derive(Default)]
struct FoldingSchedule {
    /// The indices of the folded thunks to run, in order.
    needed: Vec<usize>,
    /// The last of those that names each buffer.
    last_use: HashMap<usize, usize>,
}
