//! The command, run as its users run it.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use stream_executor::{Tensor, Tensors};
use tempfile::TempDir;

/// A folder with a program that adds `x` to its state, and writes the square of that.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let buffer = |role| json!({"dtype": "f32", "shape": [1, 1], "role": role});
    let program = json!({
        "version": 1,
        "buffers": {"x": buffer("input"), "total": buffer("state"), "y": buffer("output")},
        "thunks": [
            {"op": "map", "inputs": {"a": "x", "b": "total"}, "out": "total", "expr": "a + b"},
            {"op": "gemm", "a": "total", "b": "total", "out": "y"},
        ],
    });
    fs::write(folder.path().join("program.json"), program.to_string()).unwrap();
    let data = Tensors::from_iter([("x", Tensor::new([1, 1], &[2.0f64]).unwrap())]);
    data.save(folder.path().join("data")).unwrap();
    folder
}

fn library(plugin: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("libstream_executor_{plugin}.so"))
}

/// The exit status, what was printed as JSON, and standard error.
fn call(folder: &TempDir, line: &str, variables: &[(&str, &str)]) -> (i32, Value, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stream-executor"));
    for word in line.split(' ') {
        command.arg(word.strip_prefix('@').map_or(word.into(), library));
    }
    let output =
        command.arg("--json").current_dir(folder).envs(variables.iter().copied()).output().unwrap();
    let printed = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), printed, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn run_executes_exactly_as_often_as_asked_and_is_quiet() {
    for plugins in ["", " --no-builtin --plugin @cpu", " --plugin @cpu"] {
        let folder = folder();
        let line =
            format!("run program.json --data data --out out --device cpu:2 --repeat 3{plugins}");
        let (status, report, log) = call(&folder, &line, &[]);
        assert_eq!((status, log.as_str()), (0, ""));
        assert_eq!(
            (&report["device"], &report["providers"]),
            (&json!("cpu:2"), &json!({"blas": "cpu", "kernels": "cpu"}))
        );
        assert!(
            ["initialize_ms", "first_ms", "median_ms", "arena_bytes"]
                .iter()
                .all(|key| report[key].is_number())
        );
        let out = Tensors::open(folder.path().join("out")).unwrap();
        assert_eq!(
            ["total", "y"].map(|name| out.get(name).unwrap().to_vec::<f32>().unwrap()),
            [[6.0], [36.0]]
        );
    }
}

#[test]
fn a_failure_has_its_code_and_leaves_an_earlier_output_whole() {
    let folder = folder();
    fs::write(folder.path().join("out"), "earlier").unwrap();
    let huge = json!({"version": 1, "buffers": {"s": {"dtype": "u8", "shape": [1u64 << 50], "role": "state"}}, "thunks": []});
    fs::write(folder.path().join("huge.json"), huge.to_string()).unwrap();
    for (line, code) in [
        ("program.json --data data --no-builtin", "empty-registry"),
        ("program.json --data data --device tpu", "unknown-platform"),
        ("program.json --data data --device mock:1 --plugin @mock", "no-such-device"),
        ("program.json --data data --device mock --plugin @mock", "kind-not-registered"),
        ("program.json --data data --no-builtin --plugin @mock", "platform-unavailable"),
        ("program.json --data data --device cpu --provider blas=absent", "unknown-provider"),
        ("program.json --data data --plugin absent.so", "plugin-load"),
        ("program.json --data data --plugin @cpu --plugin @cpu", "plugin-load"),
        ("data --data data", "invalid-program"),
        ("program.json --data program.json", "invalid-data"),
        ("program.json --device cpu", "invalid-data"),
        ("huge.json --device cpu", "out-of-memory"),
        ("absent.json", "io"),
    ] {
        let (status, report, log) = call(
            &folder,
            &format!("run {line} --out out"),
            &[("STREAM_EXECUTOR_MOCK_KINDS", "blas,fft")],
        );
        assert_eq!((status, report["error"]["code"].as_str()), (1, Some(code)), "{line}: {log}");
        assert!(log.contains(report["error"]["message"].as_str().unwrap()));
    }
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), b"earlier");
}

