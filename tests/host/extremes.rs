//! Values at the edges of their types, for which a pass must still keep a program's answer.

use stream_executor::DType::{self, Bool, F16, F32, F64, I64};
use stream_executor::{Options, Pass, ProgramBuilder, Tensor, Tensors, Value};
use stream_executor_examples::Harness;

use crate::support::cpu;

/// A program that is being written, and its data.
#[derive(Default)]
struct Case {
    p: ProgramBuilder,
    data: std::cell::RefCell<Tensors>,
}

impl Case {
    fn input(&self, name: &str, dtype: DType, shape: &[usize], values: &[f64]) -> Value<'_> {
        self.data.borrow_mut().insert(name, Tensor::new(shape, values).unwrap());
        self.p.input(name, dtype, shape)
    }

    fn constant(&self, name: &str, dtype: DType, shape: &[usize], values: &[f64]) -> Value<'_> {
        self.data.borrow_mut().insert(name, Tensor::new(shape, values).unwrap());
        self.p.constant(name, dtype, shape)
    }

    /// Checks `y` with all passes and with none, and gives the ops that are launched with all.
    #[track_caller]
    fn assert_gives(&self, y: Value<'_>, expected: &[f64]) -> Vec<String> {
        self.p.output("y", y);
        let program = self.p.build().unwrap();
        let no_passes = Pass::ALL.iter().copied().fold(Options::default(), Options::skip_pass);
        let [_, launched] = [no_passes, Options::default()].map(|options| {
            let device = cpu().with_options(options);
            let mut harness = Harness::new(&program, &device, &self.data.borrow()).unwrap();
            harness.run().unwrap();
            let found: Vec<f64> = harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap();
            let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 2e-3 * b.abs();
            assert!(
                found.len() == expected.len() && found.iter().zip(expected).all(is_close),
                "{found:?}"
            );
            let thunks = harness.executable().thunks().iter().filter(|it| it.is_launched());
            thunks.map(|thunk| thunk.planned_op.clone()).collect()
        });
        launched
    }
}

#[test]
fn hidden_keys_stay_hidden_and_a_row_of_them_keeps_its_weights() {
    for (dtype, text, keys, bias, expected) in [
        (F32, "select(seen, s, -1e9) + b", [0.0, 0.0, f64::NAN], [0.0; 3], 5.5),
        (F16, "select(seen, s, -65504) + b", [0.0, 0.0, f64::INFINITY], [0.0; 3], 5.5),
        (F32, "select(seen, s, -1e9) + b", [1.0, 2.0, 3.0], [-1e9, -1e9, 0.0], 37.0),
        (F32, "select(seen, s + b, -1e9)", [1.0, 2.0, 3.0], [-1e9, -1e9, 0.0], 37.0),
        (F32, "max(s + b, -1e9)", [0.0, 0.0, 100.0], [-2e9; 3], 37.0),
        (F16, "max(s + b, -65504)", [3.0, 1.0, -2.0], [-65504.0; 3], 37.0),
    ] {
        let case = Case::default();
        let query = case.input("q", dtype, &[1, 1], &[1.0]);
        let scores = query.matmul(case.input("k", dtype, &[1, 3], &keys)).emit();
        let seen = case.p.fill(Bool, [3], "index(0) < 2");
        let inputs = [("s", scores), ("seen", seen), ("b", case.input("b", dtype, &[3], &bias))];
        let weights = case.p.map(text, &inputs).dtype(dtype).emit().softmax();
        let values = case.input("v", dtype, &[3, 1], &[1.0, 10.0, 100.0]);
        let launched = case.assert_gives(weights.matmul(values).emit(), &[expected]);
        assert!(launched.iter().any(|op| op == "attention"), "{text}: {launched:?}");
    }
}

#[test]
fn a_scale_that_f16_weights_cannot_hold_stays_out_of_them() {
    for (out, scale, expected) in [(F16, 400.0, 40.0), (F32, 1e-9, 1e-10)] {
        let case = Case::default();
        let weights = case.constant("w", F16, &[2, 2], &[300.0, 300.0, -200.0, -200.0]);
        let product = case.p.temp(out, [1, 2]);
        case.input("x", F16, &[1, 2], &[0.001; 2]).matmul(weights).emit_into(product);
        case.assert_gives(product * case.constant("scale", out, &[2], &[scale; 2]), &[expected; 2]);
    }
}

#[test]
fn a_norm_that_is_widened_to_f64_keeps_its_range() {
    let case = Case::default();
    let x = case.input("x", F32, &[1, 2], &[1e25, 7e25]).cast(F64);
    let inverse = (x * x).mean([1]).reshape([1, 1]).map("rsqrt(x + 1e-6)");
    let y = case.p.map("x * inverse", &[("x", x), ("inverse", inverse)]).dtype(F32).emit();
    case.assert_gives(y, &[0.2, 1.4]);
}

#[test]
fn integers_that_were_stored_as_a_float_stay_rounded() {
    let case = Case::default();
    let [n, m] = ["16777217", "16777216"].map(|number| case.p.fill(I64, [1], number));
    let difference = case.p.map("n - m", &[("n", n), ("m", m)]).dtype(F32).emit();
    let inputs = [("t", difference), ("x", case.input("x", F32, &[1], &[5.0]))];
    case.assert_gives(case.p.map("select(t, x, 1)", &inputs).emit(), &[1.0]);
}

#[test]
fn a_narrow_result_does_not_make_a_lookalike_an_activation() {
    let case = Case::default();
    let x = [("x", case.input("x", F32, &[1], &[1.0]))];
    let difference = case.p.map("1000 * (x * sigmoid(1.001 * x) - x * sigmoid(x))", &x);
    case.assert_gives(difference.dtype(F16).emit(), &[0.19657]);
}
