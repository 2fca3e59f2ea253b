//! Looking keys up, in messages of bounded size however large the keys and values are.

use std::hash::Hash;
use std::mem::needs_drop;

use serde::{Deserialize, Serialize};

use super::DistributedMap;
use super::bucket::Bucket;
use super::key::{self, Key};
use super::table::Entries;
use crate::batch::{Sorter, stream};
use crate::lifetimes::{Exports, Lifetimes};
use crate::{Am, Pending, Result, Wire, World, pages};

/// The most keys that one round sends to all PEs.
const KEYS_PER_ROUND: usize = 1 << 16;

/// A round ends with the key that takes it past this many bytes, and an answer with such a value.
const BYTES: usize = 1 << 20;

/// The most keys that one round sends to one PE. Those that own memory, or whose values do, should stay in the cache.
const fn keys_per_pe<K, V>() -> usize {
    if needs_drop::<(K, V)>() { 512 } else { 1536 }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash, V: Wire")]
pub(super) struct Get<K, V>(pub(super) DistributedMap<K, V>, pub(super) Key<K>);

impl<K: Wire + Hash + Eq, V: Wire + Clone> Am for Get<K, V> {
    type Output = Option<V>;

    const IS_SERIAL: bool = true;

    async fn run(self, _: &World) -> Option<V> {
        let Self(map, key) = self;
        map.0.with_entries(move |entries| entries.get(&key.0).cloned()).await.flatten()
    }
}

/// For each key a 1 if it is present, and otherwise a 0; and the values of those that are. Kept apart, both travel as one copy if
/// the values are numbers.
type Found<V> = (Vec<u8>, Vec<V>);

/// Its answer is for the first keys: at least one, and all if their values fit.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash, V: Wire")]
struct BatchGet<K, V>(DistributedMap<K, V>, Bucket<K>);

impl<K: Wire + Hash + Eq, V: Wire + Clone> Am for BatchGet<K, V> {
    type Output = Found<V>;

    const IS_SERIAL: bool = true;

    async fn run(self, world: &World) -> Found<V> {
        let (Self(map, keys), lifetimes) = (self, world.rt.lifetimes.clone());
        map.0.with_entries(move |entries| find_all(entries, &keys, &lifetimes)).await.unwrap_or_default()
    }
}

/// Each step is done for all keys before the next, which lets their cache misses overlap.
fn find_all<K: Wire + Hash + Eq, V: Wire + Clone>(
    entries: &Entries<K, V>,
    keys: &Bucket<K>,
    lifetimes: &Lifetimes,
) -> Found<V> {
    let (mut found, mut bytes) = (keys.find(entries), 0);
    let is_last = |value: &Option<&V>| {
        bytes += value.map_or(0, |value| Exports::weigh(lifetimes, value));
        bytes > BYTES
    };
    found.truncate(found.iter().position(is_last).map_or(keys.len(), |last| last + 1));
    let mut values = Vec::with_capacity(found.len());
    values.extend(found.iter().flatten().copied().cloned());
    (found.iter().map(|value| u8::from(value.is_some())).collect(), values)
}

struct LookUps<'a, K, V, I> {
    map: &'a DistributedMap<K, V>,
    keys: I,
    buckets: Vec<Bucket<K>>,
}

impl<K: Wire + Hash + Eq, V: Wire + Clone, I: Iterator<Item = K>> Sorter for LookUps<'_, K, V, I> {
    type Answer = Option<V>;
    type Answers = Found<V>;

    fn window() -> usize {
        4
    }

    fn sort_round(&mut self, owners: &mut Vec<u32>) -> Result<bool> {
        let (Self { map, keys, buckets }, mut bytes) = (self, 0);
        Ok(keys.any(|key| {
            bytes += Exports::weigh(&map.team().rt.lifetimes, &key);
            let hash = key::hash(&key);
            let pe = key::owner(hash, map.team());
            owners.push(pe as u32);
            buckets[pe].push(key, hash);
            buckets[pe].len() == keys_per_pe::<K, V>() || owners.len() == KEYS_PER_ROUND || bytes > BYTES
        }))
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Found<V>>> {
        let keys = Some(&mut self.buckets[pe]).filter(|keys| keys.len() > 0)?.take();
        let mut request = BatchGet(self.map.clone(), keys);
        Some(Pending::begin(&self.map.team().rt, async move {
            let mut found = Found::default();
            loop {
                let answer = request.0.team().call_borrowed(pe, &request);
                let (present, values) = answer.await?;
                let answered = present.len();
                if found.0.is_empty() {
                    found = (present, values);
                } else {
                    found.0.extend(present);
                    found.1.extend(values);
                }
                if answered >= request.1.len() {
                    return Ok(found);
                }
                request.1.remove_first(answered);
            }
        }))
    }

    fn merge(&self, owners: &[u32], answers: Vec<Found<V>>, results: &mut impl Extend<Option<V>>) {
        let mut answers =
            Vec::from_iter(answers.into_iter().map(|(present, values)| (present.into_iter(), values.into_iter())));
        results.extend(owners.iter().map(|&pe| {
            let (present, values) = &mut answers[pe as usize];
            if present.next() == Some(1) { values.next() } else { None }
        }));
    }
}

impl<K: Wire + Hash + Eq, V: Wire + Clone> DistributedMap<K, V> {
    pub(super) async fn look_up(&self, keys: impl Iterator<Item = K>) -> Result<Vec<Option<V>>> {
        self.0.quiet().await?;
        let (buckets, mut values) = ((0..self.team().num_pes()).map(|_| Bucket::new()).collect(), Vec::new());
        pages::expect(&mut values, keys.size_hint().0);
        stream(self.team(), LookUps { map: self, keys, buckets }, &mut values).await.map(|()| values)
    }
}
