//! Changing entries.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::DistributedMap;
use super::key::{self, Key};
use super::pack::Writer;
use super::prefetch::{AHEAD, Prefetcher};
use super::runs::{Arrived, RUN, stride};
use super::short::Short;
use super::table::Entries;
use super::text::{Texts, cast_mut, is_text, may_be_text};
use crate::codec::Number;
use crate::error::ThinResult;
use crate::team::Private;
use crate::update::{Combine, Update};
use crate::{Am, Error, Result, Wire, World, codec};

/// What a write does to an entry.
pub(super) trait Change<V>: 'static {
    type Operand: Wire;
    /// What it does if there is a value.
    type Update: Update<V, Operand = Self::Operand>;

    const COMBINE: Option<Combine<Self::Operand>>;

    fn apply<K>(entry: Entry<'_, K, V>, operand: Self::Operand);

    /// Gives an entry a value if it has none, which may take the first operand of a `run`.
    fn occupy<'e, K>(entry: Entry<'e, K, V>, run: &mut impl Iterator<Item = Self::Operand>) -> &'e mut V;
}

/// `U`, starting from the default value.
pub(super) struct FromDefault<U>(U);

impl<V: Default, U: Update<V, Operand: Wire>> Change<V> for FromDefault<U> {
    type Operand = U::Operand;
    type Update = U;

    const COMBINE: Option<Combine<U::Operand>> = U::COMBINE;

    #[inline]
    fn apply<K>(entry: Entry<'_, K, V>, operand: U::Operand) {
        U::apply(entry.or_default(), operand);
    }

    #[inline]
    fn occupy<'e, K>(entry: Entry<'e, K, V>, _: &mut impl Iterator<Item = U::Operand>) -> &'e mut V {
        entry.or_default()
    }
}

/// `U`, or the operand itself if there is no value yet.
pub(super) struct OrInsert<U>(U);

impl<V: Wire, U: Update<V, Operand = V>> Change<V> for OrInsert<U> {
    type Operand = V;
    type Update = U;

    // A total that finds no value is inserted as it is.
    const COMBINE: Option<Combine<V>> = if U::APPLIES_BY_COMBINING.0 { U::COMBINE } else { None };

    #[inline]
    fn apply<K>(entry: Entry<'_, K, V>, operand: V) {
        match entry {
            Entry::Occupied(entry) => U::apply(entry.into_mut(), operand),
            Entry::Vacant(entry) => drop(entry.insert(operand)),
        }
    }

    #[inline]
    fn occupy<'e, K>(entry: Entry<'e, K, V>, run: &mut impl Iterator<Item = V>) -> &'e mut V {
        entry.or_insert_with(|| run.next().expect("a run has an operand"))
    }
}

/// Whether writes are packed as their bytes, with no length and no check of their hashes. Those that come while there can be
/// [runs](super::runs) have lengths all the same. They are the first of their call, whose check counts them.
#[inline(always)]
pub(super) fn numbers<K: 'static, O: 'static>() -> Option<(Number<K>, Number<O>)> {
    Number::new().zip(Number::new()).filter(|_| size_of::<K>() > 0)
}

/// Writes that one thread made to one owner, and the wrapping sum of their keys' [checks](key::check). Packed ones are appended to it after it
/// has been encoded. Names for its fields would give every program more to compile.
#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire, V: Wire")]
pub(super) struct Writes<K, V, C: Change<V>>(
    DistributedMap<K, V>,
    u64,
    Vec<(K, C::Operand)>,
    #[serde(skip)] Unpacked<C::Operand>,
);

impl<K, V, C: Change<V>> Writes<K, V, C> {
    pub(super) fn new(map: &DistributedMap<K, V>, check: u64, writes: Vec<(K, C::Operand)>) -> Self {
        Self(map.clone(), check, writes, Unpacked::default())
    }
}

/// The packed writes, if their keys are strings; their runs; and why the first write that could not be decoded was not.
type Unpacked<O> = (Option<(Texts, Vec<O>)>, Arrived, Option<String>);

