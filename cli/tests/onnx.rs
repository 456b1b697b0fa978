//! The command with ONNX models. What each op computes is tested by `tests/onnx`.

#[allow(dead_code, reason = "the importer's own tests use the rest")]
#[path = "../../tests/host/onnx/writer.rs"]
mod writer;

use std::process::Command;

use serde_json::{Value, json};
use stream_executor::{Tensor, Tensors};
use tempfile::TempDir;
use writer::{FLOAT, Message, floats, graph, model, node, port};

/// A folder whose `model.onnx` computes `y` from `x` and `w` with `nodes`.
fn folder(nodes: impl IntoIterator<Item = Message>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let weights = floats("w", &[2], &[1.0, 10.0]);
    let graph = graph([port("x", FLOAT, "batch tokens 2")], nodes, "y").holding(weights);
    std::fs::write(folder.path().join("model.onnx"), model(graph)).unwrap();
    folder
}

fn call(folder: &TempDir, line: &str) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stream-executor"));
    let output = command.args(line.split(' ')).arg("--json").current_dir(folder).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.success(), report["error"].is_null(), "{report}");
    report
}

fn save_x(folder: &TempDir, shape: &[usize], values: &[f32]) {
    let data = Tensors::from_iter([("x", Tensor::new(shape, values).unwrap())]);
    data.save(folder.path().join("data")).unwrap();
}

/// Runs the model with `flags`, and gives its `y`.
fn run(folder: &TempDir, flags: &str) -> Tensor {
    let report = call(folder, &format!("run model.onnx --out out {flags}"));
    assert!(report["median_ms"].is_number(), "{report}");
    Tensors::open(folder.path().join("out")).unwrap().get("y").unwrap().clone()
}

#[test]
fn shapes_come_from_the_data_and_each_replica_takes_its_part() {
    let folder = folder([node("y = MatMul x w")]);
    for (devices, shape) in [("cpu", &[2, 1, 2][..]), ("cpu:0,cpu:1", &[2, 1, 1, 2])] {
        save_x(&folder, shape, &[1.0, 2.0, 3.0, 4.0]);
        let y = run(&folder, &format!("--data data --device {devices}"));
        assert_eq!(y.shape(), &shape[..shape.len() - 1]);
        assert_eq!(y.to_vec::<f32>().unwrap(), [21.0, 43.0]);
    }
}

#[test]
fn without_data_the_sizes_come_from_flags() {
    let folder = folder([node("y = MatMul x w")]);
    for (sizes, shape) in
        [("", [1, 128]), (" --size batch=3", [3, 128]), (" --size x=4,5,2", [4, 5])]
    {
        assert_eq!(run(&folder, &format!("--device cpu{sizes}")).shape(), shape);
    }
    let error = &call(&folder, "run model.onnx --device cpu --size rows=3")["error"];
    assert_eq!(error["code"], "invalid-argument");
    assert!(error["message"].as_str().unwrap().contains("`--size rows`"), "{error}");
}

#[test]
fn a_model_is_known_by_its_first_byte_whatever_its_name() {
    let folder = folder([node("y = Neg x")]);
    std::fs::rename(folder.path().join("model.onnx"), folder.path().join("download")).unwrap();
    assert!(call(&folder, "run download --device cpu")["median_ms"].is_number());
}

#[test]
fn inspect_lists_the_ports_the_ops_and_what_run_refuses() {
    let folder = folder(["a = NonZero x", "b = Neg x", "c = Det b", "y = Neg c"].map(node));
    let report = call(&folder, "inspect model.onnx");
    let x = json!({"name": "x", "dtype": "f32", "shape": ["batch", "tokens", 2], "static": false});
    assert_eq!(report["inputs"], json!([x]));
    assert_eq!(report["outputs"][0]["name"], "y");
    assert_eq!(report["ops"]["Neg"], 2);
    let unsupported = report["unsupported"].as_array().unwrap();
    assert_eq!(unsupported.iter().map(|it| &it["op"]).collect::<Vec<_>>(), ["Det"]);

    let error = &call(&folder, "run model.onnx --device cpu")["error"];
    assert_eq!(error["code"], "unsupported");
    assert!(error["message"].as_str().unwrap().contains("`Det`"), "{error}");
}
