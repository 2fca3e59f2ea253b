//! The rendezvous protocol, for frames and collectives' messages that are too long to send eagerly. The sender builds the
//! payload in its staging heap, and sends a *ready-to-send* that says where it is. The receiver reads it in place if that
//! memory is mapped, or else gets it, and answers with a *finish*, after which the sender frees it.

mod fetch;
mod zero_copy;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

pub(crate) use fetch::Arrival;
use lamellae_core::{Context, Pe};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub(crate) use zero_copy::{MAX_ZERO_COPIES, Registration, ZeroCopy};

use crate::base::{Base, Channel, Event, Mode, Progress, Service, TICK, Tickets, unknown_kind};
use crate::codec::{self, take};
use crate::error::ThinResult;
use crate::memory::{Allocation, Memory, PoolKey, Shape};
use crate::{Error, Result};

/// The only message: the ticket of a payload that has been read.
const FINISH: u8 = 0;

/// Up to this many bytes between two zero-copy parts go in the ready-to-send, which saves a get.
const INLINE: usize = 256;

#[derive(Serialize, Deserialize)]
struct ReadyToSend {
    ticket: u64,
    /// The payload is these, one after another.
    pieces: Vec<Piece>,
}

#[derive(Serialize, Deserialize)]
enum Piece {
    Remote { key: PoolKey, start: usize, len: usize },
    Inline(Vec<u8>),
}

/// A block of the staging heap. The ranges that its zero-copy parts stand for are not written.
pub(crate) struct Payload {
    block: Allocation,
    /// In the order of their places.
    pub(crate) zero_copies: Vec<ZeroCopy>,
}

impl Payload {
    /// Its first byte. No other PE knows of it before it is [staged](Rendezvous::stage).
    pub(crate) fn base(&self) -> *mut u8 {
        self.block.pool.local().expect("a one-sided pool is local").as_ptr().wrapping_add(self.block.range.start)
    }

    /// Describes the first `len` bytes.
    ///
    /// # Safety
    /// Those that no zero-copy part stands for must have been written.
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
        for part in &self.zero_copies {
            let range = part.range();
            pieces.extend([
                own(at, range.start),
                Piece::Remote { key: part.registration.key(), start: 0, len: range.len() },
            ]);
            at = range.end;
        }
        pieces.push(own(at, len));
        pieces
    }
}

/// What an unread payload counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Account {
    /// A frame whose sender could have waited for room.
    Waited,
    /// A frame whose sender could not. These count against the backlog limit.
    Unwaited,
    Collective,
}

pub(crate) struct Rendezvous {
    base: Arc<Base>,
    channel: Channel,
    memory: Arc<Memory>,
    unread: Mutex<Tickets<(Payload, Account)>>,
    /// The size of those, by account.
    bytes: [AtomicUsize; 3],
    /// Signalled when one is freed.
    pub(crate) freed: Event,
    /// For the gets, so that the program's quiets do not wait for them.
    context: Box<dyn Context>,
    /// What is on its way here, oldest first. It stays until the service that it is for takes it.
    arrivals: Mutex<Vec<Arrival>>,
    has_arrivals: AtomicBool,
}

impl Rendezvous {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel, memory: &Arc<Memory>) -> Result<Arc<Self>> {
        let (unread, bytes, freed, arrivals, has_arrivals) = Default::default();
        let (context, base, memory) = (base.transport.open_context()?, base.clone(), memory.clone());
        Ok(Arc::new(Self { base, channel, memory, unread, bytes, freed, context, arrivals, has_arrivals }))
    }

    /// The size of the payloads that have not been read.
    #[inline]
    pub(crate) fn unread(&self, account: Account) -> usize {
        self.bytes[account as usize].load(Relaxed)
    }

    /// The same for all frames.
    #[inline]
    pub(crate) fn unread_frames(&self) -> usize {
        self.unread(Account::Waited) + self.unread(Account::Unwaited)
    }

    /// For a thread that may be about to compute. With software RMA, a frame's payload cannot be read until this PE makes progress.
    #[inline]
    pub(crate) fn serve_in_background(&self) {
        if self.base.software_rma && self.unread_frames() > 0 {
            self.base.engine.hand_over();
        }
    }

    /// A payload with room for `len` bytes. If it `is_needed`, this waits a moment for other PEs to give memory back.
    pub(crate) fn new_payload(&self, len: usize, is_needed: bool) -> Result<Payload> {
        let (heap, shape) = (&self.memory.staging, Shape { len: len.next_multiple_of(64), align: 64 });
        let block = match is_needed {
            // The caller holds its outbox, so it leaves progress to other threads.
            true => self.memory.allocate(heap, shape, |time| {
                std::thread::sleep(time);
                Ok(())
            }),
            false => heap.allocate_or_grow(&self.base.transport, shape),
        };
        Ok(Payload { block: block?, zero_copies: Vec::new() })
    }

    /// Keeps a payload of `len` bytes until it has been read, and returns its ready-to-send.
    ///
    /// # Safety
    /// The payload must have room for them, and those that no zero-copy part stands for must have been written.
    pub(crate) unsafe fn stage(&self, payload: Payload, len: usize, account: Account) -> Vec<u8> {
        self.bytes[account as usize].fetch_add(payload.block.range.len(), Relaxed);
        // SAFETY: the caller's promise.
        let pieces = unsafe { payload.pieces(len) };
        codec::to_vec(&ReadyToSend { ticket: self.unread.lock().issue((payload, account)), pieces })
    }

    /// Lets `pe` free a payload.
    fn send_finish(&self, pe: Pe, ticket: u64) -> Result<()> {
        self.base.engine.begin_work();
        self.channel.send(&self.base, pe, FINISH, &ticket.to_le_bytes())
    }
}

impl Service for Rendezvous {
    fn receive(&self, _: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        if kind != FINISH {
            return Err(unknown_kind(kind));
        }
        let found = self.unread.lock().redeem(take(&mut body)?);
        let (payload, account) = found.ok_or_else(|| Error::Decode("it frees an unknown payload".into()))?;
        let len = payload.block.range.len();
        drop(payload);
        self.bytes[account as usize].fetch_sub(len, Relaxed);
        self.base.sends.drained.fetch_add((account != Account::Collective).into(), Relaxed);
        self.freed.signal();
        self.base.engine.finish_work();
        Ok(())
    }

    #[inline]
    fn poll(&self, _: &impl Progress, _: Mode) -> ThinResult<bool> {
        Ok(self.has_arrivals.load(Relaxed) && self.advance_arrivals()?)
    }

    /// Room for another get wakes nobody.
    fn longest_sleep(&self, _: Mode) -> Duration {
        if self.has_arrivals.load(Relaxed) { TICK } else { Duration::MAX }
    }
}
