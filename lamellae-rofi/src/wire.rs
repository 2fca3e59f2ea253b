//! Operations in flight, and learning without ROFI's help that they are complete.
//!
//! The providers keep one TCP stream to each peer, which serves requests in order. A *probe* is an atomic load of a word that
//! is never zero. Once its answer is here, every put and atomic sent before it has taken effect, and every get has arrived.
//! A get would not do, because the target carries out atomics a step later than puts and gets.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::{Atomic, AtomicOp, AtomicType, Completion, Error, Pe, Result, Token, racy};

use crate::arena::Arena;
use crate::calls::{Calls, Words};
use crate::errors::{check_none_dropped, while_connected};
use crate::sockets::Sockets;

/// The offset of the word that probes read.
pub(crate) const PROBE_WORD: usize = 0;
/// How many operations may be unconfirmed: to one peer, and in all. ROFI spins when it has 1,024.
const WINDOW: (usize, usize) = (128, 768);

/// Memory that ROFI reads or writes until an operation ends. It does not move with its owner.
struct StableBuffer(NonNull<[u64]>);

// SAFETY: it owns the memory, like a box.
unsafe impl Send for StableBuffer {}

impl StableBuffer {
    fn new(len: usize) -> Self {
        Self(NonNull::from(Box::leak(vec![0; len.div_ceil(8)].into_boxed_slice())))
    }

    fn as_ptr<T>(&self) -> *mut T {
        self.0.as_ptr().cast()
    }

    /// What an atomic fetched, or zero until it has.
    fn result(&self) -> u64 {
        // SAFETY: the memory is alive, and ROFI writes it only inside calls that the owner makes.
        unsafe { self.0.as_ref()[2] }
    }
}

