//! A stream of operations. It takes a worker at its first put, get or atomic that needs one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};

use lamellae_core::backend::check_put_notify;
use lamellae_core::{Atomic, Completion, Context, Error, Lane, Pe, RemoteSegment, Result, message_len, racy};

use crate::engine::Engine;
use crate::pool::{self, Assignment};
use crate::requests::StreamId;
use crate::shared::Shared;
use crate::transfer::SHORT_GET;

pub(crate) struct UcxContext {
    shared: Arc<Shared>,
    /// Its stream on the main worker.
    stream: StreamId,
    has_used_main: AtomicBool,
    assignment: OnceLock<Assignment>,
}

impl UcxContext {
    pub(crate) fn new(shared: &Arc<Shared>) -> Result<Self> {
        let stream = shared.with(|main| Ok(main.engine.requests.open_stream()))?;
        Ok(Self { shared: shared.clone(), stream, has_used_main: false.into(), assignment: OnceLock::new() })
    }

    /// Runs `start` on the worker through which this context reaches `segment`. For this PE's own memory that is the
    /// main worker, which reaches it without a connection.
    #[inline]
    fn on_worker<T>(
        &self,
        &RemoteSegment { pe, route: [serial, _], .. }: &RemoteSegment,
        start: impl Fn(&mut Engine, StreamId) -> Result<T>,
    ) -> Result<T> {
        let shared = &*self.shared;
        let assign = || shared.main.check().map_or(Assignment::Shared, |()| shared.pool.assign());
        let assignment = if pe == shared.me { Assignment::Shared } else { *self.assignment.get_or_init(assign) };
        let Some(dedicated) = shared.pool.of(assignment) else {
            self.has_used_main.store(true, Relaxed);
            return shared.with(|main| start(&mut main.engine, self.stream));
        };
        let if_known = |engine: &mut Engine| {
            engine.peers.packed(pe, serial).is_some().then(|| start(engine, pool::STREAM)).transpose()
        };
        if let Some(value) = shared.with_dedicated(dedicated, if_known)? {
            return Ok(value);
        }
        let packed = shared.main.lock().engine.peers.packed(pe, serial).map(<[u8]>::to_vec);
        shared.with_dedicated(dedicated, |engine| {
            if let Some(packed) = packed {
                engine.peers.learn(pe, serial, packed);
            }
            start(engine, pool::STREAM)
        })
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
                self.shared.main.check()?;
                let (source, target) = if put { (local, remote) } else { (remote, local) };
                racy::copy(source, target, len);
                fence(Acquire);
                len
            } else if len <= self.shared.longest_by_messages[segment.pe] && (put || len > SHORT_GET) {
                let place = (segment.pe, segment.route[1] as usize + offset);
                self.on_worker(segment, |engine, stream| engine.transfer_by_messages(put, stream, place, buffer, done))?
            } else {
                self.on_worker(segment, |engine, stream| engine.transfer(put, stream, place, buffer, done))?
            }
        };
        self.count(taken > 0, taken);
        Ok(taken)
    }
}

impl Drop for UcxContext {
    fn drop(&mut self) {
        self.shared.main.lock().engine.requests.close_stream(self.stream);
        if let Some(&assignment) = self.assignment.get() {
            self.shared.pool.release(assignment);
        }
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

    unsafe fn try_put_notify(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        notification: [u8; 4],
        done: &Completion,
    ) -> Result<bool> {
        check_put_notify(len, self.shared.max_put_notify)?;
        let place = (target.pe, target.route[1] as usize + offset);
        // SAFETY: the caller's promise.
        let started =
            self.shared.with(|main| unsafe { main.engine.put_notify(place, (source, len), notification, done) });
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
        let place = (target, offset);
        // SAFETY: the caller's promise.
        let started = self.on_worker(target, |engine, stream| unsafe { engine.atomic(stream, place, atomic, fetch) });
        Ok(self.count(started?, atomic.ty.size()))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        if pe >= self.shared.pes {
            return Err(Error::Unreachable(pe));
        }
        let len = message_len(parts, self.shared.max_message)?;
        Ok(self.count(self.shared.with(|main| main.send(pe, lane, parts, len))?, len))
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        if !self.shared.main.may_receive(lane) {
            return Ok(false);
        }
        let Some((pe, message)) = self.shared.with(|main| main.receive(lane))? else { return Ok(false) };
        sink(pe, &message);
        if let Some(main) = self.shared.main.try_lock() {
            main.engine.worker.events.borrow_mut().queues.recycle(message);
        }
        Ok(true)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        // For puts to mapped memory.
        fence(SeqCst);
        if let Some(dedicated) = self.assignment.get().and_then(|&assignment| self.shared.pool.of(assignment)) {
            self.shared.with_dedicated(dedicated, |engine| engine.quiet(None, done))?;
        }
        if !self.has_used_main.load(Relaxed) {
            return self.shared.main.check();
        }
        self.shared.with(|main| main.engine.quiet(Some(self.stream), done))
    }

    // A fence is the default, a quiet. `ucp_worker_fence` orders neither what UCP has queued nor one lane against another.
}
