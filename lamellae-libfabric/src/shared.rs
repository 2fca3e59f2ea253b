//! The lock around the engine, and what happens outside it.
//!
//! Completions are reported, and wakers and sinks run, only after the lock is released. The engine's lock may be held
//! while taking a [`Stream`]'s, never the other way round.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::task::Waker;
use std::time::Duration;

use lamellae_core::{Caps, Completion, Error, FdSleeper, Lane, Pe, Result, Ticket};
use parking_lot::Mutex;

use crate::duty::{Duty, Keep, Stream};
use crate::engine::Engine;
use crate::wakeup::Wakeup;

/// Tasks that wait for something other than a [`Completion`].
#[derive(Default)]
pub(crate) struct Tasks {
    pub(crate) receivers: Vec<Waker>,
    /// Those that were told "would block".
    pub(crate) retriers: Vec<Waker>,
    pub(crate) drivers: Vec<Waker>,
}

pub(crate) struct Shared {
    /// The engine, or why it is gone.
    engine: Mutex<Result<Engine>>,
    /// The lanes on which a receive would not come back empty-handed, so that the others need no lock.
    waiting: AtomicU8,
    /// The descriptor has shown traffic. Serving a peer's put or get leaves no completion, so the next poll reports this
    /// instead, and the caller stays awake for the requests that follow.
    heard: AtomicBool,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) max_message: usize,
    pub(crate) caps: std::sync::OnceLock<Caps>,
    pub(crate) all: Stream,
    pub(crate) bytes_moved: AtomicU64,
    pub(crate) wakeup: Wakeup,
    /// Readable when a PE has failed.
    pub(crate) lifeline: OwnedFd,
    pub(crate) sleeper: FdSleeper,
    pub(crate) tasks: Mutex<Tasks>,
}

impl Shared {
    pub(crate) fn new(engine: Engine, wakeup: Wakeup, me: Pe, pes: usize, max_message: usize) -> Result<Self> {
        Ok(Self {
            wakeup,
            lifeline: engine.lifeline.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?,
            engine: Mutex::new(Ok(engine)),
            waiting: AtomicU8::new(0),
            heard: AtomicBool::new(false),
            me,
            pes,
            max_message,
            caps: Default::default(),
            all: Stream::new(),
            bytes_moved: AtomicU64::new(0),
            sleeper: FdSleeper::new()?,
            tasks: Mutex::default(),
        })
    }

    /// Counts an operation that the provider has accepted.
    pub(crate) fn duty(&self, stream: &Stream, done: Option<&Completion>, keep: Option<&Keep>) -> Duty {
        Duty::new([stream, &self.all], done, keep)
    }

    /// Runs `work` on the engine, and then reports what finished. An error closes the transport, unless it says only
    /// that something is unsupported or that memory is short.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut guard = self.engine.lock();
        let engine = guard.as_mut().map_err(|error| error.clone())?;
        let mut result = work(engine);
        // One duty is the usual case, and leaves the list its memory.
        let (one, mut news) = (engine.finished.pop(), mem::take(&mut engine.news));
        let more = if engine.finished.is_empty() { Vec::new() } else { mem::take(&mut engine.finished) };
        let (mut waiting, mut discarded) = (engine.mailbox.waiting(), Vec::new());
        if let Err(error) = &mut result
            && !matches!(error, Error::Unsupported(_) | Error::OutOfMemory { .. })
        {
            *error = engine.lifeline.cut(error.clone());
            if engine.leaving {
                *error = Error::Closed;
            }
            if let Ok(engine) = mem::replace(&mut *guard, Err(error.clone())) {
                discarded = engine.close();
            }
            (waiting, news) = (u8::MAX, true);
        }
        self.waiting.store(waiting, Release);
        drop(guard);
        for (duty, fetched) in more.into_iter().chain(one) {
            duty.discharge(Ok(fetched));
        }
        if let Err(error) = &result {
            discarded.into_iter().for_each(|duty| duty.discharge(Err(error)));
        }
        if news {
            self.sleeper.wake();
            let Tasks { receivers, retriers, drivers } = mem::take(&mut *self.tasks.lock());
            [receivers, retriers, drivers].into_iter().flatten().for_each(Waker::wake);
        }
        result
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        Ok(self.with(Engine::poll)? | (self.heard.load(Relaxed) && self.heard.swap(false, Relaxed)))
    }

    pub(crate) fn close(&self) {
        let _ = self.with(|_| Err::<(), _>(Error::Closed));
    }

    /// Keeps the memory of a message that has been read, if the engine is free.
    pub(crate) fn recycle(&self, message: Vec<u8>) {
        if let Some(Ok(engine)) = self.engine.try_lock().as_deref_mut() {
            engine.mailbox.recycle(message);
        }
    }

    pub(crate) fn may_receive(&self, lane: Lane) -> bool {
        self.waiting.load(Acquire) & 1 << lane as u8 != 0
    }

    /// `set` is the [epoll set](Wakeup::epoll) that the caller will wait on, if it will not [sleep](Self::sleep).
    pub(crate) fn arm(&self, lanes: &[Lane], set: Option<&OwnedFd>) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps from now on ends the sleep.
        let ticket = self.sleeper.arm();
        let traffic = self.wakeup.clear(set);
        let idle = self.with(|engine| match self.wakeup {
            Wakeup::Missing => engine.poll().map(|busy| !busy),
            _ if traffic => {
                engine.naps = 0;
                self.heard.store(true, Relaxed);
                Ok(false)
            }
            _ => {
                engine.lifeline.check_now()?;
                let idle = engine.port.endpoint.may_sleep();
                // Asking clears the descriptor even if work is left, and this thread may go away without polling.
                engine.news |= !idle && self.wakeup.is_exact();
                Ok(idle)
            }
        });
        (idle == Ok(true) && !lanes.iter().any(|&lane| self.may_receive(lane))).then_some(ticket)
    }

    /// How long an armed transport may be left alone.
    pub(crate) fn nap(&self) -> Duration {
        self.with(|engine| Ok(engine.nap(self.wakeup.is_exact()))).unwrap_or_default()
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let descriptors = [self.lifeline.as_fd(), self.wakeup.descriptor().unwrap_or(self.lifeline.as_fd())];
        if self.sleeper.sleep(ticket, &descriptors, timeout.min(self.nap())) {
            self.heard.store(true, Relaxed);
        }
    }
}