#[test]
fn wrong_usage_has_status_2() {
    for line in ["run", "run program.json --repeat 0", "run program.json --provider blas", "walk"] {
        assert_eq!(call(&folder(), line, &[]).0, 2, "{line}");
    }
}

#[test]
fn devices_lists_every_platform_and_why_any_is_unavailable() {
    let mock = library("mock");
    let variables =
        [("STREAM_EXECUTOR_PLUGINS", mock.to_str().unwrap()), ("STREAM_EXECUTOR_CPU_ISA", "sse9")];
    let (status, report, _) = call(&folder(), "devices", &variables);
    let platforms = report["platforms"].as_array().unwrap();
    let names: Vec<_> =
        platforms.iter().map(|platform| platform["name"].as_str().unwrap()).collect();
    assert_eq!((status, names), (0, vec!["rocm", "cuda", "cpu", "mock"]));
    assert!(
        platforms[2]["available"] == false
            && platforms[2]["reason"].as_str().unwrap().contains("sse9")
    );
    assert_eq!(platforms[3]["kinds"], json!(["blas", "collectives", "dnn", "fft", "kernels"]));
    assert_eq!(
        (&platforms[3]["reason"], &platforms[3]["devices"][0]["device"]),
        (&Value::Null, &json!("mock:0"))
    );
}

#[test]
fn a_loaded_plugin_logs_through_the_host() {
    let (_, _, log) =
        call(&folder(), "run program.json --data data --no-builtin --plugin @cpu -vv", &[]);
    assert!(log.contains("computing with"), "{log}");
}

#[test]
fn every_instruction_set_of_this_processor_passes_the_conformance_suite() {
    // The widest, which is the default, has the executor's own test.
    for (isa, threads) in [("portable", "1"), ("avx2", "3")] {
        let variables =
            [("STREAM_EXECUTOR_CPU_ISA", isa), ("STREAM_EXECUTOR_CPU_THREADS", threads)];
        let (status, report, log) = call(&folder(), "check --device cpu", &variables);
        if isa != "portable" && report["error"]["code"] == "platform-unavailable" {
            // Past the test harness, which would hide it.
            writeln!(std::io::stderr(), "skipped: this processor lacks {isa}").unwrap();
            continue;
        }
        assert_eq!(
            (status, &report["failed"], &report["unsupported"]),
            (0, &json!(0), &json!(0)),
            "{isa}: {log}"
        );
        assert!(report["passed"].as_u64().unwrap() > 200);
    }
}

/// Makes the folder's program end with the sum of all replicas' `y`.
fn sum_over_replicas(folder: &TempDir) {
    let path = folder.path().join("program.json");
    let mut program: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let sum = json!({"op": "all_reduce", "mode": "sum", "x": "y", "out": "y"});
    program["thunks"].as_array_mut().unwrap().push(sum);
    fs::write(path, program.to_string()).unwrap();
}

#[test]
fn tensors_gain_an_axis_for_the_devices_of_a_list() {
    let folder = folder();
    sum_over_replicas(&folder);
    let line = "run program.json --data data --out out --device cpu:0,cpu:1,cpu:2 --repeat 2";
    assert_eq!(call(&folder, line, &[]).1["error"]["code"], "invalid-data");

    let x = Tensor::new([3, 1, 1], &[1.0f32, 2.0, 3.0]).unwrap();
    let data = Tensors::from_iter([("x", x), ("total", Tensor::new([1, 1], &[1.0f32]).unwrap())]);
    data.save(folder.path().join("data")).unwrap();
    let (status, report, _) = call(&folder, line, &[]);
    assert_eq!((status, &report["device"]), (0, &json!("cpu:0,cpu:1,cpu:2")));
    let out = Tensors::open(folder.path().join("out")).unwrap();
    let read =
        |name| out.get_as(name, stream_executor::DType::F32, &[3, 1, 1]).unwrap().to_vec::<f32>();
    assert_eq!(["total", "y"].map(|name| read(name).unwrap()), [[3.0, 5.0, 7.0], [83.0; 3]]);
}

