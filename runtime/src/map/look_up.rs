//! Looking keys up, in messages of bounded size however large the keys and values are.

use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::DistributedMap;
use super::key::Key;
use super::prefetch::{AHEAD, Prefetcher};
use crate::batch::{Sorter, stream};
use crate::lifetimes::Exports;
use crate::{Am, Pending, Result, Wire, World, pages};

/// The most keys that one look-up sends to one PE, and to all of them.
const KEYS_PER_PE: usize = 512;
const KEYS_PER_ROUND: usize = 1 << 16;

/// A round ends with the key that takes it past this many bytes, and an answer with such a value.
const BYTES: usize = 1 << 20;

/// Its answer has the values of the first keys: at least one, and all if they fit.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash, V: Wire")]
pub(super) struct Get<K, V>(pub(super) DistributedMap<K, V>, pub(super) Vec<Key<K>>);

impl<K: Wire + Hash + Eq, V: Wire + Clone> Am for Get<K, V> {
    type Output = Vec<Option<V>>;

    const IS_SERIAL: bool = true;

    async fn run(self, world: &World) -> Self::Output {
        let (Self(map, keys), rt) = (self, world.rt.clone());
        let look_up = move |entries: &mut std::collections::HashMap<K, V, _>| {
            let (mut values, mut bytes) = (Vec::with_capacity(keys.len()), 0);
            let prefetcher = Prefetcher::new(entries, keys.len());
            let find = |at: usize| {
                prefetcher.prefetch(keys.get(at + AHEAD).map(|later| &later.value));
                entries.get(&keys[at].value)
            };
            // Finding them all first lets their cache misses overlap.
            for found in Vec::from_iter((0..keys.len()).map(find)) {
                let value = values.push_mut(found.cloned());
                bytes += if keys.len() > 1 { Exports::measure(&rt.lifetimes, value) } else { 0 };
                if bytes > BYTES {
                    break;
                }
            }
            values
        };
        map.0.with_entries(look_up).await.unwrap_or_default()
    }
}

struct LookUps<'a, K, V, I> {
    map: &'a DistributedMap<K, V>,
    keys: I,
    buckets: Vec<Vec<Key<K>>>,
}

impl<K: Wire + Hash + Eq, V: Wire + Clone, I: Iterator<Item = K>> Sorter for LookUps<'_, K, V, I> {
    type Answer = Option<V>;
    type Answers = Vec<Option<V>>;

    fn window() -> usize {
        4
    }

    fn sort_round(&mut self, owners: &mut Vec<u32>) -> Result<bool> {
        let (team, mut bytes) = (self.map.team(), 0);
        Ok(self.keys.any(|key| {
            bytes += Exports::measure(&team.rt.lifetimes, &key);
            let (pe, key) = Key::new(key, team);
            owners.push(pe as u32);
            self.buckets[pe].push(key);
            self.buckets[pe].len() == KEYS_PER_PE || owners.len() == KEYS_PER_ROUND || bytes > BYTES
        }))
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Self::Answers>> {
        let keys = Some(std::mem::take(&mut self.buckets[pe])).filter(|keys| !keys.is_empty())?;
        let (mut request, mut values) = (Get(self.map.clone(), keys), Vec::new());
        Some(Pending::begin(&self.map.team().rt, async move {
            while !request.1.is_empty() {
                let answer = request.0.team().call_borrowed(pe, &request);
                let answer = answer.await?;
                request.1.drain(..answer.len().min(request.1.len()));
                if values.is_empty() { values = answer } else { values.extend(answer) }
            }
            Ok(values)
        }))
    }

    fn merge(&self, owners: &[u32], answers: Vec<Self::Answers>, results: &mut impl Extend<Option<V>>) {
        let mut answers: Vec<_> = answers.into_iter().map(Vec::into_iter).collect();
        results.extend(owners.iter().map(|&pe| answers[pe as usize].next().flatten()));
    }
}

impl<K: Wire + Hash + Eq, V: Wire + Clone> DistributedMap<K, V> {
    pub(super) async fn look_up(&self, keys: impl Iterator<Item = K>) -> Result<Vec<Option<V>>> {
        self.0.quiet().await?;
        let (buckets, mut values) = ((0..self.team().num_pes()).map(|_| Vec::new()).collect(), Vec::new());
        pages::expect(&mut values, keys.size_hint().0);
        stream(self.team(), LookUps { map: self, keys, buckets }, &mut values).await.map(|()| values)
    }
}
