//! Cases for `norm` and `softmax`.

use super::{Drafts, INFINITY, PAST_GRID};
use crate::DType::{self, Bf16, F16, F32, F64};
use crate::check::draft::{Arg, Draft, arg};

/// Each type with a row length at or beside the size of a wave or a block.
const ROWS: [(DType, usize); 4] = [(F16, 256), (Bf16, 65), (F32, 1025), (F64, 31)];

fn norm(mode: &str, dtype: DType, shape: &[usize]) -> Draft {
    // A mean well off 0 tells the two modes apart.
    let x = arg(dtype, shape).range(-1.0, 3.0);
    Draft::of("norm").set("mode", mode).read("x", x).write("out", arg(dtype, shape))
}

/// A `norm` with every optional operand.
fn full_norm(mode: &str, dtype: DType, shape: &[usize]) -> Draft {
    let norm = norm(mode, dtype, shape).per_column("scale").per_column("bias");
    norm.like_out("residual").write("sum", arg(dtype, shape))
}

fn softmax(dtype: DType, shape: &[usize]) -> Draft {
    let x = arg(dtype, shape).range(-4.0, 4.0);
    Draft::of("softmax").read("x", x).write("out", arg(dtype, shape))
}

pub(super) fn add(cases: &mut Drafts) {
    for (dtype, length) in ROWS {
        cases.add("norm/layer", full_norm("layer", dtype, &[2, 3, length]));
    }
    let rms = norm("rms", F32, &[5, 63]).per_column("scale").vary("scale", Arg::constant);
    cases.add("norm/rms-epsilon", rms.set("epsilon", 0.5));
    let tiny = norm("layer", F32, &[3, 33]).vary("x", |x| x.range(-0.004, 0.004));
    cases.add("norm/default-epsilon", tiny.per_column("bias"));
    // A kernel that computes the variance as E[x²] - E[x]² loses most of its digits here.
    cases.add("norm/far-from-0", norm("layer", F32, &[4, 64]).vary("x", |x| x.range(31.0, 33.0)));
    // The mean has to be finer than one number of the row's type.
    cases.add("norm/flat", norm("layer", F32, &[2, 768]).vary("x", |x| x.values(&[1234.567])));
    let steps = |x: Arg| x.fill(|at, _| 1000.0 + 0.001 * at as f64);
    cases.add("norm/small-steps", norm("layer", F32, &[3, 16]).vary("x", steps));
    // The rows alternate between ordinary values and those whose squares, or even sums, overflow.
    let huge = |x: Arg| x.fill(|at, random| (random + 0.1) * [1e20, 1.0, 3e38][at / 100 % 3]);
    cases.add("norm/squares-past-f32", norm("layer", F32, &[6, 100]).vary("x", huge));
    cases.add("norm/squares-past-f32", norm("rms", Bf16, &[6, 100]).vary("x", huge));
    let squares = norm("rms", F16, &[2, 128]).vary("x", |x| x.range(-1000.0, 1000.0));
    cases.add("norm/squares-past-f16", squares);
    let stream = full_norm("rms", F16, &[7, 64]).in_place("x", "out").in_place("residual", "sum");
    cases.add("norm/in-place", stream);
    let crossed = full_norm("layer", F32, &[3, 300]).in_place("x", "sum");
    cases.add("norm/in-place-crossed", crossed.in_place("residual", "out"));
    let views = full_norm("layer", F32, &[6, 40]).vary("x", Arg::transposed);
    let views = views.vary("residual", |r| r.broadcast(0)).vary("scale", Arg::spaced);
    cases.add("norm/views", views.vary("out", |out| out.padded(3)).vary("sum", Arg::transposed));
    cases.add("norm/misaligned", full_norm("rms", F16, &[4, 64]).vary_all(Arg::misaligned));
    cases.add("norm/long-rows", norm("layer", F32, &[2, 20_001]));
    cases.add("norm/rows-past-grid", norm("rms", F32, &[PAST_GRID, 2]));

    for (dtype, length) in ROWS {
        cases.add("softmax/plain", softmax(dtype, &[2, 3, length]));
    }
    cases
        .add("softmax/log-in-place", softmax(F16, &[5, 129]).set("log", true).in_place("x", "out"));
    // Without the largest value taken off, one row overflows and the other underflows.
    let far = |x: Arg| x.fill(|at, random| random + if at < 33 { 200.0 } else { -200.0 });
    cases.add("softmax/far-from-0", softmax(F32, &[2, 33]).vary("x", far));
    // A running maximum that starts on the mask must not turn it into NaN.
    let masked = |x: Arg| x.fill(|at, random| if at % 300 < 290 { -INFINITY } else { random });
    cases.add("softmax/masked", softmax(F32, &[3, 300]).vary("x", masked));
    let steep = softmax(F32, &[3, 64]).vary("x", |x| x.range(-150.0, 150.0));
    cases.add("softmax/log-of-tiny", steep.set("log", true));
    let views = softmax(F32, &[9, 20]).vary("x", Arg::transposed);
    cases.add("softmax/views", views.vary("out", |out| out.padded(1).misaligned()));
    cases.add("softmax/long-rows", softmax(F32, &[2, 50_257]));
    // These rows are longer than a GPU's block holds. The first rises, the second falls, and the
    // third starts with a long mask.
    let slopes = |x: Arg| {
        x.fill(|at, random| match (at / 60_001, (at % 60_001) as f64) {
            (0, column) => random + column / 2000.0,
            (1, column) => random - column / 2000.0,
            (_, column) if column < 55_000.0 => -INFINITY,
            _ => random,
        })
    };
    let longer = || softmax(F32, &[3, 60_001]).vary("x", slopes);
    cases.add("softmax/longer-rows", longer());
    cases.add("softmax/log-of-longer-rows", longer().set("log", true));
    cases.add("softmax/rows-past-grid", softmax(F32, &[PAST_GRID, 2]));
    cases.add("softmax/empty-rows", softmax(F32, &[3, 0]));
}
