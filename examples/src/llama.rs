//! Llama, and the models that share its architecture, such as SmolLM2.
//!
//! As in [`gpt2`](crate::gpt2), all that changes as a text grows is state on the device, so no shape
//! depends on the text.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;
use stream_executor::DType::{self, F32, I32};
use stream_executor::program::RotaryPairs;
use stream_executor::{Program, ProgramBuilder, Tensor, Tensors, Value};

use crate::quantize::{Bits, Matrix};
use crate::sampling::Sampling;

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FREQUENCIES: &str = "frequencies";

/// The architecture of a model, with the field names of its `config.json`.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `transformers.LlamaConfig`")]
pub struct Llama {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_parameters: Rope,
    pub tie_word_embeddings: bool,
}

/// The rotary embedding.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Rope {
    /// The last pair of features turns about this many times slower than the first.
    pub rope_theta: f64,
    /// How the pairs are slowed further.
    #[serde(flatten)]
    pub scaling: RopeScaling,
}

/// How the rotary embedding is stretched over more positions than it was first trained on.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
#[allow(missing_docs, reason = "the fields are those of `transformers.LlamaConfig`")]
pub enum RopeScaling {
    /// It is not.
    Default,
    /// Slow pairs are slowed by `factor`, fast ones are kept, and those between are blended.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: f64,
    },
}

/// What the programs of one text agree on.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The type to compute in.
    pub dtype: DType,
    /// The size of a quantized weight. Without it, weights are of `dtype`.
    pub bits: Option<Bits>,
    /// The positions of the cache.
    pub capacity: usize,
    /// How a token is chosen.
    pub sampling: Sampling,
}

/// A weight of each layer, and the checkpoint's matrices that are stacked in it.
const STACKS: [(&str, &[&str]); 4] = [
    ("qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attention_out", &["self_attn.o_proj"]),
    ("gate_up", &["mlp.gate_proj", "mlp.up_proj"]),
    ("down", &["mlp.down_proj"]),
];

fn in_layer(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}.weight")
}

