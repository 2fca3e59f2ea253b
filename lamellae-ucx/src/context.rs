//! A stream of operations on the shared worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use lamellae_core::mail::wire::MAX_MESSAGE;
use lamellae_core::{Atomic, Completion, Context, Error, Lane, Pe, RemoteSegment, Result, racy};

use crate::requests::StreamId;
use crate::shared::Shared;

pub(crate) struct UcxContext {
    shared: Arc<Shared>,
    stream: StreamId,
}

impl UcxContext {
    pub(crate) fn new(shared: &Arc<Shared>) -> Result<Self> {
        Ok(Self { stream: shared.with(|engine| Ok(engine.requests.open_stream()))?, shared: shared.clone() })
    }

    fn count(&self, started: bool, len: usize) -> bool {
        if started {
            self.shared.bytes_moved.fetch_add(len as u64, Relaxed);
        }
        started
    }

    /// # Safety
    /// As for [`Context::try_put`] if `put`, and else as for [`Context::try_get`].
    #[inline]
    unsafe fn transfer(
        &self,
        put: bool,
        place @ (segment, offset): (&RemoteSegment, usize),
        buffer @ (local, len): (*mut u8, usize),
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let taken = unsafe {
            if let Some(remote) = segment.direct.map(|base| base.as_ptr().add(offset)) {
                self.shared.check()?;
                let (source, target) = if put { (local, remote) } else { (remote, local) };
                racy::copy(source, target, len);
                fence(Acquire);
                len
            } else {
                self.shared.with(|engine| engine.transfer(put, self.stream, place, buffer, done))?
            }
        };
        self.count(taken > 0, taken);
        Ok(taken)
    }
}

impl Drop for UcxContext {
    fn drop(&mut self) {
        self.shared.engine.lock().requests.close_stream(self.stream);
    }
}

// SAFETY: UCX uses a buffer only until its request completes, and is stopped before a failure is reported.
unsafe impl Context for UcxContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise; a put only reads its buffer.
        unsafe { self.transfer(true, (target, offset), (source.cast_mut(), len), done) }
    }

    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(false, (source, offset), (target, len), done) }
    }

    /// Even a mapped word goes through UCX, which knows whether other PEs reach it with a network card's atomics.
    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        let started = self.shared.with(|engine| unsafe { engine.atomic(self.stream, (target, offset), atomic, fetch) });
        Ok(self.count(started?, atomic.ty.size()))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        match parts.iter().map(|part| part.len()).sum() {
            _ if pe >= self.shared.pes => Err(Error::Unreachable(pe)),
            len if len > MAX_MESSAGE => Err(Error::MessageTooLarge { len, limit: MAX_MESSAGE }),
            len => Ok(self.count(self.shared.with(|engine| engine.send(pe, lane, parts, len))?, len)),
        }
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        if !self.shared.may_receive(lane) {
            return Ok(false);
        }
        let Some((pe, message)) = self.shared.with(|engine| engine.receive(lane))? else { return Ok(false) };
        sink(pe, &message);
        if let Some(engine) = self.shared.engine.try_lock() {
            engine.worker.events.borrow_mut().mailbox.recycle(message);
        }
        Ok(true)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        // For puts to mapped memory.
        fence(SeqCst);
        self.shared.with(|engine| engine.quiet(Some(self.stream), done))
    }
}
