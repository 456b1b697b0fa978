//! Collectives through NCCL or RCCL.

mod api;
mod communicator;

use std::ffi::c_int;
use std::sync::Arc;

pub use api::Nccl;
use api::{Elements, UniqueId, elements, operator};
use communicator::Communicator;
use stream_executor_sdk::ops::{Collective, Op, Pattern};
use stream_executor_sdk::{
    Algorithm, Descriptor, Direction, Error, GroupId, Library, Membership, NativeStream, Plan,
    Result,
};

use crate::Context;
use crate::ffi::Handle;

/// Opens the library of collectives on one GPU, as a group of one.
pub(crate) fn open(context: Context, nccl: &'static Nccl) -> Box<dyn Library> {
    Box::new(Member { context, nccl, size: 1, communicator: None })
}

#[derive(Clone)]
struct Member {
    context: Context,
    nccl: &'static Nccl,
    size: usize,
    /// `None` in a group of one, whose collectives are only copies.
    communicator: Option<Arc<Communicator>>,
}

impl Library for Member {
    fn algorithms(&self, _: &Descriptor) -> Result<Vec<Algorithm>> {
        let name = if self.communicator.is_some() { self.nccl.name } else { "copy" };
        Ok(vec![name.to_lowercase().into()])
    }

    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        let Op::Collective(op) = Op::parse(descriptor)? else {
            return Err(Error::Unsupported(format!("`{}` is no collective", descriptor.op)));
        };
        op.require_dense(self.size)?;
        if let Some(communicator) = &self.communicator {
            communicator.wait_for_all()?;
        }
        Ok(Box::new(Exchange {
            elements: elements(op.x.dtype, op.count())?,
            op,
            member: self.clone(),
        }))
    }

    fn create_group(&self) -> Result<GroupId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the call only writes the id.
        let status =
            self.context.enter(|| Ok(unsafe { self.nccl.api.ncclGetUniqueId(&mut id) }))?;
        self.nccl.check("ncclGetUniqueId", status).map(|()| id.0)
    }

    fn join(&self, membership: &Membership) -> Result<Box<dyn Library>> {
        let joined =
            self.context.enter(|| Communicator::join(self.context, self.nccl, membership))?;
        Ok(Box::new(Self { size: membership.size, communicator: Some(Arc::new(joined)), ..*self }))
    }

    fn check_group(&self) -> Result<()> {
        self.communicator.as_deref().map_or(Ok(()), Communicator::check)
    }

    fn abort_group(&self) {
        if let Some(communicator) = &self.communicator {
            communicator.fail(Error::Failed("the group of replicas was aborted".to_owned()));
        }
    }
}

struct Exchange {
    op: Collective,
    elements: Elements,
    member: Member,
}

impl Plan for Exchange {
    /// The library connects to its peers at the first collective that needs each route.
    fn needs_warm_up(&self) -> bool {
        self.member.communicator.is_some()
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Self { op, elements, member: Member { context, nccl, communicator, .. } } = self;
        let [x, out]: [Handle; 2] = [&op.x, &op.out].map(|operand| arguments[operand.index].cast());
        let api = &nccl.api;
        let Elements { datatype, count } = *elements;
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the op,
        // which `plan` has checked against the group.
        unsafe {
            let Some(communicator) = communicator else {
                let bytes = op.count() * op.x.dtype.size();
                let copy = || context.runtime.copy(stream, Direction::OnDevice, out, x, bytes);
                return if x == out { Ok(()) } else { copy() };
            };
            match op.pattern {
                Pattern::AllReduce(combine) => {
                    communicator.enqueue(stream, "ncclAllReduce", |comm| {
                        api.ncclAllReduce(x, out, count, datatype, operator(combine), comm, stream)
                    })
                }
                Pattern::ReduceScatter(combine) => {
                    communicator.enqueue(stream, "ncclReduceScatter", |comm| {
                        api.ncclReduceScatter(
                            x,
                            out,
                            count,
                            datatype,
                            operator(combine),
                            comm,
                            stream,
                        )
                    })
                }
                Pattern::AllGather => communicator.enqueue(stream, "ncclAllGather", |comm| {
                    api.ncclAllGather(x, out, count, datatype, comm, stream)
                }),
                Pattern::Broadcast { root } => {
                    communicator.enqueue(stream, "ncclBroadcast", |comm| {
                        api.ncclBroadcast(x, out, count, datatype, root as c_int, comm, stream)
                    })
                }
            }
        }
    }
}
