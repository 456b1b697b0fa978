//! Merges a `map` with the thunk that makes one of its inputs, when nothing else reads that.
//!
//! Two maps become one, and a 16-bit value between them is still rounded. A map that only adds a
//! bias or a residual and applies an activation becomes the epilogue of a product, and rounds less.

use std::borrow::Cow;

use stream_executor_sdk::Operand;
use stream_executor_sdk::expr::{Binary, Step, Unary};
use stream_executor_sdk::ops::{Activation, Map, Op};

use crate::program::validate::check_alone;
use crate::program::{BufferSpec, Node, Program, Role};
use crate::{Access, DType, Descriptor, Layout};

/// The first thunk moves to the place of the second, and its inputs have to live that much longer.
const FURTHEST: usize = 16;
/// The most steps that are added by computing a value again for each of its uses.
const MOST_REPEATED_STEPS: usize = 12;
/// Each merge reads the whole expression again, so a long chain is cut into pieces of this size.
const MOST_STEPS: usize = 128;

/// What became of a thunk.
pub(crate) enum Fused<'a> {
    Runs(Cow<'a, Node>),
    /// The thunk at this position does its work, unless that one has been merged in turn.
    Into(usize),
}

impl Program {
    pub(crate) fn unfused(&self) -> Vec<Fused<'_>> {
        self.thunks.iter().map(|node| Fused::Runs(Cow::Borrowed(node))).collect()
    }

    pub(crate) fn fused(&self) -> Vec<Fused<'_>> {
        let (mut thunks, dead) = (self.unfused(), self.dead_after());
        let (mut last_use, mut last_write) =
            (vec![None; self.buffers.len()], vec![0; self.buffers.len()]);
        for (position, (node, dead)) in self.thunks.iter().zip(dead).enumerate() {
            let mut node = Cow::Borrowed(node);
            for buffer in dead {
                let Some(source) = last_use[buffer].filter(|source| position - source <= FURTHEST)
                else {
                    continue;
                };
                let Fused::Runs(maker) = &thunks[source] else { continue };
                let can_move = maker.buffers.iter().all(|&used| last_write[used] <= source);
                if let Some(merged) =
                    can_move.then(|| merge(maker, &node, buffer, &self.buffers)).flatten()
                {
                    (node, thunks[source]) = (Cow::Owned(merged), Fused::Into(position));
                    // It now reads that buffer only if the first thunk did, for an older value.
                    last_use[buffer] = None;
                }
            }
            for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
                last_use[buffer] = Some(position);
                if operand.is_written() {
                    last_write[buffer] = position;
                }
            }
            thunks[position] = Fused::Runs(node);
        }
        thunks
    }

    /// For each `map`, the buffers that it is the last to read the present contents of.
    fn dead_after(&self) -> Vec<Vec<usize>> {
        let mut is_needed: Vec<_> =
            self.buffers.iter().map(|spec| spec.role != Role::Temp).collect();
        let backwards = self.thunks.iter().rev().map(|node| {
            let operands = || node.descriptor.operands.iter().zip(node.buffers.iter().copied());
            for (operand, buffer) in operands().filter(|(operand, _)| operand.is_written()) {
                is_needed[buffer] &=
                    !(node.host.is_none() && self.buffers[buffer].is_replaced_by(operand));
            }
            let mut dead = Vec::new();
            for (_, buffer) in operands().filter(|(operand, _)| !operand.is_written()) {
                if !std::mem::replace(&mut is_needed[buffer], true) && node.descriptor.op == "map" {
                    dead.push(buffer);
                }
            }
            dead
        });
        let mut dead: Vec<_> = backwards.collect();
        dead.reverse();
        dead
    }
}

/// One thunk for `maker`, which writes all of `buffer`, and the map `reader`.
fn merge(maker: &Node, reader: &Node, buffer: usize, buffers: &[BufferSpec]) -> Option<Node> {
    let parse = |node: &Node| Op::parse(&node.descriptor).ok().filter(|_| node.host.is_none());
    let (Op::Map(map), made) = (parse(reader)?, maker.descriptor.operand("out")?) else {
        return None;
    };
    let is_made = |input: &Operand| reader.buffers[input.index] == buffer;
    let reads_as_made = |input: &Operand| {
        input.dtype == made.dtype && input.is_dense() && input.len() == made.len()
    };
    if maker.buffers[made.index] != buffer
        || !buffers[buffer].is_replaced_by(made)
        || !map.inputs.iter().filter(|input| is_made(input)).all(reads_as_made)
    {
        return None;
    }

    let pair = Pair { maker, reader, map: &map, is_made: &is_made };
    let (mut node, out, arithmetic) = match parse(maker)? {
        Op::Map(first) => (pair.chain(&first)?, map.out.layout.clone(), Some(map.arithmetic)),
        Op::Gemm(op) if op.activation.is_none() => {
            (pair.epilogue(made, "c")?, reshaped(&map.out, made)?, None)
        }
        Op::Conv(op) if op.activation.is_none() && maker.descriptor.op == "conv" => {
            (pair.epilogue(made, "residual")?, reshaped(&map.out, made)?, None)
        }
        _ => return None,
    };
    node.add("out", Access::Write, out, reader.buffers[map.out.index]);
    // Any overlap or limit that the two have only together leaves them apart.
    match check_alone(&mut node, buffers).ok()? {
        Some(Op::Map(merged)) if Some(merged.arithmetic) != arithmetic => None,
        _ => Some(node),
    }
}

