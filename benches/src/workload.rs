//! The programs that can be timed, with their weights and inputs.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use fastrand::Rng;
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{
    DType, DType::I32, Element, Program, ProgramBuilder, Tensor, Tensors, Value,
};
use stream_executor_examples::bert::Bert;
use stream_executor_examples::resnet::{IMAGE_SIZE, ResNet};
use stream_executor_examples::{command::float_type, weights};
use stream_executor_onnx::{ImportOptions, Model as OnnxModel, Precision};

#[derive(Args)]
pub struct Workload {
    model: Model,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = float_type)]
    pub dtype: DType,
    /// The images or sentences in a batch
    #[arg(long, value_name = "N", default_value = "1")]
    pub batch: NonZeroUsize,
    /// The tokens in a sentence
    #[arg(long, value_name = "N", default_value = "128")]
    pub tokens: NonZeroUsize,
    /// The side of the matrices, the length and the number of the transforms, or a head's features
    #[arg(long, value_name = "N", default_value = "4096")]
    size: NonZeroUsize,
    /// A safetensors checkpoint with PyTorch's names, in place of random weights; or an ONNX model
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// A safetensors file, in place of random inputs
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// The seed of all that is random
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// ResNet-50, or the one in --weights: from `images` [batch, 224, 224, 3] to `logits`
    Resnet,
    /// From i32 `ids` [batch, tokens], and any `lengths` [batch] in --inputs, to `hidden`
    BertBase,
    /// all-MiniLM-L6-v2, with the inputs and output of bert-base
    Minilm,
    /// The product `y` of the inputs `a` and `b`
    Gemm,
    /// The input `a` times the input `b`, 200 times over
    Chain,
    /// The complex transform `y` of each row of the input `a`
    Fft,
    /// Causal attention `y` over the inputs `q`, `k` and `v`, each [batch, tokens, 16, size]
    Attention,
    /// The ONNX model in --weights, at the shapes of --inputs
    Onnx,
}

/// A name, a program, and the program's constants and inputs.
type Built = (String, Program, Tensors);

impl Workload {
    pub fn build(&self) -> Result<Built> {
        let checkpoint = || self.weights.as_ref().map(Tensors::open).transpose();
        let inputs = self.inputs.as_ref().map(Tensors::open).transpose()?;
        let rng = &mut Rng::with_seed(self.seed);
        match self.model {
            Model::Resnet => self.resnet(checkpoint()?, inputs, rng),
            Model::BertBase => self.bert("bert-base", &Bert::BASE, checkpoint()?, inputs, rng),
            Model::Minilm => self.bert("minilm", &Bert::MINI_LM, checkpoint()?, inputs, rng),
            Model::Gemm => self.primitive("gemm", inputs, rng, |[a, b]| a().matmul(b()).emit()),
            Model::Chain => self.primitive("chain", inputs, rng, |[a, b]| {
                let b = b();
                (0..200).fold(a(), |x, _| x.matmul(b).emit())
            }),
            Model::Fft => self.primitive("fft", inputs, rng, |[a, _]| a().fft(1)),
            Model::Attention => self.attention(inputs, rng),
            Model::Onnx => {
                let path = self.weights.as_ref().context("name the model with --weights")?;
                let inputs = inputs.context("give the model's inputs with --inputs")?;
                let (program, data) = self.import(&OnnxModel::open(path)?, inputs)?;
                let name = path.file_stem().unwrap_or_default().display();
                Ok((format!("{name} {} b{}", self.dtype, self.batch), program, data))
            }
        }
    }

    /// The program of an `f32` model in this workload's type, and its constants with `inputs`.
    pub fn import(&self, model: &OnnxModel, mut inputs: Tensors) -> Result<(Program, Tensors)> {
        let precision = match self.dtype {
            DType::F32 => Precision::Model,
            narrow => narrow.name().parse()?,
        };
        let options = ImportOptions::default().precision(precision);
        let translated = model.import(&model.signature(&inputs)?, &options)?;
        inputs.merge(translated.constants);
        Ok((translated.program, inputs))
    }

