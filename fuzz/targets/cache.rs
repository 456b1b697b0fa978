//! An entry reads back as it was written, and is absent after any change to its file.

#![no_main]

use std::path::{Path, PathBuf};
use std::{env, fs};

use stream_executor_sdk::cache::Entry;

fn root() -> PathBuf {
    env::temp_dir().join(format!("stream-executor-fuzz-{}", std::process::id()))
}

fn only_item(folder: &Path) -> PathBuf {
    fs::read_dir(folder).unwrap().next().unwrap().unwrap().path()
}

libfuzzer_sys::fuzz_target!(
    // SAFETY: no other thread has started.
    init: unsafe { env::set_var("STREAM_EXECUTOR_CACHE", root()) },
    |input: (u8, u8, &[u8], &[u8])| {
        let (start, cut, contents, patch) = input;
        let entry = Entry::new("key");
        entry.write(contents);
        assert_eq!(entry.read().as_deref(), Some(contents));

        let path = only_item(&only_item(&root()));
        let whole = fs::read(&path).unwrap();
        let (kept, rest) = whole.split_at(whole.len().min(start.into()));
        let changed = [kept, patch, rest.get(cut.into()..).unwrap_or_default()].concat();
        fs::write(path, &changed).unwrap();
        assert_eq!(entry.read().as_deref(), (changed == whole).then_some(contents));
        fs::remove_dir_all(root()).unwrap();
    }
);
