//! The symmetric heap. Every PE makes the same calls in the same order, so each works out the same offsets by itself.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ptr::null_mut;

use lamellae::raw::Signature;
use lamellae::{Error, Result};
use lamellae_core::backend::{Ranges, print_line};

use crate::address::{Area, GRANULE, Place, expect_heap_at};
use crate::call::{Call, invalid};
use crate::job::Job;
use crate::{collective, exit};

/// Blocks never share a cache line.
const GRAIN: usize = 64;

/// The least that the heap grows by.
const SMALLEST_CHUNK: usize = 1 << 20;

/// Empty chunks are kept for the next blocks, up to this many bytes. The others go back to the runtime.
const KEPT: usize = 64 << 20;

/// A block's length is a multiple of its alignment, up to this. The gaps between such blocks would slow every search.
const PADDED: usize = 4096;

struct Chunk {
    area: Box<Area>,
    align: usize,
    free: Ranges,
    /// Nothing from here on was ever handed out, so it is still zero.
    untouched: usize,
}

impl Chunk {
    fn is_empty(&self) -> bool {
        self.free.iter().next() == Some(0..self.area.len)
    }
}

#[derive(Default)]
pub(crate) struct Heap {
    /// Oldest first.
    chunks: Vec<Chunk>,
    chunks_made: u64,
    /// The length of each block, by its address.
    blocks: BTreeMap<usize, usize>,
}

impl Heap {
    /// Takes a block from the chunks that there are, and returns it with how many of its first bytes may not be zero.
    fn take(&mut self, len: usize, align: usize) -> Option<(*mut u8, usize)> {
        self.chunks.iter_mut().filter(|chunk| chunk.align >= align).find_map(|chunk| {
            let offset = chunk.free.take(len, align)?;
            let dirty = chunk.untouched.saturating_sub(offset).min(len);
            chunk.untouched = chunk.untouched.max(offset + len);
            self.blocks.insert(chunk.area.start + offset, len);
            Some((std::ptr::with_exposed_provenance_mut(chunk.area.start + offset), dirty))
        })
    }

    /// Collective.
    fn grow(&mut self, job: &Job, len: usize, align: usize) -> Result<()> {
        self.trim(job, 0);
        let total: usize = self.chunks.iter().map(|chunk| chunk.area.len).sum();
        let align = align.max(GRANULE);
        let [roomy, tight] = [len.max(SMALLEST_CHUNK).max(total / 8), len].map(|len| len.next_multiple_of(GRANULE));
        let region = match job.world.region_aligned::<u8>(roomy, align) {
            Err(Error::OutOfMemory { .. }) if tight < roomy => job.world.region_aligned(tight, align),
            outcome => outcome,
        }?;
        let start = region.local().as_ptr()?.expect("a PE maps its own part").as_ptr().expose_provenance();
        expect_heap_at(start);
        let area = Area::new(region, start, job.statics.areas() + self.chunks_made)?;
        self.chunks_made += 1;
        self.chunks.push(Chunk { free: Ranges::new(area.len), area, align, untouched: 0 });
        Ok(())
    }

    /// Gives back the empty chunks, but for `kept` bytes of the newest.
    fn trim(&mut self, job: &Job, mut kept: usize) {
        for index in (0..self.chunks.len()).rev() {
            if !self.chunks[index].is_empty() {
                continue;
            }
            match kept.checked_sub(self.chunks[index].area.len) {
                Some(left) => kept = left,
                None => job.teams.forget_active_sets(self.chunks.remove(index).area.identities()),
            }
        }
    }

    /// Collective if the heap has to grow. If there is no memory, every PE gets that error.
    fn allocate(&mut self, job: &Job, size: usize, align: usize) -> Result<(*mut u8, usize)> {
        // No PE has an address space of this size, and sums of such lengths cannot overflow.
        let (len, align) =
            (size.min(1 << 60).next_multiple_of(align.clamp(GRAIN, PADDED)), align.clamp(GRAIN, 1 << 60));
        if let Some(block) = self.take(len, align) {
            return Ok(block);
        }
        self.grow(job, len, align).map(|()| self.take(len, align).expect("the new chunk has room"))
    }

