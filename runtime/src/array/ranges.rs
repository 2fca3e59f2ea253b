//! Copying ranges of an array, across the borders of PEs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::plain::Plain;
use super::shard::{Reach, Shard, View};
use super::{Array, Mode, Writable};
use crate::base::Progress;
use crate::batch::{finish_all, yield_now};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::{Am, Element, Pending, Result, World, pages};

/// A longer range is copied in steps of this many bytes.
const STEP: usize = 2 << 20;

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Read<T>(Handle<Shard<T>>, Range<usize>);

impl<T: Element> Am for Read<T> {
    type Output = Plain<T>;

    async fn run(self, _: &World) -> Plain<T> {
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = self.0.locks.acquire(Access::Read).await else { return Plain(Vec::new()) };
        // SAFETY: the lock is held.
        Plain(unsafe { &*self.0.own(self.1) }.to_vec())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element")]
struct Write<T>(Handle<Shard<T>>, usize, Plain<T>);

impl<T: Element> Am for Write<T> {
    type Output = ();

    async fn run(self, _: &World) {
        let Self(shard, start, Plain(values)) = self;
        let Ok(_permit) = shard.locks.acquire(Access::Write).await else { return };
        // SAFETY: the lock is held, and only a handle that may write sends this.
        unsafe { &mut *shard.own(start..start.saturating_add(values.len())) }.copy_from_slice(&values);
    }
}

impl<T> Reach<'_, T> {
    pub(super) fn at(&self, offsets: &Range<usize>) -> *mut [T] {
        assert!(offsets.end <= self.elements.len());
        std::ptr::slice_from_raw_parts_mut(self.elements.cast::<T>().wrapping_add(offsets.start), offsets.len())
    }
}

impl<T: Element> View<T> {
    const PER_STEP: usize = STEP.div_ceil(size_of::<T>());

    /// The first index in the whole array of a range that lies inside this view.
    fn check_range(&self, start: usize, len: usize) -> Result<usize> {
        self.rt().check()?;
        if len <= self.len && start <= self.len - len { Ok(self.start + start) } else { Err(self.outside(start, len)) }
    }

    /// The team's lock is the caller's concern.
    pub(super) async fn read(&self, start: usize, target: &mut [T]) -> Result<()> {
        let (spread, one_sided) = (self.shard.spread, self.rules.are_one_sided());
        let start = self.check_range(start, target.len())?;
        for (step, target) in target.chunks_mut(Self::PER_STEP).enumerate() {
            if step > 0 {
                yield_now(self.rt()).await?;
            }
            let (first, mut calls) = (start + step * Self::PER_STEP, Vec::new());
            let parts = spread.parts(first..first + target.len());
            let mut weave = |(pe, offsets), part: &[T]| {
                spread.for_each_run(pe, offsets, |index, at, len| {
                    target[index - first..][..len].copy_from_slice(&part[at..][..len]);
                });
            };
            for (pe, offsets) in parts {
                if let Some(reach) = self.reach(pe, Access::Read, one_sided)? {
                    self.count_direct(pe, offsets.len());
                    // SAFETY: the reach is leave to do so.
                    weave((pe, offsets.clone()), unsafe { &*reach.at(&offsets) });
                } else if one_sided {
                    calls.push(((pe, offsets.clone()), self.shard.data.at(pe).get_async(offsets.start, offsets.len())));
                } else {
                    let call = self.team().call_async(pe, Read(self.shard.clone(), offsets.clone()));
                    calls.push(((pe, offsets), call.map(self.rt(), |part| part.0)));
                }
            }
            finish_all(calls, |place, part| weave(place, &part)).await?;
        }
        Ok(())
    }

    /// The team's lock is the caller's concern, and so is whether the mode allows it.
    pub(super) async fn write(&self, start: usize, source: &[T]) -> Result<()> {
        let (spread, one_sided) = (self.shard.spread, self.rules.are_one_sided());
        let start = self.check_range(start, source.len())?;
        for (step, source) in source.chunks(Self::PER_STEP).enumerate() {
            if step > 0 {
                yield_now(self.rt()).await?;
            }
            let (first, mut calls) = (start + step * Self::PER_STEP, Vec::new());
            for (pe, offsets) in spread.parts(first..first + source.len()) {
                let unweave = |part: &mut [T]| {
                    spread.for_each_run(pe, offsets.clone(), |index, at, len| {
                        part[at..][..len].copy_from_slice(&source[index - first..][..len]);
                    });
                };
                if let Some(reach) = self.reach(pe, Access::Write, one_sided)? {
                    self.count_direct(pe, offsets.len());
                    // SAFETY: the reach is leave to do so.
                    unweave(unsafe { &mut *reach.at(&offsets) });
                    continue;
                }
                let mut part = bytemuck::zeroed_vec(offsets.len());
                unweave(&mut part);
                let call = match one_sided {
                    true => self.shard.data.at(pe).put_async(offsets.start, part).map(self.rt(), drop),
                    false => self.team().call_async(pe, Write(self.shard.clone(), offsets.start, Plain(part))),
                };
                calls.push(((), call));
            }
            finish_all(calls, |(), ()| ()).await?;
        }
        if one_sided { self.rt().quiet_all_async().await } else { Ok(()) }
    }

    pub(super) async fn get(&self, start: usize, len: usize) -> Result<Vec<T>> {
        self.check_range(start, len)?;
        let (_lock, mut target) = (self.lock(Access::Read).await?, pages::zeroed(len));
        self.read(start, &mut target).await.map(|()| target)
    }

    #[track_caller]
    pub(super) fn get_async(&self, start: usize, len: usize) -> Pending<Vec<T>> {
        let view = self.clone();
        Pending::begin(self.rt(), async move { view.get(start, len).await })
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
        self.view.wait("put", self.view.put(index, source))
    }

    /// Starts a [`put`](Self::put), and gives `source` back.
    #[track_caller]
    pub fn put_async(&self, index: usize, source: Vec<T>) -> Pending<Vec<T>> {
        let view = self.view.clone();
        Pending::begin(self.view.rt(), async move { view.put(index, &source).await.map(|()| source) })
    }
}
