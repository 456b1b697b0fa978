//! Continues a text with GPT-2.
//!
//! Two programs, one for the prompt and one for a single token, share their weights and their
//! cache through a [`Store`]. After they are initialized, nothing is planned or uploaded but the
//! prompt: the host only reads each token, to print it.

mod support {
    pub mod hub;
}

use std::fs;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use stream_executor::program::Store;
use stream_executor::{DType, Registry, Tensors};
use stream_executor_examples::command::{exit_code, float_type};
use stream_executor_examples::gpt2::Gpt2;
use support::hub;
use tokenizers::Tokenizer;

/// Continues a text with GPT-2, taking the likeliest token each time
#[derive(Parser)]
struct Options {
    /// The start of the text
    #[arg(default_value = "Alan Turing theorized that computers would one day become")]
    prompt: String,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value = "40")]
    tokens: NonZeroUsize,
    /// A hub name, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = float_type)]
    dtype: DType,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let fetch = |file| hub::fetch(&options.model, file);
    let model = Gpt2::from_config(&fs::read_to_string(fetch("config.json")?)?)
        .with_context(|| format!("cannot use {} as a GPT-2", options.model))?;
    let tokenizer = Tokenizer::from_file(fetch("tokenizer.json")?).map_err(Error::from_boxed);
    let tokenizer = tokenizer.context("cannot read tokenizer.json")?;

    let encoding = tokenizer.encode(&*options.prompt, false).map_err(Error::from_boxed)?;
    let ids: Vec<_> = encoding.get_ids().iter().map(|id| id.cast_signed()).collect();
    let given = ids.len();
    let limit = model.n_positions;
    ensure!(given < limit, "the prompt has {given} tokens, and a whole text at most {limit}");
    let wanted = options.tokens.get().min(limit - given);
    if wanted < options.tokens.get() {
        eprintln!("note: a text has at most {limit} tokens, which leaves room for {wanted}");
    }

    let prompt = model.prompt_program(given, given + wanted, options.dtype)?;
    let step = model.step_program(given + wanted, options.dtype)?;
    let device = Registry::discover()?.open_for(&options.device, &prompt.kinds())?;
    let weights = Gpt2::weights(&Tensors::open(fetch(hub::WEIGHTS)?)?);
    eprintln!("{} in {} on {device}", options.model, options.dtype);
    let mut store = Store::new(&device, &weights);
    let mut prompt = prompt.initialize_in(&mut store)?;
    let mut step = step.initialize_in(&mut store)?;

    let stream = device.stream()?;
    let token = step.state("token")?;
    let mut logits = device.zeros(DType::F32, model.vocab_size)?;
    let outputs = &mut [("logits", &mut logits)];
    let start = Instant::now();
    prompt.execute(&stream, &[("prompt", &device.upload(&ids)?)], outputs)?;
    stream.synchronize()?;
    let prompt_time = start.elapsed();

    // A character may span tokens, so the decoder holds text back until it is whole.
    let mut decoder = tokenizer.decode_stream(false);
    let mut out = io::stdout();
    write!(out, "{}", options.prompt)?;
    let start = Instant::now();
    let mut steps = 0;
    loop {
        let id = token.to_vec::<i32>()?[0].cast_unsigned();
        if id == model.eos_token_id {
            break;
        }
        write!(out, "{}", decoder.step(id).map_err(Error::from_boxed)?.unwrap_or_default())?;
        out.flush()?;
        if steps + 1 == wanted {
            break;
        }
        step.execute(&stream, &[], outputs)?;
        steps += 1;
    }
    let rate = steps as f64 / start.elapsed().as_secs_f64();
    writeln!(out)?;
    eprintln!("{given} tokens read in {prompt_time:.1?}, then {steps} steps at {rate:.1} tokens/s");
    Ok(())
}
