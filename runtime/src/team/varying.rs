//! The collectives whose blocks differ in length.
//!
//! The members first exchange *heads*: a short block itself, or the length of a long one. Then each long block goes straight
//! from its source to its own vector.

use std::borrow::Cow;

use super::data::Private;
use super::typed::{bytes, bytes_mut};
use super::vectors::fill;
use super::{Call, CollectiveOp, Data, Element};
use crate::codec::take;
use crate::members::doublings;
use crate::{Result, pages};

/// The last byte of the head of a long block.
const LONG: u8 = 1;

/// In a gather, copying a longer block along with the others costs more than a message of its own does.
const GATHERED: usize = 64 << 10;

/// The head of a block, which is short if it has up to `limit` bytes.
fn head<T: Element>(block: &[T], limit: usize) -> Vec<u8> {
    match bytes(block) {
        [] => Vec::new(),
        short if short.len() <= limit => [short, &[0]].concat(),
        _ => [&block.len().to_le_bytes()[..], &[LONG]].concat(),
    }
}

/// The block that `head` stands for, which is all zeros if it is long.
fn open<T: Element>(mut head: Vec<u8>) -> Result<Vec<T>> {
    if head.pop() == Some(LONG) {
        return Ok(pages::zeroed(take(&mut &head[..])?));
    }
    Ok(bytemuck::try_cast_vec(head).unwrap_or_else(|(_, head)| bytemuck::pod_collect_to_vec(&head)))
}

/// The bytes of `block` that its head has left out.
fn tail<T: Element>(block: &[T], limit: usize) -> &[u8] {
    if size_of_val(block) > limit { bytes(block) } else { &[] }
}

fn tail_mut<T: Element>(block: &mut [T], limit: usize) -> &mut [u8] {
    if size_of_val(block) > limit { bytes_mut(block) } else { &mut [] }
}

fn keep_if_long<T: Element>(block: Cow<'_, [T]>, limit: usize) -> Option<Cow<'_, [T]>> {
    Some(block).filter(|block| size_of_val(&block[..]) > limit)
}

/// Opens every member's head, and puts this one's block in its place at `rank`, if that is `long`.
fn open_all<T: Element>(heads: Vec<Vec<u8>>, rank: usize, long: Option<Cow<'_, [T]>>) -> Result<Vec<Vec<T>>> {
    let mut blocks = heads.into_iter().map(open).collect::<Result<Vec<Vec<T>>>>()?;
    match long {
        Some(Cow::Owned(own)) => blocks[rank] = own,
        Some(Cow::Borrowed(own)) => fill(bytes_mut(&mut blocks[rank]), bytes(own))?,
        None => {}
    }
    Ok(blocks)
}

/// Once the PEs have agreed.
impl CollectiveOp<'_> {
    pub(super) async fn gather_slices<T: Element>(
        &mut self,
        root: usize,
        mine: Cow<'_, [T]>,
    ) -> Result<Option<Vec<Vec<T>>>> {
        // In a job that routes, a root should not be connected to every member.
        let (all, is_routed) = (&*self.hierarchy.all, self.rt.routes.is_some() && self.hierarchy.has_two());
        let limit = if is_routed { usize::MAX } else { GATHERED };
        let (head, long) = (head(&mine, limit), keep_if_long(mine, limit));
        let Some(heads) = self.gather_on_team(root, head).await? else {
            return self.swap_tails((root, long.as_deref().map_or(&[], bytes)), (root, &mut [])).await.map(|()| None);
        };
        let mut blocks = open_all(heads, root, long)?;
        for rank in (0..all.len()).filter(|&rank| rank != root) {
            self.swap_tails((rank, &[]), (rank, tail_mut(&mut blocks[rank], limit))).await?;
        }
        Ok(Some(blocks))
    }

    /// Long blocks take the hops of Bruck's algorithm. Where PEs share hosts, all blocks go through the leaders instead, so that each
    /// reaches a host only once.
    pub(super) async fn all_gather_slices<T: Element>(&mut self, mine: Cow<'_, [T]>) -> Result<Vec<Vec<T>>> {
        let (all, size) = (&*self.hierarchy.all, self.hierarchy.all.len());
        let limit = match self.hierarchy.spans_hosts() {
            true if self.hierarchy.has_two() => usize::MAX,
            // Long blocks move one after another, and each waits for the network.
            true => GATHERED * size.div_ceil(8),
            false => GATHERED,
        };
        let (head, long) = (head(&mine, limit), keep_if_long(mine, limit));
        let mut blocks = open_all(self.all_gather_on_team(head).await?, all.rank, long)?;
        for distance in doublings(size) {
            let (to, from) = ((all.rank + size - distance) % size, (all.rank + distance) % size);
            for step in 0..distance.min(size - distance) {
                let pair = blocks.get_disjoint_mut([all.rank, from].map(|first| (first + step) % size));
                let [source, target] = pair.expect("a PE lacks what it gets");
                self.swap_tails((to, tail(source, limit)), (from, tail_mut(target, limit))).await?;
            }
        }
        Ok(blocks)
    }

    /// Sends `source` to one rank while it fills `target` from another. Usually both are empty.
    #[inline]
    async fn swap_tails(&mut self, (to, source): (usize, &[u8]), (from, target): (usize, &mut [u8])) -> Result<()> {
        if source.is_empty() && target.is_empty() {
            return Ok(());
        }
        let pes = &self.hierarchy.all.pes;
        self.send_and_receive((pes[to], source), (pes[from], target)).await
    }
}

