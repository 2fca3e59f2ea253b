//! The keys that one call of a batch asks an owner for.

use std::borrow::Borrow;
use std::hash::Hash;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::key;
use super::prefetch::{AHEAD, Prefetcher};
use super::table::Entries;
use super::text::{Texts, cast, is_text, may_be_text};

#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "K: Deserialize<'de> + Hash + 'static"))]
pub(super) struct Bucket<K> {
    /// With the sum of their [checks](key::check).
    #[serde(deserialize_with = "verified")]
    keys: (Vec<K>, u64),
    /// Where they go instead if they are strings.
    texts: Texts,
}

#[inline]
fn verified<'de, K: Deserialize<'de> + Hash + 'static, D: Deserializer<'de>>(
    from: D,
) -> Result<(Vec<K>, u64), D::Error> {
    let (keys, sum) = <(Vec<K>, u64)>::deserialize(from)?;
    key::verify(&keys, sum).map_err(de::Error::custom).map(|()| (keys, sum))
}

impl<K: Hash + Eq + 'static> Bucket<K> {
    pub(super) fn new() -> Self {
        Self { keys: (Vec::new(), 0), texts: Texts::default() }
    }

    /// Takes its keys, and leaves it room for as many.
    pub(super) fn take(&mut self) -> Self {
        let empty = Self { keys: (Vec::with_capacity(self.keys.0.capacity()), 0), texts: self.texts.empty_like() };
        std::mem::replace(self, empty)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        if is_text::<K>() { self.texts.len() } else { self.keys.0.len() }
    }

    #[inline]
    pub(super) fn push(&mut self, key: K, hash: u64) {
        if is_text::<K>() {
            return self.texts.push(cast::<String>(&key));
        }
        let (keys, sum) = &mut self.keys;
        *sum = sum.wrapping_add(key::check::<K>(|| hash));
        keys.push(key);
    }

    /// `count` is no more than it has.
    pub(super) fn remove_first(&mut self, count: usize) {
        if is_text::<K>() {
            return self.texts.remove_first(count);
        }
        let (keys, sum) = &mut self.keys;
        *sum = sum.wrapping_sub(key::sum_of_checks(keys.drain(..count).as_slice()));
    }

    /// The value of each key.
    pub(super) fn find<'e, V: 'static>(&self, entries: &'e Entries<K, V>) -> Vec<Option<&'e V>> {
        if const { may_be_text::<K>() } && is_text::<K>() {
            return find_each(cast::<Entries<String, V>>(entries), self.len(), |at| self.texts.get(at));
        }
        find_each(entries, self.len(), |at| self.keys.0.get(at))
    }
}

#[inline(always)]
fn find_each<'e, 'k, K: Hash + Eq + Borrow<Q>, Q: Hash + Eq + ?Sized + 'k, V>(
    entries: &'e Entries<K, V>,
    count: usize,
    key: impl Fn(usize) -> Option<&'k Q>,
) -> Vec<Option<&'e V>> {
    let prefetcher = Prefetcher::new(entries, count);
    (0..AHEAD).for_each(|at| prefetcher.prefetch(key(at)));
    let find = |at| {
        prefetcher.prefetch(key(at + AHEAD));
        entries.get(key(at)?)
    };
    (0..count).map(find).collect()
}
