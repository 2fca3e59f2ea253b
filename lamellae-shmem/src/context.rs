//! Puts, gets, atomics and messages. Each is done when its call returns.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, fence};

use lamellae_core::{Atomic, Completion, Context, Error, Lane, Pe, RemoteSegment, Result, racy};

use crate::node::Node;
use crate::prefetch::prefetch_for_write;

pub(crate) struct ShmemContext {
    node: Arc<Node>,
    /// After a message that somebody waited for, the next slot in the same inbox; or null. The next message that arrives here is
    /// likely to be followed by one that goes there. It is only ever prefetched.
    likely_slot: AtomicPtr<u8>,
}

impl ShmemContext {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { node, likely_slot: AtomicPtr::default() }
    }

    /// The address of `offset` in `segment`, for an access that moves `len` bytes.
    fn reach(&self, segment: &RemoteSegment, offset: usize, len: usize) -> Result<*mut u8> {
        self.node.check()?;
        self.node.bytes_moved.fetch_add(len as u64, Relaxed);
        Ok(segment.direct.ok_or(Error::Unreachable(segment.pe))?.as_ptr().wrapping_add(offset))
    }
}

// SAFETY: every operation touches only the ranges that it is given, and only before it returns.
unsafe impl Context for ShmemContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        _: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { racy::copy(source, self.reach(target, offset, len)?, len) };
        Ok(len)
    }

    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        _: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { racy::copy(self.reach(source, offset, len)?, target, len) };
        fence(Acquire);
        Ok(len)
    }

    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        // SAFETY: the caller vouches for the word.
        let old = unsafe { atomic.apply(self.reach(target, offset, atomic.ty.size())?) };
        if let Some(fetch) = fetch {
            fetch.begin().finish_with(old);
        }
        Ok(true)
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        self.node.check()?;
        let Some(len) = self.node.inbox(pe)?.try_push(self.node.me, lane, parts)? else { return Ok(false) };
        self.node.bytes_moved.fetch_add(len as u64, Relaxed);
        Ok(true)
    }

    fn prepare_send(&self, pe: Pe, lane: Lane) {
        if let Ok(inbox) = self.node.inbox(pe) {
            self.likely_slot.store(inbox.prepare_push(lane).cast_mut(), Relaxed);
        }
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        struct Receiving<'a>(&'a AtomicBool);
        impl Drop for Receiving<'_> {
            fn drop(&mut self) {
                self.0.store(false, Release);
            }
        }

        let (inbox, receiving) = (self.node.own_inbox(), &self.node.receiving[lane as usize]);
        if !inbox.has_message(lane) {
            return Ok(false);
        }
        // This must come straight after the look: the CPU then starts it speculatively, while the message is still on its way.
        if let slot = self.likely_slot.load(Relaxed)
            && !slot.is_null()
        {
            prefetch_for_write(slot);
            self.likely_slot.store(null_mut(), Relaxed);
        }
        if receiving.swap(true, Acquire) {
            return Ok(false);
        }
        let _receiving = Receiving(receiving);
        // SAFETY: this thread has set the lane's `receiving` flag, so it is the only receiver.
        unsafe { inbox.try_pop(lane, self.node.arenas.len(), sink) }
    }

    fn quiet(&self, _: &Completion) -> Result<()> {
        fence(SeqCst);
        self.node.check()
    }
}
