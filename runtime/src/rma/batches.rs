//! The origin's side of software RMA: which batches are open, when they leave, and which have yet to be acknowledged.
//!
//! A packet costs far more than an operation, so there are few of them. As a rule the first operation after a pass leaves at
//! once, and those that follow it wait for the next pass. An ack covers all earlier batches, and rides on any batch the other way. One
//! is sent by itself only if a batch asks for it.

use std::collections::{BTreeMap, VecDeque};

use lamellae_core::{Completion, Epoch, Ledger, Pe, Token};

use super::software::{Header, Request};
use crate::codec::take_slice;
use crate::{Error, Result};

/// How many batches may be unacknowledged, which bounds what their targets may have to queue. Past half of that, each asks
/// for an ack. As many again are kept for PEs that owe none, so that one which is stopped holds up no other.
pub(super) const WINDOW: usize = 240;

/// So many flags to one PE between two passes leave at once. More are a stream, of which ever fewer do.
const PROMPT_FLAGS: usize = 16;

/// A quiet asks for a missing ack with an empty batch, which has this stream. Only a quiet of every stream waits for those.
const NO_STREAM: u64 = 0;

/// A batch that is ready to be sent, and its target.
pub(super) type Sealed = (Pe, Vec<u8>);

/// A get or an atomic that awaits `len` bytes of its batch's ack.
struct Fetch {
    token: Token,
    len: usize,
    /// The address that a get fills.
    target: Option<usize>,
}

struct Batch {
    /// Room for its header, and its records, until it is sent.
    bytes: Vec<u8>,
    /// Its place among the batches to its target, from 1, once it is sent.
    number: u64,
    stream: u64,
    epoch: Epoch,
    fetches: Vec<Fetch>,
    fetched_len: usize,
}

#[derive(Default)]
struct Peer {
    /// The numbers of the last batch that went to it, and of the last that asked for an ack.
    sent: u64,
    asked: u64,
    /// How many batches to it are open.
    open: usize,
    unacknowledged: VecDeque<Batch>,
    /// How many have gone to it since the last quiet, and how many went before that one. Programs repeat themselves, so the
    /// batch that makes them equal asks for an ack, which saves the next quiet a packet.
    since_quiet: usize,
    before_quiet: usize,
    /// The number of the last of its own batches that has been performed here.
    performed: u64,
    /// The number of a pass, and how many flags have been added for it since then.
    flags: (u64, usize),
}

impl Peer {
    fn owes_ack(&self) -> bool {
        self.unacknowledged.front().is_some_and(|first| first.number <= self.asked)
    }
}

#[derive(Default)]
struct StreamState {
    ledger: Ledger,
    /// It has had a fence, and the batches before that may be unacknowledged.
    is_fenced: bool,
}

/// What has happened since the last pass.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pace {
    #[default]
    Idle,
    /// There have been operations, and perhaps a put of *data*: more than the one word that a PE can wait for.
    Streaming { has_data: bool },
    /// And then a fence. The next is probably a flag that its target is waiting for, so it leaves at once.
    Fenced,
}

#[derive(Default)]
pub(super) struct Batches {
    /// By stream and target.
    open: BTreeMap<(u64, Pe), Batch>,
    /// How many are open or unacknowledged.
    count: usize,
    peers: BTreeMap<Pe, Peer>,
    /// The peers that have been sent a batch since the last quiet.
    recent: Vec<Pe>,
    /// There are no more of these than threads and contexts at one time.
    streams: BTreeMap<u64, StreamState>,
    pace: Pace,
    passes: u64,
    /// The last data was followed by a fence, so the next waits to share a packet with its flag.
    holds_data: bool,
}

/// What became of a request.
pub(super) enum Added {
    /// The window is full.
    Refused,
    /// It is in a batch that stays open.
    Waiting,
    /// Its batch is to be sent now, because somebody may be waiting for it.
    Due(Sealed),
    /// Its batch is to be sent now, because it has no room for another.
    Full(Sealed),
}

impl Batches {
    fn open(&mut self, stream: u64, pe: Pe) -> &mut Batch {
        self.open.entry((stream, pe)).or_insert_with(|| {
            self.count += 1;
            self.peers.entry(pe).or_default().open += 1;
            let (epoch, mut bytes) = (self.streams.entry(stream).or_default().ledger.issue(), Vec::with_capacity(128));
            bytes.resize(size_of::<Header>(), 0);
            Batch { bytes, number: 0, stream, epoch, fetches: Vec::new(), fetched_len: 0 }
        })
    }

