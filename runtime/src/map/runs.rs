//! Grouping a thread's writes by key, if they cannot be combined.
//!
//! A key's first write goes as any does, and its bytes are kept. Later ones only leave their operands, which are numbers, in a log.
//! From time to time that is sorted by key, and each key's *run* of operands is sent with a copy of those bytes. So the owner still
//! applies every operand, in order, but decodes and looks up a key once for each run.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::MapHasher;
use super::misses::Misses;
use crate::codec::Number;
use crate::messaging::{Drain, Pushed, QUEUED, Rows};
use crate::{Error, Result};

/// Set in the length of a packed write, it means that these are operands, which replace that of the next write.
pub(super) const RUN: u32 = 1 << 31;

/// The most keys that are remembered. Numbers, and other keys of up to 8 bytes, are so cheap to send that runs pay only while their
/// table stays in the nearest caches.
const KEYS: usize = 1 << 15;
const CHEAP_KEYS: usize = 1 << 13;

/// The length of a [`Pause`].
const PAUSE: u8 = 16;

/// The most bytes that a write takes if its key is remembered.
const LONGEST: usize = 128;

/// The log is sorted when it has so many operands for each key, within these bounds on their bytes.
const MEAN_RUN: usize = 16;
const LOG_BYTES: Range<usize> = 64 << 10..2 << 20;

/// The bytes that an operand takes in a run. One that has none takes a zero, so that it can be counted.
pub(super) const fn stride<O>() -> usize {
    if size_of::<O>() == 0 { 1 } else { size_of::<O>() }
}

/// How many more packers of one map are not to group their writes, because an earlier one found too many keys.
#[derive(Default)]
pub(super) struct Pause(AtomicU8);

/// The keys of recent writes, and the operands that are held back for them.
pub(super) struct Runs<K, O> {
    ids: HashMap<K, u16, MapHasher>,
    log: Log<O>,
    /// How many writes have had keys that it did not.
    misses: usize,
    /// Whether all writes pass it by from now on.
    is_over: bool,
}

impl<K: Hash + Eq + 'static, O: 'static> Runs<K, O> {
    pub(super) fn new() -> Self {
        Self { ids: HashMap::default(), log: Log::new(), misses: 0, is_over: false }
    }

    /// About how many writes it holds, or would have to see again to be as it is.
    pub(super) fn len(&self) -> usize {
        (self.ids.len() * MEAN_RUN).min(KEYS)
    }

    /// Whether the next `count` writes are to pass it by. Once some have, all do; and so do a first few that come alone.
    #[inline(always)]
    pub(super) fn skips(&mut self, count: usize, pause: &Pause) -> bool {
        if !self.is_over && self.misses == 0 {
            self.is_over = count < QUEUED || pause.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        }
        self.is_over
    }

    /// Adds each of `writes` to its key's run. `push` gets those that have none yet.
    #[inline(always)]
    pub(super) fn add_all(
        &mut self,
        rows: &mut Rows,
        writes: Drain<'_, (K, O)>,
        (number, pause): (&Number<O>, &Pause),
        push: impl Fn(&mut Rows, &(K, O)) -> Option<Pushed>,
    ) {
        let (mut ids, mut misses, all) = ([0; QUEUED], Misses::default(), writes.as_slice());
        for (at, (id, (key, _))) in ids.iter_mut().zip(all).enumerate() {
            match self.ids.get(key) {
                Some(found) => *id = *found,
                None => misses.add(at),
            }
        }
        for hits in misses.gaps(all.len()) {
            self.log.ids.extend_from_slice(&ids[hits.clone()]);
            self.log.operands.extend(all[hits].iter().map(|(_, operand)| number.copy(operand)));
        }
        for write in misses.pick(writes) {
            if let Some(&id) = self.ids.get(&write.0) {
                self.log.ids.push(id);
                self.log.operands.push(write.1);
                continue;
            }
            self.misses += 1;
            if let Some(id) = push(rows, &write).and_then(|pushed| self.log.sorted.add_key(rows, pushed)) {
                self.ids.insert(write.0, id);
            }
        }
        // Random draws from `n` keys repeat about `m² / 2n` times before `m` different ones are seen, so the first misses show whether
        // the keys will fit.
        let most =
            if Number::<K>::new().is_some() || self.log.sorted.has_short_keys::<O>() { CHEAP_KEYS } else { KEYS };
        let (misses, hits) = (self.misses, self.log.sorted_ever + self.log.ids.len());
        if misses > most || misses >= 1024 && hits < misses * misses / (2 * most) {
            pause.0.store(PAUSE, Relaxed);
            self.release(rows, number);
        } else {
            self.log.advance(rows, number);
        }
    }

