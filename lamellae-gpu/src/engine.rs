//! Asynchronous copies and signals.
//!
//! Each copy goes on a stream and is followed by an event from a ring. Polling retires each stream's copies in order.
//! The device never touches a caller's ordinary host memory: that goes through pinned bounce buffers, so no call waits
//! for the driver to stage it, and an engine can let go of it at any moment.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use lamellae_core::{Completion, Epoch, Error, Ledger, Result, Token, racy};
use parking_lot::Mutex;

use crate::bounce::Bounce;
use crate::driver::{WORDS_IN_A_WAIT, words};
use crate::stream::{Event, Priority};
use crate::waits::{Sharing, Waiting};
use crate::{Device, DevicePtr, Options, Stream};

/// A wait is queued only on a stream with fewer entries than this. A driver's own queue is finite, and a call that found
/// it full would block under the engine's lock, which the copy that ends the wait may need.
const WAITS_AHEAD: usize = 128;

/// How long an engine that fails or is closed tries to end its waits. It deals with the rest when it is dropped.
const PATIENCE: Duration = Duration::from_millis(500);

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
/// A failure of the driver is final. The engine first waits for its own stream to stop copying, and then gives the error
/// to every unfinished operation and every later call.
pub struct CopyEngine {
    device: Device,
    /// The number of entries in the queues; plus one once the engine has failed, so that no poll takes it for idle.
    pending: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    /// The engine's own stream first, and then each caller's stream that has an entry.
    queues: Vec<Queue>,
    /// The waits that were still unfinished when the engine gave up its entries.
    stranded: Vec<Entry>,
    /// The events that are not pending. They are made on demand.
    spare: VecDeque<Event>,
    /// Used only on the engine's own stream, which makes its pieces come back in order.
    bounce: Bounce,
    ledgers: BTreeMap<u64, Ledger>,
    stats: CopyStats,
    failure: Option<Error>,
    /// Until the engine fails or is closed.
    sharing: Option<Sharing>,
}

struct Queue {
    stream: Stream,
    entries: VecDeque<Entry>,
}

struct Entry {
    event: Event,
    role: Role<(u64, Epoch)>,
    token: Option<Token>,
    piece: Piece,
}

impl Entry {
    fn unfinished_wait(&self) -> Option<&Wait> {
        match &self.role {
            Role::Wait(wait) if self.event.is_done() == Ok(false) => Some(wait),
            _ => None,
        }
    }
}

/// Who waits for an entry.
enum Role<C> {
    /// A copy, signal or mark, which the quiets of a context wait for.
    Counted(C),
    /// No quiet waits for a wait, because its signal may come only after the quiet.
    Wait(Wait),
}

struct Wait {
    first: DevicePtr,
    count: usize,
    _waiting: Waiting,
}

impl Wait {
    /// Queues the writes that end it.
    ///
    /// # Safety
    /// Its words must stay alive until `stream` has got there.
    unsafe fn end(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        words(self.first, self.count).try_for_each(|word| unsafe { stream.write_word(word, CopyEngine::MAX_SIGNAL) })
    }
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

    /// The largest value of a signal. CUDA compares by the sign of a difference and HIP does not, so they differ past it.
    pub const MAX_SIGNAL: u64 = i64::MAX as u64;

