//! Turns a graph back into thunks on buffers.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::Hash;

use smallvec::SmallVec;
use stream_executor_sdk::ops::Invalid;
use xxhash_rust::xxh3::Xxh3Default;

use super::graph::{Callee, Graph, Instruction, Removal, Stage};
use crate::base::headroom::Headroom;
use crate::program::validate::check_compiled;
use crate::program::{BufferSpec, Node, Role};
use crate::{Error, Program, Result};

/// The thunks of a graph, which have no plans yet.
pub(super) struct Module<'p> {
    pub buffers: Buffers,
    pub thunks: Vec<LoweredThunk<'p>>,
    pub removals: Vec<Removal>,
}

/// The buffers that lowered thunks name.
pub(crate) struct Buffers {
    /// The program's own, and then those that the compiler has added.
    pub specs: Vec<BufferSpec>,
    /// The temporaries that are computed at initialize, each with a hash of how it is computed.
    /// Programs that derive a constant from the same tensors in the same way give it the same hash.
    pub derived: HashMap<usize, u128>,
}

impl Buffers {
    /// Whether a buffer is the same in every execution, be it given or derived.
    pub fn is_constant(&self, buffer: usize) -> bool {
        self.specs[buffer].role == Role::Constant || self.derived.contains_key(&buffer)
    }
}

#[derive(Clone)]
pub(crate) struct LoweredThunk<'p> {
    /// The program's own thunk, unless the compiler has changed it.
    pub node: Cow<'p, Node>,
    /// The positions of the program's thunks whose work it does.
    pub origins: SmallVec<[usize; 2]>,
    /// For a helper, the position of the thunk whose operand it computes.
    pub helps: Option<usize>,
    /// Whether its `f16` result has to be checked for values that are not finite.
    pub may_overflow: bool,
    pub(super) position: usize,
    pub stage: Stage,
    pub(super) is_rewritten: bool,
}

impl LoweredThunk<'_> {
    /// The position of the program's thunk in whose place it runs.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The thunks to keep as they were written, if a library refuses this one. Without their
    /// product, the maps of an epilogue may still be merged with each other.
    pub(super) fn origins_to_pin(&self) -> impl Iterator<Item = usize> {
        let count = if self.node.descriptor.op == "map" { self.origins.len() } else { 1 };
        self.origins.iter().copied().take(count).chain(self.helps)
    }
}

/// A thunk that has changed is validated again, so that no fault of a pass can send a plugin out of
/// bounds.
pub(super) fn lower<'p>(mut graph: Graph<'p>, program: &'p Program) -> Result<Module<'p>> {
    let instructions = std::mem::take(&mut graph.instructions);
    let headroom = Headroom::new(instructions.len() + graph.buffers.len());
    let mut thunks = Vec::with_capacity(instructions.len());
    for (index, instruction) in instructions.into_iter().enumerate() {
        headroom.check(index)?;
        let position = instruction.position();
        let original = &program.thunks[position];
        let node = if is_unchanged(&graph, &instruction, original) {
            Ok(Cow::Borrowed(original))
        } else {
            to_node(&graph, &instruction).map(Cow::Owned)
        };
        let Instruction { origins, helps, may_overflow, stage, is_rewritten, .. } = instruction;
        let node = node.map_err(|invalid| compiler_bug(position, invalid))?;
        thunks.push(LoweredThunk {
            node,
            origins,
            helps,
            may_overflow,
            position,
            stage,
            is_rewritten,
        });
    }
    let derived = hash_derived(&graph.buffers, &thunks);
    let buffers = Buffers { specs: graph.buffers, derived };
    Ok(Module { buffers, thunks, removals: graph.removals })
}

/// Whether an instruction still is the thunk that it came from, on the same buffers.
fn is_unchanged(graph: &Graph<'_>, instruction: &Instruction<'_>, original: &Node) -> bool {
    let has_same_operands = instruction.edges.len() == original.buffers.len()
        && instruction.edges.iter().zip(original.operands()).all(|(edge, (operand, buffer))| {
            graph.buffer_of(edge.value) == buffer && *edge.view == operand.layout
        });
    !instruction.is_rewritten && has_same_operands
}

/// The error for a valid program that the compiler has broken.
pub(super) fn compiler_bug(position: usize, symptom: impl std::fmt::Display) -> Error {
    let fix = "please report this bug, and meanwhile skip the pass that causes it (`--skip-pass`)";
    Error::program(format!("thunk {position}"), format!("once optimized, {symptom}; {fix}"))
}

/// The thunk for an instruction, if that is valid.
pub(super) fn to_node(graph: &Graph<'_>, instruction: &Instruction<'_>) -> Result<Node, Invalid> {
    let mut node = Node::new(instruction.op);
    match instruction.callee {
        Callee::Format => {}
        Callee::Custom(kind) => node.custom_kind = Some(kind.clone()),
        Callee::Host(thunk) => node.host = Some(thunk.clone()),
    }
    node.descriptor.operands.reserve_exact(instruction.edges.len());
    for edge in &instruction.edges {
        node.add(&edge.name, edge.access, edge.view.as_ref().clone(), graph.buffer_of(edge.value));
    }
    node.descriptor.attributes = instruction.attributes.to_vec();
    if let Some(expression) = &instruction.built_expression {
        let text = expression.to_text(&instruction.input_names());
        node.descriptor = node.descriptor.set("expr", text);
    }
    check_compiled(&mut node, &graph.buffers)?;
    Ok(node)
}

/// For each buffer that is written at initialize, a hash of all that decides its contents.
fn hash_derived(specs: &[BufferSpec], thunks: &[LoweredThunk]) -> HashMap<usize, u128> {
    let mut derived = HashMap::new();
    for thunk in thunks.iter().filter(|thunk| thunk.stage == Stage::Initialize) {
        let Node { descriptor, buffers, .. } = &*thunk.node;
        let mut hasher = Xxh3Default::new();
        descriptor.hash(&mut hasher);
        for buffer in buffers {
            let spec = &specs[*buffer];
            let tensor_name = (spec.role == Role::Constant).then_some(&spec.name);
            (tensor_name, spec.dtype, &spec.shape, derived.get(buffer)).hash(&mut hasher);
        }
        for operand in descriptor.operands.iter().filter(|operand| operand.is_written()) {
            operand.index.hash(&mut hasher);
            derived.insert(buffers[operand.index], hasher.digest128());
        }
    }
    derived
}
