//! Makes one `gemm` of those that multiply the same matrix by constant weights.
//!
//! The queries, keys and values of a transformer are such products. Helpers join the weights and
//! the biases at initialize, and each reader gets a view of some columns of the joined result.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use stream_executor_sdk::ops::Map;

use super::weights::{Weights, is_constant};
use crate::compiler::expression::{Expression, Term};
use crate::compiler::graph::{Edge, Graph, Insertion, Instruction, Stage, Tensor, ValueId};
use crate::compiler::uses::Uses;
use crate::compiler::views::{VECTOR_BYTES, compose};
use crate::program::Role;
use crate::{Attribute, DType, Layout, Pass};

/// A result is computed at most this many instructions earlier than the program says.
const MAX_DISTANCE: usize = 64;
/// Joined weights are held twice while a plan packs them, so they may take at most
/// `1 / JOINED_DIVISOR` of the program's constants.
const JOINED_DIVISOR: usize = 8;
/// Weights that total at most this many bytes are joined whatever their share.
const ALWAYS_JOINED_BYTES: usize = 8 << 20;
/// The ops that read rows with gaps between them as quickly as dense ones.
const STRIDED_READERS: &[&str] = &["attention", "gemm", "map"];

/// What products have to share in order to be merged.
#[derive(PartialEq, Eq, Hash)]
struct Key<'g> {
    a: Tensor,
    attributes: &'g [(String, Attribute)],
    result_type: DType,
    channel_axis: usize,
}

struct Member {
    index: usize,
    weights: Weights,
}

pub(super) fn run(graph: &mut Graph<'_>) {
    if graph.instructions.iter().filter(|it| it.is_op("gemm")).count() < 2 {
        return;
    }
    let uses = Uses::of(graph);
    let mut is_merged = vec![false; graph.instructions.len()];
    let mut helpers = Vec::new();
    for group in groups(graph, &uses).into_iter().filter(|group| group.len() > 1) {
        merge(graph, &uses, &group, &mut helpers);
        for member in &group[1..] {
            is_merged[member.index] = true;
        }
    }
    if !helpers.is_empty() {
        graph.splice(&is_merged, helpers, Pass::ProductMerging);
        // A later member's weights are joined after the place where the merged product stands.
        graph.instructions.sort_by_key(|instruction| instruction.stage == Stage::Execute);
    }
}

/// The products that can be merged with each other, in the order of each group's first.
fn groups(graph: &Graph<'_>, uses: &Uses) -> Vec<Vec<Member>> {
    let mut groups = Vec::<Vec<Member>>::new();
    let mut latest = HashMap::new();
    let max_bytes = ALWAYS_JOINED_BYTES.max(constant_bytes(graph) / JOINED_DIVISOR);
    let bytes = |Weights { stored, .. }: &Weights| {
        stored.view.len().saturating_mul(stored.view.dtype.size())
    };
    for (index, gemm) in graph.instructions.iter().enumerate() {
        let Some(weights) = mergeable_weights(graph, uses, gemm) else { continue };
        let key = Key {
            a: operand(gemm, "a").tensor(),
            attributes: &gemm.attributes,
            result_type: operand(gemm, "out").view.dtype,
            channel_axis: weights.channel_axis,
        };
        let group = latest.entry(key).or_insert(groups.len());
        let can_join = |members: &Vec<Member>| {
            let joined = members
                .iter()
                .map(|it| bytes(&it.weights))
                .fold(bytes(&weights), usize::saturating_add);
            index - members[0].index <= MAX_DISTANCE && joined <= max_bytes
        };
        if !groups.get(*group).is_some_and(can_join) {
            *group = groups.len();
            groups.push(Vec::new());
        }
        groups[*group].push(Member { index, weights });
    }
    groups
}

