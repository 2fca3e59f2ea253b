//! Batches of loads from memory that this PE can read: a private copy of the array, or the parts that it maps.
//!
//! Where writers take the locks, a block of loads in place counts only if no lock has had a writer meanwhile. From the first
//! block that fails, the batch is sorted by owner instead.

use super::buckets::{BLOCK, Buckets};
use super::intake::{Intake, Lent, Source, Taken};
use super::peek::read_racing;
use super::request::{FEW, Load};
use super::shard::{Near, View};
use crate::base::Boxed;
use crate::batch::stream;
use crate::update::Update;
use crate::{Element, Result, pages};

/// Loads from an array of up to this many bytes hit a cache, whatever their order.
pub(super) const SMALL: usize = 2 << 20;

/// One block in this many is examined, to choose how the next ones are loaded.
const SAMPLE: usize = 64;

/// Whether most of `addresses` are in a cache line that none shortly before them is in.
fn are_scattered(addresses: &[usize]) -> bool {
    let mut recent = [0; 61];
    let is_new = |line: &usize| std::mem::replace(&mut recent[line % recent.len()], *line) != *line;
    2 * addresses.iter().map(|address| address / pages::LINE).filter(is_new).count() > addresses.len()
}

/// The block of loads that is being done.
struct Block<T> {
    indices: Vec<usize>,
    /// Their addresses, and what was found there. These are not always used.
    addresses: Vec<usize>,
    found: Vec<T>,
    /// Whether writers must be looked for.
    may_race: bool,
    /// How many loads it held when a writer got in the way.
    spoilt: Option<usize>,
}

impl<T: Element> Block<T> {
    fn new(most: usize, may_race: bool) -> Self {
        let len = most.clamp(FEW, BLOCK).min(pages::CACHED.div_ceil(size_of::<T>().max(1)));
        Self { indices: vec![0; len], addresses: Vec::new(), found: Vec::new(), may_race, spoilt: None }
    }

    fn make_room(&mut self) {
        self.addresses.resize(self.indices.len(), 0);
        self.found.resize(self.indices.len(), T::zeroed());
    }

    #[inline]
    fn version(&self, view: &View<T>) -> Option<u64> {
        if self.may_race { view.shard.version() } else { Some(0) }
    }

    /// What counts of the loads that were `taken` since that `version`. If none does, the batch seems to end.
    #[inline]
    fn validate(&mut self, view: &View<T>, version: Option<u64>, (count, refused): Taken) -> Taken {
        let is_sound = version.is_some() && self.version(view) == version;
        self.spoilt = (!is_sound).then_some(count);
        (if is_sound { count } else { 0 }, refused)
    }
}

