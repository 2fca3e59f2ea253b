//! Each collective on typed data: its signature, and the algorithm that serves it.

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
use lamellae_core::AllReduce;

use super::data::Private;
use super::ops::fold;
use super::signature::{SMALL, or};
use super::vectors::Shares;
use super::{Call, CollectiveOp, Data, DataMut, Element, Op};
use crate::base::{Progress, Service};
use crate::{Error, Max, Result};

/// Runs `$body` on the elements of `$data` as the mutable slice `$slice`, through a copy if they cannot be lent.
macro_rules! in_place {
    ($data:ident, |$slice:ident| $body:expr) => {{
        let mut copy = Vec::new();
        let $slice = match $data.lend(Private) {
            Some(slice) => slice,
            None => {
                copy = $data.elements(Private)?.into_owned();
                &mut copy[..]
            }
        };
        let result = $body;
        $data.store(&copy, Private)?;
        result
    }};
}

/// The bytes of elements, even of zero-sized ones, which the signature's check refuses later.
#[inline]
pub(crate) fn bytes<T: Element>(elements: &[T]) -> &[u8] {
    if size_of::<T>() == 0 { &[] } else { cast_slice(elements) }
}

#[inline]
pub(super) fn bytes_mut<T: Element>(elements: &mut [T]) -> &mut [u8] {
    if size_of::<T>() == 0 { &mut [] } else { cast_slice_mut(elements) }
}

fn typed<T: Element>(blocks: Vec<Vec<u8>>) -> Vec<Vec<T>> {
    blocks.iter().map(|block| pod_collect_to_vec(block)).collect()
}

fn joined<T: Element>(blocks: Vec<Vec<u8>>) -> Vec<T> {
    let mut all = bytemuck::zeroed_vec(blocks.iter().map(Vec::len).sum::<usize>() / size_of::<T>());
    let mut rest = bytes_mut(&mut all);
    for block in blocks {
        rest.split_off_mut(..block.len()).into_iter().for_each(|place| place.copy_from_slice(&block));
    }
    all
}

#[inline(always)]
pub(super) fn barrier_call() -> Call {
    Call::new("barrier")
}

#[inline(always)]
pub(super) fn sync_call() -> Call {
    Call::new("sync")
}

#[inline(always)]
pub(super) fn all_reduce_call<T: Element, O: Op<T>>(data: &[T]) -> Call {
    Call::new("all_reduce").on(data).by::<O>()
}

