//! Cases for `gemm`.

use stream_executor_sdk::ops::Gemm;

use super::{Drafts, FLOATS, NAN, PAST_GRID};
use crate::DType::{self, Bf16, C64, C128, F16, F32, F64};
use crate::check::draft::{Arg, Draft, arg};

pub(super) fn gemm(dtype: DType, [m, n, k]: [usize; 3]) -> Draft {
    product([dtype; 2], &[m, k], &[k, n])
}

/// A product of factors of the first type, with a result of the second.
fn product([dtype, out]: [DType; 2], a: &[usize], b: &[usize]) -> Draft {
    let out = arg(out, &Gemm::shape(a, b).unwrap_or_default());
    Draft::of("gemm").read("a", arg(dtype, a)).read("b", arg(dtype, b)).write("out", out)
}

fn with_addends(gemm: Draft) -> Draft {
    gemm.like_out("c").per_column("bias").set("alpha", 0.75).set("beta", -1.5)
}

pub(super) fn add(cases: &mut Drafts) {
    sizes(cases);
    options(cases);
    views(cases);
    nothing_to_add(cases);
}

fn sizes(cases: &mut Drafts) {
    for dtype in FLOATS.into_iter().chain([C64, C128]) {
        cases.add("gemm/odd-sizes", with_addends(gemm(dtype, [33, 17, 65])));
    }
    // With sizes in multiples of 64, vendors choose tensor cores, and may round `f32` to TF32.
    for dtype in [F16, Bf16, F32] {
        cases.add("gemm/tiles", gemm(dtype, [64, 128, 64]));
    }
    cases.add("gemm/past-tiles", gemm(F32, [129, 65, 31]));
    // Matrix units load a factor in another way when it is transposed.
    let ragged = |dtype| with_addends(gemm(dtype, [152, 136, 200]));
    cases.add("gemm/many-tiles", ragged(F16).vary("b", Arg::transposed));
    cases.add("gemm/many-tiles-transposed-a", ragged(Bf16).vary("a", Arg::transposed));
    cases.add("gemm/many-tiles-transposed-a", ragged(F32).vary("a", Arg::transposed));
    cases.add("gemm/one-row", gemm(F32, [1, 257, 130]).vary("b", Arg::constant));
    let row = with_addends(gemm(F16, [1, 203, 1096])).vary("b", |b| b.transposed().constant());
    cases.add("gemm/one-row-by-column", row.set("activation", "gelu"));
    let row = with_addends(gemm(Bf16, [1, 200, 523])).set("activation", "silu");
    cases.add("gemm/one-row-by-row", row.in_place("c", "out"));
    cases.add("gemm/one-column", gemm(F16, [130, 1, 63]));
    // A 16-bit accumulator stops growing long before such a sum ends.
    for dtype in [F16, Bf16, F32] {
        cases.add("gemm/long-sum", gemm(dtype, [8, 8, 8200]).vary_all(|arg| arg.range(0.0, 1.0)));
    }
    cases.add("gemm/batch", with_addends(product([F16; 2], &[3, 16, 24], &[3, 24, 8])));
    cases.add("gemm/batch-broadcast", product([F32; 2], &[2, 1, 5, 7], &[3, 7, 4]));
    let shared = product([F32; 2], &[2, 3, 5, 7], &[7, 9]).vary("b", Arg::constant);
    cases.add("gemm/batch-one-constant", shared.per_column("bias"));
    cases.add("gemm/batch-past-grid", product([F32; 2], &[PAST_GRID, 1, 2], &[PAST_GRID, 2, 2]));
}

