//! Applying requests to one PE's elements, from here or by a message.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::plain::{OffsetSlice, Offsets, Plain};
use super::shard::{Shard, View};
use crate::base::{Inside, Place};
use crate::lifetimes::Handle;
use crate::pages::{CACHED, prefetch};
use crate::region::Access;
use crate::update::{IsLoad, Update};
use crate::{Am, Element, Error, Pending, Result, World};

/// Up to this many requests, the caller applies them itself to a peer that it maps. More would drag the peer's elements
/// out of its cache, which costs more than a message.
pub(super) const FEW: usize = 32;

/// Parts that do not stay in the cache are prefetched, this many requests ahead.
const AHEAD: usize = 96;

/// The update that changes nothing.
pub(super) struct Load;

impl<T> Update<T> for Load {
    type Operand = ();

    const COMMUTES: bool = true;
    const IS_LOAD: IsLoad = IsLoad(true);

    fn apply(_: &mut T, (): ()) {}
}

#[inline(always)]
pub(super) fn access<U: 'static>() -> Access {
    if TypeId::of::<U>() == TypeId::of::<Load>() { Access::Read } else { Access::Write }
}

/// Applies an update, and returns the element as it was.
///
/// # Safety
/// The elements must be valid, and this one must be the caller's to read and, unless `U` is [`Load`], to write.
#[inline(always)]
pub(super) unsafe fn apply<T: Element, U: Update<T>>(elements: *mut [T], offset: usize, operand: U::Operand) -> T {
    assert!(offset < elements.len(), "the request is outside the array");
    // SAFETY: the caller's promise, and the offset was just checked.
    unsafe {
        let element = elements.cast::<T>().add(offset);
        let old = element.read();
        if access::<U>() == Access::Write {
            U::apply(&mut *element, operand);
        }
        old
    }
}

/// Applies an update at each offset, with its own operand or with the only one.
///
/// # Safety
/// As for [`apply`].
#[inline(never)]
pub(super) unsafe fn apply_all<T: Element, U: Update<T, Operand: Element>, const FETCH: bool>(
    elements: *mut [T],
    offsets: OffsetSlice<'_>,
    operands: &[U::Operand],
) -> Plain<T> {
    let _inside = Inside::new(Place::Array);
    let (mut found, is_far) =
        (Vec::with_capacity(if FETCH { offsets.len() } else { 0 }), elements.len() > CACHED / size_of::<T>());
    // With one operand, every position is masked to the first.
    let mask = if operands.len() == 1 { 0 } else { usize::MAX };
    let one = move |at: usize| {
        if is_far && let Some(&later) = offsets.low.get(at + AHEAD) {
            prefetch(elements.cast::<T>().wrapping_add(later as usize));
        }
        // SAFETY: the caller's promise.
        unsafe { apply::<T, U>(elements, offsets.get(at), operands[at & mask]) }
    };
    let updates = (0..offsets.len()).map(one);
    if FETCH {
        found.extend(updates)
    } else {
        updates.for_each(drop)
    }
    Plain(found)
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Element, U::Operand: Element")]
struct Apply<T, U: Update<T>, const FETCH: bool>(Handle<Shard>, Offsets, Plain<U::Operand>, PhantomData<fn() -> U>);

impl<T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Am for Apply<T, U, FETCH> {
    type Output = Plain<T>;

    // A batch has several calls of loads under way to one owner, and a later one must not find an older element.
    const IS_SERIAL: bool = U::IS_LOAD.0;

    async fn run(self, _: &World) -> Plain<T> {
        let Self(shard, offsets, Plain(operands), _) = self;
        // This fails only when the job has ended, and then no reply leaves.
        let Ok(_permit) = shard.locks.acquire(access::<U>()).await else { return Plain(Vec::new()) };
        // SAFETY: the lock is held, and only a handle whose mode allows `U` sends this.
        unsafe { apply_all::<T, U, FETCH>(shard.all_own(), offsets.slice(0..offsets.len()), &operands) }
    }
}

impl<T: Element> View<T> {
    /// Whether `U` needs no lock.
    #[inline(always)]
    pub(super) fn is_one_sided<U: 'static>(&self) -> bool {
        access::<U>() == Access::Read && self.rules.are_one_sided()
    }

    /// Has requests applied on `pe`, as by [`apply_all`]. The team's lock is the caller's concern.
    pub(super) fn submit<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        pe: usize,
        offsets: OffsetSlice<'_>,
        operands: &[U::Operand],
    ) -> Pending<Plain<T>> {
        let (team, one_sided) = (self.team(), self.is_one_sided::<U>());
        Pending::start(&team.rt, || {
            if (one_sided || pe == team.my_pe() || offsets.len() <= FEW)
                && let Some(reach) = self.reach(pe, access::<U>(), one_sided)?
            {
                self.count_direct(pe, offsets.len());
                // SAFETY: the reach is leave to do so.
                let apply = || unsafe { apply_all::<T, U, FETCH>(reach.elements, offsets, operands) };
                return Ok(Pending::finished(&team.rt, team.rt.guard(type_name::<U>(), apply).map_err(Error::from)));
            }
            Ok(self.submit_by_call::<U, FETCH>(pe, offsets, operands))
        })
    }

    /// The same, after any earlier call to `pe`.
    pub(super) fn submit_by_call<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        pe: usize,
        offsets: OffsetSlice<'_>,
        operands: &[U::Operand],
    ) -> Pending<Plain<T>> {
        let (offsets, operands) = (offsets.to_owned(), Plain(operands.to_vec()));
        self.team().call_async(pe, Apply::<T, U, FETCH>(self.shard.clone(), offsets, operands, PhantomData))
    }

    /// Where a request goes, if it is sound.
    #[inline(always)]
    pub(super) fn admit<U: Update<T>>(&self, index: usize, operand: &U::Operand) -> Result<(usize, usize)> {
        self.admit_unless(index, U::refuse(operand))
    }

    /// The same, given what is wrong with its operand.
    #[inline(always)]
    pub(super) fn admit_unless(&self, index: usize, fault: Option<&str>) -> Result<(usize, usize)> {
        let place = self.locate(index)?;
        fault.map_or(Ok(place), |reason| Err(refusal(index, reason)))
    }
}

#[cold]
fn refusal(index: usize, reason: &str) -> Error {
    Error::InvalidArgument(format!("cannot update the element at index {index}: {reason}"))
}
