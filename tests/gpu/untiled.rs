//! The kernels for thin products, depthwise convolutions and a few queries, and the launches that do
//! several thunks.

use stream_executor::DType::{Bf16, F16, F32, I32, U8};
use stream_executor::{Descriptor, Device, Kind, Options, Pass, Program, ScatterMode, Tensors};

use crate::programs::Sketch;
use crate::support::{algorithms, compute, data, double, warnings};
use crate::tiled::portable;

fn optimizing(name: &str) -> Device {
    portable(name).with_options(Options::default())
}

/// Ops that are large enough to be tuned, most of them with an epilogue.
pub fn tunable() -> Program {
    Sketch::program(|s| {
        let mut results = Vec::new();
        for (dtype, rows) in [(F16, 1), (Bf16, 3), (F32, 8)] {
            let x = s.input(dtype, &[rows, 520]);
            results.push(x.linear(s.constant(dtype, &[516, 520])).emit().map("min(x, 6)"));
            results.push(x.matmul(s.constant(dtype, &[520, 520])).emit() * x);
        }
        for (taps, stride) in [(3, 1), (5, 2)] {
            let filters = s.constant(F16, &[24, taps, taps, 1]);
            let conv = s.input(F16, &[4, 30, 27, 24]).conv(filters).groups(24).stride([stride; 2]);
            results.push(conv.pad(taps / 2).emit().map("x * sigmoid(2 * x)"));
        }
        for queries in [1, 5] {
            let keys = s.input(F16, &[2, 700, 2, 64]);
            let attention = s.input(F16, &[2, queries, 6, 64]).attention(keys, keys);
            results.push(attention.lengths(s.input(I32, &[2])).causal().emit());
        }
        for (number, result) in results.into_iter().enumerate() {
            s.0.output(&format!("y{number}"), result);
        }
    })
}

/// The tuner holds each candidate against the host's results, and warns of one that differs.
fn tuning_warnings(device: &Device) -> String {
    let program = tunable();
    let options = Options::default().skip_pass(Pass::Bundles);
    warnings(|| drop(program.initialize(&device.with_options(options), &data(&program)).unwrap()))
}

