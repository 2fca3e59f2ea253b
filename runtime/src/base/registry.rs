//! A table in which a service finds what a peer's message names.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

/// The scope that made an object (a team, or a PE) and its number there. An id is never reused.
pub(crate) type ObjectId = [u64; 2];

pub(crate) struct Registry<K, V>(Arc<Mutex<BTreeMap<K, V>>>);

/// An entry, which is removed when this is dropped.
pub(crate) struct Registered<K: Ord, V>(Registry<K, V>, K);

impl<K, V> Default for Registry<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Ord + Copy, V> Registry<K, V> {
    pub(crate) fn insert(&self, key: K, value: V) -> Registered<K, V> {
        self.0.lock().insert(key, value);
        Registered(Self(self.0.clone()), key)
    }

    /// No entry is removed while the result lives.
    pub(crate) fn lock(&self) -> MutexGuard<'_, BTreeMap<K, V>> {
        self.0.lock()
    }
}

impl<K: Ord, V> Drop for Registered<K, V> {
    fn drop(&mut self) {
        let entry = self.0.0.lock().remove(&self.1);
        drop(entry);
    }
}
