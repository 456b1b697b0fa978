//! `attention`, a block of keys at a time with a running softmax, so that no matrix of scores is
//! ever held whole.
//!
//! A task packs each block of keys and of values once. Its queries then go through them a few at a
//! time, so that their scores stay in L1.

use std::ops::Range;

use stream_executor_sdk::expr::Unary;
use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{DType, NativeStream, Operand, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{
    Arithmetic, PRODUCT_PERIOD, ProductTotals, Real, each, each_with, unary, unsupported_type,
};
use crate::product::{DotKernel, DotVectors, Kernels, Panels, ROWS, Right, Strided, dot_kernel};
use crate::view::{Line, Walk};

/// The queries whose scores are held at once.
const GROUP: usize = 2 * ROWS;
/// The fewest and the most queries of a task. With fewer, packing would take too large a share.
const MIN_QUERIES: usize = 4 * GROUP;
const MAX_QUERIES: usize = 22 * GROUP;
const TASKS_PER_THREAD: usize = 3;
/// The keys of one block.
const KEYS: usize = 256;
/// The distance between rows of scores. Rows that are not a power of two apart do not evict each
/// other from the cache.
const KEYS_STRIDE: usize = KEYS + 16;
/// With at most this many queries, as in decoding, transposing the keys is not worth its cost.
const FEW_QUERIES: usize = 2;

struct AttentionPlan {
    machine: &'static Machine,
    kernels: Kernels<f32>,
    dots: DotKernel<f32>,
    op: Attention,
    /// The keys of one head as the columns of a matrix, and its values as the rows of one.
    keys: Right,
    values: Right,
    /// The width of a value, in whole vectors.
    width: usize,
    queries_in_task: usize,
    regions: Scratch,
    workspace: Workspace,
}

/// What each worker has for itself.
struct Scratch {
    /// The task's queries, scaled.
    queries: Region<f32>,
    /// The panels of a block.
    keys: Region<f32>,
    values: Region<f32>,
    /// The scores of a group of queries.
    scores: Region<f32>,
    /// The weighted sum of the values so far, for each query.
    results: Region<f32>,
    /// The totals behind those sums, if there are many blocks.
    totals: Region<f64>,
}

pub(super) fn plan(machine: &'static Machine, op: Attention) -> Result<Box<dyn Plan>> {
    if Arithmetic::of(op.q.dtype)? != Arithmetic::F32 {
        return Err(unsupported_type(op.q.dtype));
    }
    let kernels = Kernels::new(machine.isa);
    let width = op.width.next_multiple_of(kernels.lanes);
    let wanted_tasks = (TASKS_PER_THREAD * machine.threads.count()).div_ceil(op.batch * op.heads);
    let tasks = wanted_tasks.min(op.queries / MIN_QUERIES).max(op.queries.div_ceil(MAX_QUERIES));
    let queries_in_task = op.queries.div_ceil(tasks).next_multiple_of(GROUP).min(op.queries);
    let mut workspace = Workspace::default();
    let totals =
        ProductTotals::len_for(op.keys.div_ceil(KEYS), queries_in_task.saturating_mul(width));
    let totals = workspace.per_worker(machine, totals);
    let mut matrix =
        |rows: usize, columns| workspace.per_worker(machine, rows.saturating_mul(columns));
    let regions = Scratch {
        queries: matrix(queries_in_task, op.depth),
        keys: matrix(op.depth, KEYS),
        values: matrix(KEYS, op.width.next_multiple_of(kernels.width(op.width))),
        scores: matrix(GROUP, KEYS_STRIDE),
        results: matrix(queries_in_task, width),
        totals,
    };
    Ok(Box::new(AttentionPlan {
        machine,
        kernels,
        dots: dot_kernel(machine.isa, op.k.dtype),
        keys: Right::new(&op.k, Walk::new(&[op.depth], [&[op.k.strides[3]]]), op.k.strides[1]),
        values: Right::new(&op.v, Walk::new(&[op.keys], [&[op.v.strides[1]]]), op.v.strides[3]),
        op,
        width,
        queries_in_task,
        regions,
        workspace,
    }))
}

/// The features at position `at` of a tensor at `base`.
fn line(operand: &Operand, base: Address, at: [usize; 3]) -> Line {
    let offset = at.iter().zip(&operand.strides).map(|(index, stride)| index * stride).sum();
    Line { start: base.add(offset, operand.dtype), dtype: operand.dtype, step: operand.strides[3] }
}

/// Where the operands of one launch are.
#[derive(Clone, Copy)]
struct Addresses {
    q: Address,
    k: Address,
    v: Address,
    out: Address,
    mask: Option<Address>,
    workspace: Address,
}

/// One head of one sequence, in one launch.
struct Head {
    at: Addresses,
    sequence: usize,
    index: usize,
    /// The number of keys that count.
    length: usize,
}

/// The softmax of one query, over the keys so far.
#[derive(Clone, Copy)]
struct Running {
    peak: f32,
    /// The sum of the weights, each relative to that of the peak.
    total: f64,
}

impl AttentionPlan {
    /// The keys that a query sees, before any mask.
    #[inline(always)]
    fn visible(&self, head: &Head, query: usize) -> Range<usize> {
        let op = &self.op;
        let lined_up = query + 1 + head.length;
        let start = op.window.map_or(0, |window| lined_up.saturating_sub(op.queries + window));
        start..if op.causal { lined_up.saturating_sub(op.queries) } else { head.length }
    }

    /// The key or the value at `position`, for a head.
    fn cached(&self, operand: &Operand, base: Address, head: &Head, position: usize) -> Line {
        line(
            operand,
            base,
            [head.sequence, position, head.index / (self.op.heads / self.op.groups)],
        )
    }

    /// Packs a block of keys, unless the queries are so few that they read them where they lie.
    ///
    /// # Safety
    /// The head has these keys.
    #[inline(always)]
    unsafe fn key_panels(
        &self,
        head: &Head,
        block: Range<usize>,
        copy: &mut [f32],
    ) -> Option<Panels<f32>> {
        if self.op.queries <= FEW_QUERIES {
            return None;
        }
        let width = self.kernels.width(KEYS);
        let base = self.cached(&self.op.k, head.at.k, head, 0).start;
        // SAFETY: the head has these keys.
        unsafe { self.keys.pack(self.machine.isa, base, 0..self.op.depth, block, copy, width) };
        let panel_stride = self.op.depth * width;
        Some(Panels {
            start: copy.as_ptr(),
            count: KEYS / width,
            columns: width,
            row_stride: width,
            panel_stride,
        })
    }

    /// A block of values as panels: where they lie if a single tile can read them there.
    ///
    /// # Safety
    /// The head has these values.
    #[inline(always)]
    unsafe fn value_panels(
        &self,
        head: &Head,
        block: Range<usize>,
        copy: &mut [f32],
    ) -> Panels<f32> {
        let op = &self.op;
        let columns = self.kernels.width(op.width);
        let count = op.width.div_ceil(columns);
        if let Some(row_stride) = self.values.row_stride::<f32>()
            && op.queries <= ROWS
            && op.width == self.width
        {
            let start = self.cached(&op.v, head.at.v, head, block.start).start.get();
            return Panels { start, count, columns, row_stride, panel_stride: columns };
        }
        let panel_stride = block.len() * columns;
        let base = self.cached(&op.v, head.at.v, head, 0).start;
        // SAFETY: the head has these values.
        unsafe { self.values.pack(self.machine.isa, base, block, 0..op.width, copy, columns) };
        Panels { start: copy.as_ptr(), count, columns, row_stride: columns, panel_stride }
    }

    /// The scores of one query, as dot products with the keys from `first` on where they lie.
    ///
    /// # Safety
    /// The head has this query, and a key for each score.
    #[inline(always)]
    unsafe fn score_one(&self, head: &Head, query: usize, first: usize, scores: &mut [f32]) {
        let op = &self.op;
        let query = line(&op.q, head.at.q, [head.sequence, query, head.index]);
        let query = DotVectors { start: query.start, stride: 0, step: query.step };
        let key = self.cached(&op.k, head.at.k, head, first);
        let keys = DotVectors { start: key.start, stride: op.k.strides[1], step: key.step };
        // SAFETY: the keys have the type and the length of the query.
        unsafe { (self.dots)(query, keys, op.depth, scores) };
        each(scores, |score| score * op.scale as f32);
    }

    /// Applies any soft cap and any mask to the scores of one query, for the keys from `first` on.
    ///
    /// # Safety
    /// The head has this query, and a key for each score.
    #[inline(always)]
    unsafe fn apply_mask(
        &self,
        head: &Head,
        query: usize,
        first: usize,
        scores: &mut [f32],
        spare: &mut [f32; KEYS],
    ) {
        let isa = self.machine.isa;
        if let Some(bound) = self.op.softcap.map(|bound| bound as f32) {
            each(scores, |score| score / bound);
            unary(isa, Unary::Tanh, scores);
            each(scores, |share| share * bound);
        }
        let Some((mask, base)) = self.op.mask.as_ref().zip(head.at.mask) else { return };
        let mask = line(mask, base, [head.sequence, head.index, query]).skip(first);
        // SAFETY: the mask has an element for each score.
        let values = unsafe { mask.borrow(isa, &mut spare[..scores.len()]) };
        if mask.dtype == DType::Bool {
            each_with(
                scores,
                values,
                |score, seen| if seen == 0.0 { f32::NEG_INFINITY } else { score },
            );
        } else {
            let hides = |bias| bias <= Attention::MAX_HIDING_BIAS;
            each_with(scores, values, |score, bias| if hides(bias) { bias } else { score + bias });
        }
    }

    /// Turns the scores of one query into weights, and scales its `results` so far to match them.
    /// `totals` are those behind the results, if any.
    #[inline(always)]
    fn weigh(
        &self,
        running: &mut Running,
        scores: &mut [f32],
        results: &mut [f32],
        totals: &mut [f64],
    ) {
        let isa = self.machine.isa;
        let peak = f32::largest(isa, scores).max(running.peak);
        if peak > running.peak && running.total != 0.0 {
            let decay = (running.peak - peak).exp();
            each(results, |x| x * decay);
            each(totals, |x| x * f64::from(decay));
            running.total *= f64::from(decay);
        }
        running.peak = peak;
        // Until some score is finite, there is nothing to measure from.
        let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
        running.total += f64::from(f32::exponentiate(isa, scores, shift));
    }

    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has these queries.
    #[inline(always)]
    unsafe fn run(&self, head: &Head, rows: Range<usize>, worker: usize) {
        let op = &self.op;
        let isa = self.machine.isa;
        let width = self.width;
        let Scratch { queries, keys, values, scores, results, totals } = self.regions;
        // SAFETY: only this worker uses its regions.
        let mut totals = ProductTotals::new(unsafe { totals.slice(head.at.workspace, worker) });
        // SAFETY: only this worker uses its regions.
        let [queries, keys, values, scores, results] = [queries, keys, values, scores, results]
            .map(|it| unsafe { it.slice(head.at.workspace, worker) });
        let scaled = if op.queries <= FEW_QUERIES { 0..0 } else { rows.clone() };
        for (query, row) in scaled.zip(queries.chunks_mut(op.depth)) {
            // SAFETY: the head has this query.
            unsafe { line(&op.q, head.at.q, [head.sequence, query, head.index]).read(isa, row) };
            each(row, |x| x * op.scale as f32);
        }
        results.fill(0.0);
        let mut softmaxes = [Running { peak: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
        let mut spare = [0.0; KEYS];

        // Blocks and groups are the same however the queries are shared out, and so are the sums.
        let start = self.visible(head, rows.start).start / KEYS * KEYS;
        let end = self.visible(head, rows.end - 1).end;
        for first in (start..end).step_by(KEYS) {
            let block = first..end.min(first + KEYS);
            if (first / KEYS).is_multiple_of(PRODUCT_PERIOD) {
                totals.take(results);
            }
            // SAFETY: no key past the sequence's length is visible.
            let (key_panels, value_panels) = unsafe {
                (
                    self.key_panels(head, block.clone(), keys),
                    self.value_panels(head, block.clone(), values),
                )
            };
            for offset in (0..rows.len()).step_by(GROUP) {
                let group = rows.start + offset..rows.end.min(rows.start + offset + GROUP);
                let in_block = |key: usize| key.clamp(first, block.end) - first;
                // The keys of the block that some query of the group sees.
                let skipped = in_block(self.visible(head, group.start).start);
                let count = in_block(self.visible(head, group.end - 1).end);
                if skipped >= count {
                    continue;
                }
                if let Some(panels) = key_panels {
                    let a =
                        Strided { data: queries[offset * op.depth..].as_ptr(), stride: op.depth };
                    let c = Strided { data: scores.as_mut_ptr(), stride: KEYS_STRIDE };
                    // SAFETY: the regions hold this group, and a block is made of whole panels.
                    unsafe {
                        self.kernels.multiply([group.len(), count, op.depth], a, panels, c, false)
                    };
                }
                for (query, row) in group.clone().zip(scores.chunks_mut(KEYS_STRIDE)) {
                    let visible = self.visible(head, query);
                    let (seen, hidden) =
                        row[skipped..count].split_at_mut(in_block(visible.end) - skipped);
                    hidden.fill(0.0);
                    // SAFETY: the head has this query and these keys.
                    unsafe {
                        if key_panels.is_none() {
                            self.score_one(head, query, first + skipped, seen);
                        }
                        self.apply_mask(head, query, first + skipped, seen, &mut spare);
                    }
                    let early = (in_block(visible.start) - skipped).min(seen.len());
                    seen[..early].fill(f32::NEG_INFINITY);
                    let index = query - rows.start;
                    let own = index * width..(index + 1) * width;
                    let own_totals = totals.values().get_mut(own.clone()).unwrap_or_default();
                    self.weigh(&mut softmaxes[index], seen, &mut results[own], own_totals);
                }
                let a = Strided { data: scores[skipped..].as_ptr(), stride: KEYS_STRIDE };
                let start = value_panels.start.wrapping_add(skipped * value_panels.row_stride);
                let b = Panels { start, ..value_panels };
                let c = Strided { data: results[offset * width..].as_mut_ptr(), stride: width };
                // SAFETY: the regions hold this group, and the panels these values.
                unsafe {
                    self.kernels.multiply([group.len(), op.width, count - skipped], a, b, c, true)
                };
            }
        }

        totals.add_to(results);
        for ((query, row), Running { total, .. }) in
            rows.zip(results.chunks_mut(width)).zip(softmaxes)
        {
            if total == 0.0 {
                row.fill(0.0)
            } else {
                each(row, |x| x * (1.0 / total) as f32)
            }
            // SAFETY: only this task has this query's result.
            unsafe {
                line(&op.out, head.at.out, [head.sequence, query, head.index])
                    .write(isa, &row[..op.width])
            };
        }
    }
}

impl Plan for AttentionPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let op = &self.op;
        let Machine { isa, threads, .. } = self.machine;
        let [q, k, v, out] = [&op.q, &op.k, &op.v, &op.out].map(|it| Address::of(it, arguments));
        let [lengths, mask] =
            [&op.lengths, &op.mask].map(|it| it.as_ref().map(|it| Address::of(it, arguments)));
        let at = Addresses { q, k, v, out, mask, workspace: Address::workspace(arguments) };
        let in_head = op.queries.div_ceil(self.queries_in_task);
        threads.run(op.batch * op.heads * in_head, &|task, worker| {
            let sequence = task / in_head / op.heads;
            let length = op.lengths.as_ref().zip(lengths).map_or(op.keys, |(operand, lengths)| {
                // SAFETY: the host passes a length for each sequence.
                let length =
                    unsafe { lengths.get::<i32>().add(sequence * operand.strides[0]).read() };
                (length.max(0) as usize).min(op.keys)
            });
            let head = Head { at, sequence, index: task / in_head % op.heads, length };
            let first = task % in_head * self.queries_in_task;
            // SAFETY: the host passes views that fit the descriptor, and the workspace that was
            // asked for. Each task has its own queries, and each worker its own regions.
            isa.vectorize(
                #[inline(always)]
                || unsafe {
                    self.run(&head, first..op.queries.min(first + self.queries_in_task), worker)
                },
            );
        });
        Ok(())
    }
}
