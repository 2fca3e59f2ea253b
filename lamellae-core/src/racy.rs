//! Copies to and from memory that another thread, process or device may be writing.
//!
//! A plain Rust copy that races with a write is undefined behaviour. These copies happen inside inline assembly, where
//! the compiler assumes nothing, so they act as a series of relaxed atomic accesses in no particular order: a race may
//! tear the data, and does nothing worse.

use std::arch::asm;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// The C library copies more than this, up to about 1 MiB, by `rep movsb`.
pub(crate) const PIECE: usize = 2048;

/// Copies `len` bytes; the ranges may overlap. A *word*, of 1, 2, 4 or 8 bytes, is read by one load and written by one store at
/// each end where it is aligned. A longer copy may write some bytes twice, which could undo a reset by a reader that has seen them.
///
/// # Safety
/// `source` must be valid for reads and `target` for writes of `len` bytes.
#[inline]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            ..=8 => copy_short(source, target, len),
            9..=PIECE => copy_at_once(source, target, len),
            _ => copy_long(source, target, len),
        }
    }
}

unsafe fn copy_short(source: *const u8, target: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn word<T: Default>(source: *const u8, target: *mut u8) {
        let (source, target, mut held) = (source.cast::<T>(), target.cast::<T>(), T::default());
        // SAFETY: the caller vouches for a `T` at both pointers.
        let step = |source: *const T, target: *mut T| unsafe {
            match source.is_aligned() && target.is_aligned() {
                true => copy_one(source, target),
                false => copy_at_once(source.cast(), target.cast(), size_of::<T>()),
            }
        };
        step(source, &raw mut held);
        step(&raw const held, target);
    }
    // SAFETY: the caller vouches for `len` bytes at both pointers.
    unsafe {
        match len {
            8 => word::<u64>(source, target),
            4 => word::<u32>(source, target),
            2 => word::<u16>(source, target),
            1 => word::<u8>(source, target),
            _ => copy_at_once(source, target, len),
        }
    }
}

/// On AMD's Zen 3, `rep movsb` is 15 times slower if the target is 1 to 31 bytes further into its page than the source. That is
/// the usual case from the start of a segment to the start of a large vector, so such a copy goes in pieces.
#[inline(never)]
unsafe fn copy_long(source: *const u8, target: *mut u8, len: usize) {
    let distance = target.addr().wrapping_sub(source.addr());
    let is_slow = (1..32).contains(&(distance % 4096)) && len < 1 << 20;
    // Pieces go upward, so they must not overwrite what later ones read.
    let piece = if is_slow && distance >= len { PIECE } else { len };
    for at in (0..len).step_by(piece) {
        // SAFETY: the caller vouches for `len` bytes at both pointers.
        unsafe { copy_at_once(source.add(at), target.add(at), piece.min(len - at)) };
    }
}

#[inline]
unsafe fn copy_at_once(source: *const u8, target: *mut u8, len: usize) {
    if cfg!(lamellae_portable) {
        // SAFETY: the caller's promise.
        return unsafe { copy_portably(source, target, len) };
    }
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: this is a call to the C library's tuned `memmove` under the C calling convention, with arguments that the
    // caller vouches for. Without `nostack`, the stack is aligned for a call and the red zone is not in use.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) memmove, in("rdi") target, in("rsi") source, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) memmove, in("x0") target, in("x1") source, in("x2") len, clobber_abi("C"));
    }
}

/// [`copy`] without assembly, a byte at a time.
unsafe fn copy_portably(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller vouches for `len` bytes at both pointers.
    let one = |at| unsafe { copy_one(source.add(at), target.add(at)) };
    if target.addr() < source.addr() { (0..len).for_each(one) } else { (0..len).rev().for_each(one) }
}