fn options(cases: &mut Drafts) {
    for (activation, dtype) in [("relu", Bf16), ("gelu", F32), ("gelu_tanh", F16), ("silu", F64)] {
        let layer = gemm(dtype, [32, 64, 16]).per_column("bias").set("activation", activation);
        let layer = layer.vary("b", |b| b.transposed().constant()).vary("bias", Arg::constant);
        cases.add(&format!("gemm/layer-{activation}"), layer);
    }
    for dtype in [F16, F32] {
        let layer = gemm(dtype, [32, 64, 16]).per_column("bias").set("activation", "relu");
        cases.add("gemm/relu-keeps-nan", layer.vary("bias", |bias| bias.values(&[1.0, NAN, -1.0])));
    }
    // The product alone is past the largest `f16`, and between two `bf16`.
    for (dtype, term, bias) in [(F16, &[141.0], &[-60_000.0]), (Bf16, &[8.1875], &[-268.0])] {
        let product =
            gemm(dtype, [4, 8, 4]).vary("a", |a| a.values(term)).vary("b", |b| b.values(term));
        let layer = product.per_column("bias").vary("bias", |it| it.values(bias));
        cases.add("gemm/bias-before-rounding", layer);
    }
    // Only single precision tells the two forms of GELU apart.
    let last = with_addends(gemm(F32, [9, 24, 8])).set("activation", "gelu_tanh");
    cases.add("gemm/activation-comes-last", last);
    for dtype in [F16, Bf16] {
        cases.add("gemm/f32-result", with_addends(product([dtype, F32], &[24, 64], &[64, 40])));
    }
    cases.add("gemm/fast", gemm(F32, [64, 64, 64]).fast());
    cases.add("gemm/c-in-place", gemm(F32, [19, 21, 8]).like_out("c").in_place("c", "out"));
    let padded = with_addends(gemm(F16, [16, 24, 32])).in_place("c", "out");
    cases.add("gemm/c-in-place-padded", padded.vary("out", |out| out.padded(8)));
    let constants = with_addends(gemm(F32, [7, 35, 11])).vary("a", Arg::constant);
    cases.add("gemm/constant-a-and-c", constants.vary("c", Arg::constant));
}

fn views(cases: &mut Drafts) {
    let small = |dtype| with_addends(gemm(dtype, [13, 18, 9]));
    cases.add("gemm/transposed-a", small(F32).vary("a", Arg::transposed));
    cases.add("gemm/transposed-b", small(C64).vary("b", Arg::transposed));
    cases.add("gemm/transposed-out", small(F32).vary("out", Arg::transposed));
    cases.add("gemm/padded", small(F64).vary_all(|arg| arg.padded(3)));
    cases.add("gemm/spaced", small(F32).vary_all(Arg::spaced));
    cases.add("gemm/spaced-constant", small(F32).vary("b", |b| b.spaced().constant()));
    // The sizes would suit wide loads, which the addresses do not.
    for dtype in [F16, F32] {
        let aligned = with_addends(gemm(dtype, [32, 32, 32]));
        cases.add("gemm/misaligned", aligned.vary_all(Arg::misaligned));
    }
    let layer = gemm(F16, [32, 32, 32]).per_column("bias").set("activation", "relu");
    cases.add("gemm/misaligned-bias", layer.vary("bias", Arg::misaligned));
    let repeated = small(F32).vary("a", |a| a.broadcast(0)).vary("c", |c| c.broadcast(1));
    cases.add("gemm/broadcast", repeated);
    cases.add("gemm/overlapping-frames", small(F32).vary("a", |a| a.strides(&[4, 1])));
    let heads = product([F32; 2], &[3, 10, 8], &[3, 8, 6]);
    cases.add("gemm/interleaved-batch", heads.vary_all(|arg| arg.swapped(1)));
    let parts = small(F32).vary("a", |a| a.part_of(C64, 1)).vary("out", |o| o.part_of(C64, 0));
    cases.add("gemm/parts-of-complex", parts);
}

fn nothing_to_add(cases: &mut Drafts) {
    cases.add("gemm/no-rows", gemm(F32, [0, 5, 3]));
    cases.add("gemm/no-depth", gemm(F32, [5, 6, 0]));
    let batched = with_addends(product([F32; 2], &[3, 4, 0], &[3, 0, 5]));
    cases.add("gemm/no-depth-batch", batched.in_place("c", "out").set("activation", "relu"));
    let unread = |dtype, sizes| {
        gemm(dtype, sizes).like_out("c").vary("c", |c| c.values(&[NAN])).set("beta", 0)
    };
    cases.add("gemm/beta-0-nan", unread(F32, [9, 7, 5]));
    cases.add("gemm/beta-0-nan-in-place", unread(F16, [16, 16, 16]).in_place("c", "out"));
    cases.add("gemm/beta-0-nan-no-depth", unread(F32, [4, 3, 0]).in_place("c", "out"));
}
