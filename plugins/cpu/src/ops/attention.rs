//! `attention`, a block of keys at a time with a running softmax, so that no matrix of scores is
//! ever held whole.

use std::ops::Range;

use stream_executor_sdk::expr::Unary;
use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{DType, NativeStream, Operand, Plan, Result};

use super::conv::right;
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Arithmetic, Real, each, each_with, unary, unsupported_type};
use crate::product::{DotKernel, Factors, Kernels, ROWS, Right, Strided, dot_kernel, prefetch_run};
use crate::view::{Line, Walk};

/// The queries that one task takes.
const QUERIES: usize = 132;
/// The keys of one block.
const KEYS: usize = 128;
/// The distance between rows of scores. Rows that are not a power of two apart do not evict each
/// other from the cache.
const KEYS_STRIDE: usize = KEYS + 16;
/// With at most this many queries, as in decoding, transposing the keys is not worth its cost.
const FEW_QUERIES: usize = 2;
/// How many rows ahead the values are prefetched.
const ROWS_AHEAD: usize = 12;

struct AttentionPlan {
    machine: &'static Machine,
    kernels: Kernels<f32>,
    dots: DotKernel<f32>,
    /// The keys of one head, as the columns of a matrix.
    keys: Right,
    op: Attention,
    /// The width of a value, in whole vectors.
    width: usize,
    /// Each worker's queries, transposed keys, values, scores and results.
    regions: [Region<f32>; 5],
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: Attention) -> Result<Box<dyn Plan>> {
    if Arithmetic::of(op.q.dtype)? != Arithmetic::F32 {
        return Err(unsupported_type(op.q.dtype));
    }
    let kernels = Kernels::new(machine.isa);
    let mut workspace = Workspace::default();
    let width = op.width.next_multiple_of(kernels.lanes);
    let queries = op.queries.min(QUERIES);
    let shapes = [
        (queries, op.depth),
        (op.depth, KEYS_STRIDE),
        (KEYS, width),
        (queries, KEYS_STRIDE),
        (queries, width),
    ];
    let regions =
        shapes.map(|(rows, columns)| workspace.per_worker(machine, rows.saturating_mul(columns)));
    let dots = dot_kernel(machine.isa, op.k.dtype);
    let keys = right(&op.k, Walk::new(&[op.depth], [&[op.k.strides[3]]]), op.k.strides[1]);
    Ok(Box::new(AttentionPlan { machine, kernels, dots, keys, op, width, regions, workspace }))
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
    lengths: Option<Address>,
    mask: Option<Address>,
    workspace: Address,
}

/// Consecutive keys or values.
#[derive(Clone, Copy)]
struct KeyBlock {
    first: Line,
    stride: usize,
    count: usize,
}

impl KeyBlock {
    /// Row `index`, of `len` elements. Rows are too far apart for the processor to fetch the next.
    #[inline(always)]
    fn row(&self, index: usize, len: usize) -> Line {
        let Line { start, dtype, .. } = self.first;
        let at = |index: usize| start.add(index * self.stride, dtype);
        if index + ROWS_AHEAD < self.count {
            prefetch_run(at(index + ROWS_AHEAD).get::<u8>(), len * dtype.size());
        }
        Line { start: at(index), ..self.first }
    }
}

impl AttentionPlan {
    /// The scores of one query, as dot products with the keys where they lie.
    ///
    /// # Safety
    /// The query and the keys lie where they are said to.
    #[inline(always)]
    unsafe fn score_one(&self, query: Line, keys: KeyBlock, scores: &mut [f32]) {
        let query = Factors { start: query.start, stride: 0, step: query.step };
        let factors =
            Factors { start: keys.first.start, stride: keys.stride, step: keys.first.step };
        // SAFETY: the block has `count` keys, of the type and length of the query.
        unsafe { (self.dots)(query, factors, self.op.depth, &mut scores[..keys.count]) };
        each(&mut scores[..keys.count], |score| score * self.op.scale as f32);
    }

    /// `scores = queries · keys`, by way of the keys' transposed `copy`.
    ///
    /// # Safety
    /// The keys lie where they are said to.
    #[inline(always)]
    unsafe fn score(&self, queries: &[f32], keys: KeyBlock, copy: &mut [f32], scores: &mut [f32]) {
        let depth = self.op.depth;
        // SAFETY: the block has `count` keys of `depth` elements.
        unsafe {
            self.keys.gather(
                self.machine.isa,
                keys.first.start,
                0..depth,
                0..keys.count,
                copy,
                KEYS_STRIDE,
            )
        };
        self.kernels.multiply(
            [queries.len() / depth, keys.count, depth],
            Strided { data: queries, stride: depth },
            Strided { data: copy, stride: KEYS_STRIDE },
            Strided { data: scores, stride: KEYS_STRIDE },
            false,
        );
    }

    /// `results += scores · values`, by way of `copy`.
    ///
    /// # Safety
    /// The values lie where they are said to.
    #[inline(always)]
    unsafe fn mix(&self, scores: &[f32], values: KeyBlock, copy: &mut [f32], results: &mut [f32]) {
        let len = self.op.width;
        let width = self.width;
        let shape = [results.len() / width, len, values.count];
        let Line { start, dtype, step } = values.first;
        // A single tile reads each value once, so a copy would only add to that.
        if shape[0] <= ROWS && dtype == DType::F32 && step == 1 && len == width {
            let b = Strided { data: start.get::<f32>().cast_const(), stride: values.stride };
            let a = Strided { data: scores.as_ptr(), stride: KEYS_STRIDE };
            let c = Strided { data: results.as_mut_ptr(), stride: width };
            // SAFETY: the block has `values.count` rows of `len` elements, which are whole vectors.
            return unsafe { self.kernels.multiply_raw(shape, a, b, c, true) };
        }
        for (index, row) in copy.chunks_mut(width).take(values.count).enumerate() {
            // SAFETY: the block has `values.count` rows of `len` elements.
            unsafe { values.row(index, len).read(self.machine.isa, &mut row[..len]) };
            row[len..].fill(0.0);
        }
        self.kernels.multiply(
            shape,
            Strided { data: scores, stride: KEYS_STRIDE },
            Strided { data: copy, stride: width },
            Strided { data: results, stride: width },
            true,
        );
    }

