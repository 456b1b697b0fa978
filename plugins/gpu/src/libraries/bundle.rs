//! The bundles that become one launch.

use stream_executor_sdk::ops::{Bundle, Map, Op, Overlap};
use stream_executor_sdk::{Error, Layout, Operand, Result};

use super::own::matvec_of;
use super::{Problem, plan_untuned};
use crate::kernels::{Consumer, Matvec, Neighbours, Planner, Tail, TailOp};

/// The names of the algorithms, in the order in which they are preferred.
pub(super) const ALGORITHMS: [&str; 3] = [super::own::MATVEC, STREAMED, CHAIN];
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
    let mut links = Links { bundle, unexplained: bundle.overlaps.clone() };
    match algorithm {
        CHAIN => chain(planner, bundle, &members),
        STREAMED => streamed(planner, &mut links, &members).ok_or_else(declined)?,
        _ => {
            let product = matvec(&mut links, &members).ok_or_else(declined)?;
            if product.is_vectorized(planner.gpu())? {
                planner.matvec(&product)
            } else {
                Err(declined())
            }
        }
    }
}

/// What passes from one member to another. In one launch of many blocks that has to pass through
/// registers, so any other overlap is a race.
struct Links<'a> {
    bundle: &'a Bundle,
    unexplained: Vec<Overlap>,
}

impl Links<'_> {
    /// The view that `reader` has of what `writer` writes, counted from its first element. That
    /// explains their overlap. The written tensor has to be dense, and to hold the whole view.
    fn take(&mut self, writer: &Operand, reader: &Operand) -> Option<Layout> {
        let is_theirs = |it: &Overlap| it.earlier == writer.index && it.later == reader.index;
        let place = self.unexplained.iter().position(is_theirs)?;
        let offset = usize::try_from(self.unexplained[place].distance).ok()? / reader.dtype.size();
        let is_within = offset.saturating_add(reader.span()) <= writer.len();
        if !is_within || !writer.is_dense() || reader.dtype != writer.dtype {
            return None;
        }
        self.unexplained.swap_remove(place);
        Some(reader.layout.clone().at(offset))
    }

    /// As [`Self::take`], for a reader that has all the elements, which need not be stored.
    fn take_whole(&mut self, writer: &Operand, reader: &Operand) -> Option<Layout> {
        let is_private = self.bundle.private.contains(&writer.index);
        let is_whole = reader.is_writable() && reader.len() == writer.len();
        (is_private && is_whole).then(|| self.take(writer, reader))?
    }
}

/// Whether the op overwrites one of its inputs.
fn is_in_place<'a>(inputs: impl IntoIterator<Item = &'a Operand>) -> bool {
    inputs.into_iter().any(|input| input.same_as.is_some())
}

/// The members as a thin product, perhaps with a norm before it, and with tails.
fn matvec(links: &mut Links<'_>, members: &[Problem]) -> Option<Matvec> {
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
        let is_same_rows = links.take_whole(&norm.out, a)?.is_dense();
        if !is_same_rows || is_in_place([&norm.x].into_iter().chain(&norm.residual)) {
            return None;
        }
        product.norm = Some(norm.clone());
    }
    for follower in followers {
        attach(links, &mut product.tails, out, &follower.op, true)?;
    }
    links.unexplained.is_empty().then_some(product)
}

/// Adds `op` to `tails` if it reads `result`, and otherwise to the followers of a tail whose result it
/// reads. Only the product's own results come in pairs.
fn attach(
    links: &mut Links<'_>,
    tails: &mut Vec<Tail>,
    result: &Operand,
    op: &Op,
    has_pairs: bool,
) -> Option<()> {
    let tail = match op {
        Op::Map(map) => map_tail(links, result, map),
        Op::Scatter(scatter) => links.take(result, &scatter.updates).map(|view| Tail {
            op: TailOp::Scatter(scatter.clone()),
            view,
            distance: None,
            followers: Vec::new(),
        }),
        _ => return None,
    };
    if let Some(tail) = tail {
        return (has_pairs || tail.distance.is_none()).then(|| tails.push(tail));
    }
    tails.iter_mut().find_map(|tail| match &tail.op {
        TailOp::Map { op: map, .. } => attach(links, &mut tail.followers, &map.out, op, false),
        TailOp::Scatter(_) => None,
    })
}

/// The map as a tail, if it has one view of `result`, or two that differ only in where they start.
fn map_tail(links: &mut Links<'_>, result: &Operand, map: &Map) -> Option<Tail> {
    let before = links.unexplained.clone();
    let inputs = map.inputs.iter().enumerate();
    let mut views: Vec<_> =
        inputs.filter_map(|(place, input)| Some((place, links.take(result, input)?))).collect();
    views.sort_by_key(|(_, view)| view.offset);
    let distance = match &views[..] {
        [_] => None,
        [(_, first), (_, second)]
            if first.offset < second.offset && first.strides == second.strides =>
        {
            Some(second.offset - first.offset)
        }
        _ => {
            links.unexplained = before;
            return None;
        }
    };
    let op =
        TailOp::Map { op: map.clone(), given: views.iter().map(|&(place, _)| place).collect() };
    Some(Tail { op, view: views.swap_remove(0).1, distance, followers: Vec::new() })
}

/// Plans the members as one pass over memory, if they are a reduction, a norm or a softmax and maps.
fn streamed(
    planner: &mut Planner<'_>,
    links: &mut Links<'_>,
    members: &[Problem],
) -> Option<Result<()>> {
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
        links.take_whole(&before.out, x)?;
    }
    if let Some(map) = after {
        let is_result =
            |input: &Operand| input.is_dense() && links.take_whole(out, input).is_some();
        maps.after = Some(Consumer { map, input: map.inputs.iter().position(is_result)? });
    }
    links.unexplained.is_empty().then(|| match op {
        Op::Norm(op) => planner.norm(op, maps),
        Op::Softmax(op) => planner.softmax(op, maps),
        Op::Reduction(op) => planner.reduce(op, maps),
        _ => Err(declined()),
    })
}

fn chain(planner: &mut Planner<'_>, bundle: &Bundle, members: &[Problem]) -> Result<()> {
    let kernels = planner.collect(|planner| {
        members.iter().try_for_each(|member| match &member.op {
            Op::Scatter(op) if op.indices.len() <= MAX_CHAINED_INDICES => planner.scatter(op, true),
            op @ (Op::Map(_) | Op::Gather(_) | Op::Indexing(_) | Op::Reduction(_)) => {
                plan_untuned(planner, op)
            }
            op @ (Op::Norm(_) | Op::Softmax(_) | Op::Pool(_) | Op::Scan(_)) => {
                plan_untuned(planner, op)
            }
            _ => Err(declined()),
        })
    })?;
    // A scatter that races may have an ordered rival, which the host can only choose for it alone.
    if planner.pipeline.has_race {
        return Err(declined());
    }
    // A member with several kernels passes values between them.
    let in_order = !bundle.overlaps.is_empty() || kernels.len() > members.len();
    planner.chain(kernels, in_order)
}
