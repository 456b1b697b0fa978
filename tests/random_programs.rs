//! Seeded whole programs that give every pass work: views, copies, repeats, constants, state,
//! in-place ops, partial writes and layers that are spelled out.

use fastrand::Rng;
use stream_executor::DType::{F32, F64, I32};
use stream_executor::program::{Role, ThunkInfo};
use stream_executor::{Device, Options, Pass, Program, ProgramBuilder, Tensor, Tensors, Value};
use stream_executor_examples::Harness;

const SIDE: usize = 4;
const THUNKS: usize = 24;

/// Every value is a square matrix of numbers near 1, so rounding errors stay small.
pub fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let p = ProgramBuilder::new();
    let square = [SIDE, SIDE];
    let mut values =
        vec![p.input("x", F64, square), p.constant("v", F64, square), p.constant("w", F64, square)];
    let first_writable = values.len();
    values.push(p.state("state", F64, square));
    values.push(p.inout("cache", F64, square));
    let output = p.buffer("y", Role::Output, F64, square);
    output.assign(values[rng.usize(..values.len())]);
    values.push(output);

    let mut earlier_seeds = Vec::new();
    for _ in 0..THUNKS {
        // Making the same choices again repeats a thunk, unless a value has changed since.
        let fresh = (rng.u64(..), values.len());
        let repeated = rng.choice(&earlier_seeds).copied().filter(|_| rng.usize(..5) == 0);
        let (step_seed, known) = repeated.unwrap_or(fresh);
        earlier_seeds.push((step_seed, known));
        let mut choices = Rng::with_seed(step_seed);
        if choices.usize(..3) == 0 {
            overwrite(&mut choices, &values[..known], first_writable);
        } else {
            values.push(compute(&mut choices, &values[..known]));
        }
    }
    let mut total = values[first_writable] + 0.0;
    for _ in 0..4 {
        total = total + values[rng.usize(first_writable..values.len())];
    }
    p.output("total", total);
    p.build().unwrap()
}

/// An index below `count`, often the last.
fn recent(rng: &mut Rng, count: usize) -> usize {
    if rng.bool() { count - 1 } else { rng.usize(..count) }
}

fn view<'p>(rng: &mut Rng, value: Value<'p>) -> Value<'p> {
    match rng.usize(..8) {
        0 | 1 => value.transpose(),
        2 => value.at(rng.usize(..2), rng.usize(..SIDE)).broadcast([SIDE, SIDE]),
        _ => value,
    }
}

/// The matrix as a batch of one.
fn batch(value: Value<'_>) -> Value<'_> {
    value.broadcast([1, SIDE, SIDE])
}

/// A new temporary.
fn compute<'p>(rng: &mut Rng, values: &[Value<'p>]) -> Value<'p> {
    let p = values[0].builder();
    let a = values[recent(rng, values.len())];
    let b = values[rng.usize(..values.len())];
    let a = view(rng, a);
    let b = view(rng, b);
    match rng.usize(..23) {
        0 | 1 => a.copy(),
        2 => a.slice(0, 1..3).copy().reshape([2 * SIDE]).slice(0, 3..3 + SIDE) * b,
        3 => a.matmul(b).alpha(0.25).emit(),
        4 => a + b.at(0, 1),
        5 => a.map("relu(x)"),
        6 => p.map("sin(a * b)", &[("a", a), ("b", b)]).emit(),
        7 => a.softmax(),
        8 => a.gather(p.fill(I32, [SIDE], "3 - index(0)")),
        9 => batch(a).conv(batch(b).permute([1, 0, 2])).emit().at(0, 0) * 0.25,
        10 => a.rms_norm().emit(),
        11 => values[1].matmul(view(rng, values[2])).alpha(0.25).emit(),
        12..=14 => spelled_norm(a + b) * b.at(0, 2),
        15 => a * a.map("sigmoid(x)"),
        16 | 17 => a.matmul(weights(rng, values)).emit() * values[2].at(0, 1) + values[1].at(1, 2),
        18 | 19 => a.matmul(weights(rng, values)).emit() * a.matmul(weights(rng, values)).emit(),
        20 | 21 => p.concat(1, &[a.softmax(), b.softmax()]).slice(1, 1..1 + SIDE).softmax(),
        _ => spelled_attention(a, b),
    }
}

