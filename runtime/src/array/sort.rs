//! Sorting an array.
//!
//! Each PE sorts one block of the indices, in place if that is its own part. The PEs then find, for every border between
//! blocks, the exact cut in each PE's run, by a binary search with random pivots that takes O(log n) all-reductions of P
//! values. So each element moves straight to the PE that merges its final block, however many are equal.

use std::cmp::Ordering;
use std::ops::Range;
use std::panic::Location;

use bytemuck::{Pod, Zeroable};

use super::collective::{Maybe, Present, share};
use super::shard::View;
use super::{Array, Writable};
use crate::codec::Number;
use crate::region::Access;
use crate::rwlock::{Held, Mark, Scope};
use crate::team::{Call, CollectiveOp, spawn_collective};
use crate::{Element, Min, Pending, Result, Sum};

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

fn in_order<T>(values: &mut [T], compare: &impl Fn(&T, &T) -> Ordering) {
    values.sort_by(compare);
}

/// Equal numbers have no order to keep, and the sort that keeps none is faster and needs no memory.
fn ascending<T: Ord + 'static>(values: &mut [T], _: &impl Fn(&T, &T) -> Ordering) {
    if Number::<T>::new().is_some() { values.sort_unstable() } else { values.sort() }
}

/// Merges `outer` with the sorted run that fills `target` but for as many places at its front. `goes_first` says whether
/// an element of `outer` goes before one of that run. If it `IS_REVERSED`, both slices are taken from their ends.
fn merge_in_place<T: Copy, const IS_REVERSED: bool>(
    target: &mut [T],
    outer: &[T],
    goes_first: impl Fn(&T, &T) -> bool,
) {
    let place = |count: usize, len: usize| if IS_REVERSED { len.wrapping_sub(count + 1) } else { count };
    let (mut taken, mut inner, len) = (0, outer.len(), target.len());
    while let (Some(first), Some(second)) = (outer.get(place(taken, outer.len())), target.get(place(inner, len))) {
        let takes_outer = goes_first(first, second);
        target[place(taken + inner - outer.len(), len)] = *std::hint::select_unpredictable(takes_outer, first, second);
        (taken, inner) = (taken + usize::from(takes_outer), inner + usize::from(!takes_outer));
    }
    let left = outer.len() - taken;
    match IS_REVERSED {
        true => target[..left].copy_from_slice(&outer[..left]),
        false => target[len - left..].copy_from_slice(&outer[taken..]),
    }
}

