//! Zero-copy rendezvous: moving long data from or to where it is, instead of through the staging heap. It is used where the
//! transport has software RMA, because registering memory then costs less than copying it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;

use lamellae_core::{Completion, Lane, Pe, Segment, Transport};

use super::Rendezvous;
use crate::base::{Base, Wakeup};
use crate::memory::{Pool, PoolKey, Route};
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

/// The puts that a block of `len` bytes is made of, in order, if the transport takes up to `longest` bytes in one.
fn puts_of(len: usize, longest: usize) -> impl Iterator<Item = Range<usize>> {
    // On AMD's Zen 3 the kernel's copies are many times slower if the target is 1 to 31 bytes further into its page than the
    // source. A header in an idle socket gives most buffers that shift, so the block starts halfway through a page instead.
    // Where it needs several puts anyway, what is left for last is about the short one.
    let last = if len > longest { len % longest } else { len / 2 };
    let cut = ((last + 2048).next_multiple_of(4096) - 2048).min(len);
    let pieces = move |half: Range<usize>| half.clone().step_by(longest).map(move |at| at..half.end.min(at + longest));
    [cut..len, 0..cut].into_iter().flat_map(pieces)
}

impl Rendezvous {
    /// How many notifications come with a [put](Self::put) of `len` bytes.
    pub(crate) fn notifications_of(&self, len: usize) -> usize {
        match self.base.transport.caps().max_put_notify {
            0 => 1,
            longest => puts_of(len, longest).count(),
        }
    }

    /// Puts `source` in the [registered](Registration) memory of `pe` that has `key`, and waits until the source is free. Once `pe`
    /// has had the control message `notification` [so many times](Self::notifications_of), all of it is there.
    ///
    /// # Safety
    /// If this fails or is dropped unfinished, the transport must be closed before `source` is let go.
    pub(crate) async unsafe fn put(
        &self,
        (pe, key): (Pe, &PoolKey),
        source: &[u8],
        notification: [u8; 4],
        describe: impl Fn() -> String,
    ) -> Result<()> {
        let (base, context, longest) = (&self.base, &self.context, self.base.transport.caps().max_put_notify);
        let (pool, done, notifies) =
            (Pool::attach(&base.transport, pe, key, source.len())?, Completion::new(), longest > 0);
        let (Route { segment, skew, .. }, done) = (&pool.routes[0], &done);
        // Deadlock detection counts no puts, but it takes these to be in flight from now on.
        base.engine.count_control(self.notifications_of(source.len()) as i64);
        for mut left in puts_of(source.len(), if notifies { longest } else { source.len() }) {
            let start_rest = || {
                while !left.is_empty() {
                    let (at, bytes, len) = (skew + left.start, source[left.clone()].as_ptr(), left.len());
                    // SAFETY: the pool was attached for this range, and the caller keeps the source.
                    let taken = unsafe {
                        match notifies {
                            true => {
                                len * usize::from(context.try_put_notify(
                                    segment,
                                    at,
                                    bytes,
                                    len,
                                    notification,
                                    done,
                                )?)
                            }
                            false => context.try_put(segment, at, bytes, len, done)?,
                        }
                    };
                    if taken == 0 {
                        return Ok(None);
                    }
                    left.start += taken;
                }
                Ok(Some(()))
            };
            base.until(Wakeup::Poll, &describe, start_rest).await?;
        }
        if !notifies {
            context.quiet(done)?;
        }
        let is_done = || if let Poll::Ready(status) = done.status() { Ok(Some(status?)) } else { Ok(None) };
        base.until(Wakeup::Transport, &describe, is_done).await?;
        let has_told = || Ok((notifies || context.try_send(pe, Lane::Control, &[&notification])?).then_some(()));
        base.until(Wakeup::Poll, &describe, has_told).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_covered_once_by_puts_that_fit_and_starts_halfway_through_a_page() {
        for (len, longest) in [8192, 12_289, 387_072, 774_144, 1 << 20, 40 << 20]
            .into_iter()
            .flat_map(|len| [4096, 387_072, 16 << 20].map(|longest| (len, longest)))
        {
            let mut puts = Vec::from_iter(puts_of(len, longest));
            assert!(puts[0].start % 4096 == 2048 && puts.len() <= len.div_ceil(longest) + 2, "{len} by {longest}");
            puts.sort_by_key(|put| put.start);
            let end = puts
                .iter()
                .try_fold(0, |at, put| (put.start == at && (1..=longest).contains(&put.len())).then_some(put.end));
            assert_eq!(end, Some(len), "{len} by {longest}");
        }
    }
}
