//! The ways to do a batch, and the choice among them.
//!
//! Any batch can be sorted by owner. One that is several times longer than a small array comes back to the same
//! elements again and again, so it is cheaper to work on a private table, and move that once.

use bytemuck::bytes_of;
use rustix::mm::{Advice, madvise};

use super::buckets::{BLOCK, Buckets};
use super::intake::{Intake, Taken};
use super::request::{CACHED, access, prefetch};
use super::shard::View;
use crate::batch::{Discard, stream, yield_now};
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

/// How many requests go by before other PEs are served.
const BREATH: usize = 64 * BLOCK;

/// Spares a large table that is still untouched most of its page faults, and random reads of it their page-table walks.
fn prefer_huge_pages<T>(table: &mut [T]) {
    const HUGE: usize = 2 << 20;
    let first = table.as_mut_ptr().cast::<u8>();
    let skip = first.addr().wrapping_neg() % HUGE;
    if let len @ 1.. = size_of_val(table).saturating_sub(skip) / HUGE * HUGE {
        // SAFETY: the range is inside the table, and this advice changes no contents. It may be refused.
        let _ = unsafe { madvise(first.add(skip).cast(), len, Advice::LinuxHugepage) };
    }
}

impl<T: Element> View<T> {
    pub(super) async fn batch<U: Update<T, Operand: Element>, const FETCH: bool>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let (_lock, is_load) = (self.lock(access::<U>()).await?, access::<U>() == Access::Read);
        let is_long = self.len < requests.size_hint().0 / REUSE;
        let is_small = |element: usize, limit: usize| is_long && self.len <= limit / element.max(1);
        // A copy that stays in the nearest caches saves even working out each element's owner.
        if is_load
            && !is_small(size_of::<T>(), CACHED)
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
            Some(combine) if is_small(1, TABLE_BYTES) => self.count::<U>(requests, combine).await,
            _ => stream(self.team(), Buckets::<T, U, _, FETCH>::new(self, requests), results).await,
        }
    }

    async fn send<U: Update<T, Operand: Element>>(
        &self,
        changes: impl Iterator<Item = (usize, U::Operand)>,
    ) -> Result<()> {
        stream(self.team(), Buckets::<T, U, _, false>::new(self, changes), &mut Discard).await
    }

    /// Calls `step`, which takes up to `most` requests, until there are no more. Other PEs are served in between.
    async fn drain(&self, most: usize, mut step: impl FnMut() -> Taken) -> Result<()> {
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

    /// Calls `load` on the requests a block at a time, with their indices in the whole array.
    async fn load_blocks<U: Update<T, Operand: Element>>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        mut load: impl FnMut(&[usize]),
    ) -> Result<()> {
        let (mut requests, mut indices, mut operands) =
            (Intake::new(requests), vec![0; BLOCK], bytemuck::zeroed_vec(BLOCK));
        let step = || {
            let taken = requests.fill::<T, U>(self, &mut indices, &mut operands);
            load(&indices[..taken.0]);
            taken
        };
        self.drain(BLOCK, step).await
    }

    async fn load_from_copy<U: Update<T, Operand: Element>>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        results: &mut impl Extend<T>,
    ) -> Result<()> {
        let mut copy: Vec<T> = bytemuck::zeroed_vec(self.len);
        prefer_huge_pages(&mut copy);
        self.read(0, &mut copy).await?;
        let load = |indices: &[usize]| {
            let (start, copy) = (self.start, &copy[..]);
            if size_of_val(copy) > CACHED {
                indices.iter().for_each(|index| prefetch(copy.as_ptr().wrapping_add(index - start)));
            }
            results.extend(indices.iter().map(move |index| copy[index - start]));
        };
        self.load_blocks::<U>(requests, load).await
    }

    /// Combines the operands for each element, and sends the totals.
    async fn total<U: Update<T, Operand: Element>>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        nothing: U::Operand,
    ) -> Result<()> {
        let (mut requests, mut totals) = (Intake::new(requests), vec![nothing; self.len]);
        let step = || {
            let totals = &mut totals[..];
            requests.visit::<T, U>(self, BREATH, move |_, index, operand| {
                // Naming the constant, instead of capturing it, lets the function be inlined.
                if let Some(Combine { combine, .. }) = U::COMBINE {
                    totals[index] = combine(totals[index], operand);
                }
            })
        };
        let taken = self.drain(BREATH, step).await;
        let changes = totals.into_iter().enumerate().filter(|(_, total)| bytes_of(total) != bytes_of(&nothing));
        self.send::<U>(changes).await.and(taken)
    }

    /// Counts, in a byte for each element, the requests that have the same operand as the first, as all of a histogram's
    /// do. Other requests, and counts that wrap round, are sent as they come.
    async fn count<U: Update<T, Operand: Element>>(
        &self,
        requests: impl Iterator<Item = (usize, U::Operand)>,
        combine: Combine<U::Operand>,
    ) -> Result<()> {
        let mut requests = requests.peekable();
        let usual = requests.peek().map(|first| first.1).filter(|first| U::refuse(first).is_none());
        let usual = usual.unwrap_or(combine.nothing);
        let wrapped = combine.multiples(usual).nth(256).expect("there is no last multiple");
        let (mut requests, mut counts, mut spill) = (Intake::new(requests), vec![0u8; self.len], Vec::new());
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
                self.send::<U>(spill.drain(..)).await?;
            }
            if count < most {
                return self.repeat::<U>(usual, &counts).await.and(refused.map_or(Ok(()), Err));
            }
            yield_now(self.rt()).await?;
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
        let load = |indices: &[usize]| {
            if self.rt().observer.recorder().is_some() {
                self.shard.spread.locate_each(indices, &mut places, |_, pe, _| self.count_direct(pe, 1));
            }
            self.shard.spread.locate_each(indices, &mut places, |place, pe, offset| {
                *place = parts[pe] + offset * size_of::<T>();
                prefetch(*place as *const T);
            });
            // SAFETY: each is the place of an element of the array, which the mode says that nobody is writing.
            results.extend(places[..indices.len()].iter().map(|&place| unsafe { (place as *const T).read() }));
        };
        self.load_blocks::<U>(requests, load).await
    }
}
