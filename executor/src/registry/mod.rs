//! Maps a platform, a kind and a provider to a factory.
//!
//! A registry is an ordinary value, so tests can each have their own. Look-ups may come from any
//! thread, log nothing, and call no plugin while the tables are locked.

mod catalog;
mod select;

use std::path::Path;
use std::sync::Arc;
use std::{env, fmt};

pub(crate) use catalog::Catalog;
use catalog::Source;
use stream_executor_abi as abi;
use stream_executor_sdk::{Plugin, export};

use crate::plugin::{self, Entries, RawPlatform};
use crate::{DeviceInfo, Error, Kind, Result};

/// The plugins that a host can use.
#[derive(Default)]
pub struct Registry {
    catalog: Arc<Catalog>,
}

/// One library of a platform.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Provider {
    /// What it provides.
    pub kind: Kind,
    /// Its name.
    pub name: String,
    /// Why it cannot be opened on this machine.
    pub problem: Option<Error>,
}

impl Registry {
    /// A registry with no plugin, not even the built-in ones. [`Self::discover`] has those.
    pub fn new() -> Self {
        Self::default()
    }

    /// The plugins that `STREAM_EXECUTOR_PLUGINS` names, then the linked ones.
    pub fn discover() -> Result<Self> {
        let mut registry = Self::new();
        registry.load_from_environment()?;
        registry.register_linked()?;
        Ok(registry)
    }

    /// A registry with one plugin, such as a mock.
    pub fn with(plugin: &impl Plugin) -> Result<Self> {
        let mut registry = Self::new();
        registry.register(plugin)?;
        Ok(registry)
    }

    /// Registers a plugin that is a Rust value. It is called through the C ABI like any other.
    pub fn register<P: Plugin>(&mut self, plugin: &P) -> Result<()> {
        let origin = format!("`{}`", P::NAME.to_string_lossy());
        // SAFETY: the SDK's tables keep the header's rules, and what they register owns its state.
        unsafe { self.add(&[&export::table(plugin)], &origin, Source::Host) }
    }

    /// Registers the plugins linked into this executable, except those whose name is taken.
    pub fn register_linked(&mut self) -> Result<()> {
        for table in abi::Linked::tables() {
            // SAFETY: `Linked::new` requires a table that keeps the header's rules, so its name is a
            // static C string.
            let name = unsafe { stream_executor_sdk::ffi::string(table.name) };
            if !self.catalog.has_plugin(&name) {
                // SAFETY: `Linked::new` requires a table that keeps the header's rules.
                unsafe { self.add(&[table], &format!("`{name}`"), Source::BuiltIn) }?;
            }
        }
        Ok(())
    }

    /// Loads a shared library, which is never unloaded, and registers all its entries or none.
    ///
    /// To replace a built-in plugin, load the library before [`Self::register_linked`].
    ///
    /// # Safety
    /// Loading runs the library's code. If it is a plugin, it must keep the rules of
    /// `stream_executor.h`, as every plugin built on the SDK does.
    pub unsafe fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let origin = path.as_ref().display().to_string();
        // SAFETY: the caller guarantees that the library's code is sound to run, and that its entry
        // symbol is the header's.
        let tables = unsafe { plugin::open_library(path.as_ref()) }
            .map_err(|cause| Error::PluginLoad { plugin: origin.clone(), cause })?;
        // SAFETY: the tables are this library's, whose plugins the caller guarantees to keep the
        // header's rules. They stay valid, since the library is never unloaded.
        unsafe { self.add(&tables, &origin, Source::Host) }
    }

    /// Loads the libraries in `STREAM_EXECUTOR_PLUGINS`, a list of files separated by `:`.
    pub fn load_from_environment(&mut self) -> Result<()> {
        let list = env::var_os("STREAM_EXECUTOR_PLUGINS").unwrap_or_default();
        for path in env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()) {
            // SAFETY: whoever starts the process vouches for these files, as for LD_PRELOAD's.
            unsafe { self.load(path) }?;
        }
        Ok(())
    }

    /// Registers all entries of these plugins, or none. `origin` names the plugins in errors.
    ///
    /// # Safety
    /// Each table is a plugin that keeps the header's rules.
    unsafe fn add(
        &mut self,
        tables: &[*const abi::Plugin],
        origin: &str,
        source: Source,
    ) -> Result<()> {
        let mut plugins = Vec::new();
        for &table in tables {
            // SAFETY: this function requires each table to keep the header's rules.
            plugins.push(unsafe { Entries::collect(table, origin) }?);
        }
        self.catalog
            .insert(&plugins, source)
            .map_err(|cause| Error::PluginLoad { plugin: origin.to_owned(), cause })
    }

    /// The platforms, in the order in which `auto` tries them.
    pub fn platforms(&self) -> Vec<String> {
        self.catalog.platforms().iter().map(|platform| platform.name.clone()).collect()
    }

    pub(crate) fn raw_platforms(&self) -> Result<Vec<Arc<RawPlatform>>> {
        if self.catalog.is_empty() {
            Err(Error::EmptyRegistry)
        } else {
            Ok(self.catalog.platforms())
        }
    }

    /// A platform's devices by ordinal, or why it is unavailable.
    pub fn devices(&self, platform: &str) -> Result<Vec<DeviceInfo>> {
        select::devices(&*self.catalog.platform(platform)?)
    }

    /// Whether some plugin provides `kind` on `platform`.
    pub fn has(&self, platform: &str, kind: &Kind) -> bool {
        self.catalog.factories(platform).iter().any(|factory| factory.kind == *kind)
    }

    /// The name of the provider that serves `kind` on `platform` by default.
    pub fn default_provider(&self, platform: &str, kind: &Kind) -> Result<String> {
        Ok(self.catalog.factory(platform, kind, None)?.provider.clone())
    }

    /// A platform's providers. This loads their vendor libraries, but opens no device.
    pub fn providers(&self, platform: &str) -> Vec<Provider> {
        self.catalog
            .factories(platform)
            .iter()
            .map(|factory| Provider {
                kind: factory.kind.clone(),
                name: factory.provider.clone(),
                problem: select::probe(factory).err(),
            })
            .collect()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("platforms", &self.platforms()).finish_non_exhaustive()
    }
}
