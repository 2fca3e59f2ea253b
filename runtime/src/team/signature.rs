//! The signature exchange, which every collective but a one-way broadcast starts with: an all-reduce of the call's signature and,
//! if it is small, its data.
//!
//! They therefore begin with the same pattern of messages. PEs that make different calls still meet, all of
//! them learn of it, and the team stays usable.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use lamellae_core::backend::copy;
use lamellae_core::{AllReduce, Combine, Lane, Verdict};

use super::merge::{Partial, or};
use super::race::race_call;
use super::{Call, CollectiveOp, Members};
use crate::base::{Boxed, CONTROL_HEADER, Wakeup};
use crate::collectives::{Native, OFFER, OfferHeader};
use crate::digest::mix;
use crate::observe::Flow;
use crate::{Error, Result};

/// So many bytes can travel with the signature on every transport, and [on some](CollectiveOp::longest_with_signature) more.
pub(super) const SMALL: usize = 1000;

/// The signature of a PE that already knows of a mismatch.
const POISON: u64 = 0;

/// The size of an element, and what combines elements. An exchange that has none [merges](or).
type Operator<'a> = (usize, Combine<'a>);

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

impl Native {
    #[inline]
    pub(super) fn poll(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict> {
        match (&mut self.collectives, self.unread.take()) {
            (Some(collectives), None) => collectives.poll_all_reduce(call),
            (_, verdict) => Poll::Ready(verdict.unwrap_or(Verdict::Declined)),
        }
    }
}

impl CollectiveOp<'_> {
    /// A barrier that checks the signature.
    pub(crate) fn agree(&mut self, call: Call) -> Boxed<'_, ()> {
        self.merge_with_signature(call, &mut [])
    }

    /// An [exchange](Self::exchange_signature) of `data` in which each byte is zero on all members but at most one.
    #[inline]
    pub(super) fn merge_with_signature<'a>(&'a mut self, call: Call, data: &'a mut [u8]) -> Boxed<'a, ()> {
        self.exchange_signature(call, Partial::whole(data), None)
    }

    /// Whether the signature exchange takes more than the transport's own all-reduce. Every PE gets the same answer.
    #[inline]
    pub(super) fn exchanges_messages(&self) -> bool {
        self.hierarchy.spans_hosts() || !self.has_native()
    }

    /// The most bytes that travel with the signature. Over TCP a whole message costs less than one more round of short ones.
    /// Every PE gets the same answer.
    #[inline]
    pub(super) fn longest_with_signature(&self) -> usize {
        let has_packets = self.rt.software_rma && self.exchanges_messages();
        if has_packets { self.rt.max_message - CONTROL_HEADER - size_of::<OfferHeader>() } else { SMALL }
    }

    /// All-reduces at most [so many](Self::longest_with_signature) bytes. Every PE gets the same bits.
    pub(super) fn exchange_signature<'a>(
        &'a mut self,
        mut call: Call,
        mut data: Partial<'a>,
        operator: Option<Operator<'a>>,
    ) -> Boxed<'a, ()> {
        Box::pin(async move {
            self.covered = self.state.unchecked.take();
            if !self.covered.is_empty() && call.digest != race_call().digest {
                call.digest = self.covered.iter().flat_map(|it| [it.len as u64, it.root as u64]).fold(call.digest, mix);
            }
            self.call = call;
            self.check_leavers()?;
            let (hierarchy, first) = (self.hierarchy, self.next_exchanges(3));
            let (is_alone, mut agreed) = (hierarchy.host.len() == 1 && !self.has_native(), true);
            if !is_alone {
                agreed = self.exchange_on_host(first, call.digest, &mut data, operator).await?;
            }
            // The hosts' leaders meet, and each passes the outcome to its host.
            if hierarchy.spans_hosts() {
                // A PE that knows of a mismatch has no more data to offer.
                let digest_for = |agreed: bool, data: &mut Partial<'_>| {
                    if agreed {
                        return call.digest;
                    }
                    *data = Partial::whole(&mut []);
                    POISON
                };
                if let Some(leaders) = &hierarchy.leaders {
                    let digest = digest_for(agreed, &mut data);
                    agreed &= self.exchange_offers(leaders, first + 1, digest, &mut data, operator).await?;
                } else {
                    data.clear();
                }
                if !is_alone {
                    let digest = digest_for(agreed, &mut data);
                    agreed &= self.exchange_on_host(first + 2, digest, &mut data, None).await?;
                }
            }
            if !agreed {
                return Err(Box::pin(self.explain()).await?);
            }
            data.complete();
            call.check(hierarchy.all.len())
        })
    }

    #[inline]
    async fn exchange_on_host(
        &self,
        exchange: u64,
        digest: u64,
        data: &mut Partial<'_>,
        operator: Option<Operator<'_>>,
    ) -> Result<bool> {
        if self.has_native() {
            let data = data.complete();
            let (element, combine) = operator.filter(|_| !data.is_empty()).unwrap_or((1, &or));
            match self.native(AllReduce::new(digest, data, element, combine)).await? {
                Verdict::Declined => {}
                verdict => return Ok(verdict == Verdict::Done),
            }
        }
        self.exchange_offers(&self.hierarchy.host, exchange, digest, data, operator).await
    }

    #[inline]
    pub(super) fn has_native(&self) -> bool {
        self.state.has_native.load(Relaxed)
    }

    /// Runs the transport's own all-reduce among the members on this host.
    #[inline]
    pub(super) fn native(&self, mut call: AllReduce<'_>) -> impl Future<Output = Result<Verdict>> {
        let native = &self.state.native;
        let missing = move || native.claim().collectives.as_ref().map_or(Vec::new(), |native| native.missing());
        let step = move || {
            let mut native = native.claim();
            if let Poll::Ready(verdict) = native.poll(&mut call) {
                return Ok(Some(verdict));
            }
            native.note_steps(self.rt);
            self.check_leavers().map(|()| None)
        };
        self.rt.until(Wakeup::Step, move || self.waiting_for(&missing()), step)
    }

    /// Runs the [`rounds`] of `group`, and returns whether all had the same `digest`. An offer is one message with a queue of
    /// its own, because over a network every instruction here adds to the time of every collective.
    async fn exchange_offers(
        &self,
        group: &Members,
        exchange: u64,
        mut digest: u64,
        data: &mut Partial<'_>,
        operator: Option<Operator<'_>>,
    ) -> Result<bool> {
        let (rt, [team, number, _]) = (self.rt, self.address(exchange));
        for (rank, round) in rounds(group.rank, group.len()) {
            let partner = group.pes[rank];
            let describe = move || self.waiting_for(&[partner]);
            if !matches!(round, Round::Collect) {
                let kind = rt.collectives.channel.header(OFFER);
                let (start, data) = if data.len() <= SMALL { (0, &*data.complete()) } else { data.trimmed() };
                let header: OfferHeader = [team, number, exchange, digest, start as u64];
                let parts = [&kind, bytemuck::bytes_of(&header), data];
                let sent = || Ok(rt.sends.context.try_send(partner, Lane::Control, &parts)?.then_some(()));
                rt.count(Flow::Collective, partner, 1, size_of_val(&digest) + data.len())?;
                rt.engine.count_control(1);
                if sent()?.is_none() {
                    rt.until(Wakeup::Poll, describe, sent).await?;
                }
            }
            if matches!(round, Round::Return) {
                continue;
            }
            let arrived =
                || self.check_leavers().map(|()| rt.collectives.offers.take([team, number, exchange], partner));
            let (theirs, start, mut other) = rt.until(Wakeup::By(&self.state.news), describe, arrived).await?;
            let is_cut_short = data.len() <= SMALL && other.len() < data.len();
            if theirs != digest || is_cut_short || start.saturating_add(other.len()) > data.len() {
                digest = POISON;
            }
            if digest == POISON || data.len() == 0 {
                continue;
            }
            let Some((_, combine)) = operator else {
                data.merge(start, &other);
                continue;
            };
            let data = data.complete();
            if other.len() < data.len() {
                let trimmed = std::mem::replace(&mut other, vec![0; data.len()]);
                other[start..][..trimmed.len()].copy_from_slice(&trimmed);
            }
            // The lower rank's data goes on the left, so that both partners get the same bits.
            match round {
                Round::Delegate => copy(data, &other),
                _ if group.rank < rank => combine(data, &other),
                _ => {
                    combine(&mut other, data);
                    copy(data, &other);
                }
            }
        }
        Ok(digest != POISON)
    }

    /// After every PE has learnt of a mismatch: finds two that differ, and what they called.
    pub(super) async fn explain(&mut self) -> Result<Error> {
        let mut text = format!("PE {} called {}", self.rt.me, self.call);
        for (at, same) in self.covered.chunk_by(|a, b| a == b).enumerate() {
            let times = if same.len() > 1 { format!(" {} times", same.len()) } else { String::new() };
            text += &format!("{} {}{times}", if at == 0 { " after" } else { " and" }, same[0]);
        }
        let mine = [&self.call.digest.to_le_bytes(), text.as_bytes()].concat();
        let calls = self.all_gather_blocks(&self.hierarchy.all, mine).await?;
        if let Some(rank) = calls.iter().position(|call| call.starts_with(&race_call().digest.to_le_bytes())) {
            return Ok(Error::ConcurrentCollectives { pe: self.hierarchy.all.pes[rank] });
        }
        let other = calls.iter().find(|call| call.get(..8) != calls[0].get(..8)).unwrap_or(&calls[0]);
        let text = |call: &[u8]| String::from_utf8_lossy(call.get(8..).unwrap_or_default()).into_owned();
        Ok(Error::Mismatch { first: text(&calls[0]), second: text(other) })
    }
}
