//! Walks the SDK's lists of types, operators, activations and ops, and runs each on a device.
//!
//! The SDK's enums are `#[non_exhaustive]`, so the compiler cannot say that a plugin lacks a new
//! entry. These checks do. A new entry first fails here for want of a line in [`codec`], [`unary`],
//! [`binary`] or [`example`], and then on each device that refuses it or takes it for another.

use serde_json::{Value, json};
use stream_executor::{
    Access, Activation, Attribute, DType, Descriptor, Device, Layout, Operand, Program, Registry,
    Tensor, Tensors, bf16, f16,
};
use stream_executor_examples::Harness;
use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::ops::{Map, Op, Schema};

/// How the numbers of a real type are stored.
struct Codec {
    encode: fn(f64) -> Vec<u8>,
    decode: fn(&[u8]) -> f64,
    /// Numbers that the type holds exactly, and that no other type of its size stores alike.
    samples: [f64; 2],
}

fn codec(dtype: DType) -> Codec {
    macro_rules! primitive {
        ($type:ty, $samples:expr) => {
            Codec {
                encode: |value| (value as $type).to_le_bytes().to_vec(),
                decode: |bytes| <$type>::from_le_bytes(bytes.try_into().unwrap()) as f64,
                samples: $samples,
            }
        };
    }
    macro_rules! half {
        ($type:ty, $samples:expr) => {
            Codec {
                encode: |value| <$type>::from_f64(value).to_le_bytes().to_vec(),
                decode: |bytes| <$type>::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
                samples: $samples,
            }
        };
    }
    match dtype {
        DType::F16 => half!(f16, [-0.375, 65504.0]),
        DType::Bf16 => half!(bf16, [-0.375, 2f64.powi(100)]),
        DType::F32 => primitive!(f32, [-0.375, f32::MAX.into()]),
        DType::F64 => primitive!(f64, [-0.1, f64::MAX]),
        DType::I32 => primitive!(i32, [i32::MIN.into(), i32::MAX.into()]),
        DType::I64 => primitive!(i64, [i64::MIN as f64, 2f64.powi(53) - 1.0]),
        DType::U8 => primitive!(u8, [1.0, 255.0]),
        DType::Bool => primitive!(u8, [0.0, 1.0]),
        DType::I8 => primitive!(i8, [-128.0, 127.0]),
        DType::I16 => primitive!(i16, [-32768.0, 32767.0]),
        DType::U16 => primitive!(u16, [1.0, 65535.0]),
        DType::U32 => primitive!(u32, [1.0, u32::MAX.into()]),
        DType::U64 => primitive!(u64, [2f64.powi(53) - 1.0, 1.5 * 2f64.powi(63)]),
        other => panic!("add the type {other} to `codec`"),
    }
}

/// What an operator on one value should give.
fn unary(operator: Unary, x: f64) -> f64 {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    match operator {
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => erf(x),
        Unary::Floor => x.floor(),
        Unary::Sigmoid => sigmoid,
        Unary::Relu => x.max(0.0),
        Unary::Gelu => 0.5 * x * (1.0 + erf(x / 2f64.sqrt())),
        Unary::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        }
        Unary::Silu => x * sigmoid,
        Unary::RoundF32 => (x as f32).into(),
        Unary::Round => x.round_ties_even(),
        Unary::Ceil => x.ceil(),
        Unary::Trunc => x.trunc(),
        Unary::Sign => x.signum(),
        Unary::Log1p => (1.0 + x).ln(),
        Unary::Expm1 => x.exp() - 1.0,
        Unary::Softplus => (1.0 + x.exp()).ln(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Asinh => x.asinh(),
        Unary::Acosh => x.acosh(),
        Unary::Atanh => x.atanh(),
        Unary::IsNan | Unary::IsInf | Unary::Not => 0.0,
        Unary::BitNot => -1.0 - x,
        Unary::ToBool => 1.0,
        Unary::ToI8 | Unary::ToI16 | Unary::ToI32 | Unary::ToI64 => x.trunc(),
        // The negative integers among the samples wrap, and the negative fractions saturate.
        Unary::ToU8 | Unary::ToU16 | Unary::ToU32 | Unary::ToU64 if x.fract() != 0.0 => {
            x.trunc().max(0.0)
        }
        Unary::ToU8 => (x as i64 as u8).into(),
        Unary::ToU16 => (x as i64 as u16).into(),
        Unary::ToU32 => (x as i64 as u32).into(),
        // It wraps again as it is stored.
        Unary::ToU64 => x,
        Unary::RoundF16 => f16::from_f64(x).to_f64(),
        Unary::RoundBf16 => bf16::from_f64(x).to_f64(),
        other => panic!("add the operator `{}` to `unary`", other.name()),
    }
}