    /// Pushes all its runs, and forgets its keys.
    pub(super) fn release(&mut self, rows: &mut Rows, number: &Number<O>) {
        if self.misses > 0 && !self.is_over {
            let mut log = std::mem::replace(&mut self.log, Log::new());
            log.sorted.push(rows, stride::<O>(), true);
            log.sort(number);
            log.sorted.push(rows, stride::<O>(), true);
            (self.ids, self.is_over) = (HashMap::default(), true);
        }
    }
}

struct Log<O> {
    /// The operands since the last sort, and the id of each one's key.
    operands: Vec<O>,
    ids: Vec<u16>,
    sorted: Sorted,
    /// How many operands it has ever sorted.
    sorted_ever: usize,
}

impl<O: 'static> Log<O> {
    fn new() -> Self {
        Self { operands: Vec::new(), ids: Vec::new(), sorted: Sorted::default(), sorted_ever: 0 }
    }

    /// Sorts the log if it is time to. Each call then fills one row, so that they leave as flow control allows.
    fn advance(&mut self, rows: &mut Rows, number: &Number<O>) {
        let limit = (self.sorted.keys.len() * MEAN_RUN * stride::<O>()).clamp(LOG_BYTES.start, LOG_BYTES.end);
        if self.ids.len() * stride::<O>() >= limit {
            self.sorted.push(rows, stride::<O>(), true);
            self.sort(number);
        }
        self.sorted.push(rows, stride::<O>(), false);
    }

    /// A counting sort, which is stable. Those that were sorted before must have been pushed.
    #[inline(never)]
    fn sort(&mut self, number: &Number<O>) {
        self.sorted.make_room(&self.ids, stride::<O>());
        let (bytes, ends) = (&mut self.sorted.bytes[..], &mut self.sorted.ends[..]);
        let mut claim = |&id: &u16| {
            let end = &mut ends[usize::from(id)];
            std::mem::replace(end, *end + stride::<O>() as u32) as usize
        };
        let mut place = |at: usize, operand| bytes[at..][..size_of::<O>()].copy_from_slice(number.bytes(operand));
        // Loading several ids ahead keeps those loads from waiting for the stores.
        let ((ids, last_ids), (operands, last)) = (self.ids.as_chunks::<8>(), self.operands.as_chunks::<8>());
        for (&ids, operands) in ids.iter().zip(operands) {
            let mut places = [0; 8];
            places.iter_mut().zip(&ids).for_each(|(at, id)| *at = claim(id));
            places.iter().zip(operands).for_each(|(&at, operand)| place(at, operand));
        }
        last_ids.iter().zip(last).for_each(|(id, operand)| place(claim(id), operand));
        self.sorted_ever += self.ids.len();
        self.ids.clear();
        self.operands.clear();
    }
}

/// Runs that are ready to be pushed.
#[derive(Default)]
struct Sorted {
    /// For each id, a write of that key, and where its bytes start in `writes`.
    keys: Vec<(Pushed, usize)>,
    writes: Vec<u8>,
    /// The operands by id, and where each id's end.
    bytes: Vec<u8>,
    ends: Vec<u32>,
    /// The first id and the first byte that have yet to be pushed.
    next: (usize, usize),
}

