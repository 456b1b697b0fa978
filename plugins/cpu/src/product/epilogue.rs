//! What happens to a row of sums on its way out, while it is still in L1.

use stream_executor_sdk::DType;
use stream_executor_sdk::ops::Activation;

use crate::machine::Isa;
use crate::memory::Address;
use crate::number::{Real, each, each_with};
use crate::view::Line;

/// An operand whose columns are `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    pub operand: usize,
    pub step: usize,
}

/// `out = activation(alpha·sums + beta·c + bias)`.
pub(crate) struct Epilogue {
    /// The real type of all three operands.
    pub dtype: DType,
    pub out: Columns,
    pub c: Option<Columns>,
    pub bias: Option<Columns>,
    pub alpha: f64,
    pub beta: f64,
    pub activation: Option<Activation>,
}

/// The addresses of `out`, `c` and `bias`. One that is absent is never used.
pub(crate) type Targets = [Address; 3];

impl Epilogue {
    pub fn targets(&self, arguments: &[*mut u8]) -> Targets {
        self.operands().map(|columns| Address::new(arguments[columns.operand]))
    }

    fn operands(&self) -> [Columns; 3] {
        [self.out, self.c.unwrap_or(self.out), self.bias.unwrap_or(self.out)]
    }

    /// Moves each target on by its offset, and then to `column`.
    #[inline(always)]
    pub fn advance(&self, targets: Targets, offsets: [usize; 3], column: usize) -> Targets {
        let operands = self.operands();
        std::array::from_fn(|i| targets[i].add(offsets[i] + column * operands[i].step, self.dtype))
    }

    /// Finishes `sums` and writes them. `spare` is at least as long.
    ///
    /// # Safety
    /// Each target has that many columns.
    #[inline(always)]
    pub unsafe fn finish<T: Real>(
        &self,
        isa: Isa,
        [out, c, bias]: Targets,
        sums: &mut [T],
        spare: &mut [T],
    ) {
        let line = |start, columns: Columns| Line { start, dtype: self.dtype, step: columns.step };
        let (alpha, beta, spare) =
            (T::from_f64(self.alpha), T::from_f64(self.beta), &mut spare[..sums.len()]);
        // SAFETY: the caller's promise. `c` may be `out`, and is no longer borrowed when that is written.
        unsafe {
            if let Some(columns) = self.c {
                each_with(sums, line(c, columns).borrow(isa, spare), |sum, c| {
                    alpha * sum + beta * c
                });
            } else if self.alpha != 1.0 {
                each(sums, |sum| alpha * sum);
            }
            if let Some(columns) = self.bias {
                each_with(sums, line(bias, columns).borrow(isa, spare), T::add);
            }
            if let Some(activation) = self.activation {
                T::unary(activation.into(), sums);
            }
            if self.dtype == T::DTYPE && self.out.step == 1 {
                out.get::<T>().copy_from_nonoverlapping(sums.as_ptr(), sums.len());
            } else {
                line(out, self.out).write(isa, sums);
            }
        }
    }
}
