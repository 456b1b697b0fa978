//! Reads and writes safetensors files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::{Data, Tensor, Tensors, header, zeroed};
use crate::{DType, Error, Layout, Result, replace_file};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

const TYPES: &[(Dtype, DType)] = &[
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
];

/// Where a tensor lies in an open file. Reading, unlike mapping, stays safe if the file shrinks.
#[derive(Clone)]
pub(super) struct Extent {
    source: Arc<(File, PathBuf)>,
    start: u64,
    len: usize,
}

impl Extent {
    pub fn read(&self) -> Result<Vec<u8>> {
        let ((file, path), mut bytes) = (&*self.source, zeroed(self.len)?);
        file.read_exact_at(&mut bytes, self.start)
            .map_err(|error| Error::io("read", path, error))?;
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
        let size = file.metadata().map_err(unreadable)?.len();
        let source = Arc::new((file, path.to_owned()));
        let extent = |start, len| Extent { source: source.clone(), start, len };

        let prefix = if size < 8 { vec![0xff; 8] } else { extent(0, 8).read()? };
        let header = u64::from_le(bytemuck::pod_read_unaligned(&prefix));
        if header > LONGEST_HEADER || header + 8 > size {
            return Err(broken("it does not start with the length of a header".to_owned()));
        }
        let metadata = header::parse(&extent(8, header as usize).read()?).map_err(broken)?;
        let expected = (header + 8).saturating_add(metadata.data_len() as u64);
        if expected != size {
            return Err(broken(format!("it has {size} bytes, where its header says {expected}")));
        }

        let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
        infos.sort_by(|a, b| a.0.cmp(&b.0));
        let entries = infos.into_iter().map(|(name, TensorInfo { dtype, shape, data_offsets })| {
            let data = Data::File(extent(
                header + 8 + data_offsets.0 as u64,
                data_offsets.1 - data_offsets.0,
            ));
            let known = TYPES.iter().find(|pair| pair.0 == *dtype).ok_or_else(|| dtype.to_string());
            (name, known.map(|&(_, dtype)| Tensor { dtype, shape: shape.clone(), data }))
        });
        Ok(Self { entries: entries.collect() })
    }

    /// Writes a safetensors file, which replaces an earlier one whole or not at all.
    ///
    /// A complex tensor is stored as its real type with a last axis of 2.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut tensors =
            self.names().map(|name| Ok((name, self.get(name)?))).collect::<Result<Vec<_>>>()?;
        if self.contains(header::NOTES) {
            return Err(super::invalid(
                header::NOTES,
                "has a name that safetensors reserves".into(),
            ));
        }
        // The widest types first keeps every tensor aligned.
        tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.real().size()));
        let (mut end, mut infos) = (0, serde_json::Map::new());
        for (name, tensor) in &tensors {
            let layout = Layout::dense(tensor.dtype, tensor.shape()).as_real();
            let dtype = TYPES.iter().find(|pair| pair.1 == layout.dtype).map(|pair| pair.0);
            let start = end;
            end += layout.byte_range().end;
            let info = serde_json::json!({"dtype": dtype, "shape": layout.shape, "data_offsets": [start, end]});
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
    let (mut copy, mut prefix) = (tempfile::tempfile()?, Vec::new());
    (&mut file).take(8).read_to_end(&mut prefix)?;
    copy.write_all(&prefix)?;
    // An endless device, such as /dev/zero, is refused for its first bytes.
    if prefix
        .try_into()
        .is_ok_and(|bytes| (2..=LONGEST_HEADER).contains(&u64::from_le_bytes(bytes)))
    {
        io::copy(&mut file, &mut copy)?;
    }
    Ok(copy)
}
