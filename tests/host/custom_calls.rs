//! A plugin's own op as a thunk of a program.

use std::sync::{Arc, Mutex};

use serde_json::json;
use stream_executor::DType::F32;
use stream_executor::program::CustomCall;
use stream_executor::{
    Access, Attribute, Descriptor, Device, Error, Kind, Layout, Program, ProgramBuilder, Registry,
    Tensors, Value,
};
use stream_executor_mock::MockPlatform;

use crate::support::{cpu, execute};

fn ranking() -> Kind {
    Kind::new("ranking")
}

/// A device whose op `rank` sorts `x` into `out`, and the descriptors that it was launched with.
fn ranking_device() -> (Device, Arc<Mutex<Vec<Descriptor>>>) {
    let mock = MockPlatform::new().with_kinds([ranking()]);
    let launches = Arc::new(Mutex::new(Vec::new()));
    let record = launches.clone();
    mock.on_launch("rank", move |launch| {
        record.lock().unwrap().push(launch.descriptor().clone());
        let mut values = launch.read::<f32>("x");
        values.sort_by(f32::total_cmp);
        launch.write("out", &values);
    });
    (Registry::with(&mock).unwrap().open("mock").unwrap(), launches)
}

/// A program from `x` to `y`, with one call that `finish` may add to.
fn call(
    kind: &Kind,
    target: &str,
    finish: impl for<'p> FnOnce(CustomCall<'p>, Value<'p>) -> CustomCall<'p>,
) -> stream_executor::Result<Program> {
    let p = ProgramBuilder::new();
    let x = p.input("x", F32, [4]);
    let y = p.temp(F32, [4]);
    finish(p.custom_call(kind, target).named("top").read("x", x).write("out", y), x).emit();
    p.output("y", y);
    p.build()
}

/// The same program as a file, with `fields` in its call.
fn file(fields: &str) -> stream_executor::Result<Program> {
    Program::from_json(format!(
        r#"{{"version": 1,
            "buffers": {{
                "x": {{"dtype": "f32", "shape": [4], "role": "input"}},
                "y": {{"dtype": "f32", "shape": [4], "role": "output"}},
                "seen": {{"dtype": "f32", "shape": [2], "role": "state"}}}},
            "thunks": [{{"op": "custom_call", {fields}}}]}}"#
    ))
}

#[track_caller]
fn assert_invalid(program: stream_executor::Result<Program>, expected: &str) {
    let error = program.unwrap_err();
    assert!(matches!(error, Error::InvalidProgram { .. }), "{error}");
    let message = error.to_string();
    assert!(message.contains(expected) && message.len() < 400, "{message}");
}

#[test]
fn the_plugin_sees_the_same_descriptor_from_the_builder_a_file_and_an_eager_plan() {
    let built = call(&ranking(), "rank", |call, x| {
        let call = call.update("seen", x.builder().state("seen", F32, [2]));
        let call = call.set("scale", 2.0).set("k", 2).set("log", true);
        call.set("padding", [1, 2, 3]).set("mode", "é\n")
    });
    let built = built.unwrap();
    assert_eq!(built.kinds(), [ranking()]);
    let stored = Program::from_json(built.to_json().unwrap()).unwrap();
    let typed = file(
        r#""updates": {"seen": "seen"}, "reads": {"x": {"buffer": "x", "shape": [4.0]}},
           "attributes": {"mode": "é\n", "log": true, "scale": 2.0, "padding": [1, 2, 3], "k": 2},
           "target": "rank", "writes": {"out": "y"}, "kind": "ranking""#,
    );

    let (device, launches) = ranking_device();
    for program in [built, stored, typed.unwrap()] {
        let mut executable = program.initialize(&device, &Tensors::new()).unwrap();
        assert_eq!(execute(&mut executable, &[3., -1., 4., 1.]).unwrap(), [-1., 1., 3., 4.]);
    }

    let eager = Descriptor::new("rank")
        .write("out", Layout::dense(F32, [4]))
        .with("seen", Access::Update, Layout::dense(F32, [2]))
        .read("x", Layout::dense(F32, [4]))
        .set("k", Attribute::Integer(2))
        .set("log", true)
        .set("mode", "é\n")
        .set("padding", [1, 2, 3])
        .set("scale", Attribute::Real(2.0));
    let plan = device.library(&ranking()).unwrap().plan(&eager).unwrap();
    let [x, mut out, mut seen] = [4, 4, 2].map(|len| device.zeros(F32, len).unwrap());
    let stream = device.stream().unwrap();
    stream.launch(&plan, &[("x", &x)], &mut [("out", &mut out), ("seen", &mut seen)]).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(*launches.lock().unwrap(), vec![eager; 4]);
}

#[test]
fn a_missing_kind_is_a_typed_error_at_initialize() {
    let program = call(&ranking(), "rank", |call, _| call).unwrap();
    let error = program.initialize(&cpu(), &Tensors::new()).unwrap_err();
    assert!(
        matches!(&error, Error::KindNotRegistered { kind, .. } if *kind == ranking()),
        "{error}"
    );
}

