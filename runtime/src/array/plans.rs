//! The ways to do a batch, and the choice among them.
//!
//! Any batch can be dealt to its owners. One that is several times longer than a small array comes back to the same
//! elements again and again, so it is cheaper to work on a private table, and move that once.

use bytemuck::bytes_of;

use super::deck::{BLOCK, Deck};
use super::request::{CACHED, access, prefetch};
use super::shard::View;
use crate::batch::{breathe, stream};
use crate::region::Access;
use crate::update::Update;
use crate::{Element, Result};

/// A private table is used only for more than this many requests per element.
const REUSE: usize = 4;

/// The largest copy to load from. It saves a round trip for each load, so it pays even if it misses the cache.
const COPY_BYTES: usize = 64 << 20;

/// The largest table to combine updates in. One that misses the cache is slower than sending them.
const TOTALS_BYTES: usize = 2 << 20;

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
            let mut copy = bytemuck::zeroed_vec(self.len);
            self.read(0, &mut copy).await?;
            let load = |indices: &[usize], _: &[_]| {
                let (start, copy) = (self.start, &copy[..]);
                if size_of_val(copy) > CACHED {
                    indices.iter().for_each(|index| prefetch(copy.as_ptr().wrapping_add(index - start)));
                }
                results.extend(indices.iter().map(move |index| copy[index - start]));
            };
            return self.for_each_block::<U>(requests, load).await;
        }
        if let Some((nothing, _)) = U::COMBINE.filter(|_| !FETCH && is_small(size_of::<U::Operand>(), TOTALS_BYTES)) {
            let mut totals = vec![nothing; self.len];
            let add = |indices: &[usize], operands: &[U::Operand]| {
                // Naming the constant again, instead of capturing it, lets the function be inlined.
                let (start, totals, Some((_, combine))) = (self.start, &mut totals[..], U::COMBINE) else { return };
                indices
                    .iter()
                    .zip(operands)
                    .for_each(|(index, &operand)| totals[index - start] = combine(totals[index - start], operand));
            };
            let taken = self.for_each_block::<U>(requests, add).await;
            let changes = totals.into_iter().enumerate().filter(|(_, total)| bytes_of(total) != bytes_of(&nothing));
            return stream(self.team(), Deck::<T, U, _, FETCH>::new(self, changes), results).await.and(taken);
        }
        stream(self.team(), Deck::<T, U, _, FETCH>::new(self, requests), results).await
    }

    /// Calls `visit` on the requests a block at a time, with their indices in the whole array.
    async fn for_each_block<U: Update<T, Operand: Element>>(
        &self,
        mut requests: impl Iterator<Item = (usize, U::Operand)>,
        mut visit: impl FnMut(&[usize], &[U::Operand]),
    ) -> Result<()> {
        let (mut indices, mut operands) = (vec![0; BLOCK], bytemuck::zeroed_vec(BLOCK));
        loop {
            for _ in 0..BREATH {
                let (count, refused) = self.take::<U>(&mut requests, &mut indices, &mut operands);
                visit(&indices[..count], &operands[..count]);
                if count < BLOCK {
                    return refused.map_or(Ok(()), Err);
                }
            }
            breathe(self.rt()).await?;
        }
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
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let mut places = vec![0; BLOCK];
        let load = |indices: &[usize], _: &[_]| {
            self.shard.spread.locate_each(indices, &mut places, |place, pe, offset| {
                *place = parts[pe] + offset * size_of::<T>();
                prefetch(*place as *const T);
            });
            // SAFETY: each is the place of an element of the array, which the mode says that nobody is writing.
            results.extend(places[..indices.len()].iter().map(|&place| unsafe { (place as *const T).read() }));
        };
        self.for_each_block::<U>(requests, load).await
    }
}
