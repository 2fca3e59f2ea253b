//! One PE's state of an array, and a window on the whole that knows nothing of the mode's type.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU8};

use super::global::TeamLock;
use super::layout::{Place, Simple, Spread};
use super::mode::Rules;
use super::{Array, Layout};
use crate::base::{Base, Boxed, Progress};
use crate::lifetimes::Handle;
use crate::region::{self, Access};
use crate::runtime::Runtime;
use crate::rwlock::{Mark, Permit, RwLocks, Scope, Words};
use crate::team::{Call, CollectiveOp};
use crate::{DistributedLockGuard, Element, Error, Result, SharedRegion, Team};

/// The region is nobody else's, so the rules of the mode are all that governs its elements. It knows their type only at run
/// time, so that most of an array's code is compiled once.
pub(super) struct Shard {
    pub(super) data: SharedRegion<u8>,
    /// The type of an element, and its size.
    pub(super) element: TypeId,
    pub(super) size: usize,
    /// The length of PE 0's part, which is the longest.
    pub(super) longest: usize,
    pub(super) locks: RwLocks,
    pub(super) spread: Spread,
    /// These two are copies, which spare a single load a chain of pointers. The fewer its instructions, the more of its cache misses overlap.
    simple: Option<Simple>,
    pub(super) base: Arc<Base>,
    pub(super) len: usize,
    /// This PE's first element, and how many it has. Unlike the region's calls, it serves after the job has ended too.
    own: (*mut u8, usize),
    /// This PE's lock.
    own_lock: *const Words,
    /// A run of the PEs that are mapped here, this one among them: the first one's rank, and each one's part.
    near: (usize, Box<[Near]>),
    /// The [`kind`] of the rules that every handle follows.
    kind: AtomicU8,
    /// How many `Array`s there are on this PE.
    handles: AtomicIsize,
}

/// The first element of a PE's part, and its lock.
#[derive(Clone, Copy)]
pub(super) struct Near(pub(super) *mut u8, *const Words);

// SAFETY: `own` and `near` point into `data`, and are followed only as the mode allows; the words are atomics of `locks`.
unsafe impl Send for Shard {}
// SAFETY: as above.
unsafe impl Sync for Shard {}
// SAFETY: as above.
unsafe impl Sync for Near {}

/// Rules of one kind can be mixed without a data race.
#[inline]
fn kind(rules: Rules) -> u8 {
    (if rules == Rules::GloballyLocked { Rules::Locked } else { rules }) as u8
}

impl CollectiveOp<'_> {
    pub(super) async fn array<T: Element>(&mut self, len: usize, layout: Layout) -> Result<Array<T>> {
        let element = (TypeId::of::<T>(), size_of::<T>(), type_name::<Array<T>>());
        let shard = self.shard(Call::new("array").of_elements::<T>(), element, region::layout::<T>, len, layout);
        Ok(Array::new(shard.await?, 0, len))
    }

    /// `room` says what so many elements take, at an alignment.
    fn shard(
        &mut self,
        call: Call,
        (element, size, name): (TypeId, usize, &'static str),
        room: fn(usize, usize) -> Result<std::alloc::Layout>,
        len: usize,
        layout: Layout,
    ) -> Boxed<'_, Handle<Shard>> {
        let cyclic = |block| call.with(&["length", "cyclic with block size"], [len as i64, block]);
        let call = match layout {
            Layout::Block => call.with(&["length"], [len as i64]),
            Layout::Cyclic => cyclic(1),
            Layout::BlockCyclic(block) => cyclic(block.min(isize::MAX as usize) as i64),
        };
        let me = self.team.my_pe();
        Box::pin(async move {
            let Some(spread) = Spread::new(layout, len, self.team.num_pes()) else {
                return self.refuse(call, "a block must hold an element").await;
            };
            self.agree_after_reaping(call).await?;
            let longest = spread.part(0, 0..len).len();
            let room = room(longest, 1)?;
            let data = self.region_within::<u8>(call, room.size(), room.align()).await?;
            let locks = RwLocks::new(self, call, name).await?;
            let part = |pe| Some(Near(data.at(pe).mapped().ok()??, std::ptr::from_ref(locks.of(pe).ok()??)));
            let lowest = me - (0..me).rev().map_while(part).count();
            let near = (lowest, Box::from_iter((lowest..self.team.num_pes()).map_while(part)));
            // A PE finds its own part, unless the job has ended.
            let Near(first, own_lock) = near.1.get(me - lowest).copied().ok_or_else(|| self.rt.ending())?;
            let (own, kind, handles) = ((first, spread.part(me, 0..len).len()), kind(Rules::Locked).into(), 0.into());
            let (simple, base) = (spread.simple(), self.rt.base.clone());
            let shard = Shard {
                data,
                element,
                size,
                longest,
                locks,
                spread,
                simple,
                base,
                len,
                own,
                own_lock,
                near,
                kind,
                handles,
            };
            self.publish(call, shard).await
        })
    }
}

