//! `fft`, one axis at a time. Each line is gathered, transformed by `rustfft` or `realfft`, and
//! scattered, so any view works and the input is never touched.

use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftNum, FftPlanner};
use stream_executor_sdk::ops::{Fft, FftMode};
use stream_executor_sdk::{Error, Layout, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{Real, each, unsupported_type};
use crate::view::Walk;

enum Transform<T> {
    Complex(Arc<dyn rustfft::Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

/// The lines that a pass reads or writes.
struct Lines {
    /// The operand, or `None` for the spectrum in the workspace.
    operand: Option<usize>,
    /// The offset of each line, in elements.
    starts: Walk<1>,
    step: usize,
    complex: bool,
    /// The reals in one line.
    len: usize,
}

struct Pass<T> {
    from: Lines,
    to: Lines,
    transform: Transform<T>,
    /// The number of points, for an inverse pass to divide by.
    divisor: Option<usize>,
}

struct Passes<T> {
    machine: &'static Machine,
    passes: Vec<Pass<T>>,
    spectrum: Region<Complex<T>>,
    /// Each worker's input line, output line, and scratch memory for the library.
    buffers: [Region<Complex<T>>; 3],
    workspace: Workspace,
}

impl Lines {
    fn new((operand, layout): (Option<usize>, &Layout), axis: usize) -> Self {
        let mut others = layout.clone();
        let size = others.shape.remove(axis);
        let step = others.strides.remove(axis);
        let starts = Walk::new(&others.shape, [&others.strides]);
        let complex = layout.dtype.is_complex();
        Self { operand, starts, step, complex, len: if complex { 2 * size } else { size } }
    }

    /// Copies line `index` into `dense`, or with `store` from `dense` into the line.
    ///
    /// # Safety
    /// The view lies at `base`, and is made of `T`.
    unsafe fn exchange<T: Copy>(&self, base: Address, index: usize, dense: &mut [T], store: bool) {
        unsafe fn copy<E: Copy>(line: *mut E, step: usize, dense: &mut [E], store: bool) {
            for (position, value) in dense.iter_mut().enumerate() {
                // SAFETY: the line has as many elements.
                unsafe {
                    let element = line.add(position * step);
                    if store { element.write(*value) } else { *value = element.read() }
                }
            }
        }
        let [start] = self.starts.offsets(index);
        // SAFETY: the view at `base` is made of `T`, and its line at `start` has as many elements
        // as `dense`.
        unsafe {
            if self.complex {
                let (pairs, _) = dense.as_chunks_mut();
                copy(base.get::<[T; 2]>().add(start), self.step, pairs, store)
            } else {
                copy(base.get::<T>().add(start), self.step, dense, store)
            }
        }
    }
}

pub(super) fn plan<T: Real + FftNum>(machine: &'static Machine, op: &Fft) -> Result<Box<dyn Plan>> {
    // Lines are copied as `T`, with no conversion.
    if op.x.dtype.real() != T::DTYPE {
        return Err(unsupported_type(op.x.dtype));
    }
    check_room_for_tables(op)?;
    let x = (Some(op.x.index), &op.x.layout);
    let out = (Some(op.out.index), &op.out.layout);
    let first = op.batch().len();
    let last = op.x.rank() - 1;
    // The spectrum of a real inverse does not fit in its result, and must not overwrite its input.
    let spectrum = Layout::dense(op.x.dtype, op.x.shape.clone());
    let needs_spectrum = op.mode == FftMode::Irfft && first < last;
    let between = if needs_spectrum { (None, &spectrum) } else { out };
    let mut axes: Vec<_> = (first..=last).collect();
    if op.mode != FftMode::Irfft {
        axes.reverse();
    }

    let mut complex = FftPlanner::new();
    let mut real = RealFftPlanner::new();
    let direction =
        if op.mode.is_inverse() { FftDirection::Inverse } else { FftDirection::Forward };
    let passes: Vec<_> = (axes.iter().enumerate())
        .map(|(step, &axis)| {
            let points = op.lengths[axis - first];
            Pass {
                from: Lines::new(if step == 0 { x } else { between }, axis),
                to: Lines::new(if step + 1 == axes.len() { out } else { between }, axis),
                transform: match op.mode {
                    FftMode::Rfft if axis == last => {
                        Transform::FromReal(real.plan_fft_forward(points))
                    }
                    FftMode::Irfft if axis == last => {
                        Transform::ToReal(real.plan_fft_inverse(points))
                    }
                    FftMode::Fft | FftMode::Ifft | FftMode::Rfft | FftMode::Irfft => {
                        Transform::Complex(complex.plan_fft(points, direction))
                    }
                },
                divisor: op.mode.is_inverse().then_some(points),
            }
        })
        .collect();

    let scratch = passes.iter().map(|pass| match &pass.transform {
        Transform::Complex(fft) => fft.get_inplace_scratch_len(),
        Transform::FromReal(fft) => fft.get_scratch_len(),
        Transform::ToReal(fft) => fft.get_scratch_len(),
    });
    let longest = op.lengths.iter().copied().max().unwrap_or(0);
    let mut workspace = Workspace::default();
    let buffers = [longest, longest, scratch.max().unwrap_or(0)]
        .map(|len| workspace.per_worker(machine, len));
    let spectrum = workspace.shared(if needs_spectrum { spectrum.len() } else { 0 });
    Ok(Box::new(Passes::<T> { machine, passes, spectrum, buffers, workspace }))
}

/// The planners abort the process if they cannot allocate their tables, so ask for that much first.
fn check_room_for_tables(op: &Fft) -> Result<()> {
    // A length with a large prime factor becomes a convolution of up to four times as many points.
    let is_smooth = |length: usize| {
        let without = |rest: usize, prime| rest / prime_power(rest, prime);
        [2, 3, 5, 7, 11].into_iter().fold(length, without) == 1
    };
    let points = op
        .lengths
        .iter()
        .map(|&length| length.saturating_mul(if is_smooth(length) { 3 } else { 16 }));
    let bytes = points.fold(0, usize::saturating_add).saturating_mul(2 * op.x.dtype.real().size());
    if bytes as u64 <= crate::platform::memory_bytes()
        && Vec::<u8>::new().try_reserve_exact(bytes).is_ok()
    {
        return Ok(());
    }
    Err(Error::OutOfMemory(format!("the tables of this transform need about {bytes} bytes")))
}

/// The largest power of `prime` that divides `number`, which is not 0.
fn prime_power(number: usize, prime: usize) -> usize {
    if number.is_multiple_of(prime) { prime * prime_power(number / prime, prime) } else { 1 }
}

fn reals<T>(values: &mut [Complex<T>], len: usize) -> &mut [T] {
    // SAFETY: `Complex` is two `T` in C layout.
    let all =
        unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), 2 * values.len()) };
    &mut all[..len]
}

