//! Picks an engine for a graph, and launches it.

use std::ffi::c_int;
use std::ptr;

use stream_executor_gpu::ffi::Handle;
use stream_executor_gpu::{Call, Owned};
use stream_executor_sdk::{Error, Result};

use super::Cudnn;
use super::api::*;
use super::descriptor::{Value, fill};
use super::graph::{Binding, Graph};

/// What no engine may do, since each loses digits that the format promises.
const INACCURATE: &[c_int] = &[
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13,
];
/// What rounds `f32` inputs, to TF32 or further.
const ROUNDING: &[c_int] =
    &[CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS];

const MOST_WORKSPACE_BYTES: usize = 1 << 30;
const MOST_BINDINGS: usize = 12;

/// How freely an engine is chosen.
#[derive(Clone, Copy)]
pub(super) struct Demands {
    /// Whether the inputs are `f32` that must not be rounded.
    pub exact_inputs: bool,
    /// Whether to take cuDNN's slow last resorts. A graph that can be split does better split.
    pub last_resorts: bool,
}

impl Graph<'_> {
    /// Builds the first engine that cuDNN's heuristics offer and that meets the demands.
    pub fn build(self, demands: Demands) -> Result<Box<dyn Call>> {
        let (library, handle) = (self.library, self.library.handle.lock());
        // SAFETY: see the crate's header. The stream of the handle's last launch may be gone by now.
        unsafe { library.api.cudnnSetStream(handle.get(), ptr::null_mut()) }?;
        let operations: Vec<_> = self.operations.iter().map(Owned::get).collect();
        let graph = library.describe(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Descriptors(&operations)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Handle(handle.get())),
            ],
        )?;

        let mut refusal = Error::Unsupported(
            "cuDNN has no engine for this graph, or none that is accurate enough".to_owned(),
        );
        for mode in [CUDNN_HEUR_MODE_A]
            .into_iter()
            .chain(demands.last_resorts.then_some(CUDNN_HEUR_MODE_FALLBACK))
        {
            let candidates = match library.candidates(&graph, mode) {
                Err(error @ Error::Unsupported(_)) => {
                    refusal = error;
                    continue;
                }
                listed => listed?,
            };
            for candidate in candidates {
                match library.try_engine(handle.get(), &candidate, demands) {
                    Ok(None) => {}
                    Ok(Some((plan, workspace_bytes))) => {
                        let bound = self
                            .tensors
                            .iter()
                            .zip(1..)
                            .filter_map(|(tensor, id)| Some((id, tensor.2?)));
                        let (ids, bindings) = bound.unzip();
                        let parts = [candidate, graph]
                            .into_iter()
                            .chain(self.operations)
                            .chain(self.settings);
                        let _parts =
                            parts.chain(self.tensors.into_iter().map(|tensor| tensor.0)).collect();
                        return Ok(Box::new(Engine {
                            plan,
                            _parts,
                            ids,
                            bindings,
                            workspace_bytes,
                            library: library.clone(),
                        }));
                    }
                    // Heuristics also offer engines that turn out not to build.
                    Err(error) => refusal = error,
                }
            }
        }
        Err(refusal)
    }
}

impl Cudnn {
    fn candidates(&self, graph: &Owned, mode: c_int) -> Result<Vec<Owned>> {
        let heuristics = self.describe(
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Descriptor(graph)),
                (CUDNN_ATTR_ENGINEHEUR_MODE, Value::Enum(CUDNN_TYPE_HEUR_MODE, mode)),
            ],
        )?;
        // SAFETY: the results are descriptors, which cuDNN fills in place.
        let read = |into: &mut [Handle]| unsafe {
            self.read(
                &heuristics,
                CUDNN_ATTR_ENGINEHEUR_RESULTS,
                CUDNN_TYPE_BACKEND_DESCRIPTOR,
                into,
            )
        };
        let mut candidates = (0..read(&mut [])?)
            .map(|_| self.blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
            .collect::<Result<Vec<_>>>()?;
        let count = read(&mut candidates.iter().map(Owned::get).collect::<Vec<_>>())?;
        candidates.truncate(count);
        Ok(candidates)
    }

    /// The plan of a candidate and the size of its workspace, unless it fails the demands.
    fn try_engine(
        &self,
        handle: Handle,
        candidate: &Owned,
        demands: Demands,
    ) -> Result<Option<(Owned, usize)>> {
        let (engine, mut notes, mut workspace_bytes) =
            (self.blank(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?, [0; 32], [0i64]);
        // SAFETY: an engine is a descriptor, and a note is an enum.
        let count = unsafe {
            self.read(
                candidate,
                CUDNN_ATTR_ENGINECFG_ENGINE,
                CUDNN_TYPE_BACKEND_DESCRIPTOR,
                &mut [engine.get()],
            )?;
            self.read(
                &engine,
                CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                CUDNN_TYPE_NUMERICAL_NOTE,
                &mut notes,
            )?
        };
        let is_barred =
            |note| INACCURATE.contains(note) || (demands.exact_inputs && ROUNDING.contains(note));
        if notes.iter().take(count).any(is_barred) {
            return Ok(None);
        }
        let plan = self.describe(
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle(handle)),
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(candidate)),
            ],
        )?;
        // SAFETY: the size is an `i64`.
        unsafe {
            self.read(
                &plan,
                CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                CUDNN_TYPE_INT64,
                &mut workspace_bytes,
            )
        }?;
        Ok(Some((plan, workspace_bytes[0] as usize))
            .filter(|(_, bytes)| *bytes <= MOST_WORKSPACE_BYTES))
    }
}

struct Engine {
    plan: Owned,
    /// What the plan was made from.
    _parts: Vec<Owned>,
    ids: Vec<i64>,
    bindings: Vec<Binding>,
    workspace_bytes: usize,
    library: Cudnn,
}

impl Call for Engine {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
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
            let launched =
                filled.and_then(|()| api.cudnnBackendExecute(handle.get(), self.plan.get(), pack));
            launched.and(api.cudnnBackendDestroyDescriptor(pack))
        }
    }
}
