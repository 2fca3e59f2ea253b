//! Allocating regions.
//!
//! Frees reach the PEs of a team in different orders, so only its first member keeps track of free space. It picks each
//! offset and tells the others, and gets a block back only when no PE holds it.

use std::alloc::Layout;
use std::any::type_name;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::racy;
use serde::{Deserialize, Serialize};

use super::block::{Block, Window};
use super::{OneSidedRegion, SharedRegion};
use crate::base::{Boxed, Progress};
use crate::digest::type_digest;
use crate::memory::{PAUSES, Pool, PoolKey, Shape};
use crate::team::{Call, CollectiveOp, collective, spawn_collective, zero_sized};
use crate::{Element, Error, HeapReport, Pending, Result, Team, World};

/// What the first member tells the others.
#[derive(Serialize, Deserialize)]
enum Plan {
    Place { pool: u64, start: usize, dirty: usize },
    Settle,
    Grow { retire: Vec<u64>, choices: [Shape; 2] },
}

pub(crate) fn layout<T>(len: usize, align: usize) -> Result<Layout> {
    if size_of::<T>() == 0 {
        return Err(zero_sized(type_name::<T>()));
    }
    if !align.is_power_of_two() {
        return Err(Error::InvalidArgument(format!("an alignment must be a power of two, which {align} is not")));
    }
    let refuse = |how: &str| {
        Error::InvalidArgument(format!("{len} elements of `{}` overflow the address space{how}", type_name::<T>()))
    };
    let layout = Layout::array::<T>(len).map_err(|_| refuse(""))?;
    layout.align_to(align).map_err(|_| refuse(&format!(" at an alignment of {align}")))
}

/// Zeroes the first `len` bytes of a new block.
fn zero(pool: &Pool, start: usize, len: usize) {
    static ZEROES: [u8; 16 << 10] = [0; _];
    let base = pool.local().expect("a PE allocates only in pools that it has a part of").as_ptr();
    for at in (0..len).step_by(ZEROES.len()) {
        // SAFETY: the block lies inside this PE's part of the pool.
        unsafe { racy::copy(ZEROES.as_ptr(), base.add(start + at), ZEROES.len().min(len - at)) };
    }
}

/// Symmetric memory. If a PE cannot get the memory, every PE gets [`Error::OutOfMemory`], and the job can go on.
impl Team {
    /// Allocates `len` zeroed elements on every PE of the team. Collective.
    #[track_caller]
    pub fn region<T: Element>(&self, len: usize) -> Result<SharedRegion<T>> {
        self.region_aligned(len, 1)
    }

    /// Starts a [`region`](Self::region).
    #[track_caller]
    pub fn region_async<T: Element>(&self, len: usize) -> Pending<SharedRegion<T>> {
        self.region_aligned_async(len, 1)
    }

    /// Like [`region`](Self::region), with each PE's part at a multiple of `align` bytes, which may be any power of two.
    #[track_caller]
    pub fn region_aligned<T: Element>(&self, len: usize, align: usize) -> Result<SharedRegion<T>> {
        self.run("region", async |coll| coll.region(len, align).await)
    }

    /// Starts a [`region_aligned`](Self::region_aligned).
    #[track_caller]
    pub fn region_aligned_async<T: Element>(&self, len: usize, align: usize) -> Pending<SharedRegion<T>> {
        spawn_collective!(self, |coll| coll.region(len, align))
    }

    collective! {
        /// Describes the team's symmetric heap. Collective, and every PE gets the same answer. A region that was dropped
        /// is certain to be gone from it after a [`quiesce`](World::quiesce).
        fn symmetric_heap, symmetric_heap_async []() -> HeapReport;
    }
}

