//! Captured work, as a plan that takes no arguments.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::{Owned, RuntimeApi};

/// Held from the start of a capture until its graph is instantiated, if the vendor
/// [builds graphs one at a time](crate::Runtime::builds_graphs_one_at_a_time).
static BUILDING: Mutex<()> = Mutex::new(());

#[derive(Default)]
struct Capture {
    building: Option<MutexGuard<'static, ()>>,
    /// The library handles whose device memory the captured kernels use.
    handles: Vec<Arc<Owned>>,
}

thread_local! {
    /// This thread's capture, if it is capturing. A capture ends on the thread that began it.
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

/// Runs `body` while none of this plugin's streams is capturing. HIP fails a synchronous copy
/// during any capture in the process, whatever its mode.
///
/// It waits only for the captures of a vendor that builds graphs one at a time.
pub fn between_captures<T>(body: impl FnOnce() -> T) -> T {
    let _building = BUILDING.lock();
    body()
}

/// If this thread is capturing, has the graph hold `handle` for as long as it lives.
pub(crate) fn keep_in_capture(handle: &Arc<Owned>) {
    // A thread whose locals are already destroyed is not capturing.
    _ = CAPTURE.try_with(|capture| {
        if let Some(Capture { handles, .. }) = &mut *capture.borrow_mut()
            && !handles.iter().any(|kept| Arc::ptr_eq(kept, handle))
        {
            handles.push(handle.clone());
        }
    });
}

pub(crate) struct Graph {
    executable: Owned,
    _handles: Vec<Arc<Owned>>,
}

impl Graph {
    pub fn begin_capture(stream: &Owned) -> Result<()> {
        let context = stream.context();
        let building = context.runtime.builds_graphs_one_at_a_time().then(|| BUILDING.lock());
        let capture = Capture { building, handles: Vec::new() };
        // SAFETY: the stream is live, and its GPU current.
        let begin =
            || unsafe { context.api().begin_capture(stream.get(), RuntimeApi::THREAD_LOCAL) };
        context.enter(begin)?;
        CAPTURE.set(Some(capture));
        Ok(())
    }

    /// Ends the capture on `stream`, and has the stream put the graph on the GPU, which its first
    /// launch would otherwise do.
    pub fn end_capture(stream: &Owned) -> Result<Self> {
        let context = stream.context();
        let api = context.api();
        let Capture { building, handles } = CAPTURE.take().unwrap_or_default();
        // SAFETY: each handle is live, and its GPU current. The executable graph is a copy.
        unsafe {
            let end = |out| api.end_capture(stream.get(), out);
            let captured = Owned::new(context, end, |graph| api.destroy_graph(graph))?;
            let instantiate = |out| api.instantiate_graph(out, captured.get(), 0);
            let executable =
                Owned::new(context, instantiate, |graph| api.destroy_executable(graph))?;
            drop(building);
            let uploaded = context.enter(|| api.upload_graph(executable.get(), stream.get()));
            let waited = context.enter_regardless(|| api.synchronize_stream(stream.get()));
            uploaded.and(waited).map(|()| Self { executable, _handles: handles })
        }
    }
}

impl Plan for Graph {
    unsafe fn execute(&self, stream: NativeStream, _: &[*mut u8]) -> Result<()> {
        let api = self.executable.context().api();
        // SAFETY: the stream is on the graph's GPU, and the host keeps all the memory that was
        // captured valid until the work is done.
        unsafe { api.launch_graph(self.executable.get(), stream) }
    }
}
