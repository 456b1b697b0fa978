//! Cases of neighbouring thunks that a library may do in one launch.

use serde_json::{Value, json};

use super::Drafts;
use crate::DType::{self, Bf16, F16, F32, I32, U8};
use crate::check::draft::{Arg, Draft, arg};
use crate::program::Role::{Output, State, Temp};

const WIDTH: usize = 192;

pub(super) fn add(cases: &mut Drafts) {
    cases.add("bundle/norm-product-gate", gated(F16, 1, Weights::ByColumn));
    cases.add("bundle/norm-product-gate-rows", gated(Bf16, 5, Weights::ByRow));
    cases.add("bundle/norm-quantized-gate", gated(F16, 2, Weights::Quantized));
    cases.add("bundle/norm-fast-quantized-gate", gated(F16, 1, Weights::FastQuantized));
    cases.add("bundle/rotation-and-cache", rotated(F16, [16, 1], Weights::Quantized));
    cases.add("bundle/rotation-and-cache-interleaved", rotated(F32, [1, 2], Weights::ByColumn));
    cases.add("bundle/pair-of-a-map", pair_of_a_map());
    cases.add("bundle/empty-scatter-and-long-sum", empty_scatter_and_long_sum());
    cases.add("bundle/norm-in-place", normalized_in_place());
    cases.add("bundle/maps-around-a-reduction", around_reduction(&[3, 40], 1));
    cases.add("bundle/maps-around-a-long-reduction", around_reduction(&[9000, 8], 0));
    cases.add("bundle/maps-around-rows", around_rows());
    cases.add("bundle/independent-maps", independent());
}

/// How the weights of a product lie in memory.
#[derive(Clone, Copy, PartialEq)]
enum Weights {
    ByRow,
    ByColumn,
    Quantized,
    /// Quantized, in a product that may round its inputs.
    FastQuantized,
}

fn view(buffer: &str, offset: usize, shape: &[usize], strides: &[usize]) -> Value {
    json!({"buffer": buffer, "offset": offset, "shape": shape, "strides": strides})
}

/// Normalizes `x` plus a residual, and multiplies that into the temporary `product`.
fn projected(dtype: DType, [m, n]: [usize; 2], weights: Weights) -> Draft {
    let rows = || arg(dtype, &[m, WIDTH]);
    let draft = Draft::new()
        .declare("x", rows())
        .declare("residual", rows())
        .declare("scale", arg(dtype, &[WIDTH]).constant())
        .declare("bias", arg(dtype, &[n]).constant())
        .declare("sum", rows().role(Output))
        .declare("normal", rows().role(Temp))
        .declare("product", arg(dtype, &[m, n]).role(Temp))
        .then(json!({"op": "norm", "mode": "layer", "x": "x", "residual": "residual"}))
        .set("scale", "scale")
        .set("sum", "sum")
        .set("out", "normal");
    let small = |shape: &[usize]| -> Arg { arg(dtype, shape).range(-0.2, 0.2).constant() };
    let draft = match weights {
        Weights::ByRow => {
            draft.declare("w", small(&[WIDTH, n])).then(json!({"op": "gemm", "b": "w"}))
        }
        Weights::ByColumn => draft
            .declare("w", small(&[n, WIDTH]))
            .then(json!({"op": "gemm", "b": view("w", 0, &[WIDTH, n], &[1, WIDTH])})),
        Weights::Quantized | Weights::FastQuantized => draft
            .declare("w", arg(U8, &[n, WIDTH / 2]).constant())
            .declare("scales", arg(dtype, &[n, WIDTH / 32]).range(0.01, 0.03).constant())
            .then(json!({"op": "quantized_gemm", "b": "w", "scales": "scales", "bits": 4}))
            .set("block", 32),
    };
    let draft = if weights == Weights::FastQuantized { draft.in_bytes() } else { draft };
    draft.set("a", "normal").set("bias", "bias").set("out", "product")
}

fn gated(dtype: DType, m: usize, weights: Weights) -> Draft {
    const INNER: usize = 104;
    let half = |offset| view("product", offset, &[m, INNER], &[2 * INNER, 1]);
    projected(dtype, [m, 2 * INNER], weights)
        .declare("y", arg(dtype, &[m, INNER]).role(Output))
        .then(json!({"op": "map", "inputs": {"up": half(INNER), "gate": half(0)}, "out": "y"}))
        .set("expr", "silu(gate) * up")
}

/// Of four heads, three are rotated. The third goes into a cache of keys, and the fourth into one of
/// values. The two features of a pair are `distance` apart, and pairs are `step` apart.
fn rotated(dtype: DType, [distance, step]: [usize; 2], weights: Weights) -> Draft {
    const TOKENS: usize = 4;
    const HEAD: usize = 32;
    let shape = [TOKENS, 3, 2, HEAD / 2];
    let of_pair = |offset| view("product", offset, &shape, &[4 * HEAD, HEAD, 0, step]);
    let head =
        |buffer, heads| view(buffer, (heads - 1) * HEAD, &[TOKENS, HEAD], &[heads * HEAD, 1]);
    let cache = || arg(dtype, &[6, HEAD]).role(State);
    projected(dtype, [TOKENS, 4 * HEAD], weights)
        .declare("angle", arg(F32, &[TOKENS, 1, 1, HEAD / 2]).range(-3.0, 3.0))
        // One position lies past the cache.
        .declare("positions", arg(I32, &[TOKENS]).values(&[4.0, 1.0, 6.0, 2.0]))
        .declare("turned", arg(dtype, &shape).role(Output))
        .declare("keys", cache())
        .declare("values", cache())
        .then(json!({"op": "map", "inputs": {"a": of_pair(0), "b": of_pair(distance), "t": "angle"}}))
        .set("expr", "select(index(2), a * sin(t) + b * cos(t), a * cos(t) - b * sin(t))")
        .set("out", "turned")
        .then(json!({"op": "scatter", "updates": head("turned", 3), "indices": "positions", "out": "keys"}))
        .then(json!({"op": "scatter", "updates": head("product", 4), "indices": "positions", "out": "values"}))
}

