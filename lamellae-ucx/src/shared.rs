//! The lock around the engine, and what happens outside it: completions are reported, and wakers and sinks run, only
//! after the lock is released.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use lamellae_core::{Error, FdSleeper, Lane, Result, Ticket};
use parking_lot::Mutex;

use crate::engine::Engine;

pub(crate) struct Shared {
    /// It outlasts shutdown, because its memory and mappings have to. Only [`with`](Self::with) may communicate.
    pub(crate) engine: Mutex<Engine>,
    /// Why the transport is closed. It is set under the lock.
    closed: OnceLock<Error>,
    /// The lanes on which a receive would not come back empty-handed, so that the others need no lock.
    waiting: AtomicU8,
    descriptors: [OwnedFd; 2],
    pub(crate) sleeper: FdSleeper,
    pub(crate) pes: usize,
    pub(crate) bytes_moved: AtomicU64,
}

impl Shared {
    pub(crate) fn new(engine: Engine, pes: usize) -> Result<Self> {
        let lifeline = engine.lifeline.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?;
        let (descriptors, sleeper) = ([engine.worker.descriptor()?, lifeline], FdSleeper::new()?);
        let (closed, waiting, bytes_moved) = Default::default();
        Ok(Self { engine: Mutex::new(engine), closed, waiting, descriptors, sleeper, pes, bytes_moved })
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.closed.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `work` on the engine, and then reports what finished. An error closes the transport, unless it says only
    /// that something is unsupported or that memory is short.
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut engine = self.engine.lock();
        self.check()?;
        // A call that finds its connection broken reports that through the callbacks.
        let mut result = work(&mut engine).and_then(|value| engine.reap().map(|()| value));
        let (mut waiting, mut cancelled) = (engine.worker.events.borrow().mailbox.waiting(), Vec::new());
        if let Err(error) = &mut result
            && !matches!(error, Error::Unsupported(_) | Error::OutOfMemory { .. })
        {
            let cause = engine.lifeline.cut(error.clone());
            *error = self.closed.get_or_init(|| if engine.leaving { Error::Closed } else { cause }).clone();
            (waiting, engine.news, cancelled) = (u8::MAX, true, engine.close());
        }
        self.waiting.store(waiting, Release);
        // One token is the usual case, and leaves the list its memory.
        let (news, finished) = (mem::take(&mut engine.news), &mut engine.requests.finished);
        let (one, more) = (finished.pop(), if finished.is_empty() { Vec::new() } else { mem::take(finished) });
        drop(engine);
        one.into_iter().chain(more).for_each(|(token, fetched)| match fetched {
            Some(bits) => token.finish_with(bits),
            None => token.finish(),
        });
        if let Err(error) = &result {
            cancelled.into_iter().for_each(|token| token.fail(error.clone()));
        }
        if news {
            self.sleeper.wake();
        }
        result
    }

    #[inline]
    pub(crate) fn may_receive(&self, lane: Lane) -> bool {
        self.waiting.load(Acquire) & 1 << lane as u8 != 0
    }

    pub(crate) fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps from now on ends the sleep.
        let ticket = self.sleeper.arm();
        (self.with(Engine::arm) == Ok(true) && !lanes.iter().any(|&lane| self.may_receive(lane))).then_some(ticket)
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.sleeper.sleep(ticket, &self.descriptors.each_ref().map(AsFd::as_fd), timeout);
    }
}