/// The same elements in the shape of `like`, whose type they have.
fn reshaped(view: &Layout, like: &Layout) -> Option<Layout> {
    match view.dtype == like.dtype {
        true if view.shape == like.shape => Some(view.clone()),
        true if view.is_dense() => {
            Some(Layout::dense(view.dtype, like.shape.clone()).at(view.offset))
        }
        _ => None,
    }
}

struct Pair<'a> {
    maker: &'a Node,
    reader: &'a Node,
    map: &'a Map,
    is_made: &'a dyn Fn(&Operand) -> bool,
}

/// Each method gives the merged thunk without its `out`.
impl Pair<'_> {
    fn blank(&self, op: &str) -> Node {
        Node {
            name: self.reader.name.clone(),
            descriptor: Descriptor::new(op),
            buffers: Vec::new(),
            host: None,
            custom_kind: None,
        }
    }

    fn chain(&self, first: &Map) -> Option<Node> {
        let Self { maker, reader, map, is_made } = *self;
        let rounding = match first.out.dtype {
            DType::F16 => Unary::RoundF16.name(),
            DType::Bf16 => Unary::RoundBf16.name(),
            dtype if dtype == first.arithmetic => "",
            _ => return None,
        };
        let uses = (map.expr.steps().iter())
            .filter(|step| matches!(step, Step::Input(input) if is_made(&map.inputs[*input])));
        let repeated = uses.count().saturating_sub(1) * first.expr.steps().len();
        if (first.arithmetic, &first.out.shape) != (map.arithmetic, &map.out.shape)
            || repeated > MOST_REPEATED_STEPS
            || first.expr.steps().len() > MOST_STEPS
        {
            return None;
        }

        let mut node = self.blank("map");
        let mut name = |input: &Operand, of: &Node| {
            let (buffer, count) = (of.buffers[input.index], node.buffers.len());
            let mut known = node.descriptor.operands.iter().zip(&node.buffers);
            let place =
                known.position(|(other, &its)| its == buffer && other.layout == input.layout);
            if place.is_none() {
                node.add(
                    &format!("{}x{count}", Map::INPUT_PREFIX),
                    Access::Read,
                    input.layout.clone(),
                    buffer,
                );
            }
            format!("x{}", place.unwrap_or(count))
        };
        let inner: Vec<_> = first.inputs.iter().map(|input| name(input, maker)).collect();
        let mut made = first.expr.to_text(|input| inner[input].clone());
        if !rounding.is_empty() {
            made = format!("{rounding}({made})");
        }
        let outer: Vec<_> = (map.inputs.iter())
            .map(|input| if is_made(input) { made.clone() } else { name(input, reader) })
            .collect();
        node.descriptor =
            node.descriptor.set("expr", &*map.expr.to_text(|input| outer[input].clone()));
        Some(node)
    }

    /// `addend` is the product's field for a whole tensor to add.
    fn epilogue(&self, made: &Operand, addend: &str) -> Option<Node> {
        let Self { maker, reader, map, is_made } = *self;
        let (sum, activation) = match map.expr.steps() {
            [sum @ .., Step::Real(0.0), Step::Binary(Binary::Max)] => (sum, Some(Activation::Relu)),
            [sum @ .., Step::Unary(function)] => (
                sum,
                Some(*Activation::ALL.iter().find(|&&known| Unary::from(known) == *function)?),
            ),
            sum => (sum, None),
        };
        let mut node = self.blank(&maker.descriptor.op);
        node.descriptor.attributes.clone_from(&maker.descriptor.attributes);
        for operand in maker.descriptor.operands.iter().filter(|operand| !operand.is_written()) {
            node.add(
                &operand.name,
                Access::Read,
                operand.layout.clone(),
                maker.buffers[operand.index],
            );
        }

        let mut products = 0;
        for step in sum.iter().filter(|step| **step != Step::Binary(Binary::Add)) {
            let Step::Input(input) = *step else { return None };
            let term = &map.inputs[input];
            if is_made(term) {
                products += 1;
                continue;
            }
            let (width, step) = term.axes().next_back()?;
            let is_row = term.axes().rev().skip(1).all(|(size, stride)| size == 1 || stride == 0);
            let buffer = reader.buffers[term.index];
            // A name that is taken makes the thunk invalid, which is found later.
            if is_row && made.shape.ends_with(&[width]) && node.descriptor.operand("bias").is_none()
            {
                node.add(
                    "bias",
                    Access::Read,
                    Layout::strided(term.dtype, [width], [step]).at(term.offset),
                    buffer,
                );
            } else {
                node.add(addend, Access::Read, reshaped(term, made)?, buffer);
                node.descriptor.attributes.retain(|(name, _)| name != "beta");
            }
        }
        if let Some(activation) = activation {
            node.descriptor = node.descriptor.set("activation", activation);
        }
        (products == 1).then_some(node)
    }
}
