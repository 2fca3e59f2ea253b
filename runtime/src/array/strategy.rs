//! The ways to do a batch, and the choice among them.
//!
//! Any batch can be sorted by owner. One that is several times longer than a small array comes back to the same
//! elements again and again, so it is cheaper to work on a private table, and move that once. Where every part is mapped,
//! loads are done in place, and a short batch [one request at a time](super::singly).

use std::marker::PhantomData;

use bytemuck::bytes_of;

use super::buckets::{BLOCK, Buckets};
use super::intake::{Intake, Lent, Source, Taken};
use super::loads::SMALL;
use super::mode::Rules;
use super::plain::Plain;
use super::request::access;
use super::shard::View;
use super::tables::{Changes, Counts, Totals};
use crate::base::Boxed;
use crate::batch::{Discard, stream, yield_now};
use crate::update::{Combine, Update};
use crate::{Element, Result, pages};

/// A batch is *long* if it has more than this many requests per element, which pays for a private table anywhere.
const REUSE: usize = 4;

/// Where every part is mapped, moving this many bytes of a table costs about as much as sorting a request.
const SORTING: usize = 4;

/// The largest copy to load from. It saves a round trip for each load, so it pays even if it misses the cache.
const COPY_BYTES: usize = 64 << 20;

/// The largest table to combine updates in. One that misses the cache is slower than sending them.
const TABLE_BYTES: usize = 4 << 20;

/// How many bytes of updates that a table of counts cannot hold are gathered before they are sent.
const SPILL: usize = 1 << 20;

/// How many requests go by before other PEs are served.
const BREATH: usize = 64 * BLOCK;

