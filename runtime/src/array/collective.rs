//! What all of an array's PEs do to it together: reductions and changes in place, and the start of a [scan](super::scan).

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::indices::Indices;
use super::mode::Rules;
use super::shard::{RawView, View};
use super::{Array, Mode, Writable};
use crate::base::{Boxed, CallSite, Inside, Place};
use crate::region::Access;
use crate::rwlock::{RawGuard, Scope};
use crate::team::{Call, CollectiveOp, pairwise, spawn_collective};
use crate::{DistributedLockGuard, Element, Op, Pending, Result, Team, pages};

/// An `Option` that collectives can carry.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Maybe<T> {
    value: T,
    state: u8,
}

/// The states of a [`Maybe`] but zero, which is for nothing. A failure outweighs any value.
const SOME: u8 = 1;
const FAILED: u8 = 2;

// SAFETY: it is packed, and both fields are plain data.
unsafe impl<T: Pod> Zeroable for Maybe<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Pod for Maybe<T> {}

impl<T: Pod> Maybe<T> {
    pub(super) fn new(value: Option<T>) -> Self {
        value.map_or_else(Self::zeroed, |value| Self { value, state: SOME })
    }

    pub(super) fn get(self) -> Option<T> {
        (self.state == SOME).then_some(self.value)
    }
}

/// An operator that passes over what is missing.
pub(super) struct Present<O>(pub(super) O);

impl<T: Pod, O: Op<T>> Op<Maybe<T>> for Present<O> {
    fn combine(&self, left: Maybe<T>, right: Maybe<T>) -> Maybe<T> {
        match left.get().zip(right.get()) {
            Some((left, right)) => Maybe::new(Some(self.0.combine(left, right))),
            None => std::cmp::max_by_key(left, right, |maybe| maybe.state),
        }
    }
}

/// The `pe`th of `pes` runs of nearly equal length that make up `0..len`, cut as a block layout is.
pub(super) fn share(len: usize, pe: usize, pes: usize) -> Range<usize> {
    let [start, end] = [pe, pe + 1].map(|pe| len.div_ceil(pes).saturating_mul(pe).min(len));
    start..end
}

impl<T: Element> View<T> {
    /// The signature of a collective on these elements.
    pub(super) fn call(&self, name: &'static str) -> Call {
        let place = [self.shard.number(), self.start as i64, self.len as i64];
        Call::new(name).of::<T>().with(&["array number", "start", "length"], place)
    }

    /// Adds these elements to the signature of a collective of `team` on others.
    pub(super) fn beside(&self, call: Call, team: &Team) -> Call {
        if team.shares_objects_of(self.team()) {
            call.beside(self.team(), self.shard.number(), self.start)
        } else {
            call
        }
    }

