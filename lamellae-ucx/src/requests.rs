//! The operations that UCX has not finished, and the quiets that wait for them.

use std::ffi::c_void;
use std::ptr::NonNull;

use lamellae_core::{Completion, Pe, Token};

/// No put, get, atomic or message starts while this many operations are unfinished on its PE, so a PE that is stopped
/// holds up no other. Flushes and returns of credit count, but are never held back.
const WINDOW: u32 = 64;

/// The number of a context. It is used again once the context is dropped; the next inherits what was left unfinished.
pub(crate) type StreamId = usize;

/// Memory that UCX may use until an operation ends. It is kept for the next, so that none allocates.
#[derive(Default)]
pub(crate) struct Buffers {
    pub(crate) bytes: Vec<u8>,
    pub(crate) words: Vec<u64>,
}

/// What a token waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A put or get, which uses the caller's buffer.
    Transfer,
    /// An atomic whose previous value is wanted.
    Fetch,
    Quiet,
}

pub(crate) struct Operation {
    pub(crate) pe: Pe,
    /// A message belongs to no stream, because a quiet does not wait for it.
    pub(crate) stream: Option<StreamId>,
    pub(crate) token: Option<(Kind, Token)>,
    /// Null for a [transfer by messages](crate::transfer), which its answer ends.
    pub(crate) request: *mut c_void,
    /// It is a flush, which goes on as a read of its PE's flush word.
    pub(crate) then_read: bool,
}

#[derive(Default)]
struct Slot {
    buffers: Buffers,
    serial: u64,
    operation: Option<Operation>,
}

struct Stream {
    in_flight: usize,
    /// A bit for each PE that has been written to since its last flush began.
    written: Vec<u64>,
}

/// Waits for the operations of one stream, or of all, that came before it.
struct Quiet {
    stream: Option<StreamId>,
    last: u64,
    left: usize,
    token: Token,
}

#[derive(Default)]
pub(crate) struct Requests {
    slots: Vec<Slot>,
    free: Vec<usize>,
    serial: u64,
    in_flight: Vec<u32>,
    streams: Vec<Stream>,
    free_streams: Vec<StreamId>,
    quiets: Vec<Quiet>,
    /// Where every read of a flush word lands. Nobody looks at it.
    pub(crate) sink: Box<u64>,
    /// Tokens with the bits that they fetched, if any, to be used once the lock is released.
    pub(crate) finished: Vec<(Token, Option<u64>)>,
}

impl Requests {
    pub(crate) fn new(pes: usize) -> Self {
        Self { in_flight: vec![0; pes], ..Self::default() }
    }

    pub(crate) fn open_stream(&mut self) -> StreamId {
        self.free_streams.pop().unwrap_or_else(|| {
            self.streams.push(Stream { in_flight: 0, written: vec![0; self.in_flight.len().div_ceil(64)] });
            self.streams.len() - 1
        })
    }

    pub(crate) fn close_stream(&mut self, stream: StreamId) {
        self.free_streams.push(stream);
    }

    /// One stream, or else all.
    pub(crate) fn streams(&self, only: Option<StreamId>) -> std::ops::Range<StreamId> {
        only.map_or(0..self.streams.len(), |stream| stream..stream + 1)
    }

    pub(crate) fn note_write(&mut self, stream: StreamId, pe: Pe) {
        self.streams[stream].written[pe / 64] |= 1 << (pe % 64);
    }

    /// The next PE, at or after `from`, that `stream` has written to. The caller has to flush it.
    pub(crate) fn take_written(&mut self, stream: StreamId, from: Pe) -> Option<Pe> {
        let (index, word) =
            self.streams[stream].written.iter_mut().enumerate().skip(from / 64).find(|it| *it.1 != 0)?;
        let bit = word.trailing_zeros() as usize;
        *word &= *word - 1;
        Some(index * 64 + bit)
    }

    pub(crate) fn has_room(&self, pe: Pe) -> bool {
        self.in_flight[pe] < WINDOW
    }

    /// Whether `stream` has an operation that is unfinished, or that is finished here but may not have arrived.
    pub(crate) fn is_active(&self, stream: StreamId) -> bool {
        self.streams[stream].in_flight > 0 || self.streams[stream].written.iter().any(|&word| word != 0)
    }

    pub(crate) fn is_busy(&self, pe: Pe) -> bool {
        self.in_flight[pe] > 0
    }

    /// The buffers of the slot that the next [`begin`](Self::begin) takes.
    pub(crate) fn next_buffers(&mut self) -> &mut Buffers {
        let index = self.next_slot();
        &mut self.slots[index].buffers
    }

    /// The index that the next [`begin`](Self::begin) returns.
    pub(crate) fn next_slot(&mut self) -> usize {
        if self.free.is_empty() {
            self.free.push(self.slots.len());
            self.slots.push(Slot::default());
        }
        self.free[self.free.len() - 1]
    }

    /// Returns the index of the operation's slot.
    pub(crate) fn begin(&mut self, operation: Operation) -> usize {
        let index = self.next_slot();
        self.free.pop();
        self.serial += 1;
        self.in_flight[operation.pe] += 1;
        operation.stream.inspect(|&stream| self.streams[stream].in_flight += 1);
        (self.slots[index].serial, self.slots[index].operation) = (self.serial, Some(operation));
        index
    }

    pub(crate) fn target_of(&self, index: usize) -> Option<Pe> {
        self.slots[index].operation.as_ref().map(|operation| operation.pe)
    }

    pub(crate) fn operation(&mut self, index: usize) -> Option<&mut Operation> {
        self.slots[index].operation.as_mut()
    }

    pub(crate) fn awaits_answer(&self, index: usize) -> bool {
        self.slots.get(index).and_then(|slot| slot.operation.as_ref()).is_some_and(|it| it.request.is_null())
    }

    /// Notes that the operation in a slot succeeded.
    pub(crate) fn end(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        let Some(Operation { pe, stream, token, .. }) = slot.operation.take() else { return };
        self.free.push(index);
        self.in_flight[pe] -= 1;
        self.finished.extend(token.map(|(kind, token)| (token, (kind == Kind::Fetch).then(|| slot.buffers.words[1]))));
        let Some(stream) = stream else { return };
        self.streams[stream].in_flight -= 1;
        let over = self.quiets.extract_if(.., |quiet| {
            quiet.left -= usize::from(slot.serial <= quiet.last && quiet.stream.is_none_or(|own| own == stream));
            quiet.left == 0
        });
        self.finished.extend(over.map(|quiet| (quiet.token, None)));
    }

    /// Holds `done` until the operations that `stream`, or else every stream, has begun so far have ended.
    pub(crate) fn watch(&mut self, stream: Option<StreamId>, done: &Completion) {
        if let left @ 1.. = self.streams[self.streams(stream)].iter().map(|stream| stream.in_flight).sum() {
            self.quiets.push(Quiet { stream, last: self.serial, left, token: done.begin() });
        }
    }

    /// Gives up on everything. `release` gets each request. The buffers stay, for as long as the worker does.
    pub(crate) fn abandon(&mut self, mut release: impl FnMut(NonNull<c_void>)) -> Vec<(Kind, Token)> {
        let operations = self.slots.iter_mut().filter_map(|slot| slot.operation.take());
        let release = |operation: &Operation| NonNull::new(operation.request).into_iter().for_each(&mut release);
        let tokens = operations.inspect(release).filter_map(|operation| operation.token);
        tokens.chain(self.quiets.drain(..).map(|quiet| (Kind::Quiet, quiet.token))).collect()
    }
}
