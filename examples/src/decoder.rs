//! A text that a [`Llama`] reads and continues.

use anyhow::{Context, Result, ensure};
use stream_executor::program::Store;
use stream_executor::{Buffer, DType, Device, Executable, Stream, Tensors};

use crate::llama::{Llama, Settings};

/// The numbers of tokens that a prompt is read in: of a short piece, and of a long one.
pub const CHUNKS: [usize; 2] = [16, 64];

/// Programs that share the model's weights and the cache of one text.
#[derive(Debug)]
pub struct Decoder {
    device: Device,
    stream: Stream,
    /// From the one that reads the fewest tokens to the one that reads the most.
    readers: Vec<Reader>,
    step: Executable,
    logits: Buffer,
    /// The tokens that are in the cache.
    text: Vec<i32>,
    /// The token that was chosen last, which is not in the cache yet.
    chosen: Option<i32>,
    capacity: usize,
}

/// A program that reads up to a fixed number of tokens at once.
#[derive(Debug)]
struct Reader {
    tokens: usize,
    executable: Executable,
}

impl Decoder {
    /// Builds every plan. A prompt is read in pieces of the sizes in `chunks`, which rise.
    pub fn new(
        model: &Llama,
        settings: &Settings,
        chunks: &[usize],
        device: &Device,
        weights: &Tensors,
    ) -> Result<Self> {
        let padding = chunks.last().context("a decoder needs a size of chunk")?;
        let padded = Settings { capacity: settings.capacity + padding, ..*settings };
        let mut store = Store::new(device, weights);
        let mut readers = Vec::new();
        for &tokens in chunks {
            let executable = model.prompt_program(tokens, &padded)?.initialize_in(&mut store)?;
            readers.push(Reader { tokens, executable });
        }
        Ok(Self {
            device: device.clone(),
            stream: device.stream()?,
            readers,
            step: model.step_program(&padded)?.initialize_in(&mut store)?,
            logits: device.zeros(DType::F32, model.vocab_size)?,
            text: Vec::new(),
            chosen: None,
            capacity: settings.capacity,
        })
    }

    /// Makes `text` the text so far, and chooses the token after it. The start that it shares with
    /// the earlier text is not read again.
    pub fn read(&mut self, text: &[i32]) -> Result<i32> {
        ensure!(!text.is_empty(), "the prompt is empty");
        ensure!(
            text.len() <= self.capacity,
            "the text has {} tokens, and there is room for {}",
            text.len(),
            self.capacity
        );
        let shared = self.text.iter().zip(text).take_while(|(old, new)| old == new).count();
        // The last token is always read, since the choice comes from its logits.
        self.text.truncate(shared.min(text.len() - 1));
        while self.text.len() < text.len() {
            let rest = &text[self.text.len()..];
            // The longest reader that is mostly filled, or else the shortest.
            let filled = self.readers.partition_point(|reader| 3 * reader.tokens < 4 * rest.len());
            let Reader { tokens, executable } = &mut self.readers[filled.saturating_sub(1)];
            let piece = &rest[..rest.len().min(*tokens)];
            let mut ids = piece.to_vec();
            ids.resize(*tokens, 0);
            let ids = self.device.upload(&ids)?;
            let start = self.device.upload(&[i32::try_from(self.text.len())?])?;
            let count = self.device.upload(&[i32::try_from(piece.len())?])?;
            let inputs = [("ids", &ids), ("start", &start), ("count", &count)];
            executable.execute(&self.stream, &inputs, &mut [("logits", &mut self.logits)])?;
            self.text.extend(piece);
        }
        self.read_choice()
    }

    /// Appends the token that was chosen last, and chooses the next. Gives `None` if there is no
    /// room for it.
    pub fn step(&mut self) -> Result<Option<i32>> {
        let chosen = self.chosen.context("a decoder has to read a prompt first")?;
        if self.text.len() == self.capacity {
            return Ok(None);
        }
        self.step.execute(&self.stream, &[], &mut [("logits", &mut self.logits)])?;
        self.text.push(chosen);
        self.read_choice().map(Some)
    }

    /// Empties the text, so that the next one is read from its start.
    pub fn forget(&mut self) {
        self.text.clear();
        self.chosen = None;
    }

    /// The logits that the last token was chosen from.
    pub fn logits(&self) -> Result<Vec<f32>> {
        Ok(self.logits.to_vec()?)
    }

    fn read_choice(&mut self) -> Result<i32> {
        let token = self.step.state("token")?.to_vec::<i32>()?[0];
        Ok(*self.chosen.insert(token))
    }
}
