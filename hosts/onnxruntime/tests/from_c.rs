//! The provider as a library of its own, in a host that is written in C.

use std::env;
use std::process::Command;

use prost::Message;
use stream_executor_onnx::messages::{
    Dimension, Graph, Model, Node, Opset, Shape, TensorType, Type, ValueInfo,
};

/// A model file that squares a 2×2 matrix of floats.
fn squaring_model() -> Vec<u8> {
    let matrix = |name: &str| {
        let dimensions = vec![Dimension { size: Some(2), name: String::new() }; 2];
        let tensor = TensorType { element: 1, shape: Some(Shape { dimensions }) };
        ValueInfo { name: name.into(), value_type: Some(Type { tensor: Some(tensor) }) }
    };
    let node = Node {
        op: "MatMul".into(),
        inputs: vec!["x".into(); 2],
        outputs: vec!["y".into()],
        ..Node::default()
    };
    let graph = Graph {
        nodes: vec![node],
        inputs: vec![matrix("x")],
        outputs: vec![matrix("y")],
        ..Graph::default()
    };
    let opsets = vec![Opset { domain: String::new(), version: 21 }];
    let mut file = Model { graph: Some(graph), opsets, functions: Vec::new() }.encode_to_vec();
    // Our messages leave out `ir_version`, which is field 1.
    prost::encoding::int64::encode(1, &10, &mut file);
    file
}

#[test]
#[ignore = "needs ONNX Runtime 1.24, in the folders ONNXRUNTIME_INCLUDE and ONNXRUNTIME_LIB"]
fn a_c_host_runs_a_model_through_onnx_runtimes_library() {
    let folder = tempfile::tempdir().unwrap();
    let host = folder.path().join("host");
    let libraries = env::var("ONNXRUNTIME_LIB").unwrap();
    let compiled = Command::new("cc")
        .args(["-Wall", "-Werror", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host.c")])
        .args(["-isystem", &env::var("ONNXRUNTIME_INCLUDE").unwrap()])
        .args(["-L", &libraries, &format!("-Wl,-rpath,{libraries}"), "-lonnxruntime", "-o"])
        .arg(&host)
        .status();
    assert!(compiled.unwrap().success());

    let model = folder.path().join("model.onnx");
    std::fs::write(&model, squaring_model()).unwrap();
    let provider = env::current_exe().unwrap().with_file_name("libstream_executor_onnxruntime.so");
    let done = Command::new(host).args([provider, model]).output().unwrap();
    assert!(done.status.success(), "{}: {}", done.status, String::from_utf8_lossy(&done.stderr));
    assert_eq!(String::from_utf8_lossy(&done.stdout), "7 10 15 22\n");
}
