//! Adds the platform `abacus` and the kind `sorting`, of which the executor knows nothing.

mod platform;
mod sorting;

use std::ffi::CStr;

use stream_executor_sdk::{Kind, Plugin, Registrar, Result, export_plugin};

pub struct AbacusPlugin;

impl Plugin for AbacusPlugin {
    const NAME: &'static CStr = c"abacus";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        // It cannot run a program, so a negative priority keeps `auto` from trying it.
        registrar.platform("abacus", -1, platform::Abacus);
        registrar.factory("abacus", &Kind::new("sorting"), "abacus", sorting::Sorting);
        Ok(())
    }
}

export_plugin!(AbacusPlugin);
