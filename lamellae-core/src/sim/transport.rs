//! The transport traits on the simulated fabric.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cache::Cache;
use super::fabric::Fabric;
use super::wire::{Access, Buffer, Envelope, Event, Operation, Stream};
use super::{Atomics, Options};
use crate::{
    Atomic, AtomicOp, Blocking, Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts,
    Lane, Mapping, MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId, Ticket,
};

/// The most that one put or get takes on.
const LARGEST: usize = 4096;

/// Unread messages from one PE on one lane.
const QUEUE: usize = 8;

/// Unfinished puts, gets and atomics of one PE.
const OPERATIONS: usize = 32;

pub(super) struct SimTransport {
    fabric: Arc<Fabric>,
    me: Pe,
    caps: Caps,
    barrier: MessageBarrier,
    cache: Cache,
}

impl SimTransport {
    pub(super) fn new(fabric: Arc<Fabric>, me: Pe, options: &Options) -> Self {
        let mut caps = Caps::new(options.max_message);
        (caps.cooperative, caps.software_rma) = (true, options.seed % 2 == 1);
        caps.max_put_notify = if options.seed % 4 == 1 { LARGEST } else { 0 };
        for (ty, op) in Atomic::kinds() {
            let basic = ty == ty.unsigned() && matches!(op, AtomicOp::CompareExchange | AtomicOp::Add);
            if options.atomics == Atomics::All || options.atomics == Atomics::Few && basic {
                caps.allow_atomic(ty, op);
            }
        }
        Self { fabric, me, caps, barrier: MessageBarrier::default(), cache: Cache::new() }
    }

    fn add_segment(&self, base: NonNull<u8>, len: usize, memory: Option<Mapping>) -> Segment {
        let mut segment = self.fabric.lock().nodes[self.me].segments.insert(base, len, Vec::new(), memory);
        segment.key = [segment.id.0, len as u64].map(u64::to_le_bytes).concat();
        segment
    }
}

impl CommInfo for SimTransport {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn my_pe(&self) -> Pe {
        self.me
    }

    fn hosts(&self) -> &Hosts {
        &self.fabric.hosts
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn bytes_moved(&self) -> u64 {
        self.fabric.lock().nodes[self.me].bytes_moved
    }
}

// SAFETY: a segment's memory is kept in the fabric, which this transport holds, until the segment is destroyed.
unsafe impl CommMem for SimTransport {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        let state = self.fabric.lock();
        let used: usize = state.nodes[self.me].segments.iter().map(|(segment, _)| segment.len).sum();
        let free = state.options.memory.saturating_sub(used);
        drop(state);
        if len > free {
            let detail = format!("the simulated PE has {free} bytes free; raise its `memory`");
            return Err(Error::OutOfMemory { requested: len, detail });
        }
        Mapping::new(len).map(|memory| self.add_segment(memory.base(), len, Some(memory)))
    }

    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        unsafe { self.cache.pin(base, len) }?;
        Ok(self.add_segment(base, len, None))
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        self.fabric.lock().nodes[self.me].segments.remove(id);
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        match key.as_chunks() {
            _ if pe >= self.num_pes() => Err(Error::Unreachable(pe)),
            (&[id, len], []) => {
                Ok(RemoteSegment::new(pe, usize::from_le_bytes(len), None, [u64::from_le_bytes(id), 0]))
            }
            _ => Err(Error::Corrupt("a segment's key has the wrong length".into())),
        }
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.fabric.lock().nodes[self.me].segments.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.fabric.lock().nodes[self.me].segments.address(id, offset)
    }
}

impl CommProgress for SimTransport {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        let streams = &mut self.fabric.lock().nodes[self.me].streams;
        streams.push(Stream::default());
        Ok(Box::new(SimContext {
            fabric: self.fabric.clone(),
            me: self.me,
            caps: self.caps.clone(),
            index: streams.len() - 1,
        }))
    }

    fn poll(&self) -> Result<bool> {
        let mut state = self.fabric.lock();
        state.nodes[self.me].check()?;
        if state.random.u8(..8) == 0 {
            self.fabric.pause(&mut state, self.me, Duration::ZERO);
        }
        let delivered = state.tick().and_then(|()| state.deliver(self.me));
        delivered.map_err(|error| state.nodes[self.me].end(error))
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        let state = self.fabric.lock();
        let node = &state.nodes[self.me];
        let waiting = lanes.iter().any(|lane| node.lanes.get(lane).is_some_and(|queue| !queue.is_empty()));
        (!waiting && node.ending.is_none()).then(|| Ticket(self.fabric.wakes[self.me].load(Relaxed)))
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        let mut state = self.fabric.lock();
        // A refused PE comes back soon, or a flood would spend its virtual time asleep.
        let refused = std::mem::take(&mut state.nodes[self.me].refused);
        let timeout = if refused { timeout.min(Duration::from_nanos(10 * state.latency())) } else { timeout };
        if self.fabric.wakes[self.me].load(Relaxed) == ticket.0 {
            self.fabric.pause(&mut state, self.me, timeout);
        }
    }

    fn wake(&self) {
        self.fabric.wakes[self.me].fetch_add(1, Relaxed);
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        let node = &mut self.fabric.lock().nodes[self.me];
        node.check().map(|()| node.ledger.watch(done))
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(self.fabric.lock().clock)
    }
}

impl CommShutdown for SimTransport {
    fn shutdown(&self) -> Result<()> {
        let done = Completion::new();
        self.quiet_all(&done)?;
        Blocking::new(self)?.wait(&done)?;
        self.barrier.wait_to_close(self)?;
        self.fabric.lock().nodes[self.me].end(Error::Closed);
        Ok(())
    }

