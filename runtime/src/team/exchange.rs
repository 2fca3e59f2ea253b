//! The collectives that give each PE blocks of others', into memory that the caller has chosen.
//!
//! Short blocks are bundled, so that a PE sends few messages. Long ones go straight from their source to their target.

use lamellae_core::backend::copy;

use super::broadcast::Buffer;
use super::data::Private;
use super::merge::{Merge, pick_blocks};
use super::typed::{bytes, bytes_mut, in_place};
use super::vectors::{MEDIUM, Shares, fill};
use super::{Call, CollectiveOp, Data, DataMut, Element};
use crate::base::Boxed;
use crate::{Error, Max, Result, pages};

fn join_into(mut target: &mut [u8], blocks: Vec<Vec<u8>>) {
    for block in blocks {
        target.split_off_mut(..block.len()).into_iter().for_each(|place| copy(place, &block));
    }
}

/// The outcome on one PE of a check of its target's length.
fn has_length(target: usize, wanted: usize) -> Result<()> {
    let cause = || Error::InvalidArgument(format!("the target has {target} elements, and must have {wanted}"));
    if target == wanted { Ok(()) } else { Err(cause()) }
}

/// On bytes, once the PEs have agreed.
impl CollectiveOp<'_> {
    fn gather_bytes<'a>(&'a mut self, root: usize, mine: &'a [u8], target: &'a mut [u8]) -> Boxed<'a, ()> {
        Box::pin(async move {
            let all = &*self.hierarchy.all;
            if mine.len() <= MEDIUM {
                return self
                    .gather_on_team(root, mine.to_vec())
                    .await
                    .map(|all| join_into(target, all.unwrap_or_default()));
            }
            if all.rank != root {
                return self.send_and_receive((all.pes[root], mine), (all.pes[root], &mut [])).await;
            }
            for (rank, block) in target.chunks_mut(mine.len()).enumerate() {
                match rank == root {
                    true => fill(block, mine)?,
                    false => self.send_and_receive((all.pes[rank], &[]), (all.pes[rank], block)).await?,
                }
            }
            Ok(())
        })
    }

    /// `shares` are those of the root's `source`.
    fn scatter_bytes<'a>(
        &'a mut self,
        root: usize,
        source: &'a [u8],
        shares: Shares,
        target: &'a mut [u8],
    ) -> Boxed<'a, ()> {
        Box::pin(async move {
            let all = &*self.hierarchy.all;
            if shares.of(0).len() <= MEDIUM {
                let blocks = (0..all.len()).map(|rank| source.get(shares.of(rank)).unwrap_or_default()).collect();
                return fill(target, &self.scatter_on_team(root, blocks).await?);
            }
            if all.rank != root {
                return self.send_and_receive((all.pes[root], &[]), (all.pes[root], target)).await;
            }
            for rank in (0..all.len()).filter(|&rank| rank != root) {
                self.send_and_receive((all.pes[rank], &source[shares.of(rank)]), (all.pes[rank], &mut [])).await?;
            }
            fill(target, &source[shares.of(root)])
        })
    }

    /// This one makes the agreement itself.
    fn all_gather_bytes<'a>(&'a mut self, call: Call, mine: &'a [u8], target: &'a mut [u8]) -> Boxed<'a, ()> {
        Box::pin(async move {
            let all = &*self.hierarchy.all;
            if target.len() <= self.longest_gathered_with_signature() {
                return self.merge_into(Merge::of_all(call, all, mine), target).await;
            }
            self.agree(call).await?;
            if self.native_all_gather(mine, target).await? {
                return Ok(());
            }
            if self.hierarchy.has_two() {
                return self.all_gather_on_team(mine.to_vec()).await.map(|all| join_into(target, all));
            }
            fill(&mut target[all.rank * mine.len()..][..mine.len()], mine)?;
            self.gather_shares(all, Buffer::Target(target), mine.len(), None).await
        })
    }

    /// This one makes the agreement itself.
    fn all_to_all_bytes<'a>(&'a mut self, call: Call, source: &'a [u8], target: &'a mut [u8]) -> Boxed<'a, ()> {
        Box::pin(async move {
            let all = &*self.hierarchy.all;
            let (len, size) = (source.len() / all.len(), all.len());
            if let Some(whole) = self.agree_or_merge(Merge::of_all(call, all, source)).await? {
                pick_blocks(all, &whole, target);
                return Ok(());
            }
            if self.native_all_to_all(source, target).await? {
                return Ok(());
            }
            let block = |rank: usize| rank % size * len..(rank % size + 1) * len;
            if len <= self.short_block() {
                let blocks = (0..size).map(|rank| &source[block(rank)]).collect();
                return self.all_to_all_on_team(blocks).await.map(|all| join_into(target, all));
            }
            for distance in 1..size {
                let (sent, received) =
                    (&source[block(all.rank + distance)], &mut target[block(all.rank + size - distance)]);
                self.send_and_receive((all.above(distance), sent), (all.below(distance), received)).await?;
            }
            fill(&mut target[block(all.rank)], &source[block(all.rank)])
        })
    }
}

