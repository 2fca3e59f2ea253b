//! Bringing a key's entry into the cache before it is looked up.
//!
//! A look-up in a large table is two cache misses in a row, and the standard `HashMap` offers no way to start them early.
//! So this guesses the addresses from how that is built: a power of two of control bytes, with the entries below them in
//! reverse order, and each key at or just after the index in its hash's low bits. Nothing is ever read through a guess, so
//! a wrong one only loses the speed.

use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::mem::offset_of;

use super::MapHasher;
use super::table::Entries;
use crate::pages::{CACHED, prefetch};

/// How many keys ahead of the look-ups to prefetch.
pub(crate) const AHEAD: usize = 16;

/// A guess at one table's addresses, which is good until the table grows.
pub(crate) struct Prefetcher<K, V> {
    hasher: MapHasher,
    /// The address of the control bytes, unless prefetching would not pay.
    control: Option<usize>,
    mask: usize,
    entries: PhantomData<fn(K, V)>,
}

impl<K: Hash, V> Prefetcher<K, V> {
    /// For `count` look-ups.
    pub(crate) fn new(entries: &Entries<K, V>, count: usize) -> Self {
        let (size, mask) = (size_of::<(K, V)>(), entries.capacity().next_power_of_two() - 1);
        // In a nearly empty table, the first keys could take long to find.
        let pays = count > AHEAD && entries.len() * size >= CACHED && entries.len() >= mask / 64;
        // The first keys have the lowest indices. One that is at its own index gives the address, and any other gives less.
        let estimate = |key: &K| {
            let index = Some(entries.hasher().hash_one(key) as usize & mask).filter(|&index| index < mask / 2)?;
            Some((std::ptr::from_ref(key).addr() - offset_of!((K, V), 0)).wrapping_add((index + 1) * size))
        };
        let control = pays.then(|| entries.keys().take(32).filter_map(estimate).max()).flatten();
        Self { hasher: entries.hasher().clone(), control, mask, entries: PhantomData }
    }

    /// The addresses of the key's control byte, and of the last byte of its entry unless that has been displaced.
    #[inline(always)]
    fn addresses(&self, key: Option<&(impl Hash + ?Sized)>) -> Option<[usize; 2]> {
        let (control, index) = (self.control?, self.hasher.hash_one(key?) as usize & self.mask);
        Some([control.wrapping_add(index), control.wrapping_sub(index * size_of::<(K, V)>() + 1)])
    }

    /// `key` is the one that comes [`AHEAD`] of the next look-up, if there is one, or a borrowed form of it.
    #[inline(always)]
    pub(crate) fn prefetch(&self, key: Option<&(impl Hash + ?Sized)>) {
        if let Some([control, entry]) = self.addresses(key) {
            for address in [control, entry, entry.wrapping_sub(64)] {
                prefetch(std::ptr::without_provenance::<u8>(address));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_entries_are_where_they_are_guessed_to_be() {
        for len in [20_000u64, 28_000, 100_000] {
            // Under about one seed of the hasher in 200, consecutive keys would fall in long clusters.
            let mut random = fastrand::Rng::with_seed(len);
            let entries: Entries<u64, u64> = (0..len).map(|value| (random.u64(..), value)).collect();
            let prefetcher = Prefetcher::new(&entries, entries.len());
            let guess = |key: &u64| prefetcher.addresses(Some(key)).unwrap()[1];
            let is_near = |&key: &_| guess(key).abs_diff(std::ptr::from_ref(key).addr()) < 128;
            assert!(entries.keys().filter(is_near).count() > entries.len() * 3 / 4, "{len} keys");
        }
    }
}
