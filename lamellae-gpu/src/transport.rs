//! Device memory as a transport.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use lamellae_core::{
    Atomic, Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts, Lane, Pe,
    RemoteSegment, Result, Segment, SegmentId, Ticket, Transport, wait_until,
};

use crate::{Address, CopyEngine, Device, DeviceHeap, Options, Transfer};

/// A transport whose segments are device memory. It reaches those of the PEs on its host, and has no atomics.
///
/// A host transport, its *carrier*, carries its messages and barriers and detects a peer's death. A context's local
/// buffers are host memory; to copy from device to device, give [`DeviceHeap::mapped`] addresses to the
/// [engine](Self::engine). Creating, destroying and detaching a segment [reclaim](DeviceHeap::reclaim), and so may wait
/// for the device's kernels.
pub struct Gpu(Arc<Shared>);

struct Shared {
    carrier: Arc<dyn Transport>,
    caps: Caps,
    engine: CopyEngine,
    heap: DeviceHeap,
    contexts: AtomicU64,
    sleepers: AtomicUsize,
}

impl Gpu {
    /// Adds `device` to `carrier`, which is shut down with it. No other PE takes part.
    pub fn open(carrier: Arc<dyn Transport>, device: &Device, options: &Options) -> Result<Self> {
        let mut caps = Caps::new(carrier.caps().max_message);
        let &Caps { cooperative, once_per_process, own_startup, .. } = carrier.caps();
        (caps.cooperative, caps.once_per_process, caps.own_startup) = (cooperative, once_per_process, own_startup);
        let (engine, heap) = (CopyEngine::new(device, options)?, DeviceHeap::new(device)?);
        let (contexts, sleepers) = (AtomicU64::new(1), AtomicUsize::new(0));
        Ok(Self(Arc::new(Shared { carrier, caps, engine, heap, contexts, sleepers })))
    }

    /// The engine that makes its copies.
    pub fn engine(&self) -> &CopyEngine {
        &self.0.engine
    }

    /// The heap that holds its segments.
    pub fn heap(&self) -> &DeviceHeap {
        &self.0.heap
    }

    /// Passes a failure of either half on to the other, and so to the peers.
    fn spread<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            self.0.engine.close(error);
            self.0.carrier.force_shutdown();
        })
    }
}

impl CommInfo for Gpu {
    fn name(&self) -> &'static str {
        "gpu"
    }

    fn my_pe(&self) -> Pe {
        self.0.carrier.my_pe()
    }

    fn hosts(&self) -> &Hosts {
        self.0.carrier.hosts()
    }

    fn caps(&self) -> &Caps {
        &self.0.caps
    }

    fn bytes_moved(&self) -> u64 {
        self.0.carrier.bytes_moved() + self.0.engine.stats().bytes
    }
}

// SAFETY: a device segment gives no host pointer.
unsafe impl CommMem for Gpu {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        self.0.heap.create(len)
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        self.0.heap.destroy(id);
        self.0.heap.reclaim();
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        let hosts = self.hosts();
        if pe >= hosts.num_pes() || hosts.host_of(pe) != hosts.host_of(self.my_pe()) {
            return Err(Error::Unreachable(pe));
        }
        self.0.heap.attach(pe, key)
    }

    unsafe fn detach(&self, segment: &RemoteSegment) {
        self.0.heap.detach(segment);
        self.0.heap.reclaim();
    }

    fn locate(&self, _address: *const u8) -> Option<(SegmentId, usize)> {
        None
    }

    fn address(&self, _id: SegmentId, _offset: usize) -> Option<NonNull<u8>> {
        None
    }
}

impl CommProgress for Gpu {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        let (messages, id) = (self.0.carrier.open_context()?, self.0.contexts.fetch_add(1, Relaxed));
        Ok(Box::new(GpuContext { shared: self.0.clone(), messages, id }))
    }

    fn poll(&self) -> Result<bool> {
        self.spread(self.0.engine.poll().and_then(|copied| Ok(self.0.carrier.poll()? || copied)))
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        self.0.carrier.arm(lanes)
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.0.sleepers.fetch_add(1, SeqCst);
        self.0.carrier.sleep(ticket, if self.0.engine.is_busy() { timeout.min(CopyEngine::NAP) } else { timeout });
        self.0.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        self.0.carrier.wake();
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.0.engine.quiet(None, done)
    }

    fn barrier(&self) -> Result<()> {
        self.spread(self.0.engine.poll().and_then(|_| self.0.carrier.barrier()))
    }

    fn now(&self) -> Duration {
        self.0.carrier.now()
    }
}

impl CommShutdown for Gpu {
    fn shutdown(&self) -> Result<()> {
        wait_until(self, &[], || Ok((!self.0.engine.is_busy()).then_some(())))?;
        self.0.engine.close(&Error::Closed);
        self.0.carrier.shutdown()
    }

    fn force_shutdown(&self) {
        self.0.engine.close(&Error::Closed);
        self.0.carrier.force_shutdown();
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("my_pe", &self.my_pe()).field("engine", &self.0.engine).finish_non_exhaustive()
    }
}

struct GpuContext {
    shared: Arc<Shared>,
    messages: Box<dyn Context>,
    id: u64,
}

impl GpuContext {
    /// # Safety
    /// As for [`CopyEngine::try_copy`].
    unsafe fn copy(&self, source: Address, target: Address, len: usize, done: &Completion) -> Result<usize> {
        let transfer = Transfer { context: self.id, ..Transfer::new(source, target, len) };
        // SAFETY: the caller's promise.
        let taken = unsafe { self.shared.engine.try_copy(transfer, Some(done)) }?;
        // A thread that fell asleep while the engine was idle has to start polling.
        if taken > 0 && self.shared.sleepers.load(SeqCst) > 0 {
            self.shared.carrier.wake();
        }
        Ok(taken)
    }
}

fn inside(segment: &RemoteSegment, offset: usize) -> Address {
    Address::Device(DeviceHeap::mapped(segment)).offset(offset)
}

// SAFETY: the engine touches a host buffer only under its lock, before it uses the token, and never after it is closed.
unsafe impl Context for GpuContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(Address::Host(source.cast_mut()), inside(target, offset), len, done) }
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
        unsafe { self.copy(inside(source, offset), Address::Host(target), len, done) }
    }

    unsafe fn try_atomic(&self, _: &RemoteSegment, _: usize, _: Atomic, _: Option<&Completion>) -> Result<bool> {
        Err(Error::Unsupported("atomics on device memory; use them from a kernel".into()))
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        self.messages.try_send(pe, lane, parts)
    }

    fn prepare_send(&self, pe: Pe, lane: Lane) {
        self.messages.prepare_send(pe, lane);
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        self.messages.try_receive(lane, sink)
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        self.shared.engine.quiet(Some(self.id), done)
    }
}
