//! Futures that wait for a condition, and how they are woken.
//!
//! A thread that is blocked in a call looks at its condition after every pass of progress. Any other future is woken by
//! whoever changes its condition, and is polled only if a peer does that with no message.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lamellae_core::Completion;
use parking_lot::Mutex;

use super::Base;
use super::tasks::HANDED_OVER;
use super::wait::Need;
use crate::Result;

/// How a waiter learns that its condition may have changed.
#[derive(Clone, Copy)]
pub(crate) enum Wakeup<'a> {
    /// Whoever changes it signals this event.
    By(&'a Event),
    /// The change wakes threads that sleep in the transport, but no task.
    Transport,
    /// The other members' step in a collective of the transport's own. That ends a sleep, but a pass of progress does not see it.
    Step,
    /// Nothing tells it, so it has to poll.
    Poll,
    /// The same, for a store by a peer, which is worth staying awake for.
    Store,
}

/// The tasks that wait for one kind of change.
#[derive(Default)]
pub(crate) struct Event {
    wakers: Mutex<Vec<Waker>>,
    has_waiters: AtomicBool,
}

impl Event {
    /// Wakes them all. Call it after the change.
    #[inline]
    pub(crate) fn signal(&self) {
        fence(SeqCst);
        if self.has_waiters.load(Relaxed) {
            let mut wakers = self.wakers.lock();
            self.has_waiters.store(false, Relaxed);
            let woken = std::mem::take(&mut *wakers);
            drop(wakers);
            woken.into_iter().for_each(Waker::wake);
        }
    }

    /// Has the next signal wake `waker`. Look at the condition again afterwards.
    pub(super) fn subscribe(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        if !wakers.iter().rev().take(8).any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.has_waiters.store(true, Relaxed);
        fence(SeqCst);
    }
}

/// Waiters that get their way in the order of their tickets, which may wrap round. Only the first is ever woken.
#[derive(Default)]
pub(crate) struct WaitQueue(Mutex<VecDeque<(u64, Option<Waker>)>>);

/// A place in a [`WaitQueue`]. Leaving it wakes the next.
pub(crate) struct Waiter<'a>(&'a WaitQueue, u64);

impl WaitQueue {
    /// No other waiter may have the same `ticket`.
    pub(crate) fn join(&self, ticket: u64) -> Waiter<'_> {
        // A queue that tasks join again and again has no end to run to.
        HANDED_OVER.set(false);
        let mut waiters = self.0.lock();
        let index = Self::index(&waiters, ticket);
        waiters.insert(index, (ticket, None));
        Waiter(self, ticket)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn index(waiters: &VecDeque<(u64, Option<Waker>)>, ticket: u64) -> usize {
        let is_earlier = |(other, _): &(u64, _)| (other.wrapping_sub(ticket) as i64) < 0;
        // Nearly every search ends at the front or the back.
        match (waiters.front().is_some_and(is_earlier), waiters.iter().rev().take(2).position(is_earlier)) {
            (false, _) => 0,
            (_, Some(later)) => waiters.len() - later,
            _ => waiters.partition_point(is_earlier),
        }
    }
}

impl Waiter<'_> {
    /// Whether it is first. If not, `waker` is woken when it is.
    fn is_first(&self, waker: &Waker) -> bool {
        let (waker, mut waiters) = (waker.clone(), self.0.0.lock());
        let index = WaitQueue::index(&waiters, self.1);
        let old = waiters[index].1.replace(waker);
        drop((waiters, old));
        index == 0
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut waiters = self.0.0.lock();
        let index = WaitQueue::index(&waiters, self.1);
        let (own, next) =
            (waiters.remove(index), waiters.front_mut().filter(|_| index == 0).and_then(|it| it.1.take()));
        drop((waiters, own));
        if let Some(next) = next {
            HANDED_OVER.set(true);
            next.wake();
        }
    }
}

