//! Compiles and loads the portable kernels of one GPU, many at a time.
//!
//! Starting a compile costs far more than one small kernel does, and hiprtc runs only one at a
//! time. So asking for a kernel only notes it. The first launch of any kernel, which is its plan's
//! warm-up, compiles all that have been noted, in as few programs as keep the compiler busy.
//!
//! On disk, a program's code is one entry of the cache, and each of its kernels has an entry that
//! names the program. So a later start finds a kernel whatever others it is asked for with.

use std::collections::HashMap;
use std::hash::Hash;
use std::ptr;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use parking_lot::Mutex;
use stream_executor_sdk::ffi::c_string;
use stream_executor_sdk::{Error, Kind, Result, cache};
use xxhash_rust::xxh3::xxh3_128;

use super::{Source, tiled};
use crate::ffi::Handle;
use crate::{Compiler, Context, Owned};

/// Keeps a program's code small enough for an entry of the disk cache.
const MAX_KERNELS_IN_PROGRAM: usize = 48;

/// A portable kernel that some plan has asked for.
pub(super) struct Function {
    entry: String,
    text: String,
    is_tiled: bool,
    shared_bytes: usize,
    loaded: OnceLock<Loaded>,
}

/// A kernel on the GPU.
pub(super) struct Loaded {
    _module: Arc<Owned>,
    function: usize,
    /// The shared memory that each launch asks for.
    pub launch_shared_bytes: usize,
}

impl Loaded {
    pub fn handle(&self) -> Handle {
        ptr::with_exposed_provenance_mut(self.function)
    }
}

/// The hash of a program's source.
type ProgramId = [u8; 16];

/// A map whose entries last only as long as someone else holds their values.
struct WeakMap<K, V>(HashMap<K, Weak<V>>);

impl<K: Hash + Eq, V> WeakMap<K, V> {
    fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.get(key)?.upgrade()
    }

    fn insert(&mut self, key: K, value: V) -> Arc<V> {
        // Sweeping only when the table would grow keeps a long program's time linear.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
        }
        let value = Arc::new(value);
        self.0.insert(key, Arc::downgrade(&value));
        value
    }
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

#[derive(Default)]
struct Requests {
    /// The kernels in use, by entry name. Many thunks share one, such as the same epilogue or copy.
    functions: WeakMap<String, Function>,
    /// The kernels that have been requested since the last compile.
    pending: Vec<Weak<Function>>,
}

pub(super) struct Loader {
    pub context: Context,
    compiler: Compiler,
    prelude: String,
    /// What the portable kernels have after the prelude, and what the tiled ones have after that.
    common_header: String,
    tiled_header: String,
    /// The hash of all that a kernel's code depends on, beside its own text.
    environment: u128,
    requests: Mutex<Requests>,
    /// The loaded programs. The lock is held during a compile, so other threads wait for its
    /// kernels.
    modules: Mutex<WeakMap<ProgramId, Owned>>,
}

impl Loader {
    /// The loader of a GPU. All the GPU's libraries share it, and so compile together.
    pub fn of(context: Context) -> Result<Arc<Self>> {
        static LOADERS: LazyLock<Mutex<WeakMap<usize, Loader>>> = LazyLock::new(Mutex::default);
        let gpu = ptr::from_ref(context.gpu()).addr();
        let mut loaders = LOADERS.lock();
        match loaders.get(&gpu) {
            Some(loader) => Ok(loader),
            None => Ok(loaders.insert(gpu, Self::new(context)?)),
        }
    }

    fn new(context: Context) -> Result<Self> {
        let gpu = context.gpu();
        let compiler = context.runtime.compiler(gpu)?;
        let prelude = format!("#define SE_WAVE {}\n{}", gpu.wave, include_str!("prelude.cu"));
        let overlaps = u8::from(gpu.overlaps_launches);
        let common_header =
            format!("#define SE_OVERLAPS_LAUNCHES {overlaps}\n{}", include_str!("common.cu"));
        let tiled_header = tiled::header(gpu);
        let version = context.version(&Kind::KERNELS)?;
        let environment =
            format!("{version}\n{:?}\n{prelude}{common_header}{tiled_header}", compiler.options());
        Ok(Self {
            context,
            compiler,
            prelude,
            common_header,
            tiled_header,
            environment: xxh3_128(environment.as_bytes()),
            requests: Mutex::default(),
            modules: Mutex::default(),
        })
    }

    /// Notes a kernel for the next compile.
    pub fn request(&self, source: &Source) -> Arc<Function> {
        let entry = source.entry();
        let mut requests = self.requests.lock();
        if let Some(function) = requests.functions.get(&entry) {
            return function;
        }
        let function = Function {
            text: source.text(&entry),
            entry: entry.clone(),
            is_tiled: source.is_tiled,
            shared_bytes: source.shared_bytes(),
            loaded: OnceLock::new(),
        };
        let function = requests.functions.insert(entry, function);
        requests.pending.push(Arc::downgrade(&function));
        function
    }

