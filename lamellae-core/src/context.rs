//! A stream of operations.

use crate::backend::check_put_notify;
use crate::{Atomic, Completion, Error, Pe, RemoteSegment, Result};

/// One of the independent message queues into a PE. A full or unread lane never holds up another lane, a put, a get or
/// an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Lane {
    /// Short work that the receiver always takes promptly.
    Control,
    /// Work that the receiver may leave waiting, to push back on its senders.
    Bulk,
    /// Reserved for [`CommProgress::barrier`](crate::CommProgress::barrier).
    Barrier,
}

impl Lane {
    /// Every lane, indexed by its discriminant.
    pub const ALL: &[Self] = &[Self::Control, Self::Bulk, Self::Barrier];
}

/// The length of the message that is made of `parts`, or [`Error::MessageTooLarge`] if that is over `limit`.
#[inline]
pub fn message_len(parts: &[&[u8]], limit: usize) -> Result<usize> {
    // A sum of any number is vectorised, which is slow for the usual two.
    let len =
        if let [head, body] = parts { head.len() + body.len() } else { parts.iter().map(|part| part.len()).sum() };
    if len > limit { Err(Error::MessageTooLarge { len, limit }) } else { Ok(len) }
}

/// A stream of operations that is ordered and completed apart from other streams.
///
/// One thread normally issues the operations, and any other may call [`quiet`](Self::quiet) on its behalf. No call
/// blocks: one that has no room says so, and the caller [polls](crate::CommProgress::poll) and tries again. Operations
/// are unordered except by [`fence`](Self::fence) and [`quiet`](Self::quiet). Those in flight when the context is
/// dropped still finish. Local buffers need no registration or alignment, and a PE may target itself.
///
/// # Safety
/// An implementation touches only the memory that a call names, and a local buffer only until the operation's
/// [`Token`](crate::Token) is used or dropped, or [`force_shutdown`](crate::CommShutdown::force_shutdown) has returned.
pub unsafe trait Context: Send + Sync {
    /// Starts to copy `len` bytes, which is not zero, to `offset` in `target`. Returns how many leading bytes it took
    /// on; zero means "would block". `done` finishes when that much of the source is reusable, which may be before it
    /// is visible at the target.
    ///
    /// # Safety
    /// The range must lie inside `target`, which must be attached through this transport and stay alive until the put
    /// is visible. `source` must stay readable until `done` finishes.
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize>;

    /// Starts a put of `len` bytes, from one to [`max_put_notify`](crate::Caps::max_put_notify), that carries `notification`: a
    /// message on [`Lane::Control`], which the target's owner receives only once all the bytes are visible. Returns `false` for
    /// "would block". `done` finishes when the source is reusable. The target need not answer, so no quiet or fence covers it.
    ///
    /// # Safety
    /// As for [`try_put`](Self::try_put).
    unsafe fn try_put_notify(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        notification: [u8; 4],
        done: &Completion,
    ) -> Result<bool> {
        let _ = (target, offset, source, notification, done);
        check_put_notify(len, 0).map(|()| false)
    }

    /// Starts to copy `len` bytes, which is not zero, from `offset` in `source`. Returns how many leading bytes it took
    /// on; zero means "would block". `done` finishes when they have arrived.
    ///
    /// # Safety
    /// The range must lie inside `source`, which must be attached through this transport. It must stay alive, and
    /// `target` must stay writable, until `done` finishes.
    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize>;

    /// Starts an atomic operation that the [capabilities](crate::Caps::atomic_op) list. Returns `false` for "would
    /// block". With `fetch`, that finishes with the word's previous bits; a load and a compare-exchange need it.
    ///
    /// # Safety
    /// The word must be aligned and lie inside `target`, which must be attached through this transport and stay alive
    /// until the operation is visible.
    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool>;

    /// Sends the concatenation of `parts`, which may be empty, as one message, and keeps no reference to them. Returns
    /// `false` for "would block": what a receiver has not yet taken is bounded. Messages are reliable, and unordered
    /// with respect to each other and to puts.
    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool>;

    /// A hint that a short message to `pe` is being written, and that somebody waits for it. It has no visible effect.
    fn prepare_send(&self, _pe: Pe, _lane: Lane) {}

    /// Passes one message that has arrived on `lane`, through any context, to `sink` with its sender. Returns `false`
    /// if none is waiting, or if the transport lends one message at a time and a `sink` is running on that lane.
    /// `sink` may call back into the transport.
    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool>;

    /// `done` finishes when every put and atomic issued so far on this context is visible at its target, and every get
    /// has arrived.
    fn quiet(&self, done: &Completion) -> Result<()>;

    /// Puts and atomics issued after `done` finishes take effect at their target after those issued before this call
    /// to the same target.
    fn fence(&self, done: &Completion) -> Result<()> {
        self.quiet(done)
    }
}
