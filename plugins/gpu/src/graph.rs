//! Captured work, as a plan that takes no arguments.

use std::cell::Cell;

use parking_lot::{RwLock, RwLockReadGuard};
use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::{Owned, RuntimeApi};

/// Each capture holds this for reading.
static CAPTURES: RwLock<()> = RwLock::new(());

thread_local! {
    /// A capture ends on the thread that began it.
    static CAPTURING: Cell<Option<RwLockReadGuard<'static, ()>>> = const { Cell::new(None) };
}

/// Runs `body` while none of this plugin's streams is capturing. HIP fails a synchronous copy during
/// any capture in the process, whatever its mode.
pub fn between_captures<T>(body: impl FnOnce() -> T) -> T {
    let _alone = CAPTURES.write();
    body()
}

pub(crate) struct Graph(Owned);

impl Graph {
    pub fn begin_capture(stream: &Owned) -> Result<()> {
        let (context, share) = (stream.context(), CAPTURES.read());
        // SAFETY: the stream is live, and its GPU current.
        let begin =
            || unsafe { context.runtime().begin_capture(stream.get(), RuntimeApi::THREAD_LOCAL) };
        context.enter(begin).map(|()| CAPTURING.set(Some(share)))
    }
    /// Ends the capture on `stream`, and has the stream put the graph on the GPU, which its first
    /// launch would otherwise do.
    pub fn end_capture(stream: &Owned) -> Result<Self> {
        let (context, api, share) =
            (stream.context(), stream.context().runtime(), CAPTURING.take());
        // SAFETY: each handle is live, and its GPU current. The executable graph is a copy.
        unsafe {
            let end = |out| api.end_capture(stream.get(), out);
            let captured = Owned::new(context, end, |graph| api.destroy_graph(graph))?;
            drop(share);
            let instantiate = |out| api.instantiate_graph(out, captured.get(), 0);
            let graph = Owned::new(context, instantiate, |graph| api.destroy_executable(graph))?;
            let uploaded = context.enter(|| api.upload_graph(graph.get(), stream.get()));
            let waited = context.enter_regardless(|| api.synchronize_stream(stream.get()));
            uploaded.and(waited).map(|()| Self(graph))
        }
    }
}

impl Plan for Graph {
    unsafe fn execute(&self, stream: NativeStream, _: &[*mut u8]) -> Result<()> {
        // SAFETY: the caller's promise, which for a graph covers all that was captured.
        unsafe { self.0.context().runtime().launch_graph(self.0.get(), stream) }
    }
}
