//! Programs that are replayed as graphs, on the double and on this machine's GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use stream_executor::DType::{F32, I32};
use stream_executor::program::{InitializedThunk, Role, Store, Thunk};
use stream_executor::{
    Buffer, Combine, Descriptor, Device, Error, Program, Result, Stream, Tensor, Tensors, Value,
};
use stream_executor_examples::Harness;

use crate::programs::{self, Sketch};
use crate::support::{
    as_written, assert_matches_cpu, compute, data, double, open, untuned, warnings,
};

/// Three thunks that cannot be fused, which add 1 to their input.
fn three_thunks(x: Value<'_>) -> Value<'_> {
    let plus_one = x.unsqueeze(0).sum([0]).map("x + 1");
    plus_one.unsqueeze(0).sum([0])
}

/// Copies its input, and counts its executions in a host callback.
#[derive(Clone)]
struct Counter(Arc<AtomicUsize>);

impl Thunk for Counter {
    type Initialized = Self;

    fn initialize(&self, _: &Device, _: &Descriptor) -> Result<Self> {
        Ok(self.clone())
    }
}

impl InitializedThunk for Counter {
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        let count = self.0.clone();
        stream.copy(writes[0].1, reads[0].1)?;
        stream.call_host(move || _ = count.fetch_add(1, SeqCst))
    }
}

fn assert_replays_with_other_buffers(device: &Device) {
    // The second size is too large for a staging buffer.
    for columns in [5, 150_000] {
        let count = Arc::<AtomicUsize>::default();
        let program = Sketch::program(|s| {
            let (total, passed) =
                (s.0.state("total", F32, [2, columns]), s.0.temp(F32, [2, columns]));
            let x = three_thunks(three_thunks(s.input(F32, &[2, columns]))).copy();
            s.0.thunk("count", Counter(count.clone()), &[("x", x)], &[("out", passed)]);
            let shared = three_thunks(passed).all_reduce(Combine::Sum);
            s.0.map("a + b", &[("a", total), ("b", three_thunks(shared))]).emit_into(total);
            s.0.output("y", total);
            s.0.buffer("half", Role::Output, F32, [2]).at(0, 1).assign(total.at(0, 0).at(0, 0));
            _ = three_thunks(total);
        });
        let mut executable = program.initialize(device, &Tensors::new()).unwrap();
        let replayed = executable.thunks().iter().filter(|thunk| thunk.is_in_graph).count();
        assert!(
            replayed >= 12 && executable.thunks()[0].is_in_graph == (columns == 5),
            "{replayed}"
        );

        let streams = [device.stream().unwrap(), device.stream().unwrap()];
        let results =
            [1.0f32, 10.0, 100.0].into_iter().zip(streams.iter().cycle()).map(|(value, stream)| {
                let x = device.upload(&vec![value; 2 * columns]).unwrap();
                let (mut y, mut half) =
                    (device.zeros(F32, 2 * columns).unwrap(), device.upload(&[7.0f32; 2]).unwrap());
                executable
                    .execute(stream, &[("x0", &x)], &mut [("y", &mut y), ("half", &mut half)])
                    .unwrap();
                (y, half)
            });
        for ((y, half), total) in results.collect::<Vec<_>>().into_iter().zip([5.0, 19.0, 123.0]) {
            assert!(y.to_vec::<f32>().unwrap().iter().all(|&value| value == total));
            assert_eq!(half.to_vec::<f32>().unwrap(), [7.0, total]);
        }
        assert_eq!(count.load(SeqCst), 3);
    }
}

#[test]
fn graphs_take_other_buffers_around_callbacks_and_collectives() {
    double("gfx90a").run(|| assert_replays_with_other_buffers(&open("rocm").unwrap()));
}

/// Branches with plans of their own, whose temporaries take each other's memory.
fn branches() -> Program {
    Sketch::program(|s| {
        let mut x = s.input(F32, &[8, 16]);
        for _ in 0..3 {
            let branch = |width| {
                let up = x.matmul(s.constant(F32, &[16, width])).emit().softmax();
                up.matmul(s.constant(F32, &[width, 16])).emit()
            };
            let [a, b, c] = [4, 8, 12].map(branch);
            x = s.0.map("a + b * c", &[("a", a), ("b", b), ("c", c)]).emit().layer_norm().emit();
        }
        s.0.output("y", x);
    })
}

