//! Deadlock detection.
//!
//! A PE that has come to [rest](rest) asks PE 0 for a *wave*, which goes down a tree and back. If every PE has been at rest
//! since the wave before, there was a moment at which all were. If they had also received all that they had sent, nothing
//! can ever happen again. One more wave then collects the picture, and PE 0 ends the job with it.

mod rest;
mod summary;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use lamellae_core::Pe;
use parking_lot::Mutex;
use rest::{Rest, Step, Watch};
use serde::{Deserialize, Serialize};
use summary::{Blocked, Summary};

use crate::base::{Base, Channel, LOOKS, Mode, Progress, Resource, Service, TICK, TaskKind, list_pes, panics};
use crate::error::ThinResult;
use crate::messaging::table::has_program_handlers;
use crate::{Error, Result, codec};

/// What a report says of a thread that no error can reach.
pub(crate) const BLOCKED_ELSEWHERE: &str = "blocked outside the runtime";

const FAN_OUT: usize = 16;

/// The most resources that a PE says it withholds.
const WITHHELD: usize = 24;

#[derive(Serialize, Deserialize)]
enum Message {
    /// Up the tree: the wave of this number should be held.
    Request(u64),
    /// Down: the next wave.
    Question(Question),
    Answer(Summary),
}

#[derive(Clone, Serialize, Deserialize)]
enum Question {
    AtRest,
    /// What these PEs, or all, wait for.
    Picture(Option<Vec<Pe>>),
}

pub(crate) struct Deadlock {
    base: Arc<Base>,
    channel: Channel,
    /// When the next step is, in nanoseconds.
    due: AtomicU64,
    inbox: Mutex<Vec<Message>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watch: Watch,
    /// How many waves have reached this PE, and the latest that has been requested through it.
    waves: u64,
    requested: u64,
    wave: Option<Wave>,
    /// The watch's version at the last answer, if that found the PE at rest; and whether the one before had the same.
    answered: Option<(u64, bool)>,
}

struct Wave {
    question: Question,
    began: Duration,
    /// The rounds that had begun before it, and whether this PE's own answer is in.
    earlier_rounds: u64,
    has_own: bool,
    missing_children: usize,
    summary: Summary,
}

impl Deadlock {
    pub(crate) fn new(base: &Arc<Base>, channel: Channel) -> Self {
        let (due, inbox, state) = Default::default();
        Self { base: base.clone(), channel, due, inbox, state }
    }

    fn children(&self) -> Range<Pe> {
        let first = |pe: Pe| (pe * FAN_OUT + 1).min(self.base.pes);
        first(self.base.me)..first(self.base.me + 1)
    }

    fn parent(&self) -> Option<Pe> {
        self.base.me.checked_sub(1).map(|before| before / FAN_OUT)
    }

    fn send(&self, pe: Pe, message: &Message) -> Result<()> {
        self.channel.send(&self.base, pe, 0, &codec::to_vec(message))
    }

    /// Takes a step, if one is due. `teams` gives the next collective of each of this PE's.
    pub(crate) fn advance(&self, rt: &impl Progress, now: Duration, teams: &dyn Fn() -> Vec<Resource>) -> Result<()> {
        let is_due = now.as_nanos() as u64 >= self.due.load(SeqCst);
        let Some(mut state) = is_due.then(|| self.state.try_lock()).flatten() else { return Ok(()) };
        let patience = rt.settings.deadlock;
        self.due.store(patience.map_or(u64::MAX, |patience| (now + patience / LOOKS).as_nanos() as u64), SeqCst);
        for message in std::mem::take(&mut *self.inbox.lock()) {
            self.take(&mut state, message)?;
        }
        let needs_round = state.wave.as_ref().is_some_and(|wave| !wave.has_own);
        let step = patience.map_or(Ok(Step::Active), |patience| state.watch.step(rt, patience, needs_round))?;
        self.answer(&mut state, &step, teams);
        if let Some(wave) = state.wave.take_if(|wave| wave.has_own && wave.missing_children == 0) {
            self.conclude(&mut state, wave)?;
        }
        let has_news = state.watch.rest.is_some() && state.answered != Some((state.watch.version, true));
        if state.wave.is_none() && (has_news || state.requested > state.waves) {
            let next = state.waves + 1;
            self.take(&mut state, Message::Request(next))?;
        }
        if step == Step::Asking || state.wave.as_ref().is_some_and(|wave| !wave.has_own) {
            self.due.store(0, SeqCst);
        }
        Ok(())
    }

    fn take(&self, state: &mut State, message: Message) -> Result<()> {
        match (message, self.parent()) {
            (Message::Request(number), Some(parent)) if number > state.requested => {
                state.requested = number;
                self.send(parent, &Message::Request(number))?;
            }
            (Message::Request(_), Some(_)) => {}
            (Message::Request(number), None) => {
                state.requested = state.requested.max(number);
                if state.wave.is_none() && number > state.waves {
                    self.begin(state, Question::AtRest)?;
                }
            }
            (Message::Question(question), _) => self.begin(state, question)?,
            (Message::Answer(summary), _) => {
                let wave = state.wave.as_mut().filter(|wave| wave.missing_children > 0);
                let wave = wave.ok_or_else(|| Error::Decode("it answers a question that was not asked".into()))?;
                wave.missing_children -= 1;
                wave.summary.merge(summary);
            }
        }
        Ok(())
    }

