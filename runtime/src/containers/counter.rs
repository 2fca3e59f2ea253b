//! Counting keys.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::Hash;

use super::counts::{Counts, QUEUED};
use crate::base::check_may_wait;
use crate::map::Short;
use crate::team::Call;
use crate::update::Add;
use crate::{DistributedMap, Result, Sum, Team, Wire};

/// The most keys that a PE holds back. With a full queue they just fill a table.
const HELD: usize = (7 << 17) - QUEUED;

/// Counts how often each key occurs on all the PEs of a team. Make one with [`Team::counter`].
///
/// Each PE adds up its own keys first, some 900,000 different ones at a time, so a key that comes often costs what it does
/// in a `HashMap`. Every call that reads the counts is collective, and covers all that any PE has added before it. To count
/// from threads or handlers, [`update`](DistributedMap::update) its [`map`](Self::map).
///
/// ```
/// # lamellae::run(|world| {
/// let mut words = world.counter::<String>()?;
/// for word in "to be or not to be to".split(' ') {
///     words.add_ref(word)?;
/// }
/// let pes = world.num_pes() as u64;
/// assert_eq!(words.top_k(2)?, [("to".into(), 3 * pes), ("be".into(), 2 * pes)]);
/// assert_eq!((words.distinct()?, words.total()?), (4, 7 * pes));
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
pub struct Counter<K> {
    map: DistributedMap<K, u64>,
    held: Counts<K>,
    /// Takes the place of `held` for keys that are short strings.
    short: Counts<Short>,
}

impl Team {
    /// Makes an empty [`Counter`]. Collective.
    #[track_caller]
    pub fn counter<K: Wire + Hash + Eq>(&self) -> Result<Counter<K>> {
        let map = self.run("counter", async |coll| coll.new_map("counter").await)?;
        Ok(Counter { map, held: Counts::new(), short: Counts::new() })
    }
}

impl<K: Wire + Hash + Eq> Counter<K> {
    /// Counts `key` once.
    #[inline]
    pub fn add(&mut self, key: K) -> Result<()> {
        self.add_times(key, 1)
    }

    /// Counts `key` so many `times`. Counts wrap.
    #[inline]
    pub fn add_times(&mut self, key: K, times: u64) -> Result<()> {
        let has_grown = if const { Short::may_suit::<K>() }
            && let Some(short) = Short::new(&key)
        {
            self.short.enqueue(short, times)
        } else {
            self.held.add(key, times)
        };
        if has_grown { self.send_if_full() } else { Ok(()) }
    }

    /// Counts `key` once, and copies it only if it is new, as suits a `&str`.
    #[inline]
    pub fn add_ref<'q, Q: Hash + Eq + ?Sized>(&mut self, key: &'q Q) -> Result<()>
    where
        K: Borrow<Q> + From<&'q Q>,
    {
        let has_grown = if const { Short::may_suit::<K>() }
            && Short::suits::<K>()
            && let Some(short) = Short::new(key)
        {
            self.short.enqueue(short, 1)
        } else {
            self.held.add_ref(key)
        };
        if has_grown { self.send_if_full() } else { Ok(()) }
    }

    #[inline]
    fn send_if_full(&mut self) -> Result<()> {
        if self.held.len() + self.short.len() < HELD { Ok(()) } else { self.send_held() }
    }

    /// A key that cannot be sent keeps no other back.
    #[inline(never)]
    fn send_held(&mut self) -> Result<()> {
        let send = |(key, times)| self.map.update(Add, key, times);
        let mut sent = self.held.drain().map(send).fold(Ok(()), Result::and);
        if const { Short::may_suit::<K>() } {
            sent = self.short.drain().map(|(short, times)| send((short.to_key(), times))).fold(sent, Result::and);
        }
        sent
    }

    /// Starts `call` by completing every PE's counts, and returns how many keys there are.
    #[track_caller]
    fn complete(&mut self, call: Call) -> Result<usize> {
        check_may_wait(call.name)?;
        let sent = self.send_held();
        self.map.team().settle(call, "sending a counter's keys", sent)?;
        self.map.count()
    }

    /// How many different keys there are. Collective.
    #[track_caller]
    pub fn distinct(&mut self) -> Result<usize> {
        self.complete(self.map.call("distinct"))
    }

    /// The counts, to look keys up in, to walk, to join or to save. Collective.
    #[track_caller]
    pub fn map(&mut self) -> Result<&DistributedMap<K, u64>> {
        self.complete(self.map.call("map")).map(|_| &self.map)
    }

    /// The sum of all the counts. Collective.
    #[track_caller]
    pub fn total(&mut self) -> Result<u64> {
        self.complete(self.map.call("total"))?;
        let mine = self.map.local().values().copied().fold(0, u64::wrapping_add);
        self.map.team().all_reduce(mine, Sum)
    }

    /// Gives every PE the `k` keys with the highest counts, the highest first. Of equal counts, the least key comes first.
    /// Collective, with one `k`.
    #[doc(alias = "most_common")]
    #[track_caller]
    pub fn top_k(&mut self, k: usize) -> Result<Vec<(K, u64)>>
    where
        K: Ord + Clone,
    {
        let call = Call::new("top_k").with(&["map number", "k"], [self.map.number(), k.try_into().unwrap_or(i64::MAX)]);
        self.complete(call)?;
        let entries = self.map.local();
        let mine = best(entries.iter().map(|(key, &count)| (key, count)), k);
        let mine = Vec::from_iter(mine.into_iter().map(|(key, count)| (key.clone(), count)));
        drop(entries);
        let all = self.map.team().gather_value(0, mine).map(|all| all.map(|all| merge(all, k)));
        self.map.team().broadcast_value(0, self.map.team().settle(call, "`top_k`", all)?)
    }
}

/// The order of a ranking.
fn rank<K: Ord>(left: &(K, u64), right: &(K, u64)) -> Ordering {
    right.1.cmp(&left.1).then_with(|| left.0.cmp(&right.0))
}

/// The first `k` of `counts`, in order. It holds at most about twice as many.
fn best<K: Ord>(counts: impl Iterator<Item = (K, u64)>, k: usize) -> Vec<(K, u64)> {
    // Once it has been cut, `k` entries beat the one after them, which turns away nearly all the rest.
    let (mut kept, mut is_cut) = (Vec::new(), false);
    for entry in counts {
        if !is_cut || rank(&entry, &kept[k]).is_lt() {
            kept.push(entry);
        }
        if kept.len() > k.saturating_mul(2).saturating_add(64) {
            kept.select_nth_unstable_by(k, rank);
            kept.truncate(k + 1);
            is_cut = true;
        }
    }
    if kept.len() > k {
        kept.select_nth_unstable_by(k, rank);
        kept.truncate(k);
    }
    kept.sort_unstable_by(rank);
    kept
}

/// The first `k` of several rankings. A stable sort merges runs that are in order.
fn merge<K: Ord>(rankings: Vec<Vec<(K, u64)>>, k: usize) -> Vec<(K, u64)> {
    let mut all = Vec::from_iter(rankings.into_iter().flatten());
    all.sort_by(rank);
    all.truncate(k);
    all
}

impl<K> fmt::Debug for Counter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter")
            .field("held", &(self.held.len_with_queue() + self.short.len_with_queue()))
            .finish_non_exhaustive()
    }
}