fn assert_captures_beside_a_busy_thread(device: &Device) {
    let is_done = AtomicBool::new(false);
    let log = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                assert_matches_cpu(
                    &programs::every_kind(),
                    &compute(&programs::every_kind(), device).unwrap(),
                );
            }
        });
        let found = scope.spawn(|| {
            warnings(|| {
                (0..5).for_each(|_| {
                    assert_matches_cpu(&branches(), &compute(&branches(), device).unwrap())
                })
            })
        });
        let log = found.join();
        is_done.store(true, SeqCst);
        log.unwrap()
    });
    assert_eq!(log, "");
}

#[test]
fn branches_are_captured_while_another_thread_plans_allocates_and_waits() {
    let run = double("gfx90a").run(|| assert_captures_beside_a_busy_thread(&open("rocm").unwrap()));
    assert!(run.is_none_or(|run| run.calls.contains("hipStreamWaitEvent")));
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_work_on_this_machines_gpu() {
    assert_replays_with_other_buffers(&open("auto").unwrap());
    assert_captures_beside_a_busy_thread(&open("auto").unwrap());
    assert_nan_and_races_keep_their_graphs(&open("auto").unwrap());
    assert_eq!(warnings(|| assert!(accumulates(&open("auto").unwrap()))), "");
}

#[test]
fn without_graphs_a_program_still_runs_and_says_so() {
    double("gfx90a").env("ROCM_STANDIN_FAIL", "hipStreamEndCapture:*").run(|| {
        let device = open("rocm").unwrap();
        let log =
            warnings(|| assert_matches_cpu(&branches(), &compute(&branches(), &device).unwrap()));
        assert!(log.contains("one by one") && log.lines().count() == 1, "{log}");
    });
}

/// Runs `body` on a runtime with each of these faults in turn.
fn with_bad_graphs(faults: &[&str], body: impl Fn(&Device)) {
    for fault in faults {
        let machine = double("gfx90a").env("ROCM_STANDIN_BAD_GRAPH", fault);
        if machine.run(|| body(&open("rocm").unwrap())).is_none() {
            return;
        }
    }
}

#[test]
fn a_graph_that_loses_a_kernel_is_dropped_with_a_warning() {
    with_bad_graphs(&["lose:1", "lose:3", "lose:5", "once:2"], |device| {
        let program = Sketch::program(|s| {
            s.0.output("y", three_thunks(three_thunks(s.input(F32, &[2, 5]))));
        });
        let log = warnings(|| assert_matches_cpu(&program, &compute(&program, device).unwrap()));
        assert!(log.contains("replay differs") && log.lines().count() == 1, "{log}");
    });
}

/// Asserts that the check drops the graph of `program`, with each thunk on its own and untuned.
fn assert_graph_is_dropped(program: &Program, device: &Device) {
    let device = device.with_options(as_written().tuning_budget(Duration::ZERO).fusion(false));
    let log = warnings(|| {
        let executable = program.initialize(&device, &data(program)).unwrap();
        assert!(executable.thunks().iter().all(|thunk| !thunk.is_in_graph));
    });
    assert!(log.contains("replay differs"), "{log}");
}

#[test]
fn a_kernel_that_is_lost_after_a_scatter_is_noticed() {
    with_bad_graphs(&["lose:4"], |device| {
        let program = Sketch::program(|s| {
            let table = s.input(F32, &[4]).map("x + 1");
            table.scatter(s.input(I32, &[2]), s.input(F32, &[2]));
            s.0.output("y", table.map("x * 2").map("x + 3").map("x * 5").map("x"));
        });
        assert_graph_is_dropped(&program, device);
    });
}

/// A convolution by MIOpen, whose plans are not reproducible.
fn convolved<'a>(s: &'a Sketch, x: Value<'a>) -> Value<'a> {
    x.conv(s.constant(F32, &[8, 3, 3, 8])).pad(1).emit()
}

#[test]
fn a_kernel_that_is_lost_between_a_vendors_call_and_an_argmax_is_noticed() {
    with_bad_graphs(&["lose:2"], |device| {
        let program = Sketch::program(|s| {
            let squares = convolved(s, s.input(F32, &[1, 8, 8, 8])).map("x * x");
            s.0.output("y", squares.argmax(3).map("x"));
        });
        assert_graph_is_dropped(&program, device);
    });
}

#[test]
fn a_small_term_that_is_lost_beside_a_vendors_call_is_noticed() {
    with_bad_graphs(&["lose:2"], |device| {
        let program = Sketch::program(|s| {
            let x = s.input(F32, &[1, 8, 8, 8]);
            let terms = [("a", convolved(s, x)), ("b", x.map("x * x"))];
            s.0.output("y", s.0.map("a + 0.005 * b", &terms).emit().map("x"));
        });
        assert_graph_is_dropped(&program, device);
    });
}

#[test]
fn a_slow_graph_is_checked_in_one_round() {
    let run = double("gfx90a").env("ROCM_STANDIN_BAD_GRAPH", "slow:1").run(|| {
        let program = Sketch::program(|s| {
            s.0.output("y", three_thunks(three_thunks(s.input(F32, &[2, 5]))));
        });
        program.initialize(&untuned(&open("rocm").unwrap()), &Tensors::new()).unwrap();
    });
    let Some(run) = run else { return };
    // One replay is timed, and one is checked.
    assert_eq!(run.calls.lines().filter(|line| line.starts_with("hipGraphLaunch")).count(), 2);
}

#[test]
fn a_runtime_that_loses_branches_still_replays_the_thunks_in_a_row() {
    with_bad_graphs(&["side"], |device| {
        let log = warnings(|| {
            let mut harness = Harness::new(&branches(), device, &data(&branches())).unwrap();
            harness.run().unwrap();
            let found = harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap();
            assert_matches_cpu(&branches(), &found);
            assert!(harness.executable().thunks()[0].is_in_graph);
        });
        assert!(log.contains("dropping a graph with branches"), "{log}");
        assert_eq!(log.lines().count(), 1, "{log}");
    });
}

/// Has two programs add to a row of one state, the second initialized after the first has run.
/// Checks the state, and says whether the first was a graph.
fn accumulates(device: &Device) -> bool {
    let program = Sketch::program(|s| {
        let table = s.0.state("table", F32, [3, 2]);
        let row = s.0.input("row", I32, [1]);
        table.scatter(row, three_thunks(table.gather(row)));
    });
    let initial = Tensor::new([3, 2], &[1f32, 2., 3., 4., 5., 6.]).unwrap();
    let data = Tensors::from_iter([("table", initial)]);
    let mut store = Store::new(device, &data);
    let stream = device.stream().unwrap();
    let row = device.upload(&[1i32]).unwrap();

    let mut first = program.initialize_in(&mut store).unwrap();
    first.execute(&stream, &[("row", &row)], &mut []).unwrap();
    let mut second = program.initialize_in(&mut store).unwrap();
    second.execute(&stream, &[("row", &row)], &mut []).unwrap();
    first.execute(&stream, &[("row", &row)], &mut []).unwrap();
    assert_eq!(first.state("table").unwrap().to_vec::<f32>().unwrap(), [1., 2., 6., 7., 5., 6.]);
    first.thunks()[0].is_in_graph
}

#[test]
fn checking_a_graph_leaves_shared_state_as_it_is() {
    double("gfx90a")
        .run(|| assert_eq!(warnings(|| assert!(accumulates(&open("rocm").unwrap()))), ""));
}

#[test]
fn a_wrong_graph_that_uses_state_is_dropped() {
    // The graph has five kernels.
    with_bad_graphs(&["lose:1", "lose:5", "once:3"], |device| {
        let log = warnings(|| assert!(!accumulates(device)));
        assert!(log.contains("replay differs"), "{log}");
    });
}

#[test]
fn a_state_with_no_room_for_a_backup_gets_its_graph_with_a_warning() {
    double("gfx90a").run(|| {
        let device = open("rocm").unwrap();
        device.set_memory_limit(6 << 20).unwrap();
        let program = Sketch::program(|s| {
            let table = s.0.state("table", F32, [1 << 19, 2]);
            let row = s.0.input("row", I32, [1]);
            table.scatter(row, three_thunks(table.gather(row)));
        });
        let log = warnings(|| {
            assert!(program.initialize(&device, &Tensors::new()).unwrap().thunks()[0].is_in_graph);
        });
        assert!(log.contains("goes unchecked"), "{log}");
    });
}

/// Adds 1 to each of two states, in one graph.
fn counts() -> Program {
    Sketch::program(|s| {
        for name in ["first", "second"] {
            let count = s.0.state(name, F32, [2, 3]);
            count.assign(three_thunks(count));
        }
    })
}

#[test]
fn a_program_that_runs_meanwhile_never_sees_the_made_up_state() {
    double("gfx90a").run(|| {
        let device = open("rocm").unwrap();
        let data = Tensors::new();
        let mut store = Store::new(&device, &data);
        let mut running = counts().initialize_in(&mut store).unwrap();
        let stream = device.stream().unwrap();
        let mut executions = 0.0;
        thread::scope(|scope| {
            let initializer = scope.spawn(|| {
                for _ in 0..10 {
                    assert!(counts().initialize_in(&mut store).unwrap().thunks()[0].is_in_graph);
                }
            });
            while !initializer.is_finished() {
                running.execute(&stream, &[], &mut []).unwrap();
                executions += 1.0;
                let count = running.state("second").unwrap().to_vec::<f32>().unwrap();
                assert_eq!(count, [executions; 6]);
            }
        });
        assert!(executions > 0.0);
    });
}

/// Initializes [`counts`] on states that the host holds, while one vendor's call fails.
fn assert_state_outlasts_a_failure() {
    let device = open("rocm").unwrap();
    let values = [1f32, 2., 3., 4., 5., 6.];
    let initial = |name| (name, Tensor::new([2, 3], &values).unwrap());
    let data = Tensors::from_iter(["first", "second"].map(initial));
    let mut store = Store::new(&device, &data);
    let holder = Sketch::program(|s| {
        s.0.state("first", F32, [2, 3]).assign(s.0.state("second", F32, [2, 3]));
    });
    let Ok(holder) = holder.initialize_in(&mut store) else { return };

    let outcome = counts().initialize_in(&mut store);
    if outcome.is_err() {
        eprintln!("initialize failed");
    }
    for name in ["first", "second"] {
        let state = holder.state(name).unwrap();
        // The call that fails may be one of the first read.
        match state.to_vec::<f32>().or_else(|_| state.to_vec()) {
            Ok(found) => assert_eq!(found, values),
            Err(Error::StreamFailed { .. }) if outcome.is_err() => {
                eprintln!("the state is refused")
            }
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn a_call_that_fails_during_the_check_leaves_the_state_as_it_was() {
    for function in
        ["hipGraphLaunch", "hipStreamSynchronize", "hipMemcpyAsync", "hipModuleLaunchKernel"]
    {
        let mut errors = 0;
        for call in 1.. {
            let machine = double("gfx90a").env("ROCM_STANDIN_FAIL", &format!("{function}:{call}"));
            let Some(run) = machine.run(assert_state_outlasts_a_failure) else { return };
            if !run.calls.contains("INJECTED") {
                break;
            }
            errors += usize::from(run.messages.contains("initialize failed"));
            // After a failed wait, nobody knows whether the state was restored.
            let is_refused = run.messages.contains("the state is refused");
            assert!(!is_refused || function == "hipStreamSynchronize", "{function}:{call}");
        }
        assert!(errors >= 2, "{function}");
    }
}

fn assert_nan_and_races_keep_their_graphs(device: &Device) {
    let program = Sketch::program(|s| {
        let x = three_thunks(s.input(F32, &[4096, 5]));
        s.0.output("nan", three_thunks(x.map("log(-abs(x) - 1)")));
        let raced = s.0.fill(F32, [2, 5], "0");
        raced.scatter(s.0.fill(I32, [4096], "1"), x);
        s.0.output("y", three_thunks(raced));
    });
    let log = warnings(|| {
        assert!(program.initialize(device, &Tensors::new()).unwrap().thunks()[0].is_in_graph);
    });
    assert_eq!(log, "");
}

#[test]
fn nan_and_a_scatter_that_races_raise_no_alarm() {
    double("gfx90a").run(|| assert_nan_and_races_keep_their_graphs(&open("rocm").unwrap()));
}
