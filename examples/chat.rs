//! Chats with SmolLM2, or another model of Llama's architecture.
//!
//! The cache stays on the device from turn to turn, so only what is new is read. Tokens are drawn
//! on the device too: the host reads each one, to print it.

mod support {
    pub mod conversation;
    pub mod hub;
}

use std::fs;
use std::io::{self, BufRead, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use stream_executor::{DType, Kind, Registry, Tensors};
use stream_executor_examples::command::{exit_code, float_type};
use stream_executor_examples::decoder::{CHUNKS, Decoder};
use stream_executor_examples::llama::{Llama, Settings};
use stream_executor_examples::quantize::Bits;
use stream_executor_examples::sampling::Sampling;
use support::conversation::{ChatFormat, Message};
use support::hub;
use tokenizers::Tokenizer;

/// Chats with a language model. Each line of standard input is one turn
#[derive(Parser)]
struct Options {
    /// Answer only this, and read no input
    question: Option<String>,
    /// A hub name, or a folder with config.json, tokenizer.json, tokenizer_config.json and
    /// model.safetensors
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Instructions that open the chat, in place of the model's own
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Quantize the weights to 4 or 8 bits
    #[arg(long)]
    bits: Option<Bits>,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = float_type)]
    dtype: DType,
    /// How freely tokens are drawn; 0 takes the likeliest each time
    #[arg(long, default_value = "0.3")]
    temperature: f32,
    /// Draw only from this many of the likeliest tokens
    #[arg(long, value_name = "N", default_value = "40")]
    top_k: NonZeroUsize,
    /// Draw only from the fewest tokens that are together this likely
    #[arg(long, value_name = "SHARE", default_value = "0.9")]
    top_p: f32,
    /// Makes the draws repeat from run to run
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// The most tokens of an answer
    #[arg(long, value_name = "N", default_value = "256")]
    tokens: NonZeroUsize,
    /// The most tokens of the whole chat, if the model allows that many
    #[arg(long, value_name = "N", default_value = "2048")]
    context: NonZeroUsize,
    /// `auto`, a platform, or PLATFORM:INDEX
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let mut chat = Chat::start(options)?;
    if let Some(question) = &options.question {
        let prompt = chat.ask(question)?;
        return chat.answer(&prompt);
    }
    let mut lines = io::stdin().lock().split(b'\n');
    loop {
        if io::stdin().is_terminal() {
            eprint!("> ");
        }
        let Some(line) = lines.next() else { return Ok(()) };
        let line = line.context("cannot read standard input")?;
        let line = String::from_utf8_lossy(&line);
        let question = line.trim_start_matches('\u{feff}').trim();
        if question.is_empty() {
            continue;
        }
        match chat.ask(question) {
            Ok(prompt) => chat.answer(&prompt)?,
            Err(error) => eprintln!("error: {error:#}"),
        }
    }
}

struct Chat {
    decoder: Decoder,
    tokenizer: Tokenizer,
    format: ChatFormat,
    messages: Vec<Message>,
    end_of_turn: u32,
    max_answer: usize,
    context: usize,
}

