//! The signature exchange, which every collective starts with: an all-reduce of the call's signature and, if it is small, its data.
//!
//! All collectives therefore begin with the same pattern of messages. PEs that make different calls still meet, all of
//! them learn of it, and the team stays usable.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use lamellae_core::{AllReduce, Combine, Verdict};

use super::race::race_call;
use super::{Call, CollectiveOp, Members};
use crate::base::{Boxed, Wakeup};
use crate::collectives::Native;
use crate::{Error, Result};

/// The most bytes that travel with the signature.
pub(super) const SMALL: usize = 1000;

/// The signature of a PE that already knows of a mismatch.
const POISON: u64 = 0;

/// Merges data of which only one side is not zero.
pub(super) fn or(mine: &mut [u8], other: &[u8]) {
    mine.iter_mut().zip(other).for_each(|(mine, other)| *mine |= other);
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
        self.exchange_signature(call, &mut [], 1, &or)
    }

    /// All-reduces at most [`SMALL`] bytes. Every PE gets the same bits.
    pub(super) fn exchange_signature<'a>(
        &'a mut self,
        call: Call,
        data: &'a mut [u8],
        element: usize,
        combine: Combine<'a>,
    ) -> Boxed<'a, ()> {
        Box::pin(async move {
            self.call = call;
            self.check_leavers()?;
            let mut agreed = self.exchange_on_host(call.digest, data, element, combine).await?;
            if self.hierarchy.spans_hosts() {
                agreed = Box::pin(self.exchange_across_hosts(agreed, data, combine)).await?;
            }
            if agreed { call.check(self.hierarchy.all.len()) } else { Err(Box::pin(self.explain()).await?) }
        })
    }

    #[inline]
    async fn exchange_on_host(
        &mut self,
        digest: u64,
        data: &mut [u8],
        element: usize,
        combine: Combine<'_>,
    ) -> Result<bool> {
        if self.has_native() {
            let element = if data.is_empty() { 1 } else { element };
            match self.native(AllReduce::new(digest, data, element, combine)).await? {
                Verdict::Declined => {}
                verdict => return Ok(verdict == Verdict::Done),
            }
        }
        let host = &self.hierarchy.host;
        Ok(host.len() == 1 || Box::pin(self.exchange_by_messages(host, digest, data, combine)).await?)
    }

    /// The hosts' leaders meet, and each passes the outcome to its host.
    async fn exchange_across_hosts(&mut self, mut agreed: bool, data: &mut [u8], combine: Combine<'_>) -> Result<bool> {
        let (digest, len) = (self.call.digest, data.len());
        let offer = |agreed| if agreed { (digest, len) } else { (POISON, 0) };
        match (&self.hierarchy.leaders, offer(agreed)) {
            (Some(leaders), (digest, len)) => {
                agreed &= self.exchange_by_messages(leaders, digest, &mut data[..len], combine).await?
            }
            (None, _) => data.fill(0),
        }
        let (digest, len) = offer(agreed);
        Ok(self.exchange_on_host(digest, &mut data[..len], 1, &or).await? && agreed)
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
        self.rt.until(Wakeup::Transport, move || self.waiting_for(&missing()), step)
    }

    /// Recursive doubling. If the group's size is not a power of two, its first members pair up beforehand. Partners put
    /// the lower rank's data on the left, so both get the same bits.
    async fn exchange_by_messages(
        &mut self,
        group: &Members,
        mut digest: u64,
        data: &mut [u8],
        combine: Combine<'_>,
    ) -> Result<bool> {
        let (rank, core) = (group.rank, 1 << group.len().ilog2());
        let paired = 2 * (group.len() - core);
        if rank < paired && rank % 2 == 1 {
            self.send(group.below(1), &[&digest.to_le_bytes(), data]).await?;
            let Some(result) = self.receive_offer(group.below(1), &mut digest, data.len()).await? else {
                return Ok(false);
            };
            data.copy_from_slice(&result);
            return Ok(true);
        }
        if rank < paired
            && let Some(other) = self.receive_offer(group.above(1), &mut digest, data.len()).await?
        {
            combine(data, &other);
        }
        let seat = if rank < paired { rank / 2 } else { rank - paired / 2 };
        for other_seat in (0..core.ilog2()).map(|round| seat ^ 1 << round) {
            let partner = group.pes[if 2 * other_seat < paired { 2 * other_seat } else { other_seat + paired / 2 }];
            self.send(partner, &[&digest.to_le_bytes(), data]).await?;
            match self.receive_offer(partner, &mut digest, data.len()).await? {
                Some(other) if seat < other_seat => combine(data, &other),
                Some(mut other) => {
                    combine(&mut other, data);
                    data.copy_from_slice(&other);
                }
                None => {}
            }
        }
        if rank < paired {
            self.send(group.above(1), &[&digest.to_le_bytes(), data]).await?;
        }
        Ok(digest != POISON)
    }

    /// A partner's data, if its signature matches; otherwise `digest` becomes the poison.
    async fn receive_offer(&mut self, from: usize, digest: &mut u64, len: usize) -> Result<Option<Vec<u8>>> {
        let mut message = self.receive(from).await?;
        if message.read_u64()? != *digest || message.len() != len {
            *digest = POISON;
        }
        (*digest != POISON).then(|| message.read(len)).transpose()
    }

    /// After every PE has learnt of a mismatch: finds two that differ, and what they called.
    pub(super) async fn explain(&mut self) -> Result<Error> {
        let mine = [&self.call.digest.to_le_bytes()[..], format!("PE {} called {}", self.rt.me, self.call).as_bytes()]
            .concat();
        let calls = self.all_gather_blocks(&self.hierarchy.all, mine).await?;
        if let Some(rank) = calls.iter().position(|call| call.starts_with(&race_call().digest.to_le_bytes())) {
            return Ok(Error::ConcurrentCollectives { pe: self.hierarchy.all.pes[rank] });
        }
        let other = calls.iter().find(|call| call.get(..8) != calls[0].get(..8)).unwrap_or(&calls[0]);
        let text = |call: &[u8]| String::from_utf8_lossy(call.get(8..).unwrap_or_default()).into_owned();
        Ok(Error::Mismatch { first: text(&calls[0]), second: text(other) })
    }
}
