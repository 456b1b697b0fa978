//! Reductions, running sums and softmax.

use stream_executor::{DType, Value};

use super::layout::{Arrange, axes_of, elements};
use super::{Floats, Lowered, Op, axis_of, op};
use crate::import::{Node, literal};

const fn reduction(names: &'static str) -> Op {
    op(names, reduce)
        .attributes(&["axes keepdims noop_with_empty_axes"])
        .static_inputs(&[1])
        .foldable()
}

pub(super) const OPS: &[Op] = &[
    reduction("ReduceMean ReduceMax ReduceMin"),
    reduction("ReduceSum ReduceProd ReduceL1 ReduceL2 ReduceSumSquare").floats(Floats::Wide),
    reduction("ReduceLogSum ReduceLogSumExp").floats(Floats::Wide),
    op("CumSum CumProd", cumulative)
        .attributes(&["exclusive reverse"])
        .static_inputs(&[1])
        .foldable()
        .floats(Floats::Wide),
    op("Softmax", |node| along_rows(node, Value::softmax)).attributes(&["axis"]),
    op("LogSoftmax", |node| along_rows(node, Value::log_softmax)).attributes(&["axis"]),
];

/// A reduction's result with the reduced `axes` back, at a length of 1.
pub(super) fn keep_axes<'p>(reduced: Value<'p>, axes: &[usize]) -> Value<'p> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes.into_iter().fold(reduced, Value::unsqueeze)
}

/// The expression for the least or the greatest value of a type.
fn extreme(dtype: DType, is_greatest: bool) -> String {
    match dtype.integer_range() {
        Some(_) if is_greatest && dtype == DType::U64 => "-1".to_owned(),
        Some(range) if is_greatest => range.end().to_string(),
        Some(range) => format!("{} - 1", range.start() + 1),
        None => literal(if is_greatest { f64::INFINITY } else { f64::NEG_INFINITY }),
    }
}

fn reduce<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let axes = match node.ints_or_input("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes_of(&axes, x.rank())?,
        None if node.flag("noop_with_empty_axes")? => Vec::new(),
        None => (0..x.rank()).collect(),
    };
    let dtype = x.dtype();
    let count = elements(&axes.iter().map(|&axis| x.shape()[axis]).collect::<Vec<_>>());
    let builder = node.builder();
    let apply =
        |text: &str, x: Value<'p>, dtype| builder.map(text, &[("x", x)]).dtype(dtype).emit();
    // The terms of a sum keep the bits of that sum, and roots and logarithms need floats.
    let wide = if dtype.is_float() { dtype.accumulator() } else { DType::F64 };
    let filled = |text: &str| apply(text, x.sum(&axes), dtype);

    let reduced = match node.op().trim_start_matches("Reduce") {
        "Sum" => x.sum(&axes),
        "Prod" => x.product(&axes),
        "Max" | "LogSumExp" if count == 0 => filled(&extreme(dtype, false)),
        "Min" if count == 0 => filled(&extreme(dtype, true)),
        "Max" => x.max(&axes),
        "Min" => x.min(&axes),
        "Mean" if dtype.is_float() && count > 0 => x.mean(&axes),
        "Mean" => apply(&format!("x / {count}"), x.cast(dtype.arithmetic()).sum(&axes), dtype),
        "L1" => x.map("abs(x)").sum(&axes),
        "SumSquare" if dtype.is_integer() => x.map("x * x").sum(&axes),
        "SumSquare" => apply("x", apply("x * x", x, wide).sum(&axes), dtype),
        "L2" => apply("sqrt(x)", apply("x * x", x, wide).sum(&axes), dtype),
        "LogSum" => apply("log(x)", x.cast(wide).sum(&axes), dtype),
        _ => {
            let peak = apply("select(is_inf(x), 0, x)", x.max(&axes), wide);
            let inputs = [("x", x), ("peak", keep_axes(peak, &axes))];
            let total = builder.map("exp(x - peak)", &inputs).dtype(wide).emit().sum(&axes);
            builder
                .map("log(total) + peak", &[("total", total), ("peak", peak)])
                .dtype(dtype)
                .emit()
        }
    };
    Ok(if node.int("keepdims", 1)? != 0 { keep_axes(reduced, &axes) } else { reduced }.into())
}

fn cumulative<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let is_reverse = node.flag("reverse")?;
    let is_exclusive = node.flag("exclusive")?;
    let scanned = x.with_last(axis_of(node.known_int(1)?, x.rank())?, |rows| {
        let mut call =
            if node.op() == "CumSum" { rows.cumulative_sum() } else { rows.cumulative_product() };
        if is_reverse {
            call = call.reverse();
        }
        if is_exclusive {
            call = call.exclusive();
        }
        call.emit()
    });
    Ok(scanned.into())
}

/// Applies `call`, which works along the last axis, as a softmax is applied: along `axis`, and
/// before opset 13 along all the axes from that one on.
pub(super) fn along_rows<'p>(
    node: &Node<'_, 'p>,
    call: impl FnOnce(Value<'p>) -> Value<'p>,
) -> Lowered<'p> {
    let x = node.floats(0, 1..)?;
    let is_old = node.opset() < 13;
    let axis = node.axis(if is_old && x.rank() > 1 { 1 } else { -1 }, x.rank())?;
    if is_old && axis + 1 < x.rank() {
        return Ok(call(x.flatten(axis)).reshape(x.shape()).into());
    }
    Ok(x.with_last(axis, call).into())
}
