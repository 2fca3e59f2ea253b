//! Parcels: frames and letters that are too long for a message. The sender builds one in its staging heap and sends a
//! notice of where it is. The receiver reads it in place if that memory is mapped, or else gets it, and then lets the
//! sender free it.

mod arrival;
mod loan;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use arrival::Arrival;
use lamellae_core::Pe;
pub(crate) use loan::{Loan, MAX_LOANS};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::codec::{self, take};
use crate::heap::{Allocation, Heap, PoolKey, Shape};
use crate::progress::{Control, Tickets};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// Up to this many bytes between two loans go in the notice, which saves a get.
const INLINE: usize = 256;

#[derive(Serialize, Deserialize)]
struct Notice {
    ticket: u64,
    /// The parcel is these, one after another.
    pieces: Vec<Piece>,
}

#[derive(Serialize, Deserialize)]
enum Piece {
    Remote { key: PoolKey, start: usize, len: usize },
    Inline(Vec<u8>),
}

/// A block of the staging heap. The ranges that its loans stand for are not written.
pub(crate) struct Parcel {
    block: Allocation,
    /// In the order of their places.
    pub(crate) loans: Vec<Loan>,
}

impl Parcel {
    /// Its first byte. No other PE knows of it before it is [staged](Runtime::stage).
    pub(crate) fn base(&self) -> *mut u8 {
        self.block.pool.local().expect("a one-sided pool is local").as_ptr().wrapping_add(self.block.range.start)
    }

    /// Describes the first `len` bytes.
    ///
    /// # Safety
    /// Those that no loan stands for must have been written.
    unsafe fn pieces(&self, len: usize) -> Vec<Piece> {
        let own = |from: usize, to: usize| match to - from {
            // SAFETY: the caller's promise.
            len @ ..=INLINE => Piece::Inline(unsafe { std::slice::from_raw_parts(self.base().add(from), len) }.into()),
            len => {
                let key = self.block.pool.key().cloned().expect("a one-sided pool has a key");
                Piece::Remote { key, start: self.block.range.start + from, len }
            }
        };
        let (mut pieces, mut at) = (Vec::new(), 0);
        for loan in &self.loans {
            let range = loan.range();
            pieces.extend([own(at, range.start), Piece::Remote { key: loan.key(), start: 0, len: range.len() }]);
            at = range.end;
        }
        pieces.push(own(at, len));
        pieces
    }
}

/// What an unread parcel counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Account {
    /// A frame whose sender could have waited for room.
    Waited,
    /// A frame whose sender could not. These count against the backlog limit.
    Unwaited,
    Letter,
}

pub(crate) struct Staging {
    pub(crate) heap: Arc<Heap>,
    unread: Mutex<Tickets<(Parcel, Account)>>,
    bytes: [AtomicUsize; 3],
    arrivals: arrival::Arrivals,
}

impl Staging {
    pub(crate) fn new() -> Self {
        let (unread, bytes, arrivals) = Default::default();
        Self { heap: Heap::new(4 << 20), unread, bytes, arrivals }
    }

    /// The size of the parcels that have not been read.
    #[inline]
    pub(crate) fn unread(&self, account: Account) -> usize {
        self.bytes[account as usize].load(Relaxed)
    }
}

impl Runtime {
    /// A parcel with room for `len` bytes.
    pub(crate) fn new_parcel(&self, len: usize) -> Result<Parcel> {
        let shape = Shape { len: len.next_multiple_of(64), align: 64 };
        Ok(Parcel { block: self.staging.heap.allocate_or_grow(&self.transport, shape)?, loans: Vec::new() })
    }

    /// Keeps a parcel of `len` bytes until it has been read, and returns the notice to send.
    ///
    /// # Safety
    /// The parcel must have room for them, and those that no loan stands for must have been written.
    pub(crate) unsafe fn stage(&self, parcel: Parcel, len: usize, account: Account) -> Vec<u8> {
        self.staging.bytes[account as usize].fetch_add(parcel.block.range.len(), Relaxed);
        // SAFETY: the caller's promise.
        let pieces = unsafe { parcel.pieces(len) };
        codec::to_vec(&Notice { ticket: self.staging.unread.lock().issue((parcel, account)), pieces })
    }

    /// Frees a parcel that its receiver has read.
    pub(crate) fn unstage(&self, mut body: &[u8]) -> Result<()> {
        let found = self.staging.unread.lock().redeem(take(&mut body)?);
        let (parcel, account) = found.ok_or_else(|| Error::Decode("it frees an unknown parcel".into()))?;
        let len = parcel.block.range.len();
        drop(parcel);
        self.staging.bytes[account as usize].fetch_sub(len, Relaxed);
        self.post.drained.fetch_add((account != Account::Letter).into(), Relaxed);
        self.engine.finish_work();
        Ok(())
    }

    /// Lets `pe` free a parcel.
    fn release_parcel(&self, pe: Pe, ticket: u64) -> Result<()> {
        self.engine.begin_work();
        self.post.control(pe, Control::Unstage, &ticket.to_le_bytes())
    }
}
