//! Gathers and scatters, and the ops that give or take positions.
//!
//! An index that is out of range is an error only if it is one known number. On the device, a gather
//! clamps it, and a scatter drops it.

use std::ops::Range;

use stream_executor::{DType, ScatterMode};

use super::layout::{Arrange, check_rank, length_of};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require};
use crate::import::Node;

const REDUCTION: &str = "reduction=none|add|mul|max|min";

pub(super) const OPS: &[Op] = &[
    op("Gather", gather).attributes(&["axis"]).foldable().floats(Floats::Table),
    op("GatherElements", gather_elements).attributes(&["axis"]).foldable(),
    op("GatherND", gather_nd).attributes(&["batch_dims"]).foldable(),
    op("Scatter ScatterElements", scatter_elements).attributes(&["axis", REDUCTION]).foldable(),
    op("ScatterND", scatter_nd).attributes(&[REDUCTION]).foldable(),
    op("TensorScatter", tensor_scatter).attributes(&["axis mode=linear|circular"]),
    op("OneHot", one_hot).attributes(&["axis"]).static_inputs(&[1]).foldable(),
    op("ArgMax ArgMin", arg_extreme).attributes(&["axis keepdims select_last_index"]).foldable(),
    op("Hardmax", hardmax).attributes(&["axis"]),
    // A sorted result is also a valid unsorted one.
    op("TopK", top_k).attributes(&["axis k largest sorted"]).static_inputs(&[1]).foldable(),
];

fn gather<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let table = node.input(0)?;
    let axis = node.axis(0, table.rank())?;
    let indices = node.shape(1)?;
    check_rank(table.rank() - 1 + indices.len())?;
    if node.if_known(1).is_some_and(|known| known.tensor.len() == 1) {
        let length = table.shape()[axis] as i64;
        let index = node.known_int(1)?;
        require!(
            (-length..length).contains(&index),
            "it takes index {index} of an axis of {length}"
        );
    }
    if let Some(run) = consecutive_positions(node, &table.shape()[axis..=axis])? {
        let mut shape = table.shape();
        shape.splice(axis..=axis, indices);
        return Ok(table.slice(axis, run).reshape(shape).into());
    }
    Ok(table.gather_along(axis, node.input(1)?).count_from_end().emit().into())
}

/// The positions that the node's indices name, if they are known and each follows the one before.
/// The gather is then a slice. An index has a coordinate for each of `lengths`, and its position
/// counts through those axes as if they were one.
fn consecutive_positions(node: &Node<'_, '_>, lengths: &[usize]) -> Checked<Option<Range<usize>>> {
    if node.if_searchable(1).is_none() {
        return Ok(None);
    }
    let position_of = |index: &[i64]| {
        index.iter().zip(lengths).try_fold(0_usize, |outer, (&coordinate, &length)| {
            let within = if coordinate < 0 { coordinate + length as i64 } else { coordinate };
            let within = usize::try_from(within).ok().filter(|&within| within < length)?;
            outer.checked_mul(length)?.checked_add(within)
        })
    };
    let coordinates = node.known_ints(1)?;
    let positions = coordinates.chunks_exact(lengths.len()).map(position_of);
    let Some(first) = positions.clone().next().flatten() else { return Ok(None) };
    let run = first..first + positions.len();
    Ok(positions.eq(run.clone().map(Some)).then_some(run))
}

fn gather_elements<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let table = node.input(0)?;
    let axis = node.axis(0, table.rank())?;
    Ok(table.gather_elements(axis, node.input(1)?).count_from_end().emit().into())
}

fn gather_nd<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let batch_axes = node.size("batch_dims", 0)?;
    let table = node.input(0)?;
    if let Some((&depth, index_shape)) = node.shape(1)?.split_last()
        && batch_axes == 0
        && (1..=table.rank()).contains(&depth)
        && let Some(run) = consecutive_positions(node, &table.shape()[..depth])?
    {
        let shape = [index_shape, &table.shape()[depth..]].concat();
        check_rank(shape.len())?;
        return Ok(table.flatten(depth).slice(0, run).reshape(shape).into());
    }
    Ok(table.gather_nd(batch_axes, node.input(1)?).count_from_end().emit().into())
}

