//! The transport traits.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::backend::{MessageQueues, wire};
use lamellae_core::{
    Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts, Lane, Mapping,
    MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId, SegmentTable, Ticket, wait_until,
};
use parking_lot::Mutex;

use crate::context::FabricContext;
use crate::endpoint::{Limits, RegionId};
use crate::engine::MAX_CHUNK;
use crate::memory;
use crate::shared::Shared;
use crate::{Provider, ffi};

/// One PE's end of a job over libfabric. Dropping it without a [shutdown](CommShutdown::shutdown) is a
/// [forced one](CommShutdown::force_shutdown).
pub struct Libfabric {
    pub(crate) shared: Arc<Shared>,
    pub(crate) caps: Caps,
    pub(crate) warning: Option<String>,
    provider: Provider,
    hosts: Hosts,
    /// Each segment's region, unless it is empty, and its memory, unless that is the caller's.
    segments: Mutex<SegmentTable<(Option<RegionId>, Option<Mapping>)>>,
    barrier: MessageBarrier,
}

impl Libfabric {
    pub(crate) fn new(shared: Shared, limits: &Limits, provider: Provider, hosts: Hosts) -> Self {
        let (mut caps, segments, barrier) =
            (Caps::new(shared.max_message), Mutex::default(), MessageBarrier::default());
        caps.software_rma = crate::choose::uses_sockets(&provider);
        // Such providers share libfabric's own implementation, which is the compiler's atomic built-ins.
        caps.atomics_match_cpu = caps.software_rma;
        if limits.can_notify && shared.pes <= MessageQueues::MAX_NOTIFYING {
            caps.max_put_notify = limits.max_transfer.min(MAX_CHUNK);
        }
        Self { shared: Arc::new(shared), caps, warning: None, provider, hosts, segments, barrier }
    }

    /// The provider and domain in use.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// # Safety
    /// The memory must be `mapping`, or else stay valid until the segment is destroyed.
    unsafe fn add_segment(&self, base: NonNull<u8>, len: usize, mapping: Option<Mapping>) -> Result<Segment> {
        let limits = self.shared.with(|engine| Ok(engine.port.endpoint.limits))?;
        let (mut region, mut route) = (None, [0; 2]);
        if len > 0 {
            memory::prepare(&limits, base, len)?;
            // SAFETY: the caller's promise; a mapping is freed only after its region or the endpoint has closed.
            let new = self.shared.with(|engine| unsafe { engine.port.endpoint.register(base.as_ptr(), len, true) })?;
            (region, route) = (Some(new.0), new.1);
        }
        let key = wire::pack(&[self.shared.me as u64, len as u64, route[0], route[1]]);
        Ok(self.segments.lock().insert(base, len, key, (region, mapping)))
    }

    /// Waits until the provider has finished every operation and message of this PE.
    fn drain(&self) -> Result<()> {
        wait_until(self, &[], || self.shared.with(|engine| Ok(engine.is_drained().then_some(()))))
    }
}

impl Drop for Libfabric {
    fn drop(&mut self) {
        self.force_shutdown();
    }
}

impl fmt::Debug for Libfabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Libfabric")
            .field("pe", &self.shared.me)
            .field("provider", &self.provider)
            .finish_non_exhaustive()
    }
}

impl CommInfo for Libfabric {
    fn name(&self) -> &'static str {
        ffi::NAME
    }

    fn my_pe(&self) -> Pe {
        self.shared.me
    }

    fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    fn bytes_moved(&self) -> u64 {
        self.shared.bytes_moved.load(Relaxed)
    }
}

// SAFETY: a segment's mapping lives in the table until it is destroyed or `self` is dropped, and no peer's is mapped.
unsafe impl CommMem for Libfabric {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        let mapping = Mapping::new(len)?;
        // SAFETY: the memory is the mapping.
        unsafe { self.add_segment(mapping.base(), mapping.size(), Some(mapping)) }
    }

    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        unsafe { self.add_segment(base, len, None) }
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        let removed = self.segments.lock().remove(id);
        if let Some((_, (Some(region), _mapping))) = removed {
            // A failure closes the endpoint, so either way no peer can reach the memory afterwards.
            let _ = self.shared.with(|engine| engine.port.endpoint.deregister(region));
        }
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        match wire::unpack(key) {
            _ if pe >= self.shared.pes => Err(Error::Unreachable(pe)),
            Some(([owner, len, key, base], [])) if owner == pe as u64 => {
                Ok(RemoteSegment::new(pe, len as usize, None, [key, base]))
            }
            _ => Err(Error::Corrupt(format!("{} bytes that are not the key of a segment of PE {pe}", key.len()))),
        }
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.segments.lock().locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.segments.lock().address(id, offset)
    }
}

impl CommProgress for Libfabric {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        self.shared.engine.check()?;
        Ok(Box::new(FabricContext::new(&self.shared)))
    }

    fn poll(&self) -> Result<bool> {
        self.shared.poll()
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        self.shared.arm(lanes, None)
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.shared.sleep(ticket, timeout);
    }

    fn wake(&self) {
        self.shared.engine.sleeper.wake();
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.shared.engine.check()?;
        self.shared.all.watch(done)
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }
}

impl CommShutdown for Libfabric {
    fn shutdown(&self) -> Result<()> {
        self.drain()?;
        self.barrier.wait_to_close(self)?;
        self.shared.with(|engine| {
            engine.leaving = true;
            // PEs that are threads share `shm`'s mappings, so a send to one that has closed would fault. None closes with a
            // signal still to come if each sees the barrier below to its end, which it can, because `shm` loses nothing.
            engine.lenient_until = crate::choose::is_shared_memory(&self.provider)
                .then(|| std::time::Instant::now() + Duration::from_secs(1));
            Ok(())
        })?;
        // All work is done, but a peer still in the barrier above would take a closed connection for a failure. A
        // second barrier shows that none is. Its own last messages may be lost, so its failure means nothing.
        let _ = self.drain().and_then(|()| self.barrier()).and_then(|()| self.drain());
        self.shared.close();
        Ok(())
    }

    fn force_shutdown(&self) {
        self.shared.close();
    }

    fn force_shutdown_blaming(&self, pe: Pe) {
        let _ =
            self.shared.with(|_| Err::<(), _>(Error::PeerFailed { pe, cause: "it is gone or out of reach".into() }));
    }
}