/// What an operator on two values should give.
fn binary(operator: Binary, a: f64, b: f64) -> f64 {
    match operator {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide if a.fract() != 0.0 => a / b,
        Binary::Divide | Binary::Div => (a / b).trunc(),
        Binary::Rem => a % b,
        Binary::Mod => a.rem_euclid(b),
        Binary::And | Binary::Or => 1.0,
        Binary::Xor => 0.0,
        Binary::BitAnd => (a as i64 & b as i64) as f64,
        Binary::BitOr => (a as i64 | b as i64) as f64,
        Binary::BitXor => (a as i64 ^ b as i64) as f64,
        Binary::ShiftLeft => a * b.exp2(),
        Binary::ShiftRight => (a / b.exp2()).floor(),
        Binary::RandomBits => split_mix(split_mix(0, a as i64), b as i64) as f64,
        Binary::LessEqual => f64::from(a <= b),
        Binary::Less => f64::from(a < b),
        Binary::GreaterEqual => f64::from(a >= b),
        Binary::Greater => f64::from(a > b),
        Binary::Equal => f64::from(a == b),
        Binary::NotEqual => f64::from(a != b),
        Binary::Pow => a.powf(b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        other => panic!("add the operator `{}` to `binary`", other.name()),
    }
}

fn split_mix(state: i64, counter: i64) -> i64 {
    let mix = |z: u64, shift: u32, factor: u64| (z ^ z >> shift).wrapping_mul(factor);
    let z = state.wrapping_add((counter + 1).wrapping_mul(-0x61c8_8646_80b5_83eb)) as u64;
    mix(mix(mix(z, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1) as i64
}

/// The Taylor series, which is accurate for the small arguments here.
fn erf(x: f64) -> f64 {
    let mut sum = 0.0;
    let mut power = x;
    for n in 0..60 {
        sum += power / f64::from(2 * n + 1);
        power *= -x * x / f64::from(n + 1);
    }
    sum * std::f64::consts::FRAC_2_SQRT_PI
}

/// A small use of `op` on data of `dtype`. It need not be valid for that type.
fn example(op: &str, dtype: DType) -> Descriptor {
    let data = |shape: &[usize]| Layout::dense(dtype, shape);
    let indices = Layout::dense(DType::I32, [1]);
    let image = data(&[1, 4, 2]);
    let filters = data(&[3, 2, 2]);
    let features = data(&[1, 3, 3]);
    let heads = data(&[1, 3, 1, 4]);
    let matrix = data(&[2, 4]);
    let start = Descriptor::new(op);
    let from_x = start.clone().read("x", matrix.clone());
    match op {
        "gemm" => start.read("a", matrix).read("b", data(&[4, 3])).write("out", data(&[2, 3])),
        "conv" => start.read("x", image).read("w", filters).write("out", features),
        "conv_grad_input" => start.read("dy", features).read("w", filters).write("out", image),
        "conv_grad_filter" => start.read("x", image).read("dy", features).write("out", filters),
        "pool" => {
            let pool = start.read("x", image).write("out", data(&[1, 3, 2]));
            pool.set("mode", "max").set("window", [2])
        }
        "norm" => from_x.write("out", matrix).set("mode", "layer"),
        "softmax" => from_x.write("out", matrix),
        "attention" => {
            let inputs = start.read("q", heads.clone()).read("k", heads.clone());
            inputs.read("v", heads.clone()).write("out", heads)
        }
        "fft" => from_x.write("out", matrix).set("mode", "fft"),
        "map" => start.read("inputs.a", matrix.clone()).write("out", matrix).set("expr", "1 - a"),
        "reduce" => from_x
            .write("out", data(&[2]))
            .set("mode", if dtype == DType::Bool { "max" } else { "sum" })
            .set("axes", [1]),
        "gather" => {
            start.read("table", matrix).read("indices", indices).write("out", data(&[1, 4]))
        }
        "scatter" => {
            let inputs = start.read("updates", data(&[1, 4])).read("indices", indices);
            inputs.with("out", Access::Update, matrix)
        }
        "gather_elements" => {
            let indices = Layout::dense(DType::I32, [1, 4]);
            start.read("table", matrix).read("indices", indices).write("out", data(&[1, 4]))
        }
        "gather_nd" => {
            start.read("table", matrix).read("indices", indices).write("out", data(&[4]))
        }
        "scatter_elements" => {
            let indices = Layout::dense(DType::I32, [1, 4]);
            let inputs = start.read("updates", data(&[1, 4])).read("indices", indices);
            inputs.with("out", Access::Update, matrix).set("mode", "add")
        }
        "scatter_nd" => {
            let inputs = start.read("updates", data(&[4])).read("indices", indices);
            inputs.with("out", Access::Update, matrix).set("mode", "max")
        }
        "scan" => from_x.write("out", matrix).set("mode", "product"),
        "sort" => from_x.write("out", data(&[2, 3])),
        "resize" => from_x.write("out", data(&[3, 4])).set("mode", "linear"),
        "grid_sample" => {
            let inputs = start.read("x", image).read("grid", data(&[1, 3, 1]));
            inputs.write("out", data(&[1, 3, 2])).set("mode", "linear")
        }
        "quantized_gemm" => {
            let inputs = start.read("a", matrix).read("b", Layout::dense(DType::U8, [3, 2]));
            let product = inputs.read("scales", data(&[3, 1])).write("out", data(&[2, 3]));
            product.set("bits", 4).set("block", 8)
        }
        "integer_gemm" => start
            .read("a", matrix)
            .read("b", data(&[4, 3]))
            .write("out", Layout::dense(DType::I32, [2, 3])),
        "all_reduce" => from_x.write("out", matrix).set("mode", "sum"),
        "all_gather" => from_x.write("out", data(&[1, 2, 4])),
        "reduce_scatter" => {
            start.read("x", data(&[1, 4])).write("out", data(&[4])).set("mode", "sum")
        }
        "broadcast" => from_x.write("out", matrix),
        other => panic!("add the op `{other}` to `example`"),
    }
}

/// An operation, and the numbers that it reads.
struct Case {
    descriptor: Descriptor,
    /// The values of each operand that is read, in order. A complex element takes two.
    inputs: Vec<Vec<f64>>,
}

impl Case {
    /// A case whose inputs are zeros and ones, which every type holds and every index may be.
    fn with_zeros_and_ones(descriptor: Descriptor) -> Self {
        let mut inputs = Vec::new();
        for operand in descriptor.operands.iter().filter(|operand| !operand.is_written()) {
            let positions = operand.index..operand.index + operand.as_real().len();
            inputs.push(positions.map(|position| f64::from(position % 3 != 0)).collect());
        }
        Self { descriptor, inputs }
    }

    /// A `map` of `expr` over the inputs `a` and `b`, as far as they are given.
    fn map(expr: &str, from: DType, to: DType, inputs: &[&[f64]]) -> Self {
        let len = inputs[0].len();
        let mut descriptor = Descriptor::new("map").set("expr", expr);
        for name in &["inputs.a", "inputs.b"][..inputs.len()] {
            descriptor = descriptor.read(*name, Layout::dense(from, [len]));
        }
        Self {
            descriptor: descriptor.write("out", Layout::dense(to, [len])),
            inputs: inputs.iter().map(|values| values.to_vec()).collect(),
        }
    }

    fn is_valid(&self) -> bool {
        Op::parse(&self.descriptor).is_ok()
    }
}

fn buffer_name(case: usize, operand: &Operand) -> String {
    format!("case{case}_{}", operand.index)
}

/// One program with a thunk for each case, so that a GPU compiles all their kernels together.
fn program(cases: &[Case]) -> Program {
    let mut buffers = json!({});
    let mut thunks = Vec::new();
    for (number, Case { descriptor, .. }) in cases.iter().enumerate() {
        let mut thunk = json!({ "op": descriptor.op });
        for operand in &descriptor.operands {
            let name = buffer_name(number, operand);
            let role = if operand.is_written() { "output" } else { "input" };
            buffers[&name] =
                json!({ "dtype": operand.dtype.name(), "shape": operand.shape, "role": role });
            if operand.access == Access::Update {
                thunks.push(json!({ "op": "map", "expr": "0", "out": name }));
            }
            match operand.name.strip_prefix(Map::INPUT_PREFIX) {
                Some(input) => thunk["inputs"][input] = name.into(),
                None => thunk[&operand.name] = name.into(),
            }
        }
        for (name, attribute) in &descriptor.attributes {
            thunk[name] = attribute_json(attribute);
        }
        thunks.push(thunk);
    }
    Program::from_json(json!({ "version": 1, "buffers": buffers, "thunks": thunks }).to_string())
        .unwrap()
}

fn attribute_json(attribute: &Attribute) -> Value {
    match attribute {
        Attribute::Integer(value) => json!(value),
        Attribute::Real(value) => json!(value),
        Attribute::Text(text) => json!(text),
        Attribute::Integers(values) => json!(values),
        other => panic!("add {other:?} to `attribute_json`"),
    }
}

/// The values of `out` in each case.
fn run(device: &Device, cases: &[Case]) -> Vec<Vec<f64>> {
    let mut data = Tensors::new();
    for (number, case) in cases.iter().enumerate() {
        let reads = case.descriptor.operands.iter().filter(|operand| !operand.is_written());
        for (operand, values) in reads.zip(&case.inputs) {
            let encode = codec(operand.dtype.real()).encode;
            let bytes = values.iter().copied().flat_map(encode).collect();
            let tensor = Tensor::from_bytes(operand.dtype, operand.shape.clone(), bytes).unwrap();
            data.insert(buffer_name(number, operand), tensor);
        }
    }
    let mut harness = Harness::new(&program(cases), device, &data).unwrap();
    harness.run().unwrap();
    let outputs = harness.outputs().unwrap();

    let mut results = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let out = case.descriptor.operand("out").unwrap();
        let bytes = outputs.get(&buffer_name(number, out)).unwrap().bytes().unwrap();
        let real = out.dtype.real();
        results.push(bytes.chunks(real.size()).map(codec(real).decode).collect());
    }
    results
}

/// Runs the cases, and holds each to its `expected` values. An error of up to `tolerance` times the
/// larger of 1 and the value is allowed.
fn check(device: &Device, cases: &[Case], expected: &[Vec<f64>], tolerance: f64) {
    assert!(!cases.is_empty() && cases.len() == expected.len());
    for ((case, found), expected) in cases.iter().zip(run(device, cases)).zip(expected) {
        let is_close = |(found, expected): (&f64, &f64)| {
            let is_nan = found.is_nan() && expected.is_nan();
            is_nan || (found - expected).abs() <= tolerance * expected.abs().max(1.0)
        };
        assert!(
            found.len() == expected.len() && found.iter().zip(expected).all(is_close),
            "{} gives {found:?}, not {expected:?}",
            case.descriptor
        );
    }
}

/// Converts the samples of each real type to `f64` and from it. No op converts a complex type.
pub fn every_type(device: &Device) {
    let mut cases = Vec::new();
    let mut expected = Vec::new();
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_complex()) {
        let samples = codec(dtype).samples;
        cases.push(Case::map("a", dtype, DType::F64, &[&samples]));
        cases.push(Case::map("a", DType::F64, dtype, &[&samples]));
        expected.extend([samples.to_vec(), samples.to_vec()]);
    }
    check(device, &cases, &expected, 0.0);
}

/// Computes each operator in each type of arithmetic for which the format allows it.
pub fn every_operator(device: &Device) {
    let mut cases = Vec::new();
    let mut expected = Vec::new();
    for dtype in [DType::F32, DType::F64, DType::I64] {
        // The pairs are less, equal and greater. The fractions need more than 16 bits.
        let (a, b) = if dtype.is_integer() {
            ([-3.0, 2.0, 7.0], [2.0, 2.0, 3.0])
        } else {
            ([-1.3001, 0.7003, 2.4007], [2.0, 0.7003, 1.5])
        };
        let mut add = |expr: String, values: Vec<f64>| {
            let case = Case::map(&expr, dtype, dtype, &[&a, &b]);
            if case.is_valid() {
                cases.push(case);
                expected.push(values);
            } else {
                let takes_bits = ["bit", "shift"].iter().any(|word| expr.contains(word));
                assert!(dtype.is_integer() || takes_bits, "{} is not valid", case.descriptor);
            }
        };
        for &operator in Unary::ALL {
            add(format!("{}(a)", operator.name()), a.map(|a| unary(operator, a)).to_vec());
        }
        for &operator in Binary::ALL {
            let name = operator.name();
            let is_function = name.starts_with(char::is_alphabetic);
            let expr = if is_function { format!("{name}(a, b)") } else { format!("a {name} b") };
            add(expr, a.iter().zip(b).map(|(&a, b)| binary(operator, a, b)).collect());
        }
    }
    check(device, &cases, &expected, 1e-5);
}

/// Applies each activation in the epilogue of a product and of a convolution, which multiply by 1.
pub fn every_activation(device: &Device) {
    let x = [-1.25, 0.75, 2.5];
    // Vendors fuse more activations in 16 bits than in 32.
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
        let data = |shape: &[usize]| Layout::dense(dtype, shape);
        let gemm = Descriptor::new("gemm").read("a", data(&[3, 1])).read("b", data(&[1, 1]));
        let conv = Descriptor::new("conv").read("x", data(&[1, 3, 1])).read("w", data(&[1, 1, 1]));
        let products = [gemm.write("out", data(&[3, 1])), conv.write("out", data(&[1, 3, 1]))];
        let mut cases = Vec::new();
        let mut expected = Vec::new();
        for &activation in Activation::ALL {
            for product in &products {
                let descriptor = product.clone().set("activation", activation);
                cases.push(Case { descriptor, inputs: vec![x.to_vec(), vec![1.0]] });
                expected.push(x.map(|x| unary(activation.into(), x)).to_vec());
            }
        }
        check(device, &cases, &expected, tolerance);
    }
}

/// Runs each op in each type that the format allows for it. The answer has to be that of the CPU in
/// single precision, so a type that is read as another shows even on the CPU.
pub fn every_op(device: &Device) {
    let mut cases = Vec::new();
    let mut in_single_precision = Vec::new();
    for schema in Schema::ALL {
        let before = cases.len();
        for &dtype in DType::ALL {
            let case = Case::with_zeros_and_ones(example(schema.op, dtype));
            if case.is_valid() {
                let single = if dtype.is_complex() { DType::C64 } else { DType::F32 };
                let mut model = example(schema.op, single);
                match schema.op {
                    "integer_gemm" => model = example("gemm", single),
                    "reduce" => model.attributes.clone_from(&case.descriptor.attributes),
                    _ => {}
                }
                cases.push(case);
                in_single_precision.push(Case::with_zeros_and_ones(model));
            }
        }
        assert!(cases.len() > before, "the example of `{}` is valid in no type", schema.op);
    }
    let cpu = Registry::discover().unwrap().open("cpu").unwrap();
    let expected = run(&cpu, &in_single_precision);
    // A `bf16` has 8 bits.
    check(device, &cases, &expected, 1e-2);
}
