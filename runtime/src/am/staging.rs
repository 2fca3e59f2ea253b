//! Frames too long for a message. The sender builds one in its staging heap and says where it is; the receiver reads it
//! in place if that memory is mapped, or else gets it, and then lets the sender free it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Completion, Lane, Pe};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::wire::{Header, STAGED};
use crate::codec::{self, MAX_VALUE, take};
use crate::context::Direction;
use crate::error::ThinResult;
use crate::heap::{Allocation, Heap, Pool, PoolKey, Route};
use crate::progress::{Control, Tickets, may_wait};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// The most that is allocated for a frame on the word of its notice.
const BELIEVED: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Notice {
    ticket: u64,
    key: PoolKey,
    start: usize,
    len: usize,
}

pub(crate) struct Staging {
    pub(crate) heap: Arc<Heap>,
    /// Each unread frame, and whether its sender was unable to wait for room.
    unread: Mutex<Tickets<(Allocation, bool)>>,
    bytes: AtomicUsize,
    unwaited: AtomicUsize,
}

impl Staging {
    pub(super) fn new() -> Self {
        Self { heap: Heap::new(4 << 20), unread: Mutex::default(), bytes: 0.into(), unwaited: 0.into() }
    }

    /// The size of the frames that have not been read.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// The part of that which counts against the backlog limit.
    #[inline]
    pub(super) fn unwaited(&self) -> usize {
        self.unwaited.load(Relaxed)
    }
}

impl Runtime {
    /// Tells `pe` of the frame in the first `len` bytes of `block`.
    pub(super) fn send_staged(&self, pe: Pe, block: Allocation, len: usize) -> Result<()> {
        let (staging, unwaited) = (&self.ams.staging, !may_wait());
        staging.bytes.fetch_add(block.range.len(), Relaxed);
        staging.unwaited.fetch_add(if unwaited { block.range.len() } else { 0 }, Relaxed);
        let (key, start) = (block.pool.key().cloned().expect("a one-sided pool has a key"), block.range.start);
        let ticket = staging.unread.lock().issue((block, unwaited));
        let notice = codec::to_vec(&Notice { ticket, key, start, len });
        let header: Header = [STAGED, 1, notice.len() as u32];
        Ok(self.post.send(pe, Lane::Bulk, &[bytemuck::bytes_of(&header), &notice])?)
    }

    /// Passes the frame that `notice` describes to `read`.
    pub(super) fn read_staged(
        &self,
        from: Pe,
        notice: &[u8],
        read: impl FnOnce(&[u8]) -> ThinResult<()>,
    ) -> Result<()> {
        let Notice { ticket, key, start, len } = codec::from_slice(notice)?;
        // One value, the smaller ones before it, and a table that is no longer than a value.
        let end = start.checked_add(len).filter(|_| len <= 2 * MAX_VALUE + self.max_message);
        let end = end.ok_or_else(|| Error::Decode(format!("a frame claims {len} bytes")))?;
        let pool = Pool::attach(&self.transport, from, &key, end)?;
        let route = &pool.routes[0];
        if let Some(base) = route.direct {
            // SAFETY: the range is inside the attached segment, and its owner leaves it alone until it hears from us.
            read(unsafe { std::slice::from_raw_parts(base.as_ptr().add(start), len) })?;
        } else {
            // The key comes from the message too, so only the owner's answer shows that a long frame is really there.
            if len > BELIEVED {
                self.fetch(route, end - 1, 1)?;
            }
            read(&self.fetch(route, start, len)?)?;
        }
        self.engine.begin_work();
        self.post.control(from, Control::Unstage, &ticket.to_le_bytes())
    }

    /// Gets bytes that lie inside the pool of `route`.
    fn fetch(&self, route: &Route, start: usize, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, done) = (Vec::<u8>::with_capacity(len), Completion::new());
        // SAFETY: both ranges are `len` long, and after `settle` the transport has filled the vector or let go of it.
        unsafe {
            self.start_transfer(&self.thread()?.stream, Direction::Get, route, start, bytes.as_mut_ptr(), len, &done)?;
            self.settle("receiving a large message", &done)?;
            bytes.set_len(len);
        }
        Ok(bytes)
    }

    /// Frees a frame that its receiver has read.
    pub(crate) fn unstage(&self, mut body: &[u8]) -> Result<()> {
        let staging = &self.ams.staging;
        let frame = staging.unread.lock().redeem(take(&mut body)?);
        let (block, unwaited) = frame.ok_or_else(|| Error::Decode("it frees an unknown frame".into()))?;
        let len = block.range.len();
        drop(block);
        staging.bytes.fetch_sub(len, Relaxed);
        staging.unwaited.fetch_sub(if unwaited { len } else { 0 }, Relaxed);
        self.post.drained.fetch_add(1, Relaxed);
        self.engine.finish_work();
        Ok(())
    }
}
