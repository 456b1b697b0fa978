//! The JSON form of a program.

mod read;
mod tree;
mod write;

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Program;
use crate::{Error, Result};

const VERSION: i64 = 1;
/// The attributes that JSON spells as booleans.
const FLAGS: &[&str] = &["causal", "count_padding", "log"];
/// The attribute that JSON spells as a list of pairs.
const PAIRS: &str = "padding";

impl Program {
    /// The most bytes that a program file may hold.
    pub const MAX_FILE_BYTES: usize = 64 << 20;

    /// Reads and validates a program file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(Self::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io("read", path, error))?;
        Self::from_json(bytes)
    }

    /// Reads and validates a program.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = json.as_ref();
        if bytes.len() > Self::MAX_FILE_BYTES {
            return Err(Error::program("the file", "it is larger than the limit of 64 MiB"));
        }
        read::program(decode(bytes)?.trim_start_matches('\u{feff}'))
    }

    /// The JSON form. A program with a thunk of the host's own has none.
    pub fn to_json(&self) -> Result<String> {
        write::program(self)
    }
}

/// UTF-8, or the UTF-16 with a byte order mark that Windows tools write.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
                let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
                Error::program("the file", format!("line {line} is not UTF-8; save it as that"))
            });
        }
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16(&units).map(Cow::Owned).map_err(|error| Error::program("the file", error))
}