impl Shard {
    pub(super) fn count_handle(&self, change: isize) {
        self.handles.fetch_add(change, SeqCst);
    }

    /// How many handles and guards the program has on this PE.
    pub(super) fn users(&self) -> usize {
        self.handles.load(SeqCst) as usize + self.locks.holds()
    }

    #[inline]
    pub(super) fn allows(&self, rules: Rules) -> bool {
        self.kind.load(Relaxed) == kind(rules)
    }

    pub(super) fn set_rules(&self, rules: Rules) {
        self.kind.store(kind(rules), Relaxed);
    }

    /// Some of this PE's elements.
    ///
    /// # Panics
    /// If there are not that many.
    #[inline]
    pub(super) fn own<T: Element>(&self, offsets: Range<usize>) -> *mut [T] {
        assert!(self.element == TypeId::of::<T>(), "the request is for another type");
        std::ptr::slice_from_raw_parts_mut(self.own_bytes(offsets.clone()).cast(), offsets.len())
    }

    /// Their bytes.
    #[inline]
    pub(super) fn own_bytes(&self, offsets: Range<usize>) -> *mut [u8] {
        assert!(offsets.start <= offsets.end && offsets.end <= self.own.1, "the request is outside the array");
        std::ptr::slice_from_raw_parts_mut(
            self.own.0.wrapping_add(offsets.start * self.size),
            offsets.len() * self.size,
        )
    }

    /// [`Spread::locate`], with no jump table and little code.
    #[inline(always)]
    pub(super) fn locate(&self, index: usize) -> (usize, usize) {
        #[inline(never)]
        fn in_blocks(spread: &Spread, index: usize) -> (usize, usize) {
            spread.locate(index)
        }

        if let Some(simple) = &self.simple { simple.locate(index) } else { in_blocks(&self.spread, index) }
    }

    /// The first element of `pe` and its lock, if they are known to be mapped here.
    #[inline(always)]
    pub(super) fn near(&self, pe: usize) -> Option<(*mut u8, &Words)> {
        let &Near(first, lock) = self.near.1.get(pe.wrapping_sub(self.near.0))?;
        // SAFETY: `locks` keeps it mapped.
        Some((first, unsafe { &*lock }))
    }

    /// Every PE's part, if all are mapped here.
    #[inline]
    pub(super) fn parts(&self) -> Option<&[Near]> {
        Some(&*self.near.1).filter(|parts| parts.len() == self.locks.team().num_pes())
    }

    /// A number that grows whenever a mapped part's lock has a writer, or `None` while one has.
    pub(super) fn version(&self) -> Option<u64> {
        // SAFETY: `locks` keeps them mapped.
        self.near.1.iter().try_fold(0u64, |sum, part| Some(sum.wrapping_add(unsafe { &*part.1 }.version()?)))
    }

    #[inline(always)]
    pub(super) fn own_lock(&self) -> &Words {
        // SAFETY: `locks` keeps it mapped.
        unsafe { &*self.own_lock }
    }

    #[inline]
    pub(super) fn all_own<T: Element>(&self) -> *mut [T] {
        self.own(0..self.own.1)
    }
}

/// `len` elements from the index `start`, which lie inside the array.
#[derive(Clone)]
pub(super) struct RawView {
    pub(super) shard: Handle<Shard>,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) rules: Rules,
    /// The team's lock, if this came from a guard.
    pub(super) lock: Option<Arc<TeamLock>>,
}

/// One whose elements are of type `T`.
pub(super) struct View<T>(pub(super) RawView, pub(super) PhantomData<fn() -> T>);

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> Deref for View<T> {
    type Target = RawView;

    #[inline(always)]
    fn deref(&self) -> &RawView {
        &self.0
    }
}

impl<T> DerefMut for View<T> {
    fn deref_mut(&mut self) -> &mut RawView {
        &mut self.0
    }
}

