//! The registry's tables, which its devices share.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::plugin::{Entries, RawFactory, RawPlatform};
use crate::runtime::device::{Factories, OpenDevice};
use crate::{Error, Kind, LoadFailure, Result};

/// Points to a device while it is open. A thread that opens the device holds the lock meanwhile.
type DeviceSlot = Arc<Mutex<Weak<OpenDevice>>>;

#[derive(Default)]
pub(crate) struct Catalog {
    tables: RwLock<Tables>,
    /// The slot of each device, by its platform and its ordinal.
    devices: Mutex<HashMap<(String, usize), DeviceSlot>>,
}

/// How a plugin came to the registry.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// The plugin is linked into this executable, and `register_linked` found it.
    BuiltIn,
    /// The host loaded the plugin, or registered it as a value.
    Host,
}

#[derive(Clone)]
struct RegisteredPlugin {
    name: String,
    source: Source,
}

#[derive(Clone, Default)]
struct Tables {
    plugins: Vec<RegisteredPlugin>,
    platforms: Vec<Arc<RawPlatform>>,
    factories: Vec<Arc<RawFactory>>,
}

impl Tables {
    fn insert(&mut self, entries: &Entries, source: Source) -> Result<(), LoadFailure> {
        let newcomer = RegisteredPlugin { name: entries.plugin.clone(), source };
        for new in &entries.platforms {
            if new.name.is_empty() || new.name == "auto" || new.name.contains([':', ',']) {
                let reason = format!("{:?} cannot be the name of a platform", new.name);
                return Err(LoadFailure::Refused { reason });
            }
            if let Some(old) = self.platforms.iter().find(|old| old.name == new.name) {
                let entry = format!("the platform `{}`", new.name);
                return Err(self.duplicate(entry, &old.plugin, &newcomer));
            }
            self.platforms.push(new.clone());
        }
        for new in &entries.factories {
            let RawFactory { platform, kind, provider, .. } = &**new;
            let old = self.factories.iter().find(|old| {
                old.platform == *platform && old.kind == *kind && old.provider == *provider
            });
            if let Some(old) = old {
                let entry = format!("the `{kind}` provider `{provider}` on `{platform}`");
                return Err(self.duplicate(entry, &old.plugin, &newcomer));
            }
            self.factories.push(new.clone());
        }
        self.platforms
            .sort_by_key(|platform| (Reverse(platform.priority()), platform.name.clone()));
        self.plugins.push(newcomer);
        Ok(())
    }

    /// The failure of `newcomer` to register an entry that the plugin named `owner` already has.
    fn duplicate(&self, entry: String, owner: &str, newcomer: &RegisteredPlugin) -> LoadFailure {
        let is_built_in = |plugin: &RegisteredPlugin| plugin.source == Source::BuiltIn;
        let owner_is_built_in = self.plugins.iter().any(|it| it.name == owner && is_built_in(it));
        let fix = if owner_is_built_in && newcomer.name == owner {
            "that plugin is built in, so it needs no loading; to replace it, name the library in \
             STREAM_EXECUTOR_PLUGINS, or add it to `Registry::new()` before calling \
             `register_linked`"
        } else if owner_is_built_in || is_built_in(newcomer) {
            "one of the two is built in, and only a plugin of the same name replaces it; to leave \
             the built-in plugins out, use `Registry::new()` (for the command, `--no-builtin`)"
        } else {
            "load only one of the two"
        };
        LoadFailure::Duplicate { entry, owner: owner.to_owned(), fix }
    }
}

impl Catalog {
    /// Adds all of the plugins' entries, or none.
    pub(super) fn insert(&self, plugins: &[Entries], source: Source) -> Result<(), LoadFailure> {
        let mut tables = self.tables.write();
        let mut grown = tables.clone();
        for entries in plugins {
            grown.insert(entries, source)?;
        }
        *tables = grown;
        Ok(())
    }

    pub fn has_plugin(&self, name: &str) -> bool {
        self.tables.read().plugins.iter().any(|plugin| plugin.name == name)
    }

    pub fn is_empty(&self) -> bool {
        self.tables.read().plugins.is_empty()
    }

    /// The platforms, with the highest priority first.
    pub fn platforms(&self) -> Vec<Arc<RawPlatform>> {
        self.tables.read().platforms.clone()
    }

    pub fn platform(&self, name: &str) -> Result<Arc<RawPlatform>> {
        if self.is_empty() {
            return Err(Error::EmptyRegistry);
        }
        let platforms = self.platforms();
        platforms.iter().find(|platform| platform.name == name).cloned().ok_or_else(|| {
            let registered = platforms.iter().map(|platform| platform.name.clone()).collect();
            Error::UnknownPlatform { platform: name.to_owned(), registered }
        })
    }

    pub fn factories(&self, platform: &str) -> Vec<Arc<RawFactory>> {
        let tables = self.tables.read();
        tables.factories.iter().filter(|factory| factory.platform == platform).cloned().collect()
    }

    /// The factory of the provider `asked`. By default, it is the provider that has the platform's
    /// name, or else the kind's only provider.
    pub fn factory(
        &self,
        platform: &str,
        kind: &Kind,
        asked: Option<&str>,
    ) -> Result<Arc<RawFactory>> {
        self.platform(platform)?;
        let (of_kind, others): (Vec<_>, Vec<_>) =
            self.factories(platform).into_iter().partition(|factory| factory.kind == *kind);
        let wanted = asked.unwrap_or(platform);
        if let Some(factory) = of_kind.iter().find(|factory| factory.provider == wanted) {
            return Ok(factory.clone());
        }
        let platform = platform.to_owned();
        let kind = kind.clone();
        let registered = of_kind.iter().map(|factory| factory.provider.clone()).collect();
        match (&of_kind[..], asked) {
            ([], _) => {
                let mut registered: Vec<_> =
                    others.iter().map(|other| other.kind.clone()).collect();
                registered.sort();
                registered.dedup();
                Err(Error::KindNotRegistered { platform, kind, registered })
            }
            (_, Some(asked)) => {
                Err(Error::UnknownProvider { platform, kind, provider: asked.into(), registered })
            }
            ([only], None) => Ok(only.clone()),
            (_, None) => Err(Error::AmbiguousProvider { platform, kind, registered }),
        }
    }

    /// The device if it is still open, else what `open` makes.
    pub fn device(
        &self,
        platform: &str,
        ordinal: usize,
        open: impl FnOnce() -> Result<Arc<OpenDevice>>,
    ) -> Result<Arc<OpenDevice>> {
        let slot = self.devices.lock().entry((platform.to_owned(), ordinal)).or_default().clone();
        let mut slot = slot.lock();
        if let Some(device) = slot.upgrade() {
            return Ok(device);
        }
        let device = open()?;
        *slot = Arc::downgrade(&device);
        Ok(device)
    }
}

impl Factories for Catalog {
    fn find(&self, platform: &str, kind: &Kind, asked: Option<&str>) -> Result<Arc<RawFactory>> {
        self.factory(platform, kind, asked)
    }
}
