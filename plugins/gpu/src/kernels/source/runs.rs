//! Runs: neighbouring elements that a thread moves at once.

use stream_executor_sdk::{Axis, coalesce};

use super::Source;
use crate::pipeline::Tensor;

impl Source {
    /// Defines `LANES`, and for each tensor its parameter and `{name}_run`, which moves that many
    /// neighbouring elements at once. Such runs stay within each `period` elements. Gives `LANES`.
    pub(in crate::kernels) fn runs(
        &mut self,
        period: usize,
        tensors: &[(&str, Option<&Tensor>)],
    ) -> usize {
        let lanes = longest_run(period, tensors.iter().filter_map(|&(_, tensor)| tensor));
        for &(name, tensor) in tensors {
            self.tensor(name, tensor);
            if let Some(tensor) = tensor {
                self.run(name, tensor, lanes);
            }
        }
        self.define("LANES", lanes);
        lanes
    }

    /// Defines `{name}_run` for `lanes` neighbours, which are [evenly spaced](has_runs_of).
    pub(in crate::kernels) fn run(
        &mut self,
        name: &str,
        tensor: &Tensor,
        lanes: usize,
    ) -> &mut Self {
        let step = inner_loop(tensor).map_or(0, |inner| inner.strides[0]);
        let is_packed = is_packed(tensor, lanes);
        self.declare(format_args!("typedef Run<{lanes}, {step}, {is_packed}> {name}_run;"))
    }
}

fn inner_loop(tensor: &Tensor) -> Option<Axis> {
    coalesce(&tensor.shape, &[&tensor.strides]).pop()
}

/// Whether each `lanes` neighbours of `tensor`, in row-major order, are evenly spaced.
pub(in crate::kernels) fn has_runs_of(tensor: &Tensor, lanes: usize) -> bool {
    inner_loop(tensor).is_none_or(|inner| inner.size.is_multiple_of(lanes))
}

/// Whether each `lanes` neighbours of `tensor` can be moved as aligned vectors.
pub(in crate::kernels) fn is_packed(tensor: &Tensor, lanes: usize) -> bool {
    let mut outer = coalesce(&tensor.shape, &[&tensor.strides]);
    let vector_bytes = (lanes * tensor.dtype.size()).min(16);
    let is_aligned =
        |axis: &Axis| (axis.strides[0] * tensor.dtype.size()).is_multiple_of(vector_bytes);
    outer.pop().is_some_and(|inner| inner.strides[0] == 1 && inner.size.is_multiple_of(lanes))
        && tensor.alignment() >= vector_bytes
        && outer.iter().all(is_aligned)
}

/// The most neighbours that are worth moving at once, are evenly spaced in each of `tensors`, and
/// stay within each `period` elements.
pub(in crate::kernels) fn longest_run<'a>(
    period: usize,
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> usize {
    let mut sizes = vec![period];
    let mut narrowest = 16;
    for tensor in tensors {
        narrowest = tensor.dtype.size().min(narrowest);
        sizes.extend(inner_loop(tensor).map(|inner| inner.size));
    }
    sizes.push((16 / narrowest).min(8));
    common_power_of_two(sizes)
}

/// The largest power of two that divides all of `numbers`, of which some is not 0.
pub(in crate::kernels) fn common_power_of_two(numbers: impl IntoIterator<Item = usize>) -> usize {
    1 << numbers.into_iter().fold(0, |bits, number| bits | number).trailing_zeros()
}
