//! Transfers to and from device memory that is not mapped here, pipelined through pinned host buffers.
//!
//! Each PE has one pinned segment of the transport, cut into slots. A transfer goes in pieces, several at a time, each
//! through a slot of the PE that asks and a slot of the PE that has the memory:
//!
//! | | The asker | then the owner | then the asker |
//! |---|---|---|---|
//! | Put | fills its slot, and sends a request | gets the slot, copies it to the device, and answers | |
//! | Get | sends a request | copies from the device, puts that to the asker's slot, and answers | empties its slot |
//! | Signal | sends a request with the value | writes the word [after the earlier puts](super::order), and answers | |
//!
//! Serving has slots of its own and waits for nothing that an asker holds, so PEs that flood each other cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Poll;

use bytemuck::{Pod, Zeroable};
use lamellae_core::{Completion, Context, Pe, RemoteSegment, Token, racy};
use lamellae_gpu::{Address, DevicePtr, Pinned, Stream, Transfer};
use parking_lot::Mutex;

use super::order::Order;
use super::pieces::{finished, report, until};
use super::signals::{self, Hold};
use super::{Gpu, refusal};
use crate::base::{Direction, ObjectId};
use crate::memory::{PAGE, Pool, PoolKey, Shape};
use crate::{Error, Result, codec};

/// How many slots there are for asking, which come first, and how many for serving.
const SLOTS: usize = 8;

const PUT: u64 = 0;
const GET: u64 = 1;
const ANSWER: u64 = 2;
const SIGNAL: u64 = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Message {
    kind: u64,
    /// The asker's. A signal needs no buffer, and has one of as many more numbers, which no put can be holding.
    slot: usize,
    /// Its place in the [`Order`].
    number: u64,
    region: ObjectId,
    offset: usize,
    len: usize,
    /// What a signal stores.
    value: u64,
}

/// Bytes of a region on a PE whose memory is not mapped here.
#[derive(Clone, Copy)]
pub(crate) struct Far {
    pub(crate) pe: Pe,
    pub(crate) region: ObjectId,
    pub(crate) offset: usize,
}

pub(crate) struct Relay {
    pinned: Pinned,
    pool: Arc<Pool>,
    slot_len: usize,
    /// One for each serving slot, so that completing one piece does not wait for the others.
    contexts: Vec<Box<dyn Context>>,
    answered: [AtomicBool; 2 * SLOTS],
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    free_to_ask: Vec<usize>,
    free_to_signal: Vec<usize>,
    free_to_serve: Vec<usize>,
    /// Those that wait for a slot.
    requests: VecDeque<(Pe, Message)>,
    peers: BTreeMap<Pe, Peer>,
}

struct Peer {
    slots: Pool,
    order: Order<Message>,
}

fn relay(gpu: &Gpu) -> &Relay {
    gpu.relay.get().expect("a region with a far part has a relay")
}

impl Relay {
    /// The PE's relay, which is made now if it has none.
    pub(crate) fn of(gpu: &Gpu) -> Result<&Self> {
        let _opening = gpu.opening.lock();
        if let Some(relay) = gpu.relay.get() {
            return Ok(relay);
        }
        let slot_len = (gpu.base.settings.gpu.staging / (2 * SLOTS)).next_multiple_of(PAGE);
        let pool = Pool::create(&gpu.base.transport, Shape { len: 2 * SLOTS * slot_len, align: PAGE }, None)?;
        let base = pool.local().expect("a created pool has a local part");
        let (len, pool) = (pool.shape.len, Arc::new(pool));
        // SAFETY: the whole pool, which the result keeps.
        let pinned = unsafe { gpu.opened().device.pin(base, len).map(|pinned| pinned.keeping(pool.clone())) };
        let pinned = pinned.map_err(|error| refusal(&gpu.base, error))?;
        let contexts = (0..SLOTS).map(|_| gpu.base.transport.open_context()).collect::<Result<_, _>>()?;
        let [free_to_ask, free_to_signal, free_to_serve] = [0..SLOTS, SLOTS..2 * SLOTS, 0..SLOTS].map(Vec::from_iter);
        let book = Book { free_to_ask, free_to_signal, free_to_serve, ..Book::default() };
        let relay = Self { pinned, pool, slot_len, contexts, answered: Default::default(), book: Mutex::new(book) };
        Ok(gpu.relay.get_or_init(|| relay))
    }

