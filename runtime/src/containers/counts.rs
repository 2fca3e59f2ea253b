//! The counts that one PE has yet to send.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;

use crate::MapHasher;
use crate::map::{AHEAD, Prefetcher};

/// Once it holds this many keys, most look-ups miss the cache. Keys are then queued, so that their entries can be prefetched.
const MANY: usize = 1 << 16;
pub(super) const QUEUED: usize = 512;

/// Each call that adds returns whether the table may have grown.
pub(super) struct Counts<K> {
    table: HashMap<K, u64, MapHasher>,
    queued: Vec<(K, u64)>,
}

impl<K> Counts<K> {
    pub(super) fn new() -> Self {
        Self { table: HashMap::default(), queued: Vec::new() }
    }

    /// How many keys it has, apart from those that are queued.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn len_with_queue(&self) -> usize {
        self.table.len() + self.queued.len()
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = (K, u64)> {
        self.table.drain().chain(self.queued.drain(..))
    }
}

impl<K: Hash + Eq> Counts<K> {
    #[inline(always)]
    pub(super) fn add(&mut self, key: K, times: u64) -> bool {
        if self.table.len() < MANY { self.add_now(key, times) } else { self.enqueue(key, times) }
    }

    #[inline(always)]
    pub(super) fn add_ref<'q, Q: Hash + Eq + ?Sized>(&mut self, key: &'q Q) -> bool
    where
        K: Borrow<Q> + From<&'q Q>,
    {
        let Some(count) = self.table.get_mut(key) else { return self.insert(key.into(), 1) };
        *count = count.wrapping_add(1);
        false
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, key: K, times: u64) -> bool {
        self.queued.push((key, times));
        self.queued.len() >= QUEUED && self.add_queued()
    }

    #[inline(always)]
    fn add_now(&mut self, key: K, times: u64) -> bool {
        let Some(count) = self.table.get_mut(&key) else { return self.insert(key, times) };
        *count = count.wrapping_add(times);
        false
    }

    #[inline(never)]
    fn add_queued(&mut self) -> bool {
        let prefetcher = Prefetcher::new(&self.table, self.queued.len());
        while let Some((key, times)) = self.queued.pop() {
            self.add_now(key, times);
            prefetcher.prefetch(self.queued.iter().nth_back(AHEAD).map(|later| &later.0));
        }
        true
    }

    #[inline(never)]
    fn insert(&mut self, key: K, times: u64) -> bool {
        self.table.insert(key, times);
        true
    }
}