impl<T: Element> View<T> {
    /// See [`reach_bytes`](RawView::reach_bytes).
    #[inline(always)]
    pub(super) fn reach(&self, pe: usize, access: Access, one_sided: bool) -> Result<Option<Reach<'_, T>>> {
        Ok(self.reach_bytes(pe, access, one_sided)?.map(|Reach { elements, permit }| Reach {
            elements: std::ptr::slice_from_raw_parts_mut(elements.cast(), self.shard.longest),
            permit,
        }))
    }
}

/// A PE's elements, with leave to touch them here and now.
pub(super) struct Reach<'a, T> {
    pub(super) elements: *mut [T],
    pub(super) permit: Option<Permit<'a>>,
}

impl<T> Reach<'_, T> {
    pub(super) fn at(&self, offsets: &Range<usize>) -> *mut [T] {
        assert!(offsets.end <= self.elements.len());
        std::ptr::slice_from_raw_parts_mut(self.elements.cast::<T>().wrapping_add(offsets.start), offsets.len())
    }
}

impl RawView {
    #[inline(always)]
    pub(super) fn team(&self) -> &Team {
        self.shard.locks.team()
    }

    #[inline(always)]
    pub(super) fn rt(&self) -> &Runtime {
        &self.team().rt
    }

    #[inline(always)]
    pub(super) fn locate(&self, index: usize) -> Result<(usize, usize)> {
        if index < self.len { Ok(self.shard.locate(self.start + index)) } else { Err(self.outside(index, 1)) }
    }

    #[cold]
    pub(super) fn outside(&self, start: usize, len: usize) -> Error {
        Error::OutOfBounds { start, len, size: self.len, call: None }
    }

    pub(super) fn place(&self) -> Place {
        Place { spread: self.shard.spread, start: self.start, pe: self.team().my_pe() }
    }

    /// The offsets of the elements that `pe` has.
    pub(super) fn part(&self, pe: usize) -> Range<usize> {
        self.shard.spread.part(pe, self.start..self.start + self.len)
    }

    /// The elements of `pe`, if they are mapped here and, unless the access is `one_sided`, its lock is free.
    #[inline(always)]
    pub(super) fn reach_bytes(&self, pe: usize, access: Access, one_sided: bool) -> Result<Option<Reach<'_, u8>>> {
        let Some(first) = self.shard.data.at(pe).mapped()? else { return Ok(None) };
        let permit = if one_sided { None } else { self.shard.locks.try_acquire(pe, access)? };
        let elements = std::ptr::slice_from_raw_parts_mut(first, self.shard.data.len());
        Ok((one_sided || permit.is_some()).then_some(Reach { elements, permit }))
    }

    /// Adds `count` elements of `pe` that were reached in place to the statistics, if they are kept.
    #[inline(always)]
    pub(super) fn count_direct(&self, pe: usize, count: usize) {
        self.rt()
            .observer
            .count(move |tally| tally.direct(self.team().state().hierarchy.all.pes[pe], count * self.shard.size));
    }

    /// Fails if this thread may not block on the array.
    #[inline]
    pub(super) fn check_may_wait(&self, call: &'static str) -> Result<()> {
        if self.rules == Rules::GloballyLocked {
            self.shard.locks.check_may_wait(call, Scope::Global)?;
        }
        self.shard.locks.check_may_wait(call, Scope::Local)
    }

    /// Blocks on an operation.
    #[track_caller]
    pub(super) fn wait<R>(&self, call: &'static str, operation: impl Future<Output = Result<R>>) -> Result<R> {
        let _mark = self.begin_blocking(call)?;
        self.rt().wait(call, operation)
    }

    /// A blocking call may run the program's iterators and closures while it has the team's lock. This keeps them from
    /// waiting for it.
    pub(super) fn begin_blocking(&self, call: &'static str) -> Result<Option<Mark>> {
        self.check_may_wait(call)?;
        Ok((self.rules == Rules::GloballyLocked).then(|| Mark::new(self.locks(), Scope::Global)))
    }

    pub(super) fn locks(&self) -> Handle<RwLocks> {
        self.shard.project(|shard| &shard.locks)
    }

    /// Takes the team's lock, if the mode has one.
    pub(super) async fn lock(&self, access: Access) -> Result<Option<DistributedLockGuard>> {
        if self.rules != Rules::GloballyLocked {
            return Ok(None);
        }
        self.lock_globally(access).await.map(Some)
    }

    fn lock_globally(&self, access: Access) -> Boxed<'_, DistributedLockGuard> {
        Box::pin(async move { self.shard.locks.global.request(access, std::panic::Location::caller())?.await })
    }
}
