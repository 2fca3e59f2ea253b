//! Atomics, and signals. Operands and results travel in the low bytes of a word, so floats and integers share one path.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU32, AtomicU64};

use lamellae::raw::{Atomic, AtomicType, Completion};
use lamellae::{AtomicOp, Result};

use crate::address::{Place, direct_word};
use crate::call::{Call, invalid};
use crate::context::{Context, ContextHandle, lamellae_fence};
use crate::job::Job;

const SIGNAL_SET: c_int = 0;
const SIGNAL_ADD: c_int = 1;

/// What becomes of the word's previous value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fetch {
    Dropped,
    Returned,
    /// The next quiet stores it here.
    Stored(*mut u8),
}

/// An atomic on the world's `pe`, through the runtime.
///
/// # Safety
/// The place of a stored result must be writable until the context's next quiet.
pub(crate) unsafe fn start(
    job: &Job,
    context: &Context,
    place: Place<'_>,
    pe: usize,
    atomic: Atomic,
    fetch: Fetch,
) -> Result<u64> {
    let done = (fetch != Fetch::Dropped).then(Completion::new);
    // SAFETY: the caller's promise; and the specification forbids atomics of different types on one object at once.
    unsafe {
        place.part(context, pe).atomic(place.offset, atomic, done.as_ref())?;
        match (done, fetch) {
            (Some(done), Fetch::Stored(target)) => {
                context.defer(&job.world, done, target, atomic.ty.size()).map(|()| 0)
            }
            (done, _) => done.map_or(Ok(0), |done| job.world.fetched(&done)),
        }
    }
}

/// # Safety
/// As for [`start`].
#[inline(always)]
unsafe fn perform(
    context: ContextHandle,
    dest: *mut u8,
    atomic: impl Fn() -> Atomic,
    fetch: Fetch,
    pe: c_int,
    call: &Call,
) -> u64 {
    let Atomic { ty, op, operand, .. } = atomic();
    let word = direct_word(context, dest, ty.size(), pe);
    // SAFETY: the caller's promise; and the word is symmetric and aligned.
    unsafe {
        let Some(word) = word else { return through_runtime(context, dest, atomic(), fetch, pe, call) };
        match (op, fetch, ty.size()) {
            (AtomicOp::Store, Fetch::Dropped, 4) => AtomicU32::from_ptr(word.cast()).store(operand as u32, Release),
            (AtomicOp::Store, Fetch::Dropped, _) => AtomicU64::from_ptr(word.cast()).store(operand, Release),
            (_, Fetch::Stored(target), size) => target.copy_from(atomic().apply(word).to_le_bytes().as_ptr(), size),
            _ => return atomic().apply(word),
        }
    }
    0
}

/// # Safety
/// As for [`start`].
#[inline(never)]
unsafe fn through_runtime(
    context: ContextHandle,
    dest: *mut u8,
    atomic: Atomic,
    fetch: Fetch,
    pe: c_int,
    call: &Call,
) -> u64 {
    call.run(|job| {
        let (context, what) = (job.contexts.get(context)?, if atomic.op == AtomicOp::Load { "source" } else { "dest" });
        let (pe, place) = (context.to_world(&job.world, pe)?, Place::of_word(job, what, dest, atomic.ty.size())?);
        // SAFETY: the caller's promise.
        unsafe { start(job, context, place, pe, atomic, fetch) }
    })
}

/// Defines each operation's three forms at each size, so that on the fast path it is one instruction.
macro_rules! atomics {
    ($($name:literal: $op:ident,)*) => {$(
        atomics!($name, $op, 4, U32);
        atomics!($name, $op, 8, U64);
    )*};
    ($name:literal, $op:ident, $size:literal, $ty:ident) => {const _: () = {
        #[inline(always)]
        fn request(operand: u64, expected: u64) -> impl Fn() -> Atomic {
            move || match AtomicOp::$op {
                AtomicOp::CompareExchange => Atomic::compare_exchange(AtomicType::$ty, expected, operand),
                op => Atomic::new(AtomicType::$ty, op, operand),
            }
        }

        #[unsafe(export_name = concat!("lamellae_", $name, $size))]
        extern "C" fn update(context: ContextHandle, dest: *mut u8, operand: u64, pe: c_int, call: &Call) {
            // SAFETY: no result is stored.
            unsafe { perform(context, dest, request(operand, 0), Fetch::Dropped, pe, call) };
        }

        #[unsafe(export_name = concat!("lamellae_fetch_", $name, $size))]
        extern "C" fn fetch(context: ContextHandle, dest: *mut u8, operand: u64, expected: u64, pe: c_int, call: &Call) -> u64 {
            // SAFETY: no result is stored.
            unsafe { perform(context, dest, request(operand, expected), Fetch::Returned, pe, call) }
        }

        #[unsafe(export_name = concat!("lamellae_nbi_", $name, $size))]
        unsafe extern "C" fn nbi(context: ContextHandle, dest: *mut u8, operand: u64, expected: u64, pe: c_int, call: &Call, target: *mut u8) {
            // SAFETY: the routine's contract.
            unsafe { perform(context, dest, request(operand, expected), Fetch::Stored(target), pe, call) };
        }
    };};
}

atomics! {
    "load": Load,
    "store": Store,
    "exchange": CompareExchange,
    "add": Add,
    "and": And,
    "or": Or,
    "xor": Xor,
}

/// The second half of a put with a signal.
#[unsafe(no_mangle)]
extern "C" fn lamellae_signal(context: ContextHandle, word: *mut u8, value: u64, how: c_int, pe: c_int, call: &Call) {
    lamellae_fence(context, call);
    // SAFETY: no result is stored.
    let signal =
        |op| unsafe { perform(context, word, || Atomic::new(AtomicType::U64, op, value), Fetch::Dropped, pe, call) };
    match how {
        SIGNAL_SET => signal(AtomicOp::Store),
        SIGNAL_ADD => signal(AtomicOp::Add),
        _ => call.run(|_| invalid(format!("`sig_op` is {how}, but must be `SHMEM_SIGNAL_SET` or `SHMEM_SIGNAL_ADD`"))),
    };
}
