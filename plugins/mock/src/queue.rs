//! The work of a stream that defers it. There is no thread: whoever waits for work does it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use stream_executor_sdk::{Error, Result};

pub(crate) enum Work {
    Run(Box<dyn FnOnce() -> Result<()> + Send>),
    Wait(Point),
}

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    progressed: Condvar,
}

#[derive(Default)]
struct State {
    pending: VecDeque<Work>,
    enqueued: usize,
    done: usize,
    /// Whether some thread has taken the next piece of work, and is doing it.
    is_running: bool,
    failure: Option<Failure>,
}

/// The first failure of a queue. Later work is skipped.
struct Failure {
    /// How many pieces of work came before it.
    position: usize,
    error: Error,
}

/// The first `count` pieces of work of a queue.
#[derive(Clone)]
pub(crate) struct Point {
    queue: Arc<Queue>,
    count: usize,
}

impl Queue {
    pub fn push(&self, work: Work) {
        let mut state = self.state.lock();
        state.pending.push_back(work);
        state.enqueued += 1;
    }

    pub fn end(self: &Arc<Self>) -> Point {
        Point { queue: self.clone(), count: self.state.lock().enqueued }
    }

    /// The point behind its next piece of work, unless that has to wait for another queue.
    pub fn next_ready(self: &Arc<Self>) -> Option<Point> {
        let state = self.state.lock();
        if state.is_running {
            return None;
        }
        let next = Point { queue: self.clone(), count: state.done + 1 };
        let awaited = match state.pending.front()? {
            Work::Run(_) => return Some(next),
            Work::Wait(point) => point.clone(),
        };
        drop(state);
        matches!(awaited.is_reached(), Ok(true) | Err(_)).then_some(next)
    }

    /// Has all the work that is not done skipped.
    pub fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        let position = state.done;
        state.failure.get_or_insert(Failure { position, error });
    }
}

impl State {
    fn outcome(&self, count: usize) -> Result<()> {
        match &self.failure {
            Some(failure) if failure.position < count => Err(failure.error.clone()),
            Some(_) | None => Ok(()),
        }
    }
}

impl Point {
    pub fn is_reached(&self) -> Result<bool> {
        let state = self.queue.state.lock();
        state.outcome(self.count).map(|()| state.done >= self.count)
    }

    /// Does the work before it, and what that waits for, and no other.
    pub fn reach(&self) -> Result<()> {
        let mut state = self.queue.state.lock();
        while state.done < self.count {
            if state.is_running {
                self.queue.progressed.wait(&mut state);
                continue;
            }
            let Some(work) = state.pending.pop_front() else { break };
            let has_failed = state.failure.is_some();
            state.is_running = true;
            let outcome = MutexGuard::unlocked(&mut state, || match work {
                // Whatever follows a wait counts as ordered behind it, even on a failed stream.
                Work::Wait(point) => point.reach(),
                Work::Run(_) if has_failed => Ok(()),
                Work::Run(run) => run(),
            });
            if let Err(error) = outcome {
                let position = state.done;
                state.failure.get_or_insert(Failure { position, error });
            }
            state.is_running = false;
            state.done += 1;
            self.queue.progressed.notify_all();
        }
        state.outcome(self.count)
    }
}
