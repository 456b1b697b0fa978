//! What a server needs of a program: caches that it binds, and a store that it owns.

use stream_executor::DType::F32;
use stream_executor::program::{Role, Store};
use stream_executor::{Error, Executable, Program, ProgramBuilder, Tensor, Tensors};
use stream_executor_mock::{CallKind, Fault};

use crate::support::{allocations, cpu, execute, mock};

/// Adds `x` to the buffer `total`, and gives the new total as `y`.
fn accumulating(role: Role, len: usize) -> Program {
    let p = ProgramBuilder::new();
    let total = p.buffer("total", role, F32, [len]);
    p.map("t + x", &[("t", total), ("x", p.input("x", F32, [len]))]).emit_into(total);
    p.output("y", total);
    p.build().unwrap()
}

#[test]
fn one_executable_serves_many_caches() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut model = accumulating(Role::InOut, 1).initialize(&device, &Tensors::new()).unwrap();
    let mut caches = [10f32, 20.0].map(|first| device.upload(&[first]).unwrap());
    let x = device.upload(&[1f32]).unwrap();
    let mut y = device.zeros(F32, 1).unwrap();
    let mut step = |turn: usize| {
        let outputs = &mut [("total", &mut caches[turn]), ("y", &mut y)];
        model.execute(&stream, &[("x", &x)], outputs).unwrap();
    };
    [0, 1, 0].into_iter().for_each(&mut step);
    assert_eq!(allocations(|| step(0)), 0);
    assert_eq!(caches.map(|cache| cache.to_vec::<f32>().unwrap()), [[13.0], [21.0]]);
    assert_eq!(y.to_vec::<f32>().unwrap(), [13.0]);

    let error = model.execute(&stream, &[("x", &x), ("total", &x)], &mut [("y", &mut y)]);
    let message = error.unwrap_err().to_string();
    assert!(message.contains("the outputs [total, y]"), "{message}");
}

#[test]
fn a_cache_whose_last_write_failed_is_refused() {
    let (mock, device) = mock();
    let mut model = accumulating(Role::InOut, 1).initialize(&device, &Tensors::new()).unwrap();
    let [x, mut y, mut cache] = [(); 3].map(|()| device.zeros(F32, 1).unwrap());
    let [failing, other] = [(); 2].map(|()| device.stream().unwrap());
    mock.fail_next(CallKind::Zero, Fault::Failed("a page fault".into()));
    assert!(failing.zero(&mut cache).is_err());
    let refused = model.execute(&other, &[("x", &x)], &mut [("total", &mut cache), ("y", &mut y)]);
    assert!(matches!(refused, Err(Error::StreamFailed { .. })));
}

#[test]
fn an_executable_gives_its_inputs_and_outputs_by_name() {
    let model = accumulating(Role::InOut, 3).initialize(&cpu(), &Tensors::new()).unwrap();
    assert_eq!(model.inputs().map(|spec| &spec.name).collect::<Vec<_>>(), ["x"]);
    assert_eq!(model.outputs().map(|spec| &spec.name).collect::<Vec<_>>(), ["total", "y"]);
    assert_eq!(model.input("x").unwrap().shape, [3]);
    assert_eq!(model.output("total").unwrap().role, Role::InOut);
    assert!(matches!(model.input("y"), Err(Error::InvalidArgument { .. })));
    assert!(matches!(model.output("z"), Err(Error::InvalidArgument { .. })));
}

struct Server {
    store: Store<'static>,
    model: Executable,
}

fn server(len: usize) -> Server {
    let data = Tensors::from_iter([("total", Tensor::new([len], &vec![5f32; len]).unwrap())]);
    let mut store = Store::owning(&cpu(), data);
    let model = accumulating(Role::State, len).initialize_in(&mut store).unwrap();
    Server { store, model }
}

#[test]
fn a_store_that_owns_its_tensors_moves_to_a_thread_and_starts_a_dropped_state_anew() {
    let mut server = server(1);
    let serve = move || {
        assert_eq!(execute(&mut server.model, &[1.0]).unwrap(), [6.0]);
        server.store.drop_state("total").unwrap();
        let mut fresh = accumulating(Role::State, 1).initialize_in(&mut server.store).unwrap();
        assert_eq!(execute(&mut fresh, &[2.0]).unwrap(), [7.0]);
        assert_eq!(execute(&mut server.model, &[4.0]).unwrap(), [10.0]);
    };
    std::thread::spawn(serve).join().unwrap();
}

#[test]
fn a_dropped_state_is_freed_with_its_last_executable() {
    let Server { mut store, model } = server(1 << 16);
    let device = model.device().clone();
    drop(model);
    assert_eq!(device.memory_stats().in_use, 4 << 16);
    store.drop_state("total").unwrap();
    assert_eq!(device.memory_stats().in_use, 0);
    assert!(matches!(store.drop_state("total"), Err(Error::InvalidArgument { .. })));
}
