//! What happens to a row of sums on its way out, while it is still in registers or in L1.

use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Operand};

use super::MapEpilogue;
use super::vector::{Vector, prefetch_run};
use crate::machine::Isa;
use crate::memory::Address;
use crate::number::{Real, each, each_with, unary};
use crate::view::Line;

/// An operand whose columns are `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    pub operand: usize,
    pub step: usize,
}

impl Columns {
    /// The columns along the last axis of `operand`.
    pub fn of(operand: &Operand) -> Self {
        Self { operand: operand.index, step: operand.strides[operand.rank() - 1] }
    }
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

/// The start and the length of each run that `len` dense columns of `rows` make in `out`.
#[inline(always)]
fn runs(rows: &[Targets], len: usize, dtype: DType) -> impl Iterator<Item = (Address, usize)> {
    let bytes = len * dtype.size();
    let are_adjacent =
        move |[a, ..]: &Targets, [b, ..]: &Targets| a.add_bytes(bytes).get::<u8>() == b.get();
    rows.chunk_by(are_adjacent).map(move |run| (run[0][0], run.len() * len))
}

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

    /// A function from a row's offsets in `out` and in `c` to its targets.
    #[inline(always)]
    pub fn row_targets(&self, [out, c, bias]: Targets) -> impl Fn([usize; 2]) -> Targets {
        let size = self.dtype.size();
        move |[in_out, in_c]| [out.add_bytes(in_out * size), c.add_bytes(in_c * size), bias]
    }

    /// The form for sums that are still in registers, if the rows are plain runs of `T`.
    pub fn fused<T: Real>(&self) -> Option<RegisterEpilogue<T>> {
        let is_plain = self.dtype == T::DTYPE && self.operands().iter().all(|o| o.step == 1);
        let is_relu = self.activation == Some(Activation::Relu);
        if !is_plain {
            return None;
        }
        Some(RegisterEpilogue {
            alpha: (self.alpha != 1.0).then(|| T::from_f64(self.alpha)),
            beta: self.c.map(|_| T::from_f64(self.beta)),
            has_bias: self.bias.is_some(),
            floor: is_relu.then_some(T::ZERO),
            ceiling: None,
            later: if is_relu { None } else { self.activation },
        })
    }

    /// Applies any `map` to `len` finished columns of each row.
    #[inline(always)]
    pub fn apply_map(
        &self,
        map: Option<MapEpilogue<'_>>,
        rows: &[Targets],
        len: usize,
        worker: usize,
    ) {
        if let Some(map) = map {
            for (start, len) in runs(rows, len, self.dtype) {
                (map.apply)(start, len, worker);
            }
        }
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
        let alpha = T::from_f64(self.alpha);
        let beta = T::from_f64(self.beta);
        let spare = &mut spare[..sums.len()];
        // SAFETY: each target has as many columns as `sums`. `c` may be `out`, and is no longer
        // borrowed when that is written.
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
                unary(isa, activation.into(), sums);
            }
            if self.dtype == T::DTYPE && self.out.step == 1 {
                out.get::<T>().copy_from_nonoverlapping(sums.as_ptr(), sums.len());
            } else {
                line(out, self.out).write(isa, sums);
            }
        }
    }
}

/// An [`Epilogue`] on whole vectors: [`Self::finish`] for each, then [`Self::activate`] for the
/// row.
#[derive(Clone, Copy)]
pub(crate) struct RegisterEpilogue<T> {
    alpha: Option<T>,
    /// The factor of `c`, if there is a `c`.
    beta: Option<T>,
    has_bias: bool,
    floor: Option<T>,
    ceiling: Option<T>,
    /// An activation that needs more registers than a tile leaves.
    later: Option<Activation>,
}

impl<T: Real> RegisterEpilogue<T> {
    /// Takes over the work of `map`, if that can be done in registers. It is then left as `None`.
    #[inline(always)]
    pub fn absorbing(self, map: &mut Option<MapEpilogue<'_>>) -> Self {
        let bounds = map.and_then(|map| map.bounds).filter(|_| self.later.is_none());
        let Some([floor, ceiling]) = bounds.map(|bounds| bounds.map(T::from_f64)) else {
            return self;
        };
        *map = None;
        Self {
            floor: Some(self.floor.map_or(floor, |own| own.larger(floor))),
            ceiling: Some(ceiling),
            ..self
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, [out, c, _]: Targets, column: usize, len: usize) {
        prefetch_run(out.get::<T>().wrapping_add(column), len);
        if self.beta.is_some() {
            prefetch_run(c.get::<T>().wrapping_add(column), len);
        }
    }

    /// Finishes and writes `M` rows, from `column` on.
    ///
    /// # Safety
    /// Each target has those columns, and the processor has `V`.
    #[inline(always)]
    pub unsafe fn finish<V: Vector<Real = T>, const M: usize, const N: usize>(
        &self,
        mut sums: [[V; N]; M],
        targets: &[Targets],
        column: usize,
    ) {
        // Loops with constant indices keep the sums in registers.
        macro_rules! each_sum {
            (|$sum:ident, $at:tt| $body:expr) => {
                for i in 0..M {
                    let row = targets[i];
                    for j in 0..N {
                        let $sum = &mut sums[i][j];
                        let offset = column + j * V::LANES;
                        let $at = |operand: usize| row[operand].get::<T>().wrapping_add(offset);
                        $body;
                    }
                }
            };
        }
        // SAFETY: each target has these columns, and the processor has `V`. `c` may be `out`, and
        // all of it is read first.
        unsafe {
            if let Some(alpha) = self.alpha {
                each_sum!(|sum, _| *sum = sum.times(V::splat(alpha)));
            }
            if let Some(beta) = self.beta {
                each_sum!(|sum, at| *sum = sum.add_product(V::splat(beta), V::load(at(1))));
            }
            if self.has_bias {
                each_sum!(|sum, at| *sum = sum.plus(V::load(at(2))));
            }
            if let Some(floor) = self.floor {
                each_sum!(|sum, _| *sum = sum.at_least(V::splat(floor)));
            }
            if let Some(ceiling) = self.ceiling {
                each_sum!(|sum, _| *sum = sum.at_most(V::splat(ceiling)));
            }
            each_sum!(|sum, at| sum.store(at(0)));
        }
    }

    /// Applies any activation that [`Self::finish`] left out, to `len` columns of each row.
    ///
    /// # Safety
    /// [`Self::finish`] has written those columns, which nothing else is using.
    #[inline(always)]
    pub unsafe fn activate(&self, isa: Isa, rows: &[Targets], len: usize) {
        let Some(activation) = self.later else { return };
        for (start, len) in runs(rows, len, T::DTYPE) {
            // SAFETY: `finish` has written these rows of `T`, and nothing else uses them.
            let values = unsafe { std::slice::from_raw_parts_mut(start.get(), len) };
            unary::<T>(isa, activation.into(), values);
        }
    }
}
