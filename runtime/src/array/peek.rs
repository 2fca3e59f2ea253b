//! Loading one element, or a few, without their PE's lock, which works whenever no writer has that lock meanwhile.
//!
//! Such a load does not queue behind writers that wait. So a thread with a read guard can make one: those writers may be
//! waiting for it, directly or through a peer that does the same.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use bytemuck::bytes_of;
use lamellae_core::racy;
use serde::{Deserialize, Serialize};

use super::mode::Rules;
use super::plain::Plain;
use super::shard::{Shard, View};
use crate::base::{Wakeup, check_may_wait, may_wait};
use crate::lifetimes::Handle;
use crate::rwlock::Words;
use crate::{Am, Element, Result, World};

/// # Safety
/// `element` must be valid, and written only under `lock`, or as a whole word while that is open.
#[inline(always)]
unsafe fn read<T: Element>(lock: &Words, element: *const T) -> Option<T> {
    // SAFETY: the caller's promise.
    lock.unless_written(|| unsafe { read_racing(element) })
}

/// # Safety
/// `element` must be valid. Others may be writing it.
#[inline(always)]
pub(super) unsafe fn read_racing<T: Element>(element: *const T) -> T {
    let mut copy = T::zeroed();
    // SAFETY: the caller's promise.
    unsafe { racy::copy_one(element, &raw mut copy) };
    copy
}

/// A longer range is worth closing an open lock for.
const FEW_WORDS: usize = 64;

/// Reads words that others may be updating, and then again. If none differs, they were all so at one moment, unless one has
/// changed and changed back.
///
/// # Safety
/// `source` must be valid for as many elements as `target` has.
unsafe fn read_steady<T: Element>(source: *const T, target: &mut [T]) -> Option<()> {
    // SAFETY: the caller's promise.
    let word = |at| unsafe { read_racing(source.add(at)) };
    target.iter_mut().enumerate().for_each(|(at, element)| *element = word(at));
    fence(Acquire);
    target.iter().enumerate().all(|(at, element)| bytes_of(element) == bytes_of(&word(at))).then_some(())
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Peek<T>(Handle<Shard>, usize, PhantomData<T>);

impl<T: Element> Am for Peek<T> {
    type Output = Plain<T>;

    async fn run(self, world: &World) -> Plain<T> {
        let Self(shard, offset, _) = &self;
        // SAFETY: `own` checks the offset, and only a handle whose mode has every writer take the lock sends this.
        let look =
            || Ok(unsafe { read(shard.own_lock(), shard.own::<T>(*offset..offset.saturating_add(1)).cast::<T>()) });
        // This fails only when the job has ended, and then no reply leaves.
        let found = world.rt.until(Wakeup::Poll, || "for a writer of its part of an array".into(), look).await;
        Plain(found.into_iter().collect())
    }
}

impl Shard {
    /// Whether an access needs no record and no error.
    #[inline(always)]
    fn is_unwatched(&self) -> bool {
        !self.base.has_ended() && self.base.observer.recorder().is_none()
    }
}

impl<T: Element> View<T> {
    /// Whether mapped elements may be used at once: that needs no team's lock, no record and no error.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.rules != Rules::GloballyLocked && self.shard.is_unwatched()
    }

    /// For a blocking call: the element at `index`, if it is mapped here and nothing is in the way. No branch depends on which PE
    /// has it. `rules` are this view's, as a constant.
    #[inline(always)]
    pub(super) fn peek_near(&self, rules: Rules, index: usize) -> Option<T> {
        debug_assert_eq!(rules, self.rules);
        (index < self.len && rules != Rules::GloballyLocked && self.shard.is_unwatched()).then_some(())?;
        // If this PE's lock has a writer, that may be the caller, which is to be told.
        (rules != Rules::Locked || may_wait() && !self.shard.own_lock().is_written()).then_some(())?;
        let (pe, offset) = self.shard.locate(self.start + index);
        // SAFETY: the index is in the view, and nobody writes to a frozen one.
        unsafe {
            match rules {
                Rules::Frozen => Some(self.shard.near(pe)?.0.cast::<T>().add(offset).read()),
                _ => self.peek_at(pe, offset),
            }
        }
    }

    /// # Safety
    /// `offset` must be that of an element of `pe`.
    #[inline(always)]
    pub(super) unsafe fn peek_at(&self, pe: usize, offset: usize) -> Option<T> {
        let (first, lock) = self.shard.near(pe)?;
        // SAFETY: the caller's promise. If the mode lets a writer do without the lock, it rules out this race.
        unsafe { read(lock, first.cast::<T>().add(offset)) }
    }

    /// Fills a short `target` from `index` on, if one mapped PE has that range and nothing is in the way. Otherwise it may
    /// leave anything there.
    #[inline]
    pub(super) fn peek_range(&self, index: usize, target: &mut [T]) -> Option<()> {
        let (pe, offset) = self.short_run(index, target.len()).filter(|_| self.is_plain())?;
        let (first, lock) = self.shard.near(pe)?;
        if lock.is_open() && target.len() <= FEW_WORDS {
            // SAFETY: they are that PE's elements, as in `peek_at`.
            return lock.unless_written(|| unsafe { read_steady(first.cast::<T>().add(offset), target) }).flatten();
        }
        let (source, target) = (first.wrapping_add(offset * size_of::<T>()), bytemuck::cast_slice_mut::<T, u8>(target));
        // SAFETY: they are that PE's elements, as in `peek_at`; and this copy may race.
        let copy = || unsafe { racy::copy(source, target.as_mut_ptr(), target.len()) };
        // In such a mode no update runs beside a read, and no read would ever close an open lock.
        if self.rules.are_one_sided() { lock.unless_written(copy) } else { lock.unless_changed(copy) }
    }

    /// The element at `index`, unless it has to be loaded under its PE's lock.
    #[track_caller]
    pub(super) fn peek(&self, index: usize) -> Result<Option<T>> {
        if self.rules != Rules::Locked {
            return Ok(None);
        }
        let (locks, is_guarded) = (&self.shard.locks, self.shard.locks.is_read_here()?);
        if is_guarded { check_may_wait("load") } else { self.check_may_wait("load") }?;
        let (pe, offset) = self.locate(index)?;
        if let Some((lock, first)) = locks.of(pe)?.zip(self.shard.data.at(pe).mapped()?)
            // SAFETY: it is an element of that PE's, and in this mode every writer takes the lock.
            && let Some(element) = unsafe { read(lock, first.cast::<T>().add(offset)) }
        {
            self.count_direct(pe, 1);
            return Ok(Some(element));
        }
        if !is_guarded {
            return Ok(None);
        }
        Ok(self.team().call(pe, Peek::<T>(self.shard.clone(), offset, PhantomData))?.0.pop())
    }
}
