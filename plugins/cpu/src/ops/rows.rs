//! `norm` and `softmax`. A row is read once into the worker's own memory, and written once.

use stream_executor_sdk::ops::{Norm, NormMode, Softmax};
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Real, each, each_with, sum_of};
use crate::view::{Line, View};

/// An operand as rows along its last axis. A vector is the same row each time.
struct Rows {
    operand: usize,
    starts: View,
    step: usize,
}

impl Rows {
    fn new(operand: &Operand) -> Self {
        let last = operand.rank() - 1;
        Self {
            operand: operand.index,
            starts: View::of_axes(operand, 0..last),
            step: operand.strides[last],
        }
    }

    #[inline(always)]
    fn line(&self, addresses: &Addresses, row: usize) -> Line {
        Line {
            start: self.starts.at(addresses[self.operand], row),
            dtype: self.starts.dtype,
            step: self.step,
        }
    }
}

/// The address of each operand in a launch. `norm` has up to six operands.
type Addresses = [Address; 6];

struct NormParameters {
    mode: NormMode,
    epsilon: f64,
    residual: Option<Rows>,
    /// Receives `x + residual`.
    sum: Option<Rows>,
    scale: Option<Rows>,
    bias: Option<Rows>,
}

enum Function {
    Norm(Box<NormParameters>),
    Softmax { log: bool },
}

struct RowWise<T> {
    machine: &'static Machine,
    x: Rows,
    out: Rows,
    function: Function,
    /// Each worker's copy of the row, followed by a spare row.
    buffers: Region<T>,
    workspace: Workspace,
}

fn plan<T: Real>(
    machine: &'static Machine,
    x: &Operand,
    out: &Operand,
    function: Function,
) -> Box<dyn Plan> {
    let mut workspace = Workspace::default();
    let buffers = workspace.per_worker(machine, 2 * x.shape[x.rank() - 1]);
    Box::new(RowWise::<T> {
        machine,
        x: Rows::new(x),
        out: Rows::new(out),
        function,
        buffers,
        workspace,
    })
}

pub(super) fn norm<T: Real>(machine: &'static Machine, op: Norm) -> Box<dyn Plan> {
    let parameters = NormParameters {
        mode: op.mode,
        epsilon: op.epsilon,
        residual: op.residual.as_ref().map(Rows::new),
        sum: op.sum.as_ref().map(Rows::new),
        scale: op.scale.as_ref().map(Rows::new),
        bias: op.bias.as_ref().map(Rows::new),
    };
    plan::<T>(machine, &op.x, &op.out, Function::Norm(Box::new(parameters)))
}

pub(super) fn softmax<T: Real>(machine: &'static Machine, op: Softmax) -> Box<dyn Plan> {
    plan::<T>(machine, &op.x, &op.out, Function::Softmax { log: op.log })
}

/// What a norm takes off a row, and what it divides the rest by.
struct Moments<T> {
    /// The mean is `origin + offset`. One number could not hold it as finely as the row's values differ.
    origin: T,
    offset: T,
    variance: f64,
}

impl<T: Real> Moments<T> {
    /// The variance is not finite if a sum has overflowed.
    #[inline(always)]
    fn of(values: &[T], mode: NormMode) -> Self {
        let len = values.len() as f64;
        let mut origin = T::ZERO;
        let mut offset = 0.0;
        if mode == NormMode::Layer {
            origin = T::from_f64(sum_of(values, |x| x) / len);
            offset = sum_of(values, |x| x - origin) / len;
        }
        let squares = sum_of(values, |x| (x - origin) * (x - origin)) / len;
        let variance = squares - offset * offset;
        let variance = if variance.is_finite() { variance.max(0.0) } else { squares };
        Self { origin, offset: T::from_f64(offset), variance }
    }
}

#[inline(always)]
fn normalize<T: Real>(values: &mut [T], mode: NormMode, mut epsilon: f64) {
    let mut moments = Moments::of(values, mode);
    if !moments.variance.is_finite() {
        // A norm gives the same for a scaled row.
        std::hint::cold_path();
        each(values, |x| x * T::from_f64(T::DOWNSCALE));
        epsilon = (epsilon * T::DOWNSCALE * T::DOWNSCALE).max(T::MIN_NORMAL);
        moments = Moments::of(values, mode);
    }
    let Moments { origin, offset, variance } = moments;
    let factor = T::from_f64(1.0 / (variance + epsilon).sqrt());
    each(values, |x| (x - origin - offset) * factor);
}

impl<T: Real> RowWise<T> {
    /// # Safety
    /// The operands lie at `addresses`.
    #[inline(always)]
    unsafe fn run(&self, addresses: &Addresses, row: usize, values: &mut [T], spare: &mut [T]) {
        let isa = self.machine.isa;
        // SAFETY: each operand lies at its address, and its rows are as long as `values`.
        unsafe {
            self.x.line(addresses, row).read(isa, values);
            match &self.function {
                Function::Norm(parameters) => {
                    let NormParameters { mode, epsilon, residual, sum: total, scale, bias } =
                        &**parameters;
                    if let Some(residual) = residual {
                        each_with(values, residual.line(addresses, row).borrow(isa, spare), T::add);
                    }
                    if let Some(total) = total {
                        total.line(addresses, row).write(isa, values);
                    }
                    normalize(values, *mode, *epsilon);
                    if let Some(scale) = scale {
                        each_with(values, scale.line(addresses, row).borrow(isa, spare), T::mul);
                    }
                    if let Some(bias) = bias {
                        each_with(values, bias.line(addresses, row).borrow(isa, spare), T::add);
                    }
                }
                Function::Softmax { log: false } => {
                    let factor =
                        T::from_f64(1.0) / T::exponentiate(isa, values, T::largest(isa, values));
                    each(values, |x| x * factor);
                }
                Function::Softmax { log: true } => {
                    let shift = T::largest(isa, values);
                    spare.copy_from_slice(values);
                    T::exponentiate(isa, spare, shift);
                    // The weights of 1 are counted apart, so that they do not round tiny ones away.
                    let ones = sum_of(spare, |x| if x == T::ONE { x } else { T::ZERO });
                    let rest = sum_of(spare, |x| if x == T::ONE { T::ZERO } else { x });
                    let log_sum = T::from_f64((ones - 1.0 + rest).ln_1p());
                    each(values, |x| x - shift - log_sum);
                }
            }
            self.out.line(addresses, row).write(isa, values);
        }
    }
}

impl<T: Real> Plan for RowWise<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let workspace = Address::workspace(arguments);
        let addresses =
            std::array::from_fn(|i| arguments.get(i).map_or(workspace, |&p| Address::new(p)));
        threads.split(self.x.starts.walk.len, self.buffers.len, &|rows, worker| {
            // SAFETY: the host passes views that fit the descriptor, and the workspace that was
            // asked for. Each task has its own rows, and reads a row before it writes it.
            isa.vectorize(
                #[inline(always)]
                || unsafe {
                    let (values, spare) =
                        self.buffers.slice(workspace, worker).split_at_mut(self.buffers.len / 2);
                    for row in rows {
                        self.run(&addresses, row, values, spare);
                    }
                },
            );
        });
        Ok(())
    }
}
