//! The state through which the threads of one PE wake each other and learn that the job is over.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::Thread;

use lamellae_core::Transport;

use crate::{Error, Result};

/// Which threads have made progress lately, as bits of [`Engine::activity`].
pub(crate) const RAN_HANDLERS: u8 = 1;
pub(crate) const DROVE_TRANSPORT: u8 = 2;

/// As a waker, it ends the sleep of every waiting thread.
pub(crate) struct Engine {
    pub(crate) transport: Arc<dyn Transport>,
    /// Set after `ending`; the one flag that a fast path reads.
    ended: AtomicBool,
    ending: OnceLock<Error>,
    /// This process is a forked child of the PE.
    forked: AtomicBool,
    /// Threads that have armed the transport or are asleep in it.
    pub(crate) sleepers: AtomicUsize,
    /// Those of them that will run handlers when they wake, the service thread apart.
    pub(crate) attendants: AtomicUsize,
    /// Set by waiting threads and cleared by the service thread on each tick.
    pub(crate) activity: AtomicU8,
    pub(crate) ticks: AtomicU64,
    /// The service thread has stopped ticking, and has to be roused if there is something to flush or take over.
    pub(crate) dozing: AtomicBool,
    pub(crate) service: OnceLock<Thread>,
    /// Units of work that quiescence waits for: frames, reference messages, dropped handles and tasks. Each is counted
    /// as created before whatever caused it is counted as finished.
    pub(crate) created: AtomicU64,
    pub(crate) finished: AtomicU64,
}

impl Engine {
    pub(crate) fn new(transport: Arc<dyn Transport>) -> Self {
        let (ended, ending, forked, sleepers, attendants, activity, ticks, dozing, service, created, finished) =
            Default::default();
        Self {
            transport,
            ended,
            ending,
            forked,
            sleepers,
            attendants,
            activity,
            ticks,
            dozing,
            service,
            created,
            finished,
        }
    }

    /// Fails once the job has failed or finished.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.has_ended() { Err(self.ending()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    #[cold]
    pub(crate) fn ending(&self) -> Error {
        if self.is_forked() { Error::Forked } else { self.ending.get().cloned().unwrap_or(Error::Closed) }
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.forked.load(Relaxed)
    }

    /// Ends the job for a process that has just been forked, and tells nobody.
    pub(crate) fn end_in_child(&self) {
        self.forked.store(true, Relaxed);
        self.ended.store(true, Release);
    }

    /// Another thread that ends the job closes the transport, which then says only that. This gives the cause instead.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error == Error::Closed { self.ending() } else { error }
    }

    /// Makes every later call fail with `error`. Returns `false` if the job had already ended.
    pub(crate) fn end(&self, error: Error) -> bool {
        let first = self.ending.set(error).is_ok();
        self.ended.store(true, Release);
        self.rouse();
        self.notify();
        first
    }

    /// Wakes the threads that are asleep, because something they may be waiting for has happened.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            self.transport.wake();
        }
    }

    /// Makes the service thread tick again.
    #[inline]
    pub(crate) fn rouse(&self) {
        if self.dozing.load(SeqCst) && self.dozing.swap(false, SeqCst) {
            self.service.get().inspect(|service| service.unpark());
            self.notify();
        }
    }

    #[inline]
    pub(crate) fn note(&self, activity: u8) {
        if self.activity.load(Relaxed) & activity == 0 {
            self.activity.fetch_or(activity, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn begin_work(&self) {
        self.created.fetch_add(1, SeqCst);
    }

    #[inline]
    pub(crate) fn finish_work(&self) {
        self.finished.fetch_add(1, SeqCst);
    }
}

impl Wake for Engine {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}
