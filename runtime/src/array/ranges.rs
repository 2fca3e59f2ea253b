//! Copying ranges of an array, across the borders of PEs.

use std::ops::Range;

use lamellae_core::backend::copy;
use serde::{Deserialize, Serialize};

use super::mode::Rules;
use super::shard::{RawView, Shard, View};
use super::{Array, Mode, Writable};
use crate::base::{Boxed, CallSite, Progress};
use crate::batch::{finish_all, yield_now};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::{Am, Bytes, Element, Pending, Result, World, pages};

/// A longer range is copied in steps of this many bytes.
const STEP: usize = 2 << 20;

/// A range of up to this many bytes costs less to copy than a wait does to set up.
const SHORT: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Read(Handle<Shard>, Range<usize>);

impl Am for Read {
    type Output = Bytes;

    async fn run(self, _: &World) -> Bytes {
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = self.0.locks.acquire(Access::Read).await else { return Bytes::default() };
        // SAFETY: the lock is held.
        unsafe { &*self.0.own_bytes(self.1) }.to_vec().into()
    }
}

#[derive(Serialize, Deserialize)]
struct Write(Handle<Shard>, Range<usize>, Bytes);

impl Am for Write {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(shard, offsets, bytes) = self;
        let Ok(_permit) = shard.locks.acquire(Access::Write).await else { return };
        // SAFETY: the lock is held, and only a handle that may write sends this.
        unsafe { &mut *shard.own_bytes(offsets) }.copy_from_slice(&bytes);
    }
}

/// The team's lock is the caller's concern.
impl RawView {
    /// The first index in the whole array of a range that lies inside this view.
    #[inline]
    fn check_range(&self, start: usize, len: usize) -> Result<usize> {
        self.rt().check()?;
        if len <= self.len && start <= self.len - len { Ok(self.start + start) } else { Err(self.outside(start, len)) }
    }

    /// What a blocking call does first, even if it turns out to need no wait.
    #[inline]
    pub(super) fn begin_short(&self, call: &'static str) -> Result<()> {
        self.check_may_wait(call).and_then(|()| self.rt().flush())
    }

    /// The owner and the first offset of a range, if it is short, inside this view, and one run of that PE's.
    #[inline(always)]
    pub(super) fn short_run(&self, start: usize, len: usize) -> Option<(usize, usize)> {
        let is_short = (1..=SHORT).contains(&len.saturating_mul(self.shard.size));
        let first = self.check_range(start, len).ok().filter(|_| is_short)?;
        let (pe, offset) = self.shard.locate(first);
        (self.shard.locate(first + len - 1) == (pe, offset + len - 1)).then_some((pe, offset))
    }

    /// Calls `visit` on each run among the `offsets` of `pe`, with where its bytes are in a range from the index `first`,
    /// where they are among those at `offsets`, and how many they are.
    #[inline(always)]
    fn for_each_run(&self, pe: usize, offsets: Range<usize>, first: usize, mut visit: impl FnMut(usize, usize, usize)) {
        // With a constant size, the copy of one element is one move.
        macro_rules! with {
            ($size:expr) => {
                self.shard
                    .spread
                    .for_each_run(pe, offsets, |index, at, len| visit((index - first) * $size, at * $size, len * $size))
            };
        }
        match self.shard.size {
            1 => with!(1),
            2 => with!(2),
            4 => with!(4),
            8 => with!(8),
            12 => with!(12),
            16 => with!(16),
            24 => with!(24),
            size => with!(size),
        }
    }

    /// Copies the `part` at `offsets` of `pe` to its places in `target`, which is a range from the index `first`.
    fn weave(&self, (pe, offsets): (usize, Range<usize>), part: &[u8], first: usize, target: &mut [u8]) {
        self.for_each_run(pe, offsets, first, |to, at, len| copy(&mut target[to..][..len], &part[at..][..len]));
    }

    /// Copies the whole view, if every part is within reach now, and returns whether it was.
    pub(super) fn try_read_all(&self, target: &mut [u8]) -> Result<bool> {
        let size = self.shard.size;
        for (pe, offsets) in self.shard.spread.parts(self.start..self.start + self.len) {
            let Some(reach) = self.reach_bytes(pe, Access::Read, self.rules.are_one_sided())? else { return Ok(false) };
            self.count_direct(pe, offsets.len());
            // SAFETY: the reach is leave to do so.
            let part = unsafe { &*reach.at(&(offsets.start * size..offsets.end * size)) };
            self.weave((pe, offsets), part, self.start, target);
        }
        Ok(true)
    }

