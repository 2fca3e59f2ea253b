//! Software RMA: operations that travel as control messages, which the target's CPU performs and acknowledges.
//!
//! Atomics go this way on a network that has none. Short puts do where the target's CPU has to perform a put anyway. Such
//! a library acknowledges each put before its target's program sees the data. Here that is left for the target's next
//! pass, where it covers many puts, or rides on a request the other way. That halves the packets of an exchange of flags.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Atomic, AtomicOp, AtomicType, Completion, Epoch, Lane, Ledger, Pe, Token, racy};

use super::{Rma, Target};
use crate::base::{ObjectId, Progress, Registered, Registry, Stream, Tickets, unknown_kind};
use crate::codec::take;
use crate::memory::Pool;
use crate::{Error, Result};

/// The longest put that goes this way.
pub(crate) const SHORT_PUT: usize = 1024;

/// How many requests may be unacknowledged, which bounds what their targets may have to queue.
const WINDOW: usize = 240;

/// A [`Request`], and then the bytes.
const PUT: u8 = 0;
/// A [`Request`], and then the type, the operation, the operand and the expected bits.
const ATOMIC: u8 = 1;
/// Pairs of a ticket and the bits that were fetched.
const ACK: u8 = 2;

#[derive(Clone, Copy)]
struct Request {
    region: ObjectId,
    /// From the start of the pool.
    offset: usize,
    ticket: u64,
    /// The ticket of a put that this acknowledges, or zero.
    ack: u64,
    /// Whether to acknowledge at once.
    is_urgent: bool,
}

impl Request {
    fn to_words(self) -> [u64; 6] {
        [self.region[0], self.region[1], self.offset as u64, self.ticket, self.ack, self.is_urgent.into()]
    }

    fn from_words([scope, number, offset, ticket, ack, is_urgent]: [u64; 6]) -> Self {
        Self { region: [scope, number], offset: offset as usize, ticket, ack, is_urgent: is_urgent != 0 }
    }
}

/// This PE's part of each region: its pool, and its bytes there.
pub(super) type Windows = Registry<ObjectId, (Arc<Pool>, Range<usize>)>;

/// Peers' requests can reach a region while this lives.
pub(crate) type Exposed = Registered<ObjectId, (Arc<Pool>, Range<usize>)>;

#[derive(Default)]
pub(super) struct State {
    unacknowledged: Tickets<(Epoch, Option<Token>)>,
    count: usize,
    ledger: Ledger,
    /// A quiet had to wait for the last request, so one will probably wait for the next, whose target may then go away to
    /// compute.
    is_urgent: bool,
    /// The puts that have been performed here and not acknowledged.
    owed: Vec<(Pe, u64)>,
}

impl State {
    /// Holds `done` until every request so far is acknowledged.
    pub(super) fn watch(&mut self, done: &Completion) {
        self.is_urgent |= self.count > 0;
        self.ledger.watch(done);
    }

    fn retire(&mut self, ticket: u64, bits: u64) -> Result<()> {
        let found = self.unacknowledged.redeem(ticket);
        let (epoch, fetch) = found.ok_or_else(|| Error::Decode("it acknowledges no put or atomic".into()))?;
        fetch.into_iter().for_each(|fetch| fetch.finish_with(bits));
        self.count -= 1;
        self.ledger.retire(epoch);
        Ok(())
    }
}

impl Rma {
    pub(crate) fn expose(&self, region: ObjectId, pool: &Arc<Pool>, range: Range<usize>) -> Exposed {
        self.windows.insert(region, (pool.clone(), range))
    }

    /// Counts a request on `stream`, unless the window is full.
    fn issue(
        &self,
        stream: &Stream,
        region: ObjectId,
        target: Target<'_>,
        fetch: Option<&Completion>,
    ) -> Option<Request> {
        let state = &mut *self.software.lock();
        state.count = Some(state.count + 1).filter(|&count| count <= WINDOW)?;
        stream.uses_messages.store(true, Relaxed);
        let ticket = state.unacknowledged.issue((state.ledger.issue(), fetch.map(Completion::begin)));
        let ack = state.owed.pop_if(|owed| owed.0 == target.route.segment.pe).map_or(0, |owed| owed.1);
        self.owes_acks.store(!state.owed.is_empty(), Relaxed);
        Some(Request { region, offset: target.offset, ticket, ack, is_urgent: std::mem::take(&mut state.is_urgent) })
    }

