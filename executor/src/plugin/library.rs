//! A plugin's factories, libraries and plans.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use stream_executor_abi::{self as abi, Growable};
use stream_executor_sdk::{
    Algorithm, Descriptor, Error, GroupId, Kind, Membership, Operand, Result, ffi,
};

use super::{Object, RawDevice, Shared, call, missing, object, receive};

pub(crate) struct RawFactory {
    pub platform: String,
    pub kind: Kind,
    pub provider: String,
    pub plugin: String,
    table: Shared<abi::Factory>,
    _object: Shared<Object>,
}

impl RawFactory {
    /// # Safety
    /// `item` is a factory that a plugin has handed over.
    pub(super) unsafe fn adopt(item: *const c_void, plugin: &str) -> Arc<Self> {
        // SAFETY: `item` points to a factory's table, whose strings are valid while it is handed over.
        unsafe {
            let table = abi::Factory::read(item.cast());
            Arc::new(Self {
                platform: ffi::string(table.platform),
                kind: Kind::new(ffi::string(table.kind)),
                provider: ffi::string(table.provider),
                plugin: plugin.to_owned(),
                table: Shared(table),
                _object: object(table.this, table.release),
            })
        }
    }

    pub fn probe(&self) -> Result<()> {
        if self.table.probe.is_none() {
            return Ok(());
        }
        // SAFETY: the factory is live.
        unsafe { call!(self.table, probe(self.table.this)) }
    }

    pub fn open(self: &Arc<Self>, device: &Arc<RawDevice>, ordinal: usize) -> Result<RawLibrary> {
        // SAFETY: the table is one that the plugin is handing over.
        let adopt = |table| unsafe { RawLibrary::adopt(table, self, device) };
        // SAFETY: the factory is live, and this call puts a library's table.
        unsafe { receive(|sink| call!(self.table, open(self.table.this, ordinal, sink)), adopt) }
    }

    /// The error for a failure to open this factory's library on `subject`.
    pub fn open_error(&self, subject: &str, error: Error) -> crate::Error {
        match error {
            Error::Absent(reason) | Error::Unavailable(reason) => {
                crate::Error::ProviderUnavailable {
                    subject: subject.to_owned(),
                    kind: self.kind.clone(),
                    provider: self.provider.clone(),
                    reason,
                }
            }
            other => crate::Error::from_plugin(subject, other),
        }
    }
}

pub(crate) struct RawLibrary {
    table: Shared<abi::Library>,
    _object: Shared<Object>,
    pub factory: Arc<RawFactory>,
    pub device: Arc<RawDevice>,
    pub version: Option<String>,
    pub takes_epilogues: bool,
    pub takes_bundles: bool,
    /// The library that it was joined from.
    _parent: Option<Arc<Self>>,
}

impl RawLibrary {
    /// # Safety
    /// `table` is a library that a plugin is handing over.
    unsafe fn adopt(
        table: abi::Library,
        factory: &Arc<RawFactory>,
        device: &Arc<RawDevice>,
    ) -> Self {
        Self {
            table: Shared(table),
            _object: object(table.this, table.release),
            factory: factory.clone(),
            device: device.clone(),
            // SAFETY: a version that is not null is a C string while the table is being handed over.
            version: (!table.version.is_null()).then(|| unsafe { ffi::string(table.version) }),
            takes_epilogues: table.takes_epilogues != 0,
            takes_bundles: table.takes_bundles != 0,
            _parent: None,
        }
    }

    pub fn create_group(&self) -> Result<GroupId> {
        let mut id: GroupId = [0; _];
        // SAFETY: the library is live, and `id` has the size that the header gives.
        unsafe { call!(self.table, create_group(self.table.this, id.as_mut_ptr())) }.map(|()| id)
    }

    pub fn join(self: &Arc<Self>, membership: &Membership) -> Result<Self> {
        let raw = abi::Membership {
            struct_size: abi::Membership::SIZE,
            id: membership.id.as_ptr(),
            rank: membership.rank,
            size: membership.size,
            timeout_seconds: membership.timeout.as_secs_f64(),
        };
        let adopt = |table| Self {
            _parent: Some(self.clone()),
            // SAFETY: the table is one that the plugin is handing over.
            ..unsafe { Self::adopt(table, &self.factory, &self.device) }
        };
        // SAFETY: the library is live, `raw` outlives the call, and that puts a library's table.
        unsafe { receive(|sink| call!(self.table, join(self.table.this, &raw, sink)), adopt) }
    }

