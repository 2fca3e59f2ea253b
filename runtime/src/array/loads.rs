//! Batches of loads from memory that this PE can read: a private copy of the array, or the parts that it maps.

use super::buckets::BLOCK;
use super::intake::{Intake, Lent, Source};
use super::shard::View;
use crate::base::Boxed;
use crate::update::Update;
use crate::{Element, Result, pages};

/// Loads from an array of up to this many bytes hit a cache, whatever their order.
const SMALL: usize = 2 << 20;

/// One block in this many is examined, to choose how the next ones are loaded.
const SAMPLE: usize = 64;

/// Whether most of `addresses` are in a cache line that none shortly before them is in.
fn are_scattered(addresses: &[usize]) -> bool {
    let mut recent = [0; 61];
    let is_new = |line: &usize| std::mem::replace(&mut recent[line % recent.len()], *line) != *line;
    2 * addresses.iter().map(|address| address / pages::LINE).filter(is_new).count() > addresses.len()
}

impl<T: Element> View<T> {
    pub(super) async fn load_from_copy<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        results: &mut Lent<'_, impl Extend<T>>,
    ) -> Result<()> {
        let mut copy = pages::zeroed::<T>(self.len);
        self.read(0, &mut copy).await?;
        let first = copy.as_ptr().expose_provenance();
        // SAFETY: the copy is as long as the view, and outlives the call.
        unsafe { self.load_each::<U, I>(requests, results, move |index| first + index * size_of::<T>()) }.await
    }

    /// The address of each PE's elements, if all are mapped here and may be read with no lock.
    pub(super) fn readable_parts(&self) -> Option<Vec<usize>> {
        self.rules.are_one_sided().then_some(())?;
        (0..self.team().num_pes()).map(|pe| Some(self.shard.near(pe)?.0.expose_provenance())).collect()
    }

    /// Loads straight from every PE's memory.
    ///
    /// # Safety
    /// `parts` must be the [`readable_parts`](Self::readable_parts).
    pub(super) unsafe fn load_in_place<'a, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &'a self,
        parts: &'a [usize],
        requests: &'a mut Intake<I>,
        results: &'a mut Lent<'_, impl Extend<T>>,
    ) -> Boxed<'a, ()> {
        if const { !U::IS_LOAD.0 } {
            unreachable!("only loads are one-sided");
        }
        let is_recorded = self.rt().observer.recorder().is_some();
        let Some(layout) = self.shard.spread.simple().filter(|_| !is_recorded) else {
            // SAFETY: the caller's promise.
            return Box::pin(unsafe { self.load_by_blocks::<U>(parts, requests, results) });
        };
        let start = self.start;
        let address = move |index| {
            let (pe, offset) = layout.locate(start + index);
            // SAFETY: it is given indices of the view, whose owners are in the team.
            unsafe { parts.get_unchecked(pe) }.wrapping_add(offset * size_of::<T>())
        };
        // SAFETY: each is the address of an element of the array, which the mode says that nobody is writing.
        Box::pin(unsafe { self.load_each::<U, I>(requests, results, address) })
    }

    /// The way for any layout, and for loads that are recorded. It finds the owners of a block of indices in a pass of its own.
    ///
    /// # Safety
    /// As for [`load_in_place`](Self::load_in_place).
    async unsafe fn load_by_blocks<U: Update<T, Operand: Element>>(
        &self,
        parts: &[usize],
        requests: &mut dyn Source<T, U>,
        results: &mut Lent<'_, impl Extend<T>>,
    ) -> Result<()> {
        let (mut indices, mut addresses, mut operands) = (vec![0; BLOCK], vec![0; BLOCK], bytemuck::zeroed_vec(BLOCK));
        let step = || {
            let taken = requests.fill(self, &mut indices, &mut operands);
            let indices = &indices[..taken.0];
            if self.rt().observer.recorder().is_some() {
                self.shard.spread.locate_each(indices, &mut addresses, |_, pe, _| self.count_direct(pe, 1));
            }
            self.shard.spread.locate_each(indices, &mut addresses, |address, pe, offset| {
                *address = parts[pe] + offset * size_of::<T>();
                pages::prefetch(*address as *const T);
            });
            // SAFETY: each is the address of an element of the array, which the mode says that nobody is writing.
            results.extend(addresses[..taken.0].iter().map(|&address| unsafe { (address as *const T).read() }));
            taken
        };
        self.drain(BLOCK, step).await
    }

    /// Scattered loads go in two passes over a block, of which the first prefetches. In one pass, the program's iterator would
    /// leave the CPU room for only a few misses at a time. Other loads go in one, which takes a third less time.
    ///
    /// # Safety
    /// For each index of the view, `address` must give that of an element that stays readable until the future ends.
    async unsafe fn load_each<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        results: &mut Lent<'_, impl Extend<T>>,
        address: impl Fn(usize) -> usize + Copy + Send + Sync,
    ) -> Result<()> {
        // SAFETY: the caller's promise, since `visit` gives only indices of the view.
        let read = |address| unsafe { std::ptr::with_exposed_provenance::<T>(address).read() };
        let (mut addresses, mut block) = (vec![0usize; BLOCK], bytemuck::zeroed_vec::<T>(BLOCK));
        let (is_large, mut is_scattered, mut blocks) = (self.len > SMALL / size_of::<T>().max(1), false, 0usize);
        let step = || {
            let is_sample = is_large && blocks.is_multiple_of(SAMPLE);
            blocks += 1;
            if is_sample || is_scattered {
                let places = addresses.as_mut_ptr();
                let taken = requests.visit::<T, U>(self, BLOCK, move |at, index, _| {
                    let address = address(index);
                    // SAFETY: `visit` gives positions below `BLOCK`.
                    unsafe { places.add(at).write(address) };
                    pages::prefetch(std::ptr::without_provenance::<T>(address));
                });
                results.extend(addresses[..taken.0].iter().copied().map(read));
                is_scattered = !is_sample || are_scattered(&addresses);
                return taken;
            }
            let mut vector = results.as_vec::<T>().filter(|vector| vector.capacity() - vector.len() >= BLOCK);
            let spare = vector.as_mut().map(|vector| vector.spare_capacity_mut().as_mut_ptr().cast::<T>());
            let places = spare.unwrap_or(block.as_mut_ptr());
            // SAFETY: `visit` gives positions below `BLOCK`.
            let load = move |at: usize, index, _| unsafe { places.add(at).write(read(address(index))) };
            let taken = requests.visit::<T, U>(self, BLOCK, load);
            match vector {
                // SAFETY: so many have been written, in order.
                Some(vector) => unsafe { vector.set_len(vector.len() + taken.0) },
                None => results.extend(block[..taken.0].iter().copied()),
            }
            taken
        };
        self.drain(BLOCK, step).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stencil_is_not_scattered_and_random_loads_are() {
        let around = |cell: usize| [cell - 10_000, cell - 100, cell - 1, cell, cell + 1, cell + 100, cell + 10_000];
        assert!(!are_scattered(&Vec::from_iter((50_000..).flat_map(around).map(|cell| 8 * cell).take(BLOCK))));
        let mut random = fastrand::Rng::with_seed(1);
        assert!(are_scattered(&Vec::from_iter((0..BLOCK).map(|_| 8 * random.usize(..1 << 20)))));
    }
}