    /// Gives the elements of `pe` at `offsets` to `take` if they can be reached now, or else starts to fetch them.
    #[inline]
    fn read_part(&self, pe: usize, offsets: Range<usize>, take: impl FnOnce(&[u8])) -> Result<Option<Pending<Bytes>>> {
        let (size, one_sided) = (self.shard.size, self.rules.are_one_sided());
        let bytes = offsets.start * size..offsets.end * size;
        if let Some(reach) = self.reach_bytes(pe, Access::Read, one_sided)? {
            self.count_direct(pe, offsets.len());
            // SAFETY: the reach is leave to do so.
            take(unsafe { &*reach.at(&bytes) });
            return Ok(None);
        }
        Ok(Some(match one_sided {
            true => self.shard.data.at(pe).get_async(bytes.start, bytes.len()).map(self.rt(), Bytes::from),
            false => self.team().call_async(pe, Read(self.shard.clone(), offsets)),
        }))
    }

    /// Fills `target` with the elements of `pe` from `offset` on, which must be in this view.
    pub(super) fn read_offsets<'a>(&'a self, pe: usize, offset: usize, target: &'a mut [u8]) -> Boxed<'a, ()> {
        let (size, per_step) = (self.shard.size, STEP.div_ceil(self.shard.size));
        Box::pin(async move {
            for (first, target) in (offset..).step_by(per_step).zip(target.chunks_mut(per_step * size)) {
                if let Some(call) = self.read_part(pe, first..first + target.len() / size, |part| copy(target, part))? {
                    copy(target, &call.await?);
                }
            }
            Ok(())
        })
    }

    fn read_bytes<'a>(&'a self, start: usize, target: &'a mut [u8]) -> Boxed<'a, ()> {
        let size = self.shard.size;
        Box::pin(async move {
            let (start, per_step) = (self.check_range(start, target.len() / size)?, STEP.div_ceil(size));
            for (step, target) in target.chunks_mut(per_step * size).enumerate() {
                if step > 0 {
                    yield_now(self.rt()).await?;
                }
                let (first, mut calls) = (start + step * per_step, Vec::new());
                let parts = self.shard.spread.parts(first..first + target.len() / size);
                let mut weave = |place, part: &[u8]| self.weave(place, part, first, target);
                for (pe, offsets) in parts {
                    let call = self.read_part(pe, offsets.clone(), |part| weave((pe, offsets.clone()), part))?;
                    calls.extend(call.map(|call| ((pe, offsets), call)));
                }
                finish_all(calls, |place, part| weave(place, &part)).await?;
            }
            Ok(())
        })
    }

    /// Whether the mode allows it is the caller's concern too.
    fn write_bytes<'a>(&'a self, start: usize, source: &'a [u8]) -> Boxed<'a, ()> {
        let (size, one_sided) = (self.shard.size, self.rules.are_one_sided());
        Box::pin(async move {
            let (start, per_step) = (self.check_range(start, source.len() / size)?, STEP.div_ceil(size));
            for (step, source) in source.chunks(per_step * size).enumerate() {
                if step > 0 {
                    yield_now(self.rt()).await?;
                }
                let (first, mut calls) = (start + step * per_step, Vec::new());
                for (pe, offsets) in self.shard.spread.parts(first..first + source.len() / size) {
                    let bytes = offsets.start * size..offsets.end * size;
                    let unweave = |part: &mut [u8]| {
                        self.for_each_run(pe, offsets.clone(), first, |from, at, len| {
                            copy(&mut part[at..][..len], &source[from..][..len]);
                        });
                    };
                    if let Some(reach) = self.reach_bytes(pe, Access::Write, one_sided)? {
                        self.count_direct(pe, offsets.len());
                        // SAFETY: the reach is leave to do so.
                        unweave(unsafe { &mut *reach.at(&bytes) });
                        continue;
                    }
                    let mut part = vec![0; bytes.len()];
                    unweave(&mut part);
                    let call = match one_sided {
                        true => self.shard.data.at(pe).put_async(bytes.start, part).map(self.rt(), drop),
                        false => self.team().call_async(pe, Write(self.shard.clone(), offsets, part.into())),
                    };
                    calls.push(((), call));
                }
                finish_all(calls, |(), ()| ()).await?;
            }
            if one_sided { self.rt().quiet_all_async().await } else { Ok(()) }
        })
    }
}