#[test]
fn an_unknown_target_is_a_typed_error_at_initialize_that_names_the_thunk() {
    let program = call(&Kind::KERNELS, "rank", |call, _| call).unwrap();
    let error = program.initialize(&cpu(), &Tensors::new()).unwrap_err();
    assert!(matches!(error, Error::Unsupported { .. }), "{error}");
    assert!(error.to_string().contains("thunk 0 (rank named `top`)"), "{error}");
}

#[test]
fn a_target_that_is_an_op_of_the_format_is_validated_as_that_op() {
    let softmax = call(&Kind::DNN, "softmax", |call, _| call).unwrap();
    let mut executable = softmax.initialize(&cpu(), &Tensors::new()).unwrap();
    assert_eq!(execute(&mut executable, &[7.; 4]).unwrap(), [0.25; 4]);

    assert_invalid(call(&ranking(), "gemm", |call, _| call), "`x` is not an operand of `gemm`");
    let too_short = r#""kind": "dnn", "target": "softmax", "writes": {"out": "y"},
                       "reads": {"x": {"buffer": "x", "shape": [2]}}"#;
    assert_invalid(file(too_short), "must have the shape [2]");
}

#[test]
fn a_plugin_of_another_kind_keeps_the_names_that_the_format_took_later() {
    for target in ["sort", "scan", "resize", "quantized_gemm"] {
        let program = call(&ranking(), target, |call, _| call.set("own", 1)).unwrap();
        Program::from_json(program.to_json().unwrap()).unwrap();
    }
    let in_its_own_kind = call(&Kind::KERNELS, "sort", |call, _| call.set("own", 1));
    assert_invalid(in_its_own_kind, "`own`");
}

#[test]
fn a_program_cannot_hold_a_kernels_source() {
    let built = call(&Kind::KERNELS, "source_kernel", |call, _| call.set("source", ""));
    assert_invalid(built, "`target` is `source_kernel`");
    assert_invalid(call(&Kind::KERNELS, "bundle", |call, _| call), "`target` is `bundle`");
    let typed = file(r#""kind": "kernels", "target": "source_kernel", "writes": {"out": "y"}"#);
    assert_invalid(typed, "`target` is `source_kernel`");
}

#[test]
fn a_call_at_every_limit_survives_json_and_one_past_any_is_refused() {
    let sized = |operands: usize, attributes: usize, text: usize, list: usize, name: usize| {
        call(&ranking(), &"r".repeat(name), |mut call, x| {
            for index in 2..operands {
                call = call.read(&format!("x{index}"), x.slice(0, 1..3));
            }
            for index in 2..attributes {
                call = call.set(&format!("a{index}"), index);
            }
            call.set("text", "t".repeat(text)).set("list", vec![1; list])
        })
    };
    let json = sized(23, 32, 4096, 32, 128).unwrap().to_json().unwrap();
    assert_eq!(Program::from_json(&json).unwrap().to_json().unwrap(), json);

    assert_invalid(sized(24, 32, 4096, 32, 128), "limit of 23 operands");
    assert_invalid(sized(23, 33, 4096, 32, 128), "`attributes` has 33 entries");
    assert_invalid(sized(23, 32, 4097, 32, 128), "`text` is 4097 bytes long");
    assert_invalid(sized(23, 32, 4096, 33, 128), "`list` has 33 entries");
    assert_invalid(sized(23, 32, 4096, 32, 129), "1 to 128 bytes");
    let infinite = call(&ranking(), "rank", |call, _| call.set("floor", f64::NEG_INFINITY));
    assert_invalid(infinite, "`floor` is -inf");
}

#[test]
fn each_mistake_in_a_files_call_names_its_field() {
    for (field, value, expected) in [
        ("kind", json!(null), "`kind` is missing"),
        ("kind", json!("a\nb"), "`kind` is `a\\nb`"),
        ("target", json!(3), "`target` is 3, but must be text"),
        ("inputs", json!({}), "`inputs` is not one of the fields kind, target"),
        ("reads", json!(["x"]), "must be an object"),
        ("reads", json!({"x": "z"}), "`x` names `z`"),
        ("reads", json!({"": "x"}), "1 to 128 bytes"),
        ("reads", json!({"out": "x"}), "`out` is given twice"),
        ("writes", json!({}), "has no result"),
        ("updates", json!({"x": "x"}), "read-only"),
        ("updates", json!({"again": "y"}), "overlaps"),
        ("attributes", json!({"k": [0.5]}), "`k` is [0.5], but must be a list of whole numbers"),
        ("attributes", json!({"k": vec![1; 33]}), "longer than 32 entries"),
        ("attributes", json!({"k": u64::MAX}), "must be a whole number below 2^63"),
        ("attributes", json!({"k": {}}), "`k` is an object"),
        ("attributes", json!({"k": "a\0"}), "NUL"),
    ] {
        let mut fields = json!({"kind": "ranking", "target": "rank", "writes": {"out": "y"}});
        fields[field] = value;
        let fields = fields.to_string();
        assert_invalid(file(&fields[1..fields.len() - 1]), expected);
    }
}

#[test]
fn a_built_in_library_refuses_the_newer_ops_of_another_kind() {
    let program = call(&Kind::DNN, "scan", |call, _| call.set("axis", 0)).unwrap();
    let error = program.initialize(&cpu(), &Tensors::new()).unwrap_err();
    assert!(error.to_string().contains("is of the kind `kernels`"), "{error}");
}
