//! Keeps safe code from freeing or reusing what queued work still touches.
//!
//! Each stream numbers its submissions on a [`Timeline`]. A [`Resource`] remembers the stream and
//! number of its last write, and of the reads since. A submission on another stream first waits
//! for those on the device. A resource that is dropped while they are pending leaves its contents
//! in the device's [`Retired`] list until they are done.
//!
//! An aborted collective ends as if it had succeeded. So a stream also watches each [`Member`] of a
//! group that its pending work depends on, and fails with it.

mod callback;
mod member;
mod resource;
mod timeline;

pub(crate) use callback::{Callback, in_callback, refuse_misuse};
pub(crate) use member::{Group, Member};
pub(crate) use resource::{Claim, Resource, Retired};
pub(crate) use timeline::{Queue, Use};
