//! Cases for `attention`.

use super::{Drafts, PAST_GRID};
use crate::DType::{self, Bf16, F16, F32, I32};
use crate::check::draft::{Arg, Draft, arg};

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    groups: usize,
    depth: usize,
    width: usize,
}

/// Sizes that the vendors' fused kernels are made for.
const FUSED: Sizes =
    Sizes { batch: 1, queries: 64, keys: 64, heads: 2, groups: 2, depth: 64, width: 64 };
const ODD: Sizes =
    Sizes { batch: 2, queries: 5, keys: 67, heads: 6, groups: 2, depth: 9, width: 7 };

impl Sizes {
    fn of(self, dtype: DType) -> Draft {
        let Self { batch, queries, keys, heads, groups, depth, width } = self;
        // With small scores all keys weigh about the same, and a wrong weight would hardly show.
        Draft::of("attention")
            .read("q", arg(dtype, &[batch, queries, heads, depth]).range(-4.0, 4.0))
            .read("k", arg(dtype, &[batch, keys, groups, depth]))
            .read("v", arg(dtype, &[batch, keys, groups, width]))
            .write("out", arg(dtype, &[batch, queries, heads, width]))
    }

    /// Attention with one sequence for each length. The keys and values past a sequence's length
    /// are near the type's largest value, so that reading one of them shows in the result.
    fn with_lengths(self, dtype: DType, lengths: &'static [f64]) -> Draft {
        let huge = if dtype == F16 { 6e4 } else { 3e38 };
        let stale = |last_axis: usize| {
            move |at: usize, random: f64| {
                let key = at / (self.groups * last_axis);
                let counts = ((key % self.keys) as f64) < lengths[key / self.keys];
                if counts { random } else { huge * random }
            }
        };
        Self { batch: lengths.len(), ..self }
            .of(dtype)
            .read("lengths", arg(I32, &[lengths.len()]).values(lengths))
            .vary("k", |k| k.fill(stale(self.depth)))
            .vary("v", |v| v.fill(stale(self.width)))
    }
}

fn causal(attention: Draft) -> Draft {
    attention.set("causal", true)
}

fn masks(cases: &mut Drafts) {
    // The first query sees no key, and the second sees only the last.
    let sparse = |keys: usize| {
        move |at: usize, random: f64| {
            f64::from(if at < 2 * keys { at == 2 * keys - 1 } else { random > 0.0 })
        }
    };
    let seen = arg(DType::Bool, &[2, 1, 5, 67]).fill(sparse(67));
    cases.add("attention/mask", ODD.of(F32).read("mask", seen));
    let long = Sizes { queries: 70, keys: 200, ..FUSED };
    let bias = arg(F16, &[2, 70, 200]).range(-3.0, 3.0).transposed();
    cases.add("attention/bias-causal", long.of(F16).read("mask", bias).set("causal", true));
    let padding = arg(F32, &[200]).fill(|key, _| if key < 150 { f32::MIN.into() } else { 0.0 });
    cases.add("attention/bias-of-the-least-f32", long.of(Bf16).read("mask", padding));
    let sliding = long.with_lengths(F16, &[200.0, 90.0, 30.0]).set("causal", true);
    cases.add("attention/window-causal-lengths", sliding.set("window", 37));
    cases.add("attention/window-softcap", ODD.of(F32).set("window", 2).set("softcap", 1.5));
    let decoding = Sizes { queries: 1, keys: 300, ..ODD }.of(F32).set("window", 140);
    let hidden = arg(F32, &[6, 1, 300]).except(&[(299, f64::NEG_INFINITY)]);
    cases.add("attention/window-bias-one-query", decoding.read("mask", hidden).set("softcap", 2));
}

