//! Broadcast: with the signature, down a tree, or by a scatter and an all-gather. The root only reads its data.

use std::ops::Range;

use super::blocks::Tree;
use super::merge::Merge;
use super::vectors::{MEDIUM, Shares, fill};
use super::{Call, CollectiveOp, Members};
use crate::base::Boxed;
use crate::{Result, pages};

/// A member's vector. A root may have either kind, and no other member has a source.
pub(super) enum Buffer<'a> {
    Source(&'a [u8]),
    Target(&'a mut [u8]),
}

impl Buffer<'_> {
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Source(data) => data,
            Self::Target(data) => data,
        }
    }

    pub(super) fn reborrow(&mut self) -> Buffer<'_> {
        match self {
            Self::Source(data) => Buffer::Source(data),
            Self::Target(data) => Buffer::Target(data),
        }
    }

    /// The bytes to send, and those to fill, of which a source has none.
    pub(super) fn split(&mut self, sent: Range<usize>, filled: Range<usize>) -> (&[u8], &mut [u8]) {
        match self {
            Self::Source(data) => (&data[sent], &mut []),
            Self::Target(data) => {
                let [source, target] = data.get_disjoint_mut([sent, filled]).expect("a PE lacks what it gets");
                (source, target)
            }
        }
    }
}

impl CollectiveOp<'_> {
    pub(super) fn broadcast_bytes<'a>(&'a mut self, call: Call, root: usize, mut data: Buffer<'a>) -> Boxed<'a, ()> {
        Box::pin(async move {
            let hierarchy = self.hierarchy;
            if let Some(whole) = self.agree_or_merge(Merge::of_root(call, &hierarchy.all, root, data.bytes())).await? {
                return if let Buffer::Target(data) = data { fill(data, &whole) } else { Ok(()) };
            }
            for (group, root) in hierarchy.levels(root) {
                self.broadcast_in(group, root, data.reborrow()).await?;
            }
            Ok(())
        })
    }

    pub(super) async fn broadcast_in(&mut self, group: &Members, root: usize, mut data: Buffer<'_>) -> Result<()> {
        let mut data = if group.rank == root { Buffer::Source(data.bytes()) } else { data.reborrow() };
        if group.len() == 1 || self.native_broadcast(group, root, &mut data).await? {
            return Ok(());
        }
        // Each subtree gets all of a short vector, and otherwise its members' shares.
        let (tree, shares) = (Tree::new(group, root), Shares::new(data.bytes(), 1, group));
        let is_whole = shares.count <= MEDIUM || group.len() == 2;
        let ranges = |rank, size| if is_whole { shares.run(0, group.len()) } else { shares.run(rank, size) };
        if let (Some(distance), Buffer::Target(data)) = (tree.parent, &mut data) {
            let parent = group.below(distance);
            for range in ranges(group.rank, tree.size) {
                self.send_and_receive((parent, &[]), (parent, &mut data[range])).await?;
            }
        }
        for (distance, size) in tree.children().into_iter().rev() {
            for range in ranges(group.rank + distance, size) {
                let child = group.above(distance);
                self.send_and_receive((child, &data.bytes()[range]), (child, &mut [])).await?;
            }
        }
        if is_whole { Ok(()) } else { self.gather_shares(group, data, 1, Some(group.pes[root])).await }
    }

    /// Gives every PE the root's bytes, whose length only the root knows.
    pub(crate) fn broadcast_unsized(&mut self, call: Call, root: usize, mut bytes: Vec<u8>) -> Boxed<'_, Vec<u8>> {
        Box::pin(async move {
            // The length, and the bytes too if they fit.
            let mut head = [0; 128];
            let inline = head.len() - 8;
            if self.hierarchy.all.rank == root {
                head[..8].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
                head[8..].iter_mut().zip(&bytes).for_each(|(head, byte)| *head = *byte);
            }
            self.merge_with_signature(call, &mut head).await?;
            let len = bytemuck::pod_read_unaligned::<u64>(&head[..8]) as usize;
            if len <= inline {
                return Ok(head[8..][..len].to_vec());
            }
            if self.hierarchy.all.rank != root {
                bytes = pages::zeroed(len);
            }
            self.broadcast_bytes(call, root, Buffer::Target(&mut bytes)).await.map(|()| bytes)
        })
    }
}
