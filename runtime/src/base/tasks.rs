//! The executor for handlers that have suspended, and for operations that run in the background.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Poll, Waker, ready};

use async_task::Runnable;
use crossbeam_queue::SegQueue;
use parking_lot::Mutex;

use super::{Engine, Event, Inside, LONG_SLEEP, Place, TICK, reactor};
use crate::Result;

/// Who waits for a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskKind {
    /// `quiesce` does.
    Work,
    /// Only the end of the job does. It is for collectives, which other PEs may join after their own `quiesce`.
    Collective,
}

/// A future whose code is compiled once, in this crate. That of an `async fn` is compiled wherever it is awaited, which for
/// a generic caller is in every program.
pub(crate) type Boxed<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

thread_local! {
    /// Set while the thread wakes tasks for no reason but that they poll.
    static WAKES_POLLERS: Cell<bool> = const { Cell::new(false) };
    /// Set when the thread has woken the next waiter in a queue.
    pub(super) static HANDED_OVER: Cell<bool> = const { Cell::new(false) };
}

/// How many waiters of a queue may follow each other in one pass, if they do so within a [`TICK`].
const HAND_OVERS: usize = 4096;

/// After a pass has woken more pollers than this, they rest for [`REST`] times as long as that took. Otherwise their executor would
/// have time for nothing else.
const CROWD: usize = 8;
const REST: u64 = 16;

pub(crate) struct Tasks {
    engine: Arc<Engine>,
    ready: SegQueue<Runnable>,
    /// Futures that wait for something that wakes nobody, and how many they are.
    pollers: Mutex<Vec<Waker>>,
    poller_count: AtomicUsize,
    /// How many passes have left them alone.
    skipped: AtomicUsize,
    /// Before this time, in nanoseconds, a pass leaves a [crowd](CROWD) of them alone.
    rest_until: AtomicU64,
    live: [AtomicUsize; 2],
    /// Signalled when the last task of a kind ends.
    pub(crate) all_done: Event,
}

impl Tasks {
    pub(crate) fn new(engine: Arc<Engine>) -> Arc<Self> {
        let (ready, pollers, poller_count, skipped, rest_until, live, all_done) = Default::default();
        Arc::new(Self { engine, ready, pollers, poller_count, skipped, rest_until, live, all_done })
    }

    /// Runs `future`, which must not panic, to its end.
    pub(crate) fn spawn(self: &Arc<Self>, kind: TaskKind, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        self.live[kind as usize].fetch_add(1, SeqCst);
        if kind == TaskKind::Work {
            self.engine.begin_work();
        }
        let (tasks, queue, mut future) = (self.clone(), self.clone(), Some(future));
        let counted = poll_fn(move |cx| {
            ready!(future.as_mut().map_or(Poll::Pending, |future| Pin::new(future).poll(cx)));
            // What it drops may be work too.
            future = None;
            if kind == TaskKind::Work {
                tasks.engine.finish_work();
            }
            if tasks.live[kind as usize].fetch_sub(1, SeqCst) == 1 {
                tasks.all_done.signal();
            }
            tasks.engine.stir();
            tasks.engine.notify();
            Poll::Ready(())
        });
        let (runnable, task) = async_task::spawn(counted, move |runnable| {
            if !WAKES_POLLERS.get() {
                queue.engine.stir();
            }
            queue.ready.push(runnable);
            queue.engine.notify();
        });
        task.detach();
        runnable.schedule();
    }

    #[inline]
    pub(crate) fn live(&self, kind: TaskKind) -> usize {
        self.live[kind as usize].load(SeqCst)
    }

    /// How many tasks could run now.
    #[inline]
    pub(crate) fn ready(&self) -> usize {
        if self.ready.is_empty() { 0 } else { self.ready.len() }
    }

    #[inline]
    pub(super) fn has_any_to_run(&self) -> bool {
        !self.ready.is_empty() || self.has_pollers()
    }

    /// One pass's share of the tasks. Returns whether it ran any that had been woken. While the PE `is_busy`, pollers get
    /// one poll a pass between them, on average.
    pub(super) fn run_some(&self, is_busy: bool) -> bool {
        let worked = self.run(self.ready().min(64));
        if HANDED_OVER.take() {
            self.run_waiters();
        }
        let pollers = self.poller_count.load(Relaxed);
        if pollers > 0 && (!(is_busy || worked) || self.skipped.fetch_add(1, Relaxed) + 1 >= pollers) {
            // Polling is not work: if it finds something, a task finishes or a message follows.
            if pollers > CROWD { self.run_crowd() } else { self.run_pollers() }
        }
        worked
    }

    #[cold]
    fn run_crowd(&self) {
        let now = || self.engine.transport.now().as_nanos() as u64;
        let began = now();
        if began >= self.rest_until.load(Relaxed) {
            self.wake_pollers();
            self.rest_until.store(began + (REST * (now() - began)).min(LONG_SLEEP.as_nanos() as u64), Relaxed);
            self.run(self.ready());
        }
    }

    /// One frame can add hundreds to a lock's queue, and each is woken only by the one before. If a pass ran just one, the queue would
    /// never end, and all later users of the lock would have to join it.
    #[cold]
    fn run_waiters(&self) {
        let end = self.engine.transport.now() + TICK;
        for _ in 0..HAND_OVERS {
            if !(self.run(self.ready().min(64)) && HANDED_OVER.take() && self.engine.transport.now() < end) {
                break;
            }
        }
    }

    /// Runs up to `count` tasks, and returns whether it ran any.
    fn run(&self, count: usize) -> bool {
        let _inside = Inside::new(Place::Handler);
        let may_miss_wakes = count > 0 && reactor::holds_back_wakers();
        let run = |task: Runnable| {
            let waker = may_miss_wakes.then(|| task.waker());
            task.run();
            waker.inspect(|waker| self.poll_again(waker));
        };
        reactor::for_handlers(|| std::iter::from_fn(|| self.ready.pop()).take(count).map(run).count() > 0)
    }

    pub(crate) fn poll_again(&self, waker: &Waker) {
        let mut pollers = self.pollers.lock();
        if !pollers.iter().rev().take(8).any(|known| known.will_wake(waker)) {
            pollers.push(waker.clone());
        }
        self.poller_count.store(pollers.len(), Relaxed);
        drop(pollers);
        self.engine.wake_progress_thread();
    }

    #[inline]
    pub(crate) fn has_pollers(&self) -> bool {
        self.poller_count.load(Relaxed) > 0
    }

    pub(crate) fn run_pollers(&self) {
        self.wake_pollers();
        self.run(self.ready());
    }

    pub(crate) fn wake_pollers(&self) {
        let mut pollers = self.pollers.lock();
        self.poller_count.store(0, Relaxed);
        self.skipped.store(0, Relaxed);
        let wakers = std::mem::take(&mut *pollers);
        drop(pollers);
        WAKES_POLLERS.set(true);
        wakers.into_iter().for_each(Waker::wake);
        WAKES_POLLERS.set(false);
    }

    /// Drops the tasks that are ready or polling, when the job is over.
    pub(crate) fn abandon(&self) {
        self.wake_pollers();
        self.all_done.signal();
        while self.ready.pop().is_some() {}
    }
}
