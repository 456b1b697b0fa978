//! Cases with more than 2^31 elements, where 32-bit indices wrap.
//!
//! Each is a program that needs no data. It fills its operands from closed forms, runs one op, and
//! compares every result with another closed form. Filling and comparing go piece by piece, so
//! their own indices stay below 2^31, and they cannot hide the op's fault by having it too.

use serde_json::{Value, json};

use crate::DType::{self, C64, F16, F32, I32};
use crate::check::draft::{Draft, arg};
use crate::check::{Case, Outcome, Reproduction, Verdict, failed, require};
use crate::program::{BufferSpec, Role};
use crate::reference::Tolerance;
use crate::{Device, Error, Executable, Pass, Program, Result, Tensor, Tensors};

const COLUMNS: usize = 512;
/// Rows repeat with this period. It is prime, so an index that wraps lands on other values.
const PERIOD: usize = 251;

#[derive(Clone, Copy)]
pub(super) struct Size {
    rows: usize,
    /// The rows of a piece.
    piece: usize,
}

impl Size {
    pub const FULL: Self = Self { rows: (1 << 31) / COLUMNS + 2 * PERIOD, piece: 1 << 19 };
}

/// A matrix whose elements have a closed form. The columns of a complex matrix count real parts.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    name: &'a str,
    dtype: DType,
    shape: [usize; 2],
    /// An expression in the row `R`, the row modulo `PERIOD`, `P`, and the column `C`.
    element: &'a str,
    role: Role,
}

fn matrix<'a>(name: &'a str, shape: [usize; 2], element: &'a str) -> Matrix<'a> {
    Matrix { name, dtype: F16, shape, element, role: Role::Temp }
}

impl Matrix<'_> {
    fn declare(self, draft: Draft) -> Draft {
        let parts = if self.dtype.is_complex() { 2 } else { 1 };
        let shape = [self.shape[0], self.shape[1] / parts];
        draft.declare(self.name, arg(self.dtype, &shape).role(self.role))
    }

    /// The view of each piece, and the expression for its elements.
    fn pieces(self, size: Size) -> impl Iterator<Item = (Value, String)> {
        let [rows, columns] = self.shape;
        (0..rows).step_by(size.piece).map(move |first| {
            let view = json!({
                "buffer": self.name, "dtype": self.dtype.real().name(),
                "offset": first * columns, "shape": [size.piece.min(rows - first), columns],
            });
            // Adding 0.5 keeps an inexact quotient from falling just below a whole number.
            let row = format!("index(0) + {}", first % PERIOD);
            let place = format!("({row} - {PERIOD} * floor(({row} + 0.5) / {PERIOD}))");
            let element = self.element.replace('R', &format!("(index(0) + {first})"));
            (view, element.replace('P', &place).replace('C', "index(1)"))
        })
    }

    fn fill(self, draft: Draft, size: Size) -> Draft {
        let mut draft = self.declare(draft);
        for (view, element) in self.pieces(size) {
            draft = draft.then(json!({"op": "map", "expr": element, "out": view}));
        }
        draft
    }

    /// Sets an element of the output `agrees` to 1 for each piece that is right within `limit`.
    fn compare(self, mut draft: Draft, size: Size, limit: f64) -> Draft {
        let count = self.pieces(size).count();
        draft = draft.declare("agrees", arg(self.dtype.real(), &[count]).role(Role::Output));
        for (piece, (view, element)) in self.pieces(size).enumerate() {
            let test = format!("abs(x - ({element})) <= {limit}");
            let flag = json!({"buffer": "agrees", "offset": piece, "shape": []});
            draft = draft
                .then(json!({"op": "map", "expr": test, "inputs": {"x": view}, "out": view}))
                .then(json!({"op": "reduce", "mode": "min", "axes": [0, 1], "x": view}))
                .set("out", flag);
        }
        draft
    }
}

