//! A stream of operations on the shared endpoint. Both the blocking and the async interface go through it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::backend::check_put_notify;
use lamellae_core::{Atomic, Completion, Context, Error, Lane, Pe, RemoteSegment, Result, message_len};

use crate::endpoint::Route;
use crate::request::{KeepAlive, Request, Stream};
use crate::shared::Shared;

#[derive(Clone)]
pub(crate) struct FabricContext {
    pub(crate) shared: Arc<Shared>,
    stream: Stream,
}

impl FabricContext {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), stream: Stream::new() }
    }

    fn peer(&self, pe: Pe) -> Result<Pe> {
        if pe < self.shared.pes { Ok(pe) } else { Err(Error::Unreachable(pe)) }
    }

    fn place(&self, segment: &RemoteSegment, offset: usize) -> Result<(Pe, Route)> {
        let [key, base] = segment.route;
        Ok((self.peer(segment.pe)?, [key, base.wrapping_add(offset as u64)]))
    }

    fn count(&self, started: bool, len: usize) -> bool {
        if started {
            self.shared.bytes_moved.fetch_add(len as u64, Relaxed);
        }
        started
    }

    /// Starts a put, or else a get, which holds on to `keep` for as long as it uses `buffer`.
    ///
    /// # Safety
    /// As for [`Context::try_put`] or [`Context::try_get`].
    pub(crate) unsafe fn transfer(
        &self,
        put: bool,
        (segment, offset): (&RemoteSegment, usize),
        buffer: (*mut u8, usize),
        done: &Completion,
        keep: Option<&KeepAlive>,
    ) -> Result<usize> {
        let place = self.place(segment, offset)?;
        let request = |lent: bool| self.shared.request(&self.stream, lent.then_some(done), keep.filter(|_| lent));
        // SAFETY: the caller's promise.
        let taken = self.shared.with(|engine| unsafe { engine.transfer(put, place, buffer, request) })?;
        self.count(taken > 0, taken);
        Ok(taken)
    }

    #[inline]
    pub(crate) fn take(&self, lane: Lane) -> Result<Option<(Pe, Vec<u8>)>> {
        if self.shared.engine.may_receive(lane) { self.shared.with(|engine| engine.receive(lane)) } else { Ok(None) }
    }
}

// SAFETY: a buffer is used only until its request completes, and the endpoint is closed before a failure is reported.
unsafe impl Context for FabricContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise; a put only reads its buffer.
        unsafe { self.transfer(true, (target, offset), (source.cast_mut(), len), done, None) }
    }

    unsafe fn try_put_notify(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        notification: [u8; 4],
        done: &Completion,
    ) -> Result<bool> {
        check_put_notify(len, self.shared.caps.get().map_or(0, |caps| caps.max_put_notify))?;
        let (place, request) = (self.place(target, offset)?, || Request::local(done));
        // SAFETY: the caller's promise.
        let started =
            self.shared.with(|engine| unsafe { engine.put_notify(place, (source, len), notification, request) });
        Ok(self.count(started?, len))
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
        unsafe { self.transfer(false, (source, offset), (target, len), done, None) }
    }

    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        // The capabilities are unset only while the provider's atomics are being probed.
        if self.shared.caps.get().is_some_and(|caps| !caps.atomic_op(atomic.ty, atomic.op)) {
            return Err(Error::Unsupported(format!("the provider has no atomic {:?} on {:?}", atomic.op, atomic.ty)));
        }
        let (place, request) = (self.place(target, offset)?, || self.shared.request(&self.stream, fetch, None));
        Ok(self.count(self.shared.with(|engine| engine.atomic(place, atomic, request))?, atomic.ty.size()))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        let (pe, len) = (self.peer(pe)?, message_len(parts, self.shared.max_message)?);
        Ok(self.count(self.shared.with(|engine| engine.send(pe, lane, parts, len))?, len))
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        let Some((pe, message)) = self.take(lane)? else { return Ok(false) };
        sink(pe, &message);
        self.shared.recycle(message);
        Ok(true)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        self.shared.engine.check()?;
        self.stream.watch(done)
    }
}
