//! Small collectives that need nothing but the signature exchange. Each PE writes its part into a vector of zeros, the exchange
//! merges those vectors, and each PE picks its result out of the whole.

use super::{Call, CollectiveOp, Members};
use crate::Result;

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

/// Fills `target` with the blocks for this member out of the `whole` of every member's source for an all-to-all.
pub(super) fn pick_blocks(all: &Members, whole: &[u8], target: &mut [u8]) {
    let (len, block) = (target.len(), target.len() / all.len());
    for (rank, place) in target.chunks_mut(block.max(1)).enumerate() {
        place.copy_from_slice(&whole[rank * len + all.rank * block..][..block]);
    }
}

impl CollectiveOp<'_> {
    /// Makes the agreement, and returns the whole vector if that is short enough to travel with it.
    pub(super) async fn agree_or_merge(&mut self, merge: Merge<'_>) -> Result<Option<Vec<u8>>> {
        if merge.len > self.longest_with_signature() {
            return self.agree(merge.call).await.map(|()| None);
        }
        let mut whole = vec![0; merge.len];
        merge.write(&mut whole);
        self.merge_with_signature(merge.call, &mut whole).await.map(|()| Some(whole))
    }
}
