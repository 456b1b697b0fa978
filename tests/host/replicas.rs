//! Replicas never hang, whatever one of them does.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use stream_executor::DType::F32;
use stream_executor::program::{InitializedThunk, Thunk};
use stream_executor::{
    Buffer, Combine, Descriptor, Device, Error, Executable, Layout, Program, ProgramBuilder,
    Replicas, Result, Stream, Tensors,
};
use stream_executor_mock::{CallKind, Fault, MockPlatform};

use crate::support::{cpus, execute, mocks, on_threads, summing};

/// For a wait that is meant to run out.
const SHORT: Duration = Duration::from_millis(300);

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A norm that builds its plan only when it executes, as XLA's did.
#[derive(Clone)]
struct LateNorm;

impl Thunk for LateNorm {
    type Initialized = Self;

    fn initialize(&self, _: &Device, _: &Descriptor) -> Result<Self> {
        Ok(Self)
    }
}

impl InitializedThunk for LateNorm {
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        let row = Layout::dense(F32, [8]);
        let norm = Descriptor::new("norm").read("x", row.clone()).write("out", row);
        stream.launch(&stream.device().dnn()?.plan(&norm.set("mode", "layer"))?, reads, writes)
    }
}

fn norm_and_sum(plans_late: bool) -> Program {
    let p = ProgramBuilder::new();
    let (x, normed) = (p.input("x", F32, [8]), p.temp(F32, [8]));
    match plans_late {
        true => p.thunk("late", LateNorm, &[("x", x)], &[("out", normed)]),
        false => x.layer_norm().emit_into(normed),
    }
    p.output("y", normed.all_reduce(Combine::Sum).rms_norm().emit());
    p.build().unwrap()
}

/// Replica 0 starts only when another is already waiting in the collective.
fn execute_with_a_straggler(
    mock: &MockPlatform,
    replicas: Vec<Executable>,
) -> Vec<Result<Vec<f32>>> {
    mock.take_calls();
    on_threads(replicas, |mut replica| {
        if replica.device().rank() == 0 {
            wait_until(|| mock.calls().iter().any(|call| call.subject == "all_reduce"));
        }
        execute(&mut replica, &[0.0; 8])
    })
}

#[test]
fn plans_that_block_during_collectives_are_all_built_before_the_first() {
    let (mock, devices) = mocks(4);
    mock.stall_plans_during_collectives();
    // One replica is far behind with its plans when the others could start to warm up.
    let is_first = AtomicBool::new(true);
    mock.on_call(move |call| {
        if call.subject == "norm" && is_first.swap(false, SeqCst) {
            thread::sleep(SHORT);
        }
        Ok(())
    });
    let replicas = Replicas::new(devices).timeout(Duration::from_secs(20));
    let replicas = norm_and_sum(false).initialize_replicas(&replicas, &Tensors::new()).unwrap();

    let calls = mock.calls();
    let last_plan = calls.iter().rposition(|call| call.kind == CallKind::Plan).unwrap();
    let launches = |op| {
        calls[last_plan..]
            .iter()
            .filter(|call| call.kind == CallKind::Launch && call.subject == op)
            .count()
    };
    assert_eq!(
        (launches("all_reduce"), launches("all_gather"), mock.count(CallKind::Launch)),
        (4, 8, 12)
    );
    assert!(execute_with_a_straggler(&mock, replicas).iter().all(Result::is_ok));
    assert_eq!(mock.count(CallKind::Plan), 0);
}

#[test]
fn a_control_that_plans_late_stalls_until_the_timeout() {
    let (mock, devices) = mocks(4);
    mock.stall_plans_during_collectives();
    let replicas = Replicas::new(devices).timeout(Duration::from_secs(2));
    let replicas = norm_and_sum(true).initialize_replicas(&replicas, &Tensors::new()).unwrap();
    for outcome in execute_with_a_straggler(&mock, replicas) {
        assert_eq!(outcome.unwrap_err().code(), "timeout");
    }
}

#[test]
fn a_second_program_initializes_once_a_stuck_collective_has_timed_out() {
    let (mock, devices) = mocks(2);
    mock.stall_plans_during_collectives();
    let replicas = Replicas::new(devices).timeout(Duration::from_secs(2));
    let mut first = summing(1).initialize_replicas(&replicas, &Tensors::new()).unwrap();
    mock.take_calls();
    thread::scope(|scope| {
        let stuck = scope.spawn(|| execute(&mut first[0], &[1.0]));
        wait_until(|| mock.count(CallKind::Launch) > 0);
        let second = summing(2).initialize_replicas(&replicas, &Tensors::new()).unwrap();
        assert_eq!(stuck.join().unwrap().unwrap_err().code(), "timeout");
        on_threads(second, |mut replica| execute(&mut replica, &[1.0, 2.0]).unwrap());
    });
}

