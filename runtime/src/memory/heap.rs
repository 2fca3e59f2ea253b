//! Local bookkeeping of pools and the blocks in them. Agreement between PEs lives in `region`.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use lamellae_core::Transport;
use lamellae_core::backend::Ranges;
use parking_lot::Mutex;

use super::{HeapReport, PAGE, Pool, PoolReport, Shape};
use crate::Result;

/// Blocks never share a cache line.
const GRAIN: usize = 64;

/// A heap grows in steps that double, up to this.
const LARGEST_STEP: usize = 256 << 20;

impl Shape {
    /// The block that holds `layout`.
    pub(crate) fn block(layout: Layout) -> Self {
        Self { len: layout.size().max(1).next_multiple_of(GRAIN), align: layout.align().max(GRAIN) }
    }
}

/// A set of pools. Every member of a team keeps the pools of its symmetric heap, under the same numbers, and only the
/// first member allocates from them.
pub(crate) struct Heap {
    first_pool: usize,
    state: Mutex<State>,
    /// Held while a one-sided heap grows, so that two threads do not both add a pool.
    growing: Mutex<()>,
}

#[derive(Default)]
struct State {
    next: u64,
    pools: BTreeMap<u64, Entry>,
    /// The pools from this number on were added for a block that has yet to be placed.
    awaited: u64,
    /// Pools that the first member retired before this one had added them.
    retired_early: Vec<u64>,
}

struct Entry {
    pool: Arc<Pool>,
    free: Ranges,
    /// Nothing from here on was ever handed out, so it is still zero.
    untouched: usize,
}

/// A block, which is freed when this is dropped.
pub(crate) struct Allocation {
    heap: Arc<Heap>,
    pub(crate) pool_number: u64,
    pub(crate) pool: Arc<Pool>,
    pub(crate) range: Range<usize>,
    /// How many of its first bytes may not be zero.
    pub(crate) dirty: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(entry) = self.heap.state.lock().pools.get_mut(&self.pool_number) {
            entry.free.give_back(self.range.clone());
        }
    }
}

impl Heap {
    pub(crate) fn new(first_pool: usize) -> Arc<Self> {
        Arc::new(Self { first_pool, state: Mutex::default(), growing: Mutex::default() })
    }

    /// Takes a block from the pools that there are.
    pub(crate) fn allocate(self: &Arc<Self>, block: Shape) -> Option<Allocation> {
        let mut state = self.state.lock();
        let found = state.pools.iter_mut().filter(|(_, entry)| entry.pool.shape.align >= block.align).find_map(
            |(&number, entry)| {
                let start = entry.free.take(block.len, block.align)?;
                let dirty = entry.untouched.saturating_sub(start).min(block.len);
                entry.untouched = entry.untouched.max(start + block.len);
                let (heap, pool) = (self.clone(), entry.pool.clone());
                Some(Allocation { heap, pool_number: number, pool, range: start..start + block.len, dirty })
            },
        );
        found.inspect(|_| state.awaited = state.next)
    }

    /// Takes a block from a one-sided heap, which grows if it must.
    pub(crate) fn allocate_or_grow(
        self: &Arc<Self>,
        transport: &Arc<dyn Transport>,
        block: Shape,
    ) -> Result<Allocation> {
        let _growing = self.growing.lock();
        loop {
            if let Some(allocation) = self.allocate(block) {
                return Ok(allocation);
            }
            self.trim(0);
            let [roomy, tight] = self.growth(block);
            let mut pool = Pool::create(transport, roomy, None).or_else(|_| Pool::create(transport, tight, None))?;
            let key = pool.key().cloned().expect("a created pool has a key");
            pool.connect(transport.my_pe(), &key)?;
            self.add(pool);
        }
    }

    /// The pool to add for `block`, and the smallest that would do if that one cannot be had.
    ///
    /// Every page of a pool is reserved at once. So the step doubles with the number of pools, and not with their size, or a small
    /// block that follows a large one would cost as much time and memory as that did.
    pub(crate) fn growth(&self, block: Shape) -> [Shape; 2] {
        let step = match self.state.lock().pools.len() {
            0 => self.first_pool,
            pools => self.first_pool.max(PAGE).saturating_mul(1 << (pools - 1).min(32)).min(LARGEST_STEP),
        };
        let shape = |len: usize| Shape { len: len.next_multiple_of(PAGE), align: block.align.max(PAGE) };
        [shape(block.len.max(step)), shape(block.len)]
    }

    /// Retires the pools whose blocks have all been freed, except for a first one of the usual size and `reserve` bytes of
    /// others, and returns their numbers. Only the PE that allocates from the heap may call it.
    pub(crate) fn trim(&self, mut reserve: usize) -> Vec<u64> {
        let mut state = self.state.lock();
        let awaited = state.awaited;
        let is_spare = |&number: &u64, entry: &mut Entry| {
            let len = entry.pool.shape.len;
            let is_first = number == 0 && len <= self.first_pool.next_multiple_of(PAGE);
            let is_idle = !is_first && number < awaited && entry.free.iter().next() == Some(0..len);
            is_idle && reserve.checked_sub(len).map(|rest| reserve = rest).is_none()
        };
        let retired: Vec<_> = state.pools.extract_if(.., is_spare).collect();
        drop(state);
        retired.into_iter().map(|(number, _)| number).collect()
    }

    pub(crate) fn retire(&self, pools: &[u64]) {
        let state = &mut *self.state.lock();
        state.pools.retain(|number, _| !pools.contains(number));
        state.retired_early.extend(pools.iter().filter(|&&number| number >= state.next));
    }

    /// Forgets every pool; each is freed with its last block.
    pub(crate) fn clear(&self) {
        self.state.lock().pools.clear();
    }

    pub(crate) fn add(&self, pool: Pool) {
        let (pe, bytes, members) = (pool.transport.my_pe(), pool.shape.len, pool.routes.len());
        tracing::debug!(target: "lamellae::heap", pe, bytes, members, "a heap gets a pool");
        let mut state = self.state.lock();
        let (number, free) = (state.next, Ranges::new(pool.shape.len));
        if !std::mem::take(&mut state.retired_early).contains(&number) {
            state.pools.insert(number, Entry { pool: Arc::new(pool), free, untouched: 0 });
        }
        state.next += 1;
    }

    pub(crate) fn pool(&self, number: u64) -> Option<Arc<Pool>> {
        self.state.lock().pools.get(&number).map(|entry| entry.pool.clone())
    }

    pub(crate) fn report(&self) -> HeapReport {
        let report = |entry: &Entry| PoolReport { shape: entry.pool.shape, free: entry.free.iter().collect() };
        HeapReport { pools: self.state.lock().pools.values().map(report).collect() }
    }
}
