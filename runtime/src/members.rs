//! Ordered sets of PEs.

use lamellae_core::Pe;

/// An ordered set of PEs that includes this one.
pub(crate) struct Members {
    /// World numbers, by rank.
    pub(crate) pes: Vec<Pe>,
    /// This PE's rank.
    pub(crate) rank: usize,
    /// Ranks, ordered by world number.
    sorted: Vec<u32>,
}

impl Members {
    /// `None` if `me` is not among `pes`.
    pub(crate) fn new(pes: Vec<Pe>, me: Pe) -> Option<Self> {
        let rank = pes.iter().position(|&pe| pe == me)?;
        let mut sorted: Vec<_> = (0..pes.len() as u32).collect();
        sorted.sort_by_key(|&rank| pes[rank as usize]);
        Some(Self { pes, rank, sorted })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.pes.len()
    }

    pub(crate) fn rank_of(&self, pe: Pe) -> Option<usize> {
        let at = self.sorted.binary_search_by_key(&pe, |&rank| self.pes[rank as usize]).ok()?;
        Some(self.sorted[at] as usize)
    }

    /// The member `distance` ranks above this one, wrapping round.
    pub(crate) fn above(&self, distance: usize) -> Pe {
        self.pes[(self.rank + distance) % self.len()]
    }

    /// The member `distance` ranks below this one, wrapping round.
    pub(crate) fn below(&self, distance: usize) -> Pe {
        self.above(self.len() - distance)
    }
}

/// The powers of two below `size`.
pub(crate) fn doublings(size: usize) -> impl DoubleEndedIterator<Item = usize> + Send {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}