impl Drop for StableBuffer {
    fn drop(&mut self) {
        // SAFETY: it came from a box. It is dropped when its operation has ended, or ROFI will not be called again.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Default)]
struct Operation {
    buffer: Option<StableBuffer>,
    /// Gets the result in `buffer`.
    fetch: Option<Token>,
    waiters: Vec<Token>,
    /// Whether a quiet waits for it, which it does not for the traffic of messages.
    counts: bool,
}

#[derive(Default)]
struct Peer {
    unconfirmed: VecDeque<Operation>,
    /// How many of those somebody is waiting for.
    wanted: usize,
    /// The probe in flight, and how many operations were sent before it.
    probe: Option<(StableBuffer, usize)>,
}

/// Where the bytes of a put come from.
pub(crate) enum Source<'a> {
    /// The caller's buffer, which is copied.
    Copied,
    /// The caller's buffer, which is reusable when this finishes.
    Borrowed(&'a Completion),
    /// A message's frame, which stays as it is until the receiver has taken it.
    Frame,
    /// A control word, which is copied.
    Control,
}

/// After any error, none of these may be called again but [`abandon`](Self::abandon).
pub(crate) struct Wire {
    me: Pe,
    /// `None` in a job of one PE, in which ROFI can reach nobody. Operations on this PE itself never go through it.
    calls: Option<Calls>,
    arena: Arc<Arena>,
    sockets: Arc<Sockets>,
    peers: Vec<Peer>,
    in_flight: usize,
    /// An operation has been started, and ROFI makes a round of progress whenever it starts one.
    pub(crate) made_progress: bool,
    /// Tokens to finish once no lock is held, with what they fetched.
    pub(crate) finished: Vec<(Token, Option<u64>)>,
}

impl Wire {
    pub(crate) fn new(me: Pe, pes: usize, calls: Option<Calls>, arena: Arc<Arena>, sockets: Arc<Sockets>) -> Self {
        let peers = (0..pes).map(|_| Peer::default()).collect();
        Self { me, calls, arena, sockets, peers, in_flight: 0, made_progress: false, finished: Vec::new() }
    }

    /// Has ROFI `start` an operation on `pe`.
    fn call(&mut self, pe: Pe, start: impl FnOnce(&Calls) -> Result<()>) -> Result<()> {
        self.made_progress = true;
        while_connected(&self.sockets, pe, || start(self.calls.as_ref().ok_or(Error::Unreachable(pe))?))
    }

    /// Whether another operation on `pe` may start. If not, room is on its way.
    pub(crate) fn has_room(&mut self, pe: Pe) -> Result<bool> {
        // A probe cannot wait for room, so a slot is kept for each peer's.
        let limit = WINDOW.1.saturating_sub(self.peers.len() - 1).max(1);
        if pe != self.me && self.in_flight >= limit {
            return self.confirm_all().map(|()| false);
        }
        Ok(self.peers[pe].unconfirmed.len() < WINDOW.0)
    }

    /// # Safety
    /// The range at `offset` must be in the arena, and `local` must be readable for as long as `source` says.
    pub(crate) unsafe fn put(
        &mut self,
        pe: Pe,
        offset: usize,
        local: *const u8,
        len: usize,
        source: Source<'_>,
    ) -> Result<()> {
        let remote = self.arena.at(offset);
        if pe == self.me {
            // SAFETY: the caller's promise.
            unsafe { racy::copy(local, remote, len) };
            return Ok(());
        }
        let buffer = matches!(source, Source::Copied | Source::Control).then(|| StableBuffer::new(len));
        // SAFETY: the caller's promise; a copy is long enough, and is kept until the put is confirmed.
        unsafe {
            buffer.iter().for_each(|copy| racy::copy(local, copy.as_ptr(), len));
            self.call(pe, |rofi| rofi.put(pe, remote, buffer.as_ref().map_or(local, |copy| copy.as_ptr()), len))?;
        }
        let waiters = if let Source::Borrowed(done) = source { vec![done.begin()] } else { Vec::new() };
        let counts = matches!(source, Source::Copied | Source::Borrowed(_));
        self.started(pe, Operation { buffer, fetch: None, waiters, counts })
    }

    /// Stores `value` at `offset` on `pe`, room or no room. It arrives lowest byte first.
    ///
    /// # Safety
    /// The word must be in the arena, and belong to no segment.
    pub(crate) unsafe fn put_control(&mut self, pe: Pe, offset: usize, value: u64) -> Result<()> {
        // SAFETY: the caller's promise, and the value is copied.
        unsafe { self.put(pe, offset, (&raw const value).cast(), 8, Source::Control) }
    }

    /// # Safety
    /// The range at `offset` must be in the arena, and `local` must be writable until `done` finishes.
    pub(crate) unsafe fn get(
        &mut self,
        pe: Pe,
        offset: usize,
        local: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<()> {
        let remote = self.arena.at(offset);
        if pe == self.me {
            // SAFETY: the caller's promise.
            unsafe { racy::copy(remote, local, len) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.call(pe, |rofi| unsafe { rofi.get(pe, remote, local, len) })?;
        self.started(pe, Operation { waiters: vec![done.begin()], counts: true, ..Operation::default() })
    }

    /// # Safety
    /// The word at `offset` must be aligned, and in the arena.
    pub(crate) unsafe fn atomic(
        &mut self,
        pe: Pe,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<()> {
        let remote = self.arena.at(offset);
        if pe == self.me {
            // SAFETY: the caller's promise. The atomics of peers take effect only inside ROFI's calls, so not meanwhile.
            let old = unsafe { atomic.apply(remote) };
            self.finished.extend(fetch.map(|done| (done.begin(), Some(old))));
            return Ok(());
        }
        let words = StableBuffer::new(size_of::<Words>());
        // SAFETY: the caller's promise, and the words are kept until the operation is confirmed.
        self.call(pe, |rofi| unsafe { rofi.atomic(pe, remote, atomic, words.as_ptr(), fetch.is_some()) })?;
        self.started(
            pe,
            Operation { buffer: Some(words), fetch: fetch.map(Completion::begin), waiters: Vec::new(), counts: true },
        )
    }

    fn started(&mut self, pe: Pe, operation: Operation) -> Result<()> {
        let (peer, is_awaited) = (&mut self.peers[pe], operation.fetch.is_some() || !operation.waiters.is_empty());
        peer.unconfirmed.push_back(operation);
        self.in_flight += 1;
        let count = peer.unconfirmed.len();
        if is_awaited || count >= peer.wanted + WINDOW.0 / 2 || count >= WINDOW.0 {
            self.confirm(pe, count)
        } else {
            Ok(())
        }
    }

    /// Sees to it that the oldest `count` operations on `pe` get confirmed. Those that start while a probe is in flight
    /// share the next one.
    fn confirm(&mut self, pe: Pe, count: usize) -> Result<()> {
        let peer = &mut self.peers[pe];
        peer.wanted = peer.wanted.max(count);
        if peer.wanted == 0 || peer.probe.is_some() {
            return Ok(());
        }
        let (words, load) = (StableBuffer::new(size_of::<Words>()), Atomic::new(AtomicType::U64, AtomicOp::Load, 0));
        let probe_word = self.arena.at(PROBE_WORD);
        // SAFETY: the probe word is an aligned word of the arena, and the words are kept until the answer is in them.
        self.call(pe, |rofi| unsafe { rofi.atomic(pe, probe_word, load, words.as_ptr(), true) })?;
        self.peers[pe].probe = Some((words, self.peers[pe].unconfirmed.len()));
        self.in_flight += 1;
        Ok(())
    }

    pub(crate) fn confirm_all(&mut self) -> Result<()> {
        (0..self.peers.len()).try_for_each(|pe| self.confirm(pe, self.peers[pe].unconfirmed.len()))
    }

    /// Holds `done` until every put, get and atomic so far is complete.
    pub(crate) fn quiet(&mut self, done: &Completion) -> Result<()> {
        for pe in 0..self.peers.len() {
            let operations = &mut self.peers[pe].unconfirmed;
            if let Some(last) = operations.iter().rposition(|operation| operation.counts) {
                operations[last].waiters.push(done.begin());
                self.confirm(pe, last + 1)?;
            }
        }
        Ok(())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Lets ROFI serve peers and take in what has arrived.
    pub(crate) fn flush(&self) {
        // SAFETY: this holds the arena and its own buffers, and callers keep theirs until a token that this holds is used.
        self.calls.iter().for_each(|calls| unsafe { calls.flush() });
    }

    /// Ends the operations whose probe has been answered, and returns whether there were any.
    pub(crate) fn reap(&mut self) -> Result<bool> {
        check_none_dropped(self.me)?;
        let mut any = false;
        for pe in 0..self.peers.len() {
            let peer = &mut self.peers[pe];
            let Some((_, count)) = peer.probe.take_if(|(words, _)| words.result() != 0) else { continue };
            for Operation { buffer, fetch, waiters, .. } in peer.unconfirmed.drain(..count) {
                self.finished.extend(fetch.map(|token| (token, buffer.as_ref().map(StableBuffer::result))));
                self.finished.extend(waiters.into_iter().map(|token| (token, None)));
            }
            (peer.wanted, any) = (peer.wanted.saturating_sub(count), true);
            self.in_flight -= count + 1;
            self.confirm(pe, 0)?;
        }
        Ok(any)
    }

    /// Gives ROFI up for good, and returns the tokens of unfinished operations. The providers have no thread, so nothing
    /// touches their buffers again.
    pub(crate) fn abandon(&mut self) -> Vec<Token> {
        self.calls = None;
        let operations = self.peers.iter_mut().flat_map(|peer| std::mem::take(peer).unconfirmed);
        operations.flat_map(|operation| operation.waiters.into_iter().chain(operation.fetch)).collect()
    }
}
