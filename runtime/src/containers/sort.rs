//! Sorting serde values, by sampling their keys for splitters.

use std::cmp::{Ordering, Reverse};
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::BuildHasher;
use std::iter::Peekable;

use serde::{Deserialize, Serialize};

use crate::lifetimes::Exports;
use crate::team::Call;
use crate::{Am, Darc, Mutex, Result, Sum, Team, Wire, World, pages};

/// About how many samples stand for each PE's share.
const SAMPLES: usize = 128;

/// One PE gathers the samples. With long keys it takes fewer: this many bytes of them, or a quarter of a share if that is more,
/// but at least so many for each PE.
const SAMPLE_BYTES: usize = 32 << 20;
const FEWEST_SAMPLES: usize = 8;

/// A message ends before the value that would take it past this many bytes.
const BYTES: usize = 256 << 10;

/// So few values are not worth sharing out before they are sorted.
const FEW: usize = 4096;

/// Runs of values, each with its sender and its place among that one's values.
type Runs<T> = Vec<([usize; 2], Vec<T>)>;
type Inbox<T> = Darc<Mutex<Runs<T>>>;

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Wire")]
struct Deliver<T>(Inbox<T>, [usize; 2], Vec<T>);

impl<T: Wire> Am for Deliver<T> {
    type Output = ();

    async fn run(self, _: &World) {
        self.0.lock().push((self.1, self.2));
    }
}

/// An order of values, and the keys that stand for them in a sample.
trait Order<T> {
    type Key: Wire;
    const CALL: &'static str;

    fn key(&self, value: &T) -> Self::Key;
    fn compare(&self, left: &Self::Key, right: &Self::Key) -> Ordering;
    /// It is stable.
    fn sort(&self, values: &mut [T]);

    /// Joins sorted runs.
    fn merge(&self, runs: Runs<T>) -> Vec<T> {
        sorted(self, runs)
    }
}

/// The standard sort finds the runs, and only merges.
fn sorted<T>(order: &(impl Order<T> + ?Sized), runs: Runs<T>) -> Vec<T> {
    let mut all = concat(runs);
    order.sort(&mut all);
    all
}

struct ByKey<F>(F);

/// A key that owns memory is made only once for each value, in a sort and again in a merge.
impl<T, K: Wire + Ord, F: Fn(&T) -> K> Order<T> for ByKey<F> {
    type Key = K;
    const CALL: &'static str = "sort_by_key";

    fn key(&self, value: &T) -> K {
        self.0(value)
    }

    fn compare(&self, left: &K, right: &K) -> Ordering {
        left.cmp(right)
    }

    fn sort(&self, values: &mut [T]) {
        if const { std::mem::needs_drop::<K>() } {
            values.sort_by_cached_key(&self.0)
        } else {
            values.sort_by_key(&self.0)
        }
    }

    fn merge(&self, runs: Runs<T>) -> Vec<T> {
        if const { std::mem::needs_drop::<K>() } { merge(runs, &self.0) } else { sorted(self, runs) }
    }
}

struct By<F>(F);

impl<T: Wire + Clone, F: Fn(&T, &T) -> Ordering> Order<T> for By<F> {
    type Key = T;
    const CALL: &'static str = "sort_by";

    fn key(&self, value: &T) -> T {
        value.clone()
    }

    fn compare(&self, left: &T, right: &T) -> Ordering {
        self.0(left, right)
    }

    fn sort(&self, values: &mut [T]) {
        values.sort_by(&self.0);
    }
}

fn room_for<T>(runs: &Runs<T>) -> Vec<T> {
    pages::with_capacity(runs.iter().map(|run| run.1.len()).sum())
}

fn concat<T>(runs: Runs<T>) -> Vec<T> {
    let mut all = room_for(&runs);
    runs.into_iter().for_each(|(_, run)| all.extend(run));
    all
}

/// Joins the senders' sorted values, which are in the order of their places. It makes each key once, and holds one for each sender.
fn merge<T, K: Ord>(runs: Runs<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut merged = room_for(&runs);
    let mut by_sender = BTreeMap::<_, Vec<_>>::new();
    runs.into_iter().for_each(|([sender, _], run)| by_sender.entry(sender).or_default().push(run));
    let mut senders = Vec::from_iter(by_sender.into_values().map(|runs| runs.into_iter().flatten().peekable()));
    let first = |(at, values): (usize, &mut Peekable<_>)| Some(Reverse((key(values.peek()?), at)));
    let mut heads = BinaryHeap::from_iter(senders.iter_mut().enumerate().filter_map(first));
    while let Some(mut least) = heads.peek_mut() {
        let values = &mut senders[least.0.1];
        merged.extend(values.next());
        match values.peek() {
            Some(next) => least.0.0 = key(next),
            None => drop(PeekMut::pop(least)),
        }
    }
    merged
}

impl Team {
    /// Sorts the `values` of all PEs by their keys, and gives each PE its run of the result: PE 0 the least. The runs are
    /// about equally long, however many keys are equal. Equal keys keep their order, by PE and then by position. Collective.
    ///
    /// It may call `key` many times for a value, unless the key owns memory.
    ///
    /// ```
    /// # lamellae::run(|world| {
    /// let words = vec!["three".to_owned(), "a".to_owned(), "to".to_owned()];
    /// let sorted = world.all_gather_value(world.sort_by_key(words, |word| word.len())?)?.concat();
    /// assert!(sorted.is_sorted_by_key(|word| word.len()) && sorted.len() == 3 * world.num_pes());
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn sort_by_key<T: Wire, K: Wire + Ord>(&self, values: Vec<T>, key: impl Fn(&T) -> K) -> Result<Vec<T>> {
        self.sample_sort(values, ByKey(key))
    }

