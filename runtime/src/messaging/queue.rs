//! The requests that a [packer](super::packer) has yet to look at.
//!
//! A short loop over many requests lets the CPU overlap their hashing and their cache misses, which it cannot do from one call of the
//! program's to the next. The queue has no type of its own, so that a call finds it without following another pointer.

use std::any::TypeId;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, needs_drop};

/// The longest request, and the most that a queue holds.
const LONGEST: usize = 96;
pub(crate) const QUEUED: usize = 128;

/// What the memory is made of.
#[repr(align(16))]
struct Unit(#[expect(dead_code, reason = "it is only room")] [u8; 16]);

/// Identifies a packing `P` with requests of the type `R`.
#[inline(always)]
fn kind_of<P: 'static, R: 'static>() -> TypeId {
    TypeId::of::<fn(P, R)>()
}

pub(crate) struct Queue {
    /// The requests lie from the start of `memory` to `next`, and there is room for a whole number more before `end`.
    next: *mut u8,
    end: *mut u8,
    kind: TypeId,
    memory: Vec<MaybeUninit<Unit>>,
}

// SAFETY: the pointers are into its own memory, and its requests are `Send`.
unsafe impl Send for Queue {}

impl Queue {
    /// One with no room.
    pub(super) fn new() -> Self {
        let mut memory = Vec::<MaybeUninit<Unit>>::new();
        let start = memory.as_mut_ptr().cast();
        Self { next: start, end: start, kind: TypeId::of::<()>(), memory }
    }

    /// Whether it can hold requests of this type.
    pub(crate) const fn takes<R>() -> bool {
        !needs_drop::<R>() && size_of::<R>() > 0 && size_of::<R>() <= LONGEST && align_of::<R>() <= align_of::<Unit>()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.next.addr() == self.memory.as_ptr().addr()
    }

    /// Whether it has requests, and no room for more.
    pub(super) fn is_full(&self) -> bool {
        self.next == self.end && !self.is_empty()
    }

    /// Gives an empty queue room for `R`s. One that is not empty must have those already.
    #[inline]
    pub(super) fn prepare<P: 'static, R: Send + 'static>(&mut self) {
        assert!(Self::takes::<R>());
        self.prepare_for(kind_of::<P, R>(), size_of::<R>());
    }

    fn prepare_for(&mut self, kind: TypeId, size: usize) {
        if self.kind != kind {
            assert!(self.is_empty());
            self.memory.reserve_exact((QUEUED * size).div_ceil(size_of::<Unit>()));
            self.next = self.memory.as_mut_ptr().cast();
            (self.end, self.kind) = (self.next.wrapping_add(QUEUED * size), kind);
        }
    }

    /// Takes an empty queue's room away, until it is next prepared.
    pub(super) fn close_if_empty(&mut self) {
        if self.is_empty() {
            self.kind = TypeId::of::<()>();
        }
    }

    /// The place of one more request, if it has been [prepared](Self::prepare) for those and has room.
    #[inline(always)]
    pub(super) fn vacancy<P: 'static, R: 'static>(&mut self) -> Option<Vacancy<'_, R>> {
        (self.kind == kind_of::<P, R>() && self.next != self.end).then_some(Vacancy(self, PhantomData))
    }

    /// Takes out all the requests, which must be `R`s.
    #[inline(always)]
    pub(crate) fn drain<P: 'static, R: 'static>(&mut self) -> Drain<'_, R> {
        assert!(self.kind == kind_of::<P, R>());
        let start = self.memory.as_mut_ptr().cast::<u8>();
        let len = (std::mem::replace(&mut self.next, start).addr() - start.addr()) / size_of::<R>();
        // SAFETY: so many have been written there, and the memory is aligned for them.
        Drain(unsafe { std::slice::from_raw_parts_mut(start.cast(), len) }.iter_mut())
    }
}

pub(super) struct Vacancy<'q, R>(&'q mut Queue, PhantomData<fn(R) -> R>);

impl<R> Vacancy<'_, R> {
    #[inline(always)]
    pub(super) fn fill(self, request: R) {
        let place = self.0.next;
        self.0.next = place.wrapping_add(size_of::<R>());
        // SAFETY: the queue is for `R`s, and has room for one there.
        unsafe { place.cast::<R>().write(request) };
    }
}

/// Requests that have left a queue. None needs to be dropped.
pub(crate) struct Drain<'q, R>(std::slice::IterMut<'q, R>);

impl<R> Drain<'_, R> {
    /// Those that are left.
    #[inline(always)]
    pub(crate) fn as_slice(&self) -> &[R] {
        self.0.as_slice()
    }
}

impl<R> Iterator for Drain<'_, R> {
    type Item = R;

    #[inline(always)]
    fn next(&mut self) -> Option<R> {
        self.nth(0)
    }

    #[inline(always)]
    fn nth(&mut self, skipped: usize) -> Option<R> {
        // SAFETY: each is read once, and the queue has forgotten it.
        self.0.nth(skipped).map(|request| unsafe { std::ptr::read(request) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_of_one_type_come_out_in_order() {
        let mut queue = Queue::new();
        assert!(queue.vacancy::<(), (u128, u8)>().is_none() && queue.is_empty() && !queue.is_full());
        queue.prepare::<(), (u128, u8)>();
        assert!(queue.vacancy::<(), u8>().is_none() && queue.vacancy::<u8, (u128, u8)>().is_none());
        for len in [QUEUED, 3] {
            (0..len as u8).for_each(|at| queue.vacancy::<(), _>().unwrap().fill((u128::from(at) << 100, at)));
            assert_eq!((queue.is_full(), queue.vacancy::<(), (u128, u8)>().is_none()), (len == QUEUED, len == QUEUED));
            assert!(queue.drain::<(), (u128, u8)>().eq((0..len as u8).map(|at| (u128::from(at) << 100, at))));
        }
        queue.prepare::<(), [u8; 93]>();
        (0..QUEUED as u8).for_each(|at| queue.vacancy::<(), _>().unwrap().fill([at; 93]));
        assert_eq!(queue.drain::<(), [u8; 93]>().nth(QUEUED - 1), Some([QUEUED as u8 - 1; 93]));
        assert!(queue.is_empty() && !Queue::takes::<String>() && !Queue::takes::<()>() && !Queue::takes::<[u8; 97]>());
    }
}
