//! `bench`, on the CPU, on the double of ROCm, and on a plugin that computes nothing.

use std::process::Command;

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_stream-executor");

struct Finished {
    status: i32,
    printed: String,
}

impl Finished {
    fn json(&self) -> Value {
        serde_json::from_str(&self.printed).unwrap()
    }

    fn outcomes(&self) -> Vec<String> {
        let report = self.json();
        let cases = report["cases"].as_array().unwrap().iter();
        cases.map(|case| case["outcome"].as_str().unwrap().to_owned()).collect()
    }
}

fn bench(mut command: Command, options: &str) -> Finished {
    command.args(["bench", "--tune", "0"]).args(options.split(' '));
    let output = command.env("STREAM_EXECUTOR_CACHE", "off").output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    Finished { status: output.status.code().unwrap(), printed }
}

fn on_the_double() -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocm/with"));
    command.args(["double", "--", PROGRAM]);
    command
}

#[test]
fn every_case_is_right_on_the_cpu_and_has_its_rate() {
    let finished = bench(Command::new(PROGRAM), "--device cpu --json");
    assert_eq!(finished.status, 0, "{}", finished.printed);
    let report = finished.json();
    let cases = report["cases"].as_array().unwrap();
    for case in cases {
        assert_eq!(case["outcome"], "right", "{case}");
        assert!(case["algorithms"][0]["algorithm"].is_string(), "{case}");
    }
    let square = cases.iter().find(|case| case["name"] == "gemm/square/f32").unwrap();
    let megaflop = square["rate"].as_f64().unwrap() * square["median_ms"].as_f64().unwrap();
    assert!((megaflop * 1e6 / 2f64.powi(31) - 1.0).abs() < 1e-9, "{square}");
}

#[test]
fn the_table_names_the_device_its_libraries_and_the_options() {
    let finished = bench(on_the_double(), "--device rocm --size small --filter conv/1x1");
    assert_eq!(finished.status, 0, "{}", finished.printed);
    for words in
        ["gfx90a", "HIP 7", "rocBLAS 5", "--tune 0", "| conv/1x1/f16 ", "GFLOP/s", "| right"]
    {
        assert!(finished.printed.contains(words), "{}", finished.printed);
    }
}

#[test]
fn a_wrong_answer_is_shown_in_its_row_and_fails_the_command() {
    let mock = std::env::current_exe().unwrap().with_file_name("libstream_executor_mock.so");
    let options = format!("--plugin {} --device mock --size small --filter decode", mock.display());
    let finished = bench(Command::new(PROGRAM), &options);
    assert_eq!(finished.status, 1);
    let printed = finished.printed;
    assert!(printed.contains("| WRONG") && printed.contains("results are wrong"), "{printed}");
}

#[test]
fn a_case_that_fails_does_not_stop_the_next() {
    let mut command = on_the_double();
    command.env("ROCM_STANDIN_FAIL", "hipMalloc:1:1");
    let finished = bench(command, "--device rocm --size small --filter causal-64 --json");
    assert_eq!((finished.status, finished.outcomes()), (1, vec!["failed".into(), "right".into()]));
    assert!(finished.json()["cases"][0]["reason"].as_str().unwrap().contains("hipMalloc"));
}

#[test]
fn a_filter_that_leaves_nothing_is_an_error() {
    let finished = bench(Command::new(PROGRAM), "--device cpu --filter gem/ --json");
    assert_eq!(finished.status, 1);
    assert_eq!(finished.json()["error"]["code"], "invalid-argument");
}