#[test]
fn each_launchers_variables_give_the_place_in_a_job() {
    for [rank, size] in [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
        ["SLURM_PROCID", "SLURM_NTASKS"],
    ] {
        let (folder, job) = (folder(), [(rank, "2"), (size, "3")]);
        let line = "run program.json --data data --out out{rank} --device cpu --timeout 0.05";
        // With no collective, a process needs no other.
        assert_eq!(call(&folder, line, &job).0, 0);
        assert!(folder.path().join("out2").exists());

        sum_over_replicas(&folder);
        for (options, job, code, words) in [
            ("", job, "invalid-argument", "--rendezvous"),
            (" --rendezvous id", job, "timeout", "process 2 of 3"),
            (" --rendezvous id", [(rank, "two"), job[1]], "invalid-argument", rank),
        ] {
            let (status, report, log) = call(&folder, &format!("{line}{options}"), &job);
            assert!(status == 1 && report["error"]["code"] == code && log.contains(words), "{log}");
        }
    }
}

#[test]
fn explain_and_trace_name_each_thunk_and_add_no_execution() {
    let (folder, name) = (folder(), "a \"quoted\"\n\u{1b}name");
    let path = folder.path().join("program.json");
    let mut program: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let relu =
        json!({"op": "map", "name": name, "inputs": {"y": "y"}, "out": "y", "expr": "relu(y)"});
    program["thunks"].as_array_mut().unwrap().push(relu);
    fs::write(path, program.to_string()).unwrap();

    let line =
        "run program.json --data data --out out --device cpu --repeat 3 --explain --trace trace";
    let (status, report, _) = call(&folder, line, &[]);
    let thunks = report["thunks"].as_array().unwrap();
    assert!(
        status == 0
            && thunks.iter().all(|it| it["provider"] == "cpu" && it["workspace_bytes"].is_u64())
    );
    assert_eq!(
        thunks.iter().map(|it| it["fused_into"].as_u64()).collect::<Vec<_>>(),
        [None, Some(2), None]
    );
    let out = Tensors::open(folder.path().join("out")).unwrap();
    assert_eq!(out.get("total").unwrap().to_vec::<f32>().unwrap(), [6.0]);

    let trace: Value =
        serde_json::from_slice(&fs::read(folder.path().join("trace")).unwrap()).unwrap();
    let spans: Vec<_> =
        trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X").collect();
    assert_eq!(
        spans.iter().map(|span| span["name"].as_str().unwrap()).collect::<Vec<_>>(),
        ["map", name]
    );
    assert_eq!(spans[0]["dur"], spans[1]["ts"]);

    let mut command = Command::new(env!("CARGO_BIN_EXE_stream-executor"));
    let text = command.args(line.split(' ')).current_dir(&folder).output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(
        text.contains("fused into 2") && text.contains(&name.escape_debug().to_string()),
        "{text}"
    );
}

#[test]
fn run_dumps_the_passes_and_explains_what_they_removed() {
    let folder = folder();
    let path = folder.path().join("program.json");
    let mut program: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let overwritten = json!({"op": "map", "out": "y", "expr": "1"});
    program["thunks"].as_array_mut().unwrap().insert(0, overwritten);
    fs::write(path, program.to_string()).unwrap();

    let line = "run program.json --data data --device cpu --explain --dump-passes";
    let (status, report, log) = call(&folder, line, &[]);
    assert_eq!((status, &report["thunks"][0]["removed_by"]), (0, &json!("dead-code")));
    assert!(log.contains("after dead-code:") && log.contains("= gemm(a: "), "{log}");

    let (_, report, log) = call(&folder, &format!("{line} --skip-pass dead-code"), &[]);
    assert!(report["thunks"][0]["removed_by"].is_null() && !log.contains("after dead-code:"));
}

#[test]
fn run_starts_an_inout_buffer_as_zeros_and_resumes_from_what_it_saved() {
    let folder = folder();
    let path = folder.path().join("program.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("state", "inout")).unwrap();
    for (resume, expected) in [("", 4.0), (" --data out", 8.0)] {
        let line =
            format!("run program.json --data data --out out --device cpu --repeat 2{resume}");
        assert_eq!(call(&folder, &line, &[]).0, 0);
        let out = Tensors::open(folder.path().join("out")).unwrap();
        assert_eq!(out.get("total").unwrap().to_vec::<f32>().unwrap(), [expected]);
    }
}
