//! Runs the thunks that compute derived constants.

use std::ops::Range;

use stream_executor_sdk::{ALIGNMENT, Access, Operand, Space};

use super::{Loader, MAX_READS};
use crate::compiler::PlannedThunk;
use crate::compiler::slicing::SLICES;
use crate::program::Role;
use crate::runtime::allocator::Block;
use crate::runtime::order::Claim;
use crate::{Buffer, DType, Error, Result, f16};

/// A constant is computed in parts only if each of its thunks writes at most `1 / WRITER_DIVISOR` of
/// it, as the slices of a map do. A larger thunk would run again for each part that it overlaps.
const WRITER_DIVISOR: usize = SLICES / 4;
/// A tensor that several thunks read is uploaded whole if one reads over `1 / VIEW_DIVISOR` of it.
const VIEW_DIVISOR: usize = 4;

/// A folded thunk that some missing form depends on.
pub(super) struct Scheduled<'a> {
    planned: &'a PlannedThunk<'a>,
    /// The buffer that it writes, if it writes no other and does not read that one.
    filled: Option<usize>,
    /// The buffers that no later thunk uses. Its inputs come first, so that they are freed before its
    /// result is packed.
    last_uses: Vec<usize>,
}

/// The views that the scheduled thunks have of one buffer.
#[derive(Default)]
pub(super) struct Usage {
    count: usize,
    /// The sum of the views' spans.
    total_bytes: usize,
    /// The largest span.
    largest_bytes: usize,
}

/// One step of constant folding.
pub(super) enum FoldStep<'s, 'a> {
    /// A thunk that writes to whole buffers.
    Whole(&'s Scheduled<'a>),
    /// All the thunks that fill a buffer which is only wanted packed, and is never whole.
    InParts { buffer: usize, writers: &'s [Scheduled<'a>] },
}

impl<'a> Loader<'a, '_, '_> {
    /// The folded thunks that the missing forms depend on, in order. It notes their [`Usage`].
    pub(super) fn schedule_folding(&mut self) -> Vec<Scheduled<'a>> {
        let mut schedule = Vec::new();
        for planned in self.compiled.folded.iter().rev() {
            let mut operands: Vec<_> = planned.thunk.node.operands().collect();
            let is_wanted =
                |buffer| self.missing.contains_key(&buffer) || self.usage.contains_key(&buffer);
            if !operands.iter().any(|&(operand, buffer)| operand.is_written() && is_wanted(buffer))
            {
                continue;
            }
            operands.sort_by_key(|(operand, _)| operand.is_written());
            let mut last_uses = Vec::new();
            for (operand, buffer) in operands {
                let usage = self.usage.entry(buffer).or_default();
                if usage.count == 0 {
                    last_uses.push(buffer);
                }
                let bytes = operand.byte_range().len();
                usage.count += 1;
                usage.total_bytes = usage.total_bytes.saturating_add(bytes);
                usage.largest_bytes = usage.largest_bytes.max(bytes);
            }
            schedule.push(Scheduled { planned, filled: filled_by(planned), last_uses });
        }
        schedule.reverse();
        schedule
    }

    /// The steps that run `schedule`.
    pub(super) fn folds<'s>(&self, schedule: &'s [Scheduled<'a>]) -> Vec<FoldStep<'s, 'a>> {
        let mut folds = Vec::new();
        for writers in schedule.chunk_by(|a, b| a.filled == b.filled) {
            match writers[0].filled {
                Some(buffer) if self.can_be_packed_in_parts(buffer, writers.len()) => {
                    folds.push(FoldStep::InParts { buffer, writers });
                }
                _ => folds.extend(writers.iter().map(FoldStep::Whole)),
            }
        }
        folds
    }

    /// Runs a step, makes the forms of the buffers that it is the last to use, and lets go of those.
    pub(super) fn fold(&mut self, fold: &FoldStep<'_, 'a>) -> Result<()> {
        let thunks = match *fold {
            FoldStep::Whole(scheduled) => {
                self.load_operands(scheduled.planned, None)?;
                self.run(scheduled.planned, None)?;
                std::slice::from_ref(scheduled)
            }
            FoldStep::InParts { buffer, writers } => {
                writers.iter().try_for_each(|it| self.load_operands(it.planned, Some(buffer)))?;
                self.finish_from_parts(buffer, |loader, bytes| {
                    loader.compute(writers, buffer, bytes)
                })?;
                writers
            }
        };
        thunks.iter().flat_map(|it| &it.last_uses).try_for_each(|&buffer| self.finish(buffer))
    }

    /// Puts the buffers that a thunk needs whole on the device, except for `skipped`.
    fn load_operands(&mut self, planned: &PlannedThunk<'_>, skipped: Option<usize>) -> Result<()> {
        let thunk = &planned.thunk;
        for &buffer in &thunk.node.buffers {
            if Some(buffer) != skipped && !self.is_uploaded_by_view(buffer) {
                let loaded = self.source(buffer);
                loaded.map_err(|error| error.in_thunk(&self.program.place(thunk.position())))?;
            }
        }
        Ok(())
    }

    /// Whether `buffer` is wanted in one packed form, and only its `writer_count` small writers use it.
    fn can_be_packed_in_parts(&self, buffer: usize, writer_count: usize) -> bool {
        let demands = self.missing.get(&buffer).map_or(&[][..], Vec::as_slice);
        let usage = &self.usage[&buffer];
        matches!(demands, [only] if only.preparation.is_some())
            && usage.count == writer_count
            && usage.largest_bytes <= self.compiled.buffers.specs[buffer].bytes() / WRITER_DIVISOR
    }

    /// Whether each folded thunk uploads only its own view of `buffer`, just before it runs.
    fn is_uploaded_by_view(&self, buffer: usize) -> bool {
        let spec = &self.compiled.buffers.specs[buffer];
        let usage = &self.usage[&buffer];
        let has_one_use = usage.count == 1 && !self.missing.contains_key(&buffer);
        let has_small_views = usage.largest_bytes <= spec.bytes() / VIEW_DIVISOR
            && usage.total_bytes <= spec.bytes().saturating_mul(MAX_READS);
        spec.role == Role::Constant
            && (has_one_use || has_small_views)
            && !self.is_shared_whole(buffer)
    }

    /// New memory with these bytes of the buffer that `writers` fill.
    fn compute(
        &self,
        writers: &[Scheduled<'_>],
        buffer: usize,
        bytes: Range<usize>,
    ) -> Result<Block> {
        let written = |planned: &PlannedThunk<'_>| {
            let view = planned.thunk.node.operands().find(|&(_, its)| its == buffer);
            view.map_or(0..0, |(operand, _)| operand.byte_range())
        };
        let overlaps = |range: Range<usize>| range.start < bytes.end && bytes.start < range.end;
        let writers =
            writers.iter().map(|it| it.planned).filter(|planned| overlaps(written(planned)));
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
