//! What is in flight in the simulated fabric, and what happens when it arrives.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;

use super::NetworkUse;
use super::fabric::State;
use crate::{Atomic, Epoch, Error, Lane, Ledger, Mapping, Pe, Result, SegmentId, SegmentTable, Token, racy};

/// An operation's buffer at its origin, which may be touched only while the operation is in the origin's list.
#[derive(Clone, Copy)]
pub(super) struct Buffer(pub(super) *mut u8);

// SAFETY: the contract lets any thread use the buffer until the operation finishes.
unsafe impl Send for Buffer {}

pub(super) enum Access {
    /// A put whose source was copied at once.
    Write(Vec<u8>),
    /// A put whose source is read when it arrives.
    WriteLate(Buffer, usize),
    Read(Buffer, usize),
    /// The word is read on arrival, and written back this much later.
    Atomic(Atomic, u64),
}

/// Where an access goes, and whose it is.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) origin: Pe,
    pub(super) number: u64,
    pub(super) segment: SegmentId,
    pub(super) offset: usize,
    /// The message that a put carries.
    pub(super) notification: Option<[u8; 4]>,
}

pub(super) enum Event {
    Message(Pe, Lane, Vec<u8>),
    Access(Envelope, Access),
    WriteBack(Envelope, usize, u64),
    /// At the origin: the operation is over; it fetched these bits, or read these bytes for this buffer.
    Answer(u64, u64, Option<(Buffer, Vec<u8>)>),
    Failure(Pe),
}

/// A put, get or atomic that its origin has started.
pub(super) struct Operation {
    pub(super) token: Option<Token>,
    pub(super) context: usize,
    /// In its context's ledger, and in the node's.
    pub(super) epochs: [Epoch; 2],
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) ledger: Ledger,
    /// For each target: when the last access so far will be over, and when the last one before a fence will.
    pub(super) order: BTreeMap<Pe, (u64, u64)>,
}

/// One PE's side of the fabric.
#[derive(Default)]
pub(super) struct Node {
    /// By time of arrival, and then by the order of sending.
    events: BTreeMap<(u64, u64), Event>,
    pub(super) serial: u64,
    pub(super) lanes: BTreeMap<Lane, VecDeque<(Pe, Vec<u8>)>>,
    /// Messages from each PE that are in flight or unread.
    pub(super) unread: BTreeMap<(Pe, Lane), usize>,
    pub(super) segments: SegmentTable<Option<Mapping>>,
    pub(super) operations: BTreeMap<u64, Operation>,
    pub(super) streams: Vec<Stream>,
    pub(super) ledger: Ledger,
    /// Words that the network card has read and will write back: its value, and how many write-backs are to come.
    held: BTreeMap<(SegmentId, usize), (u64, usize)>,
    /// It has been refused since it last slept, and nothing will wake it when there is room.
    pub(super) refused: bool,
    pub(super) bytes_moved: u64,
    pub(super) network: NetworkUse,
    /// A bit for each PE on another host that it has exchanged anything with.
    pub(super) peers: Vec<u64>,
    pub(super) ending: Option<Error>,
}

impl Node {
    pub(super) fn next_event(&self) -> Option<u64> {
        self.events.first_key_value().map(|((time, _), _)| *time)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.ending.clone().map_or(Ok(()), Err)
    }

    /// Fails every operation, so that no buffer of this PE is touched again.
    pub(super) fn end(&mut self, error: Error) -> Error {
        let tokens = std::mem::take(&mut self.operations).into_values().filter_map(|operation| operation.token);
        tokens.for_each(|token| token.fail(error.clone()));
        self.streams.iter_mut().for_each(|stream| std::mem::take(&mut stream.ledger).fail(&error));
        std::mem::take(&mut self.ledger).fail(&error);
        self.events.clear();
        self.ending.insert(error).clone()
    }

    /// The address of `len` bytes that an access names.
    fn resolve(&self, at: Envelope, len: usize) -> Result<*mut u8> {
        let last = self.segments.address(at.segment, at.offset + len - 1);
        let first = last.and(self.segments.address(at.segment, at.offset));
        first
            .map(NonNull::as_ptr)
            .ok_or_else(|| Error::Corrupt(format!("PE {} reached outside a live segment", at.origin)))
    }
}

