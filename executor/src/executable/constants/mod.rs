//! Puts a program's constants on the device, each in the forms that its plans read.
//!
//! A form that the store already has is shared. For the others, a tensor is uploaded, or the
//! folded thunks are run. Memory that only serves to make a form is freed once that form is made. A
//! constant that is only read packed is uploaded or computed a part at a time, where its plans allow.
//!
//! A *part* is the range of a constant that is on the device while a plan packs it. A *slice* is one of
//! the thunks that a large folded `map` is cut into. A part of a derived constant takes a few slices.

mod folding;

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
use crate::{Layout, Program, Result};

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
            usage: HashMap::new(),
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
    /// Each buffer that a needed folded thunk names.
    usage: HashMap<usize, folding::Usage>,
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
        let schedule = self.schedule_folding();
        let folds = self.folds(&schedule);
        let mut buffers: Vec<_> = self.missing.keys().copied().collect();
        // A buffer may be held beside its forms for a moment. The largest do that while little else is.
        buffers.sort_by_key(|&buffer| Reverse(self.compiled.buffers.specs[buffer].bytes()));
        let total = folds.len() + buffers.len();
        let headroom = Headroom::new(total);
        let device = self.store.device.clone();
        let start_step = |step| {
            device.options().report("loading constants", step, total);
            device.options().check_cancelled()?;
            headroom.check(step)
        };

        for (step, fold) in folds.iter().enumerate() {
            start_step(step)?;
            self.fold(fold)?;
        }
        for (step, buffer) in (folds.len()..).zip(buffers) {
            start_step(step)?;
            self.finish(buffer)?;
        }
        Ok(())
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
        if !self.is_needed_whole(buffer) {
            return self.finish_from_parts(buffer, |loader, bytes| loader.upload(buffer, bytes));
        }
        for demand in self.missing.swap_remove(&buffer).unwrap_or_default() {
            let made = self.make(&demand);
            self.keep(&demand, made)?;
        }
        self.sources.remove(&buffer);
        Ok(())
    }

    /// Makes the missing forms of a buffer that is never whole on the device. `part` gives memory with
    /// the given bytes of it, aligned as they are in the whole.
    fn finish_from_parts(
        &mut self,
        buffer: usize,
        part: impl Fn(&Self, Range<usize>) -> Result<Block>,
    ) -> Result<()> {
        for demand in self.missing.swap_remove(&buffer).unwrap_or_default() {
            let view = &demand.view;
            let in_view =
                |bytes: Range<usize>| part(self, view.start + bytes.start..view.start + bytes.end);
            let made = match demand.preparation {
                // SAFETY: validation has kept the view inside its buffer, so each part holds its bytes.
                Some(preparation) => unsafe {
                    preparation.run_in_parts(&self.store.device.open, view.len(), in_view)
                },
                None => part(self, 0..self.compiled.buffers.specs[buffer].bytes()),
            };
            self.keep(&demand, made)?;
        }
        Ok(())
    }

    /// Keeps a form that has been made, and offers it to later programs.
    fn keep(&mut self, demand: &Demand<'a>, made: Result<Block>) -> Result<()> {
        let block = made.map_err(|it| it.in_thunk(&self.program.place(demand.position)))?;
        let key = self.key(demand.form);
        self.shared.share(key, &block);
        self.loaded.insert(demand.form, block);
        Ok(())
    }

    /// Whether all of a buffer is on the device anyway, or is best put there for its missing forms.
    fn is_needed_whole(&self, buffer: usize) -> bool {
        let demands = self.missing.get(&buffer).map_or(&[][..], Vec::as_slice);
        let spec = &self.compiled.buffers.specs[buffer];
        let read = demands.iter().map(|demand| demand.view.len()).fold(0, usize::saturating_add);
        spec.role != Role::Constant
            || self.sources.contains_key(&buffer)
            || demands.iter().any(|demand| demand.preparation.is_none())
            || read > spec.bytes().saturating_mul(MAX_READS)
            || self.is_shared_whole(buffer)
    }

    /// Whether another executable holds all of a buffer as it is.
    fn is_shared_whole(&self, buffer: usize) -> bool {
        self.shared.get(&self.key(Form::whole(buffer))).is_some()
    }

    /// New memory with these bytes of a tensor, aligned as they are in the whole.
    fn upload(&self, buffer: usize, bytes: Range<usize>) -> Result<Block> {
        let spec = &self.compiled.buffers.specs[buffer];
        let end = bytes.end.next_multiple_of(ALIGNMENT).min(spec.bytes());
        let aligned = (bytes.start / ALIGNMENT * ALIGNMENT).min(end);
        Ok(self.store.upload_part(spec, aligned..end)?.block.at(bytes.start % ALIGNMENT))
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
