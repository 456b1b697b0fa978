//! Compiles kernel source at run time, with hiprtc or NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::num::NonZeroUsize;
use std::{ptr, thread};

use stream_executor_sdk::ffi::c_string;
use stream_executor_sdk::{Error, Result};

use crate::ffi::{Handle, text_in};
use crate::vendor_api;

/// With more threads than this, compiles mostly wait for each other's locks, and each holds much
/// memory.
const MAX_THREADS: usize = 16;
/// Compilers recurse deeply, and expect the stack of a main thread.
const STACK_BYTES: usize = 8 << 20;
/// How much of a failed compile's log goes into the error.
const MAX_LOG_BYTES: usize = 4000;

vendor_api! {
    /// The functions that hiprtc and NVRTC share, each under its own names.
    pub struct CompilerApi {
        fn create(
            program: *mut Handle, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char,
        );
        fn destroy(program: *mut Handle);
        fn compile(program: Handle, option_count: c_int, options: *const *const c_char);
        fn log_size(program: Handle, size: *mut usize);
        fn log(program: Handle, log: *mut c_char);
        fn code_size(program: Handle, size: *mut usize);
        fn code(program: Handle, code: *mut c_char);
        fn status_text(status: c_int) -> *const c_char;
    }
}

impl CompilerApi {
    /// The vendor's words for a status.
    pub fn describe(&self, status: c_int) -> String {
        // SAFETY: the call takes any status, and gives a static string.
        unsafe { crate::ffi::text(self.status_text(status)) }
    }
}

/// A compiler with its options for one GPU.
pub struct Compiler {
    api: &'static CompilerApi,
    options: Vec<CString>,
    concurrency: usize,
}

/// A compiler's program object, destroyed when dropped.
struct Program {
    api: &'static CompilerApi,
    handle: Handle,
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created, and is destroyed once. A failure leaves nothing to be
        // done.
        _ = unsafe { self.api.destroy(&mut self.handle) };
    }
}

impl Compiler {
    /// A compiler with these command-line `options`, which name the target.
    pub fn new(api: &'static CompilerApi, options: &[&str]) -> Self {
        Self {
            api,
            options: options.iter().chain(&["-std=c++17"]).map(|option| c_string(option)).collect(),
            concurrency: 1,
        }
    }

    /// Marks a compiler that can work on several programs at once. hiprtc cannot.
    #[must_use]
    pub fn concurrent(self) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self { concurrency: cores.min(MAX_THREADS), ..self }
    }

    /// How many programs it is worth compiling at once.
    pub(crate) fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// The image of each of `sources`.
    pub(crate) fn compile_all(&self, sources: &[String]) -> Vec<Result<Vec<u8>>> {
        let compile_at_once = |sources: &[String]| {
            thread::scope(|scope| {
                let spawn = |source| {
                    let thread = thread::Builder::new().name("se-compiler".to_owned());
                    let compile = move || Error::catch(|| self.compile(source));
                    thread.stack_size(STACK_BYTES).spawn_scoped(scope, compile)
                };
                let threads: Vec<_> = sources.iter().map(|source| spawn(source)).collect();
                // A source for which no thread could be started is compiled on this thread.
                let images = threads.into_iter().zip(sources).map(|(thread, source)| {
                    let image = thread.ok().and_then(|thread| thread.join().ok());
                    image.unwrap_or_else(|| self.compile(source))
                });
                images.collect::<Vec<_>>()
            })
        };
        sources.chunks(self.concurrency).flat_map(compile_at_once).collect()
    }

    /// The command-line options of each compile.
    pub(crate) fn options(&self) -> &[CString] {
        &self.options
    }

    /// Compiles `source` to the image of a module.
    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let api = self.api;
        let source = c_string(source);
        let mut handle = ptr::null_mut();
        let options: Vec<_> = self.options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the strings outlive the calls, and each buffer has the size that was asked for.
        unsafe {
            api.create(
                &mut handle,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            )?;
            let _program = Program { api, handle };
            type Get<T> = unsafe fn(&CompilerApi, Handle, *mut T) -> Result<()>;
            let read = |size_of: Get<usize>, get: Get<c_char>| -> Result<Vec<u8>> {
                let mut size = 0;
                size_of(api, handle, &mut size)?;
                // Not every size counts the NUL that ends a text.
                let mut bytes = vec![0u8; size + 1];
                get(api, handle, bytes.as_mut_ptr().cast()).map(|()| bytes)
            };
            let mut compiled = api.compile(handle, options.len() as c_int, options.as_ptr());
            if let Err(Error::Vendor { message, .. }) = &mut compiled {
                let log = read(CompilerApi::log_size, CompilerApi::log)
                    .map(|log| text_in(&log))
                    .unwrap_or_default();
                *message += &format!(
                    ", with {:?}\n{}",
                    self.options,
                    &log[..log.floor_char_boundary(MAX_LOG_BYTES)]
                );
            }
            compiled.and_then(|()| read(CompilerApi::code_size, CompilerApi::code))
        }
    }
}
