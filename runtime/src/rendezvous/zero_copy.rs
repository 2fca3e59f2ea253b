//! Zero-copy rendezvous: letting a receiver get a long payload from where it is, instead of from a copy in the staging heap.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::{Pe, Segment, Transport};

use crate::Bytes;
use crate::base::Base;
use crate::memory::PoolKey;

/// The most zero-copy parts in one payload, so that its ready-to-send fits in a message.
pub(crate) const MAX_ZERO_COPIES: usize = 4;

/// A payload that is registered with the transport. Drop it only when it has been read, has not been announced, or the
/// transport has closed.
pub(crate) struct ZeroCopy {
    /// Its place in the payload.
    at: usize,
    bytes: Bytes,
    segment: Segment,
    transport: Arc<dyn Transport>,
}

impl ZeroCopy {
    /// Lends `bytes` to `pe`, if they are a [`Bytes`] that is being encoded, and lending costs less than a copy.
    pub(crate) fn new(base: &Base, pe: Pe, at: usize, bytes: &[u8]) -> Option<Self> {
        // A frame that fits in a message is sent as it lies, so it must have no holes.
        let bytes = Bytes::being_encoded(bytes)
            .filter(|it| base.software_rma && base.is_far(pe) && it.len() > base.max_message)?;
        // SAFETY: the zero-copy part keeps the bytes, which cannot change while they are shared. Their receiver only reads them.
        let segment = unsafe { base.transport.register(NonNull::from(&*bytes).cast(), bytes.len()) }.ok()?;
        Some(Self { at, bytes, segment, transport: base.transport.clone() })
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.at..self.at + self.bytes.len()
    }

    pub(super) fn key(&self) -> PoolKey {
        PoolKey::of(&self.segment)
    }
}

impl Drop for ZeroCopy {
    fn drop(&mut self) {
        // SAFETY: see the type.
        unsafe { self.transport.destroy_segment(self.segment.id) };
    }
}
