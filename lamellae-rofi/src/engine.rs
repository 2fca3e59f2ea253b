//! The state that a transport shares with its contexts, behind one lock; progress, failure and leaving.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use lamellae_core::{Error, FdSleeper, Lane, Lifeline, Pe, Result};
use parking_lot::Mutex;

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
    ended: Option<Error>,
    lifeline: Lifeline,
    /// When the lifeline first had bad news.
    alarmed: Option<Instant>,
    /// Rounds since the last traffic.
    calm: u32,
    /// The lanes whose waiting mail sleepers have been woken for.
    pub(crate) announced: [bool; Lane::ALL.len()],
}

pub(crate) struct Shared {
    engine: Mutex<Engine>,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) sleeper: FdSleeper,
    pub(crate) me: Pe,
    pub(crate) pes: usize,
    pub(crate) bytes: AtomicU64,
}

impl Shared {
    pub(crate) fn new(me: Pe, pes: usize, engine: Engine, sockets: Arc<Sockets>) -> Result<Self> {
        Ok(Self { engine: Mutex::new(engine), sockets, sleeper: FdSleeper::new()?, me, pes, bytes: AtomicU64::new(0) })
    }

    /// Runs `work` under the lock, unless the transport has ended. An error from `work` ends it. Tokens are used
    /// afterwards, because their wakers may call back.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let mut engine = self.engine.lock();
        if let Some(error) = &engine.ended {
            return Err(error.clone());
        }
        let outcome = work(&mut engine).and_then(|value| {
            while std::mem::take(&mut engine.wire.stirred) {
                engine.calm = 0;
                self.notice(&mut engine)?;
            }
            Ok(value)
        });
        let outcome = outcome.map_err(|error| engine.lifeline.cut(error));
        let (finished, mut failed) = (std::mem::take(&mut engine.wire.finished), Vec::new());
        if let Err(error) = &outcome {
            (engine.ended, failed) = (Some(error.clone()), engine.wire.abandon());
        }
        drop(engine);
        let is_news = !finished.is_empty() || outcome.is_err();
        for (token, fetched) in finished {
            match fetched {
                Some(bits) => token.finish_with(bits),
                None => token.finish(),
            }
        }
        if let Err(error) = &outcome {
            failed.into_iter().for_each(|token| token.fail(error.clone()));
        }
        if is_news {
            self.sleeper.wake();
        }
        outcome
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
            self.sleeper.wake();
        }
        Ok(engine.wire.harvest()? || mail)
    }

    /// Whether a thread that waits for a message on `lanes`, or for anything else, may sleep.
    pub(crate) fn may_sleep(&self, lanes: &[Lane]) -> bool {
        let engine = self.engine.lock();
        engine.ended.is_none() && engine.calm >= SETTLING && !lanes.iter().any(|&lane| engine.mailbox.has_mail(lane))
    }

    /// The longest that a thread may sleep. Neither the lifeline nor work that is hiding in the provider wakes it.
    pub(crate) fn nap(&self) -> Duration {
        Duration::from_millis(if self.engine.lock().calm < 64 { 1 } else { 100 })
    }

    /// Ends the transport unless it has been closed. If it `is_abrupt`, the peers see this PE fail.
    pub(crate) fn close(&self, is_abrupt: bool) {
        let was_closed = self.engine.lock().ended == Some(Error::Closed);
        let _ = self.with(|_| Err::<(), _>(Error::Closed));
        self.engine.lock().ended = Some(Error::Closed);
        if is_abrupt && !was_closed {
            self.sockets.hang_up();
        }
    }
}

impl Engine {
    pub(crate) fn new(wire: Wire, mailbox: Mailbox, lifeline: Lifeline) -> Self {
        Self { wire, mailbox, phase: Phase::Open, ended: None, lifeline, alarmed: None, calm: 0, announced: [false; _] }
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
