//! One model at many shapes.

use stream_executor::program::{BufferSpec, Role};
use stream_executor::{DType, Device, Tensor, Tensors};
use stream_executor_mock::{CallKind, Fault};
use stream_executor_onnx::{ImportOptions, Model, Precision, Session, SessionOptions, Signature};

use super::writer::*;
use super::{assert_error, only_x, parse, session, y_of};
use crate::support::mock;

const WIDTH: usize = 256;
const WEIGHT_BYTES: usize = 4 * WIDTH * WIDTH;

/// Multiplies any number of rows by a matrix of halves.
fn linear() -> Model {
    let weights = floats("w", &[WIDTH as i64; 2], &[0.5; WIDTH * WIDTH]);
    let x = port("x", FLOAT, &format!("rows {WIDTH}"));
    parse(graph([x], [node("y = MatMul x w")], "y").holding(weights))
}

fn rows(count: usize) -> Tensors {
    only_x(&[count, WIDTH], &vec![1.0; count * WIDTH])
}

#[test]
fn each_shape_gets_its_answer_and_its_executable() {
    let mut session = session(&linear());
    for count in [3, 1, 0, 3] {
        assert_eq!(y_of(session.run(&rows(count))), vec![WIDTH as f32 / 2.0; count * WIDTH]);
    }
    assert_eq!(session.shape_count(), 3);
}

#[test]
fn all_shapes_share_the_weights_and_the_least_recent_goes_first() {
    let (mock, device) = mock();
    let options = SessionOptions::default().max_shapes(2);
    let mut session = Session::new(&linear(), &device, options).unwrap();
    let mut initializes = |count| {
        let before = mock.count(CallKind::Plan);
        session.run(&rows(count)).unwrap();
        mock.count(CallKind::Plan) > before
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut initializes), [true, true, false, true, false, true]);
    assert!((4..20).all(initializes));

    let uploads = mock.calls().into_iter().filter(|call| call.kind == CallKind::Copy);
    assert_eq!(uploads.filter(|call| call.bytes >= WEIGHT_BYTES).count(), 1);
    let stats = device.memory_stats();
    assert!(stats.in_use + stats.pooled < 2 * WEIGHT_BYTES as u64, "{stats:?}");
    drop((session, device));
    assert_eq!(mock.live_objects(), 0);
}

#[test]
fn a_prepared_shape_stays_and_others_can_be_refused() {
    let (mock, device) = mock();
    let one_row = Signature::new().shape("x", [1, WIDTH]);
    let options = SessionOptions::default().max_shapes(1);
    let mut session = Session::new(&linear(), &device, options.clone()).unwrap();
    session.prepare(&one_row).unwrap();
    for count in 2..5 {
        session.run(&rows(count)).unwrap();
    }
    mock.take_calls();
    session.run(&rows(1)).unwrap();
    assert_eq!((mock.count(CallKind::Plan), session.shape_count()), (0, 2));

    let mut strict = Session::new(&linear(), &device, options.only_prepared_shapes()).unwrap();
    strict.prepare(&one_row).unwrap();
    strict.run(&rows(1)).unwrap();
    assert_error(strict.run(&rows(2)), "invalid-data", "`x` [2, 256]");
}

#[test]
fn a_session_outlives_a_shape_that_fails() {
    let (mock, device) = mock();
    let mut session = Session::new(&linear(), &device, SessionOptions::default()).unwrap();
    for count in [1, 2] {
        mock.fail_next(CallKind::Plan, Fault::Unsupported("no plan".into()));
        session.run(&rows(count)).unwrap_err();
        session.run(&rows(count)).unwrap();
    }
}

#[test]
fn inputs_that_do_not_fit_are_named() {
    let ports = [port("x", FLOAT, "rows 2"), port("z", FLOAT, "rows 2")];
    let mut session = session(&parse(graph(ports, [node("y = Add x z")], "y")));
    let mut run = |z: Option<Tensor>| {
        let mut inputs = only_x(&[3, 2], &[0.0; 6]);
        if let Some(z) = z {
            inputs.insert("z", z);
        }
        session.run(&inputs)
    };
    assert_error(run(None), "invalid-data", "`z`");
    assert_error(run(Tensor::new([3, 2], &[0i32; 6]).ok()), "invalid-data", "needs f32");
    assert_error(run(Tensor::new([2, 3], &[0f32; 6]).ok()), "invalid-data", "f32[rows, 2]");
    assert_error(run(Tensor::new([2, 2], &[0f32; 4]).ok()), "invalid-data", "`rows` of 2");
    assert_eq!(y_of(run(Tensor::new([3, 2], &[1f64; 6]).ok())), [1.0; 6]);
}

