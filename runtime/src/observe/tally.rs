//! The sums that one PE keeps for `LAMELLAE_STATS`.

use std::collections::BTreeMap;

use lamellae_core::Pe;
use serde::{Deserialize, Serialize};

use super::{Event, Kind};

#[derive(Clone)]
pub(crate) struct Tally {
    pub(super) totals: BTreeMap<(Kind, &'static str), Total>,
    /// Messages in a frame, bytes in a frame, and requests in an array's batch.
    pub(super) sizes: [Sizes; 3],
    /// Operations and bytes on the elements of arrays that are mapped here, by owner.
    pub(super) direct: Vec<[u64; 2]>,
}

/// The events of one name.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Total {
    pub(super) count: u64,
    pub(super) nanos: u64,
}

/// A histogram, by powers of two.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sizes {
    pub(super) sum: u64,
    pub(super) largest: u64,
    /// How many were at most the key, and over half of it.
    pub(super) counts: BTreeMap<u64, u64>,
}

impl Sizes {
    fn add(&mut self, size: u64) {
        (self.sum, self.largest) = (self.sum + size, self.largest.max(size));
        *self.counts.entry(size.next_power_of_two()).or_default() += 1;
    }

    pub(super) fn merge(&mut self, other: &Self) {
        (self.sum, self.largest) = (self.sum + other.sum, self.largest.max(other.largest));
        other.counts.iter().for_each(|(&size, count)| *self.counts.entry(size).or_default() += count);
    }
}

impl Tally {
    pub(super) fn new(pes: usize) -> Self {
        Self { totals: BTreeMap::new(), sizes: Default::default(), direct: vec![[0; 2]; pes] }
    }

    pub(super) fn add(&mut self, event: &Event) {
        let total = self.totals.entry((event.kind, event.name)).or_default();
        total.count += if event.kind == Kind::Handler { event.amount } else { 1 };
        total.nanos += event.nanos;
    }

    /// A frame of active messages has left.
    pub(crate) fn frame(&mut self, messages: u64, bytes: usize) {
        self.sizes[0].add(messages);
        self.sizes[1].add(bytes as u64);
    }

    /// An array has sent a batch to one owner.
    pub(crate) fn batch(&mut self, requests: usize) {
        self.sizes[2].add(requests as u64);
    }

    /// An array has read or written the elements of `pe` in place.
    pub(crate) fn direct(&mut self, pe: Pe, bytes: usize) {
        let [operations, moved] = &mut self.direct[pe];
        (*operations, *moved) = (*operations + 1, *moved + bytes as u64);
    }
}
