//! Programs that are replayed as graphs, on the double and on this machine's GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use stream_executor::DType::{F32, I32};
use stream_executor::program::{InitializedThunk, Role, Store, Thunk};
use stream_executor::{
    Buffer, Combine, Descriptor, Device, Program, Result, Stream, Tensor, Tensors, Value,
};
use stream_executor_examples::Harness;

use crate::programs::{self, Sketch};
use crate::support::{assert_matches_cpu, compute, data, double, open, warnings};

/// Three thunks that cannot be fused, which reverse their input's transposition and add 1 to it.
fn three_thunks(x: Value<'_>) -> Value<'_> {
    x.transpose().copy().transpose().map("x + 1").transpose().copy().transpose()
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
    // The second size is too large for a mirror.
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

#[test]
fn a_runtime_that_loses_branches_still_replays_the_thunks_in_a_row() {
    with_bad_graphs(&["side"], |device| {
        let mut harness = Harness::new(&branches(), device, &data(&branches())).unwrap();
        harness.run().unwrap();
        let found = harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap();
        assert_matches_cpu(&branches(), &found);
        assert!(harness.executable().thunks()[0].is_in_graph);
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
    // The graph has five kernels, and the five after those are its twin's.
    with_bad_graphs(&["lose:6", "lose:10", "once:8"], |device| {
        let log = warnings(|| assert!(!accumulates(device)));
        assert!(log.contains("replay differs"), "{log}");
    });
}

#[test]
fn a_state_with_no_room_for_a_substitute_still_gets_its_graph() {
    double("gfx90a").run(|| {
        let device = open("rocm").unwrap();
        device.set_memory_limit(6 << 20).unwrap();
        let program = Sketch::program(|s| {
            let table = s.0.state("table", F32, [1 << 19, 2]);
            let row = s.0.input("row", I32, [1]);
            table.scatter(row, three_thunks(table.gather(row)));
        });
        assert!(program.initialize(&device, &Tensors::new()).unwrap().thunks()[0].is_in_graph);
    });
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
