//! Blocking calls on any transport, for programs that have no runtime to drive it.

use std::task::Poll;
use std::time::Duration;

use crate::{Atomic, Completion, Context, Lane, Pe, RemoteSegment, Result, Transport};

/// Polls `transport` until `ready` gives a value, yielding at first and then sleeping in steps of a millisecond.
/// A message on one of `lanes` ends a sleep, so `ready` should receive from them.
pub fn wait_until<T>(
    transport: &dyn Transport,
    lanes: &[Lane],
    mut ready: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let spins = if transport.caps().cooperative { 0 } else { 200 };
    let mut idle = 0;
    loop {
        let ticket = if idle >= spins { transport.arm(lanes) } else { None };
        if let Some(value) = ready()? {
            return Ok(value);
        }
        match ticket {
            Some(ticket) => transport.sleep(ticket, Duration::from_millis(1)),
            None if idle > 0 => std::thread::yield_now(),
            None => {}
        }
        idle = if transport.poll()? { 0 } else { spins.min(idle + 1) };
    }
}

/// A context whose calls wait until they are done.
pub struct Blocking<'t> {
    transport: &'t dyn Transport,
    context: Box<dyn Context>,
}

impl<'t> Blocking<'t> {
    /// Opens a context on `transport`.
    pub fn new(transport: &'t dyn Transport) -> Result<Self> {
        Ok(Self { transport, context: transport.open_context()? })
    }

    /// The context itself, for calls that should not wait.
    pub fn context(&self) -> &dyn Context {
        &*self.context
    }

    /// Waits for `done`, and returns the bits it fetched, if any.
    pub fn wait(&self, done: &Completion) -> Result<u64> {
        wait_until(self.transport, &[], || match done.status() {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => Ok(None),
        })
    }

    /// Copies `source` to `offset` in `target`, and returns when `source` is reusable.
    ///
    /// # Safety
    /// As for [`Context::try_put`], apart from the source; it may be empty.
    pub unsafe fn put(&self, target: &RemoteSegment, offset: usize, source: &[u8]) -> Result<()> {
        self.transfer(source.len(), |at, done| {
            // SAFETY: the caller vouches for the target, and `transfer` outlasts the transport's use of `source`.
            unsafe { self.context.try_put(target, offset + at, source[at..].as_ptr(), source.len() - at, done) }
        })
    }

    /// Fills `target` from `offset` in `source`.
    ///
    /// # Safety
    /// As for [`Context::try_get`], apart from the target; it may be empty.
    pub unsafe fn get(&self, source: &RemoteSegment, offset: usize, target: &mut [u8]) -> Result<()> {
        let (base, len) = (target.as_mut_ptr(), target.len());
        // SAFETY: the caller vouches for the source, and `transfer` outlasts the transport's use of `target`.
        self.transfer(len, |at, done| unsafe {
            self.context.try_get(source, offset + at, base.add(at), len - at, done)
        })
    }

    fn transfer(&self, len: usize, mut start: impl FnMut(usize, &Completion) -> Result<usize>) -> Result<()> {
        /// However the call ends, the caller gets its buffer back, so the transport has to let go of it.
        struct Lent<'a>(&'a dyn Transport, &'a Completion);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                if self.1.status().is_pending() {
                    self.0.force_shutdown();
                }
            }
        }

        let (done, mut at) = (Completion::new(), 0);
        let _lent = Lent(self.transport, &done);
        let started = wait_until(self.transport, &[], || {
            while at < len {
                match start(at, &done)? {
                    0 => return Ok(None),
                    taken => at += taken,
                }
            }
            Ok(Some(()))
        });
        started.and_then(|()| self.wait(&done)).map(drop)
    }

    /// Performs `atomic` and returns the word's previous bits.
    ///
    /// # Safety
    /// As for [`Context::try_atomic`].
    pub unsafe fn fetch(&self, target: &RemoteSegment, offset: usize, atomic: Atomic) -> Result<u64> {
        let done = Completion::new();
        // SAFETY: the caller's promise.
        self.retry(|| unsafe { self.context.try_atomic(target, offset, atomic, Some(&done)) })?;
        self.wait(&done)
    }

    /// Starts `atomic`, which is complete after the next [`quiet`](Self::quiet).
    ///
    /// # Safety
    /// As for [`Context::try_atomic`].
    pub unsafe fn update(&self, target: &RemoteSegment, offset: usize, atomic: Atomic) -> Result<()> {
        // SAFETY: the caller's promise.
        self.retry(|| unsafe { self.context.try_atomic(target, offset, atomic, None) })
    }

    /// Sends a message, waiting for room. It receives nothing meanwhile, so two PEs must not flood each other with it.
    pub fn send(&self, pe: Pe, lane: Lane, message: &[u8]) -> Result<()> {
        self.retry(|| self.context.try_send(pe, lane, &[message]))
    }

    /// Waits for a message, and returns it with its sender.
    pub fn receive(&self, lane: Lane) -> Result<(Pe, Vec<u8>)> {
        wait_until(self.transport, &[lane], || {
            let mut message = None;
            self.context.try_receive(lane, &mut |pe, bytes| message = Some((pe, bytes.to_vec())))?;
            Ok(message)
        })
    }

    /// See [`Context::fence`].
    pub fn fence(&self) -> Result<()> {
        let done = Completion::new();
        self.context.fence(&done)?;
        self.wait(&done).map(drop)
    }

    /// See [`Context::quiet`].
    pub fn quiet(&self) -> Result<()> {
        let done = Completion::new();
        self.context.quiet(&done)?;
        self.wait(&done).map(drop)
    }

    fn retry(&self, mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
        wait_until(self.transport, &[], || Ok(attempt()?.then_some(())))
    }
}

impl std::fmt::Debug for Blocking<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Blocking").field("transport", &self.transport.name()).finish_non_exhaustive()
    }
}
