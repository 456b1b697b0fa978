//! Collectives over the double of RCCL, and copies between GPUs.

use std::time::Duration;
use std::{env, fs, thread};

use stream_executor::DType::{F32, I32};
use stream_executor::{Combine, Error, Executable, Program, Registry, Replicas, Result, Tensors};

use crate::programs::Sketch;
use crate::support::{Machine, assert_matches_cpu, compute, double};

/// From `x0`, 6 of `f32`, to `y`, 12 of them, through every collective on three replicas.
fn every_collective() -> Program {
    Sketch::program(|s| {
        let x = s.input(F32, &[3, 2]);
        let share = x.all_reduce(Combine::Max).reduce_scatter(Combine::Sum);
        let root = x.transpose().cast(I32).broadcast_from(1).cast(F32).transpose();
        let y = s.0.temp(F32, [2, 3, 2]);
        y.at(0, 0).assign(share.all_gather(3));
        y.at(0, 1).assign(root + (x * 3.0).all_reduce(Combine::Mean));
        s.0.output("y", y);
    })
}

fn start(names: &str, timeout: Duration) -> Result<Vec<Executable>> {
    let replicas = Replicas::new(Registry::discover()?.open_list(names, &[], None)?);
    every_collective().initialize_replicas(&replicas.timeout(timeout), &Tensors::new())
}

