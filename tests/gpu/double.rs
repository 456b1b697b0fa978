//! The plugin's answers, on stand-ins that compute.

use stream_executor::DType::{F16, F32};
use stream_executor::check::Suite;
use stream_executor::{
    Activation, Descriptor, Device, Error, KernelSource, Layout, Tensor, Tensors,
};
use stream_executor_examples::Harness;

use crate::programs::{self, Sketch};
use crate::support::{
    Machine, assert_matches_cpu, assert_only_enqueues, compute, double, open, untuned,
};

fn assert_conforms() {
    // Timing the portable kernels on the CPU would take many minutes. `tuning` checks the rivals.
    let report = Suite::standard().run(&untuned(&open("rocm:0").unwrap()));
    assert_eq!((report.failed(), report.unsupported(), report.skipped()), (0, 0, 0), "{report}");
}

#[test]
fn waves_of_64_pass_the_conformance_suite() {
    double("gfx90a:sramecc+:xnack-").run(assert_conforms);
}

#[test]
fn waves_of_32_pass_the_conformance_suite() {
    double("gfx1100").run(assert_conforms);
}

#[test]
fn rocm_6_is_found_by_its_own_sonames() {
    Machine::new(&["double", "--rocm", "6"]).run(|| {
        let program = programs::every_kind();
        assert_matches_cpu(&program, &compute(&program, &open("rocm").unwrap()).unwrap());
    });
}

#[test]
fn executing_only_enqueues() {
    double("gfx90a").run(|| {
        let device = open("rocm").unwrap();
        for program in [
            programs::every_kind(),
            programs::products(),
            programs::convolutions(F16),
            programs::transforms(),
        ] {
            assert_only_enqueues(&program, &device);
        }
    });
}

/// A vendor's fused ReLU may turn NaN into 0, and clamp an infinity.
fn assert_a_convolutions_relu_keeps_nan_and_infinity(device: &Device) {
    let pixels = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -3.0, 2.0];
    let data = Tensors::from_iter([
        ("x", Tensor::new([1, 5, 8], &pixels.map(|pixel| [pixel; 8]).concat()).unwrap()),
        ("w", Tensor::new([8, 1, 8], &[0.125f32; 64]).unwrap()),
        ("bias", Tensor::new([8], &[0.5f32; 8]).unwrap()),
    ]);
    for (dtype, has_residual, last) in [(F16, false, 2.5), (F16, true, 4.5), (F32, false, 2.5)] {
        let program = Sketch::program(|s| {
            let x = s.0.input("x", dtype, [1, 5, 8]);
            let conv = x.conv(s.0.constant("w", dtype, [8, 1, 8]));
            let conv = conv.bias(s.0.constant("bias", dtype, [8])).activation(Activation::Relu);
            let conv = if has_residual { conv.residual(x) } else { conv };
            s.0.output("y", conv.emit().cast(F32));
        });
        let mut harness = Harness::new(&program, device, &data).unwrap();
        harness.run().unwrap();
        let y: Vec<f32> = harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap();
        assert!(y[..8].iter().all(|value| value.is_nan()), "{dtype}: {y:?}");
        assert_eq!(y[8..], [f32::INFINITY, 0.0, 0.0, last].map(|value| [value; 8]).concat());
    }
}

#[test]
fn a_convolutions_relu_keeps_nan_and_infinity() {
    double("gfx90a")
        .run(|| assert_a_convolutions_relu_keeps_nan_and_infinity(&open("rocm").unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_convolutions_relu_keeps_nan_and_infinity_on_this_machines_gpu() {
    assert_a_convolutions_relu_keeps_nan_and_infinity(&open("auto").unwrap());
}

fn assert_runs_a_hosts_own_kernel(device: &Device) {
    let source = r#"extern "C" __global__ void reverse(const float* x, float* out) {
        out[threadIdx.x] = se::op_relu(x[blockDim.x - 1 - threadIdx.x]);
    }"#;
    let kernel = KernelSource::new(source, "reverse", [1; 3], [3, 1, 1]);
    let operands = Descriptor::new("reverse")
        .read("x", Layout::dense(F32, [3]).at(1))
        .write("out", Layout::dense(F32, [3]));
    // SAFETY: each of three threads reads one element of `x` and writes one of `out`.
    let compile = |kernel| unsafe { device.compile_kernel(&kernel, &operands) };

    let (x, mut out) =
        (device.upload(&[9.0f32, 1.0, -2.0, 3.0]).unwrap(), device.zeros(F32, 3).unwrap());
    let plan = compile(kernel.clone()).unwrap();
    device.stream().unwrap().launch(&plan, &[("x", &x)], &mut [("out", &mut out)]).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [3.0, 0.0, 1.0]);

    let error = compile(KernelSource::new(
        "__device__ int broken() { return undeclared; }",
        "reverse",
        [1; 3],
        [3, 1, 1],
    ))
    .unwrap_err();
    assert!(
        matches!(&error, Error::Vendor { message, .. } if message.contains("undeclared")),
        "{error}"
    );
    assert!(matches!(
        compile(KernelSource::new(source, "absent", [1; 3], [3, 1, 1])),
        Err(Error::Vendor { .. })
    ));
    assert!(matches!(
        compile(KernelSource::new(source, "reverse", [1; 3], [4096, 1, 1])),
        Err(Error::Vendor { .. })
    ));
}

#[test]
fn a_hosts_own_kernel_runs() {
    double("gfx90a").run(|| assert_runs_a_hosts_own_kernel(&open("rocm").unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_hosts_own_kernel_runs_on_this_machines_gpu() {
    assert_runs_a_hosts_own_kernel(&open("auto").unwrap());
}
