//! Sorting a batch of requests by owner.

use bytemuck::bytes_of;

use super::intake::{Intake, Source, Taken};
use super::layout::{Simple, Spread};
use super::plain::{Offsets, Plain};
use super::request::{FEW, access};
use super::shard::View;
use crate::batch::{Sorter, call_size};
use crate::region::Access;
use crate::update::Update;
use crate::{Element, Pending, Result};

/// The most requests that one round holds, unless the PEs are so many that each would get under [`FEW`]. With
/// operands of over 16 bytes it holds fewer.
const ROUND: usize = 1 << 18;

/// Requests are taken this many at a time.
pub(super) const BLOCK: usize = 256;

/// A row of *slots* for each PE, which hold the offsets and operands of its requests.
pub(super) struct Rows<O> {
    offsets: Offsets,
    operands: Vec<O>,
    /// The next free slot of each row.
    ends: Vec<u32>,
    /// A row has 2 to this power slots.
    shift: u32,
    /// The slots of the requests that were taken last.
    slots: [u32; BLOCK],
    /// Often the operands of a round are all the same, and then only this one is kept and sent.
    same: Option<O>,
}

impl<O: Element> Rows<O> {
    fn len(&self, pe: usize) -> usize {
        self.ends[pe] as usize - (pe << self.shift)
    }

    fn longest(&self) -> usize {
        (0..self.ends.len()).map(|pe| self.len(pe)).fold(0, usize::max)
    }

    /// Takes requests until `operands` is full of theirs.
    ///
    /// # Safety
    /// `operands` must be no more than [`BLOCK`], every row must have room for so many, and `view` must be the one that they
    /// are for. Its offsets must fit in 32 bits, and `simple` must be its layout.
    #[inline(always)]
    pub(super) unsafe fn take<T: Element, U: Update<T, Operand = O>, I: Iterator<Item = (usize, O)>>(
        &mut self,
        requests: &mut Intake<I>,
        (view, simple): (&View<T>, Simple),
        operands: &mut [O],
    ) -> Taken {
        let (start, low, ends, slots) =
            (view.start, self.offsets.0.as_mut_ptr(), self.ends.as_mut_ptr(), &mut self.slots);
        let (most, operands) = (operands.len(), operands.as_mut_ptr());
        // SAFETY: an index in the view has an owner, whose row has room, and there are no more positions than operands.
        requests.visit::<T, U>(view, most, move |at, index, operand| unsafe {
            let (pe, offset) = simple.locate(start + index);
            let slot = *ends.add(pe);
            (*ends.add(pe), *low.add(slot as usize)) = (slot + 1, offset as u32);
            (*slots.get_unchecked_mut(at), *operands.add(at)) = (slot, operand);
        })
    }

    /// Gives slots to requests that have been taken, for any array.
    fn add(&mut self, spread: &Spread, indices: &[usize]) {
        let Offsets(low, high) = &mut self.offsets;
        spread.locate_each(indices, &mut self.slots, |slot, pe, offset| {
            (*slot, low[self.ends[pe] as usize]) = (self.ends[pe], offset as u32);
            if !high.is_empty() {
                high[*slot as usize] = (offset >> 32) as u32;
            }
            self.ends[pe] += 1;
        });
    }

    /// Puts the operands of the requests that were taken last in their slots, unless all so far are the same.
    fn place(&mut self, operands: &[O], is_first: bool) {
        if is_first {
            self.same = operands.first().copied();
        }
        // They are all the same if the first is, and each equals the next.
        let (bytes, size) = (crate::team::bytes(operands), size_of::<O>());
        let differ = |same: &mut _| {
            !operands.is_empty() && (bytes[..size] != *bytes_of(same) || bytes[size..] != bytes[..bytes.len() - size])
        };
        if let Some(same) = self.same.take_if(differ) {
            self.operands.resize(self.offsets.len(), same);
            (0..).zip(&self.ends).for_each(|(pe, &end)| self.operands[pe << self.shift..end as usize].fill(same));
        }
        if self.same.is_none() {
            self.slots.iter().zip(operands).for_each(|(&slot, &operand)| self.operands[slot as usize] = operand);
        }
    }
}

/// A batch of updates that is being sorted by owner.
pub(super) struct Buckets<'a, T, U: Update<T>, const FETCH: bool> {
    view: &'a View<T>,
    requests: &'a mut dyn Source<T, U>,
    rows: Box<Rows<U::Operand>>,
    /// The most that a row may hold, if it needs an operand for each request and if it does not. The second is no less.
    limits: [usize; 2],
    /// A shorter row is kept for the next round, so that a few busy owners do not make every other's messages short.
    least: usize,
}

