//! Layers that are spelled out, as exporters write them, compile to the ops that a host would use.

use fastrand::Rng;
use stream_executor::DType::{self, Bool, F16, F32};
use stream_executor::program::{Role, ThunkInfo};
use stream_executor::{
    Device, Kind, Options, Pass, Program, ProgramBuilder, Registry, Tensor, Tensors, Value,
};
use stream_executor_examples::Harness;
use stream_executor_mock::MockPlatform;

use crate::passes::{Dumps, refusing_once};
use crate::support::{cpu, warnings};

/// Values in `-1..1`, and flags of which most are set.
fn data(program: &Program) -> Tensors {
    let mut rng = Rng::with_seed(1);
    let mut data = Tensors::new();
    let given =
        program.buffers().iter().filter(|it| matches!(it.role, Role::Input | Role::Constant));
    for spec in given {
        let tensor = if spec.dtype == Bool {
            let flags: Vec<_> = (0..spec.elements()).map(|_| u8::from(rng.f32() < 0.6)).collect();
            Tensor::from_bytes(Bool, &*spec.shape, flags)
        } else {
            let values: Vec<_> = (0..spec.elements()).map(|_| 2.0 * rng.f32() - 1.0).collect();
            Tensor::new(&*spec.shape, &values)
        };
        data.insert(&spec.name, tensor.unwrap());
    }
    data
}

/// The output `y`.
fn result(program: &Program, options: Options) -> Vec<f64> {
    let mut harness = Harness::new(program, &cpu().with_options(options), &data(program)).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap()
}

/// The op of each thunk that an execution launches, with its optional operands and its activation.
fn launches(program: &Program, device: &Device) -> Vec<String> {
    const DETAILS: &[&str] = &["bias", "residual", "c", "mask", "softcap"];
    let dumps = Dumps::default();
    let device = device.with_options(dumps.record(device.options().clone()));
    program.initialize(&device, &data(program)).unwrap();
    let graph = dumps.take().pop().unwrap();
    let lines = graph.lines().skip(1).filter(|line| !line.ends_with("at initialize"));
    let describe = |line: &str| {
        let (op, fields) = line.split_once(" = ").unwrap().1.split_once('(').unwrap();
        let details = DETAILS.iter().copied().filter(|name| fields.contains(&format!(" {name}: ")));
        let activation = fields.split_once("activation: `").and_then(|it| it.1.split('`').next());
        [op].into_iter().chain(details).chain(activation).collect::<Vec<_>>().join("+")
    };
    lines.map(describe).collect()
}

/// Checks what the program with the output `y` compiles to, and that the passes keep its answer.
#[track_caller]
fn assert_compiles_to(y: Value<'_>, expected: &[&str]) {
    let program = finish(y);
    assert_eq!(launches(&program, &cpu()), expected);

    let no_passes = Pass::ALL.iter().copied().fold(Options::default(), Options::skip_pass);
    let as_written = result(&program, no_passes);
    let largest = as_written.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let tolerance = largest * if y.dtype() == F16 { 1e-2 } else { 1e-5 };
    for skipped in Pass::ALL.iter().map(Some).chain([None]) {
        let options = skipped.copied().into_iter().fold(Options::default(), Options::skip_pass);
        let optimized = result(&program, options);
        let agrees = optimized.iter().zip(&as_written).all(|(a, b)| (a - b).abs() <= tolerance);
        assert!(agrees, "without {skipped:?}:\n{optimized:?}\n{as_written:?}");
    }
}

fn finish(y: Value<'_>) -> Program {
    y.builder().output("y", y);
    y.builder().build().unwrap()
}

/// Writes layers a step at a time, with channels first and with new weights for each.
struct Exporter<'p> {
    p: &'p ProgramBuilder,
    dtype: DType,
    weight_count: std::cell::Cell<usize>,
}

impl<'p> Exporter<'p> {
    fn new(p: &'p ProgramBuilder, dtype: DType) -> Self {
        Self { p, dtype, weight_count: 0.into() }
    }

