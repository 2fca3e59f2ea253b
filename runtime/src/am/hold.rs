//! Holding calls back while their replies would have nowhere to go.
//!
//! A reply is never refused, and one frame can hold thousands of calls. So once a PE's unsent and unread messages pass half
//! of the backlog limit, further calls wait in a line and start one by one as there is room. Messages that come after
//! them join the line too, to keep their order. Peers always go on reading, so the line moves.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use parking_lot::Mutex;

use crate::error::ThinResult;
use crate::progress::{Duty, Inside, Place, reactor};
use crate::runtime::Runtime;

/// The most handlers that leave the line in one pass.
const BURST: usize = 64;

#[derive(Default)]
pub(super) struct Line {
    waiting: Mutex<VecDeque<Waiting>>,
    len: AtomicUsize,
}

/// A handler that has not been polled. It catches its own panics.
struct Waiting {
    will_reply: bool,
    task: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Line {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    /// Drops the handlers that wait, when the job is over.
    pub(super) fn abandon(&self) {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        drop(waiting);
    }
}

impl Runtime {
    #[inline]
    pub(super) fn has_room_for_replies(&self) -> bool {
        self.queued() <= self.settings.backlog_limit / 2
    }

    pub(super) fn join_line(&self, will_reply: bool, task: impl Future<Output = ()> + Send + 'static) {
        self.engine.begin_work();
        let mut waiting = self.ams.line.waiting.lock();
        waiting.push_back(Waiting { will_reply, task: Box::pin(task) });
        self.ams.line.len.store(waiting.len(), Relaxed);
    }

    /// Starts the handlers at the front of the line that have room, and returns whether there were any. The caller has
    /// claimed the inbox.
    #[cold]
    pub(super) fn advance_line(&self) -> ThinResult<bool> {
        let Line { waiting, len } = &self.ams.line;
        let next = || {
            let mut waiting = waiting.lock();
            let first = waiting.pop_front_if(|first| !first.will_reply || self.has_room_for_replies());
            first.inspect(|_| len.store(waiting.len(), Relaxed))
        };
        let start = |Waiting { mut task, .. }| {
            if task.as_mut().poll(&mut Context::from_waker(&self.waker)).is_pending() {
                self.tasks.spawn(Duty::Work, task);
            }
        };
        let _inside = Inside::new(Place::Handler);
        let burst = || reactor::for_handlers(|| std::iter::from_fn(next).take(BURST).map(start).count());
        let started = self.ams.inbox.running(|| self.guard("a task", burst))?;
        (0..started).for_each(|_| self.engine.finish_work());
        Ok(started > 0)
    }

    /// For a handler that is a task from the start. It stays one, and the line only wakes it.
    pub(super) async fn room_for_a_reply(&self) {
        poll_fn(|cx| {
            if self.has_room_for_replies() {
                return Poll::Ready(());
            }
            let waker = cx.waker().clone();
            self.join_line(true, async { waker.wake() });
            Poll::Pending
        })
        .await;
    }
}
