//! The free ranges of a pool or an arena.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Best-fit allocation of offsets, with frees that coalesce. It touches no memory.
#[derive(Debug, Default)]
pub struct Ranges {
    /// Start to end. No two touch.
    by_start: BTreeMap<usize, usize>,
    /// Length and start of the same ranges.
    by_len: BTreeSet<(usize, usize)>,
}

impl Ranges {
    /// Where `len` bytes at a multiple of `align` would start in `free`, if they fit.
    pub fn fit(free: &Range<usize>, len: usize, align: usize) -> Option<usize> {
        let start = free.start.checked_next_multiple_of(align)?;
        (start.checked_add(len)? <= free.end).then_some(start)
    }

    /// All of `0..len` is free.
    pub fn new(len: usize) -> Self {
        let mut ranges = Self::default();
        ranges.insert(0..len);
        ranges
    }

    /// Takes `len` bytes, which is not zero, at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let mut candidates = self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len);
        let (start, free) = candidates.find_map(|free| Some((Self::fit(&free, len, align)?, free)))?;
        self.remove(&free);
        self.insert(free.start..start);
        self.insert(start + len..free.end);
        Some(start)
    }

    /// Frees a range, no part of which is free.
    pub fn give_back(&mut self, mut range: Range<usize>) {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(&(start..end));
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(range);
    }

    /// The free ranges, in order.
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_start.iter().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: &Range<usize>) {
        self.by_start.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The model is one flag per byte.
    #[test]
    fn random_histories_match_a_bitmap() {
        const LEN: usize = 600;
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut ranges, mut used, mut live) = (Ranges::new(LEN), [false; LEN], Vec::new());
            for _ in 0..300 {
                if live.is_empty() || random.u8(..5) < 3 {
                    let (len, align) = (random.usize(1..90), 1 << random.u8(..8));
                    let is_free = |start: usize| used.get(start..start + len).is_some_and(|run| !run.contains(&true));
                    let taken = ranges.take(len, align);
                    assert_eq!(taken.is_some(), (0..LEN).step_by(align).any(is_free), "seed {seed}");
                    if let Some(start) = taken {
                        assert!(start % align == 0 && is_free(start), "seed {seed}");
                        used[start..start + len].fill(true);
                        live.push(start..start + len);
                    }
                } else {
                    let range = live.swap_remove(random.usize(..live.len()));
                    used[range.clone()].fill(false);
                    ranges.give_back(range);
                }
                let runs = used.chunk_by(|a, b| a == b).scan(0, |end, run| {
                    *end += run.len();
                    Some((!run[0]).then_some(*end - run.len()..*end))
                });
                assert!(ranges.iter().eq(runs.flatten()), "seed {seed}: free ranges are not coalesced");
            }
        }
    }
}
