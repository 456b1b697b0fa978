//! A plugin, and how it hands over its entries.

use std::ffi::CStr;

use stream_executor_abi as abi;

use crate::{Factory, Kind, Platform, Result, export};

/// A set of platforms and factories that are registered together or not at all.
pub trait Plugin: Sync {
    /// The plugin's name. A loaded plugin takes the place of a linked one of the same name.
    const NAME: &'static CStr;

    /// Hands over the entries. It runs once for each registry, and should touch no hardware.
    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()>;
}

/// Takes a plugin's entries.
#[derive(Debug)]
pub struct Registrar<'host> {
    pub(crate) host: &'host abi::Host,
}

impl Registrar<'_> {
    /// Adds a platform. `auto` tries the highest `priority` first, and never a negative one:
    /// ROCm has 300, CUDA 200 and the CPU 0.
    pub fn platform(&mut self, name: &str, priority: i32, platform: impl Platform) {
        // SAFETY: the host's sink takes platforms for as long as it is borrowed.
        unsafe { export::put_platform(self.host.platforms, name, priority, platform) }
    }

    /// Adds a factory. A `provider` named like the platform is the platform's own, and its default.
    pub fn factory(&mut self, platform: &str, kind: &Kind, provider: &str, factory: impl Factory) {
        let names = [platform, kind.name(), provider];
        // SAFETY: the host's sink takes factories for as long as it is borrowed.
        unsafe { export::put_factory(self.host.factories, names, factory) }
    }
}

/// Exports a [`Plugin`] to a host that links this crate or loads it as a `cdylib`.
///
/// ```
/// use stream_executor_sdk::{Plugin, Registrar, Result, export_plugin};
///
/// struct Example;
///
/// impl Plugin for Example {
///     const NAME: &'static std::ffi::CStr = c"example";
///
///     fn register(&self, _: &mut Registrar<'_>) -> Result<()> {
///         Ok(())
///     }
/// }
///
/// export_plugin!(Example);
/// ```
#[macro_export]
macro_rules! export_plugin {
    ($plugin:expr) => {
        $crate::export::inventory::submit! { $crate::export::linked(&$plugin) }
    };
}
