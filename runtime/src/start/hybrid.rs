//! One transport made of two: shared memory to the PEs on this host, and a network to the rest.
//!
//! Segments live in shared memory and are registered with the network. Atomics always take the network, because they must
//! be atomic with respect to those of PEs on other hosts.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use lamellae_core::{
    Atomic, Caps, Collective, Collectives, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error,
    Hosts, Lane, Pe, RemoteSegment, Result, Segment, SegmentId, Ticket, Transport, message_len,
};
use lamellae_shmem::Shmem;
use parking_lot::Mutex;

/// Marks the id of a segment that only the network knows.
const FAR_ONLY: u64 = 1 << 63;

pub(super) struct Hybrid {
    /// It has shared memory registered, so it must go first: here, in the relay, and in each context.
    far: Arc<dyn Transport>,
    near: Arc<Shmem>,
    caps: Caps,
    /// The network's id of each segment, by its id in shared memory.
    registered: Mutex<BTreeMap<SegmentId, SegmentId>>,
}

impl Hybrid {
    pub(super) fn new(near: Shmem, far: Arc<dyn Transport>) -> Result<Self> {
        let (near, mut caps) = (Arc::new(near), far.caps().clone());
        caps.max_message = caps.max_message.min(near.caps().max_message);
        caps.shared_memory = true;
        for &collective in Collective::ALL.iter().filter(|&&collective| near.collective_avail(collective)) {
            caps.allow_collective(collective);
        }
        let ends = (Arc::downgrade(&near), Arc::downgrade(&far));
        let relay = std::thread::Builder::new().name("lamellae-relay".into()).stack_size(256 << 10);
        relay.spawn(move || self::relay(&ends.0, &ends.1)).map_err(|error| Error::os("starting a thread", error))?;
        Ok(Self { near, far, caps, registered: Mutex::default() })
    }
}

/// A thread cannot sleep on a futex and a descriptor at once. So sleepers arm both transports and sleep in the network,
/// and this thread passes on the wake-ups of shared memory.
fn relay(near: &Weak<Shmem>, far: &Weak<dyn Transport>) {
    let mut seen = 0;
    while let Some(near) = near.upgrade() {
        let rings = near.wait_for_wakeup(seen, Duration::MAX);
        if std::mem::replace(&mut seen, rings) != rings {
            far.upgrade().inspect(|far| far.wake());
        }
    }
}

impl CommInfo for Hybrid {
    fn name(&self) -> &'static str {
        self.far.name()
    }

    fn my_pe(&self) -> Pe {
        self.near.my_pe()
    }

    fn hosts(&self) -> &Hosts {
        self.near.hosts()
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn warning(&self) -> Option<&str> {
        self.far.warning()
    }

    /// The network's only, to match the name.
    fn bytes_moved(&self) -> u64 {
        self.far.bytes_moved()
    }
}

// SAFETY: every pointer is from the shared-memory transport, which this one holds.
unsafe impl CommMem for Hybrid {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        let mut segment = self.near.create_segment(len)?;
        // SAFETY: `destroy_segment` ends the registration before it frees the memory; and nobody knows of it yet.
        let registered = unsafe {
            let base = segment.base.expect("shared memory is host memory");
            self.far.register(base, segment.len).inspect_err(|_| self.near.destroy_segment(segment.id))?
        };
        self.registered.lock().insert(segment.id, registered.id);
        segment.key = [&[segment.key.len() as u8], &segment.key[..], &registered.key].concat();
        Ok(segment)
    }

    /// Even a neighbour reaches such a segment through the network.
    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        let far = unsafe { self.far.register(base, len) }?;
        Ok(Segment::new(SegmentId(far.id.0 | FAR_ONLY), far.base, far.len, [&[0], &far.key[..]].concat()))
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        if id.0 & FAR_ONLY != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.far.destroy_segment(SegmentId(id.0 & !FAR_ONLY)) };
        }
        let registered = self.registered.lock().remove(&id);
        // SAFETY: the caller's promise covers both.
        unsafe {
            registered.inspect(|&id| self.far.destroy_segment(id));
            self.near.destroy_segment(id);
        }
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        let keys = key.split_first().and_then(|(&len, keys)| keys.split_at_checked(len.into()));
        let (near, far) = keys.ok_or_else(|| Error::Corrupt("a segment's key is cut short".into()))?;
        let mapped = match (!near.is_empty()).then(|| self.near.attach(pe, near)) {
            None | Some(Err(Error::Unreachable(_))) => None,
            Some(mapped) => Some(mapped?),
        };
        // The halves of a damaged key need not agree, and the length must hold for both ways to the memory.
        let (direct, limit) = mapped.map_or((None, usize::MAX), |near| (near.direct, near.len));
        self.far.attach(pe, far).map(|far| RemoteSegment::new(pe, far.len.min(limit), direct, far.route))
    }

    unsafe fn detach(&self, segment: &RemoteSegment) {
        // SAFETY: the caller's promise; the route is the network's.
        unsafe { self.far.detach(segment) };
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.near.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.near.address(id, offset)
    }
}

