//! Changing entries.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::DistributedMap;
use super::key::{self, Key};
use super::pack::Writer;
use super::prefetch::{AHEAD, Prefetcher};
use super::table::Entries;
use crate::codec::Number;
use crate::team::Private;
use crate::update::{Combine, Update};
use crate::{Am, Error, Result, Wire, World, codec};

/// What a write does to an entry.
pub(super) trait Change<V>: 'static {
    type Operand: Wire;

    const COMBINE: Option<Combine<Self::Operand>> = None;

    fn apply<K>(entry: Entry<'_, K, V>, operand: Self::Operand);
}

/// `U`, starting from the default value.
pub(super) struct FromDefault<U>(U);

impl<V: Default, U: Update<V, Operand: Wire>> Change<V> for FromDefault<U> {
    type Operand = U::Operand;

    const COMBINE: Option<Combine<U::Operand>> = U::COMBINE;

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

/// Whether writes are packed as their bytes, with no length and no check of their hashes.
#[inline(always)]
pub(super) fn numbers<K: 'static, O: 'static>() -> Option<(Number<K>, Number<O>)> {
    Number::new().zip(Number::new()).filter(|_| size_of::<K>() > 0)
}

/// Writes that one thread made to one owner, and the wrapping sum of their keys' hashes. Packed ones are appended to it after
/// it has been encoded. The next field says why the first of them that could not be decoded was not.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire, V: Wire")]
pub(super) struct Writes<K, V, C: Change<V>>(
    pub(super) DistributedMap<K, V>,
    pub(super) u64,
    pub(super) Vec<(K, C::Operand)>,
    pub(super) Option<String>,
    pub(super) PhantomData<fn() -> C>,
);

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Am for Writes<K, V, C> {
    type Output = Option<String>;

    const IS_SERIAL: bool = true;

    fn decode_call(mut record: &[u8], _: Private) -> Result<Self> {
        let Self(map, check, mut writes, mut undecoded, _) = codec::decode(&mut record)?;
        if let Some((key, operand)) = numbers() {
            let records = record.chunks_exact(size_of::<K>() + size_of::<C::Operand>());
            writes.extend(records.map(|bytes| (key.read(bytes), operand.read(&bytes[size_of::<K>()..]))));
            return Ok(Self(map, check, writes, undecoded, PhantomData));
        }
        writes.reserve((record.len() / size_of::<(K, C::Operand)>().max(5)).min(4096));
        while !record.is_empty() {
            let len = codec::take::<u32>(&mut record)?;
            match codec::decode_and_push(codec::take_slice(&mut record, len as usize)?, &mut writes)
                .map_err(Error::from)
            {
                Ok(()) => {}
                Err(Error::Decode(cause)) => _ = undecoded.get_or_insert(cause),
                Err(other) => return Err(other),
            }
        }
        if undecoded.is_none() && writes.iter().map(|write| key::hash(&write.0)).fold(0, u64::wrapping_add) != check {
            return Err(Error::Decode(key::unstable_hash::<K>()));
        }
        Ok(Self(map, check, writes, undecoded, PhantomData))
    }

    fn take_decode_error(output: &mut Option<String>, _: Private) -> Option<String> {
        output.take()
    }

    async fn run(self, _: &World) -> Option<String> {
        let Self(map, _, writes, undecoded, _) = self;
        map.0.with_entries(move |entries| apply_all::<K, V, C>(entries, writes)).await;
        undecoded
    }
}

/// A write that panics does not keep the others from being applied. The first panic is passed on afterwards.
fn apply_all<K: Hash + Eq, V, C: Change<V>>(entries: &mut Entries<K, V>, writes: Vec<(K, C::Operand)>) {
    let prefetcher = Prefetcher::new(entries, writes.len());
    let (mut writes, mut first) = (writes.into_iter(), None);
    let mut apply_rest = || {
        while let Some((key, operand)) = writes.next() {
            C::apply(entries.entry(key), operand);
            prefetcher.prefetch(writes.as_slice().get(AHEAD).map(|later| &later.0));
        }
    };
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
        let (table, rt) = (&*self.0, &*self.team().rt);
        let key = if table.is_probed.load(Relaxed) { key } else { self.probe(key)? };
        let owner = |write: &(K, _)| key::world_owner(key::hash(&write.0), self.team());
        let open = || table.writes.opening(Writer::<K, V, C>::new(self));
        let subject = std::ptr::from_ref(table).addr();
        let left = rt.messaging.pack::<Writer<K, V, C>>(rt, subject, (key, operand), owner, open)?;
        left.map_or(Ok(()), |write| self.write_alone::<C>(write))
    }

    #[inline(never)]
    fn write_alone<C: Change<V>>(&self, write: (K, C::Operand)) -> Result<()> {
        let hash = key::hash(&write.0);
        let message = Writes::<K, V, C>(self.clone(), hash, vec![write], None, PhantomData);
        self.0.writes.send_borrowed(key::owner(hash, self.team()), &message)
    }

    /// If every PE took a key for its own, none would ever see another's hash of it. So each shows one to its neighbour.
    #[cold]
    fn probe(&self, key: K) -> Result<K> {
        let (team, probe) = (self.team(), Probe(Key::new(key)));
        self.0.writes.send_borrowed((team.my_pe() + 1) % team.num_pes(), &probe)?;
        self.0.is_probed.store(true, Relaxed);
        Ok(probe.0.value)
    }
}