/// A derived constant that nothing reads yet.
fn weights<'p>(rng: &mut Rng, values: &[Value<'p>]) -> Value<'p> {
    values[1].map(&format!("sin({} * x) / 4", rng.u16(1..100)))
}

fn spelled_norm(x: Value<'_>) -> Value<'_> {
    let centered = x - x.mean([1]).reshape([SIDE, 1]);
    let variance = (centered * centered).mean([1]).reshape([SIDE, 1]);
    centered / (variance + 0.5).map("sqrt(x)")
}

/// Attention has no `f64` form. Equal scores and values in eighths keep it exact in `f32`.
/// `host/patterns.rs` has the cases whose scores differ.
fn spelled_attention<'p>(queries: Value<'p>, values: Value<'p>) -> Value<'p> {
    let keys = queries.builder().fill(F32, [SIDE, SIDE], "0");
    let scores = queries.cast(F32).matmul(keys).emit() * 0.5;
    let values = values.map("floor(8 * sin(x) + 0.37) / 8").cast(F32);
    scores.softmax().matmul(values).emit().cast(F64)
}

/// Writes all or a part of a value that exists.
fn overwrite(rng: &mut Rng, values: &[Value<'_>], first_writable: usize) {
    let p = values[0].builder();
    let target = first_writable + recent(rng, values.len() - first_writable);
    let out = values[target];
    let [a, b] = [(); 2].map(|()| {
        let other = values[(target + rng.usize(1..values.len())) % values.len()];
        view(rng, other)
    });
    match rng.usize(..7) {
        0 => out.assign(a),
        1 => out.transpose().assign(a),
        2 => out.at(0, rng.usize(..SIDE)).assign(a.at(1, 0)),
        3 => p.map("sin(out + a)", &[("out", out), ("a", a)]).emit_into(out),
        4 => a.matmul(b).alpha(0.25).emit_into(out),
        5 => a.matmul(b).alpha(0.125).plus(out).beta(0.5).emit_into(out),
        _ => out.scatter(p.fill(I32, [2], "2 * index(0) + 1"), a.slice(0, 0..2)),
    }
}

pub struct Run {
    /// The outputs, the `inout` buffer and the state after two executions.
    pub values: Vec<f64>,
    pub thunks: Vec<ThunkInfo>,
}

/// The inputs, the constants and the initial state of any [`program`].
pub fn data() -> Tensors {
    let mut rng = Rng::with_seed(1);
    let mut data = Tensors::new();
    for name in ["x", "v", "w", "state", "cache"] {
        let values: Vec<_> = (0..SIDE * SIDE).map(|_| 2.0 * rng.f64() - 1.0).collect();
        data.insert(name, Tensor::new([SIDE, SIDE], &values).unwrap());
    }
    data
}

/// Runs a [`program`] with these passes alone.
pub fn run(program: &Program, device: &Device, passes: &[Pass]) -> Run {
    let skipped = Pass::ALL.iter().copied().filter(|pass| !passes.contains(pass));
    let device = device.with_options(skipped.fold(Options::default(), Options::skip_pass));
    let mut harness = Harness::new(program, &device, &data()).unwrap();
    (0..2).for_each(|_| harness.run().unwrap());

    let mut values = harness.executable().state("state").unwrap().to_vec::<f64>().unwrap();
    let outputs = harness.outputs().unwrap();
    for name in outputs.names() {
        values.extend(outputs.get(name).unwrap().to_vec::<f64>().unwrap());
    }
    Run { values, thunks: harness.executable().thunks().to_vec() }
}

impl Run {
    pub fn agrees_with(&self, expected: &Self) -> bool {
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-10 * b.abs().max(1.0);
        self.values.len() == expected.values.len()
            && self.values.iter().zip(&expected.values).all(is_close)
    }
}