    /// Runs a collective and waits for it.
    #[track_caller]
    pub(super) fn run<R>(
        &self,
        name: &'static str,
        body: impl AsyncFnOnce(&mut CollectiveOp<'_>) -> Result<R>,
    ) -> Result<R> {
        let _mark = self.begin_blocking(name)?;
        self.team().run(name, body)
    }

    /// The offsets of this PE's [`share`] of the indices, if it has all of those elements.
    pub(super) fn own_share(&self) -> Option<Range<usize>> {
        Indices::Run(share(self.len, self.team().my_pe(), self.team().num_pes())).offsets_in(self)
    }

    /// Calls `visit` on some of this PE's elements, under its lock if the mode needs that.
    pub(super) async fn with_own<R>(&self, offsets: Range<usize>, visit: impl FnOnce(&[T]) -> R) -> Result<R> {
        let _permit =
            if self.rules.are_one_sided() { None } else { Some(self.shard.locks.acquire(Access::Read).await?) };
        let _inside = Inside::new(Place::Array);
        // SAFETY: the lock is held, or the mode says that nobody is writing.
        Ok(visit(unsafe { &*self.shard.own(offsets) }))
    }

    /// The same, if that needs no waiting. `visit` must not run the program's code.
    #[inline]
    pub(super) fn try_with_own<R>(&self, offsets: Range<usize>, visit: impl FnOnce(&[T]) -> R) -> Option<R> {
        (self.rules != Rules::GloballyLocked).then_some(())?;
        let reach = self.reach(self.team().my_pe(), Access::Read, self.rules.are_one_sided()).ok()??;
        // SAFETY: the reach is leave to do so.
        Some(visit(unsafe { &*reach.at(&offsets) }))
    }
}

impl CollectiveOp<'_> {
    /// Waits until every PE has made `call`, and then until the first has the team's lock for all, if there is one.
    pub(super) fn enter<'a>(
        &'a mut self,
        call: Call,
        view: &'a RawView,
        access: Access,
    ) -> Boxed<'a, Option<DistributedLockGuard>> {
        Box::pin(async move {
            if view.rules != Rules::GloballyLocked {
                return self.agree(call).await.map(|()| None);
            }
            // A PE that calls through a guard takes no lock, and would get out of step.
            self.agree(Call::new("a collective on a GlobalLock array with no guard")).await?;
            self.agree(call).await?;
            let lock = if self.team.my_pe() == 0 { view.lock(access).await? } else { None };
            self.agree(call).await.map(|()| lock)
        })
    }

    /// Combines the values of those PEs that have one. If one has failed instead, all do.
    pub(super) async fn reduce_present<T: Element, O: Op<T>>(
        &mut self,
        call: Call,
        mine: Result<Option<T>>,
        op: O,
    ) -> Result<Option<T>> {
        let call = call.midway();
        let mut all = [mine.as_ref().map_or(Maybe { value: T::zeroed(), state: FAILED }, |&mine| Maybe::new(mine))];
        self.all_reduce_slice(call, None, &mut all, &Present(op)).await?;
        if all[0].state == FAILED { self.settle(call, "the iteration", mine).await } else { Ok(all[0].get()) }
    }

    async fn reduce_array<T: Element, O: Op<T>>(&mut self, view: &View<T>, op: O) -> Result<Option<T>> {
        let call = view.call("reduce").by::<O>();
        let _lock = self.enter(call, view, Access::Read).await?;
        let mine = view.with_own(view.part(self.team.my_pe()), |own| pairwise::fold(own, &op)).await?;
        self.reduce_present(call, Ok(mine), op).await
    }

    /// This PE's block of the indices, whatever the layout, and the elements that it holds.
    pub(super) async fn read_share<T: Element>(&self, view: &View<T>) -> Result<(usize, Vec<T>)> {
        let indices = share(view.len, self.team.my_pe(), self.team.num_pes());
        let mut values = pages::zeroed(indices.len());
        view.read(indices.start, &mut values).await.map(|()| (indices.start, values))
    }
}

#[cfg(feature = "files")]
impl<T: Element, M: Mode> Array<T, M> {
    /// The signature of the collective `name`, and whether this thread may use the elements.
    pub(crate) fn prepare(&self, name: &'static str) -> (Call, Result<()>) {
        (self.view.call(name), self.view.check_may_wait(name))
    }
}

/// Collectives. Every PE of the team must make the same call on the same elements. It sees all that the PEs' earlier
/// calls did.
impl<T: Element, M: Mode> Array<T, M> {
    /// Combines all the elements with `op`, such as [`Sum`](crate::Sum) or a closure, and gives every PE the result;
    /// `None` if there are no elements. Floating-point numbers are summed pairwise. Collective.
    #[doc(alias = "sum")]
    #[track_caller]
    pub fn reduce<O: Op<T>>(&self, op: O) -> Result<Option<T>> {
        self.view.run("reduce", async |coll| coll.reduce_array(&self.view, op).await)
    }

    /// Starts a [`reduce`](Self::reduce).
    #[track_caller]
    pub fn reduce_async<O: Op<T> + Send>(&self, op: O) -> Pending<Option<T>> {
        let array = self.unmarked();
        spawn_collective!(self.team(), |coll| coll.reduce_array(&array.into_view(), op))
    }
}

/// Collectives that change the elements. What they did is visible everywhere when they return.
impl<T: Element, M: Writable> Array<T, M> {
    /// Replaces each element with the combination of those up to and including it, in order. With [`Sum`](crate::Sum) it
    /// is a prefix sum. Collective.
    #[doc(alias = "prefix_sum")]
    #[track_caller]
    pub fn scan<O: Op<T> + Clone>(&self, op: O) -> Result<()> {
        self.view.run("scan", async |coll| coll.scan_array(&self.view, op).await)
    }

    /// Starts a [`scan`](Self::scan).
    #[track_caller]
    pub fn scan_async<O: Op<T> + Clone + Send>(&self, op: O) -> Pending<()> {
        let array = self.unmarked();
        spawn_collective!(self.team(), |coll| coll.scan_array(&array.into_view(), op))
    }

