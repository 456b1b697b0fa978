//! Cases of several thunks, or several executions.

use serde_json::json;

use super::Drafts;
use crate::DType::{self, C64, F16, F32, I32};
use crate::check::draft::{Draft, arg};
use crate::program::Role::{Output, State, Temp};

pub(super) fn add(cases: &mut Drafts) {
    for dtype in [F16, F32] {
        cases.add("program/reused-temporaries", layers(dtype));
        cases.add("program/epilogues", epilogues(dtype));
    }
    cases.add("program/decode-with-state", decode());
    cases.add("program/spectrum", spectrum());
}

/// A chain of layers. Each temporary is soon dead, so later ones and workspaces reuse its memory.
pub(super) fn layers(dtype: DType) -> Draft {
    let rows = || arg(dtype, &[16, 32]);
    let half = |buffer, offset| json!({"buffer": buffer, "offset": offset, "shape": [8, 32]});
    let transposed = json!({"buffer": "w", "strides": [1, 32]});
    let mut draft = Draft::new()
        .declare("x", rows())
        .declare("w", arg(dtype, &[32, 32]).range(-0.2, 0.2).constant())
        .declare("means", arg(dtype, &[16]).role(Output))
        .declare("y", rows().role(Output));
    for name in ["a", "b", "c", "d"] {
        draft = draft.declare(name, rows().role(Temp));
    }
    draft
        .then(json!({"op": "gemm", "a": "x", "b": "w", "out": "a", "activation": "relu"}))
        .then(json!({"op": "reduce", "mode": "mean", "axes": [1], "x": "a", "out": "means"}))
        .then(json!({"op": "norm", "mode": "layer", "x": "a", "residual": "x", "out": "b"}))
        .then(json!({"op": "gemm", "a": "b", "b": transposed, "out": "c"}))
        .then(
            json!({"op": "map", "expr": "x", "inputs": {"x": half("c", 0)}, "out": half("d", 256)}),
        )
        .then(
            json!({"op": "map", "expr": "x", "inputs": {"x": half("c", 256)}, "out": half("d", 0)}),
        )
        .then(json!({"op": "gemm", "a": "d", "b": "w", "c": "b", "out": "b"}))
        .then(json!({"op": "map", "expr": "b + d", "inputs": {"b": "b", "d": "d"}, "out": "y"}))
}

/// Each execution adds a row to a cache, at a position that only the device knows.
fn decode() -> Draft {
    let cache = json!({"buffer": "cache", "shape": [1, 6, 2, 8]});
    let query = json!({"buffer": "token", "shape": [1, 1, 2, 8]});
    Draft::new()
        .declare("table", arg(F32, &[6, 16]).constant())
        .declare("position", arg(I32, &[1]).values(&[0.0]).role(State))
        .declare("rows", arg(F32, &[6, 16]).role(State))
        .declare("token", arg(F32, &[1, 16]).role(Temp))
        .declare("cache", arg(F32, &[6, 16]).role(Temp))
        .declare("y", arg(F32, &[1, 1, 2, 8]).role(Output))
        .then(json!({"op": "gather", "table": "table", "indices": "position", "out": "token"}))
        .then(json!({"op": "scatter", "updates": "token", "indices": "position", "out": "rows"}))
        .then(json!({"op": "map", "expr": "p + 1", "inputs": {"p": "position"}, "out": "position"}))
        .then(json!({"op": "map", "expr": "x", "inputs": {"x": "rows"}, "out": "cache"}))
        .then(json!({"op": "attention", "q": query, "k": cache, "v": cache, "out": "y"}))
        .set("lengths", "position")
        .set("causal", true)
        .executed(4)
}

/// Overlapping frames go through a transform, whose result is read as reals.
fn spectrum() -> Draft {
    let frames = json!({"buffer": "signal", "shape": [9, 32], "strides": [12, 1]});
    let part = |offset: usize| {
        json!({
            "buffer": "bins", "dtype": "f32",
            "offset": offset, "shape": [9, 17], "strides": [34, 2],
        })
    };
    Draft::new()
        .declare("signal", arg(F32, &[128]))
        .declare("filters", arg(F32, &[17, 5]).range(0.0, 1.0).constant())
        .declare("bins", arg(C64, &[9, 17]).role(Temp))
        .declare("power", arg(F32, &[9, 17]).role(Temp))
        .declare("bands", arg(F32, &[9, 5]).role(Output))
        .then(json!({"op": "fft", "mode": "rfft", "x": frames, "out": "bins"}))
        .then(json!({"op": "map", "inputs": {"re": part(0), "im": part(1)}, "out": "power"}))
        .set("expr", "re * re + im * im")
        .then(json!({"op": "gemm", "a": "power", "b": "filters", "out": "bands"}))
}

/// Products that are each followed by a map, which a library may take as an epilogue.
fn epilogues(dtype: DType) -> Draft {
    let image = || arg(dtype, &[2, 5, 6, 16]);
    let as_rows = json!({"buffer": "clamped", "shape": [60, 16]});
    let as_image = json!({"buffer": "rows", "shape": [2, 5, 6, 16]});
    let gated = json!({"x": as_image, "gate": "gate"});
    Draft::new()
        .declare("x", image())
        .declare("filters", arg(dtype, &[16, 3, 3, 16]).range(-0.2, 0.2).constant())
        .declare("w", arg(dtype, &[16, 16]).constant())
        .declare("gate", arg(dtype, &[2, 1, 1, 16]))
        .declare("sums", image().role(Temp))
        .declare("rows", arg(dtype, &[60, 16]).role(Temp))
        .declare("clamped", image().role(Output))
        .declare("y", image().role(Output))
        .then(json!({"op": "conv", "x": "x", "w": "filters", "out": "sums", "padding": [[1, 1], [1, 1]]}))
        .then(json!({"op": "map", "expr": "min(max(x, -0.5), 1)", "inputs": {"x": "sums"}, "out": "clamped"}))
        .then(json!({"op": "gemm", "a": as_rows, "b": "w", "out": "rows"}))
        .then(json!({"op": "map", "expr": "x * gate + index(2) / 4", "inputs": gated, "out": "y"}))
}
