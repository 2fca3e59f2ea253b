//! What the types forbid. Each example must fail to compile; a nightly compiler also checks its error code.
//!
//! Elements are plain data, because a peer may store any bits.
//! ```compile_fail,E0277
//! # fn program(world: &lamellae::World) {
//! world.region::<bool>(1);
//! # }
//! ```
//!
//! A reference would mean nothing on another PE.
//! ```compile_fail,E0277
//! # fn program(world: &lamellae::World) {
//! world.all_gather([&1u8]);
//! # }
//! ```
//!
//! Memory that a peer may write is lent only to `unsafe` code.
//! ```compile_fail,E0133
//! # fn program(world: &lamellae::World) {
//! world.region::<u8>(1).unwrap().local().as_slice();
//! # }
//! ```
//!
//! A part does not outlive its region.
//! ```compile_fail,E0505
//! # fn program(world: &lamellae::World) {
//! let region = world.region::<u8>(1).unwrap();
//! let part = region.at(0);
//! drop(region);
//! part.put_value(0, 1);
//! # }
//! ```
//!
//! Nor its context.
//! ```compile_fail,E0505
//! # fn program(world: &lamellae::World) {
//! let (region, context) = (world.region::<u8>(1).unwrap(), world.context().unwrap());
//! let part = region.at(0).via(&context);
//! drop(context);
//! part.put_value(0, 1);
//! # }
//! ```
//!
//! A put that may be forgotten cannot borrow its source.
//! ```compile_fail,E0308
//! # fn program(world: &lamellae::World) {
//! std::mem::forget(world.region::<u8>(1).unwrap().at(0).put_async(0, &[1]));
//! # }
//! ```
//!
//! Nor can a collective.
//! ```compile_fail,E0597
//! # fn program(world: &lamellae::World) {
//! let mut data = [1u8; 4];
//! std::mem::forget(world.all_reduce_async(&mut data, lamellae::Sum));
//! # }
//! ```
//!
//! A cast takes the handle, so atomics of two widths never meet.
//! ```compile_fail,E0382
//! # fn program(world: &lamellae::World) {
//! let region = world.region::<u64>(1).unwrap();
//! let halves = region.cast::<u32>();
//! region.at(0).add(0, 1);
//! # }
//! ```
//!
//! Atomics are 32 or 64 bits wide.
//! ```compile_fail,E0599
//! # fn program(world: &lamellae::World) {
//! world.region::<u8>(1).unwrap().at(0).fetch_add(0, 1);
//! # }
//! ```
//!
//! A `Darc`'s value is shared with handlers on other threads.
//! ```compile_fail,E0277
//! # fn program(world: &lamellae::World) {
//! world.darc(std::cell::Cell::new(0));
//! # }
//! ```
//!
//! So it is not lent mutably.
//! ```compile_fail,E0594
//! # fn program(world: &lamellae::World) {
//! let mut darc = world.darc(0).unwrap();
//! *darc = 1;
//! # }
//! ```
//!
//! A task may outlive whatever lent the world to the code that spawns it.
//! ```compile_fail,E0521
//! # fn program(world: &lamellae::World) {
//! world.spawn(async move { world.my_pe() });
//! # }
//! ```
//!
//! A mutex's guard marks its own thread, and stays there.
//! ```compile_fail,E0277
//! # fn program(world: &lamellae::World) {
//! static LOCK: lamellae::Mutex<u8> = lamellae::Mutex::new(0);
//! let guard = LOCK.lock();
//! std::thread::spawn(move || drop(guard));
//! # }
//! ```
