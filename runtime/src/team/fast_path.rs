//! The fast path through a barrier or a small all-reduce on one host.
//!
//! Building and polling a collective's future costs as much as the exchange itself. So a blocking call first runs the
//! transport's own all-reduce directly, for as long as a punctual peer takes. If that is not the end of it, the future
//! carries on from the same point.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Poll;

use lamellae_core::{AllReduce, Verdict};

use super::data::Private;
use super::ops::fold;
use super::signature::{SMALL, or};
use super::typed::{all_reduce_call, barrier_call, bytes_mut, sync_call};
use super::{DataMut, Op, Team};
use crate::Result;
use crate::base::{Mode, Progress, RAN_HANDLERS, Service, Unwinding};

/// One in this many collectives that wait makes passes, and up to this many while they find work.
const PASS_EVERY: u64 = 8;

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
        for _ in (0..rt.wait_policy().first_spins()).filter(|_| passed) {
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
        let small = data.lend(Private).filter(|slice| (1..=SMALL).contains(&size_of_val(*slice)));
        let call = small.map(|slice| {
            AllReduce::new(all_reduce_call::<_, O>(slice).digest, bytes_mut(slice), size_of::<D::Element>(), &combine)
        });
        let Some(number) = self.try_quickly("all_reduce", call)? else { return Ok(data) };
        self.run_at("all_reduce", number, async |coll| coll.all_reduce(data, op).await)
    }
}