#[test]
fn the_value_of_a_static_input_is_part_of_the_signature() {
    let ports = [port("x", FLOAT, "2 2"), port("axes", INT64, "1")];
    let model = parse(graph(ports, [node("y = ReduceSum x axes")], "y"));
    assert_eq!([0, 1].map(|input| model.inputs()[input].is_static), [false, true]);
    let mut session = session(&model);
    for (axis, sums) in [(0i64, [4.0, 6.0]), (1, [3.0, 7.0]), (0, [4.0, 6.0])] {
        let mut inputs = only_x(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
        inputs.insert("axes", Tensor::new([1], &[axis]).unwrap());
        assert_eq!(y_of(session.run(&inputs)), sums);
    }
    assert_eq!(session.shape_count(), 2);
    assert_error(session.prepare(&Signature::new()), "invalid-data", "needs a value");
}

#[test]
fn in_16_bits_the_weights_are_narrow_and_the_ports_are_not() {
    for (precision, narrow) in [(Precision::F16, DType::F16), (Precision::Bf16, DType::Bf16)] {
        let signature = Signature::new().shape("x", [1, WIDTH]);
        let imported = linear().import(&signature, &ImportOptions::default().precision(precision));
        let program = imported.unwrap().program;
        for buffer in program.buffers() {
            let is_port = matches!(&*buffer.name, "x" | "y");
            assert_eq!(buffer.dtype, if is_port { DType::F32 } else { narrow }, "{buffer:?}");
        }
    }
}

#[test]
fn in_16_bits_a_constant_that_is_repeated_for_a_large_batch_widens_nothing() {
    let nodes = [
        node("h = MatMul x w"),
        node("shape = Shape h"),
        node("tokens = Expand token shape"),
        node("joined = Concat tokens h").with_int("axis", 0),
        node("y = Softmax joined"),
    ];
    let graph = graph([port("x", FLOAT, "rows 2")], nodes, "y")
        .holding(floats("w", &[2, 2], &[0.5; 4]))
        .holding(floats("token", &[1, 2], &[1.0, 2.0]));
    let model = parse(graph);
    for rows in [1, 1 << 21] {
        let options = ImportOptions::default().precision(Precision::F16);
        let program =
            model.import(&Signature::new().shape("x", [rows, 2]), &options).unwrap().program;
        let is_wide =
            |buffer: &&BufferSpec| buffer.dtype == DType::F32 && buffer.role == Role::Temp;
        assert_eq!(program.buffers().iter().find(is_wide).map(|it| &it.name), None, "{rows} rows");
    }
}

#[test]
fn a_carried_output_is_the_next_input_until_that_is_given_again() {
    let ports = [port("x", FLOAT, "1"), port("past.0", FLOAT, "length")];
    let nodes =
        [node("present.0 = Concat past.0 x").with_int("axis", 0), node("y = Neg present.0")];
    let graph = graph(ports, nodes, "y").bytes(12, port("present.0", FLOAT, "longer"));
    let mut session = session(&parse(graph));
    assert_eq!(session.carry_cache().unwrap(), 1);
    assert_error(session.carry("present.0", "x"), "invalid-argument", "carried already");
    assert_error(session.run(&only_x(&[1], &[1.0])), "invalid-data", "`past.0`");

    for _ in 0..2 {
        let mut first = only_x(&[1], &[1.0]);
        first.insert("past.0", Tensor::new([0], &[0f32; 0]).unwrap());
        assert!(!session.run(&first).unwrap().contains("present.0"));
        assert_eq!(y_of(session.run(&only_x(&[1], &[2.0]))), [-1.0, -2.0]);
        assert_eq!(y_of(session.run(&only_x(&[1], &[3.0]))), [-1.0, -2.0, -3.0]);
    }
}

const FEATURES: usize = 8;
const ROOM: usize = 64;

/// One layer of attention whose queries, keys and values are all `x`.
fn decoder() -> Model {
    let cache = |name| port(name, FLOAT, &format!("1 1 room {FEATURES}"));
    let x = port("x", FLOAT, &format!("1 tokens {FEATURES}"));
    let ports =
        [x, cache("past_k"), cache("past_v"), port("last", INT32, "1"), port("total", INT32, "")];
    let line =
        "y present_k present_v = com.microsoft.GroupQueryAttention x x x past_k past_v last total";
    let attention = node(line).with_int("num_heads", 1).with_int("kv_num_heads", 1);
    parse(
        graph(ports, [attention], "y").bytes(12, cache("present_k")).bytes(12, cache("present_v")),
    )
}

/// The inputs for `tokens` that follow `seen` others. The first step starts with an empty cache.
fn step(tokens: &[f32], seen: usize) -> Tensors {
    let count = tokens.len() / FEATURES;
    let mut inputs = only_x(&[1, count, FEATURES], tokens);
    inputs.insert("last", Tensor::new([1], &[(seen + count - 1) as i32]).unwrap());
    inputs.insert("total", Tensor::new([], &[ROOM as i32]).unwrap());
    for name in ["past_k", "past_v"].into_iter().filter(|_| seen == 0) {
        let empty = Tensor::new([1, 1, ROOM, FEATURES], &[0f32; ROOM * FEATURES]);
        inputs.insert(name, empty.unwrap());
    }
    inputs
}

#[test]
fn a_decoder_gives_token_by_token_what_it_gives_at_once() {
    let mut random = fastrand::Rng::with_seed(14);
    let tokens: Vec<f32> = (0..6 * FEATURES).map(|_| 2.0 * random.f32() - 1.0).collect();
    let at_once = y_of(session(&decoder()).run(&step(&tokens, 0)));

    let mut session = session(&decoder());
    assert_eq!(session.carry_cache().unwrap(), 2);
    let mut stepwise = y_of(session.run(&step(&tokens[..2 * FEATURES], 0)));
    for (seen, token) in tokens.chunks(FEATURES).enumerate().skip(2) {
        stepwise.extend(y_of(session.run(&step(token, seen))));
    }
    assert_eq!((stepwise.len(), session.shape_count()), (at_once.len(), 2));
    assert!(stepwise.iter().zip(&at_once).all(|(a, b)| (a - b).abs() < 1e-5), "{stepwise:?}");
}

/// A decoder that carries its cache, and has one token in it.
fn after_first_token(device: &Device) -> Session {
    let mut session = Session::new(&decoder(), device, SessionOptions::default()).unwrap();
    session.carry_cache().unwrap();
    session.run(&step(&[0.0; FEATURES], 0)).unwrap();
    session
}

#[test]
fn a_decoders_cache_stays_on_the_device() {
    let (mock, device) = mock();
    let mut session = after_first_token(&device);
    mock.take_calls();
    session.run(&step(&[0.0; FEATURES], 1)).unwrap();
    let moved: usize = mock.calls().iter().map(|call| call.bytes).sum();
    assert!(moved < 4 * ROOM * FEATURES, "{:?}", mock.calls());
}

#[test]
fn random_numbers_have_their_distribution_and_repeat_only_in_a_new_session() {
    const COUNT: usize = 4096;
    let nodes = [node("y = RandomUniformLike x"), node("z = RandomNormalLike x")];
    let model = parse(graph([port("x", FLOAT, "count")], nodes, "y z"));
    let inputs = only_x(&[COUNT], &[0.0; COUNT]);
    let mut first = session(&model);
    let outputs = first.run(&inputs).unwrap();
    let [uniform, normal] = ["y", "z"].map(|it| outputs.get(it).unwrap().to_vec::<f32>().unwrap());

    let moment = |values: &[f32], power| {
        values.iter().map(|value| value.powi(power)).sum::<f32>() / COUNT as f32
    };
    assert!(uniform.iter().all(|value| (0.0..1.0).contains(value)));
    assert!((moment(&uniform, 1) - 0.5).abs() < 0.02);
    assert!(moment(&normal, 1).abs() < 0.06 && (moment(&normal, 2) - 1.0).abs() < 0.1);
    assert_ne!(y_of(first.run(&inputs)), uniform);
    assert_eq!(y_of(session(&model).run(&inputs)), uniform);
}

#[test]
fn each_iteration_of_a_loop_draws_other_numbers() {
    let ports = [port("i", INT64, ""), port("on", BOOL, "")];
    let body = graph(ports, [node("z = RandomUniformLike x")], "on z");
    let nodes = [node("y = Loop count _").with_graph("body", &body)];
    let graph = graph([port("x", FLOAT, "1")], nodes, "y").holding(integers("count", &[], &[3]));
    let y = y_of(session(&parse(graph)).run(&only_x(&[1], &[0.0])));
    assert!(y[0] != y[1] && y[1] != y[2], "{y:?}");
}

#[test]
fn a_constant_that_is_made_from_a_shape_is_not_shared_with_other_shapes() {
    let nodes = [
        node("shape = Shape x"),
        node("real = Cast shape").with_int("to", FLOAT),
        node("y = Add x real"),
    ];
    let mut session = session(&parse(graph([port("x", FLOAT, "rows 2")], nodes, "y")));
    assert_eq!(y_of(session.run(&only_x(&[1, 2], &[0.0; 2]))), [1.0, 2.0]);
    assert_eq!(y_of(session.run(&only_x(&[2, 2], &[0.0; 4]))), [2.0; 4]);
}

#[test]
fn a_small_matrix_may_decide_a_shape() {
    let ports = [port("x", FLOAT, "2 3"), port("sizes", INT64, "1 2")];
    let nodes = [node("shape = Squeeze sizes"), node("y = Reshape x shape")];
    let mut inputs = only_x(&[2, 3], &[0.0; 6]);
    inputs.insert("sizes", Tensor::new([1, 2], &[6i64, 1]).unwrap());
    let outputs = session(&parse(graph(ports, nodes, "y"))).run(&inputs).unwrap();
    assert_eq!(outputs.get("y").unwrap().shape(), [6, 1]);
}

#[test]
fn a_model_that_has_f16_is_not_narrowed_to_it() {
    let nodes = [node("y = Cast x").with_int("to", FLOAT16)];
    let model = parse(graph([port("x", FLOAT, "1")], nodes, "y"));
    let options = ImportOptions::default().precision(Precision::F16);
    assert_error(model.import(&Signature::new(), &options), "invalid-argument", "leave it out");
}

#[test]
fn weights_that_are_quantized_in_blocks_stay_packed() {
    let (_, device) = mock();
    let shape = [WIDTH as i64; 2];
    let nodes = [
        node("real = DequantizeLinear w scales").with_int("axis", 0).with_int("block_size", 64),
        node("y = MatMul x real"),
    ];
    let graph = graph([port("x", FLOAT, &format!("rows {WIDTH}"))], nodes, "y")
        .holding(tensor("w", INT4, &shape).bytes(9, [0; WIDTH * WIDTH / 2]))
        .holding(floats("scales", &[4, WIDTH as i64], &[1.0; 4 * WIDTH]));
    let model = parse(graph);
    let mut session = Session::new(&model, &device, SessionOptions::default()).unwrap();
    session.prepare(&Signature::new().shape("x", [1, WIDTH])).unwrap();
    assert!(model.weight_bytes() < WIDTH * WIDTH);
    assert!((device.memory_stats().in_use as usize) < WIDTH * WIDTH);
}

#[test]
fn a_run_that_fails_to_allocate_keeps_the_cache() {
    let (mock, device) = mock();
    let mut session = after_first_token(&device);
    let mut failures = 0;
    for allowed in 0..4 {
        device.trim_memory().unwrap();
        mock.fail_after(CallKind::Allocate, allowed, Fault::Unsupported("no memory".into()));
        failures += usize::from(session.run(&step(&[0.0; FEATURES], 1)).is_err());
    }
    assert!(failures > 0);
    session.run(&step(&[0.0; FEATURES], 1)).unwrap();
}
