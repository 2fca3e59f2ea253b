//! Changing entries.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::DistributedMap;
use super::key::Key;
use super::table::Entries;
use crate::team::Private;
use crate::update::Update;
use crate::{Am, Error, Result, Wire, World, codec};

/// What a write does to an entry.
pub(super) trait Change<V>: 'static {
    type Operand: Wire;

    fn apply<K>(entry: Entry<'_, K, V>, operand: Self::Operand);
}

/// `U`, starting from the default value.
pub(super) struct FromDefault<U>(U);

impl<V: Default, U: Update<V, Operand: Wire>> Change<V> for FromDefault<U> {
    type Operand = U::Operand;

    #[inline]
    fn apply<K>(entry: Entry<'_, K, V>, operand: U::Operand) {
        U::apply(entry.or_default(), operand);
    }
}

/// `U`, or the operand itself if there is no value yet.
pub(super) struct OrInsert<U>(U);

impl<V: Wire, U: Update<V, Operand = V>> Change<V> for OrInsert<U> {
    type Operand = V;

    #[inline]
    fn apply<K>(entry: Entry<'_, K, V>, operand: V) {
        match entry {
            Entry::Occupied(entry) => U::apply(entry.into_mut(), operand),
            Entry::Vacant(entry) => drop(entry.insert(operand)),
        }
    }
}

/// Writes that one thread made in a row to one owner. They are appended to it after it has been encoded. The last field
/// says why the first of them that could not be decoded was not.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash, V: Wire")]
struct Writes<K, V, C: Change<V>>(
    DistributedMap<K, V>,
    Vec<(Key<K>, C::Operand)>,
    PhantomData<fn() -> C>,
    Option<String>,
);

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Am for Writes<K, V, C> {
    type Output = Option<String>;

    const IS_SERIAL: bool = true;

    fn decode_call(mut record: &[u8], _: Private) -> Result<Self> {
        let mut writes: Self = codec::decode(&mut record)?;
        writes.1.reserve((record.len() / size_of::<(Key<K>, C::Operand)>()).min(4096));
        while !record.is_empty() {
            let len = codec::take::<u32>(&mut record)?;
            match codec::decode_whole(codec::take_slice(&mut record, len as usize)?) {
                Ok(write) => writes.1.push(write),
                Err(Error::Decode(cause)) => _ = writes.3.get_or_insert(cause),
                Err(other) => return Err(other),
            }
        }
        Ok(writes)
    }

    fn take_decode_error(output: &mut Option<String>, _: Private) -> Option<String> {
        output.take()
    }

    async fn run(self, _: &World) -> Option<String> {
        let Self(map, writes, _, undecoded) = self;
        map.0.with_entries(move |entries| apply_all::<K, V, C>(entries, writes)).await;
        undecoded
    }
}

/// A write that panics does not keep the others from being applied. The first panic is passed on afterwards.
fn apply_all<K: Hash + Eq, V, C: Change<V>>(entries: &mut Entries<K, V>, writes: Vec<(Key<K>, C::Operand)>) {
    let (mut writes, mut first) = (writes.into_iter(), None);
    let mut apply_rest = || writes.by_ref().for_each(|(key, operand)| C::apply(entries.entry(key.value), operand));
    while let Err(panic) = catch_unwind(AssertUnwindSafe(&mut apply_rest)) {
        first = first.or(Some(panic));
    }
    if let Some(panic) = first {
        resume_unwind(panic);
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash, V: Wire")]
pub(super) struct Remove<K, V>(pub(super) DistributedMap<K, V>, pub(super) Key<K>);

impl<K: Wire + Hash + Eq, V: Wire> Am for Remove<K, V> {
    type Output = Option<V>;

    const IS_SERIAL: bool = true;

    async fn run(self, _: &World) -> Option<V> {
        let Self(map, key) = self;
        map.0.with_entries(move |entries| entries.remove(&key.value)).await.flatten()
    }
}

/// Has another PE check a key's hash, which decoding it does.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire + Hash")]
struct Probe<K>(Key<K>);

impl<K: Wire + Hash> Am for Probe<K> {
    type Output = ();

    async fn run(self, _: &World) {}
}

impl<K: Wire + Hash + Eq, V: Wire> DistributedMap<K, V> {
    #[inline(always)]
    pub(super) fn write<C: Change<V>>(&self, key: K, operand: C::Operand, refusal: Option<&str>) -> Result<()> {
        if let Some(reason) = refusal {
            return Err(Error::InvalidArgument(format!("cannot update the map with that operand: {reason}")));
        }
        let (table, team) = (&*self.0, self.team());
        let (pe, mut key) = Key::new(key, team);
        // If every PE took a key for its own, none would ever see another's hash of it.
        if pe == team.my_pe() && team.num_pes() > 1 && !table.is_probed.load(Relaxed) {
            let probe = Probe(key);
            table.writes.send_borrowed((pe + 1) % team.num_pes(), &probe)?;
            table.is_probed.store(true, Relaxed);
            key = probe.0;
        }
        table.writes.send_item(pe, (key, operand), |item| {
            Writes::<K, V, C>(self.clone(), Vec::from_iter(item), PhantomData, None)
        })
    }
}
