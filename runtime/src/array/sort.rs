//! Sorting an array.
//!
//! Each PE sorts one block of the indices. The PEs then find, for every border between blocks, the exact cut in each PE's
//! run, by a binary search with random pivots that takes O(log n) all-reductions of P values. So each element moves
//! straight to the PE that merges its final block, however many are equal.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::collective::{Maybe, Present, share};
use super::shard::View;
use super::{Array, Writable};
use crate::region::Access;
use crate::team::{Call, CollectiveOp, spawn_collective};
use crate::{Element, Pending, Result, Sum};

/// The bytes of merged elements that are written to the array at a time.
const PIECE: usize = 256 << 10;

/// An element that a PE proposes. That with the highest bid is used.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Pivot<T> {
    value: T,
    bid: f64,
    pe: usize,
}

// SAFETY: it is packed, and every field is plain data.
unsafe impl<T: Pod> Zeroable for Pivot<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Pod for Pivot<T> {}

fn higher<T: Pod>(left: Pivot<T>, right: Pivot<T>) -> Pivot<T> {
    if (left.bid, left.pe) >= (right.bid, right.pe) { left } else { right }
}

/// Well-mixed bits, from a counter.
fn scramble(counter: u64) -> u64 {
    let fold = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    fold(fold(fold(counter)))
}

/// Joins sorted runs into one. The standard sort finds them, and only merges.
fn merge_runs<'a, T: Copy>(runs: &[&'a [T]], compare: impl Fn(&T, &T) -> Ordering) -> Cow<'a, [T]> {
    if let [run] = runs {
        return Cow::Borrowed(run);
    }
    let mut all = runs.concat();
    all.sort_by(compare);
    Cow::Owned(all)
}

/// Fills `target` from the fronts of two sorted runs, which must have enough. Of equal elements, the left's come first.
fn merge_into<T: Copy>(left: &mut &[T], right: &mut &[T], target: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let (mut from_left, mut from_right) = (0, 0);
    for slot in target {
        let (takes_right, value) = match (left.get(from_left), right.get(from_right)) {
            (Some(first), Some(second)) => {
                let takes_right = compare(second, first).is_lt();
                (takes_right, std::hint::select_unpredictable(takes_right, second, first))
            }
            (Some(first), None) => (false, first),
            (None, _) => (true, &right[from_right]),
        };
        *slot = *value;
        (from_left, from_right) = (from_left + usize::from(!takes_right), from_right + usize::from(takes_right));
    }
    (*left, *right) = (&left[from_left..], &right[from_right..]);
}

