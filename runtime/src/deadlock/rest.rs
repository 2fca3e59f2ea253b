//! Finding out whether this PE is *at rest*: whether nothing on it can happen until a peer acts.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use lamellae_core::Completion;

use crate::Result;
use crate::base::{Base, Others, Progress, TaskKind, Testimony, WaitPolicy};

/// What grows whenever the PE's threads enter or leave a long wait, or it makes or finishes work.
type Counts = [u64; 3];

/// One PE's watch over itself.
#[derive(Default)]
pub(super) struct Watch {
    counts: Counts,
    /// When those last changed.
    since: Duration,
    /// It goes up whenever anything may have happened.
    pub(super) version: u64,
    /// While a round is open, the quiet that began with it.
    round: Option<Option<Completion>>,
    /// The threads that are no witnesses, at the latest look.
    pub(super) others: Others,
    /// What the latest round found, if the PE has been at rest since.
    pub(super) rest: Option<Rest>,
}

pub(super) struct Rest {
    pub(super) waits: Vec<Testimony>,
    /// The frames and control messages that the PE has sent, less those that it has received.
    pub(super) balance: u64,
}

/// How a step of the watch ended.
#[derive(PartialEq)]
pub(super) enum Step {
    Active,
    /// A round is open.
    Asking,
    /// A round has just found the PE at rest.
    Confirmed,
    /// Nothing has changed since one did.
    Unchanged,
}

impl Watch {
    /// Looks at the PE. It begins a round if the counts have stood for `patience`, and it has no answer or `needs_another`.
    pub(super) fn step(&mut self, rt: &impl Progress, patience: Duration, needs_another: bool) -> Result<Step> {
        let now = rt.transport.now();
        // This comes before the look at the counts, so that they cover all that the witnesses did before they spoke.
        let waits = self.round.as_ref().and_then(|quiet| {
            quiet.as_ref().is_none_or(|quiet| quiet.status().is_ready()).then(|| rt.witnesses.testimonies())?
        });
        let balance = rt.engine.control_balance.load(SeqCst).wrapping_sub(rt.tasks.live(TaskKind::Work) as u64);
        let counts @ [_, created, finished] =
            [rt.witnesses.changes(), rt.engine.created.load(SeqCst), rt.engine.finished.load(SeqCst)];
        if std::mem::replace(&mut self.counts, counts) != counts {
            self.since = now;
        }
        if rt.engine.take_stir() || now.saturating_sub(self.since) < patience || !rt.is_at_rest() {
            return Ok(self.reset());
        }
        Ok(match (waits, self.round.is_some()) {
            (Some(waits), _) => {
                if !self.are_others_still(rt) {
                    return Ok(self.reset());
                }
                let balance = balance.wrapping_add(created).wrapping_sub(finished);
                (self.round, self.rest) = (None, Some(Rest { waits, balance }));
                Step::Confirmed
            }
            (None, true) => Step::Asking,
            (None, false) if self.rest.is_some() && !needs_another => Step::Unchanged,
            (None, false) if !self.are_others_still(rt) => self.reset(),
            (None, false) => {
                self.round = Some(rt.begin_quiet(None)?);
                rt.begin_round();
                Step::Asking
            }
        })
    }

    /// Whether they are blocked for good, and have not run since the last look.
    fn are_others_still(&mut self, rt: &Base) -> bool {
        others(rt).is_some_and(|others| std::mem::replace(&mut self.others, others) == self.others)
    }

    fn reset(&mut self) -> Step {
        (self.version, self.round, self.rest) = (self.version + 1, None, None);
        Step::Active
    }
}

/// `None` if a thread that is no witness could act. A simulated PE has one thread.
fn others(rt: &Base) -> Option<Others> {
    match (rt.wait_policy(), rt.witnesses.threads()) {
        (WaitPolicy::Sleep, own) => (!own.is_empty()).then(Others::default),
        (_, own) => Others::look(rt.settings.job, &own),
    }
}

/// What a report calls each of the program's threads that is blocked elsewhere.
pub(super) fn blocked_threads(base: &Base) -> impl Iterator<Item = String> {
    // PEs that are threads of one process all see the same ones.
    let others = others(base).filter(|others| !others.has_neighbours || base.me == 0);
    let blocked = others.unwrap_or_default().blocked.into_iter();
    blocked.filter(|(_, name, _)| !name.starts_with("lamellae-")).map(|(tid, name, _)| {
        match tid as u32 == std::process::id() {
            true => "its main thread".into(),
            false => format!("a thread `{name}`"),
        }
    })
}
