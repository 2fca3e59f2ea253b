//! Handlers whose start is put off. That happens for two reasons.
//!
//! A reply is never refused, and one frame can hold thousands of calls. So once a PE's unsent and unread messages pass half
//! of the backlog limit, further calls start one by one as there is room. Peers always go on reading, so there will be.
//!
//! Recursive calls that start in the order of their arrival go breadth first, and all suspend before any returns. So on a
//! crowded PE the deepest start first. All of one handler's calls have one depth, so they keep their order. A send has no
//! depth: it starts after all that came before it, and before all that come after.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::Messaging;
use crate::base::{Inside, Place, TaskKind, reactor};
use crate::error::ThinResult;

/// The most handlers that leave the queue in one pass.
const BURST: usize = 64;

thread_local! {
    /// The depth of the call whose handler this thread is polling, or zero.
    static DEPTH: Cell<u8> = const { Cell::new(0) };
}

/// While this lives, the calls that this thread makes are one deeper than the call with a given ticket.
pub(crate) struct AtDepth(u8);

impl AtDepth {
    #[inline(always)]
    pub(crate) fn of(ticket: u64) -> Self {
        Self(DEPTH.replace(depth(ticket)))
    }
}

impl Drop for AtDepth {
    #[inline(always)]
    fn drop(&mut self) {
        // Unlike `set`, this is inlined.
        DEPTH.replace(self.0);
    }
}

/// A call's depth travels as the top byte of its ticket. That of a call by the program is 1.
#[inline(always)]
pub(super) fn with_depth(ticket: u64) -> u64 {
    ticket | u64::from(DEPTH.get().saturating_add(1)) << 56
}

#[inline(always)]
pub(super) fn without_depth(ticket: u64) -> u64 {
    ticket << 8 >> 8
}

#[inline(always)]
fn depth(ticket: u64) -> u8 {
    (ticket >> 56) as u8
}

/// A handler that has not been polled. It catches its own panics.
pub(crate) struct Deferred {
    /// That of its call, if it is one.
    pub(crate) ticket: Option<u64>,
    /// It keeps its place among all others, as a send does.
    pub(crate) is_serial: bool,
    pub(crate) needs_worker: bool,
    pub(crate) task: Pin<Box<dyn Future<Output = ()> + Send>>,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    len: AtomicUsize,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<Key, Deferred>,
    section: u64,
    arrivals: u64,
    starts: u64,
}

/// A handler's section, depth and number of arrival. One that keeps its place has a section to itself.
type Key = (u64, Reverse<u8>, u64);

impl State {
    /// The deepest of the first section; but now and then the oldest, so that none starves.
    fn next(&mut self) -> Option<Key> {
        let first = *self.waiting.first_key_value()?.0;
        self.starts += 1;
        if !self.starts.is_multiple_of(1024) {
            return Some(first);
        }
        let next_depth = |&(section, depth, _): &Key| Some(*self.waiting.range((section, depth, u64::MAX)..).next()?.0);
        std::iter::successors(Some(first), next_depth).take_while(|key| key.0 == first.0).min_by_key(|key| key.2)
    }
}

impl Queue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    /// Whether a call that arrived now could start before all that wait.
    pub(super) fn can_be_overtaken(&self) -> bool {
        let state = self.state.lock();
        state.waiting.first_key_value().is_some_and(|(key, _)| key.0 == state.section && key.1.0 > 1)
    }

    /// Drops the handlers that wait, when the job is over.
    pub(super) fn clear(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        drop(state);
    }
}

impl Messaging {
    /// Whether the handler of a send, or of the call with this `ticket`, may start now.
    #[inline(always)]
    pub(crate) fn may_start(&self, ticket: Option<u64>) -> bool {
        let may_call = |ticket| self.has_room_for_replies() && !(depth(ticket) > 1 && self.suspended.is_crowded());
        self.deferred.is_empty() && ticket.is_none_or(may_call)
    }

    pub(crate) fn defer(&self, handler: Deferred) {
        self.base.engine.begin_work();
        let state = &mut *self.deferred.state.lock();
        let depth = handler.ticket.filter(|_| !handler.is_serial).map(depth);
        let own_section = u64::from(depth.is_none());
        state.waiting.insert((state.section + own_section, Reverse(depth.unwrap_or(0)), state.arrivals), handler);
        (state.section, state.arrivals) = (state.section + 2 * own_section, state.arrivals + 1);
        self.deferred.len.store(state.waiting.len(), Relaxed);
    }

    /// Starts the handlers at the front of the queue that have room, and returns whether there were any. The caller has
    /// claimed the inbox.
    #[cold]
    pub(super) fn start_deferred(&self) -> ThinResult<bool> {
        let next = || {
            let state = &mut *self.deferred.state.lock();
            let key = state.next()?;
            let has_room = state.waiting[&key].ticket.is_none() || self.has_room_for_replies();
            let handler = has_room.then(|| state.waiting.remove(&key))?;
            self.deferred.len.store(state.waiting.len(), Relaxed);
            handler
        };
        let start = |Deferred { mut task, needs_worker, .. }| {
            if needs_worker || task.as_mut().poll(&mut Context::from_waker(&self.base.waker)).is_pending() {
                self.base.tasks.spawn(TaskKind::Work, task);
            }
        };
        let _inside = Inside::new(Place::Handler);
        // Handlers that have started come first, because they free memory.
        let count = BURST.saturating_sub(self.base.tasks.ready()).max(1);
        let burst = || reactor::for_handlers(|| std::iter::from_fn(next).take(count).map(start).count());
        let started = self.inbox.running(|| self.base.guard("a task", burst))?;
        (0..started).for_each(|_| self.base.engine.finish_work());
        Ok(started > 0)
    }

    /// For the handler of a call that is a task from the start. It stays one, and the queue only wakes it.
    pub(crate) async fn room_for_a_reply(&self, ticket: u64) {
        poll_fn(|cx| {
            if self.has_room_for_replies() {
                return Poll::Ready(());
            }
            let waker = cx.waker().clone();
            let task = Box::pin(async { waker.wake() });
            self.defer(Deferred { ticket: Some(ticket), is_serial: false, needs_worker: false, task });
            Poll::Pending
        })
        .await;
    }
}