impl<'a, T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Buckets<'a, T, U, FETCH> {
    pub(super) fn new(view: &'a View<T>, requests: &'a mut dyn Source<T, U>) -> Self {
        let (pes, is_wide) = (view.team().num_pes(), view.shard.longest >> 32 > 0);
        let width = if is_wide { 8 } else { 4 };
        // A full row, and its answers, each fit in one call.
        let most = (ROUND / pes).clamp(FEW, 1 << 15) / size_of::<U::Operand>().div_ceil(16).max(1);
        let most = most.min(requests.most());
        let [each, same] = [size_of::<U::Operand>(), 0].map(|operand| {
            let bytes = (width + operand).max(if FETCH { size_of::<T>() } else { 0 });
            (call_size(view.rt(), most * bytes, 4) / bytes).min(most).max(1)
        });
        let limits = [each.min(same), same];
        let shift = same.next_power_of_two().ilog2();
        let [low, high] = [true, is_wide].map(|is_used| vec![0; if is_used { pes << shift } else { 0 }]);
        let (offsets, ends) = (Offsets(low, high), (0..pes as u32).map(|pe| pe << shift).collect());
        let rows = Box::new(Rows { offsets, operands: Vec::new(), ends, shift, slots: [0; BLOCK], same: None });
        Self { view, requests, rows, limits, least: 1 }
    }
}

impl<T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Sorter for Buckets<'_, T, U, FETCH> {
    type Answer = T;
    type Answers = Plain<T>;

    fn window() -> usize {
        if U::COMMUTES && (!FETCH || access::<U>() == Access::Read) { 4 } else { 1 }
    }

    fn sort_round(&mut self, order: &mut Vec<u32>) -> Result<bool> {
        // A round ends when some row has no room for a whole block. Among many rows, most are then much shorter.
        let parts = if self.rows.ends.len() > 64 { 8 } else { 2 };
        let (block, rows) = (BLOCK.min(self.limits[0].div_ceil(parts)), &mut *self.rows);
        let (spread, mut operands) = (&self.view.shard.spread, bytemuck::zeroed_vec(block));
        let mut longest = rows.longest();
        (rows.same, self.least) = (rows.same.filter(|_| longest > 0), 1);
        while longest + block <= self.limits[usize::from(rows.same.is_some())] {
            let (count, refused) = match spread.simple().filter(|_| rows.offsets.1.is_empty()) {
                // SAFETY: no row is longer than `longest`, and each has as many slots as the greater limit.
                Some(simple) => unsafe { self.requests.sort((self.view, simple), rows, &mut operands) },
                None => {
                    let mut indices = [0; BLOCK];
                    let taken = self.requests.fill(self.view, &mut indices[..block], &mut operands);
                    rows.add(spread, &indices[..taken.0]);
                    taken
                }
            };
            rows.place(&operands[..count], longest == 0);
            longest = match rows.ends.len() <= count {
                true => rows.longest(),
                false => rows.slots[..count]
                    .iter()
                    .map(|&slot| 1 + (slot as usize & !(!0 << rows.shift)))
                    .fold(longest, usize::max),
            };
            if FETCH {
                order.extend_from_slice(&rows.slots[..count]);
            }
            if count < block {
                return refused.map_or(Ok(false), Err);
            }
        }
        // Answers come in the order of their requests, so a round that has any must go whole.
        self.least = if FETCH { 1 } else { self.limits[0].div_ceil(2) };
        Ok(true)
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Plain<T>>> {
        let rows = &mut *self.rows;
        let first = pe << rows.shift;
        let count = Some(rows.len(pe)).filter(|&count| count >= self.least)?;
        rows.ends[pe] = first as u32;
        let operands = rows.same.as_ref().map_or_else(|| &rows.operands[first..][..count], std::slice::from_ref);
        self.view.rt().observer.count(move |tally| tally.batch(count));
        Some(self.view.submit::<U, FETCH>(pe, rows.offsets.slice(first..first + count), operands))
    }

    fn merge(&self, order: &[u32], answers: Vec<Plain<T>>, results: &mut impl Extend<T>) {
        let (shift, rows) = (self.rows.shift, &answers[..]);
        results.extend(order.iter().map(move |&slot| rows[slot as usize >> shift].0[slot as usize & !(!0 << shift)]));
    }
}