impl<T: Element> View<T> {
    /// The team's lock is the caller's concern.
    pub(super) fn read<'a>(&'a self, start: usize, target: &'a mut [T]) -> Boxed<'a, ()> {
        self.read_bytes(start, bytemuck::cast_slice_mut(target))
    }

    /// The team's lock is the caller's concern, and so is whether the mode allows it.
    pub(super) fn write<'a>(&'a self, start: usize, source: &'a [T]) -> Boxed<'a, ()> {
        self.write_bytes(start, bytemuck::cast_slice(source))
    }

    pub(super) async fn get(&self, start: usize, len: usize) -> Result<Vec<T>> {
        self.check_range(start, len)?;
        let (_lock, mut target) = (self.lock(Access::Read).await?, pages::zeroed(len));
        self.read(start, &mut target).await.map(|()| target)
    }

    #[track_caller]
    pub(super) fn get_async(&self, start: usize, len: usize) -> Pending<Vec<T>> {
        if self.short_run(start, len).is_some_and(|(pe, _)| self.shard.near(pe).is_some())
            && let mut target = bytemuck::zeroed_vec(len)
            && self.peek_range(start, &mut target).is_some()
        {
            return Pending::ready(target);
        }
        let (view, call) = (self.clone(), CallSite::new("get_async"));
        Pending::begin(self.rt(), async move { call.check(view.get(start, len).await) })
    }

    /// Writes a short range, if one mapped PE has it and its lock is free.
    #[inline]
    fn try_put(&self, start: usize, source: &[T]) -> Option<()> {
        let is_plain = self.rules != Rules::GloballyLocked && !self.rules.are_one_sided();
        let (pe, offset) =
            self.short_run(start, source.len()).filter(|_| is_plain && self.rt().observer.recorder().is_none())?;
        let reach = self.reach(pe, Access::Write, false).ok()??;
        // SAFETY: the reach is leave to do so.
        unsafe { &mut *reach.at(&(offset..offset + source.len())) }.copy_from_slice(source);
        Some(())
    }

    async fn put(&self, start: usize, source: &[T]) -> Result<()> {
        let _lock = self.lock(Access::Write).await?;
        self.write(start, source).await
    }
}

/// Reading ranges. One that does not fit is an error, and touches nothing.
impl<T: Element, M: Mode> Array<T, M> {
    /// Fills `target` with the elements from `index` on.
    #[track_caller]
    pub fn get(&self, index: usize, target: &mut [T]) -> Result<()> {
        self.view.begin_short("get")?;
        if self.view.peek_range(index, target).is_some() {
            return Ok(());
        }
        self.view.wait("get", async {
            let _lock = self.view.lock(Access::Read).await?;
            self.view.read(index, target).await
        })
    }

    /// Starts to [get](Self::get) `len` elements from `index` on.
    #[track_caller]
    pub fn get_async(&self, index: usize, len: usize) -> Pending<Vec<T>> {
        self.view.get_async(index, len)
    }

    /// [Gets](Self::get) every element, of every PE.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view.wait("to_vec", self.view.get(0, self.len()))
    }
}

/// Writing ranges. One that does not fit is an error, and touches nothing.
impl<T: Element, M: Writable> Array<T, M> {
    /// Copies `source` to the elements from `index` on.
    #[track_caller]
    pub fn put(&self, index: usize, source: &[T]) -> Result<()> {
        self.view.begin_short("put")?;
        match self.view.try_put(index, source) {
            Some(()) => Ok(()),
            None => self.view.wait("put", self.view.put(index, source)),
        }
    }

    /// Starts a [`put`](Self::put), and gives `source` back.
    #[track_caller]
    pub fn put_async(&self, index: usize, source: Vec<T>) -> Pending<Vec<T>> {
        let (view, call) = (self.view.clone(), CallSite::new("put_async"));
        Pending::begin(self.view.rt(), async move { call.check(view.put(index, &source).await).map(|()| source) })
    }
}