impl CollectiveOp<'_> {
    pub(crate) async fn region<T: Element>(&mut self, len: usize, align: usize) -> Result<SharedRegion<T>> {
        let call = Call::new("region").of::<T>().with(&["length", "alignment"], [len as i64, align as i64]);
        self.agree_after_reaping(call).await?;
        let region = self.region_within(call, len, align).await?;
        self.agree(call).await.map(|()| region)
    }

    /// A region that is part of what `call` makes. The PEs must meet before any uses it or sends it, so that every part is zeroed
    /// and known.
    pub(crate) async fn region_within<T: Element>(
        &mut self,
        call: Call,
        len: usize,
        align: usize,
    ) -> Result<SharedRegion<T>> {
        let block = self.allocate(call, layout::<T>(len, align)?, type_digest::<T>()).await?;
        let block = self.rt.lifetimes.add_for_team(self.object_id(), &self.team.state().hierarchy.all, block);
        Ok(SharedRegion(Window::whole(block)))
    }

    /// Takes the next of the [`PAUSES`], of which `taken` are over. Returns `false` if there is none left.
    pub(crate) async fn pause_for_room(&mut self, taken: &mut usize) -> Result<bool> {
        let Some(&pause) = PAUSES.get(*taken) else { return Ok(false) };
        *taken += 1;
        self.rt.memory.ask_for_room()?;
        self.rt.pause(pause, || "for dropped regions to be freed".into()).await.map(|()| true)
    }

    /// Meets in such a way that a region which every PE has just dropped is usually free afterwards.
    pub(crate) fn agree_after_reaping(&mut self, call: Call) -> Boxed<'_, ()> {
        Box::pin(async move {
            let _prompt = self.rt.lifetimes.prompt();
            self.rt.lifetimes.reap(self.rt)?;
            self.agree(call).await?;
            self.rt.lifetimes.reap(self.rt)
        })
    }

    async fn symmetric_heap(&mut self) -> Result<HeapReport> {
        let call = Call::new("symmetric_heap");
        self.agree_after_reaping(call).await?;
        self.share(call, 0, Some(self.team.state().heap.report())).await
    }

    fn allocate(&mut self, call: Call, layout: Layout, element: u64) -> Boxed<'_, Block> {
        Box::pin(async move {
            let (heap, shape, is_first) = (&self.team.state().heap, Shape::block(layout), self.team.my_pe() == 0);
            let (mut has_settled, mut pauses) = (false, 0);
            loop {
                let allocation = is_first.then(|| heap.allocate(shape)).flatten();
                let plan = is_first.then(|| match &allocation {
                    Some(block) => {
                        Plan::Place { pool: block.pool_number, start: block.range.start, dirty: block.dirty }
                    }
                    None if !has_settled => Plan::Settle,
                    None => Plan::Grow { retire: heap.trim(0), choices: heap.growth(shape) },
                });
                match self.share(call, 0, plan).await? {
                    Plan::Place { pool, start, dirty } => {
                        let inside =
                            |pool: &Pool| dirty <= shape.len && start <= pool.shape.len.saturating_sub(shape.len);
                        let pool = heap.pool(pool).filter(|pool| shape.len <= pool.shape.len && inside(pool));
                        let pool =
                            pool.ok_or_else(|| self.rt.fail(Error::Decode("a block lies outside the heap".into())))?;
                        zero(&pool, start, dirty);
                        return Ok(Block::new(
                            self.rt,
                            Some(self.team.clone()),
                            pool,
                            start..start + layout.size(),
                            element,
                            allocation,
                        ));
                    }
                    // A region inside an object that was just dropped, as an array's is, is free only when news of that has
                    // gone up the team, down, and up again, after any decrements that were owed.
                    Plan::Settle => {
                        has_settled = true;
                        for _ in 0..4 {
                            self.agree_after_reaping(call).await?;
                        }
                    }
                    Plan::Grow { retire, choices: [roomy, tight] } => {
                        heap.retire(&retire);
                        self.agree_after_reaping(call).await?;
                        let grown = match self.add_pool(call, roomy).await {
                            Err(Error::OutOfMemory { .. }) if roomy != tight => self.add_pool(call, tight).await,
                            outcome => outcome,
                        };
                        match grown {
                            Err(Error::OutOfMemory { .. }) if self.pause_for_room(&mut pauses).await? => {
                                has_settled = false
                            }
                            outcome => outcome?,
                        }
                    }
                }
            }
        })
    }

    /// Adds a pool on every member, or on none.
    pub(crate) async fn add_pool(&mut self, call: Call, shape: Shape) -> Result<()> {
        let (rt, state) = (self.rt, self.team.state());
        let members = &state.hierarchy.all.pes;
        let pool = Pool::create(&rt.transport, shape, Some(members));
        let offer: Result<Option<PoolKey>, String> = match &pool {
            Ok(pool) => Ok(pool.key().cloned()),
            Err(Error::OutOfMemory { detail, .. }) => Err(detail.clone()),
            Err(other) => return Err(rt.fail(other.clone())),
        };
        let offers = self.exchange(offer).await?;
        if let Some((&pe, Err(detail))) = members.iter().zip(&offers).find(|(_, offer)| offer.is_err()) {
            // The memory that some PEs did get must be back before anybody tries for less.
            drop(pool);
            self.agree(call).await?;
            return Err(Error::OutOfMemory { pe, requested: shape.len, detail: detail.clone() });
        }
        let mut pool = pool?;
        for (&pe, key) in members.iter().zip(offers.iter().flatten()) {
            let key = key.as_ref().ok_or_else(|| Error::Decode("a pool has no key".into()));
            key.and_then(|key| pool.connect(pe, key)).map_err(|error| rt.fail(error))?;
        }
        drop(offers);
        let mut mapped = [u8::from(pool.routes.iter().all(|route| route.direct.is_some()))];
        self.all_reduce_slice(call, None, &mut mapped, &crate::And).await?;
        state.mapped.store(mapped == [1], Relaxed);
        if self.team.part.is_none() {
            rt.is_all_mapped.store(mapped == [1], Relaxed);
            rt.rma.note_routes(&pool);
        }
        state.heap.add(pool);
        Ok(())
    }
}

/// One-sided memory.
impl World {
    /// Allocates `len` zeroed elements on this PE alone. No other PE takes part, so a handler may do it too.
    pub fn one_sided_region<T: Element>(&self, len: usize) -> Result<OneSidedRegion<T>> {
        self.one_sided_region_aligned(len, 1)
    }

    /// Like [`one_sided_region`](Self::one_sided_region), at a multiple of `align` bytes, which may be any power of two.
    pub fn one_sided_region_aligned<T: Element>(&self, len: usize, align: usize) -> Result<OneSidedRegion<T>> {
        let (rt, layout) = (&*self.rt, layout::<T>(len, align)?);
        rt.reap_if_allowed()?;
        let pause = |time| rt.drive("one_sided_region", rt.pause(time, || "for memory to be freed".into()));
        let allocation = rt.memory.allocate(&rt.memory.one_sided, Shape::block(layout), pause)?;
        let (pool, start) = (allocation.pool.clone(), allocation.range.start);
        zero(&pool, start, allocation.dirty);
        let block = Block::new(rt, None, pool, start..start + layout.size(), type_digest::<T>(), Some(allocation));
        Ok(OneSidedRegion(Window::whole(rt.lifetimes.add_alone(block.describe(), block))))
    }

    /// Describes this PE's one-sided heap. A region that other PEs have dropped is certain to be gone from it after a
    /// [`quiesce`](Self::quiesce).
    pub fn one_sided_heap(&self) -> Result<HeapReport> {
        self.rt.reap_if_allowed().map(|()| self.rt.memory.one_sided.report())
    }
}
