//! Starting operations on one worker and reaping their completions. Everything here runs under that worker's lock.

use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use lamellae_core::backend::Report;
use lamellae_core::{Atomic, Completion, Error, Pe, RemoteSegment, Result, Token, racy};

use crate::atomics;
use crate::ffi::*;
use crate::peers::{PeerInfo, Peers};
use crate::requests::{Kind, Operation, Requests, StreamId};
use crate::transfer;
use crate::worker::Worker;

/// The longest single transfer, so that messages get their turn on the link.
const MAX_CHUNK: usize = 16 << 20;
/// Over RDMA, UCX registers the source of a put for writing too, which fails for a constant. Such a source is copied,
/// this much at a time.
const MAX_STAGED: usize = 32 << 10;
/// Copying this much costs less than finding out whether that is needed.
const ALWAYS_STAGED: usize = 8 << 10;

/// Whether the page of `byte` may be written. Linux before 5.14 cannot say, which counts as no.
fn is_writable(byte: *mut u8) -> bool {
    // SAFETY: this advice only faults the page in, as registering it would.
    unsafe {
        let page = byte.map_addr(|address| address & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1));
        libc::madvise(page.cast(), 1, libc::MADV_POPULATE_WRITE) == 0
    }
}

/// The fields are dropped in the order that UCX needs: keys, then the worker, then the memory that it may use.
pub(crate) struct Engine {
    pub(crate) peers: Peers,
    pub(crate) worker: Rc<Worker>,
    pub(crate) requests: Requests,
    pub(crate) me: Pe,
    /// Something happened that a sleeping thread may be waiting for.
    pub(crate) wake: bool,
    /// The last pass found nothing, and no operation has started since.
    is_drained: bool,
}

// SAFETY: the worker is in UCX's serialized mode, so any one thread at a time may use it. Every `Rc` and every handle
// stays under the engine's lock, and moves with it.
unsafe impl Send for Engine {}

impl Engine {
    pub(crate) fn new(worker: Rc<Worker>, me: Pe, infos: Arc<[PeerInfo]>) -> Self {
        worker.events.borrow_mut().job_key = infos[0].nonce;
        let (requests, peers) = (Requests::new(infos.len()), Peers::new(worker.clone(), me, infos));
        Self { peers, worker, requests, me, wake: false, is_drained: false }
    }

    #[inline]
    pub(crate) fn report(&mut self, lanes: u8) -> Report<Token> {
        Report::new(&mut self.requests.finished, mem::take(&mut self.wake), lanes)
    }

    /// Takes what an `_nbx` call returned, and returns whether the operation has finished already.
    #[inline]
    pub(crate) fn track(
        &mut self,
        returned: ucs_status_ptr_t,
        pe: Pe,
        stream: Option<StreamId>,
        done: Option<(Kind, &Completion)>,
    ) -> Result<bool> {
        self.is_drained = false;
        match immediate(returned) {
            Some(UCS_OK) => Ok(true),
            Some(status) => Err(self.error_for(pe, status)),
            None => {
                // It may be queued for room in a peer's shared memory, which no descriptor announces to a sleeper.
                self.wake = true;
                let token = done.map(|(kind, done)| (kind, done.begin()));
                let operation = Operation { pe, stream, token, request: returned, then_read: false };
                // SAFETY: the context gives each request room for a `usize`.
                unsafe { returned.cast::<usize>().write_unaligned(self.requests.begin(operation)) };
                Ok(false)
            }
        }
    }

    #[cold]
    fn error_for(&self, pe: Pe, status: ucs_status_t) -> Error {
        match explain(status) {
            cause if is_local(status) || pe == self.me => failure(format!("an operation on PE {pe} failed: {cause}")),
            cause => Error::PeerFailed { pe, cause: format!("UCX lost its connection: {cause}") },
        }
    }