    pub fn check_group(&self) -> Result<()> {
        // SAFETY: the library is live.
        unsafe { call!(self.table, check_group(self.table.this)) }
    }

    pub fn abort_group(&self) {
        // SAFETY: the library is live. If this fails, the group's timeout is still there.
        _ = unsafe { call!(self.table, abort_group(self.table.this)) };
    }

    pub fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<Algorithm>> {
        let mut algorithms = Vec::new();
        // SAFETY: the library and the descriptor are live, and this call puts algorithms.
        ffi::with_descriptor(descriptor, |descriptor| unsafe {
            let mut put = |item: *const c_void| {
                let abi::Algorithm { name, last_resort, .. } = Growable::read(item.cast());
                let name = ffi::string(name);
                algorithms.push(if last_resort == 0 {
                    name.into()
                } else {
                    Algorithm::last_resort(name)
                });
            };
            call!(self.table, list_algorithms(self.table.this, descriptor, ffi::sink(&mut put)))
        })?;
        Ok(algorithms)
    }

    pub fn plan(self: &Arc<Self>, descriptor: &Descriptor, algorithm: &str) -> Result<RawPlan> {
        let table = &self.table;
        let algorithm = ffi::c_string(algorithm);
        // SAFETY: the library, the descriptor and the name are live, and this call hands over a
        // plan's table.
        ffi::with_descriptor(descriptor, |raw| unsafe {
            receive(
                |sink| call!(table, create_plan(table.this, raw, algorithm.as_ptr(), sink)),
                |plan| RawPlan::adopt(plan, &descriptor.operands, self.clone()),
            )?
        })
    }
}

/// A function of a plan that a stream can launch. It is valid while the plan lives.
#[derive(Clone, Copy)]
pub(crate) struct Entry(pub(super) Shared<Function>);

#[derive(Clone, Copy)]
pub(super) struct Function {
    pub run: abi::Run,
    /// The first argument of `run`.
    pub this: abi::Handle,
}

pub(crate) struct RawPacking {
    pub operand: usize,
    pub bytes: usize,
    pub key: String,
    pub pack: Entry,
    pub reach: usize,
    pub pack_part: Option<Entry>,
}

pub(crate) struct RawPlan {
    pub execute: Entry,
    pub workspace_bytes: usize,
    pub needs_warm_up: bool,
    pub is_capturable: bool,
    pub is_reproducible: bool,
    pub spreads_values: bool,
    pub packings: Vec<RawPacking>,
    _object: Shared<Object>,
    /// The library that made it, or for a graph the device.
    _maker: Arc<dyn Any + Send + Sync>,
}

impl RawPlan {
    /// # Safety
    /// `table` is a plan that a plugin is handing over.
    pub(super) unsafe fn adopt(
        table: abi::Plan,
        operands: &[Operand],
        maker: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let owned = object(table.this, table.release);
        let entry = |run: Option<abi::Run>, this, name| {
            run.map(|run| Entry(Shared(Function { run, this }))).ok_or_else(|| missing(name))
        };
        let mut packings = Vec::new();
        // SAFETY: the packings and their keys are valid while the plan is being handed over.
        unsafe {
            for &packing in ffi::slice(table.packings, table.packing_count) {
                let abi::Packing { operand, bytes, key, this, pack, reach, pack_part, .. } =
                    Growable::read(packing);
                if !operands.get(operand).is_some_and(|operand| operand.constant) {
                    return Err(Error::Failed(format!(
                        "the plan packs operand {operand}, which is no constant"
                    )));
                }
                let key = ffi::string(key);
                let pack = entry(pack, this, "pack")?;
                let pack_part = entry(pack_part, this, "pack_part").ok();
                packings.push(RawPacking { operand, bytes, key, pack, reach, pack_part });
            }
        }
        Ok(Self {
            execute: entry(table.execute, table.this, "execute")?,
            workspace_bytes: table.workspace_bytes,
            needs_warm_up: table.needs_warm_up != 0,
            is_capturable: table.capturable != 0,
            is_reproducible: table.irreproducible == 0,
            spreads_values: table.spreads_values != 0,
            packings,
            _object: owned,
            _maker: maker,
        })
    }

    pub fn packing(&self, operand: usize) -> Option<&RawPacking> {
        self.packings.iter().find(|packing| packing.operand == operand)
    }
}