/// Has `decode` take the `most` first writes that are packed with their lengths, and keeps the `runs` of those that it does. Returns why the
/// first that it could not was not.
#[inline(always)]
fn unpack(
    packed: &mut &[u8],
    mut most: u64,
    (runs, stride): (&mut Arrived, Option<usize>),
    mut decode: impl FnMut(&[u8]) -> ThinResult<()>,
) -> Result<Option<String>> {
    let (mut undecoded, mut decoded, mut run) = (None, 0, None);
    while most > 0 && !packed.is_empty() {
        let len = codec::take::<u32>(packed)?;
        let bytes = codec::take_slice(packed, (len & !RUN) as usize)?;
        if len & RUN != 0 {
            run = Some(bytes);
            continue;
        }
        match decode(bytes).map_err(Error::from) {
            Ok(()) => {
                run.map_or(Ok(()), |run| runs.push(decoded, run, stride, packed.len()))?;
                decoded += 1;
            }
            Err(Error::Decode(cause)) => _ = undecoded.get_or_insert(cause),
            Err(other) => return Err(other),
        }
        (most, run) = (most - 1, None);
    }
    Ok(undecoded)
}

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Am for Writes<K, V, C> {
    type Output = Option<String>;

    const IS_SERIAL: bool = true;

    fn decode_call(mut record: &[u8], _: Private) -> Result<Self> {
        let mut all: Self = codec::decode(&mut record)?;
        let Self(_, check, writes, (to_texts, runs, undecoded)) = &mut all;
        let may_group = Writer::<K, V, C>::MAY_GROUP && Number::<C::Operand>::new().is_some();
        let runs = (runs, may_group.then_some(stride::<C::Operand>()));
        if let Some((key, operand)) = numbers() {
            let size = size_of::<K>() + size_of::<C::Operand>();
            let read = |bytes: &[u8]| (key.read(bytes), operand.read(&bytes[size_of::<K>()..]));
            if Writer::<K, V, C>::MAY_GROUP {
                let decode =
                    |mut bytes: &[u8]| codec::take_slice(&mut bytes, size).map(|bytes| writes.push(read(bytes)));
                *undecoded = unpack(&mut record, *check, runs, decode)?;
            }
            writes.extend(record.chunks_exact(size).map(read));
            return Ok(all);
        }
        let expected = (record.len() / size_of::<(K, C::Operand)>().max(5)).min(4096);
        if const { may_be_text::<K>() } && is_text::<K>() && writes.is_empty() {
            let (mut text, mut ends) = (Vec::with_capacity(record.len()), Vec::with_capacity(2 * expected));
            let mut operands = Vec::with_capacity(2 * expected);
            *undecoded = unpack(&mut record, u64::MAX, runs, |write| {
                codec::decode_text_and_push(write, &mut text, &mut operands).map(|()| ends.push(text.len()))
            })?;
            *to_texts = Some((Texts::new(text, ends)?, operands));
            return Ok(all);
        }
        writes.reserve(expected);
        *undecoded = unpack(&mut record, u64::MAX, runs, |write| codec::decode_and_push(write, writes))?;
        if undecoded.is_none() {
            key::verify(writes.iter().map(|write| &write.0), *check).map_err(Error::Decode)?;
        }
        Ok(all)
    }

    fn take_decode_error(output: &mut Option<String>, _: Private) -> Option<String> {
        output.take()
    }

    async fn run(self, _: &World) -> Option<String> {
        let Self(map, _, writes, (to_texts, runs, undecoded)) = self;
        let apply = move |entries: &mut Entries<K, V>| {
            if const { may_be_text::<K>() }
                && let Some((keys, operands)) = to_texts
            {
                return apply_to_texts::<V, C>(cast_mut(entries), &keys, operands, runs);
            }
            apply_all::<K, V, C>(entries, writes, runs);
        };
        map.0.with_entries(apply).await;
        undecoded
    }
}

