//! Which ranges of this PE's arena are taken.

use std::collections::BTreeMap;

use lamellae_core::Result;
use parking_lot::Mutex;

use crate::arena::{Backing, HUGE, LARGE};

/// Ranges start and end on this boundary, which is a whole number of pages on every supported kernel.
const GRAIN: usize = 64 << 10;

pub(crate) struct Space {
    pub(crate) backing: Backing,
    len: usize,
    /// The start and end of each range in use. There are few: a runtime takes large segments and divides them itself.
    taken: Mutex<BTreeMap<usize, usize>>,
}

impl Space {
    pub(crate) fn new(backing: Backing, len: usize) -> Self {
        Self { backing, len, taken: Mutex::default() }
    }

    /// Takes the first free range of `len` bytes, reserves pages for the first `reserved` of them, and returns its start.
    pub(crate) fn take(&self, len: usize, reserved: usize) -> Result<usize> {
        let padded = len.max(1).checked_next_multiple_of(GRAIN).unwrap_or(usize::MAX);
        let mut taken = self.taken.lock();
        let gaps = || [0].iter().chain(taken.values()).zip(taken.keys().chain([&self.len]));
        let fit = |align: usize| {
            let starts = gaps().map(|(start, &end)| (start.next_multiple_of(align), end));
            starts.filter(|&(start, end)| end.saturating_sub(start) >= padded).map(|(start, _)| start).min()
        };
        let first = fit(if reserved >= LARGE { HUGE } else { GRAIN }).or_else(|| fit(GRAIN));
        let start = first.ok_or_else(|| self.backing.exhausted(len, false))?;
        self.backing.reserve(start, reserved)?;
        taken.insert(start, start + padded);
        Ok(start)
    }

    /// Frees the range that begins at `start`, and its pages.
    pub(crate) fn give_back(&self, start: usize) {
        let mut taken = self.taken.lock();
        if let Some(end) = taken.remove(&start) {
            self.backing.discard(start, end - start);
        }
    }
}
