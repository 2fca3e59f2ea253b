//! Software RMA: operations that travel in batches on the control lane, which the target's CPU performs and acknowledges.
//!
//! Atomics go this way on a network that has none. They and short puts and gets do where the target's CPU has to perform them
//! anyway. The batches from one PE to another are numbered, and performed in that order, so a fence between them waits for
//! nothing. Only the transport's own operations have to wait, on either side of a fence.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use lamellae_core::{Atomic, AtomicOp, AtomicType, Completion, Pe, racy};

use super::batches::{Added, Batches, Sealed, WINDOW};
use super::{Rma, Target};
use crate::base::{CONTROL_HEADER, ObjectId, Progress, Registered, Registry, Stream, unknown_kind};
use crate::codec::{take, take_slice};
use crate::memory::Pool;
use crate::{Error, Result};

/// The longest put or get that goes this way, if that is no more than half a message. Longer ones lose more by the copies than they
/// gain by sharing a packet.
const SHORT: usize = 4 << 10;

/// How many messages a longer put may fill even so. A signal that follows an operation of the transport's has to wait for its target,
/// which may be computing.
#[derive(Clone, Copy)]
pub(crate) enum Eager {
    /// No signal follows.
    No = 0,
    /// So many cost about as much as waiting for a target that is not computing.
    Signalled = 2,
    /// The caller means to compute meanwhile, and so its target probably does too.
    Overlapped = 9,
}

/// A [`Header`], and then records. Each is a [`Record`] and its bytes.
const REQUESTS: u8 = 0;
/// The number of the last batch that has been performed, and what that one fetched.
const ACK: u8 = 1;

/// The batch's number; that of the last one that its sender has performed for its receiver; and whether it asks for an ack.
pub(super) type Header = [u64; 3];

/// The region, the offset in its pool, and what to do. That is the length of a put, or with [`FETCH`] of a get. Or else it is
/// [`ATOMIC`] with the type and the operation in its two lowest bytes, and then the bytes are the operand and the expected bits.
type Record = [u64; 4];
const ATOMIC: u64 = 1 << 32;
const FETCH: u64 = 1 << 33;

/// This PE's part of each region: its pool, and its bytes there.
pub(super) type Windows = Registry<ObjectId, (Arc<Pool>, Range<usize>)>;

/// Peers' requests can reach a region while this lives.
pub(crate) type Exposed = Registered<ObjectId, (Arc<Pool>, Range<usize>)>;

#[derive(Default)]
pub(super) struct State {
    batches: Batches,
    /// Batches that have overtaken an earlier one, by origin and number.
    early: BTreeMap<(Pe, u64), Vec<u8>>,
}

pub(crate) enum Operation<'a> {
    Put(&'a [u8]),
    Get(*mut [u8], &'a Completion),
    Atomic(Atomic, Option<&'a Completion>),
}

pub(crate) struct Request<'a> {
    pub(crate) region: ObjectId,
    pub(crate) target: Target<'a>,
    pub(crate) operation: Operation<'a>,
}

impl Request<'_> {
    pub(super) fn encode(&self, batch: &mut Vec<u8>) {
        let mut add = |action: u64, bytes: &[u8]| {
            let fetches = if self.fetch().is_some() { FETCH } else { 0 };
            let record: Record = [self.region[0], self.region[1], self.target.offset as u64, action | fetches];
            batch.extend_from_slice(bytemuck::bytes_of(&record));
            batch.extend_from_slice(bytes);
        };
        match self.operation {
            Operation::Put(bytes) => add(bytes.len() as u64, bytes),
            Operation::Get(target, _) => add(target.len() as u64, &[]),
            Operation::Atomic(Atomic { ty, op, operand, expected, .. }, _) => {
                add(ATOMIC | (op as u64) << 8 | ty as u64, bytemuck::bytes_of(&[operand, expected]))
            }
        }
    }

    /// If it fetches: what counts it, how many bytes it gets, and where a get's go.
    pub(super) fn fetch(&self) -> Option<(&Completion, usize, Option<*mut u8>)> {
        match self.operation {
            Operation::Put(_) => None,
            Operation::Get(target, done) => Some((done, target.len(), Some(target.cast()))),
            Operation::Atomic(_, done) => done.map(|done| (done, size_of::<u64>(), None)),
        }
    }

    /// Whether it is a put of more than one word.
    pub(super) fn is_data(&self) -> bool {
        matches!(self.operation, Operation::Put(bytes) if bytes.len() > size_of::<u64>())
    }
}

