//! Numbering the frames between two PEs, so that one that never arrives is noticed.
//!
//! Only a probe can show a loss, because only it waits until the earlier frames have left. Any other may overtake a long one, which
//! its sender's library then holds for as long as that PE is stopped.

/// How many probes follow the last frame that said anything. They outlast a link's time-out, at four checks in each.
const PROBES: u8 = 6;

/// The frames to and from one peer. All counts wrap round.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbering {
    sent: u16,
    received: u16,
    /// The number of a probe that found frames missing, if none of those has come since; and whether a check has seen that.
    gap: Option<(u16, bool)>,
    probes_left: u8,
}

#[inline]
fn is_before(number: u16, other: u16) -> bool {
    number.wrapping_sub(other).cast_signed() < 0
}

impl Numbering {
    /// The number of the next frame to the peer.
    #[inline]
    pub(super) fn next(self) -> u16 {
        self.sent
    }

    pub(super) fn needs_probe(self) -> bool {
        self.probes_left > 0
    }

    #[inline]
    pub(super) fn sent(&mut self, is_probe: bool) {
        self.sent = self.sent.wrapping_add(1);
        self.probes_left = if is_probe { self.probes_left.saturating_sub(1) } else { PROBES };
    }

    #[inline]
    pub(super) fn received(&mut self, number: u16, is_probe: bool) {
        self.gap.take_if(|&mut (probe, _)| is_before(number, probe));
        if is_probe && is_before(self.received, number) {
            self.gap.get_or_insert((number, false));
        }
        self.received = self.received.wrapping_add(1);
    }

    /// One check.
    pub(super) fn has_lost_frames(&mut self) -> bool {
        self.gap.as_mut().is_some_and(|(_, is_old)| std::mem::replace(is_old, true))
    }
}