/// Copies one `T`. A `T` of 1, 2, 4 or 8 bytes that is aligned to its size moves whole, and never tears.
///
/// # Safety
/// Both pointers must be valid and aligned for `T`, which must have no padding and no invalid bit patterns.
#[inline(always)]
pub unsafe fn copy_one<T>(source: *const T, target: *mut T) {
    /// So many words cost less than a call.
    const FEW: usize = 8;
    macro_rules! words {
        ($atomic:ty) => {{
            let (source, target, mut held) = (source.cast::<$atomic>(), target.cast::<$atomic>(), [0; FEW]);
            let held = &mut held[..size_of::<T>() / size_of::<$atomic>()];
            held.iter_mut().enumerate().for_each(|(at, word)| *word = (*source.add(at)).load(Relaxed));
            held.iter().enumerate().for_each(|(at, &word)| (*target.add(at)).store(word, Relaxed));
        }};
    }
    // SAFETY: the caller vouches for both pointers, and each arm's words are aligned in a `T`, and fill it.
    unsafe {
        match align_of::<T>().min(8) {
            word if size_of::<T>() > FEW * word => copy(source.cast(), target.cast(), size_of::<T>()),
            1 => words!(AtomicU8),
            2 => words!(AtomicU16),
            4 => words!(AtomicU32),
            _ => words!(AtomicU64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_value_of_any_size_is_copied_and_nothing_beside_it() {
        fn check<T: Copy + Default + PartialEq + std::fmt::Debug>(value: T) {
            let mut row = [T::default(); 3];
            // SAFETY: both are values of a type of plain numbers.
            unsafe { copy_one(&raw const value, &raw mut row[1]) };
            assert_eq!(row, [T::default(), value, T::default()]);
        }
        check([1u8, 2, 3]);
        check([7u8; 9]);
        check([-1i16; 8]);
        check([1u32, 2]);
        check([u64::MAX; 9]);
        check(u128::MAX);
    }

    /// The processor's trap flag runs a reader after every instruction of the copy.
    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_word_is_stored_once_and_so_never_undoes_a_reset() {
        static FLAG: AtomicU64 = AtomicU64::new(0);
        static SEEN: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
        extern "C" fn reset(_signal: libc::c_int) {
            if let bits @ 1.. = FLAG.swap(0, Relaxed) {
                SEEN[0].fetch_add(1, Relaxed);
                SEEN[1].store(bits, Relaxed);
            }
        }
        let ones = [u64::MAX; 2];
        for (len, shift) in [1, 2, 4, 8].into_iter().flat_map(|len| [(len, 0), (len, 1)]) {
            // SAFETY: the handler only uses atomics, and no other test has this signal. Both ranges have 8 bytes.
            unsafe {
                libc::signal(libc::SIGTRAP, reset as *const () as libc::sighandler_t);
                asm!("pushfq", "bts qword ptr [rsp], 8", "popfq");
                copy(ones.as_ptr().cast::<u8>().add(shift), FLAG.as_ptr().cast(), len);
                asm!("pushfq", "btr qword ptr [rsp], 8", "popfq");
            }
            reset(0);
            assert_eq!(
                SEEN.each_ref().map(|seen| seen.swap(0, Relaxed)),
                [1, u64::MAX >> (64 - 8 * len)],
                "{len} bytes"
            );
        }
    }

    #[test]
    fn assembly_and_portable_copies_agree_however_they_overlap() {
        for copy in [copy, copy_portably] {
            let short = (0..20).flat_map(|from| [0, 1, 2, 3, 4, 8, 9, 200].map(|len| (from, 8 + from % 3, len)));
            // These go in pieces, unless the target starts inside the source.
            let long = [(0, 16), (0, 4112), (0, 8208), (4080, 0), (8176, 0)].map(|(from, to)| (from, to, 7000));
            for (from, to, len) in short.chain(long) {
                let mut expected = Vec::from_iter((0..16_000).map(|at| (at % 251) as u8));
                let mut bytes = expected.clone();
                expected.copy_within(from..from + len, to);
                let base = bytes.as_mut_ptr();
                // SAFETY: both ranges are inside `bytes`.
                unsafe { copy(base.add(from), base.add(to), len) };
                assert_eq!(bytes, expected, "{len} bytes from {from}");
            }
        }
    }
}
