//! What cuBLASLt and hipBLASLt have in common: the same calls, under other names and with other
//! numbers.

use std::ffi::{c_int, c_void};
use std::ptr;

use parking_lot::Mutex;
use stream_executor_sdk::{DType, Result};

use super::{GemmCall, Matrix, Scalars};
use crate::ffi::{Handle, narrow};
use crate::{Context, Owned, vendor_api};

vendor_api! {
    /// The functions that describe, search for and launch a product.
    pub struct LtApi {
        fn create_product(product: *mut Handle, compute_type: c_int, scale_type: c_int);
        fn destroy_product(product: Handle);
        fn set_product(product: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn create_layout(layout: *mut Handle, dtype: c_int, rows: u64, columns: u64, leading: i64);
        fn destroy_layout(layout: Handle);
        fn set_layout(layout: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn create_preference(preference: *mut Handle);
        fn destroy_preference(preference: Handle);
        fn set_preference(preference: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn search(
            handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
            preference: Handle, wanted: c_int, choices: *mut c_void, count: *mut c_int,
        );
        fn multiply(
            handle: Handle, product: Handle, alpha: *const c_void, a: Handle, a_layout: Handle,
            b: Handle, b_layout: Handle, beta: *const c_void, c: Handle, c_layout: Handle,
            d: Handle, d_layout: Handle, algorithm: *const c_void,
            workspace: Handle, bytes: usize, stream: Handle,
        );
    }
}

/// One vendor's numbers for the attributes and values that both libraries have.
#[allow(missing_docs, reason = "the names are those of the vendors' constants")]
pub struct LtDialect {
    /// The library's name in messages.
    pub library: &'static str,
    pub datatype: fn(DType) -> Result<c_int>,
    pub op_n: c_int,
    pub op_t: c_int,
    pub transpose_a: c_int,
    pub transpose_b: c_int,
    pub epilogue: c_int,
    pub bias_pointer: c_int,
    pub batch_count: c_int,
    pub batch_stride: c_int,
    pub max_workspace_bytes: c_int,
}

/// A vendor's record of one kernel that its search found.
///
/// # Safety
/// The type has the layout of the vendor's heuristic result, which starts with the algorithm.
pub unsafe trait LtChoice: Copy + Default {
    /// The workspace that the kernel needs.
    fn workspace_bytes(&self) -> usize;
}

type Setter = unsafe fn(&LtApi, Handle, c_int, *const c_void, usize) -> Result<()>;

/// # Safety
/// `setter` is that of `object`, and `T` is the attribute's type.
unsafe fn set<T>(
    api: &LtApi,
    setter: Setter,
    object: &Owned,
    attribute: c_int,
    value: T,
) -> Result<()> {
    // SAFETY: `setter` is that of the live `object`, and `T` is the attribute's type. The library
    // copies the value before it returns.
    unsafe { setter(api, object.get(), attribute, ptr::from_ref(&value).cast(), size_of::<T>()) }
}

/// The descriptors of one product.
pub struct LtProduct {
    api: &'static LtApi,
    dialect: &'static LtDialect,
    /// The product's descriptor. It is locked because each launch stores the address of the bias in
    /// it.
    product: Mutex<Owned>,
    /// The descriptors of `a`, `b`, `c` and `out`.
    layouts: [Owned; 4],
    preference: Owned,
    scalars: Scalars,
}

impl LtProduct {
    /// Describes all of `call` but its epilogue. `compute_type` is the vendor's number.
    pub fn new(
        api: &'static LtApi,
        dialect: &'static LtDialect,
        context: Context,
        call: &GemmCall,
        compute_type: c_int,
    ) -> Result<Self> {
        let GemmCall { m, n, k, input, output, .. } = *call;
        let layout = |dtype: DType, matrix: &Matrix, [rows, columns]: [usize; 2]| -> Result<_> {
            let [rows, columns] = if matrix.transposed { [columns, rows] } else { [rows, columns] };
            // The API takes 64-bit sizes, but its kernels count in 32 bits, and some count a row in
            // bytes.
            for size in [rows, columns, matrix.leading.saturating_mul(dtype.size())] {
                narrow::<i32>(size, dialect.library)?;
            }
            let datatype = (dialect.datatype)(dtype)?;
            let leading = matrix.leading as i64;
            // SAFETY: the layout is destroyed only by its owner. The count of a batch has 32 bits,
            // and its stride 64.
            unsafe {
                let create =
                    |out| api.create_layout(out, datatype, rows as u64, columns as u64, leading);
                let layout = Owned::new(context, create, |layout| api.destroy_layout(layout))?;
                if call.batch > 1 {
                    let stride = matrix.batch_stride as i64;
                    set(api, LtApi::set_layout, &layout, dialect.batch_count, call.batch as i32)?;
                    set(api, LtApi::set_layout, &layout, dialect.batch_stride, stride)?;
                }
                Ok(layout)
            }
        };
        let layouts = [
            layout(input, &call.a, [m, k])?,
            layout(input, &call.b, [k, n])?,
            layout(output, &call.c, [m, n])?,
            layout(output, &call.out, [m, n])?,
        ];

        let scale_type = (dialect.datatype)(input.accumulator())?;
        let operation =
            |matrix: Matrix| if matrix.transposed { dialect.op_t } else { dialect.op_n };
        // SAFETY: each descriptor is destroyed only by its owner, and an operation has 32 bits.
        unsafe {
            let create = |out| api.create_product(out, compute_type, scale_type);
            let product = Owned::new(context, create, |product| api.destroy_product(product))?;
            set(api, LtApi::set_product, &product, dialect.transpose_a, operation(call.a))?;
            set(api, LtApi::set_product, &product, dialect.transpose_b, operation(call.b))?;
            if call.epilogue.bias {
                // The search looks only at how this address is aligned.
                set(api, LtApi::set_product, &product, dialect.bias_pointer, 16usize)?;
            }
            let create = |out| api.create_preference(out);
            let preference = Owned::new(context, create, |it| api.destroy_preference(it))?;
            let product = Mutex::new(product);
            Ok(Self { api, dialect, product, layouts, preference, scalars: call.scalars()? })
        }
    }

    /// Sets an attribute of the product that has 32 bits. The library refuses any other.
    pub fn set_attribute(&self, attribute: c_int, value: u32) -> Result<()> {
        // SAFETY: the setter is the product's, and checks the size of the value.
        unsafe { set(self.api, LtApi::set_product, &self.product.lock(), attribute, value) }
    }

    /// Sets the vendor's number for the epilogue.
    pub fn set_epilogue(&self, epilogue: u32) -> Result<()> {
        self.set_attribute(self.dialect.epilogue, epilogue)
    }

    /// Sets a preference of the search that has 32 bits. The library refuses any other.
    pub fn set_preference(&self, attribute: c_int, value: u32) -> Result<()> {
        // SAFETY: the setter is the preference's, and checks the size of the value.
        unsafe { set(self.api, LtApi::set_preference, &self.preference, attribute, value) }
    }

    /// Up to `wanted` kernels, in the order of the library's ranking.
    ///
    /// # Safety
    /// `handle` is the library's, for the current GPU, and `Choice` is this vendor's.
    pub unsafe fn search<Choice: LtChoice>(
        &self,
        handle: Handle,
        wanted: usize,
        max_workspace_bytes: usize,
    ) -> Result<Vec<Choice>> {
        let [a, b, c, d] = self.layouts.each_ref().map(Owned::get);
        let mut choices = vec![Choice::default(); wanted];
        let mut count = 0;
        let limit = max_workspace_bytes as u64;
        let attribute = self.dialect.max_workspace_bytes;
        // SAFETY: the handle is the library's, and the limit has 64 bits. There is room for
        // `wanted` choices of the vendor's layout.
        unsafe {
            set(self.api, LtApi::set_preference, &self.preference, attribute, limit)?;
            #[rustfmt::skip]
            self.api.search(
                handle, self.product.lock().get(), a, b, c, d, self.preference.get(),
                narrow(wanted, self.dialect.library)?, choices.as_mut_ptr().cast(), &mut count,
            )?;
        }
        choices.truncate(count.try_into().unwrap_or(0));
        Ok(choices)
    }

    /// Launches a kernel on `a`, `b`, `c`, `out` and `bias`.
    ///
    /// # Safety
    /// As for [`Call::enqueue`](crate::Call::enqueue). `handle` is the library's, and `choice` was
    /// found for this product.
    pub unsafe fn enqueue(
        &self,
        handle: Handle,
        choice: &impl LtChoice,
        stream: Handle,
        pointers: &[Handle],
        workspace: Handle,
    ) -> Result<()> {
        let product = self.product.lock();
        let [a, b, c, d] = self.layouts.each_ref().map(Owned::get);
        let alpha = self.scalars.alpha.as_ptr().cast();
        let beta = self.scalars.beta.as_ptr().cast();
        let bias = pointers[4];
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // product, for which `choice` was found. The scalars and the bias's address are read at
        // once.
        unsafe {
            if !bias.is_null() {
                set(self.api, LtApi::set_product, &product, self.dialect.bias_pointer, bias)?;
            }
            #[rustfmt::skip]
            return self.api.multiply(
                handle, product.get(), alpha, pointers[0], a, pointers[1], b,
                beta, pointers[2], c, pointers[3], d,
                ptr::from_ref(choice).cast(), workspace, choice.workspace_bytes(), stream,
            );
        }
    }
}
