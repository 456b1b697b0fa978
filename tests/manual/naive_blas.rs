//! The BLAS of the manual's plugin: plain products of two `f32` matrices.

use stream_executor_sdk::ops::{Gemm, Op};
use stream_executor_sdk::{DType, Descriptor, Error, Factory, Library, NativeStream, Plan, Result};

pub struct MyFactory;

impl Factory for MyFactory {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self))
    }
}

impl Library for MyFactory {
    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        match Op::parse(descriptor)? {
            Op::Gemm(op) if is_plain(&op) => Ok(Box::new(Product(op))),
            _ => Err(Error::Unsupported("it is no plain product of `f32`".to_owned())),
        }
    }
}

fn is_plain(op: &Gemm) -> bool {
    let has_epilogue = op.c.is_some() || op.bias.is_some() || op.activation.is_some();
    op.a.dtype == DType::F32 && op.out.rank() == 2 && !has_epilogue
}

struct Product(Gemm);

impl Plan for Product {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Gemm { a, b, out, m, n, k, alpha, .. } = &self.0;
        let [a, b, out] = [a, b, out].map(|operand| {
            move |row: usize, column: usize| {
                let offset = row * operand.strides[0] + column * operand.strides[1];
                arguments[operand.index].cast::<f32>().wrapping_add(offset)
            }
        });
        for row in 0..*m {
            for column in 0..*n {
                // SAFETY: the host passes views that fit the descriptor.
                unsafe {
                    let terms = (0..*k)
                        .map(|depth| f64::from(*a(row, depth)) * f64::from(*b(depth, column)));
                    *out(row, column) = (alpha * terms.sum::<f64>()) as f32;
                }
            }
        }
        Ok(())
    }
}
