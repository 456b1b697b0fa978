//! Tuning and the disk cache, on the double and on this machine's GPU.

use std::fs;
use std::path::Path;
use std::time::Duration;

use stream_executor::Activation::{Gelu, Relu, Silu};
use stream_executor::DType::{F16, F32, I32};
use stream_executor::{Device, Program, Tensor, Tensors};
use stream_executor_examples::Harness;

use crate::programs::Sketch;
use crate::support::{
    as_written, assert_matches_cpu, assert_matches_cpu_within, compute, data, double, is_inside,
    open, warnings,
};

/// Each pass of convolutions that are large enough to be tuned, and products of every kind.
fn sums_of_products() -> Program {
    Sketch::program(|s| {
        for (x, w, groups, stride) in [
            (&[2, 300, 16][..], &[48, 5, 8][..], 2, 1),
            (&[2, 25, 31, 3], &[32, 5, 7, 3], 1, 2),
            (&[1, 8, 9, 10, 12], &[8, 2, 3, 3, 12], 1, 1),
        ] {
            let (rank, x, w) = (x.len() - 2, s.input(F16, x), s.constant(F16, w));
            let (stride, dilation) = (vec![stride; rank], vec![3 - stride; rank]);
            let conv = || x.conv(w).groups(groups).stride(&stride).dilation(&dilation).pad(1);
            let y = conv().emit();
            _ = conv().bias(s.constant(F16, &w.shape()[..1])).activation(Relu).emit();
            conv().residual(y).emit_into(y);
            for gradient in [y.conv_grad_input(w, x.shape()), y.conv_grad_filter(x, w.shape())] {
                _ = gradient.groups(groups).stride(&stride).dilation(&dilation).pad(1).emit();
            }
        }
        let (a, b) = (s.input(F16, &[3, 72, 64]), s.constant(F16, &[80, 64]).transpose());
        for activation in [Gelu, Silu] {
            _ = a.matmul(b).bias(s.constant(F16, &[80])).activation(activation).emit();
        }
        // Products that are thin or small, with the second factor lying either way.
        for (rows, depth, columns) in [(1, 520, 1003), (2, 1024, 256), (64, 64, 64)] {
            let (a, c) = (s.input(F16, &[rows, depth]), s.input(F16, &[rows, columns]));
            let bias = s.constant(F16, &[columns]);
            for b in
                [s.constant(F16, &[depth, columns]), s.constant(F16, &[columns, depth]).transpose()]
            {
                _ = a.matmul(b).alpha(0.5).plus(c).beta(2.0).bias(bias).activation(Gelu).emit();
            }
        }
        let c = a.matmul(b).widen().alpha(0.5).emit();
        a.matmul(b).widen().plus(c).beta(-2.0).emit_into(c);
    })
}

fn assert_every_candidate_is_right(device: &Device) {
    let program = sums_of_products();
    // The double compiles too slowly to reach every candidate within the usual budget.
    let device = &device.with_options(as_written().tuning_budget(Duration::from_secs(3600)));
    assert_eq!(warnings(|| drop(program.initialize(device, &data(&program)).unwrap())), "");
}

#[test]
fn the_spot_check_agrees_with_every_algorithm_of_the_double() {
    let run = double("gfx90a").run(|| assert_every_candidate_is_right(&open("rocm").unwrap()));
    assert!(run.is_none_or(|run| run.calls.matches("\nhipGraphLaunch").count() > 100));
}

#[test]
#[ignore = "needs a GPU"]
fn the_spot_check_agrees_with_every_algorithm_of_this_machines_gpu() {
    assert_every_candidate_is_right(&open("auto").unwrap());
}

fn damage_every_file(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match fs::read(&entry) {
            Ok(bytes) => fs::write(entry, &bytes[..bytes.len() - 1]).unwrap(),
            Err(_) => damage_every_file(&entry),
        }
    }
}

