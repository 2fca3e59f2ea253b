//! Software RMA: operations that travel as control messages, which the target's CPU performs and acknowledges.
//!
//! Atomics go this way on a network that has none. They and short puts do where the target's CPU has to perform them anyway,
//! which saves packets in two ways. The first operation after a pass leaves at once, and those that follow it are
//! aggregated until the next pass. And an ack is left for the target's next pass, where it covers many batches, or rides on
//! a batch the other way.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use lamellae_core::{Atomic, AtomicOp, AtomicType, Completion, Epoch, Ledger, Pe, Token, racy};

use super::{Rma, Target};
use crate::base::{CONTROL_HEADER, ObjectId, Progress, Registered, Registry, Stream, Tickets, unknown_kind};
use crate::codec::{take, take_slice};
use crate::memory::Pool;
use crate::{Error, Result};

/// The longest put that goes this way.
pub(crate) const SHORT_PUT: usize = 1024;

/// The most bytes in a batch, and how many batches may be unacknowledged, which bounds what their targets may have to queue.
const BATCH: usize = 16 << 10;
const WINDOW: usize = 240;

/// A [`Header`], and then records. Each is a [`Record`] and its bytes.
const REQUESTS: u8 = 0;
/// Pairs of a ticket and the bits that the batch's last operation fetched.
const ACK: u8 = 1;

/// The batch's ticket; the ticket of one that it acknowledges, or zero; and whether to acknowledge it at once.
type Header = [u64; 3];

/// The region, the offset in its pool, and what to do. That is a put's length, or else [`ATOMIC`] with the type and the
/// operation in its two lowest bytes, and then the bytes are the operand and the expected bits.
type Record = [u64; 4];
const ATOMIC: u64 = 1 << 32;

/// This PE's part of each region: its pool, and its bytes there.
pub(super) type Windows = Registry<ObjectId, (Arc<Pool>, Range<usize>)>;

/// Peers' requests can reach a region while this lives.
pub(crate) type Exposed = Registered<ObjectId, (Arc<Pool>, Range<usize>)>;

/// A batch that has not been sent: room for its header, and its records.
struct Batch {
    bytes: Vec<u8>,
    ticket: u64,
}

/// A batch that has not been acknowledged.
struct Unacknowledged {
    pe: Pe,
    stream: u64,
    epoch: Epoch,
    fetch: Option<Token>,
}

#[derive(Default)]
pub(super) struct State {
    /// By stream and target.
    open: BTreeMap<(u64, Pe), Batch>,
    /// A batch has left since the last pass.
    is_streaming: bool,
    unacknowledged: Tickets<Unacknowledged>,
    count: usize,
    /// By stream. There are no more of those than threads and contexts at one time.
    ledgers: BTreeMap<u64, Ledger>,
    /// A quiet had to wait for the last batch, so one will probably wait for the next, whose target may then go away to
    /// compute.
    is_urgent: bool,
    /// The batches that have been performed here and not acknowledged.
    owed: Vec<(Pe, u64)>,
}

impl State {
    /// Holds `done` until every operation so far of `stream`, or of all, is acknowledged.
    pub(super) fn watch(&mut self, stream: Option<&Stream>, done: &Completion) {
        self.is_urgent |= self.count > 0;
        let ids = stream.map_or(0..=u64::MAX, |stream| stream.id..=stream.id);
        self.ledgers.range_mut(ids).for_each(|(_, ledger)| ledger.watch(done));
    }

    /// `None` if the window is full.
    fn batch(&mut self, stream: u64, pe: Pe) -> Option<&mut Batch> {
        use std::collections::btree_map::Entry::{Occupied, Vacant};
        match self.open.entry((stream, pe)) {
            Occupied(batch) => Some(batch.into_mut()),
            Vacant(place) => {
                self.count = Some(self.count + 1).filter(|&count| count <= WINDOW)?;
                let epoch = self.ledgers.entry(stream).or_default().issue();
                let (ticket, mut bytes) = (
                    self.unacknowledged.issue(Unacknowledged { pe, stream, epoch, fetch: None }),
                    Vec::with_capacity(128),
                );
                bytes.resize(size_of::<Header>(), 0);
                Some(place.insert(Batch { bytes, ticket }))
            }
        }
    }

