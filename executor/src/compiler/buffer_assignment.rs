//! Decides which buffers lie in the arena, and where.
//!
//! The arena is one allocation that holds the temporaries and each thunk's scratch memory.
//!
//! A graph's addresses are fixed, but an execution brings its own inputs and outputs. So a small
//! one of those gets a staging buffer in the arena, which each execution copies. A thunk that
//! touches a large one is launched outside any graph.

use super::arena::{self, Lifetime};
use super::{Compiled, PlannedThunk};
use crate::program::{BufferSpec, Role};

/// Copying this much takes about as long as one launch outside a graph.
const BYTES_PER_LAUNCH: usize = 1 << 20;

pub(crate) struct BufferAssignment {
    /// The place of each buffer that is in the arena.
    pub buffers: Vec<Option<ArenaSlot>>,
    /// The offset of each thunk's scratch memory.
    pub scratch_offsets: Vec<usize>,
    pub arena_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct ArenaSlot {
    pub offset: usize,
    /// The index of the last thunk until which the buffer keeps its contents.
    pub live_until: usize,
}

/// How the thunks of an execution use a buffer.
#[derive(Clone, Copy)]
struct Usage {
    first: usize,
    last: usize,
    /// The number of operands that name it.
    operands: usize,
    /// Whether its first use overwrites all of it.
    starts_replaced: bool,
}

impl BufferAssignment {
    /// `uses_graphs` says whether thunks will be replayed as graphs.
    pub fn new(compiled: &Compiled, uses_graphs: bool) -> Self {
        let specs = &compiled.buffers.specs;
        let thunk_count = compiled.thunks.len();
        // Each buffer in the arena, and then each thunk's scratch memory.
        let mut lifetimes = Vec::new();
        let mut in_arena = Vec::new();
        for (buffer, usage) in usages(specs, &compiled.thunks).into_iter().enumerate() {
            let spec = &specs[buffer];
            let Some(usage) = usage else { continue };
            let lifetime = if compiled.buffers.is_constant(buffer) {
                None
            } else if spec.role == Role::Temp {
                Some(Lifetime { bytes: spec.bytes(), first: usage.first, last: usage.last })
            } else if uses_graphs {
                staging_lifetime(spec, usage, thunk_count)
            } else {
                None
            };
            if let Some(lifetime) = lifetime {
                lifetimes.push(lifetime);
                in_arena.push(buffer);
            }
        }
        for (index, thunk) in compiled.thunks.iter().enumerate() {
            lifetimes.push(Lifetime { bytes: thunk.op.scratch_bytes, first: index, last: index });
        }

        let lay_out = if uses_graphs { arena::lay_out_for_branches } else { arena::lay_out };
        let mut layout = lay_out(&lifetimes);
        let scratch_offsets = layout.offsets.split_off(in_arena.len());
        let mut buffers = vec![None; specs.len()];
        for (index, buffer) in in_arena.into_iter().enumerate() {
            let offset = layout.offsets[index];
            buffers[buffer] = Some(ArenaSlot { offset, live_until: lifetimes[index].last });
        }
        Self { buffers, scratch_offsets, arena_bytes: layout.bytes }
    }
}

/// The usage of each buffer that some thunk names.
fn usages(specs: &[BufferSpec], thunks: &[PlannedThunk]) -> Vec<Option<Usage>> {
    let mut usages = vec![None; specs.len()];
    for (index, PlannedThunk { thunk, .. }) in thunks.iter().enumerate() {
        let node = &thunk.node;
        for (operand, buffer) in node.operands() {
            let usage = usages[buffer].get_or_insert_with(|| Usage {
                first: index,
                last: index,
                operands: 0,
                starts_replaced: node.host.is_none() && specs[buffer].is_replaced_by(operand),
            });
            usage.last = index;
            usage.operands += 1;
        }
    }
    usages
}

/// The lifetime of a staging buffer for an input or an output, if its copies cost less than
/// launching the thunks that use it outside a graph.
fn staging_lifetime(spec: &BufferSpec, usage: Usage, thunk_count: usize) -> Option<Lifetime> {
    let bytes = spec.bytes();
    let pays_for = |copies: usize| bytes <= usage.operands * BYTES_PER_LAUNCH / copies;
    match spec.role {
        Role::Input => pays_for(1).then_some(Lifetime { bytes, first: 0, last: usage.last }),
        Role::InOut => pays_for(2).then_some(Lifetime { bytes, first: 0, last: thunk_count }),
        Role::Output => {
            // The copy would overwrite the elements that the program leaves alone. And after the
            // last graph, a copy costs no less than the last thunk's own launch.
            let can_stage = usage.starts_replaced && usage.first + 1 < thunk_count;
            let lifetime = Lifetime { bytes, first: usage.first, last: thunk_count };
            (can_stage && pays_for(1)).then_some(lifetime)
        }
        Role::Constant | Role::State | Role::Temp => None,
    }
}
