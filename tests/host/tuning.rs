//! Which algorithm is taken, from a library whose algorithms have made-up faults and times.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use stream_executor::DType::F32;
use stream_executor::{
    Descriptor, Device, Kind, Layout, Options, ProgramBuilder, Registry, Tensors,
};
use stream_executor_mock::mocks::{MockDevice, MockEvent, MockPlatform, MockStream, OnePlugin};
use stream_executor_sdk::{
    Algorithm, DeviceInfo, Factory, Library, Memory, NativeStream, Plan, Result,
};

use crate::support::warnings;

const SIDE: usize = 64;

/// Its algorithms are named after their flaws, and end in the microseconds that they claim to take.
#[derive(Clone)]
struct Scripted {
    algorithms: &'static [&'static str],
    /// The device's clock.
    now: Arc<AtomicU64>,
    planned: Arc<Mutex<Vec<String>>>,
}

struct Product(String, Arc<AtomicU64>);

impl Factory for Scripted {
    fn open(&self, _: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(self.clone()))
    }
}

impl Library for Scripted {
    fn algorithms(&self, _: &Descriptor) -> Result<Vec<Algorithm>> {
        let algorithm = |&name: &&str| {
            if name.contains("last") { Algorithm::last_resort(name) } else { name.into() }
        };
        Ok(self.algorithms.iter().map(algorithm).collect())
    }

    fn plan(&self, _: &Descriptor, algorithm: &str) -> Result<Box<dyn Plan>> {
        self.planned.lock().unwrap().push(algorithm.to_owned());
        Ok(Box::new(Product(algorithm.to_owned(), self.now.clone())))
    }
}

impl Plan for Product {
    fn is_reproducible(&self) -> bool {
        !self.0.contains("racy")
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Self(name, now) = self;
        now.fetch_add(name.rsplit(' ').next().unwrap().parse().unwrap(), SeqCst);
        // SAFETY: they are three dense squares of `f32`, and only the last is written.
        let (a, b, out) = unsafe {
            let [a, b, out] = [0, 1, 2].map(|index| arguments[index].cast::<[[f32; SIDE]; SIDE]>());
            (&*a, &*b, &mut *out)
        };
        let rows =
            if name.contains("idle") { 0 } else { SIDE - usize::from(name.contains("short")) };
        for (i, j) in (0..rows).flat_map(|i| (0..SIDE).map(move |j| (i, j))) {
            let sum: f32 = (0..SIDE).map(|k| a[i][k] * b[k][j]).sum();
            out[i][j] = if name.contains("coarse") {
                stream_executor::f16::from_f32(sum).into()
            } else {
                sum
            };
        }
        Ok(())
    }
}

/// A device that does its work at once, and whose events read the scripted clock.
fn device(algorithms: &'static [&'static str]) -> (Device, Scripted) {
    let library = Scripted { algorithms, now: Arc::default(), planned: Arc::default() };
    let (now, stamps) = (library.now.clone(), Arc::<Mutex<Vec<(usize, u64)>>>::default());
    let mut platform = MockPlatform::new();
    platform.expect_devices().returning(|| Ok(vec![DeviceInfo::new("Scripted", "none", 1 << 30)]));
    platform.expect_open().returning(move |_| {
        let (mut device, now, recorded, stamps) =
            (MockDevice::new(), now.clone(), stamps.clone(), stamps.clone());
        device.expect_allocate().returning(|_, bytes| Memory::host(bytes));
        device.expect_create_stream().returning(move || {
            let (mut stream, now, recorded) = (MockStream::new(), now.clone(), recorded.clone());
            // SAFETY: all earlier work is done, and all memory is the host's.
            stream.expect_copy().returning(|_, to, from, bytes| unsafe {
                to.copy_from(from, bytes);
                Ok(())
            });
            // SAFETY: this stream does its work at once, so all earlier work is done.
            stream
                .expect_launch()
                .returning(|launch| unsafe { launch.run(NativeStream::default()) });
            stream.expect_zero().returning(|_, _| Ok(()));
            stream.expect_record().returning(move |event| {
                recorded.lock().unwrap().push((std::ptr::from_ref(event).addr(), now.load(SeqCst)));
                Ok(())
            });
            stream.expect_synchronize().returning(|| Ok(()));
            Ok(stream)
        });
        device.expect_create_event().returning(move |_| {
            let (mut event, stamps) = (MockEvent::new(), stamps.clone());
            // A span ends with the next record after its start.
            event.expect_elapsed_since().returning(move |start| {
                let stamps = stamps.lock().unwrap();
                let at = stamps
                    .iter()
                    .rposition(|stamp| stamp.0 == std::ptr::from_ref(start).addr())
                    .unwrap();
                Ok(Duration::from_micros(stamps[at + 1].1 - stamps[at].1))
            });
            Ok(event)
        });
        Ok(device)
    });
    let factory = library.clone();
    let plugin = OnePlugin::new(|to| {
        to.platform("scripted", -1, platform);
        to.factory("scripted", &Kind::BLAS, "scripted", factory);
    });
    (Registry::with(&plugin).unwrap().open("scripted").unwrap(), library)
}

