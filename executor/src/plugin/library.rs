//! A plugin's factories, libraries and plans.

use std::ffi::c_void;
use std::sync::Arc;

use stream_executor_abi::{self as abi, Growable};
use stream_executor_sdk::{Descriptor, Error, GroupId, Kind, Membership, Result, ffi};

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
        // SAFETY: the caller's promise covers the table and its strings.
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
        // SAFETY: see the parent module.
        unsafe { call!(self.table, probe(self.table.this)) }
    }

    pub fn open(self: &Arc<Self>, device: &Arc<RawDevice>, ordinal: usize) -> Result<RawLibrary> {
        let adopt = |table| RawLibrary::adopt(table, self, device);
        // SAFETY: see the parent module.
        unsafe { receive(|sink| call!(self.table, open(self.table.this, ordinal, sink)), adopt) }
    }
}

pub(crate) struct RawLibrary {
    table: Shared<abi::Library>,
    _object: Shared<Object>,
    pub factory: Arc<RawFactory>,
    pub device: Arc<RawDevice>,
    /// The library that it was joined from.
    _parent: Option<Arc<Self>>,
}

impl RawLibrary {
    fn adopt(table: abi::Library, factory: &Arc<RawFactory>, device: &Arc<RawDevice>) -> Self {
        Self {
            table: Shared(table),
            _object: object(table.this, table.release),
            factory: factory.clone(),
            device: device.clone(),
            _parent: None,
        }
    }

    pub fn create_group(&self) -> Result<GroupId> {
        let mut id: GroupId = [0; _];
        // SAFETY: see the parent module.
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
            ..Self::adopt(table, &self.factory, &self.device)
        };
        // SAFETY: see the parent module.
        unsafe { receive(|sink| call!(self.table, join(self.table.this, &raw, sink)), adopt) }
    }

    pub fn check_group(&self) -> Result<()> {
        // SAFETY: see the parent module.
        unsafe { call!(self.table, check_group(self.table.this)) }
    }

    pub fn abort_group(&self) {
        // SAFETY: see the parent module. If this fails, the group's timeout is still there.
        _ = unsafe { call!(self.table, abort_group(self.table.this)) };
    }
    pub fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<String>> {
        let mut names = Vec::new();
        // SAFETY: see the parent module.
        ffi::with_descriptor(descriptor, |descriptor| unsafe {
            let mut put = |name: *const c_void| names.push(ffi::string(name.cast()));
            call!(self.table, list_algorithms(self.table.this, descriptor, ffi::sink(&mut put)))
        })?;
        Ok(names)
    }

    pub fn plan(self: &Arc<Self>, descriptor: &Descriptor, algorithm: &str) -> Result<RawPlan> {
        let (table, algorithm) = (&self.table, ffi::c_string(algorithm));
        // SAFETY: see the parent module.
        ffi::with_descriptor(descriptor, |raw| unsafe {
            receive(
                |sink| call!(table, create_plan(table.this, raw, algorithm.as_ptr(), sink)),
                |plan| RawPlan::adopt(plan, descriptor, self),
            )?
        })
    }
}

/// A function of a plan that a stream can launch. It is valid while the plan lives.
#[derive(Clone, Copy)]
pub(crate) struct Entry(pub(super) Shared<(abi::Run, abi::Handle)>);

pub(crate) struct RawPacking {
    pub operand: usize,
    pub bytes: usize,
    pub key: String,
    pub pack: Entry,
}

pub(crate) struct RawPlan {
    pub execute: Entry,
    pub workspace_bytes: usize,
    pub needs_warm_up: bool,
    pub packings: Vec<RawPacking>,
    _object: Shared<Object>,
    _library: Arc<RawLibrary>,
}

impl RawPlan {
    /// # Safety
    /// `table` is a plan that a plugin is handing over.
    unsafe fn adopt(table: abi::Plan, of: &Descriptor, library: &Arc<RawLibrary>) -> Result<Self> {
        let owned = object(table.this, table.release);
        let entry = |run: Option<abi::Run>, this, name| {
            run.map(|run| Entry(Shared((run, this)))).ok_or_else(|| missing(name))
        };
        let mut packings = Vec::new();
        // SAFETY: the caller's promise covers the packings and their keys.
        unsafe {
            for &packing in ffi::slice(table.packings, table.packing_count) {
                let abi::Packing { operand, bytes, key, this, pack, .. } = Growable::read(packing);
                if !of.operands.get(operand).is_some_and(|operand| operand.constant) {
                    return Err(Error::Failed(format!(
                        "the plan packs operand {operand}, no constant"
                    )));
                }
                let (key, pack) = (ffi::string(key), entry(pack, this, "pack")?);
                packings.push(RawPacking { operand, bytes, key, pack });
            }
        }
        Ok(Self {
            execute: entry(table.execute, table.this, "execute")?,
            workspace_bytes: table.workspace_bytes,
            needs_warm_up: table.needs_warm_up != 0,
            packings,
            _object: owned,
            _library: library.clone(),
        })
    }

    pub fn packing(&self, operand: usize) -> Option<&RawPacking> {
        self.packings.iter().find(|packing| packing.operand == operand)
    }
}