    fn force_shutdown(&self) {
        let mut state = self.fabric.lock();
        // If another PE failed first, everybody hears that from it.
        if !matches!(state.nodes[self.me].ending, Some(Error::Closed | Error::PeerFailed { .. })) {
            (0..self.num_pes()).for_each(|pe| state.post_soon(pe, Event::Failure(self.me)));
        }
        state.nodes[self.me].end(Error::Closed);
    }
}

struct SimContext {
    fabric: Arc<Fabric>,
    me: Pe,
    caps: Caps,
    index: usize,
}

impl SimContext {
    /// Sends the access that `make` gives, with what it finishes, unless the fabric is full or feels like refusing.
    fn start<'c>(
        &self,
        target: &RemoteSegment,
        (offset, len): (usize, usize),
        notification: Option<[u8; 4]>,
        make: impl FnOnce(bool, u64) -> (Access, Option<&'c Completion>),
    ) -> Result<bool> {
        let state = &mut *self.fabric.lock();
        let (refuse, late, latency, lag) = (state.whim(8), state.whim(2), state.latency(), state.random.u64(1..500));
        let lane = (self.me, Lane::Control);
        let is_full = notification.is_some() && state.nodes[target.pe].unread.get(&lane) >= Some(&QUEUE);
        let node = &mut state.nodes[self.me];
        node.check()?;
        if refuse || is_full || node.operations.len() >= OPERATIONS {
            node.refused = true;
            return Ok(false);
        }
        let ((access, done), stream) = (make(late, lag), &mut node.streams[self.index]);
        let (over, fenced) = stream.order.entry(target.pe).or_default();
        let time = (state.clock + latency).max(*fenced + 1);
        *over = (time + lag).max(*over);
        let epochs = [stream.ledger.issue(), node.ledger.issue()];
        node.serial += 1;
        node.bytes_moved += len as u64;
        node.operations
            .insert(node.serial, Operation { token: done.map(Completion::begin), context: self.index, epochs });
        let (number, segment) = (node.serial, SegmentId(target.route[0]));
        let envelope = Envelope { origin: self.me, number, segment, offset, notification };
        if notification.is_some() {
            *state.nodes[target.pe].unread.entry(lane).or_default() += 1;
        }
        self.fabric.count(state, self.me, target.pe, None);
        state.post(target.pe, time, Event::Access(envelope, access));
        Ok(true)
    }

    /// # Safety
    /// As for [`Context::try_put`].
    unsafe fn put(
        &self,
        (target, offset): (&RemoteSegment, usize),
        (source, len): (*const u8, usize),
        notification: Option<[u8; 4]>,
        done: &Completion,
    ) -> Result<bool> {
        self.start(target, (offset, len), notification, |late, _| {
            if late {
                return (Access::WriteLate(Buffer(source.cast_mut()), len), Some(done));
            }
            let mut bytes = vec![0; len];
            // SAFETY: the caller vouches for the source.
            unsafe { crate::racy::copy(source, bytes.as_mut_ptr(), len) };
            (Access::Write(bytes), None)
        })
    }
}

// SAFETY: a buffer is touched only while its operation is listed at its origin, and so holds its token.
unsafe impl Context for SimContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        let len = len.min(LARGEST);
        // SAFETY: the caller's promise.
        Ok(if unsafe { self.put((target, offset), (source, len), None, done) }? { len } else { 0 })
    }

    unsafe fn try_put_notify(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        notification: [u8; 4],
        done: &Completion,
    ) -> Result<bool> {
        crate::backend::check_put_notify(len, self.caps.max_put_notify)?;
        // SAFETY: the caller's promise.
        unsafe { self.put((target, offset), (source, len), Some(notification), done) }
    }

    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        let len = len.min(LARGEST);
        Ok(if self.start(source, (offset, len), None, |_, _| (Access::Read(Buffer(target), len), Some(done)))? {
            len
        } else {
            0
        })
    }

    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        if !self.caps.atomic_op(atomic.ty, atomic.op) {
            return Err(Error::Unsupported(format!("{:?} on {:?}", atomic.op, atomic.ty)));
        }
        self.start(target, (offset, atomic.ty.size()), None, |_, lag| (Access::Atomic(atomic, lag), fetch))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        let state = &mut *self.fabric.lock();
        state.nodes[self.me].check()?;
        let (len, refuse) = (crate::message_len(parts, self.caps.max_message)?, state.whim(8));
        let unread = state.nodes.get_mut(pe).ok_or(Error::Unreachable(pe))?.unread.entry((self.me, lane)).or_default();
        if refuse || *unread >= QUEUE {
            state.nodes[self.me].refused = true;
            return Ok(false);
        }
        *unread += 1;
        state.nodes[self.me].bytes_moved += len as u64;
        self.fabric.count(state, self.me, pe, Some(len).filter(|_| lane != Lane::Barrier));
        state.post_soon(pe, Event::Message(self.me, lane, parts.concat()));
        Ok(true)
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        let mut state = self.fabric.lock();
        let node = &mut state.nodes[self.me];
        let Some((from, message)) = node.lanes.entry(lane).or_default().pop_front() else { return Ok(false) };
        let left = node.unread.remove(&(from, lane)).expect("a message is counted until it is read") - 1;
        node.unread.extend((left > 0).then_some(((from, lane), left)));
        drop(state);
        sink(from, &message);
        Ok(true)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        let node = &mut self.fabric.lock().nodes[self.me];
        node.check().map(|()| node.streams[self.index].ledger.watch(done))
    }

    fn fence(&self, _: &Completion) -> Result<()> {
        let node = &mut self.fabric.lock().nodes[self.me];
        node.streams[self.index].order.values_mut().for_each(|(over, fenced)| *fenced = *over);
        node.check()
    }
}
