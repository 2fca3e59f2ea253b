//! The contract between the Lamellae runtime and the transports that move its bytes.
//!
//! A transport implements [`CommInfo`], [`CommMem`], [`CommProgress`] and [`CommShutdown`], which together make a
//! [`Transport`], and hands out [`Context`]s. It learns about its peers from a [`Bootstrap`] that the caller supplies,
//! keeps no global state and starts no thread, so it embeds in any runtime. [`Blocking`] drives one without a runtime.
//!
//! The layer is thin and unsafe: callers check bounds and alignment, and a transport trusts them.
//!
//! Items that the documentation hides serve the other Lamellae crates, and may change in any release.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Lamellae supports Linux on x86-64 and aarch64 only");

mod atomic;
mod barrier;
mod blocking;
pub mod bootstrap;
mod caps;
mod collective;
mod completion;
#[cfg(feature = "conformance")]
pub mod conformance;
mod context;
mod error;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod fuzz;
mod hosts;
mod interface;
mod lifeline;
#[cfg(feature = "load")]
#[doc(hidden)]
pub mod load;
#[doc(hidden)]
pub mod mail;
mod mapping;
pub mod racy;
mod ranges;
#[doc(hidden)]
pub mod rdma;
mod segment;
#[cfg(feature = "sim")]
pub mod sim;
mod sleeper;
mod socket;
mod transport;

pub use atomic::{Atomic, AtomicOp, AtomicType};
pub use barrier::MessageBarrier;
pub use blocking::{Blocking, wait_until};
pub use bootstrap::Bootstrap;
pub use caps::Caps;
pub use collective::{AllReduce, Collective, Collectives, Combine, Verdict};
pub use completion::{Completion, Epoch, Ledger, Token};
pub use context::{Context, Lane, message_len};
pub use error::{Error, Result};
pub use hosts::Hosts;
pub use interface::Interface;
pub use lifeline::Lifeline;
pub use mapping::Mapping;
#[doc(hidden)]
pub use mapping::discard_shared_pages;
#[doc(hidden)]
pub use ranges::Ranges;
pub use segment::{MemoryKind, RemoteSegment, Segment, SegmentId, SegmentTable};
pub use sleeper::FdSleeper;
pub use transport::{CommInfo, CommMem, CommProgress, CommShutdown, Ticket, Transport};

/// The number of a processing element, from 0 up to the size of the job.
pub type Pe = usize;

/// Eight random bytes from the kernel, for job keys, memory keys and unique names.
#[doc(hidden)]
pub fn random_u64() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|errno| Error::os("getrandom", errno))?;
    Ok(u64::from_le_bytes(bytes))
}
