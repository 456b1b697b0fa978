//! Cases for `quantized_gemm` and `integer_gemm`.

use super::Drafts;
use crate::DType::{self, Bf16, F16, F32, I8, I32, U8};
use crate::check::draft::{Arg, Draft, arg};

fn quantized(dtype: DType, [m, n, k]: [usize; 3], bits: usize, block: usize) -> Draft {
    Draft::of("quantized_gemm")
        .set("bits", bits)
        .set("block", block)
        .read("a", arg(dtype, &[m, k]))
        .read("b", arg(U8, &[n, (k * bits).div_ceil(8)]).constant())
        .read("scales", arg(dtype, &[n, k.div_ceil(block)]).range(0.01, 0.05).constant())
        .write("out", arg(dtype, &[m, n]))
}

fn integer(a: Arg, b: Arg, out: &[usize]) -> Draft {
    Draft::of("integer_gemm").read("a", a).read("b", b).write("out", arg(I32, out))
}

pub(super) fn add(cases: &mut Drafts) {
    cases.add("quantized_gemm/4-bits-one-row", quantized(F16, [1, 40, 512], 4, 32));
    // A huge input meets only weights of 0, so it must leave no trace.
    let outlier = quantized(F32, [1, 8, 64], 8, 32).vary("a", |a| a.except(&[(5, 1e7)]));
    let outlier = outlier.vary("b", |b| b.fill(|at, _| if at % 64 == 5 { 128.0 } else { 131.0 }));
    cases.add("quantized_gemm/8-bits-outlier", outlier);
    let few = quantized(Bf16, [3, 21, 1088], 8, 64).per_column("bias");
    cases.add("quantized_gemm/8-bits-few-rows", few.read("zero_points", arg(U8, &[21, 17])));
    cases.add("quantized_gemm/4-bits-many-tiles", quantized(F16, [70, 136, 328], 4, 32));
    let ragged = quantized(F32, [11, 19, 71], 4, 16).per_column("bias");
    let ragged = ragged.read("zero_points", arg(U8, &[19, 5]).range(0.0, 16.0));
    cases.add("quantized_gemm/4-bits-ragged", ragged);
    let wide = quantized(Bf16, [9, 17, 300], 8, 128);
    cases.add(
        "quantized_gemm/8-bits",
        wide.read("zero_points", arg(Bf16, &[17, 3]).range(100.0, 150.0)),
    );
    cases.add("quantized_gemm/4-bits-fast", quantized(F32, [7, 40, 200], 4, 32).in_bytes());
    cases.add("quantized_gemm/8-bits-fast", quantized(F16, [1, 70, 100], 8, 16).in_bytes());
    let long = quantized(F16, [1, 40, 2336], 4, 32).per_column("bias");
    cases.add("quantized_gemm/4-bits-fast-one-row", long.in_bytes());
    let few = quantized(Bf16, [3, 21, 320], 8, 64).read("zero_points", arg(U8, &[21, 5]));
    cases.add("quantized_gemm/8-bits-fast-few-rows", few.in_bytes());
    let views = quantized(F32, [3, 5, 32], 8, 8).vary_all(|it| it.transposed().misaligned());
    cases.add("quantized_gemm/views", views);
    cases.add("quantized_gemm/empty-sum", quantized(F32, [2, 3, 0], 4, 8).per_column("bias"));

    // The sums need more bits than `f32` has.
    let large = |shape| arg(U8, shape).range(200.0, 256.0);
    cases.add("integer_gemm/long", integer(large(&[3, 1001]), large(&[1001, 18]), &[3, 18]));
    let batched =
        integer(arg(U8, &[2, 1, 9, 33]), arg(I8, &[3, 33, 17]).transposed(), &[2, 3, 9, 17]);
    let batched =
        batched.read("a_zero_point", arg(U8, &[9, 1])).read("b_zero_point", arg(I8, &[17]));
    cases.add("integer_gemm/batch-zero-points", batched);
    let row = integer(arg(I8, &[1, 64]), arg(I8, &[64, 5]).constant(), &[1, 5]);
    cases.add("integer_gemm/one-row", row.read("a_zero_point", arg(I8, &[])));
}
