//! Names the files that are often given by mistake, by their first bytes.

/// The bytes of a file that [`mistaken_format`] looks at.
pub const FORMAT_BYTES: usize = 16;

/// How the files of weights in other formats are named.
pub(crate) const UNSUPPORTED_EXTENSIONS: [&str; 8] =
    [".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz", ".npy", ".h5"];

/// What a file was wanted as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Weights, inputs or state.
    Tensors,
    /// A program or an ONNX model.
    Model,
}

/// What a file that could not be read is, and what to do. The text starts with `is`.
///
/// It is public for the ONNX importer.
pub fn mistaken_format(start: &[u8], wanted: Wanted) -> Option<String> {
    let other_format = |name: &str, convert: &str| {
        let fix = match wanted {
            Wanted::Tensors => convert,
            Wanted::Model => "export the model to ONNX",
        };
        format!("is {name}; {fix}")
    };
    Some(match start {
        _ if start.starts_with(b"version https://") => "is a Git LFS pointer, not the file that it stands for; run `git lfs pull`".to_owned(),
        [b'<', b'!' | b'h' | b'H', ..] => "is a web page; download the file itself, not the page that shows it".to_owned(),
        [0x1f, 0x8b, ..] => "is compressed with gzip; unpack it".to_owned(),
        [0x80, 2..=5, ..] => other_format(
            "a Python pickle, which is never loaded since it can run code",
            "save its tensors with `safetensors.torch.save_file`",
        ),
        [b'P', b'K', 3, 4, ..] => other_format(
            "a zip archive, such as PyTorch's pickle or NumPy's .npz",
            "save its tensors with `safetensors.torch.save_file` or `safetensors.numpy.save_file`",
        ),
        _ if start.starts_with(b"\x93NUMPY") => other_format(
            "a NumPy .npy file",
            "save it under its buffer's name with `safetensors.numpy.save_file`",
        ),
        _ if start.starts_with(b"GGUF") => other_format("a GGUF file", "use the safetensors files of the same model"),
        _ if start.starts_with(b"\x89HDF") => other_format("an HDF5 file", "save its tensors with `safetensors.numpy.save_file`"),
        [_, _, _, 0, 0, 0, 0, 0, b'{', ..] if wanted == Wanted::Model => {
            "is a safetensors file, which has weights but no graph; give a program or an ONNX model, and this as its data".to_owned()
        }
        _ => return None,
    })
}
