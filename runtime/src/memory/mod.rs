//! A PE's heaps, and giving their idle pools back.
//!
//! Only a team's first member knows which pools of its symmetric heap are idle, so it tells the others to retire them.

mod heap;
mod pool;
mod report;
#[cfg(feature = "raw")]
mod shareable;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub(crate) use heap::{Allocation, Heap};
use lamellae_core::Pe;
pub(crate) use pool::{PAGE, Pool, PoolKey, Route, Shape};
pub use report::{HeapReport, PoolReport};
#[cfg(feature = "raw")]
pub use shareable::Shareable;
#[cfg(feature = "raw")]
pub(crate) use shareable::{FileAddress, FileMapping};

use crate::base::{Base, Channel, Registered, Registry, Service, unknown_kind};
use crate::codec::take;
use crate::members::Members;
use crate::routing::{Cargo, Routing};
use crate::{Error, Result};

/// How many bytes of idle pools each heap keeps at a quiesce, beside its first pool.
pub(crate) const RESERVE: usize = 16 << 20;

/// The pauses before an allocation that found no room is tried again. Another thread or PE may be in the middle of
/// freeing memory, and may have lost its core.
pub(crate) const PAUSES: [Duration; 3] =
    [Duration::from_millis(4), Duration::from_millis(32), Duration::from_millis(256)];

/// A team's id, and the numbers of pools of its heap.
const RETIRE: u8 = 0;
/// The sender is out of memory, and asks for every idle pool back.
const TRIM: u8 = 1;

pub(crate) struct Memory {
    base: Arc<Base>,
    channel: Channel,
    routing: Arc<Routing>,
    pub(crate) one_sided: Arc<Heap>,
    /// For rendezvous payloads.
    pub(crate) staging: Arc<Heap>,
    /// By the id of the team.
    symmetric: Registry<u64, (Arc<Heap>, Arc<Members>)>,
    /// Bytes of regions that this PE has a part of.
    pub(crate) region_bytes: AtomicUsize,
}

/// A symmetric heap's pools can be retired while this lives.
pub(crate) type Listed = Registered<u64, (Arc<Heap>, Arc<Members>)>;

impl Memory {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel, routing: &Arc<Routing>) -> Arc<Self> {
        let (one_sided, staging) = (Heap::new(base.settings.heap_size), Heap::new(4 << 20));
        let (symmetric, region_bytes) = Default::default();
        Arc::new(Self {
            base: base.clone(),
            channel,
            routing: routing.clone(),
            one_sided,
            staging,
            symmetric,
            region_bytes,
        })
    }

    pub(crate) fn new_symmetric_heap(&self, team: u64, members: &Arc<Members>) -> (Arc<Heap>, Listed) {
        let heap = Heap::new(self.base.settings.heap_size);
        (heap.clone(), self.symmetric.insert(team, (heap, members.clone())))
    }

    /// Takes a block from one of this PE's own heaps. If there is no memory, it asks for some, and calls `pause`.
    pub(crate) fn allocate(
        &self,
        heap: &Arc<Heap>,
        block: Shape,
        pause: impl Fn(Duration) -> Result<()>,
    ) -> Result<Allocation> {
        let mut pauses = PAUSES.into_iter();
        loop {
            match (heap.allocate_or_grow(&self.base.transport, block), pauses.next()) {
                (Err(Error::OutOfMemory { .. }), Some(time)) => self.ask_for_room().and_then(|()| pause(time))?,
                (outcome, _) => return outcome,
            }
        }
    }

    /// Gives this PE's idle pools back, and asks the same of every PE that decides about memory on this host.
    pub(crate) fn ask_for_room(&self) -> Result<()> {
        self.trim(0)?;
        let mut pes = BTreeSet::from_iter(self.symmetric.lock().values().map(|(_, members)| members.pes[0]));
        pes.extend(self.base.transport.hosts().neighbours(self.base.me));
        pes.into_iter().filter(|&pe| pe != self.base.me).try_for_each(|pe| self.send(pe, TRIM, &[]))
    }

    /// Gives back all but `reserve` bytes of the idle pools of each heap that this PE allocates from.
    pub(crate) fn trim(&self, reserve: usize) -> Result<()> {
        self.one_sided.trim(reserve);
        self.staging.trim(reserve);
        let symmetric = self.symmetric.lock();
        for (&team, (heap, members)) in symmetric.iter().filter(|(_, (_, members))| members.rank == 0) {
            for pools in heap.trim(reserve).chunks(256) {
                members.pes[1..].iter().try_for_each(|&pe| self.send(pe, RETIRE, &[&[team], pools].concat()))?;
            }
        }
        Ok(())
    }

    /// A quiesce waits for the message.
    fn send(&self, pe: Pe, kind: u8, words: &[u64]) -> Result<()> {
        self.base.engine.begin_work();
        self.routing.send_control(Cargo::Control, self.channel, pe, kind, bytemuck::cast_slice(words))
    }
}

impl Service for Memory {
    fn receive(&self, _: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        match kind {
            RETIRE => {
                let (team, pools) = (take::<u64>(&mut body)?, bytemuck::pod_collect_to_vec(body));
                // The team may have gone meanwhile, and its heap with it.
                self.symmetric.lock().get(&team).inspect(|(heap, _)| heap.retire(&pools));
            }
            TRIM => self.trim(0)?,
            _ => return Err(unknown_kind(kind)),
        }
        self.base.engine.finish_work();
        Ok(())
    }

    fn clear(&self) {
        self.symmetric.lock().values().for_each(|(heap, _)| heap.clear());
        self.one_sided.clear();
        self.staging.clear();
    }
}
