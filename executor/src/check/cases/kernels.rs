//! Cases for `reduce`, `scan` and `sort`.

use super::{Drafts, FLOATS, INFINITY, NAN, PAST_GRID};
use crate::DType::{self, Bf16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U64};
use crate::check::draft::{Arg, Draft, arg};

/// A reduction from the first of the two types to the second.
fn reduce(mode: &str, [dtype, out]: [DType; 2], shape: &[usize], axes: &[usize]) -> Draft {
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]);
    let out = arg(out, &kept.collect::<Vec<_>>());
    let draft = Draft::of("reduce").set("mode", mode).set("axes", axes);
    let draft = draft.read("x", arg(dtype, shape)).write("out", out);
    if matches!(mode, "sum" | "mean" | "product") { draft } else { draft.exact() }
}

pub(super) fn add(cases: &mut Drafts) {
    reductions(cases);
    other_reductions(cases);
    scans(cases);
    sorts(cases);
}

fn reductions(cases: &mut Drafts) {
    let positive = |x: Arg| x.range(0.0, 1.0);
    for (dtype, length) in FLOATS.into_iter().zip([8200, 1025, 65, 257]) {
        let sum = reduce("sum", [dtype; 2], &[3, length], &[1]);
        cases.add("reduce/sum-rows", sum.vary("x", positive));
    }
    cases.add("reduce/sum-columns", reduce("sum", [F32; 2], &[300, 33], &[0]));
    let all = reduce("sum", [F32; 2], &[7, 10_001], &[0, 1]);
    cases.add("reduce/sum-all", all.vary("x", positive));
    cases.add("reduce/sum-of-nothing", reduce("sum", [F32; 2], &[4, 0], &[1]));
    cases.add("reduce/sum-no-axes", reduce("sum", [F32; 2], &[4, 3], &[]));
    cases.add("reduce/mean-apart-axes", reduce("mean", [F64; 2], &[3, 4, 5, 6], &[3, 1]));
    let large = reduce("mean", [F16; 2], &[2, 512], &[1]).vary("x", |x| x.range(500.0, 900.0));
    cases.add("reduce/mean-of-sum-past-f16", large);
    let views = reduce("mean", [F32; 2], &[4, 9, 6], &[1]).vary("x", |x| x.swapped(1).misaligned());
    cases.add("reduce/views", views.vary("out", |out| out.transposed().spaced()));
    let repeated = reduce("sum", [F32; 2], &[5, 6, 8], &[0, 2]);
    cases.add("reduce/broadcast-frames", repeated.vary("x", |x| x.strides(&[0, 3, 1])));
    cases.add("reduce/rows-past-grid", reduce("max", [F32; 2], &[PAST_GRID, 2], &[1]));

    // The rows have NaN first, last and twice, then only infinities, then only one sign.
    let special = |x: Arg| {
        x.fill(|at, random| match (at / 130, at % 130) {
            (0, 0) | (1, 129) | (2, 70 | 100) => NAN,
            (2, 3) | (3, _) => INFINITY,
            (4, _) => -INFINITY,
            (5, _) => random - 2.0,
            _ => random + 2.0,
        })
    };
    for (mode, types) in [("max", [F16; 2]), ("min", [F32; 2]), ("argmax", [F32, I32])] {
        let draft = reduce(mode, types, &[7, 130], &[1]).vary("x", special);
        cases.add(&format!("reduce/{mode}-nan-and-infinity"), draft);
    }
    cases.add("reduce/min-columns", reduce("min", [Bf16; 2], &[65, 3, 5], &[0]));
    let ties = |x: Arg| x.fill(|_, random| (4.0 * random).floor());
    let columns = reduce("argmax", [F64, I64], &[2, 70, 9], &[1]);
    cases.add("reduce/argmax-ties-in-columns", columns.vary("x", ties));
    let peaks = [(20_000, 2.0), (20_001, 2.0), (50_000, 2.0), (2 * 50_257 - 1, 2.0)];
    let long = reduce("argmax", [F16, I64], &[2, 50_257], &[1]);
    cases.add("reduce/argmax-long-rows", long.vary("x", |x| x.except(&peaks)));
}