impl CollectiveOp<'_> {
    pub(super) async fn gather_varying<D: Data>(
        &mut self,
        root: usize,
        data: D,
    ) -> Result<Option<Vec<Vec<D::Element>>>> {
        let mine = data.elements(Private)?;
        self.agree(Call::new("gather_varying").of_elements::<D::Element>().root(root)).await?;
        self.gather_slices(root, mine).await
    }

    pub(super) async fn all_gather_varying<D: Data>(&mut self, data: D) -> Result<Vec<Vec<D::Element>>> {
        let mine = data.elements(Private)?;
        self.agree(Call::new("all_gather_varying").of_elements::<D::Element>()).await?;
        self.all_gather_slices(mine).await
    }

    pub(crate) async fn all_to_all_varying<T: Element>(&mut self, mut blocks: Vec<Vec<T>>) -> Result<Vec<Vec<T>>> {
        let me = self.hierarchy.all.rank;
        let kept = blocks.get_mut(me).map(std::mem::take).unwrap_or_default();
        let sent = Vec::from_iter(blocks.iter().map(Vec::as_slice));
        let mut received = open_all::<T>(self.swap_heads(&sent).await?, me, None)?;
        self.swap_all_tails(&sent, &mut received).await?;
        received[me] = kept;
        Ok(received)
    }

    /// An all-to-all into one vector, which `make` gives for its length. Returns that, and how much came from each PE. This PE's
    /// block for itself must be empty.
    pub(crate) async fn all_to_all_joined<T: Element>(
        &mut self,
        blocks: &[&[T]],
        make: fn(usize) -> Vec<T>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let heads = self.swap_heads(blocks).await?;
        let len_of = |head: &Vec<u8>| match head.split_last() {
            Some((&LONG, mut len)) => take(&mut len),
            _ => Ok(head.len().saturating_sub(1) / size_of::<T>().max(1)),
        };
        let lens = heads.iter().map(len_of).collect::<Result<Vec<usize>, _>>()?;
        let mut joined = make(lens.iter().sum());
        let mut rest = &mut joined[..];
        let mut places = Vec::from_iter(lens.iter().filter_map(|&len| rest.split_off_mut(..len)));
        for (head, place) in heads.iter().zip(&mut places) {
            if let Some((0, short)) = head.split_last() {
                fill(bytes_mut(place), short)?;
            }
        }
        self.swap_all_tails(blocks, &mut places).await?;
        Ok((joined, lens))
    }

    async fn swap_heads<T: Element>(&mut self, blocks: &[&[T]]) -> Result<Vec<Vec<u8>>> {
        let call = Call::new("all_to_all_varying").of_elements::<T>().with(&["blocks"], [blocks.len() as i64]);
        if blocks.len() != self.hierarchy.all.len() {
            return self.refuse(call, "give one block for each").await;
        }
        self.agree(call).await?;
        let heads = Vec::from_iter(blocks.iter().map(|block| head(block, self.short_block())));
        self.all_to_all_on_team(heads.iter().map(Vec::as_slice).collect()).await
    }

    /// Only the PEs that have a long block for each other talk directly.
    async fn swap_all_tails<T: Element>(&mut self, blocks: &[&[T]], places: &mut [impl AsMut<[T]>]) -> Result<()> {
        let (me, size, limit) = (self.hierarchy.all.rank, blocks.len(), self.short_block());
        for distance in 1..size {
            let (to, from) = ((me + distance) % size, (me + size - distance) % size);
            self.swap_tails((to, tail(blocks[to], limit)), (from, tail_mut(places[from].as_mut(), limit))).await?;
        }
        Ok(())
    }
}
