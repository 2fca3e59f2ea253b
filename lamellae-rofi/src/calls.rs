//! ROFI's calls, in this project's terms.
//!
//! After start-up only the calls that start an operation are used, and `rofi_flush`. `rofi_wait` waits for ever if a peer
//! has gone, holds ROFI's lock meanwhile, and does not wait for short puts to arrive. `rofi_finit` would end the process's
//! session with the launcher and unmap memory that the program may still hold.

use std::ffi::{CStr, c_uint};
use std::ptr::{self, NonNull};

use lamellae_core::{Atomic, AtomicOp, AtomicType, Pe, Result};
use lamellae_rofi_sys::{self as sys, Library, rofi_atomic_op_t, rofi_datatype_t};

use crate::arena::Arena;
use crate::failure;

/// ROFI, once it has started. The calls that start an operation return at once only if the connection to the peer is up
/// and fewer than 1,024 operations are in flight; otherwise they spin, until it [ends](crate::errors).
pub(crate) struct Calls(&'static Library);

pub(crate) fn library() -> Result<&'static Library> {
    Library::get().map_err(failure)
}

fn check(call: &str, code: isize) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(format!("{call} failed with {code}; ROFI has printed why"))) }
}

/// The operand, the expected value and the result of an atomic. On a little-endian CPU a 32-bit value is in the right
/// place too.
pub(crate) type Words = [u64; 3];

impl Calls {
    /// Starts ROFI and allocates the arena. Collective. It spins for ever if a peer dies or cannot be reached.
    ///
    /// # Safety
    /// A process may call this once, with `PMI_FD` open and otherwise idle. ROFI must have a provider to choose.
    pub(crate) unsafe fn start(names: [Option<&CStr>; 2], len: usize) -> Result<(Self, Arena)> {
        let (rofi, mut base) = (library()?, ptr::null_mut());
        let [provider, domain] = names.map(|name| name.map_or(ptr::null_mut(), |name| name.as_ptr().cast_mut()));
        // SAFETY: the caller's promise. ROFI only reads the names, and unmaps the arena only in calls that are never made.
        unsafe {
            check("rofi_init", rofi.rofi_init(provider, domain) as isize)?;
            crate::errors::install(rofi)?;
            check("rofi_alloc", rofi.rofi_alloc(len, 0, &mut base) as isize)?;
            let base = NonNull::new(base.cast()).ok_or_else(|| failure("rofi_alloc gave no memory"))?;
            Ok((Self(rofi), Arena::adopt(base, len)))
        }
    }

    /// This PE's number and the job's size, as ROFI has them.
    pub(crate) fn place(&self) -> (Pe, usize) {
        // SAFETY: ROFI has started.
        unsafe { (self.0.rofi_get_id() as Pe, self.0.rofi_get_size() as usize) }
    }

    /// Makes one round of progress. ROFI does not say whether anything happened, or failed.
    ///
    /// # Safety
    /// The arena, and the buffers of every unfinished operation, must be alive.
    pub(crate) unsafe fn flush(&self) {
        // SAFETY: the caller's promise. The function has no `return` statement, so its value means nothing.
        unsafe { self.0.rofi_flush() };
    }