    pub(crate) fn key(&self) -> PoolKey {
        self.pool.key().cloned().expect("a created pool has a key")
    }

    /// Makes the asking slots of `pes` reachable.
    pub(crate) fn connect(&self, gpu: &Gpu, pes: &[Pe], keys: &[PoolKey]) -> Result<()> {
        let peers = &mut self.book.lock().peers;
        for (&pe, key) in pes.iter().zip(keys) {
            if pe != gpu.base.me && !peers.contains_key(&pe) {
                let slots = Pool::attach(&gpu.base.transport, pe, key, SLOTS * self.slot_len)?;
                peers.insert(pe, Peer { slots, order: Order::new() });
            }
        }
        Ok(())
    }

    fn slot(&self, number: usize) -> DevicePtr {
        self.pinned.device_ptr() + (number * self.slot_len) as u64
    }

    /// The CPU's address for a [slot](Self::slot).
    fn on_host(&self, slot: DevicePtr) -> *mut u8 {
        self.pinned.as_ptr().wrapping_add((slot - self.pinned.device_ptr()) as usize)
    }

    fn with_order<T>(&self, pe: Pe, use_it: impl FnOnce(&mut Order<Message>) -> T) -> Result<T> {
        self.book.lock().peers.get_mut(&pe).map(|peer| use_it(&mut peer.order)).ok_or_else(malformed)
    }

    /// Sends a request, finishes `sent`, and waits for the answer. The caller holds its slot.
    async fn exchange(&self, gpu: &Gpu, pe: Pe, mut request: Message, sent: Option<Token>) -> Result<()> {
        request.number = self.with_order(pe, Order::next_number)?;
        gpu.channel.send(&gpu.base, pe, 0, bytemuck::bytes_of(&request))?;
        sent.into_iter().for_each(Token::finish);
        let answered = &self.answered[request.slot];
        until(|| Ok(answered.load(Acquire))).await?;
        answered.store(false, Relaxed);
        Ok(())
    }

