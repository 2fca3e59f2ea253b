//! The fast path through a barrier or a small collective on one host.
//!
//! Building and polling a collective's future costs as much as the exchange itself. So a blocking call first runs the
//! transport's own all-reduce directly, for as long as a punctual peer takes. If that is not the end of it, the future
//! carries on from the same point.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Poll;

use lamellae_core::{AllReduce, Verdict};

use super::data::Private;
use super::merge::{Merge, or, pick_blocks};
use super::ops::fold;
use super::signature::SMALL;
use super::typed::{all_reduce_call, barrier_call, broadcast_call, bytes, bytes_mut, sync_call};
use super::vectors::fill;
use super::{Call, Data, DataMut, Op, Team};
use crate::Result;
use crate::base::{Mode, Progress, RAN_HANDLERS, Service, Unwinding};

/// One in this many collectives that wait makes passes, and up to this many while they find work.
const PASS_EVERY: u64 = 8;

/// Whether an all-reduce of `len` bytes takes this path. Beside a longer one, a future costs little.
#[inline(always)]
pub(super) fn is_quick(len: usize, element: usize) -> bool {
    len <= 16 << 10 && element <= AllReduce::MAX_ELEMENT
}

impl Team {
    /// Takes a place in the team's order and tries `call`. Returns the place, unless the collective is done.
    #[inline(always)]
    #[track_caller]
    pub(super) fn try_quickly(&self, name: &'static str, call: Option<AllReduce<'_>>) -> Result<Option<u64>> {
        let (rt, state) = (&*self.rt, self.state());
        let number = self.enqueue_blocking(name)?;
        rt.flush()?;
        let is_plain = state.has_native.load(Relaxed) && rt.is_quiet() && !rt.has_ended();
        let is_next = state.serving.load(Acquire) == number && rt.collectives.leaver(state.id, number).is_none();
        // Only the slow path records a collective.
        let is_unobserved = rt.observer.recorder().is_none();
        let Some(mut call) = call.filter(|_| is_plain && is_next && is_unobserved) else { return Ok(Some(number)) };

        // If the program's operator panics, the other members are left halfway.
        let (unwinding, mut native) = (Unwinding(rt, "it panicked inside `all_reduce`"), state.native.claim());
        let mut poll = native.poll(&mut call);
        let passed = if poll.is_pending() && number.is_multiple_of(PASS_EVERY) {
            // The peer's answer is a cache miss away, which hides much of the cost of a pass.
            rt.engine.note(RAN_HANDLERS);
            drop(native);
            let last = (0..PASS_EVERY).map(|_| rt.pass(Mode::Handlers)).find(|worked| !matches!(worked, Ok(true)));
            let passed = last.is_none_or(|worked| worked.is_ok());
            native = state.native.claim();
            passed
        } else {
            true
        };
        // Between far cores a step takes longer than one word's spins.
        for _ in (0..4 * rt.wait_policy().first_spins()).filter(|_| passed) {
            if poll.is_ready() {
                break;
            }
            poll = native.poll(&mut call);
        }
        unwinding.disarm();
        match poll {
            Poll::Ready(Verdict::Done) => {
                drop(native);
                state.finish(rt, number);
                return Ok(None);
            }
            Poll::Ready(verdict) => native.unread = Some(verdict),
            Poll::Pending => {}
        }
        Ok(Some(number))
    }

    #[inline]
    #[track_caller]
    pub(super) fn barrier_quickly(&self) -> Result<()> {
        let Some(number) = self.try_quickly("barrier", Some(AllReduce::new(barrier_call().digest, &mut [], 1, &or)))?
        else {
            return Ok(());
        };
        self.run_at("barrier", number, async |coll| coll.barrier().await)
    }

    #[inline]
    #[track_caller]
    pub(super) fn sync_quickly(&self) -> Result<()> {
        let Some(number) = self.try_quickly("sync", Some(AllReduce::new(sync_call().digest, &mut [], 1, &or)))? else {
            return Ok(());
        };
        self.run_at("sync", number, async |coll| coll.sync().await)
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_reduce_quickly<D: DataMut, O: Op<D::Element>>(&self, mut data: D, op: O) -> Result<D> {
        let combine = |left: &mut [u8], right: &[u8]| fold(&op, left, right);
        let quick = data
            .lend(Private)
            .filter(|slice| size_of_val(*slice) > 0 && is_quick(size_of_val(*slice), size_of::<D::Element>()));
        let call = quick.map(|slice| {
            AllReduce::new(all_reduce_call::<_, O>(slice).digest, bytes_mut(slice), size_of::<D::Element>(), &combine)
        });
        let Some(number) = self.try_quickly("all_reduce", call)? else { return Ok(data) };
        self.run_at("all_reduce", number, async |coll| coll.all_reduce(data, op).await)
    }
}

/// Collectives that [merge](super::merge). Each must have the same signature as its future, which a peer may be using.
impl Team {
    /// Takes a place in the team's order, and returns it unless `merge` is short and sound. Then this runs it, which leaves the whole
    /// vector at the start of `whole`.
    #[inline(never)]
    #[track_caller]
    fn try_merge(&self, name: &'static str, merge: Option<Merge<'_>>, whole: &mut [u8; SMALL]) -> Result<Option<u64>> {
        let Some(merge) = merge.filter(|merge| merge.len <= SMALL && merge.call.check(self.num_pes()).is_ok()) else {
            return self.enqueue_blocking(name).map(Some);
        };
        let whole = &mut whole[..merge.len];
        merge.write(whole);
        if let Some(number) = self.try_quickly(name, Some(AllReduce::new(merge.call.digest, whole, 1, &or)))? {
            self.run_at(name, number, async |coll| coll.merge_with_signature(merge.call, whole).await)?;
        }
        Ok(None)
    }