impl CommProgress for Hybrid {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        let (near, far, limit) = (self.near.open_context()?, self.far.open_context()?, self.caps.max_message);
        Ok(Box::new(HybridContext { near, far, shmem: self.near.clone(), limit, far_first: Default::default() }))
    }

    fn poll(&self) -> Result<bool> {
        self.near.poll().inspect_err(|error| close(&*self.far, Some(error)))?;
        self.far.poll()
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        // The network first, so that a relayed wake-up cannot come before its ticket.
        self.far.arm(lanes).filter(|_| self.near.arm(lanes).is_some())
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.far.sleep(ticket, timeout);
    }

    fn wake(&self) {
        self.far.wake();
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.near.quiet_all(done).and_then(|()| self.far.quiet_all(done))
    }

    fn barrier(&self) -> Result<()> {
        self.far.barrier()
    }

    fn open_collectives(&self, members: &[Pe]) -> Result<Option<Box<dyn Collectives>>> {
        self.near.open_collectives(members)
    }
}

impl CommShutdown for Hybrid {
    fn shutdown(&self) -> Result<()> {
        self.far.shutdown().and_then(|()| self.near.shutdown())
    }

    fn force_shutdown(&self) {
        close(&*self.far, self.near.poll().err().as_ref());
        close(&*self.near, self.far.poll().err().as_ref());
    }
}

/// Closes one of the two transports, and passes on which PE the other has found to have failed.
#[cold]
fn close(transport: &dyn Transport, others: Option<&Error>) {
    match others {
        Some(&Error::PeerFailed { pe, .. }) => transport.force_shutdown_blaming(pe),
        _ => transport.force_shutdown(),
    }
}

struct HybridContext {
    near: Box<dyn Context>,
    far: Box<dyn Context>,
    /// After `far`, whose registrations it outlasts.
    shmem: Arc<Shmem>,
    limit: usize,
    /// Flips with each message received, so that neither transport starves the other.
    far_first: [AtomicBool; Lane::ALL.len()],
}

impl HybridContext {
    fn to(&self, segment: &RemoteSegment) -> &dyn Context {
        if segment.direct.is_some() { &*self.near } else { &*self.far }
    }
}

// SAFETY: each call goes to one of two contexts that keep the contract, with a segment that is valid for it: shared
// memory uses only the direct pointer, and the network only the route.
unsafe impl Context for HybridContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.to(target).try_put(target, offset, source, len, done) }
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
        // SAFETY: the caller's promise.
        unsafe { self.far.try_put_notify(target, offset, source, len, notification, done) }
    }

    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.to(source).try_get(source, offset, target, len, done) }
    }

    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.far.try_atomic(target, offset, atomic, fetch) }
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        let hosts = self.shmem.hosts();
        message_len(parts, self.limit)?;
        let is_near = pe < hosts.num_pes() && hosts.host_of(pe) == hosts.host_of(self.shmem.my_pe());
        if is_near { &self.near } else { &self.far }.try_send(pe, lane, parts)
    }

    fn prepare_send(&self, pe: Pe, lane: Lane) {
        self.near.prepare_send(pe, lane);
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        let far_first = self.far_first[lane as usize].load(Relaxed);
        let (first, second) = if far_first { (&self.far, &self.near) } else { (&self.near, &self.far) };
        let received = first.try_receive(lane, sink)?;
        if received {
            self.far_first[lane as usize].store(!far_first, Relaxed);
        }
        Ok(received || second.try_receive(lane, sink)?)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        self.near.quiet(done).and_then(|()| self.far.quiet(done))
    }
}
