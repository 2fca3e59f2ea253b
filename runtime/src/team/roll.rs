//! Finding out which members have not reached a collective that has stalled.
//!
//! A PE knows only which partner it waits for, and that one may be waiting too. So it asks every member. PEs ask in the
//! order of their ranks and not once they have been asked, which keeps the messages of a large team near one round.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::Pe;
use parking_lot::Mutex;

use super::{Members, TeamState};
use crate::Result;
use crate::codec::take;
use crate::progress::Control;
use crate::runtime::Runtime;

/// The last rank asks this long after the first, and a member has as long to answer.
const WINDOW: Duration = Duration::from_secs(1);

/// A report names at most this many PEs in one list.
const NAMED: usize = 16;

const ASK: u64 = 0;
const ABSENT: u64 = 1;
const PRESENT: u64 = 2;

/// What it is, the team, and the number of the collective.
type Message = [u64; 3];

/// The latest roll call of each team that has had one, by any member.
#[derive(Default)]
pub(crate) struct RollCalls(Mutex<BTreeMap<u64, (u64, Option<RollCall>)>>);

/// One that this PE makes.
struct RollCall {
    call: String,
    members: Arc<Members>,
    /// When to ask or, once it has, when to give up.
    due: Duration,
    /// Whether each member that has answered has arrived.
    answers: Option<BTreeMap<Pe, bool>>,
}

/// Some world numbers, for a report.
pub(crate) fn list_pes(pes: &[Pe]) -> String {
    match pes.len().saturating_sub(NAMED) {
        0 => format!("PEs {pes:?}"),
        more => format!("PEs {:?} and {more} more", &pes[..NAMED]),
    }
}

impl Runtime {
    /// Plans to ask who has reached collective `number`, unless that has been asked.
    pub(super) fn plan_roll_call(&self, team: &TeamState, number: u64, call: String) {
        let (members, mut teams) = (team.levels.all.clone(), self.roll_calls.0.lock());
        let due = self.transport.now() + WINDOW.mul_f64(members.rank as f64 / members.len() as f64);
        if teams.get(&team.id).is_none_or(|latest| latest.0 < number) {
            teams.insert(team.id, (number, Some(RollCall { call, members, due, answers: None })));
        }
    }

    pub(crate) fn receive_roll_call(&self, from: Pe, mut body: &[u8]) -> Result<()> {
        let [kind, team, number] = take::<Message>(&mut body)?;
        let mut teams = self.roll_calls.0.lock();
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
        let has_called = self.with_team(team, |team| team.called.load(Relaxed) > number);
        self.post.control(
            from,
            Control::Roll,
            bytemuck::bytes_of(&[if has_called { PRESENT } else { ABSENT }, team, number]),
        )
    }

    /// `false` if this PE does not have the team.
    fn with_team(&self, id: u64, test: impl Fn(&TeamState) -> bool) -> bool {
        if id == 0 { test(&self.world_team) } else { self.objects.with([id, u64::MAX], test) == Ok(true) }
    }

    /// Asks, or reports, for each roll call that is due.
    pub(crate) fn advance_roll_calls(&self, now: Duration) {
        let (mut questions, mut reports) = (Vec::new(), Vec::new());
        for (&team, (number, place)) in &mut *self.roll_calls.0.lock() {
            place.take_if(|_| !self.with_team(team, |team| team.serving.load(Relaxed) == *number));
            let Some(RollCall { call, members, due, answers }) = place else { continue };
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
        for (members, question) in questions {
            // If the transport has failed, the next pass says so.
            let _ = members
                .pes
                .iter()
                .try_for_each(|&pe| self.post.control(pe, Control::Roll, bytemuck::bytes_of(&question)));
        }
        reports.into_iter().for_each(|report| self.report_stall("", report));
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
