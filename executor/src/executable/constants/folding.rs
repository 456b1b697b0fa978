//! Runs the thunks that compute derived constants.

use std::ops::Range;

use stream_executor_sdk::{ALIGNMENT, Access, Operand, Space};

use super::{Loader, MAX_READS};
use crate::compiler::PlannedThunk;
use crate::program::Role;
use crate::runtime::allocator::Block;
use crate::runtime::order::Claim;
use crate::{Buffer, DType, Error, Result, f16};

/// A constant is computed in parts only if no thunk writes more than one part in this many of it.
/// The thunks at the ends of a part run again for its neighbours.
const MIN_WRITERS: usize = 16;

/// Neighbouring thunks that fill one buffer, as the slices of a map do, or any one other thunk.
pub(super) struct Step<'a> {
    thunks: Vec<&'a PlannedThunk<'a>>,
    /// The buffer that the thunks write, if they write no other and do not read it.
    filled: Option<usize>,
    /// The buffers that no later step uses.
    last_uses: Vec<usize>,
}

/// How much of one buffer the views of the folded thunks reach over.
#[derive(Default)]
pub(super) struct Usage {
    total_bytes: usize,
    largest_bytes: usize,
}

impl<'a> Loader<'a, '_, '_> {
    /// The folded thunks that the missing forms depend on, in order.
    pub(super) fn schedule_folding(&mut self) -> Vec<Step<'a>> {
        let mut steps: Vec<Step<'a>> = Vec::new();
        for planned in self.compiled.folded.iter().rev() {
            let node = &planned.thunk.node;
            let is_wanted =
                |buffer| self.missing.contains_key(&buffer) || self.usage.contains_key(&buffer);
            if !node.operands().any(|(operand, buffer)| operand.is_written() && is_wanted(buffer)) {
                continue;
            }
            let filled = filled_by(planned);
            let mut step = steps
                .pop_if(|later| filled.is_some() && later.filled == filled)
                .unwrap_or(Step { thunks: Vec::new(), filled, last_uses: Vec::new() });
            step.thunks.push(planned);
            for (operand, buffer) in node.operands() {
                let usage = self.usage.entry(buffer).or_insert_with(|| {
                    step.last_uses.push(buffer);
                    Usage::default()
                });
                let bytes = operand.byte_range().len();
                usage.total_bytes = usage.total_bytes.saturating_add(bytes);
                usage.largest_bytes = usage.largest_bytes.max(bytes);
            }
            steps.push(step);
        }
        steps.reverse();
        for step in &mut steps {
            step.thunks.reverse();
        }
        steps
    }

    /// Runs a step, makes the forms of the buffers that it is the last to use, and lets go of those.
    pub(super) fn fold(&mut self, step: &Step<'a>) -> Result<()> {
        let deferred = step.filled.filter(|&buffer| self.can_be_packed_in_parts(step, buffer));
        for PlannedThunk { thunk, .. } in &step.thunks {
            for &buffer in &thunk.node.buffers {
                if Some(buffer) != deferred && !self.is_read_in_parts(buffer) {
                    let place = self.program.place(thunk.position());
                    self.source(buffer).map_err(|error| error.in_thunk(&place))?;
                }
            }
        }
        match deferred {
            Some(buffer) => {
                self.finish_from_parts(buffer, |loader, bytes| loader.compute(step, buffer, bytes))?
            }
            None => step.thunks.iter().try_for_each(|planned| self.run(planned, None))?,
        }
        step.last_uses.iter().try_for_each(|&buffer| self.finish(buffer))
    }

    /// Whether `buffer`, which `step` fills, is only wanted packed, and need never be whole.
    fn can_be_packed_in_parts(&self, step: &Step<'_>, buffer: usize) -> bool {
        let demands = self.missing.get(&buffer).map_or(&[][..], Vec::as_slice);
        let max_bytes = self.compiled.buffers.specs[buffer].bytes() / MIN_WRITERS;
        matches!(demands, [only] if only.preparation.is_some())
            && step.last_uses.contains(&buffer)
            && !self.sources.contains_key(&buffer)
            && self.usage[&buffer].largest_bytes <= max_bytes
    }

    /// Whether `buffer` is a tensor of which each folded thunk is best given only its own view.
    fn is_read_in_parts(&self, buffer: usize) -> bool {
        let spec = &self.compiled.buffers.specs[buffer];
        let Usage { total_bytes, largest_bytes } = self.usage[&buffer];
        spec.role == Role::Constant
            && largest_bytes <= spec.bytes() / 2
            && total_bytes <= spec.bytes().saturating_mul(MAX_READS)
            && !self.is_shared_whole(buffer)
    }

    /// New memory with these bytes of the buffer that `step` fills.
    fn compute(&self, step: &Step<'_>, buffer: usize, bytes: Range<usize>) -> Result<Block> {
        let written = |planned: &PlannedThunk<'_>| {
            let view = planned.thunk.node.operands().find(|&(_, its)| its == buffer);
            view.map_or(0..0, |(operand, _)| operand.byte_range())
        };
        let overlaps = |range: Range<usize>| range.start < bytes.end && bytes.start < range.end;
        let writers = step.thunks.iter().copied().filter(|planned| overlaps(written(planned)));
        let ranges = writers.clone().map(written);
        let start = ranges.clone().fold(bytes.start, |start, range| start.min(range.start));
        let end = ranges.fold(bytes.end, |end, range| end.max(range.end));

        // The views keep the alignment that they were planned for.
        let start = start / ALIGNMENT * ALIGNMENT;
        let size = end.next_multiple_of(ALIGNMENT) - start;
        let part = Part { block: self.store.device.open.allocate(Space::Device, size)?, start };
        part.block.keep_out_of_pool();
        for planned in writers {
            self.run(planned, Some(&part))?;
        }
        Ok(part.at(bytes.start))
    }

    /// Runs a folded thunk, and waits for it. It writes to `target`, or else to the whole buffers.
    fn run(&self, planned: &PlannedThunk<'_>, target: Option<&Part>) -> Result<()> {
        let place = || self.program.place(planned.thunk.position());
        let locate = |(operand, buffer): (&Operand, usize)| {
            let bytes = operand.byte_range();
            match (self.sources.get(&buffer), target) {
                (Some(whole), _) => Ok(whole.at(bytes.start)),
                (None, Some(part)) if operand.is_written() => Ok(part.at(bytes.start)),
                (None, _) => self.upload(buffer, bytes),
            }
        };
        let blocks = planned.thunk.node.operands().map(locate).collect::<Result<Vec<_>>>();
        // SAFETY: validation has kept each view inside its buffer, and each block holds all of one.
        let ran = blocks.and_then(|blocks| unsafe { self.launch(planned, &blocks) });
        ran.map_err(|error| error.in_thunk(&place()))
    }

    /// # Safety
    /// Each operand's view starts at its block, which holds all of that view.
    unsafe fn launch(&self, planned: &PlannedThunk<'_>, blocks: &[Block]) -> Result<()> {
        let PlannedThunk { thunk, op } = planned;
        let operands = || thunk.node.descriptor.operands.iter().zip(blocks);
        let claim = |(operand, block): (&Operand, &Block)| {
            let claim = if operand.is_written() { Claim::update } else { Claim::read };
            claim(&block.resource)
        };
        let mut claims: Vec<_> = operands().map(claim).collect();
        let device = &self.store.device.open;
        let scratch = device.allocate(Space::Device, op.scratch_bytes)?;
        // SAFETY: each block holds its view, and is claimed. The op was lowered for those views with
        // none prepared, and `run_now` returns after the work.
        device.run_now(&mut claims, |stream| unsafe {
            op.enqueue(stream, |index| blocks[index].address, scratch.address)
        })?;
        let mut checked = operands().filter(|(it, _)| thunk.may_overflow && it.is_written());
        checked.try_for_each(|(operand, block)| self.check_finite(block, operand.span()))
    }

    /// Fails if `len` weights of `f16`, which a pass has scaled, hold an infinity or a NaN.
    fn check_finite(&self, block: &Block, len: usize) -> Result<()> {
        let weights = Buffer::within(block.clone(), DType::F16, len, &self.store.device);
        if weights.to_vec::<f16>()?.iter().all(|weight| weight.is_finite()) {
            return Ok(());
        }
        Err(Error::data("a weight", "is past the range of f16 once it is scaled"))
    }
}

/// The buffer that a thunk writes, if it writes no other and does not read that one.
fn filled_by(planned: &PlannedThunk<'_>) -> Option<usize> {
    let node = &planned.thunk.node;
    let (_, written) = node.operands().find(|(operand, _)| operand.access == Access::Write)?;
    let involves_result =
        |&(operand, buffer): &(&Operand, usize)| operand.is_written() || buffer == written;
    (node.operands().filter(involves_result).count() == 1).then_some(written)
}

/// Memory that holds the bytes of a buffer from `start` on.
struct Part {
    block: Block,
    start: usize,
}

impl Part {
    /// The memory from this byte of the buffer on.
    fn at(&self, byte: usize) -> Block {
        self.block.at(byte - self.start)
    }
}
