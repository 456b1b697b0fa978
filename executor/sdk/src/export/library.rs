//! The tables of factories, libraries and plans.

use std::ptr;
use std::sync::Arc;

use stream_executor_abi::{self as abi, Growable, Handle, Sink, Status};

use super::{borrow, into_handle, release};
use crate::ffi::{self, answer, c_string};
use crate::{Factory, Library, Plan};

/// # Safety
/// The sink is valid, and takes factories.
pub(crate) unsafe fn put_factory<F: Factory>(sink: Sink, names: [&str; 3], factory: F) {
    let [platform, kind, provider] = names.map(c_string);
    let table = abi::Factory {
        struct_size: abi::Factory::SIZE,
        this: into_handle(factory),
        release: Some(release::<F>),
        platform: platform.as_ptr(),
        kind: kind.as_ptr(),
        provider: provider.as_ptr(),
        probe: Some(probe::<F>),
        open: Some(open::<F>),
    };
    // SAFETY: the caller's promise.
    unsafe { ffi::put(sink, &table) }
}

unsafe extern "C" fn probe<F: Factory>(this: Handle, errors: Sink) -> Status {
    // SAFETY: see the parent module.
    unsafe { answer(errors, || borrow::<F>(this).probe()) }
}

unsafe extern "C" fn open<F: Factory>(
    this: Handle,
    ordinal: usize,
    library: Sink,
    errors: Sink,
) -> Status {
    // SAFETY: see the parent module.
    unsafe {
        answer(errors, || {
            let table = abi::Library {
                struct_size: abi::Library::SIZE,
                this: into_handle(borrow::<F>(this).open(ordinal)?),
                release: Some(release::<Box<dyn Library>>),
                list_algorithms: Some(list_algorithms),
                create_plan: Some(create_plan),
            };
            ffi::put(library, &table);
            Ok(())
        })
    }
}

unsafe extern "C" fn list_algorithms(
    this: Handle,
    descriptor: *const abi::Descriptor,
    names: Sink,
    errors: Sink,
) -> Status {
    // SAFETY: see the parent module.
    unsafe {
        answer(errors, || {
            let library = borrow::<Box<dyn Library>>(this);
            for name in library.algorithms(&ffi::descriptor(descriptor)?)? {
                ffi::put(names, c_string(&name).as_ptr());
            }
            Ok(())
        })
    }
}

struct ExportedPlan {
    plan: Arc<dyn Plan>,
    /// What the `self` of each packing points to.
    _packers: Vec<Packer>,
}

struct Packer {
    plan: Arc<dyn Plan>,
    operand: usize,
}

unsafe extern "C" fn create_plan(
    this: Handle,
    descriptor: *const abi::Descriptor,
    algorithm: abi::Text,
    plan: Sink,
    errors: Sink,
) -> Status {
    // SAFETY: see the parent module.
    unsafe {
        answer(errors, || {
            let library = borrow::<Box<dyn Library>>(this);
            let made = library.plan(&ffi::descriptor(descriptor)?, &ffi::string(algorithm))?;
            with_plan_table(made, |table| ffi::put(plan, table));
            Ok(())
        })
    }
}

/// Calls `receive` with the table of `plan`, which it must release.
fn with_plan_table<T>(plan: Box<dyn Plan>, receive: impl FnOnce(&abi::Plan) -> T) -> T {
    let plan: Arc<dyn Plan> = plan.into();
    let packings = plan.packings();
    let keys: Vec<_> = packings.iter().map(|packing| c_string(&packing.key)).collect();
    let packers: Vec<_> = (packings.iter())
        .map(|packing| Packer { plan: plan.clone(), operand: packing.operand })
        .collect();
    let tables: Vec<_> = (packings.iter().zip(&keys).zip(&packers))
        .map(|((packing, key), packer)| abi::Packing {
            struct_size: abi::Packing::SIZE,
            operand: packing.operand,
            bytes: packing.bytes,
            key: key.as_ptr(),
            this: ptr::from_ref(packer).cast_mut().cast(),
            pack: Some(pack),
        })
        .collect();
    let tables: Vec<_> = tables.iter().map(ptr::from_ref).collect();
    receive(&abi::Plan {
        struct_size: abi::Plan::SIZE,
        workspace_bytes: plan.workspace_bytes(),
        needs_warm_up: plan.needs_warm_up().into(),
        packings: tables.as_ptr(),
        packing_count: tables.len(),
        this: into_handle(ExportedPlan { plan, _packers: packers }),
        release: Some(release::<ExportedPlan>),
        execute: Some(execute),
    })
}

unsafe extern "C" fn execute(
    this: Handle,
    stream: Handle,
    arguments: *const Handle,
    count: usize,
    errors: Sink,
) -> Status {
    // SAFETY: see the parent module. The header asks of the arguments what `execute` does.
    unsafe {
        let arguments = ffi::slice(arguments.cast(), count);
        answer(errors, || borrow::<ExportedPlan>(this).plan.execute(stream, arguments))
    }
}

unsafe extern "C" fn pack(
    this: Handle,
    stream: Handle,
    arguments: *const Handle,
    count: usize,
    errors: Sink,
) -> Status {
    // SAFETY: see the parent module. The arguments are the operand and the packed memory.
    unsafe {
        let Packer { plan, operand } = borrow(this);
        let arguments = ffi::slice(arguments.cast::<*mut u8>(), count);
        answer(errors, || plan.pack(stream, *operand, arguments[0], arguments[1]))
    }
}
