//! Operations on single elements, and on batches of them.

use std::any::type_name;

use super::mode::Rules;
use super::plain::Offsets;
use super::request::{Load, access, apply};
use super::shard::View;
use super::word::is_word;
use super::{Array, Index, Mode, Request, Writable};
use crate::base::{CallSite, Inside, Place, Progress, may_wait};
use crate::batch::Discard;
use crate::team::Private;
use crate::update::{CompareExchange, Store, Update};
use crate::{Element, Pending, Result, pages};

impl<T: Element> View<T> {
    /// Applies an update here and now if that is possible, and returns the element as it was.
    #[inline(always)]
    pub(super) fn try_update<U: Update<T, Operand: Element>>(
        &self,
        pe: usize,
        offset: usize,
        operand: U::Operand,
    ) -> Result<Option<T>> {
        if self.rules == Rules::GloballyLocked {
            return Ok(None);
        }
        // SAFETY: the offset was admitted, and only a handle whose mode allows `U` calls this.
        let unlocked = || unsafe {
            if const { U::IS_LOAD.0 } { self.peek_at(pe, offset) } else { self.update_word::<U>(pe, offset, operand) }
        };
        if !self.rt().has_ended()
            && let Some(old) = unlocked()
        {
            self.count_direct(pe, 1);
            return Ok(Some(old));
        }
        let Some(reach) = self.reach(pe, access::<U>(), self.is_one_sided::<U>())? else { return Ok(None) };
        self.count_direct(pe, 1);
        let _inside = Inside::new(Place::Array);
        // SAFETY: the reach is leave to do so.
        let old = self.rt().guard(type_name::<U>(), || unsafe { apply::<T, U>(reach.elements, offset, operand) })?;
        if const { is_word::<T, U>() }
            && let Some(permit) = reach.permit
        {
            permit.end_update();
        }
        Ok(Some(old))
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn update<U: Update<T, Operand: Element>>(
        &self,
        call: &'static str,
        index: usize,
        operand: U::Operand,
    ) -> Result<T> {
        if const { is_word::<T, U>() }
            && index < self.len
            && U::refuse(&operand).is_none()
            && self.is_plain()
            && may_wait()
            && !self.shard.locks.has_marks()
        {
            let (pe, offset) = self.shard.locate(self.start + index);
            // SAFETY: the index is in the view, and only a handle whose mode allows `U` calls this.
            if let Some(old) = unsafe { self.update_word::<U>(pe, offset, operand) } {
                return Ok(old);
            }
        }
        self.update_slowly::<U>(call, index, operand)
    }

    #[inline(never)]
    #[track_caller]
    fn update_slowly<U: Update<T, Operand: Element>>(
        &self,
        call: &'static str,
        index: usize,
        operand: U::Operand,
    ) -> Result<T> {
        if !self.is_one_sided::<U>() {
            self.check_may_wait(call)?;
        }
        let (pe, offset) = CallSite::new(call).check(self.admit::<U>(index, &operand))?;
        match self.try_update::<U>(pe, offset, operand)? {
            Some(old) => Ok(old),
            None if self.is_one_sided::<U>() => {
                let mut element = T::zeroed();
                self.shard
                    .data
                    .at(pe)
                    .get(offset * size_of::<T>(), bytemuck::bytes_of_mut(&mut element))
                    .map(|()| element)
            }
            None => self.rt().wait(call, self.ask::<U>(pe, offset, operand)),
        }
    }

    #[inline(never)]
    #[track_caller]
    fn load(&self, index: usize) -> Result<T> {
        match CallSite::new("load").check(self.peek(index))? {
            Some(element) => Ok(element),
            None => self.update_slowly::<Load>("load", index, ()),
        }
    }

    #[inline]
    #[track_caller]
    fn update_async<U: Update<T, Operand: Element>>(
        &self,
        call: &'static str,
        index: usize,
        operand: U::Operand,
    ) -> Pending<T> {
        let call = CallSite::new(call);
        Pending::start(self.rt(), || {
            let (pe, offset) = call.check(self.admit::<U>(index, &operand))?;
            let old = self.try_update::<U>(pe, offset, operand).transpose();
            Ok(old.map_or_else(|| self.ask::<U>(pe, offset, operand), |old| Pending::finished(self.rt(), old)))
        })
    }

    #[inline(never)]
    #[track_caller]
    fn ask<U: Update<T, Operand: Element>>(&self, pe: usize, offset: usize, operand: U::Operand) -> Pending<T> {
        let submit = move |view: &Self| {
            view.submit::<U, true>(pe, Offsets::from(&[offset][..]).slice(0..1), &[operand])
                .map(view.rt(), |old| old.0[0])
        };
        if self.rules != Rules::GloballyLocked && self.lock.is_none() {
            return submit(self);
        }
        // The task has the team's lock until the owner has answered, be it its own or that of a guard.
        let view = self.clone();
        Pending::begin(self.rt(), async move {
            let _lock = view.lock(access::<U>()).await?;
            submit(&view).await
        })
    }

    #[inline]
    #[track_caller]
    fn block_on_batch<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        call: &'static str,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        // Long operands would crowd the stack.
        if const { size_of::<U::Operand>() <= pages::LINE } && self.is_short::<U>(requests.size_hint().1) {
            return self.block_singly::<U, FETCH>(call, requests, results);
        }
        self.wait(call, self.batch::<U, FETCH>(requests, results))
    }

