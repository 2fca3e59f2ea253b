//! From a symmetric address to the region that holds it.
//!
//! The heap's chunks are aligned to a [`GRANULE`], so a table of two levels finds one in constant time, without a lock.
//! Globals are entered too, but two ranges of them may share a granule, and the loser is found by a search.

use std::ffi::c_int;
use std::hint::cold_path;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use lamellae::{Part, Result, SharedRegion};

use crate::call::{Call, invalid};
use crate::context::{Context, ContextHandle};
use crate::job::Job;
use crate::team::TeamHandle;

pub(crate) const GRANULE: usize = 256 << 10;

/// With these, the table covers 48 bits of addresses. Linux hands out no higher one unasked.
const LEAF: usize = 1 << 16;
const LEAVES: usize = 1 << 14;

type Leaf = [AtomicPtr<Area>; LEAF];

static TABLE: [AtomicPtr<Leaf>; LEAVES] = [const { AtomicPtr::new(null_mut()) }; LEAVES];

/// The leaf in which the heap began, and its place in the table. A look-up there need not wait for the first level.
static HOME_LEAF: Leaf = [const { AtomicPtr::new(null_mut()) }; LEAF];
static HOME: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The parts of so many PEs are listed in an area itself, which saves another dependent load.
const INLINE_PES: usize = 128;

/// Call it before making an area of the heap at `address`. Like that, it is for one thread at a time.
pub(crate) fn expect_heap_at(address: usize) {
    let index = address / GRANULE / LEAF;
    if HOME.load(Relaxed) == usize::MAX && TABLE[index % LEAVES].load(Acquire).is_null() {
        TABLE[index % LEAVES].store((&raw const HOME_LEAF).cast_mut(), Release);
        HOME.store(index, Relaxed);
    }
}

/// A region, and the addresses at which the program sees this PE's part. It is in the table while it lives.
pub(crate) struct Area {
    pub(crate) start: usize,
    /// Whole pages.
    pub(crate) len: usize,
    /// Each PE's part, if the job is direct. Zero stands for none.
    first_peers: [usize; INLINE_PES],
    later_peers: Box<[usize]>,
    /// The same on every PE, and on no other area.
    number: u64,
    region: SharedRegion<u8>,
}

impl Area {
    /// One thread at a time may make and drop areas.
    pub(crate) fn new(region: SharedRegion<u8>, start: usize, number: u64) -> Result<Box<Self>> {
        let (team, len) = (region.team(), region.len());
        let address = |pe| Ok(region.at(pe).as_ptr()?.map_or(0, |first| first.as_ptr().expose_provenance()));
        let pes = 0..if team.world().is_direct() { team.num_pes() } else { 0 };
        let peers = pes.map(|pe| if pe == team.my_pe() { Ok(start) } else { address(pe) });
        let mut peers = peers.collect::<Result<Vec<_>>>()?.into_iter();
        let first_peers = std::array::from_fn(|_| peers.next().unwrap_or(0));
        let area = Box::new(Self { start, len, first_peers, later_peers: peers.collect(), number, region });
        area.entries().for_each(|entry| entry.store((&raw const *area).cast_mut(), Release));
        Ok(area)
    }

    fn entries(&self) -> impl Iterator<Item = &'static AtomicPtr<Self>> {
        (self.start / GRANULE..(self.start + self.len).div_ceil(GRANULE)).map(|granule| {
            let leaf = &TABLE[granule / LEAF % LEAVES];
            if leaf.load(Acquire).is_null() {
                leaf.store(Box::into_raw(Box::<Leaf>::new_zeroed()).cast(), Release);
            }
            // SAFETY: a leaf starts as null pointers, and is never freed.
            unsafe { &(*leaf.load(Acquire))[granule % LEAF] }
        })
    }

    /// The [identities](Place::identity) of its places.
    pub(crate) fn identities(&self) -> Range<u64> {
        let first = Place { area: self, offset: 0 }.identity();
        first..first.saturating_add(self.len as u64)
    }

    /// The place of `len` bytes at `address`, if they are all in this area.
    #[inline(always)]
    pub(crate) fn place(&self, address: usize, len: usize) -> Option<Place<'_>> {
        let offset = address.wrapping_sub(self.start);
        (offset < self.len && len <= self.len - offset).then_some(Place { area: self, offset })
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        self.entries().for_each(|entry| entry.store(null_mut(), Relaxed));
    }
}

/// A checked range of symmetric memory.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    area: &'a Area,
    pub(crate) offset: usize,
}

