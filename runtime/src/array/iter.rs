//! Iterating over an array on all of its PEs at once.
//!
//! A pipeline is a function from a range of this PE's positions to the items that they give. It works on a thousand
//! positions or more at a time, so a stage costs one indirect call for all of them, and no lock is held while the program's code runs.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::collective::share;
use super::indices::Indices;
use super::items::{Ahead, BATCH, Item, Items};
use super::layout::Spread;
use super::{Array, Mode};
use crate::base::{CallSite, WaitPolicy};
use crate::pages::CACHED;
use crate::region::Access;
use crate::team::{Call, Private, pairwise};
use crate::{Element, Error, Op, Result, Sum, Team};

type Pipeline<'a, I> = Box<dyn Fn(Range<usize>, Wanted) -> Result<Items<I>> + Sync + 'a>;

/// What is asked of a pipeline's last stage.
#[derive(Clone, Copy)]
enum Wanted {
    Items,
    /// Any indices, as many as there are items. The values may be missing.
    Count,
}

/// Lends the elements at some positions in place, if that needs no waiting. Only an `Element` is lent.
type Lender<'a, I> = Box<dyn Fn(Range<usize>, &mut dyn FnMut(Indices, &[I])) + Sync + 'a>;

/// An iteration in which each PE takes its own share of an array. See [`Array::iter`].
///
/// The calls that consume it are collective, and every PE must have built it the same way. Each PE uses one thread, and
/// one more for each [worker](crate::Builder::workers). The closures may use any array, this one included, but no
/// collective. If a call fails on one PE, it fails on all.
///
/// ```
/// # use lamellae::array::Layout;
/// # lamellae::run(|world| {
/// let numbers = world.array::<usize>(10, Layout::Cyclic)?;
/// numbers.for_each_mut(|index, number| *number = index)?;
/// let squares = numbers.iter().filter(|number| number % 3 == 0).map(|number| number * number).collect(Layout::Block)?;
/// assert_eq!(squares.to_vec()?, [0, 9, 36, 81]);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[must_use = "iterators are lazy"]
pub struct Iter<'a, I> {
    pub(super) team: &'a Team,
    pub(super) call: Call,
    /// How many indices there are in all, how many positions on this PE, and how many of those make a batch.
    pub(super) len: usize,
    positions: usize,
    batch: usize,
    /// The layout that it walks, if any, and the size of an element.
    pub(super) source: Option<(Spread, usize)>,
    /// Whether some indices may give no item.
    pub(super) is_filtered: bool,
    /// Fails if the calling thread may not use one of the arrays, or they do not fit together.
    check: Box<dyn Fn() -> Result<()> + Sync + 'a>,
    pipeline: Pipeline<'a, I>,
    /// It is there until the first stage, which it can save a copy.
    lender: Option<Lender<'a, I>>,
}

