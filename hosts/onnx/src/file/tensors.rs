//! Turns the tensors of a model into those of the executor.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use prost::encoding::decode_varint;
use stream_executor::{DType, Error, Layout, Tensor, TensorFile, Tensors};

use super::proto::{self, Piece};
use crate::error::{Checked, Refusal, invalid, quoted, require, unsupported};
use crate::limits::MAX_AXIS;

/// A tensor up to this size is read at once, since each import may look at its values.
const EAGER_BYTES: usize = 1024;
/// Any further files of external data are opened only while they are read.
const MAX_OPEN_FILES: usize = 256;
const UINT4: i32 = 21;
const INT4: i32 = 22;

/// The type with this number in `TensorProto.DataType`.
pub(crate) fn element_type(code: i64) -> Checked<DType> {
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::Bf16,
        ..=0 => invalid!("it has no element type"),
        8 => unsupported!("it needs strings"),
        14 | 15 => unsupported!("it needs complex tensors"),
        17..=20 | 23 | 24 | 27 | 28 => unsupported!("it needs floats of 8 bits or fewer"),
        21 | 22 | 25 | 26 => unsupported!("it needs integers of fewer than 8 bits"),
        _ => unsupported!("it needs the unknown element type {code}"),
    })
}

/// A tensor that a model holds.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub tensor: Tensor,
    /// For integers of 4 bits, their shape, and `i8` or `u8` by their sign. `tensor` is then a row of
    /// bytes with two in each.
    pub unpacked: Option<Layout>,
}

/// Where the tensors of a model are.
pub(crate) enum Source<'a> {
    Memory {
        bytes: &'a [u8],
        /// The tensors of external data, by their location.
        external: &'a Tensors,
    },
    File {
        model: TensorFile,
        bytes: usize,
        folder: &'a Path,
        /// The folder that holds the model itself, if `folder` has only a link to it.
        real_folder: PathBuf,
        /// The files of external data that are open, by their location.
        external: HashMap<String, TensorFile>,
    },
}

