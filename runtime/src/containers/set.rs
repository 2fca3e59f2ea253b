//! A set that is spread over the PEs of a team.

use std::fmt;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::base::check_may_wait;
use crate::update::{Combine, Update};
use crate::{DistributedMap, Result, Team, Wire};

/// A [`DistributedMap`] with keys alone, whose rules it follows. Make one with [`Team::distributed_set`].
///
/// This is a handle: clone it, or send it to the team's members inside a message.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound(serialize = "", deserialize = "K: 'static"))]
#[must_use]
pub struct DistributedSet<K>(DistributedMap<K, ()>);

/// Adding a key twice is as good as adding it once.
struct Include;

impl Update<()> for Include {
    type Operand = ();

    const COMBINE: Option<Combine<()>> = Some(Combine::new((), |(), ()| ()));

    fn apply((): &mut (), (): ()) {}
}

impl Team {
    /// Makes an empty [`DistributedSet`]. Collective.
    #[track_caller]
    pub fn distributed_set<K: Send + 'static>(&self) -> Result<DistributedSet<K>> {
        self.run("distributed_set", async |coll| coll.new_map("distributed_set").await).map(DistributedSet)
    }
}

impl<K: Wire + Hash + Eq> DistributedSet<K> {
    /// Adds `key`. It does not wait.
    #[inline]
    pub fn insert(&self, key: K) -> Result<()> {
        self.0.update(Include, key, ())
    }

    /// Whether it has `key`.
    #[track_caller]
    pub fn contains(&self, key: K) -> Result<bool> {
        check_may_wait("contains")?;
        Ok(self.0.get(key)?.is_some())
    }

    /// Whether it has each key, in order.
    #[track_caller]
    pub fn batch_contains(&self, keys: impl IntoIterator<Item = K>) -> Result<Vec<bool>> {
        check_may_wait("batch_contains")?;
        Ok(self.0.batch_get(keys)?.iter().map(Option::is_some).collect())
    }

    /// Takes `key` out, and returns whether it was there.
    #[track_caller]
    pub fn remove(&self, key: K) -> Result<bool> {
        Ok(self.0.remove(key)?.is_some())
    }

    /// Completes every PE's writes, and counts the keys. Collective.
    #[track_caller]
    pub fn count(&self) -> Result<usize> {
        self.0.count()
    }

    /// The map that it is, for this PE's own keys, the `_async` forms, joins and saving.
    pub fn map(&self) -> &DistributedMap<K, ()> {
        &self.0
    }
}

impl<K> From<DistributedMap<K, ()>> for DistributedSet<K> {
    fn from(map: DistributedMap<K, ()>) -> Self {
        Self(map)
    }
}

impl<K> Clone for DistributedSet<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> fmt::Debug for DistributedSet<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DistributedSet").field(&self.0).finish()
    }
}
