//! The ways to do a batch, and the choice among them.
//!
//! Any batch can be dealt to its owners. One that is several times longer than a small array comes back to the same
//! elements again and again, so it is cheaper to work on a private table, and move that once.

use bytemuck::bytes_of;

use super::deck::{BLOCK, Deck};
use super::request::{CACHED, access, prefetch};
use super::shard::View;
use crate::batch::{Discard, breathe, stream};
use crate::region::Access;
use crate::update::{Combine, Update};
use crate::{Element, Result};

/// A private table is used only for more than this many requests per element.
const REUSE: usize = 4;

/// The largest copy to load from. It saves a round trip for each load, so it pays even if it misses the cache.
const COPY_BYTES: usize = 64 << 20;

/// The largest table to combine updates in. One that misses the cache is slower than sending them.
const TABLE_BYTES: usize = 4 << 20;

/// How many bytes of updates that a table of counts cannot hold are gathered before they are sent.
const SPILL: usize = 1 << 20;

/// How many blocks go by before other PEs are served.
const BREATH: usize = 64;

impl<T: Element> View<T> {
    pub(super) async fn batch<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let (_lock, is_load) = (self.lock(access::<U>()).await?, access::<U>() == Access::Read);
        let is_long = self.len < requests.size_hint().0 / REUSE;
        let is_small = |element: usize, limit: usize| is_long && self.len <= limit / element.max(1);
        if is_load
            && self.rules.are_one_sided()
            && let Some(parts) = self.mapped_parts()?
        {
            return self.gather::<U>(&parts, requests, results).await;
        }
        if is_load && is_small(size_of::<T>(), COPY_BYTES) {
            return self.load_from_copy::<U>(requests, results).await;
        }
        match U::COMBINE.filter(|_| !FETCH) {
            Some(Combine { nothing, .. }) if is_small(size_of::<U::Operand>(), TABLE_BYTES) => {
                self.total::<U>(requests, nothing).await
            }
            Some(Combine { nothing, combine }) if is_small(1, TABLE_BYTES) => {
                self.count::<U>(requests, nothing, combine).await
            }
            _ => stream(self.team(), Deck::<T, U, _, FETCH>::new(self, requests), results).await,
        }
    }

    async fn send<U: Update<T, Operand: Element>>(
        &self,
        changes: impl Iterator<Item = (usize, U::Operand)>,
    ) -> Result<()> {
        stream(self.team(), Deck::<T, U, _, false>::new(self, changes), &mut Discard).await
    }

    /// Calls `visit` on the requests a block at a time, with their indices in the whole array, for as long as it returns
    /// `true`. Returns whether there may be more.
    async fn for_each_block<U: Update<T, Operand: Element>>(
        &self,
        requests: &mut impl Iterator<Item = (usize, U::Operand)>,
        mut visit: impl FnMut(&[usize], &[U::Operand]) -> bool,
    ) -> Result<bool> {
        let (mut indices, mut operands) = (vec![0; BLOCK], bytemuck::zeroed_vec(BLOCK));
        loop {
            for _ in 0..BREATH {
                let (count, refused) = self.take::<U>(requests, &mut indices, &mut operands);
                if !visit(&indices[..count], &operands[..count]) || count < BLOCK {
                    return refused.map_or(Ok(count == BLOCK), Err);
                }
            }
            breathe(self.rt()).await?;
        }
    }

    /// Prefetches from a private table, unless that stays in the nearest caches anyway.
    #[inline(always)]
    fn warm<E>(&self, table: &[E], indices: &[usize]) {
        if size_of_val(table) > CACHED {
            indices.iter().for_each(|index| prefetch(table.as_ptr().wrapping_add(index - self.start)));
        }
    }

    async fn load_from_copy<U: Update<T, Operand: Element>>(
        &self,
        mut requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let mut copy = bytemuck::zeroed_vec(self.len);
        self.read(0, &mut copy).await?;
        let load = |indices: &[usize], _: &[_]| {
            let (start, copy) = (self.start, &copy[..]);
            self.warm(copy, indices);
            results.extend(indices.iter().map(move |index| copy[index - start]));
            true
        };
        self.for_each_block::<U>(&mut requests, load).await.map(drop)
    }

    /// Combines the operands for each element, and sends the totals.
    async fn total<U: Update<T, Operand: Element>>(
        &self,
        mut requests: impl Iterator<Item = (usize, U::Operand)>,
        nothing: U::Operand,
    ) -> Result<()> {
        let mut totals = vec![nothing; self.len];
        let add = |indices: &[usize], operands: &[U::Operand]| {
            // Naming the constant, instead of capturing it, lets the function be inlined.
            let (start, totals, Some(Combine { combine, .. })) = (self.start, &mut totals[..], U::COMBINE) else {
                return false;
            };
            self.warm(totals, indices);
            for (index, &operand) in indices.iter().zip(operands) {
                totals[index - start] = combine(totals[index - start], operand);
            }
            true
        };
        let taken = self.for_each_block::<U>(&mut requests, add).await.map(drop);
        let changes = totals.into_iter().enumerate().filter(|(_, total)| bytes_of(total) != bytes_of(&nothing));
        self.send::<U>(changes).await.and(taken)
    }

    /// Counts, in a byte for each element, the requests that have the same operand as the first, as all of a histogram's
    /// do. Other requests, and counts that wrap round, are sent as they come.
    async fn count<U: Update<T, Operand: Element>>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        nothing: U::Operand,
        combine: fn(U::Operand, U::Operand) -> U::Operand,
    ) -> Result<()> {
        let mut requests = requests.peekable();
        let usual = requests.peek().map(|first| first.1).filter(|first| U::refuse(first).is_none()).unwrap_or(nothing);
        let multiples: Vec<_> =
            std::iter::successors(Some(nothing), |&sum| Some(combine(sum, usual))).take(257).collect();
        let (mut counts, mut spill, mut more) = (vec![0u8; self.len], Vec::new(), Ok(true));
        while more == Ok(true) {
            let add = |indices: &[usize], operands: &[U::Operand]| {
                let (start, counts) = (self.start, &mut counts[..]);
                self.warm(counts, indices);
                for (index, operand) in indices.iter().map(|index| index - start).zip(operands) {
                    if bytes_of(operand) != bytes_of(&usual) {
                        spill.push((index, *operand));
                        continue;
                    }
                    counts[index] = counts[index].wrapping_add(1);
                    if counts[index] == 0 {
                        spill.push((index, multiples[256]));
                    }
                }
                size_of_val(&spill[..]) < SPILL
            };
            more = self.for_each_block::<U>(&mut requests, add).await;
            self.send::<U>(spill.drain(..)).await?;
        }
        let changes = counts.into_iter().enumerate().filter(|&(_, count)| count > 0);
        self.send::<U>(changes.map(|(index, count)| (index, multiples[usize::from(count)]))).await.and(more.map(drop))
    }

    /// The address of each PE's elements, if all are mapped here.
    fn mapped_parts(&self) -> Result<Option<Vec<usize>>> {
        let address = |pe| Ok(self.shard.data.at(pe).mapped()?.map(|first| first.expose_provenance()));
        (0..self.team().num_pes()).map(address).collect()
    }

    /// Loads straight from every PE's memory, which the mode must allow.
    async fn gather<U: Update<T, Operand: Element>>(
        &self,
        parts: &[usize],
        mut requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let mut places = vec![0; BLOCK];
        let load = |indices: &[usize], _: &[_]| {
            if self.rt().observer.recorder().is_some() {
                self.shard.spread.locate_each(indices, &mut places, |_, pe, _| self.count_direct(pe, 1));
            }
            self.shard.spread.locate_each(indices, &mut places, |place, pe, offset| {
                *place = parts[pe] + offset * size_of::<T>();
                prefetch(*place as *const T);
            });
            // SAFETY: each is the place of an element of the array, which the mode says that nobody is writing.
            results.extend(places[..indices.len()].iter().map(|&place| unsafe { (place as *const T).read() }));
            true
        };
        self.for_each_block::<U>(&mut requests, load).await.map(drop)
    }
}
