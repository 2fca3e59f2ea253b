//! The transport traits.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use lamellae_core::{
    Blocking, Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts, Lane,
    MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId, Ticket,
};

use crate::context::UcxContext;
use crate::ffi;
use crate::key::Key;
use crate::shared::Shared;

/// One PE's end of a job over UCX. Dropping it without a [shutdown](CommShutdown::shutdown) is a
/// [forced one](CommShutdown::force_shutdown).
pub struct Ucx {
    pub(crate) shared: Arc<Shared>,
    pub(crate) me: Pe,
    pub(crate) hosts: Hosts,
    pub(crate) caps: Caps,
    pub(crate) barrier: MessageBarrier,
    pub(crate) warning: Option<String>,
}

impl Drop for Ucx {
    fn drop(&mut self) {
        self.force_shutdown();
    }
}

impl fmt::Debug for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ucx").field("pe", &self.me).finish_non_exhaustive()
    }
}

impl CommInfo for Ucx {
    fn name(&self) -> &'static str {
        ffi::NAME
    }

    fn my_pe(&self) -> Pe {
        self.me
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

// SAFETY: the main worker keeps a segment's memory, and the key that maps a neighbour's, until they are given up.
unsafe impl CommMem for Ucx {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        self.shared.with(|main| main.segments.create(len, &mut main.engine.peers))
    }

    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        self.shared.with(|main| unsafe { main.segments.register(base, len) })
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        self.shared.main.lock().segments.table.remove(id);
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        if pe >= self.shared.pes {
            return Err(Error::Unreachable(pe));
        }
        let corrupt = || Error::Corrupt(format!("{} bytes that are not the key of a segment of PE {pe}", key.len()));
        let is_live = || self.shared.main.lock().segments.table.iter().any(|(segment, _)| segment.key == key);
        let key = Key::decode(key).filter(|key| key.owner == pe && (pe != self.me || is_live())).ok_or_else(corrupt)?;
        let may_map = key.shared && pe != self.me && self.hosts.host_of(pe) == self.hosts.host_of(self.me);
        let mapped = self.shared.with(|main| main.engine.peers.attach(pe, &key, may_map))?;
        let own = NonNull::new(std::ptr::with_exposed_provenance_mut(key.base as usize)).filter(|_| pe == self.me);
        Ok(RemoteSegment::new(pe, key.len as usize, own.or(mapped), [key.serial, key.base]))
    }

    unsafe fn detach(&self, segment: &RemoteSegment) {
        self.shared.detach(segment.pe, segment.route[0]);
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.shared.main.lock().segments.table.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.shared.main.lock().segments.table.address(id, offset)
    }
}

impl CommProgress for Ucx {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        Ok(Box::new(UcxContext::new(&self.shared)?))
    }

    fn poll(&self) -> Result<bool> {
        self.shared.poll()
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        self.shared.arm(lanes)
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.shared.sleep(ticket, timeout);
    }

    fn wake(&self) {
        self.shared.main.sleeper.wake();
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        // For puts to mapped memory.
        fence(SeqCst);
        self.shared.quiet_all(done)
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }
}

impl CommShutdown for Ucx {
    fn shutdown(&self) -> Result<()> {
        let done = Completion::new();
        self.quiet_all(&done)?;
        Blocking::new(self)?.wait(&done)?;
        self.barrier.wait_to_close(self)?;
        self.shared.main.lock().leaving = true;
        // All work is done, but a peer still in the barrier above would take a closed connection for a failure. A
        // second barrier shows that none is. Its own last messages may be lost, so its failure means nothing.
        let _ = self.barrier();
        self.force_shutdown();
        Ok(())
    }

    fn force_shutdown(&self) {
        let _ = self.shared.with(|_| Err::<(), _>(Error::Closed));
    }

    fn force_shutdown_blaming(&self, pe: Pe) {
        let _ =
            self.shared.with(|_| Err::<(), _>(Error::PeerFailed { pe, cause: "it is gone or out of reach".into() }));
    }
}
