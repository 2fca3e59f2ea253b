//! The transport traits on shared memory.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use lamellae_core::{
    AtomicOp, AtomicType, Caps, Collective, Collectives, CommInfo, CommMem, CommProgress, CommShutdown, Completion,
    Context, Error, Hosts, Lane, MessageBarrier, Pe, RemoteSegment, Result, Segment, SegmentId, SegmentTable, Ticket,
    wait_until,
};
use parking_lot::Mutex;

use crate::collectives::Group;
use crate::context::ShmemContext;
use crate::node::{LIVENESS_PERIOD, Node};

/// One PE's shared-memory transport. Dropping it without a shutdown counts, for its peers, as a failure.
pub struct Shmem {
    name: &'static str,
    caps: Caps,
    node: Arc<Node>,
    /// Each segment with its offset in the arena.
    segments: Mutex<SegmentTable<usize>>,
    barrier: MessageBarrier,
    polls: AtomicU32,
}

impl Shmem {
    pub(crate) fn new(name: &'static str, node: Node) -> Self {
        let mut caps = Caps::new(node.layout.max_message);
        (caps.atomics_match_cpu, caps.shared_memory) = (true, true);
        for &ty in AtomicType::ALL {
            AtomicOp::ALL.iter().for_each(|&op| caps.allow_atomic(ty, op));
        }
        Collective::ALL.iter().for_each(|&collective| caps.allow_collective(collective));
        Self {
            name,
            caps,
            node: Arc::new(node),
            segments: Mutex::default(),
            barrier: MessageBarrier::default(),
            polls: AtomicU32::new(0),
        }
    }

    /// Waits until this PE's count of wake-ups differs from `seen`, for at most `timeout`, and returns the count. It may
    /// return early. The count starts at 0, and grows only while the transport is [armed](CommProgress::arm), which
    /// this does not do. So a helper thread can forward wake-ups to one that has armed this transport but sleeps
    /// in another.
    pub fn wait_for_wakeup(&self, seen: u32, timeout: Duration) -> u32 {
        let rings = self.node.own_inbox().header().bell.wait_for_wakeup(seen, timeout.min(LIVENESS_PERIOD));
        self.node.check_liveness(self.now());
        rings
    }
}

impl std::fmt::Debug for Shmem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shmem").field("name", &self.name).field("pe", &self.node.me).finish_non_exhaustive()
    }
}

impl CommInfo for Shmem {
    fn name(&self) -> &'static str {
        self.name
    }

    fn my_pe(&self) -> Pe {
        self.node.me
    }

    fn hosts(&self) -> &Hosts {
        &self.node.hosts
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn bytes_moved(&self) -> u64 {
        self.node.bytes_moved.load(Relaxed)
    }
}

// SAFETY: a segment's pages are reserved before it is handed out, and every arena stays mapped as long as the node.
unsafe impl CommMem for Shmem {
    fn create_segment(&self, len: usize) -> Result<Segment> {
        self.node.check()?;
        let offset = self.node.space.take(len, len)?;
        let base = self.node.own.range(offset, len).expect("the space is as long as the arena");
        Ok(self.segments.lock().insert(base, len, [self.node.me, offset, len].map(usize::to_le_bytes).concat(), offset))
    }

    unsafe fn destroy_segment(&self, id: SegmentId) {
        if let Some((_, offset)) = self.segments.lock().remove(id) {
            self.node.give_back(offset);
        }
    }

    fn attach(&self, pe: Pe, key: &[u8]) -> Result<RemoteSegment> {
        let arena = self.node.arena(pe)?;
        if let ([owner, offset, len], []) = key.as_chunks()
            && usize::from_le_bytes(*owner) == pe
            && let (offset, len) = (usize::from_le_bytes(*offset), usize::from_le_bytes(*len))
            && let Some(direct) = arena.range(offset, len).filter(|_| offset >= self.node.layout.len)
        {
            return Ok(RemoteSegment::new(pe, len, Some(direct), [0; 2]));
        }
        Err(Error::Corrupt(format!("a key does not name a segment of PE {pe}")))
    }

    fn locate(&self, address: *const u8) -> Option<(SegmentId, usize)> {
        self.segments.lock().locate(address)
    }

    fn address(&self, id: SegmentId, offset: usize) -> Option<NonNull<u8>> {
        self.segments.lock().address(id, offset)
    }
}

impl CommProgress for Shmem {
    fn open_context(&self) -> Result<Box<dyn Context>> {
        Ok(Box::new(ShmemContext::new(self.node.clone())))
    }

    fn poll(&self) -> Result<bool> {
        // A PE that never sleeps must notice a death too. Threads may lose each other's counts, which does no harm.
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        if polls.is_multiple_of(1024) {
            self.node.check_liveness(self.now());
        }
        self.node.check().map(|()| false)
    }

    fn arm(&self, lanes: &[Lane]) -> Option<Ticket> {
        let inbox = self.node.own_inbox();
        let ticket = inbox.header().bell.arm();
        let idle = |&lane: &Lane| inbox.is_empty(lane) || self.node.receiving[lane as usize].load(SeqCst);
        (lanes.iter().all(idle) && self.node.check().is_ok()).then_some(Ticket(ticket.into()))
    }

    fn sleep(&self, ticket: Ticket, timeout: Duration) {
        self.node.check_liveness(self.now());
        self.node.own_inbox().header().bell.sleep(ticket.0 as u32, timeout.min(LIVENESS_PERIOD));
    }

    fn wake(&self) {
        fence(SeqCst);
        self.node.own_inbox().header().bell.ring();
    }

    fn quiet_all(&self, _: &Completion) -> Result<()> {
        fence(SeqCst);
        self.node.check()
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait(self)
    }

    fn open_collectives(&self, members: &[Pe]) -> Result<Option<Box<dyn Collectives>>> {
        let all_here = members.iter().all(|&pe| self.node.arena(pe).is_ok());
        let Some(rank) = members.iter().position(|&pe| pe == self.node.me).filter(|_| all_here) else {
            return Ok(None);
        };
        Ok(Some(Box::new(Group::new(self.node.clone(), members, rank)?)))
    }
}

impl CommShutdown for Shmem {
    fn shutdown(&self) -> Result<()> {
        self.node.check()?;
        if self.node.hosts.num_hosts() == 1 {
            self.barrier.wait_to_close(self)?;
        }
        self.node.own_inbox().header().leaving.store(true, SeqCst);
        let all_leaving = || self.node.inboxes().all(|(_, inbox)| inbox.header().leaving.load(SeqCst));
        let result = wait_until(self, &[], || Ok(all_leaving().then_some(())));
        self.node.closed.store(true, SeqCst);
        self.node.inboxes().for_each(|(_, inbox)| inbox.header().bell.ring());
        result
    }

    fn force_shutdown(&self) {
        self.force_shutdown_blaming(self.node.me);
    }

    fn force_shutdown_blaming(&self, pe: Pe) {
        if !self.node.closed.swap(true, SeqCst) {
            // If another PE failed first, this announcement may overtake that one, so it names the same PE.
            let first = self.node.own_inbox().header().failed.load(SeqCst).checked_sub(1);
            self.node.announce_failure(first.unwrap_or(pe));
        }
    }
}

impl Drop for Shmem {
    fn drop(&mut self) {
        self.force_shutdown();
    }
}
