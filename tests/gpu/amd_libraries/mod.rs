//! How the plugin uses rocBLAS, hipBLASLt and MIOpen, on the double.

mod convolutions;
mod handles;
mod products;

use stream_executor::DType::{self, F32};
use stream_executor::{Device, Program};

use crate::programs::Sketch;
use crate::support::{Run, data, open, untuned, warnings};

fn rocm() -> Device {
    untuned(&open("rocm").unwrap())
}

/// Tunes a program, which holds every candidate against the host's answer.
fn tune(program: &Program) {
    let device = open("rocm").unwrap();
    assert_eq!(warnings(|| drop(program.initialize(&device, &data(program)).unwrap())), "");
}

/// The logged calls that have all of `parts`.
fn calls<'a>(run: &'a Run, parts: &[&str]) -> Vec<&'a str> {
    run.calls.lines().filter(|line| parts.iter().all(|part| line.contains(part))).collect()
}

fn convolution(dtype: DType, taps: usize, has_bias: bool) -> Program {
    Sketch::program(|s| {
        let x = s.input(dtype, &[2, 16, 16, 32]);
        let conv = x.conv(s.constant(dtype, &[24, taps, taps, 32])).pad(taps / 2);
        let conv = if has_bias { conv.bias(s.constant(dtype, &[24])) } else { conv };
        s.0.output("y", conv.emit());
    })
}

/// Two chains of products that can run side by side. Each is too small to be tuned.
fn branches(length: usize) -> Program {
    Sketch::program(|s| {
        let w = s.0.input("w", F32, [4, 4]);
        let chain =
            |name| (0..length).fold(s.0.input(name, F32, [4, 4]), |x, _| x.matmul(w).emit());
        s.0.output("y", chain("a").matmul(chain("b")).emit());
    })
}
