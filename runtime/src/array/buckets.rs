//! Sorting a batch of requests by owner.
//!
//! On a mesh or a banded matrix nearly all of a PE's requests are its own. While they are, updates that fetch nothing are *sifted*:
//! its own are applied at once, and only the rest are sorted.

use std::any::type_name;

use bytemuck::bytes_of;

use super::intake::{Intake, Source, Taken};
use super::layout::{Simple, Spread};
use super::loads::SMALL;
use super::plain::{OffsetSlice, Offsets, Plain};
use super::request::{FEW, access, apply_all};
use super::shard::View;
use crate::base::{Inside, Place};
use crate::batch::{Sorter, call_size};
use crate::pages::prefetch;
use crate::region::Access;
use crate::update::Update;
use crate::{Element, Pending, Result};

/// The most requests that one round holds, unless the PEs are so many that each would get under [`FEW`]. With
/// operands of over 16 bytes it holds fewer.
const ROUND: usize = 1 << 18;

/// Requests are taken this many at a time.
pub(super) const BLOCK: usize = 256;

/// A round that sifts ends after this many blocks, so that other PEs are served.
const SIFTED: usize = 64;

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

    /// Empties the row of `pe`, and returns its offsets, and their operands or the only one.
    fn drain(&mut self, pe: usize) -> (OffsetSlice<'_>, &[O]) {
        let slots = pe << self.shift..std::mem::replace(&mut self.ends[pe], (pe << self.shift) as u32) as usize;
        let operands = self.same.as_ref().map_or_else(|| &self.operands[slots.clone()], std::slice::from_ref);
        (self.offsets.slice(slots), operands)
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
    /// Whether the next block is to be sifted, and whether any may be: none may overtake a call to this PE.
    is_sifting: bool,
    may_sift: bool,
    /// The PEs that have been called with loads. A later load in place could overtake those, and find an older element.
    called: Vec<bool>,
}

impl<'a, T: Element, U: Update<T, Operand: Element>, const FETCH: bool> Buckets<'a, T, U, FETCH> {
    pub(super) fn new(view: &'a View<T>, requests: &'a mut dyn Source<T, U>) -> Self {
        let (pes, is_wide) = (view.team().num_pes(), view.shard.longest >> 32 > 0);
        let width = if is_wide { 8 } else { 4 };
        // A full row, and its answers, each fit in one call.
        let most = (ROUND / pes).clamp(FEW, 1 << 15) / size_of::<U::Operand>().div_ceil(16).max(1);
        // The slot to spare lets a short batch find its end in its first round.
        let most = most.min(requests.most().saturating_add(1));
        let [each, same] = [size_of::<U::Operand>(), 0].map(|operand| {
            let bytes = (width + operand).max(if FETCH { size_of::<T>() } else { 0 });
            (call_size(view.rt(), most * bytes, 4) / bytes).min(most).max(1)
        });
        let limits = [each.min(same), same];
        let shift = same.next_power_of_two().ilog2();
        let [low, high] = [true, is_wide].map(|is_used| vec![0; if is_used { pes << shift } else { 0 }]);
        let (offsets, ends) = (Offsets(low, high), (0..pes as u32).map(|pe| pe << shift).collect());
        let rows = Box::new(Rows { offsets, operands: Vec::new(), ends, shift, slots: [0; BLOCK], same: None });
        let may_sift = !FETCH && view.shard.spread.is_in_order() && !view.rules.are_one_sided();
        Self { view, requests, rows, limits, least: 1, is_sifting: false, may_sift, called: Vec::new() }
    }

    /// Applies this PE's row, and then those of the requests that are its own, unless its lock is taken. It moves the others to the
    /// front, and returns how many they are.
    fn sift(&mut self, indices: &mut [usize], operands: &mut [U::Operand]) -> Result<usize> {
        let (view, rows, me) = (self.view, &mut *self.rows, self.view.team().my_pe());
        let Some(reach) = view.reach(me, Access::Write, false)? else { return Ok(indices.len()) };
        // SAFETY: the reach has the lock, which keeps all others out in this mode, and only a handle whose mode allows `U`
        // makes a batch of it.
        let left = view.rt().guard(type_name::<U>(), || unsafe {
            let earlier = rows.len(me);
            if earlier > 0 {
                let (offsets, operands) = rows.drain(me);
                apply_all::<T, U, FETCH>(reach.elements, offsets, operands);
            }
            let left = apply_own::<T, U>(&mut *view.shard.all_own(), view.shard.spread.index(me, 0), indices, operands);
            let applied = earlier + indices.len() - left;
            view.count_direct(me, applied);
            view.rt().observer.count(move |tally| tally.batch(applied));
            left
        });
        Ok(left?)
    }
}