impl State {
    pub(super) fn post(&mut self, to: Pe, time: u64, event: Event) {
        let node = &mut self.nodes[to];
        node.serial += 1;
        if node.ending.is_none() {
            node.events.insert((time, node.serial), event);
            self.schedule.wake_by(to, time);
        }
    }

    pub(super) fn post_soon(&mut self, to: Pe, event: Event) {
        let time = self.clock + self.latency();
        self.post(to, time, event);
    }

    /// Carries out the events that are due at `pe`, and returns whether there were any.
    pub(super) fn deliver(&mut self, pe: Pe) -> Result<bool> {
        let mut any = false;
        while let Some(entry) = self.nodes[pe].events.first_entry().filter(|entry| entry.key().0 <= self.clock) {
            let (key, event) = entry.remove_entry();
            self.record((pe, key, std::mem::discriminant(&event)));
            self.arrive(pe, key.0, event)?;
            any = true;
        }
        Ok(any)
    }

    fn arrive(&mut self, pe: Pe, time: u64, event: Event) -> Result<()> {
        let node = &mut self.nodes[pe];
        match event {
            Event::Message(from, lane, bytes) => node.lanes.entry(lane).or_default().push_back((from, bytes)),
            Event::Access(at, access) => return self.perform(pe, time, at, access),
            Event::WriteBack(at, size, old) => {
                let word = node.resolve(at, size)?;
                let (bits, writes) = node.held.get_mut(&(at.segment, at.offset)).expect("the word is held");
                // SAFETY: `size` bytes of a live segment. Both supported targets are little-endian.
                unsafe { racy::copy((&raw const *bits).cast(), word, size) };
                *writes -= 1;
                node.held.retain(|_, (_, writes)| *writes > 0);
                self.post_soon(at.origin, Event::Answer(at.number, old, None));
            }
            Event::Answer(number, bits, data) => {
                let operation = node.operations.remove(&number).expect("a live node keeps its operations");
                if let Some((Buffer(target), bytes)) = data {
                    // SAFETY: the operation is unfinished, so its buffer is still the fabric's.
                    unsafe { racy::copy(bytes.as_ptr(), target, bytes.len()) };
                }
                operation.token.into_iter().for_each(|token| token.finish_with(bits));
                node.streams[operation.context].ledger.retire(operation.epochs[0]);
                node.ledger.retire(operation.epochs[1]);
            }
            Event::Failure(pe) => {
                return Err(Error::PeerFailed { pe, cause: "it left the job without shutting down".into() });
            }
        }
        Ok(())
    }

    fn perform(&mut self, pe: Pe, time: u64, at: Envelope, access: Access) -> Result<()> {
        if !self.nodes[at.origin].operations.contains_key(&at.number) {
            return Ok(());
        }
        let node = &mut self.nodes[pe];
        let read = |node: &Node, len| {
            let mut bytes = vec![0; len];
            // SAFETY: `len` bytes of a live segment.
            node.resolve(at, len).map(|source| unsafe { racy::copy(source, bytes.as_mut_ptr(), len) }).map(|()| bytes)
        };
        // SAFETY: the source is the fabric's own copy or an unfinished operation's buffer, and the target is live.
        let write = |source, len| node.resolve(at, len).map(|target| unsafe { racy::copy(source, target, len) });
        let answer = match access {
            Access::Write(bytes) => write(bytes.as_ptr(), bytes.len()).map(|()| (0, None))?,
            Access::WriteLate(Buffer(source), len) => write(source, len).map(|()| (0, None))?,
            Access::Read(buffer, len) => (0, Some((buffer, read(node, len)?))),
            Access::Atomic(atomic, delay) => {
                let (key, size) = ((at.segment, at.offset), atomic.ty.size());
                let in_memory = read(node, size)?.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let (old, writes) = node.held.get(&key).copied().unwrap_or((in_memory, 0));
                if atomic.result(old) != old || writes > 0 {
                    node.held.insert(key, (atomic.result(old), writes + 1));
                    self.post(pe, time + delay, Event::WriteBack(at, size, old));
                    return Ok(());
                }
                (old, None)
            }
        };
        if let Some(notification) = at.notification {
            self.post_soon(pe, Event::Message(at.origin, Lane::Control, notification.into()));
        }
        self.post_soon(at.origin, Event::Answer(at.number, answer.0, answer.1));
        Ok(())
    }
}
