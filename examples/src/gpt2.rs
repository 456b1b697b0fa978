//! GPT-2, with greedy decoding.
//!
//! All that changes as a text grows is state on the device: the keys and values of each layer,
//! the `length` so far, and the `token` that was chosen last. No shape depends on it, so a plan
//! made for one token serves them all.

use anyhow::{Result, ensure};
use serde::Deserialize;
use stream_executor::program::{Call, op};
use stream_executor::{Activation::GeluTanh, DType, DType::I32};
use stream_executor::{Program, ProgramBuilder, Tensors, Value};

use crate::weights::renamed;

/// The architecture of a model, with the field names of its `config.json`.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `transformers.GPT2Config`")]
pub struct Gpt2 {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub layer_norm_epsilon: f64,
    pub eos_token_id: u32,
}

impl Gpt2 {
    /// The smallest GPT-2, of 124 million weights.
    pub const SMALL: Self = Self {
        vocab_size: 50257,
        n_positions: 1024,
        n_embd: 768,
        n_head: 12,
        n_layer: 12,
        layer_norm_epsilon: 1e-5,
        eos_token_id: 50256,
    };
    /// Reads a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        let config: serde_json::Value = serde_json::from_str(json)?;
        for (field, expected) in [("model_type", "gpt2"), ("activation_function", "gelu_new")] {
            ensure!(config[field] == expected, "`{field}` is {}, not {expected:?}", config[field]);
        }
        let model = Self::deserialize(config)?;
        ensure!(model.n_head > 0, "`n_head` is 0");
        Ok(model)
    }

    /// The constants that the programs declare, from a checkpoint.
    pub fn weights(checkpoint: &Tensors) -> Tensors {
        renamed(checkpoint, |name| name.trim_start_matches("transformer.").to_owned())
    }

    /// A program that appends its input `prompt` to a text of at most `capacity` tokens. It outputs
    /// the `logits` of the next token, and leaves the likeliest in the state `token`.
    pub fn prompt_program(&self, tokens: usize, capacity: usize, dtype: DType) -> Result<Program> {
        ensure!(tokens > 0, "the prompt is empty");
        self.program(Some(tokens), capacity, dtype)
    }

    /// A program that does the same with the state `token` as its prompt, and so has no input.
    pub fn step_program(&self, capacity: usize, dtype: DType) -> Result<Program> {
        self.program(None, capacity, dtype)
    }

    fn program(&self, prompt: Option<usize>, capacity: usize, dtype: DType) -> Result<Program> {
        let p = ProgramBuilder::new();
        let token = p.state("token", I32, [1]);
        let length = p.state("length", I32, [1]);
        let ids = prompt.map_or(token, |tokens| p.input("prompt", I32, [tokens]));
        let tokens = ids.shape()[0];
        let width = self.n_embd;
        let heads = self.n_head;

        let positions = length.broadcast([tokens]).map("x + index(0)");
        p.map("last + 1", &[("last", positions.at(0, tokens - 1))]).emit_into(length);

        let words = p.constant("wte.weight", dtype, [self.vocab_size, width]);
        let places = p.constant("wpe.weight", dtype, [self.n_positions, width]);
        let mut x = words.gather(ids) + places.gather(positions);

        for layer in 0..self.n_layer {
            let name = |part| format!("h.{layer}.{part}");
            let qkv = linear(self.norm(x, &name("ln_1")), &name("attn.c_attn"), 3 * width).emit();
            let qkv = qkv.reshape([tokens, 3, heads, width / heads]);
            let [keys, values] = [("keys", 1), ("values", 2)].map(|(part, index)| {
                let cache = p.state(&name(part), dtype, [capacity, heads, width / heads]);
                cache.scatter(positions, qkv.at(1, index));
                batch_of_one(cache)
            });
            let y = batch_of_one(qkv.at(1, 0)).attention(keys, values).lengths(length).causal();
            x = linear(y.emit().reshape(x.shape()), &name("attn.c_proj"), width).plus(x).emit();

            let y = linear(self.norm(x, &name("ln_2")), &name("mlp.c_fc"), 4 * width);
            x = linear(y.activation(GeluTanh).emit(), &name("mlp.c_proj"), width).plus(x).emit();
        }

        // GPT-2's logits lie near -100, where a 16-bit type cannot tell the best few apart.
        let last = self.norm(x.slice(0, tokens - 1..tokens), "ln_f");
        let logits = last.matmul(words.transpose()).widen().emit();
        token.assign(logits.argmax(1));
        p.output("logits", logits);
        Ok(p.build()?)
    }

    fn norm<'p>(&self, x: Value<'p>, name: &str) -> Value<'p> {
        let vector =
            |field| x.builder().constant(&format!("{name}.{field}"), x.dtype(), [self.n_embd]);
        let norm = x.layer_norm().epsilon(self.layer_norm_epsilon);
        norm.scale(vector("weight")).bias(vector("bias")).emit()
    }
}

/// GPT-2 keeps its matrices as `[inputs, outputs]`.
fn linear<'p>(x: Value<'p>, name: &str, outputs: usize) -> Call<'p, op::Gemm> {
    let weight =
        x.builder().constant(&format!("{name}.weight"), x.dtype(), [x.shape()[1], outputs]);
    let bias = x.builder().constant(&format!("{name}.bias"), x.dtype(), [outputs]);
    x.matmul(weight).bias(bias).named(name)
}

fn batch_of_one(x: Value<'_>) -> Value<'_> {
    x.reshape([vec![1], x.shape()].concat())
}
