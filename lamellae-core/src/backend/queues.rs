//! Receive queues with credit-based flow control.

use std::collections::VecDeque;

use super::append;
use super::numbering::Numbering;
use super::wire::Frame;
use crate::{Error, Lane, Pe, Result};

const LANES: usize = Lane::ALL.len();

/// The credit that a message takes, which covers its place in the queue too.
const fn cost(len: usize) -> u32 {
    len as u32 + 64
}

#[inline]
fn is_probe(frame: Frame) -> bool {
    matches!(frame, Frame::Credit { credit: 0, .. })
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// Sent to the peer, and not yet credited back.
    spent: u32,
    /// Received from the peer, and not yet credited back.
    held: u32,
    /// The part of `held` that has been taken.
    owed: u32,
}

/// A receive queue for each [`Lane`], with credit-based flow control, for a network library whose messages have neither.
///
/// Each sender has a window of bytes on each lane of each receiver. A message leaves the library's buffer as soon as it
/// arrives, so an unread lane holds up nothing else. Its credit is returned once it has been taken: piggybacked on the
/// next message the other way, or in a frame of its own when half the window is owed.
///
/// ```
/// use lamellae_core::Lane;
/// use lamellae_core::backend::{MessageQueues, wire};
///
/// let (mut sender, mut receiver, job_key) = (MessageQueues::new(2, 64), MessageQueues::new(2, 64), 7);
/// let frame = sender.frame_for(1, Lane::Bulk, 5).expect("the window has room");
/// let mut packet = [&[0; wire::HEADER][..], b"hello"].concat();
/// wire::write_header(&mut packet, job_key, 0, frame);
/// sender.sent(1, frame, 5);
///
/// let (from, frame, payload) = wire::parse(&packet, job_key, 2)?.expect("the key is this job's");
/// receiver.accept(from, frame, &[payload])?;
/// assert_eq!(receiver.take(Lane::Bulk), Some((0, b"hello".to_vec())));
/// # Ok::<(), lamellae_core::Error>(())
/// ```
pub struct MessageQueues {
    window: u32,
    accounts: Vec<[Account; LANES]>,
    numberings: Vec<Numbering>,
    queues: [VecDeque<(Pe, Vec<u8>)>; LANES],
    /// Accounts that may need credit sent alone.
    due: Vec<(Pe, Lane)>,
    spare: Vec<Vec<u8>>,
}

impl MessageQueues {
    /// The most PEs that [immediate data](Self::immediate_for) can tell apart.
    pub const MAX_NOTIFYING: usize = 1 << 16;

    /// Empty queues for a job of `pes` PEs, which is not zero, and payloads of up to `max_message` bytes, which is at most 256 KiB.
    /// The other methods panic on a PE outside the job.
    pub fn new(pes: usize, max_message: usize) -> Self {
        // Half a window must hold the longest message, or a sender could wait for credit that is not yet due.
        let window = ((32 << 20) / pes as u32).clamp(2 * cost(max_message), 1 << 20);
        let (queues, due, spare) = Default::default();
        Self {
            window,
            accounts: vec![Default::default(); pes],
            numberings: vec![Default::default(); pes],
            queues,
            due,
            spare,
        }
    }

    /// The frame in which `len` bytes may go to `pe` now, or `None` for "would block".
    #[inline]
    pub fn frame_for(&self, pe: Pe, lane: Lane, len: usize) -> Option<Frame> {
        let (account, number) = (self.accounts[pe][lane as usize], self.numberings[pe].next());
        (account.spent + cost(len) <= self.window).then_some(Frame::Message { lane, credit: account.owed, number })
    }

    /// Records that `frame` is on its way to `pe` with a payload of `len` bytes.
    #[inline]
    pub fn sent(&mut self, pe: Pe, frame: Frame, len: usize) {
        let (Frame::Message { lane, credit, .. } | Frame::Credit { lane, credit, .. }) = frame;
        self.numberings[pe].sent(is_probe(frame));
        let account = &mut self.accounts[pe][lane as usize];
        account.held -= credit;
        account.owed -= credit;
        account.spent += if matches!(frame, Frame::Message { .. }) { cost(len) } else { 0 };
    }

