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
//! | Start a job | [`run`], [`init`], [`Builder`] |
//! | Put, get and update remote memory | [`SharedRegion`], [`OneSidedRegion`], [`Part`], [`Local`] |
//! | Order and complete those | [`World::fence`], [`World::quiet`], [`Team::barrier`], [`Context`] |
//! | Run code on another PE | [`Am`], [`Team::send`], [`Team::call`], [`World::quiesce`] |
//! | Wait for some messages apart from the rest | [`TaskGroup`] |
//! | Keep state for handlers | [`Darc`], [`Mutex`], [`RwDarc`], [`WeakDarc`] |
//! | Spread data over the PEs | [`Array`], [`DistributedMap`] |
//! | Count, group, join and sort | [`Counter`], [`DistributedSet`], [`Team::group_by`], [`DistributedMap::join`], [`Team::sort_by_key`] |
//! | Balance tasks that make tasks | [`Team::work_pool`] |
//! | Compute on a grid with halos | the `grid` module, with the feature of that name |
//! | Read and write files together | the `file` module, with the `files` feature |
//! | Combine data, and group PEs | [`Team`] |
//! | Test a program on several PEs | [`testing`] |
//! | Do the same with GPU memory | the `gpu` module, with the feature of that name |
//! | Bind the runtime to another language | the `raw` module, with the feature of that name |
//! | See what a job does | [`Builder::stats`], [`Builder::trace`] |
//!
//! # Blocking and async forms
//!
//! The plain name blocks. Its `_async` form starts the operation at once and returns a [`Pending`], to await or
//! [wait](Pending::wait) for; it owns its buffers and hands them back, and an error that nobody reads from it ends the job. Every call that waits for a result or for other PEs
//! has one, except these:
//!
//! | Calls | Instead |
//! |---|---|
//! | Those that borrow the caller's closures or output: the consumers of an [`Iter`](array::Iter), `for_each_mut`, `zip_mut`, and the batches that end in `_into` | Make them outside handlers. [`for_each_concurrent`](array::Iter::for_each_concurrent) takes an async closure |
//! | Shorthands: `to_vec`, `values`, `get_value`, `barrier_all` and `sync_all` | `get_async`, `barrier_async`, `sync_async` |
//! | Strided transfers, `fence`, `try_lock`, `unlock` and the cast of a one-sided region, which wait only for the transport | A handler may make them as they are |
//! | Those of files, grids, counters, sets, joins, `array_from_local`, `sort_by_key` and `work_pool`, which are made of several waits | Make them outside handlers. A set's `map` has `_async` forms |
//! | [`into_unchecked`](Array::into_unchecked), and `trim_gpu` | Make them outside handlers |
//!
//! A call that waits for other PEs runs handlers meanwhile, so do not hold a lock across it that a handler may take;
//! [`Mutex`] checks that.
//!
//! # Errors
//!
//! A method's own text names the errors that are special to it. These are common to all:
//!
//! | [`Error`] | From |
//! |---|---|
//! | [`PeerFailed`](Error::PeerFailed), [`Transport`](Error::Transport), [`Closed`](Error::Closed) | Any call, once a PE has died, the transport has failed, or the job is over |
//! | [`InvalidPe`](Error::InvalidPe), [`OutOfBounds`](Error::OutOfBounds), [`InvalidArgument`](Error::InvalidArgument) | A bad PE number, index, or other argument |
//! | [`Mismatch`](Error::Mismatch) | A collective call that differs between PEs |
//! | [`ConcurrentCollectives`](Error::ConcurrentCollectives) | Collective calls on one team from several threads at once |
//! | [`Forked`](Error::Forked) | Any call in a forked child |
//! | [`Deadlock`](Error::Deadlock) | No PE can ever go on. It shows who waits for what |
//! | [`WouldDeadlock`](Error::WouldDeadlock) | A blocking call that runs handlers, made in a handler or under a [`Mutex`] |
//! | [`OutOfMemory`](Error::OutOfMemory) | A call that makes a region, an array or a lock |
//! | [`Encode`](Error::Encode), [`Decode`](Error::Decode) | A call that sends a serde value |
//! | [`File`](Error::File) | A call that reads or writes a file |
//! | [`Panicked`](Error::Panicked) | A call that waits for a handler or a task |
//!
//! # Stability
//!
//! A program that is written against one release's documented items, features and settings keeps working in later ones.
//! Version 1 of `serde` and of `bytemuck` is part of that. These may change: hidden items, the texts of errors and
//! reports, the formats of statistics and timelines, the order of events that a seed gives, and what PEs send each other.

// PEs share their streams, and these macros write a line in pieces.
#![warn(clippy::print_stderr, clippy::print_stdout)]

mod am;
pub mod array;
mod base;
mod batch;
mod bytes;
mod codec;
mod collectives;
mod containers;
mod context;
mod darc;
mod deadlock;
#[cfg_attr(not(feature = "gpu"), path = "device/absent.rs")]
mod device;
mod digest;
mod error;
#[cfg(feature = "files")]
pub mod file;
#[cfg(feature = "gpu")]
pub mod gpu;
#[cfg(feature = "grid")]
pub mod grid;
mod launch;
mod lifetimes;
mod map;
mod members;
mod memory;
mod messaging;
mod mutex;
mod observe;
mod pages;
mod pending;
#[cfg(feature = "raw")]
pub mod raw;
mod region;
mod rendezvous;
mod rma;
mod routing;
mod runtime;
mod rwlock;
mod settings;
mod start;
mod team;
pub mod update;

pub use am::{Am, TaskGroup};
pub use array::Array;
pub use bytes::Bytes;
pub use codec::Wire;
pub use containers::{Counter, DistributedSet, Tasks};
pub use context::Context;
pub use darc::{Darc, RwDarc, WeakDarc};
pub use error::{CastError, Error, Result};
pub use lamellae_core::{AtomicOp, Bootstrap, Collective, Error as TransportError, Transport};
#[doc(hidden)]
pub use launch::launcher_main;
pub use map::{DistributedMap, MapHasher};
pub use memory::{HeapReport, PoolReport};
pub use mutex::{Mutex, MutexGuard};
pub use pending::Pending;
pub use region::{
    AtomicElement, AtomicInteger, DistributedLock, DistributedLockGuard, Local, OneSidedRegion, Part, SharedRegion,
    Signal,
};
pub use rwlock::{ReadGuard, WriteGuard};
pub use settings::{Backend, LogLevel};
#[doc(hidden)]
pub use start::provider_in_use;
pub use start::{Builder, WorldGuard, init, run, testing};
pub use team::{
    And, Data, DataMut, Element, Max, Min, Op, Or, Product, Reducible, Scalar, Sum, Team, Traffic, World, Xor,
};

/// Runs the program on the page about tokio as a test.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../docs/tokio.md")]
struct TokioPage;

/// Runs the README's program as a test.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// And the first program.
#[cfg(doctest)]
#[doc = include_str!("../../docs/first-program.md")]
struct FirstProgram;
