//! Cases for `fft`. Random input to `irfft` is not Hermitian, so each such case tests that too.

use super::{Drafts, PAST_GRID};
use crate::DType::{self, C64, C128};
use crate::check::draft::{Arg, Draft, arg};

/// `shape` is that of the signal, and `complex` the type of its spectrum.
pub(super) fn fft(mode: &str, complex: DType, shape: &[usize]) -> Draft {
    let mut signal = arg(complex, shape);
    let mut bins = shape.to_vec();
    if matches!(mode, "rfft" | "irfft") {
        signal = arg(complex.real(), shape);
        bins[shape.len() - 1] = shape[shape.len() - 1] / 2 + 1;
    }
    let spectrum = arg(complex, &bins);
    let is_inverse = matches!(mode, "ifft" | "irfft");
    let (x, out) = if is_inverse { (spectrum, signal) } else { (signal, spectrum) };
    Draft::of("fft").set("mode", mode).read("x", x).write("out", out)
}

pub(super) fn add(cases: &mut Drafts) {
    for mode in ["fft", "ifft", "rfft", "irfft"] {
        let mut add = |name: &str, draft| cases.add(&format!("fft/{mode}-{name}"), draft);
        add("even", fft(mode, C64, &[3, 256]));
        add("2d-odd", fft(mode, C128, &[2, 6, 15]).set("rank", 2));
        let views = fft(mode, C64, &[5, 12]).vary("x", Arg::misaligned);
        add("views", views.vary("out", |out| out.transposed().misaligned()));
    }
    cases.add("fft/fft-prime", fft("fft", C64, &[2, 509]));
    cases.add("fft/irfft-prime", fft("irfft", C64, &[2, 131]));
    cases.add("fft/irfft-one-point", fft("irfft", C64, &[4, 1]));
    cases.add("fft/irfft-2d-even", fft("irfft", C64, &[2, 8, 16]).set("rank", 2));
    cases.add("fft/irfft-3d", fft("irfft", C128, &[4, 3, 6]).set("rank", 3));
    cases.add("fft/irfft-constant", fft("irfft", C64, &[2, 64]).vary("x", Arg::constant));
    cases.add("fft/rfft-3d", fft("rfft", C64, &[2, 4, 5, 8]).set("rank", 3));
    let cube = fft("ifft", C64, &[2, 3, 4, 5]).set("rank", 3).in_place("x", "out");
    cases.add("fft/ifft-3d-in-place", cube);
    let padded = fft("fft", C128, &[2, 3, 16]).in_place("x", "out");
    cases.add("fft/fft-in-place-padded", padded.vary("out", |out| out.padded(3)));
    let frames = fft("rfft", C64, &[4, 400]).vary("x", |x| x.strides(&[160, 1]));
    cases.add("fft/rfft-overlapping-frames", frames);
    let parts = fft("rfft", C64, &[3, 10]).vary("x", |x| x.part_of(C64, 1).broadcast(0));
    cases.add("fft/rfft-part-of-complex", parts);
    // So long a transform takes several passes, which is when vendors use the input as scratch.
    let sparse = |x: Arg| x.fill(|at, random| if at % 4099 == 1 { random } else { 0.0 });
    cases.add("fft/rfft-long", fft("rfft", C64, &[1 << 16]).vary("x", sparse));
    cases.add("fft/irfft-long", fft("irfft", C64, &[1 << 16]).vary("x", sparse));
    cases.add("fft/batch-past-grid", fft("fft", C64, &[PAST_GRID, 2]));
    cases.add("fft/rfft-batch-past-grid", fft("rfft", C64, &[PAST_GRID, 2]));
    cases.add("fft/fft-no-batch", fft("fft", C64, &[0, 8]));
}