    /// Takes in a frame from `pe`, whose payload is the concatenation of `parts`.
    #[inline]
    pub fn accept(&mut self, pe: Pe, frame: Frame, parts: &[&[u8]]) -> Result<()> {
        let (Frame::Message { lane, credit, number } | Frame::Credit { lane, credit, number }) = frame;
        self.numberings[pe].received(number, is_probe(frame));
        let account = &mut self.accounts[pe][lane as usize];
        let excess = || Error::Corrupt(format!("PE {pe} returned credit that it never had"));
        account.spent = account.spent.checked_sub(credit).ok_or_else(excess)?;
        if let Frame::Message { .. } = frame {
            let mut message = self.spare.pop().unwrap_or_default();
            parts.iter().for_each(|part| append(&mut message, part));
            account.held += cost(message.len());
            if account.held > self.window {
                return Err(Error::Corrupt(format!("PE {pe} sent more than its credit allows")));
            }
            self.queues[lane as usize].push_back((pe, message));
        }
        Ok(())
    }

    /// A whole frame in one word of immediate data, for a [put that notifies](crate::Context::try_put_notify) `pe`, or `None` for
    /// "would block". `me` is the sender, in a job of at most [`MAX_NOTIFYING`](Self::MAX_NOTIFYING) PEs. The frame takes credit and a
    /// number as any other does, so the loss of its put is noticed. Tell [`sent`](Self::sent) of it, with the notification's length.
    pub fn immediate_for(&self, me: Pe, pe: Pe, notification: [u8; 4]) -> Option<(Frame, u64)> {
        let (lane, number) = (Lane::Control, self.numberings[pe].next());
        let immediate = (me as u64) << 48 | u64::from(number) << 32 | u64::from(u32::from_le_bytes(notification));
        self.frame_for(pe, lane, notification.len()).map(|_| (Frame::Message { lane, credit: 0, number }, immediate))
    }

    /// Takes in what [`immediate_for`](Self::immediate_for) gave, once its put is visible.
    pub fn accept_immediate(&mut self, immediate: u64) -> Result<()> {
        let (pe, number) = ((immediate >> 48) as Pe, (immediate >> 32) as u16);
        if pe >= self.accounts.len() {
            return Err(Error::Corrupt(format!("a put names PE {pe} as its origin, which is not in the job")));
        }
        self.accept(pe, Frame::Message { lane: Lane::Control, credit: 0, number }, &[&(immediate as u32).to_le_bytes()])
    }

    /// Keeps the memory of a message that has been read, for a later one.
    #[inline]
    pub fn recycle(&mut self, mut message: Vec<u8>) {
        if self.spare.len() < 32 {
            message.clear();
            self.spare.push(message);
        }
    }

    /// The oldest message on `lane`, with its sender. Credit may then be [due](Self::take_credit).
    #[inline]
    pub fn take(&mut self, lane: Lane) -> Option<(Pe, Vec<u8>)> {
        let (pe, message) = self.queues[lane as usize].pop_front()?;
        let owed = &mut self.accounts[pe][lane as usize].owed;
        let before = std::mem::replace(owed, *owed + cost(message.len()));
        if before < self.window / 2 && *owed >= self.window / 2 {
            self.due.push((pe, lane));
        }
        Some((pe, message))
    }

    /// A mask with the bit `1 << lane as u8` set for each lane on which a message waits.
    #[inline]
    pub fn waiting_lanes(&self) -> u8 {
        self.queues.iter().enumerate().map(|(lane, queue)| u8::from(!queue.is_empty()) << lane).sum()
    }

    /// Whether [`take_credit`](Self::take_credit) may have something.
    #[inline]
    pub fn has_credit(&self) -> bool {
        !self.due.is_empty()
    }

    /// A frame of credit that must be sent now, and its destination. If it cannot be sent yet,
    /// [defer it](Self::defer_credit).
    pub fn take_credit(&mut self) -> Option<(Pe, Frame)> {
        std::iter::from_fn(|| self.due.pop()).find_map(|(pe, lane)| {
            let credit = self.accounts[pe][lane as usize].owed;
            (credit >= self.window / 2)
                .then_some((pe, Frame::Credit { lane, credit, number: self.numberings[pe].next() }))
        })
    }

    /// Puts back what [`take_credit`](Self::take_credit) gave, behind the rest.
    pub fn defer_credit(&mut self, pe: Pe, frame: Frame) {
        let (Frame::Message { lane, .. } | Frame::Credit { lane, .. }) = frame;
        self.due.insert(0, (pe, lane));
    }