impl Rma {
    pub(crate) fn expose(&self, region: ObjectId, pool: &Arc<Pool>, range: Range<usize>) -> Exposed {
        self.windows.insert(region, (pool.clone(), range))
    }

    /// The longest put or get that can be a request.
    #[inline]
    pub(crate) fn longest_request(&self) -> usize {
        SHORT.min(self.base.max_message / 2)
    }

    /// The length of the requests into which a put of `len` bytes is cut, if it is to go this way.
    pub(crate) fn piece_of_put(&self, len: usize, eager: Eager) -> Option<usize> {
        let piece = (self.base.full_message() / 64 - 1) * 64;
        (len <= self.longest_request()).then_some(len).or((len <= eager as usize * piece).then_some(piece))
    }

    /// Whether a get or a fetching atomic on `pe` is better left to the transport. Its round trip is the shorter, so requests
    /// pay only when there are several.
    pub(crate) fn take_lone(&self, pe: Pe) -> bool {
        let mut state = self.software.lock();
        self.has_messages.store(true, Relaxed);
        state.batches.take_lone(pe)
    }

    /// The PEs that have yet to send an ack that this one has asked for.
    pub(crate) fn unacknowledged(&self) -> Vec<Pe> {
        self.software.lock().batches.awaited()
    }

    /// Adds `request` to a batch of `stream`, and sends that if it is due. Returns `false` if the window is full.
    ///
    /// # Safety
    /// The target of a get must stay writable until its completion is ready or the job has failed.
    pub(crate) unsafe fn try_request(
        &self,
        rt: &impl Progress,
        stream: &Stream,
        request: &Request<'_>,
    ) -> Result<bool> {
        let mut state = self.software.lock();
        // A failure on another thread empties the state for good.
        self.base.check()?;
        // A batch that is not full has room for any request.
        let full = self.base.full_message();
        // SAFETY: the caller's promise, and a failure drops the batches.
        let added = unsafe { state.batches.add(stream.id, request.target.route.segment.pe, request, full) };
        stream.uses_messages.store(true, Relaxed);
        if !self.has_messages.load(Relaxed) {
            self.has_messages.store(true, SeqCst);
        }
        drop(state);
        match added {
            Added::Refused => return Ok(false),
            Added::Waiting => self.base.engine.wake_progress_thread(),
            Added::Due(batch) => self.send_batches([batch])?,
            // Its peers may be doing the same, and need their acks.
            Added::Full(batch) => self.send_batches([batch]).and_then(|()| rt.poll_transport())?,
        }
        Ok(true)
    }

    fn send(&self, pe: Pe, kind: u8, body: &[u8]) -> Result<()> {
        self.channel.send(&self.base, pe, kind, body).map_err(|error| self.base.fail(error))
    }

    fn send_batches(&self, batches: impl IntoIterator<Item = Sealed>) -> Result<()> {
        batches.into_iter().try_for_each(|(pe, batch)| self.send(pe, REQUESTS, &batch))
    }

    /// Orders the requests of `stream`, which must have no other operation under way, before all its later operations.
    pub(crate) fn fence_requests(&self, stream: &Stream) {
        self.software.lock().batches.fence(stream.id);
    }

    /// Waits until an operation of the transport's on `pe` cannot overtake a fence.
    #[inline]
    pub(super) fn follow_requests(&self, rt: &impl Progress, stream: &Stream, pe: Pe) -> Result<()> {
        let must_wait = stream.uses_messages.load(Relaxed) && self.software.lock().batches.is_fenced(stream.id, pe);
        if must_wait { rt.quiet(Some(stream)) } else { Ok(()) }
    }

    /// Holds `done` until every request so far of `stream`, or of all, is acknowledged.
    pub(crate) fn start_quiet_of_requests(&self, stream: Option<&Stream>, done: &Completion) -> Result<()> {
        let asking = self.software.lock().batches.quiet(stream.map(|stream| stream.id), done);
        self.send_batches(asking)
    }