/// Applies the requests for `elements`, whose first has the index `first`. It moves the others to the front, and counts them.
#[inline(never)]
fn apply_own<T, U: Update<T, Operand: Element>>(
    elements: &mut [T],
    first: usize,
    indices: &mut [usize],
    operands: &mut [U::Operand],
) -> usize {
    let (_inside, operands, mut left) = (Inside::new(Place::Array), &mut operands[..indices.len()], 0);
    if size_of_val(elements) > SMALL {
        indices.iter().for_each(|index| prefetch(elements.as_ptr().wrapping_add(index.wrapping_sub(first))));
    }
    for at in 0..indices.len() {
        match elements.get_mut(indices[at].wrapping_sub(first)) {
            Some(element) => U::apply(element, operands[at]),
            None => (indices[left], operands[left], left) = (indices[at], operands[at], left + 1),
        }
    }
    left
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
        let (whole, me) = (BLOCK.min(self.limits[0].div_ceil(parts)), self.view.team().my_pe());
        let (spread, mut operands) = (&self.view.shard.spread, bytemuck::zeroed_vec(whole));
        let (mut longest, mut sifted, mut indices) = (self.rows.longest(), 0, Vec::new());
        (self.rows.same, self.least) = (self.rows.same.filter(|_| longest > 0), 1);
        while let block = whole.min(self.requests.most().saturating_add(1))
            && longest + block <= self.limits[usize::from(self.rows.same.is_some())]
            && sifted < SIFTED
        {
            let operands = &mut operands[..block];
            let (is_sifting, own) = (!FETCH && self.is_sifting && self.may_sift, self.rows.len(me));
            let ((taken, refused), count);
            if let Some(simple) = spread.simple().filter(|_| self.rows.offsets.1.is_empty() && !is_sifting) {
                // SAFETY: no row is longer than `longest`, and each has as many slots as the greater limit.
                (taken, refused) = unsafe { self.requests.sort((self.view, simple), &mut self.rows, operands) };
                count = taken;
            } else {
                indices.resize(block, 0);
                (taken, refused) = self.requests.fill(self.view, &mut indices, operands);
                count =
                    if const { !FETCH } && is_sifting { self.sift(&mut indices[..taken], operands)? } else { taken };
                self.rows.add(spread, &indices[..count]);
            }
            let rows = &mut *self.rows;
            self.is_sifting = if is_sifting { count <= taken / 4 } else { rows.len(me) - own >= taken - taken / 8 };
            sifted += usize::from(is_sifting);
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
            if taken < block {
                return refused.map_or(Ok(false), Err);
            }
        }
        // Answers come in the order of their requests, so a round that has any must go whole.
        self.least = if FETCH { 1 } else { self.limits[0].div_ceil(2) };
        Ok(true)
    }

    fn send(&mut self, pe: usize) -> Option<Pending<Plain<T>>> {
        let count = Some(self.rows.len(pe)).filter(|&count| count >= self.least)?;
        self.view.rt().observer.count(move |tally| tally.batch(count));
        let (offsets, operands) = self.rows.drain(pe);
        if const { U::IS_LOAD.0 } && self.called.get(pe) == Some(&true) {
            return Some(self.view.submit_by_call::<U, FETCH>(pe, offsets, operands));
        }
        let call = self.view.submit::<U, FETCH>(pe, offsets, operands);
        if const { U::IS_LOAD.0 } && !call.was_immediate() {
            self.called.resize(self.rows.ends.len(), false);
            self.called[pe] = true;
        }
        self.may_sift &= pe != self.view.team().my_pe() || U::COMMUTES || call.was_immediate();
        Some(call)
    }

    fn merge(&self, order: &[u32], answers: Vec<Plain<T>>, results: &mut impl Extend<T>) {
        let (shift, rows) = (self.rows.shift, &answers[..]);
        results.extend(order.iter().map(move |&slot| rows[slot as usize >> shift].0[slot as usize & !(!0 << shift)]));
    }
}
