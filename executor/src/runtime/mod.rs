//! Devices, memory, streams and events, and the order between them. It knows no op and no registry.

mod allocate;
pub(crate) mod allocator;
pub(crate) mod buffer;
pub(crate) mod capture;
mod copy;
pub(crate) mod device;
pub mod dlpack;
pub(crate) mod event;
mod foreign;
pub(crate) mod host_buffer;
pub(crate) mod order;
pub(crate) mod stream;
pub(crate) mod timing;
mod transfer;
