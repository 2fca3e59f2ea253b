//! Numbering the frames between two PEs, so that one that never arrives is noticed.

/// How many probes follow the last frame that said anything. They outlast a link's time-out, at four checks in each.
const PROBES: u8 = 6;

/// The frames to and from one peer. All counts wrap round.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbering {
    sent: u16,
    received: u16,
    /// One more than the highest number that has arrived.
    expected: u16,
    /// Whether a frame has been missing ever since the last check.
    has_old_gap: bool,
    probes_left: u8,
    is_probe_due: bool,
}

impl Numbering {
    /// The number of the next frame to the peer.
    #[inline]
    pub(super) fn next(self) -> u16 {
        self.sent
    }

    /// Whether the peer should get a frame, even if that has nothing but its number.
    #[inline]
    pub(super) fn is_probe_due(self) -> bool {
        self.is_probe_due
    }

    #[inline]
    pub(super) fn sent(&mut self, is_probe: bool) {
        (self.sent, self.is_probe_due) = (self.sent.wrapping_add(1), false);
        self.probes_left = if is_probe { self.probes_left.saturating_sub(1) } else { PROBES };
    }

    #[inline]
    pub(super) fn received(&mut self, number: u16) {
        if number.wrapping_sub(self.expected).cast_signed() >= 0 {
            self.expected = number.wrapping_add(1);
        }
        self.received = self.received.wrapping_add(1);
        self.has_old_gap &= self.received != self.expected;
    }

    /// One check, which may also make a probe due.
    pub(super) fn has_lost_frames(&mut self) -> bool {
        self.is_probe_due = self.probes_left > 0;
        std::mem::replace(&mut self.has_old_gap, self.received != self.expected)
    }
}
