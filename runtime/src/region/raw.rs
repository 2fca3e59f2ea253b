//! Regions as a binding for another language uses them. See [`crate::raw`].

use std::ptr::NonNull;

use lamellae_core::{Atomic, Completion};

use super::block::{Block, Window};
use super::local::{spin, wait};
use super::{Part, SharedRegion};
use crate::base::{Direction, Progress, WaitPolicy};
use crate::digest::type_digest;
use crate::memory::{FileAddress, FileMapping, Pool, Shareable};
use crate::observe::Flow;
use crate::rma::Eager;
use crate::team::{Call, CollectiveOp};
use crate::{Error, Result, Wire, World};

impl CollectiveOp<'_> {
    /// Every PE's value, or on all of them the first one's error.
    async fn exchange_outcome<T: Wire>(&mut self, outcome: Result<T>) -> Result<Vec<T>> {
        let all = self.exchange(outcome.map_err(|error| error.to_string())).await?.into_iter().enumerate();
        all.map(|(pe, outcome)| outcome.map_err(|cause| Error::InvalidArgument(format!("on PE {pe}, {cause}"))))
            .collect()
    }

    async fn pool_over(&mut self, own: FileAddress) -> Result<Pool> {
        let rt = self.rt;
        let pool =
            FileMapping::new(own).and_then(|mapping| Pool::over(&rt.transport, mapping, own.len, rt.all_mapped()));
        let offer = pool.as_ref().map(|pool| (own, pool.key().cloned().expect("it has a part"))).map_err(Error::clone);
        let (offers, mut pool) = (self.exchange_outcome(offer).await?, pool?);
        let connected = offers.iter().enumerate().try_for_each(|(pe, (address, key))| {
            pool.connect_over(pe, key, (pe != rt.me && !rt.is_far(pe)).then(|| FileMapping::new(*address)))
        });
        self.exchange_outcome(connected).await?;
        rt.rma.note_routes(&pool);
        Ok(pool)
    }
}

/// For bindings (feature `raw`).
impl Part<'_, u8> {
    /// The first byte, if the part is mapped here. It is valid while the region is.
    pub fn as_ptr(self) -> Result<Option<NonNull<u8>>> {
        Ok(self.mapped()?.and_then(NonNull::new))
    }

    /// Starts a [`put`](Self::put), which the next quiet of its context completes.
    ///
    /// # Safety
    /// `source` must stay readable and unchanged until then, or until the job has ended.
    pub unsafe fn start_put_from(self, index: usize, source: *const [u8]) -> Result<()> {
        let place = self.access(Flow::Put, index, source.len(), source.len())?;
        // SAFETY: the place was just checked, and a put that is visible has let go of its source.
        unsafe { self.start(Direction::Put, place, source.cast(), source.len(), &mut None) }
    }

    /// A [`put`](Self::put) that a fence and a signal will follow. Over TCP it goes so that those seldom wait for the target.
    pub fn put_before_signal(self, index: usize, source: &[u8]) -> Result<()> {
        Self::put_each([self], Eager::Signalled, index, source)
    }

    /// Starts a [`put_before_signal`](Self::put_before_signal).
    ///
    /// # Safety
    /// As for [`start_put_from`](Self::start_put_from).
    pub unsafe fn start_put_before_signal(self, index: usize, source: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and a put that is visible has let go of its source.
        unsafe { self.start_put(Eager::Overlapped, index, &*source, &mut None) }
    }

    /// Starts a [`get`](Self::get), which the next quiet of its context completes.
    ///
    /// # Safety
    /// `target` must stay writable and unused until then, or until the job has ended.
    pub unsafe fn start_get_into(self, index: usize, target: *mut [u8]) -> Result<()> {
        let place = self.access(Flow::Get, index, target.len(), target.len())?;
        // SAFETY: the place was just checked, and the caller keeps the target.
        unsafe { self.start(Direction::Get, place, target.cast(), target.len(), &mut None) }
    }

    /// Starts an atomic on the word at byte `index`. With `fetch`, [`World::fetched`] then gives the word's previous bits; a
    /// load and a compare-exchange need it. Without, a quiet completes the atomic.
    ///
    /// # Safety
    /// Atomics that may run at the same time on the same bytes must have the same width.
    pub unsafe fn atomic(self, index: usize, atomic: Atomic, fetch: Option<&Completion>) -> Result<()> {
        let size = atomic.ty.size();
        let place = self.access(Flow::Atomic, index, size, size)?;
        if !place.offset.is_multiple_of(size) {
            return Err(Error::InvalidArgument(format!("an atomic's word must be aligned to its {size} bytes")));
        }
        match self.on_cpu(place, atomic) {
            Some(bits) => fetch.into_iter().for_each(|fetch| fetch.begin().finish_with(bits)),
            None => self.start_remote(place, atomic, fetch)?,
        }
        Ok(())
    }
}

/// For bindings (feature `raw`).
impl World {
    /// Makes a region of `pages`, which peers then reach as quickly as any other. Collective, with equal lengths.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] on every PE if one cannot register or map the pages. The job can go on.
    ///
    /// # Safety
    /// Whatever else uses the pages must tolerate what peers write to them.
    #[track_caller]
    pub unsafe fn region_over(&self, pages: Shareable) -> Result<SharedRegion<u8>> {
        self.run("region_over", async |coll| {
            let (own, members) = (pages.address(), &self.state().hierarchy.all);
            let call = Call::new("region_over").with(&["bytes"], [own.len as i64]);
            coll.agree(call).await?;
            let pool = coll.pool_over(own).await?;
            let block = Block::new(coll.rt, Some(self.0.clone()), pool.into(), 0..own.len, type_digest::<u8>(), None);
            let region = SharedRegion(Window::whole(coll.rt.lifetimes.add_for_team(coll.object_id(), members, block)));
            coll.agree(call).await.map(|()| region)
        })
    }

    /// Whether the CPU's own loads, stores, atomics and fences on [`Part::as_ptr`] can stand in for every one-sided call.
    /// They can if all PEs map each other's memory, and no statistics or timeline are being kept.
    pub fn is_direct(&self) -> bool {
        self.rt.all_mapped() && !self.rt.settings.stats && self.rt.settings.trace.is_none()
    }

    /// Waits for an [atomic](Part::atomic), and returns what it fetched.
    pub fn fetched(&self, fetch: &Completion) -> Result<u64> {
        self.rt.settle("an atomic", fetch)
    }

    /// Waits as [`Local::wait_until`](crate::Local::wait_until) does, until `look` has a result. That must depend only on
    /// about `words` words of this PE's regions. A report of the wait says `what` it is for, as in "for a lock".
    #[inline]
    #[track_caller]
    pub fn wait_for<R>(&self, what: &str, words: usize, look: impl FnMut() -> Option<R>) -> Result<R> {
        wait(&self.rt, "wait_for", || what.into(), look, words)
    }

    /// The start of a [`wait_for`](Self::wait_for) of one word, which ends within microseconds. It makes no system call and sends
    /// nothing, so a binding need not prepare for either. It may not look at all.
    #[inline]
    pub fn spin_for<R>(&self, look: impl FnMut() -> Option<R>) -> Option<R> {
        spin(&self.rt, look, 1)
    }

    /// For a program that has tested such words in vain, and may do so in a loop: serves the network, if there is one, and
    /// lets another PE run, if they have to share cores.
    pub fn relax(&self) -> Result<()> {
        let has_worked = !self.rt.all_mapped() && self.poll()?;
        if !has_worked && self.rt.wait_policy() == WaitPolicy::Yield {
            std::thread::yield_now();
        }
        self.rt.check()
    }
}
