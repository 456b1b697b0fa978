//! The portable kernels: one source for both vendors, compiled for each problem at initialize.

mod attention;
mod chain;
mod depthwise;
mod generate;
mod indexing;
mod loader;
mod map;
mod matvec;
mod prelude;
mod quantized;
mod reduce;
mod rows;
mod sample;
mod scan;
mod sort;
mod source;
mod split_attention;
mod tiled;

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;

pub(crate) use depthwise::DepthwiseTiling;
use loader::{Function, Loaded, Loader};
pub(crate) use map::{Consumer, Neighbours};
pub(crate) use matvec::{Matvec, Tail, TailOp};
pub(crate) use source::Source;
pub(crate) use split_attention::KeySplit;
use stream_executor_sdk::{Attribute, Descriptor, Error, Operand, Result};
pub(crate) use tiled::{AttentionTiling, ProductTiling, Products, Unit};

use crate::ffi::Handle;
use crate::pipeline::{Call, MAX_POINTERS, Pipeline, Tensor};
use crate::{Context, Gpu, Launch};

/// HIP counts a grid's threads in 32 bits, and far fewer blocks than that already fill any GPU.
const MAX_BLOCKS: usize = 1 << 20;
/// The most pointers and sizes that one kernel takes.
const MAX_ARGUMENTS: usize = 64;

/// The portable kernels of one GPU.
pub(crate) struct Kernels {
    loader: Arc<Loader>,
}

/// A plan under construction.
pub(crate) struct Planner<'a> {
    kernels: &'a Kernels,
    pub pipeline: Pipeline,
    /// While this is there, it takes each kernel in place of the pipeline.
    collected: Option<Vec<Source>>,
}

impl Kernels {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { loader: Loader::of(context)? })
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { kernels: self, pipeline: Pipeline::default(), collected: None }
    }
}

impl Planner<'_> {
    pub fn gpu(&self) -> &'static Gpu {
        self.kernels.loader.context.gpu()
    }

    fn launch(&mut self, mut source: Source) -> Result<()> {
        if source.blocks == 0 {
            return Ok(());
        }
        if let Some(collected) = &mut self.collected {
            collected.push(source);
            return Ok(());
        }
        for tensor in source.tensors() {
            prelude::require_type(tensor.dtype)?;
        }
        if !self.gpu().overlaps_launches {
            source.clear_prefetches();
        }
        let sizes = source.size_arguments();
        if source.tensors().count() > MAX_POINTERS || sizes.len() > MAX_ARGUMENTS - MAX_POINTERS {
            return Err(Error::Unsupported("the kernel would take too many arguments".to_owned()));
        }
        let loader = self.kernels.loader.clone();
        let kernel = Kernel {
            code: Code::Portable(loader.request(&source)),
            loader,
            grid: [source.blocks.min(MAX_BLOCKS) as c_uint, 1, 1],
            block: [source.threads as c_uint, 1, 1],
            sizes,
        };
        self.pipeline.push(Box::new(kernel), source.tensors());
        Ok(())
    }

    /// The portable kernels that `plan` would launch. It must add no other call.
    pub fn collect(&mut self, plan: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<Source>> {
        self.collected = Some(Vec::new());
        let outcome = plan(self);
        let sources = self.collected.take();
        outcome.map(|()| sources.unwrap_or_default())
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

    /// Adds the launch of a host's own kernel, for whose soundness the host has vouched.
    pub fn source_kernel(&mut self, descriptor: &Descriptor) -> Result<()> {
        let text = |name| match descriptor.attribute(name) {
            Some(Attribute::Text(text)) => Ok(text),
            _ => Err(Error::Unsupported(format!("a kernel needs its `{name}`"))),
        };
        let extent = |name| {
            let size = |size: i64| c_uint::try_from(size).ok().filter(|&size| size > 0);
            if let Some(Attribute::Integers(sizes)) = descriptor.attribute(name)
                && let [x, y, z] = sizes[..]
                && let [Some(x), Some(y), Some(z)] = [x, y, z].map(size)
            {
                return Ok([x, y, z]);
            }
            Err(Error::Unsupported(format!(
                "a kernel's `{name}` is three sizes from 1 to 2^32 - 1"
            )))
        };
        let loader = self.kernels.loader.clone();
        let kernel = Box::new(Kernel {
            grid: extent("grid")?,
            block: extent("block")?,
            sizes: Vec::new(),
            code: Code::Source(loader.load_source_kernel(text("source")?, text("entry")?)?),
            loader,
        });
        let tensors: Vec<_> = descriptor.operands.iter().map(Tensor::from).collect();
        self.pipeline.push(kernel, &tensors);
        Ok(())
    }
}

enum Code {
    /// A portable kernel, which is compiled at its first launch. That launch is a warm-up.
    Portable(Arc<Function>),
    /// A host's own kernel, which was compiled when it was planned.
    Source(Loaded),
}

/// A kernel whose parameters are pointers, and then sizes.
struct Kernel {
    code: Code,
    loader: Arc<Loader>,
    grid: [c_uint; 3],
    block: [c_uint; 3],
    /// A kernel with 32-bit indices reads the first half of each, which holds the low bits.
    sizes: Vec<u64>,
}

impl Call for Kernel {
    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], _: Handle) -> Result<()> {
        let loaded = match &self.code {
            Code::Portable(function) => self.loader.load(function)?,
            Code::Source(loaded) => loaded,
        };
        let mut arguments: [Handle; MAX_ARGUMENTS] = [ptr::null_mut(); MAX_ARGUMENTS];
        let pointers = pointers.iter().map(|pointer| ptr::from_ref(pointer).cast_mut().cast());
        let sizes = self.sizes.iter().map(|size| ptr::from_ref(size).cast_mut().cast());
        for (argument, address) in arguments.iter_mut().zip(pointers.chain(sizes)) {
            *argument = address;
        }
        let function = loaded.handle();
        let shared_bytes = loaded.launch_shared_bytes as c_uint;
        let arguments = arguments.as_mut_ptr();
        let context = self.loader.context;
        if context.gpu().overlaps_launches && matches!(self.code, Code::Portable(_)) {
            let Self { grid, block, .. } = *self;
            let launch = Launch { function, grid, block, shared_bytes, stream, arguments };
            // SAFETY: as below, and every portable kernel waits for the one before it.
            return unsafe { context.runtime.launch_early(launch) };
        }
        let [grid_x, grid_y, grid_z] = self.grid;
        let [block_x, block_y, block_z] = self.block;
        let api = context.api();
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the kernel,
        // as the sizes do. The runtime copies the arguments before it returns.
        unsafe {
            api.launch(
                function,
                grid_x,
                grid_y,
                grid_z,
                block_x,
                block_y,
                block_z,
                shared_bytes,
                stream,
                arguments,
                ptr::null_mut(),
            )
        }
    }
}
