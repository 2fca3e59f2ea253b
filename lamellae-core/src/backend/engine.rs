//! The lock around a network library, and what has to happen outside it.

use std::ops::DerefMut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, FdSleeper, Lane, Result, Token};

/// The part of a backend that calls its network library, on one thread at a time.
pub trait Engine {
    /// What stands for an operation in flight: usually a [`Token`].
    type Request: Request;

    /// Whether `error` closes the transport. By default any does but `Unsupported` and `OutOfMemory`.
    fn is_fatal(error: &Error) -> bool {
        !matches!(error, Error::Unsupported(_) | Error::OutOfMemory { .. })
    }

    /// Takes what has happened since the last call.
    fn report(&mut self) -> Report<Self::Request>;

    /// Stops the library from using callers' buffers, and tells the [failure detector](crate::Lifeline::cut). Returns
    /// the error of every later call, and the unfinished operations. It is called once, after the last `report`.
    fn close(&mut self, error: Error) -> (Error, Vec<Self::Request>);
}

/// An operation whose completion runs wakers, and so must be reported outside the lock.
pub trait Request {
    /// Reports success, with the bits that an atomic fetched, or failure.
    fn complete(self, outcome: Result<Option<u64>, &Error>);
}

impl Request for Token {
    #[inline]
    fn complete(self, outcome: Result<Option<u64>, &Error>) {
        match outcome {
            Ok(Some(bits)) => self.finish_with(bits),
            Ok(None) => self.finish(),
            Err(error) => self.fail(error.clone()),
        }
    }
}

/// An operation, with what it fetched.
type Finished<R> = (R, Option<u64>);

/// What an [`Engine`] has to report once its lock is released.
#[derive(Debug)]
#[must_use]
pub struct Report<R> {
    /// The operations before the last, if there are any, and the last.
    finished: Option<(Vec<Finished<R>>, Finished<R>)>,
    wake: bool,
    lanes: u8,
}

impl<R: Request> Report<R> {
    /// Takes the `finished` operations, with what they fetched. `wake` asks for sleepers to be woken, and `lanes` is the
    /// [mask](super::MessageQueues::waiting_lanes) of lanes that may hold a message.
    #[inline]
    pub fn new(finished: &mut Vec<(R, Option<u64>)>, wake: bool, lanes: u8) -> Self {
        // One operation is the usual case, and leaves the list its allocation.
        let last = finished.pop();
        let finished = last.map(|last| (if finished.is_empty() { Vec::new() } else { std::mem::take(finished) }, last));
        Self { finished, wake, lanes }
    }

    /// Completes the operations, and then wakes `sleeper` if that was asked for.
    #[inline(always)]
    pub fn deliver(self, sleeper: &FdSleeper) {
        #[inline(never)]
        fn complete<R: Request>((earlier, (last, fetched)): (Vec<Finished<R>>, Finished<R>)) {
            if !earlier.is_empty() {
                earlier.into_iter().for_each(|(request, fetched)| request.complete(Ok(fetched)));
            }
            last.complete(Ok(fetched));
        }

        if let Some(finished) = self.finished {
            complete(finished);
        }
        if self.wake {
            sleeper.wake();
        }
    }
}

/// Shares an [`Engine`] between threads. Wakers may call back into the transport, so none runs under the lock.
#[derive(Debug)]
pub struct EngineLock<E> {
    engine: Mutex<E>,
    /// Why the transport is closed. It is set under the lock.
    closed: OnceLock<Error>,
    lanes: AtomicU8,
    /// Where the transport's threads sleep.
    pub sleeper: FdSleeper,
}

impl<E: Engine> EngineLock<E> {
    /// Takes an open engine.
    pub fn new(engine: E) -> Result<Self> {
        Ok(Self { engine: Mutex::new(engine), closed: OnceLock::new(), lanes: 0.into(), sleeper: FdSleeper::new()? })
    }

    /// Runs `work` under the lock unless the engine is closed, and closes it if that returns a [fatal](Engine::is_fatal)
    /// error. Then it releases the lock and delivers the engine's report.
    ///
    /// `notify` runs just before that delivery if sleepers are to be woken. It also runs, with the error, in every call
    /// that closes the engine or finds it closed.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut E) -> Result<T>, notify: impl FnOnce(Option<&Error>)) -> Result<T> {
        let mut engine = self.engine.lock();
        if self.closed.get().is_some() {
            return Err(self.close(engine, Error::Closed, notify));
        }
        match work(&mut engine) {
            Err(error) if E::is_fatal(&error) => Err(self.close(engine, error, notify)),
            result => {
                let report = engine.report();
                self.lanes.store(report.lanes, Release);
                drop(engine);
                if report.wake {
                    notify(None);
                }
                report.deliver(&self.sleeper);
                result
            }
        }
    }

    /// Closes the engine because of `error`, unless it is closed already, and returns the error of every later call.
    #[cold]
    fn close(&self, mut engine: MutexGuard<'_, E>, error: Error, notify: impl FnOnce(Option<&Error>)) -> Error {
        if let Some(error) = self.closed.get() {
            drop(engine);
            notify(Some(error));
            return error.clone();
        }
        let (report, (error, unfinished)) = (engine.report(), engine.close(error));
        let error = self.closed.get_or_init(|| error);
        self.lanes.store(u8::MAX, Release);
        drop(engine);
        notify(Some(error));
        Report { wake: false, ..report }.deliver(&self.sleeper);
        unfinished.into_iter().for_each(|request| request.complete(Err(error)));
        self.sleeper.wake();
        error.clone()
    }

    /// Fails if the engine is closed. It takes no lock.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.closed.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Whether a receive on `lane` may find a message or an error. It takes no lock.
    #[inline]
    pub fn may_receive(&self, lane: Lane) -> bool {
        self.lanes.load(Acquire) & 1 << lane as u8 != 0
    }

    /// The engine, open or closed, for bookkeeping that starts and finishes no operation.
    pub fn lock(&self) -> impl DerefMut<Target = E> {
        self.engine.lock()
    }

    /// Like [`lock`](Self::lock), if no other thread holds the lock.
    pub fn try_lock(&self) -> Option<impl DerefMut<Target = E>> {
        self.engine.try_lock()
    }
}
