//! The portable kernels: one source for both vendors, compiled for each problem at initialize.

mod generate;
mod map;
mod reduce;
mod source;

use std::collections::HashMap;
use std::ffi::c_uint;
use std::ptr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use source::Source;
use stream_executor_sdk::ffi::c_string;
use stream_executor_sdk::{Attribute, Descriptor, Error, Kind, Operand, Result, cache};

use crate::ffi::Handle;
use crate::pipeline::{Call, MOST_POINTERS, Pipeline, Tensor};
use crate::{Compiler, Context, Owned};

/// HIP counts a grid's threads in 32 bits, and far fewer blocks than that already fill any GPU.
const MOST_BLOCKS: usize = 1 << 20;

/// Locking it waits for whoever is compiling that module.
type ModuleSlot = Arc<Mutex<Weak<Owned>>>;

/// Compiles and loads kernels for one GPU.
pub(crate) struct Kernels {
    context: Context,
    compiler: Compiler,
    version: String,
    /// By source text. Many thunks have the same epilogue or the same copy.
    modules: Mutex<HashMap<String, ModuleSlot>>,
}

/// A plan under construction.
pub(crate) struct Planner<'a> {
    kernels: &'a Kernels,
    pub pipeline: Pipeline,
}

impl Kernels {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self {
            context,
            compiler: context.vendor.compiler(context.gpu())?,
            version: context.version(&Kind::KERNELS)?,
            modules: Mutex::default(),
        })
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { kernels: self, pipeline: Pipeline::default() }
    }

    fn module(&self, text: &str) -> Result<Arc<Owned>> {
        let mut modules = self.modules.lock();
        // Sweeping only when the table would grow keeps a long program's time linear.
        if modules.len() == modules.capacity() {
            modules.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0);
        }
        let slot = modules.entry(text.to_owned()).or_default().clone();
        drop(modules);
        let mut slot = slot.lock();
        if let Some(module) = slot.upgrade() {
            return Ok(module);
        }

        let (wave, prelude) = (self.context.gpu().wave, include_str!("prelude.cu"));
        let source = format!("#define SE_WAVE {wave}\n{prelude}#line 1\n{text}");
        let cached = cache::Entry::new((&self.version, self.compiler.options(), &source));
        let module = match cached.read().and_then(|image| self.load(image).ok()) {
            Some(module) => module,
            None => {
                tracing::trace!("compiling\n{text}");
                let image = self.compiler.compile(&source)?;
                cached.write(&image);
                self.load(image)?
            }
        };
        *slot = Arc::downgrade(&module);
        Ok(module)
    }

    fn load(&self, image: Vec<u8>) -> Result<Arc<Owned>> {
        let (api, start) = (self.context.runtime(), image.as_ptr().cast());
        // SAFETY: the image is the compiler's. The closure keeps it, since a runtime may go on
        // reading it while the module is loaded.
        let module = unsafe {
            let unload = move |module| {
                let _kept = &image;
                api.unload_module(module)
            };
            Owned::new(self.context, |out| api.load_module(out, start), unload)
        };
        module.map(Arc::new)
    }

    fn kernel(
        &self,
        text: &str,
        entry: &str,
        grid: [c_uint; 3],
        block: [c_uint; 3],
    ) -> Result<Box<dyn Call>> {
        let (module, mut function) = (self.module(text)?, ptr::null_mut());
        // SAFETY: the module is loaded on the current GPU.
        unsafe {
            self.context.runtime().get_function(
                &mut function,
                module.get(),
                c_string(entry).as_ptr(),
            )
        }?;
        Ok(Box::new(Kernel { module, function: function.expose_provenance(), grid, block }))
    }
}

impl Planner<'_> {
    fn launch(&mut self, source: &Source) -> Result<()> {
        if source.blocks == 0 {
            return Ok(());
        }
        let (grid, block) =
            ([source.blocks.min(MOST_BLOCKS) as c_uint, 1, 1], [source.threads as c_uint, 1, 1]);
        let kernel = self.kernels.kernel(&source.text(), &source.entry(), grid, block)?;
        self.pipeline.push(kernel, &source.tensors);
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
        let kernel = self.kernels.kernel(
            text("source")?,
            text("entry")?,
            extent("grid")?,
            extent("block")?,
        )?;
        let tensors: Vec<_> = descriptor.operands.iter().map(Tensor::from).collect();
        self.pipeline.push(kernel, &tensors);
        Ok(())
    }
}

/// A kernel whose parameters are all pointers.
struct Kernel {
    module: Arc<Owned>,
    function: usize,
    grid: [c_uint; 3],
    block: [c_uint; 3],
}

impl Call for Kernel {
    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], _: Handle) -> Result<()> {
        let mut arguments: [Handle; MOST_POINTERS] = [ptr::null_mut(); MOST_POINTERS];
        for (argument, pointer) in arguments.iter_mut().zip(pointers) {
            *argument = ptr::from_ref(pointer).cast_mut().cast();
        }
        let (function, [x, y, z], [i, j, k]) =
            (ptr::with_exposed_provenance_mut(self.function), self.grid, self.block);
        let (api, arguments) = (self.module.context().runtime(), arguments.as_mut_ptr());
        // SAFETY: the caller's promise. The runtime copies the arguments before it returns.
        unsafe { api.launch(function, x, y, z, i, j, k, 0, stream, arguments, ptr::null_mut()) }
    }
}
