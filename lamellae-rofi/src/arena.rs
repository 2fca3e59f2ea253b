//! The one piece of memory that ROFI knows, and the segments that are cut from it.
//!
//! ROFI allocates only collectively, and blocks while it does. So every PE takes the same amount once, and touches a page
//! only when it needs it. A place in any PE's memory is then an offset.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};

use lamellae_core::backend::Ranges;
use lamellae_core::{Error, Result, Segment, SegmentId, SegmentTable};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, mremap_fixed, munmap};
use rustix::param::page_size;

const SETTING: &str = "LAMELLAE_ROFI_ARENA (`Options::arena`)";

/// A private mapping, which is unmapped when this is dropped.
pub(crate) struct Arena {
    base: NonNull<u8>,
    pub(crate) len: usize,
}

// SAFETY: the mapping belongs to no thread, and reaching it takes `unsafe`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

/// # Safety
/// With [`MapFlags::FIXED`], the range must be the caller's to replace.
unsafe fn map(at: *mut u8, len: usize, flags: MapFlags) -> rustix::io::Result<*mut c_void> {
    // SAFETY: the caller's promise.
    unsafe { mmap_anonymous(at.cast(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | flags) }
}

impl Arena {
    /// Maps `len` bytes just as ROFI does.
    pub(crate) fn new(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks the place.
        let base = unsafe { map(ptr::null_mut(), len, MapFlags::empty()) }.map_err(|errno| Error::OutOfMemory {
            requested: len,
            detail: format!("ROFI's arena cannot be mapped ({errno}); lower {SETTING}, or raise `ulimit -v`"),
        })?;
        Ok(Self { base: NonNull::new(base.cast()).expect("a mapping has an address"), len })
    }

    /// # Safety
    /// This must be a fresh private mapping that nobody else will unmap.
    pub(crate) unsafe fn adopt(base: NonNull<u8>, len: usize) -> Self {
        Self { base, len }
    }

    /// The address of `offset` on this PE. ROFI takes the same address for that offset on any PE.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset < self.len);
        self.base.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and whatever calls ROFI or points into it holds the value.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// The segments of this PE, each with the range of the arena that it takes.
pub(crate) struct Segments {
    free: Ranges,
    pub(crate) table: SegmentTable<Range<usize>>,
}

impl Segments {
    /// Hands out `range`, which starts and ends on a page.
    pub(crate) fn new(range: Range<usize>) -> Self {
        let mut free = Ranges::default();
        free.give_back(range);
        Self { free, table: SegmentTable::default() }
    }

    fn take(&mut self, arena: &Arena, len: usize) -> Result<Range<usize>> {
        let pages = len.max(1).checked_next_multiple_of(page_size());
        pages.and_then(|len| self.free.take(len, page_size()).map(|start| start..start + len)).ok_or_else(|| {
            let longest = self.free.iter().map(|free| free.len()).max().unwrap_or(0);
            let detail = format!(
                "ROFI's arena of {} bytes cannot grow, and its longest free range is {longest}; raise {SETTING}",
                arena.len
            );
            Error::OutOfMemory { requested: len, detail }
        })
    }

    fn insert(&mut self, base: NonNull<u8>, len: usize, range: Range<usize>) -> Segment {
        self.table.insert(base, len, [range.start.to_le_bytes(), len.to_le_bytes()].concat(), range)
    }

    pub(crate) fn create(&mut self, arena: &Arena, len: usize) -> Result<Segment> {
        let range = self.take(arena, len)?;
        Ok(self.insert(NonNull::new(arena.at(range.start)).expect("it is inside the arena"), range.len(), range))
    }

    /// ROFI cannot register memory. A shared mapping can be mapped a second time, though, inside the arena; and the TCP
    /// providers know memory only by its addresses.
    ///
    /// # Safety
    /// The memory must be valid.
    pub(crate) unsafe fn alias(&mut self, arena: &Arena, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // `mremap` would extend the first mapping, whatever follows it.
        if !is_one_mapping(base.addr().get(), len)? {
            return Err(Error::Unsupported(
                "registering memory that spans several mappings; use `create_segment`".into(),
            ));
        }
        let range = self.take(arena, len)?;
        // SAFETY: an old length of zero leaves the caller's mapping alone. The copy is made elsewhere first, so that a
        // refusal leaves no hole in the arena, and then replaces a range that nothing uses.
        let moved = unsafe {
            mremap(base.as_ptr().cast(), 0, range.len(), MremapFlags::MAYMOVE).and_then(|copy| {
                mremap_fixed(copy, range.len(), range.len(), MremapFlags::MAYMOVE, arena.at(range.start).cast())
                    .inspect_err(|_| _ = munmap(copy, range.len()))
            })
        };
        let Err(errno) = moved else { return Ok(self.insert(base, len, range)) };
        self.free.give_back(range);
        Err(match errno {
            rustix::io::Errno::INVAL => Error::Unsupported(
                "registering memory that is not a page-aligned shared mapping; use `create_segment`".into(),
            ),
            errno => Error::os("mremap", errno),
        })
    }

    /// # Safety
    /// Nothing may use the segment afterwards.
    pub(crate) unsafe fn destroy(&mut self, arena: &Arena, id: SegmentId) {
        let Some((_, range)) = self.table.remove(id) else { return };
        // SAFETY: the range was this segment's. Fresh pages free the old ones, end an alias, and read as zeroes.
        if unsafe { map(arena.at(range.start), range.len(), MapFlags::FIXED) }.is_ok() {
            self.free.give_back(range);
        }
    }
}

/// Whether a single mapping covers the `len` bytes at `address`.
fn is_one_mapping(address: usize, len: usize) -> Result<bool> {
    let maps = std::fs::read("/proc/self/maps").map_err(|error| Error::os("reading /proc/self/maps", error))?;
    let bounds = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let covers = |mapping: Range<usize>| mapping.contains(&address) && len <= mapping.end - address;
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(bounds).any(covers))
}

/// The range that a segment's key names.
pub(crate) fn parse_key(key: &[u8]) -> Option<Range<usize>> {
    let ([start, len], []) = key.as_chunks() else { return None };
    let start = usize::from_le_bytes(*start);
    Some(start..start.checked_add(usize::from_le_bytes(*len))?)
}
