//! What a binding for another language needs, and a Rust program does not (feature `raw`).
//!
//! | To | Use |
//! |---|---|
//! | Make memory that exists, such as a program's globals, symmetric | [`Shareable`], [`World::region_over`](crate::World::region_over) |
//! | Start transfers on borrowed buffers | [`Part::start_put_from`](crate::Part::start_put_from), [`Part::start_get_into`](crate::Part::start_get_into) |
//! | Make atomics of any type on bytes | [`Part::atomic`](crate::Part::atomic), [`World::fetched`](crate::World::fetched) |
//! | Load and store a peer's memory | [`Part::as_ptr`](crate::Part::as_ptr), [`World::is_direct`](crate::World::is_direct) |
//! | Wait for any condition on memory | [`World::wait_for`](crate::World::wait_for), [`World::spin_for`](crate::World::spin_for), [`World::relax`](crate::World::relax) |
//! | Make a team among its members alone | [`World::team_of`](crate::World::team_of) |
//! | Reduce bytes with a foreign operator | [`Team::all_reduce_raw`](crate::Team::all_reduce_raw), [`Team::scan_raw`](crate::Team::scan_raw) |
//! | Broadcast without synchronising | [`Team::broadcast_raw`](crate::Team::broadcast_raw) |
//! | Have messages name the binding's call | [`named`] |
//! | End the job | [`WorldGuard::allow_exit`](crate::WorldGuard::allow_exit), [`WorldGuard::fail`](crate::WorldGuard::fail), [`WorldGuard::abort`](crate::WorldGuard::abort) |
//!
//! The OpenSHMEM library is written on these and the rest of the public API.

pub use lamellae_core::{AllReduce, Atomic, AtomicType, Completion};

pub use crate::base::named;
pub use crate::memory::Shareable;
pub use crate::team::Signature;
