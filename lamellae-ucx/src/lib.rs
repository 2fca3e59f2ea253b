//! The UCX transport of Lamellae: puts, gets, atomics and messages through UCP.
//!
//! [`Ucx`] implements the traits of [`lamellae_core`], so [`Blocking`](lamellae_core::Blocking) or a runtime can drive
//! it. UCX's own `UCX_` variables apply.
//!
//! ```
//! use lamellae_core::{Blocking, CommShutdown, Lane, bootstrap::Threads};
//! use lamellae_ucx::{Options, Ucx};
//!
//! let ucx = Ucx::open(&Threads::group(1)[0], &Options::default())?;
//! let link = Blocking::new(&ucx)?;
//! link.send(0, Lane::Control, b"hello")?;
//! assert_eq!(link.receive(Lane::Control)?, (0, b"hello".to_vec()));
//! ucx.shutdown()?;
//! # Ok::<(), lamellae_core::Error>(())
//! ```

mod atomics;
mod config;
mod context;
mod engine;
mod ffi;
mod key;
mod main_worker;
mod open;
mod peers;
mod pool;
mod ports;
mod requests;
mod segments;
mod shared;
mod transfer;
mod transport;
mod worker;

pub use config::Options;
pub use ffi::version;
pub use transport::Ucx;
