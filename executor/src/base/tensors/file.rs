//! Reads and writes safetensors files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use safetensors::Dtype;
use serde_json::json;

use super::{Data, Tensor, Tensors, header, invalid, zeroed};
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
    /// `None` if it is opened again for each read.
    file: Option<File>,
    path: PathBuf,
    bytes: u64,
}

/// An open file of any format that holds tensors as plain elements. Clones share it.
#[derive(Clone)]
pub struct TensorFile(Arc<OpenFile>);

impl TensorFile {
    /// Takes a regular file that is open for reading. Errors call it `path`.
    pub fn new(file: File, path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let bytes = file.metadata().map_err(|error| Error::io("read", &path, error))?.len();
        Ok(Self(Arc::new(OpenFile { file: Some(file), path, bytes })))
    }

    /// A regular file that is opened only while it is read, for a model of more files than a process
    /// may keep open. Its tensors change if it is replaced.
    pub fn unopened(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let bytes = path.metadata().map_err(|error| Error::io("read", &path, error))?.len();
        Ok(Self(Arc::new(OpenFile { file: None, path, bytes })))
    }

    /// The dense tensor that starts at the byte `start`. Its data is read when it is used.
    pub fn tensor(&self, start: u64, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        let layout = Layout::dense(dtype, shape);
        let len = layout.byte_range().end;
        let OpenFile { path, bytes, .. } = &*self.0;
        if start.saturating_add(len as u64) > *bytes {
            let reason =
                format!("has {bytes} bytes, too few for a tensor of {len} at byte {start}");
            return Err(Error::data(path.display().to_string(), reason));
        }
        let data = Data::File(Extent { source: self.0.clone(), start, len });
        Ok(Tensor { dtype, shape: layout.shape, data })
    }
}

impl std::fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TensorFile").field(&self.0.path).finish()
    }
}

/// Where a tensor lies in an open file. Reading, unlike mapping, stays safe if the file shrinks.
#[derive(Clone)]
pub(super) struct Extent {
    source: Arc<OpenFile>,
    start: u64,
    len: usize,
}

impl Extent {
    /// Its parts in order, each of at most `bytes`.
    pub fn split(&self, bytes: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(bytes).map(move |offset| Self {
            source: self.source.clone(),
            start: self.start + offset as u64,
            len: bytes.min(self.len - offset),
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let OpenFile { file, path, .. } = &*self.source;
        let mut bytes = zeroed(self.len)?;
        let read = match file {
            Some(file) => file.read_exact_at(&mut bytes, self.start),
            None => File::open(path).and_then(|file| file.read_exact_at(&mut bytes, self.start)),
        };
        read.map_err(|error| Error::io("read", path, error))?;
        Ok(bytes)
    }
}

impl Tensors {
    /// Opens a safetensors file. A tensor's data is read when it is used.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error| Error::io("read", path, error);
        let broken = |reason: String| Error::InvalidData {
            subject: path.display().to_string(),
            reason: format!("is no valid safetensors file: {reason}"),
        };
        let file = open_seekable(path).map_err(unreadable)?;
        let TensorFile(source) = TensorFile::new(file, path)?;
        let size = source.bytes;
        let extent = |start, len| Extent { source: source.clone(), start, len };

        let no_header = || broken("it does not start with the length of a header".to_owned());
        if size < PREFIX_BYTES {
            return Err(no_header());
        }
        let prefix = extent(0, PREFIX_BYTES as usize).read()?;
        let header_bytes = u64::from_le(bytemuck::pod_read_unaligned(&prefix));
        if header_bytes > MAX_HEADER_BYTES || PREFIX_BYTES + header_bytes > size {
            return Err(no_header());
        }
        let header = extent(PREFIX_BYTES, header_bytes as usize);
        let metadata = header::parse(&header.read()?).map_err(broken)?;
        let data_start = PREFIX_BYTES + header_bytes;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        if expected != size {
            return Err(broken(format!("it has {size} bytes, where its header says {expected}")));
        }

        let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
        infos.sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut entries = IndexMap::with_capacity(infos.len());
        for (name, info) in infos {
            let (start, end) = info.data_offsets;
            let data = Data::File(extent(data_start + start as u64, end - start));
            let entry = match from_file_type(info.dtype) {
                Some(dtype) => Ok(Tensor { dtype, shape: info.shape.clone(), data }),
                None => Err(info.dtype.to_string()),
            };
            entries.insert(name, entry);
        }
        Ok(Self { entries })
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
        tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.real().size()));
        let mut infos = serde_json::Map::new();
        let mut end = 0;
        for (name, tensor) in &tensors {
            let layout = Layout::dense(tensor.dtype, tensor.shape()).as_real();
            let dtype = to_file_type(layout.dtype).ok_or_else(|| {
                invalid(name, format!("has the type {}, which cannot be saved", tensor.dtype))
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
            for (_, tensor) in &tensors {
                file.write_all(&tensor.bytes().map_err(io::Error::other)?)?;
            }
            file.flush()
        })
    }
}

/// Opens a file, or copies a pipe into one.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    let mut prefix = Vec::new();
    (&mut file).take(PREFIX_BYTES).read_to_end(&mut prefix)?;
    copy.write_all(&prefix)?;
    // The rest is copied only if the prefix is plausible, since a device such as /dev/zero never
    // ends. The shortest header is `{}`.
    if let Ok(prefix) = prefix.try_into()
        && (2..=MAX_HEADER_BYTES).contains(&u64::from_le_bytes(prefix))
    {
        io::copy(&mut file, &mut copy)?;
    }
    Ok(copy)
}
