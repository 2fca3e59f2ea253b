//! Algorithms that move one block of bytes per PE, of any lengths. Each takes a logarithmic number of rounds, and sends
//! no byte to a PE twice, but for the all-to-all.

use super::{CollectiveOp, Members};
use crate::Result;
use crate::members::doublings;

/// An all-to-all of blocks up to this long is limited by latency, not by bandwidth.
pub(super) const SMALL_BLOCK: usize = 256;

/// A PE's place in a binomial tree over `group` whose root is `root`. Distances are counted upward from this PE.
pub(super) struct Tree {
    /// How far below this PE its parent is.
    pub(super) parent: Option<usize>,
    /// How many PEs are in its subtree: itself and those just above it.
    pub(super) size: usize,
}

impl Tree {
    pub(super) fn new(group: &Members, root: usize) -> Self {
        let place = (group.rank + group.len() - root) % group.len();
        let parent = (place > 0).then(|| 1 << place.trailing_zeros());
        Self { parent, size: parent.unwrap_or(usize::MAX).min(group.len() - place) }
    }

    /// The distance to each child and the size of its subtree, nearest first.
    pub(super) fn children(&self) -> Vec<(usize, usize)> {
        doublings(self.size).map(|distance| (distance, distance.min(self.size - distance))).collect()
    }
}

impl CollectiveOp<'_> {
    /// Gives every member the root's bytes.
    pub(super) async fn broadcast_block(
        &mut self,
        group: &Members,
        root: usize,
        mut bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let tree = Tree::new(group, root);
        if let Some(distance) = tree.parent {
            let mut message = self.receive(group.below(distance)).await?;
            bytes = message.read(message.len())?;
        }
        for (distance, _) in tree.children().into_iter().rev() {
            self.send(group.above(distance), &[&bytes]).await?;
        }
        Ok(bytes)
    }

    /// Gives the root every member's block, in rank order.
    pub(super) async fn gather_blocks(
        &mut self,
        group: &Members,
        root: usize,
        mine: Vec<u8>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let (tree, mut blocks) = (Tree::new(group, root), vec![mine]);
        for (distance, size) in tree.children() {
            blocks.extend(self.receive_blocks(group.above(distance), size).await?);
        }
        let Some(distance) = tree.parent else {
            blocks.rotate_right(root);
            return Ok(Some(blocks));
        };
        self.send_blocks(group.below(distance), &blocks).await.map(|()| None)
    }

    /// Gives each member its block of the root's, which are in rank order. Other members' `blocks` are ignored.
    pub(super) async fn scatter_blocks(
        &mut self,
        group: &Members,
        root: usize,
        mut blocks: Vec<&[u8]>,
    ) -> Result<Vec<u8>> {
        let (tree, mut received) = (Tree::new(group, root), Vec::new());
        match tree.parent {
            Some(distance) => received = self.receive_blocks(group.below(distance), tree.size).await?,
            None => blocks.rotate_left(root),
        }
        let blocks = if tree.parent.is_some() { received.iter().map(Vec::as_slice).collect() } else { blocks };
        for (distance, size) in tree.children().into_iter().rev() {
            self.send_blocks(group.above(distance), &blocks[distance..distance + size]).await?;
        }
        Ok(blocks[0].to_vec())
    }

    /// Gives every member every block, in rank order, by Bruck's algorithm.
    pub(super) async fn all_gather_blocks(&mut self, group: &Members, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let mut blocks = vec![mine];
        for distance in doublings(group.len()) {
            let count = distance.min(group.len() - distance);
            self.send_blocks(group.below(distance), &blocks[..count]).await?;
            blocks.extend(self.receive_blocks(group.above(distance), count).await?);
        }
        blocks.rotate_right(group.rank);
        Ok(blocks)
    }

    /// Sends block `i` to member `i`, and returns the block from each, by Bruck's algorithm: a block hops once for each bit
    /// of its distance. It is for short blocks.
    pub(super) async fn all_to_all_blocks(&mut self, group: &Members, mut blocks: Vec<&[u8]>) -> Result<Vec<Vec<u8>>> {
        // From here on, the block at an index has that far to go, or has come that far.
        blocks.rotate_left(group.rank);
        let mut held: Vec<_> = blocks.iter().map(|block| block.to_vec()).collect();
        for hop in doublings(group.len()) {
            let movers: Vec<_> = (0..group.len()).filter(|distance| distance & hop != 0).collect();
            let leaving: Vec<_> = movers.iter().map(|&distance| std::mem::take(&mut held[distance])).collect();
            self.send_blocks(group.above(hop), &leaving).await?;
            let arrived = self.receive_blocks(group.below(hop), movers.len()).await?;
            movers.iter().zip(arrived).for_each(|(&distance, block)| held[distance] = block);
        }
        held.reverse();
        held.rotate_right((group.rank + 1) % group.len());
        Ok(held)
    }
}