impl<T: Element, M: Mode> Array<T, M> {
    /// Iterates over copies of the elements, each on the PE that has it.
    #[doc(alias = "dist_iter")]
    #[track_caller]
    pub fn iter(&self) -> Iter<'_, T> {
        let (view, part) = (&self.view, self.view.part(self.team().my_pe()));
        let first = part.start;
        let offsets = move |positions: Range<usize>| first + positions.start..first + positions.end;
        // Narrow elements go in longer batches, as far as that leaves enough for the workers.
        let batch = (BATCH * (16 / size_of::<T>().max(1)).min(4)).min(part.len() / 64).max(BATCH);
        let mut iter = self.source("iter", view.len, part.len(), batch, move |positions| {
            // A stage may have taken a guard since the last batch. Whether that is refused must not depend on who else waits.
            view.check_may_wait("iter")?;
            let offsets = offsets(positions);
            let copy = |own: &[T]| (own.to_vec(), Ahead::default().and_after(own));
            let in_turn = async {
                let _lock = view.lock(Access::Read).await?;
                view.with_own(offsets.clone(), copy).await
            };
            let (values, ahead) =
                view.try_with_own(offsets.clone(), copy).map_or_else(|| view.wait("iter", in_turn), Ok)?;
            Ok(Items { indices: Indices::Own(view.place(), offsets), values, ahead })
        });
        iter.source = Some((view.shard.spread, size_of::<T>()));
        iter.lender = Some(Box::new(move |positions, visit| {
            let offsets = offsets(positions);
            view.try_with_own(offsets.clone(), |own| visit(Indices::Own(view.place(), offsets), own));
        }));
        iter
    }

    /// Iterates over runs of `size` consecutive elements, whatever PEs have them; the last may be shorter. Each PE gets
    /// one block of the runs, whose indices are their numbers.
    #[track_caller]
    pub fn chunks(&self, size: usize) -> Iter<'_, Vec<T>> {
        let (view, team, step) = (&self.view, self.team(), size.max(1));
        let count = view.len.div_ceil(step);
        let mine = share(count, team.my_pe(), team.num_pes());
        // A batch may take a round trip over a network, as in `prepare_to_reach`.
        let is_far = !view.shard.spread.is_in_order() && !team.rt.all_mapped();
        let elements = if is_far { (CACHED / size_of::<T>().max(1)).min(view.len / team.num_pes() / 64) } else { 0 };
        let mut chunks =
            self.source("chunks", count, mine.len(), elements.max(BATCH).div_ceil(step), move |positions| {
                let numbers = mine.start + positions.start..mine.start + positions.end;
                let (start, end) = (numbers.start * step, numbers.end.saturating_mul(step).min(view.len));
                let all = view.wait("chunks", view.get(start, end - start))?;
                Ok(Items::new(Indices::Run(numbers), all.chunks(step).map(<[T]>::to_vec).collect()))
            });
        if size == 0 {
            chunks.check = Box::new(|| Err(Error::InvalidArgument("a chunk must hold an element".into())));
        }
        chunks.call =
            chunks.call.with(&["array number", "length", "size"], [view.shard.number(), view.len as i64, size as i64]);
        chunks
    }

    fn source<'a, I>(
        &'a self,
        name: &'static str,
        len: usize,
        positions: usize,
        batch: usize,
        pipeline: impl Fn(Range<usize>) -> Result<Items<I>> + Sync + 'a,
    ) -> Iter<'a, I> {
        let (call, check) = (self.view.call(name), Box::new(move || self.view.check_may_wait(name)));
        Iter {
            team: self.team(),
            call,
            len,
            positions,
            batch,
            source: None,
            is_filtered: false,
            check,
            pipeline: Box::new(move |positions, _| pipeline(positions)),
            lender: None,
        }
    }
}

