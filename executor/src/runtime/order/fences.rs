//! The events through which the host, and other streams, wait for a stream's submissions.

use std::collections::VecDeque;
use std::sync::Arc;

use stream_executor_sdk as sdk;

use crate::plugin::{RawEvent, RawStream};

/// The events that are made with a stream. More are made only while all of these are kept.
const INITIAL_EVENTS: usize = 8;

/// An event that was recorded after the submission `number`.
#[derive(Clone)]
pub(super) struct Fence {
    pub event: Arc<RawEvent>,
    pub number: u64,
    /// Whether it stays until the device has passed it. Otherwise its event may be recorded again,
    /// and the next fence then stands in for it.
    pub is_kept: bool,
}

pub(super) struct Fences {
    pub stream: Arc<RawStream>,
    /// The fences that the device is not known to have passed, by rising number.
    pending: VecDeque<Fence>,
    spare: Vec<Arc<RawEvent>>,
}

/// Whether no thread is waiting for `event`, or is about to, so that it may be recorded again.
fn is_unshared(event: &Arc<RawEvent>) -> bool {
    Arc::strong_count(event) == 1
}

impl Fences {
    pub fn new(stream: Arc<RawStream>) -> sdk::Result<Self> {
        let mut spare = Vec::with_capacity(INITIAL_EVENTS);
        for _ in 0..INITIAL_EVENTS {
            spare.push(Arc::new(stream.device.create_event(false)?));
        }
        Ok(Self { stream, pending: VecDeque::with_capacity(INITIAL_EVENTS), spare })
    }

    pub fn oldest(&self) -> Option<&Fence> {
        self.pending.front()
    }

    /// The first fence after the submission `number`.
    pub fn first_after(&mut self, number: u64) -> Option<&mut Fence> {
        let index = self.pending.partition_point(|fence| fence.number < number);
        self.pending.get_mut(index)
    }

    /// An event to record: a spare one, or else that of an old fence that is not kept.
    pub fn take_event(&mut self) -> Option<Arc<RawEvent>> {
        if let Some(index) = self.spare.iter().rposition(is_unshared) {
            return Some(self.spare.swap_remove(index));
        }
        // The oldest fence stays, or a host that runs ahead would never see the device pass one.
        let index = (1..self.pending.len()).find(|&index| {
            let fence = &self.pending[index];
            !fence.is_kept && is_unshared(&fence.event)
        })?;
        self.pending.remove(index).map(|fence| fence.event)
    }

    /// Adds a fence that has just been recorded after the submission `number`.
    ///
    /// Meanwhile another thread may have fenced that submission and enqueued blocking work. The new
    /// event would then lie after the blocking work, so the other thread's fence is the one to use.
    pub fn add(&mut self, event: Arc<RawEvent>, number: u64) {
        if self.first_after(number).is_some() {
            self.spare.push(event);
        } else {
            self.pending.push_back(Fence { event, number, is_kept: false });
        }
    }

    /// Frees the events of the fences up to the submission `number`, which the device has passed.
    pub fn pass(&mut self, number: u64) {
        while let Some(fence) = self.pending.pop_front_if(|fence| fence.number <= number) {
            self.spare.push(fence.event);
        }
    }
}
