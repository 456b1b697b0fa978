//! The conformance suite passes what is right, and catches plugins that are broken on purpose.

#![cfg(feature = "cpu")]

mod blas;
mod platform;

use std::collections::HashSet;

use blas::Flaw;
use platform::Lazy;
use stream_executor::check::{Report, Suite};
use stream_executor::{Device, Kind, Program, Registry, Tensors};
use stream_executor_cpu::CpuPlugin;

fn cpu_with(flaw: Flaw) -> Device {
    let mut registry = Registry::with(&CpuPlugin).unwrap();
    registry.register(&flaw).unwrap();
    registry.open("cpu").unwrap().with_provider(&Kind::BLAS, "test").unwrap()
}

/// Asserts that a case passes without the flaw, and with it fails for the reason `told`.
#[track_caller]
fn assert_caught(flaw: Flaw, case: &str, told: &str) -> Report {
    let suite = Suite::standard().matching(case);
    let control = suite.run(&cpu_with(Flaw::None));
    assert_eq!((control.passed(), control.failed()), (1, 0), "{control}");
    let report = suite.run(&cpu_with(flaw));
    assert!(report.failures().any(|(_, failure)| failure.reason.contains(told)), "{report}");
    report
}

#[test]
fn the_cpu_passes_every_case() {
    let suite = Suite::standard();
    let report = suite.run(&Registry::with(&CpuPlugin).unwrap().open("cpu").unwrap());
    assert_eq!(report.passed(), suite.names().len(), "{report}");
}

#[test]
fn every_case_has_a_name_of_its_own() {
    let (suite, mut seen) = (Suite::standard().with_large(), HashSet::new());
    let repeated: Vec<_> = suite.names().filter(|&name| !seen.insert(name)).collect();
    assert!(repeated.is_empty(), "{repeated:?}");
}

#[test]
fn a_provider_of_only_f32_has_the_rest_unsupported() {
    let report = Suite::standard().of_kinds(&[Kind::BLAS]).run(&cpu_with(Flaw::None));
    assert!(report.passed() > 20 && report.unsupported() > 10, "{report}");
    assert_eq!(report.failed(), 0, "{report}");
    let products = ["gemm/", "quantized_gemm/", "integer_gemm/"];
    let is_product = |name: &str| products.iter().any(|op| name.starts_with(op));
    assert!(report.outcomes().all(|(name, _)| is_product(name) || name.ends_with("/blas")));
}

#[test]
fn a_wrong_sum_is_caught() {
    assert_caught(Flaw::DropsLastTerm, "gemm/odd-sizes/f32", "results are wrong");
}

#[test]
fn tf32_is_caught_unless_it_was_asked_for() {
    assert_caught(Flaw::Tf32, "gemm/tiles/f32", "results are wrong");
    assert_eq!(Suite::standard().matching("gemm/fast").run(&cpu_with(Flaw::Tf32)).passed(), 1);
}

#[test]
fn a_write_past_the_end_is_caught() {
    assert_caught(Flaw::WritesPastTheEnd, "gemm/odd-sizes/f32", "`out`, 1 of the elements that no");
}

#[test]
fn an_overwritten_input_is_caught() {
    assert_caught(Flaw::OverwritesB, "gemm/odd-sizes/f32", "the input `b`");
}

#[test]
fn an_overwritten_constant_is_caught() {
    assert_caught(Flaw::OverwritesB, "gemm/one-row/f32", "when run again");
}

#[test]
fn scaling_the_old_result_by_zero_is_caught() {
    assert_caught(Flaw::ScalesByZero, "gemm/beta-0-nan/f32", "is NaN");
}

#[test]
fn a_failing_case_runs_again_from_its_printed_form() {
    let report = assert_caught(Flaw::DropsLastTerm, "gemm/transposed-a/f32", "results are wrong");
    let case = report.failures().next().unwrap().1.reproduction.as_ref().unwrap();
    let program = Program::from_json(case.program.to_json().unwrap()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    case.data.save(file.path()).unwrap();
    let data = Tensors::open(file.path()).unwrap();

    let expected = case.expected.get("out").unwrap().to_vec::<f32>().unwrap();
    let largest_error = |flaw| {
        let device = cpu_with(flaw);
        let upload = |name| (name, device.upload_tensor(data.get(name).unwrap()).unwrap());
        let inputs = ["a", "b", "c", "bias"].map(upload);
        let inputs = inputs.each_ref().map(|(name, buffer)| (*name, buffer));
        let mut executable = program.initialize(&device, &data).unwrap();
        executable.execute(&device.stream().unwrap(), &inputs, &mut []).unwrap();
        let found = executable.state("out").unwrap().to_vec::<f32>().unwrap();
        found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    };
    assert!(largest_error(Flaw::None) < 1e-5);
    assert!(largest_error(Flaw::DropsLastTerm) > 0.1);
}

fn check_platform(platform: Lazy) -> Report {
    let mut registry = Registry::with(&platform).unwrap();
    registry.register(&blas::OnLazy).unwrap();
    let device = registry.open("lazy").unwrap();
    Suite::standard().run(&device)
}

fn failed_names(report: &Report) -> Vec<&str> {
    report.failures().map(|(name, _)| name).collect()
}

#[test]
fn a_platform_that_works_only_when_awaited_passes_and_its_missing_kinds_are_unsupported() {
    let report = check_platform(Lazy::Correct);
    assert_eq!((report.failed(), report.skipped()), (0, 0), "{report}");
    assert!(report.passed() > 40 && report.unsupported() > 100, "{report}");
}

#[test]
fn an_ignored_stream_order_is_caught() {
    let report = check_platform(Lazy::IgnoresWait);
    for case in [
        "event/orders-streams",
        "stream/read-after-write-on-another",
        "stream/write-after-read-on-another",
        "stream/relay",
    ] {
        assert!(failed_names(&report).contains(&case), "{case} passed: {report}");
    }
}

#[test]
fn a_launch_that_waits_for_its_stream_is_caught() {
    let report = check_platform(Lazy::LaunchWaits);
    assert_eq!(failed_names(&report), ["lifecycle/execute-only-enqueues/blas"]);
}

#[test]
fn a_launch_that_jumps_the_queue_is_caught() {
    let report = check_platform(Lazy::LaunchJumpsTheQueue);
    assert!(failed_names(&report).contains(&"lifecycle/runs-on-its-stream/blas"), "{report}");
}
