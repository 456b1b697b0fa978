//! Captured work, as a plan that takes no arguments.

use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::Owned;

pub(crate) struct Graph(Owned);

impl Graph {
    /// Ends the capture on `stream`, and has the stream put the graph on the GPU, which its first
    /// launch would otherwise do.
    pub fn end_capture(stream: &Owned) -> Result<Self> {
        let (context, api) = (stream.context(), stream.context().runtime());
        // SAFETY: each handle is live, and its GPU current. The executable graph is a copy.
        unsafe {
            let end = |out| api.end_capture(stream.get(), out);
            let captured = Owned::new(context, end, |graph| api.destroy_graph(graph))?;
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
