//! Keeps safe code from racing on the device, and from freeing what queued work still touches.
//!
//! A [`Queue`] numbers each submission to its stream, and the stream's timeline knows which numbers
//! have finished. A [`Resource`] remembers each submission that used it as a [`Use`]. A submission
//! on another stream first waits for those on the device. A resource that is dropped while they are
//! pending leaves its contents in the device's [`Retired`] list.
//!
//! Waiting needs a fence: an event recorded after the submission. Recording one costs more than a
//! launch, so it is put off until someone waits, and then it may cover later launches too. Only
//! *blocking* work can take for ever: a host callback, a collective, or a wait for a stream that has
//! one pending. A fence is recorded ahead of such work, so no wait for earlier work includes it.
//!
//! A device does not see a host callback fail, and an aborted collective ends as if it had
//! succeeded. So a stream also watches those that its pending work depends on, and fails with them.
//!
//! Only a queue's own lock is held while work is enqueued, which blocks if the stream is full.

mod callback;
mod claim;
mod dependency;
mod fences;
mod member;
mod queue;
mod resource;
mod retired;
mod timeline;

pub(crate) use callback::{HostFunction, in_callback, refuse_misuse};
pub(crate) use claim::Claim;
pub(crate) use member::{Group, Member};
pub(crate) use queue::Queue;
pub(crate) use resource::Resource;
pub(crate) use retired::Retired;
pub(crate) use timeline::{LastUses, Use};