/// The algorithm that is taken, those that were built, and the warnings.
fn choose(algorithms: &'static [&'static str], options: Options) -> (String, usize, String) {
    let ((device, library), square) = (device(algorithms), Layout::dense(F32, [SIDE; 2]));
    let gemm = Descriptor::new("gemm")
        .read("a", square.clone())
        .read("b", square.clone())
        .write("out", square);
    let mut chosen = String::new();
    let log = warnings(|| {
        chosen = device
            .with_options(options)
            .blas()
            .unwrap()
            .plan(&gemm)
            .unwrap()
            .algorithm()
            .to_owned();
    });
    (chosen, library.planned.lock().unwrap().len(), log)
}

#[test]
fn the_fastest_is_taken_and_a_last_resort_is_not_even_built() {
    let outcome = choose(&["a 900", "b 600", "c 700", "last 1"], Options::default());
    assert_eq!(outcome, ("b 600".to_owned(), 3, String::new()));
}

#[test]
fn a_wrong_answer_is_rejected_however_fast_and_early() {
    let (chosen, _, log) =
        choose(&["short 1", "idle 1", "coarse 1", "right 900"], Options::default());
    assert_eq!(chosen, "right 900");
    assert!(
        ["short", "idle", "coarse"].iter().all(|flaw| log.contains(&format!("rejected {flaw}"))),
        "{log}"
    );
    assert_eq!(choose(&["short 1", "idle 1", "last 900"], Options::default()).0, "last 900");
}

#[test]
fn a_wrong_answer_is_rejected_for_a_folded_thunk_too() {
    let (device, _library) = device(&["idle 1", "right 900"]);
    let p = ProgramBuilder::new();
    let w = p.constant("w", F32, [SIDE; 2]);
    p.output("y", p.input("x", F32, [1, SIDE]).matmul(w.matmul(w).emit()).emit());
    let w = stream_executor::Tensor::new([SIDE; 2], &vec![0f32; SIDE * SIDE]).unwrap();
    let data = Tensors::from_iter([("w", w)]);
    let log = warnings(|| drop(p.build().unwrap().initialize(&device, &data).unwrap()));
    assert!(log.contains("rejected idle"), "{log}");
}

#[test]
fn with_no_answer_to_trust_the_first_is_taken_with_a_warning() {
    let (chosen, _, log) = choose(&["idle 900", "idle 1", "last idle 1"], Options::default());
    assert!(
        chosen == "idle 900" && log.contains("first choice") && log.lines().count() == 1,
        "{log}"
    );
}

#[test]
fn no_budget_and_the_deterministic_mode_time_nothing() {
    let algorithms = &["racy 900", "slow 800", "fast 1"];
    let untuned = choose(algorithms, Options::default().tuning_budget(Duration::ZERO));
    assert_eq!(untuned, ("racy 900".to_owned(), 1, String::new()));
    let deterministic = choose(algorithms, Options::default().deterministic(true));
    assert_eq!(deterministic, ("slow 800".to_owned(), 2, String::new()));
}

#[test]
fn thunks_with_the_same_op_and_shapes_are_tuned_once_and_progress_is_told() {
    let ((device, library), p) = (device(&["a 900", "b 600"]), ProgramBuilder::new());
    let x = p.input("x", F32, [SIDE; 2]);
    p.output("y", (0..5).fold(x, |y, _| y.matmul(x).emit()));
    let stages = Arc::<Mutex<Vec<_>>>::default();
    let noted = stages.clone();
    let options =
        Options::default().on_progress(move |progress| noted.lock().unwrap().push(progress.stage));
    let executable =
        p.build().unwrap().initialize(&device.with_options(options), &Tensors::new()).unwrap();
    assert!(executable.thunks().iter().all(|thunk| thunk.algorithm == "b 600"));
    assert_eq!(*library.planned.lock().unwrap(), ["a 900", "b 600"]);
    assert_eq!(
        stages.lock().unwrap()[..3],
        ["building plans", "compiling and warming up", "tuning"]
    );
}
