//! Grouping values by key, and joining maps.

use std::hash::Hash;

use crate::map::{AHEAD, Prefetcher};
use crate::update::Update;
use crate::{DistributedMap, Error, Result, Team, Wire};

struct Push;

impl<V: Send + 'static> Update<Vec<V>> for Push {
    type Operand = V;

    #[inline]
    fn apply(group: &mut Vec<V>, value: V) {
        group.push(value);
    }
}

impl Team {
    /// Makes a map of the values that the PEs give for each key. Those from one PE keep their order; those from different
    /// PEs come in any. Every PE's values are in it when this returns. Collective.
    ///
    /// ```
    /// # lamellae::run(|world| {
    /// let sales = world.group_by([("tea".to_owned(), 3), ("jam".to_owned(), 5), ("tea".to_owned(), 4)])?;
    /// let prices = world.distributed_map::<String, i32>()?;
    /// prices.insert("tea".into(), 2)?;
    /// let takings = sales.join(&prices, |_, amounts, price| amounts.iter().sum::<i32>() * price)?;
    /// assert_eq!(world.all_reduce(takings.iter().sum::<i32>(), lamellae::Sum)?, 14 * world.num_pes() as i32);
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn group_by<K: Wire + Hash + Eq, V: Wire>(
        &self,
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<DistributedMap<K, Vec<V>>> {
        let groups = self.run("group_by", async |coll| coll.new_map("group_by").await)?;
        let sent = groups.batch_update(Push, pairs);
        self.settle(groups.call("group_by"), "`group_by`", sent.and(groups.quiet())).map(|()| groups)
    }
}

/// Joins. Each completes every PE's writes to both maps, which must be of one team, and then sends nothing: a key has the
/// same owner in both. `combine` runs under the guards of both maps' [`local`](Self::local) parts, in no particular order.
/// Collective.
impl<K: Wire + Hash + Eq, V: Wire> DistributedMap<K, V> {
    /// What `combine` makes of each of this PE's keys that both maps have, and of its two values.
    #[track_caller]
    pub fn join<W: Wire, R>(
        &self,
        other: &DistributedMap<K, W>,
        mut combine: impl FnMut(&K, &V, &W) -> R,
    ) -> Result<Vec<R>> {
        self.match_up("join", other, |key, left, right| Some(combine(key, left, right?)))
    }

    /// What `combine` makes of each of this PE's entries, and of the value that `other` has for its key, if any.
    #[track_caller]
    pub fn left_join<W: Wire, R>(
        &self,
        other: &DistributedMap<K, W>,
        mut combine: impl FnMut(&K, &V, Option<&W>) -> R,
    ) -> Result<Vec<R>> {
        self.match_up("left_join", other, |key, left, right| Some(combine(key, left, right)))
    }

    #[track_caller]
    fn match_up<W: Wire, R>(
        &self,
        name: &'static str,
        other: &DistributedMap<K, W>,
        mut combine: impl FnMut(&K, &V, Option<&W>) -> Option<R>,
    ) -> Result<Vec<R>> {
        let (team, cause) = (self.team(), "the maps of a join must be of one team; copy one with `batch_insert`");
        let is_alike = team.state().hierarchy.all.pes == other.team().state().hierarchy.all.pes;
        let call = if is_alike { self.call(name).beside(other.team(), other.number(), 0) } else { self.call(name) };
        team.settle(call, "the join", if is_alike { Ok(()) } else { Err(Error::InvalidArgument(cause.into())) })?;
        self.count()?;
        other.count()?;
        let left = self.local();
        let right = (self.id() != other.id()).then(|| other.local());
        // A map that is joined with itself has one lock, and its two types are one.
        let itself = (&*left as &dyn std::any::Any).downcast_ref();
        let right = right.as_deref().or(itself).expect("one map has one type");
        let (prefetcher, mut later) = (Prefetcher::new(right, left.len()), left.keys().skip(AHEAD));
        let one = |(key, value)| {
            prefetcher.prefetch(later.next());
            combine(key, value, right.get(key))
        };
        Ok(left.iter().filter_map(one).collect())
    }
}
