//! Reads and writes safetensors files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use safetensors::Dtype;
use serde_json::json;

use super::header::Header;
use super::source::Source;
use super::tensor::zeroed;
use super::{Tensor, Tensors, fp8, header, invalid, shards};
use crate::base::formats::{FORMAT_BYTES, Wanted, mistaken_format};
use crate::{DType, Error, Layout, Result, replace_file};

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, as a little-endian `u64`.
const PREFIX_BYTES: u64 = 8;

/// Each type of the safetensors format that a buffer can have.
const TYPES: &[(Dtype, DType)] = &[
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
];

fn from_file_type(wanted: Dtype) -> Option<DType> {
    TYPES.iter().find(|(in_file, _)| *in_file == wanted).map(|&(_, dtype)| dtype)
}

fn to_file_type(wanted: DType) -> Option<Dtype> {
    TYPES.iter().find(|(_, dtype)| *dtype == wanted).map(|&(in_file, _)| in_file)
}

struct OpenFile {
    source: Source,
    path: PathBuf,
    bytes: u64,
}

impl OpenFile {
    fn read_into(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        let read = self.source.read_exact_at(bytes, start);
        read.map_err(|error| Error::io("read", &self.path, error))
    }

    /// Up to `len` bytes, as far as the file reaches. It reaches `start`.
    fn read(&self, start: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = zeroed(len.min(self.bytes - start) as usize)?;
        self.read_into(start, &mut bytes).map(|()| bytes)
    }
}

/// An open file of any format that holds tensors as plain elements. Clones share it.
#[derive(Clone)]
pub struct TensorFile(Arc<OpenFile>);

impl TensorFile {
    /// Takes a regular file that is open for reading. Errors call it `path`.
    ///
    /// Tensors' files take at most half of the process's limit on open files. Past that, `file` is
    /// closed if `path` names it, and is read as by [`Self::unopened`].
    pub fn new(file: File, path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let unreadable = |error| Error::io("read", &path, error);
        let metadata = file.metadata().map_err(unreadable)?;
        let source = Source::new(file, &metadata, &path).map_err(unreadable)?;
        Ok(Self(Arc::new(OpenFile { source, path, bytes: metadata.len() })))
    }

    /// A regular file that is opened only while it is read. Once it is changed or replaced, reading
    /// its tensors fails.
    pub fn unopened(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let unreadable = |error| Error::io("read", &path, error);
        let metadata = path.metadata().map_err(unreadable)?;
        let source = Source::reopened(&path, &metadata).map_err(unreadable)?;
        Ok(Self(Arc::new(OpenFile { source, path, bytes: metadata.len() })))
    }

    /// What errors call it.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The dense tensor that starts at the byte `start`. Its data is read when it is used.
    pub fn tensor(&self, start: u64, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        let layout = Layout::dense(dtype, shape);
        let len = layout.byte_range().end;
        let OpenFile { path, bytes, .. } = &*self.0;
        if start.saturating_add(len as u64) > *bytes {
            let reason = self.mistaken_format()?.unwrap_or_else(|| {
                format!(
                    "has {bytes} bytes, too few for a tensor of {len} at byte {start}; get that file again"
                )
            });
            return Err(Error::data(path.display().to_string(), reason));
        }
        let file = self.0.clone();
        let read =
            move |offset: usize, bytes: &mut [u8]| file.read_into(start + offset as u64, bytes);
        Ok(Tensor::from_reader(dtype, layout.shape, read))
    }

    /// The tensor of 8-bit floats that starts at the byte `start`, as `bf16`.
    fn fp8_tensor(&self, start: u64, table: Arc<fp8::Table>, shape: Vec<usize>) -> Tensor {
        let file = self.0.clone();
        let read = move |offset: usize, bytes: &mut [u8]| {
            let (elements, _) = bytes.as_chunks_mut::<2>();
            let mut stored = zeroed(elements.len())?;
            file.read_into(start + offset as u64 / 2, &mut stored)?;
            for (element, byte) in elements.iter_mut().zip(stored) {
                *element = table[usize::from(byte)].to_ne_bytes();
            }
            Ok(())
        };
        Tensor::from_reader(DType::Bf16, shape, read)
    }

    fn mistaken_format(&self) -> Result<Option<String>> {
        Ok(mistaken_format(&self.0.read(0, FORMAT_BYTES as u64)?, Wanted::Tensors))
    }
}

impl std::fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TensorFile").field(&self.0.path).finish()
    }
}

/// The length of the header that a file which starts with these bytes has, if that is plausible.
fn header_bytes(start: &[u8]) -> Option<u64> {
    let bytes = u64::from_le_bytes(*start.first_chunk()?);
    // The shortest header is `{}`.
    (2..=MAX_HEADER_BYTES).contains(&bytes).then_some(bytes)
}

/// Whether a file that starts with these bytes may be a JSON object, with any byte order mark.
fn is_json(start: &[u8]) -> bool {
    encoding_rs::UTF_8.decode(start).0.trim_start().starts_with('{')
}

/// What a file is opened as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A safetensors file, or an index of shards.
    Any,
    Shard,
    Rewriting,
}

