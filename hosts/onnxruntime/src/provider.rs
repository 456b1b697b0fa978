//! The provider of one session, which claims partitions of its graph and compiles them.

use std::collections::HashSet;

use parking_lot::Mutex;
use stream_executor::{Device, Result};
use stream_executor_onnx::{Session, SessionOptions};

use crate::api::{self, FusionOptions, Handle, ProviderTable, Status, api};
use crate::compute::Compiled;
use crate::graph::{GraphRef, NodeRef};
use crate::log::Log;
use crate::machine::Machine;
use crate::options::ProviderOptions;
use crate::{factory, partition};

#[repr(C)]
pub(crate) struct Provider {
    table: ProviderTable,
    device: Device,
    options: SessionOptions,
    /// The values of the whole graph that lead to a sine or a cosine, which one partition cannot tell.
    angles: Mutex<HashSet<String>>,
    log: Log,
}

impl Provider {
    /// `listed` is the device that the provider was added for.
    ///
    /// # Safety
    /// `logger` is an `OrtLogger` that outlives the provider.
    pub unsafe fn new(
        machine: &Machine,
        listed: &str,
        options: ProviderOptions,
        logger: Handle,
    ) -> Result<Self> {
        let table = ProviderTable {
            version: api::VERSION,
            GetName: Some(factory::name),
            GetCapability: Some(claim),
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_compiled),
            ..ProviderTable::default()
        };
        let name = options.device.as_deref().unwrap_or(listed);
        let device =
            machine.registry.open_for(name, Session::KINDS)?.with_options(options.device_options);
        // SAFETY: dropping the provider closes the log.
        let log = unsafe { Log::new(logger) }?;
        let has_gpu_tensors =
            machine.devices.iter().any(|it| it.name == listed && it.memory.is_some());
        if has_gpu_tensors && device.name() != listed {
            log.scope(|| {
                tracing::warn!(
                    "computing on {0} with tensors on {listed}, which costs copies; add the provider for {0}",
                    device.name()
                );
            });
        }
        Ok(Self { table, device, options: options.session_options, angles: Mutex::default(), log })
    }

    fn compile(&self, graph: GraphRef<'_>, fused: NodeRef<'_>) -> Result<Compiled> {
        let model = graph.read()?.fused_model(
            &fused.input_names()?,
            &fused.output_names()?,
            &self.angles.lock(),
        )?;
        let session = Session::new(&model, &self.device, self.options.clone())?;
        Compiled::new(session, self.log.clone())
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        self.log.close();
    }
}

unsafe extern "C" fn claim(this: Handle, graph: Handle, support: Handle) -> Status {
    // SAFETY: ONNX Runtime passes our provider, and a graph that outlives the call.
    let (this, graph) = unsafe { (&*this.cast::<Provider>(), GraphRef::new(graph)) };
    this.log.callback(|| {
        // ONNX Runtime offers a branch or a loop's body first. A claim there would keep us from taking
        // the whole node later.
        if graph.is_subgraph()? {
            return Ok(());
        }
        let nodes = graph.nodes()?;
        let graph = graph.read()?;
        this.angles.lock().extend(graph.angles());
        // A partition keeps its own copy of its constants.
        let options = FusionOptions { version: api::VERSION, drop_constant_initializers: true };
        for members in partition::partitions(&graph)? {
            let handles: Vec<_> = members.into_iter().map(|index| nodes[index].handle()).collect();
            // SAFETY: the nodes are of the graph that `support` is for.
            unsafe {
                let providers = api().for_providers();
                api::check(providers.EpGraphSupportInfo_AddNodesToFuse(
                    support,
                    handles.as_ptr(),
                    handles.len(),
                    &options,
                ))
            }?;
        }
        Ok(())
    })
}

unsafe extern "C" fn compile(
    this: Handle,
    graphs: *mut Handle,
    fused_nodes: *mut Handle,
    count: usize,
    results: *mut Handle,
    _context_nodes: *mut Handle,
) -> Status {
    // SAFETY: ONNX Runtime passes our provider, `count` graphs and nodes that outlive the call, and as
    // many places for the results.
    unsafe {
        let this = &*this.cast::<Provider>();
        this.log.callback(|| {
            let mut all = Vec::new();
            for (&graph, &fused) in
                api::items(graphs, count).iter().zip(api::items(fused_nodes, count))
            {
                all.push(this.compile(GraphRef::new(graph), NodeRef::new(fused))?);
            }
            for (index, compiled) in all.into_iter().enumerate() {
                *results.add(index) = api::into_handle(compiled);
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn release_compiled(_: Handle, all: *mut Handle, count: usize) {
    // SAFETY: ONNX Runtime gives up `count` of the results of `compile`.
    unsafe {
        for &compiled in api::items(all, count) {
            api::release::<Compiled>(compiled);
        }
    }
}
