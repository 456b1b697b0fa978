//! A product that takes the whole `map` after it.

use stream_executor::DType::{self, F16, F32, F64, U8};
use stream_executor::program::Role;
use stream_executor::{
    Activation, Descriptor, Layout, Options, Pass, Program, ProgramBuilder, Tensor, Tensors, Value,
};
use stream_executor_examples::Harness;

use crate::support::{cpu, mock};

type Product = for<'p> fn(&'p ProgramBuilder, DType) -> Value<'p>;

fn gemm(p: &ProgramBuilder, dtype: DType, [m, k, n]: [usize; 3]) -> Value<'_> {
    p.input("a", dtype, [m, k]).matmul(p.constant("b", dtype, [k, n])).emit()
}

fn conv(p: &ProgramBuilder, dtype: DType, channels: usize, groups: usize) -> Value<'_> {
    let filters = p.constant("b", dtype, [channels, 3, 3, channels / groups]);
    p.input("a", dtype, [2, 14, 13, channels]).conv(filters).groups(groups).pad(1).emit()
}

/// One for each way in which the CPU computes a product.
const PRODUCTS: &[Product] = &[
    |p, dtype| gemm(p, dtype, [50, 40, 96]),
    |p, dtype| gemm(p, dtype, [20, 700, 1100]),
    |p, dtype| gemm(p, dtype, [300, 40, 1]),
    |p, dtype| p.input("a", dtype, [9, 90]).transpose().matmul(p.input("b", dtype, [9, 1])).emit(),
    |p, dtype| {
        let product = p.input("a", dtype, [9, 20]).matmul(p.input("b", dtype, [20, 32]));
        product.activation(Activation::Silu).emit()
    },
    |p, dtype| conv(p, dtype, 32, 1),
    |p, dtype| conv(p, dtype, 32, 4),
    |p, dtype| conv(p, dtype, 32, 32),
    |p, dtype| conv(p, dtype, 21, 21),
    |p, dtype| conv(p, dtype, 2, 2),
    |p, dtype| {
        let filters = p.constant("b", dtype, [8, 2, 2, 5]);
        p.input("a", dtype, [1, 6, 6, 8])
            .conv_grad_input(filters, [1, 12, 12, 5])
            .stride([2, 2])
            .emit()
    },
    |p, _| {
        let [packed, scales] = [p.constant("b", U8, [40, 32]), p.constant("scales", F32, [40, 2])];
        p.input("a", F32, [3, 64]).quantized_matmul(packed, scales, 4, 32).emit()
    },
];

fn data(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(1);
    let given =
        program.buffers().iter().filter(|it| matches!(it.role, Role::Input | Role::Constant));
    let tensor = |spec: &stream_executor::program::BufferSpec| {
        let shape = &*spec.shape;
        let count = spec.elements();
        let tensor = match spec.dtype {
            U8 => Tensor::new(shape, &(0..count).map(|_| random.u8(..)).collect::<Vec<_>>()),
            _ => Tensor::new(shape, &(0..count).map(|_| random.f32() - 0.5).collect::<Vec<_>>()),
        };
        (spec.name.clone(), tensor.unwrap())
    };
    given.map(tensor).collect()
}

/// The bytes of the output, and the number of launches.
fn run(program: &Program, options: Options) -> (Vec<u8>, usize) {
    let mut harness = Harness::new(program, &cpu().with_options(options), &data(program)).unwrap();
    harness.run().unwrap();
    let launches = harness.executable().thunks().iter().filter(|it| it.is_launched()).count();
    (harness.outputs().unwrap().get("y").unwrap().bytes().unwrap().into_owned(), launches)
}

#[test]
fn each_product_of_the_cpu_takes_any_map_and_changes_no_result() {
    for (index, product) in PRODUCTS.iter().enumerate() {
        for dtype in [F16, F32, F64] {
            for expr in ["min(max(x, -0.1), 0.3)", "x * tanh(row) + index(0) * x"] {
                let p = ProgramBuilder::new();
                let x = product(&p, dtype);
                let mut inputs = vec![("x", x)];
                if expr.contains("row") {
                    inputs.push(("row", p.input("row", x.dtype(), [x.shape()[x.rank() - 1]])));
                }
                p.output("y", p.map(expr, &inputs).emit());
                let program = p.build().unwrap();
                let (apart, two) = run(&program, Options::default().skip_pass(Pass::Epilogues));
                let (fused, one) = run(&program, Options::default());
                assert_eq!((two, one), (2, 1), "product {index} in {dtype}: {expr}");
                assert!(apart == fused, "product {index} in {dtype}: {expr}");
            }
        }
    }
}

#[test]
fn a_library_that_does_not_ask_for_epilogues_gets_none() {
    let p = ProgramBuilder::new();
    p.output("y", gemm(&p, F32, [4, 4, 4]).map("min(x, 6)"));
    let program = p.build().unwrap();
    let executable = program.initialize(&mock().1, &data(&program)).unwrap();
    assert!(executable.thunks().iter().all(|thunk| thunk.is_launched()));
}

#[test]
fn a_host_cannot_write_an_epilogue() {
    let square = Layout::dense(F32, [4, 4]);
    let gemm = Descriptor::new("gemm").read("a", square.clone()).read("b", square.clone());
    let gemm = gemm.write("out", square).set("epilogue", "result").set("epilogue_shape", [4, 4]);
    assert_eq!(cpu().blas().unwrap().plan(&gemm).unwrap_err().code(), "invalid-program");
}

#[test]
fn scaled_weights_that_overflow_are_noticed_even_if_a_product_makes_them() {
    let p = ProgramBuilder::new();
    let weights = p.constant("a", F16, [8, 2]).matmul(p.constant("b", F16, [2, 8])).emit();
    p.output("y", p.input("x", F16, [4, 8]).matmul(weights).emit() * p.constant("scale", F16, [8]));
    let filled = |name, shape: &[usize], value: f32| {
        (name, Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap())
    };
    let data = Tensors::from_iter([
        filled("a", &[8, 2], 10.0),
        filled("b", &[2, 8], 10.0),
        filled("scale", &[8], 1024.0),
        filled("x", &[4, 8], 1.0 / 1024.0),
    ]);
    let mut harness = Harness::new(&p.build().unwrap(), &cpu(), &data).unwrap();
    harness.run().unwrap();
    let y = harness.outputs().unwrap().get("y").unwrap().convert(F32).unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [1600.0; 32]);
}
