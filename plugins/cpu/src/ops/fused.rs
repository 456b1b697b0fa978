//! A product with an epilogue. The blocked product and the depthwise convolution apply the map to a
//! few rows at a time. After any other plan, the map runs over the whole result.

use std::ops::Range;

use stream_executor_sdk::expr::{Binary, Step, Unary};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{NativeStream, Packing, Plan, Result};

use super::map::{self, MapPlan};
use crate::machine::Machine;
use crate::memory::{Address, Workspace};
use crate::product::{MapEpilogue, ProductPlan};

struct FusedPlan {
    product: Box<dyn ProductPlan>,
    map: MapPlan,
    bounds: Option<[f64; 2]>,
    /// The size of an element of the result.
    size: usize,
}

pub(super) fn plan(
    machine: &'static Machine,
    product: Box<dyn ProductPlan>,
    epilogue: Map,
) -> Result<Box<dyn Plan>> {
    let bounds = bounds(epilogue.expr.steps()).filter(|_| epilogue.inputs.len() == 1);
    let size = epilogue.out.dtype.size();
    let map = map::plan(machine, epilogue, Workspace { bytes: product.workspace_bytes() })?;
    Ok(Box::new(FusedPlan { product, map, bounds, size }))
}

/// The least and the greatest value that an expression of one input gives, if it does nothing but
/// take the `min` and the `max` of that input and of numbers.
fn bounds(steps: &[Step]) -> Option<[f64; 2]> {
    // Each value is the input clamped between two numbers. For a number, they are the same.
    let mut stack: Vec<[f64; 2]> = Vec::new();
    for step in steps {
        let value = match *step {
            Step::Input(_) => [f64::NEG_INFINITY, f64::INFINITY],
            Step::Real(number) => [number; 2],
            Step::Unary(Unary::Negate) => {
                stack.pop().filter(|[low, high]| low == high)?.map(|it| -it)
            }
            Step::Unary(Unary::Relu) => stack.pop()?.map(|bound| bound.max(0.0)),
            Step::Binary(operator @ (Binary::Min | Binary::Max)) => {
                let pick = if operator == Binary::Min { f64::min } else { f64::max };
                let [right_low, right_high] = stack.pop()?;
                let [left_low, left_high] = stack.pop()?;
                [pick(right_low, left_low), pick(right_high, left_high)]
            }
            _ => return None,
        };
        // A clamp of the input to one value, such as `min(max(x, 7), 6)`, is refused here. Later
        // steps would take it for a number, but it gives NaN where the input is NaN.
        let is_number = matches!(step, Step::Real(_) | Step::Unary(Unary::Negate));
        if value[0].is_nan() || (value[0] == value[1]) != is_number {
            return None;
        }
        stack.push(value);
    }
    stack.pop().filter(|[low, high]| low < high)
}

impl Plan for FusedPlan {
    fn workspace_bytes(&self) -> usize {
        self.map.workspace_bytes()
    }

    fn spreads_values(&self) -> bool {
        self.product.spreads_values()
    }

    fn packings(&self) -> Vec<Packing> {
        self.product.packings()
    }

    /// Some products pack only whole operands.
    unsafe fn pack(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        to: *mut u8,
    ) -> Result<()> {
        // SAFETY: the packing is the product's.
        unsafe { self.product.pack(stream, operand, from, to) }
    }

    unsafe fn pack_part(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) -> Result<()> {
        // SAFETY: the packing is the product's.
        unsafe { self.product.pack_part(stream, operand, from, starts, to) }
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let launch = self.map.bind(arguments);
        let apply = |start: Address, len: usize, worker: usize| {
            let first = (start.get::<u8>().addr() - launch.out.get::<u8>().addr()) / self.size;
            // SAFETY: the product has written this run of the dense result, and is done with it.
            unsafe { self.map.run(&launch, first..first + len, worker) }
        };
        let map = MapEpilogue { bounds: self.bounds, apply: &apply };
        // SAFETY: the host passes views that fit the descriptor. The product's operands come first,
        // and its regions come first in the workspace.
        let is_applied = unsafe { self.product.execute_with(stream, arguments, Some(map)) }?;
        if !is_applied {
            // SAFETY: the map's operands and its regions are in the same launch.
            unsafe { self.map.execute(stream, arguments) }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use stream_executor_sdk::expr::{Expr, Scope};

    #[test]
    fn only_a_clamp_has_bounds() {
        let bounds = |text| {
            let scope = Scope { inputs: &["x"], rank: 1, integer: false };
            super::bounds(Expr::parse(text, scope).unwrap().steps())
        };
        assert_eq!(bounds("min(max(x, 0), 6)"), Some([0.0, 6.0]));
        assert_eq!(bounds("max(-1.5, min(2, x))"), Some([-1.5, 2.0]));
        assert_eq!(bounds("min(relu(x), 6)"), Some([0.0, 6.0]));
        assert_eq!(bounds("min(x, 6)"), Some([f64::NEG_INFINITY, 6.0]));
        for other in ["-x", "min(-x, 6)", "min(x + 1, 6)", "min(max(x, 7), 6)", "3"] {
            assert_eq!(bounds(other), None, "{other}");
        }
    }
}
