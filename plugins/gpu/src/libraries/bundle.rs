//! The bundles that become one launch.

use stream_executor_sdk::ops::{Bundle, Map, Op, Overlap};
use stream_executor_sdk::{Error, Layout, Operand, Result};

use super::own::{MATVEC, matvec_of};
use super::{Problem, plan_untuned};
use crate::kernels::{Consumer, Matvec, Neighbours, Planner, Tail, TailOp};

/// The names of the algorithms, in the order in which they are preferred.
pub(super) const ALGORITHMS: [&str; 3] = [MATVEC, STREAMED, CHAIN];
/// A reduction, a norm or a softmax, with a map before it or after it.
const STREAMED: &str = "portable-streamed";
/// Small kernels, one after another.
const CHAIN: &str = "portable-chain";

/// The most indices of a scatter in a chain. Each is compared with all later ones.
const MAX_CHAINED_INDICES: usize = 32;

fn declined() -> Error {
    Error::Unsupported("these ops gain nothing from one launch".to_owned())
}

pub(super) fn plan(planner: &mut Planner<'_>, bundle: &Bundle, algorithm: &str) -> Result<()> {
    let members = bundle.members.iter().map(Problem::parse).collect::<Result<Vec<_>>>()?;
    let links = Links { bundle, unexplained: bundle.overlaps.clone() };
    match algorithm {
        MATVEC => {
            let product = matvec(links, &members).ok_or_else(declined)?;
            let gpu = planner.gpu();
            if product.is_better_on_matrix_unit(gpu) || !product.is_vectorized(gpu)? {
                return Err(declined());
            }
            planner.matvec(&product)
        }
        STREAMED => match streamed(links, &members).ok_or_else(declined)? {
            (Op::Norm(op), maps) => planner.norm(op, maps),
            (Op::Softmax(op), maps) => planner.softmax(op, maps),
            (Op::Reduction(op), maps) => planner.reduce(op, maps),
            _ => Err(declined()),
        },
        CHAIN => chain(planner, bundle, &members),
        _ => Err(Error::Unsupported(format!("there is no {algorithm} for a bundle"))),
    }
}

/// What passes from one member to another. In one launch of many blocks that has to pass through
/// registers, so any other overlap is a race.
struct Links<'a> {
    bundle: &'a Bundle,
    unexplained: Vec<Overlap>,
}

impl Links<'_> {
    /// The view that `reader` has of what `writer` writes, counted from its first element. The
    /// written tensor has to be dense, and to hold the whole view.
    fn view(&self, writer: &Operand, reader: &Operand) -> Option<Layout> {
        let overlap = self.unexplained.iter().find(|overlap| joins(overlap, writer, reader))?;
        let offset = usize::try_from(overlap.distance).ok()? / reader.dtype.size();
        let is_within = offset.saturating_add(reader.span()) <= writer.len();
        let is_view = is_within && writer.is_dense() && reader.dtype == writer.dtype;
        is_view.then(|| reader.layout.clone().at(offset))
    }

    /// Whether `reader` has each element that `writer` writes once, and nothing else needs them.
    fn is_whole(&self, writer: &Operand, reader: &Operand) -> bool {
        self.view(writer, reader).is_some()
            && self.bundle.private.contains(&writer.index)
            && reader.is_writable()
            && reader.len() == writer.len()
    }

    /// Notes that the kernel hands `reader` its elements.
    fn explain(&mut self, writer: &Operand, reader: &Operand) {
        self.unexplained.retain(|overlap| !joins(overlap, writer, reader));
    }
}

fn joins(overlap: &Overlap, writer: &Operand, reader: &Operand) -> bool {
    overlap.earlier == writer.index && overlap.later == reader.index
}

/// Whether the op overwrites one of its inputs.
fn is_in_place<'a>(inputs: impl IntoIterator<Item = &'a Operand>) -> bool {
    inputs.into_iter().any(|input| input.same_as.is_some())
}

/// The members as a thin product, perhaps with a norm before it, and with tails.
fn matvec(mut links: Links<'_>, members: &[Problem]) -> Option<Matvec> {
    let (norm, members) = match members {
        [Problem { op: Op::Norm(norm), .. }, rest @ ..] => (Some(norm), rest),
        all => (None, all),
    };
    let (first, followers) = members.split_first()?;
    let [a, out] = match &first.op {
        Op::Gemm(op) => [&op.a, &op.out],
        Op::QuantizedGemm(op) => [&op.a, &op.out],
        _ => return None,
    };
    let mut product = matvec_of(first)?;
    if let Some(norm) = norm {
        let is_same_rows = links.is_whole(&norm.out, a) && a.is_dense();
        if !is_same_rows || is_in_place([&norm.x].into_iter().chain(&norm.residual)) {
            return None;
        }
        links.explain(&norm.out, a);
        product.norm = Some(norm.clone());
    }
    for follower in followers {
        if !attach(&mut links, &mut product.tails, out, &follower.op, true) {
            return None;
        }
    }
    links.unexplained.is_empty().then_some(product)
}