#[test]
fn every_candidate_agrees_with_the_spot_check_in_waves_of_32_and_64() {
    double("gfx942,gfx1100").run(|| {
        for name in ["rocm:0", "rocm:1"] {
            assert_eq!(tuning_warnings(&optimizing(name)), "");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_candidate_agrees_with_the_spot_check_on_this_machines_gpu() {
    assert_eq!(tuning_warnings(&optimizing("auto")), "");
}

/// The rows of a `fast` quantized product, and those of the exact one.
struct Products {
    fast: Vec<[f32; COLUMNS]>,
    exact: Vec<[f32; COLUMNS]>,
}

const COLUMNS: usize = 24;

/// `rows` is the expression that makes the left factor of random numbers.
fn quantized_products(
    device: &Device,
    rows: &str,
    depth: usize,
    bits: usize,
    block: usize,
) -> Products {
    const ROWS: usize = 6;
    let program = Sketch::program(|s| {
        let x = s.input(F32, &[ROWS, depth]).map(rows);
        let packed = s.input(F32, &[COLUMNS, depth * bits / 8]).map("mod(x * 1e5, 256)").cast(U8);
        let scales = s.input(F32, &[COLUMNS, depth / block]);
        let zero_points = scales.map(&format!("x * 4 + {}", 1 << (bits - 1)));
        let product = || x.quantized_matmul(packed, scales, bits, block).zero_points(zero_points);
        s.0.output("y", s.0.concat(0, &[product().fast().emit(), product().emit()]));
    });
    assert!(algorithms(&program, device).ends_with(&["portable-matvec"; 2].map(String::from)));
    let results = compute(&program, device).unwrap();
    let (fast, exact) = results.as_chunks().0.split_at(ROWS);
    Products { fast: fast.to_vec(), exact: exact.to_vec() }
}

/// The tolerance is far closer than inputs of 8 bits would come.
fn assert_rounded_rows_keep_16_bits(device: &Device) {
    // The rows are ordinary, huge, tiny, zeros, and with one element that is NaN or infinite.
    let factors = "select(index(0) == 1, 1e30, select(index(0) == 2, 1e-30, index(0) != 3))";
    let rows =
        format!("select(and(index(0) >= 4, index(1) == 77), (index(0) - 4) / 0, x * {factors})");
    for (bits, block) in [(4, 32), (4, 8), (8, 64)] {
        let Products { fast, exact } = quantized_products(device, &rows, 1088, bits, block);
        assert_ne!(fast[0], exact[0], "the inputs were not rounded");
        assert!(
            fast[4..].as_flattened().iter().all(|it| it.is_nan()),
            "{bits} bits: {:?}",
            &fast[4..]
        );
        for (fast, exact) in fast.iter().zip(&exact).take(4) {
            let largest = exact.iter().fold(0.0_f32, |largest, it| largest.max(it.abs()));
            for (found, expected) in fast.iter().zip(exact) {
                assert!(
                    (found - expected).abs() <= 1e-4 * largest,
                    "{bits} bits: {found}, {expected}"
                );
            }
        }
    }
    let too_long = quantized_products(device, "x", 4096, 4, 32);
    assert_eq!(too_long.fast, too_long.exact);
}

#[test]
fn a_thin_fast_product_keeps_16_bits_of_its_inputs_in_waves_of_32_and_64() {
    double("gfx942,gfx1100").run(|| {
        for name in ["rocm:0", "rocm:1"] {
            assert_rounded_rows_keep_16_bits(&optimizing(name));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thin_fast_product_keeps_16_bits_of_its_inputs_on_this_machines_gpu() {
    assert_rounded_rows_keep_16_bits(&optimizing("auto"));
}

#[test]
fn the_tuner_rejects_a_kernel_that_leaves_its_epilogue_out() {
    let edit = "epilogue.evaluate(result.position(half), &values[half])=>values[half]";
    double("gfx942").env("ROCM_STANDIN_EDIT", edit).run(|| {
        let program = Sketch::program(|s| {
            let product = s.input(F16, &[1, 520]).linear(s.constant(F16, &[516, 520])).emit();
            s.0.output("y", product.map("min(x, 6)"));
        });
        let log = warnings(|| {
            let executable = program.initialize(&optimizing("rocm"), &data(&program)).unwrap();
            assert_ne!(executable.thunks()[0].algorithm, "portable-matvec");
        });
        assert!(log.contains("rejected portable-matvec"), "{log}");
    });
}

#[test]
fn each_kind_of_bundle_is_one_launch_and_large_neighbours_stay_apart() {
    double("gfx942").run(|| {
        let algorithms = |write: fn(&Sketch)| {
            let program = Sketch::program(write);
            let executable = program.initialize(&optimizing("rocm"), &Tensors::new()).unwrap();
            let launched = executable.thunks().iter().filter(|thunk| thunk.is_launched());
            launched.map(|thunk| thunk.algorithm.clone()).collect::<Vec<_>>()
        };
        let streamed = algorithms(|s| {
            s.0.output("y", s.input(F32, &[300, 400]).map("x * x").sum([1]).map("sqrt(x)"));
        });
        assert_eq!(streamed, ["portable-streamed"]);
        let independent = algorithms(|s| {
            s.0.output("y", s.input(F32, &[9000]).map("exp(x)"));
            s.0.output("z", s.input(F16, &[20, 300]).softmax());
        });
        assert_eq!(independent, ["portable-chain"]);
        let tiny = algorithms(|s| s.0.output("y", s.input(F32, &[2, 8]).softmax().sum([0])));
        assert_eq!(tiny, ["portable-chain"]);
        // Each of these takes 24 KiB of shared memory.
        let crowded = algorithms(|s| {
            for name in ["y", "z"] {
                s.0.output(name, s.input(F16, &[4, 64]).argmax(0));
            }
        });
        assert_eq!(crowded, ["portable", "portable"]);
        let large = algorithms(|s| s.0.output("y", s.input(F32, &[300, 400]).softmax().sum([0])));
        assert_eq!(large, ["portable", "portable"]);
    });
}

#[test]
fn a_large_product_of_over_four_rows_joins_no_bundle() {
    double("gfx1100").run(|| {
        let device = optimizing("rocm").with_options(Options::default().deterministic(true));
        // This GPU has no matrix unit for `f32`.
        let cases = [(F16, 4, 4096, 1), (F16, 5, 2048, 1), (F16, 5, 4096, 2), (F32, 5, 4096, 1)];
        for (dtype, rows, columns, launches) in cases {
            let depth = 4096 / dtype.size();
            let program = Sketch::program(|s| {
                let normal = s.input(dtype, &[rows, depth]).rms_norm().emit();
                s.0.output("y", normal.linear(s.input(dtype, &[columns, depth])).emit());
            });
            let executable = program.initialize(&device, &Tensors::new()).unwrap();
            let launched = executable.thunks().iter().filter(|thunk| thunk.is_launched());
            assert_eq!(launched.count(), launches, "{rows} rows, {columns} columns");
        }
    });
}

#[test]
fn a_scatter_that_races_joins_no_chain() {
    double("gfx942").run(|| {
        let program = Sketch::program(|s| {
            let sums = s.0.state("sums", F32, [8]);
            sums.scatter_along(0, s.input(I32, &[64]), s.input(F32, &[64]))
                .mode(ScatterMode::Add)
                .emit_into(sums);
            s.0.state("cache", F32, [8]).scatter(s.input(I32, &[1]), s.input(F32, &[1]));
        });
        let device = optimizing("rocm").with_options(Options::default().deterministic(true));
        let executable = program.initialize(&device, &Tensors::new()).unwrap();
        assert_eq!(executable.thunks()[0].algorithm, "portable-ordered");
    });
}

#[test]
fn a_host_cannot_write_a_bundle() {
    double("gfx942").run(|| {
        let library = optimizing("rocm").library(&Kind::KERNELS).unwrap();
        let error = library.plan(&Descriptor::new("bundle")).unwrap_err();
        assert!(error.to_string().contains("only the compiler writes"), "{error}");
    });
}
