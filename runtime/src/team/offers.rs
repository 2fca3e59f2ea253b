//! The [signature exchange](super::signature) by messages. In each round a member makes its partner an *offer*: its signature, and
//! its data so far.
//!
//! Offers have a queue of their own, because over a network every instruction here adds to the time of every collective.

use lamellae_core::backend::copy;
use lamellae_core::{Combine, Lane, Pe};

use super::merge::Partial;
use super::signature::SMALL;
use super::{CollectiveOp, Members};
use crate::Result;
use crate::base::{CONTROL_HEADER, Wakeup};
use crate::collectives::{Address, OFFER, OfferHeader, Piece};
use crate::observe::Flow;

/// The signature of a PE that already knows of a mismatch.
pub(super) const POISON: u64 = 0;

/// Each piece of an offer has an address that is so much higher than the one before.
const NEXT_PIECE: u64 = 1 << 32;

/// The size of an element, and what combines elements. An exchange that has none [merges](super::merge::or).
pub(super) type Operator<'a> = (usize, Combine<'a>);

/// What a member does with its partner in one round.
#[derive(Clone, Copy)]
enum Round {
    /// It sends its data, and receives the final result.
    Delegate,
    /// It receives the data of a member that delegates, and combines it with its own.
    Collect,
    /// Each sends its data, and combines the two.
    Swap,
    /// It sends the final result to the member that delegated.
    Return,
}

/// Recursive doubling: the partners of `rank` among `size` members, in order. If that is not a power of two, the first members
/// pair up beforehand, and one of each pair acts for both.
#[inline]
fn rounds(rank: usize, size: usize) -> impl Iterator<Item = (usize, Round)> {
    let (swaps, pairs) = (size.ilog2(), size - (1 << size.ilog2()));
    let steps = match rank < 2 * pairs {
        true if rank % 2 == 1 => 0..1,
        true => 0..swaps + 2,
        false => 1..swaps + 1,
    };
    steps.map(move |step| match step {
        0 => (rank ^ 1, if rank % 2 == 1 { Round::Delegate } else { Round::Collect }),
        _ if step > swaps => (rank ^ 1, Round::Return),
        _ => {
            let seat = (rank - pairs.min(rank / 2)) ^ 1 << (step - 1);
            (seat + pairs.min(seat), Round::Swap)
        }
    })
}

/// The length of each piece but the last, for `len` bytes in as few and as equal pieces of whole elements as fit in `room`.
#[inline]
fn piece_length(len: usize, element: usize, room: usize) -> usize {
    if len <= room {
        return len;
    }
    let count = len / element;
    count.div_ceil(count.div_ceil(room / element)) * element
}

impl CollectiveOp<'_> {
    /// The bytes of data in an offer that is one message.
    #[inline]
    pub(super) fn offer_room(&self) -> usize {
        self.rt.max_message - CONTROL_HEADER - size_of::<OfferHeader>()
    }

    /// Runs the [`rounds`] of `group`, and returns whether all had the same `digest`.
    pub(super) async fn exchange_offers(
        &self,
        group: &Members,
        exchange: u64,
        mut digest: u64,
        data: &mut Partial<'_>,
        operator: Option<Operator<'_>>,
    ) -> Result<bool> {
        let [team, number, _] = self.address(exchange);
        let (element, is_whole) = (operator.map_or(1, |it| it.0), operator.is_some() || data.len() <= SMALL);
        for (rank, round) in rounds(group.rank, group.len()) {
            let (partner, mut address) = (group.pes[rank], [team, number, exchange]);
            if !matches!(round, Round::Collect) {
                let part = if is_whole { (0, &*data.complete()) } else { data.trimmed() };
                self.send_offer(partner, address, digest, part, element).await?;
            }
            // Every piece is taken, even after a mismatch, so that none stays behind.
            let mut has_more = !matches!(round, Round::Return);
            while has_more {
                let arrived = || self.check_leavers().map(|()| self.rt.collectives.offers.take(address, partner));
                let Piece { signature, start, left, data: mut other } =
                    self.rt.until(Wakeup::By(&self.state.news), || self.waiting_for(&[partner]), arrived).await?;
                (has_more, address[2]) = (left > 0, address[2] + NEXT_PIECE);
                let end = start.saturating_add(other.len()).saturating_add(left);
                if signature != digest || end > data.len() || is_whole && end < data.len() {
                    digest = POISON;
                }
                if digest == POISON || other.is_empty() {
                    continue;
                }
                let Some((_, combine)) = operator else {
                    data.merge(start, &other);
                    continue;
                };
                // The lower rank's data goes on the left, so that both partners get the same bits.
                let data = &mut data.complete()[start..][..other.len()];
                match round {
                    Round::Delegate => copy(data, &other),
                    _ if group.rank < rank => combine(data, &other),
                    _ => {
                        combine(&mut other, data);
                        copy(data, &other);
                    }
                }
            }
        }
        Ok(digest != POISON)
    }

    /// Offers the part of a vector that begins at `start`.
    #[inline]
    async fn send_offer(
        &self,
        partner: Pe,
        [team, number, mut exchange]: Address,
        digest: u64,
        (mut start, mut rest): (usize, &[u8]),
        element: usize,
    ) -> Result<()> {
        let (rt, len) = (self.rt, piece_length(rest.len(), element, self.offer_room()));
        let kind = rt.collectives.channel.header(OFFER);
        rt.count(Flow::Collective, partner, 1, size_of_val(&digest) + rest.len())?;
        loop {
            let piece = rest.split_off(..len.min(rest.len())).expect("a prefix");
            let header: OfferHeader = [team, number, exchange, digest, start as u64, rest.len() as u64];
            let parts = [&kind, bytemuck::bytes_of(&header), piece];
            let sent = || Ok(rt.sends.context.try_send(partner, Lane::Control, &parts)?.then_some(()));
            rt.engine.count_control(1);
            if sent()?.is_none() {
                rt.until(Wakeup::Poll, || self.waiting_for(&[partner]), sent).await?;
            }
            if rest.is_empty() {
                return Ok(());
            }
            (start, exchange) = (start + len, exchange + NEXT_PIECE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_few_and_hold_whole_elements() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (element, room) = (random.usize(1..100), random.usize(100..1000));
            let len = element * random.usize(1..200);
            let piece = piece_length(len, element, room);
            assert!(piece <= room && piece.is_multiple_of(element), "{len} {element} {room}");
            assert_eq!(len.div_ceil(piece), len.div_ceil(room - room % element));
        }
    }
}