impl CollectiveOp<'_> {
    pub(super) async fn gather<D: Data>(&mut self, root: usize, data: D) -> Result<Option<Vec<D::Element>>> {
        let (mine, all) = (data.elements(Private)?, &*self.hierarchy.all);
        let merge = Merge::of_all(Call::new("gather").on(&mine).root(root), all, bytes(&mine));
        if let Some(whole) = self.agree_or_merge(merge).await? {
            return Ok((all.rank == root).then(|| bytemuck::pod_collect_to_vec(&whole)));
        }
        let mut joined = pages::zeroed(if all.rank == root { mine.len() * all.len() } else { 0 });
        self.gather_bytes(root, bytes(&mine), bytes_mut(&mut joined)).await?;
        Ok((all.rank == root).then_some(joined))
    }

    pub(super) async fn gather_into<S, D>(&mut self, root: usize, source: S, mut target: D) -> Result<D>
    where
        S: Data,
        D: DataMut<Element = S::Element>,
    {
        let (mine, all) = (source.elements(Private)?, &*self.hierarchy.all);
        let call = Call::new("gather_into").on(&mine).root(root);
        if all.rank != root {
            self.settle(call, "`gather_into`", Ok(())).await?;
            return self.gather_bytes(root, bytes(&mine), &mut []).await.map(|()| target);
        }
        in_place!(target, |slice| {
            self.settle(call, "`gather_into`", has_length(slice.len(), mine.len() * all.len())).await?;
            self.gather_bytes(root, bytes(&mine), bytes_mut(slice)).await?
        });
        Ok(target)
    }

    /// Tells every PE how the root's `source` is shared.
    async fn agree_on_shares<T: Element>(&mut self, call: Call, root: usize, source: &[T]) -> Result<Shares> {
        let (all, call) = (&*self.hierarchy.all, call.of_elements::<T>().root(root));
        let mut count = [if all.rank == root { source.len() } else { 0 }];
        self.all_reduce_slice(call, None, &mut count, &Max).await?;
        Ok(Shares { count: count[0], element: size_of::<T>(), members: all.len() })
    }

    pub(super) async fn scatter<D: Data>(&mut self, root: usize, data: D) -> Result<Vec<D::Element>> {
        let source = data.elements(Private)?;
        let shares = self.agree_on_shares(Call::new("scatter"), root, &source).await?;
        let mut mine = pages::zeroed(shares.of(self.hierarchy.all.rank).len() / shares.element);
        self.scatter_bytes(root, bytes(&source), shares, bytes_mut(&mut mine)).await.map(|()| mine)
    }

    pub(super) async fn scatter_into<S, D>(&mut self, root: usize, source: S, mut target: D) -> Result<D>
    where
        S: Data,
        D: DataMut<Element = S::Element>,
    {
        let (source, call) = (source.elements(Private)?, Call::new("scatter_into"));
        let shares = self.agree_on_shares(call, root, &source).await?;
        in_place!(target, |slice| {
            let wanted = shares.of(self.hierarchy.all.rank).len() / shares.element;
            self.settle(call, "`scatter_into`", has_length(slice.len(), wanted)).await?;
            self.scatter_bytes(root, bytes(&source), shares, bytes_mut(slice)).await?
        });
        Ok(target)
    }

    pub(crate) async fn all_gather_slice<T: Element>(&mut self, call: Call, mine: &[T]) -> Result<Vec<T>> {
        let mut joined = pages::zeroed(mine.len().saturating_mul(self.hierarchy.all.len()));
        self.all_gather_bytes(call, bytes(mine), bytes_mut(&mut joined)).await.map(|()| joined)
    }

    pub(super) async fn all_gather<D: Data>(&mut self, data: D) -> Result<Vec<D::Element>> {
        let mine = data.elements(Private)?;
        self.all_gather_slice(Call::new("all_gather").on(&mine), &mine).await
    }

    pub(super) async fn all_gather_into<S, D>(&mut self, source: S, mut target: D) -> Result<D>
    where
        S: Data,
        D: DataMut<Element = S::Element>,
    {
        let mine = source.elements(Private)?;
        in_place!(target, |slice| {
            let call = Call::new("all_gather_into").into_target(&mine, slice);
            if slice.len() != mine.len().saturating_mul(self.hierarchy.all.len()) {
                return self.refuse(call, "the target must be as long as all of their sources").await;
            }
            self.all_gather_bytes(call, bytes(&mine), bytes_mut(slice)).await?
        });
        Ok(target)
    }

    async fn all_to_all_slice<T: Element>(&mut self, call: Call, source: &[T], target: &mut [T]) -> Result<()> {
        if !source.len().is_multiple_of(self.hierarchy.all.len()) {
            return self
                .refuse(call, "the length must be a multiple of their number; or use `all_to_all_varying`")
                .await;
        }
        if source.len() != target.len() {
            return self.refuse(call, "its source and target must be equally long").await;
        }
        self.all_to_all_bytes(call, bytes(source), bytes_mut(target)).await
    }

    pub(super) async fn all_to_all<D: Data>(&mut self, data: D) -> Result<Vec<D::Element>> {
        let source = data.elements(Private)?;
        let mut joined = pages::zeroed(source.len());
        self.all_to_all_slice(Call::new("all_to_all").on(&source), &source, &mut joined).await.map(|()| joined)
    }

    pub(super) async fn all_to_all_into<S, D>(&mut self, source: S, mut target: D) -> Result<D>
    where
        S: Data,
        D: DataMut<Element = S::Element>,
    {
        let source = source.elements(Private)?;
        in_place!(target, |slice| {
            self.all_to_all_slice(Call::new("all_to_all_into").into_target(&source, slice), &source, slice).await?
        });
        Ok(target)
    }
}
