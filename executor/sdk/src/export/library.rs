//! The tables of factories, libraries and plans.

use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use stream_executor_abi::{self as abi, Growable, Handle, Sink, Status};

use super::{borrow, entries, into_handle, release};
use crate::ffi::{self, answer, c_string};
use crate::{Factory, GroupId, Library, Membership, Plan};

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
    // SAFETY: the sink takes factories, and the table's strings outlive the call.
    unsafe { ffi::put(sink, &table) }
}

/// # Safety
/// The sink is valid, and takes libraries.
unsafe fn put_library<L: Deref<Target = dyn Library>>(sink: Sink, library: L) {
    let version = library.version().as_deref().map(c_string);
    let table = abi::Library {
        version: version.as_ref().map_or(ptr::null(), |version| version.as_ptr()),
        takes_epilogues: library.takes_epilogues().into(),
        takes_bundles: library.takes_bundles().into(),
        struct_size: abi::Library::SIZE,
        this: into_handle(library),
        release: Some(release::<L>),
        list_algorithms: Some(list_algorithms::<L>),
        create_plan: Some(create_plan::<L>),
        create_group: Some(create_group::<L>),
        join: Some(join::<L>),
        check_group: Some(check_group::<L>),
        abort_group: Some(abort_group::<L>),
    };
    // SAFETY: the sink takes libraries, and the table's string outlives the call.
    unsafe { ffi::put(sink, &table) }
}

entries! {
    fn probe<F: Factory>(factory) {
        factory.probe()?;
    }

    fn open<F: Factory>(factory, ordinal: usize, library: Sink) {
        put_library(library, factory.open(ordinal)?);
    }

    fn list_algorithms<L: Deref<Target = dyn Library>>(
        library, descriptor: *const abi::Descriptor, algorithms: Sink
    ) {
        for algorithm in library.algorithms(&ffi::descriptor(descriptor)?)? {
            let name = c_string(&algorithm.name);
            let last_resort = algorithm.is_last_resort.into();
            let struct_size = abi::Algorithm::SIZE;
            ffi::put(algorithms, &abi::Algorithm { struct_size, name: name.as_ptr(), last_resort });
        }
    }

    fn create_plan<L: Deref<Target = dyn Library>>(
        library, descriptor: *const abi::Descriptor, algorithm: abi::Text, plan: Sink
    ) {
        let made = library.plan(&ffi::descriptor(descriptor)?, &ffi::string(algorithm))?;
        with_plan_table(made, |table| ffi::put(plan, table));
    }

    fn create_group<L: Deref<Target = dyn Library>>(library, id: *mut u8) {
        id.cast::<GroupId>().write(library.create_group()?);
    }

    fn join<L: Deref<Target = dyn Library>>(
        library, membership: *const abi::Membership, joined: Sink
    ) {
        let abi::Membership { id, rank, size, timeout_seconds, .. } = Growable::read(membership);
        let timeout = Duration::try_from_secs_f64(timeout_seconds).unwrap_or_default();
        let membership = Membership::new(id.cast::<GroupId>().read(), rank, size, timeout);
        put_library(joined, library.join(&membership)?);
    }

    fn check_group<L: Deref<Target = dyn Library>>(library) {
        library.check_group()?;
    }

    fn abort_group<L: Deref<Target = dyn Library>>(library) {
        library.abort_group();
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

/// Calls `receive` with the table of `plan`, which it must release.
pub(super) fn with_plan_table<T>(plan: Box<dyn Plan>, receive: impl FnOnce(&abi::Plan) -> T) -> T {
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
            reach: packing.reach.unwrap_or(0),
            pack_part: packing.reach.map(|_| pack as abi::Run),
        })
        .collect();
    let tables: Vec<_> = tables.iter().map(ptr::from_ref).collect();
    receive(&abi::Plan {
        struct_size: abi::Plan::SIZE,
        workspace_bytes: plan.workspace_bytes(),
        needs_warm_up: plan.needs_warm_up().into(),
        capturable: plan.is_capturable().into(),
        irreproducible: (!plan.is_reproducible()).into(),
        spreads_values: plan.spreads_values().into(),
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
    // SAFETY: the host passes the `ExportedPlan` that it has not released, `count` arguments that
    // meet the conditions of `Plan::execute`, and a sink of errors.
    unsafe {
        let arguments = ffi::slice(arguments.cast(), count);
        answer(errors, || borrow::<ExportedPlan>(this).plan.execute(stream, arguments))
    }
}

/// Serves as `pack_part` too, which has two more arguments.
unsafe extern "C" fn pack(
    this: Handle,
    stream: Handle,
    arguments: *const Handle,
    count: usize,
    errors: Sink,
) -> Status {
    // SAFETY: the host passes a `Packer` of a plan that it has not released, the operand and the
    // packed memory as arguments, and a sink of errors.
    unsafe {
        let Packer { plan, operand } = borrow(this);
        let arguments = ffi::slice(arguments.cast::<*mut u8>(), count);
        answer(errors, || match *arguments {
            [from, to, start, end] => {
                let [start, end] = [start, end].map(|it| it.addr().wrapping_sub(from.addr()));
                plan.pack_part(stream, *operand, from, start..end, to)
            }
            _ => plan.pack(stream, *operand, arguments[0], arguments[1]),
        })
    }
}