pub(super) fn add(cases: &mut Drafts) {
    masks(cases);
    for dtype in [F16, Bf16, F32] {
        cases.add("attention/depth-64", FUSED.of(dtype));
    }
    let short = Sizes { queries: 16, groups: 1, ..FUSED };
    for dtype in [F16, Bf16] {
        let ragged = short.with_lengths(dtype, &[64.0, 0.0, 37.0, 5.0]);
        cases.add("attention/depth-64-lengths", ragged.clone());
        cases.add("attention/depth-64-lengths-causal", causal(ragged));
    }
    cases.add("attention/depth-64-causal", causal(FUSED.of(F16)));
    cases.add("attention/depth-64-causal-few-queries", causal(short.of(Bf16)));
    // The first 24 queries see no key.
    cases.add("attention/depth-64-causal-few-keys", causal(Sizes { keys: 40, ..FUSED }.of(F16)));
    let out_of_range = &[-3.0, 1000.0, 1.0];
    cases.add("attention/depth-64-lengths-clamped", short.with_lengths(F16, out_of_range));
    cases.add("attention/depth-64-misaligned", short.of(F16).vary_all(Arg::misaligned));
    cases.add("attention/heads-first", FUSED.of(F16).vary_all(|arg| arg.swapped(2)));
    cases.add("attention/fast", short.of(F32).fast());

    let decode = Sizes { queries: 1, keys: 520, heads: 4, groups: 1, ..FUSED };
    cases.add("attention/decode", causal(decode.with_lengths(F16, &[513.0, 1.0])));
    let grouped = Sizes { keys: 1500, heads: 10, groups: 2, depth: 80, width: 48, ..decode };
    cases.add("attention/decode-long", grouped.with_lengths(Bf16, &[1500.0, 0.0, 700.0]));
    let deep = Sizes { queries: 3, keys: 33, depth: 160, width: 136, ..FUSED };
    cases.add("attention/deep-heads", deep.of(F32));
    let long = Sizes { queries: 70, keys: 150, groups: 1, ..FUSED };
    cases.add("attention/many-tiles-causal", causal(long.with_lengths(F32, &[150.0, 83.0])));
    cases.add(
        "attention/depth-256-causal",
        causal(Sizes { depth: 256, width: 256, ..long }.of(F16)),
    );
    let uneven = Sizes { depth: 80, width: 40, ..long };
    cases.add("attention/depth-80-negative-scale", uneven.of(Bf16).set("scale", -0.125));
    // One key scores 10 and the others 0. Each of their weights is subnormal in `f16`, but not their sum.
    let sink =
        Sizes { queries: 4, keys: 1024, heads: 1, groups: 1, depth: 8, width: 8, ..FUSED }.of(F16);
    let sink = sink.vary("k", |k| k.fill(|at, _| if at < 8 { 1.25 } else { 0.0 })).set("scale", 1);
    cases.add(
        "attention/sink",
        sink.vary("q", |q| q.values(&[1.0])).vary("v", |v| v.range(0.5, 1.0)),
    );
    cases.add("attention/depth-300", Sizes { depth: 300, ..ODD }.of(F16));
    cases.add("attention/width-300", Sizes { width: 300, ..ODD }.of(F16));
    cases.add("attention/odd-sizes-scale", ODD.of(F16).set("scale", 0.125));
    let ragged = ODD.with_lengths(F32, &[-1.0, 0.0, 3.0, 65.0, 68.0]);
    cases.add("attention/odd-sizes-lengths-causal", causal(ragged));
    // Scores of several hundred overflow unless the largest is taken off.
    let whole = |arg: Arg| arg.fill(|_, random| (8.0 * random).round());
    let steep = ODD.of(F32).vary("q", whole).vary("k", whole);
    cases.add("attention/large-scores", steep.set("scale", 1));
    let views = ODD.of(F32).vary("q", |q| q.padded(5)).vary("k", |k| k.transposed().constant());
    cases.add("attention/views", views.vary("v", |v| v.broadcast(0)).vary("out", Arg::spaced));
    cases.add("attention/no-keys", Sizes { keys: 0, ..ODD }.of(F32));
    let many =
        Sizes { batch: PAST_GRID, queries: 1, keys: 2, heads: 1, groups: 1, depth: 1, width: 1 };
    cases.add("attention/batch-past-grid", many.of(F32));
}
