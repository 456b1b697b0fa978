//! Splits the keys of attention with a few queries among blocks.

use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{DType, Result};

use super::attention::rows_of_group;
use super::prelude::f32_arithmetic;
use super::source::{THREADS, common_power_of_two, longest_run};
use super::{Planner, Source};
use crate::Gpu;
use crate::pipeline::Tensor;

const BODY: &str = concat!(include_str!("scores.cu"), include_str!("split_attention.cu"));
/// The most rows of a group. With more, a matrix unit is faster.
const MAX_ROWS: usize = 32;
/// The most rows of a block, which each of its threads keeps in registers.
const MAX_BLOCK_ROWS: usize = 8;
/// The most results of a block, of which each wave keeps its own in shared memory.
const MAX_BLOCK_RESULTS: usize = 1024;
/// The smallest wave. A team has to fit in one.
const MAX_TEAM: usize = 32;
const KEYS_AT_ONCE: usize = 2;
const ROUNDS_AHEAD: usize = 3;
/// The blocks that run on one compute unit at a time.
const BLOCKS_OF_UNIT: usize = 2;
/// One block gets through this many rounds of keys in the time that merging parts takes.
const ROUNDS_PER_MERGE: usize = 4;

/// One way to run `split_attention.cu`. The fields have the names of its macros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KeySplit {
    lanes: usize,
    team: usize,
    block_rows: usize,
    parts: usize,
}

fn inputs(op: &Attention) -> [Tensor; 3] {
    [&op.q, &op.k, &op.v].map(Tensor::from)
}

impl KeySplit {
    /// The most promising splits, the best first. There are none for many rows or deep heads.
    pub fn ranked(gpu: &Gpu, op: &Attention) -> Vec<Self> {
        let lanes = longest_run(common_power_of_two([op.depth, op.width]), &inputs(op));
        let team = (op.depth.max(op.width) / lanes).next_power_of_two();
        let rows = rows_of_group(op);
        if rows > MAX_ROWS || team > MAX_TEAM || op.keys == 0 {
            return Vec::new();
        }
        let max_block_rows = MAX_BLOCK_ROWS.min(MAX_BLOCK_RESULTS / (team * lanes));
        let block_rows = rows.div_ceil(rows.div_ceil(max_block_rows));
        let whole = Self { lanes, team, block_rows, parts: 1 };
        let rounds = op.keys.div_ceil(THREADS / team * KEYS_AT_ONCE);
        let room = (BLOCKS_OF_UNIT * gpu.compute_units / whole.blocks(op)).max(1);
        let parts = room.min(rounds);
        let mut choices = match rounds {
            ..=ROUNDS_PER_MERGE => vec![1, parts],
            _ if rounds <= 2 * ROUNDS_PER_MERGE => vec![parts, 1],
            _ => vec![parts],
        };
        choices.dedup();
        choices.into_iter().map(|parts| Self { parts, ..whole }).collect()
    }

    /// Whether each block reads its keys for all the rows of their group.
    pub fn reads_cache_once(&self, op: &Attention) -> bool {
        self.block_rows == rows_of_group(op)
    }

    fn blocks(&self, op: &Attention) -> usize {
        op.batch * op.groups * rows_of_group(op).div_ceil(self.block_rows) * self.parts
    }
}

impl Planner<'_> {
    pub fn split_attention(&mut self, op: &Attention, split: &KeySplit) -> Result<()> {
        let [q, k, v] = inputs(op);
        let out = Tensor::from(&op.out);
        let rows = out.len() / op.width;
        // A part's peak and total follow its sums, and the next part's sums are aligned again.
        let partial_size = (op.width + 2).next_multiple_of(4);
        let partials = (split.parts > 1)
            .then(|| self.pipeline.scratch(DType::F32, [rows, split.parts, partial_size]));

        let mut source = Source::new("split_attention", BODY, f32_arithmetic(q.dtype)?);
        source.blocks = split.blocks(op);
        source.resident_blocks = (split.block_rows <= MAX_BLOCK_ROWS / 2).then_some(BLOCKS_OF_UNIT);
        source.waits_itself = true;
        for (name, tensor) in [("q", &q), ("k", &k), ("v", &v)] {
            source.pointer(name, Some(tensor)).run(name, tensor, split.lanes);
        }
        source
            .pointer("out", Some(&out))
            .pointer("partials", partials.as_ref())
            .attention(op)
            .argument("PARTS", split.parts)
            .allow_index(op.keys + (split.parts + (ROUNDS_AHEAD + 1) * KEYS_AT_ONCE) * THREADS)
            .sizes(&[("PARTIAL_SIZE", partial_size)])
            .summing(q.dtype, op.keys / (split.parts * (THREADS / split.team)))
            .flag("IS_ONE_QUERY", op.queries == 1)
            .define("LANES", split.lanes)
            .define("TEAM", split.team)
            .define("BLOCK_ROWS", split.block_rows)
            .define("KEYS_AT_ONCE", KEYS_AT_ONCE)
            .define("ROUNDS_AHEAD", ROUNDS_AHEAD);
        self.launch(source)?;
        let Some(partials) = partials else { return Ok(()) };

        let mut merge =
            Source::new("merge_attention", include_str!("merge_attention.cu"), DType::F32);
        let lanes = merge.runs(common_power_of_two([op.width, 4]), &[("out", Some(&out))]);
        let team = split.parts.next_power_of_two().min(MAX_TEAM);
        merge
            .items(out.len() / lanes * team)
            .pointer("partials", Some(&partials))
            .argument("ROWS", rows)
            .argument("PARTS", split.parts)
            .sizes(&[("WIDTH", op.width), ("PARTIAL_SIZE", partial_size), ("TEAM", team)])
            .define("PARTS_OF_THREAD", split.parts.div_ceil(team));
        self.launch(merge)
    }
}