/// The size of the constants that some instruction reads.
fn constant_bytes(graph: &Graph<'_>) -> usize {
    let edges = graph.instructions.iter().flat_map(Instruction::reads);
    let buffers: HashSet<_> = edges.map(|edge| graph.buffer_of(edge.value)).collect();
    let specs = buffers.into_iter().map(|buffer| &graph.buffers[buffer]);
    let constants = specs.filter(|spec| spec.role == Role::Constant);
    constants.map(|spec| spec.bytes()).fold(0, usize::saturating_add)
}

fn operand<'g, 'p>(gemm: &'g Instruction<'p>, name: &str) -> &'g Edge<'p> {
    gemm.edge(name).expect("a valid `gemm` has `a` and `out`")
}

/// The weights of a product whose result may become some columns of a wider one.
fn mergeable_weights(graph: &Graph<'_>, uses: &Uses, gemm: &Instruction<'_>) -> Option<Weights> {
    if !gemm.is_op("gemm") || gemm.edge("c").is_some() {
        return None;
    }
    let weights = Weights::of(graph, uses, gemm)?;
    let out = gemm.edge("out").filter(|out| out.replaces_buffer())?;
    let row_bytes = weights.channels() * weights.stored.view.dtype.size();
    let has_constant_bias = gemm.edge("bias").is_none_or(|it| is_constant(graph, uses, it.value));
    if !has_constant_bias || !row_bytes.is_multiple_of(VECTOR_BYTES) {
        return None;
    }
    // Whether a view exists does not depend on how much wider the joined result is.
    let columns = columns(&out.view, 0, 2 * weights.channels());
    let can_follow = |&index: &usize| {
        let reader = &graph.instructions[index];
        let mut edges = reader.reads().filter(|edge| edge.value == out.value);
        !reader.is_pinned
            && STRIDED_READERS.iter().any(|op| reader.is_op(op))
            && edges.all(|edge| compose(&columns, &edge.view).is_some())
    };
    let result = &uses[out.value];
    (result.is_final_temp() && result.readers.iter().all(can_follow)).then_some(weights)
}

/// The view of a member's result, `own`, from column `start` of a joined one that is `width` wide.
fn columns(own: &Layout, start: usize, width: usize) -> Layout {
    let mut shape = own.shape.clone();
    shape[own.rank() - 1] = width;
    Layout { shape: own.shape.clone(), ..Layout::dense(own.dtype, shape) }.at(start)
}

/// Puts the merged product in the place of the group's first, and points the readers to it.
fn merge<'p>(
    graph: &mut Graph<'p>,
    uses: &Uses,
    group: &[Member],
    helpers: &mut Vec<Insertion<'p>>,
) {
    let Member { index: first, weights } = &group[0];
    let width = group.iter().map(|member| member.weights.channels()).sum();
    let mut merged = graph.instructions[*first].clone();
    let mut shape = operand(&merged, "out").view.shape.clone();
    shape.pop();
    shape.push(width);
    let out = graph.add_result(operand(&merged, "out").view.dtype, shape);

    let mut shape = weights.stored.view.shape.clone();
    shape[weights.channel_axis] = width;
    let mut joined_weights =
        Joined::new(graph, weights.stored.view.dtype, shape, weights.channel_axis);
    let has_bias = group.iter().any(|it| graph.instructions[it.index].edge("bias").is_some());
    let mut joined_bias = has_bias.then(|| Joined::new(graph, out.view.dtype, vec![width], 0));

    let mut start = 0;
    for member in group {
        let gemm = &graph.instructions[member.index];
        let own = operand(gemm, "out").tensor();
        let bias = gemm.edge("bias").map(Edge::tensor);
        let stored = member.weights.stored.clone();
        helpers.push(joined_weights.append(graph, member, Some(stored)));
        if let Some(joined) = &mut joined_bias {
            helpers.push(joined.append(graph, member, bias));
        }
        let part = Tensor { value: out.value, view: columns(&own.view, start, width) };
        redirect(graph, uses, own.value, &part);
        start += member.weights.channels();
    }

    merged.edges.retain(|edge| edge.name == "a");
    let Tensor { value, view } = joined_weights.whole;
    merged.edges.push(Edge::read("b", weights.oriented(&view), value));
    merged.edges.extend(joined_bias.map(|joined| joined.whole.read_as("bias")));
    merged.edges.push(out);
    for member in group[1..].iter().rev() {
        let origins = std::mem::take(&mut graph.instructions[member.index].origins);
        merged.origins.insert_many(0, origins);
    }
    merged.is_rewritten = true;
    graph.instructions[*first] = merged;
}