impl<T: Real + FftNum> Pass<T> {
    /// Transforms the line in `input`, and gives the result.
    fn apply<'a>(
        &self,
        [input, output, scratch]: [&'a mut [Complex<T>]; 3],
    ) -> Result<&'a mut [T]> {
        let from = self.from.len;
        let to = self.to.len;
        let (outcome, result) = match &self.transform {
            Transform::Complex(fft) => {
                fft.process_with_scratch(&mut input[..from / 2], scratch);
                (Ok(()), input)
            }
            Transform::FromReal(fft) => (
                fft.process_with_scratch(reals(input, from), &mut output[..to / 2], scratch),
                output,
            ),
            Transform::ToReal(fft) => {
                // A real signal has no imaginary part in these bins, and NumPy ignores any.
                input[0].im = T::ZERO;
                if to.is_multiple_of(2) {
                    input[to / 2].im = T::ZERO;
                }
                (
                    fft.process_with_scratch(&mut input[..from / 2], reals(output, to), scratch),
                    output,
                )
            }
        };
        outcome.map_err(|error| Error::Failed(format!("realfft refused a line: {error}")))?;
        let result = reals(result, to);
        if let Some(points) = self.divisor {
            let factor = <T as crate::number::Number>::from_f64(1.0 / points as f64);
            each(result, |x| x * factor);
        }
        Ok(result)
    }
}

impl<T: Real + FftNum> Plan for Passes<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let threads = &self.machine.threads;
        let workspace = Address::workspace(arguments);
        let failure = std::sync::OnceLock::new();
        for pass in &self.passes {
            let [from, to] = [&pass.from, &pass.to].map(|lines| match lines.operand {
                Some(operand) => Address::new(arguments[operand]),
                None => self.spectrum.address(workspace, 0),
            });
            threads.split(pass.to.starts.len, 4 * pass.to.len, &|lines, worker| {
                for line in lines {
                    // SAFETY: the host passes views that fit the descriptor, and the workspace that
                    // was asked for. Each task has its own lines, and reads a line whole before it
                    // writes it.
                    unsafe {
                        let buffers =
                            self.buffers.each_ref().map(|region| region.slice(workspace, worker));
                        pass.from.exchange(from, line, reals(buffers[0], pass.from.len), false);
                        match pass.apply(buffers) {
                            Ok(result) => pass.to.exchange(to, line, result, true),
                            Err(error) => drop(failure.set(error)),
                        }
                    }
                }
            });
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}
