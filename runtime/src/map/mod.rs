//! A hash map that is spread over the PEs of a team.

mod hasher;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::marker::PhantomData;

pub use hasher::MapHasher;
use serde::{Deserialize, Serialize};

use crate::batch::{Dealer, stream};
use crate::objects::Handle;
use crate::progress::check_may_wait;
use crate::team::{Call, Turn, collective, spawn_collective};
use crate::update::{Store, Update};
use crate::{Am, Error, Mutex, MutexGuard, Pending, Result, Sum, TaskGroup, Team, Wire, World};

/// The most keys that one look-up sends to one PE, and to all of them.
const KEYS_PER_PE: usize = 512;
const KEYS_PER_ROUND: usize = 1 << 16;

/// A hash map in which each key lives on one PE of a team. Make one with [`Team::distributed_map`].
///
/// Writes do not wait: they are packed together as [sends](Team::send) are, and applied in any order. A PE's look-ups see
/// its own earlier writes. They see those of another PE once that has called [`quiet`](Self::quiet), or after a
/// [`quiesce`](World::quiesce). If a write fails, the next call on its PE that waits for writes gets the error.
///
/// This is a handle: clone it, or send it to the team's members inside a message.
///
/// ```
/// use lamellae::update::Add;
///
/// # lamellae::run(|world| {
/// let counts = world.distributed_map::<String, usize>()?;
/// for word in ["to", "be", "to"] {
///     counts.update(Add, word.into(), 1)?;
/// }
/// world.quiesce()?;
/// let pes = world.num_pes();
/// assert_eq!(counts.batch_get(["to".into(), "or".into()])?, [Some(2 * pes), None]);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound(serialize = "", deserialize = "K: 'static, V: 'static"))]
#[must_use]
pub struct DistributedMap<K, V>(Handle<Table<K, V>>);

struct Table<K, V> {
    team: Team,
    entries: Mutex<HashMap<K, V, MapHasher>>,
    /// This PE's writes that have yet to be applied.
    writes: TaskGroup,
}

impl<K, V> Table<K, V> {
    /// Waits for the writes that this PE has made so far.
    async fn quiet(&self) -> Result<()> {
        self.writes.finished(|| "for its writes to a map to be applied".into()).await
    }
}

impl Team {
    collective! {
        /// Makes an empty [`DistributedMap`]. Collective.
        fn distributed_map, distributed_map_async [K: Send + 'static, V: Send + 'static]() -> DistributedMap<K, V>;
    }
}

impl Turn<'_> {
    async fn distributed_map<K: Send + 'static, V: Send + 'static>(&mut self) -> Result<DistributedMap<K, V>> {
        let writes = self.team.task_group();
        let table = Table { team: self.team.clone(), entries: Mutex::default(), writes };
        self.publish(Call::new("distributed_map").of::<(K, V)>(), table).await.map(DistributedMap)
    }

    async fn count_entries<K, V>(&mut self, table: &Handle<Table<K, V>>) -> Result<usize> {
        let (call, written) = (Call::new("count").with(&["map number"], [table.number()]), table.quiet().await);
        self.agree(call).await?;
        let mut count = [table.entries.lock().len()];
        self.all_reduce_slice(call, None, &mut count, &Sum).await.and(written).map(|()| count[0])
    }
}

/// What a write does to an entry.
trait Change<V>: 'static {
    type Operand: Wire;

    fn apply<K>(entry: Entry<'_, K, V>, operand: Self::Operand);
}

/// `U`, starting from the default value.
struct FromDefault<U>(U);

impl<V: Default, U: Update<V, Operand: Wire>> Change<V> for FromDefault<U> {
    type Operand = U::Operand;

    #[inline]
    fn apply<K>(entry: Entry<'_, K, V>, operand: U::Operand) {
        U::apply(entry.or_default(), operand);
    }
}

/// `U`, or the operand itself if there is no value yet.
struct OrInsert<U>(U);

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

