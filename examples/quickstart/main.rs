//! Finds a radar echo that is buried in noise, on the best device of this machine.
//!
//! A convolution with the transmitted chirp compresses each echo into a spike, an FFT across the
//! pulses sorts the echoes by speed, and a matrix product steers the antennas to each bearing.

use std::f32::consts::{PI, TAU};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use stream_executor::DType::{C64, F32, I32};
use stream_executor::{Complex32, Program, ProgramBuilder, Registry, Tensor, Tensors};

const ANTENNAS: usize = 8;
const PULSES: usize = 32;
const SAMPLES: usize = 256;
const CHIRP: usize = 32;
const RANGES: usize = SAMPLES - CHIRP + 1;
const BEARINGS: usize = 9;

/// Where a target is, in the steps that the radar can tell apart.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Target {
    bearing: usize,
    range: usize,
    speed: usize,
}

fn main() -> Result<()> {
    let mut registry = Registry::new();
    let plugin = rocm_plugin()?;
    // SAFETY: the file is this workspace's own ROCm plugin.
    unsafe { registry.load(&plugin) }?;
    println!("loaded {}", plugin.display());
    registry.register_linked()?;

    let program = radar()?;
    let choice = std::env::args().nth(1).unwrap_or_else(|| "auto".to_owned());
    let device = registry.open_for(&choice, &program.kinds())?;
    for passed in device.passed_over() {
        println!("passed over {passed}");
    }
    println!("running on {device}");

    // Every plan is built here.
    let mut radar = program.initialize(&device, &constants()?)?;
    let stream = device.stream()?;
    let mut peak = device.zeros(I32, 1)?;
    for target in
        [Target { bearing: 6, range: 141, speed: 11 }, Target { bearing: 2, range: 17, speed: 29 }]
    {
        let echoes = device.upload(&echoes(target))?;
        // This only enqueues. Reading the result waits for it.
        radar.execute(&stream, &[("echoes", &echoes)], &mut [("peak", &mut peak)])?;
        let cell = peak.to_vec::<i32>()?[0] as usize;
        let found = Target {
            bearing: cell / PULSES / RANGES,
            range: cell / PULSES % RANGES,
            speed: cell % PULSES,
        };
        ensure!(found == target, "found {found:?}, but the echo came from {target:?}");
        println!("found {found:?} under noise of 16 times its power: correct");
    }
    Ok(())
}

fn radar() -> Result<Program> {
    let p = ProgramBuilder::new();
    // The two channels are the real and imaginary parts.
    let echoes = p.input("echoes", F32, [ANTENNAS * PULSES, SAMPLES, 2]);
    let compressed = p.temp(C64, [ANTENNAS * PULSES, RANGES]);
    echoes.conv(p.constant("chirp", F32, [2, CHIRP, 2])).emit_into(compressed.as_real());

    let by_speed = compressed.reshape([ANTENNAS, PULSES, RANGES]).transpose().fft(1);
    let steering = p.constant("steering", C64, [BEARINGS, ANTENNAS]);
    let beams = steering.matmul(by_speed.reshape([ANTENNAS, RANGES * PULSES])).emit();

    let power = beams.as_real().map("x * x").sum([2]);
    p.output("peak", power.reshape([BEARINGS * RANGES * PULSES]).argmax(0));
    Ok(p.build()?)
}

/// The transmitted pulse, which sweeps through all frequencies.
fn chirp(sample: usize) -> Complex32 {
    Complex32::cis(PI * (sample * sample) as f32 / CHIRP as f32)
}

/// How far a wave from `bearing` is turned when it reaches `antenna`.
fn arrival(bearing: usize, antenna: usize) -> Complex32 {
    Complex32::cis(TAU * (bearing * antenna) as f32 / BEARINGS as f32)
}

fn constants() -> Result<Tensors> {
    // Multiplying by the chirp's conjugate, as a filter for each part of the result.
    let taps = || (0..CHIRP).map(chirp);
    let filters: Vec<_> =
        taps().flat_map(|c| [c.re, c.im]).chain(taps().flat_map(|c| [-c.im, c.re])).collect();
    let steering: Vec<_> =
        (0..BEARINGS * ANTENNAS).map(|i| arrival(i / ANTENNAS, i % ANTENNAS).conj()).collect();
    Ok(Tensors::from_iter([
        ("chirp", Tensor::new([2, CHIRP, 2], &filters)?),
        ("steering", Tensor::new([BEARINGS, ANTENNAS], &steering)?),
    ]))
}

/// What the antennas receive: an echo of power 1, in noise of power 16.
fn echoes(target: Target) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(target.range as u64);
    let mut received = Vec::new();
    for (antenna, pulse) in (0..ANTENNAS * PULSES).map(|i| (i / PULSES, i % PULSES)) {
        let turn = arrival(target.bearing, antenna)
            * Complex32::cis(TAU * (target.speed * pulse) as f32 / PULSES as f32);
        for sample in 0..SAMPLES {
            let mut value = Complex32::from_polar(
                4.0 * (-(1.0 - random.f32()).ln()).sqrt(),
                TAU * random.f32(),
            );
            if (target.range..target.range + CHIRP).contains(&sample) {
                value += turn * chirp(sample - target.range);
            }
            received.extend([value.re, value.im]);
        }
    }
    received
}

/// The ROCm plugin as a shared library: beside this program, or where Cargo has just built it.
fn rocm_plugin() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let folders = program
        .ancestors()
        .skip(1)
        .take(2)
        .flat_map(|folder| [folder.join("deps"), folder.to_owned()]);
    let mut files = folders.map(|folder| folder.join("libstream_executor_rocm.so"));
    files
        .find(|file| file.exists())
        .context("libstream_executor_rocm.so is not beside this program; copy it there")
}