impl CollectiveOp<'_> {
    /// For each PE but the first, how many of this PE's sorted `values` go before its block.
    async fn find_cuts<T: Element>(
        &mut self,
        call: Call,
        values: &[T],
        len: usize,
        compare: &impl Fn(&T, &T) -> Ordering,
    ) -> Result<Vec<usize>> {
        let (me, pes) = (self.team.my_pe(), self.team.num_pes());
        let (mut windows, mut draws): (Vec<Range<usize>>, _) = (vec![0..values.len(); pes - 1], (me as u64) << 40);
        loop {
            // Bids of this form make each PE's chance proportional to the length of its window.
            let mut propose = |window: &Range<usize>| {
                draws += 1;
                let bid = ((scramble(draws) >> 11) as f64 / (1u64 << 53) as f64).ln() / window.len() as f64;
                Maybe::new((!window.is_empty()).then(|| Pivot {
                    value: values[window.start.midpoint(window.end)],
                    bid,
                    pe: me,
                }))
            };
            let mut pivots: Vec<_> = windows.iter().map(&mut propose).collect();
            self.all_reduce_slice(call, None, &mut pivots, &Present(higher::<T>)).await?;
            if pivots.iter().all(|pivot| pivot.get().is_none()) {
                return Ok(windows.into_iter().map(|window| window.start).collect());
            }
            // Equal elements keep their order: by PE, and then by position.
            let cut = |(window, pivot): (&Range<usize>, &Maybe<Pivot<T>>)| match pivot.get() {
                None => window.start,
                Some(pivot) if { pivot.pe } == me => window.start.midpoint(window.end),
                Some(Pivot { value, pe, .. }) => {
                    window.start
                        + values[window.clone()].partition_point(|own| compare(own, &value).then(me.cmp(&pe)).is_lt())
                }
            };
            let cuts: Vec<_> = windows.iter().zip(&pivots).map(cut).collect();
            let mut ranks = cuts.clone();
            self.all_reduce_slice(call, None, &mut ranks, &Sum).await?;
            for (border, (window, pivot)) in windows.iter_mut().zip(pivots).enumerate() {
                let is_mine = pivot.get().is_some_and(|Pivot { pe, .. }| pe == me);
                match ranks[border].cmp(&share(len, border, pes).end) {
                    Ordering::Less => window.start = cuts[border] + usize::from(is_mine),
                    Ordering::Equal => *window = cuts[border]..cuts[border],
                    Ordering::Greater => window.end = cuts[border],
                }
            }
        }
    }

    async fn sort<T: Element>(&mut self, view: &View<T>, compare: impl Fn(&T, &T) -> Ordering) -> Result<()> {
        let call = view.call("sort");
        let _lock = self.enter(call, view, Access::Write).await?;
        let (_, mut values) = self.read_share(view).await?;
        values.sort_by(&compare);
        let cuts = self.find_cuts(call, &values, view.len, &compare).await?;
        // If `compare` is no total order, cuts may cross and blocks be uneven, but no element is lost.
        let (me, mut start) = (self.team.my_pe(), 0);
        let take = |end: usize| {
            let block = &values[start..start.max(end)];
            start += block.len();
            block
        };
        let mut blocks: Vec<_> = cuts.into_iter().chain([values.len()]).map(take).collect();
        let kept = std::mem::take(&mut blocks[me]);
        let received = self.all_to_all_slices(&blocks).await?;
        let mut runs: Vec<_> = received.iter().map(Vec::as_slice).collect();
        runs[me] = kept;
        let mut at = self.exclusive_scan(runs.iter().map(|run| run.len()).sum::<usize>(), Sum).await?.unwrap_or(0);
        // The last merge goes to the array through a buffer that stays in the cache.
        let halves = <[_; 2]>::from(runs.split_at(runs.len() / 2)).map(|runs| merge_runs(runs, &compare));
        let ([mut left, mut right], mut piece) = ([&*halves[0], &*halves[1]], Vec::new());
        while !(left.is_empty() && right.is_empty()) {
            piece.resize((left.len() + right.len()).min(PIECE.div_ceil(size_of::<T>())), T::zeroed());
            merge_into(&mut left, &mut right, &mut piece, &compare);
            view.write(at, &piece).await?;
            at += piece.len();
        }
        self.agree(call).await
    }
}

/// Sorting is collective and stable. Each PE moves, and needs room for, a few times its share of the elements.
impl<T: Element, M: Writable> Array<T, M> {
    /// Puts the elements in ascending order.
    #[track_caller]
    pub fn sort(&self) -> Result<()>
    where
        T: Ord,
    {
        self.sort_by(T::cmp)
    }

    /// Starts a [`sort`](Self::sort).
    #[track_caller]
    pub fn sort_async(&self) -> Pending<()>
    where
        T: Ord,
    {
        self.sort_by_async(T::cmp)
    }

    /// Puts the elements in the order of `compare`, which must be total, and the same on every PE.
    #[track_caller]
    pub fn sort_by(&self, compare: impl Fn(&T, &T) -> Ordering) -> Result<()> {
        self.view.run("sort", async |coll| coll.sort(&self.view, compare).await)
    }

    /// Starts a [`sort_by`](Self::sort_by).
    #[track_caller]
    pub fn sort_by_async(&self, compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static) -> Pending<()> {
        let array = self.unmarked();
        spawn_collective!(self.team(), |coll| coll.sort(&array.into_view(), compare))
    }
}
