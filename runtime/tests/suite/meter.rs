//! The suite's allocator, which keeps count for each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

struct Meter;

#[global_allocator]
static METER: Meter = Meter;

thread_local! {
    /// The bytes that this thread has allocated less those that it has freed.
    pub static HELD: Cell<isize> = const { Cell::new(0) };
    /// The largest request of this thread.
    pub static LARGEST: Cell<usize> = const { Cell::new(0) };
}

fn count(old: usize, new: usize) {
    HELD.set(HELD.get().wrapping_add_unsigned(new).wrapping_sub_unsigned(old));
    LARGEST.set(LARGEST.get().max(new));
}

// SAFETY: the system's allocator does all the work, under the same contract.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(0, layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        count(layout.size(), len);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, len) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), 0);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