impl<'a> Place<'a> {
    #[inline(always)]
    fn in_table(address: usize, len: usize) -> Option<Self> {
        let granule = address / GRANULE;
        // SAFETY: leaves are never freed, and an area only once the program has freed all that is in it.
        let area = unsafe {
            let leaf = match granule / LEAF == HOME.load(Relaxed) {
                true => &HOME_LEAF,
                false => (cold_path(), TABLE[granule / LEAF % LEAVES].load(Acquire).as_ref()?).1,
            };
            leaf[granule % LEAF].load(Acquire).as_ref()
        };
        area?.place(address, len)
    }

    #[inline]
    pub(crate) fn find(job: &'a Job, address: *const u8, len: usize) -> Option<Self> {
        Self::in_table(address.addr(), len).or_else(|| job.statics.place(address.addr(), len))
    }

    /// `what` is the argument's name.
    #[inline]
    pub(crate) fn of(job: &'a Job, what: &str, address: *const u8, len: usize) -> Result<Self> {
        Self::find(job, address, len).map_or_else(|| refuse(job, what, address, len), Ok)
    }

    /// The same for a word, which must be aligned.
    #[inline]
    pub(crate) fn of_word(job: &'a Job, what: &str, address: *const u8, size: usize) -> Result<Self> {
        if address.addr() & (size - 1) != 0 {
            return invalid(format!("`{what}` is {address:p}, but must be aligned to its {size} bytes"));
        }
        Self::of(job, what, address, size)
    }

    /// A number that is the same on every PE that names this place.
    pub(crate) fn identity(self) -> u64 {
        self.area.number << 40 ^ self.offset as u64
    }

    /// The area's part on the world's `pe`, reached through `context`.
    #[inline]
    pub(crate) fn part(self, context: &'a Context, pe: usize) -> Part<'a, u8> {
        context.route(self.area.region.at(pe))
    }

    /// Its address on the world's `pe`, if the job is direct and has such a PE.
    #[inline(always)]
    pub(crate) fn on(self, pe: usize) -> Option<*mut u8> {
        let first = match self.area.first_peers.get(pe) {
            Some(&first) => first,
            None => (cold_path(), *self.area.later_peers.get(pe - INLINE_PES)?).1,
        };
        (first != 0).then(|| std::ptr::with_exposed_provenance_mut(first + self.offset))
    }
}

#[cold]
fn refuse<T>(job: &Job, what: &str, address: *const u8, len: usize) -> Result<T> {
    let variables = match &job.statics.obstacle {
        None => ", or a global or static variable of the executable that is not `const`".into(),
        Some(cause) => format!(". Global and static variables are not symmetric in this job: {cause}"),
    };
    invalid(match Place::find(job, address, 0) {
        Some(_) => format!("the {len} bytes at `{what}`, {address:p}, run past the end of its symmetric memory"),
        None => format!("`{what}` is {address:p}, which is not symmetric; use memory from `shmem_malloc`{variables}"),
    })
}

/// The fast path: where `len` bytes at `address` on `pe` are mapped, if the job is direct and every argument is right.
#[inline(always)]
pub(crate) fn direct(context: ContextHandle, address: *const u8, len: usize, pe: c_int) -> Option<*mut u8> {
    Place::in_table(address.addr(), len)?.on(context.to_world_quickly(pe)?)
}

/// The same for a word of `size` bytes, if it is aligned. It then lies within one page, and so within its area.
#[inline(always)]
pub(crate) fn direct_word(context: ContextHandle, address: *const u8, size: usize, pe: c_int) -> Option<*mut u8> {
    if address.addr().is_multiple_of(size) { direct(context, address, 1, pe) } else { None }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_ptr(team: TeamHandle, address: *mut u8, pe: c_int, call: &Call) -> *mut u8 {
    call.run(|job| {
        let pe = job.teams.find(team)?.and_then(|team| team.pes.get(pe as usize));
        let (Some(&pe), Some(place)) = (pe, Place::find(job, address, 0)) else { return Ok(null_mut()) };
        if pe == job.world.my_pe() {
            return Ok(address);
        }
        Ok(place.area.region.at(pe).as_ptr()?.map_or(null_mut(), |first| first.as_ptr().wrapping_add(place.offset)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_is_symmetric(address: *const u8, call: &Call) -> bool {
    call.run(|job| Ok(Place::find(job, address, 0).is_some() || job.statics.is_constant(address, 0)))
}