    #[track_caller]
    fn batch_async<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        call: &'static str,
        requests: impl Iterator<Item = (usize, U::Operand)> + Send + 'static,
    ) -> Pending<Vec<T>> {
        let (view, call, mut results) = (self.clone(), CallSite::new(call), Vec::new());
        Pending::begin(self.rt(), async move {
            call.check(view.batch::<U, FETCH>(requests, &mut results).await).map(|()| results)
        })
    }
}

fn loads(indices: impl Iterator<Item: Index>) -> impl Iterator<Item = (usize, ())> {
    indices.map(|index| (index.widen(Private), ()))
}

fn pairs<O: Element>(requests: impl Iterator<Item: Request<O>>) -> impl Iterator<Item = (usize, O)> {
    requests.map(
        #[inline(always)]
        |request| {
            let (index, operand) = request.split(Private);
            (index, in_registers(operand))
        },
    )
}

/// Copies an operand of a few words one by one, which makes the compiler keep them in registers. Otherwise it moves a pair through
/// the stack with its padding, in loads that straddle the stores before them, and each request takes four times as long.
#[inline(always)]
fn in_registers<O: Element>(operand: O) -> O {
    let mut copy = operand;
    macro_rules! words {
        ($word:ty: $($at:literal)*) => {{
            let source: &[$word] = bytemuck::cast_slice(std::slice::from_ref(&operand));
            let target: &mut [$word] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut copy));
            $(target.get_mut($at).zip(source.get($at)).into_iter().for_each(|(target, source)| *target = *source);)*
        }};
    }
    if const { size_of::<O>() > 8 && align_of::<O>() >= 8 } {
        words!(u64: 0 1 2 3 4 5 6 7)
    } else if const { size_of::<O>() > 8 && align_of::<O>() == 4 } {
        words!(u32: 0 1 2 3 4 5 6 7)
    }
    copy
}

/// Reading elements.
///
/// A batch takes a slice or an iterator, sorts it by owner as it goes, and uses at most 64 MiB however long it is. An
/// index that is out of range ends it with [`Error::OutOfBounds`](crate::Error::OutOfBounds): everything before that
/// index has been done, and nothing after it.
impl<T: Element, M: Mode> Array<T, M> {
    /// The element at `index`. Where reads are one-sided, a handler may call it too.
    ///
    /// It takes no lock if the element is on this host and nothing is writing to its PE's part. It may be called under a
    /// [`read_local`](Array::read_local) guard on the same array, for any element.
    #[inline]
    #[track_caller]
    pub fn load(&self, index: usize) -> Result<T> {
        match self.view.peek_near(M::rules(Private), index) {
            Some(element) => Ok(element),
            None => self.view.load(index),
        }
    }

    /// Starts a [`load`](Self::load).
    #[track_caller]
    pub fn load_async(&self, index: usize) -> Pending<T> {
        self.view.update_async::<Load>("load_async", index, ())
    }

    /// The element at each of `indices`, in order.
    #[track_caller]
    pub fn batch_load(&self, indices: impl IntoIterator<Item: Index>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        self.batch_load_into(indices, &mut results).map(|()| results)
    }

    /// A [`batch_load`](Self::batch_load) that adds the elements to `results` as they arrive.
    #[track_caller]
    pub fn batch_load_into(&self, indices: impl IntoIterator<Item: Index>, results: &mut impl Extend<T>) -> Result<()> {
        self.view.block_on_batch::<Load, true>("batch_load", loads(indices.into_iter()), results)
    }

    /// Starts a [`batch_load`](Self::batch_load).
    #[track_caller]
    pub fn batch_load_async(
        &self,
        indices: impl IntoIterator<Item: Index + 'static, IntoIter: Send + 'static>,
    ) -> Pending<Vec<T>> {
        self.view.batch_async::<Load, true>("batch_load_async", loads(indices.into_iter()))
    }
}

/// Changing elements. [`update`](crate::update) has the built-in updates, and says how to write one.
///
/// A batch takes pairs of an index and an operand, from a slice or an iterator, and applies those for one element in
/// order. Other PEs' operations may come between them. An index that is out of range, or an operand that the update
/// refuses, ends it with an error that names the index: everything before has been done, and nothing after. If an update
/// panics, it is unspecified how much of the batch has been done.
impl<T: Element, M: Writable> Array<T, M> {
    /// Replaces the element at `index`.
    #[inline]
    #[track_caller]
    pub fn store(&self, index: usize, value: T) -> Result<()> {
        self.view.update::<Store>("store", index, value).map(drop)
    }