    /// Starts a put, or else a get, and returns how many bytes it took on.
    ///
    /// # Safety
    /// As for [`try_put`](lamellae_core::Context::try_put) or [`try_get`](lamellae_core::Context::try_get).
    #[inline]
    pub(crate) unsafe fn transfer(
        &mut self,
        put: bool,
        stream: StreamId,
        (&RemoteSegment { pe, route: [serial, base], .. }, offset): (&RemoteSegment, usize),
        (buffer, len): (*mut u8, usize),
        done: &Completion,
    ) -> Result<usize> {
        if !self.requests.has_room(pe) {
            return Ok(0);
        }
        let ((endpoint, key), parameters) = (self.peers.route(pe, serial)?, self.worker.parameters());
        let is_staged = put && self.peers.has_flush_word(pe) && (len <= ALWAYS_STAGED || !is_writable(buffer));
        let (ucp, address) = (self.worker.ucp, base + offset as u64);
        let len = len.min(if is_staged { MAX_STAGED } else { MAX_CHUNK });
        let (buffer, done) = if is_staged {
            let bytes = &mut self.requests.next_buffers().bytes;
            bytes.resize(len, 0);
            // SAFETY: the caller vouches for the source. The slot keeps the copy until the operation ends.
            unsafe { racy::copy(buffer, bytes.as_mut_ptr(), len) };
            (bytes.as_mut_ptr(), None)
        } else {
            (buffer, Some((Kind::Transfer, done)))
        };
        // SAFETY: the caller vouches for both ranges, and the key was unpacked on this endpoint.
        let returned = unsafe {
            if put {
                self.requests.note_write(stream, pe);
                ucp.ucp_put_nbx(endpoint, buffer.cast(), len, address, key, &parameters)
            } else {
                ucp.ucp_get_nbx(endpoint, buffer.cast(), len, address, key, &parameters)
            }
        };
        self.track(returned, pe, Some(stream), done).map(|_| len)
    }

    /// # Safety
    /// As for [`try_atomic`](lamellae_core::Context::try_atomic).
    pub(crate) unsafe fn atomic(
        &mut self,
        stream: StreamId,
        (&RemoteSegment { pe, route: [serial, base], .. }, offset): (&RemoteSegment, usize),
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        let unsupported = || Error::Unsupported(format!("UCX has no atomic {:?} on {:?}", atomic.op, atomic.ty));
        let native = atomics::translate(atomic).ok_or_else(unsupported)?;
        if !self.requests.has_room(pe) {
            return Ok(false);
        }
        let ((endpoint, key), mut parameters) = (self.peers.route(pe, serial)?, self.worker.parameters());
        let words = &mut self.requests.next_buffers().words;
        words.clear();
        words.extend(native.words);
        let (operand, reply) = (words.as_mut_ptr(), words.as_mut_ptr().wrapping_add(1));
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        parameters.datatype = (atomic.ty.size() as u64) << UCP_DATATYPE_SHIFT | u64::from(UCP_DATATYPE_CONTIG);
        if fetch.is_some() || native.must_fetch {
            parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
            parameters.reply_buffer = reply.cast();
        } else {
            // Otherwise UCX 1.13 calls it complete even when it only joins a queue, which then has no bound.
            parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            self.requests.note_write(stream, pe);
        }
        let (ucp, address) = (self.worker.ucp, base + offset as u64);
        // SAFETY: the caller vouches for the word. The slot keeps both of ours until the operation ends.
        unsafe {
            let returned = ucp.ucp_atomic_op_nbx(endpoint, native.opcode, operand.cast(), 1, address, key, &parameters);
            let is_over = self.track(returned, pe, Some(stream), fetch.map(|fetch| (Kind::Fetch, fetch)))?;
            if let (true, Some(fetch)) = (is_over, fetch) {
                self.requests.finished.push((fetch.begin(), Some(reply.read())));
            }
        }
        Ok(true)
    }

    /// A put or a plain atomic ends when its source is reusable, so each PE that was written to is flushed. Over RDMA a
    /// flush shows only that the target's card has the data, so a read follows, which cannot pass it on the way to memory.
    pub(crate) fn quiet(&mut self, only: Option<StreamId>, done: &Completion) -> Result<()> {
        for stream in self.requests.streams(only) {
            let mut from = 0;
            while let Some(pe) = self.requests.take_written(stream, from) {
                let endpoint = self.peers.endpoint(pe)?;
                // SAFETY: the endpoint is open.
                let returned = unsafe { self.worker.ucp.ucp_ep_flush_nbx(endpoint, &self.worker.parameters()) };
                let (index, then_read) = (self.requests.next_slot(), self.peers.has_flush_word(pe));
                if !self.track(returned, pe, Some(stream), None)? {
                    self.requests.operation(index).into_iter().for_each(|flush| flush.then_read = then_read);
                } else if then_read {
                    let returned = self.read_flush_word(pe)?;
                    self.track(returned, pe, Some(stream), None)?;
                }
                from = pe;
            }
        }
        self.requests.watch(only, done);
        Ok(())
    }

    fn read_flush_word(&mut self, pe: Pe) -> Result<ucs_status_ptr_t> {
        let ((endpoint, key, address), sink) = (self.peers.flush_word(pe)?, &raw mut *self.requests.sink);
        // SAFETY: the flush word lives as long as its PE's worker, and the sink outlives this one.
        Ok(unsafe { self.worker.ucp.ucp_get_nbx(endpoint, sink.cast(), 8, address, key, &self.worker.parameters()) })
    }

