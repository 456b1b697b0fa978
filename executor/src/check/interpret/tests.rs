//! The reference against values that can be worked out on paper.

use serde_json::json;

use crate::DType::{self, C128, F16, F32, F64, I32, I64, U8};
use crate::check::draft::{Arg, Draft, arg};

fn given(shape: &[usize], values: &[f64]) -> Arg {
    arg(F64, shape).values(values)
}

#[track_caller]
fn assert_gives(draft: Draft, (dtype, shape): (DType, &[usize]), expected: &[f64]) {
    assert_out(&draft.write("out", arg(dtype, shape)), expected);
}

#[track_caller]
fn assert_out(draft: &Draft, expected: &[f64]) {
    let program = draft.program().unwrap();
    let memory = super::run(&program, &draft.data().unwrap(), draft.executions).unwrap();
    let out = program.buffers().iter().position(|buffer| buffer.name == "out").unwrap();
    let written = (0..memory.arrays[out].len()).filter(|&at| memory.written[out][at]);
    let found: Vec<_> = written.map(|at| memory.arrays[out].real(at)).collect();
    let agree = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(agree && found.len() == expected.len(), "{found:?}, not {expected:?}");
}

#[test]
fn gemm_scales_adds_and_then_activates() {
    let gemm = Draft::of("gemm")
        .read("a", given(&[2, 2], &[1.0, 2.0, 3.0, 4.0]).transposed())
        .read("b", given(&[2, 2], &[5.0, 6.0, 7.0, 8.0]))
        .read("c", given(&[2, 2], &[1.0, 2.0, 3.0, 4.0]))
        .read("bias", given(&[2], &[-50.0, 1.0]));
    let gemm = gemm.set("alpha", 2).set("beta", -1).set("activation", "relu");
    assert_gives(gemm, (F64, &[2, 2]), &[0.0, 43.0, 33.0, 97.0]);

    let number = |parts: &[f64]| arg(C128, &[1, 1]).values(parts);
    let complex = Draft::of("gemm").read("a", number(&[1.0, 2.0])).read("b", number(&[3.0, 4.0]));
    assert_gives(complex, (C128, &[1, 1]), &[-5.0, 10.0]);
}

#[test]
fn convolutions_correlate_with_uneven_padding() {
    // The windows are (padding, 1) and (2, 3).
    let op = |op| Draft::of(op).set("stride", json!([2])).set("padding", json!([[1, 0]]));
    let x = given(&[1, 3, 1], &[1.0, 2.0, 3.0]);
    let w = given(&[1, 2, 1], &[10.0, 1.0]);
    let dy = given(&[1, 2, 1], &[5.0, 7.0]);
    let forward = op("conv").read("x", x.clone()).read("w", w.clone());
    assert_gives(forward, (F64, &[1, 2, 1]), &[1.0, 23.0]);
    let for_x = op("conv_grad_input").read("dy", dy.clone()).read("w", w);
    assert_gives(for_x, (F64, &[1, 3, 1]), &[5.0, 70.0, 7.0]);
    let for_w = op("conv_grad_filter").read("dy", dy).read("x", x);
    assert_gives(for_w, (F64, &[1, 2, 1]), &[14.0, 26.0]);
}

#[test]
fn padding_counts_in_a_pool_only_on_request() {
    let pool = Draft::of("pool").read("x", given(&[1, 2, 1], &[-2.0, -4.0]));
    let pool = pool.set("window", json!([2])).set("padding", json!([[1, 0]]));
    let out = (F64, &[1, 2, 1][..]);
    assert_gives(pool.clone().set("mode", "max"), out, &[-2.0, -2.0]);
    assert_gives(pool.clone().set("mode", "avg"), out, &[-2.0, -3.0]);
    assert_gives(pool.set("mode", "avg").set("count_padding", true), out, &[-1.0, -3.0]);
}

#[test]
fn rows_are_normalized() {
    let norm = Draft::of("norm").read("x", given(&[2], &[1.0, 7.0])).set("epsilon", 0);
    assert_gives(norm.clone().set("mode", "layer"), (F64, &[2]), &[-1.0, 1.0]);
    let rms = norm.set("mode", "rms").read("scale", given(&[2], &[10.0, 5.0]));
    assert_gives(rms.read("bias", given(&[2], &[1.0])), (F64, &[2]), &[3.0, 8.0]);
    let softmax = Draft::of("softmax").read("x", given(&[2], &[0.0, 3f64.ln()]));
    assert_gives(softmax, (F64, &[2]), &[0.25, 0.75]);
}

#[test]
fn a_causal_mask_ends_at_the_last_key_that_counts() {
    // Equal scores make each result the mean of the values that its query sees.
    let column = |values: &[f64]| arg(F32, &[1, 3, 1, 1]).values(values);
    let attention = Draft::of("attention")
        .read("q", column(&[0.0]))
        .read("k", column(&[1.0]))
        .read("v", column(&[2.0, 4.0, 100.0]))
        .read("lengths", arg(I32, &[1]).values(&[2.0]));
    assert_gives(attention.set("causal", true), (F32, &[1, 3, 1, 1]), &[0.0, 2.0, 3.0]);
}

#[test]
fn transforms_follow_numpy() {
    let rfft = Draft::of("fft").set("mode", "rfft").read("x", given(&[4], &[1.0, 2.0, 3.0, 4.0]));
    assert_gives(rfft, (C128, &[3]), &[10.0, 0.0, -2.0, 2.0, -2.0, 0.0]);
    // The imaginary parts of the first and last bins have no effect.
    let spectrum = arg(C128, &[3]).values(&[10.0, 9.0, -2.0, 2.0, -2.0, 9.0]);
    let irfft = Draft::of("fft").set("mode", "irfft").read("x", spectrum);
    assert_gives(irfft, (F64, &[4]), &[1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn stores_round_saturate_or_wrap() {
    let map = |expr: &str, x| Draft::of("map").set("expr", expr).read("x", x);
    assert_gives(map("x", given(&[1], &[2049.0])), (F16, &[1]), &[2048.0]);
    let floats = given(&[4], &[-3.0, 1.9, 300.0, f64::NAN]);
    assert_gives(map("x", floats), (U8, &[4]), &[0.0, 1.0, 255.0, 0.0]);
    let integers = arg(I32, &[2]).values(&[300.0, 0.0]);
    assert_gives(map("x - index(0)", integers), (U8, &[2]), &[44.0, 255.0]);
    let doubling = map("2 * x", given(&[1], &[3.0])).write("out", arg(F64, &[1]));
    assert_out(&doubling.in_place("x", "out").executed(3), &[24.0]);
}

#[test]
fn argmax_takes_the_first_nan_or_the_first_best() {
    let x = given(&[3, 2], &[1.0, 9.0, 5.0, f64::NAN, 5.0, f64::NAN]);
    let argmax = Draft::of("reduce").read("x", x).set("mode", "argmax").set("axes", json!([0]));
    assert_gives(argmax, (I64, &[2]), &[1.0, 1.0]);
}

#[test]
fn gather_clamps_and_scatter_drops() {
    let rows = given(&[3], &[1.0, 2.0, 3.0]);
    let indices = arg(I32, &[3]).values(&[7.0, -1.0, 1.0]);
    let gather = Draft::of("gather").read("table", rows.clone()).read("indices", indices.clone());
    assert_gives(gather, (F64, &[3]), &[3.0, 1.0, 2.0]);
    let scatter = Draft::of("scatter").read("updates", rows).read("indices", indices);
    assert_out(&scatter.update("out", given(&[3], &[9.0])), &[9.0, 3.0, 9.0]);
}