/// The last map pairs the columns of a map's result, which no one thread has both of.
fn pair_of_a_map() -> Draft {
    let half = |buffer, offset| view(buffer, offset, &[1, 256], &[512, 1]);
    let inputs = json!({"a": half("sines", 0), "b": half("sines", 256), "c": "cosines"});
    projected(F32, [1, 512], Weights::ByColumn)
        .declare("sines", arg(F32, &[1, 512]).role(Output))
        .declare("cosines", arg(F32, &[1, 256]).role(Output))
        .declare("y", arg(F32, &[1, 256]).role(Output))
        .then(json!({"op": "map", "expr": "sin(p)", "inputs": {"p": "product"}, "out": "sines"}))
        .then(json!({"op": "map", "expr": "cos(p)", "inputs": {"p": half("product", 0)}, "out": "cosines"}))
        .then(json!({"op": "map", "expr": "a * b + c", "inputs": inputs, "out": "y"}))
}

/// Two thunks and two kernels, of which the second needs the first.
fn empty_scatter_and_long_sum() -> Draft {
    Draft::new()
        .declare("x", arg(F32, &[40_000]).range(0.0, 1.0))
        .declare("updates", arg(F32, &[0]))
        .declare("indices", arg(I32, &[0]))
        .declare("table", arg(F32, &[4]).role(State))
        .declare("y", arg(F32, &[]).role(Output))
        .then(json!({"op": "scatter", "updates": "updates", "indices": "indices", "out": "table"}))
        .then(json!({"op": "reduce", "mode": "sum", "axes": [0], "x": "x", "out": "y"}))
}

/// The product overwrites what the norm reads, so their blocks cannot simply run side by side.
fn normalized_in_place() -> Draft {
    Draft::new()
        .declare("x", arg(F32, &[1, WIDTH]).role(State))
        .declare("w", arg(F32, &[WIDTH, WIDTH]).range(-0.1, 0.1).constant())
        .declare("normal", arg(F32, &[1, WIDTH]).role(Temp))
        .then(json!({"op": "norm", "mode": "rms", "x": "x", "out": "normal"}))
        .then(json!({"op": "gemm", "a": "normal", "b": "w", "c": "x", "out": "x"}))
        .executed(2)
}

/// The weighted root mean square along `axis` of a matrix.
fn around_reduction(shape: &[usize], axis: usize) -> Draft {
    let kept = [shape[1 - axis]];
    Draft::new()
        .declare("x", arg(F16, shape))
        .declare("weight", arg(F32, &shape[1..]).range(0.5, 2.0))
        .declare("floor", arg(F32, &kept).range(0.0, 0.1))
        .declare("squares", arg(F32, shape).role(Temp))
        .declare("means", arg(F32, &kept).role(Temp))
        .declare("y", arg(F16, &kept).role(Output))
        .then(json!({"op": "map", "expr": "w * x * x", "inputs": {"x": "x", "w": "weight"}, "out": "squares"}))
        .then(json!({"op": "reduce", "mode": "mean", "axes": [axis], "x": "squares", "out": "means"}))
        .then(json!({"op": "map", "expr": "f + sqrt(m)", "inputs": {"f": "floor", "m": "means"}, "out": "y"}))
}

fn around_rows() -> Draft {
    let rows = || arg(F16, &[70, 96]);
    let mut draft = Draft::new()
        .declare("x", rows().range(-4.0, 4.0))
        .declare("offset", arg(F16, &[70, 1]))
        .declare("y", rows().role(Output));
    for name in ["scores", "chances", "shifted", "normal"] {
        draft = draft.declare(name, rows().role(Temp));
    }
    draft
        .then(json!({"op": "map", "expr": "x / 2 + index(1) / 50", "inputs": {"x": "x"}, "out": "scores"}))
        .then(json!({"op": "softmax", "x": "scores", "out": "chances"}))
        .then(json!({"op": "map", "expr": "40 * p + o", "inputs": {"o": "offset", "p": "chances"}, "out": "shifted"}))
        .then(json!({"op": "norm", "mode": "rms", "x": "shifted", "out": "normal"}))
        .then(json!({"op": "map", "expr": "silu(n) + x", "inputs": {"x": "x", "n": "normal"}, "out": "y"}))
}

/// Kernels of different sizes that share no memory, and then one that needs two of them.
fn independent() -> Draft {
    Draft::new()
        .declare("x", arg(F32, &[50, 100]))
        .declare("z", arg(F16, &[7]))
        .declare("sums", arg(F32, &[50]).role(Output))
        .declare("sines", arg(F32, &[50, 100]).role(Output))
        .declare("doubled", arg(F16, &[7]).role(Output))
        .declare("y", arg(F32, &[100, 50]).role(Output))
        .then(json!({"op": "map", "expr": "sin(x)", "inputs": {"x": "x"}, "out": "sines"}))
        .then(json!({"op": "map", "expr": "2 * z", "inputs": {"z": "z"}, "out": "doubled"}))
        .then(json!({"op": "reduce", "mode": "sum", "axes": [1], "x": "x", "out": "sums"}))
        .then(json!({"op": "map", "inputs": {"s": view("sines", 0, &[100, 50], &[1, 100]), "t": "sums"}}))
        .set("expr", "s * t")
        .set("out", "y")
}