    fn attention(&self, inputs: Option<Tensors>, rng: &mut Rng) -> Result<Built> {
        const HEADS: usize = 16;
        let p = ProgramBuilder::new();
        let shape = [self.batch.get(), self.tokens.get(), HEADS, self.size.get()];
        let [q, k, v] = ["q", "k", "v"].map(|name| p.input(name, self.dtype, shape));
        p.output("y", q.attention(k, v).causal().emit());
        let program = p.build()?;
        let data = inputs.map_or_else(|| random_inputs(&program, rng), Ok)?;
        Ok((format!("attention {} {shape:?}", self.dtype), program, data))
    }

    /// `write` is given what declares the square inputs `a` and `b`.
    fn primitive(
        &self,
        name: &str,
        inputs: Option<Tensors>,
        rng: &mut Rng,
        write: impl for<'p> FnOnce([&dyn Fn() -> Value<'p>; 2]) -> Value<'p>,
    ) -> Result<Built> {
        let p = ProgramBuilder::new();
        let size = self.size.get();
        let dtype = if matches!(self.model, Model::Fft) { DType::C64 } else { self.dtype };
        let input = |name| p.input(name, dtype, [size, size]);
        p.output("y", write([&|| input("a"), &|| input("b")]));
        let program = p.build()?;
        let data = inputs.map_or_else(|| random_inputs(&program, rng), Ok)?;
        Ok((format!("{name} {dtype} {size}"), program, data))
    }

    fn resnet(
        &self,
        checkpoint: Option<Tensors>,
        inputs: Option<Tensors>,
        rng: &mut Rng,
    ) -> Result<Built> {
        let model = checkpoint.as_ref().map_or_else(|| Ok(ResNet::resnet50()), ResNet::infer)?;
        let p = ProgramBuilder::new();
        let shape = [self.batch.get(), IMAGE_SIZE, IMAGE_SIZE, 3];
        p.output("logits", model.logits(p.input("images", self.dtype, shape)));
        let program = p.build()?;

        let mut data = match checkpoint {
            Some(checkpoint) => model.weights(&checkpoint)?,
            None => weights::random(&program, rng)?,
        };
        match inputs {
            Some(inputs) => data.merge(inputs),
            None => data.insert("images", filled(&shape, || 4.0 * rng.f32() - 2.0)?),
        }
        Ok((format!("resnet{} {} b{}", model.depth(), self.dtype, self.batch), program, data))
    }

    fn bert(
        &self,
        name: &str,
        model: &Bert,
        checkpoint: Option<Tensors>,
        inputs: Option<Tensors>,
        rng: &mut Rng,
    ) -> Result<Built> {
        let p = ProgramBuilder::new();
        let shape = [self.batch.get(), self.tokens.get()];
        let is_padded = inputs.as_ref().is_some_and(|inputs| inputs.contains("lengths"));
        let lengths = is_padded.then(|| p.input("lengths", I32, [self.batch.get()]));
        p.output("hidden", model.encode(p.input("ids", I32, shape), lengths, self.dtype));
        let program = p.build()?;

        let mut data = match checkpoint {
            Some(checkpoint) => model.weights(&checkpoint)?,
            None => weights::random(&program, rng)?,
        };
        match inputs {
            Some(inputs) => data.merge(inputs),
            None => data.insert("ids", filled(&shape, || rng.i32(0..model.vocab_size as i32))?),
        }
        Ok((format!("{name} {} b{} s{}", self.dtype, self.batch, self.tokens), program, data))
    }
}

/// Values from -1 to 1 for every input. They repeat, since a large one would take long to make.
pub fn random_inputs(program: &Program, rng: &mut Rng) -> Result<Tensors> {
    let pattern: Vec<_> = (0..100_003).map(|_| 2.0 * rng.f32() - 1.0).collect();
    let inputs = program.buffers().iter().filter(|spec| spec.role == Role::Input);
    let tensor = |spec: &BufferSpec| {
        let bytes = Tensor::new([pattern.len()], &pattern)?.convert(spec.dtype.real())?;
        let bytes = bytes.bytes()?;
        let size = spec.elements() * spec.dtype.size();
        let mut all = bytes.repeat(size.div_ceil(bytes.len()));
        all.truncate(size);
        Ok((spec.name.clone(), Tensor::from_bytes(spec.dtype, &*spec.shape, all)?))
    };
    inputs.map(tensor).collect()
}

fn filled<T: Element>(shape: &[usize], next: impl FnMut() -> T) -> Result<Tensor> {
    let values: Vec<_> = std::iter::repeat_with(next).take(shape.iter().product()).collect();
    Ok(Tensor::new(shape, &values)?)
}
