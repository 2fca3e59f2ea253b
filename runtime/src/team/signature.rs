//! The signature exchange, which every collective but a one-way broadcast starts with: an all-reduce of the call's signature and,
//! if it is small, its data.
//!
//! They therefore begin with the same pattern of messages. PEs that make different calls still meet, all of
//! them learn of it, and the team stays usable.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use lamellae_core::{AllReduce, Verdict};

use super::merge::{Partial, or};
use super::offers::{Operator, POISON};
use super::race::race_call;
use super::{Call, CollectiveOp};
use crate::base::{Boxed, Wakeup};
use crate::collectives::Native;
use crate::digest::mix;
use crate::{Error, Result};

/// So many bytes can travel with the signature on every transport, and [on some](CollectiveOp::longest_with_signature) more.
pub(super) const SMALL: usize = 1000;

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

    #[inline]
    fn has_packets(&self) -> bool {
        self.rt.software_rma && self.exchanges_messages()
    }

    /// The most bytes that any collective sends with the signature. Over TCP a whole message costs less than one more round of short
    /// ones. Every PE gets the same answer, here and for the next two.
    #[inline]
    pub(super) fn longest_with_signature(&self) -> usize {
        if self.has_packets() { self.offer_room() } else { SMALL }
    }

    /// The same for an all-reduce of elements of this size. Every round moves all of the data, so fewer rounds allow more.
    #[inline]
    pub(super) fn longest_reduced_with_signature(&self, element: usize) -> usize {
        if element > AllReduce::MAX_ELEMENT.min(self.offer_room()) {
            return SMALL;
        }
        let rounds = self.hierarchy.all.len().next_power_of_two().ilog2().max(1) as usize;
        self.longest_in_one_level().map_or(0, |longest| longest / rounds).max(self.longest_with_signature())
    }

    /// The same for the result of an all-gather. Among a power of two, the rounds move no more bytes than Bruck's would.
    #[inline]
    pub(super) fn longest_gathered_with_signature(&self) -> usize {
        let longest = self.longest_in_one_level().filter(|_| self.hierarchy.all.len().is_power_of_two());
        longest.map_or(self.longest_with_signature(), |last_round| 2 * last_round)
    }

    /// The most that one round should move, if it may take several messages. In two levels, each host would all-reduce it twice.
    #[inline]
    fn longest_in_one_level(&self) -> Option<usize> {
        (self.has_packets() && !self.hierarchy.has_two()).then(|| self.longest_eager())
    }

    /// All-reduces `data`, which should be [short](Self::longest_with_signature). Every PE gets the same bits.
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
