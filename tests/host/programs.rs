use std::sync::mpsc::{Sender, channel};

use stream_executor::DType::{F32, I32};
use stream_executor::program::{InitializedThunk, Store, Thunk};
use stream_executor::{
    Buffer, Descriptor, Device, Error, Kind, Plan, Program, ProgramBuilder, Registry, Result,
    Stream, Tensor, Tensors,
};
use stream_executor_mock::{CallKind, Fault, MockPlatform};

use crate::support::{allocations, cpu, every_kind, hold, mock};

#[test]
fn no_execution_the_first_included_does_anything_but_launch() {
    let ((mock, device), (program, constants)) = (mock(), every_kind());
    let mut model = program.initialize(&device, &constants).unwrap();
    let (stream, x, mut y) =
        (device.stream().unwrap(), device.zeros(F32, 32).unwrap(), device.zeros(F32, 8).unwrap());
    assert_eq!((mock.count(CallKind::Plan), mock.count(CallKind::Launch)), (5, 0));

    mock.take_calls();
    for _ in 0..3 {
        model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        let calls: Vec<_> =
            mock.take_calls().into_iter().map(|call| (call.kind, call.subject)).collect();
        assert_eq!(
            calls,
            ["conv", "fft", "fft", "gemm", "map"].map(|op| (CallKind::Launch, op.to_owned()))
        );
    }
}

#[test]
fn the_first_execution_neither_waits_nor_touches_the_heap() {
    let (device, (program, constants)) = (cpu(), every_kind());
    let mut model = program.initialize(&device, &constants).unwrap();
    let (stream, x, mut y) = (
        device.stream().unwrap(),
        device.upload(&[1.0f32; 32]).unwrap(),
        device.zeros(F32, 8).unwrap(),
    );
    let release = hold(&stream);
    assert_eq!(
        allocations(|| model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap()),
        0
    );
    drop((model, x, release));
    assert!((y.to_vec::<f32>().unwrap()[0] - 0.92f32.tanh()).abs() < 1e-6);
}

#[test]
fn a_missing_kind_or_constant_fails_before_any_plan_is_built() {
    let (mock, (program, mut constants)) =
        (MockPlatform::new().with_kinds([Kind::BLAS, Kind::DNN, Kind::KERNELS]), every_kind());
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    let error = program.initialize(&device, &constants).unwrap_err();
    assert!(
        matches!(&error, Error::KindNotRegistered { kind, .. } if *kind == Kind::FFT),
        "{error}"
    );

    constants.insert("m", Tensor::new([2, 16], &[0.0f32; 32]).unwrap());
    for data in [&constants, &Tensors::new()] {
        assert!(matches!(program.initialize(&device, data), Err(Error::InvalidData { .. })));
    }
    assert_eq!(mock.count(CallKind::Plan), 0);
}

#[test]
fn a_failure_at_any_call_of_a_run_is_an_error_and_leaks_nothing() {
    let run = |mock: &MockPlatform| -> Result<Vec<f32>> {
        let (device, (program, constants)) = (Registry::with(mock)?.open("mock")?, every_kind());
        let (x, mut y, stream) = (device.zeros(F32, 32)?, device.zeros(F32, 8)?, device.stream()?);
        program.initialize(&device, &constants)?.execute(
            &stream,
            &[("x", &x)],
            &mut [("y", &mut y)],
        )?;
        stream.synchronize().and_then(|()| y.to_vec())
    };
    let clean = MockPlatform::new();
    run(&clean).unwrap();
    let calls = clean.calls();
    for (position, call) in calls.iter().enumerate().filter(|(_, call)| call.kind != CallKind::Free)
    {
        let mock = MockPlatform::new();
        let passes = calls[..position].iter().filter(|earlier| earlier.kind == call.kind).count();
        mock.fail_after(call.kind, passes, Fault::Failed("injected".into()));
        assert!(run(&mock).unwrap_err().to_string().contains("injected"), "{call:?}");
        assert_eq!(mock.live_objects(), 0, "{call:?}");
    }
}