    /// The message for a batch that is no longer open.
    fn seal(&mut self, pe: Pe, Batch { mut bytes, ticket }: Batch, fetch: Option<&Completion>) -> Vec<u8> {
        if let Some(entry) = self.unacknowledged.get_mut(ticket) {
            entry.fetch = fetch.map(Completion::begin);
        }
        let ack = self.owed.pop_if(|owed| owed.0 == pe).map_or(0, |owed| owed.1);
        let header: Header = [ticket, ack, (std::mem::take(&mut self.is_urgent) || fetch.is_some()).into()];
        bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        bytes
    }

    fn retire(&mut self, ticket: u64, bits: u64) -> Result<()> {
        let found = self.unacknowledged.redeem(ticket);
        let Unacknowledged { stream, epoch, fetch, .. } =
            found.ok_or_else(|| Error::Decode("it acknowledges no put or atomic".into()))?;
        fetch.into_iter().for_each(|fetch| fetch.finish_with(bits));
        self.count -= 1;
        self.ledgers.get_mut(&stream).expect("a batch's stream has a ledger").retire(epoch);
        Ok(())
    }
}

impl Rma {
    pub(crate) fn expose(&self, region: ObjectId, pool: &Arc<Pool>, range: Range<usize>) -> Exposed {
        self.windows.insert(region, (pool.clone(), range))
    }

    /// Whether any request of this PE has yet to be acknowledged.
    pub(crate) fn has_requests(&self) -> bool {
        self.software.lock().count > 0
    }

    /// The PEs that have yet to acknowledge a request of this one.
    pub(crate) fn unacknowledged(&self) -> Vec<Pe> {
        Vec::from_iter(BTreeSet::from_iter(self.software.lock().unacknowledged.values_mut().map(|batch| batch.pe)))
    }

    /// Adds a record to the batch of `stream` for `pe`, and sends that if it is due. Returns `false` if the window is full.
    fn try_request(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        pe: Pe,
        record: Record,
        bytes: &[u8],
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        let mut state = self.software.lock();
        // A failure on another thread empties the state for good.
        self.base.check()?;
        let Some(batch) = state.batch(stream.id, pe) else { return Ok(false) };
        stream.uses_messages.store(true, Relaxed);
        batch.bytes.extend_from_slice(bytemuck::bytes_of(&record));
        batch.bytes.extend_from_slice(bytes);
        let longest_next = CONTROL_HEADER + batch.bytes.len() + size_of::<Record>() + SHORT_PUT;
        let is_full = longest_next > BATCH.min(self.base.max_message);
        let is_due = !std::mem::replace(&mut state.is_streaming, true) || is_full || fetch.is_some();
        let due = is_due.then(|| state.open.remove(&(stream.id, pe))).flatten();
        let message = due.map(|batch| state.seal(pe, batch, fetch));
        if !self.has_messages.load(Relaxed) {
            self.has_messages.store(true, SeqCst);
        }
        drop(state);
        match message {
            Some(message) => self.send(pe, REQUESTS, &message)?,
            None => self.base.engine.wake_progress_thread(),
        }
        // Its peers may be doing the same, and need their acks.
        if is_full { rt.poll_transport().map(|()| true) } else { Ok(true) }
    }

    fn send(&self, pe: Pe, kind: u8, body: &[u8]) -> Result<()> {
        self.channel.send(&self.base, pe, kind, body).map_err(|error| self.base.fail(error))
    }

    /// Sends a put, unless there is no room.
    pub(crate) fn try_send_put(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        region: ObjectId,
        target: Target<'_>,
        bytes: &[u8],
    ) -> Result<bool> {
        let record = [region[0], region[1], target.offset as u64, bytes.len() as u64];
        self.try_request(rt, stream, target.route.segment.pe, record, bytes, None)
    }

