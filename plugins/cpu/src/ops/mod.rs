//! A plan for each op.
//!
//! Every `execute` here relies on the same facts: the host has checked the descriptor, and passes
//! pointers to views that fit it and a workspace of the size asked for. Tasks write different
//! elements, and each reads an element that may be in place before it writes it.

mod attention;
mod conv;
mod dots;
mod fft;
mod fused;
mod gemm;
mod grid_sample;
mod indexing;
mod integer_gemm;
mod map;
mod quantized_gemm;
mod reduce;
mod resize;
mod rows;
mod scan;
mod sort;
mod transposed_conv;
mod window;
mod winograd;

use stream_executor_sdk::ops::{Activation, Fused, Op, SOURCE_KERNEL, Schema};
use stream_executor_sdk::{Algorithm, Descriptor, Error, Factory, Kind, Library, Plan, Result};

use crate::machine::Machine;
use crate::memory::Workspace;
use crate::number::{Arithmetic, require_unary};
use crate::product::ProductPlan;

/// The library of any kind but collectives.
#[derive(Clone)]
pub(crate) struct Ops(pub Kind);

impl Factory for Ops {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(self.clone()))
    }
}

/// Calls a planner with the type that arithmetic on `dtype` is done in. The result is an error for
/// an unknown type, and after `real` also for an integer type.
macro_rules! typed {
    (real $dtype:expr, $module:ident::$plan:ident $arguments:tt) => {
        match $crate::number::Arithmetic::of($dtype) {
            Ok($crate::number::Arithmetic::F32) => Ok($module::$plan::<f32> $arguments),
            Ok($crate::number::Arithmetic::F64) => Ok($module::$plan::<f64> $arguments),
            Ok(_) => Err($crate::number::unsupported_type($dtype)),
            Err(error) => Err(error),
        }
    };
    ($dtype:expr, $module:ident::$plan:ident $arguments:tt) => {
        match $crate::number::Arithmetic::of($dtype) {
            Ok($crate::number::Arithmetic::F32) => Ok($module::$plan::<f32> $arguments),
            Ok($crate::number::Arithmetic::F64) => Ok($module::$plan::<f64> $arguments),
            Ok($crate::number::Arithmetic::I64) => Ok($module::$plan::<i64> $arguments),
            Ok($crate::number::Arithmetic::U64) => Ok($module::$plan::<u64> $arguments),
            Err(error) => Err(error),
        }
    };
}

// After the macro, which the tests use too.
#[cfg(test)]
mod tests;

impl Library for Ops {
    fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<Algorithm>> {
        let fused = Fused::parse(descriptor)?;
        let descriptor = fused.as_ref().map_or(descriptor, |fused| &fused.product);
        Ok(winograd::algorithms(Machine::get()?.isa, descriptor))
    }

    fn takes_epilogues(&self) -> bool {
        true
    }

    fn plan(&self, descriptor: &Descriptor, algorithm: &str) -> Result<Box<dyn Plan>> {
        if descriptor.op == SOURCE_KERNEL {
            let reason = "the CPU compiles no kernel source; use a `map` or a host callback there";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        for operand in &descriptor.operands {
            Arithmetic::of(operand.dtype)?;
        }
        Schema::require_in_library(&self.0, &descriptor.op)?;
        let machine = Machine::get()?;
        if let Some(Fused { product, epilogue, .. }) = Fused::parse(descriptor)? {
            return fused::plan(
                machine,
                plan_product(machine, Op::parse(&product)?, algorithm)?,
                epilogue,
            );
        }
        match Op::parse(descriptor)? {
            op @ (Op::Gemm(_) | Op::Conv(_) | Op::QuantizedGemm(_)) => {
                Ok(plan_product(machine, op, algorithm)?)
            }
            Op::Pool(op) | Op::ExtendedPool(op) => {
                typed!(real op.x.dtype, window::pool(machine, op))
            }
            Op::Norm(op) => typed!(real op.x.dtype, rows::norm(machine, op)),
            Op::Softmax(op) => typed!(real op.x.dtype, rows::softmax(machine, op)),
            Op::Attention(op) | Op::MaskedAttention(op) => attention::plan(machine, op),
            Op::Fft(op) => typed!(real op.x.dtype, fft::plan(machine, &op))?,
            Op::Map(op) => Ok(Box::new(map::plan(machine, op, Workspace::default())?)),
            Op::Reduce(op) => reduce::plan(machine, op.into()),
            Op::Reduction(op) => reduce::plan(machine, op),
            Op::Scan(op) => scan::plan(machine, op),
            Op::Sort(op) => typed!(op.x.dtype, sort::plan(machine, op)),
            Op::Gather(op) => indexing::plan(machine, op.into()),
            Op::Scatter(op) => indexing::plan(machine, op.into()),
            Op::Indexing(op) => indexing::plan(machine, op),
            Op::Resize(op) => typed!(real op.x.dtype, resize::plan(machine, op))?,
            Op::GridSample(op) => typed!(real op.x.dtype, grid_sample::plan(machine, op)),
            Op::IntegerGemm(op) => integer_gemm::plan(machine, op),
            _ => Err(Error::Unsupported(format!("the CPU plugin lacks `{}`", descriptor.op))),
        }
    }
}

/// Plans an op that can have an epilogue.
fn plan_product(
    machine: &'static Machine,
    op: Op,
    algorithm: &str,
) -> Result<Box<dyn ProductPlan>> {
    match op {
        Op::Gemm(op) => {
            require_activation(op.activation)?;
            typed!(real op.a.dtype, gemm::plan(machine, &op))?
        }
        Op::Conv(op) => {
            require_activation(op.activation)?;
            if window::is_depthwise(&op) {
                typed!(real op.x.dtype, window::depthwise(machine, &op))
            } else if transposed_conv::is_better(&op) {
                typed!(real op.x.dtype, transposed_conv::plan(machine, &op))?
            } else if algorithm.ends_with(winograd::SUFFIX)
                && let Some(size) = winograd::tile_size(machine.isa, &op)
            {
                typed!(real op.x.dtype, winograd::plan(machine, &op, size))
            } else {
                typed!(real op.x.dtype, conv::plan(machine, &op))?
            }
        }
        Op::QuantizedGemm(op) => Ok(quantized_gemm::plan(machine, op)),
        _ => Err(Error::Unsupported("the CPU plugin has no epilogue for this op".to_owned())),
    }
}

/// Refuses an activation that an epilogue cannot apply. `f32` and `f64` have the same operators.
fn require_activation(activation: Option<Activation>) -> Result<()> {
    match activation {
        Some(activation) => require_unary::<f32>(activation.into()),
        None => Ok(()),
    }
}
