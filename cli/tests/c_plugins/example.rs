//! `examples/c-plugin`.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use stream_executor::{DType::F32, Descriptor, Error, Kind, Layout, Registry};

use crate::compile;

const EXAMPLE: &str = "examples/c-plugin/example.c";

#[test]
fn it_passes_every_f32_gemm_of_the_suite_and_refuses_the_other_types() {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_stream-executor"))
        .args(["check", "--device", "cpu", "--provider", "blas=example-c", "--json", "--plugin"])
        .arg(compile(EXAMPLE, &[], folder.path()))
        .output()
        .unwrap();

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && report["failed"] == 0, "{report:#}");
    assert!(report["passed"].as_u64() > Some(20) && report["unsupported"].as_u64() > Some(20));
    for case in report["cases"].as_array().unwrap() {
        let name = case["name"].as_str().unwrap();
        if name.ends_with("/f32") && !name.starts_with("quantized_gemm/") {
            assert_eq!(case["outcome"], "passed", "{case}");
        }
    }
}

/// The executor refuses fields that `gemm` lacks today. So the example is given another op's name,
/// whose fields the executor leaves to the plugin.
#[test]
fn it_refuses_the_ops_operands_and_attributes_of_a_later_host() {
    let folder = tempfile::tempdir().unwrap();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(EXAMPLE);
    let renamed = folder.path().join("renamed.c");
    let source = std::fs::read_to_string(example).unwrap();
    std::fs::write(&renamed, source.replace(r#""gemm""#, r#""later_gemm""#)).unwrap();
    let mut registry = Registry::discover().unwrap();
    // SAFETY: the example keeps the header's rules.
    unsafe { registry.load(compile(renamed.to_str().unwrap(), &[], folder.path())) }.unwrap();
    let device = registry.open("cpu").unwrap().with_provider(&Kind::BLAS, "example-c").unwrap();
    let blas = device.blas().unwrap();

    let square = || Layout::dense(F32, [2, 2]);
    let op =
        |op| Descriptor::new(op).read("a", square()).read("b", square()).write("out", square());
    blas.plan(&op("later_gemm")).unwrap();
    for unknown in [
        op("trsm"),
        op("later_gemm").read("scale", square()),
        op("later_gemm").set("clamp", 6.0),
        op("later_gemm").set("activation", "mish"),
    ] {
        assert!(matches!(blas.plan(&unknown), Err(Error::Unsupported { .. })), "{unknown}");
    }
}