    fn input(&self, shape: &[usize]) -> Value<'p> {
        self.p.input("x", self.dtype, shape)
    }

    fn weight(&self, shape: &[usize]) -> Value<'p> {
        let number = self.weight_count.replace(self.weight_count.get() + 1);
        self.p.constant(&format!("w{number}"), self.dtype, shape)
    }

    fn conv(&self, x: Value<'p>, filters: usize, size: usize) -> Value<'p> {
        let w = self.weight(&[filters, x.shape()[1], size, size]).permute([0, 2, 3, 1]).copy();
        x.permute([0, 2, 3, 1]).conv(w).pad(size / 2).emit().permute([0, 3, 1, 2])
    }

    fn batch_norm(&self, x: Value<'p>) -> Value<'p> {
        let statistic = || self.weight(&[x.shape()[1], 1, 1]);
        let scale = statistic() * statistic().map("rsqrt(x + 2)");
        let shift = statistic() - statistic() * scale;
        self.p.map("x * s + t", &[("x", x), ("s", scale), ("t", shift)]).emit()
    }

    fn linear(&self, x: Value<'p>, outputs: usize) -> Value<'p> {
        self.projection(x, outputs) + self.weight(&[outputs])
    }

    fn projection(&self, x: Value<'p>, outputs: usize) -> Value<'p> {
        let mut shape = x.shape();
        let width = shape.pop().unwrap();
        let rows = x.reshape([shape.iter().product(), width]);
        shape.push(outputs);
        rows.matmul(self.weight(&[width, outputs])).emit().reshape(shape)
    }

    fn layer_norm(&self, x: Value<'p>, axis: usize) -> Value<'p> {
        let centered = x - mean(x, axis);
        let deviation = (mean(centered.map("x * x"), axis) + 1e-5).map("sqrt(x)");
        let mut shape = vec![1; x.shape().len() - axis];
        shape[0] = x.shape()[axis];
        centered / deviation * self.weight(&shape) + self.weight(&shape)
    }

    /// As Llama has it, with the statistics in `f32`.
    fn rms_norm(&self, x: Value<'p>) -> Value<'p> {
        let wide = x.cast(F32);
        let factor = (mean(wide.map("pow(x, 2)"), 2) + 1e-6).map("sqrt(x)").map("1 / x");
        self.weight(&x.shape()[2..]) * (wide * factor).cast(self.dtype)
    }

    /// `hide` turns the scores into the input of the softmax.
    fn self_attention(&self, x: Value<'p>, hide: impl Fn(Value<'p>) -> Value<'p>) -> Value<'p> {
        let width = x.shape()[2];
        let [q, k, v] = [(); 3].map(|()| split_heads(self.linear(x, width), 2));
        let weights = hide((q * 0.6).matmul(k.transpose() * 0.6).emit()).softmax();
        let is_nan = self.p.map("is_nan(x)", &[("x", weights)]).dtype(Bool).emit();
        let weights = self.p.map("select(c, 0, p)", &[("c", is_nan), ("p", weights)]);
        self.linear(join_heads(weights.dtype(self.dtype).emit().matmul(v).emit()), width)
    }
}

fn mean(x: Value<'_>, axis: usize) -> Value<'_> {
    let mut shape = x.shape();
    shape[axis] = 1;
    x.mean([axis]).reshape(shape)
}

fn relu(x: Value<'_>) -> Value<'_> {
    x.map("relu(x)")
}

fn gelu(x: Value<'_>) -> Value<'_> {
    x * ((x / f64::from(std::f32::consts::SQRT_2)).map("erf(x)") + 1.0) * 0.5
}

fn silu(x: Value<'_>) -> Value<'_> {
    x * x.map("sigmoid(x)")
}

fn split_heads(x: Value<'_>, heads: usize) -> Value<'_> {
    let [batch, tokens, width] = x.shape()[..] else { panic!("{x:?} is no batch of sequences") };
    x.reshape([batch, tokens, heads, width / heads]).permute([0, 2, 1, 3])
}

fn join_heads(x: Value<'_>) -> Value<'_> {
    let [batch, heads, tokens, width] = x.shape()[..] else { panic!("{x:?} has no heads") };
    x.permute([0, 2, 1, 3]).copy().reshape([batch, tokens, heads * width])
}

/// A bias that is 0 for the keys that are seen, and `hidden` for the others.
fn padding_bias<'p>(seen: Value<'p>, hidden: &str) -> Value<'p> {
    seen.builder().map(&format!("select(c, 0, {hidden})"), &[("c", seen)]).dtype(F32).emit()
}

#[test]
fn a_residual_block_is_its_convolutions_and_nothing_else() {
    for batch in [1, 2] {
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, F32);
        let stem = relu(e.batch_norm(e.conv(e.input(&[batch, 3, 6, 5]), 4, 3)));
        let pooled = stem.permute([0, 2, 3, 1]).max_pool([2, 2]).emit().permute([0, 3, 1, 2]);
        let path = relu(e.batch_norm(e.conv(pooled, 4, 3)));
        let block = relu(e.batch_norm(e.conv(path, 8, 1)) + e.batch_norm(e.conv(pooled, 8, 1)));
        let block = relu(e.batch_norm(e.conv(block, 8, 3)) + block);
        let shortcut = "conv+bias+residual+relu";
        let first = "conv+bias+relu";
        assert_compiles_to(
            e.linear(block.mean([2, 3]), 5),
            &[first, "pool", first, "conv+bias", shortcut, shortcut, "reduce", "gemm+bias"],
        );
    }
}

#[test]
fn a_batch_norm_in_separate_steps_is_folded_into_either_product() {
    for dtype in [F32, F16] {
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, dtype);
        let channel = || e.weight(&[4, 1, 1]);
        let x = e.conv(e.input(&[2, 3, 4, 5]), 4, 3) + channel();
        let x = (channel() - x) / channel().map("x + 2") * channel() + channel();
        let features = relu(x).mean([2, 3]);
        let y = features.matmul(e.weight(&[6, 4]).transpose()).emit() * e.weight(&[6]);
        assert_compiles_to(y, &["conv+bias+relu", "reduce", "gemm"]);
    }
}

#[test]
fn channels_stay_last_through_a_gate_a_concatenation_and_a_shuffle() {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let x = silu(e.conv((e.input(&[2, 3, 4, 5]) - 0.5) * 2.0, 4, 3));
    let gate = e.conv(x.mean([2, 3]).reshape([2, 4, 1, 1]), 4, 1).map("sigmoid(x)");
    let joined = p.temp(F32, [2, 8, 4, 5]);
    joined.slice(1, 0..4).assign(x * gate);
    joined.slice(1, 4..8).assign(x);
    let shuffled = joined.reshape([2, 2, 4, 4, 5]).permute([0, 2, 1, 3, 4]).copy();
    let y = e.conv(shuffled.reshape([2, 8, 4, 5]).slice(1, 2..6), 2, 1).mean([2, 3]);
    let expected = ["map", "conv+silu", "reduce", "conv", "map", "map", "map", "conv", "reduce"];
    assert_compiles_to(y, &expected);

    let dumps = Dumps::default();
    result(&p.build().unwrap(), dumps.record(Options::default()));
    let graph = dumps.take().pop().unwrap();
    let convs: Vec<_> = graph.lines().filter(|line| line.contains(" = conv(")).collect();
    assert!(!convs[0].contains("strides"), "{graph}");
    assert!(
        convs[2].contains("f32[2, 4, 5, 4] with strides [160, 40, 8, 1] at offset 2"),
        "{graph}"
    );
}

#[test]
fn a_layer_norm_over_the_channels_between_two_convolutions_is_one_thunk() {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let x = e.layer_norm(e.conv(e.input(&[2, 3, 4, 5]), 6, 3), 1);
    assert_compiles_to(e.conv(x, 2, 1).mean([2, 3]), &["conv", "norm+bias", "conv", "reduce"]);
}

#[test]
fn a_layer_norm_as_tensorflow_spells_it_is_one_thunk() {
    for rows in [1, 3] {
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, F32);
        let x = e.input(&[rows, 8]);
        let average = mean(x, 1);
        let variance = (x - average).map("x * x").sum([1]).reshape([rows, 1]) / 8.0;
        let factor = (variance + 1e-3).map("rsqrt(x)") * e.weight(&[8]);
        assert_compiles_to(x * factor + (e.weight(&[8]) - average * factor), &["norm+bias"]);
    }
}

#[test]
fn an_encoder_layer_has_the_thunks_of_a_hand_built_one() {
    for batch in [1, 2] {
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, F32);
        let x = e.input(&[batch, 5, 8]);
        let bias = padding_bias(p.input("seen", Bool, [batch, 1, 1, 5]), "-1e999");
        let x = e.layer_norm(e.self_attention(x, |scores| scores + bias) + x, 2);
        let y = e.layer_norm(e.linear(gelu(e.linear(x, 16)), 8) + x, 2);
        let gemm = "gemm+bias";
        let norm = "norm+bias+residual";
        assert_compiles_to(y, &[gemm, "attention+mask", gemm, norm, "gemm+bias+gelu", gemm, norm]);
    }
}

#[test]
fn a_decoder_layer_with_grouped_heads_reads_each_group_once() {
    for dtype in [F32, F16] {
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, dtype);
        let x = e.input(&[2, 5, 16]);
        let normal = e.rms_norm(x) * 0.25;
        let q = split_heads(e.projection(normal, 32), 4);
        let [k, v] = [(); 2].map(|()| {
            let groups = split_heads(e.projection(normal, 16), 2).reshape([2, 2, 1, 5, 8]);
            groups.broadcast([2, 2, 2, 5, 8]).copy().reshape([2, 4, 5, 8])
        });
        let scores = (q.matmul(k.transpose()).emit() / 3.0).map("2 * tanh(x / 2)");
        let weights = scores.cast(F32).softmax().cast(dtype);
        let x = x + e.projection(join_heads(weights.matmul(v).emit()), 16);
        let normal = e.rms_norm(x);
        let y = x + e.projection(silu(e.projection(normal, 8)) * e.projection(normal, 8), 16);
        let attention = ["norm", "map", "gemm", "attention+softcap", "gemm"];
        let feed_forward = ["norm+residual", "gemm", "map", "gemm+c"];
        assert_compiles_to(y, &[&attention[..], &feed_forward].concat());
    }
}

#[test]
fn layers_share_one_mask_that_is_made_of_a_select_and_a_bias() {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let seen = p.input("seen", Bool, [2, 1, 3, 3]);
    let position = p.input("position", F32, [2, 3, 3]);
    let hide = |scores| {
        let inputs = [("c", seen), ("s", scores + position)];
        p.map("select(c, s, -1e9)", &inputs).dtype(F32).emit()
    };
    let y = e.self_attention(e.self_attention(e.input(&[2, 3, 8]), hide) * 0.1, hide);
    let layer = ["attention+mask", "gemm+bias"];
    assert_compiles_to(y, &[&["gemm+bias", "map"], &layer[..], &["gemm+bias"], &layer].concat());
}

#[test]
fn heads_that_are_flattened_into_the_batch_are_found_again() {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let x = e.input(&[2, 5, 12]);
    let flatten = |x| split_heads(x, 3).copy().reshape([6, 5, 4]);
    let q = flatten(e.linear(x, 12) * 0.5);
    let k = flatten(e.projection(x, 12));
    let v = flatten(e.linear(x, 12));
    let scores = q.matmul(k.transpose()).emit().reshape([2, 3, 5, 5]);
    let scores = scores + p.input("padding", F32, [2, 1, 1, 5]);
    let context = scores.reshape([6, 5, 5]).softmax().matmul(v).emit();
    let y = e.linear(join_heads(context.reshape([2, 3, 5, 4])), 12);
    assert_compiles_to(y, &["gemm+bias", "attention+mask", "gemm+bias"]);
}

/// One program in which each pass that adds an op or a helper has work.
fn with_every_pattern() -> Program {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let image = relu(e.batch_norm(e.conv(e.input(&[1, 3, 2, 2]), 8, 1)));
    let x = e.layer_norm(image.reshape([1, 8, 4]).transpose(), 2);
    let bias = padding_bias(p.input("seen", Bool, [4]), "-1e30");
    finish(gelu(e.self_attention(x, |scores| scores + bias)))
}

#[test]
fn whichever_rewritten_op_is_refused_the_program_compiles_without_that_rewrite() {
    let program = with_every_pattern();
    let accepted = launches(&program, &refusing_once("fft").1);
    for op in ["conv", "norm", "gemm", "attention"] {
        let (_mock, device) = refusing_once(op);
        let mut undone = Vec::new();
        let warnings = warnings(|| undone = launches(&program, &device));
        assert!(warnings.contains("undoing the rewrite"), "{op}: {warnings}");
        assert!(undone.len() > accepted.len(), "{op}: {undone:?}");
    }
}

#[test]
fn a_norm_stays_spelled_out_on_a_device_with_no_library_for_it() {
    let p = ProgramBuilder::new();
    let e = Exporter::new(&p, F32);
    let program = finish(e.layer_norm(e.input(&[3, 8]), 1));
    let mock = MockPlatform::new().with_kinds([Kind::KERNELS]);
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    assert_eq!(launches(&program, &device).iter().filter(|op| *op == "reduce").count(), 2);

    let executable = program.initialize(&cpu(), &data(&program)).unwrap();
    let launched: Vec<_> = executable.thunks().iter().filter(|it| it.is_launched()).collect();
    assert!(matches!(launched[..], [norm] if norm.provider != "host"), "{launched:?}");
}

#[test]
fn without_fusion_no_thunk_does_the_arithmetic_of_another() {
    let program = with_every_pattern();
    let device = cpu().with_options(Options::default().fusion(false));
    let executable = program.initialize(&device, &data(&program)).unwrap();
    let is_absorbed = |thunk: &ThunkInfo| {
        thunk.fused_into.is_some()
            || matches!(thunk.removed_by, Some(Pass::Attention | Pass::Norms))
    };
    assert!(!executable.thunks().iter().any(is_absorbed));
}

/// One more step on images, `[batch, channels, height, width]`, which keeps their height and width.
fn random_step<'p>(e: &Exporter<'p>, rng: &mut Rng, x: Value<'p>, other: Value<'p>) -> Value<'p> {
    let [batch, channels, height, width] = x.shape()[..] else { panic!("{x:?} is no image") };
    match rng.usize(..9) {
        0 | 1 => e.conv(x, 2 * rng.usize(1..3), 1).map("sin(x)"),
        2 => x.map("x + index(1) / 4 - index(3) / 8"),
        3 => x + other.slice(1, 1..2),
        4 => x * mean(x, rng.usize(..4)).map("cos(x)"),
        5 => {
            let joined = e.p.temp(e.dtype, [batch, channels + 2, height, width]);
            joined.slice(1, 0..2).assign(other.slice(1, 0..2));
            joined.slice(1, 2..channels + 2).assign(x);
            joined
        }
        6 => {
            let groups = x.copy().reshape([batch, 2, channels / 2, height, width]);
            groups.permute([0, 2, 1, 3, 4]).copy().reshape(x.shape())
        }
        7 => x.slice(1, channels - 2..channels),
        _ => x.softmax(),
    }
}

#[test]
fn random_programs_on_images_compute_the_same_in_any_layout() {
    const PROGRAMS: u64 = 100;
    let mut changed = 0;
    for seed in 0..PROGRAMS {
        let mut rng = Rng::with_seed(seed);
        let p = ProgramBuilder::new();
        let e = Exporter::new(&p, F32);
        let mut values = vec![e.input(&[rng.usize(1..3), 4, rng.usize(1..4), 3])];
        for last in 0..10 {
            let other = values[rng.usize(..=last)];
            values.push(random_step(&e, &mut rng, values[last], other));
        }
        let program = finish(values[10].copy());

        let dumps = Dumps::default();
        let actual = result(&program, dumps.record(Options::default()));
        let expected = result(&program, Options::default().skip_pass(Pass::Layout));
        assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-5), "seed {seed}");
        let graphs = dumps.take();
        let layout = Pass::ALL.iter().position(|&pass| pass == Pass::Layout).unwrap();
        changed += u64::from(graphs[layout].lines().skip(1).ne(graphs[layout + 1].lines().skip(1)));
    }
    assert!(changed > PROGRAMS / 2, "{changed}");
}