    fn has_room(&self, stream: u64, pe: Pe) -> bool {
        self.count < WINDOW
            || self.open.contains_key(&(stream, pe))
            || self.count < 2 * WINDOW && !self.peers.get(&pe).is_some_and(Peer::owes_ack)
    }

    /// Adds `request` to the batch of `stream` for `pe`. That is full when another such request would take it, or its ack, past
    /// `full` bytes.
    ///
    /// # Safety
    /// The target of a get must stay writable until its completion is ready, or this has been dropped.
    pub(super) unsafe fn add(&mut self, stream: u64, pe: Pe, request: &Request<'_>, full: usize) -> Added {
        if !self.has_room(stream, pe) {
            return Added::Refused;
        }
        let batch = self.open(stream, pe);
        let before = [batch.bytes.len(), batch.fetched_len];
        request.encode(&mut batch.bytes);
        if let Some((done, len, target)) = request.fetch() {
            batch.fetches.push(Fetch { token: done.begin(), len, target: target.map(<*mut u8>::expose_provenance) });
            batch.fetched_len += len;
        }
        let is_full = 2 * batch.bytes.len() - before[0] > full || 2 * batch.fetched_len - before[1] > full;
        let is_data = request.is_data();
        let (is_due, had_data) = match self.pace {
            Pace::Idle => (!(is_data && self.holds_data), false),
            Pace::Streaming { has_data } => (false, has_data),
            Pace::Fenced => (self.is_flag_due(pe), false),
        };
        self.pace = Pace::Streaming { has_data: had_data || is_data };
        match (is_full, is_due) {
            (true, _) => Added::Full(self.seal(stream, pe, false)),
            (false, true) => Added::Due(self.seal(stream, pe, false)),
            (false, false) => Added::Waiting,
        }
    }

    /// Counts an operation on `pe` that follows a fence, and returns whether it is to leave at once.
    fn is_flag_due(&mut self, pe: Pe) -> bool {
        let (pass, count) = &mut self.peers.entry(pe).or_default().flags;
        (*pass, *count) = (self.passes, if *pass == self.passes { *count + 1 } else { 1 });
        *count < PROMPT_FLAGS || count.is_power_of_two()
    }

    /// The batch must be open.
    fn seal(&mut self, stream: u64, pe: Pe, must_ask: bool) -> Sealed {
        let (batch, peer) = (self.open.remove(&(stream, pe)), self.peers.entry(pe).or_default());
        let mut batch = batch.expect("the batch is open");
        self.recent.extend((peer.since_quiet == 0).then_some(pe));
        (peer.sent, peer.open) = (peer.sent + 1, peer.open - 1);
        peer.since_quiet += usize::from(stream != NO_STREAM);
        let is_last = peer.since_quiet == peer.before_quiet;
        let asks = must_ask || is_last || self.count > WINDOW / 2 || !batch.fetches.is_empty();
        (batch.number, peer.asked) = (peer.sent, if asks { peer.sent } else { peer.asked });
        let (mut bytes, header): (_, Header) =
            (std::mem::take(&mut batch.bytes), [peer.sent, peer.performed, asks.into()]);
        bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        peer.unacknowledged.push_back(batch);
        (pe, bytes)
    }

    /// Seals every open batch, for a pass or a quiet.
    pub(super) fn seal_all(&mut self, must_ask: bool) -> Vec<Sealed> {
        self.holds_data &= std::mem::take(&mut self.pace) != Pace::Streaming { has_data: true };
        self.passes += 1;
        let next = || self.open.keys().next().copied().map(|(stream, pe)| self.seal(stream, pe, must_ask));
        std::iter::from_fn(next).collect()
    }

    /// Whether an operation on `pe` has none to share a packet with, and no earlier request to stay behind. It counts as
    /// an operation either way, so that one which follows before the next pass is not lone.
    pub(super) fn take_lone(&mut self, pe: Pe) -> bool {
        let is_lone = self.pace == Pace::Idle && !self.has_any_for(pe);
        self.pace = if is_lone { Pace::Streaming { has_data: false } } else { self.pace };
        is_lone
    }

    fn has_any_for(&self, pe: Pe) -> bool {
        self.peers.get(&pe).is_some_and(|peer| peer.open + peer.unacknowledged.len() > 0)
    }

    /// Batches are performed in order, so a fence waits for none.
    pub(super) fn fence(&mut self, stream: u64) {
        self.streams.entry(stream).and_modify(|stream| stream.is_fenced = !stream.ledger.is_idle());
        if let Pace::Streaming { has_data } = self.pace {
            (self.pace, self.holds_data) = (Pace::Fenced, self.holds_data || has_data);
        }
    }

