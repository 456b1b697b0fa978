//! Opens the tensors of a model's folder, or of the index of a sharded model.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use stream_executor_sdk::quoted;

use super::file::Purpose;
use super::{Tensors, header};
use crate::base::error::list;
use crate::base::formats::UNSUPPORTED_EXTENSIONS;
use crate::{Error, Result};

const EXTENSION: &str = ".safetensors";
const INDEX_EXTENSION: &str = ".safetensors.index.json";
/// What Hugging Face's libraries call a model's own weights, without the extension. A folder may
/// have variants beside them, which are passed over.
const USUAL_NAMES: [&str; 2] = ["model", "diffusion_pytorch_model"];

/// Whether `path` has the name of a sharded model's index.
pub fn is_named_as_index(path: &Path) -> bool {
    path.to_string_lossy().ends_with(INDEX_EXTENSION)
}

/// The usual paths of a model's weights in `folder`, best first. [`Tensors::open`] reads the first that
/// exists.
pub fn preferred_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let with_extensions =
        move |name| [EXTENSION, INDEX_EXTENSION].map(|end| folder.join(format!("{name}{end}")));
    USUAL_NAMES.into_iter().flat_map(with_extensions)
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::data(path.display().to_string(), reason)
}

/// The tensors that the index `json` lists. It was read from `path`.
pub(super) fn open_index(path: &Path, json: &[u8]) -> Result<Tensors> {
    let (text, ..) = encoding_rs::UTF_8.decode(json);
    let index: Index = serde_json::from_str(&text).map_err(|error| {
        let reason = format!("is JSON, but no index of shards ({})", header::brief(error));
        invalid(path, format!("{reason}; give a safetensors file, an index or a model's folder"))
    })?;
    let mut shards = HashMap::new();
    let mut tensors = Tensors { files: vec![path.to_owned()], ..Tensors::new() };
    for (name, file) in &index.weight_map {
        let shard_name = || quoted(&file.to_string_lossy());
        if !shards.contains_key(file) {
            let goes_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !file.components().all(goes_down)
                || file.to_string_lossy().contains(char::is_control)
            {
                let reason =
                    format!("names the shard {}, which is outside its folder", shard_name());
                return Err(invalid(path, format!("{reason}; put that file beside it")));
            }
            let shard = path.parent().unwrap_or(path).join(file);
            // Opening a pipe could wait for ever.
            if !shard.is_file() {
                let reason =
                    format!("names the shard {}, which is not in its folder", shard_name());
                return Err(invalid(path, format!("{reason}; download that too")));
            }
            shards.insert(file, Tensors::open_file(&shard, Purpose::Shard)?);
            tensors.files.push(shard);
        }
        let Some(entry) = shards[file].entries.get(name) else {
            let reason = format!("puts {} in {}, which lacks it", quoted(name), shard_name());
            return Err(invalid(path, format!("{reason}; download both again")));
        };
        tensors.entries.insert(name.clone(), entry.clone());
    }
    Ok(tensors)
}

/// The file with a usual name, or else the only index, or else all the safetensors files together.
pub(super) fn open_folder(folder: &Path) -> Result<Tensors> {
    let unreadable = |error| Error::io("read", folder, error);
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let file = entry.map_err(unreadable)?.file_name();
        // macOS leaves a hidden `._NAME` beside each file that it copies.
        files.extend(file.into_string().ok().filter(|name| !name.starts_with('.')));
    }
    files.sort();
    let ending_in = |end| files.iter().filter(|file| file.ends_with(end)).collect::<Vec<_>>();

    // A broken link counts, so that it is reported.
    if let Some(file) = preferred_files(folder).find(|file| file.symlink_metadata().is_ok()) {
        return Tensors::open_file(&file, Purpose::Any);
    }
    match ending_in(INDEX_EXTENSION)[..] {
        [] => {}
        [index] => return Tensors::open_file(&folder.join(index), Purpose::Any),
        ref several => {
            let names = list(several.iter().map(|file| quoted(file)));
            return Err(invalid(folder, format!("has several indices, {names}; name one")));
        }
    }

    let shards = ending_in(EXTENSION);
    if shards.is_empty() {
        let other = UNSUPPORTED_EXTENSIONS.iter().find_map(|end| ending_in(end).first().copied());
        let reason = match other {
            Some(file) => format!("has no safetensors file; convert {} to one", quoted(file)),
            None => "has no safetensors file; name the folder that has the weights".to_owned(),
        };
        return Err(invalid(folder, reason));
    }
    let mut tensors = Tensors::new();
    for file in shards {
        let shard = Tensors::open_file(&folder.join(file), Purpose::Shard)?;
        if let Some(name) = shard.names().find(|name| tensors.contains(name)) {
            let reason = format!("has {} in {} and in another file", quoted(name), quoted(file));
            return Err(invalid(folder, format!("{reason}; name the files to use")));
        }
        tensors.merge(shard);
    }
    Ok(tensors)
}
