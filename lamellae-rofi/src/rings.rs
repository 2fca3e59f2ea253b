//! Messages, carried by puts.
//!
//! Every PE has a ring for each sender and lane, and the sender builds its frames in a copy of that ring. A frame is its
//! length, its bytes and an end mark, and travels in one put. The providers write a put in order and a free ring is all
//! zeroes, so a frame whose end mark shows is whole. A frame never wraps: it runs on into slack after the ring. The receiver
//! tells the sender how far it has read at every quarter of the ring.

use std::sync::Arc;

use lamellae_core::{Error, Lane, Pe, Result};

use crate::arena::Arena;
use crate::wire::{Source, Wire};

pub(crate) const MAX_MESSAGE: usize = 32 << 10;
const RING: usize = 128 << 10;
/// A ring with its slack.
const SPAN: usize = RING + MAX_MESSAGE + 4096;
const LANES: usize = Lane::ALL.len();
const END_MARK: u64 = u64::MAX;
/// The bytes that each peer has for its control words: how far it has read each lane, and its FIN, which says that it is
/// shutting down. The probe word comes before the first peer's.
const CONTROL: usize = 8 * (LANES + 1);

/// How much of the start of the arena the transport keeps for itself. It is a whole number of pages on every kernel.
pub(crate) fn reserved(pes: usize) -> usize {
    (rings_start(pes) + pes * LANES * 2 * SPAN).next_multiple_of(64 << 10)
}

fn rings_start(pes: usize) -> usize {
    ((pes + 1) * CONTROL).next_multiple_of(4096)
}

fn control_word(from: Pe, index: usize) -> usize {
    (from + 1) * CONTROL + 8 * index
}

fn frame_len(message: usize) -> usize {
    message.next_multiple_of(8) + 16
}

/// The bytes that have passed through the two rings between this PE and another.
#[derive(Clone, Copy, Default)]
struct Counts {
    sent: usize,
    /// How far the peer is known to have read.
    freed: usize,
    read: usize,
    reported: usize,
}

/// Peers write this memory only inside ROFI's calls, which are made under the lock that guards this too.
pub(crate) struct Rings {
    me: Pe,
    arena: Arc<Arena>,
    counts: Vec<[Counts; LANES]>,
    /// For each lane, the sender to look at first.
    next_sender: [Pe; LANES],
}

impl Rings {
    /// `arena` must be at least [`reserved`] bytes long.
    pub(crate) fn new(me: Pe, pes: usize, arena: Arc<Arena>) -> Self {
        assert!(arena.len >= reserved(pes));
        Self { me, arena, counts: vec![Default::default(); pes], next_sender: [0; LANES] }
    }

    /// Where the frame goes that follows `count` bytes from `pe`. One for `pe` is built [`SPAN`] further on.
    fn slot(&self, pe: Pe, lane: Lane, count: usize) -> usize {
        rings_start(self.counts.len()) + (pe * LANES + lane as usize) * 2 * SPAN + count % RING
    }

    fn word(&self, offset: usize) -> u64 {
        // SAFETY: every caller names an aligned word of the reserved range.
        unsafe { self.arena.at(offset).cast::<u64>().read() }
    }

    /// Sends `parts`, which are `len` bytes in all and at most [`MAX_MESSAGE`], if there is room.
    pub(crate) fn send(&mut self, wire: &mut Wire, pe: Pe, lane: Lane, parts: &[&[u8]], len: usize) -> Result<bool> {
        let (freed, size) = (self.word(control_word(pe, lane as usize)) as usize, frame_len(len));
        let counts = &mut self.counts[pe][lane as usize];
        // A control word that has half arrived reads as less than it will.
        counts.freed = counts.freed.max(freed);
        let sent = counts.sent;
        if sent + size > counts.freed.saturating_add(RING) || !wire.has_room(pe)? {
            return Ok(false);
        }
        counts.sent += size;
        // SAFETY: the ring has slack for the longest frame, and the receiver has taken the frames that were here before.
        let frame = unsafe { std::slice::from_raw_parts_mut(self.arena.at(self.slot(pe, lane, sent) + SPAN), size) };
        frame[..8].copy_from_slice(&(len as u64).to_le_bytes());
        parts.iter().fold(8, |at, part| {
            frame[at..at + part.len()].copy_from_slice(part);
            at + part.len()
        });
        frame[size - 8..].copy_from_slice(&END_MARK.to_le_bytes());
        // SAFETY: the same holds for the receiver's ring, and the frame stays as it is until it has been taken.
        unsafe { wire.put(pe, self.slot(self.me, lane, sent), frame.as_ptr(), size, Source::Frame) }?;
        Ok(true)
    }

    /// The length of the next message from `pe`, if it has arrived or is impossibly long. While a length has half arrived,
    /// all that follows it is still zero.
    fn peek(&self, pe: Pe, lane: Lane) -> Option<usize> {
        let at = self.slot(pe, lane, self.counts[pe][lane as usize].read);
        let len = self.word(at) as usize;
        (len > MAX_MESSAGE || self.word(at + frame_len(len) - 8) == END_MARK).then_some(len)
    }

    pub(crate) fn has_message(&self, lane: Lane) -> bool {
        (0..self.counts.len()).any(|pe| self.peek(pe, lane).is_some())
    }

    pub(crate) fn receive(&mut self, wire: &mut Wire, lane: Lane) -> Result<Option<(Pe, Vec<u8>)>> {
        let next_sender = self.next_sender[lane as usize];
        let next =
            (next_sender..self.counts.len()).chain(0..next_sender).find_map(|pe| Some((pe, self.peek(pe, lane)?)));
        let Some((pe, len)) = next else { return Ok(None) };
        if len > MAX_MESSAGE {
            return Err(Error::Corrupt(format!("PE {pe} sent a message that claims {len} bytes")));
        }
        self.next_sender[lane as usize] = pe + 1;
        let at = self.slot(pe, lane, self.counts[pe][lane as usize].read);
        // SAFETY: the frame lies in its ring and slack, and its sender leaves it alone until it is reported as read.
        let frame = unsafe { std::slice::from_raw_parts_mut(self.arena.at(at), frame_len(len)) };
        let message = frame[8..8 + len].to_vec();
        frame.fill(0);
        let counts = &mut self.counts[pe][lane as usize];
        counts.read += frame.len();
        if counts.read - counts.reported >= RING / 4 {
            counts.reported = counts.read;
            // SAFETY: the word is this PE's among the control words.
            unsafe { wire.put_control(pe, control_word(self.me, lane as usize), counts.read as u64) }?;
        }
        Ok(Some((pe, message)))
    }

    /// Tells every PE that this one has completed its operations, and will start no more.
    pub(crate) fn send_fin(&self, wire: &mut Wire) -> Result<()> {
        // SAFETY: the word is this PE's among the control words.
        (0..self.counts.len())
            .try_for_each(|pe| unsafe { wire.put_control(pe, control_word(self.me, LANES), END_MARK) })
    }

    pub(crate) fn has_sent_fin(&self, pe: Pe) -> bool {
        self.word(control_word(pe, LANES)) == END_MARK
    }
}
