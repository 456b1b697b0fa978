//! The portable kernels: one source for both vendors, compiled for each problem at initialize.

mod generate;
mod loader;
mod map;
mod prelude;
mod reduce;
mod source;
mod tiled;

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;

use loader::{Function, Loaded, Loader};
use source::Source;
use stream_executor_sdk::{Attribute, Descriptor, Error, Operand, Result};
pub(crate) use tiled::{AttentionTiling, Problem, ProductTiling, Unit};

use crate::ffi::Handle;
use crate::pipeline::{Call, MOST_POINTERS, Pipeline, Tensor};
use crate::{Context, Gpu};

/// HIP counts a grid's threads in 32 bits, and far fewer blocks than that already fill any GPU.
const MAX_BLOCKS: usize = 1 << 20;

/// The portable kernels of one GPU.
pub(crate) struct Kernels(Arc<Loader>);

/// A plan under construction.
pub(crate) struct Planner<'a> {
    kernels: &'a Kernels,
    pub pipeline: Pipeline,
}

impl Kernels {
    pub fn new(context: Context) -> Result<Self> {
        Loader::of(context).map(Self)
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { kernels: self, pipeline: Pipeline::default() }
    }
}

impl Planner<'_> {
    pub fn gpu(&self) -> &'static Gpu {
        self.kernels.0.context.gpu()
    }

    fn launch(&mut self, source: &Source) -> Result<()> {
        if source.blocks == 0 {
            return Ok(());
        }
        for tensor in &source.tensors {
            prelude::require_type(tensor.dtype)?;
        }
        let loader = self.kernels.0.clone();
        let kernel = Kernel {
            code: Code::Portable(loader.request(source)),
            loader,
            grid: [source.blocks.min(MAX_BLOCKS) as c_uint, 1, 1],
            block: [source.threads as c_uint, 1, 1],
        };
        self.pipeline.push(Box::new(kernel), &source.tensors);
        Ok(())
    }

    /// The scratch tensor that `make` computes from `operand`: once, if that is a constant.
    pub fn derived(
        &mut self,
        operand: &Operand,
        make: impl FnOnce(&mut Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if !operand.constant {
            return make(self);
        }
        let mut packer = self.kernels.planner();
        let form = make(&mut packer)?;
        Ok(self.pipeline.packed(operand, packer.pipeline, &form))
    }

    /// A host's own kernel, for whose soundness the host has vouched.
    pub fn source_kernel(&mut self, descriptor: &Descriptor) -> Result<()> {
        let text = |name| match descriptor.attribute(name) {
            Some(Attribute::Text(text)) => Ok(text),
            _ => Err(Error::Unsupported(format!("a kernel needs its `{name}`"))),
        };
        let extent = |name| {
            let sizes = match descriptor.attribute(name) {
                Some(Attribute::Integers(sizes)) => sizes
                    .iter()
                    .map(|&size| size.try_into().ok().filter(|&size| size > 0))
                    .collect(),
                _ => None,
            };
            let wrong = || {
                Error::Unsupported(format!("a kernel's `{name}` is three sizes from 1 to 2^32 - 1"))
            };
            sizes.and_then(|sizes: Vec<c_uint>| sizes.try_into().ok()).ok_or_else(wrong)
        };
        let loader = self.kernels.0.clone();
        let kernel = Box::new(Kernel {
            grid: extent("grid")?,
            block: extent("block")?,
            code: Code::Hosts(loader.load_hosts_kernel(text("source")?, text("entry")?)?),
            loader,
        });
        let tensors: Vec<_> = descriptor.operands.iter().map(Tensor::from).collect();
        self.pipeline.push(kernel, &tensors);
        Ok(())
    }
}

enum Code {
    /// It is compiled at its first launch, which is a warm-up.
    Portable(Arc<Function>),
    Hosts(Loaded),
}

/// A kernel whose parameters are all pointers.
struct Kernel {
    code: Code,
    loader: Arc<Loader>,
    grid: [c_uint; 3],
    block: [c_uint; 3],
}

impl Call for Kernel {
    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], _: Handle) -> Result<()> {
        let loaded = match &self.code {
            Code::Portable(function) => self.loader.load(function)?,
            Code::Hosts(loaded) => loaded,
        };
        let mut arguments: [Handle; MOST_POINTERS] = [ptr::null_mut(); MOST_POINTERS];
        for (argument, pointer) in arguments.iter_mut().zip(pointers) {
            *argument = ptr::from_ref(pointer).cast_mut().cast();
        }
        let [x, y, z] = self.grid;
        let [i, j, k] = self.block;
        let shared_bytes = loaded.launch_shared_bytes as c_uint;
        let arguments = arguments.as_mut_ptr();
        let api = self.loader.context.api();
        // SAFETY: the caller's promise. The runtime copies the arguments before it returns.
        unsafe {
            api.launch(
                loaded.handle(),
                x,
                y,
                z,
                i,
                j,
                k,
                shared_bytes,
                stream,
                arguments,
                ptr::null_mut(),
            )
        }
    }
}
