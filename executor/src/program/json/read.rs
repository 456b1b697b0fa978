//! Reads a program file into buffers and thunks. What they mean is checked by the validation.

use std::fmt::Display;

use serde_json::value::RawValue;
use stream_executor_sdk::ops::Invalid;

use super::VERSION;
use super::fields::{Checked, Fields, choice, dtype, object, sizes, wrong};
use super::read_thunk::ThunkReader;
use super::tree::{Json, Members};
use crate::program::validate::{SourceLines, buffer_place, check_thunk_count};
use crate::program::{BufferSpec, Program, Role};
use crate::{Error, Result};

/// The most fields of the outermost object that are looked at.
const MAX_TOP_FIELDS: usize = 16;
/// The fewest bytes that a valid buffer takes in a file.
const MIN_BUFFER_BYTES: usize = 16;

pub(super) fn program(text: &str) -> Result<Program> {
    let file = File { text };
    let lines = SourceLines::default();
    let root: &RawValue = serde_json::from_str(text)
        .map_err(|error| file_error(format!("it is not JSON: {error}")))?;
    let Members::Object(entries) = file.members(root, MAX_TOP_FIELDS)? else {
        return Err(file_error("it must be an object with `version`, `buffers` and `thunks`"));
    };
    let mut top = Fields::new(entries).map_err(file_error)?;

    // The version comes first: a newer file may be wrong in every other way.
    let version = file.parse(top.required("version").map_err(file_error)?)?;
    if version.as_integer() != Some(VERSION) {
        let expected = "1, the only one that this build reads";
        return Err(file_error(wrong("version", &version, expected)));
    }
    top.allow_only(&["version", "buffers", "thunks"]).map_err(file_error)?;

    let thunks = top.required("thunks").map_err(file_error)?;
    let Members::List(thunks) = file.members(thunks, Program::MAX_THUNKS)? else {
        return Err(file_error(Invalid::new("thunks", "must be a list")));
    };
    check_thunk_count(thunks.len(), &lines)?;

    let buffers = file.buffers(top.required("buffers").map_err(file_error)?)?;
    let reader = ThunkReader::new(&buffers)?;
    let read_thunk = |(position, raw)| reader.thunk(position, file.parse(raw)?);
    Program::new(buffers.clone(), thunks.into_iter().enumerate().map(read_thunk), &lines)
}

fn file_error(reason: impl Display) -> Error {
    Error::program("the file", reason)
}

/// The text of a program. Its parts are parsed one at a time, so that few are in memory at once.
struct File<'a> {
    text: &'a str,
}

impl<'a> File<'a> {
    fn parse(&self, part: &RawValue) -> Result<Json> {
        Json::parse(part).map_err(|error| self.syntax_error(part, &error))
    }

    fn members(&self, part: &'a RawValue, limit: usize) -> Result<Members<'a>> {
        Members::of(part, limit).map_err(|error| self.syntax_error(part, &error))
    }

    /// An error that only the full parse of `part` found, such as the number 1e999, with its line
    /// counted from the start of the file.
    fn syntax_error(&self, part: &RawValue, error: &serde_json::Error) -> Error {
        let start = part.get().as_ptr().addr() - self.text.as_ptr().addr();
        let line = self.text[..start].matches('\n').count() + error.line();
        let message = error.to_string();
        let cause = message.split(" at line").next().unwrap_or_default();
        file_error(format!("{cause} at line {line}"))
    }

    fn buffers(&self, part: &'a RawValue) -> Result<Vec<BufferSpec>> {
        // A file with more entries than this has an invalid one among those that are kept.
        let limit = self.text.len() / MIN_BUFFER_BYTES;
        let Members::Object(entries) = self.members(part, limit)? else {
            return Err(file_error(Invalid::new("buffers", "must be an object")));
        };
        let mut buffers = Vec::new();
        for (name, raw) in entries {
            let spec = buffer(&name, self.parse(raw)?);
            buffers.push(spec.map_err(|invalid| Error::program(buffer_place(&name), invalid))?);
        }
        Ok(buffers)
    }
}

fn buffer(name: &str, value: Json) -> Checked<BufferSpec> {
    let mut fields = object(name, value)?;
    fields.allow_only(&["dtype", "shape", "role"])?;
    let dtype = dtype(fields.required("dtype")?)?;
    let shape = sizes("shape", fields.required("shape")?)?;
    let role = match fields.optional("role") {
        Some(role) => choice("role", role, &Role::ALL, Role::name)?,
        None => Role::Temp,
    };
    Ok(BufferSpec { name: name.to_owned(), dtype, shape, role })
}