fn apply_all<K: Wire + Hash + Eq, V: Wire, C: Change<V>>(
    entries: &mut Entries<K, V>,
    writes: Vec<(K, C::Operand)>,
    mut runs: Arrived,
) {
    let (count, prefetcher, mut writes) = (writes.len(), Prefetcher::new(entries, writes.len()), writes.into_iter());
    despite_panics(|| {
        loop {
            let left_at_run = count - runs.next_write().unwrap_or(count);
            while writes.len() > left_at_run
                && let Some((key, operand)) = writes.next()
            {
                C::apply(entries.entry(key), operand);
                prefetcher.prefetch(writes.as_slice().get(AHEAD).map(|later| &later.0));
            }
            if const { !Writer::<K, V, C>::MAY_GROUP } {
                return;
            }
            let Some(((key, _), number)) = writes.next().zip(Number::new()) else { return };
            let run = &mut runs.take(number);
            apply_run::<V, C>(C::occupy(entries.entry(key), run), run);
        }
    });
}

fn apply_to_texts<V: Wire, C: Change<V>>(
    entries: &mut Entries<String, V>,
    keys: &Texts,
    operands: Vec<C::Operand>,
    mut runs: Arrived,
) {
    let (prefetcher, mut operands) = (Prefetcher::new(entries, keys.len()), operands.into_iter().enumerate());
    despite_panics(|| {
        for (at, operand) in &mut operands {
            let key = keys.get(at).expect("each operand has a key");
            if Writer::<String, V, C>::MAY_GROUP
                && let Some(number) = Number::new().filter(|_| runs.next_write() == Some(at))
            {
                let run = &mut runs.take(number);
                match entries.get_mut(key) {
                    Some(value) => apply_run::<V, C>(value, run),
                    None => apply_run::<V, C>(C::occupy(entries.entry(key.into()), run), run),
                }
            } else if let Some(value) = entries.get_mut(key) {
                C::Update::apply(value, operand);
            } else {
                C::apply(entries.entry(key.into()), operand);
            }
            prefetcher.prefetch(keys.get(at + AHEAD + 1));
        }
    });
}

#[inline(never)]
fn apply_run<V, C: Change<V>>(value: &mut V, run: &mut impl Iterator<Item = C::Operand>) {
    despite_panics(|| run.for_each(|operand| C::Update::apply(value, operand)));
}

/// A write that panics does not keep the others from being applied. The first panic is passed on afterwards.
#[inline(always)]
fn despite_panics(mut apply_rest: impl FnMut()) {
    let mut first = None;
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
        map.0.with_entries(move |entries| entries.remove(&key.0)).await.flatten()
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
        let probe = Probe(Key(key));
        if !table.is_probed.load(Relaxed) {
            self.probe(&probe)?;
        }
        let Probe(Key(key)) = probe;
        let owner = |key: &K| key::world_owner(key::hash(key), self.team());
        let open = || table.writes.opening(Writer::<K, V, C>::new(self));
        let subject = std::ptr::from_ref(table).addr();
        let (messaging, is_number) = (&rt.messaging, Number::<C::Operand>::new().is_some());
        if Writer::<K, V, C>::MAY_QUEUE && is_number {
            let owner = |write: &(K, _)| owner(&write.0);
            return Ok(messaging.enqueue::<Writer<K, V, C>, _>(rt, subject, (key, operand), owner, open)?);
        }
        if Writer::<K, V, C>::MAY_BE_SHORT
            && is_number
            && let Some(short) = Short::new(&key)
        {
            return Ok(messaging.enqueue::<Writer<K, V, C>, _>(
                rt,
                subject,
                (short, operand),
                |_| owner(&key),
                open,
            )?);
        }
        let left = messaging.pack::<Writer<K, V, C>>(rt, subject, (key, operand), |write| owner(&write.0), open)?;
        left.map_or(Ok(()), |write| self.write_alone::<C>(write))
    }

    #[inline(never)]
    fn write_alone<C: Change<V>>(&self, write: (K, C::Operand)) -> Result<()> {
        let hash = key::hash(&write.0);
        let message = Writes::<K, V, C>::new(self, key::check::<K>(|| hash), vec![write]);
        self.0.writes.send_borrowed(key::owner(hash, self.team()), &message)
    }

    /// If every PE took a key for its own, none would ever see another's hash of it. So each shows one to its neighbour.
    #[cold]
    fn probe(&self, probe: &Probe<K>) -> Result<()> {
        let team = self.team();
        self.0.writes.send_borrowed((team.my_pe() + 1) % team.num_pes(), probe)?;
        self.0.is_probed.store(true, Relaxed);
        Ok(())
    }
}