    pub(crate) fn receive(&self, gpu: &Gpu, from: Pe, mut body: &[u8]) -> Result<()> {
        let message: Message = codec::take(&mut body)?;
        let slots = if matches!(message.kind, PUT | GET) { SLOTS } else { 2 * SLOTS };
        match message.kind {
            _ if message.slot >= slots || !(1..=self.slot_len).contains(&message.len) => return Err(malformed()),
            ANSWER => self.answered[message.slot].store(true, Release),
            PUT | GET | SIGNAL => {
                let (mut adding, book) = (gpu.pieces.adding(&gpu.base)?, &mut *self.book.lock());
                let order = &mut book.peers.get_mut(&from).ok_or_else(malformed)?.order;
                for request in order.admit(message.number, message, message.kind != GET) {
                    book.requests.push_back((from, request));
                    if let Some(slot) = book.free_to_serve.pop() {
                        adding = adding.add(None, serve_waiting(gpu.share(), slot));
                    }
                }
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// The next request for serving slot `number`, and where the asker's slot is. If there is none, the slot is free.
    fn next_request(&self, number: usize) -> Result<Option<(Message, (RemoteSegment, usize))>> {
        let book = &mut *self.book.lock();
        let Some((from, request)) = book.requests.pop_front() else {
            book.free_to_serve.push(number);
            return Ok(None);
        };
        let route = &book.peers.get(&from).ok_or_else(malformed)?.slots.routes[0];
        Ok(Some((request, (route.segment, route.skew + request.slot * self.slot_len))))
    }
}

impl Far {
    pub(crate) fn offset(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// Has the owner store `value` to the word here. It finishes `sent` once later requests cannot overtake it.
    pub(super) async fn signal(self, gpu: &Gpu, value: u64, sent: Option<Token>) -> Result<()> {
        let (relay, Self { pe, region, offset }) = (relay(gpu), self);
        let slot = poll_fn(|_| relay.book.lock().free_to_signal.pop().map_or(Poll::Pending, Poll::Ready)).await;
        let request = Message { kind: SIGNAL, slot, number: 0, region, offset, len: size_of::<u64>(), value };
        relay.exchange(gpu, pe, request, sent).await?;
        relay.book.lock().free_to_signal.push(slot);
        Ok(())
    }

    /// Starts the first piece of a transfer, and returns its length; zero means "would block". `hop` gives the copy
    /// between the local end and a slot. `done` finishes when the piece has let go of its local end.
    ///
    /// # Safety
    /// As for [`lamellae_gpu::CopyEngine::try_copy`], for the local end.
    pub(crate) unsafe fn try_start<'a>(
        self,
        gpu: &Gpu,
        direction: Direction,
        hop: impl FnOnce(DevicePtr) -> Transfer<'a>,
        done: Option<&Completion>,
    ) -> Result<usize> {
        let (relay, adding) = (relay(gpu), gpu.pieces.adding(&gpu.base)?);
        let mut book = relay.book.lock();
        let Some(&slot) = book.free_to_ask.last() else { return Ok(0) };
        let (mut hop, filled) = (hop(relay.slot(slot)), Completion::new());
        // A piece on a busy stream may wait for a kernel or signal, and that for another piece, so it leaves the last slot.
        if book.free_to_ask.len() == 1 && !hop.stream.map_or(Ok(true), Stream::is_idle)? {
            return Ok(0);
        }
        book.free_to_ask.pop();
        drop(book);
        hop.len = hop.len.min(relay.slot_len);
        // SAFETY: the caller's promise; and the slot is this piece's alone.
        if direction == Direction::Put && !unsafe { try_hop(gpu, hop, &filled) }? {
            relay.book.lock().free_to_ask.push(slot);
            return Ok(0);
        }
        let kind = if direction == Direction::Put { PUT } else { GET };
        let asking = Asking {
            gpu: gpu.share(),
            pe: self.pe,
            request: Message {
                kind,
                slot,
                number: 0,
                region: self.region,
                offset: self.offset,
                len: hop.len,
                value: 0,
            },
            filled,
            target: End(hop.target),
            token: done.map(Completion::begin),
            hold: hop.stream.map(|stream| gpu.predecessors.add_put(stream, self.pe)),
        };
        adding.add(Some(hop.context), ask(asking));
        // The request leaves now if it can. If not, a thread that is asleep has to start looking.
        gpu.pieces.poll(&gpu.base)?;
        gpu.base.engine.notify();
        Ok(hop.len)
    }
}

/// Starts a copy between a slot and other memory of this PE. Returns `false` for "would block".
///
/// # Safety
/// As for [`lamellae_gpu::CopyEngine::try_copy`], and the caller must hold the slot until `done` finishes.
unsafe fn try_hop(gpu: &Gpu, hop: Transfer<'_>, done: &Completion) -> Result<bool> {
    // SAFETY: the caller's promise. A slot is host memory.
    unsafe {
        match (hop.target, hop.source) {
            (Address::Host(target), Address::Device(slot)) => racy::copy(relay(gpu).on_host(slot), target, hop.len),
            (Address::Device(slot), Address::Host(source)) => racy::copy(source, relay(gpu).on_host(slot), hop.len),
            _ => return Ok(gpu.opened().engine.try_copy(hop, Some(done))? > 0),
        }
    }
    Ok(true)
}

/// An address that a piece can keep.
#[derive(Clone, Copy)]
struct End(Address);

// SAFETY: whoever starts a piece vouches for its local end, whichever thread finishes it.
unsafe impl Send for End {}
// SAFETY: as above.
unsafe impl Sync for End {}

/// A piece that this PE asks for.
struct Asking {
    gpu: Arc<Gpu>,
    pe: Pe,
    request: Message,
    /// For a put, when its slot is full.
    filled: Completion,
    /// For a get, where the bytes go.
    target: End,
    token: Option<Token>,
    /// For a put on a stream, what holds back the signals that follow it.
    hold: Option<Hold>,
}

async fn ask(Asking { gpu, pe, request, filled, target, mut token, hold }: Asking) -> Result<()> {
    let (relay, (sent, arrived)) = (relay(&gpu), hold.map(|hold| (hold.sent, hold.arrived)).unzip());
    let steps = async {
        finished(&filled).await?;
        token.take_if(|_| request.kind == PUT).into_iter().for_each(Token::finish);
        relay.exchange(&gpu, pe, request, sent).await?;
        if request.kind == GET {
            hop(&gpu, target, End(Address::Device(relay.slot(request.slot))), request.len).await?;
        }
        Ok(())
    };
    let end = steps.await.map(|()| relay.book.lock().free_to_ask.push(request.slot));
    report(arrived, report(token, end))
}

/// Serves requests through serving slot `number` until none is waiting.
async fn serve_waiting(gpu: Arc<Gpu>, number: usize) -> Result<()> {
    while let Some((request, theirs)) = relay(&gpu).next_request(number)? {
        serve(&gpu, request, number, theirs).await?;
        gpu.channel.send(&gpu.base, theirs.0.pe, 0, bytemuck::bytes_of(&Message { kind: ANSWER, ..request }))?;
    }
    Ok(())
}

/// Serves a request through serving slot `number`. `theirs` is where the asker's slot is.
async fn serve(gpu: &Gpu, request: Message, number: usize, theirs: (RemoteSegment, usize)) -> Result<()> {
    let (relay, Message { kind, region, offset, len, .. }, (segment, start)) = (relay(gpu), request, theirs);
    let inside = |&(base, size): &(DevicePtr, usize)| (offset.checked_add(len)? <= size).then_some(base);
    // The asker holds the region until it has the answer.
    let memory = gpu.regions.lock().get(&region).and_then(inside).ok_or_else(malformed)? + offset as u64;
    // A signal may follow a write on the engine's stream at once, unless a flush has to come between them.
    let finish_write = async |written: Completion| {
        if gpu.opened().device.needs_flush() {
            finished(&written).await?;
        }
        relay.with_order(segment.pe, |order| order.mark_queued(request.number))?;
        finished(&written).await
    };
    if kind == SIGNAL {
        if len != size_of::<u64>() || !offset.is_multiple_of(len) {
            return Err(malformed());
        }
        until(|| relay.with_order(segment.pe, |order| order.is_first(request.number))).await?;
        // SAFETY: an aligned word inside the region.
        return finish_write(unsafe { signals::start_write(gpu, memory, request.value) }.await?).await;
    }
    let (slot, context, done, mut at) = (relay.slot(SLOTS + number), &relay.contexts[number], Completion::new(), 0);
    let ends = [slot, memory].map(|address| End(Address::Device(address)));
    if kind == GET {
        hop(gpu, ends[0], ends[1], len).await?;
    }
    let cross = || {
        while at < len {
            let local = relay.on_host(slot).wrapping_add(at);
            // SAFETY: both slots are this piece's until it answers, and the relay outlives the transport's use of them.
            let taken = unsafe {
                match kind {
                    GET => context.try_put(&segment, start + at, local, len - at, &done),
                    _ => context.try_get(&segment, start + at, local, len - at, &done),
                }
            };
            match taken? {
                0 => return Ok(false),
                taken => at += taken,
            }
        }
        Ok(true)
    };
    until(cross).await?;
    if kind == GET {
        context.quiet(&done)?;
    }
    finished(&done).await?;
    if kind == PUT {
        finish_write(start_hop(gpu, ends[1], ends[0], len).await?).await?;
    }
    Ok(())
}

/// Copies between a slot and other memory, both of which the calling piece holds.
async fn hop(gpu: &Gpu, target: End, source: End, len: usize) -> Result<()> {
    finished(&start_hop(gpu, target, source, len).await?).await
}

/// Queues a [`hop`]. The calling piece holds both ends until the result finishes.
async fn start_hop(gpu: &Gpu, target: End, source: End, len: usize) -> Result<Completion> {
    let (done, ends) = (Completion::new(), &(target, source));
    // SAFETY: the piece holds both ends until this is done. If it is dropped first, a host end is not touched again, and
    // device or pinned memory is not freed before the device is idle.
    until(|| unsafe { try_hop(gpu, Transfer::new({ ends.1 }.0, { ends.0 }.0, len), &done) }).await?;
    Ok(done)
}

fn malformed() -> Error {
    Error::Decode("a request for device memory lies outside its region or its slot".into())
}