#[test]
fn a_replica_that_is_stuck_in_its_plugin_is_named() {
    let (mock, devices) = mocks(3);
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(Some(released));
    mock.on_call(move |call| {
        let stuck = released.lock().unwrap().take_if(|_| call.subject == "all_reduce");
        stuck.inspect(|released| _ = released.recv());
        Ok(())
    });
    let replicas = Replicas::new(devices).timeout(Duration::from_secs(2));
    let error = summing(1).initialize_replicas(&replicas, &Tensors::new()).unwrap_err();
    assert!(
        matches!(&error, Error::Timeout { subject, .. } if subject.contains("on mock:")),
        "{error}"
    );
    assert_eq!((mock.count(CallKind::AbortGroup), mock.count(CallKind::Launch)), (3, 0));
    drop((release, replicas));
    wait_until(|| mock.live_objects() == 0);
}

#[test]
fn a_replica_that_fails_releases_the_others_with_its_rank_and_cause() {
    let (mock, devices) = mocks(3);
    let program = norm_and_sum(false);
    let replicas = program.initialize_replicas(&Replicas::new(devices), &Tensors::new()).unwrap();
    mock.take_calls();
    let outcomes = on_threads(replicas, |mut replica| {
        if replica.device().rank() == 1 {
            wait_until(|| mock.count(CallKind::Launch) == 4);
            mock.fail_next(CallKind::Launch, Fault::Failed("it fell off the bus".into()));
        }
        execute(&mut replica, &[0.0; 8])
    });
    for error in outcomes.into_iter().map(Result::unwrap_err) {
        assert!(
            matches!(&error, Error::ReplicaFailed { rank: 1, cause, .. } if cause.to_string().contains("bus")),
            "{error}"
        );
    }
}

#[test]
fn what_another_stream_makes_of_a_failed_collective_fails_too() {
    let replicas = Replicas::new(cpus(2)).timeout(Duration::from_secs(2));
    let mut replicas = summing(1).initialize_replicas(&replicas, &Tensors::new()).unwrap();
    let device = replicas[0].device().clone();
    let [x, mut y, mut copy] = [(); 3].map(|()| device.zeros(F32, 1).unwrap());
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    replicas[0].execute(&first, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    second.copy(&mut copy, &y).unwrap();
    let error = copy.to_vec::<f32>().unwrap_err();
    assert!(error.code() == "timeout" && error.to_string().contains("replica 1"), "{error}");
    // The device itself is as good as before.
    assert_eq!(device.upload(&[7]).unwrap().to_vec::<i32>().unwrap(), [7]);
}

#[test]
fn a_replica_that_is_dropped_fails_those_that_wait_for_it() {
    let mut replicas =
        summing(1).initialize_replicas(&Replicas::new(cpus(2)), &Tensors::new()).unwrap();
    replicas.pop();
    let error = execute(&mut replicas[0], &[1.0]).unwrap_err();
    assert!(error.to_string().contains("replica 1 has left"), "{error}");
}

#[test]
fn sixty_four_replicas_with_seeded_delays_and_failures_never_hang() {
    let (mut finished, mut failed_early, mut failed_late) = (0, 0, 0);
    for seed in 0..24u64 {
        let (mock, devices) = mocks(64);
        mock.stall_plans_during_collectives();
        let mut rng = fastrand::Rng::with_seed(seed);
        let (kind, calls) = rng
            .choice([
                (CallKind::Join, 64),
                (CallKind::Plan, 4 * 64),
                (CallKind::Allocate, 6 * 64),
                (CallKind::Launch, 3 * 64),
                (CallKind::Launch, 12 * 64),
                (CallKind::Synchronize, 16 * 64),
            ])
            .unwrap();
        if seed % 4 > 0 {
            mock.fail_after(kind, rng.usize(..calls), Fault::Failed("seeded".into()));
        }
        let rng = Mutex::new(rng);
        mock.on_call(move |_| {
            let roll = rng.lock().unwrap().u64(..1000);
            thread::sleep(Duration::from_micros(roll.saturating_sub(990) * 500));
            Ok(())
        });

        let replicas = Replicas::new(devices).timeout(Duration::from_secs(30));
        let outcomes = match norm_and_sum(false).initialize_replicas(&replicas, &Tensors::new()) {
            Ok(all) => on_threads(all, |mut replica| {
                (0..3).try_for_each(|_| execute(&mut replica, &[0.0; 8]).map(drop))
            }),
            Err(error) => {
                failed_early += 1;
                vec![Err(error)]
            }
        };
        let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        assert!(errors.iter().all(|error| error.code() == "device-failure"), "{seed}: {errors:?}");
        assert!(seed % 4 > 0 || errors.is_empty(), "{seed}: {errors:?}");
        finished += usize::from(errors.is_empty());
        failed_late += usize::from(outcomes.len() > 1 && !errors.is_empty());
        drop(replicas);
        wait_until(|| mock.live_objects() == 0);
    }
    assert!(
        finished >= 6 && failed_early > 0 && failed_late > 0,
        "{finished}, {failed_early}, {failed_late}"
    );
}
