//! Picks an engine for a graph. Some are compiled for it, so each is also kept on disk.

use std::ffi::c_int;
use std::fmt::Debug;

use stream_executor_gpu::ffi::Handle;
use stream_executor_gpu::{Call, Owned};
use stream_executor_sdk::{Error, Result, cache};

use super::Cudnn;
use super::api::*;
use super::descriptor::Value;
use super::graph::Graph;
use super::launch::Launcher;

/// The numerical notes that bar an engine, since each loses digits that the format promises, or
/// spreads a NaN past its windows.
const INACCURATE: &[c_int] = &[
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_NUMERICAL_NOTE_WINOGRAD,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13,
];
/// The numerical notes of an engine that rounds `f32` inputs, to TF32 or further.
const ROUNDING: &[c_int] =
    &[CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS];

const MAX_WORKSPACE_BYTES: usize = 1 << 30;

/// Which engines may be chosen.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requirements {
    /// Whether the inputs are `f32` that must not be rounded.
    pub exact_inputs: bool,
    /// Whether to take cuDNN's slow fallback engines. A fused graph is faster as two passes than on
    /// those.
    pub allows_fallbacks: bool,
    /// The engine's place among the accurate ones in cuDNN's ranking. 0 is the first that builds.
    pub variant: usize,
}

pub(super) struct Engine {
    pub plan: Owned,
    pub workspace_bytes: usize,
    pub is_reproducible: bool,
    /// The descriptors that the plan was made from, which have to outlive it.
    _parts: Vec<Owned>,
}

impl Graph<'_> {
    /// Builds the engine that meets the requirements. `problem` is all that the graph was made
    /// from.
    pub fn build(self, problem: &impl Debug, requirements: Requirements) -> Result<Box<dyn Call>> {
        let library = self.library;
        let cached = cache::Entry::new((&library.version, format!("{problem:?} {requirements:?}")));
        let engine = library.with_builder(|handle| {
            if let Some(engine) = cached.read().and_then(|saved| library.restore(handle, &saved)) {
                return Ok(engine);
            }
            let engine = library.search(handle, &self.operations, requirements)?;
            // Not every engine can be saved.
            if let Ok(saved) = library.save(&engine) {
                cached.write(&saved);
            }
            Ok(engine)
        })?;
        Ok(Box::new(Launcher::new(engine, self)))
    }
}

impl Cudnn {
    fn search(
        &self,
        handle: &Owned,
        operations: &[Owned],
        requirements: Requirements,
    ) -> Result<Engine> {
        let operations: Vec<_> = operations.iter().map(Owned::get).collect();
        let graph = self.describe(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Descriptors(&operations)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Handle(handle.get())),
            ],
        )?;
        let mut refusal = Error::Unsupported(
            "cuDNN has no engine for this graph, or none that is accurate enough".to_owned(),
        );
        let fallback = requirements.allows_fallbacks.then_some(CUDNN_HEUR_MODE_FALLBACK);
        let mut to_skip = requirements.variant;
        for mode in [CUDNN_HEUR_MODE_A].into_iter().chain(fallback) {
            let candidates = match self.candidates(&graph, mode) {
                Err(error @ Error::Unsupported(_)) => {
                    refusal = error;
                    continue;
                }
                listed => listed?,
            };
            for candidate in candidates {
                let notes = self.notes(&candidate)?;
                let is_barred = |note| {
                    INACCURATE.contains(note)
                        || (requirements.exact_inputs && ROUNDING.contains(note))
                };
                if notes.iter().any(is_barred) {
                    continue;
                }
                if to_skip > 0 {
                    to_skip -= 1;
                    continue;
                }
                let source =
                    (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(&candidate));
                let is_reproducible = !notes.contains(&CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
                match self.engine(handle, source, is_reproducible) {
                    Ok(engine) => return Ok(Engine { _parts: vec![candidate, graph], ..engine }),
                    // Heuristics also offer engines that turn out not to build.
                    Err(error) if requirements.variant == 0 => refusal = error,
                    Err(error) => return Err(Error::Unsupported(error.to_string())),
                }
            }
        }
        Err(refusal)
    }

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

    /// What cuDNN says of a candidate's arithmetic.
    fn notes(&self, candidate: &Owned) -> Result<Vec<c_int>> {
        let engine = self.blank(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
        let mut notes = vec![0; 32];
        // SAFETY: an engine is a descriptor, and a note is an enum.
        let count = unsafe {
            let into = &mut [engine.get()];
            self.read(candidate, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, into)?;
            self.read(
                &engine,
                CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                CUDNN_TYPE_NUMERICAL_NOTE,
                &mut notes,
            )?
        };
        notes.truncate(count);
        Ok(notes)
    }

    /// Builds the execution plan that the attribute `source` describes.
    fn engine(
        &self,
        handle: &Owned,
        source: (c_int, Value<'_>),
        is_reproducible: bool,
    ) -> Result<Engine> {
        let handle = (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle(handle.get()));
        let plan = self.describe(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &[handle, source])?;
        let mut bytes = [0i64];
        // SAFETY: the size is an `i64`.
        unsafe {
            self.read(&plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)
        }?;
        let workspace_bytes = bytes[0] as usize;
        if workspace_bytes > MAX_WORKSPACE_BYTES {
            let reason = format!("cuDNN's engine needs {workspace_bytes} bytes of workspace");
            return Err(Error::Unsupported(reason));
        }
        Ok(Engine { plan, workspace_bytes, is_reproducible, _parts: Vec::new() })
    }

    /// The engine as the disk cache keeps it: a byte that says whether it is reproducible, and then
    /// cuDNN's own form of it, with any code that cuDNN compiled.
    fn save(&self, engine: &Engine) -> Result<Vec<u8>> {
        // SAFETY: the attribute is text.
        let read = |into: &mut [u8]| unsafe {
            self.read(
                &engine.plan,
                CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION,
                CUDNN_TYPE_CHAR,
                into,
            )
        };
        let mut saved = vec![0; 1 + read(&mut [])?];
        saved[0] = engine.is_reproducible.into();
        read(&mut saved[1..]).map(|_| saved)
    }

    fn restore(&self, handle: &Owned, saved: &[u8]) -> Option<Engine> {
        let (&is_reproducible, text) = saved.split_first()?;
        let source = (CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, Value::Text(text));
        let restored = self.engine(handle, source, is_reproducible != 0);
        restored.inspect_err(|error| tracing::debug!("building a cached engine anew: {error}")).ok()
    }
}
