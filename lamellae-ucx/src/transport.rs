//! Start-up, and the transport traits.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use lamellae_core::bootstrap::allgather_outcome;
use lamellae_core::mail::wire;
use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, Caps, CommInfo, CommMem, CommProgress, CommShutdown, Completion,
    Context, Error, Hosts, Interface, Lane, Lifeline, MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId,
    Ticket, random_u64,
};

use crate::context::UcxContext;
use crate::engine::Engine;
use crate::home::Home;
use crate::segments::{Key, Segments};
use crate::shared::Shared;
use crate::sides::Recipe;
use crate::worker::{self, Worker};
use crate::{Options, atomics, ffi};

/// One PE's end of a job over UCX. Dropping it without a [shutdown](CommShutdown::shutdown) is a
/// [forced one](CommShutdown::force_shutdown).
pub struct Ucx {
    shared: Arc<Shared>,
    me: Pe,
    hosts: Hosts,
    caps: Caps,
    barrier: MessageBarrier,
}

impl Ucx {
    /// Joins the job. Collective: if it fails on one PE it fails on all, where the others get [`Error::PeerFailed`] with
    /// the cause. Each PE connects to itself and to the next, which checks that UCX has a way there. It connects to
    /// another on first use, or when it attaches a segment that it may be able to map.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, pes, hosts) = (bootstrap.rank(), bootstrap.size(), Hosts::discover(bootstrap)?);
        let devices = options.given("NET_DEVICES").unwrap_or_default();
        let interface = Interface::choose(bootstrap, &hosts, &devices.split(',').collect::<Vec<_>>())?;
        let lifeline = Lifeline::open(bootstrap, &hosts, interface.address, options.timeout())?;

        let (defaults, settings) = (options.defaults(&hosts, &interface), options.settings.clone());
        let context = worker::Context::open(&defaults, &settings, pes);
        let worker = context.and_then(|context| Worker::open(context, pes));
        let card = worker.clone().and_then(|worker| Ok([wire::pack(&[random_u64()?]), worker.address()?].concat()));
        let (mut cards, worker) = (allgather_outcome(bootstrap, card, &mut || ())?, worker?);
        let short = || Error::Corrupt("a PE's worker address was cut short at start-up".into());
        let ([key], _) = wire::unpack(&cards[0]).filter(|_| cards.iter().all(|it| it.len() > 8)).ok_or_else(short)?;
        worker.events.borrow_mut().job_key = key;

        let addresses: Arc<[_]> = cards.iter_mut().map(|card| card.split_off(8)).collect();
        let must_zero = options.given("ALLOC_PRIO").is_some();
        let segments = Segments::new(worker.context.clone(), me, hosts.neighbours(me).count() > 1, must_zero);
        let home = Home { engine: Engine::new(worker, me, addresses.clone()), segments, lifeline, leaving: false };
        let recipe = Recipe { defaults, settings, me, addresses };
        let (caps, barrier) = (Caps::new(wire::MAX_MESSAGE), MessageBarrier::default());
        let ucx = Shared::new(home, recipe).map(|shared| Self { shared: Arc::new(shared), me, hosts, caps, barrier });
        let probed = ucx.as_ref().map_err(Clone::clone).and_then(|ucx| {
            ucx.shared.home.lock().engine.peers.endpoint((me + 1) % pes)?;
            let has_rdma = ucx.shared.home.lock().engine.has_rdma;
            Ok([atomics::probe(ucx)?, vec![has_rdma.into()]].concat())
        });
        let (flags, mut ucx) = (allgather_outcome(bootstrap, probed, &mut || ())?, ucx?);
        for (index, (ty, op)) in Atomic::kinds().enumerate() {
            if flags.iter().all(|flags| flags.get(index) == Some(&1)) {
                ucx.caps.allow_atomic(ty, op);
            }
        }
        let can_swap = [AtomicType::U32, AtomicType::U64].iter().all(|&ty| ucx.atomic_op_avail(ty, AtomicOp::Store));
        ucx.caps.software_rma = flags.iter().all(|flags| flags.last() == Some(&0));
        ucx.shared.home.lock().engine.swaps_words = can_swap && ucx.caps.software_rma;
        ucx.shared.bytes_moved.store(0, Relaxed);
        Ok(ucx)
    }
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

    fn bytes_moved(&self) -> u64 {
        self.shared.bytes_moved.load(Relaxed)
    }
}

// SAFETY: the home worker keeps a segment's memory, and the key that maps a neighbour's, until they are given up.
unsafe impl CommMem for Ucx {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        self.shared.with(|home| home.segments.create(len, &mut home.engine.peers))
    }

    unsafe fn register(&self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        self.shared.with(|home| unsafe { home.segments.register(base, len) })
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        self.shared.home.lock().segments.table.remove(id);
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        if pe >= self.shared.pes {
            return Err(Error::Unreachable(pe));
        }
        let corrupt = || Error::Corrupt(format!("{} bytes that are not the key of a segment of PE {pe}", key.len()));
        let is_live = || self.shared.home.lock().segments.table.iter().any(|(segment, _)| segment.key == key);
        let key = Key::decode(key).filter(|key| key.owner == pe && (pe != self.me || is_live())).ok_or_else(corrupt)?;
        let may_map = key.shared && pe != self.me && self.hosts.host_of(pe) == self.hosts.host_of(self.me);
        let mapped = self.shared.with(|home| home.engine.peers.attach(pe, &key, may_map))?;
        let own = NonNull::new(std::ptr::with_exposed_provenance_mut(key.base as usize)).filter(|_| pe == self.me);
        Ok(RemoteSegment::new(pe, key.len as usize, own.or(mapped), [key.serial, key.base]))
    }

    unsafe fn detach(&self, segment: &RemoteSegment) {
        self.shared.detach(segment.pe, segment.route[0]);
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.shared.home.lock().segments.table.locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.shared.home.lock().segments.table.address(id, offset)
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
        self.shared.sleeper.wake();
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
        self.barrier()?;
        self.shared.home.lock().leaving = true;
        // All work is done, but a peer still in the barrier above would take a closed connection for a failure. A
        // second barrier shows that none is. Its own last messages may be lost, so its failure means nothing.
        let _ = self.barrier();
        self.force_shutdown();
        Ok(())
    }

    fn force_shutdown(&self) {
        let _ = self.shared.with(|_| Err::<(), _>(Error::Closed));
    }
}
