//! The flows of each op: which results are surely spoiled by an undefined element that it reads.
//!
//! An undefined float may be NaN, so it spoils all that a NaN reaches. An undefined integer can be
//! masked by arithmetic, so it spoils only its copies. Of a complex number, only the real part is
//! followed.
//!
//! A flow that is left out here only lets a wrong program through. One that is listed has to hold
//! for all values of the other operands. So `gather`, `scatter`, `attention` with `lengths`, a
//! plugin's own op and a host's thunk have none.

use stream_executor_sdk::expr::Step;
use stream_executor_sdk::ops::{
    Attention, Collective, Conv, ConvPass, Fft, Gemm, Map, Norm, Op, Pattern, Pool, Reduce,
    ReduceMode, Window,
};

use super::expression::propagates_nan;
use super::flow::{Flow, Rule, same_axes};
use crate::program::Node;
use crate::{Attribute, Combine, Descriptor};

/// The flows of a valid thunk.
pub(super) fn flows_of(node: &Node) -> Vec<Flow> {
    if !node.is_of_the_format() {
        return Vec::new();
    }
    let Ok(op) = Op::parse(&node.descriptor) else { return Vec::new() };
    let mut flows = match op {
        Op::Gemm(op) => gemm(&op),
        Op::Conv(op) => conv(&op),
        Op::Pool(op) => vec![pool(&op)],
        Op::Norm(op) => norm(&op),
        Op::Softmax(op) => vec![Flow::along_rows(&op.x, &op.out)],
        Op::Attention(op) => attention(&op),
        Op::Fft(op) => vec![fft(&op)],
        Op::Map(op) => map(&op),
        Op::Reduce(op) => reduce(&op, &node.descriptor),
        Op::Collective(op) => collective(&op),
        // Nothing is claimed of `gather`, `scatter`, or an op that has no rules here.
        _ => Vec::new(),
    };
    flows.retain(|flow| !flow.from.is_empty() && !flow.to.is_empty());
    flows
}

fn gemm(op: &Gemm) -> Vec<Flow> {
    let mut flows = Vec::new();
    if op.alpha != 0.0 {
        flows.push(Flow::along_rows(&op.a, &op.out));
        let mut columns = same_axes(op.out.rank());
        columns[op.out.rank() - 2] = Rule::All;
        flows.push(Flow::new(&op.b, &op.out, columns));
    }
    if let Some(c) = &op.c {
        flows.push(Flow::elementwise(c, &op.out));
    }
    if let Some(bias) = &op.bias {
        flows.push(Flow::to_every_row(bias, &op.out));
    }
    flows
}

fn conv(op: &Conv) -> Vec<Flow> {
    if op.pass != ConvPass::Forward {
        return Vec::new();
    }
    let channels = Rule::Group {
        axis: op.x.rank() - 1,
        inputs: op.group_channels(),
        outputs: op.group_filters(),
    };
    let mut flows = vec![Flow::new(&op.x, &op.y, window_rules(&op.windows, channels))];
    // A tap that falls on padding may be skipped.
    if op.windows.iter().all(|window| window.before == 0 && window.after == 0) {
        flows.push(Flow::to_every_row(&op.w, &op.y));
    }
    if let Some(bias) = &op.bias {
        flows.push(Flow::to_every_row(bias, &op.y));
    }
    if let Some(residual) = &op.residual {
        flows.push(Flow::elementwise(residual, &op.y));
    }
    flows
}

fn pool(op: &Pool) -> Flow {
    let channels = Rule::Same(op.x.rank() - 1);
    Flow::new(&op.x, &op.out, window_rules(&op.windows, channels))
}

/// The rules for channels-last data: the batch, each spatial axis, and then the channels.
fn window_rules(windows: &[Window], channels: Rule) -> Vec<Rule> {
    let mut rules = vec![Rule::Same(0)];
    for (number, &window) in windows.iter().enumerate() {
        rules.push(Rule::Window { axis: number + 1, window });
    }
    rules.push(channels);
    rules
}

fn norm(op: &Norm) -> Vec<Flow> {
    let mut flows = Vec::new();
    for summand in [Some(&op.x), op.residual.as_ref()].into_iter().flatten() {
        flows.push(Flow::along_rows(summand, &op.out));
        if let Some(sum) = &op.sum {
            flows.push(Flow::elementwise(summand, sum));
        }
    }
    for vector in [&op.scale, &op.bias].into_iter().flatten() {
        flows.push(Flow::to_every_row(vector, &op.out));
    }
    flows
}

fn attention(op: &Attention) -> Vec<Flow> {
    if op.lengths.is_some() || op.keys == 0 || op.out.is_empty() {
        return Vec::new();
    }
    let batch = Rule::Same(0);
    // Under a causal mask, only the last query is sure to see a given key.
    let queries = if op.causal { Rule::At(op.queries - 1) } else { Rule::All };
    let heads = Rule::Group { axis: 2, inputs: 1, outputs: op.heads / op.groups };
    let mut flows = vec![
        Flow::new(&op.k, &op.out, vec![batch, queries, heads, Rule::All]),
        Flow::new(&op.v, &op.out, vec![batch, queries, heads, Rule::Same(3)]),
    ];
    let every_query_sees_a_key = !op.causal || op.keys >= op.queries;
    if every_query_sees_a_key {
        flows.push(Flow::along_rows(&op.q, &op.out));
    }
    flows
}

/// The first element of a transform sums the real parts of all that it reads. Any other may have a
/// factor of exactly 0 for some of them.
fn fft(op: &Fft) -> Flow {
    let mut rules = same_axes(op.batch().len());
    rules.resize(op.out.rank(), Rule::At(0));
    Flow::new(&op.x, &op.out, rules)
}

fn map(op: &Map) -> Vec<Flow> {
    let mut flows = Vec::new();
    for (number, input) in op.inputs.iter().enumerate() {
        let spoils = if input.dtype.is_integer() || op.out.dtype.is_integer() {
            input.dtype == op.out.dtype && op.expr.steps() == [Step::Input(number)]
        } else {
            propagates_nan(&op.expr, number)
        };
        if spoils {
            flows.push(Flow::elementwise(input, &op.out));
        }
    }
    flows
}

fn reduce(op: &Reduce, descriptor: &Descriptor) -> Vec<Flow> {
    let Some(Attribute::Integers(reduced)) = descriptor.attribute("axes") else {
        return Vec::new();
    };
    // The best of one element is at position 0, whatever it holds.
    if op.mode == ReduceMode::Argmax && op.reduced.len() == 1 {
        return Vec::new();
    }
    let kept = (0..op.x.rank()).filter(|&axis| !reduced.contains(&(axis as i64)));
    vec![Flow::new(&op.x, &op.out, kept.map(Rule::Same).collect())]
}

/// Every replica runs the same program, so an element that is undefined in one is undefined in all.
fn collective(op: &Collective) -> Vec<Flow> {
    let rules = match op.pattern {
        // On a GPU, `max` may drop a NaN.
        Pattern::AllReduce(Combine::Max) | Pattern::ReduceScatter(Combine::Max) => {
            return Vec::new();
        }
        Pattern::AllReduce(Combine::Sum | Combine::Mean) | Pattern::Broadcast { .. } => {
            same_axes(op.x.rank())
        }
        Pattern::AllGather => [vec![Rule::All], same_axes(op.x.rank())].concat(),
        // Each replica gets another part of `x`, so the result is spoiled in only one of them.
        Pattern::ReduceScatter(Combine::Sum | Combine::Mean) => return Vec::new(),
    };
    vec![Flow::new(&op.x, &op.out, rules)]
}
