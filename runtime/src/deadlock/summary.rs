//! What a subtree of PEs answers, and what follows from the answer of all.

use lamellae_core::Pe;
use serde::{Deserialize, Serialize};

use crate::base::Resource;
use crate::codec;

/// The most PEs that one line names, and the most bytes in its text.
const NAMED: usize = 16;
const LONGEST: usize = 600;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// Whether any PE has not been at rest all the time since the wave before.
    pub(super) has_restless: bool,
    /// Whether any waits in the runtime at all.
    pub(super) has_waits: bool,
    pub(super) balance: u64,
    pub(super) blocked: Vec<Blocked>,
    lines: Vec<Line>,
    /// How many lines there was no room for.
    omitted: usize,
}

/// A PE that nothing can move but the release of a lock, or a member's arrival at a collective.
#[derive(Serialize, Deserialize)]
pub(super) struct Blocked {
    pub(super) pe: Pe,
    /// One for each thread.
    pub(super) wants: Vec<Resource>,
    /// The locks that it holds, and the next collective of each of its teams.
    pub(super) withholds: Vec<Resource>,
}

/// What some PEs have in common.
#[derive(Serialize, Deserialize)]
struct Line {
    text: String,
    pes: Vec<Pe>,
    count: usize,
}

impl Summary {
    /// Adds a line of the picture. `text` begins with a verb, as it would follow "PE 1".
    pub(super) fn say(&mut self, pe: Pe, mut text: String) {
        text.truncate(text.floor_char_boundary(LONGEST));
        if self.lines.iter().all(|line| line.text != text || !line.pes.contains(&pe)) {
            self.add_line(Line { text, pes: vec![pe], count: 1 });
        }
    }

    fn add_line(&mut self, new: Line) {
        let Some(line) = self.lines.iter_mut().find(|line| line.text == new.text) else { return self.lines.push(new) };
        line.count += new.count;
        line.pes.extend(new.pes);
        line.pes.sort_unstable();
        line.pes.truncate(NAMED);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.has_restless |= other.has_restless;
        self.has_waits |= other.has_waits;
        self.balance = self.balance.wrapping_add(other.balance);
        self.omitted += other.omitted;
        self.blocked.extend(other.blocked);
        other.lines.into_iter().for_each(|line| self.add_line(line));
    }

    /// Leaves out what is least likely to be the cause, until it takes at most `room` bytes.
    pub(super) fn shorten(&mut self, room: usize) {
        let is_about_world = |&([scope, number], _): &Resource| scope == 0 && number == u64::MAX;
        self.blocked.sort_by_key(|it| it.wants.iter().chain(&it.withholds).all(is_about_world));
        self.lines.sort_by_key(|line| (line.count > NAMED, line.pes.first().copied()));
        while codec::to_vec(self).len() > room {
            let [blocked, lines] = [self.blocked.len(), self.lines.len()].map(|len| len * 7 / 8);
            self.omitted += self.lines.len() - lines;
            self.blocked.truncate(blocked);
            self.lines.truncate(lines);
        }
    }

    pub(super) fn is_total_deadlock(&self) -> bool {
        !self.has_restless && self.has_waits && self.balance == 0
    }

    /// The most PEs of which each waits only for what one of them withholds.
    pub(super) fn knot(mut self) -> Vec<Pe> {
        loop {
            let withheld = Vec::from_iter(self.blocked.iter().flat_map(|it| it.withholds.iter().copied()));
            let is_withheld = |want: &Resource| withheld.iter().any(|it| it.0 == want.0 && it.1 <= want.1);
            if self.blocked.extract_if(.., |it| !it.wants.iter().all(is_withheld)).count() == 0 {
                return self.blocked.iter().map(|it| it.pe).collect();
            }
        }
    }

    /// Each line, after a line break.
    pub(super) fn picture(&self) -> String {
        let line = |Line { text, pes, count }: &Line| match (&pes[..], count.saturating_sub(pes.len())) {
            ([pe], 0) => format!("\n  PE {pe} {text}"),
            (pes, 0) => format!("\n  each of PEs {pes:?} {text}"),
            (pes, more) => format!("\n  each of PEs {pes:?} and {more} more {text}"),
        };
        let rest = (self.omitted > 0).then(|| format!("\n  and {} more lines", self.omitted));
        self.lines.iter().map(line).chain(rest).collect()
    }
}
