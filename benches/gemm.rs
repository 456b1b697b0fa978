//! Compares the CPU plugin's `f32` matrix product with the `gemm` crate's, each on all cores.
//!
//! The peer packs `b` at each call, so `b` as an input is the like-for-like case. `b` as a
//! constant, which is packed at initialize, is what a model's weights get.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use stream_executor::program::Role;
use stream_executor::{DType::F32, Device, ProgramBuilder, Registry, Tensor, Tensors};
use stream_executor_examples::Harness;

/// Squares, then products from BERT, ResNet and one step of GPT-2.
const SHAPES: [[usize; 3]; 6] = [
    [256, 256, 256],
    [1024, 1024, 1024],
    [2048, 2048, 2048],
    [128, 768, 3072],
    [3136, 64, 256],
    [1, 768, 3072],
];

/// The contestants take turns, so that a change in the machine's load falls on all of them.
const ROUNDS: usize = 5;
const TURN: Duration = Duration::from_millis(100);

fn main() -> Result<()> {
    let device = Registry::discover()?.open("cpu")?;
    println!("{device}; a ratio is our time over the peer's");
    println!(
        "{:>18} {:>10} {:>18} {:>18}",
        "m x k x n", "gemm crate", "b an input", "b a constant"
    );
    SHAPES.into_iter().try_for_each(|shape| compare(&device, shape))
}

fn compare(device: &Device, [m, k, n]: [usize; 3]) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let [a, b] = [m * k, k * n].map(|len| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>());
    let data =
        Tensors::from_iter([("a", Tensor::new([m, k], &a)?), ("b", Tensor::new([k, n], &b)?)]);
    let ours = |role| {
        let p = ProgramBuilder::new();
        p.output("c", p.input("a", F32, [m, k]).matmul(p.buffer("b", role, F32, [k, n])).emit());
        Harness::new(&p.build()?, device, &data)
    };
    let mut input = ours(Role::Input)?;
    let mut constant = ours(Role::Constant)?;

    let mut c = vec![0.0; m * n];
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        take_turn(&mut times[0], || {
            peer([m, k, n], &a, &b, &mut c);
            Ok(())
        })?;
        take_turn(&mut times[1], || input.run())?;
        take_turn(&mut times[2], || constant.run())?;
    }

    let tolerance = 1e-5 * c.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    for harness in [input, constant] {
        let ours = harness.outputs()?.get("c")?.to_vec::<f32>()?;
        let agree = ours.iter().zip(&c).all(|(ours, peer)| (ours - peer).abs() <= tolerance);
        ensure!(agree, "the products of {m} x {k} x {n} differ");
    }
    let [peer, input, constant] = times.map(|mut times| {
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e3
    });
    let cell = |ours: f64| format!("{ours:.3} ms {:5.2}x", ours / peer);
    let shape = format!("{m} x {k} x {n}");
    println!("{shape:>18} {peer:7.3} ms {:>18} {:>18}", cell(input), cell(constant));
    Ok(())
}

fn take_turn(
    times: &mut Vec<Duration>,
    mut run: impl FnMut() -> stream_executor::Result<()>,
) -> Result<()> {
    // The first run wakes this side's threads, while the other side's stop spinning.
    run()?;
    let turn = Instant::now();
    while turn.elapsed() < TURN {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed());
    }
    Ok(())
}

/// `c = a @ b`, all row-major.
#[rustfmt::skip]
fn peer([m, k, n]: [usize; 3], a: &[f32], b: &[f32], c: &mut [f32]) {
    assert_eq!([a.len(), b.len(), c.len()], [m * k, k * n, m * n]);
    // SAFETY: the strides are those of dense matrices, whose lengths were just checked.
    unsafe {
        gemm::gemm(
            m, n, k,
            c.as_mut_ptr(), 1, n as isize, false,
            a.as_ptr(), 1, k as isize,
            b.as_ptr(), 1, n as isize,
            0.0, 1.0,
            false, false, false,
            gemm::Parallelism::Rayon(0),
        );
    }
}