/// Stages.
impl<'a, I: 'a> Iter<'a, I> {
    fn then<J>(self, stage: impl Fn(Items<I>, Wanted) -> Result<Items<J>> + Sync + 'a) -> Iter<'a, J> {
        let Self { team, call, len, positions, batch, source, is_filtered, check, pipeline, .. } = self;
        let pipeline = Box::new(move |positions, wanted| stage(pipeline(positions, Wanted::Items)?, wanted));
        Iter { team, call, len, positions, batch, source, is_filtered, check, pipeline, lender: None }
    }

    /// Makes the batches longer, if each may take a round trip over a network to reach `other`.
    pub(super) fn prepare_to_reach<U: Element, N: Mode>(&mut self, other: &Array<U, N>) {
        if let Some((_, size)) = self.source.filter(|(spread, _)| *spread != other.view.shard.spread)
            && !self.team.rt.all_mapped()
        {
            // Enough batches are left for the workers. Their number must not decide, since it would change sums.
            let longer = (CACHED / size.max(size_of::<(I, U)>()).max(8)).min(self.positions / 64);
            self.batch = self.batch.max(longer);
        }
    }

    /// Replaces each item with what `change` makes of it.
    pub fn map<J>(self, change: impl Fn(I) -> J + Sync + 'a) -> Iter<'a, J> {
        self.then(move |items, _| Ok(items.map(&change)))
    }

    /// Keeps the items for which `keep` holds.
    pub fn filter(self, keep: impl Fn(&I) -> bool + Sync + 'a) -> Self {
        Self { is_filtered: true, ..self }.then(move |items, wanted| {
            Ok(match wanted {
                Wanted::Items => items.filter(&keep),
                Wanted::Count => Items::new(Indices::Run(0..items.count(&keep)), Vec::new()),
            })
        })
    }

    /// Pairs each item with the index that it came from, which a [`filter`](Self::filter) does not change.
    pub fn enumerate(self) -> Iter<'a, (usize, I)> {
        self.then(|items, _| Ok(items.enumerate()))
    }

    /// Pairs each item with the element of `other` at the index that it came from. `other` must have an element for every
    /// index. It may have any layout, and with the same one nothing travels.
    #[track_caller]
    pub fn zip<U: Element, N: Mode>(mut self, other: &'a Array<U, N>) -> Iter<'a, (I, U)> {
        let fits = if other.len() < self.len {
            Err(CallSite::new("zip").blame(other.view.outside(0, self.len)))
        } else {
            Ok(())
        };
        self.call = other.view.beside(self.call, self.team);
        let earlier = self.check;
        self.check = Box::new(move || earlier().and(fits.clone()).and_then(|()| other.view.check_may_wait("zip")));
        self.prepare_to_reach(other);
        let lender = self.lender.take();
        let mut zipped = self.then(|Items { indices, mut values, ahead }, _| {
            let mut pair = |others: &[U]| {
                let mut pairs = Vec::with_capacity(others.len());
                pairs.extend(std::mem::take(&mut values).into_iter().zip(others.iter().copied()));
                pairs
            };
            let beside = indices
                .offsets_in(&other.view)
                .and_then(|offsets| other.view.try_with_own(offsets, |others| (pair(others), ahead.and_after(others))));
            let (values, ahead) =
                beside.map_or_else(|| indices.load("zip", other).map(|others| (pair(&others), ahead)), Ok)?;
            Ok(Items { indices, values, ahead })
        });
        let Some(lend) = lender else { return zipped };
        let otherwise = zipped.pipeline;
        zipped.pipeline = Box::new(move |positions, wanted| {
            let mut items = None;
            lend(positions.clone(), &mut |indices, own| {
                // SAFETY: only an `Element` is lent, and one is `Copy`.
                let copy = |own: &I| unsafe { std::ptr::read(own) };
                let pairs = |others: &[U]| {
                    let values = own.iter().map(copy).zip(others.iter().copied()).collect();
                    (values, Ahead::default().and_after(own).and_after(others))
                };
                let found = indices.offsets_in(&other.view).and_then(|offsets| other.view.try_with_own(offsets, pairs));
                items = found.map(|(values, ahead)| Items { indices, values, ahead });
            });
            items.map_or_else(|| otherwise(positions, wanted), Ok)
        });
        zipped
    }
}

/// Consuming. Each of these is collective.
impl<I> Iter<'_, I> {
    /// Passes each batch to `take` with its thread's state, and fails on every PE if that does on any.
    #[track_caller]
    pub(super) fn drain<S: Default + Send>(
        &self,
        take: impl Fn(&mut S, Items<I>) -> Result<()> + Sync,
    ) -> Result<Vec<S>> {
        self.begin()?;
        self.finish(take)
    }

    /// Meets the other PEs, and fails on all unless all can make the same iteration.
    #[track_caller]
    pub(super) fn begin(&self) -> Result<()> {
        self.team.settle(self.call, "the iteration", (self.check)())
    }

    /// The rest of a [`drain`](Self::drain).
    #[track_caller]
    pub(super) fn finish<S: Default + Send>(
        &self,
        take: impl Fn(&mut S, Items<I>) -> Result<()> + Sync,
    ) -> Result<Vec<S>> {
        self.team.settle(self.call.midway(), "the iteration", self.drain_own(Wanted::Items, take))
    }

    /// This PE's part of that. The PEs must meet before it and after it.
    fn drain_own<S: Default + Send>(
        &self,
        wanted: Wanted,
        take: impl Fn(&mut S, Items<I>) -> Result<()> + Sync,
    ) -> Result<Vec<S>> {
        let (next, states) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
        let work = || {
            let mut state = S::default();
            let starts = std::iter::repeat_with(|| next.fetch_add(self.batch, Relaxed));
            for start in starts.take_while(|&start| start < self.positions) {
                take(&mut state, self.batch_at(start, wanted)?)?;
            }
            states.lock().push(state);
            Ok(())
        };
        run_on_threads(self.team, self.positions / self.batch, &work).map(|()| states.into_inner())
    }

    /// Runs the stages on the batch that begins at position `start`.
    fn batch_at(&self, start: usize, wanted: Wanted) -> Result<Items<I>> {
        (self.pipeline)(start..self.positions.min(start + self.batch), wanted)
    }

    /// Calls `visit` on every item, in no particular order, and returns when every PE has done so.
    #[track_caller]
    pub fn for_each(self, visit: impl Fn(I) + Sync) -> Result<()> {
        let take = |(): &mut (), items: Items<I>| {
            items.values.into_iter().for_each(&visit);
            Ok(())
        };
        self.drain(take).map(drop)
    }

    /// Like [`for_each`](Self::for_each), with a `visit` that can await and fail. Each thread has up to 1,024 calls under
    /// way at once, so their messages are packed together.
    #[doc(alias = "for_each_async")]
    #[track_caller]
    pub fn for_each_concurrent(self, visit: impl AsyncFn(I) -> Result<()> + Sync) -> Result<()> {
        let run_together = |items: &mut dyn Iterator<Item = I>| {
            let mut futures: Vec<Pin<Box<_>>> = items.map(|item| Box::pin(visit(item))).collect();
            let mut outcome = Ok(());
            self.team.world().block_on(poll_fn(|cx| {
                futures.retain_mut(|future| {
                    future.as_mut().poll(cx).map(|result| outcome = outcome.clone().and(result)).is_pending()
                });
                if futures.is_empty() { Poll::Ready(()) } else { Poll::Pending }
            }))?;
            outcome
        };
        let take = |(): &mut (), Items { values, .. }: Items<I>| {
            let (rounds, mut items) = (values.len().div_ceil(BATCH), values.into_iter());
            (0..rounds).try_for_each(|_| run_together(&mut items.by_ref().take(BATCH)))
        };
        self.drain(take).map(drop)
    }

    /// Folds this PE's items, in the order of their indices, and returns what **this PE** has made of them. The state may be
    /// anything, such as a table, since only the calling thread is used.
    ///
    /// ```
    /// # use lamellae::array::Layout;
    /// # lamellae::run(|world| {
    /// let ages = world.array::<usize>(25, Layout::Block)?;
    /// ages.for_each_mut(|index, age| *age = index)?;
    /// let mine = ages.iter().fold_local(vec![0u64; 3], |mut decades, age| {
    ///     decades[age / 10] += 1;
    ///     decades
    /// })?;
    /// assert_eq!(world.all_reduce(mine, lamellae::Sum)?, [10, 10, 5]);
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[doc(alias = "fold", alias = "histogram")]
    #[track_caller]
    pub fn fold_local<S>(self, start: S, mut step: impl FnMut(S, I) -> S) -> Result<S> {
        self.begin()?;
        let mine = (0..self.positions)
            .step_by(self.batch)
            .try_fold(start, |state, first| Ok(self.batch_at(first, Wanted::Items)?.fold(state, &mut step)));
        self.team.settle(self.call.midway(), "the iteration", mine)
    }

    /// How many items there are, on all PEs together.
    #[track_caller]
    pub fn count(self) -> Result<usize> {
        self.begin()?;
        let counts = self.drain_own(Wanted::Count, |count: &mut usize, items| {
            *count += items.indices.len();
            Ok(())
        });
        let counts = self.team.settle(self.call.midway(), "the iteration", counts)?;
        self.team.all_reduce(counts.into_iter().sum::<usize>(), Sum)
    }
}

