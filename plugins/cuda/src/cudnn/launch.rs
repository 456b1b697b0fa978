//! Launches an execution plan.

use std::ptr;

use stream_executor_gpu::ffi::Handle;
use stream_executor_gpu::{Call, Owned};
use stream_executor_sdk::Result;

use super::Cudnn;
use super::api::*;
use super::descriptor::{Value, fill};
use super::engine::Engine;
use super::graph::{Binding, Graph};

const MOST_BINDINGS: usize = 12;

pub(super) struct Launcher {
    engine: Engine,
    /// What the engine was made from.
    _parts: Vec<Owned>,
    ids: Vec<i64>,
    bindings: Vec<Binding>,
    library: Cudnn,
}

impl Launcher {
    pub fn new(engine: Engine, graph: Graph<'_>) -> Self {
        let Graph { library, tensors, operations, settings } = graph;
        let bound = tensors.iter().zip(1..).filter_map(|(tensor, id)| Some((id, tensor.2?)));
        let (ids, bindings) = bound.unzip();
        let tensors = tensors.into_iter().map(|tensor| tensor.0);
        let _parts = operations.into_iter().chain(settings).chain(tensors).collect();
        Self { engine, _parts, ids, bindings, library: library.clone() }
    }
}

impl Call for Launcher {
    fn workspace_bytes(&self) -> usize {
        self.engine.workspace_bytes
    }

    fn is_reproducible(&self) -> bool {
        self.engine.is_reproducible
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        #[repr(align(16))]
        #[derive(Clone, Copy)]
        struct Aligned(u32);
        let (mut data, mut scalars) =
            ([ptr::null_mut(); MOST_BINDINGS], [Aligned(0); MOST_BINDINGS]);
        for ((data, scalar), binding) in data.iter_mut().zip(&mut scalars).zip(&self.bindings) {
            *data = match *binding {
                Binding::Pointer(index) => pointers[index],
                Binding::Scalar(bits) => {
                    scalar.0 = bits;
                    ptr::from_mut(scalar).cast()
                }
            };
        }
        let (api, handle, mut pack) =
            (self.library.api, self.library.handle.lock(), ptr::null_mut());
        // SAFETY: the caller's promise. cuDNN has read the pack and the scalars when it returns.
        unsafe {
            api.cudnnSetStream(handle.get(), stream)?;
            api.cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &mut pack)?;
            let filled = fill(
                api,
                pack,
                &[
                    (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&self.ids)),
                    (
                        CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                        Value::Pointers(&data[..self.ids.len()]),
                    ),
                    (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Pointers(&[workspace])),
                ],
            );
            let launched = filled
                .and_then(|()| api.cudnnBackendExecute(handle.get(), self.engine.plan.get(), pack));
            launched.and(api.cudnnBackendDestroyDescriptor(pack))
        }
    }
}
