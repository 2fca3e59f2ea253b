//! The workers that contexts have to themselves, beside the main worker.
//!
//! A dedicated worker only starts puts, gets and atomics, towards other PEs' main workers. Nothing arrives at it but their
//! replies, so it needs progress only while it is active. Each has a UCP context of its own: workers that share one
//! are safe on different threads only in some builds of UCX.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use lamellae_core::{Error, Pe, Result};
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::peers::PeerInfo;
use crate::requests::StreamId;
use crate::worker::{Context, Worker};

/// Each takes buffers, descriptors and a connection to every PE that it reaches. Further contexts share the main worker.
const MAX_DEDICATED: usize = 16;

/// The one stream of a dedicated worker.
pub(crate) const STREAM: StreamId = 0;

/// What is needed to open another worker.
pub(crate) struct WorkerConfig {
    pub(crate) defaults: Vec<(String, String)>,
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) me: Pe,
    pub(crate) infos: Arc<[PeerInfo]>,
}

/// The worker that carries a context's puts, gets and atomics.
#[derive(Clone, Copy)]
pub(crate) enum Assignment {
    Main,
    Dedicated(usize),
    /// The main worker, although another context has it.
    Shared,
}

pub(crate) struct State {
    pub(crate) engine: Engine,
    /// Keeps other threads off a worker that has failed, until the transport is closed.
    pub(crate) failure: Option<Error>,
    is_active: bool,
}

/// Aligned so that the locks of two threads share no cache line.
#[repr(align(128))]
pub(crate) struct DedicatedWorker {
    pub(crate) state: Mutex<State>,
    pub(crate) descriptor: OwnedFd,
    bit: u32,
}

#[derive(Default)]
struct Assignments {
    main_is_assigned: bool,
    free: Vec<usize>,
    opened: usize,
    /// A worker could not be opened, so no more are tried.
    exhausted: bool,
}

pub(crate) struct WorkerPool {
    config: WorkerConfig,
    assignments: Mutex<Assignments>,
    all: [OnceLock<DedicatedWorker>; MAX_DEDICATED],
    /// A bit for each worker that needs progress. It changes under that worker's lock.
    active: AtomicU32,
}

impl WorkerPool {
    pub(crate) fn new(config: WorkerConfig) -> Self {
        Self { config, assignments: Mutex::default(), all: Default::default(), active: 0.into() }
    }

    /// The main worker if no context has it, and else an idle worker or a new one.
    #[cold]
    pub(crate) fn assign(&self) -> Assignment {
        let mut assignments = self.assignments.lock();
        if !std::mem::replace(&mut assignments.main_is_assigned, true) {
            return Assignment::Main;
        }
        if let Some(index) = assignments.free.pop() {
            return Assignment::Dedicated(index);
        }
        let index = assignments.opened;
        if assignments.exhausted || index == MAX_DEDICATED {
            return Assignment::Shared;
        }
        match self.open(index) {
            Ok(dedicated) => {
                self.all[index].get_or_init(|| dedicated);
                assignments.opened += 1;
                Assignment::Dedicated(index)
            }
            Err(error) => {
                tracing::warn!(%error, "cannot open another UCX worker, so contexts will share one");
                assignments.exhausted = true;
                Assignment::Shared
            }
        }
    }

    fn open(&self, index: usize) -> Result<DedicatedWorker> {
        let WorkerConfig { defaults, settings, me, infos } = &self.config;
        let worker = Worker::open(Context::open(defaults, settings, infos.len())?)?;
        let (descriptor, mut engine) = (worker.descriptor()?, Engine::new(worker, *me, infos.clone()));
        engine.requests.open_stream();
        Ok(DedicatedWorker {
            state: State { engine, failure: None, is_active: false }.into(),
            descriptor,
            bit: 1 << index,
        })
    }

    /// The next context to get the worker inherits what was left unfinished.
    pub(crate) fn release(&self, assignment: Assignment) {
        match assignment {
            Assignment::Main => self.assignments.lock().main_is_assigned = false,
            Assignment::Dedicated(index) => self.assignments.lock().free.push(index),
            Assignment::Shared => {}
        }
    }

    #[inline]
    pub(crate) fn of(&self, assignment: Assignment) -> Option<&DedicatedWorker> {
        if let Assignment::Dedicated(index) = assignment { self.all[index].get() } else { None }
    }

    /// Every worker that has been assigned before this call.
    pub(crate) fn opened(&self) -> impl Iterator<Item = &DedicatedWorker> {
        let opened = self.assignments.lock().opened;
        self.all[..opened].iter().filter_map(OnceLock::get)
    }

    #[inline]
    pub(crate) fn active(&self) -> impl Iterator<Item = &DedicatedWorker> {
        let mut bits = self.active.load(SeqCst);
        std::iter::from_fn(move || {
            let dedicated = self.all.get(bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            dedicated.get()
        })
    }

    /// Notes whether a worker needs progress. If it has just begun to, sleepers have to add its descriptor.
    #[inline]
    pub(crate) fn update(&self, dedicated: &DedicatedWorker, state: &mut State) {
        if state.engine.requests.is_active(STREAM) != state.is_active {
            self.active.fetch_xor(dedicated.bit, SeqCst);
            state.is_active = !state.is_active;
            state.engine.wake |= state.is_active;
        }
    }
}
