//! The writes of a queue whose keys a table did not have.

use std::ops::Range;

use crate::messaging::{Drain, QUEUED};

/// A bit for each place in the queue.
#[derive(Default)]
pub(super) struct Misses(u128);

const _: () = assert!(QUEUED <= u128::BITS as usize);

impl Misses {
    #[inline(always)]
    pub(super) fn add(&mut self, at: usize) {
        self.0 |= 1 << at;
    }

    pub(super) fn len(&self) -> usize {
        self.0.count_ones() as usize
    }

    /// How many hits come before each miss, since the last.
    #[inline(always)]
    fn skips(&self) -> impl Iterator<Item = usize> + use<> {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let skipped = left.trailing_zeros();
            left = left.checked_shr(skipped)? >> 1;
            Some(skipped as usize)
        })
    }

    /// The places of the others, among `len` writes.
    #[inline(always)]
    pub(super) fn gaps(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let (mut skips, mut next) = (self.skips(), 0);
        std::iter::from_fn(move || {
            let rest = len.checked_sub(next)?;
            let gap = next..next + skips.next().unwrap_or(rest);
            next = gap.end + 1;
            Some(gap)
        })
    }

    /// Those writes, in order.
    #[inline(always)]
    pub(super) fn pick<R>(self, mut all: Drain<'_, R>) -> impl Iterator<Item = R> {
        self.skips().map_while(move |skipped| all.nth(skipped))
    }
}