#[test]
fn an_unsupported_thunk_is_named() {
    let ((mock, device), (program, constants)) = (mock(), every_kind());
    mock.on_call(|call| match (call.kind, &*call.subject) {
        (CallKind::Plan, "gemm" | "map") => Err(Fault::Unsupported("only squares".into())),
        _ => Ok(()),
    });
    let error = program.initialize(&device, &constants).unwrap_err();
    assert!(
        matches!(&error, Error::Unsupported { subject, .. } if subject == "thunk 3 (gemm) on mock:0"),
        "{error}"
    );
}

#[test]
fn like_thunks_share_a_plan_and_a_chain_shares_its_memory() {
    let ((mock, device), p) = (mock(), ProgramBuilder::new());
    p.output("y", (0..2000).fold(p.input("x", F32, [256]), |x, _| x.softmax()));
    let model = p.build().unwrap().initialize(&device, &Tensors::new()).unwrap();
    assert_eq!((mock.count(CallKind::Plan), model.arena_bytes()), (1, 2048));
}

#[test]
fn an_execution_with_the_wrong_buffers_is_refused_and_enqueues_nothing() {
    let ((mock, device), (program, constants)) = (mock(), every_kind());
    let (mut model, stream) =
        (program.initialize(&device, &constants).unwrap(), device.stream().unwrap());
    let [x, short, foreign] =
        [(&device, 32), (&device, 31), (&cpu(), 32)].map(|(on, len)| on.zeros(F32, len).unwrap());
    let mut y = device.zeros(F32, 8).unwrap();
    for inputs in [
        &[][..],
        &[("x", &short)],
        &[("x", &foreign)],
        &[("x", &x), ("x", &x)],
        &[("x", &x), ("w", &x)],
    ] {
        assert!(matches!(
            model.execute(&stream, inputs, &mut [("y", &mut y)]),
            Err(Error::InvalidArgument { .. })
        ));
    }
    assert_eq!(mock.count(CallKind::Launch), 0);
    model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
}

/// Adds the sum of `x @ w` to the state `total`.
fn accumulate(rows: usize) -> Program {
    let p = ProgramBuilder::new();
    let (total, product) = (
        p.state("total", F32, []),
        p.input("x", F32, [rows, 256]).matmul(p.constant("w", F32, [256, 256])),
    );
    total.assign(total + product.emit().sum([0, 1]));
    p.build().unwrap()
}

#[test]
fn programs_of_one_store_share_their_state_and_one_packed_copy_of_each_constant() {
    const WEIGHT_BYTES: u64 = 4 << 16;
    let (device, data) = (
        cpu(),
        Tensors::from_iter([("w", Tensor::new([256, 256], &vec![1.0f32; 1 << 16]).unwrap())]),
    );
    let mut store = Store::new(&device, &data);
    let [mut prompt, mut step] =
        [7, 1].map(|rows| accumulate(rows).initialize_in(&mut store).unwrap());
    let arenas = (prompt.arena_bytes() + step.arena_bytes()) as u64;
    assert_eq!(device.memory_stats().in_use - arenas, WEIGHT_BYTES + 4);
    drop(store);

    let ones = |rows: usize| device.upload(&vec![1.0f32; rows * 256]).unwrap();
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let release = hold(&first);
    prompt.execute(&first, &[("x", &ones(7))], &mut []).unwrap();
    step.execute(&second, &[("x", &ones(1))], &mut []).unwrap();
    drop(release);
    assert_eq!(prompt.state("total").unwrap().to_vec::<f32>().unwrap(), [8.0 * 65536.0]);
    first.zero(&mut step.state("total").unwrap()).unwrap();
    assert_eq!(prompt.state("total").unwrap().to_vec::<f32>().unwrap(), [0.0]);
}

