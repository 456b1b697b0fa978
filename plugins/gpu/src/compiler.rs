//! Compiles kernel source at run time, with hiprtc or NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use stream_executor_sdk::ffi::c_string;
use stream_executor_sdk::{Error, Result};

use crate::ffi::{Handle, text_in};
use crate::vendor_api;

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
        // SAFETY: it takes any status, and gives a static string.
        unsafe { crate::ffi::text(self.status_text(status)) }
    }
}

/// A compiler with its options for one GPU.
pub struct Compiler {
    api: &'static CompilerApi,
    options: Vec<CString>,
}

struct Program(&'static CompilerApi, Handle);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: it was created, and is destroyed once. A failure leaves nothing to be done.
        _ = unsafe { self.0.destroy(&mut self.1) };
    }
}

impl Compiler {
    /// `options` name the target.
    pub fn new(api: &'static CompilerApi, options: &[&str]) -> Self {
        Self {
            api,
            options: options.iter().chain(&["-std=c++17"]).map(|option| c_string(option)).collect(),
        }
    }

    /// What it is told besides the source.
    pub(crate) fn options(&self) -> &[CString] {
        &self.options
    }

    /// The image of a module.
    pub(crate) fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let (api, source, mut handle) = (self.api, c_string(source), ptr::null_mut());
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
            let _program = Program(api, handle);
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
                    &log[..log.floor_char_boundary(4000)]
                );
            }
            compiled.and_then(|()| read(CompilerApi::code_size, CompilerApi::code))
        }
    }
}
