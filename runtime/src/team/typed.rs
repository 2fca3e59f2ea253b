//! The collectives that combine or copy one vector, on typed data: their signatures, and the algorithms that serve them.

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
use lamellae_core::AllReduce;

use super::broadcast::Buffer;
use super::data::Private;
use super::ops::fold;
use super::{Call, CollectiveOp, Data, DataMut, Element, Op};
use crate::base::Progress;
use crate::{Error, Result};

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
pub(super) use in_place;

/// The bytes of elements, even of zero-sized ones, which the signature's check refuses later.
#[inline]
pub(crate) fn bytes<T: Element>(elements: &[T]) -> &[u8] {
    if size_of::<T>() == 0 { &[] } else { cast_slice(elements) }
}

#[inline]
pub(super) fn bytes_mut<T: Element>(elements: &mut [T]) -> &mut [u8] {
    if size_of::<T>() == 0 { &mut [] } else { cast_slice_mut(elements) }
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

#[inline(always)]
pub(super) fn broadcast_call<T: Element>(data: &[T], root: usize) -> Call {
    Call::new("broadcast").on(data).root(root)
}

impl CollectiveOp<'_> {
    #[inline]
    pub(super) async fn barrier(&mut self) -> Result<()> {
        if let Some(done) = self.rt.begin_quiet(None)? {
            self.finish_quiet(barrier_call(), done).await?;
        }
        self.agree(barrier_call()).await
    }

    #[inline]
    pub(super) fn sync(&mut self) -> impl Future<Output = Result<()>> {
        self.rt.gpu.flush();
        self.agree(sync_call())
    }

    pub(crate) async fn broadcast<D: DataMut>(&mut self, root: usize, mut data: D) -> Result<D> {
        if self.hierarchy.all.rank == root && data.lend(Private).is_none() {
            // Storing the copy back could undo a put from a PE that has already finished.
            let mut copy = data.elements(Private)?.into_owned();
            return self.broadcast_slice(root, &mut copy).await.map(|()| data);
        }
        in_place!(data, |slice| self.broadcast_slice(root, slice).await?);
        Ok(data)
    }

    async fn broadcast_slice<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.broadcast_bytes(broadcast_call(data, root), root, Buffer::Target(bytes_mut(data))).await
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
            let call = Call::new("all_reduce_into").into_target(&source, slice);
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

    async fn scan_data<D: DataMut, O: Op<D::Element>>(
        &mut self,
        call: Call,
        mut data: D,
        op: O,
        is_exclusive: bool,
    ) -> Result<D> {
        let combine = |left: &mut [u8], right: &[u8]| fold(&op, left, right);
        in_place!(data, |slice| {
            let call = call.on(slice).by::<O>();
            self.scan_bytes(call, AllReduce::new(0, bytes_mut(slice), size_of::<D::Element>(), &combine), is_exclusive)
                .await?
        });
        Ok(data)
    }

    pub(super) async fn scan<D: DataMut, O: Op<D::Element>>(&mut self, data: D, op: O) -> Result<D> {
        self.scan_data(Call::new("scan"), data, op, false).await
    }

    pub(crate) async fn exclusive_scan<D: DataMut, O: Op<D::Element>>(&mut self, data: D, op: O) -> Result<Option<D>> {
        let scanned = self.scan_data(Call::new("exclusive_scan"), data, op, true).await?;
        Ok((self.hierarchy.all.rank > 0).then_some(scanned))
    }

    /// Fails on every PE, because of arguments that are part of the signature.
    pub(crate) async fn refuse<T>(&mut self, call: Call, reason: &str) -> Result<T> {
        self.agree(call).await?;
        Err(Error::InvalidArgument(format!("cannot do {call} on {} PEs: {reason}", self.hierarchy.all.len())))
    }
}
