//! Cases for `map`.

use super::{Drafts, FLOATS, INFINITY, NAN, PAST_GRID};
use crate::DType::{
    self, Bf16, Bool, C64, C128, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
};
use crate::check::draft::{Arg, Draft, arg};

/// `inputs` are named `x`, `y` and `z`.
pub(super) fn map<const N: usize>(expr: &str, inputs: [Arg; N], out: Arg) -> Draft {
    let mut draft = Draft::of("map");
    for (name, input) in ["x", "y", "z"].into_iter().zip(inputs) {
        draft = draft.read(name, input);
    }
    draft.set("expr", expr).write("out", out)
}

/// Computes one of `exprs` in each row, so that one kernel tests them all and none hides another.
fn table<const N: usize>(exprs: &[&str], inputs: [Arg; N], dtype: DType, columns: usize) -> Draft {
    let mut expr = "0".to_owned();
    for (row, of_row) in exprs.iter().enumerate().rev() {
        expr = format!("select(index(0) == {row}, {of_row}, {expr})");
    }
    map(&expr, inputs, arg(dtype, &[exprs.len(), columns]))
}

/// Two inputs that hold every pair of `values`, and their length.
fn pairs(dtype: DType, values: &'static [f64]) -> ([Arg; 2], usize) {
    let count = values.len();
    let length = count * count;
    let x = arg(dtype, &[length]).values(values);
    let y = arg(dtype, &[length]).fill(move |at, _| values[at / count]);
    ([x, y], length)
}

const COMPARISONS: &[&str] = &["x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y"];
const CHOICES: &[&str] = &["min(x, y)", "max(x, y)", "select(x, y, 7)", "abs(x)", "-x"];

pub(super) fn add(cases: &mut Drafts) {
    arithmetic(cases);
    more_functions(cases);
    integers(cases);
    casts(cases);
    views(cases);
}

fn arithmetic(cases: &mut Drafts) {
    for (dtype, length) in FLOATS.into_iter().zip([1024, 63, 1027, 257]) {
        let x = arg(dtype, &[length]);
        cases.add("map/arithmetic", map("0.1 - x * y / (2 + x) - -y", [x.clone(), x.clone()], x));
    }
    let smooth = [
        ["sqrt(abs(x))", "rsqrt(abs(x) + 0.5)", "exp(x / 4)", "log(abs(x) + 0.1)", "sin(x)"],
        ["cos(x)", "tanh(x)", "erf(x)", "floor(x)", "sigmoid(x)"],
        ["relu(x)", "gelu(x)", "gelu_tanh(x)", "silu(x)", "pow(abs(x), x / 4)"],
    ];
    for dtype in [F32, F64] {
        let x = arg(dtype, &[129]).range(-4.0, 4.0);
        cases.add("map/functions", table(smooth.as_flattened(), [x], dtype, 129));
    }
    // Each function is bounded here, but its textbook formula overflows for inputs so far from 0.
    let bounded = ["tanh(x)", "sigmoid(x)", "erf(x)", "gelu_tanh(x) / x", "silu(x) / x", "sin(x)"];
    let far = arg(F32, &[6]).values(&[-1e4, -200.0, -50.0, 50.0, 200.0, 1e4]);
    cases.add("map/functions-far-from-0", table(&bounded, [far], F32, 6));
    let edges =
        ["1 / x", "log(x)", "sqrt(x)", "rsqrt(x)", "exp(x)", "pow(x, 2)", "pow(x, 3)", "x - x"];
    let special = arg(F32, &[6]).values(&[0.0, -2.0, INFINITY, -INFINITY, NAN, 1.0]);
    cases.add("map/functions-at-edges", table(&edges, [special], F32, 6));

    let choosing = [COMPARISONS, CHOICES, &["relu(x)"]].concat();
    for dtype in [F16, F32, F64] {
        let (inputs, length) = pairs(dtype, &[NAN, -INFINITY, -1.5, 0.0, 2.0, INFINITY]);
        cases.add("map/nan-and-infinity", table(&choosing, inputs, dtype, length).exact());
    }
    let whole = [COMPARISONS, CHOICES, &["x + y", "x - y", "x * y", "x + 9007199254740993"]];
    for dtype in [I32, I64, U8] {
        // The infinities become the least and the greatest integer.
        let (inputs, length) = pairs(dtype, &[-INFINITY, -3.0, 0.0, 1.0, 200.0, INFINITY]);
        cases.add("map/integers-wrap", table(&whole.concat(), inputs, dtype, length));
    }
    let inputs = [arg(F16, &[70]), arg(U8, &[70]), arg(F64, &[70])];
    cases.add("map/mixed-types", map("x * y / 3 + z", inputs, arg(F64, &[70])));
    // The sum needs more bits than `f16` has, and the product more range.
    let halves =
        map("(x + 2048) * 64 / 64 - 2048", [arg(F16, &[64]).range(1.0, 9.0)], arg(F16, &[64]));
    cases.add("map/computed-in-f32", halves);
    let position = "index(0) * 100 + index(1) * 10 + index(2)";
    cases.add("map/index", map(position, [], arg(I32, &[3, 1, 7]).channels_first()));
    cases.add("map/fill", map("-2.5", [], arg(Bf16, &[3, 33]).padded(2)).exact());
}

