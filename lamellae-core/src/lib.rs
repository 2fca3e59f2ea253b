//! The contract between the Lamellae runtime and the transports that move its bytes.
//!
//! A transport implements [`CommInfo`], [`CommMem`], [`CommProgress`] and [`CommShutdown`], which together make a
//! [`Transport`], and hands out [`Context`]s. It learns about its peers from a [`Bootstrap`] that the caller supplies,
//! keeps no global state and starts no thread, so it embeds in any runtime. [`Blocking`] drives one without a runtime.
//!
//! The layer is thin and unsafe: callers check bounds and alignment, and a transport trusts them.
//!
//! # The contract
//!
//! This is all that a runtime sees of a transport.
//!
//! | Subject | Items |
//! |---|---|
//! | The transport | [`Transport`], [`Caps`], [`Hosts`], [`Ticket`], [`Error`] |
//! | Start-up | [`Bootstrap`], whose implementations are in [`bootstrap`] |
//! | Memory | [`Segment`], [`RemoteSegment`], [`SegmentId`], [`MemoryKind`] |
//! | Operations | [`Context`], [`Lane`], [`Atomic`], [`AtomicOp`], [`AtomicType`] |
//! | Completion | [`Completion`], [`Token`] |
//! | Collectives, which are optional | [`Collectives`], [`Collective`], [`AllReduce`], [`Verdict`] |
//!
//! # Writing a backend
//!
//! [`backend`] lists the helpers that our own backends are built from. None is required. The feature `conformance` adds
//! the test suite that every transport must pass, and `sim` a simulated fabric to test a runtime on.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Lamellae supports Linux on x86-64 and aarch64 only");

mod atomic;
pub mod backend;
mod barrier;
mod blocking;
pub mod bootstrap;
mod caps;
mod collective;
mod completion;
#[cfg(feature = "conformance")]
pub mod conformance;
mod context;
mod cut_links;
mod error;
mod failure_detector;
#[cfg(feature = "sim")]
pub mod fuzz;
mod hosts;
mod interface;
mod mapping;
pub mod racy;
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
pub use failure_detector::Lifeline;
pub use hosts::Hosts;
pub use interface::Interface;
pub use mapping::Mapping;
pub use segment::{MemoryKind, RemoteSegment, Segment, SegmentId, SegmentTable};
pub use sleeper::FdSleeper;
pub use transport::{CommInfo, CommMem, CommProgress, CommShutdown, Ticket, Transport};

/// The number of a processing element, from 0 up to the size of the job.
pub type Pe = usize;
