//! Puts and gets. Each has a fast path, for a job whose memory is all mapped, and one through the runtime, which also
//! says what is wrong with bad arguments.

use std::ffi::c_int;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use lamellae_core::racy;

use crate::address::{Place, direct, direct_word};
use crate::call::{Call, invalid};
use crate::context::ContextHandle;
use crate::job::is_direct;

/// What a transfer is.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
enum Transfer {
    Put,
    PutNbi,
    /// The first halves of puts with a signal.
    Signalled,
    SignalledNbi,
    Get,
    GetNbi,
}

impl Transfer {
    #[inline(always)]
    fn is_put(self) -> bool {
        !matches!(self, Self::Get | Self::GetNbi)
    }

    /// # Safety
    /// `local` must be valid for `len` bytes: during the call or, for a non-blocking transfer, until the next quiet.
    #[inline(always)]
    unsafe fn make(self, context: ContextHandle, remote: *mut u8, local: *mut u8, len: usize, pe: c_int, call: &Call) {
        // SAFETY: the caller's promise, and `direct` has checked the other end.
        unsafe {
            match direct(context, remote, len, pe).filter(|_| !local.is_null()) {
                Some(mapped) if self.is_put() => racy::copy(local, mapped, len),
                Some(mapped) => (racy::copy(mapped, local, len), fence(Acquire)).0,
                None => self.through_runtime(context, remote, local, len, pe, call),
            }
        }
    }

    /// # Safety
    /// As for [`make`](Self::make).
    #[inline(never)]
    unsafe fn through_runtime(
        self,
        context: ContextHandle,
        remote: *mut u8,
        local: *mut u8,
        len: usize,
        pe: c_int,
        call: &Call,
    ) {
        call.run(|job| {
            let context = job.contexts.get(context)?;
            let pe = context.to_world(&job.world, pe)?;
            let [far, near] = if self.is_put() { ["dest", "source"] } else { ["source", "dest"] };
            if len == 0 {
                return Ok(());
            }
            if local.is_null() {
                return invalid(format!("`{near}` is NULL"));
            }
            let buffer = slice_from_raw_parts_mut(local, len);
            // SAFETY: the caller's promise; and the executable's constants are readable.
            unsafe {
                if !self.is_put() && job.statics.is_constant(remote, len) {
                    local.copy_from(remote, len);
                    return Ok(());
                }
                let place = Place::of(job, far, remote, len)?;
                let (part, index) = (place.part(context, pe), place.offset);
                match self {
                    Self::Put => part.put(index, &*buffer),
                    Self::PutNbi => part.start_put_from(index, buffer),
                    Self::Signalled => part.put_before_signal(index, &*buffer),
                    Self::SignalledNbi => part.start_put_before_signal(index, buffer),
                    Self::Get => part.get(index, &mut *buffer),
                    Self::GetNbi => part.start_get_into(index, buffer),
                }
            }
        });
    }
}

macro_rules! contiguous {
    ($($name:ident: $transfer:ident($first:ident, $second:ident) = $remote:ident, $local:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(context: ContextHandle, $first: *mut u8, $second: *mut u8, count: usize, pe: c_int, call: &Call) {
            // SAFETY: the routine's contract.
            unsafe { Transfer::$transfer.make(context, $remote, $local, call.bytes(count), pe, call) }
        }
    )*};
}

contiguous! {
    lamellae_put: Put(dest, source) = dest, source;
    lamellae_put_nbi: PutNbi(dest, source) = dest, source;
    lamellae_put_signal: Signalled(dest, source) = dest, source;
    lamellae_put_signal_nbi: SignalledNbi(dest, source) = dest, source;
    lamellae_get: Get(dest, source) = source, dest;
    lamellae_get_nbi: GetNbi(dest, source) = source, dest;
}

/// Defines the put and the get of one value of each size, which travels in the low bytes of a word.
macro_rules! single {
    ($($size:literal: $atomic:ty;)*) => {$(const _: () = {
        #[unsafe(export_name = concat!("lamellae_p", $size))]
        extern "C" fn put(context: ContextHandle, dest: *mut u8, bits: u64, pe: c_int, call: &Call) {
            match direct_word(context, dest, $size, pe) {
                // SAFETY: an aligned word of symmetric memory, which the program keeps during the call.
                Some(word) => unsafe { <$atomic>::from_ptr(word.cast()) }.store(bits as _, Relaxed),
                None => _ = one(context, dest, bits, pe, call, Transfer::Put),
            }
        }

        #[unsafe(export_name = concat!("lamellae_g", $size))]
        extern "C" fn get(context: ContextHandle, source: *mut u8, pe: c_int, call: &Call) -> u64 {
            match direct_word(context, source, $size, pe) {
                // SAFETY: as for the put.
                Some(word) => unsafe { <$atomic>::from_ptr(word.cast()) }.load(Acquire) as _,
                None => one(context, source, 0, pe, call, Transfer::Get),
            }
        }
    };)*};
}

single! {
    1: AtomicU8;
    2: AtomicU16;
    4: AtomicU32;
    8: AtomicU64;
}

#[inline(never)]
extern "C" fn one(
    context: ContextHandle,
    remote: *mut u8,
    bits: u64,
    pe: c_int,
    call: &Call,
    transfer: Transfer,
) -> u64 {
    let mut bytes = bits.to_le_bytes();
    // SAFETY: the transfer blocks, and has no more bytes than the array.
    unsafe { transfer.through_runtime(context, remote, bytes.as_mut_ptr(), call.size.min(8), pe, call) };
    u64::from_le_bytes(bytes)
}

/// The blocks of a strided transfer, as `struct blocks` in `c/glue.h`. Strides and lengths count elements.
#[repr(C)]
struct Blocks {
    remote: *mut u8,
    local: *mut u8,
    remote_stride: isize,
    local_stride: isize,
    len: usize,
    count: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_strided(context: ContextHandle, blocks: &Blocks, is_put: bool, pe: c_int, call: &Call) {
    let &Blocks { remote, local, remote_stride, local_stride, len, count } = blocks;
    let is_contiguous = [remote_stride, local_stride] == [len as isize; 2] || count == 0;
    let (len, count) = if is_contiguous { (len.saturating_mul(count), 1) } else { (len, count) };
    let (len, transfer) = (call.bytes(len), if is_put { Transfer::Put } else { Transfer::GetNbi });
    for block in 0..count as isize {
        let at = |first: *mut u8, stride: isize| {
            first.wrapping_offset(block.wrapping_mul(stride).wrapping_mul(call.size as isize))
        };
        // SAFETY: the routine's contract, and gets are completed below.
        unsafe { transfer.make(context, at(remote, remote_stride), at(local, local_stride), len, pe, call) };
    }
    if !is_put && !is_direct() {
        call.run(|job| job.contexts.get(context)?.quiet(&job.world));
    }
}