/// Has the readers of `result` find its elements in `part`.
fn redirect(graph: &mut Graph<'_>, uses: &Uses, result: ValueId, part: &Tensor) {
    for &index in &uses[result].readers {
        let reader = &mut graph.instructions[index];
        for edge in reader.edges.iter_mut().filter(|edge| edge.value == result) {
            let view = compose(&part.view, &edge.view).expect("a member's readers can follow it");
            edge.view = Cow::Owned(view);
            edge.value = part.value;
        }
        reader.is_rewritten = true;
    }
}

/// A derived constant that is filled with a part from each member.
struct Joined {
    /// Its value so far.
    whole: Tensor,
    /// The axis along which the parts follow each other.
    axis: usize,
    filled: usize,
}

impl Joined {
    fn new(graph: &mut Graph<'_>, dtype: DType, shape: Vec<usize>, axis: usize) -> Self {
        let view = Layout::dense(dtype, shape.clone());
        Self { whole: Tensor { value: graph.add_unwritten(dtype, shape), view }, axis, filled: 0 }
    }

    /// The helper that writes a member's part, which is `source` or else zeros.
    fn append<'p>(
        &mut self,
        graph: &mut Graph<'p>,
        member: &Member,
        source: Option<Tensor>,
    ) -> Insertion<'p> {
        let mut part = self.whole.view.clone().at(self.filled * self.whole.view.strides[self.axis]);
        part.shape[self.axis] = member.weights.channels();
        self.filled += member.weights.channels();

        let previous = self.whole.value;
        self.whole.value = graph.add_value(graph.buffer_of(previous));
        let term = if source.is_some() { Term::Input(0) } else { Term::ZERO };
        let expression = Expression::of_term(Map::arithmetic([part.dtype]), term);
        let out = Edge { keeps: Some(previous), ..Edge::write("out", part, self.whole.value) };
        let helps = graph.instructions[member.index].origins[0];
        let instruction = Instruction::helper(expression, source, out, helps, Stage::Initialize);
        Insertion { before: member.index, instruction }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{Activation::Relu, DType::F32, ProgramBuilder};

    #[test]
    fn two_products_of_one_matrix_become_one() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 4]);
        let gate = x.matmul(p.constant("v", F32, [4, 4])).emit().map("exp(x)");
        let up = x.matmul(p.constant("w", F32, [4, 4])).bias(p.constant("b", F32, [4])).emit();
        p.output("y", gate * up);
        assert_leaves(
            p,
            run,
            &[
                "%12 = gemm(a: %0 `x`, b: %17, bias: %18) from thunk 2, 0",
                "%9 = map(x: %12, `exp(x)`) from thunk 1",
                "%11 `y` = map(a: %9, b: %12, `a*b`) from thunk 3",
            ],
        );
    }

    #[test]
    fn products_that_differ_or_whose_readers_need_dense_results_stay_apart() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let weights = |name| p.constant(name, F32, [4, 4]);
        let results = [
            x.matmul(weights("plain")).emit(),
            x.matmul(weights("activated")).activation(Relu).emit(),
            x.matmul(weights("transposed").transpose()).emit(),
            x.transpose().matmul(weights("of_another")).emit(),
            x.matmul(p.input("varying", F32, [4, 4])).emit(),
            x.matmul(weights("varying_bias")).bias(x.at(0, 0)).emit(),
            x.matmul(weights("flattened")).emit().reshape([16]),
            x.matmul(weights("for_softmax")).emit().softmax(),
        ];
        for (index, result) in results.into_iter().enumerate() {
            p.output(&format!("y{index}"), result * 2.0);
        }
        assert_keeps(p, run);
    }
}