#[test]
fn state_cannot_also_be_bound_or_change_its_shape() {
    let (device, data, p) = (cpu(), Tensors::new(), ProgramBuilder::new());
    p.state("s", F32, [2, 2]).assign(p.input("x", F32, [2, 2]).transpose());
    let mut store = Store::new(&device, &data);
    let mut model = p.build().unwrap().initialize_in(&mut store).unwrap();
    let state = model.state("s").unwrap();
    assert!(matches!(
        model.execute(&device.stream().unwrap(), &[("x", &state)], &mut []),
        Err(Error::InvalidArgument { .. })
    ));
    assert!(matches!(
        device.stream().unwrap().copy(&mut model.state("s").unwrap(), &state),
        Err(Error::InvalidArgument { .. })
    ));

    let other = ProgramBuilder::new();
    other.state("s", F32, [4]);
    assert!(matches!(
        other.build().unwrap().initialize_in(&mut store),
        Err(Error::InvalidData { .. })
    ));
}

/// Squares its input with a plan of its own, and reports each execution in stream order.
struct Square(Sender<()>);

impl Thunk for Square {
    type Initialized = ReadySquare;

    fn initialize(&self, device: &Device, operands: &Descriptor) -> Result<ReadySquare> {
        let layout = &operands.operands[0].layout;
        let map =
            Descriptor::new("map").read("inputs.x", layout.clone()).write("out", layout.clone());
        Ok(ReadySquare(device.kernels()?.plan(&map.set("expr", "x * x"))?, self.0.clone()))
    }
}

struct ReadySquare(Plan, Sender<()>);

impl InitializedThunk for ReadySquare {
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        stream.launch(&self.0, &[("inputs.x", reads[0].1)], writes)?;
        let report = self.1.clone();
        stream.call_host(move || report.send(()).unwrap())
    }
}

#[test]
fn a_hosts_own_thunks_run_among_the_others() {
    let (device, p, (report, reports)) = (cpu(), ProgramBuilder::new(), channel());
    let square = |x| {
        let out = p.temp(I32, [2]);
        p.thunk("square", Square(report.clone()), &[("x", x)], &[("out", out)]);
        out
    };
    p.output("y", square(square(square(p.input("x", I32, [2])) + 1.0)));
    let program = p.build().unwrap();
    assert!(matches!(program.to_json(), Err(Error::InvalidProgram { .. })));

    let mut model = program.initialize(&device, &Tensors::new()).unwrap();
    let (stream, x, mut y) =
        (device.stream().unwrap(), device.upload(&[1, 2]).unwrap(), device.zeros(I32, 2).unwrap());
    let release = hold(&stream);
    model.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    assert_eq!(reports.try_iter().count(), 0);
    drop(release);
    stream.synchronize().unwrap();
    assert_eq!((y.to_vec::<i32>().unwrap(), reports.try_iter().count()), (vec![16, 625], 3));
}

#[test]
fn a_small_program_that_needs_too_much_is_refused_before_it_takes_anything() {
    let ((mock, device), p) = (mock(), ProgramBuilder::new());
    (0..3).for_each(|index| _ = p.state(&format!("s{index}"), F32, [1 << 27]));
    assert!(matches!(
        p.build().unwrap().initialize(&device, &Tensors::new()),
        Err(Error::OutOfMemory { .. })
    ));
    assert_eq!(mock.count(CallKind::Allocate), 0);

    // Broadcast views are large at no cost, but what a plan would hold for them is not.
    let data = Tensors::from_iter([("one", Tensor::new([], &[1.0f32]).unwrap())]);
    let p = ProgramBuilder::new();
    let row = p.constant("one", F32, []).broadcast([1, 1 << 40]);
    p.output("y", row.matmul(row.transpose()).emit());
    assert!(matches!(p.build().unwrap().initialize(&cpu(), &data), Err(Error::OutOfMemory { .. })));
    let signal = stream_executor::Layout::dense(stream_executor::DType::C64, [(1 << 40) + 15]);
    let fft = Descriptor::new("fft").in_place("x", "out", signal).set("mode", "fft");
    assert!(matches!(cpu().fft().unwrap().plan(&fft), Err(Error::OutOfMemory { .. })));
}