impl<T: Element> View<T> {
    pub(super) async fn batch<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let results = &mut Lent(results);
        let (_lock, (least, most)) = (self.lock(access::<U>()).await?, requests.size_hint());
        if FETCH && let Some(vector) = results.as_vec::<T>() {
            pages::expect(vector, least);
        }
        let (requests, has_room) = (&mut Intake::new(requests), |bytes: usize, limit| self.len <= limit / bytes.max(1));
        let (parts, is_long) = (self.shard.parts(), self.len < least / REUSE);
        if self.is_short::<U>(most) {
            return self.do_singly::<U, FETCH>(requests, results).await;
        }
        // In an unchecked array, the elements that a batch does not name are not its to touch.
        let is_checked = self.rules != Rules::Trusted;
        // A shorter one may pay too. But no load may miss a write that the program's iterator has waited for.
        let is_fair = parts.is_some()
            && self.len < least / size_of::<T>().div_ceil(SORTING).max(1)
            && if const { U::IS_LOAD.0 } { self.rules == Rules::Frozen } else { is_checked };
        let mut has_table = match () {
            () if const { FETCH && !U::IS_LOAD.0 } => false,
            () if const { U::IS_LOAD.0 } => has_room(size_of::<T>(), COPY_BYTES),
            // Its table reads and writes every element, which is harmless only if all others take the locks.
            () if const { U::ROUNDED.is_some() } => {
                !self.rules.are_one_sided() && has_room(size_of::<T>(), TABLE_BYTES)
            }
            () => U::COMBINE.is_some() && has_room(1, TABLE_BYTES),
        };
        if const { U::IS_LOAD.0 }
            && let Some(parts) = parts
        {
            // A copy that stays in the cache saves working out each element's owner.
            if (is_long || is_fair) && is_checked && has_room(size_of::<T>(), SMALL) {
                return self.use_table::<U, _, FETCH>(requests, results, true).await.map(drop);
            }
            // SAFETY: those are its parts, and the lock is held.
            if unsafe { self.load_in_place::<U, _>(parts, requests, results) }.await? {
                return Ok(());
            }
        }
        // A batch that is not long must not wait for the guard of a PE that it does not touch.
        let (mut is_due, mut may_wait) = (is_long || is_fair && !U::IS_LOAD.0, is_long);
        loop {
            if has_table && is_due {
                if self.use_table::<U, _, FETCH>(requests, results, may_wait).await? {
                    return Ok(());
                }
                has_table = false;
            }
            // One that may be long is taken to be, once it has cost about as much as a table does.
            let may_be_long = has_table && most.is_none_or(|most| self.len < most / REUSE);
            requests.allowed = if may_be_long { (self.len / 2).max(BREATH) } else { usize::MAX };
            stream(self.team(), Buckets::<T, U, FETCH>::new(self, requests), results).await?;
            if std::mem::replace(&mut requests.allowed, usize::MAX) > 0 {
                return Ok(());
            }
            (is_due, may_wait) = (true, true);
        }
    }

    /// Returns whether it has finished the batch. It leaves the rest if the table does not pay, and all if updates need a copy of
    /// a locked part, unless it `may_wait`.
    /// Unlike those of an `async fn`, the branches that its constants rule out are not compiled.
    fn use_table<'a, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>, const FETCH: bool>(
        &'a self,
        requests: &'a mut Intake<I>,
        results: &'a mut Lent<'_, impl Extend<T>>,
        may_wait: bool,
    ) -> Boxed<'a, bool> {
        if const { U::IS_LOAD.0 } {
            Box::pin(self.load_from_copy::<U, _>(requests, results))
        } else if const { !FETCH && U::ROUNDED.is_some() } {
            Box::pin(self.update_a_copy::<U, _>(requests, may_wait))
        } else if const { !FETCH && U::COMBINE.is_some() } {
            let combine = U::COMBINE.expect("that was checked");
            match self.len <= TABLE_BYTES / size_of::<U::Operand>().max(1) {
                true => Box::pin(self.total::<U, _>(requests, combine.nothing)),
                false => Box::pin(self.count::<U, _>(requests, combine)),
            }
        } else {
            unreachable!("no other batch has a table")
        }
    }

    async fn send<U: Update<T, Operand: Element>>(&self, changes: &[(usize, U::Operand)]) -> Result<()> {
        let changes = &mut Intake::new(changes.iter().copied());
        stream(self.team(), Buckets::<T, U, false>::new(self, changes), &mut Lent(&mut Discard)).await
    }

    /// Calls `step`, which takes up to `most` requests, until there are no more. Other PEs are served in between.
    pub(super) async fn drain(&self, most: usize, mut step: impl FnMut() -> Taken) -> Result<()> {
        loop {
            for _ in 0..BREATH / most {
                let (count, refused) = step();
                if count < most {
                    return refused.map_or(Ok(()), Err);
                }
            }
            yield_now(self.rt()).await?;
        }
    }

    /// Applies the updates to a copy, in order, and has the owners make the same changes. So the rounding is that of one
    /// update after another, unless some other has come in between.
    async fn update_a_copy<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        may_wait: bool,
    ) -> Result<bool> {
        // The allocator keeps one block for the next batch, where it might give two back to the system.
        let mut both = pages::with_capacity(2 * self.len);
        both.resize(self.len, T::zeroed());
        if may_wait {
            self.read(0, &mut both).await?;
        } else if !self.try_read_all(bytemuck::cast_slice_mut(&mut both))? {
            return Ok(false);
        }
        both.extend_from_within(..);
        let (before, after) = both.split_at_mut(self.len);
        let step = || {
            let after = &mut after[..];
            // SAFETY: `visit` gives indices in the view, which is as long as the copy.
            let apply = move |_, index: usize, operand| U::apply(unsafe { after.get_unchecked_mut(index) }, operand);
            requests.visit::<T, U>(self, BREATH, apply)
        };
        let taken = self.drain(BREATH, step).await;
        self.hand_over(|| Changes::<U>(PhantomData), [before, after]).await.and(taken).map(|()| true)
    }

    /// Combines the operands for each element, and sends the totals.
    async fn total<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        nothing: U::Operand,
    ) -> Result<bool> {
        let mut totals = pages::with_capacity(self.len);
        totals.resize(self.len, nothing);
        let step = || {
            let totals = &mut totals[..];
            requests.visit::<T, U>(self, BREATH, move |_, index, operand| {
                // Naming the constant, instead of capturing it, lets the function be inlined.
                if let Some(Combine { combine, .. }) = U::COMBINE {
                    // SAFETY: `visit` gives indices in the view, which is as long as the table.
                    let total: &mut U::Operand = unsafe { totals.get_unchecked_mut(index) };
                    *total = combine(*total, operand);
                }
            })
        };
        let taken = self.drain(BREATH, step).await;
        self.hand_over(|| Totals::<U>(PhantomData), [&totals, &[]]).await.and(taken).map(|()| true)
    }

    /// Counts, in a byte for each element, the requests that have the same operand as the first, as all of a histogram's
    /// do. Other requests, and counts that wrap round, are sent as they come. It gives up if most of the first are so.
    async fn count<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        combine: Combine<U::Operand>,
    ) -> Result<bool> {
        let (mut first, mut operand) = ([0], [combine.nothing]);
        if let (0, refused) = Source::<T, U>::fill(requests, self, &mut first, &mut operand) {
            return refused.map_or(Ok(true), Err);
        }
        let ([usual], mut counts) = (operand, pages::zeroed::<u8>(self.len));
        let wrapped = combine.multiples(usual).nth(256).expect("there is no last multiple");
        let mut spill = vec![(first[0] - self.start, usual)];
        let (most, mut counted) = ((SPILL / size_of::<(usize, U::Operand)>()).clamp(1, BREATH), 0);
        loop {
            let (table, others) = (&mut counts[..], &mut spill);
            let (count, refused) = requests.visit::<T, U>(self, most, move |_, index, operand| {
                if bytes_of(&operand) != bytes_of(&usual) {
                    return others.push((index, operand));
                }
                table[index] = table[index].wrapping_add(1);
                if table[index] == 0 {
                    others.push((index, wrapped));
                }
            });
            counted += count;
            let is_over = count < most || spill.len() > counted - counted / 4;
            if is_over || size_of_val(&spill[..]) >= SPILL {
                self.send::<U>(&spill).await?;
                spill.clear();
            }
            if is_over {
                let reading = move || Counts::<_, U>(Plain(vec![usual]), PhantomData);
                return self.hand_over(reading, [&counts, &[]]).await.and(refused.map_or(Ok(count < most), Err));
            }
            yield_now(self.rt()).await?;
        }
    }
}