    /// An engine with the [`events`](Options::events) and [`staging`](Options::staging) of `options`.
    pub fn new(device: &Device, options: &Options) -> Result<Self> {
        let state = State {
            queues: vec![Queue { stream: device.stream_with(Priority::Top)?, entries: VecDeque::new() }],
            stranded: Vec::new(),
            spare: VecDeque::new(),
            bounce: Bounce::new(device, options.staging)?,
            ledgers: BTreeMap::new(),
            stats: CopyStats { events: options.events.max(2), ..CopyStats::default() },
            failure: None,
            sharing: Some(Sharing::begin(device)),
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
        if !state.has_room_on(stream)? {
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
        let copy = |stream: &Stream| unsafe { stream.copy(source, target, len) };
        self.enqueue(&mut state, stream, Role::Counted(context), piece, done, copy)?;
        state.stats.bytes += len as u64;
        Ok(len)
    }

    /// Has `done` finish when everything that is on `stream` now is done. Returns `false` if the ring is full.
    pub fn try_mark(&self, stream: &Stream, context: u64, done: &Completion) -> Result<bool> {
        self.try_enqueue(Some(stream), context, Some(done), |_| Ok(()))
    }

    /// Stores `value` to `word` after what is on `stream`, or on the engine's own. Whoever sees the value finds that
    /// work's writes, unless the device [needs a flush](Device::needs_flush). Returns `false` if the ring is full.
    ///
    /// # Safety
    /// The word must be aligned, and lie in device memory that stays alive until the signal is done.
    pub unsafe fn try_signal(
        &self,
        stream: Option<&Stream>,
        (word, value): (DevicePtr, u64),
        context: u64,
        done: Option<&Completion>,
    ) -> Result<bool> {
        self.check_signal(value)?;
        // SAFETY: the caller's promise.
        self.try_enqueue(stream, context, done, |stream| unsafe { stream.write_word(word, value) })
    }

    /// Holds up the later work of `stream` until each of the `count` words from `first` on is at least `least`. If the
    /// engine fails or is closed first, it overwrites them to let the stream go.
    ///
    /// Returns how many leading words it took on. Zero means that the ring is full, the stream is far behind, or the
    /// driver has no hardware queue to spare. The last can be for good, so if the stream [is idle](Stream::is_idle), read
    /// the words instead.
    ///
    /// # Safety
    /// The words must be aligned, and lie in this device's memory, which stays alive until the wait is over.
    pub unsafe fn try_wait(&self, stream: &Stream, (first, count): (DevicePtr, usize), least: u64) -> Result<usize> {
        self.check_signal(least)?;
        let (mut state, count) = (self.state.lock(), count.min(WORDS_IN_A_WAIT));
        let is_behind = |queue: &Queue| queue.entries.len() >= WAITS_AHEAD && queue.stream.as_raw() == stream.as_raw();
        if !state.has_room(true)? || count == 0 || state.queues.iter().any(is_behind) {
            return Ok(0);
        }
        let Some(_waiting) = Waiting::begin(stream) else { return Ok(0) };
        // SAFETY: the caller's promise.
        let wait = |stream: &Stream| unsafe { stream.wait_for_words(first, count, least) };
        let role = Role::Wait(Wait { first, count, _waiting });
        self.enqueue(&mut state, Some(stream), role, Piece::default(), None, wait).map(|()| count)
    }

    /// Fails if the device has no signals, or `value` is over [`MAX_SIGNAL`](Self::MAX_SIGNAL).
    pub fn check_signal(&self, value: u64) -> Result<()> {
        let refusal = match self.device.has_signals() {
            true if value <= Self::MAX_SIGNAL => return Ok(()),
            true => format!("a GPU signal of {value}; keep signals below 2^63"),
            false => format!(
                "signals on {:?}, which need HIP's fine-grained memory, or CUDA 11.7 and two hardware queues; update the \
                 driver, unset CUDA_DEVICE_MAX_CONNECTIONS and CUDA_DEVICE_MAX_COPY_CONNECTIONS, or use a barrier",
                self.device
            ),
        };
        Err(Error::Unsupported(refusal))
    }

    fn try_enqueue(
        &self,
        stream: Option<&Stream>,
        context: u64,
        done: Option<&Completion>,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<bool> {
        let mut state = self.state.lock();
        if !state.has_room_on(stream)? {
            return Ok(false);
        }
        self.enqueue(&mut state, stream, Role::Counted(context), Piece::default(), done, work).map(|()| true)
    }

    /// Queues `work` and an event after it. The entry comes first, so that no failure leaves a copy untracked.
    fn enqueue(
        &self,
        state: &mut State,
        stream: Option<&Stream>,
        role: Role<u64>,
        piece: Piece,
        done: Option<&Completion>,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        if stream.is_some_and(|stream| stream.device().vendor() != self.device.vendor()) {
            return Err(Error::Unsupported("a stream of another vendor's driver; make it from this device".into()));
        }
        if stream.is_some_and(Stream::is_capturing) {
            return Err(Error::Unsupported("a stream that is capturing a graph; end the capture first".into()));
        }
        let event = state.spare.pop_front().map_or_else(|| self.device.event(), Ok);
        let event = event.map_err(|error| self.break_down(state, error))?;
        let role = match role {
            Role::Counted(context) => Role::Counted((context, state.ledgers.entry(context).or_default().issue())),
            Role::Wait(wait) => Role::Wait(wait),
        };
        state.stats.in_flight += 1;
        state.stats.high_water = state.stats.high_water.max(state.stats.in_flight);
        self.pending.store(state.stats.in_flight, SeqCst);
        let own = matches!(role, Role::Wait(_)).then(|| state.queues[0].stream.clone());
        let queue = state.queue(stream);
        let entry = queue.entries.push_back_mut(Entry { event, role, token: None, piece });
        entry.token = done.map(Completion::begin);
        let queued = work(&queue.stream).and_then(|()| entry.event.record(&queue.stream));
        if let (Err(_), Role::Wait(wait), Some(own)) = (&queued, &entry.role, own) {
            // An event that was not recorded reads as done, which hides the wait from `end_waits`. The engine is about to
            // report its first error, so these two are only tried.
            let _ = entry.event.record(&queue.stream);
            // SAFETY: the caller of `try_wait` vouches for the words, and `break_down` waits for this stream.
            let _ = unsafe { wait.end(&own) };
        }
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

    /// Fails every unfinished operation and every later call with `error`, and ends the waits for signals. Afterwards the
    /// engine touches no ordinary host memory, though the device may still be copying.
    pub fn close(&self, error: &Error) {
        let mut state = self.state.lock();
        state.end_waits(PATIENCE);
        self.abandon(&mut state, error);
    }

    /// The counters.
    pub fn stats(&self) -> CopyStats {
        self.state.lock().stats
    }

    #[cold]
    fn break_down(&self, state: &mut State, error: Error) -> Error {
        state.end_waits(PATIENCE);
        // A caller's stream is left alone: it may have a kernel that spins, and it never uses the bounce buffers. If this
        // fails too, the device has faulted and copies nothing more.
        let _ = state.queues[0].stream.synchronize();
        self.abandon(state, &error);
        error
    }

    fn abandon(&self, state: &mut State, error: &Error) {
        state.failure.get_or_insert_with(|| error.clone());
        state.sharing = None;
        self.pending.store(1, SeqCst);
        state.stats.in_flight = 0;
        for entry in state.queues.iter_mut().flat_map(|queue| queue.entries.drain(..)) {
            if entry.unfinished_wait().is_some() {
                state.stranded.push(entry);
                continue;
            }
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

    /// Entries that may be held up never fill the ring: what they wait for may need an event too.
    fn has_room(&self, may_be_held_up: bool) -> Result<bool> {
        let reserved = usize::from(may_be_held_up && self.queues[0].entries.is_empty());
        self.check().map(|()| self.stats.in_flight + reserved < self.stats.events)
    }

    /// For a copy, signal or mark, which nothing holds up on the engine's own stream or on an idle one.
    fn has_room_on(&self, stream: Option<&Stream>) -> Result<bool> {
        Ok(self.has_room(true)? || self.has_room(false)? && stream.map_or(Ok(true), Stream::is_idle)?)
    }

    /// Satisfies every wait, since freeing memory or synchronizing would otherwise hang. A signal that was queued already
    /// can lower a word again, so this repeats; but only for `patience`, since a kernel may be holding a stream up too.
    #[cold]
    fn end_waits(&self, patience: Duration) {
        let (own, start) = (&self.queues[0].stream, Instant::now());
        let has_time = || start.elapsed() < patience;
        loop {
            let entries = self.queues.iter().flat_map(|queue| &queue.entries).chain(&self.stranded);
            let waits =
                BTreeMap::from_iter(entries.filter_map(Entry::unfinished_wait).map(|it| ((it.first, it.count), it)));
            let raise = || -> Result<()> {
                // SAFETY: a word stays alive until its wait is over, and freeing waits for this stream too.
                waits.values().try_for_each(|wait| unsafe { wait.end(own) })?;
                let raised = own.device().event()?;
                raised.record(own)?;
                while !raised.is_done()? && has_time() {
                    std::thread::sleep(CopyEngine::NAP);
                }
                Ok(())
            };
            if waits.is_empty() || raise().is_err() || !has_time() {
                return;
            }
            std::thread::sleep(CopyEngine::NAP);
        }
    }

    fn queue(&mut self, stream: Option<&Stream>) -> &mut Queue {
        let Some(stream) = stream else { return &mut self.queues[0] };
        match self.queues.iter().position(|queue| queue.stream.as_raw() == stream.as_raw()) {
            Some(index) => &mut self.queues[index],
            None => self.queues.push_mut(Queue { stream: stream.clone(), entries: VecDeque::new() }),
        }
    }

    fn retire(&mut self, index: usize, device: &Device) -> Result<()> {
        let Queue { stream, entries } = &mut self.queues[index];
        if index > 0 && device.capture_hides_earlier_events() && stream.is_capturing() {
            return Ok(());
        }
        // A stream passes its events in order, and a query costs as much as a small operation, so the strides double.
        let (mut finished, mut stride) = (0, 1);
        while finished < entries.len() {
            let next = entries.len().min(finished + stride);
            match entries[next - 1].event.is_done()? {
                true => (finished, stride) = (next, 2 * stride),
                false if next == finished + 1 => break,
                false => stride = 1,
            }
        }
        if finished > 0 {
            device.flush_host_data_path();
        }
        for Entry { event, role, token, piece } in entries.drain(..finished) {
            if let Some(target) = piece.deliver_to {
                // SAFETY: the piece has arrived, and its target stays writable until the token is used.
                unsafe { racy::copy(piece.address as *const u8, target, piece.len) };
            }
            self.bounce.give_back(piece.len);
            self.spare.push_back(event);
            self.stats.in_flight -= 1;
            token.into_iter().for_each(Token::finish);
            let Role::Counted((context, epoch)) = role else { continue };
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

impl Drop for State {
    /// Freeing the bounce buffers waits for the whole device, so this may take as long as the kernels do.
    fn drop(&mut self) {
        if !self.stranded.is_empty() {
            self.end_waits(Duration::MAX);
            self.stranded.clear();
        }
    }
}

impl fmt::Debug for CopyEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyEngine").field("device", &self.device).finish_non_exhaustive()
    }
}
