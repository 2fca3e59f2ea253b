//! Distributed arrays.
//!
//! An [`Array`] has one range of indices, whose elements are spread over the PEs of a team by a [`Layout`]. Its
//! [`Mode`] says who may touch them, and how.
//!
//! ```
//! use lamellae::Sum;
//! use lamellae::array::{Layout, ReadOnly};
//! use lamellae::update::Add;
//!
//! # lamellae::run(|world| {
//! let counts = world.array::<u64>(10, Layout::Cyclic)?;
//! counts.batch_update(Add, [3, 1, 4, 1, 5].map(|index| (index, 1)))?; // sorted by owner and packed for you
//! let pes = world.num_pes() as u64;
//! assert_eq!(counts.reduce(Sum)?, Some(5 * pes));
//!
//! let counts = counts.into_mode::<ReadOnly>()?;
//! assert_eq!(counts.batch_load([1, 2])?, [2 * pes, 0]);
//! # Ok::<(), lamellae::Error>(()) }).unwrap();
//! ```

mod buckets;
mod collect;
mod collective;
mod elements;
mod global;
mod index;
mod indices;
mod intake;
mod items;
mod iter;
mod layout;
mod loads;
mod locks;
mod mode;
mod peek;
mod plain;
mod plan;
mod ranges;
mod replay;
mod request;
mod routes;
mod scan;
mod shard;
mod singly;
mod sort;
mod strategy;
mod tables;
mod values;
mod word;

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

pub use global::GlobalGuard;
use global::{Borrowed, TeamLock};
pub use index::{Index, Request};
pub use items::Item;
pub use iter::Iter;
pub use layout::Layout;
pub use mode::{Atomic, GlobalLock, LocalLock, Mode, ReadLocked, ReadOnly, SafeMode, Unchecked, Writable};
#[cfg(feature = "grid")]
pub(crate) use plain::Plain;
pub use plan::Plan;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use shard::{RawView, Shard, View};
pub use values::Values;

use crate::base::CallSite;
use crate::lifetimes::Handle;
use crate::region::sub_range;
use crate::rwlock::Mark;
use crate::team::{Private, collective};
use crate::{Element, Result, Team};

/// An array that is spread over the PEs of a team. Make one with [`Team::array`].
///
/// Any PE may use any element without its owner's program taking part, and what a call did is visible everywhere when it
/// returns. Calls wait as [`Team::call`] does, so a handler must await their `_async` forms.
///
/// This is a handle: clone it, or send it to the team's members inside a message. The memory is freed when the last
/// handle anywhere has gone.
#[must_use]
pub struct Array<T, M = Atomic> {
    view: View<T>,
    /// If this came from a guard that a thread blocked for, it keeps that thread from waiting for the lock again.
    mark: Option<Arc<Mark>>,
    mode: PhantomData<fn() -> M>,
}

impl Team {
    collective! {
        /// Makes an array of `len` zeroed elements in all, in the [`Atomic`] mode. Collective.
        fn array, array_async [T: Element](len: usize, layout: Layout) -> Array<T>;
    }
}

impl<T: Element, M: Mode> Array<T, M> {
    fn new(shard: Handle<Shard>, start: usize, len: usize) -> Self {
        shard.count_handle(1);
        Self {
            view: View(RawView { shard, start, len, rules: M::rules(Private), lock: None }, PhantomData),
            mark: None,
            mode: PhantomData,
        }
    }

    /// Another handle to the same elements, in the mode `N`.
    fn as_mode<N: Mode>(&self) -> Array<T, N> {
        self.derive(0..self.view.len)
    }

    /// Another handle to some of the elements. It keeps the lock that this one does.
    fn derive<N: Mode>(&self, range: Range<usize>) -> Array<T, N> {
        let mut array = Array::new(self.view.shard.clone(), self.view.start + range.start, range.len());
        (array.view.0.lock, array.mark) = (self.view.lock.clone(), self.mark.clone());
        array
    }

    /// A clone for a task. That lets go of the lock by itself, so this thread may wait for it.
    fn unmarked(&self) -> Self {
        let mut array = self.clone();
        array.mark = None;
        array
    }

    /// Stops counting as one of the program's handles. A collective does so only once it is running, because a
    /// change of mode that is ahead of it would wait for it for ever.
    fn into_view(self) -> View<T> {
        self.view.clone()
    }

    /// How many elements there are, on all PEs together.
    #[inline]
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.view.len == 0
    }

    /// The team that made the array.
    #[inline]
    pub fn team(&self) -> &Team {
        self.view.team()
    }

    /// A handle to some of the elements, which it numbers from 0. They stay where they are.
    #[track_caller]
    pub fn sub_array(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.derive(CallSite::new("sub_array").check(sub_range(range, self.view.len))?))
    }

    /// The PE that has the element at `index`, and its position in that PE's slice; `None` if there is no such element.
    #[inline]
    pub fn locate(&self, index: usize) -> Option<(usize, usize)> {
        let (pe, offset) = self.view.locate(index).ok()?;
        Some((pe, if self.view.start == 0 { offset } else { offset - self.view.part(pe).start }))
    }

    /// The indices of this PE's elements, if they are consecutive, as they are in the [`Block`](Layout::Block) layout.
    pub fn local_range(&self) -> Option<Range<usize>> {
        let mut indices = self.local_indices();
        let (len, start) = (indices.len(), indices.next());
        let before = || (0..self.team().my_pe()).map(|pe| self.view.part(pe).len()).sum();
        let start = start.unwrap_or_else(before);
        indices.next_back().is_none_or(|last| last - start == len - 1).then_some(start..start + len)
    }

    /// The indices of this PE's elements, in ascending order, which is that of its slice.
    pub fn local_indices(&self) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator + use<T, M> {
        let place = self.view.place();
        self.view.part(place.pe).map(move |offset| place.index(offset))
    }
}

impl<T: Element, M: Mode> Clone for Array<T, M> {
    fn clone(&self) -> Self {
        self.as_mode()
    }
}

impl<T, M> Drop for Array<T, M> {
    fn drop(&mut self) {
        self.view.shard.count_handle(-1);
    }
}

impl<T, M> Serialize for Array<T, M> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let RawView { shard, start, len, lock, .. } = &*self.view;
        let lent = lock.as_ref().map(|lock| TeamLock::lend(lock, &shard.locks.team().rt));
        (shard, start, len, lent).serialize(serializer)
    }
}

impl<'de, T: Element, M: Mode> Deserialize<'de> for Array<T, M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (shard, start, len, lock) = <(Handle<Shard>, usize, usize, Option<Borrowed>)>::deserialize(deserializer)?;
        if shard.element != TypeId::of::<T>()
            || !shard.allows(M::rules(Private))
            || start > shard.len
            || len > shard.len - start
        {
            return Err(de::Error::custom("the handle is not to an array of this type, mode and length"));
        }
        let mut array = Self::new(shard, start, len);
        array.view.lock = lock.map(|Borrowed(lock)| lock);
        Ok(array)
    }
}

impl<T, M> fmt::Debug for Array<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("len", &self.view.len).finish_non_exhaustive()
    }
}
