//! Compiles and runs the manual's Rust. Each test supplies the names that its block takes for granted.

mod links;
mod naive_blas;

use std::ffi::CStr;
use std::{env, fs};

use naive_blas::MyFactory;
use stream_executor::DType::{F32, I32};
use stream_executor::{
    Descriptor, Job, Kind, Layout, ProgramBuilder, Registry, Replicas, Result, Tensor, Tensors,
};
use stream_executor_onnx::Session;

/// A block of the manual, as `build.rs` names it.
macro_rules! manual {
    ($name:literal) => {
        include!(concat!(env!("OUT_DIR"), "/", $name, ".rs"));
    };
}

/// The statements of a block, which may leave their results for the reader to use.
macro_rules! statements {
    ($name:literal) => {{
        #[allow(unused_variables)]
        let () = include!(concat!(env!("OUT_DIR"), "/", $name, ".rs"));
    }};
}

mod tutorial {
    manual!("tutorial");

    #[test]
    fn the_rocm_plugin_loads() -> Result<()> {
        let library = std::env::current_exe().unwrap().with_file_name("libstream_executor_rocm.so");
        assert!(registry_with(&library)?.has("rocm", &Kind::BLAS));
        Ok(())
    }
}

mod plugin {
    use stream_executor_sdk::{Plugin, Registrar, Result, export_plugin};

    use super::{CStr, Kind, MyFactory};

    struct Mine;
    manual!("plugins-1-items");
}

#[test]
fn a_plugin_is_checked() -> Result<()> {
    statements!("check-1");
    Ok(())
}

#[test]
fn a_custom_call_is_built() -> Result<()> {
    let p = ProgramBuilder::new();
    let x = p.input("x", I32, [100]);
    statements!("plugins-2");
    assert!(p.build()?.kinds().contains(&Kind::new("sorting")));
    Ok(())
}

#[test]
fn a_plan_is_launched() -> Result<()> {
    let device = Registry::discover()?.open("cpu")?;
    let stream = device.stream()?;
    let [m, k, n] = [1, 2, 2];
    let a = device.upload(&[1.0f32, 10.0])?;
    let weights = device.upload(&[1.0f32, 2.0, 3.0, 4.0])?;
    let mut out = device.zeros(F32, m * n)?;
    statements!("hosts-1");
    assert_eq!(out.to_vec::<f32>()?, [21.0, 43.0]);
    Ok(())
}

#[test]
fn a_host_is_tested() -> Result<()> {
    use stream_executor_mock::{CallKind, MockPlatform};
    use tutorial::classify;
    statements!("hosts-2");
    Ok(())
}

#[test]
fn replicas_are_initialized() -> Result<()> {
    let registry = Registry::discover()?;
    let program = tutorial::classifier()?;
    let weights = Tensors::from_iter([("weights", Tensor::new([2, 2], &[0f32; 4])?)]);
    statements!("replicas-1");
    let device = registry.open("cpu")?;
    let [rank, size] = [0, 1];
    let broadcast_from_rank_0 = |_: &mut [u8]| Ok(());
    statements!("replicas-2");
    Ok(())
}

#[test]
fn a_session_runs() -> Result<()> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let floats = |name| [field(1, name), field(2, &field(1, &[8, 1]))].concat();
    let relu = [field(1, b"x"), field(2, b"y"), field(4, b"Relu")].concat();
    let graph = [field(1, &relu), field(11, &floats(b"x")), field(12, &floats(b"y"))].concat();
    let model = [vec![8, 10], field(7, &graph), field(8, &[16, 21])].concat();

    // No other test here has a relative path.
    let folder = tempfile::tempdir().unwrap();
    env::set_current_dir(&folder).unwrap();
    fs::write("model.onnx", model).unwrap();
    Tensors::from_iter([("x", Tensor::new([1], &[-1f32])?)]).save("inputs.safetensors")?;
    statements!("onnx-1");
    Ok(())
}

#[test]
fn every_block_is_run_here() {
    let own_source = include_str!("main.rs");
    for (page, text) in
        links::pages().iter().filter(|(page, _)| page.parent().unwrap().ends_with("docs"))
    {
        let page = page.file_stem().unwrap().display();
        for number in 1..=text.matches("```rust").count() {
            let names = [
                format!("\"{page}\""),
                format!("\"{page}-{number}\""),
                format!("\"{page}-{number}-items\""),
            ];
            assert!(names.iter().any(|name| own_source.contains(name)), "block {number} of {page}");
        }
    }
}
