//! The transport, as the traits of `lamellae-core` see it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::{
    Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Context, Error, Hosts, Lane, MessageBarrier, Pe,
    RemoteSegment, Result, Segment, SegmentId, Ticket, wait_until,
};
use parking_lot::Mutex;

use crate::arena::{Arena, Segments, parse_key};
use crate::context::RofiContext;
use crate::engine::{Phase, Shared};
use crate::{Provider, rings};

/// One PE's end of a job over ROFI. Dropping it without a [`shutdown`](CommShutdown::shutdown) fails the peers.
///
/// It [registers](CommMem::register) only memory that starts on a page and lies in one shared mapping. A quiet waits for
/// the operations of every context.
pub struct Rofi {
    pub(crate) shared: Arc<Shared>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) segments: Mutex<Segments>,
    pub(crate) hosts: Hosts,
    pub(crate) caps: Caps,
    pub(crate) provider: Option<Provider>,
    pub(crate) barrier: MessageBarrier,
}

impl Rofi {
    /// What ROFI runs on; `None` in a job of one PE, which does not start it.
    pub fn provider(&self) -> Option<&Provider> {
        self.provider.as_ref()
    }

    /// Each PE completes its operations and sends a FIN to all. After that nobody asks anything of it.
    fn leave(&self) -> Result<()> {
        let shared = &self.shared;
        self.barrier.wait_to_close(self)?;
        shared.while_open(|engine| {
            engine.phase = Phase::Draining;
            engine.wire.confirm_all()
        })?;
        wait_until(self, &[], || shared.with(|engine| Ok(engine.wire.is_idle().then_some(()))))?;
        shared.with(|engine| {
            engine.phase = Phase::FinSent;
            engine.rings.send_fin(&mut engine.wire)
        })?;
        wait_until(self, &[], || {
            shared.with(|engine| Ok((0..shared.pes).all(|pe| engine.rings.has_sent_fin(pe)).then_some(())))
        })?;
        // A FIN may have been queued behind data that its peer was still fetching.
        shared.with(|engine| {
            engine.drain();
            Ok(())
        })
    }
}

impl CommInfo for Rofi {
    fn name(&self) -> &'static str {
        crate::NAME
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

    fn bytes_moved(&self) -> u64 {
        self.shared.bytes.load(Relaxed)
    }
}

// SAFETY: a segment is the caller's own memory or a range of the arena, which is private memory that the transport holds.
unsafe impl CommMem for Rofi {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        self.segments.lock().create(&self.arena, len)
    }

    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        unsafe { self.segments.lock().alias(&self.arena, base, len) }
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        // SAFETY: the caller's promise.
        unsafe { self.segments.lock().destroy(&self.arena, id) };
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        if pe >= self.shared.pes {
            return Err(Error::Unreachable(pe));
        }
        let is_inside = |start, end| start >= rings::reserved(self.shared.pes) && end <= self.arena.len;
        let range = parse_key(key).filter(|range| is_inside(range.start, range.end) && range.start % 4096 == 0);
        let range = range.ok_or_else(|| Error::Corrupt("a segment's key names no part of the arena".into()))?;
        Ok(RemoteSegment::new(pe, range.len(), None, [range.start as u64, 0]))
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.segments.lock().table.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.segments.lock().table.address(id, offset)
    }
}

impl CommProgress for Rofi {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        self.shared.while_open(|_| Ok(Box::new(RofiContext(self.shared.clone())) as _))
    }

    fn poll(&self) -> Result<bool> {
        self.shared.poll()
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        Some(self.shared.engine.sleeper.arm()).filter(|_| self.shared.may_sleep(lanes))
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.shared.engine.sleeper.sleep(
            ticket,
            &[self.shared.sockets.as_fd()],
            timeout.min(self.shared.sleep_limit()),
        );
    }

    fn wake(&self) {
        self.shared.engine.sleeper.wake();
    }

    fn quiet_all(&self, done: &Completion) -> Result<()> {
        self.shared.with(|engine| engine.wire.quiet(done))
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }
}

impl CommShutdown for Rofi {
    fn shutdown(&self) -> Result<()> {
        let outcome = self.leave();
        self.shared.close(outcome.is_err());
        outcome
    }

    fn force_shutdown(&self) {
        self.shared.close(true);
    }

    fn force_shutdown_blaming(&self, pe: Pe) {
        let cause = "it is gone or out of reach".into();
        let _ = self.shared.with(|_| Err::<(), _>(Error::PeerFailed { pe, cause }));
        self.force_shutdown();
    }
}

impl Drop for Rofi {
    fn drop(&mut self) {
        self.force_shutdown();
    }
}

impl std::fmt::Debug for Rofi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rofi").field("pe", &self.shared.me).field("provider", &self.provider).finish_non_exhaustive()
    }
}
