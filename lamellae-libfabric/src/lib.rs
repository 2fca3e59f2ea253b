//! The libfabric transport of Lamellae: puts, gets, atomics and messages over any provider with reliable RMA.
//!
//! [`Libfabric`] implements the traits of [`lamellae_core`], so [`Blocking`](lamellae_core::Blocking) or a runtime can
//! drive it. [`AsyncContext`] offers the same operations as futures, which a [`Driver`] completes on any executor. The
//! crate starts no thread and has no environment variables of its own; libfabric's apply.
//!
//! ```
//! use lamellae_core::{Blocking, CommShutdown, Lane, bootstrap::Threads};
//! use lamellae_libfabric::{Libfabric, Options};
//!
//! let fabric = Libfabric::open(&Threads::group(1)[0], &Options::default())?;
//! let link = Blocking::new(&fabric)?;
//! link.send(0, Lane::Control, b"hello")?;
//! assert_eq!(link.receive(Lane::Control)?, (0, b"hello".to_vec()));
//! fabric.shutdown()?;
//! # Ok::<(), lamellae_core::Error>(())
//! ```

mod atomics;
mod choose;
mod connections;
mod context;
mod discover;
mod driver;
mod endpoint;
mod engine;
mod fallback;
mod ffi;
mod flush;
mod futures;
mod memory;
mod open;
mod request;
mod shared;
#[cfg(test)]
mod shim;
mod slots;
mod transport;
mod tuning;
mod wakeup;

pub use discover::{Provider, providers};
pub use driver::Driver;
pub use futures::AsyncContext;
pub use open::Options;
pub use transport::Libfabric;