    fn begin(&self, state: &mut State, question: Question) -> Result<()> {
        self.children().try_for_each(|child| self.send(child, &Message::Question(question.clone())))?;
        let has_own = matches!(&question, Question::Picture(Some(pes)) if !pes.contains(&self.base.me));
        let earlier_rounds = self.base.witnesses.round();
        if !has_own && matches!(question, Question::Picture(_)) {
            panics::print_older(Duration::ZERO);
            self.base.stalls.begin_picture();
            self.base.begin_round();
        }
        let (began, missing_children, summary) = (self.base.transport.now(), self.children().len(), Summary::default());
        state.waves += 1;
        state.wave = Some(Wave { question, began, earlier_rounds, has_own, missing_children, summary });
        Ok(())
    }

    /// Adds this PE's own answer to the wave, if it is ready.
    fn answer(&self, state: &mut State, step: &Step, teams: &dyn Fn() -> Vec<Resource>) {
        let (base, State { watch, wave, answered, .. }) = (&*self.base, state);
        let Some(wave) = wave.as_mut().filter(|wave| !wave.has_own) else { return };
        let mut own = Summary::default();
        match (&wave.question, step, &watch.rest) {
            (Question::Picture(_), ..) => {
                let Some(lines) = self.own_lines(base.transport.now().saturating_sub(wave.began)) else { return };
                lines.into_iter().for_each(|line| own.say(base.me, line));
            }
            (_, Step::Active, _) => (*answered, own.has_restless) = (None, true),
            // A thread may take over a task's poll after it has testified. The second round shows what came of that.
            (_, Step::Confirmed, Some(rest)) if base.witnesses.round() >= wave.earlier_rounds + 2 => {
                let is_steady = answered.is_some_and(|(version, _)| version == watch.version);
                (*answered, own.has_restless, own.balance) =
                    (Some((watch.version, is_steady)), !is_steady, rest.balance);
                own.has_waits = !rest.waits.is_empty() || base.stalls.has_awaiters();
                own.blocked.extend(
                    (is_steady && !watch.others.has_neighbours).then(|| self.as_blocked(rest, teams)).flatten(),
                );
            }
            _ => return,
        }
        wave.summary.merge(own);
        wave.has_own = true;
    }

    /// `None` if a PE that is still active could move this one. A handler of the program's could drop any guard.
    fn as_blocked(&self, rest: &Rest, teams: &dyn Fn() -> Vec<Resource>) -> Option<Blocked> {
        let base = &*self.base;
        let has_tasks = base.tasks.live(TaskKind::Work) + base.tasks.live(TaskKind::Collective) > 0;
        if has_tasks || base.stalls.has_awaiters() || has_program_handlers() {
            return None;
        }
        let wants: Vec<_> = rest.waits.iter().map(|wait| wait.wants).collect::<Option<_>>()?;
        let locks = base.holds.held().into_iter().filter_map(|hold| Some((hold.id?, 0)));
        let withholds = locks.chain(teams()).take(WITHHELD).collect();
        (!wants.is_empty()).then_some(Blocked { pe: base.me, wants, withholds })
    }

    /// This PE's part of the picture, once its threads and tasks have had time to speak.
    fn own_lines(&self, waited: Duration) -> Option<Vec<String>> {
        let (base, time) = (&*self.base, self.base.settings.deadlock.unwrap_or_default());
        let waits =
            base.witnesses.testimonies().filter(|_| waited >= time / 32).or((waited >= 8 * time).then(Vec::new))?;
        let mut lines: Vec<_> = waits.iter().map(|wait| format!("waits {}", wait.text)).collect();
        let mut tasks = base.stalls.end_picture();
        tasks.retain(|task| waits.iter().all(|wait| wait.text != *task));
        lines.extend(tasks.iter().map(|task| format!("has a handler or task that waits {task}")));
        lines.extend(base.holds.held().iter().take(WITHHELD).map(|hold| hold.describe()));
        lines.extend(rest::blocked_threads(base).map(|name| format!("has {name} {BLOCKED_ELSEWHERE}")));
        Some(lines)
    }

    fn conclude(&self, state: &mut State, Wave { question, mut summary, .. }: Wave) -> Result<()> {
        summary.shorten(self.base.max_message.min(16 << 10) - 64);
        match (self.parent(), question) {
            (Some(parent), _) => self.send(parent, &Message::Answer(summary)),
            (None, Question::Picture(mut pes)) => {
                pes.iter_mut().for_each(|pes| pes.sort_unstable());
                let who = pes.map_or("no PE can go on".into(), |pes| format!("{} can never go on", list_pes(&pes)));
                Err(Error::Deadlock { report: format!("{who}:{}", summary.picture()) })
            }
            _ if summary.is_total_deadlock() => self.begin(state, Question::Picture(None)),
            _ => match summary.knot() {
                pes if pes.is_empty() => Ok(()),
                pes => self.begin(state, Question::Picture(Some(pes))),
            },
        }
    }
}

impl Service for Deadlock {
    fn receive(&self, _: Pe, _: u8, body: &[u8]) -> Result<()> {
        self.inbox.lock().push(codec::from_slice(body)?);
        self.due.store(0, SeqCst);
        self.base.engine.wake_progress_thread();
        Ok(())
    }

    #[inline]
    fn poll(&self, rt: &impl Progress, mode: Mode) -> ThinResult<bool> {
        if self.due.load(Relaxed) == 0 && mode == Mode::Handlers {
            rt.watch_for_deadlock(rt.transport.now());
        }
        Ok(false)
    }

    /// No event says that a round is complete.
    fn longest_sleep(&self, _: Mode) -> Duration {
        let look = self.base.settings.deadlock.map_or(Duration::MAX, |patience| patience / LOOKS);
        if self.due.load(Relaxed) == 0 { look.min(TICK) } else { look }
    }

    fn is_at_rest(&self) -> bool {
        true
    }
}
