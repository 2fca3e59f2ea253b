//! A hash map that is spread over the PEs of a team.

mod bucket;
mod hasher;
mod hot;
mod key;
mod look_up;
mod misses;
mod pack;
mod prefetch;
mod runs;
mod short;
mod table;
mod text;
mod write;

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::atomic::Ordering::Relaxed;

pub use hasher::MapHasher;
use key::Key;
use look_up::Get;
pub(crate) use prefetch::{AHEAD, Prefetcher};
use serde::{Deserialize, Serialize};
pub(crate) use short::Short;
use table::Table;
use write::{FromDefault, OrInsert, Remove};

use crate::base::{Progress, Unread, check_may_wait};
use crate::lifetimes::Handle;
use crate::team::{Call, CollectiveOp, collective, spawn_collective};
use crate::update::{Store, Update};
use crate::{Am, MutexGuard, Pending, Result, Sum, Team, Wire};

/// A hash map in which each key lives on one PE of a team. Make one with [`Team::distributed_map`].
///
/// Writes do not wait: they are packed together as [sends](Team::send) are. One thread's writes to one key apply in order.
/// A PE's look-ups see its own earlier writes. They see those of another PE once that has called [`quiet`](Self::quiet), or
/// after a [`quiesce`](crate::World::quiesce). If a write fails, the next call on its PE that waits for writes gets the
/// error; if there is no such call, the job ends.
///
/// A key's `Hash` must be the same in every process, so it cannot use an address. One that differs is an error.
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

impl Team {
    collective! {
        /// Makes an empty [`DistributedMap`]. Collective.
        fn distributed_map, distributed_map_async [K: Send + 'static, V: Send + 'static]() -> DistributedMap<K, V>;
    }
}

impl CollectiveOp<'_> {
    async fn distributed_map<K: Send + 'static, V: Send + 'static>(&mut self) -> Result<DistributedMap<K, V>> {
        self.new_map("distributed_map").await
    }

    /// Makes a map for the call with this `name`.
    pub(crate) async fn new_map<K: Send + 'static, V: Send + 'static>(
        &mut self,
        name: &'static str,
    ) -> Result<DistributedMap<K, V>> {
        let table = Table::new(self.team);
        self.publish(Call::new(name).of::<(K, V)>(), table).await.map(DistributedMap)
    }

    async fn count_entries<K: Hash, V>(&mut self, table: &Handle<Table<K, V>>) -> Result<usize> {
        let (call, written) = (Call::new("count").with(&["map number"], [table.number()]), table.quiet().await);
        self.settle(call, "a write to the map", written.and_then(|()| table.check_owners())).await?;
        let mut count = [table.entries.lock().len()];
        self.all_reduce_slice(call, None, &mut count, &Sum).await.map(|()| count[0])
    }
}

impl<K: Wire + Hash + Eq, V: Wire> DistributedMap<K, V> {
    /// The team that made the map.
    pub fn team(&self) -> &Team {
        &self.0.team
    }

    pub(crate) fn id(&self) -> crate::base::ObjectId {
        self.0.id()
    }

    /// Tells the map from its team's others.
    pub(crate) fn number(&self) -> i64 {
        self.0.number()
    }

    /// The signature of a collective on the map.
    pub(crate) fn call(&self, name: &'static str) -> Call {
        Call::new(name).with(&["map number"], [self.number()])
    }

    /// The PE that `key` lives on. It is the same on every PE, and for every map of this team with this key type, so such
    /// maps can be joined through [`local`](Self::local). It may differ in another build.
    #[inline]
    pub fn owner(&self, key: &K) -> usize {
        key::owner(key::hash(key), self.team())
    }