fn other_reductions(cases: &mut Drafts) {
    // The integers have any bits, so a sum that passes through a float is wrong.
    cases.add("reduce/sum-wraps", reduce("sum", [I64; 2], &[3, 70_000], &[1]));
    cases.add("reduce/sum-columns", reduce("sum", [I16; 2], &[300, 33], &[0]));
    cases.add("reduce/max-unsigned", reduce("max", [U64; 2], &[3, 130], &[1]));
    cases.add("reduce/min-columns", reduce("min", [I8; 2], &[3, 40], &[0]));
    cases.add("reduce/all", reduce("min", [Bool; 2], &[40, 3], &[1]));
    let odd = |x: Arg| x.fill(|_, random| 2.0 * (50.0 * random).floor() + 1.0);
    cases.add("reduce/product-wraps", reduce("product", [I32; 2], &[3, 99], &[1]).vary("x", odd));
    let product = reduce("product", [F32; 2], &[70, 9], &[0]);
    cases.add("reduce/product", product.vary("x", |x| x.range(0.9, 1.1)));
    cases.add("reduce/product-of-nothing", reduce("product", [F64; 2], &[4, 0], &[1]));
    let special = [(3, NAN), (9, NAN), (50_000 + 20_000, -2.0), (50_000 + 20_001, -2.0)];
    let long = reduce("argmin", [F32, I32], &[2, 50_000], &[1]);
    cases.add("reduce/argmin-long-rows", long.vary("x", |x| x.except(&special)));
    cases.add("reduce/argmin-columns", reduce("argmin", [U8, I64], &[600, 9], &[0]));
    let lowest = reduce("argmax", [I64, I64], &[2, 9], &[1]).vary("x", |x| x.values(&[-INFINITY]));
    cases.add("reduce/argmax-of-least-integers", lowest);
}

fn scan(mode: &str, dtype: DType, shape: &[usize]) -> Draft {
    Draft::of("scan").set("mode", mode).read("x", arg(dtype, shape)).write("out", arg(dtype, shape))
}

fn scans(cases: &mut Drafts) {
    cases.add("scan/sum-long", scan("sum", F32, &[2, 9000]).vary("x", |x| x.range(0.0, 1.0)));
    let backward = scan("sum", I64, &[3, 700]).set("reverse", true).set("exclusive", true);
    cases.add("scan/sum-reverse-exclusive", backward);
    let columns = scan("sum", F16, &[5, 2, 70]).set("exclusive", true);
    cases.add("scan/sum-views", columns.vary("x", Arg::transposed).vary("out", |it| it.padded(1)));
    let product = scan("product", F64, &[4, 130]).vary("x", |x| x.range(0.9, 1.1));
    cases.add("scan/product-reverse", product.set("reverse", true));
    cases.add("scan/product-wraps", scan("product", U8, &[9, 5]));
}

/// The first `kept` of each row of `x`, with their positions.
fn sort(dtype: DType, [rows, length]: [usize; 2], kept: usize) -> Draft {
    let draft = Draft::of("sort").read("x", arg(dtype, &[rows, length]));
    draft.write("out", arg(dtype, &[rows, kept])).write("indices", arg(I64, &[rows, kept])).exact()
}

fn sorts(cases: &mut Drafts) {
    let special = [(0, NAN), (5, INFINITY), (7, -INFINITY), (200, NAN), (400, 0.0), (401, -0.0)];
    cases.add("sort/nan-and-infinity", sort(F32, [3, 300], 300).vary("x", |x| x.except(&special)));
    cases.add("sort/ties-descending", sort(U8, [2, 1000], 1000).set("descending", true));
    let top = sort(F16, [2, 5000], 50).set("descending", true);
    cases.add("sort/top-k", top.vary("x", |x| x.except(&special)));
    let views = sort(U64, [6, 9], 4).vary("x", Arg::transposed).vary("out", Arg::spaced);
    cases.add("sort/views", views);
    let values = Draft::of("sort").read("x", arg(I32, &[129])).write("out", arg(I32, &[129]));
    cases.add("sort/values-alone", values);
}
