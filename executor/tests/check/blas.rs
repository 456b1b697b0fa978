//! A BLAS provider for host memory that knows only `f32`, with a flaw to choose.

use std::ffi::CStr;

use stream_executor_sdk::ops::{Gemm, Op};
use stream_executor_sdk::{
    DType, Descriptor, Error, Factory, Kind, Library, NativeStream, Operand, Plan, Plugin,
    Registrar, Result,
};

/// The provider `test` on the platform `cpu`.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    DropsLastTerm,
    Tf32,
    ScalesByZero,
    WritesPastTheEnd,
    OverwritesB,
}

impl Plugin for Flaw {
    const NAME: &'static CStr = c"test-blas";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.factory("cpu", &Kind::BLAS, "test", *self);
        Ok(())
    }
}

/// The flawless provider on the platform `lazy`.
pub struct OnLazy;

impl Plugin for OnLazy {
    const NAME: &'static CStr = c"test-blas";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.factory("lazy", &Kind::BLAS, "test", Flaw::None);
        Ok(())
    }
}

impl Factory for Flaw {
    fn open(&self, _: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(*self))
    }
}

impl Library for Flaw {
    fn plan(&self, descriptor: &Descriptor, _: &str) -> Result<Box<dyn Plan>> {
        match Op::parse(descriptor)? {
            Op::Gemm(gemm) if gemm.a.dtype == DType::F32 && gemm.activation.is_none() => {
                Ok(Box::new(Product(gemm, *self)))
            }
            _ => Err(Error::Unsupported("only plain `f32` products are served".to_owned())),
        }
    }
}

struct Product(Gemm, Flaw);

impl Plan for Product {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Self(gemm @ Gemm { m, n, k, .. }, flaw) = self;
        // The element at a row-major position.
        let element = |operand: &Operand, mut position: usize| {
            let mut pointer = arguments[operand.index].cast::<f32>();
            for (size, stride) in operand.axes().rev() {
                pointer = pointer.wrapping_add(position % size * stride);
                position /= size;
            }
            pointer
        };
        // SAFETY: the element is in the operand's view.
        let read = |operand: &Operand, position| unsafe { element(operand, position).read() };
        let factor = |operand, position| {
            let kept = if *flaw == Flaw::Tf32 { !0x1fff } else { !0 };
            let half = !kept >> 1;
            f64::from(f32::from_bits((read(operand, position).to_bits() + half) & kept))
        };

        for at in 0..gemm.out.len() {
            let (row, batch, column) = (at / n, at / (m * n), at % n);
            let terms = (0..k - usize::from(*flaw == Flaw::DropsLastTerm)).map(|i| {
                factor(&gemm.a, row * k + i) * factor(&gemm.b, (batch * k + i) * n + column)
            });
            let mut value = (gemm.alpha * terms.sum::<f64>()) as f32;
            value += gemm.c.as_ref().map_or(0.0, |c| gemm.beta as f32 * read(c, at));
            value += gemm.bias.as_ref().map_or(0.0, |bias| read(bias, column));
            if *flaw == Flaw::ScalesByZero {
                value += 0.0 * read(&gemm.out, at);
            }
            // SAFETY: the element is in the written view.
            unsafe { element(&gemm.out, at).write(value) };
        }
        let stray = match flaw {
            Flaw::WritesPastTheEnd => element(&gemm.out, gemm.out.len() - 1).wrapping_add(1),
            Flaw::OverwritesB => element(&gemm.b, 0),
            _ => return Ok(()),
        };
        // SAFETY: both are in host memory of the suite's, which has a guard behind each result.
        unsafe { stray.write(7.0) };
        Ok(())
    }
}
