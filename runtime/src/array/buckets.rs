//! Sorting a batch of requests by owner.

use bytemuck::bytes_of;

use super::intake::Source;
use super::layout::Spread;
use super::plain::{Offsets, Plain};
use super::request::{FEW, access};
use super::shard::View;
use crate::batch::Sorter;
use crate::region::Access;
use crate::update::Update;
use crate::{Element, Pending, Result};

/// The most requests that one round holds, unless the PEs are so many that each would get under [`FEW`]. With
/// operands of over 16 bytes it holds fewer.
const ROUND: usize = 1 << 18;

/// Requests are checked, and then sorted, this many at a time.
pub(super) const BLOCK: usize = 256;

/// A row of *slots* for each PE, which hold the offsets of its requests.
struct Rows {
    offsets: Offsets,
    /// How many slots of each row are taken.
    counts: Vec<usize>,
    /// A row has 2 to this power slots, and at most 2^15.
    shift: u32,
}

impl Rows {
    /// Gives each index, which must be inside the array, a slot in its owner's row, which must have room for all of them.
    /// Returns the length of the longest row that grew.
    #[inline(never)]
    fn add(&mut self, spread: &Spread, indices: &[usize], slots: &mut [u32]) -> usize {
        let (offsets, counts, shift) = (&mut self.offsets.0[..], &mut self.counts[..], self.shift);
        let mut place = |slot: &mut u32, pe: usize, count: usize, offset: usize| {
            offsets[pe << shift | count] = offset as u32;
            *slot = (pe << shift | count) as u32;
        };
        if counts.len() > 4 {
            let mut longest = 0;
            spread.locate_each(indices, slots, |slot, pe, offset| {
                place(slot, pe, counts[pe], offset);
                counts[pe] += 1;
                longest = longest.max(counts[pe]);
            });
            return longest;
        }
        // With few rows, each count would wait for the store of the one before it; so they share a register instead.
        let mut packed = counts.iter().rev().fold(0, |packed, &count| packed << 16 | count as u64);
        spread.locate_each(indices, slots, |slot, pe, offset| {
            place(slot, pe, usize::from(packed.wrapping_shr(16 * pe as u32) as u16), offset);
            packed += 1u64.wrapping_shl(16 * pe as u32);
        });
        counts.iter_mut().enumerate().for_each(|(pe, count)| *count = usize::from((packed >> (16 * pe)) as u16));
        counts.iter().fold(0, |longest, &count| count.max(longest))
    }

    /// Adds the upper halves of the offsets that have just been given `slots`, if the array is so large.
    fn add_high(&mut self, spread: &Spread, indices: &[usize], slots: &mut [u32]) {
        if let high @ [_, ..] = &mut self.offsets.1[..] {
            spread.locate_each(indices, slots, |slot, _, offset| high[*slot as usize] = (offset >> 32) as u32);
        }
    }
}

/// A batch of updates that is being sorted by owner.
pub(super) struct Buckets<'a, T, U: Update<T>, const FETCH: bool> {
    view: &'a View<T>,
    requests: &'a mut dyn Source<T, U>,
    rows: Rows,
    /// The most that a row may hold, if it needs an operand for each request and if it does not.
    limits: [usize; 2],
    /// Often the operands of a round are all the same, and then only this one is kept and sent.
    same: Option<U::Operand>,
    /// Otherwise, the operand for each slot.
    operands: Vec<U::Operand>,
}

impl<'a, T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Buckets<'a, T, U, FETCH> {
    pub(super) fn new(view: &'a View<T>, requests: &'a mut dyn Source<T, U>) -> Self {
        let (pes, is_wide) = (view.team().num_pes(), view.shard.longest >> 32 > 0);
        let width = if is_wide { 8 } else { 4 };
        // A full row, and its answers, each fit in one message beside a little else.
        let most = (ROUND / pes).clamp(FEW, 1 << 14) / size_of::<U::Operand>().div_ceil(16).max(1);
        let most = most.min(requests.most());
        let limits = [size_of::<U::Operand>(), 0].map(|operand| {
            let bytes = (width + operand).max(if FETCH { size_of::<T>() } else { 0 });
            (view.rt().max_message * 15 / 16 / bytes).min(most).max(1)
        });
        let shift = limits[1].next_power_of_two().ilog2();
        let [low, high] = [true, is_wide].map(|is_used| vec![0; if is_used { pes << shift } else { 0 }]);
        let rows = Rows { offsets: Offsets(low, high), counts: vec![0; pes], shift };
        Self { view, requests, rows, limits, same: None, operands: Vec::new() }
    }
}

impl<T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Sorter for Buckets<'_, T, U, FETCH> {
    type Answer = T;
    type Answers = Plain<T>;

    fn window() -> usize {
        if U::COMMUTES && (!FETCH || access::<U>() == Access::Read) { 4 } else { 1 }
    }

    fn sort_round(&mut self, order: &mut Vec<u32>) -> Result<bool> {
        let (view, block, mut longest) = (self.view, BLOCK.min(self.limits[0].div_ceil(2)), 0);
        let (mut indices, mut slots, mut operands) = ([0; BLOCK], [0; BLOCK], bytemuck::zeroed_vec(block));
        self.same = None;
        while longest + block <= self.limits[usize::from(self.same.is_some())] {
            let (count, refused) = self.requests.fill(view, &mut indices[..block], &mut operands);
            let (slots, operands) = (&mut slots[..count], &operands[..count]);
            if longest == 0 {
                self.same = operands.first().copied();
            }
            // They are all the same if the first is, and each equals the next.
            let (bytes, size) = (crate::team::bytes(operands), size_of::<U::Operand>());
            let differ = |same: &mut _| {
                count > 0 && (bytes[..size] != *bytes_of(same) || bytes[size..] != bytes[..bytes.len() - size])
            };
            if let Some(same) = self.same.take_if(differ) {
                self.operands.resize(self.rows.offsets.len(), same);
                let rows = self.operands.chunks_mut(1 << self.rows.shift).zip(&self.rows.counts);
                rows.for_each(|(row, &count)| row[..count].fill(same));
            }
            longest = longest.max(self.rows.add(&view.shard.spread, &indices[..count], slots));
            self.rows.add_high(&view.shard.spread, &indices[..count], slots);
            if self.same.is_none() {
                slots.iter().zip(operands).for_each(|(&slot, &operand)| self.operands[slot as usize] = operand);
            }
            if FETCH {
                order.extend_from_slice(slots);
            }
            if count < block {
                return refused.map_or(Ok(false), Err);
            }
        }
        Ok(true)
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Plain<T>>> {
        let (first, count @ 1..) = (pe << self.rows.shift, std::mem::take(&mut self.rows.counts[pe])) else {
            return None;
        };
        let operands = self.same.as_ref().map_or_else(|| &self.operands[first..][..count], std::slice::from_ref);
        self.view.rt().observer.count(move |tally| tally.batch(count));
        Some(self.view.submit::<U, FETCH>(pe, self.rows.offsets.slice(first..first + count), operands))
    }

    fn merge(&self, order: &[u32], answers: Vec<Plain<T>>, results: &mut impl Extend<T>) {
        let (shift, rows) = (self.rows.shift, &answers[..]);
        results.extend(order.iter().map(move |&slot| rows[slot as usize >> shift].0[slot as usize & !(!0 << shift)]));
    }
}