impl Sorted {
    /// Gives an id to the key of a write that has just been pushed, unless there are too many or it is long.
    fn add_key(&mut self, rows: &Rows, write: Pushed) -> Option<u16> {
        let id = u16::try_from(self.keys.len()).ok().filter(|_| write.len <= LONGEST)?;
        self.keys.push((write, self.writes.len()));
        self.writes.extend_from_slice(rows.last(write));
        Some(id)
    }

    /// A write also has a length, a format and an operand.
    fn has_short_keys<O>(&self) -> bool {
        self.writes.len() <= self.keys.len() * (size_of::<u32>() + 1 + 8 + size_of::<O>())
    }

    /// Sets the end of each id's run to its start.
    fn make_room(&mut self, ids: &[u16], stride: usize) {
        let (mut ends, mut start) = (vec![0; self.keys.len()], 0);
        ids.iter().for_each(|&id| ends[usize::from(id)] += stride as u32);
        ends.iter_mut().for_each(|end| start += std::mem::replace(end, start));
        self.bytes.resize(self.bytes.len().max(start as usize), 0);
        (self.ends, self.next) = (ends, (0, 0));
    }

    /// Pushes `all` that are left, or else stops once a row is full.
    fn push(&mut self, rows: &mut Rows, stride: usize, all: bool) {
        let ((id, start), longest) = (&mut self.next, (rows.batch() / 4).next_multiple_of(stride));
        while let Some(&end) = self.ends.get(*id).filter(|_| all || !rows.has_full()) {
            let ((write, at), len) = (self.keys[*id], longest.min(end as usize - *start));
            if len > 0 {
                let (flagged, run) = ((len as u32 | RUN).to_le_bytes(), &self.bytes[*start..][..len]);
                rows.push_encoded(write.pe, write.check, &[&flagged, run, &self.writes[at..][..write.len]]);
            }
            *start += len;
            *id += usize::from(*start == end as usize);
        }
    }
}

/// The runs of a call that has arrived.
#[derive(Default)]
pub(super) struct Arrived {
    /// The index of each one's write, and its place in `operands`.
    runs: VecDeque<(usize, Range<usize>)>,
    operands: Vec<u8>,
}

impl Arrived {
    /// Refuses anything but a whole number of operands, each of `stride` bytes; and any run if there is no stride. At most `left` more
    /// bytes are to come.
    pub(super) fn push(&mut self, write: usize, operands: &[u8], stride: Option<usize>, left: usize) -> Result<()> {
        if operands.is_empty() || !stride.is_some_and(|stride| operands.len().is_multiple_of(stride)) {
            return Err(Error::Decode("a run of a map's writes has no whole operands".into()));
        }
        self.runs.push_back((write, self.operands.len()..self.operands.len() + operands.len()));
        self.operands.reserve(operands.len() + left);
        self.operands.extend_from_slice(operands);
        Ok(())
    }

    /// The index of the next write that has a run, if any has.
    #[inline(always)]
    pub(super) fn next_write(&self) -> Option<usize> {
        self.runs.front().map(|run| run.0)
    }

    /// Takes that run.
    #[inline(always)]
    pub(super) fn take<O: 'static>(&mut self, number: Number<O>) -> impl Iterator<Item = O> {
        let (_, place) = self.runs.pop_front().unwrap_or_default();
        self.operands[place].chunks_exact(stride::<O>()).map(move |bytes| number.read(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_whole_operands_is_taken() {
        let mut arrived = Arrived::default();
        for (operands, stride) in [(&[][..], Some(2)), (&[1, 0, 2], Some(2)), (&[1, 0], None)] {
            assert!(matches!(arrived.push(0, operands, stride, 0), Err(Error::Decode(_))), "{operands:?}");
        }
        assert_eq!((arrived.next_write(), arrived.push(3, &[1, 0, 2, 0], Some(2), 0)), (None, Ok(())));
        assert_eq!(arrived.next_write(), Some(3));
        assert!(arrived.take(Number::<u16>::new().unwrap()).eq([1, 2]));
    }
}
