//! Algorithms on one vector that every PE has at the same length: all-reduce, reduce-scatter and scan.
//!
//! A large vector is cut into a share per member. Reducing the shares and gathering them each move less than the whole
//! vector through any one PE, in a logarithmic number of rounds.

use std::ops::Range;

use lamellae_core::backend::copy;
use lamellae_core::{AllReduce, Combine, Pe, Verdict};

use super::broadcast::Buffer;
use super::merge::{Merge, Partial};
use super::{Call, CollectiveOp, Members};
use crate::Result;
use crate::base::Boxed;
use crate::members::doublings;

/// Up to this size, passing a whole vector on costs less than cutting it up.
pub(super) const MEDIUM: usize = 16 << 10;

/// The longest piece in the pipeline of a scan.
const LONG_PIECE: usize = 1 << 20;

/// Combining PEs' data one after another rounds once for each. So a scan does that for at most this many PEs, unless its elements
/// are integers.
const IN_A_ROW: usize = 8;

/// How a vector of `count` elements is shared among `members`: evenly, to within one element.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub(super) count: usize,
    pub(super) element: usize,
    pub(super) members: usize,
}

impl Shares {
    pub(super) fn new(data: &[u8], element: usize, group: &Members) -> Self {
        Self { count: data.len() / element, element, members: group.len() }
    }

    fn start(self, rank: usize) -> usize {
        (self.count / self.members * rank + rank.min(self.count % self.members)) * self.element
    }

    /// The bytes of the share of `rank`.
    pub(super) fn of(self, rank: usize) -> Range<usize> {
        self.start(rank)..self.start(rank + 1)
    }

    /// The bytes of `count` shares from that of `rank` on, wrapping round.
    pub(super) fn run(self, rank: usize, count: usize) -> [Range<usize>; 2] {
        let (first, end) = (rank % self.members, rank % self.members + count);
        [self.start(first)..self.start(end.min(self.members)), 0..self.start(end.saturating_sub(self.members))]
    }
}