    /// For a library that can lose messages without a word, as when it replaces a broken connection. Call this every few seconds.
    /// It fails if a *probe*, which is a frame of nothing but its number, has shown that an earlier frame is missing, and that was
    /// so at the last call too. Otherwise it returns the probes to send now: each PE gets a few after the last frame to it.
    ///
    /// Leave out a probe unless the library has finished sending all earlier frames to its PE, or if it has no room.
    pub fn check_for_losses(&mut self) -> Result<Vec<(Pe, Frame)>> {
        let mut probes = Vec::new();
        for (pe, numbering) in self.numberings.iter_mut().enumerate() {
            if numbering.has_lost_frames() {
                let cause = "a message from it was lost when a connection broke; a firewall may have reset that";
                return Err(Error::PeerFailed { pe, cause: cause.into() });
            }
            if numbering.needs_probe() {
                probes.push((pe, Frame::Credit { lane: Lane::Control, credit: 0, number: numbering.next() }));
            }
        }
        Ok(probes)
    }
}

impl std::fmt::Debug for MessageQueues {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MessageQueues").field("window", &self.window).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::MAX_MESSAGE;
    use super::*;

    fn send(sender: &mut MessageQueues) -> Frame {
        sender.frame_for(1, Lane::Bulk, 0).inspect(|&frame| sender.sent(1, frame, 0)).unwrap()
    }

    fn probe(sender: &mut MessageQueues) -> Option<Frame> {
        sender
            .check_for_losses()
            .unwrap()
            .pop()
            .inspect(|&(pe, frame)| sender.sent(pe, frame, 0))
            .map(|(_, frame)| frame)
    }

    #[test]
    fn the_loss_of_the_last_message_is_found_even_if_the_first_probes_are_lost_too() {
        let (mut sender, mut receiver) = (MessageQueues::new(2, MAX_MESSAGE), MessageQueues::new(2, MAX_MESSAGE));
        receiver.accept(0, send(&mut sender), &[]).unwrap();
        send(&mut sender);
        let last = std::iter::from_fn(|| probe(&mut sender)).take(100).last().unwrap();
        assert_eq!(probe(&mut sender), None, "an idle PE sends nothing");
        receiver.accept(0, last, &[]).and_then(|()| receiver.check_for_losses()).unwrap();
        assert!(matches!(receiver.check_for_losses(), Err(Error::PeerFailed { pe: 0, .. })));
    }

    #[test]
    fn a_notification_is_a_message_whose_loss_is_found() {
        let (mut sender, mut receiver) = (MessageQueues::new(3, MAX_MESSAGE), MessageQueues::new(3, MAX_MESSAGE));
        let mut notify = |notification| {
            let (frame, immediate) = sender.immediate_for(2, 1, notification).unwrap();
            sender.sent(1, frame, notification.len());
            immediate
        };
        let (first, _lost) = (notify([1, 2, 3, 255]), notify([0; 4]));
        receiver.accept_immediate(first).unwrap();
        assert_eq!(receiver.take(Lane::Control), Some((2, vec![1, 2, 3, 255])));
        assert!(matches!(receiver.accept_immediate(first | 3 << 48), Err(Error::Corrupt(_))));
        let last = std::iter::from_fn(|| probe(&mut sender)).take(100).last().unwrap();
        receiver.accept(2, last, &[]).and_then(|()| receiver.check_for_losses()).unwrap();
        assert!(matches!(receiver.check_for_losses(), Err(Error::PeerFailed { pe: 2, .. })));
    }

    #[test]
    fn frames_that_are_only_overtaken_are_not_lost() {
        let (mut sender, mut receiver) = (MessageQueues::new(2, MAX_MESSAGE), MessageQueues::new(2, MAX_MESSAGE));
        // The numbers wrap round.
        for _ in 0..30_000 {
            let [first, second] = [send(&mut sender), send(&mut sender)];
            // A message may be ahead for any time, as when its sender is stopped; and a probe for a moment.
            receiver.accept(0, second, &[]).unwrap();
            assert!((0..3).all(|_| receiver.check_for_losses().is_ok()));
            receiver.accept(0, probe(&mut sender).unwrap(), &[]).and_then(|()| receiver.check_for_losses()).unwrap();
            receiver.accept(0, first, &[]).unwrap();
            while receiver.take(Lane::Bulk).is_some() {}
            if let Some((pe, credit)) = receiver.take_credit() {
                receiver.sent(pe, credit, 0);
                sender.accept(1, credit, &[]).unwrap();
            }
        }
    }
}
