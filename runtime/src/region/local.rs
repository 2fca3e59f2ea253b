//! This PE's part of a region: waiting for peers to write it, and raw access.

use std::ops::Deref;

use lamellae_core::AtomicOp;

use super::Part;
use super::atomic::request;
use super::block::Block;
use crate::base::{CallSite, Progress, Wakeup, check_may_wait};
use crate::lifetimes::Handle;
use crate::runtime::Runtime;
use crate::team::Private;
use crate::{AtomicElement, Element, Pending, Result};

/// The elements that this PE has of a region. It is a [`Part`] that can also be waited on.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Local<'a, T>(Part<'a, T>);

impl<'a, T> Deref for Local<'a, T> {
    type Target = Part<'a, T>;

    fn deref(&self) -> &Part<'a, T> {
        &self.0
    }
}

impl<'a, T: Element> Local<'a, T> {
    /// `part` must be this PE's.
    #[inline]
    pub(super) fn new(part: Part<'a, T>) -> Self {
        Self(part)
    }

    #[inline]
    fn elements(self, index: usize, len: usize) -> Result<*mut [T]> {
        let first = self.0.place(index, len)?.direct().expect("a PE maps its own part");
        Ok(std::ptr::slice_from_raw_parts_mut(first.cast(), len))
    }

    /// The elements as a slice.
    ///
    /// # Safety
    /// No thread or PE may write them while the slice lives.
    pub unsafe fn as_slice(self) -> Result<&'a [T]> {
        // SAFETY: the elements are initialised and aligned, the handle keeps them, and the caller rules out writers.
        self.elements(0, self.len()).map(|elements| unsafe { &*elements })
    }

    /// The elements as a mutable slice.
    ///
    /// # Safety
    /// No thread or PE may read or write them in any other way while the slice lives.
    pub unsafe fn as_mut_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: the elements are initialised and aligned, the handle keeps them, and the caller rules out other users.
        self.elements(0, self.len()).map(|elements| unsafe { &mut *elements })
    }
}

/// Local elements that are read atomically, and `H`, which keeps them alive.
struct Words<T, H>(*mut [T], H);

// SAFETY: the elements are only read atomically, and `H` keeps them on any thread.
unsafe impl<T, H: Send> Send for Words<T, H> {}
// SAFETY: as above.
unsafe impl<T, H: Sync> Sync for Words<T, H> {}

impl<T: AtomicElement, H: Deref<Target = Block>> Words<T, H> {
    #[inline(always)]
    fn read(&self, index: usize) -> T {
        assert!(index < self.0.len());
        // SAFETY: an aligned element of a live region, whose atomics all have this width.
        T::from_word(
            unsafe { request(AtomicOp::Load, T::zeroed()).apply(self.0.cast::<T>().add(index).cast()) },
            Private,
        )
    }

    /// The indices at which `condition` holds.
    fn matches(&self, condition: &mut impl FnMut(usize, T) -> bool) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|&index| condition(index, self.read(index)))
    }

    #[inline(always)]
    fn one(&self, condition: &mut impl FnMut(T) -> bool) -> Option<T> {
        Some(self.read(0)).filter(|&value| condition(value))
    }

    fn all(&self, condition: &mut impl FnMut(usize, T) -> bool) -> Option<()> {
        (0..self.0.len()).all(|index| condition(index, self.read(index))).then_some(())
    }

    fn any(&self, condition: &mut impl FnMut(usize, T) -> bool) -> Option<Option<usize>> {
        let first = self.matches(condition).next();
        (first.is_some() || self.0.is_empty()).then_some(first)
    }

    fn some(&self, condition: &mut impl FnMut(usize, T) -> bool) -> Option<Vec<usize>> {
        Some(self.matches(condition).collect::<Vec<_>>()).filter(|found| !found.is_empty() || self.0.is_empty())
    }
}

/// A put wakes nobody, so a PE that has waited long enough to sleep looks once a millisecond.
#[inline(always)]
fn watch<R>(
    rt: &Runtime,
    describe: impl Fn() -> String,
    mut look: impl FnMut() -> Option<R>,
) -> impl Future<Output = Result<R>> {
    rt.until(Wakeup::Store, describe, move || Ok(look()))
}

fn for_a_peer() -> String {
    "in `wait_until` for a peer to write its memory".into()
}

/// Waits until `look`, which reads `len` words, gives a result.
#[inline(always)]
#[track_caller]
pub(super) fn wait<R>(
    rt: &Runtime,
    call: &'static str,
    describe: impl Fn() -> String,
    mut look: impl FnMut() -> Option<R>,
    len: usize,
) -> Result<R> {
    check_may_wait(call)?;
    rt.flush()?;
    match spin(rt, &mut look, len) {
        Some(result) => Ok(result),
        None => rt.wait(call, watch(rt, describe, look)),
    }
}

