//! An allocator that charges each block to the PE that asked for it, until it is freed by any.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What a PE holds, and the most that it has held.
#[derive(Default)]
pub struct Account {
    held: AtomicUsize,
    peak: AtomicUsize,
}

thread_local! {
    static ACCOUNT: Cell<Option<&'static Account>> = const { Cell::new(None) };
}

impl Account {
    /// Charges what this thread allocates from now on to a new account.
    pub fn open() -> &'static Self {
        let account = &*Box::leak(Box::<Self>::default());
        ACCOUNT.set(Some(account));
        account
    }

    pub fn forget_peak(&self) {
        self.peak.store(self.held.load(Relaxed), Relaxed);
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

struct Meter;

#[global_allocator]
static METER: Meter = Meter;

type Owner = Option<&'static Account>;

/// The layout of a block with its owner after it.
fn with_owner(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size() + size_of::<Owner>(), layout.align()).ok()
}

// SAFETY: the system's allocator does the work, on blocks that are longer than those asked for.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty.
        let block = with_owner(layout).map_or(std::ptr::null_mut(), |whole| unsafe { System.alloc(whole) });
        if !block.is_null() {
            if let Some(Account { held, peak }) = ACCOUNT.get() {
                peak.fetch_max(held.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
            }
            // SAFETY: the block has room for it there.
            unsafe { block.add(layout.size()).cast::<Owner>().write_unaligned(ACCOUNT.get()) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made the block with this layout, and wrote its owner there.
        unsafe {
            let owner = block.add(layout.size()).cast::<Owner>().read_unaligned();
            owner.inspect(|account| _ = account.held.fetch_sub(layout.size(), Relaxed));
            System.dealloc(block, with_owner(layout).unwrap_unchecked());
        }
    }
}
