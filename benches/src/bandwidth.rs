//! Work whose speed is set by memory, beside the rate of a copy.

use anyhow::Result;
use fastrand::Rng;
use serde_json::json;
use stream_executor::DType::{self, Bf16, F16, F32, U8};
use stream_executor::program::Role;
use stream_executor::{Device, Program, ProgramBuilder, Stream, Value};
use stream_executor_examples::gpt2::Gpt2;
use stream_executor_examples::{Harness, weights};

use crate::workload::random_inputs;
use crate::{median, print, seconds};

/// Far more than any cache holds.
const BYTES: usize = 512 << 20;

/// The seconds of one of several pieces of work in a row, so that waiting for them does not count.
fn time(stream: &Stream, mut enqueue: impl FnMut() -> stream_executor::Result<()>) -> Result<f64> {
    const IN_A_ROW: usize = 8;
    let all = median(5, || {
        (0..IN_A_ROW).try_for_each(|_| enqueue()).and_then(|()| stream.synchronize())
    })?;
    Ok(all / IN_A_ROW as f64)
}

/// Bytes read and written in a second.
pub fn copy_rate(device: &Device) -> Result<f64> {
    let (stream, from, mut to) =
        (device.stream()?, device.zeros(U8, BYTES)?, device.zeros(U8, BYTES)?);
    Ok(2.0 * BYTES as f64 / time(&stream, || stream.copy(&mut to, &from))?)
}

pub fn bytes_of(program: &Program, counts: impl Fn(Role) -> bool) -> f64 {
    let counted = program.buffers().iter().filter(|spec| counts(spec.role));
    counted.map(|spec| spec.elements() * spec.dtype.size()).sum::<usize>() as f64
}

type Op = for<'p> fn(Value<'p>) -> Value<'p>;

/// The rate at which `op` gets through its inputs and its output. The first axis fills [`BYTES`].
fn rate(device: &Device, dtype: DType, inner: &[usize], op: Op) -> Result<f64> {
    let (p, outer) =
        (ProgramBuilder::new(), BYTES / dtype.size() / inner.iter().product::<usize>());
    p.output("y", op(p.input("x", dtype, [&[outer], inner].concat())));
    let program = p.build()?;
    let mut harness =
        Harness::new(&program, device, &random_inputs(&program, &mut Rng::with_seed(0))?)?;
    let each = harness.with_buffers(|executable, stream, inputs, outputs| {
        time(stream, || executable.execute(stream, inputs, outputs))
    })?;
    Ok(bytes_of(&program, |role| role != Role::Temp) / each)
}

/// Another input, with the last `axes` of `x`.
fn beside<'p>(x: Value<'p>, name: &str, axes: usize) -> Value<'p> {
    x.builder().input(name, x.dtype(), &x.shape()[x.shape().len() - axes..])
}

fn layer_norm(x: Value<'_>) -> Value<'_> {
    x.layer_norm().scale(beside(x, "scale", 1)).bias(beside(x, "bias", 1)).emit()
}

pub fn kernels(device: &Device) -> Result<()> {
    let cases: &[(&str, DType, &[usize], Op)] = &[
        ("map: add", F32, &[1000], |x| x + beside(x, "z", 2)),
        ("map: add a row, relu", F16, &[1000], |x| (x + beside(x, "z", 1)).map("relu(x)")),
        ("map: gelu", F16, &[3072], |x| x.map("gelu(x)")),
        ("map: cast", F32, &[1000], |x| x.cast(Bf16)),
        ("map: odd length", F16, &[1001, 3], |x| x.slice(0, 1..x.shape()[0]).map("2 * x")),
        ("norm: layer", F16, &[768], layer_norm),
        ("norm: layer", F32, &[4096], layer_norm),
        ("norm: rms, residual", Bf16, &[8192], |x| x.rms_norm().residual(beside(x, "z", 2)).emit()),
        ("softmax", F16, &[128], |x| x.softmax()),
        ("softmax", F32, &[1000], |x| x.softmax()),
        ("softmax", F16, &[4096], |x| x.softmax()),
        ("softmax", F32, &[32000], |x| x.softmax()),
        ("softmax", F32, &[50257], |x| x.softmax()),
        ("softmax", F32, &[128_256], |x| x.softmax()),
        ("pool: max 3x3 by 2", F16, &[112, 112, 64], |x| {
            x.max_pool([3, 3]).stride([2, 2]).pad(1).emit()
        }),
        ("pool: average 2x2", F32, &[56, 56, 96], |x| x.avg_pool([2, 2]).stride([2, 2]).emit()),
        ("reduce: all", F32, &[1024], |x| x.sum([0, 1])),
        ("reduce: rows", F16, &[1024], |x| x.sum([1])),
        ("reduce: short rows", F32, &[40], |x| x.max([1])),
        ("reduce: columns", F16, &[4096], |x| x.sum([0])),
        ("reduce: pixels", F16, &[49, 2048], |x| x.mean([1])),
        ("reduce: argmax", F32, &[32000], |x| x.argmax(1)),
    ];
    let copy = copy_rate(device)?;
    for &(name, dtype, inner, op) in cases {
        let rate = rate(device, dtype, inner, op)?;
        let work = format!("{name}, {dtype} {inner:?}");
        print(json!({"work": work, "gb_per_s": rate / 1e9, "share_of_copy": rate / copy}))?;
    }
    Ok(())
}

/// Decodes a text of 256 tokens from its start, reading each on the host as a server would.
pub fn decode(device: &Device, dtype: DType) -> Result<()> {
    const TOKENS: usize = 256;
    let program = Gpt2::SMALL.step_program(TOKENS, dtype)?;
    let mut harness =
        Harness::new(&program, device, &weights::random(&program, &mut Rng::with_seed(0))?)?;
    let token = harness.executable().state("token")?;
    let step = |_| harness.run().and_then(|()| token.to_vec::<i32>().map(drop));
    let ((), time) = seconds(|| (0..TOKENS).try_for_each(step))?;

    // A step reads every weight but the table of positions, and on average half of the cache.
    let positions = (Gpt2::SMALL.n_positions * Gpt2::SMALL.n_embd * dtype.size()) as f64;
    let [weights, cache] =
        [Role::Constant, Role::State].map(|wanted| bytes_of(&program, |role| role == wanted));
    let bandwidth = copy_rate(device)?.max(rate(device, F32, &[1024], |x| x.sum([1]))?);
    print(json!({
        "work": format!("gpt2 {dtype}"),
        "device": device.to_string(),
        "tokens_per_s": TOKENS as f64 / time,
        "bound_tokens_per_s": bandwidth / (weights - positions + cache / 2.0),
        "gb_per_s": bandwidth / 1e9,
    }))
}
