//! `attention`, a block of keys at a time with a running softmax, so that no matrix of scores is
//! ever held whole.

use std::ops::Range;

use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use super::rows::exponentiate;
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Number, Real, each, largest};
use crate::product::{Kernels, Tiled};
use crate::view::Line;

const QUERIES: usize = 132;
const KEYS: usize = 128;
/// Rows that are not a power of two apart do not evict each other.
const KEYS_STRIDE: usize = KEYS + 16;

struct Blocked {
    machine: &'static Machine,
    kernels: Kernels<f32>,
    op: Attention,
    /// The width of a value, in whole vectors.
    width: usize,
    /// Queries, transposed keys, values, scores and results.
    regions: [Region<f32>; 5],
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: Attention) -> Box<dyn Plan> {
    let (kernels, mut workspace) = (f32::kernels(machine.isa), Workspace::default());
    let (width, queries) = (op.width.next_multiple_of(kernels.lanes), op.queries.min(QUERIES));
    let shapes = [
        (queries, op.depth),
        (op.depth, KEYS_STRIDE),
        (KEYS, width),
        (queries, KEYS_STRIDE),
        (queries, width),
    ];
    let regions =
        shapes.map(|(rows, columns)| workspace.per_worker(machine, rows.saturating_mul(columns)));
    Box::new(Blocked { machine, kernels, op, width, regions, workspace })
}

/// The elements along `axis` of a tensor at `base`, from position `at` on.
fn line(operand: &Operand, base: Address, at: [usize; 4], axis: usize) -> Line {
    let offset = at.iter().zip(&operand.strides).map(|(index, stride)| index * stride).sum();
    Line {
        start: base.add(offset, operand.dtype),
        dtype: operand.dtype,
        step: operand.strides[axis],
    }
}

impl Blocked {
    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has these queries.
    #[inline(always)]
    unsafe fn run(
        &self,
        [q, k, v, out, lengths, workspace]: [Address; 6],
        [b, head]: [usize; 2],
        rows: Range<usize>,
        worker: usize,
    ) {
        let (op, isa, width) = (&self.op, self.machine.isa, self.width);
        let group = head / (op.heads / op.groups);
        // SAFETY: the caller's promise. Only keys below `op.keys` are read.
        unsafe {
            let length = op.lengths.as_ref().map_or(op.keys, |operand| {
                (lengths.get::<i32>().add(b * operand.strides[0]).read().max(0) as usize)
                    .min(op.keys)
            });
            let visible = |query: usize| {
                if op.causal { (query + 1 + length).saturating_sub(op.queries) } else { length }
            };
            let [queries, keys, values, scores, results] =
                self.regions.map(|region| region.slice(workspace, worker));
            for (query, row) in rows.clone().zip(queries.chunks_mut(op.depth)) {
                line(&op.q, q, [b, query, head, 0], 3).read(isa, row);
                each(row, |x| x * op.scale as f32);
            }
            results.fill(0.0);
            let (mut peaks, mut totals) = ([f32::LOWEST; QUERIES], [0.0f32; QUERIES]);

            for first in (0..visible(rows.end - 1)).step_by(KEYS) {
                let count = KEYS.min(visible(rows.end - 1) - first);
                for (feature, row) in keys.chunks_mut(KEYS_STRIDE).enumerate() {
                    line(&op.k, k, [b, first, group, feature], 1).read(isa, &mut row[..count]);
                    // What an earlier thunk left here could be numbers that are slow to multiply.
                    row[count..count.next_multiple_of(self.kernels.lanes)].fill(0.0);
                }
                for (key, row) in (first..first + count).zip(values.chunks_mut(width)) {
                    line(&op.v, v, [b, key, group, 0], 3).read(isa, &mut row[..op.width]);
                    row[op.width..].fill(0.0);
                }
                self.kernels.multiply(
                    [rows.len(), count, op.depth],
                    (queries, op.depth),
                    (keys, KEYS_STRIDE),
                    (scores, KEYS_STRIDE),
                    false,
                );
                for (i, query) in rows.clone().enumerate() {
                    let row = &mut scores[i * KEYS_STRIDE..][..count];
                    let (seen, hidden) =
                        row.split_at_mut(visible(query).saturating_sub(first).min(count));
                    hidden.fill(0.0);
                    let peak = largest(seen).larger(peaks[i]);
                    // Until some score is finite, there is nothing to measure from.
                    let shift = if peak == f32::LOWEST { 0.0 } else { peak };
                    let decay = (peaks[i] - shift).exponential();
                    (peaks[i], totals[i]) = (peak, totals[i] * decay + exponentiate(seen, shift));
                    each(&mut results[i * width..][..width], |x| x * decay);
                }
                self.kernels.multiply(
                    [rows.len(), op.width, count],
                    (scores, KEYS_STRIDE),
                    (values, width),
                    (results, width),
                    true,
                );
            }

            for ((query, row), total) in rows.zip(results.chunks_mut(width)).zip(totals) {
                if visible(query) == 0 {
                    row.fill(0.0)
                } else {
                    each(row, |x| x * (1.0 / total))
                }
                line(&op.out, out, [b, query, head, 0], 3).write(isa, &row[..op.width]);
            }
        }
    }
}

impl Plan for Blocked {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let (op, Machine { isa, threads }) = (&self.op, self.machine);
        let [q, k, v, out, lengths] =
            [&op.q, &op.k, &op.v, &op.out, op.lengths.as_ref().unwrap_or(&op.q)]
                .map(|operand| Address::of(operand, arguments));
        let (addresses, blocks) =
            ([q, k, v, out, lengths, Address::workspace(arguments)], op.queries.div_ceil(QUERIES));
        threads.run(op.batch * op.heads * blocks, &|task, worker| {
            let (first, at) =
                (task % blocks * QUERIES, [task / blocks / op.heads, task / blocks % op.heads]);
            // SAFETY: see the parent module.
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