impl Source<'_> {
    /// The files of external data that have been asked for.
    pub fn external_files(&self) -> Vec<PathBuf> {
        match self {
            Self::Memory { .. } => Vec::new(),
            Self::File { external, .. } => {
                external.values().map(|file| file.path().to_owned()).collect()
            }
        }
    }

    pub fn tensor(&mut self, stored: &proto::Tensor) -> Checked<StoredTensor> {
        let header = &stored.header;
        let is_4_bit = matches!(header.element, UINT4 | INT4);
        let dtype = match header.element {
            UINT4 => DType::U8,
            INT4 => DType::I8,
            code => element_type(code.into())?,
        };
        if header.shape.len() > Layout::MAX_RANK {
            unsupported!("it has more than the limit of {} axes", Layout::MAX_RANK);
        }
        let is_size = |size: &i64| (0..=MAX_AXIS as i64).contains(size);
        require!(header.shape.iter().all(is_size), "it has the shape {:?}", header.shape);
        let shape: Vec<_> = header.shape.iter().map(|&size| size as usize).collect();
        let layout = Layout::dense(dtype, shape);
        layout.validate().map_err(|reason| Refusal::Invalid(format!("it {reason}")))?;

        if !is_4_bit {
            return Ok(StoredTensor { tensor: self.data(stored, &layout)?, unpacked: None });
        }
        let packed = Layout::dense(DType::U8, [layout.len().div_ceil(2)]);
        Ok(StoredTensor { tensor: self.data(stored, &packed)?, unpacked: Some(layout) })
    }

    fn data(&mut self, stored: &proto::Tensor, layout: &Layout) -> Checked<Tensor> {
        let size = layout.byte_range().end;
        let tensor = match (&stored.pieces[..], &*self) {
            _ if stored.header.location == 1 => self.external(&stored.header.external, layout)?,
            (&[Piece { from_end, len, has_varints: false }], Self::File { model, bytes, .. })
                if len == size =>
            {
                model.tensor((bytes - from_end) as u64, layout.dtype, &*layout.shape)?
            }
            (pieces, _) => return self.decode(pieces, layout),
        };
        if size > EAGER_BYTES {
            return Ok(tensor);
        }
        Ok(Tensor::from_bytes(layout.dtype, &*layout.shape, tensor.bytes()?.into_owned())?)
    }

    fn read(&self, piece: Piece) -> Checked<Vec<u8>> {
        Ok(match self {
            Self::Memory { bytes, .. } => {
                bytes[bytes.len() - piece.from_end..][..piece.len].to_vec()
            }
            Self::File { model, bytes, .. } => model
                .tensor((bytes - piece.from_end) as u64, DType::U8, [piece.len])?
                .bytes()?
                .into_owned(),
        })
    }

    /// Reads data that does not lie in a file as plain elements.
    fn decode(&self, pieces: &[Piece], layout: &Layout) -> Checked<Tensor> {
        let element = layout.dtype.size();
        let mut data = Vec::new();
        for &piece in pieces {
            let bytes = self.read(piece)?;
            if !piece.has_varints {
                data.extend(bytes);
                continue;
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let Ok(number) = decode_varint(&mut rest) else { invalid!("its data is broken") };
                data.extend(&number.to_le_bytes()[..element]);
            }
        }
        let size = layout.byte_range().end;
        require!(
            data.len() == size,
            "it is {layout}, which needs {size} bytes, not {}",
            data.len()
        );
        Ok(Tensor::from_bytes(layout.dtype, &*layout.shape, data)?)
    }

    fn external(&mut self, entries: &[proto::Entry], layout: &Layout) -> Checked<Tensor> {
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key| match entry(key) {
            Some(text) => match text.parse::<u64>() {
                Ok(number) => Ok(Some(number)),
                Err(_) => invalid!("the {key} of its external data is {}", quoted(text)),
            },
            None => Ok(None),
        };
        let Some(location) = entry("location") else {
            invalid!("its external data has no location")
        };
        let (folder, real_folder, external) = match self {
            Self::File { folder, real_folder, external, .. } => (folder, real_folder, external),
            Self::Memory { external, .. } if external.contains(location) => {
                return Ok(external.get_as(location, layout.dtype, &layout.shape)?);
            }
            Self::Memory { .. } => {
                unsupported!(
                    "its data is in another file, so the model has to be opened by its path"
                )
            }
        };
        let size = layout.byte_range().end as u64;
        let length = number("length")?.filter(|&length| length > 0).unwrap_or(size);
        require!(length == size, "it is {layout}, which needs {size} bytes, not {length}");

        if !external.contains_key(location) {
            let path = path_inside(folder, real_folder, location)?;
            let file = if external.len() < MAX_OPEN_FILES {
                TensorFile::new(File::open(&path).map_err(|error| unreadable(&path, error))?, path)
            } else {
                TensorFile::unopened(path)
            };
            external.insert(location.clone(), file?);
        }
        let tensor =
            external[location].tensor(number("offset")?.unwrap_or(0), layout.dtype, &*layout.shape);
        tensor.map_err(|too_short| Refusal::Invalid(too_short.to_string()))
    }
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    Error::io("read the model's external data", path, error)
}

/// The real path of a file of external data, unless its location or a link leads out of the model's folder.
///
/// A download cache keeps all of a model's files in one folder, and links to them from another. So
/// a link may also lead to `real_folder`.
fn path_inside(folder: &Path, real_folder: &Path, location: &str) -> Checked<PathBuf> {
    let outside = || {
        let reason =
            format!("its data is in {}, which is outside the model's folder", quoted(location));
        Refusal::Invalid(format!("{reason}; put that file beside the model"))
    };
    // A model that was saved on Windows may separate folders with backslashes.
    let relative = PathBuf::from(location.replace('\\', "/"));
    let goes_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !relative.components().all(goes_down) || location.contains(char::is_control) {
        return Err(outside());
    }
    let path = folder.join(relative);
    let unreadable = |error| unreadable(&path, error);
    let real = path.canonicalize().map_err(unreadable)?;
    if !real.starts_with(folder.canonicalize().map_err(unreadable)?)
        && real.parent() != Some(real_folder)
    {
        return Err(outside());
    }
    // Opening a pipe could wait for ever.
    require!(real.is_file(), "its data is in {}, which is no regular file", quoted(location));
    Ok(real)
}
