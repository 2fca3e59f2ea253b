//! Arrival queries: finding out which members have not reached a collective that has stalled.
//!
//! A PE knows only which partner it waits for, and that one may be waiting too. So it asks every member. PEs ask in the
//! order of their ranks and not once they have been asked, which keeps the messages of a large team near one round.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::Pe;
use parking_lot::Mutex;

use super::{Collectives, QUERY, TeamState};
use crate::Result;
use crate::base::list_pes;
use crate::codec::take;
use crate::members::Members;

/// How long a member has to answer. Rank 4 asks a little longer than this after rank 0, and the delay of the others grows with
/// the logarithm of their rank, so that few ask even where one round takes seconds.
const WINDOW: Duration = Duration::from_secs(1);

const ASK: u64 = 0;
const ABSENT: u64 = 1;
const PRESENT: u64 = 2;

/// What it is, the team, and the number of the collective.
type Message = [u64; 3];

/// The latest query of each team that has had one, by any member.
#[derive(Default)]
pub(super) struct Queries {
    latest: Mutex<BTreeMap<u64, (u64, Option<Query>)>>,
    /// Whether any of them is this PE's, and is not over.
    is_active: AtomicBool,
}

impl Queries {
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }
}

/// One that this PE makes.
struct Query {
    call: String,
    members: Arc<Members>,
    /// When to ask or, once it has, when to give up.
    due: Duration,
    /// Whether each member that has answered has arrived.
    answers: Option<BTreeMap<Pe, bool>>,
}

impl Collectives {
    /// Plans to ask who has reached collective `number`, unless that has been asked.
    pub(crate) fn plan_query(&self, team: &TeamState, number: u64, call: String) {
        let (members, mut teams) = (team.hierarchy.all.clone(), self.queries.latest.lock());
        let due = self.base.transport.now() + WINDOW.mul_f64(2.0 * (members.rank as f64 / 4.0).ln_1p());
        if teams.get(&team.id).is_none_or(|latest| latest.0 < number) {
            teams.insert(team.id, (number, Some(Query { call, members, due, answers: None })));
            self.queries.is_active.store(true, Relaxed);
        }
    }

    pub(super) fn receive_query(&self, from: Pe, mut body: &[u8]) -> Result<()> {
        let [kind, team, number] = take::<Message>(&mut body)?;
        let mut teams = self.queries.latest.lock();
        let latest = teams.entry(team).or_insert((number, None));
        match (kind, latest.1.as_mut().and_then(|own| own.answers.as_mut()).filter(|_| latest.0 == number)) {
            (ASK, None) if latest.0 <= number => *latest = (number, None),
            (ASK, _) | (_, None) => {}
            (_, Some(answers)) => drop(answers.insert(from, kind == PRESENT)),
        }
        drop(teams);
        if kind != ASK {
            return Ok(());
        }
        let has_called = self.with_team(team, |team| team.called.load(Relaxed) > number) == Some(true);
        self.channel.send(
            &self.base,
            from,
            QUERY,
            bytemuck::bytes_of(&[if has_called { PRESENT } else { ABSENT }, team, number]),
        )
    }

    /// Asks, or reports, for each query that is due.
    pub(super) fn advance_queries(&self) -> Result<()> {
        let (mut latest, now) = (self.queries.latest.lock(), self.base.transport.now());
        let (mut questions, mut reports) = (Vec::new(), Vec::new());
        for (&team, (number, place)) in &mut *latest {
            place.take_if(|_| self.with_team(team, |team| team.serving.load(Relaxed)) != Some(*number));
            let Some(Query { call, members, due, answers }) = place else { continue };
            match answers {
                None if now >= *due => {
                    (*due, *answers) = (now + WINDOW, Some(BTreeMap::new()));
                    questions.push((members.clone(), [ASK, team, *number]));
                }
                Some(answers) if now >= *due || answers.len() == members.len() => {
                    reports.push(report(call, members, answers));
                    *place = None;
                }
                _ => {}
            }
        }
        self.queries.is_active.store(latest.values().any(|(_, own)| own.is_some()), Relaxed);
        drop(latest);
        for (members, question) in questions {
            members
                .pes
                .iter()
                .try_for_each(|&pe| self.channel.send(&self.base, pe, QUERY, bytemuck::bytes_of(&question)))?;
        }
        reports.into_iter().for_each(|report| self.base.report_stall("", report));
        Ok(())
    }
}

fn report(call: &str, members: &Members, answers: &BTreeMap<Pe, bool>) -> String {
    let those = |answer, what| {
        let pes: Vec<_> = members.pes.iter().copied().filter(|pe| answers.get(pe) == answer).collect();
        (!pes.is_empty()).then(|| format!("{} {what}", list_pes(&pes)))
    };
    let findings = [those(Some(&false), "have not arrived"), those(None, "do not answer, and may be stopped")];
    let findings: Vec<_> = findings.into_iter().flatten().collect();
    let findings = if findings.is_empty() { "every PE has arrived".into() } else { findings.join(", and ") };
    format!("asked who is missing from {call}: {findings}")
}