impl<T: Element> View<T> {
    pub(super) async fn load_from_copy<U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &self,
        requests: &mut Intake<I>,
        results: &mut Lent<'_, impl Extend<T>>,
    ) -> Result<bool> {
        let mut copy = pages::zeroed::<T>(self.len);
        self.read(0, &mut copy).await?;
        let first = copy.as_ptr().expose_provenance();
        let (block, address) = (&mut Block::new(BLOCK, false), move |index| first + index * size_of::<T>());
        // SAFETY: the copy is as long as the view, and outlives the call.
        unsafe { self.load_each::<U, I, false>(requests, block, results, address) }.await.map(|()| true)
    }

    /// Loads straight from every PE's memory until a writer gets in the way, and returns whether that was the whole batch.
    ///
    /// # Safety
    /// `parts` must be the array's [own](super::shard::Shard::parts), and the caller must have the team's lock, if there is one.
    pub(super) unsafe fn load_in_place<'a, U: Update<T, Operand: Element>, I: Iterator<Item = (usize, U::Operand)>>(
        &'a self,
        parts: &'a [Near],
        requests: &'a mut Intake<I>,
        results: &'a mut Lent<'_, impl Extend<T>>,
    ) -> Boxed<'a, bool> {
        if const { !U::IS_LOAD.0 } {
            unreachable!("only loads are done in place");
        }
        Box::pin(async move {
            let block = &mut Block::new(Source::<T, U>::most(requests), !self.rules.are_one_sided());
            if block.version(self).is_none() {
                return Ok(false);
            }
            let (is_recorded, start) = (self.rt().observer.recorder().is_some(), self.start);
            let taken = match self.shard.spread.simple().filter(|_| !is_recorded) {
                Some(layout) => {
                    let address = move |index| {
                        let (pe, offset) = layout.locate(start + index);
                        // SAFETY: it is given indices of the view, whose owners are in the team.
                        unsafe { parts.get_unchecked(pe) }.0.expose_provenance() + offset * size_of::<T>()
                    };
                    // SAFETY: each is the address of an element of the array, whose writers the block knows of.
                    unsafe { self.load_each::<U, I, true>(requests, block, results, address) }.await
                }
                // SAFETY: the caller's promise.
                None => unsafe { self.load_by_blocks::<U>(parts, requests, block, results) }.await,
            };
            let Some(count) = block.spoilt else { return taken.map(|()| true) };
            let again = &mut Intake::new(block.indices[..count].iter().map(without_operand as fn(&_) -> _));
            stream(self.team(), Buckets::<T, Load, true>::new(self, again), results).await?;
            taken.map(|()| count < block.indices.len())
        })
    }

    /// The way for any layout, and for loads that are recorded. It finds the owners of a block of indices in a pass of its own.
    ///
    /// # Safety
    /// As for [`load_in_place`](Self::load_in_place).
    async unsafe fn load_by_blocks<U: Update<T, Operand: Element>>(
        &self,
        parts: &[Near],
        requests: &mut dyn Source<T, U>,
        block: &mut Block<T>,
        results: &mut Lent<'_, impl Extend<T>>,
    ) -> Result<()> {
        let (len, mut operands) = (block.indices.len(), bytemuck::zeroed_vec(block.indices.len()));
        block.make_room();
        let step = || {
            let taken = requests.fill(self, &mut block.indices, &mut operands);
            let (version, spread) = (block.version(self), &self.shard.spread);
            spread.locate_each(&block.indices[..taken.0], &mut block.addresses, |address, pe, offset| {
                *address = parts[pe].0.expose_provenance() + offset * size_of::<T>();
                pages::prefetch(std::ptr::without_provenance::<T>(*address));
            });
            // SAFETY: each is the address of an element of the array.
            unsafe { read_all::<T, true>(&block.addresses[..taken.0], block.found.as_mut_ptr()) };
            let taken = block.validate(self, version, taken);
            if self.rt().observer.recorder().is_some() {
                spread
                    .locate_each(&block.indices[..taken.0], &mut block.addresses, |_, pe, _| self.count_direct(pe, 1));
            }
            // The block is left with indices of the view.
            block.indices[..block.spoilt.unwrap_or(0)].iter_mut().for_each(|index| *index -= self.start);
            results.extend(block.found[..taken.0].iter().copied());
            taken
        };
        self.drain(len, step).await
    }

    /// Scattered loads go in two passes over a block, of which the first prefetches. In one pass, the program's iterator would
    /// leave the CPU room for only a few misses at a time. Other loads go in one, which takes a third less time.
    ///
    /// # Safety
    /// For each index of the view, `address` must give that of an element that stays readable until the future ends. Only if
    /// it `IS_SHARED` may others write those.
    async unsafe fn load_each<U, I, const IS_SHARED: bool>(
        &self,
        requests: &mut Intake<I>,
        block: &mut Block<T>,
        results: &mut Lent<'_, impl Extend<T>>,
        address: impl Fn(usize) -> usize + Copy + Send + Sync,
    ) -> Result<()>
    where
        U: Update<T, Operand: Element>,
        I: Iterator<Item = (usize, U::Operand)>,
    {
        let (len, mut is_scattered, mut blocks) = (block.indices.len(), false, 0usize);
        let is_large = len == BLOCK && self.len > SMALL / size_of::<T>().max(1);
        let step = || {
            let is_sample = is_large && blocks.is_multiple_of(SAMPLE);
            blocks += 1;
            let mut vector = results.as_vec::<T>().filter(|vector| vector.capacity() - vector.len() >= len);
            if is_sample || vector.is_none() {
                block.make_room();
            }
            let spare = vector.as_mut().map(|vector| vector.spare_capacity_mut().as_mut_ptr().cast::<T>());
            let (places, indices) = (spare.unwrap_or(block.found.as_mut_ptr()), block.indices.as_mut_ptr());
            let note = move |at, index| {
                if IS_SHARED {
                    // SAFETY: `visit` gives positions below `len`.
                    unsafe { indices.add(at).write(index) }
                }
            };
            let version = block.version(self);
            let taken = if is_sample || is_scattered {
                let addresses = block.addresses.as_mut_ptr();
                let taken = requests.visit::<T, U>(self, len, move |at, index, _| {
                    let address = address(index);
                    note(at, index);
                    // SAFETY: as above, and the first sample has made room.
                    unsafe { addresses.add(at).write(address) };
                    pages::prefetch(std::ptr::without_provenance::<T>(address));
                });
                // SAFETY: the caller's promise, since `visit` gives only indices of the view.
                unsafe { read_all::<T, IS_SHARED>(&block.addresses[..taken.0], places) };
                is_scattered = !is_sample || taken.0 == len && are_scattered(&block.addresses);
                taken
            } else {
                requests.visit::<T, U>(self, len, move |at, index, _| {
                    note(at, index);
                    // SAFETY: as above.
                    unsafe { places.add(at).write(read::<T, IS_SHARED>(address(index))) }
                })
            };
            let taken = block.validate(self, version, taken);
            match vector {
                // SAFETY: so many have been written, in order.
                Some(vector) => unsafe { vector.set_len(vector.len() + taken.0) },
                None => results.extend(block.found[..taken.0].iter().copied()),
            }
            taken
        };
        self.drain(len, step).await
    }
}

fn without_operand(&index: &usize) -> (usize, ()) {
    (index, ())
}

/// # Safety
/// It must be the address of an element, which others may be writing only if it `IS_SHARED`.
#[inline(always)]
unsafe fn read<T: Element, const IS_SHARED: bool>(address: usize) -> T {
    let element = std::ptr::with_exposed_provenance::<T>(address);
    // SAFETY: the caller's promise.
    unsafe { if IS_SHARED { read_racing(element) } else { element.read() } }
}

/// # Safety
/// As for [`read`], and there must be as many `places` as `addresses`.
#[inline(always)]
unsafe fn read_all<T: Element, const IS_SHARED: bool>(addresses: &[usize], places: *mut T) {
    for (at, &address) in addresses.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { places.add(at).write(read::<T, IS_SHARED>(address)) };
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