fn execute_all(replicas: &mut [Executable]) -> Vec<Result<Vec<f32>>> {
    let execute = |replica: &mut Executable| {
        let device = replica.device().clone();
        let x: Vec<_> = (0..6).map(|i| (i + 10 * device.rank()) as f32).collect();
        let (stream, x, mut y) = (device.stream()?, device.upload(&x)?, device.zeros(F32, 12)?);
        (0..2).try_for_each(|_| replica.execute(&stream, &[("x0", &x)], &mut [("y", &mut y)]))?;
        y.to_vec()
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            replicas.iter_mut().map(|it| scope.spawn(move || execute(it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

const THREE: &str = "rocm:2,rocm:0,rocm:1";

#[test]
fn three_gpus_give_every_collectives_answer_and_then_let_go_of_rccl() {
    let run = double("gfx90a,gfx90a,gfx90a").run(|| {
        let expected = (0..6).map(|i| 60 + 3 * i).chain((0..6).map(|i| 40 + 4 * i));
        for found in execute_all(&mut start(THREE, Replicas::DEFAULT_TIMEOUT).unwrap()) {
            let found = found.unwrap();
            assert!(
                found.iter().zip(expected.clone()).all(|(a, b)| (a - b as f32).abs() < 1e-4),
                "{found:?}"
            );
        }
    });
    if let Some(run) = run {
        let count = |call| run.calls.lines().filter(|line| line.starts_with(call)).count();
        assert_eq!((count("ncclCommDestroy"), count("ncclCommAbort")), (3, 0));
        // Nothing is compiled or loaded once any collective may be in flight.
        let (_, later) = run.calls.split_once("ncclAllGather").unwrap();
        assert!(!later.contains("hipModuleLoadData") && !later.contains("hiprtc"));
    }
}

#[test]
fn a_replica_that_never_executes_times_the_others_out() {
    let run = double("gfx90a,gfx90a,gfx90a").through(&["timeout", "120"]).run(|| {
        // Compiling may take longer than the timeout that is to run out, so that is done ahead.
        drop(start(THREE, Replicas::DEFAULT_TIMEOUT).unwrap());
        let mut replicas = start(THREE, Duration::from_secs(4)).unwrap();
        for outcome in execute_all(&mut replicas[1..]) {
            assert_eq!(outcome.unwrap_err().code(), "timeout");
        }
        assert_eq!(execute_all(&mut replicas[..1]).remove(0).unwrap_err().code(), "timeout");
        let device = replicas[1].device();
        assert_eq!(device.upload(&[7]).unwrap().to_vec::<i32>().unwrap(), [7]);
    });
    assert!(run.is_none_or(|run| run.calls.matches("\nncclCommAbort").count() == 3));
}

#[test]
fn on_rocm_6_one_thread_enqueues_the_collectives_of_every_replica() {
    let machine = Machine::new(&["double", "--rocm", "6", "--gpus", "gfx90a,gfx90a,gfx90a"]);
    machine.through(&["timeout", "120"]).run(|| {
        let mut replicas = start(THREE, Duration::from_secs(30)).unwrap();
        let prepare = |replica: &Executable| {
            let device = replica.device();
            let x = device.upload(&[1f32; 6]).unwrap();
            (device.stream().unwrap(), x, device.zeros(F32, 12).unwrap())
        };
        let mut prepared: Vec<_> = replicas.iter().map(prepare).collect();
        for (replica, (stream, x, y)) in replicas.iter_mut().zip(&mut prepared) {
            replica.execute(stream, &[("x0", x)], &mut [("y", y)]).unwrap();
        }
        for (_, _, y) in &prepared {
            assert_eq!(y.to_vec::<f32>().unwrap()[..6], [3.0; 6]);
        }
    });
}

#[test]
fn a_failure_of_any_call_into_rccl_reaches_every_replica() {
    for call in
        ["ncclGetUniqueId", "ncclCommInitRankConfig:2", "ncclAllGather:2", "ncclBroadcast:5"]
    {
        let machine = double("gfx90a,gfx90a,gfx90a").env("ROCM_STANDIN_FAIL", call);
        let run = machine.through(&["timeout", "120"]).run(|| {
            let outcomes = start(THREE, Duration::from_secs(4))
                .map_or_else(|error| vec![Err(error)], |mut replicas| execute_all(&mut replicas));
            for error in outcomes.into_iter().map(Result::unwrap_err) {
                assert!(
                    error.code() == "device-failure" && error.to_string().contains("RCCL"),
                    "{error}"
                );
            }
        });
        if run.is_none() {
            return;
        }
    }
}

#[test]
fn without_rccl_only_collectives_are_unavailable() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"cp -a "$ROCM_STANDIN_LIBRARIES"/. "$0" && rm "$0"/librccl* && LD_LIBRARY_PATH=$0 exec "$@""#;
    double("gfx90a,gfx90a,gfx90a")
        .through(&["sh", "-c", script, folder.path().to_str().unwrap()])
        .run(|| {
            assert!(!fs::exists(env::var("LD_LIBRARY_PATH").unwrap() + "/librccl.so.1").unwrap());
            let error = start(THREE, Replicas::DEFAULT_TIMEOUT).unwrap_err();
            assert!(
                error.code() == "provider-unavailable"
                    && error.to_string().contains("install RCCL"),
                "{error}"
            );
            let (device, program) =
                (crate::support::open("auto").unwrap(), crate::programs::every_kind());
            assert_eq!(device.platform(), "rocm");
            assert_matches_cpu(&program, &compute(&program, &device).unwrap());
        });
}

#[test]
fn a_copy_from_another_gpu_waits_for_what_writes_its_source() {
    double("gfx90a,gfx1100").run(|| {
        let registry = Registry::discover().unwrap();
        let [from, to] = ["rocm:0", "rocm:1"].map(|name| registry.open(name).unwrap());
        let (writer, reader) = (from.stream().unwrap(), to.stream().unwrap());
        let (mut source, mut copy) = (from.zeros(I32, 2).unwrap(), to.zeros(I32, 2).unwrap());
        let values = from.upload(&[4, 5]).unwrap();
        writer.copy(&mut source, &values).unwrap();
        reader.copy(&mut copy, &source).unwrap();
        writer.zero(&mut source).unwrap();
        writer.synchronize().unwrap();
        assert_eq!(copy.to_vec::<i32>().unwrap(), [4, 5]);
        assert!(matches!(writer.copy(&mut copy, &source), Err(Error::InvalidArgument { .. })));
    });
}

#[test]
fn each_process_of_a_job_takes_a_usable_gpu_of_its_own() {
    double("gfx90a,gfx1036,gfx90a").run(|| {
        let registry = Registry::discover().unwrap();
        let open =
            |names, rank| registry.open_list(names, &[], Some(rank)).unwrap()[0].name().to_owned();
        let taken = [open("auto", 0), open("auto", 1), open("rocm", 2), open("rocm:0", 1)];
        assert_eq!(taken, ["rocm:0", "rocm:2", "rocm:0", "rocm:0"]);
    });
}
