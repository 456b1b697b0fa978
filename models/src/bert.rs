//! BERT encoders, and sentence embeddings from them.

use anyhow::{Result, ensure};
use serde::Deserialize;
use stream_executor::program::{Call, op};
use stream_executor::{Activation::Gelu, DType, Tensor, Tensors, Value};

use crate::weights::renamed;

/// The architecture of an encoder, with the field names of its `config.json`.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `transformers.BertConfig`")]
pub struct Bert {
    pub vocab_size: usize,
    pub type_vocab_size: usize,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
}

impl Bert {
    /// BERT-base.
    pub const BASE: Self = Self {
        vocab_size: 30522,
        type_vocab_size: 2,
        max_position_embeddings: 512,
        hidden_size: 768,
        intermediate_size: 3072,
        num_attention_heads: 12,
        num_hidden_layers: 12,
        layer_norm_eps: 1e-12,
    };

    /// all-MiniLM-L6-v2.
    pub const MINI_LM: Self =
        Self { hidden_size: 384, intermediate_size: 1536, num_hidden_layers: 6, ..Self::BASE };

    /// Reads a `config.json`.
    pub fn from_config(json: &str) -> Result<Self> {
        let config: serde_json::Value = serde_json::from_str(json)?;
        // RoBERTa and MPNet have the same fields, but treat positions otherwise.
        for (field, expected) in [("model_type", "bert"), ("hidden_act", "gelu")] {
            ensure!(config[field] == expected, "`{field}` is {}, not {expected:?}", config[field]);
        }
        let model = Self::deserialize(config)?;
        ensure!(model.num_attention_heads > 0, "`num_attention_heads` is 0");
        Ok(model)
    }

    /// The constants that [`Self::encode`] declares, from a checkpoint. The query, key and value
    /// projections are joined, so that one product computes all three.
    pub fn weights(&self, checkpoint: &Tensors) -> Result<Tensors> {
        let mut weights = renamed(checkpoint, |name| {
            name.trim_start_matches("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        });
        let width = self.hidden_size;
        for layer in 0..self.num_hidden_layers {
            for (field, shape) in [("weight", vec![3 * width, width]), ("bias", vec![3 * width])] {
                let name = |part| format!("encoder.layer.{layer}.attention.self.{part}.{field}");
                let mut joined = Vec::<f32>::new();
                for part in ["query", "key", "value"] {
                    joined.extend(weights.get(&name(part))?.to_vec::<f32>()?);
                }
                weights.insert(name("qkv"), Tensor::new(shape, &joined)?);
            }
        }
        Ok(weights)
    }

    /// The last hidden state, `[batch, tokens, hidden]`, of `ids`, `[batch, tokens]`. With
    /// `lengths`, `[batch]`, no token attends to the padding at the end of its row.
    pub fn encode<'p>(
        &self,
        ids: Value<'p>,
        lengths: Option<Value<'p>>,
        dtype: DType,
    ) -> Value<'p> {
        let p = ids.builder();
        let batch = ids.shape()[0];
        let tokens = ids.shape()[1];
        let width = self.hidden_size;
        let heads = self.num_attention_heads;

        let table = |name, rows| {
            p.constant(&format!("embeddings.{name}_embeddings.weight"), dtype, [rows, width])
        };
        let parts = [
            ("word", table("word", self.vocab_size).gather(ids)),
            ("position", table("position", self.max_position_embeddings).slice(0, 0..tokens)),
            ("segment", table("token_type", self.type_vocab_size).at(0, 0)),
        ];
        let x = p.map("word + position + segment", &parts).emit().reshape([batch * tokens, width]);
        let mut x = self.norm(x, "embeddings.LayerNorm").emit();

        for layer in 0..self.num_hidden_layers {
            let name = |part| format!("encoder.layer.{layer}.{part}");
            let qkv = linear(x, &name("attention.self.qkv"), 3 * width).emit();
            let qkv = qkv.reshape([batch, tokens, 3, heads, width / heads]);
            let mut attention = qkv.at(2, 0).attention(qkv.at(2, 1), qkv.at(2, 2));
            if let Some(lengths) = lengths {
                attention = attention.lengths(lengths);
            }
            let y = attention.emit().reshape(x.shape());
            let y = linear(y, &name("attention.output.dense"), width).emit();
            x = self.norm(y, &name("attention.output.LayerNorm")).residual(x).emit();

            let y = linear(x, &name("intermediate.dense"), self.intermediate_size);
            let y = linear(y.activation(Gelu).emit(), &name("output.dense"), width).emit();
            x = self.norm(y, &name("output.LayerNorm")).residual(x).emit();
        }
        x.reshape([batch, tokens, width])
    }

    /// An `f32` vector of length 1 for each row of `ids`: the direction of its tokens' mean.
    pub fn embed<'p>(&self, ids: Value<'p>, lengths: Value<'p>, dtype: DType) -> Value<'p> {
        let p = ids.builder();
        let batch = ids.shape()[0];
        let hidden = self.encode(ids, Some(lengths), dtype);
        let inputs = [("x", hidden), ("length", lengths.reshape([batch, 1, 1]))];
        let mean = p.map("select(index(1) < length, x / length, 0)", &inputs).emit().sum([1]);
        let squares = mean.map("x * x").sum([1]).reshape([batch, 1]);
        p.map("x * rsqrt(squares)", &[("x", mean), ("squares", squares)]).emit()
    }

    fn norm<'p>(&self, x: Value<'p>, name: &str) -> Call<'p, op::Norm> {
        let vector =
            |field| x.builder().constant(&format!("{name}.{field}"), x.dtype(), [self.hidden_size]);
        x.layer_norm().scale(vector("weight")).bias(vector("bias")).epsilon(self.layer_norm_eps)
    }
}

fn linear<'p>(x: Value<'p>, name: &str, outputs: usize) -> Call<'p, op::Gemm> {
    let weight =
        x.builder().constant(&format!("{name}.weight"), x.dtype(), [outputs, x.shape()[1]]);
    let bias = x.builder().constant(&format!("{name}.bias"), x.dtype(), [outputs]);
    x.matmul(weight.transpose()).bias(bias).named(name)
}