    /// [`sort_by_key`](Self::sort_by_key) in the order of `compare`, which must be total, and the same on every PE. It suits
    /// floating-point numbers, and keys that would have to be cloned. Collective.
    ///
    /// ```
    /// # lamellae::run(|world| {
    /// let scores = vec![("ox".to_owned(), 0.5), ("elk".to_owned(), -1.0f64)];
    /// let sorted = world.all_gather_value(world.sort_by(scores, |a, b| a.1.total_cmp(&b.1))?)?.concat();
    /// assert_eq!(sorted[0].0, "elk");
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn sort_by<T: Wire + Clone>(&self, values: Vec<T>, compare: impl Fn(&T, &T) -> Ordering) -> Result<Vec<T>> {
        self.sample_sort(values, By(compare))
    }

    #[track_caller]
    fn sample_sort<T: Wire, O: Order<T>>(&self, mut values: Vec<T>, order: O) -> Result<Vec<T>> {
        self.meet(Call::new(O::CALL).of::<T>())?;
        let (me, pes) = (self.my_pe(), self.num_pes());
        let (mut before, step) =
            (self.exclusive_scan(values.len(), Sum)?.unwrap_or(0), values.len().div_ceil(16).max(1));
        let weigh = |some: &[T]| some.len() * Exports::measure(&self.rt.lifetimes, &order.key(&some[0]));
        let mine = (values.len(), values.chunks(step).map(weigh).sum::<usize>(), values.len());
        let (all, key_bytes, most) = self.all_reduce(mine, |a: (usize, usize, usize), b: (usize, usize, usize)| {
            (a.0 + b.0, a.1 + b.1, a.2.max(b.2))
        })?;
        // A PE that has much more than its share would sort while the others wait.
        let share = all.div_ceil(pes);
        if most > FEW.max(share + share * 3 / 4) {
            let cuts = Vec::from_iter((1..=pes).map(|pe| (pe * share).saturating_sub(before).min(values.len())));
            (values, before) = (concat(self.deal(O::CALL, values, &cuts)?), me * share);
        }
        order.sort(&mut values);
        let affordable = (SAMPLE_BYTES / (key_bytes / all.max(1)).max(1)).max(share / 4);
        let stride = all.div_ceil(affordable.clamp(FEWEST_SAMPLES * pes, SAMPLES * pes)).max(1);
        let cuts = self.sample_cuts(&values, before, stride, &order)?;
        Ok(order.merge(self.deal(O::CALL, values, &cuts)?))
    }

    /// Where each PE's part of this one's sorted `values` ends. The PEs below have `before` values, and one in `stride` is sampled.
    #[track_caller]
    fn sample_cuts<T, O: Order<T>>(&self, values: &[T], before: usize, stride: usize, order: &O) -> Result<Vec<usize>> {
        let (me, pes) = (self.my_pe(), self.num_pes());
        // A value's number among those of all PEs tells it from others with its key.
        let ranked = |at: usize| (order.key(&values[at]), before + at);
        let compare = |a: &(O::Key, usize), b: &(O::Key, usize)| order.compare(&a.0, &b.0).then(a.1.cmp(&b.1));
        let start = |at: usize| at + foldhash::quality::FixedState::default().hash_one((me, at)) as usize % stride;
        let samples =
            Vec::from_iter((0..values.len()).step_by(stride).map(start).filter(|&at| at < values.len()).map(ranked));
        let choose = |samples: Vec<Vec<(O::Key, usize)>>| {
            let mut samples = Vec::from_iter(samples.into_iter().flatten());
            samples.sort_by(compare);
            let (len, mut samples) = (samples.len(), samples.into_iter().enumerate());
            Vec::from_iter((1..pes).map(|pe| samples.find(|&(at, _)| at >= len * pe / pes).map(|(_, sample)| sample)))
        };
        let splitters = self.settle(Call::new(O::CALL), O::CALL, self.gather_value(0, samples))?.map(choose);
        let cut = |splitter: &Option<(O::Key, usize)>| {
            let (mut low, mut high) = (0, values.len());
            while low < high {
                let middle = low.midpoint(high);
                if splitter.as_ref().is_none_or(|splitter| compare(&ranked(middle), splitter).is_lt()) {
                    low = middle + 1
                } else {
                    high = middle
                }
            }
            low
        };
        Ok(Vec::from_iter(self.broadcast_value(0, splitters)?.iter().map(cut).chain([values.len()])))
    }

    /// Gives each PE the `values` before its place in `cuts`, after those of the PEs before it.
    #[track_caller]
    fn deal<T: Wire>(&self, call: &'static str, values: Vec<T>, cuts: &[usize]) -> Result<Runs<T>> {
        let (inbox, group) = (self.darc(Mutex::new(Vec::new()))?, self.task_group());
        let (mut values, mut first, mut sent) = (values.into_iter(), 0, Ok(()));
        for (pe, &end) in cuts.iter().enumerate() {
            while first < end && sent.is_ok() {
                let mut bytes = 0;
                let fits = |value: &&T| {
                    bytes += Exports::measure(&self.rt.lifetimes, *value).max(1);
                    bytes <= BYTES
                };
                let len = values.as_slice()[..end - first].iter().take_while(fits).count().max(1);
                sent =
                    group.send(pe, Deliver(inbox.clone(), [self.my_pe(), first], values.by_ref().take(len).collect()));
                first += len;
            }
        }
        drop(values);
        self.settle(Call::new(call), call, sent.and(group.wait()))?;
        let mut runs = std::mem::take(&mut *inbox.lock());
        runs.sort_by_key(|(place, _)| *place);
        Ok(runs)
    }
}