    fn try_send(&self, pe: Pe, kind: u8, request: &Request, body: &[u8]) -> Result<bool> {
        let words = request.to_words();
        let parts = [&self.channel.header(kind), bytemuck::bytes_of(&words), body];
        self.base.sends.context.try_send(pe, Lane::Control, &parts).map_err(|error| self.base.fail(error.into()))
    }

    /// Sends a put on the calling thread's own stream, unless there is no room.
    pub(crate) fn try_send_put(&self, region: ObjectId, target: Target<'_>, bytes: &[u8]) -> Result<bool> {
        let (base, pe) = (&*self.base, target.route.segment.pe);
        let Some(request) = self.issue(self.stream()?, region, target, None) else { return Ok(false) };
        if self.try_send(pe, PUT, &request, bytes)? {
            return Ok(true);
        }
        if request.ack != 0 {
            self.channel
                .send(base, pe, ACK, bytemuck::bytes_of(&[request.ack, 0]))
                .map_err(|error| base.fail(error))?;
        }
        self.software.lock().retire(request.ticket, 0).map_err(|_| base.ending())?;
        // Another thread's quiet may have been waiting for it.
        base.engine.notify();
        Ok(false)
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
        let (pe, body, mut request) = (target.route.segment.pe, [ty as u64, op as u64, operand, expected], None);
        rt.submit(pe, || {
            request = request.or_else(|| self.issue(stream, region, target, fetch));
            request.map_or(Ok(false), |request| self.try_send(pe, ATOMIC, &request, bytemuck::bytes_of(&body)))
        })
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
        let request = Request::from_words(take(&mut body)?);
        let bits = match kind {
            PUT => self.perform(&request, body.len(), |target| {
                // SAFETY: a range of this PE's part.
                unsafe { store(body, target) };
                Some(0)
            }),
            ATOMIC => {
                let [ty, op, operand, expected] = take::<[u64; 4]>(&mut body)?;
                AtomicType::ALL.get(ty as usize).zip(AtomicOp::ALL.get(op as usize)).and_then(|(&ty, &op)| {
                    let mut atomic = Atomic::new(ty, op, operand);
                    atomic.expected = expected;
                    // SAFETY: an aligned word of this PE's part, on which all atomics come this way and have one width.
                    let apply = |word: *mut u8| unsafe { atomic.apply(word) };
                    self.perform(&request, ty.size(), |word| (word.addr() % ty.size() == 0).then(|| apply(word)))
                })
            }
            _ => return Err(unknown_kind(kind)),
        };
        let bits = bits.ok_or_else(|| Error::Decode("a put or atomic lies outside this PE's regions".into()))?;
        let mut state = self.software.lock();
        if request.ack != 0 {
            state.retire(request.ack, 0)?;
        }
        if kind == ATOMIC || request.is_urgent {
            drop(state);
            return self.channel.send(&self.base, from, ACK, bytemuck::bytes_of(&[request.ticket, bits]));
        }
        state.owed.push((from, request.ticket));
        self.owes_acks.store(true, Relaxed);
        Ok(())
    }

    /// Calls `operation` with the address of the request's `len` bytes, if they lie inside its region.
    fn perform(&self, request: &Request, len: usize, operation: impl FnOnce(*mut u8) -> Option<u64>) -> Option<u64> {
        let windows = self.windows.lock();
        let (pool, range) = windows.get(&request.region)?;
        let is_inside = range.start <= request.offset && request.offset.checked_add(len)? <= range.end;
        operation(pool.local().filter(|_| is_inside)?.as_ptr().wrapping_add(request.offset))
    }

    /// Acknowledges the puts that have been performed, in one message for each sender.
    pub(super) fn send_acks(&self) -> Result<()> {
        let mut state = self.software.lock();
        let mut owed = std::mem::take(&mut state.owed);
        self.owes_acks.store(false, Relaxed);
        drop(state);
        owed.sort_unstable();
        owed.chunk_by(|a, b| a.0 == b.0).flat_map(|same| same.chunks(WINDOW)).try_for_each(|same| {
            let acks: Vec<_> = same.iter().map(|owed| [owed.1, 0]).collect();
            self.channel.send(&self.base, same[0].0, ACK, bytemuck::cast_slice(&acks))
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