impl CollectiveOp<'_> {
    #[inline]
    pub(super) async fn barrier(&mut self) -> Result<()> {
        if !self.rt.is_quiet() {
            Box::pin(self.rt.quiet_all_async()).await?;
        }
        self.agree(barrier_call()).await
    }

    #[inline]
    pub(super) fn sync(&mut self) -> impl Future<Output = Result<()>> {
        self.rt.gpu.flush();
        self.agree(sync_call())
    }

    pub(super) async fn broadcast<D: DataMut>(&mut self, root: usize, mut data: D) -> Result<D> {
        if self.hierarchy.all.rank == root && data.lend(Private).is_none() {
            // Storing the copy back could undo a put from a PE that has already finished.
            let mut copy = data.elements(Private)?.into_owned();
            return self.broadcast_slice(root, &mut copy).await.map(|()| data);
        }
        in_place!(data, |slice| self.broadcast_slice(root, slice).await?);
        Ok(data)
    }

    async fn broadcast_slice<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.broadcast_bytes(Call::new("broadcast").on(data).root(root), root, bytes_mut(data)).await
    }

    #[inline]
    pub(crate) async fn all_reduce_slice<T: Element, O: Op<T>>(
        &mut self,
        call: Call,
        input: Option<&[T]>,
        data: &mut [T],
        op: &O,
    ) -> Result<()> {
        let combine = |left: &mut [u8], right: &[u8]| fold(op, left, right);
        let mut reduction = AllReduce::new(0, bytes_mut(data), size_of::<T>(), &combine);
        reduction.input = input.map(bytes);
        self.all_reduce_bytes(call, reduction).await
    }

    #[inline]
    pub(super) async fn all_reduce<D: DataMut, O: Op<D::Element>>(&mut self, mut data: D, op: O) -> Result<D> {
        in_place!(data, |slice| self.all_reduce_slice(all_reduce_call::<_, O>(slice), None, slice, &op).await?);
        Ok(data)
    }

    pub(super) async fn all_reduce_into<S, D, O>(&mut self, source: S, mut target: D, op: O) -> Result<D>
    where
        S: Data,
        D: DataMut<Element = S::Element>,
        O: Op<S::Element>,
    {
        let source = source.elements(Private)?;
        in_place!(target, |slice| {
            let lengths = [source.len() as i64, slice.len() as i64];
            let call =
                Call::new("all_reduce_into").of_elements::<S::Element>().with(&["length", "target length"], lengths);
            if source.len() != slice.len() {
                return self.refuse(call.by::<O>(), "its source and target must be equally long").await;
            }
            self.all_reduce_slice(call.by::<O>(), Some(&source), slice, &op).await?
        });
        Ok(target)
    }

    pub(super) async fn reduce<D: DataMut, O: Op<D::Element>>(
        &mut self,
        root: usize,
        mut data: D,
        op: O,
    ) -> Result<Option<D>> {
        let call = |slice: &[D::Element]| Call::new("reduce").on(slice).by::<O>().root(root);
        if self.hierarchy.all.rank == root {
            in_place!(data, |slice| self.all_reduce_slice(call(slice), None, slice, &op).await?);
            return Ok(Some(data));
        }
        let mut copy = data.elements(Private)?.into_owned();
        self.all_reduce_slice(call(&copy), None, &mut copy, &op).await.map(|()| None)
    }

    pub(super) async fn reduce_scatter<D: Data, O: Op<D::Element>>(
        &mut self,
        data: D,
        op: O,
    ) -> Result<Vec<D::Element>> {
        let mut copy = data.elements(Private)?.into_owned();
        let (call, combine) =
            (Call::new("reduce_scatter").on(&copy).by::<O>(), |a: &mut [u8], b: &[u8]| fold(&op, a, b));
        let reduction = AllReduce::new(0, bytes_mut(&mut copy), size_of::<D::Element>(), &combine);
        let share = self.reduce_scatter_bytes(call, reduction).await?;
        Ok(pod_collect_to_vec(&bytes(&copy)[share]))
    }

    async fn scan_slice<T: Element, O: Op<T>>(&mut self, call: Call, data: &mut [T], op: &O) -> Result<()> {
        let (call, combine) = (call.on(data).by::<O>(), |left: &mut [u8], right: &[u8]| fold(op, left, right));
        self.scan_bytes(call, AllReduce::new(0, bytes_mut(data), size_of::<T>(), &combine)).await
    }

    pub(super) async fn scan<D: DataMut, O: Op<D::Element>>(&mut self, mut data: D, op: O) -> Result<D> {
        in_place!(data, |slice| self.scan_slice(Call::new("scan"), slice, &op).await?);
        Ok(data)
    }

    pub(crate) async fn exclusive_scan<D: DataMut, O: Op<D::Element>>(
        &mut self,
        mut data: D,
        op: O,
    ) -> Result<Option<D>> {
        let has_result = in_place!(data, |slice| {
            self.scan_slice(Call::new("exclusive_scan"), slice, &op).await?;
            self.shift_up(&self.hierarchy.all, bytes_mut(slice)).await?
        });
        Ok(has_result.then_some(data))
    }

    /// Fails on every PE, because of arguments that are part of the signature.
    pub(crate) async fn refuse<T>(&mut self, call: Call, reason: &str) -> Result<T> {
        self.agree(call).await?;
        Err(Error::InvalidArgument(format!("cannot do {call} on {} PEs: {reason}", self.hierarchy.all.len())))
    }

    pub(super) async fn gather<D: Data>(&mut self, root: usize, data: D) -> Result<Option<Vec<D::Element>>> {
        let mine = data.elements(Private)?;
        self.agree(Call::new("gather").on(&mine).root(root)).await?;
        Ok(self.gather_on_team(root, bytes(&mine).to_vec()).await?.map(joined))
    }

    pub(super) async fn gather_varying<D: Data>(
        &mut self,
        root: usize,
        data: D,
    ) -> Result<Option<Vec<Vec<D::Element>>>> {
        let mine = data.elements(Private)?;
        self.agree(Call::new("gather_varying").of_elements::<D::Element>().root(root)).await?;
        Ok(self.gather_on_team(root, bytes(&mine).to_vec()).await?.map(typed))
    }

    pub(crate) async fn all_gather_slice<T: Element>(&mut self, call: Call, mine: &[T]) -> Result<Vec<T>> {
        let all = &*self.hierarchy.all;
        if size_of_val(mine).saturating_mul(all.len()) > SMALL || size_of::<T>() == 0 {
            self.agree(call).await?;
            if let Some(all) = self.native_all_gather(mine).await? {
                return Ok(all);
            }
            return self.all_gather_on_team(bytes(mine).to_vec()).await.map(joined);
        }
        let mut merged = bytemuck::zeroed_vec(mine.len() * all.len());
        merged[all.rank * mine.len()..][..mine.len()].copy_from_slice(mine);
        self.exchange_signature(call, bytes_mut(&mut merged), 1, &or).await.map(|()| merged)
    }

    pub(super) async fn all_gather<D: Data>(&mut self, data: D) -> Result<Vec<D::Element>> {
        let mine = data.elements(Private)?;
        self.all_gather_slice(Call::new("all_gather").on(&mine), &mine).await
    }

    pub(super) async fn all_gather_varying<D: Data>(&mut self, data: D) -> Result<Vec<Vec<D::Element>>> {
        let mine = data.elements(Private)?;
        self.agree(Call::new("all_gather_varying").of_elements::<D::Element>()).await?;
        self.all_gather_on_team(bytes(&mine).to_vec()).await.map(typed)
    }

    pub(super) async fn scatter<D: Data>(&mut self, root: usize, data: D) -> Result<Vec<D::Element>> {
        let (all, elements) = (&*self.hierarchy.all, data.elements(Private)?);
        self.agree(Call::new("scatter").of_elements::<D::Element>().root(root)).await?;
        let shares = Shares { count: elements.len(), element: size_of::<D::Element>(), members: all.len() };
        let blocks = (0..all.len()).map(|rank| &bytes(&elements)[shares.of(rank)]).collect();
        Ok(pod_collect_to_vec(&self.scatter_on_team(root, blocks).await?))
    }

    pub(super) async fn all_to_all<D: Data>(&mut self, data: D) -> Result<Vec<D::Element>> {
        let (size, elements) = (self.hierarchy.all.len(), data.elements(Private)?);
        let call = Call::new("all_to_all").on(&elements);
        if elements.len() % size != 0 {
            return self
                .refuse(call, "the length must be a multiple of their number; or use `all_to_all_varying`")
                .await;
        }
        self.agree(call).await?;
        if let Some(incoming) = self.native_all_to_all(&elements).await? {
            return Ok(incoming);
        }
        let block = size_of_val(&*elements) / size;
        let blocks = (0..size).map(|rank| &bytes(&elements)[rank * block..][..block]).collect();
        self.all_to_all_on_team(blocks, block).await.map(joined)
    }

    pub(crate) async fn all_to_all_varying<T: Element>(&mut self, blocks: Vec<Vec<T>>) -> Result<Vec<Vec<T>>> {
        self.all_to_all_slices(&Vec::from_iter(blocks.iter().map(Vec::as_slice))).await
    }

    pub(crate) async fn all_to_all_slices<T: Element>(&mut self, blocks: &[&[T]]) -> Result<Vec<Vec<T>>> {
        let call = Call::new("all_to_all_varying").of_elements::<T>().with(&["blocks"], [blocks.len() as i64]);
        if blocks.len() != self.hierarchy.all.len() {
            return self.refuse(call, "give one block for each").await;
        }
        let blocks: Vec<_> = blocks.iter().map(|block| bytes(block)).collect();
        let mut longest = [blocks.iter().map(|block| block.len()).max().unwrap_or(0)];
        self.all_reduce_slice(call, None, &mut longest, &Max).await?;
        self.all_to_all_on_team(blocks, longest[0]).await.map(typed)
    }
}
