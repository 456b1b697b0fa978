//! A plan for each op.
//!
//! Every `execute` here relies on the same facts: the host has checked the descriptor, and passes
//! pointers to views that fit it and a workspace of the size asked for. Tasks write different
//! elements, and each reads an element that may be in place before it writes it.

mod attention;
mod conv;
mod fft;
mod gemm;
mod indexing;
mod map;
mod reduce;
mod rows;
mod window;
mod winograd;

use stream_executor_sdk::ops::{Op, SOURCE_KERNEL};
use stream_executor_sdk::{Algorithm, DType, Descriptor, Error, Factory, Library, Plan, Result};

use crate::machine::Machine;

/// The one library, which serves every kind.
pub(crate) struct Ops;

impl Factory for Ops {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self))
    }
}

/// Calls a planner with the type that arithmetic on `dtype` is done in.
macro_rules! typed {
    (real $dtype:expr, $module:ident::$plan:ident $arguments:tt) => {
        match $dtype.real() {
            DType::F64 => $module::$plan::<f64> $arguments,
            _ => $module::$plan::<f32> $arguments,
        }
    };
    ($dtype:expr, $module:ident::$plan:ident $arguments:tt) => {
        match $dtype.is_integer() {
            true => $module::$plan::<i64> $arguments,
            false => typed!(real $dtype, $module::$plan $arguments),
        }
    };
}

// After the macro, which the tests use too.
#[cfg(test)]
mod tests;

impl Library for Ops {
    fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<Algorithm>> {
        Ok(vec![winograd::algorithm(Machine::get()?.isa, descriptor).into()])
    }

    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        if descriptor.op == SOURCE_KERNEL {
            let reason = "the CPU compiles no kernel source; use a `map` or a host callback there";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        let machine = Machine::get()?;
        Ok(match Op::parse(descriptor)? {
            Op::Gemm(op) => typed!(real op.a.dtype, gemm::plan(machine, &op))?,
            Op::Conv(op) if window::is_depthwise(&op) => {
                typed!(real op.x.dtype, window::depthwise(machine, &op))
            }
            Op::Conv(op) if let Some(size) = winograd::tile_size(machine.isa, &op) => {
                typed!(real op.x.dtype, winograd::plan(machine, &op, size))
            }
            Op::Conv(op) => typed!(real op.x.dtype, conv::plan(machine, &op))?,
            Op::Pool(op) => typed!(real op.x.dtype, window::pool(machine, op)),
            Op::Norm(op) => typed!(real op.x.dtype, rows::norm(machine, op)),
            Op::Softmax(op) => typed!(real op.x.dtype, rows::softmax(machine, op)),
            Op::Attention(op) => attention::plan(machine, op),
            Op::Fft(op) => typed!(real op.x.dtype, fft::plan(machine, &op))?,
            Op::Map(op) => typed!(op.arithmetic, map::plan(machine, op)),
            Op::Reduce(op) => reduce::plan(machine, &op),
            Op::Gather(op) => typed!(op.out.dtype, indexing::gather(machine, &op)),
            Op::Scatter(op) => typed!(op.out.dtype, indexing::scatter(machine, &op)),
            _ => {
                return Err(Error::Unsupported(format!(
                    "the CPU plugin lacks `{}`",
                    descriptor.op
                )));
            }
        })
    }
}
