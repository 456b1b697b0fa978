//! The executor's own costs.

use anyhow::Result;
use fastrand::Rng;
use serde_json::json;
use stream_executor::DType::F32;
use stream_executor::{Descriptor, Device, Layout, ProgramBuilder, Registry};
use stream_executor_examples::Harness;

use crate::idle::Idle;
use crate::workload::random_inputs;
use crate::{median, print, seconds};

pub fn launch() -> Result<()> {
    const LAUNCHES: usize = 100_000;
    let device = Registry::with(&Idle)?.open("idle")?;
    let matrix = Layout::dense(F32, [8, 8]);
    let gemm = Descriptor::new("gemm").read("a", matrix.clone()).read("b", matrix.clone());
    let plan = device.blas()?.plan(&gemm.write("out", matrix))?;
    let a = device.zeros(F32, 64)?;
    let b = device.zeros(F32, 64)?;
    let mut out = device.zeros(F32, 64)?;
    let stream = device.stream()?;
    let mut launch = |_| stream.launch(&plan, &[("a", &a), ("b", &b)], &mut [("out", &mut out)]);
    let time = median(9, || (0..LAUNCHES).try_for_each(&mut launch))?;
    print(json!({"work": "an eager gemm", "microseconds": 1e6 * time / LAUNCHES as f64}))
}

pub fn scaling(device: &Device) -> Result<()> {
    let measure = |thunks: usize| -> Result<[f64; 3]> {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [16, 16]);
        let w = p.input("w", F32, [16, 16]);
        p.output("y", (0..thunks / 2).fold(x, |x, _| x.matmul(w).emit().rms_norm().emit()));
        let program = p.build()?;
        let data = random_inputs(&program, &mut Rng::with_seed(0))?;
        let (mut harness, initialize) = seconds(|| Harness::new(&program, device, &data))?;
        let execute = median(9, || harness.run())?;
        Ok([1e3 * initialize, 1e3 * execute, harness.executable().arena_bytes() as f64])
    };
    // What is paid once for a process would hide the growth.
    measure(10)?;
    let small = measure(5_000)?;
    let large = measure(50_000)?;
    let names = ["initialize, ms", "execute, ms", "arena, bytes"];
    names.iter().zip(small).zip(large).try_for_each(|((name, small), large)| {
        print(json!({"work": name, "at_5000": small, "at_50000": large, "growth": large / small}))
    })
}
