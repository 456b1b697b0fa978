//! Merging thunks never changes what a program computes.

use fastrand::Rng;
use stream_executor::DType::{self, Bf16, Bool, F16, F32, F64, I32, U8};
use stream_executor::program::Role;
use stream_executor::{Options, Program, ProgramBuilder, Registry, Tensor, Tensors, Value};
use stream_executor_examples::Harness;
use stream_executor_mock::{CallKind, Fault, MockPlatform};

use crate::support::{cpu, mock};

/// The outputs after two executions, and what each thunk was fused into.
fn run(program: &Program, fuses: bool) -> (Vec<f64>, Vec<Option<usize>>) {
    let (mut rng, mut data) = (Rng::with_seed(1), Tensors::new());
    for spec in
        program.buffers().iter().filter(|spec| matches!(spec.role, Role::Input | Role::State))
    {
        let values: Vec<_> = (0..spec.elements()).map(|_| rng.f32() - 0.5).collect();
        data.insert(&spec.name, Tensor::new(&*spec.shape, &values).unwrap());
    }
    let device = cpu().with_options(Options::default().fusion(fuses));
    let mut harness = Harness::new(program, &device, &data).unwrap();
    (0..2).for_each(|_| harness.run().unwrap());
    let outputs = harness.outputs().unwrap();
    let values =
        outputs.names().flat_map(|name| outputs.get(name).unwrap().to_vec::<f64>().unwrap());
    (values.collect(), harness.executable().thunks().iter().map(|thunk| thunk.fused_into).collect())
}

#[track_caller]
fn fused_into(program: &Program, tolerance: f64) -> Vec<Option<usize>> {
    let ((apart, none), (fused, into)) = (run(program, false), run(program, true));
    assert!(none.iter().all(Option::is_none));
    let limit = tolerance * apart.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let agrees = apart.iter().zip(&fused).all(|(a, b)| a == b || (a - b).abs() <= limit);
    assert!(agrees, "{apart:?}\n{fused:?}\n{}", program.to_json().unwrap());
    into
}

fn program(
    dtype: DType,
    write: impl for<'p> FnOnce(&'p ProgramBuilder, Value<'p>) -> Value<'p>,
) -> Program {
    let p = ProgramBuilder::new();
    p.output("y", write(&p, p.input("x", dtype, [2, 4, 4])));
    p.build().unwrap()
}

#[test]
fn a_chain_of_maps_becomes_one_with_the_same_bits() {
    for dtype in [F16, Bf16, F32, F64] {
        let chain = program(dtype, |_, x| {
            (x.map("x / 3 + index(1)").map("floor(900 * x)") - x).map("x * x / 1e4")
        });
        assert_eq!(fused_into(&chain, 0.0)[..2].iter().flatten().count(), 2, "{dtype}");
    }
}

#[test]
fn a_bias_a_residual_and_an_activation_become_the_epilogue_of_a_product() {
    let gemm = program(F32, |p, x| {
        let product = x.reshape([8, 4]).matmul(x.at(0, 0)).beta(3.0).emit().reshape([2, 4, 4]);
        (product + p.input("bias", F32, [4]) + x).map("gelu(x)")
    });
    assert_eq!(fused_into(&gemm, 1e-6), [Some(3), Some(3), Some(3), None]);
    let conv = program(F32, |p, x| {
        let features = x.conv(p.input("w", F32, [4, 3, 4])).pad(1).emit();
        p.map("max(x + f + b, 0)", &[("x", x), ("f", features), ("b", x.at(0, 1).at(1, 2))]).emit()
    });
    assert_eq!(fused_into(&conv, 1e-6), [Some(1), None]);
}

#[test]
fn what_would_change_the_answer_or_repeat_work_stays_apart() {
    let programs = [
        program(F32, |_, x| (x * 9.0).cast(I32).cast(F32)),
        program(F64, |_, x| x.cast(F32).map("x / 3").cast(F64).softmax()),
        program(F32, |_, x| x.map("x + index(1)").transpose().map("2 * x")),
        program(F32, |_, x| x.at(0, 0).map("exp(x)") + x),
    ];
    for (index, program) in programs.iter().enumerate() {
        let into = fused_into(program, 0.0);
        // Only the cast to `i32` takes in the product before it.
        assert_eq!(into.iter().flatten().count(), usize::from(index == 0), "{index}: {into:?}");
    }
}

#[test]
fn a_map_that_is_no_bias_or_activation_is_taken_as_it_is() {
    let doubled = program(F32, |_, x| x.matmul(x).emit().map("x + x"));
    let bounded = program(F32, |_, x| x.matmul(x).emit().map("tanh(x)"));
    for program in [doubled, bounded] {
        assert_eq!(fused_into(&program, 0.0), [Some(1), None]);
    }
}

#[test]
fn merged_maps_compute_in_integers_exactly_where_they_did_apart() {
    /// Around 2^24, where an `f32` has no odd numbers.
    fn large(p: &ProgramBuilder) -> Value<'_> {
        p.fill(I32, [4], "16777215 + index(0)")
    }
    fn select<'p>(x: Value<'p>, expr: &str) -> Value<'p> {
        x.builder().map(expr, &[("x", x), ("n", large(x.builder()))]).dtype(F32).emit()
    }
    let programs = [
        program(F32, |_, x| select(x, "select(x > 0, n, 1)").map("x == 16777216")),
        program(F32, |_, x| select(x, "select(x > 0, n, x)").cast(I32).cast(F64)),
        program(F32, |_, x| select(x, "(x > 0) + n").map("mod(x, 2)")),
        program(F32, |_, x| select(x.map("relu(x)").cast(Bool), "x").map("x + 1")),
        program(F32, |p, x| (x.map("x > 0").cast(Bool).cast(I32) * large(p)).cast(U8).cast(F64)),
    ];
    for (index, program) in programs.iter().enumerate() {
        assert!(fused_into(program, 0.0).iter().any(Option::is_some), "{index}");
    }
}