impl Llama {
    /// Reads a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        let mut config: serde_json::Value = serde_json::from_str(json)?;
        for (field, expected) in [("model_type", "llama"), ("hidden_act", "silu")] {
            ensure!(config[field] == expected, "`{field}` is {}, not {expected:?}", config[field]);
        }
        for field in ["attention_bias", "mlp_bias"] {
            ensure!(config[field] != true, "`{field}` is set, and biases are not implemented");
        }
        // Before version 5, transformers spread the rotary embedding over two fields.
        if config["rope_parameters"].is_null() {
            let scaling = config["rope_scaling"].as_object().cloned();
            let mut rope = scaling.map_or(json!({"rope_type": "default"}), Into::into);
            rope["rope_theta"] = config["rope_theta"].clone();
            config["rope_parameters"] = rope;
        }
        let rope = &config["rope_parameters"];
        let is_known = rope["rope_type"] == "default" || rope["rope_type"] == "llama3";
        ensure!(
            is_known,
            "the rotary embedding is {rope}, and only llama3's scaling is implemented"
        );
        let model = Self::deserialize(config)?;
        ensure!(model.num_attention_heads > 0, "`num_attention_heads` is 0");
        Ok(model)
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The angle by which each pair of features turns from one position to the next.
    fn frequencies(&self) -> Vec<f32> {
        let pairs = self.head_size() / 2;
        let frequency = |pair: usize| {
            let plain = self.rope_parameters.rope_theta.powf(-(pair as f64) / pairs as f64);
            let RopeScaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_max_position_embeddings,
            } = self.rope_parameters.scaling
            else {
                return plain;
            };
            let turns = original_max_position_embeddings * plain / TAU;
            let kept =
                ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / factor)
        };
        (0..pairs).map(|pair| frequency(pair) as f32).collect()
    }

    /// The constants that the programs declare, from a checkpoint.
    pub fn weights(&self, checkpoint: &Tensors, bits: Option<Bits>) -> Result<Tensors> {
        let mut weights = checkpoint.clone();
        let frequencies = self.frequencies();
        weights.insert(FREQUENCIES, Tensor::new([frequencies.len()], &frequencies)?);
        let mut store = |name: &str, parts: &[String]| {
            Matrix::store(&mut weights, name, stacked(checkpoint, parts)?, bits)
        };
        store(EMBEDDINGS, &[EMBEDDINGS.to_owned()])?;
        if !self.tie_word_embeddings {
            store(HEAD, &[HEAD.to_owned()])?;
        }
        for layer in 0..self.num_hidden_layers {
            for (name, parts) in STACKS {
                let parts: Vec<_> = parts.iter().map(|part| in_layer(layer, part)).collect();
                store(&in_layer(layer, name), &parts)?;
            }
        }
        Ok(weights)
    }

    /// A program that reads the first `count` of its `ids`, as the text from position `start` on.
    /// It outputs the `logits` of the next token, and leaves its choice in the state `token`.
    ///
    /// The rest of `ids` is padding, for which the cache has to have room too.
    pub fn prompt_program(&self, tokens: usize, settings: &Settings) -> Result<Program> {
        let p = ProgramBuilder::new();
        let ids = p.input("ids", I32, [tokens]);
        let [start, count] = ["start", "count"].map(|name| p.input(name, I32, [1]));
        let words = self.vocabulary(&p, EMBEDDINGS, settings);
        let hidden = self.layers(words.rows(ids), start, settings);
        p.state("length", I32, [1]).assign(start + count);
        let token = self.choose(hidden.gather(count.map("x - 1")), words, settings);
        p.state("token", I32, [1]).assign(token);
        Ok(p.build()?)
    }

    /// A program that does the same with the state `token`, at the end of the text. It has no input.
    pub fn step_program(&self, settings: &Settings) -> Result<Program> {
        let p = ProgramBuilder::new();
        let [token, length] = ["token", "length"].map(|name| p.state(name, I32, [1]));
        let words = self.vocabulary(&p, EMBEDDINGS, settings);
        let hidden = self.layers(words.rows(token), length, settings);
        length.assign(length.map("x + 1"));
        token.assign(self.choose(hidden, words, settings));
        Ok(p.build()?)
    }

    /// A matrix with a row for each token.
    fn vocabulary<'p>(&self, p: &'p ProgramBuilder, name: &str, settings: &Settings) -> Matrix<'p> {
        Matrix::declare(p, name, [self.vocab_size, self.hidden_size], settings.dtype, settings.bits)
    }

    /// From the embeddings `x` to the last hidden states. The keys and values go into the cache at
    /// `start`.
    fn layers<'p>(&self, mut x: Value<'p>, start: Value<'p>, settings: &Settings) -> Value<'p> {
        let p = x.builder();
        let tokens = x.shape()[0];
        let heads = self.num_attention_heads;
        let groups = self.num_key_value_heads;
        let size = self.head_size();
        let width = self.hidden_size;
        let inner = self.intermediate_size;
        let matrix =
            |name: &str, shape| Matrix::declare(p, name, shape, settings.dtype, settings.bits);

        let positions = start.broadcast([tokens]).map("x + index(0)");
        let length = start.map(&format!("x + {tokens}"));
        let frequencies = p.constant(FREQUENCIES, F32, [size / 2]);
        let angles = positions.reshape([tokens, 1, 1]).cast(F32) * frequencies;
        let [cos, sin] = ["cos(x)", "sin(x)"].map(|function| angles.map(function));

        for layer in 0..self.num_hidden_layers {
            let name = |part| in_layer(layer, part);
            let normal = self.norm(x, &name("input_layernorm"));
            let qkv = matrix(&name("qkv"), [(heads + 2 * groups) * size, width]).apply(normal);
            let qkv = qkv.reshape([tokens, heads + 2 * groups, size]);
            let turned = qkv.slice(1, 0..heads + groups).rotary(cos, sin, RotaryPairs::Halves);
            let cached = |part, new| {
                let cache = p.state(
                    &format!("{part}.{layer}"),
                    x.dtype(),
                    [settings.capacity, groups, size],
                );
                cache.scatter(positions, new);
                cache.unsqueeze(0)
            };
            let keys = cached("keys", turned.slice(1, heads..heads + groups));
            let values = cached("values", qkv.slice(1, heads + groups..heads + 2 * groups));
            let queries = turned.slice(1, 0..heads).unsqueeze(0);
            let mixed = queries.attention(keys, values).lengths(length).causal().emit();
            let mixed = mixed.reshape([tokens, heads * size]);
            x = x + matrix(&name("attention_out"), [width, heads * size]).apply(mixed);

            let normal = self.norm(x, &name("post_attention_layernorm"));
            let both = matrix(&name("gate_up"), [2 * inner, width]).apply(normal);
            let halves =
                [("gate", both.slice(1, 0..inner)), ("up", both.slice(1, inner..2 * inner))];
            let gated = p.map("silu(gate) * up", &halves).emit();
            x = x + matrix(&name("down"), [width, inner]).apply(gated);
        }
        x
    }

    /// Outputs the logits of one hidden state, and chooses the next token.
    fn choose<'p>(&self, hidden: Value<'p>, words: Matrix<'p>, settings: &Settings) -> Value<'p> {
        let p = hidden.builder();
        let head =
            if self.tie_word_embeddings { words } else { self.vocabulary(p, HEAD, settings) };
        let logits = head.apply_in_f32(self.norm(hidden, "model.norm.weight"));
        p.output("logits", logits);
        settings.sampling.choose(logits)
    }

    fn norm<'p>(&self, x: Value<'p>, name: &str) -> Value<'p> {
        let scale = x.builder().constant(name, x.dtype(), [self.hidden_size]);
        x.rms_norm().epsilon(self.rms_norm_eps).scale(scale).emit()
    }
}

/// The rows of several matrices as one, so that one product serves them all.
fn stacked(checkpoint: &Tensors, names: &[String]) -> Result<Tensor> {
    let first = checkpoint.get(&names[0])?;
    if names.len() == 1 {
        return Ok(first.clone());
    }
    let mut rows = 0;
    let mut bytes = Vec::new();
    for name in names {
        let part = checkpoint.get(name)?;
        let &[part_rows, _] = part.shape() else { bail!("`{name}` is no matrix") };
        let is_alike = part.dtype() == first.dtype() && part.shape().last() == first.shape().last();
        ensure!(is_alike, "`{name}` differs from `{}` in its type or its width", names[0]);
        rows += part_rows;
        bytes.extend_from_slice(&part.bytes()?);
    }
    Ok(Tensor::from_bytes(first.dtype(), [rows, first.shape()[1]], bytes)?)
}
