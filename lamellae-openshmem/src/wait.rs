//! Waiting for, and testing, words of this PE that others write.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use lamellae::Result;

use crate::address::Place;
use crate::call::{Call, invalid};
use crate::job::{Job, is_direct};

const WHAT: &str = "for a peer to write its memory";

/// A `SHMEM_CMP_` constant, on the routine's type. Its three bits accept less, equal and greater.
#[derive(Clone, Copy)]
struct Comparison {
    accepted: c_int,
    size: usize,
    is_signed: bool,
}

impl Comparison {
    #[inline(always)]
    fn new(accepted: c_int, call: &Call) -> Result<Self> {
        match accepted {
            1..=6 => Ok(Self { accepted, size: call.size, is_signed: call.is_signed }),
            _ => invalid(format!("`cmp` is {accepted}, but must be a `SHMEM_CMP_` constant")),
        }
    }

    /// # Safety
    /// `words` must be aligned, and have an element at `index`.
    #[inline(always)]
    unsafe fn read(self, words: *const u8, index: usize) -> u64 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.size {
                2 => (*words.cast::<AtomicU16>().add(index)).load(Acquire).into(),
                4 => (*words.cast::<AtomicU32>().add(index)).load(Acquire).into(),
                _ => (*words.cast::<AtomicU64>().add(index)).load(Acquire),
            }
        }
    }

    /// Only the low bytes of each count.
    #[inline(always)]
    fn holds(self, word: u64, value: u64) -> bool {
        let key = |bits: u64| bits << (64 - 8 * self.size) ^ u64::from(self.is_signed) << 63;
        self.accepted >> (key(word).cmp(&key(value)) as c_int + 1) & 1 != 0
    }
}

/// Waits for `look`, which reads `words` words, or else tries it once.
#[inline(always)]
fn watch<R>(job: &Job, blocks: bool, words: usize, mut look: impl FnMut() -> Option<R>) -> Result<Option<R>> {
    match look() {
        None if blocks => job.world.wait_for(WHAT, words, look).map(Some),
        None => job.world.relax().map(|()| look()),
        found => Ok(found),
    }
}

#[inline(always)]
fn one(word: *const u8, cmp: c_int, value: u64, blocks: bool, call: &Call) -> Option<u64> {
    let prepare = |job| -> Result<_> {
        let (comparison, _) = (Comparison::new(cmp, call)?, Place::of_word(job, "ivar", word, call.size)?);
        // SAFETY: the word was just checked.
        Ok(move || Some(unsafe { comparison.read(word, 0) }).filter(|&found| comparison.holds(found, value)))
    };
    // Leaving `run` takes an atomic operation, which would delay the answer to a punctual peer.
    if let Some(job) = Job::get().filter(|_| blocks && is_direct())
        && let Ok(look) = prepare(job)
        && let Some(found) = job.world.spin_for(look)
    {
        return Some(found);
    }
    call.run(|job| watch(job, blocks, 1, prepare(job)?))
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_wait_until(word: *const u8, cmp: c_int, value: u64, call: &Call) -> u64 {
    one(word, cmp, value, true, call).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_test(word: *const u8, cmp: c_int, value: u64, call: &Call) -> bool {
    one(word, cmp, value, false, call).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_signal_fetch(word: *const u8, call: &Call) -> u64 {
    call.run(|job| {
        Place::of_word(job, "sig_addr", word, 8)?;
        // Programs call it in a loop.
        job.world.relax()?;
        // SAFETY: the word was just checked.
        Ok(unsafe { &*word.cast::<AtomicU64>() }.load(Acquire))
    })
}

/// A wait set, as `struct set` in `c/glue.h`. Only C makes one, and its arrays last for the call.
#[repr(C)]
struct Set {
    words: *const u8,
    len: usize,
    /// Null, or not zero for each word that is left out.
    status: *const c_int,
    cmp: c_int,
    /// One value for all words if `step` is 0, and one for each if it is 1.
    values: *const u8,
    step: usize,
    blocks: bool,
}

impl Set {
    fn includes(&self, index: usize) -> bool {
        // SAFETY: an element of the array.
        index < self.len && (self.status.is_null() || unsafe { *self.status.add(index) } == 0)
    }

    fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.len).filter(|&index| self.includes(index))
    }

    /// `look` is given the test of one index. The result is `None` for an empty set too.
    fn watch<R>(&self, call: &Call, mut look: impl FnMut(&dyn Fn(usize) -> bool) -> Option<R>) -> Option<R> {
        call.run(|job| {
            let comparison = Comparison::new(self.cmp, call)?;
            if self.members().next().is_none() {
                return Ok(None);
            }
            Place::of_word(job, "ivars", self.words, call.size)?;
            Place::of(job, "ivars", self.words, call.bytes(self.len))?;
            let is_met = |index| {
                // SAFETY: the index is in the set, whose words were just checked.
                self.includes(index)
                    && unsafe {
                        comparison
                            .holds(comparison.read(self.words, index), comparison.read(self.values, index * self.step))
                    }
            };
            watch(job, self.blocks, self.len, || look(&is_met))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_all(set: &Set, call: &Call) -> bool {
    // A word that has met its condition may change again while later ones are awaited.
    let mut left = set.members().peekable();
    set.watch(call, |is_met| {
        while left.next_if(|&index| is_met(index)).is_some() {}
        left.peek().is_none().then_some(())
    });
    left.peek().is_none()
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_any(set: &Set, call: &Call) -> usize {
    // A series of calls must return every index that is met, so each begins somewhere else.
    let first = fastrand::usize(..set.len.max(1));
    set.watch(call, |is_met| (first..set.len).chain(0..first).find(|&index| is_met(index))).unwrap_or(usize::MAX)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_some(set: &Set, indices: *mut usize, call: &Call) -> usize {
    let look = |is_met: &dyn Fn(usize) -> bool| {
        let found = (0..set.len).filter(|&index| is_met(index)).enumerate();
        // SAFETY: the routine's contract gives `indices` room for the whole set.
        Some(found.inspect(|&(count, index)| unsafe { indices.add(count).write(index) }).count())
            .filter(|&count| count > 0)
    };
    set.watch(call, look).unwrap_or(0)
}
