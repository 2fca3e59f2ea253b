//! A simulated fabric that is as unhelpful as the transport contract allows, and repeatable.
//!
//! It delays and reorders everything, says "would block" at random, takes at most 4 KiB at a time, reads a put's source
//! as late as it may, gives no direct pointers, and does nothing at a PE until that PE polls. Its atomics are missing, or
//! not atomic against the CPU. It fails the job if an operation reaches a segment that has been destroyed. It caches
//! registrations, and refuses shared memory whose pages have been replaced behind that cache.
//!
//! Each PE is a thread, but only one runs at a time, and one seeded scheduler with a virtual clock picks it. So a program
//! that waits only through the transport, and starts no threads, does the same for the same seed.

mod cache;
mod fabric;
mod schedule;
mod transport;
mod wire;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub(crate) use cache::invalidate;
use fabric::Fabric;
use transport::SimTransport;

use crate::{CommShutdown, Transport};

/// Which atomics the fabric has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// None at all.
    None,
    /// Compare-exchange and add, on unsigned words.
    Few,
    /// Every operation on every type.
    All,
}

/// What to simulate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Decides every delay, refusal and switch between PEs.
    pub seed: u64,
    /// The atomics on offer.
    pub atomics: Atomics,
    /// How many hosts the PEs are dealt out to, in turn. Sharing a host shares no memory.
    pub hosts: usize,
    /// If this is not empty, it has a label for each PE, and those with equal labels share a host instead.
    pub placement: Vec<usize>,
    /// The longest message, which must be at least 4,000 bytes.
    pub max_message: usize,
    /// If set, everything takes this long and is refused only when a queue is full, so that the clock counts rounds.
    pub steady_latency: Option<Duration>,
    /// The most memory that one PE's segments may take.
    pub memory: usize,
    /// The job fails when the virtual clock passes this, which turns a hang into an error.
    pub time_limit: Duration,
    /// The scheduler stores the number of the running PE here, so that a watchdog can name one that never yields.
    pub running_pe: Arc<AtomicUsize>,
}

impl Options {
    /// No atomics, a host for each PE, the shortest messages that the contract allows, 1 GiB each and two virtual minutes.
    pub fn new(seed: u64) -> Self {
        let (memory, time_limit, running_pe) = (1 << 30, Duration::from_secs(120), Arc::default());
        let (atomics, hosts, placement, max_message) = (Atomics::None, usize::MAX, Vec::new(), 4000);
        Self { seed, atomics, hosts, placement, max_message, steady_latency: None, memory, time_limit, running_pe }
    }
}

/// How a simulation went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// What each PE returned.
    pub results: Vec<T>,
    /// A digest of every event and switch, with its time.
    pub trace: u64,
    /// What each PE sent to other hosts.
    pub network: Vec<NetworkUse>,
}

/// What one PE sent to other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetworkUse {
    /// How many PEs there it exchanged anything with, either way: the connections that it would need.
    pub peers: usize,
    /// How many messages it sent there, but for those of the transport's own barrier.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// Runs `main` on `pes` simulated PEs. A PE that returns without shutting its transport down has failed.
///
/// # Panics
/// With the panic of the first PE that panicked, once all have ended.
pub fn run<T: Send>(pes: usize, options: &Options, main: impl Fn(Arc<dyn Transport>) -> T + Sync) -> Outcome<T> {
    let (fabric, first_panic) = (Arc::new(Fabric::new(pes, options)), parking_lot::Mutex::new(None));
    let live = |pe| {
        let transport = Arc::new(SimTransport::new(fabric.clone(), pe, options));
        fabric.enter(pe);
        let result = catch_unwind(AssertUnwindSafe(|| main(transport.clone())));
        let result = result.map_err(|panic| _ = first_panic.lock().get_or_insert(panic)).ok();
        transport.force_shutdown();
        fabric.exit();
        result
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let thread = |pe| std::thread::Builder::new().name(format!("PE {pe}")).stack_size(8 << 20);
        let start = |pe| thread(pe).spawn_scoped(scope, move || live(pe)).expect("a thread for each PE");
        let threads: Vec<_> = (0..pes).map(start).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
    });
    match first_panic.into_inner() {
        Some(panic) => resume_unwind(panic),
        None => Outcome { results, trace: fabric.trace(), network: fabric.network_use() },
    }
}
