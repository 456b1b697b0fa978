//! Times a checkpoint of Llama's architecture: reading a prompt, and decoding after it.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use stream_executor::program::Role;
use stream_executor::{DType, Device, Tensor, Tensors};
use stream_executor_examples::command::float_type;
use stream_executor_examples::decoder::{CHUNKS, Decoder};
use stream_executor_examples::llama::{Llama, Settings};
use stream_executor_examples::quantize::Bits;
use stream_executor_examples::sampling::Sampling;

use crate::bandwidth::{bytes_of, copy_rate};
use crate::{print, quantile, seconds};

#[derive(Args)]
pub struct Checkpoint {
    /// A folder with config.json and model.safetensors
    folder: PathBuf,
    /// A safetensors file with the i32 `ids` of the prompt
    #[arg(long, value_name = "FILE")]
    prompt: PathBuf,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = float_type)]
    dtype: DType,
    /// Quantize the weights to 4 or 8 bits
    #[arg(long)]
    bits: Option<Bits>,
    /// The tokens to decode after the prompt
    #[arg(long, value_name = "N", default_value = "128")]
    steps: NonZeroUsize,
    /// The tokens that one program reads at once, in place of those of the chat example
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
    /// How often to read the prompt and decode after it
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Time nothing. Draw the tokens at random, and write their `ids` and `logits` to this file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

impl Checkpoint {
    pub fn run(&self, device: &Device) -> Result<()> {
        let model = Llama::from_config(&fs::read_to_string(self.folder.join("config.json"))?)?;
        let weights =
            model.weights(&Tensors::open(self.folder.join("model.safetensors"))?, self.bits)?;
        let prompt = Tensors::open(&self.prompt)?.get("ids")?.to_vec::<i32>()?;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        let capacity = prompt.len() + self.steps.get();
        let drawing = Sampling { temperature: 1.0, top_k: 40, top_p: 1.0, seed: 0 };
        let sampling = if self.logits.is_some() { drawing } else { Sampling::GREEDY };
        let settings = Settings { dtype: self.dtype, bits: self.bits, capacity, sampling };
        let chunks = self.chunk.map_or(CHUNKS.to_vec(), |tokens| vec![tokens.get()]);
        let mut decoder = Decoder::new(&model, &settings, &chunks, device, &weights)?;

        if let Some(path) = &self.logits {
            let mut ids = vec![decoder.read(&prompt)?];
            let mut logits = decoder.logits()?;
            while let Some(token) = decoder.step()? {
                ids.push(token);
                logits.extend(decoder.logits()?);
            }
            let logits = Tensor::new([ids.len(), model.vocab_size], &logits)?;
            let ids = Tensor::new([ids.len()], &ids)?;
            return Ok(Tensors::from_iter([("ids", ids), ("logits", logits)]).save(path)?);
        }

        let mut prompt_times = Vec::new();
        let mut step_times = Vec::new();
        for _ in 0..self.runs.get() {
            decoder.forget();
            prompt_times.push(seconds(|| decoder.read(&prompt))?.1);
            for _ in 0..self.steps.get() {
                step_times.push(seconds(|| decoder.step())?.1);
            }
        }
        // A step reads the cache of the text so far, and every weight but embeddings that are not tied.
        let model = Llama { tie_word_embeddings: true, ..model };
        let typical = Settings { capacity: prompt.len() + self.steps.get() / 2, ..settings };
        let is_read = |role| matches!(role, Role::Constant | Role::State);
        let step_bytes = bytes_of(&model.step_program(&typical)?, is_read);
        let step_time = quantile(&step_times, 0.5);
        print(json!({
            "device": device.to_string(),
            "prompt_ms": 1e3 * quantile(&prompt_times, 0.5),
            "step_ms": 1e3 * step_time,
            "step_share_of_copy": step_bytes / step_time / copy_rate(device)?,
        }))
    }
}