impl<I> Iter<'_, I> {
    /// Combines all the items, and gives every PE the result; `None` if there are no items. They are combined pairwise, in
    /// an order that does not depend on the threads, so floating-point sums are accurate and repeat exactly.
    #[track_caller]
    pub fn reduce<O: Op<I>, Kind>(self, op: O) -> Result<Option<I>>
    where
        I: Item<Kind>,
    {
        self.begin()?;
        let totals = self.drain_own(Wanted::Items, |totals: &mut Vec<_>, Items { indices, values, mut ahead }| {
            totals.extend(pairwise::fold_with(&values, &op, &mut || ahead.step()).map(|total| (indices.rank(), total)));
            Ok(())
        });
        let mine = totals.map(|totals| {
            let mut totals = totals.concat();
            totals.sort_unstable_by_key(|&(rank, _)| rank);
            pairwise::fold(&Vec::from_iter(totals.into_iter().map(|(_, total)| total)), &op)
        });
        I::reduce_present(mine, op, &self, Private)
    }
}

/// Runs `work` on this thread, and on as many more as pay for so many `batches`.
fn run_on_threads(team: &Team, batches: usize, work: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
    let helpers = if team.rt.wait_policy() == WaitPolicy::Sleep { 0 } else { team.rt.settings.workers };
    std::thread::scope(|scope| {
        // If there are no more threads to be had, the others do the work.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (0..helpers.min(batches)).map_while(start).collect();
        let mine = work();
        helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .fold(mine, Result::and)
    })
}

impl<I> fmt::Debug for Iter<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Iter").field("len", &self.len).finish_non_exhaustive()
    }
}
