//! The mock's libraries, whose plans take any descriptor and do what a test has scripted.

use std::sync::Arc;

use bytemuck::Pod;
use stream_executor_sdk::ops::{Collective, Op};
use stream_executor_sdk::{
    Descriptor, Factory, GroupId, HostGroup, Kind, Library, Membership, NativeStream, Operand,
    Plan, Result,
};

use crate::CallKind;
use crate::script::{Live, Script};

pub(crate) struct ScriptedFactory {
    pub kind: Kind,
    pub script: Arc<Script>,
}

impl Factory for ScriptedFactory {
    fn probe(&self) -> Result<()> {
        self.script.call(CallKind::Probe, self.kind.name(), 0)
    }

    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        let script = self.script.create(CallKind::OpenLibrary, self.kind.name(), 0)?;
        Ok(Box::new(ScriptedLibrary { script, group: Arc::new(HostGroup::alone()) }))
    }
}

struct ScriptedLibrary {
    script: Live,
    group: Arc<HostGroup>,
}

impl Library for ScriptedLibrary {
    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        let script = self.script.create(CallKind::Plan, &descriptor.op, 0)?;
        script.wait_to_plan();
        let collective = match Op::parse(descriptor) {
            Ok(Op::Collective(op)) => {
                op.require_dense(self.group.size())?;
                Some(PlannedCollective { op, group: self.group.clone() })
            }
            _ => None,
        };
        Ok(Box::new(ScriptedPlan { script, descriptor: descriptor.clone(), collective }))
    }

    fn create_group(&self) -> Result<GroupId> {
        self.script.call(CallKind::CreateGroup, "", 0).map(|()| HostGroup::create())
    }

    fn join(&self, membership: &Membership) -> Result<Box<dyn Library>> {
        let script = self.script.create(CallKind::Join, "", 0)?;
        Ok(Box::new(Self { script, group: Arc::new(HostGroup::join(membership)?) }))
    }

    fn check_group(&self) -> Result<()> {
        self.group.check()
    }

    fn abort_group(&self) {
        // Aborting has no way to fail.
        _ = self.script.call(CallKind::AbortGroup, "", 0);
        self.group.abort();
    }
}

struct ScriptedPlan {
    script: Live,
    descriptor: Descriptor,
    collective: Option<PlannedCollective>,
}

struct PlannedCollective {
    op: Collective,
    group: Arc<HostGroup>,
}

impl Plan for ScriptedPlan {
    /// As with the vendors' collectives, which connect at their first launch.
    fn needs_warm_up(&self) -> bool {
        self.collective.as_ref().is_some_and(|collective| collective.group.size() > 1)
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let _running = self.collective.as_ref().map(|_| self.script.start_collective());
        self.script.call(CallKind::Launch, &self.descriptor.op, 0)?;
        if let Some(PlannedCollective { op, group }) = &self.collective {
            // SAFETY: the arguments hold the op's operands, which `plan` has checked to be dense.
            unsafe { group.run(op, arguments, |_, _| {}) }?;
        }
        let response = self.script.state.lock().responses.get(&self.descriptor.op).cloned();
        if let Some(respond) = response {
            respond(&mut Launched { descriptor: &self.descriptor, arguments });
        }
        Ok(())
    }
}

/// A launch that a test is answering.
///
/// Naming an operand wrongly panics, which the host sees as the launch failing.
#[derive(Debug)]
pub struct Launched<'a> {
    descriptor: &'a Descriptor,
    arguments: &'a [*mut u8],
}

impl Launched<'_> {
    /// What was planned.
    pub fn descriptor(&self) -> &Descriptor {
        self.descriptor
    }

    /// An operand's elements in row-major order.
    pub fn read<T: Pod>(&self, name: &str) -> Vec<T> {
        let elements = self.elements::<T>(self.operand(name));
        // SAFETY: each is an element of the operand, in the host's memory, and any bits are a `T`.
        elements.into_iter().map(|element| unsafe { element.read_unaligned() }).collect()
    }

    /// Sets all of a written operand's elements, in row-major order.
    pub fn write<T: Pod>(&mut self, name: &str, values: &[T]) {
        let operand = self.operand(name);
        let elements = self.elements::<T>(operand);
        assert!(operand.is_written(), "`{name}` is only read");
        assert_eq!(values.len(), elements.len(), "`{name}` is {}", operand.layout);
        for (element, &value) in elements.into_iter().zip(values) {
            // SAFETY: it is an element of an operand that the launch may write, in the host's memory.
            unsafe { element.write_unaligned(value) };
        }
    }

    fn operand(&self, name: &str) -> &Operand {
        let operand = self.descriptor.operand(name);
        operand.unwrap_or_else(|| panic!("{} has no `{name}`", self.descriptor))
    }

    fn elements<T>(&self, operand: &Operand) -> Vec<*mut T> {
        let name = &operand.name;
        assert_eq!(size_of::<T>(), operand.dtype.size(), "`{name}` is {}", operand.layout);
        let mut elements = vec![self.arguments[operand.index].cast::<T>()];
        for (size, stride) in operand.axes() {
            let along_axis =
                |start: *mut T| (0..size).map(move |at| start.wrapping_add(at * stride));
            elements = elements.into_iter().flat_map(along_axis).collect();
        }
        elements
    }
}
