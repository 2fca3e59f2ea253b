//! The state that a transport shares with its contexts, behind one lock; progress, failure and leaving.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use lamellae_core::backend::{self, EngineLock, Report};
use lamellae_core::{Error, Lane, Lifeline, Pe, Result, Token};

use crate::rings::Rings;
use crate::sockets::{Sockets, connection_lost};
use crate::wire::Wire;

/// The provider reads ahead and handles a few dozen requests per round, so it may have work when its sockets have none.
/// After traffic, this many rounds pass before anybody sleeps.
const DRAIN_ROUNDS: u32 = 6;

/// How long FINs that have been sent may take to arrive.
const FIN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// It starts no more operations, and waits for its last.
    Draining,
    /// It has sent its FIN, so peers may disconnect.
    FinSent,
}

pub(crate) struct Engine {
    pub(crate) wire: Wire,
    pub(crate) rings: Rings,
    pub(crate) phase: Phase,
    detector: Lifeline,
    /// When the failure detector first reported a failure.
    failure_seen: Option<Instant>,
    /// Rounds since the last traffic.
    idle_rounds: u32,
    /// The lanes for whose waiting messages sleepers have already been woken.
    pub(crate) announced: [bool; Lane::ALL.len()],
}

pub(crate) struct Shared {
    pub(crate) engine: EngineLock<Engine>,
    /// From then on every call fails with [`Error::Closed`], even if another error came first.
    is_shut_down: AtomicBool,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) bytes: AtomicU64,
}

impl Shared {
    pub(crate) fn new(me: Pe, pes: usize, engine: Engine, sockets: Arc<Sockets>) -> Result<Self> {
        Ok(Self { engine: EngineLock::new(engine)?, is_shut_down: false.into(), sockets, me, pes, bytes: 0.into() })
    }

    /// See [`EngineLock::with`].
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let work = |engine: &mut Engine| {
            let value = work(engine)?;
            while std::mem::take(&mut engine.wire.made_progress) {
                engine.idle_rounds = 0;
                self.reap(engine)?;
            }
            Ok(value)
        };
        self.engine
            .with(work, |_| ())
            .map_err(|error| if self.is_shut_down.load(SeqCst) { Error::Closed } else { error })
    }

    /// Like [`with`](Self::with), for work that the transport takes on only until it starts to shut down.
    pub(crate) fn while_open<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.with(|engine| (engine.phase == Phase::Open).then(|| work(engine)).transpose())?.ok_or(Error::Closed)
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        self.with(|engine| {
            // First, so that ROFI seldom sees a connection end, and prints about it.
            let events = self.sockets.poll();
            if let Some(pe) = events.lost {
                // Its FIN may be the last thing in the connection.
                if engine.phase == Phase::FinSent {
                    engine.drain();
                }
                if engine.phase != Phase::FinSent || !engine.rings.has_sent_fin(pe) {
                    return Err(connection_lost(pe));
                }
                self.sockets.forget(pe);
            }
            engine.check_failures()?;
            engine.wire.flush();
            let happened = self.reap(engine)? || events.traffic;
            engine.idle_rounds = if happened { 0 } else { engine.idle_rounds.saturating_add(1) };
            Ok(happened)
        })
    }

    /// Looks at what ROFI's last call has brought in, and returns whether that is a completion or a new message.
    fn reap(&self, engine: &mut Engine) -> Result<bool> {
        let mut has_arrived = false;
        for (&lane, announced) in Lane::ALL.iter().zip(&mut engine.announced) {
            has_arrived |= !std::mem::replace(announced, engine.rings.has_message(lane)) && *announced;
        }
        if has_arrived {
            self.engine.sleeper.wake();
        }
        Ok(engine.wire.reap()? || has_arrived)
    }

    /// Whether a thread that waits for a message on `lanes`, or for anything else, may sleep.
    pub(crate) fn may_sleep(&self, lanes: &[Lane]) -> bool {
        let engine = self.engine.lock();
        self.engine.check().is_ok()
            && engine.idle_rounds >= DRAIN_ROUNDS
            && !lanes.iter().any(|&lane| engine.rings.has_message(lane))
    }

    /// The longest that a thread may sleep. Neither the failure detector nor work that the provider has buffered wakes it.
    pub(crate) fn sleep_limit(&self) -> Duration {
        Duration::from_millis(if self.engine.lock().idle_rounds < 64 { 1 } else { 100 })
    }

    /// Ends the transport unless it has been closed. If it `is_abrupt`, the peers see this PE fail.
    pub(crate) fn close(&self, is_abrupt: bool) {
        let was_closed = self.is_shut_down.swap(true, SeqCst);
        let _ = self.with(|_| Err::<(), _>(Error::Closed));
        if is_abrupt && !was_closed {
            self.sockets.disconnect();
        }
    }
}

impl backend::Engine for Engine {
    type Request = Token;

    fn is_fatal(_: &Error) -> bool {
        true
    }

    fn report(&mut self) -> Report<Token> {
        let wake = !self.wire.finished.is_empty();
        Report::new(&mut self.wire.finished, wake, u8::MAX)
    }

    fn close(&mut self, error: Error) -> (Error, Vec<Token>) {
        (self.detector.cut(error), self.wire.abandon())
    }
}

impl Engine {
    pub(crate) fn new(wire: Wire, rings: Rings, detector: Lifeline) -> Self {
        Self { wire, rings, phase: Phase::Open, detector, failure_seen: None, idle_rounds: 0, announced: [false; _] }
    }

    /// A neighbour that leaves in good order trips the failure detector too, but then every FIN is already on its way.
    /// The detector keeps only the first failure, so a cut link gets the same grace period.
    fn check_failures(&mut self) -> Result<()> {
        let Err(error) = self.detector.check() else { return Ok(()) };
        let is_early = self.failure_seen.get_or_insert_with(Instant::now).elapsed() < FIN_TIMEOUT;
        if self.phase == Phase::FinSent && is_early { Ok(()) } else { Err(error) }
    }

    /// Lets the provider finish with what it holds.
    pub(crate) fn drain(&self) {
        (0..DRAIN_ROUNDS).for_each(|_| self.wire.flush());
    }
}