fn scatter_mode(node: &Node<'_, '_>) -> Checked<ScatterMode> {
    Ok(match node.text("reduction", "none")? {
        "add" => ScatterMode::Add,
        "mul" => ScatterMode::Multiply,
        "max" => ScatterMode::Max,
        "min" => ScatterMode::Min,
        _ => ScatterMode::Replace,
    })
}

fn scatter_elements<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let table = node.input(0)?.copy();
    let call = table.scatter_elements(node.axis(0, table.rank())?, node.input(1)?, node.input(2)?);
    Ok(call.mode(scatter_mode(node)?).count_from_end().emit().into())
}

fn scatter_nd<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let call = node.input(0)?.copy().scatter_nd(0, node.input(1)?, node.input(2)?);
    Ok(call.mode(scatter_mode(node)?).count_from_end().emit().into())
}

fn tensor_scatter<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let cache = node.updatable(0, 0)?;
    let axis = node.axis(-2, cache.rank())?;
    let shape = node.shape(1)?;
    require!(
        axis > 0 && shape.len() == cache.rank(),
        "it cannot write {shape:?} along axis {axis}"
    );
    let builder = node.builder();
    let starts = if node.has(2) { node.input(2)? } else { node.constant(&[1], &[0i64])? };
    let text = match node.text("mode", "linear")? {
        "circular" => format!("mod(start + index(1), {})", cache.shape()[axis]),
        _ => "start + index(1)".to_owned(),
    };
    let positions = builder.temp(DType::I64, [shape[0], shape[axis], 1]);
    builder.map(&text, &[("start", starts.along(0, 3))]).emit_into(positions);
    let updates = node.input_in(1, cache.dtype())?.move_axis(axis, 1);
    _ = cache.move_axis(axis, 1).scatter_nd(1, positions, updates).emit();
    Ok(cache.into())
}

fn one_hot<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let indices = node.input_as_it_is(0)?;
    let depth = length_of(node.known_real(1)? as i64)?;
    check_rank(indices.rank() + 1)?;
    let axis = node.axis(-1, indices.rank() + 1)?;
    let mut shape = indices.shape();
    shape.insert(axis, depth);
    let values = node.input(2)?.reshape([2]);
    let inputs = [
        ("i", indices.unsqueeze(axis).broadcast(shape)),
        ("off", values.at(0, 0)),
        ("on", values.at(0, 1)),
    ];
    let text =
        format!("select(or(i64(i) == index({axis}), i64(i) + {depth} == index({axis})), on, off)");
    Ok(node.builder().map(&text, &inputs).dtype(values.dtype()).emit().into())
}

fn arg_extreme<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let axis = node.axis(0, x.rank())?;
    let last = x.shape()[axis].saturating_sub(1);
    let takes_last = node.flag("select_last_index")?;
    let searched = if takes_last { x.flip(axis) } else { x };
    let found = if node.op() == "ArgMax" { searched.argmax(axis) } else { searched.argmin(axis) };
    let text = if takes_last { format!("{last} - x") } else { "x".to_owned() };
    let position = node.builder().map(&text, &[("x", found)]).dtype(DType::I64).emit();
    Ok(if node.int("keepdims", 1)? != 0 { position.unsqueeze(axis) } else { position }.into())
}

fn hardmax<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    super::reduce::along_rows(node, |rows| {
        let last = rows.rank() - 1;
        let best = [("best", rows.argmax(last).unsqueeze(last).broadcast(rows.shape()))];
        node.builder().map(&format!("index({last}) == best"), &best).dtype(rows.dtype()).emit()
    })
}

fn top_k<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let axis = node.axis(-1, x.rank())?;
    let k = length_of(node.optional_int("k")?.map_or_else(|| node.known_int(1), Ok)?)?;
    let last = x.rank() - 1;
    let rows = x.move_axis(axis, last);
    let sorted = if node.int("largest", 1)? != 0 { rows.top_k(k) } else { rows.bottom_k(k) };
    Ok([sorted.values, sorted.indices].into_iter().map(|it| it.move_axis(last, axis)).collect())
}
