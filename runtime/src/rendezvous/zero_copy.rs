//! Zero-copy rendezvous: moving long data from or to where it is, instead of through the staging heap. It is used where the
//! transport has software RMA, because registering memory then costs less than copying it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;

use lamellae_core::{Completion, Pe, Segment, Transport};

use super::Rendezvous;
use crate::base::{Base, Wakeup};
use crate::memory::{Pool, PoolKey};
use crate::{Bytes, Result};

/// The most zero-copy parts in one payload, so that its ready-to-send fits in a message.
pub(crate) const MAX_ZERO_COPIES: usize = 4;

/// Memory that peers can reach for as long as this lives.
pub(crate) struct Registration {
    segment: Segment,
    transport: Arc<dyn Transport>,
}

impl Registration {
    /// # Safety
    /// The memory must outlive the result, and tolerate what peers do with its key. Drop it only when they have finished, have
    /// not been told the key, or the transport has closed.
    pub(crate) unsafe fn new(base: &Base, memory: NonNull<[u8]>) -> Option<Self> {
        // SAFETY: the caller's promise.
        let segment = unsafe { base.transport.register(memory.cast(), memory.len()) }.ok()?;
        Some(Self { segment, transport: base.transport.clone() })
    }

    pub(crate) fn key(&self) -> PoolKey {
        PoolKey::of(&self.segment)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { self.transport.destroy_segment(self.segment.id) };
    }
}

/// A part of a payload that its receiver gets from where it is. Drop it only when it has been read, has not been announced,
/// or the transport has closed.
pub(crate) struct ZeroCopy {
    /// Its place in the payload.
    at: usize,
    pub(super) registration: Registration,
    bytes: Bytes,
}

impl ZeroCopy {
    /// Lends `bytes` to `pe`, if they are a [`Bytes`] that is being encoded, and lending costs less than a copy.
    pub(crate) fn new(base: &Base, pe: Pe, at: usize, bytes: &[u8]) -> Option<Self> {
        // A frame that fits in a message is sent as it lies, so it must have no holes.
        let bytes = Bytes::being_encoded(bytes)
            .filter(|it| base.software_rma && base.is_far(pe) && it.len() > base.max_message)?;
        // SAFETY: the zero-copy part keeps the bytes, which cannot change while they are shared. Their receiver only reads them.
        let registration = unsafe { Registration::new(base, NonNull::from(&*bytes)) }?;
        Some(Self { at, registration, bytes })
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.at..self.at + self.bytes.len()
    }
}

impl Rendezvous {
    /// Puts `source` in the [registered](Registration) memory of `pe` that has `key`, and waits until it is there.
    ///
    /// # Safety
    /// If this fails or is dropped unfinished, the transport must be closed before `source` is let go.
    pub(crate) async unsafe fn put(
        &self,
        (pe, key): (Pe, &PoolKey),
        source: &[u8],
        describe: impl Fn() -> String,
    ) -> Result<()> {
        let (pool, done) = (Pool::attach(&self.base.transport, pe, key, source.len())?, Completion::new());
        // On AMD's Zen 3 the kernel's copies are many times slower if the target is 1 to 31 bytes further into its page than the
        // source. A header in an idle socket gives most buffers that shift, so the put starts halfway through a page instead.
        let cut = ((source.len() / 8192) * 4096 + 2048).min(source.len());
        let (pool, done, mut left) = (&pool, &done, [cut..source.len(), 0..cut]);
        let start_rest = move || {
            while let Some(range) = left.iter_mut().find(|range| range.start < range.end) {
                let (route, at, rest) = (&pool.routes[0], range.start, &source[range.clone()]);
                // SAFETY: the pool was attached for this range, and the caller keeps the source.
                match unsafe { self.context.try_put(&route.segment, route.skew + at, rest.as_ptr(), rest.len(), done) }?
                {
                    0 => return Ok(None),
                    taken => range.start += taken,
                }
                // Deadlock detection counts no puts.
                self.base.engine.stir();
            }
            Ok(Some(self.context.quiet(done)?))
        };
        self.base.until(Wakeup::Poll, &describe, start_rest).await?;
        let is_done = || if let Poll::Ready(status) = done.status() { Ok(Some(status?)) } else { Ok(None) };
        self.base.until(Wakeup::Transport, &describe, is_done).await.map(drop)
    }
}
