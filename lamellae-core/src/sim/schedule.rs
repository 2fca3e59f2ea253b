//! Which PE runs next. It takes logarithmic time, so that thousands can be simulated.

use std::collections::BTreeSet;

use crate::Pe;

/// Each PE is running, ready or asleep, until it exits. PE 0 runs first.
pub(super) struct Schedule {
    ready: Vec<Pe>,
    asleep: BTreeSet<(u64, Pe)>,
    /// When each PE that is asleep is due.
    alarms: Vec<Option<u64>>,
}

impl Schedule {
    pub(super) fn new(pes: usize) -> Self {
        Self { ready: (1..pes).collect(), asleep: BTreeSet::new(), alarms: vec![None; pes] }
    }

    /// Puts the running PE to sleep until `time`.
    pub(super) fn sleep(&mut self, pe: Pe, time: u64) {
        self.alarms[pe] = Some(time);
        self.asleep.insert((time, pe));
    }

    /// Makes `pe` due by `time`, if it is asleep.
    pub(super) fn wake_by(&mut self, pe: Pe, time: u64) {
        if let Some(alarm) = self.alarms[pe].filter(|&alarm| time < alarm) {
            self.asleep.remove(&(alarm, pe));
            self.sleep(pe, time);
        }
    }

    /// Takes any one of the PEs that are due, after moving `clock` on if none is.
    pub(super) fn pick(&mut self, clock: &mut u64, random: &mut fastrand::Rng) -> Option<Pe> {
        if self.ready.is_empty() {
            *clock = self.asleep.first()?.0.max(*clock);
        }
        while let Some(&(_, pe)) = self.asleep.first().filter(|first| first.0 <= *clock) {
            self.asleep.pop_first();
            self.alarms[pe] = None;
            self.ready.push(pe);
        }
        Some(self.ready.swap_remove(random.usize(..self.ready.len())))
    }
}
