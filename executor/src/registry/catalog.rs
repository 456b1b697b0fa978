//! The registry's tables, which its devices share.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::plugin::{Entries, RawFactory, RawPlatform};
use crate::runtime::device::{Factories, OpenDevice};
use crate::{Error, Kind, LoadFailure, Result};

/// Holds a device while it is open. Locking it waits for whoever is opening that device.
type DeviceSlot = Arc<Mutex<Weak<OpenDevice>>>;

#[derive(Default)]
pub(crate) struct Catalog {
    tables: RwLock<Tables>,
    devices: Mutex<HashMap<(String, usize), DeviceSlot>>,
}

#[derive(Clone, Default)]
struct Tables {
    plugins: Vec<String>,
    platforms: Vec<Arc<RawPlatform>>,
    factories: Vec<Arc<RawFactory>>,
}

impl Tables {
    fn insert(&mut self, entries: &Entries) -> Result<(), LoadFailure> {
        let taken = |entry, owner: &str| Err(LoadFailure::Duplicate { entry, owner: owner.into() });
        for new in &entries.platforms {
            if new.name.is_empty() || new.name == "auto" || new.name.contains([':', ',']) {
                let reason = format!("{:?} cannot be the name of a platform", new.name);
                return Err(LoadFailure::Refused { reason });
            }
            if let Some(old) = self.platforms.iter().find(|old| old.name == new.name) {
                return taken(format!("the platform `{}`", new.name), &old.plugin);
            }
            self.platforms.push(new.clone());
        }
        for new in &entries.factories {
            let RawFactory { platform, kind, provider, .. } = &**new;
            let key = (platform, kind, provider);
            if let Some(old) =
                self.factories.iter().find(|f| (&f.platform, &f.kind, &f.provider) == key)
            {
                return taken(
                    format!("the `{kind}` provider `{provider}` on `{platform}`"),
                    &old.plugin,
                );
            }
            self.factories.push(new.clone());
        }
        self.platforms
            .sort_by_key(|platform| (Reverse(platform.priority()), platform.name.clone()));
        self.plugins.push(entries.plugin.clone());
        Ok(())
    }
}

impl Catalog {
    /// Adds all of the entries, or none.
    pub fn insert(&self, plugins: &[Entries]) -> Result<(), LoadFailure> {
        let mut tables = self.tables.write();
        let mut grown = tables.clone();
        plugins.iter().try_for_each(|entries| grown.insert(entries))?;
        *tables = grown;
        Ok(())
    }

    pub fn has_plugin(&self, name: &str) -> bool {
        self.tables.read().plugins.iter().any(|plugin| plugin == name)
    }

    pub fn is_empty(&self) -> bool {
        self.tables.read().plugins.is_empty()
    }

    /// The highest priority first.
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

    /// The provider asked for, else the platform's own, else the only one.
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
        let (platform, kind) = (platform.to_owned(), kind.clone());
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
        let device = slot.upgrade().map_or_else(open, Ok)?;
        *slot = Arc::downgrade(&device);
        Ok(device)
    }
}

impl Factories for Catalog {
    fn find(&self, platform: &str, kind: &Kind, asked: Option<&str>) -> Result<Arc<RawFactory>> {
        self.factory(platform, kind, asked)
    }
}
