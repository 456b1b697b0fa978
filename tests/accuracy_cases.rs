//! Long sums on every platform, against their values in closed form.
//!
//! The terms of each sum are all the same. That is the worst case for a running sum, which then
//! rounds the same way at every step.

use serde_json::{Value, json};
use stream_executor::{Device, Program, Tensor, Tensors};
use stream_executor_examples::Harness;

const TERM: f32 = 255.1;
const WEIGHT: f32 = 0.1;
const LONG: usize = 1 << 16;
/// NumPy's pairwise sums are off by up to 2e-7, and its BLAS by 5e-6 to 3e-5.
const PLAIN: f64 = 1e-6;
const PRODUCTS: f64 = 1e-5;

fn full(shape: &[usize], value: f32) -> Tensor {
    Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap()
}

/// The result of one thunk, whose operands are named after their fields.
fn run(
    device: &Device,
    mut thunk: Value,
    operands: &[(&str, Tensor)],
    shape: &[usize],
) -> Vec<f32> {
    let mut buffers = json!({"out": {"dtype": "f32", "shape": shape, "role": "inout"}});
    thunk["out"] = json!("out");
    for (name, tensor) in operands {
        buffers[name] =
            json!({"dtype": tensor.dtype().name(), "shape": tensor.shape(), "role": "input"});
        thunk[name] = json!(name);
    }
    let program = Program::from_json(
        json!({"version": 1, "buffers": buffers, "thunks": [thunk]}).to_string(),
    );
    let data = Tensors::from_iter(operands.iter().cloned().chain([("out", full(shape, 0.0))]));
    let mut harness = Harness::new(&program.unwrap(), device, &data).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("out").unwrap().to_vec().unwrap()
}

pub fn assert_long_sums_are_accurate(device: &Device) {
    let check =
        |thunk: Value, operands: &[(&str, Tensor)], shape: &[usize], expected: f64, limit: f64| {
            for found in run(device, thunk.clone(), operands, shape) {
                let error = (f64::from(found) / expected - 1.0).abs();
                assert!(error < limit, "{thunk} of {shape:?} gives {found}, not {expected}");
            }
        };
    let terms = |shape: &[usize]| full(shape, TERM);
    let weights = |shape: &[usize]| full(shape, WEIGHT);
    let term = f64::from(TERM);
    let dot = term * f64::from(WEIGHT) * LONG as f64;

    for channels in [1, 32] {
        let x = ("x", terms(&[1, 256, 256, channels]));
        let pixel = [1, 1, 1, channels];
        let pool = json!({"op": "pool", "mode": "avg", "window": [256, 256]});
        check(pool, std::slice::from_ref(&x), &pixel, term, PLAIN);
        let mean = json!({"op": "reduce", "mode": "mean", "axes": [0, 1, 2]});
        check(mean, std::slice::from_ref(&x), &[channels], term, PLAIN);
        let filters = ("w", weights(&[channels, 256, 256, 1]));
        check(json!({"op": "conv", "groups": channels}), &[x, filters], &pixel, dot, PRODUCTS);
    }
    for [m, n] in [[1, 1], [2, 64], [8, 8]] {
        let factors = [("a", terms(&[m, LONG])), ("b", weights(&[LONG, n]))];
        check(json!({"op": "gemm"}), &factors, &[m, n], dot, PRODUCTS);
    }
    for m in [1, 9] {
        let ones = Tensor::new([16, LONG], &vec![129u8; 16 * LONG]).unwrap();
        let operands =
            [("a", terms(&[m, LONG])), ("b", ones), ("scales", weights(&[16, LONG / 8]))];
        check(
            json!({"op": "quantized_gemm", "bits": 8, "block": 8}),
            &operands,
            &[m, 16],
            dot,
            PRODUCTS,
        );
    }
    for groups in [1, 2] {
        let images = [("x", terms(&[1, LONG, 2])), ("dy", weights(&[1, LONG, 2]))];
        check(
            json!({"op": "conv_grad_filter", "groups": groups}),
            &images,
            &[2, 1, 2 / groups],
            dot,
            PRODUCTS,
        );
    }
    for queries in [1, 20] {
        let operands = [
            ("q", weights(&[1, queries, 1, 16])),
            ("k", weights(&[1, LONG, 1, 16])),
            ("v", terms(&[1, LONG, 1, 16])),
        ];
        check(json!({"op": "attention"}), &operands, &[1, queries, 1, 16], term, PRODUCTS);
    }
    let updates = [
        ("updates", terms(&[LONG, 2])),
        ("indices", Tensor::new([LONG], &vec![0i32; LONG]).unwrap()),
    ];
    check(json!({"op": "scatter", "mode": "add"}), &updates, &[1, 2], term * LONG as f64, PLAIN);
    let resize = json!({"op": "resize", "mode": "linear", "stretch": LONG});
    check(resize, &[("x", terms(&[LONG]))], &[1], term, PLAIN);

    let row = 16 * LONG;
    check(json!({"op": "norm", "mode": "rms"}), &[("x", terms(&[row]))], &[row], 1.0, PLAIN);
    let mut scores = vec![0.0f32; row];
    scores[0] = 1.0;
    let shares = run(
        device,
        json!({"op": "softmax"}),
        &[("x", Tensor::new([row], &scores).unwrap())],
        &[row],
    );
    let total: f64 = shares.into_iter().map(f64::from).sum();
    assert!((total - 1.0).abs() < PLAIN, "a softmax adds up to {total}");
}

/// Scores that rise all along a long row make the attention rescale each of its partial sums.
pub fn assert_long_attention_follows_a_rising_peak(device: &Device) {
    const KEYS: usize = 20_000;
    let positions: Vec<_> = (0..KEYS).map(|key| key as f32 / 4096.0).collect();
    let column = Tensor::new([1, KEYS, 1, 1], &positions).unwrap();
    let weights = positions.iter().map(|&it| f64::from(it).exp());
    let expected = weights.clone().map(|it| it * it.ln()).sum::<f64>() / weights.sum::<f64>();
    for queries in [1, 20] {
        let shape = [1, queries, 1, 1];
        let operands = [("q", full(&shape, 1.0)), ("k", column.clone()), ("v", column.clone())];
        for found in run(device, json!({"op": "attention"}), &operands, &shape) {
            assert!(
                (f64::from(found) / expected - 1.0).abs() < PRODUCTS,
                "{found}, not {expected}"
            );
        }
    }
}
