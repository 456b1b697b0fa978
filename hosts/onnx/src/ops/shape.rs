//! The ops that ask for a shape, give a value another, or make a value from one.

use stream_executor::{Bool, DType, Element, Tensor};

use super::layout::{Arrange, axes_of, broadcast_shape, check_rank, elements, length_of, shape_of};
use super::{Evaluation, Lowered, Op, Outputs, op};
use crate::error::{Checked, invalid, require, unsupported};
use crate::file::element_type;
use crate::import::{Known, Node, Slot, literal};
use crate::limits::MAX_AXIS;

pub(super) const OPS: &[Op] = &[
    op("Shape", shape).attributes(&["start end"]).evaluation(Evaluation::FromShapes),
    op("Size", size).evaluation(Evaluation::FromShapes),
    op("OptionalHasElement", has_element).evaluation(Evaluation::FromShapes),
    op("Identity OptionalGetElement", |node| Ok(node.slot(0)?.clone().into())).foldable(),
    op("Dropout", dropout).attributes(&["ratio seed"]).static_inputs(&[2]).foldable(),
    op("Reshape", reshape).attributes(&["allowzero"]).static_inputs(&[1]).foldable(),
    op("Flatten", flatten).attributes(&["axis"]).foldable(),
    op("Squeeze", squeeze).attributes(&["axes"]).static_inputs(&[1]).foldable(),
    op("Unsqueeze", unsqueeze).attributes(&["axes"]).static_inputs(&[1]).foldable(),
    op("Transpose", transpose).attributes(&["perm"]).foldable(),
    op("Expand", expand).static_inputs(&[1]).foldable(),
    op("ConstantOfShape", constant_of_shape).attributes(&["value"]).static_inputs(&[0]).foldable(),
    op("Range", range).attributes(&["stash_type"]).static_inputs(&[0, 1, 2]).foldable(),
    op("EyeLike", eye_like).attributes(&["dtype k"]),
];

fn known<'p, T: Element>(shape: &[usize], elements: &[T]) -> Lowered<'p> {
    Ok(Slot::Known(Known::derived(Tensor::new(shape, elements)?)).into())
}

fn shape<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let shape: Vec<_> = node.shape(0)?.into_iter().map(|size| size as i64).collect();
    let rank = shape.len() as i64;
    let bound = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let part =
        shape.get(bound(node.int("start", 0)?)..bound(node.int("end", rank)?)).unwrap_or_default();
    known(&[part.len()], part)
}

fn size<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    known(&[], &[elements(&node.shape(0)?) as i64])
}

fn has_element<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    node.ignore(0);
    known(&[], &[Bool::from(node.has(0))])
}

fn dropout<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    node.ignore(1);
    if node.has(2) && node.known_int(2)? != 0 {
        unsupported!("it is in training mode");
    }
    let kept = node.wants(1).then(|| node.shape(0)).transpose()?;
    let kept = kept.map(|shape| Slot::Computed(node.builder().fill(DType::Bool, shape, "1")));
    Ok(Outputs(vec![Some(node.slot(0)?.clone()), kept]))
}

fn reshape<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let old = node.shape(0)?;
    let wanted = node.known_ints(1)?;
    check_rank(wanted.len())?;
    let copies_zeros = !node.flag("allowzero")?;
    let mut shape = Vec::new();
    for (axis, &size) in wanted.iter().enumerate() {
        shape.push(match (size, old.get(axis)) {
            (0, Some(&kept)) if copies_zeros => kept,
            (-1, _) => 1,
            _ => length_of(size)?,
        });
    }
    let open: Vec<_> = (0..wanted.len()).filter(|&axis| wanted[axis] == -1).collect();
    if let [axis] = open[..] {
        shape[axis] = elements(&old).checked_div(elements(&shape)).unwrap_or(0);
    }
    require!(
        open.len() < 2 && elements(&shape) == elements(&old),
        "it cannot make {wanted:?} of {old:?}"
    );
    Ok(node.input_as_it_is(0)?.reshape(shape).into())
}

fn flatten<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input_as_it_is(0)?;
    let is_past_last = node.int("axis", 1)? == x.rank() as i64;
    Ok(x.flatten(if is_past_last { x.rank() } else { node.axis(1, x.rank())? }).into())
}

fn squeeze<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let mut x = node.input_as_it_is(0)?;
    let shape = x.shape();
    let axes = match node.ints_or_input("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes_of(&axes, shape.len())?,
        None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
    };
    for axis in (0..shape.len()).rev().filter(|axis| axes.contains(axis)) {
        require!(shape[axis] == 1, "it cannot squeeze axis {axis} of {shape:?}");
        x = x.at(axis, 0);
    }
    Ok(x.into())
}

fn unsqueeze<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input_as_it_is(0)?;
    let Some(axes) = node.ints_or_input("axes", 1)? else { invalid!("it needs axes") };
    check_rank(x.rank() + axes.len())?;
    let mut axes = axes_of(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(x, |x, axis| x.unsqueeze(axis)).into())
}

fn transpose<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input_as_it_is(0)?;
    let order = match node.ints("perm")? {
        Some(order) => axes_of(order, x.rank())?,
        None => (0..x.rank()).rev().collect(),
    };
    Ok(x.permute(order).into())
}

fn expand<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let shape = broadcast_shape(&node.shape(0)?, &shape_of(&node.known_ints(1)?)?)?;
    Ok(node.input_as_it_is(0)?.broadcast(shape).into())
}

fn constant_of_shape<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let shape = shape_of(&node.known_ints(0)?)?;
    let value = match node.tensor("value")? {
        Some(tensor) => node.constant_in(tensor.clone(), tensor.dtype())?,
        None => node.constant(&[], &[0f32])?,
    };
    Ok(value.reshape([]).broadcast(shape).into())
}

fn range_length(length: f64) -> Checked<usize> {
    let fits = length <= MAX_AXIS as f64;
    require!(fits, "it would have {length} elements");
    Ok(length as usize)
}

fn range<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = node.slot(0)?.dtype();
    let builder = node.builder();
    if dtype.is_float() {
        let [start, limit, step] = [node.known_real(0)?, node.known_real(1)?, node.known_real(2)?];
        // The count is rounded in the inputs' own precision.
        let count = if dtype == DType::F64 {
            (limit - start) / step
        } else {
            f64::from((limit - start) as f32 / step as f32)
        };
        let text = format!("{} + index(0) * {}", literal(start), literal(step));
        return Ok(builder.fill(dtype, [range_length(count.ceil())?], &text).into());
    }
    let [start, limit, step] = [node.known_int(0)?, node.known_int(1)?, node.known_int(2)?];
    require!(step != 0, "its step is 0");
    let distance = (i128::from(limit) - i128::from(start)) * i128::from(step.signum());
    let length = (distance.max(0) as u128).div_ceil(step.unsigned_abs().into());
    let out = builder.temp(dtype, [range_length(length as f64)?]);
    // As operands, the numbers do not make a new kernel for each position in a sequence.
    let inputs = [("start", node.input(0)?.reshape([])), ("step", node.input(2)?.reshape([]))];
    builder.map("start + index(0) * step", &inputs).emit_into(out);
    Ok(out.into())
}

fn eye_like<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = node.optional_int("dtype")?.map_or(node.dtype(0), element_type)?;
    let diagonal = node.int("k", 0)?.clamp(-(MAX_AXIS as i64), MAX_AXIS as i64);
    Ok(node
        .builder()
        .fill(dtype, node.axes::<2>(0)?, &format!("index(1) - index(0) == {diagonal}"))
        .into())
}