    /// The same for an all-gather or an all-to-all of `source`. `call` completes the signature, or gives `None` for arguments that
    /// the future will refuse.
    #[inline(always)]
    #[track_caller]
    fn try_merge_all<S: Data>(
        &self,
        name: &'static str,
        source: &S,
        whole: &mut [u8; SMALL],
        call: impl FnOnce(Call, &[S::Element]) -> Option<Call>,
    ) -> Result<Option<u64>> {
        let merge = |mine| Some(Merge::of_all(call(Call::new(name), mine)?, &self.state().hierarchy.all, bytes(mine)));
        self.try_merge(name, source.borrowed(Private).and_then(merge), whole)
    }

    #[inline]
    #[track_caller]
    pub(super) fn broadcast_quickly<D: DataMut>(&self, root: usize, mut data: D) -> Result<D> {
        let (all, slice, mut whole) = (&self.state().hierarchy.all, data.lend(Private), [0; SMALL]);
        let merge = slice.as_deref().map(|slice| Merge::of_root(broadcast_call(slice, root), all, root, bytes(slice)));
        match self.try_merge("broadcast", merge, &mut whole)? {
            Some(number) => self.run_at("broadcast", number, async |coll| coll.broadcast(root, data).await),
            None => fill(bytes_mut(slice.unwrap_or_default()), &whole).map(|()| data),
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_gather_quickly<D: Data>(&self, data: D) -> Result<Vec<D::Element>> {
        let (mut whole, len) = ([0; SMALL], data.borrowed(Private).map_or(0, size_of_val));
        match self.try_merge_all("all_gather", &data, &mut whole, |call, mine| Some(call.on(mine)))? {
            Some(number) => self.run_at("all_gather", number, async |coll| coll.all_gather(data).await),
            None => Ok(bytemuck::pod_collect_to_vec(&whole[..len * self.num_pes()])),
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_gather_into_quickly<S: Data, D: DataMut<Element = S::Element>>(
        &self,
        source: S,
        mut target: D,
    ) -> Result<D> {
        let (slice, mut whole) = (target.lend(Private), [0; SMALL]);
        let call = |call: Call, mine: &[_]| {
            let slice = slice.as_deref().filter(|slice| slice.len() == mine.len().saturating_mul(self.num_pes()))?;
            Some(call.into_target(mine, slice))
        };
        match self.try_merge_all("all_gather_into", &source, &mut whole, call)? {
            Some(number) => {
                self.run_at("all_gather_into", number, async |coll| coll.all_gather_into(source, target).await)
            }
            None => fill(bytes_mut(slice.unwrap_or_default()), &whole).map(|()| target),
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_to_all_quickly<D: Data>(&self, data: D) -> Result<Vec<D::Element>> {
        let (mut whole, len) = ([0; SMALL], data.borrowed(Private).map_or(0, <[_]>::len));
        let call = |call: Call, mine: &[_]| len.is_multiple_of(self.num_pes()).then(|| call.on(mine));
        if let Some(number) = self.try_merge_all("all_to_all", &data, &mut whole, call)? {
            return self.run_at("all_to_all", number, async |coll| coll.all_to_all(data).await);
        }
        let mut joined = bytemuck::zeroed_vec(len);
        pick_blocks(&self.state().hierarchy.all, &whole, bytes_mut(&mut joined));
        Ok(joined)
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_to_all_into_quickly<S: Data, D: DataMut<Element = S::Element>>(
        &self,
        source: S,
        mut target: D,
    ) -> Result<D> {
        let (slice, mut whole) = (target.lend(Private), [0; SMALL]);
        let call = |call: Call, mine: &[_]| {
            let slice = slice.as_deref().filter(|slice| slice.len() == mine.len())?;
            mine.len().is_multiple_of(self.num_pes()).then(|| call.into_target(mine, slice))
        };
        if let Some(number) = self.try_merge_all("all_to_all_into", &source, &mut whole, call)? {
            return self.run_at("all_to_all_into", number, async |coll| coll.all_to_all_into(source, target).await);
        }
        pick_blocks(&self.state().hierarchy.all, &whole, bytes_mut(slice.unwrap_or_default()));
        Ok(target)
    }
}