    /// Whether an operation of `stream` that goes to `pe` by another path could overtake a fence.
    pub(super) fn is_fenced(&self, stream: u64, pe: Pe) -> bool {
        self.streams.get(&stream).is_some_and(|stream| stream.is_fenced) && self.has_any_for(pe)
    }

    /// Holds `done` until every operation so far of `stream`, or of all, is acknowledged. Returns the batches that ask for that.
    pub(super) fn quiet(&mut self, stream: Option<u64>, done: &Completion) -> Vec<Sealed> {
        let ids = stream.map_or(0..=u64::MAX, |stream| stream..=stream);
        let mut sealed = self.seal_all(true);
        while let Some(pe) = self.recent.pop() {
            let peer = &self.peers[&pe];
            if peer.unacknowledged.back().is_some_and(|last| last.number > peer.asked) {
                self.open(NO_STREAM, pe);
                sealed.push(self.seal(NO_STREAM, pe, true));
            }
            self.peers.entry(pe).and_modify(|peer| peer.before_quiet = std::mem::take(&mut peer.since_quiet));
        }
        self.streams.range_mut(ids).for_each(|(_, stream)| stream.ledger.watch(done));
        sealed
    }

    /// The PEs that have been asked for an ack, and have yet to send it.
    pub(super) fn awaited(&self) -> Vec<Pe> {
        self.peers.iter().filter(|(_, peer)| peer.owes_ack()).map(|(&pe, _)| pe).collect()
    }

    /// The number of the last batch from `pe` that has been performed here.
    pub(super) fn performed(&mut self, pe: Pe) -> &mut u64 {
        &mut self.peers.entry(pe).or_default().performed
    }

    /// Notes that `pe` has performed the batches up to `number`. One that fetches waits for its own ack, which has `fetched`.
    pub(super) fn acknowledge(&mut self, pe: Pe, number: u64, mut fetched: &[u8]) -> Result<()> {
        let stray = || Error::Decode("it acknowledges no put, get or atomic".into());
        let (peer, mut at) = (self.peers.entry(pe).or_default(), 0);
        if number > peer.sent {
            return Err(stray());
        }
        while let Some(batch) = peer.unacknowledged.get(at).filter(|batch| batch.number <= number) {
            if !batch.fetches.is_empty() && (batch.number, batch.fetched_len) != (number, fetched.len()) {
                at += 1;
                continue;
            }
            let Batch { stream, epoch, fetches, .. } = peer.unacknowledged.remove(at).expect("it was just seen");
            for Fetch { token, len, target } in fetches {
                let mut bits = [0; 8];
                let target = target.map_or(bits.as_mut_ptr(), std::ptr::with_exposed_provenance_mut);
                // SAFETY: the promise of `add`, and an atomic has at most 8 bytes.
                unsafe { target.copy_from_nonoverlapping(take_slice(&mut fetched, len)?.as_ptr(), len) };
                token.finish_with(u64::from_ne_bytes(bits));
            }
            let stream = self.streams.get_mut(&stream).expect("a batch's stream has a ledger");
            stream.ledger.retire(epoch);
            stream.is_fenced &= !stream.ledger.is_idle();
            self.count -= 1;
        }
        if fetched.is_empty() { Ok(()) } else { Err(stray()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pe_that_sends_no_acks_holds_up_no_other() {
        let mut batches = Batches::default();
        let send = |batches: &mut Batches, pe| {
            let has_room = batches.has_room(1, pe);
            has_room.then(|| batches.open(1, pe));
            batches.seal_all(false);
            has_room
        };
        // This first batch asks for no ack.
        assert!(send(&mut batches, 2));
        assert_eq!((0..1000).filter(|_| send(&mut batches, 1)).count(), WINDOW - 1);
        for number in 2..1000 {
            assert!(send(&mut batches, 2) && !send(&mut batches, 2));
            batches.acknowledge(2, number, &[]).unwrap();
            send(&mut batches, 1);
        }
        assert_eq!((3..1000).filter(|&pe| send(&mut batches, pe)).count(), WINDOW);
    }

    #[test]
    fn a_stream_of_flags_to_one_pe_shares_packets_until_the_next_pass() {
        let mut batches = Batches::default();
        assert_eq!((0..1000).filter(|_| batches.is_flag_due(1)).count(), PROMPT_FLAGS + 5);
        assert!((2..100).all(|pe| batches.is_flag_due(pe)));
        batches.seal_all(false);
        assert!(batches.is_flag_due(1));
    }
}
