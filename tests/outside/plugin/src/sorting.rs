//! The kind `sorting`. Its op `sort` writes the `i32` vector `x` to `out`, in order.

use std::slice;

use stream_executor_sdk::{
    Access, Attribute, DType, Descriptor, Error, Factory, Layout, Library, NativeStream, Plan,
    Result,
};

pub struct Sorting;

impl Factory for Sorting {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self))
    }
}

impl Library for Sorting {
    // The executor checks the fields of its own ops only. What `execute` relies on is checked here.
    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        let unsupported = || {
            let served = "sort(x: i32[N], out: i32[N], descending?), both dense";
            Error::Unsupported(format!("abacus has only {served}, not {descriptor}"))
        };
        let ("sort", 2, Some(x), Some(out)) = (
            descriptor.op.as_str(),
            descriptor.operands.len(),
            descriptor.operand("x"),
            descriptor.operand("out"),
        ) else {
            return Err(unsupported());
        };
        let is_vector =
            |it: &Layout| it.dtype == DType::I32 && it.shape == [x.len()] && it.is_dense();
        if !is_vector(x) || !is_vector(out) || out.access != Access::Write {
            return Err(unsupported());
        }
        let descending = match &descriptor.attributes[..] {
            [] => false,
            [(name, Attribute::Integer(value))] if name == "descending" => *value != 0,
            _ => return Err(unsupported()),
        };
        Ok(Box::new(Sort { x: x.index, out: out.index, len: x.len(), descending }))
    }
}

struct Sort {
    /// The places of the two operands among a launch's arguments.
    x: usize,
    out: usize,
    len: usize,
    descending: bool,
}

impl Plan for Sort {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let (x, out) = (arguments[self.x].cast::<i32>(), arguments[self.out].cast::<i32>());
        // SAFETY: both are `len` dense elements, and only this launch uses `out`. They may be the
        // same, which `copy_from` allows.
        let out = unsafe {
            out.copy_from(x, self.len);
            slice::from_raw_parts_mut(out, self.len)
        };
        // Unlike the stable sort, this one does not allocate.
        out.sort_unstable();
        if self.descending {
            out.reverse();
        }
        Ok(())
    }
}