/// Adds `op` to `tails` if it reads `result`, and otherwise to the followers of a tail whose result it
/// reads. Says whether it has found a place. Only the product's own results come in pairs.
fn attach(
    links: &mut Links<'_>,
    tails: &mut Vec<Tail>,
    result: &Operand,
    op: &Op,
    has_pairs: bool,
) -> bool {
    if let Some(tail) = tail_of(links, result, op)
        && (has_pairs || tail.distance.is_none())
    {
        match &tail.op {
            TailOp::Map { op, given } => {
                given.iter().for_each(|&place| links.explain(result, &op.inputs[place]))
            }
            TailOp::Scatter(op) => links.explain(result, &op.updates),
        }
        tails.push(tail);
        return true;
    }
    tails.iter_mut().any(|tail| match &tail.op {
        TailOp::Map { op: map, .. } => attach(links, &mut tail.followers, &map.out, op, false),
        TailOp::Scatter(_) => false,
    })
}

/// `op` as a tail of `result`, if it is a scatter of that or a suitable map.
fn tail_of(links: &Links<'_>, result: &Operand, op: &Op) -> Option<Tail> {
    match op {
        Op::Map(map) => map_tail(links, result, map),
        Op::Scatter(scatter) => Some(Tail {
            op: TailOp::Scatter(scatter.clone()),
            view: links.view(result, &scatter.updates)?,
            distance: None,
            followers: Vec::new(),
        }),
        _ => None,
    }
}

/// The map as a tail, if it has one view of `result`, or two that differ only in where they start.
fn map_tail(links: &Links<'_>, result: &Operand, map: &Map) -> Option<Tail> {
    let inputs = map.inputs.iter().enumerate();
    let mut views: Vec<_> =
        inputs.filter_map(|(place, input)| Some((place, links.view(result, input)?))).collect();
    views.sort_by_key(|(_, view)| view.offset);
    let distance = match &views[..] {
        [_] => None,
        [(_, first), (_, second)]
            if first.offset < second.offset && first.strides == second.strides =>
        {
            Some(second.offset - first.offset)
        }
        _ => return None,
    };
    let op =
        TailOp::Map { op: map.clone(), given: views.iter().map(|&(place, _)| place).collect() };
    Some(Tail { op, view: views.swap_remove(0).1, distance, followers: Vec::new() })
}

/// The members as a reduction, a norm or a softmax, and the maps around it.
fn streamed<'a>(mut links: Links<'_>, members: &'a [Problem]) -> Option<(&'a Op, Neighbours<'a>)> {
    let ops: Vec<_> = members.iter().map(|member| &member.op).collect();
    let (before, op, after) = match ops[..] {
        [Op::Map(before), op] => (Some(before), op, None),
        [op, Op::Map(after)] => (None, op, Some(after)),
        [Op::Map(before), op, Op::Map(after)] => (Some(before), op, Some(after)),
        _ => return None,
    };
    let [x, out] = match op {
        Op::Norm(op) => [&op.x, &op.out],
        Op::Softmax(op) => [&op.x, &op.out],
        Op::Reduction(op) if !op.mode.is_position() => [&op.x, &op.out],
        _ => return None,
    };
    let mut maps = Neighbours { before, after: None };
    if let Some(before) = before {
        if !links.is_whole(&before.out, x) {
            return None;
        }
        links.explain(&before.out, x);
    }
    if let Some(map) = after {
        let input =
            map.inputs.iter().position(|input| input.is_dense() && links.is_whole(out, input))?;
        links.explain(out, &map.inputs[input]);
        maps.after = Some(Consumer { map, input });
    }
    links.unexplained.is_empty().then_some((op, maps))
}

fn chain(planner: &mut Planner<'_>, bundle: &Bundle, members: &[Problem]) -> Result<()> {
    let mut kernels = Vec::new();
    let mut in_order = !bundle.overlaps.is_empty();
    for Problem { op, .. } in members {
        let own = planner.collect(|planner| match op {
            Op::Scatter(op) if op.indices.len() <= MAX_CHAINED_INDICES => planner.scatter(op, true),
            Op::Map(_)
            | Op::Gather(_)
            | Op::Indexing(_)
            | Op::Reduction(_)
            | Op::Norm(_)
            | Op::Softmax(_)
            | Op::Pool(_)
            | Op::Scan(_) => plan_untuned(planner, op),
            _ => Err(declined()),
        })?;
        // The deterministic mode needs the ordered algorithm of such a scatter, which a chain lacks.
        if planner.pipeline.has_race {
            return Err(declined());
        }
        // A member with several kernels passes values between them.
        in_order |= own.len() > 1;
        kernels.extend(own);
    }
    planner.chain(kernels, in_order)
}