fn more_functions(cases: &mut Drafts) {
    let smooth = [
        [
            "log1p(abs(x))",
            "expm1(x / 4)",
            "softplus(x)",
            "tan(x / 4)",
            "asin(x / 5)",
            "acos(x / 5)",
        ],
        ["atan(x)", "sinh(x / 4)", "cosh(x / 4)", "asinh(x)", "acosh(abs(x) + 2)", "atanh(x / 5)"],
    ];
    for dtype in [F32, F64] {
        let x = arg(dtype, &[129]).range(-4.0, 4.0);
        cases.add("map/more-functions", table(smooth.as_flattened(), [x], dtype, 129));
    }
    let tiny = arg(F32, &[9]).range(1e-12, 1e-10);
    cases.add("map/functions-near-0", table(&["log1p(x) / x", "expm1(x) / x"], [tiny], F32, 9));

    let exact = [
        ["round(x)", "ceil(x)", "trunc(x)", "sign(x)", "is_nan(x)", "is_inf(x)", "round_f32(x)"],
        ["div(x, y)", "rem(x, y)", "mod(x, y)", "and(x, y)", "or(x, y)", "xor(x, y)", "not(x)"],
    ];
    for dtype in [F32, F64] {
        let (inputs, length) = pairs(dtype, &[NAN, -INFINITY, -2.5, -0.5, 0.0, 1.5, 2.0, 7.25]);
        cases
            .add("map/exact-functions", table(exact.as_flattened(), inputs, dtype, length).exact());
    }
}

fn integers(cases: &mut Drafts) {
    let division =
        ["x / y", "div(x, y)", "rem(x, y)", "mod(x, y)", "pow(x, y)", "sign(x)", "relu(x)"];
    let bits =
        ["bit_and(x, y)", "bit_or(x, y)", "bit_xor(x, y)", "bit_not(x)", "random_bits(x, y)"];
    let shifts = ["shift_left(x, y)", "shift_right(x, y)", "and(x, y)", "x < y", "max(x, y)"];
    for dtype in [I8, U16, I64, U64] {
        // The infinities become the least and the greatest integer.
        let (inputs, length) =
            pairs(dtype, &[-INFINITY, -7.0, -1.0, 0.0, 1.0, 3.0, 64.0, INFINITY]);
        let exprs = [&division[..], &bits, &shifts].concat();
        cases.add("map/integer-functions", table(&exprs, inputs, dtype, length));
    }
    let casts = ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"];
    let casts = casts.map(|name| format!("i64({name}(x))"));
    let casts = casts.each_ref().map(String::as_str);
    cases.add("map/casts", table(&casts, [arg(I64, &[33])], I64, 33));
    let floats = arg(F32, &[8]).values(&[NAN, 1e30, -1e30, 3e9, 200.9, -200.9, 0.5, 0.0]);
    cases.add("map/casts", table(&casts, [floats], I64, 8));

    // The integers have any bits, so one that passes through a float is wrong.
    let beside_floats =
        ["select(x > 0, y, -1)", "select(x > 0, y, x)", "y - (x > 0)", "y == y + 1"];
    let inputs = [arg(F32, &[70]), arg(I64, &[70])];
    cases.add("map/integers-beside-floats", table(&beside_floats, inputs, I64, 70));
    let inputs = [arg(Bool, &[70]), arg(I16, &[70]), arg(F16, &[70])];
    cases.add("map/mask-saturates", map("select(x, y, z * 99)", inputs, arg(U8, &[70])));
    let uniform = "shift_right(u64(random_bits(x, index(0))), 40) / 16777216";
    cases.add("map/random", map(uniform, [arg(U32, &[])], arg(F32, &[999])).exact());
}

