//! `stream_executor._native`, whose types are in `_native.pyi`.
//!
//! The Python half knows the frameworks, and turns their arrays into [`Array`]s. This half runs a model
//! on those. The same library is also the execution provider that ONNX Runtime loads.

mod array;
mod interpreter;
mod model;
mod queue;
mod runner;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use array::Array;
use interpreter::detached;
use model::Model;
use pyo3::prelude::*;
use stream_executor::doctor::Probe;
use stream_executor::{Error, Registry, Result};
use stream_executor_onnx::Session;

fn registry() -> Result<&'static Registry> {
    static REGISTRY: OnceLock<Result<Registry>> = OnceLock::new();
    REGISTRY.get_or_init(Registry::discover).as_ref().map_err(Error::clone)
}

/// The fields of the Python class `Device`.
#[derive(IntoPyObject)]
struct Device {
    name: String,
    product: String,
    target: String,
    memory_bytes: u64,
    problem: Option<String>,
}

#[pyfunction]
fn devices(py: Python<'_>) -> PyResult<Vec<Device>> {
    detached(py, || {
        let registry = registry()?;
        let mut devices = Vec::new();
        for platform in registry.platforms() {
            // `doctor` says why a platform is unavailable.
            for (ordinal, info) in registry.devices(&platform).into_iter().flatten().enumerate() {
                devices.push(Device {
                    name: format!("{platform}:{ordinal}"),
                    product: info.name,
                    target: info.target,
                    memory_bytes: info.memory_bytes,
                    problem: info.problem,
                });
            }
        }
        Ok(devices)
    })
}

/// The full name of the device that `name` opens for a model.
#[pyfunction]
fn resolve_device(py: Python<'_>, name: &str) -> PyResult<String> {
    detached(py, || Ok(registry()?.open_for(name, Session::KINDS)?.name().to_owned()))
}

/// Runs the command. `python` with the arguments `again` runs it once more, in the same way.
#[pyfunction]
fn run_command(
    py: Python<'_>,
    arguments: Vec<OsString>,
    python: PathBuf,
    again: Vec<OsString>,
) -> u8 {
    py.detach(|| stream_executor_cli::main(arguments, || Ok(Probe::new(python, again))))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Array>()?;
    module.add_class::<Model>()?;
    module.add_function(wrap_pyfunction!(devices, module)?)?;
    module.add_function(wrap_pyfunction!(resolve_device, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
