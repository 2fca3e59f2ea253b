//! Small collectives that need nothing but the signature exchange. Each PE writes its part into a vector of zeros, the exchange
//! merges those vectors, and each PE picks its result out of the whole.

use std::ops::Range;

use lamellae_core::backend::copy;

use super::{Call, CollectiveOp, Members};
use crate::Result;
use crate::base::Boxed;

/// One PE's part in such a collective.
#[derive(Clone, Copy)]
pub(super) struct Merge<'a> {
    pub(super) call: Call,
    /// The length of the whole vector, and where `mine` starts in it.
    pub(super) len: usize,
    at: usize,
    mine: &'a [u8],
}

impl<'a> Merge<'a> {
    /// The whole is the root's `data`.
    #[inline]
    pub(super) fn of_root(call: Call, all: &Members, root: usize, data: &'a [u8]) -> Self {
        Self { call, len: data.len(), at: 0, mine: if all.rank == root { data } else { &[] } }
    }

    /// The whole is every member's block, in rank order.
    #[inline]
    pub(super) fn of_all(call: Call, all: &Members, mine: &'a [u8]) -> Self {
        Self { call, len: mine.len().saturating_mul(all.len()), at: mine.len().saturating_mul(all.rank), mine }
    }

    #[inline]
    pub(super) fn write(&self, zeros: &mut [u8]) {
        zeros[self.at..][..self.mine.len()].copy_from_slice(self.mine);
    }
}

/// Merges data of which only one side is not zero.
pub(super) fn or(mine: &mut [u8], other: &[u8]) {
    mine.iter_mut().zip(other).for_each(|(mine, other)| *mine |= other);
}

/// A vector that counts as zeros outside one span, whatever its memory holds there. So parts that lie side by side are merged
/// by one copy each.
pub(super) struct Partial<'a> {
    bytes: &'a mut [u8],
    span: Range<usize>,
}

impl<'a> Partial<'a> {
    #[inline]
    pub(super) fn whole(bytes: &'a mut [u8]) -> Self {
        Self { span: 0..bytes.len(), bytes }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.span = 0..0;
    }

    /// Writes the zeros, and gives all of the vector.
    #[inline]
    pub(super) fn complete(&mut self) -> &mut [u8] {
        if self.span.len() < self.len() {
            self.widen(0..self.len());
        }
        self.bytes
    }

    fn widen(&mut self, to: Range<usize>) {
        let wider = to.start.min(self.span.start)..to.end.max(self.span.end);
        self.bytes[wider.start..self.span.start].fill(0);
        self.bytes[self.span.end..wider.end].fill(0);
        self.span = wider;
    }

    /// Merges a vector that is zeros but for `part`, which starts at `start`.
    pub(super) fn merge(&mut self, start: usize, part: &[u8]) {
        let place = start..start + part.len();
        if part.is_empty() {
            return;
        }
        if self.span.is_empty() {
            self.span = start..start;
        }
        if place.start < self.span.end && self.span.start < place.end {
            self.widen(place.clone());
            return or(&mut self.bytes[place], part);
        }
        let near_end = if place.start < self.span.start { place.end } else { place.start };
        self.widen(near_end..near_end);
        self.span = place.start.min(self.span.start)..place.end.max(self.span.end);
        copy(&mut self.bytes[place], part);
    }

    /// The vector without most of the zeros at its ends, and where that starts.
    pub(super) fn trimmed(&self) -> (usize, &[u8]) {
        const BLANK: [u8; 64] = [0; 64];
        let blank = |chunk: &[u8]| (*chunk == BLANK[..chunk.len()]).then_some(chunk.len());
        let data = &self.bytes[self.span.clone()];
        let before = data.chunks(BLANK.len()).map_while(blank).sum();
        let after: usize = data[before..].rchunks(BLANK.len()).map_while(blank).sum();
        (self.span.start + before, &data[before..data.len() - after])
    }
}

/// Fills `target` with the blocks for this member out of the `whole` of every member's source for an all-to-all.
pub(super) fn pick_blocks(all: &Members, whole: &[u8], target: &mut [u8]) {
    let (len, block) = (target.len(), target.len() / all.len());
    for (rank, place) in target.chunks_mut(block.max(1)).enumerate() {
        copy(place, &whole[rank * len + all.rank * block..][..block]);
    }
}

impl CollectiveOp<'_> {
    /// Makes the agreement, and returns the whole vector if that is short enough to travel with it.
    pub(super) async fn agree_or_merge(&mut self, merge: Merge<'_>) -> Result<Option<Vec<u8>>> {
        if merge.len > self.longest_with_signature() {
            return self.agree(merge.call).await.map(|()| None);
        }
        let mut whole = vec![0; merge.len];
        self.merge_into(merge, &mut whole).await.map(|()| Some(whole))
    }

    /// Makes the agreement, and fills `whole`, whatever it held.
    pub(super) fn merge_into<'a>(&'a mut self, merge: Merge<'_>, whole: &'a mut [u8]) -> Boxed<'a, ()> {
        let mut whole = Partial { bytes: whole, span: 0..0 };
        whole.merge(merge.at, merge.mine);
        self.exchange_signature(merge.call, whole, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_in_any_order_merge_as_if_into_zeros() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut stale, mut expected) = ([0xff; 200], [0; 200]);
            let mut partial = Partial { bytes: &mut stale, span: 0..0 };
            for _ in 0..random.usize(..5) {
                let start = 10 * random.usize(..=20);
                let len = (10 * random.usize(..10)).min(200 - start);
                let bits = random.u8(..2) * 0x7f;
                let part = Vec::from_iter((0..len).map(|_| random.u8(..) & bits));
                partial.merge(start, &part);
                or(&mut expected[start..], &part);

                let ((start, sent), mut received) = (partial.trimmed(), [0; 200]);
                or(&mut received[start..], sent);
                assert_eq!(received, expected);
            }
            assert_eq!(partial.complete(), expected);
        }
    }
}