fn casts(cases: &mut Drafts) {
    let cast = |x, to, length| map("x", [x], arg(to, &[length])).exact();
    let hard = [NAN, INFINITY, -INFINITY, 1e30, -1e30, 3e9, -3e9, 255.9, 256.0, -0.9, -7.9, 2.5];
    for (from, to) in
        [(F32, U8), (F32, I32), (F64, I64), (F32, I8), (F32, U32), (F64, U64), (F16, Bool)]
    {
        let x = arg(from, &[hard.len()]).values(&hard);
        cases.add(&format!("map/saturate-to-{to}"), cast(x, to, hard.len()));
    }
    // These values are ties in `f16` or `bf16`, overflow `f16`, or are subnormal in it.
    let special = [(0, 2049.0), (1, 2051.0), (2, 257.0), (3, 259.0), (4, 7e4), (5, 1e-6), (6, NAN)];
    for (from, to) in [(F32, F16), (F32, Bf16), (F64, F32)] {
        let x = arg(from, &[131]).except(&special);
        cases.add(&format!("map/round-to-{to}"), cast(x, to, 131));
    }
    let x = arg(F32, &[131]).except(&special);
    let rounding = table(&["round_f16(x)", "round_bf16(x)"], [x], F32, 131);
    cases.add("map/rounding-functions", rounding.exact());
    cases.add("map/wrap-to-i32", cast(arg(I64, &[65]), I32, 65));
    cases.add("map/round-to-f32", cast(arg(I32, &[65]), F32, 65));
}

fn views(cases: &mut Drafts) {
    let copy = |x: Arg, out| map("x", [x], out).exact();
    let matrix = arg(F32, &[33, 65]);
    cases.add("map/transpose", copy(matrix.clone().transposed(), matrix.clone()));
    let bytes = arg(U8, &[5, 37]);
    cases.add("map/padded-out", copy(bytes.clone(), bytes.padded(3).misaligned()));
    let x = arg(F16, &[4, 64]).misaligned();
    cases.add("map/misaligned", map("x + y", [x.clone(), x.clone()], x));
    let inputs = [arg(F32, &[4, 1, 5]), arg(F32, &[3, 1]).constant(), arg(F32, &[])];
    cases.add("map/broadcast", map("x * y + z", inputs, arg(F32, &[4, 3, 5])));
    let frames = arg(F32, &[7, 16]);
    cases.add("map/overlapping-frames", copy(frames.clone().strides(&[5, 1]), frames));
    let deep = arg(I64, &[2, 3, 2, 1, 2, 3, 2, 2]);
    let reversed = deep.clone().strides(&[1, 2, 6, 12, 12, 24, 72, 144]);
    cases.add("map/eight-axes", copy(reversed, deep.spaced()));
    let in_place = map("x * y + 1", [matrix.clone(), arg(F32, &[65])], matrix.padded(1));
    cases.add("map/in-place", in_place.in_place("x", "out"));
    let part = |part| arg(F64, &[3, 11]).part_of(C128, part);
    cases.add("map/parts-of-complex", map("x * x + y * y", [part(0), part(1)], part(1)));
    let real = arg(F32, &[33]);
    cases.add("map/into-complex", copy(real.clone(), real.part_of(C64, 0)));
    cases.add("map/scalar", map("x + 1", [arg(F32, &[])], arg(F32, &[])));
    let tall = arg(F32, &[PAST_GRID, 2]);
    cases.add("map/rows-past-grid", copy(tall.clone().transposed(), tall));
    cases.add("map/empty", copy(arg(F32, &[3, 0]), arg(F32, &[3, 0])));
}