impl Chat {
    fn start(options: &Options) -> Result<Self> {
        let Options { temperature, top_p, .. } = *options;
        ensure!(
            temperature == 0.0 || (0.01..=100.0).contains(&temperature),
            "--temperature has to be 0, or from 0.01 to 100"
        );
        ensure!((0.0..=1.0).contains(&top_p), "--top-p has to be from 0 to 1");
        let fetch = |file| hub::fetch(&options.model, file);
        let model = Llama::from_config(&fs::read_to_string(fetch("config.json")?)?)
            .with_context(|| format!("cannot use {} as a Llama", options.model))?;
        let format =
            ChatFormat::new(&fs::read_to_string(fetch("tokenizer_config.json")?)?, || {
                Ok(fs::read_to_string(fetch("chat_template.jinja")?)?)
            })?;
        let tokenizer = Tokenizer::from_file(fetch("tokenizer.json")?).map_err(Error::from_boxed);
        let tokenizer = tokenizer.context("cannot read tokenizer.json")?;
        let end_of_turn = tokenizer.token_to_id(format.end_of_turn());
        let end_of_turn = end_of_turn.context("the `eos_token` is not in tokenizer.json")?;

        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..));
        let settings = Settings {
            dtype: options.dtype,
            bits: options.bits,
            capacity: options.context.get().min(model.max_position_embeddings),
            sampling: Sampling { temperature, top_k: options.top_k.get(), top_p, seed },
        };
        let device = Registry::discover()?.open_for(&options.device, &[Kind::BLAS, Kind::DNN])?;
        let checkpoint = fetch(hub::WEIGHTS).context("the weights have to be in one file")?;
        let weights = model.weights(&Tensors::open(checkpoint)?, options.bits)?;
        eprintln!("{} in {} on {device}", options.model, options.dtype);
        let system = options.system.clone().map(|content| Message { role: "system", content });
        Ok(Self {
            decoder: Decoder::new(&model, &settings, &CHUNKS, &device, &weights)?,
            tokenizer,
            format,
            messages: system.into_iter().collect(),
            end_of_turn,
            max_answer: options.tokens.get(),
            context: settings.capacity,
        })
    }

    /// Adds a question, and gives the tokens of the chat. The oldest turns are forgotten if an
    /// answer would not fit. After an error the chat is as it was.
    fn ask(&mut self, question: &str) -> Result<Vec<i32>> {
        let mut messages = self.messages.clone();
        messages.push(Message { role: "user", content: question.to_owned() });
        let room = self.context - self.max_answer.min(self.context / 2);
        let oldest = usize::from(messages[0].role == "system");
        let mut ids = self.encode(&messages)?;
        while ids.len() > room && messages.len() > oldest + 1 {
            messages.drain(oldest..oldest + 2);
            ids = self.encode(&messages)?;
        }
        let needed = ids.len();
        let context = self.context;
        ensure!(
            needed < context,
            "the question takes {needed} tokens, and --context is {context}; raise that, or ask less"
        );
        if messages.len() <= self.messages.len() {
            eprintln!(
                "note: the chat is too long for --context, so its oldest turns are forgotten"
            );
        }
        self.messages = messages;
        Ok(ids)
    }

    fn encode(&self, messages: &[Message]) -> Result<Vec<i32>> {
        let encoding = self
            .tokenizer
            .encode(self.format.render(messages)?, false)
            .map_err(Error::from_boxed)?;
        Ok(encoding.get_ids().iter().map(|id| id.cast_signed()).collect())
    }

    /// Prints the answer as it comes.
    fn answer(&mut self, prompt: &[i32]) -> Result<()> {
        let start = Instant::now();
        let mut next = Some(self.decoder.read(prompt)?);
        let waited = start.elapsed();

        // A character may span tokens, so the stream holds text back until it is whole.
        let mut pieces = self.tokenizer.decode_stream(true);
        let mut out = io::stdout();
        let mut answer = String::new();
        let mut steps = 0;
        let start = Instant::now();
        while next != Some(self.end_of_turn.cast_signed()) {
            let Some(token) = next.filter(|_| steps < self.max_answer) else {
                eprintln!("\nnote: the answer is cut off; raise --tokens or --context");
                break;
            };
            let piece =
                pieces.step(token.cast_unsigned()).map_err(Error::from_boxed)?.unwrap_or_default();
            write!(out, "{piece}")?;
            out.flush()?;
            answer += &piece;
            next = self.decoder.step()?;
            steps += 1;
        }
        writeln!(out)?;
        let rate = steps as f64 / start.elapsed().as_secs_f64();
        eprintln!("the first token after {waited:.1?}, then {steps} at {rate:.1} tokens/s");
        self.messages.push(Message { role: "assistant", content: answer });
        Ok(())
    }
}