    /// The length of the block at `address`, and its identity.
    fn block(&self, job: &Job, address: *mut u8) -> Result<(usize, i64)> {
        match self.blocks.get(&address.addr()).zip(Place::find(job, address, 0)) {
            Some((&len, place)) => Ok((len, place.identity() as i64)),
            None => invalid(format!("`ptr` is {address:p}, which did not come from `shmem_malloc` or is free already")),
        }
    }

    fn release(&mut self, job: &Job, address: *mut u8) {
        let len = self.blocks.remove(&address.addr()).expect("the block was checked");
        let index = self.chunks.iter().position(|chunk| chunk.area.place(address.addr(), len).is_some());
        let index = index.expect("a block lies in a chunk");
        let Chunk { area, free, .. } = &mut self.chunks[index];
        free.give_back(address.addr() - area.start..address.addr() - area.start + len);
        if self.chunks[index].is_empty() {
            self.trim(job, KEPT);
        }
    }
}

/// Has one PE say why all get `NULL`.
fn refuse<T>(job: &Job, call: &Call, size: usize, cause: impl Display) -> Option<T> {
    if job.world.my_pe() == 0 {
        print_line(&format!("lamellae: `{}` of {size} bytes returns NULL: {cause}", call.name()));
    }
    None
}

/// `None` if there was no memory for a block.
fn unless_full<T>(job: &Job, call: &Call, size: usize, block: Result<T>) -> Result<Option<T>> {
    match block {
        Err(error @ Error::OutOfMemory { .. }) => Ok(refuse(job, call, size, error)),
        block => block.map(Some),
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_allocate(count: usize, size: usize, align: usize, is_zeroed: bool, call: &Call) -> *mut u8 {
    call.run(|job| {
        let size = count.saturating_mul(size);
        if size == 0 {
            return Ok(null_mut());
        }
        let block = match align.is_power_of_two() {
            true => unless_full(job, call, size, job.heap.lock().allocate(job, size, align))?,
            false => refuse(job, call, size, format_args!("`alignment` is {align}, but must be a power of two")),
        };
        if let Some((first, dirty)) = block.filter(|_| is_zeroed) {
            // SAFETY: the block is new, and no peer may use it before the barrier.
            unsafe { first.write_bytes(0, dirty) };
        }
        collective::barrier(job, Signature::new("malloc", &["size", "alignment"], [size as i64, align as i64]))?;
        Ok(block.map_or(null_mut(), |(first, _)| first))
    })
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_free(address: *mut u8, call: &Call) {
    // A destructor may run when the heap has gone, or in a forked child.
    if address.is_null() || Job::get().is_none() || !exit::is_pe() {
        return;
    }
    call.run(|job| {
        let mut heap = job.heap.lock();
        let (len, identity) = heap.block(job, address)?;
        collective::barrier(job, Signature::new("free", &["padded size", "block id"], [len as i64, identity]))?;
        heap.release(job, address);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_reallocate(old: *mut u8, size: usize, call: &Call) -> *mut u8 {
    if old.is_null() || size == 0 {
        lamellae_free(old, call);
        return lamellae_allocate(1, size, 1, false, call);
    }
    call.run(|job| {
        let mut heap = job.heap.lock();
        let (len, identity) = heap.block(job, old)?;
        let signature = Signature::new("realloc", &["size", "block id"], [size as i64, identity]);
        collective::barrier(job, signature)?;
        if (len / 2..=len).contains(&size) {
            return Ok(old);
        }
        // A block that grows by little gets room to spare, so that many such steps copy it only a few times.
        let roomy = if size > len { size.max(len + len / 4) } else { size };
        let block = match heap.allocate(job, roomy, 1) {
            Err(Error::OutOfMemory { .. }) if size < roomy => heap.allocate(job, size, 1),
            outcome => outcome,
        };
        let Some((new, _)) = unless_full(job, call, size, block)? else { return Ok(null_mut()) };
        // SAFETY: two different blocks, which no peer uses between the barriers.
        unsafe { new.copy_from_nonoverlapping(old, len.min(size)) };
        heap.release(job, old);
        collective::agree(&job.world, signature).map(|()| new)
    })
}
