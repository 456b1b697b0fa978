//! Keeps the kernels that rocFFT compiles in the disk cache.
//!
//! rocFFT holds them in memory only, unless a variable names a file. Setting a variable is unsound
//! in a process with threads, so its whole cache is copied in at the start, and out when it grows.
//! As with any entry of the disk cache, a failure only means compiling again.

use std::sync::OnceLock;
use std::{env, ptr, slice};

use parking_lot::Mutex;
use stream_executor_sdk::Result;
use stream_executor_sdk::cache::Entry;

use super::RocfftApi;
use crate::hiprtc;

/// Half of what one entry may take, so that it does not push out all of its neighbours.
const MAX_BYTES: usize = 4 << 20;

pub(super) struct KernelCache {
    api: &'static RocfftApi,
    saved: Mutex<Saved>,
}

/// The copy of rocFFT's cache on disk.
struct Saved {
    entry: Entry,
    /// The size of rocFFT's cache with the kernels of earlier processes alone.
    restored_bytes: usize,
    /// The size of rocFFT's cache when it was last looked at. Each new kernel adds to it.
    known_bytes: usize,
    /// Whether rocFFT's cache has outgrown [`MAX_BYTES`], after which this process saves no more.
    is_full: bool,
}

impl KernelCache {
    /// The process's one cache, unless the user has given rocFFT a file. The first call restores
    /// the kernels from disk.
    pub fn get(api: &'static RocfftApi) -> Option<&'static Self> {
        static CACHE: OnceLock<Option<KernelCache>> = OnceLock::new();
        let open = || {
            if env::var_os("ROCFFT_RTC_CACHE_PATH").is_some_and(|path| !path.is_empty()) {
                return None;
            }
            let warn = |error: &_| tracing::warn!("rocFFT's kernels are not kept on disk: {error}");
            Self::restore(api).inspect_err(warn).ok()
        };
        CACHE.get_or_init(open).as_ref()
    }

    fn restore(api: &'static RocfftApi) -> Result<Self> {
        let entry = Entry::new(("rocFFT's kernels", api.version(), hiprtc::api()?.version()));
        if let Some(saved) = entry.read().filter(|saved| !saved.is_empty()) {
            // SAFETY: rocFFT is set up, and copies what it needs from these bytes.
            let restored =
                unsafe { api.rocfft_cache_deserialize(saved.as_ptr().cast(), saved.len()) };
            if let Err(error) = restored {
                tracing::warn!("rocFFT compiles its kernels again, since {error}");
            }
        }
        let restored_bytes = serialize(api)?.len();
        Ok(Self { api, saved: Mutex::new(Saved::new(entry, restored_bytes)) })
    }

    /// Writes rocFFT's kernels to disk, if it has new ones.
    pub fn save(&self) {
        self.saved.lock().update(|| serialize(self.api));
    }
}

impl Saved {
    fn new(entry: Entry, restored_bytes: usize) -> Self {
        Self { entry, restored_bytes, known_bytes: restored_bytes, is_full: false }
    }

    fn update(&mut self, serialize: impl FnOnce() -> Result<Vec<u8>>) {
        if self.is_full {
            return;
        }
        let kernels = match serialize() {
            Ok(kernels) => kernels,
            Err(error) => return tracing::warn!("rocFFT's new kernels are not kept: {error}"),
        };
        if kernels.len() == self.known_bytes {
            return;
        }
        self.known_bytes = kernels.len();
        if kernels.len() <= MAX_BYTES {
            return self.entry.write(&kernels);
        }
        self.is_full = true;
        tracing::warn!(
            "rocFFT's new kernels are not kept on disk, since its cache has outgrown {} MiB; to \
             keep them all, set ROCFFT_RTC_CACHE_PATH to a file",
            MAX_BYTES >> 20
        );
        if self.restored_bytes > MAX_BYTES / 2 {
            // No single kernel can be dropped, so the next process starts afresh.
            self.entry.write(&[]);
        }
    }
}

fn serialize(api: &RocfftApi) -> Result<Vec<u8>> {
    let mut buffer = ptr::null_mut();
    let mut bytes = 0;
    // SAFETY: rocFFT is set up, and only writes the two values.
    unsafe { api.rocfft_cache_serialize(&mut buffer, &mut bytes) }?;
    // SAFETY: after a success, the buffer is not null and holds that many bytes.
    let copy = unsafe { slice::from_raw_parts(buffer.cast::<u8>(), bytes) }.to_vec();
    // SAFETY: rocFFT allocated the buffer, and nothing refers to it any more.
    unsafe { api.rocfft_cache_buffer_free(buffer) }?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;
    use std::sync::mpsc::{self, Sender};

    use tracing::field::Field;
    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, Subscriber};

    use super::*;

    /// Sends the text of each event.
    struct Messages(Sender<String>);

    impl Subscriber for Messages {
        fn event(&self, event: &Event<'_>) {
            let mut send = |_: &Field, text: &dyn Debug| self.0.send(format!("{text:?}")).unwrap();
            event.record(&mut send);
        }
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    #[test]
    fn a_cache_that_outgrows_its_entry_says_so_once() {
        let (sender, receiver) = mpsc::channel();
        let mut saved = Saved::new(Entry::new("never written"), 0);
        tracing::subscriber::with_default(Messages(sender), || {
            saved.update(|| Ok(vec![0; MAX_BYTES + 1]));
            saved.update(|| Ok(vec![0; MAX_BYTES + 2]));
        });
        let messages: Vec<_> = receiver.try_iter().collect();
        assert_eq!(messages.len(), 1, "{messages:?}");
        assert!(messages[0].contains("ROCFFT_RTC_CACHE_PATH"), "{messages:?}");
    }
}