impl Tensors {
    /// Opens a safetensors file, the `.index.json` of a sharded model, or a model's folder. A
    /// tensor's data is read when it is used. Floats of 8 bits are read as `bf16`.
    ///
    /// Files stay open up to half of the process's limit on open files. A further one is opened for each
    /// read, which fails if that file has been changed or replaced.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { shards::open_folder(path) } else { Self::open_file(path, Purpose::Any) }
    }

    /// Opens a safetensors file that is to be changed and saved again. Saving then keeps its
    /// `__metadata__`. A file with a type that could not be saved as it is gives an error.
    pub fn open_to_rewrite(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_file(path.as_ref(), Purpose::Rewriting)
    }

    pub(super) fn open_file(path: &Path, purpose: Purpose) -> Result<Self> {
        let invalid = |reason| Error::data(path.display().to_string(), reason);
        let broken = |reason: String| invalid(format!("is no valid safetensors file: {reason}"));
        let file = TensorFile::new(open_seekable(path)?, path)?;
        let size = file.0.bytes;
        let start = file.0.read(0, FORMAT_BYTES as u64)?;
        let Some(header_bytes) = header_bytes(&start) else {
            if purpose == Purpose::Any && is_json(&start) && path.is_file() {
                return shards::open_index(path, &file.0.read(0, MAX_HEADER_BYTES)?);
            }
            if purpose == Purpose::Rewriting && is_json(&start) {
                return Err(invalid("is an index of shards; save to another file".to_owned()));
            }
            return Err(match file.mistaken_format()? {
                Some(reason) => invalid(reason),
                None => broken("it does not start with the length of a header".to_owned()),
            });
        };
        let cut_short = |expected| {
            broken(format!("it has {size} bytes, where its header says {expected}; get it again"))
        };
        let data_start = PREFIX_BYTES + header_bytes;
        if data_start > size {
            return Err(cut_short(data_start));
        }
        let text = file.0.read(PREFIX_BYTES, header_bytes)?;
        let Header { tensors, metadata } = header::parse(&text).map_err(broken)?;
        let expected = data_start.saturating_add(tensors.data_len() as u64);
        if expected != size {
            return Err(cut_short(expected));
        }

        let mut infos: Vec<_> = tensors.tensors().into_iter().collect();
        infos.sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut entries = IndexMap::with_capacity(infos.len());
        let mut fp8_tables = BTreeMap::new();
        for (name, info) in infos {
            let start = data_start + info.data_offsets.0 as u64;
            let fp8_table = fp8_tables
                .entry(info.dtype)
                .or_insert_with(|| fp8::table(info.dtype).map(Arc::new));
            let entry = match (from_file_type(info.dtype), fp8_table) {
                (Some(dtype), _) => Ok(file.tensor(start, dtype, &*info.shape)?),
                (None, _) if purpose == Purpose::Rewriting => {
                    let reason =
                        format!("has tensors of {}, which cannot be saved again", info.dtype);
                    return Err(invalid(format!("{reason}; save to another file")));
                }
                (None, Some(table)) => {
                    Ok(file.fp8_tensor(start, table.clone(), info.shape.clone()))
                }
                (None, None) => Err(info.dtype.to_string()),
            };
            entries.insert(name, entry);
        }
        let metadata = metadata.filter(|_| purpose == Purpose::Rewriting).map(ToOwned::to_owned);
        Ok(Self { entries, files: vec![path.to_owned()], metadata })
    }

    /// Writes a safetensors file, which replaces an earlier one whole or not at all.
    ///
    /// A complex tensor is stored as its real type with a last axis of 2.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut tensors =
            self.names().map(|name| Ok((name, self.get(name)?))).collect::<Result<Vec<_>>>()?;
        if self.contains(header::METADATA_KEY) {
            let reason = "has a name that safetensors reserves".to_owned();
            return Err(invalid(header::METADATA_KEY, reason));
        }
        // Writing the widest types first keeps every tensor aligned.
        tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().real().size()));
        let mut infos = serde_json::Map::new();
        if let Some(metadata) = &self.metadata {
            infos.insert(
                header::METADATA_KEY.to_owned(),
                metadata.get().parse().unwrap_or_default(),
            );
        }
        let mut end = 0;
        for (name, tensor) in &tensors {
            let layout = Layout::dense(tensor.dtype(), tensor.shape()).as_real();
            let dtype = to_file_type(layout.dtype).ok_or_else(|| {
                invalid(name, format!("has the type {}, which cannot be saved", tensor.dtype()))
            })?;
            let start = end;
            end += layout.byte_range().end;
            let info = json!({"dtype": dtype, "shape": layout.shape, "data_offsets": [start, end]});
            infos.insert((*name).to_owned(), info);
        }
        let mut header = serde_json::Value::Object(infos).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        replace_file(path, |file| {
            let mut file = BufWriter::new(file);
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for (name, tensor) in &tensors {
                let write = |_, piece: &[u8]| {
                    file.write_all(piece).map_err(|error| Error::io("write", path, error))
                };
                tensor
                    .read_pieces(tensor.dtype(), &|| Self::subject(name), write)
                    .map_err(io::Error::other)?;
            }
            file.flush()
        })
    }
}

/// Opens a file, or copies a pipe into one.
fn open_seekable(path: &Path) -> Result<File> {
    let unreadable = |error| Error::io("read", path, error);
    let unwritable = |error| Error::io("copy a pipe into", &std::env::temp_dir(), error);
    let mut file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile().map_err(unwritable)?;
    let mut copy_next = |bytes: usize| -> Result<Vec<u8>> {
        let mut piece = Vec::new();
        (&mut file).take(bytes as u64).read_to_end(&mut piece).map_err(unreadable)?;
        copy.write_all(&piece).map_err(unwritable)?;
        Ok(piece)
    };
    // The rest is copied only if the start is plausible, since a device such as /dev/zero never ends.
    if header_bytes(&copy_next(FORMAT_BYTES)?).is_some() {
        while !copy_next(1 << 20)?.is_empty() {}
    }
    Ok(copy)
}
