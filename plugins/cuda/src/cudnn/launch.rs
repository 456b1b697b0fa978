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

const MAX_BINDINGS: usize = 12;

pub(super) struct Launcher {
    engine: Engine,
    /// The descriptors that the engine was made from, which have to outlive it.
    _parts: Vec<Owned>,
    ids: Vec<i64>,
    bindings: Vec<Binding>,
    library: Cudnn,
}

impl Launcher {
    pub fn new(engine: Engine, graph: Graph<'_>) -> Self {
        let Graph { library, tensors, operations, settings } = graph;
        let mut ids = Vec::new();
        let mut bindings = Vec::new();
        let mut parts = operations;
        parts.extend(settings);
        for (index, tensor) in tensors.into_iter().enumerate() {
            if let Some(binding) = tensor.binding {
                ids.push(index as i64 + 1);
                bindings.push(binding);
            }
            parts.push(tensor.descriptor);
        }
        Self { engine, _parts: parts, ids, bindings, library: library.clone() }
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
        let mut data = [ptr::null_mut(); MAX_BINDINGS];
        let mut scalars = [Aligned(0); MAX_BINDINGS];
        for ((data, scalar), binding) in data.iter_mut().zip(&mut scalars).zip(&self.bindings) {
            *data = match *binding {
                Binding::Pointer(index) => pointers[index],
                Binding::Scalar(bits) => {
                    scalar.0 = bits;
                    ptr::from_mut(scalar).cast()
                }
            };
        }
        let api = self.library.api;
        let handle = self.library.handle.lock();
        let mut pack = ptr::null_mut();
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the graph.
        // The handle is locked, and cuDNN has read the pack and the scalars when it returns.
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
