//! Flow control at a gateway.
//!
//! A gateway always takes what comes on the control lane, so it holds its senders back by withholding *credit* while too
//! much waits for the next hop. The last hop is on the bulk lane, where the target pushes back as it does on any sender. Each
//! hop waits only for the one after it, so there is no cycle.
//!
//! A target that does not read would then hold up the messages of others, which it may be waiting for. So whenever the
//! queue stands still, the gateway lets it grow a little, up to a limit.

use std::time::Duration;

use lamellae_core::Pe;

/// What may wait for the next hop before credit is withheld, and how much more after each standstill.
const ROOM: usize = 256 << 10;
pub(super) const STANDSTILL: Duration = Duration::from_millis(50);

/// What a gateway owes the senders of one hop.
pub(super) struct Credits {
    /// The bytes that a sender may have under way. It gets credit for half of them at a time.
    pub(super) window: usize,
    owed: foldhash::HashMap<Pe, usize>,
    /// The senders that are owed that much.
    withheld: Vec<Pe>,
    room: usize,
    limit: usize,
    /// The shortest that the queue has been since credit was withheld, and when it was reached.
    lowest: Option<(usize, Duration)>,
    /// The value of `lowest` when a standstill was last overdue.
    reported: Option<(usize, Duration)>,
}

impl Credits {
    pub(super) fn new(window: usize, limit: usize) -> Self {
        let (owed, withheld, lowest, reported) = Default::default();
        Self { window, owed, withheld, room: ROOM, limit: limit.max(32 * ROOM), lowest, reported }
    }

    pub(super) fn is_withholding(&self) -> bool {
        !self.withheld.is_empty()
    }

    /// Counts a bundle that has been taken from `sender`.
    pub(super) fn owe(&mut self, sender: Pe, len: usize) {
        let (owed, half) = (self.owed.entry(sender).or_default(), self.window / 2);
        self.withheld.extend((*owed < half && *owed + len >= half).then_some(sender));
        *owed += len;
    }

    /// How long the queue has not shrunk, if credit is withheld.
    fn standstill(&self, now: Duration) -> Duration {
        self.lowest.map_or(Duration::ZERO, |(_, since)| now.saturating_sub(since))
    }

    /// The length of a standstill that has reached `limit`. Each is returned once.
    pub(super) fn overdue(&mut self, now: Duration, limit: Duration) -> Option<Duration> {
        let standstill = self.standstill(now);
        (standstill >= limit && std::mem::replace(&mut self.reported, self.lowest) != self.lowest).then_some(standstill)
    }

    /// The credit to send, now that `waiting` bytes wait for the next hop.
    pub(super) fn grant(&mut self, waiting: usize, now: impl FnOnce() -> Duration) -> Vec<(Pe, usize)> {
        self.room = self.room.min(waiting + ROOM);
        if waiting > self.room {
            let now = now();
            self.lowest = self.lowest.filter(|lowest| lowest.0 <= waiting).or(Some((waiting, now)));
            if self.standstill(now) < STANDSTILL || waiting >= self.limit {
                return Vec::new();
            }
            self.room = waiting + ROOM;
        }
        self.lowest = None;
        self.withheld.drain(..).map(|pe| (pe, self.owed.insert(pe, 0).unwrap_or(0))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_waits_for_room_or_a_standstill_and_stops_at_the_limit() {
        let (mut credits, at) = (Credits::new(1000, 0), |periods: u32| move || STANDSTILL * periods);
        credits.owe(3, 499);
        assert!(!credits.is_withholding());
        credits.owe(3, 100);
        assert_eq!(credits.grant(2 * ROOM, at(0)), []);
        assert_eq!(credits.grant(2 * ROOM - 1, at(1)), []);
        assert_eq!(credits.grant(ROOM, at(1)), [(3, 599)]);
        credits.owe(3, 500);
        assert_eq!(credits.grant(2 * ROOM, at(2)), []);
        assert_eq!(credits.grant(2 * ROOM, at(3)), [(3, 500)]);
        credits.owe(4, 500);
        assert!([4, 100].iter().all(|&time| credits.grant(32 * ROOM, at(time)).is_empty()));
        let overdue = [5, 6, 7].map(|time| credits.overdue(at(time)(), 2 * STANDSTILL));
        assert_eq!(overdue, [None, Some(2 * STANDSTILL), None]);
    }
}
