//! The trap in a registration cache, such as libfabric's or UCX's.
//!
//! Such a cache keeps a registration, with its pages, after its owner has ended it, and hands it out again for the same
//! addresses. It hears of the pages that the C library gives up, but not of a hole punched in a shared file. Puts then
//! land in pages that nobody else can see. Here a registration that would be stale is refused instead.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::param::page_size;

use crate::{Error, Result, racy};

/// The numbers of the shared pages that a cache holds.
type Pages = Mutex<BTreeSet<usize>>;

/// Every cache of the process, as a real memory monitor has them.
static CACHES: Mutex<Vec<Weak<Pages>>> = Mutex::new(Vec::new());

pub(super) struct Cache(Arc<Pages>);

impl Cache {
    pub(super) fn new() -> Self {
        let (pages, mut caches) = (Arc::default(), CACHES.lock());
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&pages));
        Self(pages)
    }

    /// Takes hold of the pages under a new registration. Fails if one that it held there has been replaced unseen.
    ///
    /// # Safety
    /// The memory must be readable.
    pub(super) unsafe fn pin(&self, base: NonNull<u8>, len: usize) -> Result<()> {
        let mut held = self.0.lock();
        let (pages, before) = (pages_of(base, len), mapped_shared(base, len));
        for page in pages.clone() {
            let offset = (page * page_size()).saturating_sub(base.addr().get());
            // SAFETY: one byte of the caller's memory. Reading it maps its page, which then stays mapped.
            unsafe { racy::copy(base.as_ptr().add(offset), std::hint::black_box(&mut 0), 1) };
        }
        let after = mapped_shared(base, len);
        if after.iter().any(|page| held.contains(page) && !before.contains(page)) {
            return Err(Error::Corrupt(
                "a cached registration has outlived its pages, so puts would be lost; give shared pages back with \
                 `madvise(MADV_REMOVE)` of the C library, which registration caches watch"
                    .into(),
            ));
        }
        held.retain(|page| !pages.contains(page));
        held.extend(after);
        Ok(())
    }
}

/// Tells every cache that these pages are going.
pub(crate) fn invalidate(base: NonNull<u8>, len: usize) {
    let pages = pages_of(base, len);
    for cache in CACHES.lock().iter().filter_map(Weak::upgrade) {
        cache.lock().retain(|page| !pages.contains(page));
    }
}

fn pages_of(base: NonNull<u8>, len: usize) -> std::ops::Range<usize> {
    let (start, size) = (base.addr().get(), page_size());
    if len == 0 { 0..0 } else { start / size..(start + len).div_ceil(size) }
}

/// The pages of a range that belong to a file and have an entry in the page tables, which a hole in the file removes.
fn mapped_shared(base: NonNull<u8>, len: usize) -> BTreeSet<usize> {
    const PRESENT_AND_SHARED: u64 = 1 << 63 | 1 << 61;
    let pages = pages_of(base, len);
    let mut entries = vec![[0; 8]; pages.len()];
    // Without the kernel's table, no page looks shared, and nothing is refused.
    let _ = File::open("/proc/self/pagemap")
        .and_then(|table| table.read_exact_at(entries.as_flattened_mut(), 8 * pages.start as u64));
    let is_set = |entry: &[u8; 8]| u64::from_ne_bytes(*entry) & PRESENT_AND_SHARED == PRESENT_AND_SHARED;
    pages.zip(entries).filter(|(_, entry)| is_set(entry)).map(|(page, _)| page).collect()
}