#[test]
fn a_second_start_compiles_and_times_nothing_unless_the_cache_is_of_no_use() {
    let program = Sketch::program(|s| {
        let y = s.input(F32, &[1, 24, 24, 8]).conv(s.constant(F32, &[8, 3, 3, 8])).pad(1).emit();
        s.0.output("y", y.softmax());
    });
    let folder = tempfile::tempdir().unwrap();
    let start = |gpu: &str, cache: &Path| {
        let machine = double(gpu).env("STREAM_EXECUTOR_CACHE", cache.to_str().unwrap());
        let run = machine.run(|| {
            assert_matches_cpu(&program, &compute(&program, &open("rocm").unwrap()).unwrap())
        })?;
        Some(["hiprtcCompileProgram", "hipEventElapsedTime"].map(|call| run.calls.contains(call)))
    };
    let (cold, warm) = (Some([true; 2]), Some([false; 2]));
    let first = start("gfx90a", folder.path());
    if is_inside() {
        return;
    }
    assert_eq!((first, start("gfx90a", folder.path())), (cold, warm));
    assert_eq!(start("gfx1100", folder.path()), cold);
    damage_every_file(folder.path());
    assert_eq!((start("gfx90a", folder.path()), start("gfx90a", folder.path())), (cold, warm));
    assert_eq!(start("gfx90a", Path::new("/dev/null/cache")), cold);
}

fn assert_is_deterministic(device: &Device) -> Vec<String> {
    let program = Sketch::program(|s| {
        let (x, dy) = (s.input(F32, &[4, 20, 20, 4]), s.input(F32, &[4, 20, 20, 8]));
        s.0.output("filters", dy.conv_grad_filter(x, [8, 3, 3, 4]).pad(1).emit());
        let table = s.0.state("table", F32, [3, 4]);
        table.scatter(s.constant(I32, &[1600]), x.reshape([1600, 4]));
        s.0.output("rows", table);
    });
    let mut data = data(&Sketch::program(|s| {
        _ = (s.input(F32, &[4, 20, 20, 4]), s.input(F32, &[4, 20, 20, 8]))
    }));
    data.insert(
        "x2",
        Tensor::new([1600], &(0..1600).map(|i| i % 3).collect::<Vec<i32>>()).unwrap(),
    );
    let device = device.with_options(as_written().deterministic(true));
    let run = || {
        let mut harness = Harness::new(&program, &device, &data).unwrap();
        harness.run().unwrap();
        let read = |from: &Tensors, name| from.get(name).unwrap().to_vec::<f32>().unwrap();
        let (outputs, x) = (harness.outputs().unwrap(), read(&data, "x0"));
        assert_eq!(
            read(&outputs, "rows"),
            [1599, 1597, 1598].map(|row| &x[4 * row..][..4]).concat()
        );
        (
            read(&outputs, "filters"),
            harness.executable().thunks().iter().map(|it| it.algorithm.clone()).collect(),
        )
    };
    let first = run();
    assert_eq!(first, run());
    first.1
}

#[test]
fn the_deterministic_mode_leaves_out_what_may_race() {
    double("gfx90a").run(|| {
        let algorithms = assert_is_deterministic(&open("rocm").unwrap());
        assert!(algorithms[0].starts_with("portable"), "{algorithms:?}");
        assert_eq!(algorithms[1], "portable-ordered");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_deterministic_mode_holds_on_this_machines_gpu() {
    assert_is_deterministic(&open("auto").unwrap());
}

#[test]
fn a_layer_at_another_length_compiles_nothing() {
    let cache = tempfile::tempdir().unwrap();
    let compiles = |tokens: &str| {
        let machine = double("gfx942").env("STREAM_EXECUTOR_CACHE", cache.path().to_str().unwrap());
        let run = machine.env("TOKENS", tokens).run(|| {
            let tokens = std::env::var("TOKENS").unwrap().parse().unwrap();
            let program = Sketch::program(|s| {
                let x = s.input(F16, &[tokens, 64]).matmul(s.constant(F16, &[64, 64]));
                let x = x.activation(Gelu).emit().layer_norm().emit().reshape([1, tokens, 2, 32]);
                s.0.output("y", x.attention(x, x).mask(s.input(F32, &[tokens])).emit());
            });
            let device = open("rocm").unwrap().with_options(as_written().borrow_tuning(true));
            let tolerance = stream_executor::check::tolerance(F16).unwrap() as f32;
            assert_matches_cpu_within(&program, &compute(&program, &device).unwrap(), tolerance);
        })?;
        Some(run.calls.contains("hiprtcCompileProgram"))
    };
    let first = compiles("41");
    if !is_inside() {
        assert_eq!([first, compiles("43")], [Some(true), Some(false)]);
    }
}
