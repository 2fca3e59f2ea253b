//! A partitioned-global-address-space runtime. A job is several processing elements (PEs) that run one binary. They read
//! and write each other's memory one-sidedly, and run active messages on each other, in safe Rust.
//!
//! ```
//! use lamellae::Sum;
//!
//! fn main() -> lamellae::Result<()> {
//!     lamellae::run(|world| {
//!         let visits = world.region::<u64>(1)?;
//!         visits.at((world.my_pe() + 1) % world.num_pes()).add(0, 1)?;
//!         world.barrier()?;
//!         let total = world.all_reduce(visits.local().load(0)?, Sum)?;
//!         assert_eq!(total, world.num_pes() as u64);
//!         Ok(())
//!     })
//! }
//! ```
//!
//! Start it with `LAMELLAE_PES=4 ./program`, `lamellae-run -n 4 ./program`, or a cluster's launcher.
//!
//! | To | Use |
//! |---|---|
//! | Start a job | [`run`], [`Builder`] |
//! | Put, get and update remote memory | [`SharedRegion`], [`OneSidedRegion`], [`Part`], [`Local`] |
//! | Order and complete those | [`World::fence`], [`World::quiet`], [`Team::barrier`], [`Context`] |
//! | Run code on another PE | [`Am`], [`Team::send`], [`Team::call`], [`World::quiesce`] |
//! | Wait for some messages apart from the rest | [`TaskGroup`] |
//! | Keep state for handlers | [`Darc`], [`Mutex`], [`RwDarc`], [`WeakDarc`] |
//! | Spread data over the PEs | [`Array`], [`DistributedMap`] |
//! | Combine data, and group PEs | [`Team`] |
//! | Do the same with GPU memory | the `gpu` module, with the feature of that name |
//!
//! Nearly every call that waits has an `_async` form that starts the operation and returns a [`Pending`]. A call that waits for
//! other PEs runs handlers meanwhile, so do not hold a lock across it that a handler may take; [`Mutex`] checks that.
//! Every call fails with [`Error::PeerFailed`] once a PE has died, and with [`Error::Closed`] after the job.

mod am;
pub mod array;
mod batch;
mod bytes;
mod codec;
mod context;
mod darc;
mod error;
#[cfg(doctest)]
mod forbidden;
mod gate;
#[cfg(feature = "gpu")]
pub mod gpu;
#[cfg(not(feature = "gpu"))]
#[path = "gpu/absent.rs"]
mod gpu;
mod heap;
mod launch;
mod map;
mod mutex;
mod objects;
mod observe;
mod progress;
mod region;
mod runtime;
mod settings;
mod start;
mod team;
pub mod update;
mod world;

pub use am::{Am, TaskGroup};
pub use array::Array;
pub use bytes::Bytes;
pub use context::Context;
pub use darc::{Darc, RwDarc, WeakDarc};
pub use error::{CastError, Error, Result};
pub use gate::{ReadGuard, WriteGuard};
pub use heap::{HeapReport, PoolReport};
pub use lamellae_core::{AtomicOp, Collective};
#[doc(hidden)]
pub use launch::launcher_main;
pub use map::{DistributedMap, Wire};
pub use mutex::{Mutex, MutexGuard};
pub use progress::Pending;
pub use region::{
    AtomicElement, AtomicInteger, DistributedLock, DistributedLockGuard, Local, OneSidedRegion, Part, SharedRegion,
    Signal,
};
pub use settings::{Backend, LogLevel};
pub use start::{Builder, run};
pub use team::{And, Data, DataMut, Element, Max, Min, Op, Or, Product, Sum, Team, Xor};
pub use world::{Traffic, World};

/// Runs the README's program as a test.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