    /// Sends the open batches, if there are any.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        if self.has_messages.load(SeqCst) { self.send_open() } else { Ok(()) }
    }

    fn send_open(&self) -> Result<()> {
        let mut state = self.software.lock();
        self.has_messages.store(false, Relaxed);
        let open = state.batches.seal_all(false);
        drop(state);
        self.send_batches(open)
    }

    pub(super) fn receive_software(&self, from: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        let (mut state, mut acks) = (self.software.lock(), Vec::new());
        // As in `try_request`.
        self.base.check()?;
        let State { batches, early } = &mut *state;
        match kind {
            REQUESTS => {}
            ACK => return batches.acknowledge(from, take(&mut body)?, body),
            _ => return Err(unknown_kind(kind)),
        }
        let [number, acknowledged, _]: Header = take(&mut { body })?;
        batches.acknowledge(from, acknowledged, &[])?;
        let performed = batches.performed(from);
        if !(*performed + 1..=*performed + 2 * WINDOW as u64).contains(&number) || early.contains_key(&(from, number)) {
            return Err(Error::Decode("a batch of puts, gets and atomics is out of sequence".into()));
        }
        if number > *performed + 1 {
            early.insert((from, number), body.to_vec());
            return Ok(());
        }
        let ack = self.perform(body)?;
        *performed += 1;
        while let Some(next) = early.remove(&(from, *performed + 1)) {
            acks.extend(self.perform(&next)?);
            *performed += 1;
        }
        drop(state);
        ack.into_iter().chain(acks).try_for_each(|ack| self.send(from, ACK, &ack))
    }

    /// Performs a batch, and returns its ack if it asks for one.
    fn perform(&self, mut batch: &[u8]) -> Result<Option<Vec<u8>>> {
        let ([number, _, asks], windows): (Header, _) = (take(&mut batch)?, self.windows.lock());
        let mut ack = Vec::new();
        if asks != 0 {
            ack.reserve(64);
            ack.extend_from_slice(&number.to_ne_bytes());
        }
        while !batch.is_empty() {
            let [scope, number, offset, action]: Record = take(&mut batch)?;
            let locate = |len: usize| {
                let ((pool, range), offset) = (windows.get(&[scope, number])?, offset as usize);
                let is_inside = range.start <= offset && offset.checked_add(len)? <= range.end;
                Some(pool.local().filter(|_| is_inside)?.as_ptr().wrapping_add(offset))
            };
            let (len, fetches) = (action as u32 as usize, action & FETCH != 0);
            let outcome = if action & ATOMIC != 0 {
                let ([operand, expected], [ty, op, ..]) = (take(&mut batch)?, action.to_le_bytes().map(usize::from));
                AtomicType::ALL.get(ty).zip(AtomicOp::ALL.get(op)).and_then(|(&ty, &op)| {
                    let mut atomic = Atomic::new(ty, op, operand);
                    atomic.expected = expected;
                    // SAFETY: an aligned word of this PE's part, on which all atomics are a CPU's and have one width.
                    let bits = unsafe { atomic.apply(locate(ty.size()).filter(|word| word.addr() % ty.size() == 0)?) };
                    ack.extend_from_slice(if fetches { bytemuck::bytes_of(&bits) } else { &[] });
                    Some(())
                })
            } else if fetches {
                let fits = CONTROL_HEADER + ack.len() + len <= self.base.max_message;
                locate(len).filter(|_| fits).map(|source| {
                    ack.reserve(len);
                    // SAFETY: a range of this PE's part, and there is room for it.
                    unsafe {
                        racy::copy(source, ack.spare_capacity_mut().as_mut_ptr().cast(), len);
                        ack.set_len(ack.len() + len);
                    }
                })
            } else {
                let bytes = take_slice(&mut batch, len)?;
                // SAFETY: a range of this PE's part.
                locate(len).map(|target| unsafe { racy::copy(bytes.as_ptr(), target, len) })
            };
            outcome.ok_or_else(|| Error::Decode("a put, get or atomic lies outside this PE's regions".into()))?;
        }
        Ok((asks != 0).then_some(ack))
    }
}