    /// Ends the operation whose request has completed, unless it goes on as a read. That takes over its slot, so the
    /// quiets that wait for it keep waiting.
    #[inline]
    fn advance(&mut self, index: usize) -> Result<()> {
        if let Some(&mut Operation { pe, then_read: true, .. }) = self.requests.operation(index) {
            let returned = self.read_flush_word(pe)?;
            match (immediate(returned), self.requests.operation(index)) {
                (None, Some(operation)) => {
                    (operation.request, operation.then_read) = (returned, false);
                    // SAFETY: the context gives each request room for a `usize`.
                    unsafe { returned.cast::<usize>().write_unaligned(index) };
                    return Ok(());
                }
                (Some(status), _) if status != UCS_OK => return Err(self.error_for(pe, status)),
                _ => {}
            }
        }
        self.requests.end(index);
        Ok(())
    }

    /// Returns whether anything happened.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<bool> {
        // SAFETY: the worker is alive, and the events are not borrowed.
        self.is_drained = unsafe { self.worker.ucp.ucp_worker_progress(self.worker.handle()) } == 0;
        self.wake |= !self.is_drained;
        self.reap().map(|()| self.wake)
    }

    /// Deals with what the callbacks have seen.
    #[inline]
    pub(crate) fn reap(&mut self) -> Result<()> {
        let events = self.worker.events.borrow();
        let is_empty = events.completed.is_empty() && events.arrivals.answered.is_empty();
        let is_empty = is_empty && events.lost.is_none() && events.corrupt.is_none();
        drop(events);
        if is_empty { Ok(()) } else { self.reap_events() }
    }

    #[inline(never)]
    fn reap_events(&mut self) -> Result<()> {
        loop {
            let mut events = self.worker.events.borrow_mut();
            // A lost endpoint comes first, because UCX reports its flushes as having succeeded.
            if let Some((endpoint, status)) = events.lost {
                return Err(self.error_for(self.peers.owner_of(endpoint), status));
            }
            while let Some(slot) = events.arrivals.answered.pop() {
                self.requests.awaits_answer(slot).then(|| self.requests.end(slot)).ok_or_else(transfer::stray)?;
                self.wake = true;
            }
            let Some((request, status)) = events.completed.pop() else {
                return events.corrupt.take().map_or(Ok(()), Err);
            };
            drop(events);
            // SAFETY: the request is ours until it is freed, and `track` wrote its slot's index into it.
            let index = unsafe { request.cast::<usize>().read_unaligned() };
            if status != UCS_OK {
                return Err(self.error_for(self.requests.target_of(index).unwrap_or(self.me), status));
            }
            self.advance(index)?;
            self.wake = true;
            // SAFETY: it has completed, so freeing it runs no callback.
            unsafe { self.worker.ucp.ucp_request_free(request) };
        }
    }

    /// Returns whether the descriptor will announce the next event.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // UCX may be armed only after a pass that found nothing.
        if !std::mem::take(&mut self.is_drained) && self.poll()? {
            return Ok(false);
        }
        // SAFETY: the worker is alive, and the events are not borrowed.
        match unsafe { self.worker.ucp.ucp_worker_arm(self.worker.handle()) } {
            // Arming has used up the event, which another sleeper may have been counting on.
            UCS_ERR_BUSY => self.wake = true,
            status => check("ucp_worker_arm", status)?,
        }
        Ok(!self.wake)
    }

    /// Gives up on every operation, and returns their tokens. The worker is never driven again. It stays, so that keys
    /// can be destroyed before their endpoints, unless a network card may still be using a caller's buffer.
    ///
    /// UCX 1.13 aborts the process if a worker is destroyed while a peer's connection to it is half made, which only an
    /// orderly close rules out. So otherwise the worker is leaked, where nothing but driving it can move data.
    pub(crate) fn close(&mut self, is_orderly: bool) -> Vec<Token> {
        // SAFETY: each request is ours, and may be released before it completes.
        let tokens = self.requests.abandon(|request| unsafe { self.worker.ucp.ucp_request_free(request.as_ptr()) });
        if !is_orderly && !self.worker.context.has_rdma {
            self.worker.abandon();
        } else if tokens.iter().any(|&(kind, _)| kind == Kind::Transfer) {
            self.worker.destroy();
        }
        tokens.into_iter().map(|(_, token)| token).collect()
    }
}
