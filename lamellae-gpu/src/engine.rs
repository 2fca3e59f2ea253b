//! Asynchronous copies.
//!
//! Each copy goes on a stream and is followed by an event from a ring. Polling retires each stream's copies in order.
//! The device never touches a caller's ordinary host memory: that goes through pinned bounce buffers, so no call waits
//! for the driver to stage it, and an engine can let go of it at any moment.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use lamellae_core::{Completion, Epoch, Error, Ledger, Result, Token, racy};
use parking_lot::Mutex;

use crate::bounce::Bounce;
use crate::stream::Event;
use crate::{Device, DevicePtr, Options, Stream};

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// Ordinary host memory.
    Host(*mut u8),
    /// Memory that the device can address.
    Device(DevicePtr),
}

impl Address {
    /// The address that is `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        match self {
            Self::Host(address) => Self::Host(address.wrapping_add(bytes)),
            Self::Device(address) => Self::Device(address + bytes as u64),
        }
    }
}

/// A copy to make.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer<'a> {
    /// Where to.
    pub target: Address,
    /// Where from.
    pub source: Address,
    /// How many bytes; not zero.
    pub len: usize,
    /// The caller's name for a group of copies that [`CopyEngine::quiet`] can wait for. By default 0.
    pub context: u64,
    /// The stream to queue it on, if both ends are on the device's side. By default the engine's own.
    pub stream: Option<&'a Stream>,
}

impl Transfer<'_> {
    /// A copy on the engine's own stream, in context 0.
    pub fn new(source: Address, target: Address, len: usize) -> Self {
        Self { source, target, len, context: 0, stream: None }
    }
}

/// What a [`CopyEngine`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyStats {
    /// The bytes of the copies that it has queued.
    pub bytes: u64,
    /// How many events are pending now.
    pub in_flight: usize,
    /// The most that ever were.
    pub high_water: usize,
    /// The size of the ring.
    pub events: usize,
}

/// Queues copies on a device and learns when they are done. Any number of threads may use it at once.
///
/// A failure of the driver is final. The engine first waits for the device to stop copying, and then gives the error to
/// every unfinished operation and every later call.
pub struct CopyEngine {
    device: Device,
    /// The number of entries in the queues; plus one once the engine has failed, so that no poll takes it for idle.
    pending: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    /// The engine's own stream first, and then each caller's stream that has an entry.
    queues: Vec<Queue>,
    /// The events that are not pending. They are made on demand.
    spare: VecDeque<Event>,
    /// Used only on the engine's own stream, which makes its pieces come back in order.
    bounce: Bounce,
    ledgers: BTreeMap<u64, Ledger>,
    stats: CopyStats,
    failure: Option<Error>,
}

struct Queue {
    stream: Stream,
    entries: VecDeque<Entry>,
}

struct Entry {
    event: Event,
    context: u64,
    epoch: Epoch,
    token: Option<Token>,
    piece: Piece,
}

/// What a copy has in the bounce ring.
#[derive(Default)]
struct Piece {
    address: DevicePtr,
    len: usize,
    /// Where its bytes go when they have arrived.
    deliver_to: Option<*mut u8>,
}

// SAFETY: whoever queues a copy vouches for its host memory, whichever thread retires it.
unsafe impl Send for Piece {}

impl CopyEngine {
    /// The longest that a thread should sleep while the engine [is busy](Self::is_busy): a finished copy wakes nobody.
    pub const NAP: Duration = Duration::from_micros(50);

