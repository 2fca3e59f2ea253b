//! Helpers for the authors of backends. A runtime that only uses a transport needs none of them.
//!
//! | For | Here | At the crate's root |
//! |---|---|---|
//! | Start-up | [`rdma`], [`random_u64`], [`with_environment`], and `load` with the feature of that name | [`Interface`](crate::Interface), [`all_gather_outcome`](crate::bootstrap::all_gather_outcome) |
//! | Memory | [`Ranges`], [`copy`], [`discard_shared_pages`], [`host_memory`], [`prefetch`], [`spare_memory`] | [`SegmentTable`](crate::SegmentTable), [`Mapping`](crate::Mapping), [`racy`] |
//! | Messages | [`MessageQueues`], [`wire`] | [`message_len`](crate::message_len), [`MessageBarrier`](crate::MessageBarrier) |
//! | Progress | [`EngineLock`] | [`Ledger`](crate::Ledger), [`FdSleeper`](crate::FdSleeper), [`wait_until`](crate::wait_until) |
//! | Failures | [`local_failure`], [`print_line`], [`TcpConnection`] | [`Lifeline`](crate::Lifeline) |

mod engine;
mod environment;
#[cfg(feature = "load")]
pub mod load;
mod memory;
mod numbering;
mod queues;
mod ranges;
pub mod rdma;
mod tcp;
pub mod wire;

pub use engine::{Engine, EngineLock, Report, Request};
pub use environment::with_environment;
pub use memory::{host_memory, spare_memory};
pub use queues::MessageQueues;
pub use ranges::Ranges;
pub use tcp::TcpConnection;

pub use crate::mapping::discard_shared_pages;
use crate::{Error, Pe, Result, racy};

/// Eight random bytes from the kernel, for job keys, memory keys and unique names.
pub fn random_u64() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|errno| Error::os("getrandom", errno))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Fails unless `len` bytes suit a [put that notifies](crate::Context::try_put_notify), on a transport with this
/// [`limit`](crate::Caps::max_put_notify).
pub fn check_put_notify(len: usize, limit: usize) -> Result<()> {
    let refusal =
        || Error::Unsupported(format!("a put of {len} bytes with a notification; `max_put_notify` is {limit}"));
    if (1..=limit).contains(&len) { Ok(()) } else { Err(refusal()) }
}

/// Starts to bring a copy of the line at `_address` into this core's cache.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch is a hint, which any address may be given to.
    #[cfg(not(lamellae_portable))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

/// Explains the `errno` with which a transfer of PE `me` has ended, if the fault is that PE's own. From a socket call, such an
/// error leaves the connection open, and says nothing about the target.
pub fn local_failure(errno: i32, me: Pe) -> Option<String> {
    let hint = match errno {
        libc::EFAULT => format!("its buffer on PE {me} is not valid memory, or is too short"),
        libc::ENOMEM | libc::ENOBUFS => format!("the host of PE {me} is short of memory"),
        libc::EINVAL => format!("it was refused on PE {me}, before it left"),
        _ => return None,
    };
    Some(format!("a transfer ended with: {}; {hint}", std::io::Error::from_raw_os_error(errno)))
}

/// Prints `text` and a newline on standard error in one write, and ignores a failure. `eprintln!` writes each piece of its
/// format apart, so the lines of PEs that share the stream get spliced; and it panics if the stream is closed.
pub fn print_line(text: &str) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{text}\n").as_bytes());
}

/// A `copy_from_slice` between a segment and the program's memory. As [`racy::copy`] does, it avoids an alignment at which the C
/// library's copy is many times slower.
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn copy(target: &mut [u8], source: &[u8]) {
    if source.len() <= racy::PIECE || source.len() != target.len() {
        return target.copy_from_slice(source);
    }
    // SAFETY: both are that long.
    unsafe { racy::copy(source.as_ptr(), target.as_mut_ptr(), source.len()) }
}

/// An `extend_from_slice` that avoids the same alignment as [`copy`]. Buffers for messages of a power of two often have it.
#[inline(always)]
pub fn append(target: &mut Vec<u8>, source: &[u8]) {
    if source.len() <= racy::PIECE {
        return target.extend_from_slice(source);
    }
    target.reserve(source.len());
    // SAFETY: there is room for those bytes, and they are written before they count.
    unsafe {
        racy::copy(source.as_ptr(), target.as_mut_ptr().add(target.len()), source.len());
        target.set_len(target.len() + source.len());
    }
}
