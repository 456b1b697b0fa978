//! The CPU plugin: the platform `cpu` and all its libraries.
//!
//! Each stream has a thread that runs its plans in order, and each plan spreads over the cores.
//! The instruction set is chosen at run time, so one binary serves every machine.

mod collectives;
mod machine;
mod math;
mod memory;
mod number;
mod ops;
mod platform;
mod product;
mod quantized;
mod stream;
mod threads;
mod transpose;
mod view;

use stream_executor_sdk::{Kind, Plugin, Registrar, Result, export_plugin};

/// The plugin. Linking this crate is enough for a host to discover it.
#[derive(Clone, Copy, Debug)]
pub struct CpuPlugin;

impl Plugin for CpuPlugin {
    const NAME: &'static std::ffi::CStr = c"cpu";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.platform("cpu", 0, platform::Cpu);
        for kind in Kind::STANDARD {
            registrar.factory("cpu", kind, "cpu", ops::Ops(kind.clone()));
        }
        registrar.factory("cpu", &Kind::COLLECTIVES, "cpu", collectives::Collectives);
        Ok(())
    }
}

export_plugin!(CpuPlugin);