    /// The kernel on the GPU, which is current. Only the first call for a kernel does any work.
    pub fn load<'a>(&self, function: &'a Arc<Function>) -> Result<&'a Loaded> {
        if let Some(loaded) = function.loaded.get() {
            return Ok(loaded);
        }
        let mut modules = self.modules.lock();
        let pending = std::mem::take(&mut self.requests.lock().pending);
        let pending: Vec<_> = pending.iter().filter_map(Weak::upgrade).collect();
        if let Err(error) = self.load_all(&mut modules, &pending) {
            let was_alone = pending.len() == 1 && Arc::ptr_eq(&pending[0], function);
            if was_alone {
                return Err(error);
            }
            tracing::warn!("compiling kernels one by one, since they failed together: {error}");
        }
        // A kernel whose program failed, now or earlier, gets one of its own.
        self.load_all(&mut modules, std::slice::from_ref(function))?;
        let absent = || Error::Failed(format!("{} was compiled but not loaded", function.entry));
        function.loaded.get().ok_or_else(absent)
    }

    fn load_all(
        &self,
        modules: &mut WeakMap<ProgramId, Owned>,
        functions: &[Arc<Function>],
    ) -> Result<()> {
        let mut missing: Vec<&Function> = Vec::new();
        for function in functions {
            if function.loaded.get().is_none() && self.load_from_disk(modules, function).is_none() {
                missing.push(function);
            }
        }
        // The order of the requests depends on the host's threads, and the programs should not.
        missing.sort_by_key(|function| &function.entry);
        let count = missing.len().div_ceil(MAX_KERNELS_IN_PROGRAM);
        let count = count.max(self.compiler.concurrency()).min(missing.len());
        let programs: Vec<Vec<&Function>> = (0..count)
            .map(|first| missing[first..].iter().step_by(count).copied().collect())
            .collect();
        let sources: Vec<_> = programs.iter().map(|functions| self.source_of(functions)).collect();
        let images = self.compiler.compile_all(&sources);

        let mut outcome = Ok(());
        for ((functions, source), image) in programs.iter().zip(&sources).zip(images) {
            let loaded =
                image.and_then(|image| self.load_compiled(modules, functions, source, image));
            outcome = outcome.and(loaded);
        }
        outcome
    }

    fn source_of(&self, functions: &[&Function]) -> String {
        let mut source = self.prelude.clone() + &self.common_header;
        if functions.iter().any(|function| function.is_tiled) {
            source += &self.tiled_header;
        }
        for function in functions {
            tracing::trace!("compiling\n{}", function.text);
            source += &function.text;
        }
        source
    }

    fn load_compiled(
        &self,
        modules: &mut WeakMap<ProgramId, Owned>,
        functions: &[&Function],
        source: &str,
        image: Vec<u8>,
    ) -> Result<()> {
        let id = xxh3_128(source.as_bytes()).to_le_bytes();
        self.cached(id).write(&image);
        let module = modules.insert(id, self.load_module(image)?);
        for function in functions {
            self.cached(&function.entry).write(&id);
            self.bind(function, &module)?;
        }
        Ok(())
    }

    fn load_from_disk(
        &self,
        modules: &mut WeakMap<ProgramId, Owned>,
        function: &Function,
    ) -> Option<()> {
        let id: ProgramId = self.cached(&function.entry).read()?.try_into().ok()?;
        let module = match modules.get(&id) {
            Some(module) => module,
            None => modules.insert(id, self.load_module(self.cached(id).read()?).ok()?),
        };
        self.bind(function, &module).ok()
    }

    fn bind(&self, function: &Function, module: &Arc<Owned>) -> Result<()> {
        let loaded = self.find(module.clone(), &function.entry, function.shared_bytes)?;
        function.loaded.get_or_init(|| loaded);
        Ok(())
    }

    /// Compiles and loads a host's own kernel at once, in a program of its own.
    pub fn load_source_kernel(&self, text: &str, entry: &str) -> Result<Loaded> {
        let source = format!("{}#line 1\n{text}", self.prelude);
        let cached = self.cached(&source);
        let module = match cached.read().and_then(|image| self.load_module(image).ok()) {
            Some(module) => module,
            None => {
                let image = self.compiler.compile(&source)?;
                cached.write(&image);
                self.load_module(image)?
            }
        };
        self.find(Arc::new(module), entry, 0)
    }

    fn cached(&self, key: impl Hash) -> cache::Entry {
        cache::Entry::new((self.environment, key))
    }

    fn load_module(&self, image: Vec<u8>) -> Result<Owned> {
        let api = self.context.api();
        let start = image.as_ptr().cast();
        // SAFETY: the image is the compiler's. The closure keeps it, since a runtime may go on
        // reading it while the module is loaded.
        unsafe {
            let unload = move |module| {
                let _kept = &image;
                api.unload_module(module)
            };
            Owned::new(self.context, |out| api.load_module(out, start), unload)
        }
    }

    fn find(&self, module: Arc<Owned>, entry: &str, shared_bytes: usize) -> Result<Loaded> {
        let mut function = ptr::null_mut();
        let name = c_string(entry);
        // SAFETY: the module is loaded on the current GPU.
        unsafe { self.context.api().get_function(&mut function, module.get(), name.as_ptr()) }?;
        let launch_shared_bytes = match shared_bytes {
            0 => 0,
            // SAFETY: the function has just been found in that module.
            bytes => unsafe { self.context.runtime.reserve_shared_memory(function, bytes) }?,
        };
        Ok(Loaded { _module: module, function: function.expose_provenance(), launch_shared_bytes })
    }
}
