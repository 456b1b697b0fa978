//! Jobs of several processes. Threads stand in for them, since CPU devices meet only within one.

use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use stream_executor::DType::F32;
use stream_executor::{
    Combine, DeviceInfo, Error, Executable, Job, Kind, Program, ProgramBuilder, Registry, Replicas,
    Result, Tensors,
};
use stream_executor_mock::MockPlatform;

use crate::support::{cpus, execute, on_threads, open_each, summing};

const SHORT: Duration = Duration::from_millis(200);

fn start(
    program: &Program,
    job: Job,
    devices: usize,
    timeout: Duration,
) -> Result<Vec<Executable>> {
    let replicas = Replicas::new(cpus(devices)).in_job(job).timeout(timeout);
    program.initialize_replicas(&replicas, &Tensors::new())
}

fn job(rank: usize, size: usize, path: &Path) -> Job {
    Job::new(rank, size).unwrap().through_file(path)
}

/// Three processes with two devices each add up their ranks. `late` starts after the others.
fn assert_meet(path: &Path, late: usize) {
    on_threads(0..3, |process| {
        thread::sleep(if process == late { SHORT } else { Duration::ZERO });
        let replicas = start(&summing(1), job(process, 3, path), 2, Replicas::DEFAULT_TIMEOUT);
        let totals = on_threads(replicas.unwrap(), |mut replica| {
            let rank = replica.device().rank();
            (rank, execute(&mut replica, &[rank as f32]).unwrap()[0])
        });
        assert_eq!(totals, [(2 * process, 15.0), (2 * process + 1, 15.0)]);
    });
}

#[test]
fn processes_meet_through_a_file_whatever_an_earlier_job_left_there() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.id");
    // What the files hold when two processes of three are killed while they wait for the last.
    let leftovers = thread::scope(|scope| {
        for rank in 0..2 {
            let job = job(rank, 3, &path);
            scope.spawn(move || start(&summing(1), job, 1, 10 * SHORT).unwrap_err());
        }
        loop {
            match fs::read(&path) {
                Ok(bytes) if bytes[bytes.len() - 16..] != [0; 16] => break bytes,
                _ => thread::yield_now(),
            }
        }
    });
    let magic = leftovers.split_inclusive(|&byte| byte == b'\n').next().unwrap();
    for late in 0..3 {
        fs::write(&path, &leftovers).unwrap();
        fs::write(
            path.with_added_extension("1"),
            [magic, &leftovers[leftovers.len() - 16..][..8]].concat(),
        )
        .unwrap();
        fs::write(path.with_added_extension("2"), magic).unwrap();
        assert_meet(&path, late);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_file_with_other_contents_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "weights").unwrap();
    for rank in 0..2 {
        let error = start(&summing(1), job(rank, 2, file.path()), 1, SHORT).unwrap_err();
        assert!(matches!(error, Error::Exchange { .. }), "{error}");
    }
    assert_eq!(fs::read(&file).unwrap(), b"weights");
}

#[test]
fn a_missing_process_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..2 {
        let error =
            start(&summing(1), job(rank, 2, &folder.path().join("id")), 1, SHORT).unwrap_err();
        let missing = format!("process {} did not answer", 1 - rank);
        assert!(
            matches!(&error, Error::Timeout { reason, .. } if reason.contains(&missing)),
            "{error}"
        );
    }
}

#[test]
fn programs_that_differ_only_in_a_custom_calls_kind_are_different_programs() {
    let folder = tempfile::tempdir().unwrap();
    let kinds = [Kind::new("first"), Kind::new("second")];
    let mock = MockPlatform::new().with_kinds(kinds.iter().cloned().chain([Kind::COLLECTIVES]));
    let mock = mock.with_devices(vec![DeviceInfo::new("Mock device", "mock", 1 << 30); 2]);
    let devices = open_each(&Registry::with(&mock).unwrap(), "mock", 2);
    on_threads(0..2, |rank| {
        let p = ProgramBuilder::new();
        let x = p.temp(F32, [4]);
        p.custom_call(&kinds[rank], "draw").write("out", x).emit();
        p.output("y", x.all_reduce(Combine::Sum));
        let job = job(rank, 2, &folder.path().join("id"));
        let replicas = Replicas::new([devices[rank].clone()]).in_job(job);
        let error = p.build().unwrap().initialize_replicas(&replicas, &Tensors::new()).unwrap_err();
        assert!(matches!(error, Error::ReplicaMismatch { .. }), "{error}");
    });
}

#[test]
fn every_process_learns_that_one_has_another_program() {
    let folder = tempfile::tempdir().unwrap();
    on_threads(0..3, |rank| {
        let (program, job) = (summing(1 + rank / 2), job(rank, 3, &folder.path().join("id")));
        let error = start(&program, job, 1, Replicas::DEFAULT_TIMEOUT).unwrap_err();
        let expected = if rank == 2 { 0 } else { 2 };
        assert!(
            matches!(error, Error::ReplicaMismatch { other, .. } if other == expected),
            "{error}"
        );
    });
}

#[test]
fn a_hosts_own_exchange_cannot_hang_or_crash_initialize() {
    let code = |job| start(&summing(1), job, 1, SHORT).unwrap_err().code();
    let job = Job::new(1, 2).unwrap();
    assert_eq!(code(job.clone()), "invalid-argument");
    assert_eq!(code(job.clone().through(|_, _| Err(io::Error::other("no route")))), "io");
    assert_eq!(code(job.clone().through(|_, _| panic!("a bug"))), "io");
    assert_eq!(
        code(job.through(|_, _| loop {
            thread::park()
        })),
        "timeout"
    );
    assert!(Job::new(2, 2).is_err());
}

/// Starts the current test again with only `variables`, and gives the place that it finds there.
fn place_given(variables: &str) -> String {
    const IS_CHILD: &str = "STREAM_EXECUTOR_TEST_PLACE";
    if std::env::var_os(IS_CHILD).is_some() {
        let job = Job::from_environment().unwrap();
        eprint!("{:?}", job.map(|job| (job.rank(), job.size(), job.local_rank())));
        std::process::exit(0);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    child.env_clear().env(IS_CHILD, "1");
    child.envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
    String::from_utf8(child.output().unwrap().stderr).unwrap()
}

#[test]
fn each_launcher_that_speaks_pmi_gives_its_own_local_rank() {
    for local in [
        "SLURM_LOCALID=1",
        "PMI_LOCAL_RANK=1",
        "PALS_LOCAL_RANKID=1",
        "MPI_LOCALRANKID=1 SLURM_LOCALID=0",
    ] {
        assert_eq!(place_given(&format!("PMI_RANK=5 PMI_SIZE=8 {local}")), "Some((5, 8, Some(1)))");
    }
}

#[test]
fn a_batch_script_is_no_process_of_a_job_but_a_step_is() {
    let script = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8";
    assert_eq!(place_given(script), "None");
    assert_eq!(place_given(&format!("{script} SLURM_STEP_ID=0")), "Some((0, 8, Some(0)))");
    assert_eq!(place_given(&format!("{script} SLURM_STEP_NUM_TASKS=2")), "Some((0, 2, Some(0)))");
}