/// Fills the front of `values` by merging the part of it that is `kept` with the runs that PE `me` has `received`, of these `lens`.
fn merge_all<T: Copy>(
    values: &mut [T],
    kept: Range<usize>,
    (received, lens, me): (&mut [T], &[usize], usize),
    compare: impl Fn(&T, &T) -> Ordering,
) {
    let (len, (below, above)) = (received.len() + kept.len(), received.split_at_mut(lens[..me].iter().sum()));
    for (runs, lens) in [(&mut *below, &lens[..me]), (&mut *above, &lens[me..])] {
        // The standard sort finds the runs, and only merges.
        if !lens.contains(&runs.len()) {
            runs.sort_by(&compare);
        }
    }
    values.copy_within(kept, below.len());
    merge_in_place::<T, true>(&mut values[below.len()..len], above, |theirs, own| compare(theirs, own).is_ge());
    merge_in_place::<T, false>(&mut values[..len], below, |theirs, own| compare(own, theirs).is_ge());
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

    /// This PE's block of the indices, locked, if every PE has its own block and nobody is using that. The lock is held while
    /// the PEs wait for each other, so none may have to wait for its own.
    async fn lock_blocks<'v, T: Element>(
        &mut self,
        call: Call,
        view: &'v View<T>,
    ) -> Result<Option<(Held<'v>, &'v mut [T])>> {
        let (shard, site) = (&*view.shard, self.site.unwrap_or(Location::caller()));
        // The lock covers more than a sub-array, and keeps out no one-sided write.
        let offsets = view.own_share().filter(|_| view.len == shard.len && !view.rules.are_one_sided());
        let permit = if offsets.is_some() { shard.locks.try_hold(site)? } else { None };
        let mut all_have = [u8::from(permit.is_some())];
        self.all_reduce_slice(call, None, &mut all_have, &Min).await?;
        // SAFETY: the lock is held, and the caller uses the elements only while it has the permit.
        Ok(permit
            .filter(|_| all_have == [1])
            .zip(offsets)
            .map(|(permit, offsets)| (permit, unsafe { &mut *shard.own(offsets) })))
    }

    /// `sort_run` sorts one PE's elements as a stable sort by `compare` would.
    async fn sort<T: Element, C: Fn(&T, &T) -> Ordering>(
        &mut self,
        name: &'static str,
        view: &View<T>,
        compare: C,
        sort_run: fn(&mut [T], &C),
    ) -> Result<()> {
        let (call, me) = (view.call(name), self.team.my_pe());
        let _lock = self.enter(call, view, Access::Write).await?;
        let (call, mut copy) = (call.midway(), Vec::new());
        let (permit, values) = match self.lock_blocks(call, view).await? {
            Some((permit, own)) => (Some(permit), own),
            None => {
                copy = self.read_share(view).await?.1;
                (None, &mut copy[..])
            }
        };
        // This makes it an error, and no deadlock, for `compare` to wait for the array.
        let is_in_place = permit.is_some();
        let marked = |body: &mut dyn FnMut()| {
            let _mark = is_in_place.then(|| Mark::new(view.locks(), Scope::Local));
            body();
        };
        marked(&mut || sort_run(values, &compare));
        let compare_marked = |left: &T, right: &T| {
            let mut order = Ordering::Equal;
            marked(&mut || order = compare(left, right));
            order
        };
        let cuts = self.find_cuts(call, values, view.len, &compare_marked).await?;
        // If `compare` is no total order, cuts may cross and blocks be uneven, but no element is lost.
        let mut start = 0;
        let take = |end: usize| {
            let block = start..start.max(end);
            start = block.end;
            block
        };
        let blocks = Vec::from_iter(cuts.into_iter().chain([values.len()]).map(take));
        let mut sent = Vec::from_iter(blocks.iter().map(|block| &values[block.clone()]));
        sent[me] = &[];
        // The local sort has just freed about as many small pages. Under a hypervisor, new huge ones can cost several times as much.
        let (mut received, lens) = self.all_to_all_joined(&sent, bytemuck::zeroed_vec).await?;
        let (kept, len) = (blocks[me].clone(), received.len() + blocks[me].len());
        let at = self.exclusive_scan(len, Sum).await?.unwrap_or(0);
        if is_in_place && (at..at + len) == share(view.len, me, self.team.num_pes()) {
            marked(&mut || merge_all(values, kept.clone(), (&mut received, &lens, me), &compare));
            drop(permit);
        } else {
            if is_in_place {
                copy = values.to_vec();
            }
            drop(permit);
            copy.resize(copy.len().max(len), T::zeroed());
            merge_all(&mut copy, kept, (&mut received, &lens, me), &compare);
            view.write(at, &copy[..len]).await?;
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
        self.view.run("sort", async |coll| coll.sort("sort", &self.view, T::cmp, ascending).await)
    }

    /// Starts a [`sort`](Self::sort).
    #[track_caller]
    pub fn sort_async(&self) -> Pending<()>
    where
        T: Ord,
    {
        let array = self.unmarked();
        spawn_collective!(self.team(), |coll| coll.sort("sort", &array.into_view(), T::cmp, ascending))
    }

    /// Puts the elements in the order of `compare`, which must be total, and the same on every PE. The sort may hold the
    /// array's locks, so `compare` must not use its elements, or wait for anything that does.
    #[track_caller]
    pub fn sort_by(&self, compare: impl Fn(&T, &T) -> Ordering) -> Result<()> {
        self.view.run("sort_by", async |coll| coll.sort("sort_by", &self.view, compare, in_order).await)
    }

    /// Starts a [`sort_by`](Self::sort_by).
    #[track_caller]
    pub fn sort_by_async(&self, compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static) -> Pending<()> {
        let array = self.unmarked();
        spawn_collective!(self.team(), |coll| coll.sort("sort_by", &array.into_view(), compare, in_order))
    }
}