    /// Sends an atomic, and drives `rt` if it must wait for room.
    pub(crate) fn send_atomic(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        region: ObjectId,
        target: Target<'_>,
        Atomic { ty, op, operand, expected, .. }: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<()> {
        let (pe, operands) = (target.route.segment.pe, [operand, expected]);
        let record = [region[0], region[1], target.offset as u64, ATOMIC | (op as u64) << 8 | ty as u64];
        let attempt = || self.try_request(rt, stream, pe, record, bytemuck::bytes_of(&operands), fetch);
        rt.submit(pe, attempt)
    }

    pub(super) fn receive_software(&self, from: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        if kind == ACK {
            let mut state = self.software.lock();
            while !body.is_empty() {
                let [ticket, bits] = take(&mut body)?;
                state.retire(ticket, bits)?;
            }
            return Ok(());
        }
        if kind != REQUESTS {
            return Err(unknown_kind(kind));
        }
        let [ticket, ack, is_urgent]: Header = take(&mut body)?;
        let (bits, mut state) = (self.perform(body)?, self.software.lock());
        if ack != 0 {
            state.retire(ack, 0)?;
        }
        if is_urgent != 0 {
            drop(state);
            return self.send(from, ACK, bytemuck::bytes_of(&[ticket, bits]));
        }
        state.owed.push((from, ticket));
        self.has_messages.store(true, Relaxed);
        Ok(())
    }

    /// Performs a batch's records, and returns what the last one fetched.
    fn perform(&self, mut records: &[u8]) -> Result<u64> {
        let (windows, mut bits) = (self.windows.lock(), 0);
        while !records.is_empty() {
            let [scope, number, offset, action]: Record = take(&mut records)?;
            let locate = |len: usize| {
                let ((pool, range), offset) = (windows.get(&[scope, number])?, offset as usize);
                let is_inside = range.start <= offset && offset.checked_add(len)? <= range.end;
                Some(pool.local().filter(|_| is_inside)?.as_ptr().wrapping_add(offset))
            };
            let outcome = if action & ATOMIC == 0 {
                let bytes = take_slice(&mut records, action as usize)?;
                // SAFETY: a range of this PE's part.
                locate(bytes.len()).map(|target| unsafe { store(bytes, target) }).map(|()| 0)
            } else {
                let ([operand, expected], [ty, op, ..]) = (take(&mut records)?, action.to_le_bytes().map(usize::from));
                AtomicType::ALL.get(ty).zip(AtomicOp::ALL.get(op)).and_then(|(&ty, &op)| {
                    let mut atomic = Atomic::new(ty, op, operand);
                    atomic.expected = expected;
                    // SAFETY: an aligned word of this PE's part, on which all atomics are a CPU's and have one width.
                    locate(ty.size())
                        .filter(|word| word.addr() % ty.size() == 0)
                        .map(|word| unsafe { atomic.apply(word) })
                })
            };
            bits = outcome.ok_or_else(|| Error::Decode("a put or atomic lies outside this PE's regions".into()))?;
        }
        Ok(bits)
    }

    /// Sends the open batches, and the acks that are owed, if there are any.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        if self.has_messages.load(SeqCst) { self.send_messages() } else { Ok(()) }
    }

    fn send_messages(&self) -> Result<()> {
        let mut state = self.software.lock();
        self.has_messages.store(false, Relaxed);
        state.is_streaming = false;
        let open = std::mem::take(&mut state.open);
        let batches = Vec::from_iter(open.into_iter().map(|((_, pe), batch)| (pe, state.seal(pe, batch, None))));
        let mut owed = std::mem::take(&mut state.owed);
        drop(state);
        batches.into_iter().try_for_each(|(pe, message)| self.send(pe, REQUESTS, &message))?;
        owed.sort_unstable();
        owed.chunk_by(|a, b| a.0 == b.0).flat_map(|same| same.chunks(WINDOW)).try_for_each(|same| {
            let acks: Vec<_> = same.iter().map(|owed| [owed.1, 0]).collect();
            self.send(same[0].0, ACK, bytemuck::cast_slice(&acks))
        })
    }
}

/// Writes an aligned word with a single store. A general copy may write it twice, which could undo a reader's reset.
///
/// # Safety
/// `target` must be valid for writes of as many bytes as `bytes` has.
unsafe fn store(bytes: &[u8], target: *mut u8) {
    // SAFETY: the caller's promise, and a word is stored only where it is aligned.
    unsafe {
        match (bytes.len(), target.addr() % bytes.len().max(1)) {
            (8, 0) => racy::copy_one(&bytemuck::pod_read_unaligned::<u64>(bytes), target.cast()),
            (4, 0) => racy::copy_one(&bytemuck::pod_read_unaligned::<u32>(bytes), target.cast()),
            (len, _) => racy::copy(bytes.as_ptr(), target, len),
        }
    }
}