    /// Has each PE call `change` with the index of each of its elements, and the element. Collective.
    ///
    /// Other operations on a PE's elements wait meanwhile, so `change` must not use this array.
    #[doc(alias = "iter_mut", alias = "fill")]
    #[track_caller]
    pub fn for_each_mut(&self, mut change: impl FnMut(usize, &mut T)) -> Result<()> {
        let (view, call) = (&self.view, self.view.call("for_each_mut"));
        let _lock = view.run("for_each_mut", async |coll| coll.enter(call, view, Access::Write).await)?;
        let hold = RawGuard::take(&view.locks(), "for_each_mut", Scope::Local, Access::Write)?;
        // SAFETY: the lock is held, and whatever does not take it is ruled out by the mode.
        let own = unsafe { &mut *view.shard.own(view.part(self.team().my_pe())) };
        view.shard.spread.for_each_run(self.team().my_pe(), view.part(self.team().my_pe()), |first, at, len| {
            (first - view.start..).zip(&mut own[at..][..len]).for_each(|(index, element)| change(index, element));
        });
        drop(hold);
        self.team().run("for_each_mut", async |coll| coll.agree(call.midway()).await)
    }

    /// Has each PE call `change` with each of its elements, and the element of `other` at the same index, as that was
    /// before the call. `other` must have an element for every index. Collective.
    ///
    /// If the two have one length and layout, this is a loop over two slices; otherwise each PE copies what it needs, and
    /// may go piece by piece. Other operations on a PE's elements wait while `change` runs, so `change` must not use either array.
    ///
    /// ```
    /// # use lamellae::array::Layout;
    /// # lamellae::run(|world| {
    /// let (x, y) = (world.array::<f64>(4, Layout::Block)?, world.array::<f64>(4, Layout::Block)?);
    /// x.for_each_mut(|index, x| *x = index as f64)?;
    /// y.zip_mut(&x, |y, x| *y += 2.0 * x)?;
    /// assert_eq!(y.to_vec()?, [0.0, 2.0, 4.0, 6.0]);
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[doc(alias = "axpy")]
    #[track_caller]
    pub fn zip_mut<U: Element, N: Mode>(&self, other: &Array<U, N>, mut change: impl FnMut(&mut T, U)) -> Result<()> {
        let (view, theirs, me) = (&self.view, &other.view, self.team().my_pe());
        // Elements that this call may change, or that need a lock of the whole team, are copied before it starts.
        let is_copied = theirs.rules == Rules::GloballyLocked || theirs.shard.id() == view.shard.id();
        // Then the PEs meet twice more, so they have to agree on that.
        let is_plain = !is_copied && view.rules != Rules::GloballyLocked;
        let call = view.call(if is_plain { "zip_mut" } else { "zip_mut (with a copy or the team's lock)" });
        let call = theirs.beside(call, self.team());
        let (offsets, is_beside) = (view.part(me), view.place() == theirs.place() && !is_copied);
        let load = |offsets| Indices::Own(view.place(), offsets).load("zip_mut", other);
        let fits = if other.len() < self.len() {
            Err(CallSite::new("zip_mut").blame(theirs.outside(0, self.len())))
        } else {
            Ok(())
        };
        let settle = |outcome| view.run("zip_mut", async |coll| coll.settle(call, "`zip_mut`", outcome).await);
        settle(fits.and_then(|()| theirs.check_may_wait("zip_mut")).map(|()| Vec::new()))?;
        let (mut copy, mut _lock) = (Vec::new(), None);
        if !is_plain {
            copy = settle(if is_copied && !offsets.is_empty() { load(offsets.clone()) } else { Ok(Vec::new()) })?;
            _lock = view.run("zip_mut", async |coll| coll.enter(call, view, Access::Write).await)?;
        }
        let take = |locks, access| RawGuard::take(&locks, "zip_mut", Scope::Local, access);
        let step = if is_beside || is_copied { usize::MAX } else { pages::CACHED / size_of::<U>() + 1 };
        let outcome = offsets.clone().step_by(step).try_for_each(|first| {
            let some = first..offsets.end.min(first.saturating_add(step));
            // No lock is held while it waits for other PEs.
            if !is_beside && !is_copied {
                copy = load(some.clone())?;
            }
            let _own = take(view.locks(), Access::Write)?;
            let _theirs = is_beside.then(|| take(theirs.locks(), Access::Read)).transpose()?;
            // SAFETY: the locks are held, they are those of two arrays, and whatever does not take them is ruled out by the modes.
            let (own, others) = unsafe {
                (&mut *view.shard.own(some.clone()), if is_beside { &*theirs.shard.own(some) } else { &copy[..] })
            };
            own.iter_mut().zip(others).for_each(|(element, &other)| change(element, other));
            Ok(())
        });
        self.team().run("zip_mut", async |coll| coll.settle(call.midway(), "`zip_mut`", outcome).await)
    }
}