#[test]
fn maps_are_merged_across_a_transpose_and_a_reshape() {
    let chain = program(F32, |_, x| {
        let shifted = (x + x.at(0, 0).at(0, 1)).transpose().map("exp(x)");
        shifted.reshape([2, 2, 2, 4]).map("x + index(1)")
    });
    assert_eq!(fused_into(&chain, 0.0), [Some(2), Some(2), None]);
}

#[test]
fn random_programs_that_reuse_their_buffers_compute_the_same() {
    let mut merges = 0;
    for seed in 0..400 {
        let (mut rng, p) = (Rng::with_seed(seed), ProgramBuilder::new());
        let (x, state) = (p.input("x", F64, [4, 4]), p.state("state", F64, [4, 4]));
        let mut written = vec![
            state,
            p.buffer("y", Role::Output, F64, [4, 4]),
            p.temp(F64, [4, 4]),
            p.temp(F64, [4, 4]),
        ];
        written[1..].iter().for_each(|buffer| buffer.assign(x));
        for _ in 0..12 {
            let target = rng.usize(..written.len());
            let out = written[target];
            let mut other = || {
                [x, written[(target + rng.usize(1..written.len())) % written.len()]][rng.usize(..2)]
            };
            let (a, b, last) = (other(), other().transpose(), written[written.len() - 1]);
            let near = [out, last, a][rng.usize(..3)];
            match rng.usize(..8) {
                0 => a.matmul(b).alpha(0.3).emit_into(out),
                1 => a.matmul(b).plus(out).beta(0.5).emit_into(out),
                2 => p.map("relu(n + a)", &[("n", near), ("a", a)]).emit_into(out),
                3 => p.map("n + row", &[("n", near), ("row", b.at(0, 1))]).emit_into(out),
                4 => p.map("sin(n * b)", &[("n", near), ("b", b)]).emit_into(out),
                5 => out.at(0, 2).assign(a.at(1, 0)),
                6 => written.push(near.matmul(a).emit()),
                _ => written.push(near.map("x * x / 2")),
            }
        }
        p.output("last", written[written.len() - 1] + state);
        merges += fused_into(&p.build().unwrap(), 1e-12).iter().flatten().count();
    }
    assert!(merges > 400, "{merges}");
}

#[test]
fn a_chain_past_the_limits_of_an_expression_is_cut() {
    let long = program(F32, |_, x| (0..500).fold(x, |x, i| x + f64::from(i)));
    let plans = fused_into(&long, 0.0).iter().filter(|into| into.is_none()).count();
    assert!((2..20).contains(&plans), "{plans}");
}

#[test]
fn a_provider_that_refuses_the_fused_op_gets_the_parts() {
    let gemm = program(F32, |_, x| x.matmul(x).emit().map("relu(x)"));
    let fused = gemm.initialize(&mock().1, &Tensors::new()).unwrap();
    assert_eq!(fused.thunks()[0].fused_into, Some(1));

    let mock = MockPlatform::new();
    mock.fail_next(CallKind::Plan, Fault::Unsupported("no activation".into()));
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    let apart = gemm.initialize(&device, &Tensors::new()).unwrap();
    assert_eq!((apart.thunks()[0].fused_into, mock.count(CallKind::Plan)), (None, 3));
}

#[test]
fn resnets_arena_is_close_to_its_largest_set_of_live_temporaries() {
    let p = ProgramBuilder::new();
    let model = stream_executor_examples::resnet::ResNet::resnet50();
    p.output("logits", model.logits(p.input("images", F16, [1, 224, 224, 3])));
    let program = p.build().unwrap();
    let json: serde_json::Value = serde_json::from_str(&program.to_json().unwrap()).unwrap();
    let thunks: Vec<_> =
        json["thunks"].as_array().unwrap().iter().map(ToString::to_string).collect();
    let mut live = vec![0; thunks.len()];
    for spec in program.buffers().iter().filter(|spec| spec.role == Role::Temp) {
        let uses = |thunk: &String| thunk.contains(&format!("\"{}\"", spec.name));
        let (first, last) =
            (thunks.iter().position(uses).unwrap(), thunks.iter().rposition(uses).unwrap());
        live[first..=last].iter_mut().for_each(|bytes| *bytes += 2 * spec.elements());
    }
    let constants = program.buffers().iter().filter(|spec| spec.role == Role::Constant);
    let zeros = |spec: &stream_executor::program::BufferSpec| {
        (
            spec.name.clone(),
            Tensor::from_bytes(F16, &*spec.shape, vec![0; 2 * spec.elements()]).unwrap(),
        )
    };
    let arena =
        program.initialize(&mock().1, &constants.map(zeros).collect()).unwrap().arena_bytes();
    let largest = live.into_iter().max().unwrap();
    assert!(largest <= arena && arena * 10 <= largest * 12, "{arena} for {largest}");
}