    /// Applies any soft cap and any mask to the scores of one query.
    ///
    /// # Safety
    /// The mask has an element for each score.
    #[inline(always)]
    unsafe fn apply_mask(&self, mask: Option<Line>, scores: &mut [f32]) {
        let isa = self.machine.isa;
        if let Some(bound) = self.op.softcap.map(|bound| bound as f32) {
            each(scores, |score| score / bound);
            unary(isa, Unary::Tanh, scores);
            each(scores, |share| share * bound);
        }
        let Some(mask) = mask else { return };
        let mut buffer = [0.0; KEYS];
        // SAFETY: the mask has an element for each score.
        let values = unsafe { mask.borrow(isa, &mut buffer[..scores.len()]) };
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

    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has these queries.
    #[inline(always)]
    unsafe fn run(
        &self,
        Addresses { q, k, v, out, lengths, mask, workspace }: Addresses,
        [b, head]: [usize; 2],
        rows: Range<usize>,
        worker: usize,
    ) {
        let op = &self.op;
        let isa = self.machine.isa;
        let width = self.width;
        let group = head / (op.heads / op.groups);
        // SAFETY: the addresses are those of the op's views, and only keys below `op.keys` are
        // read. This worker alone uses its regions and these queries' results.
        unsafe {
            let length = op.lengths.as_ref().zip(lengths).map_or(op.keys, |(operand, lengths)| {
                let length = lengths.get::<i32>().add(b * operand.strides[0]).read();
                (length.max(0) as usize).min(op.keys)
            });
            let visible = |query: usize| {
                if op.causal { (query + 1 + length).saturating_sub(op.queries) } else { length }
            };
            let first_visible = |query: usize| {
                op.window
                    .map_or(0, |window| (query + 1 + length).saturating_sub(op.queries + window))
            };
            let [queries, keys, values, scores, results] =
                self.regions.map(|region| region.slice(workspace, worker));
            for (query, row) in rows.clone().zip(queries.chunks_mut(op.depth)) {
                line(&op.q, q, [b, query, head]).read(isa, row);
                each(row, |x| x * op.scale as f32);
            }
            results.fill(0.0);
            let mut peaks = [f32::NEG_INFINITY; QUERIES];
            let mut totals = [0.0f32; QUERIES];

            let start = first_visible(rows.start);
            for first in (start..visible(rows.end - 1)).step_by(KEYS) {
                let count = KEYS.min(visible(rows.end - 1) - first);
                let [k, v] = [(&op.k, k), (&op.v, v)].map(|(operand, base)| KeyBlock {
                    first: line(operand, base, [b, first, group]),
                    stride: operand.strides[1],
                    count,
                });
                if op.queries <= FEW_QUERIES {
                    for (query, scores) in rows.clone().zip(scores.chunks_mut(KEYS_STRIDE)) {
                        self.score_one(line(&op.q, q, [b, query, head]), k, scores);
                    }
                } else {
                    self.score(&queries[..rows.len() * op.depth], k, keys, scores);
                }
                for (i, query) in rows.clone().enumerate() {
                    let row = &mut scores[i * KEYS_STRIDE..][..count];
                    let (seen, hidden) =
                        row.split_at_mut(visible(query).saturating_sub(first).min(count));
                    hidden.fill(0.0);
                    if op.alters_scores() {
                        let mask = op.mask.as_ref().zip(mask);
                        let mask = mask.map(|(view, base)| line(view, base, [b, head, query]));
                        self.apply_mask(mask.map(|line| line.skip(first)), seen);
                        let early = first_visible(query).saturating_sub(first).min(seen.len());
                        seen[..early].fill(f32::NEG_INFINITY);
                    }
                    let peak = f32::largest(isa, seen).max(peaks[i]);
                    // Until some score is finite, there is nothing to measure from.
                    let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
                    // The first block has nothing to scale down.
                    if first > start && peak > peaks[i] {
                        let decay = (peaks[i] - shift).exp();
                        each(&mut results[i * width..][..width], |x| x * decay);
                        totals[i] *= decay;
                    }
                    peaks[i] = peak;
                    totals[i] += f32::exponentiate(isa, seen, shift);
                }
                self.mix(scores, v, values, &mut results[..rows.len() * width]);
            }

            for ((query, row), total) in rows.zip(results.chunks_mut(width)).zip(totals) {
                if total == 0.0 {
                    row.fill(0.0)
                } else {
                    each(row, |x| x * (1.0 / total))
                }
                line(&op.out, out, [b, query, head]).write(isa, &row[..op.width]);
            }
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
        let workspace = Address::workspace(arguments);
        let addresses = Addresses { q, k, v, out, lengths, mask, workspace };
        let blocks = op.queries.div_ceil(QUERIES);
        threads.run(op.batch * op.heads * blocks, &|task, worker| {
            let first = task % blocks * QUERIES;
            let at = [task / blocks / op.heads, task / blocks % op.heads];
            // SAFETY: the host passes views that fit the descriptor, and the workspace that was
            // asked for. Each task has its own queries, and each worker its own regions.
            isa.vectorize(
                #[inline(always)]
                || unsafe {
                    self.run(addresses, at, first..op.queries.min(first + QUERIES), worker)
                },
            );
        });
        Ok(())
    }
}