    /// The entries that live on this PE. Add only keys that it [owns](Self::owner); [`count`](Self::count) fails if there is
    /// another. Writes to other maps may be made under the guard.
    #[inline]
    #[track_caller]
    pub fn local(&self) -> MutexGuard<'_, HashMap<K, V, MapHasher>> {
        self.0.was_lent.store(true, Relaxed);
        self.0.entries.lock_for_map()
    }

    /// Sends a request after this PE's writes, and before this thread's later ones. Its answer also waits for those writes.
    #[track_caller]
    fn ask<A: Am>(&self, pe: usize, request: A) -> Pending<A::Output> {
        let (map, rt) = (self.clone(), &self.team().rt);
        Pending::start(rt, || {
            self.0.flush_others()?;
            let answer = self.team().call_async(pe, request);
            Ok(Pending::watch(rt, async move {
                let answer = answer.await.map_err(|error| Unread::new(&map.team().rt.base, error));
                map.0.quiet().await.and(answer.map_err(Unread::read))
            }))
        })
    }

    /// Sets the value of `key`.
    #[inline]
    pub fn insert(&self, key: K, value: V) -> Result<()> {
        self.insert_or_update(Store, key, value)
    }

    /// Updates the value of `key`, which starts as the default if there is none. For a minimum, a maximum or a product, see
    /// [`insert_or_update`](Self::insert_or_update).
    #[inline(always)]
    pub fn update<U: Update<V, Operand: Wire>>(&self, _update: U, key: K, operand: U::Operand) -> Result<()>
    where
        V: Default,
    {
        let refusal = U::refuse(&operand);
        self.write::<FromDefault<U>>(key, operand, refusal)
    }

    /// [Inserts](Self::insert) each entry, in order.
    pub fn batch_insert(&self, entries: impl IntoIterator<Item = (K, V)>) -> Result<()> {
        entries.into_iter().try_for_each(|(key, value)| self.insert(key, value))
    }

    /// [Updates](Self::update) each key with its operand, in order. After an error, those before it are still applied.
    pub fn batch_update<U: Update<V, Operand: Wire>>(
        &self,
        _update: U,
        requests: impl IntoIterator<Item = (K, U::Operand)>,
    ) -> Result<()>
    where
        V: Default,
    {
        requests.into_iter().try_for_each(|(key, operand)| {
            let refusal = U::refuse(&operand);
            self.write::<FromDefault<U>>(key, operand, refusal)
        })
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

    /// Completes every PE's writes, and counts the entries. If a write has failed, it fails on every PE. Collective.
    #[track_caller]
    pub fn count(&self) -> Result<usize> {
        self.team().run("count", async |coll| coll.count_entries(&self.0).await)
    }

    /// Starts a [`count`](Self::count).
    #[track_caller]
    pub fn count_async(&self) -> Pending<usize> {
        let map = self.clone();
        spawn_collective!(self.team(), |coll| coll.count_entries(&map.0))
    }

    /// Takes `key` out of the map, and returns its value.
    #[track_caller]
    pub fn remove(&self, key: K) -> Result<Option<V>> {
        check_may_wait("remove")?;
        // After a write that failed, nothing is removed.
        self.quiet()?;
        self.remove_async(key).wait()
    }

    /// Starts a [`remove`](Self::remove).
    #[track_caller]
    pub fn remove_async(&self, key: K) -> Pending<Option<V>> {
        self.ask(self.owner(&key), Remove(self.clone(), Key(key)))
    }
}

/// Look-ups.
impl<K: Wire + Hash + Eq, V: Wire + Clone> DistributedMap<K, V> {
    /// The value of `key`.
    #[track_caller]
    pub fn get(&self, key: K) -> Result<Option<V>> {
        check_may_wait("get")?;
        // A blocking call is quicker, but goes direct, and so would connect a job that routes to every owner.
        if self.team().rt.routes.is_some() {
            return self.get_async(key).wait();
        }
        self.0.flush_others()?;
        let answer = self.team().call(self.owner(&key), Get(self.clone(), Key(key)));
        self.quiet().and(answer)
    }

    /// Starts a [`get`](Self::get).
    #[track_caller]
    pub fn get_async(&self, key: K) -> Pending<Option<V>> {
        self.ask(self.owner(&key), Get(self.clone(), Key(key)))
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