/// In each of these, `describe` names the wait in a stall report. All fail once the job has ended.
impl Base {
    /// Whether `waker` belongs to a thread that is blocked in a call.
    #[inline]
    pub(crate) fn is_own(&self, waker: &Waker) -> bool {
        waker.data() == self.waker.data()
    }

    /// Awaits `condition`.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        wakeup: Wakeup<'_>,
        describe: impl Fn() -> String,
        mut condition: impl FnMut() -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |cx| {
            let mut outcome = condition().transpose();
            if let (None, Wakeup::By(event)) = (&outcome, wakeup)
                && !self.is_own(cx.waker())
            {
                event.subscribe(cx.waker());
                outcome = condition().transpose();
            }
            match outcome {
                Some(result) => {
                    self.engine.stir();
                    Poll::Ready(result)
                }
                None => self.not_yet(cx, wakeup, &describe).map(Err),
            }
        })
    }

    #[inline]
    fn not_yet(&self, cx: &Context<'_>, wakeup: Wakeup<'_>, describe: &dyn Fn() -> String) -> Poll<crate::Error> {
        match (wakeup, self.is_own(cx.waker())) {
            (Wakeup::Step, true) => Need::Looks.note(),
            (Wakeup::Poll, true) => Need::Polls.note(),
            (Wakeup::Store, true) => Need::QuickPolls.note(),
            (Wakeup::Poll | Wakeup::Store | Wakeup::Step | Wakeup::Transport, false) => {
                self.tasks.poll_again(cx.waker())
            }
            _ => {}
        }
        self.stay_pending(describe)
    }

    #[inline]
    fn stay_pending(&self, describe: &dyn Fn() -> String) -> Poll<crate::Error> {
        if self.has_ended() {
            return Poll::Ready(self.ending());
        }
        self.describe_stall(describe);
        Poll::Pending
    }

    /// Waits until `waiter` is the first in its queue.
    pub(crate) async fn until_first(&self, waiter: &Waiter<'_>, describe: impl Fn() -> String) -> Result<()> {
        poll_fn(
            |cx| if waiter.is_first(cx.waker()) { Poll::Ready(Ok(())) } else { self.stay_pending(&describe).map(Err) },
        )
        .await
    }

    /// Awaits `done`. After an error the transport holds no buffer.
    pub(crate) async fn completed(&self, done: &Completion) -> Result<u64> {
        let status = poll_fn(|cx| if self.is_own(cx.waker()) { done.status() } else { done.poll(cx.waker()) });
        status.await.inspect(|_| self.engine.stir()).map_err(|error| self.fail(error.into()))
    }

    /// Pauses between the rounds of a wait that `began` then. Asking less often as time goes by keeps a long wait cheap,
    /// and makes it little longer.
    pub(crate) async fn back_off(&self, began: Duration, describe: impl Fn() -> String) -> Result<()> {
        self.pause(((self.transport.now() - began) / 32).min(Duration::from_millis(20)), describe).await
    }

    /// Lets at least one pass of progress, and at least `time`, go by.
    pub(crate) async fn pause(&self, time: Duration, describe: impl Fn() -> String) -> Result<()> {
        let (end, mut first) = (self.transport.now() + time, true);
        let over = || {
            self.engine.stir();
            Ok((!std::mem::take(&mut first) && self.transport.now() >= end).then_some(()))
        };
        self.until(Wakeup::Poll, describe, over).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_keep_their_order_when_they_wrap_round() {
        let queue = WaitQueue::default();
        let [last, first, middle] = [1, u64::MAX - 1, u64::MAX].map(|ticket| queue.join(ticket));
        let firsts = |waiters: &[&Waiter<'_>]| Vec::from_iter(waiters.iter().map(|it| it.is_first(Waker::noop())));
        assert_eq!(firsts(&[&first, &middle, &last]), [true, false, false]);
        drop(first);
        assert_eq!(firsts(&[&middle, &last]), [true, false]);
    }
}
