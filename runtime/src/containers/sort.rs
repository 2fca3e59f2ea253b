//! Sorting serde values, by sampling their keys for splitters.

use std::cmp::Ordering;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};

use crate::lifetimes::Exports;
use crate::team::Call;
use crate::{Am, Darc, Mutex, Result, Sum, Team, Wire, World, pages};

/// The least and most samples that stand for each PE's share, which then varies by about 9% and 1.5%.
const SAMPLES: [usize; 2] = [128, 4096];

/// So many samples in all cost little, and so do a sixteenth as many as a share has values.
const CHEAP_SAMPLES: usize = 8192;

/// One PE gathers the samples. With long keys it takes fewer: this many bytes of them, or a quarter of a share if that is more,
/// but at least so many for each PE.
const SAMPLE_BYTES: usize = 32 << 20;
const FEWEST_SAMPLES: usize = 8;

/// A message ends before the value that would take it past this many bytes.
const BYTES: usize = 256 << 10;

/// A value's key, and its number among the values of all PEs, which tells it from others with that key.
type Ranked<K> = (K, usize);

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
    /// How many of the `splitters` come no later than the value with this `number`.
    fn rank(&self, splitters: &[Ranked<Self::Key>], value: &T, number: usize) -> usize;
    /// It is stable.
    fn sort(&self, values: &mut [T]);
}

struct ByKey<F>(F);

/// A key that owns memory is made twice for each value: to find its PE, and to sort it there.
impl<T, K: Wire + Ord, F: Fn(&T) -> K> Order<T> for ByKey<F> {
    type Key = K;
    const CALL: &'static str = "sort_by_key";

    fn key(&self, value: &T) -> K {
        self.0(value)
    }

    fn compare(&self, left: &K, right: &K) -> Ordering {
        left.cmp(right)
    }

    #[inline]
    fn rank(&self, splitters: &[Ranked<K>], value: &T, number: usize) -> usize {
        let key = self.0(value);
        splitters.partition_point(|splitter| splitter.0.cmp(&key).then(splitter.1.cmp(&number)).is_le())
    }

    fn sort(&self, values: &mut [T]) {
        if const { std::mem::needs_drop::<K>() } {
            values.sort_by_cached_key(&self.0)
        } else {
            values.sort_by_key(&self.0)
        }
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

    #[inline]
    fn rank(&self, splitters: &[Ranked<T>], value: &T, number: usize) -> usize {
        splitters.partition_point(|splitter| self.0(&splitter.0, value).then(splitter.1.cmp(&number)).is_le())
    }

    fn sort(&self, values: &mut [T]) {
        values.sort_by(&self.0);
    }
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

    /// Values leave before they are sorted, so that what they own is read and freed in the order that it lies in memory.
    #[track_caller]
    fn sample_sort<T: Wire, O: Order<T>>(&self, values: Vec<T>, order: O) -> Result<Vec<T>> {
        self.meet(Call::new(O::CALL).of::<T>())?;
        let before = self.exclusive_scan(values.len(), Sum)?.unwrap_or(0);
        let splitters = self.splitters(&values, before, &order)?;
        let owner = |at: usize, value: &T| order.rank(&splitters, value, before + at);
        let runs = self.deal(O::CALL, values, owner)?;
        let mut mine = pages::with_capacity(runs.iter().map(|run| run.1.len()).sum());
        runs.into_iter().for_each(|(_, run)| mine.extend(run));
        order.sort(&mut mine);
        Ok(mine)
    }

    /// Where the run of each PE but the first starts. The PEs below this one have `before` values.
    #[track_caller]
    fn splitters<T, O: Order<T>>(&self, values: &[T], before: usize, order: &O) -> Result<Vec<Ranked<O::Key>>> {
        let (me, pes) = (self.my_pe(), self.num_pes());
        let weigh = |some: &[T]| some.len() * Exports::measure(&self.rt.lifetimes, &order.key(&some[0]));
        let key_bytes = values.chunks(values.len().div_ceil(16).max(1)).map(weigh).sum();
        let [all, key_bytes] = self.all_reduce([values.len(), key_bytes], Sum)?;
        let affordable = (SAMPLE_BYTES / (key_bytes / all.max(1)).max(1)).max(all / pes / 4);
        let wanted = CHEAP_SAMPLES.min(all / 8).max(all / pes / 16).clamp(SAMPLES[0] * pes, SAMPLES[1] * pes);
        let stride = all.div_ceil(affordable.clamp(FEWEST_SAMPLES * pes, wanted)).max(1);
        let pick = |at: usize| at + foldhash::quality::FixedState::default().hash_one((me, at)) as usize % stride;
        let picked = (0..values.len()).step_by(stride).map(pick).filter(|&at| at < values.len() && pes > 1);
        let samples = Vec::from_iter(picked.map(|at| (order.key(&values[at]), before + at)));
        let choose = |samples: Vec<Vec<Ranked<O::Key>>>| {
            // They come in the order of their numbers.
            let mut samples = Vec::from_iter(samples.into_iter().flatten());
            samples.sort_by(|a, b| order.compare(&a.0, &b.0));
            let (len, mut samples) = (samples.len(), samples.into_iter().enumerate());
            Vec::from_iter((1..pes).map_while(|pe| Some(samples.find(|&(at, _)| at >= len * pe / pes)?.1)))
        };
        let splitters = self.settle(Call::new(O::CALL), O::CALL, self.gather_value(0, samples))?.map(choose);
        self.broadcast_value(0, splitters)
    }

    /// Sends each value to the `owner` of it and its position, and returns what has come here, in order.
    #[track_caller]
    fn deal<T: Wire>(&self, call: &'static str, values: Vec<T>, owner: impl Fn(usize, &T) -> usize) -> Result<Runs<T>> {
        let (inbox, group) = (self.darc(Mutex::new(Vec::new()))?, self.task_group());
        let (mut buckets, mut count) = (Vec::from_iter((0..self.num_pes()).map(|_| (Vec::new(), 0))), 0);
        let mut send = |pe: usize, run: Vec<T>| {
            count += 1;
            if run.is_empty() { Ok(()) } else { group.send(pe, Deliver(inbox.clone(), [self.my_pe(), count], run)) }
        };
        let sent = values.into_iter().enumerate().try_for_each(|(at, value)| {
            let (pe, bytes) = (owner(at, &value), Exports::weigh(&self.rt.lifetimes, &value).max(1));
            let bucket = &mut buckets[pe];
            if bucket.1 + bytes > BYTES {
                let empty = (Vec::with_capacity(bucket.0.len()), 0);
                send(pe, std::mem::replace(bucket, empty).0)?;
            }
            bucket.0.push(value);
            bucket.1 += bytes;
            Ok(())
        });
        let sent = sent.and_then(|()| buckets.into_iter().enumerate().try_for_each(|(pe, (run, _))| send(pe, run)));
        self.settle(Call::new(call), call, sent.and(group.wait()))?;
        let mut runs = std::mem::take(&mut *inbox.lock());
        runs.sort_by_key(|(place, _)| *place);
        Ok(runs)
    }
}
