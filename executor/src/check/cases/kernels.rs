//! Cases for `reduce`, `gather` and `scatter`.

use super::{Drafts, FLOATS, INFINITY, NAN, PAST_GRID};
use crate::DType::{self, Bf16, F16, F32, F64, I32, I64, U8};
use crate::check::draft::{Arg, Draft, arg};

/// A reduction from the first of the two types to the second.
fn reduce(mode: &str, [dtype, out]: [DType; 2], shape: &[usize], axes: &[usize]) -> Draft {
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]);
    let out = arg(out, &kept.collect::<Vec<_>>());
    let draft = Draft::of("reduce").set("mode", mode).set("axes", axes);
    let draft = draft.read("x", arg(dtype, shape)).write("out", out);
    if matches!(mode, "sum" | "mean") { draft } else { draft.exact() }
}

fn gather(dtype: DType, table: &[usize], index: DType, indices: &[usize]) -> Draft {
    let out = arg(dtype, &[indices, &table[1..]].concat());
    let indices = arg(index, indices).range(0.0, table[0] as f64);
    let draft = Draft::of("gather").read("table", arg(dtype, table)).read("indices", indices);
    draft.write("out", out).exact()
}

fn scatter(dtype: DType, out: &[usize], index: DType, indices: &[f64]) -> Draft {
    let updates = arg(dtype, &[&[indices.len()], &out[1..]].concat());
    let indices = arg(index, &[indices.len()]).values(indices);
    let draft = Draft::of("scatter").read("updates", updates).read("indices", indices);
    draft.update("out", arg(dtype, out)).exact()
}

pub(super) fn add(cases: &mut Drafts) {
    reductions(cases);
    indexing(cases);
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

fn indexing(cases: &mut Drafts) {
    // Indices that turn into rows 1 and 2 if they are cut to 32 bits.
    let wild = [3.0, -1.0, 11.0, 0.0, 4_294_967_297.0, -4_294_967_294.0, 10.0, INFINITY, -INFINITY];
    let widths = [(F16, 64), (Bf16, 3), (F32, 65), (F64, 2), (I32, 4), (I64, 1), (U8, 7)];
    for ((dtype, width), index) in widths.into_iter().zip([I32, I64].into_iter().cycle()) {
        let clamped = gather(dtype, &[11, width], index, &[2, 5]);
        cases.add("gather/clamps", clamped.vary("indices", |indices| indices.values(&wild)));
        cases.add("scatter/drops", scatter(dtype, &[11, width], index, &wild));
    }
    let views = gather(F32, &[9, 3, 4], I32, &[2, 3]).vary("table", |t| t.swapped(1).constant());
    let views = views.vary("indices", Arg::transposed);
    cases.add("gather/views", views.vary("out", |out| out.padded(1)));
    cases.add("gather/misaligned", gather(F16, &[5, 16], I64, &[]).vary_all(Arg::misaligned));
    cases.add("gather/rows-past-grid", gather(F32, &[100], I32, &[PAST_GRID]));

    let views = scatter(F32, &[6, 3, 4], I32, &[4.0, 0.0, 5.0]).vary("indices", Arg::spaced);
    let views = views.vary("updates", Arg::transposed);
    cases.add("scatter/views", views.vary("out", |out| out.swapped(1).spaced().misaligned()));
    // Any update with a repeated index may win, so all updates hold the same row.
    let equal = scatter(F32, &[4, 33], I64, &[2.0, 2.0, 0.0, 2.0]);
    cases.add("scatter/equal-indices", equal.vary("updates", |updates| updates.broadcast(0)));
    cases.add("scatter/no-updates", scatter(F32, &[4, 3], I32, &[]));
    let reversed: Vec<_> = (0..PAST_GRID).rev().map(|row| row as f64).collect();
    cases.add("scatter/rows-past-grid", scatter(F32, &[PAST_GRID], I32, &reversed));
}
