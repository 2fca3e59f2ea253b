//! The state that a transport shares with its contexts, behind one lock; progress, failure and leaving.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use lamellae_core::backend::{self, EngineLock, Report};
use lamellae_core::{Error, Lane, Lifeline, Pe, Result, Token};

use crate::mailbox::Mailbox;
use crate::sockets::{Sockets, loss};
use crate::wire::Wire;

/// The provider reads ahead and handles a few dozen requests per round, so it may have work when its sockets have none.
/// After traffic, this many rounds pass before anybody sleeps.
const SETTLING: u32 = 6;

/// How long goodbyes that have been sent may take to arrive.
const LAST_GOODBYES: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// It starts no more operations, and waits for its last.
    Draining,
    /// It has said goodbye, so peers may go.
    Parted,
}

pub(crate) struct Engine {
    pub(crate) wire: Wire,
    pub(crate) mailbox: Mailbox,
    pub(crate) phase: Phase,
    lifeline: Lifeline,
    /// When the lifeline first had bad news.
    alarmed: Option<Instant>,
    /// Rounds since the last traffic.
    calm: u32,
    /// The lanes whose waiting mail sleepers have been woken for.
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
            while std::mem::take(&mut engine.wire.stirred) {
                engine.calm = 0;
                self.notice(engine)?;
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
            let news = self.sockets.news();
            if let Some(pe) = news.lost {
                // Its goodbye may be the last thing in the connection.
                if engine.phase == Phase::Parted {
                    engine.settle();
                }
                if engine.phase != Phase::Parted || !engine.mailbox.has_said_goodbye(pe) {
                    return Err(loss(pe));
                }
                self.sockets.forget(pe);
            }
            engine.check_lifeline()?;
            engine.wire.flush();
            let happened = self.notice(engine)? || news.traffic;
            engine.calm = if happened { 0 } else { engine.calm.saturating_add(1) };
            Ok(happened)
        })
    }

    /// Looks at what ROFI's last call has brought in, and returns whether that is an answer or new mail.
    fn notice(&self, engine: &mut Engine) -> Result<bool> {
        let mut mail = false;
        for (&lane, announced) in Lane::ALL.iter().zip(&mut engine.announced) {
            mail |= !std::mem::replace(announced, engine.mailbox.has_mail(lane)) && *announced;
        }
        if mail {
            self.engine.sleeper.wake();
        }
        Ok(engine.wire.harvest()? || mail)
    }

    /// Whether a thread that waits for a message on `lanes`, or for anything else, may sleep.
    pub(crate) fn may_sleep(&self, lanes: &[Lane]) -> bool {
        let engine = self.engine.lock();
        self.engine.check().is_ok()
            && engine.calm >= SETTLING
            && !lanes.iter().any(|&lane| engine.mailbox.has_mail(lane))
    }

    /// The longest that a thread may sleep. Neither the lifeline nor work that is hiding in the provider wakes it.
    pub(crate) fn nap(&self) -> Duration {
        Duration::from_millis(if self.engine.lock().calm < 64 { 1 } else { 100 })
    }

    /// Ends the transport unless it has been closed. If it `is_abrupt`, the peers see this PE fail.
    pub(crate) fn close(&self, is_abrupt: bool) {
        let was_closed = self.is_shut_down.swap(true, SeqCst);
        let _ = self.with(|_| Err::<(), _>(Error::Closed));
        if is_abrupt && !was_closed {
            self.sockets.hang_up();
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
        (self.lifeline.cut(error), self.wire.abandon())
    }
}

impl Engine {
    pub(crate) fn new(wire: Wire, mailbox: Mailbox, lifeline: Lifeline) -> Self {
        Self { wire, mailbox, phase: Phase::Open, lifeline, alarmed: None, calm: 0, announced: [false; _] }
    }

    /// A neighbour that leaves in good order breaks the lifeline too, but then every goodbye is already on its way.
    /// The lifeline keeps only its first bad news, so a cut link gets the same grace.
    fn check_lifeline(&mut self) -> Result<()> {
        let Err(error) = self.lifeline.check() else { return Ok(()) };
        let is_early = self.alarmed.get_or_insert_with(Instant::now).elapsed() < LAST_GOODBYES;
        if self.phase == Phase::Parted && is_early { Ok(()) } else { Err(error) }
    }

    /// Lets the provider finish with what it holds.
    pub(crate) fn settle(&self) {
        (0..SETTLING).for_each(|_| self.wire.flush());
    }
}
