//! The workers that contexts have to themselves, beside the home worker.
//!
//! A side worker only starts puts, gets and atomics, towards other PEs' home workers. Nothing arrives at it but their
//! replies, so it needs progress only while it is active. Each has a UCP context of its own: workers that share one
//! are safe on different threads only in some builds of UCX.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use lamellae_core::{Error, Pe, Result};
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::peers::Card;
use crate::requests::StreamId;
use crate::worker::{Context, Worker};

/// Each takes buffers, descriptors and a connection to every PE that it reaches. Further contexts share the home worker.
const MAX_SIDES: usize = 16;

/// The one stream of a side worker.
pub(crate) const STREAM: StreamId = 0;

/// What it takes to open a worker.
pub(crate) struct Recipe {
    pub(crate) defaults: Vec<(String, String)>,
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) me: Pe,
    pub(crate) cards: Arc<[Card]>,
}

/// The worker that carries a context's puts, gets and atomics.
#[derive(Clone, Copy)]
pub(crate) enum Lease {
    Home,
    Side(usize),
    /// The home worker, although another context has it.
    Guest,
}

pub(crate) struct State {
    pub(crate) engine: Engine,
    /// Keeps other threads off a worker that has failed, until the transport is closed.
    pub(crate) failure: Option<Error>,
    is_active: bool,
}

/// Aligned so that the locks of two threads share no cache line.
#[repr(align(128))]
pub(crate) struct Side {
    pub(crate) state: Mutex<State>,
    pub(crate) descriptor: OwnedFd,
    bit: u32,
}

#[derive(Default)]
struct Loans {
    home_is_lent: bool,
    free: Vec<usize>,
    opened: usize,
    /// A worker could not be opened, so no more are tried.
    exhausted: bool,
}

pub(crate) struct Sides {
    recipe: Recipe,
    loans: Mutex<Loans>,
    all: [OnceLock<Side>; MAX_SIDES],
    /// A bit for each worker that needs progress. It changes under that worker's lock.
    active: AtomicU32,
}

impl Sides {
    pub(crate) fn new(recipe: Recipe) -> Self {
        Self { recipe, loans: Mutex::default(), all: Default::default(), active: 0.into() }
    }

    /// The home worker if no context has it, and else an idle worker or a new one.
    #[cold]
    pub(crate) fn lend(&self, swaps_words: bool) -> Lease {
        let mut loans = self.loans.lock();
        if !std::mem::replace(&mut loans.home_is_lent, true) {
            return Lease::Home;
        }
        if let Some(index) = loans.free.pop() {
            return Lease::Side(index);
        }
        let index = loans.opened;
        if loans.exhausted || index == MAX_SIDES {
            return Lease::Guest;
        }
        match self.open(index, swaps_words) {
            Ok(side) => {
                self.all[index].get_or_init(|| side);
                loans.opened += 1;
                Lease::Side(index)
            }
            Err(error) => {
                tracing::warn!(%error, "cannot open another UCX worker, so contexts will share one");
                loans.exhausted = true;
                Lease::Guest
            }
        }
    }

    fn open(&self, index: usize, swaps_words: bool) -> Result<Side> {
        let Recipe { defaults, settings, me, cards } = &self.recipe;
        let worker = Worker::open(Context::open(defaults, settings, cards.len())?, cards.len())?;
        let (descriptor, mut engine) = (worker.descriptor()?, Engine::new(worker, *me, cards.clone()));
        engine.swaps_words = swaps_words;
        engine.requests.open_stream();
        Ok(Side { state: State { engine, failure: None, is_active: false }.into(), descriptor, bit: 1 << index })
    }

    /// The next context to get the worker inherits what was left unfinished.
    pub(crate) fn take_back(&self, lease: Lease) {
        match lease {
            Lease::Home => self.loans.lock().home_is_lent = false,
            Lease::Side(index) => self.loans.lock().free.push(index),
            Lease::Guest => {}
        }
    }

    #[inline]
    pub(crate) fn of(&self, lease: Lease) -> Option<&Side> {
        if let Lease::Side(index) = lease { self.all[index].get() } else { None }
    }

    /// Every worker that has been lent before this call.
    pub(crate) fn opened(&self) -> impl Iterator<Item = &Side> {
        let opened = self.loans.lock().opened;
        self.all[..opened].iter().filter_map(OnceLock::get)
    }

    #[inline]
    pub(crate) fn active(&self) -> impl Iterator<Item = &Side> {
        let mut bits = self.active.load(SeqCst);
        std::iter::from_fn(move || {
            let side = self.all.get(bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            side.get()
        })
    }

    /// Notes whether a worker needs progress. If it has just begun to, sleepers have to add its descriptor.
    #[inline]
    pub(crate) fn update(&self, side: &Side, state: &mut State) {
        if state.engine.requests.is_active(STREAM) != state.is_active {
            self.active.fetch_xor(side.bit, SeqCst);
            state.is_active = !state.is_active;
            state.engine.news |= state.is_active;
        }
    }
}