#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire, V: Wire")]
struct Write<K, V, C: Change<V>>(DistributedMap<K, V>, K, C::Operand, PhantomData<fn() -> C>);

impl<K: Wire + Hash + Eq, V: Wire, C: Change<V>> Am for Write<K, V, C> {
    type Output = ();

    async fn run(self, _: &World) {
        C::apply(self.0.local().entry(self.1), self.2);
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire, V: Wire")]
struct Get<K, V>(DistributedMap<K, V>, Vec<K>);

impl<K: Wire + Hash + Eq, V: Wire + Clone> Am for Get<K, V> {
    type Output = Vec<Option<V>>;

    async fn run(self, _: &World) -> Self::Output {
        let entries = self.0.local();
        self.1.iter().map(|key| entries.get(key).cloned()).collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "K: Wire, V: Wire")]
struct Remove<K, V>(DistributedMap<K, V>, K);

impl<K: Wire + Hash + Eq, V: Wire> Am for Remove<K, V> {
    type Output = Option<V>;

    async fn run(self, _: &World) -> Option<V> {
        self.0.local().remove(&self.1)
    }
}

struct LookUps<'a, K, V, I> {
    map: &'a DistributedMap<K, V>,
    keys: I,
    hands: Vec<Vec<K>>,
}

impl<K: Wire + Hash + Eq, V: Wire + Clone, I: Iterator<Item = K>> Dealer for LookUps<'_, K, V, I> {
    type Answer = Option<V>;
    type Answers = Vec<Option<V>>;

    fn window() -> usize {
        4
    }

    fn deal(&mut self, owners: &mut Vec<u32>) -> Result<bool> {
        Ok(self.keys.any(|key| {
            let pe = self.map.owner(&key);
            owners.push(pe as u32);
            self.hands[pe].push(key);
            self.hands[pe].len() == KEYS_PER_PE || owners.len() == KEYS_PER_ROUND
        }))
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Self::Answers>> {
        let keys = Some(std::mem::take(&mut self.hands[pe])).filter(|keys| !keys.is_empty())?;
        Some(self.map.team().call_async(pe, Get(self.map.clone(), keys)))
    }

    fn merge(&self, owners: &[u32], answers: Vec<Self::Answers>, results: &mut impl Extend<Option<V>>) {
        let mut answers: Vec<_> = answers.into_iter().map(Vec::into_iter).collect();
        results.extend(owners.iter().map(|&pe| answers[pe as usize].next().flatten()));
    }
}

impl<K: Wire + Hash + Eq, V: Wire> DistributedMap<K, V> {
    /// The team that made the map.
    pub fn team(&self) -> &Team {
        &self.0.team
    }

    /// The PE that `key` lives on. It is the same on every PE of one job, and may differ in another build.
    #[inline]
    pub fn owner(&self, key: &K) -> usize {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        ((u128::from(hash) * self.team().num_pes() as u128) >> 64) as usize
    }

    /// The entries that live on this PE. Add only keys that it [owns](Self::owner), or no look-up will find them.
    #[inline]
    #[track_caller]
    pub fn local(&self) -> MutexGuard<'_, HashMap<K, V, MapHasher>> {
        self.0.entries.lock()
    }

    #[inline]
    fn write<C: Change<V>>(&self, key: K, operand: C::Operand, refusal: Option<&str>) -> Result<()> {
        if let Some(reason) = refusal {
            return Err(Error::InvalidArgument(format!("cannot update the map with that operand: {reason}")));
        }
        self.0.writes.send(self.owner(&key), Write::<K, V, C>(self.clone(), key, operand, PhantomData))
    }

    /// Sets the value of `key`.
    #[inline]
    pub fn insert(&self, key: K, value: V) -> Result<()> {
        self.insert_or_update(Store, key, value)
    }

    /// Updates the value of `key`, which starts as the default if there is none.
    #[inline]
    pub fn update<U: Update<V, Operand: Wire>>(&self, _update: U, key: K, operand: U::Operand) -> Result<()>
    where
        V: Default,
    {
        let refusal = U::refuse(&operand);
        self.write::<FromDefault<U>>(key, operand, refusal)
    }

