//! The state that a transport shares with its contexts and drivers.
//!
//! The engine's lock may be held while taking a [`Stream`]'s, never the other way round.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;
use std::time::Duration;

use lamellae_core::backend::{self, EngineLock, Report};
use lamellae_core::{Caps, Completion, Error, Lane, Pe, Result, Ticket};
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::request::{KeepAlive, Request, Stream};
use crate::wakeup::Wakeup;

/// Tasks that wait for something other than a [`Completion`].
#[derive(Default)]
pub(crate) struct Tasks {
    pub(crate) receivers: Vec<Waker>,
    /// Those that were told "would block".
    pub(crate) retriers: Vec<Waker>,
    pub(crate) drivers: Vec<Waker>,
}

/// The engine, which is dropped when the transport closes.
pub(crate) struct UntilClosed(Option<Engine>);

/// A PE that only serves its peers must not think itself idle, so after this many polls in vain it asks the descriptor.
const POLLS_PER_LOOK: u32 = 32;

const OPEN: &str = "a closed engine is not used";

impl backend::Engine for UntilClosed {
    type Request = Request;

    #[inline]
    fn report(&mut self) -> Report<Request> {
        let engine = self.0.as_mut().expect(OPEN);
        Report::new(&mut engine.finished, mem::take(&mut engine.wake), engine.queues.waiting_lanes())
    }

    fn close(&mut self, error: Error) -> (Error, Vec<Request>) {
        let mut engine = self.0.take().expect(OPEN);
        let cause = engine.detector.cut(error);
        (if engine.leaving { Error::Closed } else { cause }, engine.close())
    }
}

pub(crate) struct Shared {
    pub(crate) engine: EngineLock<UntilClosed>,
    /// The descriptor has shown traffic. Serving a peer's put or get leaves no completion, so the next poll reports this
    /// instead, and the caller stays awake for the requests that follow.
    saw_traffic: AtomicBool,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) max_message: usize,
    pub(crate) caps: std::sync::OnceLock<Caps>,
    pub(crate) all: Stream,
    pub(crate) bytes_moved: AtomicU64,
    pub(crate) wakeup: Wakeup,
    /// Readable when a PE has failed.
    pub(crate) detector: OwnedFd,
    pub(crate) tasks: Mutex<Tasks>,
}

impl Shared {
    pub(crate) fn new(engine: Engine, wakeup: Wakeup, me: Pe, pes: usize, max_message: usize) -> Result<Self> {
        Ok(Self {
            wakeup,
            detector: engine.detector.as_fd().try_clone_to_owned().map_err(|error| Error::os("dup", error))?,
            engine: EngineLock::new(UntilClosed(Some(engine)))?,
            saw_traffic: AtomicBool::new(false),
            me,
            pes,
            max_message,
            caps: Default::default(),
            all: Stream::new(),
            bytes_moved: AtomicU64::new(0),
            tasks: Mutex::default(),
        })
    }

    /// Counts an operation that the provider has accepted.
    pub(crate) fn request(&self, stream: &Stream, done: Option<&Completion>, keep: Option<&KeepAlive>) -> Request {
        Request::new([stream, &self.all], done, keep)
    }

    /// See [`EngineLock::with`].
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.engine.with(|engine| work(engine.0.as_mut().expect(OPEN)), |_| self.wake_tasks())
    }

    fn wake_tasks(&self) {
        let mut tasks = self.tasks.lock();
        if !(tasks.receivers.is_empty() && tasks.retriers.is_empty() && tasks.drivers.is_empty()) {
            let Tasks { receivers, retriers, drivers } = mem::take(&mut *tasks);
            drop(tasks);
            [receivers, retriers, drivers].into_iter().flatten().for_each(Waker::wake);
        }
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        let poll = |engine: &mut Engine| {
            let worked = engine.poll()?;
            engine.idle_polls = if worked { 0 } else { engine.idle_polls.wrapping_add(1) };
            Ok((worked, !worked && engine.idle_polls.is_multiple_of(POLLS_PER_LOOK)))
        };
        let (worked, is_time_to_look) = self.with(poll)?;
        let has_served = is_time_to_look && self.wakeup.clear(None);
        Ok(worked | has_served | (self.saw_traffic.load(Relaxed) && self.saw_traffic.swap(false, Relaxed)))
    }

    pub(crate) fn close(&self) {
        let _ = self.with(|_| Err::<(), _>(Error::Closed));
    }

    /// Keeps the memory of a message that has been read, if the engine is free.
    pub(crate) fn recycle(&self, message: Vec<u8>) {
        if let Some(UntilClosed(Some(engine))) = self.engine.try_lock().as_deref_mut() {
            engine.queues.recycle(message);
        }
    }

    /// `set` is the [epoll set](Wakeup::epoll) that the caller will wait on, if it will not [sleep](Self::sleep).
    pub(crate) fn arm(&self, lanes: &[Lane], set: Option<&OwnedFd>) -> Option<Ticket> {
        // The ticket comes first: whatever another thread reaps from now on ends the sleep.
        let ticket = self.engine.sleeper.arm();
        let traffic = self.wakeup.clear(set);
        let idle = self.with(|engine| match self.wakeup {
            Wakeup::Missing => engine.poll().map(|busy| !busy),
            _ if traffic => {
                engine.idle_sleeps = 0;
                self.saw_traffic.store(true, Relaxed);
                Ok(false)
            }
            _ => {
                // Bad news also ends a sleep, so there the check can wait for its usual time.
                if set.is_some() { engine.detector.check_now() } else { engine.detector.check() }?;
                let idle = engine.port.endpoint.may_sleep();
                // Asking clears the descriptor even if work is left, and this thread may go away without polling.
                engine.wake |= !idle && self.wakeup.is_exact();
                Ok(idle)
            }
        });
        (idle == Ok(true) && !lanes.iter().any(|&lane| self.engine.may_receive(lane))).then_some(ticket)
    }

    /// How long an armed transport may be left alone.
    pub(crate) fn sleep_limit(&self) -> Duration {
        self.with(|engine| Ok(engine.sleep_limit(self.wakeup.is_exact()))).unwrap_or_default()
    }

    pub(crate) fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let descriptors = [self.detector.as_fd(), self.wakeup.descriptor().unwrap_or(self.detector.as_fd())];
        if self.engine.sleeper.sleep(ticket, &descriptors, timeout.min(self.sleep_limit())) {
            // A poll follows, so these edges need not keep the next sleep from starting. Other sleepers would miss them.
            if self.wakeup.clear(None) {
                self.engine.sleeper.wake();
            }
            self.saw_traffic.store(true, Relaxed);
        }
    }
}