/// A draft that fills `operands`, and then runs `thunk`.
fn fill_and_run(operands: &[Matrix<'_>], thunk: Value, result: Matrix<'_>, size: Size) -> Draft {
    let mut draft = Draft::new();
    for operand in operands {
        draft = operand.fill(draft, size);
    }
    // A result that is not among the operands starts out wrong everywhere. It is an output, since
    // the compiler gives a temporary new memory when a thunk overwrites all of it.
    if operands.iter().all(|operand| operand.name != result.name) {
        draft = Matrix { element: "-1", role: Role::Output, ..result }.fill(draft, size);
    }
    draft.then(thunk)
}

pub(super) fn cases(size: Size) -> Vec<Case> {
    let mut cases = Vec::new();
    // The result may be off by its type's tolerance times `scale`, so 0 asks for equality.
    let mut add =
        |name: &str, operands: &[Matrix<'_>], thunk: Value, result: Matrix<'_>, scale: f64| {
            // A case belongs to the kind of its op, and not to those that fill and compare.
            let kinds = Draft::new().then(thunk.clone()).kinds();
            let draft = fill_and_run(operands, thunk, result, size);
            let share = Tolerance::OfType.share(result.dtype);
            let draft = share.map(|share| result.compare(draft, size, share * scale));
            let body = Box::new(move |device: &Device| run(draft.clone()?.program()?, device));
            cases.push(Case { name: format!("large/{name}"), kinds, is_empty: false, body });
        };
    let view = |buffer: &str, shape: &[usize]| json!({"buffer": buffer, "shape": shape});
    let rows = size.rows;
    let x = matrix("x", [rows, COLUMNS], "P + C");
    let with = |element| Matrix { element, ..x };

    let thunk = json!({"op": "map", "expr": "x + index(1)", "inputs": {"x": "x"}, "out": "x"});
    add("map", &[x], thunk, with("P + 2 * C"), 0.0);
    let out = view("out", &[rows]);
    let thunk = json!({"op": "reduce", "mode": "max", "axes": [1], "x": "x", "out": out});
    add("reduce", &[x], thunk, matrix("out", [rows, 1], "P + 511"), 0.0);

    // `gather` and `scatter` work on the last rows, from row `tail` on, where a period starts.
    let tail = (rows - PERIOD) / PERIOD * PERIOD;
    let count = rows - tail;
    let positions = format!("{tail} + C");
    let indices = Matrix { dtype: I32, ..matrix("indices", [1, count], &positions) };
    let list = view("indices", &[count]);
    let last = matrix("last", [count, COLUMNS], "P + C");
    let thunk = json!({"op": "gather", "table": "x", "indices": list, "out": "last"});
    add("gather", &[x, indices], thunk, last, 0.0);
    let head = format!("select(R < {tail}, P + C, -1)");
    let thunk = json!({"op": "scatter", "updates": "last", "indices": list, "out": "x"});
    add("scatter", &[Matrix { element: &head, ..x }, indices, last], thunk, x, 0.0);

    let tall = matrix("a", [rows, 8], "select(C == 0, P, C == 1)");
    let wide = matrix("b", [8, COLUMNS], "select(R == 1, C, 1)");
    let thunk = json!({"op": "gemm", "a": "a", "b": "b", "out": "x"});
    add("gemm-result", &[tall, wide], thunk, x, 0.0);
    let picks = matrix("b", [COLUMNS, 8], "R == 64 * C");
    let thunk = json!({"op": "gemm", "a": "x", "b": "b", "out": "out"});
    add("gemm-operand", &[x, picks], thunk, matrix("out", [rows, 8], "P + 64 * C"), 0.0);

    let filters = matrix("w", [COLUMNS, 8], "select(C == 1, R, 1)");
    let input = view("a", &[1, rows, 8]);
    let w = view("w", &[COLUMNS, 1, 8]);
    let thunk = json!({"op": "conv", "x": input, "w": w, "out": view("x", &[1, rows, COLUMNS])});
    add("conv", &[tall, filters], thunk, x, 0.0);
    let input = view("x", &[rows, 64, 8]);
    let out = view("out", &[rows, 1, 8]);
    let thunk = json!({"op": "pool", "mode": "max", "window": [64], "x": input, "out": out});
    add("pool", &[x], thunk, matrix("out", [rows, 8], "P + 504 + C"), 0.0);

    let thunk = json!({"op": "softmax", "x": "x", "out": "x"});
    add("softmax", &[with("30 * (C == P)")], thunk, with("C == P"), 1.0);
    let thunk = json!({"op": "norm", "mode": "rms", "x": "x", "out": "x"});
    let signs = with("select(C < P, -1, 1)");
    add("norm", &[with("select(C < P, -4, 4)")], thunk, signs, 1.0);

    // The spectrum of an impulse is flat and real.
    let impulses = Matrix { dtype: F32, ..with("P * (C == 0)") };
    let flat = matrix("out", [rows, COLUMNS + 2], "P * (2 * floor(C / 2) == C)");
    let thunk = json!({"op": "fft", "mode": "rfft", "x": "x", "out": "out"});
    add("fft", &[impulses], thunk, Matrix { dtype: C64, ..flat }, PERIOD as f64 - 1.0);
    cases
}

fn run(program: Program, device: &Device) -> Verdict {
    let agrees = program.buffers().iter().find(|spec| spec.name == "agrees");
    let agrees = agrees.ok_or_else(|| failed("the case has no output `agrees`"))?;
    let mut verdict = execute(&program, agrees, device);
    if let Err(Outcome::Failed(failure)) = &mut verdict {
        let ones = Tensor::new(agrees.shape.clone(), &vec![1f32; agrees.elements()])?;
        let expected = Tensors::from_iter([("agrees", ones.convert(agrees.dtype)?)]);
        let data = Tensors::new();
        failure.reproduction = Some(Reproduction { program, data, executions: 1, expected });
    }
    verdict
}

/// Has every thunk run as it is written. The passes would remove the fill of a result, and fold an
/// op whose operands need no data.
fn initialize(program: &Program, device: &Device) -> Result<Executable> {
    let mut options = device.options().clone();
    for &pass in Pass::ALL {
        options = options.skip_pass(pass);
    }
    program.initialize(&device.with_options(options), &Tensors::new())
}

fn execute(program: &Program, output: &BufferSpec, device: &Device) -> Verdict {
    let skip_if_too_large = |error| match error {
        Error::OutOfMemory { .. } => Outcome::Skipped(error.to_string()),
        other => other.into(),
    };
    let mut executable = initialize(program, device).map_err(skip_if_too_large)?;
    let count = output.elements();
    let mut agrees = device.zeros(output.dtype, count)?;
    let mut result = None;
    if let Some(spec) = executable.outputs().find(|spec| spec.name != output.name) {
        let buffer = device.allocate(spec.dtype, spec.elements()).map_err(skip_if_too_large)?;
        result = Some((spec.name.clone(), buffer));
    }
    let mut outputs = vec![("agrees", &mut agrees)];
    outputs.extend(result.as_mut().map(|(name, buffer)| (name.as_str(), buffer)));
    executable.execute(&device.stream()?, &[], &mut outputs)?;
    let agrees = agrees.to_tensor([count])?.to_vec::<f32>()?;
    let wrong: Vec<_> = (0..count).filter(|&piece| agrees[piece] != 1.0).collect();
    require(wrong.is_empty(), format!("of the {count} pieces of the result, {wrong:?} are wrong"))
}

#[cfg(all(test, feature = "cpu"))]
mod tests {
    use super::*;
    use crate::Registry;
    use crate::check::Suite;

    const SMALL: Size = Size { rows: 700, piece: 300 };

    fn cpu() -> Device {
        Registry::with(&stream_executor_cpu::CpuPlugin).unwrap().open("cpu").unwrap()
    }

    #[test]
    fn the_closed_forms_hold_at_a_small_size() {
        let suite = Suite { cases: cases(SMALL) };
        let report = suite.run(&cpu());
        assert_eq!(report.passed(), suite.names().len(), "{report}");
    }

    #[test]
    fn one_wrong_element_fails_its_piece() {
        let x = matrix("x", [SMALL.rows, COLUMNS], "P + C");
        let flawed = Matrix { element: "P + C + (R == 699) * (C == 511)", ..x };
        let draft = x.compare(flawed.fill(Draft::new(), SMALL), SMALL, 0.0);
        let Err(Outcome::Failed(failure)) = run(draft.program().unwrap(), &cpu()) else {
            panic!("the flaw went unseen");
        };
        assert!(failure.reason.contains("[2]"), "{}", failure.reason);
        assert!(failure.reproduction.is_some());
    }

    #[test]
    fn a_result_is_filled_with_wrong_values_before_the_op() {
        let x = matrix("x", [SMALL.rows, COLUMNS], "P + C");
        let out = Matrix { name: "out", ..x };
        let copy = json!({"op": "map", "expr": "x", "inputs": {"x": "x"}, "out": "out"});
        let program = fill_and_run(&[x], copy, out, SMALL).program().unwrap();
        let executable = initialize(&program, &cpu()).unwrap();
        assert!(executable.output("out").is_ok());
        assert!(executable.thunks().iter().all(|thunk| thunk.is_launched()));
    }

    #[test]
    fn a_case_that_does_not_fit_is_skipped() {
        let suite = Suite { cases: cases(Size { rows: 1 << 40, piece: 1 << 40 }) };
        assert_eq!(suite.run(&cpu()).skipped(), suite.names().len());
    }
}
