//! The scheduler and the virtual clock.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::schedule::Schedule;
use super::wire::Node;
use super::{NetworkUse, Options};
use crate::{Error, Hosts, Pe};

pub(super) struct Fabric {
    state: Mutex<State>,
    turns: Vec<Condvar>,
    pub(super) hosts: Hosts,
    /// Counts each PE's wakes. It is outside the lock, because finishing an operation can wake.
    pub(super) wakes: Vec<AtomicU64>,
}

pub(super) struct State {
    pub(super) options: Options,
    pub(super) random: fastrand::Rng,
    /// In nanoseconds.
    pub(super) clock: u64,
    pub(super) nodes: Vec<Node>,
    pub(super) schedule: Schedule,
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
            schedule: Schedule::new(pes),
            running: 0,
            trace: DefaultHasher::new(),
        };
        let (turns, wakes) = (0..pes).map(|_| Default::default()).collect();
        assert!([0, pes].contains(&options.placement.len()), "the placement needs a label for each PE");
        let host = |pe| options.placement.get(pe).copied().unwrap_or(pe % options.hosts.max(1));
        Self { state: Mutex::new(state), turns, hosts: Hosts::from_labels((0..pes).map(host)), wakes }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn trace(&self) -> u64 {
        self.lock().trace.finish()
    }

    pub(super) fn network_use(&self) -> Vec<NetworkUse> {
        let peers = |node: &Node| node.peers.iter().map(|word| word.count_ones() as usize).sum();
        self.lock().nodes.iter().map(|node| NetworkUse { peers: peers(node), ..node.network }).collect()
    }

    /// Notes a contact, if it is between hosts, and counts a `message` of this length.
    pub(super) fn count(&self, state: &mut State, from: Pe, to: Pe, message: Option<usize>) {
        if self.hosts.host_of(from) == self.hosts.host_of(to) {
            return;
        }
        for (one, other) in [(from, to), (to, from)] {
            state.nodes[one].peers.resize(self.turns.len().div_ceil(64), 0);
            state.nodes[one].peers[other / 64] |= 1 << (other % 64);
        }
        let NetworkUse { messages, bytes, .. } = &mut state.nodes[from].network;
        (*messages, *bytes) = (*messages + u64::from(message.is_some()), *bytes + message.unwrap_or(0) as u64);
    }

    /// Waits for the first turn of `pe`.
    pub(super) fn enter(&self, pe: Pe) {
        self.turns[pe].wait_while(&mut self.lock(), |state| state.running != pe);
    }

    /// Ends the turn of the running PE for good.
    pub(super) fn exit(&self) {
        self.switch(&mut self.lock());
    }

    /// Lets other PEs run, until `time` has passed or an event is due at `pe`.
    pub(super) fn pause(&self, state: &mut MutexGuard<'_, State>, pe: Pe, time: Duration) {
        assert_eq!(state.running, pe, "a simulated PE must not use its transport from a second thread");
        let alarm = state.clock.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX));
        let time = state.nodes[pe].next_event().map_or(alarm, |event| event.min(alarm));
        state.schedule.sleep(pe, time);
        self.switch(state);
        self.turns[pe].wait_while(state, |state| state.running != pe);
    }

    /// Gives the turn to one of the PEs that are due, after moving the clock on if none is.
    fn switch(&self, state: &mut State) {
        let Some(next) = state.schedule.pick(&mut state.clock, &mut state.random) else { return };
        state.running = next;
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