    /// Sets the value of `key` if there is none, and otherwise updates it with `value` as the operand.
    #[inline]
    pub fn insert_or_update<U: Update<V, Operand = V>>(&self, _update: U, key: K, value: V) -> Result<()> {
        let refusal = U::refuse(&value);
        self.write::<OrInsert<U>>(key, value, refusal)
    }

    /// Waits until this PE's writes have been applied, and returns the first failure among them. It is not collective.
    #[track_caller]
    pub fn quiet(&self) -> Result<()> {
        self.team().rt.wait("quiet", self.0.quiet())
    }

    /// Starts a [`quiet`](Self::quiet).
    #[track_caller]
    pub fn quiet_async(&self) -> Pending<()> {
        let map = self.clone();
        Pending::watch(&self.team().rt, async move { map.0.quiet().await })
    }

    /// Completes every PE's writes, and counts the entries. Collective.
    #[track_caller]
    pub fn count(&self) -> Result<usize> {
        self.team().run("count", async |turn| turn.count_entries(&self.0).await)
    }

    /// Starts a [`count`](Self::count).
    #[track_caller]
    pub fn count_async(&self) -> Pending<usize> {
        let map = self.clone();
        spawn_collective!(self.team(), |turn| turn.count_entries(&map.0))
    }

    /// Takes `key` out of the map, and returns its value.
    #[track_caller]
    pub fn remove(&self, key: K) -> Result<Option<V>> {
        check_may_wait("remove")?;
        self.remove_async(key).wait()
    }

    /// Starts a [`remove`](Self::remove).
    #[track_caller]
    pub fn remove_async(&self, key: K) -> Pending<Option<V>> {
        let map = self.clone();
        Pending::begin(&self.team().rt, async move {
            map.0.quiet().await?;
            map.team().call_async(map.owner(&key), Remove(map.clone(), key)).await
        })
    }
}

/// Look-ups.
impl<K: Wire + Hash + Eq, V: Wire + Clone> DistributedMap<K, V> {
    /// The value of `key`.
    #[track_caller]
    pub fn get(&self, key: K) -> Result<Option<V>> {
        check_may_wait("get")?;
        self.get_async(key).wait()
    }

    /// Starts a [`get`](Self::get).
    #[track_caller]
    pub fn get_async(&self, key: K) -> Pending<Option<V>> {
        let map = self.clone();
        Pending::begin(&self.team().rt, async move {
            map.0.quiet().await?;
            Ok(map.team().call_async(map.owner(&key), Get(map.clone(), vec![key])).await?.pop().flatten())
        })
    }

    /// The value of each key, in order. The keys are taken as they are needed.
    #[track_caller]
    pub fn batch_get(&self, keys: impl IntoIterator<Item = K>) -> Result<Vec<Option<V>>> {
        self.team().rt.wait("batch_get", self.look_up(keys.into_iter()))
    }

    /// Starts a [`batch_get`](Self::batch_get).
    #[track_caller]
    pub fn batch_get_async(
        &self,
        keys: impl IntoIterator<Item = K, IntoIter: Send + 'static>,
    ) -> Pending<Vec<Option<V>>> {
        let (map, keys) = (self.clone(), keys.into_iter());
        Pending::begin(&self.team().rt, async move { map.look_up(keys).await })
    }

    async fn look_up(&self, keys: impl Iterator<Item = K>) -> Result<Vec<Option<V>>> {
        self.0.quiet().await?;
        let (hands, mut values) = ((0..self.team().num_pes()).map(|_| Vec::new()).collect(), Vec::new());
        stream(self.team(), LookUps { map: self, keys, hands }, &mut values).await.map(|()| values)
    }
}

impl<K, V> Clone for DistributedMap<K, V> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for DistributedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedMap").field("team", &self.0.team).finish_non_exhaustive()
    }
}
