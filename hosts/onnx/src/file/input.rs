//! Lets `prost` decode a file without holding it in memory. What is skipped is never read.

use std::io::{self, BufRead, BufReader, Read, Seek};

use prost::bytes::Buf;

use crate::limits::MAX_FIELDS;

/// A [`Buf`] cannot fail. So after a failure it gives these bytes, which are neither a number nor
/// text, and the decoder stops.
const INVALID_BYTES: [u8; 256] = [0xff; 256];

pub(super) struct Input<R> {
    reader: BufReader<R>,
    remaining: usize,
    /// The calls of `advance` so far. A field takes at least two, for its key and its value.
    steps: usize,
    pub error: Option<io::Error>,
}

impl<R: Read + Seek> Input<R> {
    pub fn new(reader: R, bytes: usize) -> Self {
        let mut input =
            Self { reader: BufReader::new(reader), remaining: bytes, steps: 0, error: None };
        input.advance(0);
        input
    }

    pub fn is_past_limit(&self) -> bool {
        self.steps > 2 * MAX_FIELDS
    }

    fn has_failed(&self) -> bool {
        self.error.is_some() || self.is_past_limit()
    }

    fn skip(&mut self, bytes: usize) -> io::Result<()> {
        self.reader.seek_relative(bytes as i64)?;
        if self.remaining > 0 && self.reader.fill_buf()?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

impl<R: Read + Seek> Buf for Input<R> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let chunk = if self.has_failed() { &INVALID_BYTES } else { self.reader.buffer() };
        &chunk[..chunk.len().min(self.remaining)]
    }

    fn advance(&mut self, bytes: usize) {
        self.remaining -= bytes;
        self.steps += 1;
        if !self.has_failed() {
            self.error = self.skip(bytes).err();
        }
    }
}
