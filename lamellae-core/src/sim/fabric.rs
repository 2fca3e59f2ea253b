//! The scheduler and the virtual clock.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Options;
use super::wire::Node;
use crate::{Error, Pe};

pub(super) struct Fabric {
    state: Mutex<State>,
    turns: Vec<Condvar>,
    /// Counts each PE's wakes. It is outside the lock, because finishing an operation can wake.
    pub(super) wakes: Vec<AtomicU64>,
}

pub(super) struct State {
    pub(super) options: Options,
    pub(super) random: fastrand::Rng,
    /// In nanoseconds.
    pub(super) clock: u64,
    pub(super) nodes: Vec<Node>,
    /// When each PE wants to run again, if no event comes first; `None` once it has exited.
    alarms: Vec<Option<u64>>,
    running: Pe,
    trace: DefaultHasher,
}

impl Fabric {
    pub(super) fn new(pes: usize, options: &Options) -> Self {
        let state = State {
            options: options.clone(),
            random: fastrand::Rng::with_seed(options.seed),
            clock: 0,
            nodes: (0..pes).map(|_| Node::default()).collect(),
            alarms: vec![Some(0); pes],
            running: 0,
            trace: DefaultHasher::new(),
        };
        let (turns, wakes) = (0..pes).map(|_| Default::default()).collect();
        Self { state: Mutex::new(state), turns, wakes }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn trace(&self) -> u64 {
        self.lock().trace.finish()
    }

    /// Waits for the first turn of `pe`.
    pub(super) fn enter(&self, pe: Pe) {
        self.turns[pe].wait_while(&mut self.lock(), |state| state.running != pe);
    }

    pub(super) fn exit(&self, pe: Pe) {
        let mut state = self.lock();
        state.alarms[pe] = None;
        self.switch(&mut state);
    }

    /// Lets other PEs run, until `time` has passed or an event is due at `pe`.
    pub(super) fn pause(&self, state: &mut MutexGuard<'_, State>, pe: Pe, time: Duration) {
        assert_eq!(state.running, pe, "a simulated PE must not use its transport from a second thread");
        state.alarms[pe] = Some(state.clock.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX)));
        self.switch(state);
        self.turns[pe].wait_while(state, |state| state.running != pe);
    }

    /// Gives the turn to one of the PEs that are due, after moving the clock on if none is.
    fn switch(&self, state: &mut State) {
        let due = |pe: Pe| Some((state.alarms[pe]?.min(state.nodes[pe].next_event().unwrap_or(u64::MAX)), pe));
        let mut ready: Vec<_> = (0..state.nodes.len()).filter_map(due).collect();
        let Some(&(first, _)) = ready.iter().min() else { return };
        state.clock = state.clock.max(first);
        ready.retain(|&(time, _)| time <= state.clock);
        state.running = ready[state.random.usize(..ready.len())].1;
        state.options.running_pe.store(state.running, Relaxed);
        state.record(state.running);
        self.turns[state.running].notify_one();
    }
}

impl State {
    pub(super) fn record(&mut self, what: impl Hash) {
        (self.clock, what).hash(&mut self.trace);
    }

    /// Whether the fabric misbehaves now, which it does one time in `odds`.
    pub(super) fn whim(&mut self, odds: u8) -> bool {
        self.options.steady_latency.is_none() && self.random.u8(..odds) == 0
    }

    /// How long something takes to cross: about a microsecond, and now and then a hundred times that.
    pub(super) fn latency(&mut self) -> u64 {
        let longest = if self.whim(8) { 100_000 } else { 2_000 };
        self.options.steady_latency.map_or_else(|| self.random.u64(200..longest), |latency| latency.as_nanos() as u64)
    }

    /// Charges a PE for a poll, and fails once the time is up.
    pub(super) fn tick(&mut self) -> Result<(), Error> {
        self.clock += 20;
        let (seed, limit) = (self.options.seed, self.options.time_limit);
        if u128::from(self.clock) <= limit.as_nanos() {
            return Ok(());
        }
        Err(Error::Backend {
            backend: "sim",
            message: format!("seed {seed} hangs: it is still running after {limit:?}"),
        })
    }
}
