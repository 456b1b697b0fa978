//! The JSON form of a program.

mod fields;
mod read;
mod read_thunk;
mod tree;
mod write;

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Program;
use crate::base::formats::{Wanted, mistaken_format};
use crate::{Access, Error, Result};

const VERSION: i64 = 1;
/// The attributes that JSON spells as booleans.
const FLAGS: &[&str] = &[
    "align_corners",
    "causal",
    "count_padding",
    "descending",
    "exclude_outside",
    "exclusive",
    "from_end",
    "log",
    "reverse",
];
/// The attribute that JSON spells as a list of pairs.
const PAIRS: &str = "padding";
/// The `op` of a thunk that runs a plugin's own op.
const CUSTOM_CALL: &str = "custom_call";
/// The fields of a custom call that hold its operands, and what the call does with each.
const OPERAND_GROUPS: [(&str, Access); 3] =
    [("reads", Access::Read), ("writes", Access::Write), ("updates", Access::Update)];

impl Program {
    /// The most bytes that a program file may hold.
    pub const MAX_FILE_BYTES: usize = 64 << 20;

    /// Reads and validates a program file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(Self::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io("read", path, error))?;
        if let Some(reason) = mistaken_format(&bytes, Wanted::Model) {
            return Err(Error::program(path.display().to_string(), format!("it {reason}")));
        }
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

/// The text of a file in UTF-8, or in the UTF-16 with a byte order mark that Windows tools write.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let first_bad = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let line = text[..first_bad].matches('\n').count() + 1;
        let reason = format!("line {line} is not {}; save it as UTF-8", encoding.name());
        return Err(Error::program("the file", reason));
    }
    Ok(text)
}
