//! The ways to do a batch, and the choice among them.
//!
//! Any batch can be sorted by owner. One that is several times longer than a small array comes back to the same
//! elements again and again, so it is cheaper to work on a private table, and move that once.

use std::ops::Range;

use bytemuck::bytes_of;

use super::buckets::{BLOCK, Buckets};
use super::intake::{Intake, Lent, Source, Taken};
use super::request::access;
use super::shard::View;
use super::tables::{Rebase, UnlessNothing};
use crate::base::Boxed;
use crate::batch::{Discard, stream, yield_now};
use crate::update::{Combine, Update};
use crate::{Element, Result, pages};

/// A private table is used only for more than this many requests per element.
const REUSE: usize = 4;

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
        let is_long = self.len < least / REUSE;
        let has_table = match () {
            () if const { FETCH && !U::IS_LOAD.0 } => false,
            () if const { U::IS_LOAD.0 } => {
                // A copy that stays in the nearest caches saves even working out each element's owner.
                if !(is_long && has_room(size_of::<T>(), pages::CACHED))
                    && let Some(parts) = self.readable_parts()
                {
                    // SAFETY: those are its parts.
                    return unsafe { self.load_in_place::<U, _>(&parts, requests, results) }.await;
                }
                has_room(size_of::<T>(), COPY_BYTES)
            }
            // Its table reads and writes every element, which is harmless only if all others take the locks.
            () if const { U::ROUNDED.is_some() } => {
                !self.rules.are_one_sided() && has_room(size_of::<T>(), TABLE_BYTES)
            }
            () => U::COMBINE.is_some() && has_room(1, TABLE_BYTES),
        };
        if !(has_table && is_long) {
            // One that may be long is taken to be, once it has cost about as much as a table does.
            let may_be_long = has_table && most.is_none_or(|most| self.len < most / REUSE);
            requests.allowed = if may_be_long { (self.len / 2).max(BREATH) } else { usize::MAX };
            stream(self.team(), Buckets::<T, U, FETCH>::new(self, requests), results).await?;
            if std::mem::replace(&mut requests.allowed, usize::MAX) > 0 {
                return Ok(());
            }
        }
        self.use_table::<U, _, FETCH>(requests, results).await
    }

    /// Unlike those of an `async fn`, the branches that its constants rule out are not compiled.
    fn use_table<'a, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>, const FETCH: bool>(
        &'a self,
        requests: &'a mut Intake<I>,
        results: &'a mut Lent<'_, impl Extend<T>>,
    ) -> Boxed<'a, ()> {
        if const { U::IS_LOAD.0 } {
            Box::pin(self.load_from_copy::<U, _>(requests, results))
        } else if const { !FETCH && U::ROUNDED.is_some() } {
            Box::pin(self.update_a_copy::<U, _>(requests))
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
    ) -> Result<()> {
        // The allocator keeps one block for the next batch, where it might give two back to the system.
        let mut both = pages::with_capacity(2 * self.len);
        both.resize(self.len, T::zeroed());
        self.read(0, &mut both).await?;
        both.extend_from_within(..);
        let (before, after) = both.split_at_mut(self.len);
        let step = || {
            let after = &mut after[..];
            // SAFETY: `visit` gives indices in the view, which is as long as the copy.
            let apply = move |_, index: usize, operand| U::apply(unsafe { after.get_unchecked_mut(index) }, operand);
            requests.visit::<T, U>(self, BREATH, apply)
        };
        let taken = self.drain(BREATH, step).await;
        let pairs = |run: Range<usize>| before[run.clone()].iter().zip(&after[run]).map(|(&old, &new)| [old, new]);
        self.update_all::<Rebase<U>, _>(pairs, |[old, new]| bytes_of(old) == bytes_of(new)).await.and(taken)
    }

    /// Combines the operands for each element, and sends the totals.
    async fn total<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        nothing: U::Operand,
    ) -> Result<()> {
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
        let is_idle = |total: &U::Operand| bytes_of(total) == bytes_of(&nothing);
        self.update_all::<UnlessNothing<U>, _>(|run| totals[run].iter().copied(), is_idle).await.and(taken)
    }

    /// Counts, in a byte for each element, the requests that have the same operand as the first, as all of a histogram's
    /// do. Other requests, and counts that wrap round, are sent as they come.
    async fn count<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        combine: Combine<U::Operand>,
    ) -> Result<()> {
        let (mut first, mut operand) = ([0], [combine.nothing]);
        if let (0, refused) = Source::<T, U>::fill(requests, self, &mut first, &mut operand) {
            return refused.map_or(Ok(()), Err);
        }
        let ([usual], mut counts) = (operand, pages::zeroed::<u8>(self.len));
        let wrapped = combine.multiples(usual).nth(256).expect("there is no last multiple");
        let mut spill = vec![(first[0] - self.start, usual)];
        let most = (SPILL / size_of::<(usize, U::Operand)>()).clamp(1, BREATH);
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
            if count < most || size_of_val(&spill[..]) >= SPILL {
                self.send::<U>(&spill).await?;
                spill.clear();
            }
            if count < most {
                return self.repeat::<U>(usual, &counts).await.and(refused.map_or(Ok(()), Err));
            }
            yield_now(self.rt()).await?;
        }
    }
}
