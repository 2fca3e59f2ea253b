//! Scanning an array. Each PE totals its runs of elements, a scan of the totals says what comes before each run, and then the PE
//! scans the runs.

use super::collective::{Maybe, Present};
use super::shard::View;
use crate::base::{Inside, Place};
use crate::region::Access;
use crate::team::{CollectiveOp, pairwise};
use crate::{Element, Op, Result};

/// Where the runs have fewer elements, their totals would be a large part of the array. Each PE then copies one long run instead.
const SHORTEST_RUN: usize = 32;

impl CollectiveOp<'_> {
    pub(super) async fn scan_array<T: Element, O: Op<T> + Clone>(&mut self, view: &View<T>, op: O) -> Result<()> {
        let (call, spread) = (view.call("scan").by::<O>(), view.shard.spread);
        let _lock = self.enter(call, view, Access::Write).await?;
        if !view.rules.are_one_sided() && (spread.is_in_order() || spread.block() >= SHORTEST_RUN) {
            self.scan_in_place(view, op).await?;
        } else {
            let (start, mut copy) = self.read_share(view).await?;
            let before = self.scan_totals(vec![Maybe::new(pairwise::fold_in_order(&copy, &op))], op.clone()).await?;
            pairwise::scan(&mut copy, before[0].get(), &op);
            view.write(start, &copy).await?;
        }
        self.agree(call.midway()).await
    }

    /// The mode must be one in which every access takes the lock, or checks its version.
    async fn scan_in_place<T: Element, O: Op<T> + Clone>(&mut self, view: &View<T>, op: O) -> Result<()> {
        let (me, spread) = (self.team.my_pe(), view.shard.spread);
        let (offsets, round) = (view.part(me), |index| spread.round(index) - spread.round(view.start));
        let mut totals = vec![Maybe::new(None); round(view.start + view.len.saturating_sub(1)) + 1];
        let total_each = |own: &[T]| {
            spread.for_each_run(me, offsets.clone(), |first, at, len| {
                totals[round(first)] = Maybe::new(pairwise::fold_in_order(&own[at..][..len], &op));
            })
        };
        view.with_own(offsets.clone(), total_each).await?;
        let before = self.scan_totals(totals, op.clone()).await?;
        let _permit = view.shard.locks.acquire(Access::Write).await?;
        let _inside = Inside::new(Place::Array);
        // SAFETY: the lock is held, which in this mode keeps all others out.
        let own = unsafe { &mut *view.shard.own(offsets.clone()) };
        spread.for_each_run(me, offsets, |first, at, len| {
            pairwise::scan(&mut own[at..][..len], before[round(first)].get(), &op)
        });
        Ok(())
    }

    /// Takes the total of this PE's run in each round, and gives that of all the runs before it: every PE's in the earlier rounds,
    /// and the lower PEs' in its own.
    async fn scan_totals<T: Element, O: Op<T> + Clone>(
        &mut self,
        mut totals: Vec<Maybe<T>>,
        op: O,
    ) -> Result<Vec<Maybe<T>>> {
        let (lower, op) = (self.exclusive_scan(totals.clone(), Present(op.clone())).await?, Present(op));
        let mut before = lower.unwrap_or_else(|| vec![Maybe::new(None); totals.len()]);
        if totals.len() > 1 {
            // On the last PE, that makes them the totals of whole rounds.
            totals.iter_mut().zip(&before).for_each(|(total, &lower)| *total = op.combine(lower, *total));
            let mut rounds = self.broadcast(self.team.num_pes() - 1, totals).await?;
            pairwise::scan(&mut rounds, None, &op);
            before[1..].iter_mut().zip(rounds).for_each(|(lower, earlier)| *lower = op.combine(earlier, *lower));
        }
        Ok(before)
    }
}
