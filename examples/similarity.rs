//! Compares sentences by their meaning, with a BERT encoder on one padded batch.

mod support {
    pub mod hub;
}

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Error, Result};
use clap::Parser;
use stream_executor::DType::{self, F32, I32};
use stream_executor::{ProgramBuilder, Registry, Tensors};
use stream_executor_examples::bert::Bert;
use stream_executor_examples::command::{exit_code, float_type};
use support::hub;
use tokenizers::{Tokenizer, TruncationParams};

/// Prints the cosine similarity of each pair of sentences
#[derive(Parser)]
struct Options {
    /// The sentences, each in quotes
    #[arg(default_values = [
        "A cat is sleeping on the sofa.",
        "The kitten naps on a couch.",
        "Interest rates rose again this quarter.",
        "The central bank has made borrowing more expensive.",
    ])]
    sentences: Vec<String>,
    /// A hub name, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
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
    let model = Bert::from_config(&fs::read_to_string(fetch("config.json")?)?)
        .with_context(|| format!("cannot use {} as a BERT", options.model))?;
    let tokenizer = Tokenizer::from_file(fetch("tokenizer.json")?).map_err(Error::from_boxed);
    let tokenizer = tokenizer.context("cannot read tokenizer.json")?;
    let weights = model.weights(&Tensors::open(fetch(hub::WEIGHTS)?)?)?;

    let rows = tokenize(tokenizer, &options.sentences, model.max_position_embeddings)
        .map_err(Error::from_boxed)?;
    let batch = rows.len();
    let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
    let lengths: Vec<_> = rows.iter().map(|row| row.len() as i32).collect();
    // Any token will do as padding, because `lengths` hides it.
    let padded = rows.iter().flat_map(|row| (0..longest).map(|i| *row.get(i).unwrap_or(&0)));
    let ids: Vec<_> = padded.map(u32::cast_signed).collect();

    let p = ProgramBuilder::new();
    let inputs = (p.input("ids", I32, [batch, longest]), p.input("lengths", I32, [batch]));
    let embeddings = model.embed(inputs.0, inputs.1, options.dtype);
    p.output("cosines", embeddings.matmul(embeddings.transpose()).emit());
    let program = p.build()?;

    let device = Registry::discover()?.open_for(&options.device, &program.kinds())?;
    eprintln!("{batch} sentences of up to {longest} tokens in {} on {device}", options.dtype);
    let mut compare = program.initialize(&device, &weights)?;

    let inputs = [("ids", &device.upload(&ids)?), ("lengths", &device.upload(&lengths)?)];
    let mut cosines = device.zeros(F32, batch * batch)?;
    compare.execute(&device.stream()?, &inputs, &mut [("cosines", &mut cosines)])?;

    for (row, sentence) in cosines.to_vec::<f32>()?.chunks(batch).zip(&options.sentences) {
        let row: String = row.iter().map(|cosine| format!("{cosine:6.3} ")).collect();
        writeln!(io::stdout(), "{row} {sentence}")?;
    }
    Ok(())
}

fn tokenize(
    mut tokenizer: Tokenizer,
    sentences: &[String],
    max_length: usize,
) -> tokenizers::Result<Vec<Vec<u32>>> {
    let truncation = TruncationParams { max_length, ..TruncationParams::default() };
    tokenizer.with_padding(None).with_truncation(Some(truncation))?;
    let mut rows = Vec::new();
    for (number, sentence) in (1..).zip(sentences) {
        let encoding = tokenizer.encode(sentence.as_str(), true)?;
        if !encoding.get_overflowing().is_empty() {
            eprintln!("note: only the first {max_length} tokens of sentence {number} count");
        }
        rows.push(encoding.get_ids().to_vec());
    }
    Ok(rows)
}
