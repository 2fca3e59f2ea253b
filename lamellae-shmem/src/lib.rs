//! The Lamellae transport for PEs on one host.
//!
//! Each PE owns one sparse file of shared memory, its *arena*, which all the others map. Puts and gets are direct
//! copies, atomics are the CPU's, and messages go through lock-free rings in the receiver's arena.
//!
//! [`Shmem::open`] joins processes (the `shmem` backend), and [`Shmem::local`] makes PEs for the threads of one process
//! (the `local` backend).
//!
//! ```
//! use lamellae_core::{Blocking, Lane};
//! use lamellae_shmem::{Options, Shmem};
//!
//! let pes = Shmem::local(2, &Options::default())?;
//! Blocking::new(&pes[0])?.send(1, Lane::Control, b"hello")?;
//! assert_eq!(Blocking::new(&pes[1])?.receive(Lane::Control)?, (0, b"hello".to_vec()));
//! # Ok::<(), lamellae_core::Error>(())
//! ```

// The model checker runs only the protocols in `ring` and `doorbell`.
#![cfg_attr(all(loom, test), allow(dead_code))]

mod arena;
mod collectives;
mod context;
mod doorbell;
mod inbox;
mod node;
mod open;
mod prefetch;
mod ring;
mod space;
mod sync;
mod transport;

pub use open::{Options, remove_job_files};
pub use transport::Shmem;