impl CollectiveOp<'_> {
    /// All-reduces `input`, or else `data` in place. Every PE gets the same bits, and gets them again in the next run.
    pub(super) fn all_reduce_bytes<'a>(&'a mut self, call: Call, mut reduction: AllReduce<'a>) -> Boxed<'a, ()> {
        Box::pin(async move {
            if reduction.data.len() > self.longest_reduced_with_signature(reduction.element) {
                return Box::pin(self.all_reduce_large(call, reduction)).await;
            }
            take_input(&mut reduction);
            self.exchange_signature(call, Partial::whole(reduction.data), Some((reduction.element, reduction.combine)))
                .await
        })
    }

    async fn all_reduce_large(&mut self, call: Call, reduction: AllReduce<'_>) -> Result<()> {
        let (hierarchy, AllReduce { input, element, combine, .. }) = (self.hierarchy, &reduction);
        let (mut input, element, combine) = (*input, *element, *combine);
        let native = self.has_native() && element <= AllReduce::MAX_ELEMENT;
        // On one host, the transport's own all-reduce checks the signature.
        if hierarchy.spans_hosts() || !native {
            self.agree(call).await?;
        }
        self.call = call;
        self.check_leavers()?;
        let mut on_host = AllReduce::new(call.digest, reduction.data, element, combine);
        on_host.input = input;
        match if native { self.native(on_host).await? } else { Verdict::Declined } {
            Verdict::Done => call.check(hierarchy.all.len()).map(|()| input = None)?,
            Verdict::Mismatch => return Err(self.explain().await?),
            _ => {
                call.check(hierarchy.all.len())?;
                if hierarchy.host.len() > 1 {
                    self.all_reduce_in(&hierarchy.host, input.take(), reduction.data, element, combine).await?;
                }
            }
        }
        if hierarchy.spans_hosts() {
            if let Some(leaders) = &hierarchy.leaders {
                self.all_reduce_in(leaders, input.take(), reduction.data, element, combine).await?;
            }
            self.broadcast_in(&hierarchy.host, 0, Buffer::Target(reduction.data)).await?;
        }
        input.inspect(|alone| reduction.data.copy_from_slice(alone));
        Ok(())
    }

    /// `group` must have two members or more.
    async fn all_reduce_in(
        &mut self,
        group: &Members,
        input: Option<&[u8]>,
        data: &mut [u8],
        element: usize,
        combine: Combine<'_>,
    ) -> Result<()> {
        self.reduce_shares(group, input, data, element, combine).await?;
        self.gather_shares(group, Buffer::Target(data), element, None).await
    }

    /// Leaves each PE's share of the reduction in its place in `data`, and returns where that is.
    pub(super) fn reduce_scatter_bytes<'a>(
        &'a mut self,
        call: Call,
        reduction: AllReduce<'a>,
    ) -> Boxed<'a, Range<usize>> {
        Box::pin(async move {
            let (all, AllReduce { data, element, combine, .. }) = (&*self.hierarchy.all, reduction);
            // Where PEs share hosts, the all-reduce's cheaper paths outweigh the bytes that it moves in vain.
            if data.len() <= self.longest_with_signature() || self.hierarchy.has_two() || self.has_native() {
                self.all_reduce_bytes(call, AllReduce::new(0, data, element, combine)).await?;
            } else {
                self.agree(call).await?;
                self.reduce_shares(all, None, data, element, combine).await?;
            }
            Ok(Shares::new(data, element, all).of(all.rank))
        })
    }

    /// Bruck's all-gather backwards: each round halves the run of shares that a PE is still responsible for.
    async fn reduce_shares(
        &mut self,
        group: &Members,
        mut input: Option<&[u8]>,
        data: &mut [u8],
        element: usize,
        combine: Combine<'_>,
    ) -> Result<()> {
        let (shares, mut theirs) = (Shares::new(data, element, group), Vec::new());
        for distance in doublings(group.len()).rev() {
            let (count, to, from) =
                (distance.min(group.len() - distance), group.above(distance), group.below(distance));
            let ([first, second], folded) = (shares.run(group.rank + distance, count), shares.run(group.rank, count));
            let (first_input, is_zero_copy) = (input.take(), self.is_zero_copy(shares.of(0).len() * count));
            // The input is folded into the shares that land in `data`, so those need no copy of it.
            let landed = if is_zero_copy { count } else { 0 };
            for (input, kept) in first_input.into_iter().cycle().zip(shares.run(group.rank + landed, distance - landed))
            {
                copy(&mut data[kept.clone()], &input[kept]);
            }
            if is_zero_copy {
                for (sent, range) in [first, second].into_iter().zip(folded) {
                    let other = if let Some(input) = first_input {
                        self.send_and_receive((to, &input[sent]), (from, &mut data[range.clone()])).await?;
                        &input[range.clone()]
                    } else {
                        theirs.resize(theirs.len().max(range.len()), 0);
                        self.send_and_receive((to, &data[sent]), (from, &mut theirs[..range.len()])).await?;
                        &theirs[..range.len()]
                    };
                    combine(&mut data[range], other);
                }
                continue;
            }
            let source = first_input.unwrap_or(data);
            self.send(to, &[&source[first], &source[second]]).await?;
            let mut message = self.receive(from).await?;
            folded.into_iter().try_for_each(|range| message.fold_into(&mut data[range], element, combine))?;
        }
        Ok(())
    }

    /// Fills `data` from each member's share of it. The `root` of a broadcast has all of it, and is sent none.
    pub(super) async fn gather_shares(
        &mut self,
        group: &Members,
        mut data: Buffer<'_>,
        element: usize,
        root: Option<Pe>,
    ) -> Result<()> {
        let shares = Shares::new(data.bytes(), element, group);
        for distance in doublings(group.len()) {
            let (count, to, from) =
                (distance.min(group.len() - distance), group.below(distance), group.above(distance));
            let sends = root != Some(to);
            let [first, second] = shares.run(group.rank, if sends { count } else { 0 });
            let filled = shares.run(group.rank + distance, count);
            if self.is_zero_copy(shares.of(0).len() * count) {
                for (sent, range) in [first, second].into_iter().zip(filled) {
                    let (source, target) = data.split(sent, range);
                    self.send_and_receive((to, source), (from, target)).await?;
                }
                continue;
            }
            if sends {
                self.send(to, &[&data.bytes()[first], &data.bytes()[second]]).await?;
            }
            if let Buffer::Target(data) = &mut data {
                let mut message = self.receive(from).await?;
                filled.into_iter().try_for_each(|range| message.read_into(&mut data[range]))?;
            }
        }
        Ok(())
    }

    /// Replaces `data` with the reduction, in rank order, over the ranks before this one, and this one unless it `is_exclusive`.
    pub(super) fn scan_bytes<'a>(
        &'a mut self,
        call: Call,
        reduction: AllReduce<'a>,
        is_exclusive: bool,
    ) -> Boxed<'a, ()> {
        Box::pin(async move {
            let (all, AllReduce { data, element, combine, .. }) = (&*self.hierarchy.all, reduction);
            let whole = match call.is_exact || all.len() <= IN_A_ROW {
                true => self.agree_or_merge(Merge::of_all(call, all, data)).await?,
                false => self.agree(call).await.map(|()| None)?,
            };
            if let Some(whole) = whole {
                let mut blocks = whole.chunks(data.len().max(1)).take(all.rank + usize::from(!is_exclusive));
                blocks.next().inspect(|first| data.copy_from_slice(first));
                blocks.for_each(|block| combine(data, block));
                return Ok(());
            }
            self.scan_on_team(data, element, combine).await?;
            if is_exclusive { self.shift_up(all, data).await } else { Ok(()) }
        })
    }

    async fn scan_on_team(&mut self, data: &mut [u8], element: usize, combine: Combine<'_>) -> Result<()> {
        let hierarchy = self.hierarchy;
        // Two levels keep the order only if each host's ranks are consecutive.
        if !(hierarchy.has_two() && hierarchy.by_host.iter().flatten().is_sorted()) {
            return self.scan_in(&hierarchy.all, data, element, combine).await;
        }
        self.scan_in(&hierarchy.host, data, element, combine).await?;
        // Each host's last member now has its total, and finds that of the hosts before.
        let lasts = hierarchy.by_host.iter().filter_map(|ranks| Some(hierarchy.all.pes[*ranks.last()?])).collect();
        let mut earlier = data.to_vec();
        if let Some(lasts) = Members::new(lasts, self.rt.me) {
            self.scan_in(&lasts, &mut earlier, element, combine).await?;
            self.shift_up(&lasts, &mut earlier).await?;
        }
        if hierarchy.all.rank >= hierarchy.by_host[0].len() {
            self.broadcast_in(&hierarchy.host, hierarchy.host.len() - 1, Buffer::Target(&mut earlier)).await?;
            absorb(data, &mut earlier, combine);
        }
        Ok(())
    }

    async fn scan_in(&mut self, all: &Members, data: &mut [u8], element: usize, combine: Combine<'_>) -> Result<()> {
        // A pipeline pays once there is about a piece for each PE; before that, double the distance each round.
        if data.len() < MEDIUM * all.len().max(2) || all.len() > IN_A_ROW && !self.call.is_exact {
            for distance in doublings(all.len()) {
                if all.rank + distance < all.len() {
                    self.send(all.above(distance), &[data]).await?;
                }
                if all.rank >= distance {
                    absorb(data, &mut self.receive(all.below(distance)).await?.read(data.len())?, combine);
                }
            }
            return Ok(());
        }
        // Over a network, pieces are as long as leaves the pipeline mostly full, if that spares them a copy.
        let longest = (data.len() / (2 * all.len())).min(LONG_PIECE);
        let len = if self.is_zero_copy(longest) { longest } else { MEDIUM }.next_multiple_of(element);
        let (below, above, mut earlier) = (all.below(1), all.above(1), vec![0; if all.rank > 0 { len } else { 0 }]);
        for piece in data.chunks_mut(len) {
            if all.rank > 0 {
                let earlier = &mut earlier[..piece.len()];
                self.send_and_receive((below, &[]), (below, earlier)).await?;
                absorb(piece, earlier, combine);
            }
            if all.rank + 1 < all.len() {
                self.send_and_receive((above, piece), (above, &mut [])).await?;
            }
        }
        Ok(())
    }

    /// Passes `data` one rank up. The first keeps its own.
    async fn shift_up(&mut self, all: &Members, data: &mut [u8]) -> Result<()> {
        if all.rank + 1 < all.len() {
            self.send(all.above(1), &[data]).await?;
        }
        if all.rank > 0 { self.receive(all.below(1)).await?.read_into(data) } else { Ok(()) }
    }
}

/// Puts what lower ranks contributed in front of `data`.
fn absorb(data: &mut [u8], earlier: &mut [u8], combine: Combine<'_>) {
    combine(earlier, data);
    copy(data, earlier);
}

#[inline]
pub(super) fn take_input(reduction: &mut AllReduce<'_>) {
    if let Some(input) = reduction.input.take() {
        copy(reduction.data, input);
    }
}

pub(super) fn fill(target: &mut [u8], mut bytes: &[u8]) -> Result<()> {
    copy(target, crate::codec::take_slice(&mut bytes, target.len())?);
    Ok(())
}
