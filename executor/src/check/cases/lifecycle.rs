//! Cases for when a library does its work, and from which threads: set-up, order and teardown.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::fft::fft;
use super::gemm::gemm;
use super::map::map;
use super::window::filters;
use super::{Cases, on_threads, programs};
use crate::DType::{C64, F32, U8};
use crate::Device;
use crate::check::draft::arg;
use crate::check::stall::Stall;
use crate::check::trial::Trial;
use crate::check::{Outcome, Verdict, require};

pub(super) fn add(cases: &mut Cases) {
    // Each sample program gives the same result however often it is executed.
    let samples = [
        ("kernels", map("2 * x + 1", [arg(F32, &[300])], arg(F32, &[300]))),
        ("blas", gemm(F32, [24, 40, 16])),
        ("dnn", filters(&[1, 8, 8, 4], &[8, 3, 3, 4]).padding(&[(1, 1)]).conv(F32)),
        ("fft", fft("fft", C64, &[4, 48])),
    ];
    for (kind, sample) in samples {
        let mut add = |name: &str, run| {
            cases.add_program(format!("lifecycle/{name}/{kind}"), sample.clone(), run);
        };
        add("execute-only-enqueues", execute_only_enqueues);
        add("runs-on-its-stream", runs_on_its_stream);
        add("teardown", teardown);
        add("threads", threads);
    }
    let name = "lifecycle/allocation-on-another-thread".to_owned();
    cases.add_program(name, programs::layers(F32), allocation_on_another_thread);
}

/// Set-up that is left to the first launch, such as loading a module, tends to wait for the device.
fn execute_only_enqueues(trial: &Trial, device: &Device) -> Verdict {
    let (mut executable, mut bindings) = trial.initialize(device)?;
    let stream = device.stream()?;
    let stall = Stall::until_dropped(&stream)?;
    if stall.is_over() {
        return Err(Outcome::Skipped("the platform does its work as it is enqueued".to_owned()));
    }
    bindings.execute(&mut executable, &stream)?;
    require(!stall.is_over(), "the first execution waited for earlier work on its stream")?;
    drop(stall);
    bindings.verify()
}

/// A vendor's handle remembers a stream, and a plan that fails to change it runs out of turn.
fn runs_on_its_stream(trial: &Trial, device: &Device) -> Verdict {
    let (mut executable, mut bindings) = trial.initialize(device)?;
    let first = device.stream()?;
    let second = device.stream()?;
    bindings.execute(&mut executable, &first)?;
    first.synchronize()?;
    // Work that overtakes the stall has its results undone by the reset.
    let initial = bindings.initial_state(device)?;
    let _stall = Stall::briefly(&second)?;
    bindings.reset(&second, &initial)?;
    bindings.execute(&mut executable, &second)?;
    bindings.verify()
}

fn teardown(trial: &Trial, device: &Device) -> Verdict {
    for drops_stream_first in [false, true] {
        let (mut executable, mut bindings) = trial.initialize(device)?;
        let stream = device.stream()?;
        let stall = Stall::briefly(&stream)?;
        bindings.execute(&mut executable, &stream)?;
        if drops_stream_first {
            drop((stall, stream, executable));
        } else {
            drop((executable, stall, stream));
        }
        bindings.verify()?;
    }
    Ok(())
}

/// All plans of a kind come from one library, whose handle the threads then share.
fn threads(trial: &Trial, device: &Device) -> Verdict {
    on_threads(3, |_| {
        let (mut executable, mut bindings) = trial.initialize(device)?;
        let stream = device.stream()?;
        for _ in 0..4 {
            bindings.execute(&mut executable, &stream)?;
        }
        bindings.verify()
    })
}

/// While one thread captures a graph in the vendors' global mode, no other may allocate.
fn allocation_on_another_thread(trial: &Trial, device: &Device) -> Verdict {
    let finished = AtomicBool::new(false);
    let execute = || {
        let (mut executable, mut bindings) = trial.initialize(device)?;
        let stream = device.stream()?;
        for _ in 0..16 {
            bindings.execute(&mut executable, &stream)?;
        }
        bindings.verify()
    };
    on_threads(2, |thread| {
        if thread == 0 {
            let verdict = execute();
            finished.store(true, SeqCst);
            return verdict;
        }
        // Each size differs, so that the allocator's pool cannot serve it. The pause keeps the other
        // thread from starving.
        for size in (1..=256).cycle().take_while(|_| !finished.load(SeqCst)) {
            drop((device.zeros(U8, size << 12)?, device.host_buffer::<u8>(size << 8)?));
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    })
}