    /// An engine with the [`events`](Options::events) and [`staging`](Options::staging) of `options`.
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let state = State {
            queues: vec![Queue { stream: device.stream()?, entries: VecDeque::new() }],
            spare: VecDeque::new(),
            bounce: Bounce::new(device, options.staging)?,
            ledgers: BTreeMap::new(),
            stats: CopyStats { events: options.events.max(2), ..CopyStats::default() },
            failure: None,
        };
        Ok(Self { device: device.clone(), pending: AtomicUsize::new(0), state: Mutex::new(state) })
    }

    /// Starts a copy. Returns how many leading bytes it took on; zero means that the ring or the bounce buffers are full,
    /// so [poll](Self::poll) and try again. `done` finishes when those bytes have arrived; but a source in ordinary host
    /// memory is reusable at once, and leaves `done` alone.
    ///
    /// # Safety
    /// The ranges must be valid and must not overlap. One on the device's side must stay alive until the copy is done.
    /// A target in ordinary host memory must stay writable until `done` finishes.
    pub unsafe fn try_copy(&self, transfer: Transfer<'_>, done: Option<&Completion>) -> Result<usize> {
        let Transfer { target, source, len, context, stream } = transfer;
        let mut state = self.state.lock();
        if !state.has_room(stream.is_some())? {
            return Ok(0);
        }
        let (target, source, len, piece, done) = match (target, source, stream) {
            (Address::Device(target), Address::Device(source), _) => (target, source, len, Piece::default(), done),
            (Address::Device(target), Address::Host(source), None) => {
                let Some((address, len)) = state.bounce.take(len) else { return Ok(0) };
                // SAFETY: the caller vouches for the source, and the piece is this copy's alone.
                unsafe { racy::copy(source, address as *mut u8, len) };
                (target, address, len, Piece { address, len, deliver_to: None }, None)
            }
            (Address::Host(target), Address::Device(source), None) => {
                let Some((address, len)) = state.bounce.take(len) else { return Ok(0) };
                (address, source, len, Piece { address, len, deliver_to: Some(target) }, done)
            }
            _ => return Err(Error::Unsupported("ordinary host memory at both ends, or on a caller's stream".into())),
        };
        // SAFETY: the caller vouches for its ranges, and the piece is held until the copy is retired.
        self.enqueue(&mut state, stream, context, piece, done, |stream| unsafe { stream.copy(source, target, len) })?;
        state.stats.bytes += len as u64;
        Ok(len)
    }

    /// Has `done` finish when everything that is on `stream` now is done. Returns `false` if the ring is full.
    pub fn try_mark(&self, stream: &Stream, context: u64, done: &Completion) -> Result<bool> {
        let mut state = self.state.lock();
        if !state.has_room(true)? {
            return Ok(false);
        }
        self.enqueue(&mut state, Some(stream), context, Piece::default(), Some(done), |_| Ok(())).map(|()| true)
    }

    /// Queues `work` and an event after it. The entry comes first, so that no failure leaves a copy untracked.
    fn enqueue(
        &self,
        state: &mut State,
        stream: Option<&Stream>,
        context: u64,
        piece: Piece,
        done: Option<&Completion>,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        if stream.is_some_and(|stream| stream.device().vendor() != self.device.vendor()) {
            return Err(Error::Unsupported("a stream of another vendor's driver; make it from this device".into()));
        }
        let event = state.spare.pop_front().map_or_else(|| self.device.event(), Ok);
        let event = event.map_err(|error| self.break_down(state, error))?;
        let epoch = state.ledgers.entry(context).or_default().issue();
        state.stats.in_flight += 1;
        state.stats.high_water = state.stats.high_water.max(state.stats.in_flight);
        self.pending.store(state.stats.in_flight, SeqCst);
        let queue = state.queue(stream);
        let entry = queue.entries.push_back_mut(Entry { event, context, epoch, token: None, piece });
        entry.token = done.map(Completion::begin);
        let queued = work(&queue.stream).and_then(|()| entry.event.record(&queue.stream));
        queued.map_err(|error| self.break_down(state, error))
    }

    /// Retires the copies that are done, and returns whether there were any. When idle it costs one load.
    #[inline]
    pub fn poll(&self) -> Result<bool> {
        if self.is_busy() { self.retire() } else { Ok(false) }
    }

    fn retire(&self) -> Result<bool> {
        let Some(mut state) = self.state.try_lock() else { return Ok(false) };
        state.check()?;
        let before = state.stats.in_flight;
        for index in (0..state.queues.len()).rev() {
            state.retire(index, &self.device).map_err(|error| self.break_down(&mut state, error))?;
        }
        self.pending.store(state.stats.in_flight, SeqCst);
        Ok(state.stats.in_flight < before)
    }

    /// Whether [`poll`](Self::poll) has anything to look at.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.pending.load(SeqCst) > 0
    }

    /// Has `done` finish when the copies started so far in `context`, or in every context, are visible at their targets.
    /// It also flushes the host data path, for the sake of what kernels have stored.
    pub fn quiet(&self, context: Option<u64>, done: &Completion) -> Result<()> {
        self.device.flush_host_data_path();
        if self.is_busy() {
            let mut state = self.state.lock();
            state.check()?;
            let contexts = context.map_or(0..=u64::MAX, |context| context..=context);
            state.ledgers.range_mut(contexts).for_each(|(_, ledger)| ledger.watch(done));
        }
        Ok(())
    }

    /// Fails every unfinished operation and every later call with `error`, without waiting. Afterwards the engine touches
    /// no ordinary host memory, though the device may still be copying.
    pub fn close(&self, error: &Error) {
        self.abandon(&mut self.state.lock(), error);
    }

    /// The counters.
    pub fn stats(&self) -> CopyStats {
        self.state.lock().stats
    }

    #[cold]
    fn break_down(&self, state: &mut State, error: Error) -> Error {
        // If this fails too, the device has faulted and copies nothing more.
        state.queues.iter().for_each(|queue| drop(queue.stream.synchronize()));
        self.abandon(state, &error);
        error
    }

    fn abandon(&self, state: &mut State, error: &Error) {
        state.failure.get_or_insert_with(|| error.clone());
        self.pending.store(1, SeqCst);
        state.stats.in_flight = 0;
        for entry in state.queues.iter_mut().flat_map(|queue| queue.entries.drain(..)) {
            entry.token.into_iter().for_each(|token| token.fail(error.clone()));
            state.spare.push_back(entry.event);
        }
        std::mem::take(&mut state.ledgers).into_values().for_each(|ledger| ledger.fail(error));
    }
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Callers' streams never hold the whole ring: their kernels may be waiting for a copy on the engine's own.
    fn has_room(&self, on_callers_stream: bool) -> Result<bool> {
        let reserved = usize::from(on_callers_stream && self.queues[0].entries.is_empty());
        self.check().map(|()| self.stats.in_flight + reserved < self.stats.events)
    }

    fn queue(&mut self, stream: Option<&Stream>) -> &mut Queue {
        let Some(stream) = stream else { return &mut self.queues[0] };
        match self.queues.iter().position(|queue| queue.stream.as_raw() == stream.as_raw()) {
            Some(index) => &mut self.queues[index],
            None => self.queues.push_mut(Queue { stream: stream.clone(), entries: VecDeque::new() }),
        }
    }

    fn retire(&mut self, index: usize, device: &Device) -> Result<()> {
        let (entries, mut finished) = (&mut self.queues[index].entries, 0);
        while finished < entries.len() && entries[finished].event.is_done()? {
            finished += 1;
        }
        if finished > 0 {
            device.flush_host_data_path();
        }
        for Entry { event, context, epoch, token, piece } in entries.drain(..finished) {
            if let Some(target) = piece.deliver_to {
                // SAFETY: the piece has arrived, and its target stays writable until the token is used.
                unsafe { racy::copy(piece.address as *const u8, target, piece.len) };
            }
            self.bounce.give_back(piece.len);
            self.spare.push_back(event);
            self.stats.in_flight -= 1;
            token.into_iter().for_each(Token::finish);
            let ledger = self.ledgers.get_mut(&context).expect("a context has a ledger while it has a copy");
            ledger.retire(epoch);
            if ledger.is_idle() {
                self.ledgers.remove(&context);
            }
        }
        if index > 0 && entries.is_empty() {
            self.queues.swap_remove(index);
        }
        Ok(())
    }
}

impl fmt::Debug for CopyEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyEngine").field("device", &self.device).finish_non_exhaustive()
    }
}