/// Repeats `look` for as long as a punctual peer on this host takes, if spinning pays.
#[inline(always)]
pub(super) fn spin<R>(rt: &Runtime, mut look: impl FnMut() -> Option<R>, len: usize) -> Option<R> {
    let glances = if rt.all_mapped() { rt.wait_policy().first_spins() as usize / len.max(1) } else { 0 };
    // Without the pause, a look takes the cache line back from its writer before the store has landed.
    for _ in 0..glances {
        match look() {
            Some(result) => return Some(result),
            None => std::hint::spin_loop(),
        }
    }
    None
}

macro_rules! waits {
    ($(
        $(#[$doc:meta])*
        $name:ident, $name_async:ident($($index:ident)?; $($argument:ty),*) = $look:ident($span:expr) -> $output:ty;
    )*) => {$(
        $(#[$doc])*
        #[inline]
        #[track_caller]
        pub fn $name(self, $($index: usize,)? mut condition: impl FnMut($($argument),*) -> bool) -> Result<$output> {
            let call = CallSite::new(stringify!($name));
            let words = call.check(self.words($span))?;
            wait(&words.1.rt, stringify!($name), for_a_peer, || words.$look(&mut condition), words.0.len())
        }

        #[doc = concat!("Starts a [`", stringify!($name), "`](Self::", stringify!($name), "), which dropping cancels.")]
        #[track_caller]
        pub fn $name_async(
            self,
            $($index: usize,)?
            mut condition: impl FnMut($($argument),*) -> bool + Send + 'static,
        ) -> Pending<$output> {
            let call = CallSite::new(stringify!($name_async));
            Pending::start(&self.block.rt, || {
                let words = Words(call.check(self.words($span))?.0, Handle::clone(self.block));
                Ok(Pending::watch(&self.block.rt, async move { watch(&words.1.rt, for_a_peer, || words.$look(&mut condition)).await }))
            })
        }
    )*};
}

/// Waiting for peers. Each element is read atomically, and what its writer put before a [`fence`](crate::World::fence)
/// is then visible too. A wait runs handlers meanwhile; a test makes a little progress, and never waits.
///
/// A wait's condition must depend only on its arguments, because a job in which nobody can change those ends with
/// [`Error::Deadlock`](crate::Error::Deadlock). For a deadline, loop over a test.
///
/// The forms for many elements look at the whole part, so take a sub-region for fewer. Their condition gets the index
/// too, so it can skip elements or compare each with its own value.
impl<'a, T: AtomicElement> Local<'a, T> {
    /// One element, or all of them.
    #[inline(always)]
    fn words(self, index: Option<usize>) -> Result<Words<T, &'a Block>> {
        let elements = index.map_or_else(|| self.elements(0, self.len()), |index| self.elements(index, 1))?;
        Ok(Words(elements, self.0.block))
    }

    waits! {
        /// Waits until the element at `index` meets `condition`, and returns it.
        wait_until, wait_until_async(index; T) = one(Some(index)) -> T;

        /// Waits until every element meets `condition`.
        wait_until_all, wait_until_all_async(; usize, T) = all(None) -> ();

        /// Waits until an element meets `condition`, and returns the first such index; `None` if there are no elements.
        wait_until_any, wait_until_any_async(; usize, T) = any(None) -> Option<usize>;

        /// Waits until an element meets `condition`, and returns every such index; none if there are no elements.
        wait_until_some, wait_until_some_async(; usize, T) = some(None) -> Vec<usize>;
    }

    /// A [`wait_until`](Self::wait_until) that is part of another `call`, which `describe`s it in a report.
    #[cfg(feature = "grid")]
    #[track_caller]
    pub(crate) fn wait_for_value(
        self,
        call: &'static str,
        index: usize,
        value: T,
        describe: &dyn Fn() -> String,
    ) -> Result<()>
    where
        T: PartialEq,
    {
        let words = self.words(Some(index))?;
        wait(&words.1.rt, call, describe, || words.one(&mut |found| found == value), 1).map(drop)
    }

    fn after_polling(self, index: Option<usize>) -> Result<Words<T, &'a Block>> {
        self.block.rt.poll_once().and_then(|_| self.words(index))
    }

    /// Whether the element at `index` meets `condition`.
    #[track_caller]
    pub fn test(self, index: usize, mut condition: impl FnMut(T) -> bool) -> Result<bool> {
        let call = CallSite::new("test");
        Ok(call.check(self.after_polling(Some(index)))?.one(&mut condition).is_some())
    }

    /// Whether every element meets `condition`.
    pub fn test_all(self, mut condition: impl FnMut(usize, T) -> bool) -> Result<bool> {
        Ok(self.after_polling(None)?.all(&mut condition).is_some())
    }

    /// The index of the first element that meets `condition`.
    pub fn test_any(self, mut condition: impl FnMut(usize, T) -> bool) -> Result<Option<usize>> {
        Ok(self.after_polling(None)?.any(&mut condition).flatten())
    }

    /// The index of every element that meets `condition`.
    pub fn test_some(self, mut condition: impl FnMut(usize, T) -> bool) -> Result<Vec<usize>> {
        Ok(self.after_polling(None)?.some(&mut condition).unwrap_or_default())
    }
}