    /// Starts a [`store`](Self::store).
    #[track_caller]
    pub fn store_async(&self, index: usize, value: T) -> Pending<()> {
        self.view.update_async::<Store>("store_async", index, value).map(self.view.rt(), drop)
    }

    /// Replaces the element at `index`, and returns it as it was.
    #[inline]
    #[track_caller]
    pub fn swap(&self, index: usize, value: T) -> Result<T> {
        self.view.update::<Store>("swap", index, value)
    }

    /// Starts a [`swap`](Self::swap).
    #[track_caller]
    pub fn swap_async(&self, index: usize, value: T) -> Pending<T> {
        self.view.update_async::<Store>("swap_async", index, value)
    }

    /// Replaces the element at `index` with `new` if its bytes are those of `expected`. Returns it as it was either way.
    #[inline]
    #[track_caller]
    pub fn compare_exchange(&self, index: usize, expected: T, new: T) -> Result<T> {
        self.view.update::<CompareExchange>("compare_exchange", index, [expected, new])
    }

    /// Starts a [`compare_exchange`](Self::compare_exchange).
    #[track_caller]
    pub fn compare_exchange_async(&self, index: usize, expected: T, new: T) -> Pending<T> {
        self.view.update_async::<CompareExchange>("compare_exchange_async", index, [expected, new])
    }

    /// Updates the element at `index`, as in `array.update(Add, 7, 1)`.
    #[inline]
    #[doc(alias = "add", alias = "sub", alias = "mul", alias = "div", alias = "min", alias = "max")]
    #[track_caller]
    pub fn update<U: Update<T, Operand: Element>>(&self, _update: U, index: usize, operand: U::Operand) -> Result<()> {
        self.view.update::<U>("update", index, operand).map(drop)
    }

    /// Starts an [`update`](Self::update).
    #[track_caller]
    pub fn update_async<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        index: usize,
        operand: U::Operand,
    ) -> Pending<()> {
        self.view.update_async::<U>("update_async", index, operand).map(self.view.rt(), drop)
    }

    /// Updates the element at `index`, and returns it as it was.
    #[inline]
    #[doc(alias = "fetch_add")]
    #[track_caller]
    pub fn fetch_update<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        index: usize,
        operand: U::Operand,
    ) -> Result<T> {
        self.view.update::<U>("fetch_update", index, operand)
    }

    /// Starts a [`fetch_update`](Self::fetch_update).
    #[track_caller]
    pub fn fetch_update_async<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        index: usize,
        operand: U::Operand,
    ) -> Pending<T> {
        self.view.update_async::<U>("fetch_update_async", index, operand)
    }

    /// Updates many elements.
    #[doc(alias = "batch_add", alias = "batch_store")]
    #[track_caller]
    pub fn batch_update<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        requests: impl IntoIterator<Item: Request<U::Operand>>,
    ) -> Result<()> {
        self.view.block_on_batch::<U, false>("batch_update", pairs(requests.into_iter()), &mut Discard)
    }

    /// Starts a [`batch_update`](Self::batch_update).
    #[track_caller]
    pub fn batch_update_async<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        requests: impl IntoIterator<Item: Request<U::Operand> + 'static, IntoIter: Send + 'static>,
    ) -> Pending<()> {
        self.view.batch_async::<U, false>("batch_update_async", pairs(requests.into_iter())).map(self.view.rt(), drop)
    }

    /// Updates many elements, and returns what each request found, in order.
    #[track_caller]
    pub fn batch_fetch_update<U: Update<T, Operand: Element>>(
        &self,
        update: U,
        requests: impl IntoIterator<Item: Request<U::Operand>>,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        self.batch_fetch_update_into(update, requests, &mut results).map(|()| results)
    }

    /// A [`batch_fetch_update`](Self::batch_fetch_update) that adds what was found to `results` as it arrives.
    #[track_caller]
    pub fn batch_fetch_update_into<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        requests: impl IntoIterator<Item: Request<U::Operand>>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        self.view.block_on_batch::<U, true>("batch_fetch_update", pairs(requests.into_iter()), results)
    }

    /// Starts a [`batch_fetch_update`](Self::batch_fetch_update).
    #[track_caller]
    pub fn batch_fetch_update_async<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        requests: impl IntoIterator<Item: Request<U::Operand> + 'static, IntoIter: Send + 'static>,
    ) -> Pending<Vec<T>> {
        self.view.batch_async::<U, true>("batch_fetch_update_async", pairs(requests.into_iter()))
    }
}