    /// Spins until every PE has called this.
    ///
    /// # Safety
    /// As for [`flush`](Self::flush).
    pub(crate) unsafe fn barrier(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.rofi_barrier() };
    }

    /// # Safety
    /// As for [`flush`](Self::flush). `remote` must be a range of the arena, and `local` stay readable until the put ends.
    pub(crate) unsafe fn put(&self, pe: Pe, remote: *mut u8, local: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise; ROFI does not write to the source.
        check("rofi_put", unsafe { self.0.rofi_put(remote.cast(), local.cast_mut().cast(), len, pe as c_uint, 0) } as _)
    }

    /// # Safety
    /// As for [`put`](Self::put), and `local` must be writable.
    pub(crate) unsafe fn get(&self, pe: Pe, remote: *mut u8, local: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check("rofi_get", unsafe { self.0.rofi_get(local.cast(), remote.cast(), len, pe as c_uint, 0) } as _)
    }

    /// # Safety
    /// As for [`get`](Self::get), with `words` as the local buffer.
    pub(crate) unsafe fn atomic(
        &self,
        pe: Pe,
        remote: *mut u8,
        atomic: Atomic,
        words: *mut Words,
        fetch: bool,
    ) -> Result<()> {
        let (atomic, remote, pe) = (atomic.canonical(), remote.cast(), pe as c_uint);
        let (ty, op) = translate(atomic).ok_or_else(|| lamellae_core::Error::Unsupported(format!("{atomic:?}")))?;
        let [operand, expected, result] = [0, 1, 2].map(|index| words.cast::<u64>().wrapping_add(index).cast());
        // SAFETY: the caller's promise.
        let code = unsafe {
            words.write([atomic.operand, atomic.expected, 0]);
            match atomic.op {
                AtomicOp::CompareExchange => {
                    self.0.rofi_compare_atomic(remote, operand, expected, result, 1, ty, op, pe)
                }
                _ if fetch || atomic.op == AtomicOp::Load => {
                    self.0.rofi_atomic_fetch(remote, operand, result, 1, ty, op, pe)
                }
                _ => self.0.rofi_atomic_op(remote, operand, 1, ty, op, pe),
            }
        };
        check("an atomic operation", code)
    }

    /// Whether the provider has this operation, in every form that [`atomic`](Self::atomic) uses.
    pub(crate) fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        let Some((ty, code)) = translate(Atomic::new(ty, op, 0).canonical()) else { return false };
        // SAFETY: ROFI has started, and these only ask.
        unsafe {
            match op {
                AtomicOp::CompareExchange => self.0.rofi_query_compare_atomic(ty, code) == 0,
                AtomicOp::Load => self.0.rofi_query_fetch_atomic(ty, code) == 0,
                _ => self.0.rofi_query_fetch_atomic(ty, code) == 0 && self.0.rofi_query_atomic(ty, code) == 0,
            }
        }
    }
}

fn translate(atomic: Atomic) -> Option<(rofi_datatype_t, rofi_atomic_op_t)> {
    let ty = match atomic.ty {
        AtomicType::U32 => sys::ROFI_DATATYPE_UINT32,
        AtomicType::I32 => sys::ROFI_DATATYPE_INT32,
        AtomicType::F32 => sys::ROFI_DATATYPE_FLOAT,
        AtomicType::U64 => sys::ROFI_DATATYPE_UINT64,
        AtomicType::I64 => sys::ROFI_DATATYPE_INT64,
        AtomicType::F64 => sys::ROFI_DATATYPE_DOUBLE,
        _ => return None,
    };
    let op = match atomic.op {
        AtomicOp::Load => sys::ROFI_ATOMIC_OP_READ,
        AtomicOp::Store => sys::ROFI_ATOMIC_OP_WRITE,
        AtomicOp::CompareExchange => sys::ROFI_ATOMIC_OP_CSWAP,
        AtomicOp::Add => sys::ROFI_ATOMIC_OP_SUM,
        AtomicOp::Mul => sys::ROFI_ATOMIC_OP_PROD,
        // They are libfabric's, which would never replace a NaN.
        AtomicOp::Min | AtomicOp::Max if atomic.ty.is_float() => return None,
        AtomicOp::Min => sys::ROFI_ATOMIC_OP_MIN,
        AtomicOp::Max => sys::ROFI_ATOMIC_OP_MAX,
        AtomicOp::And => sys::ROFI_ATOMIC_OP_BAND,
        AtomicOp::Or => sys::ROFI_ATOMIC_OP_BOR,
        AtomicOp::Xor => sys::ROFI_ATOMIC_OP_BXOR,
        _ => return None,
    };
    Some((ty, op))
}
