//! The start of every arena: the PE's doorbell, its state, and a message ring for each lane.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use lamellae_core::{Error, Lane, Pe, Result, message_len};

use crate::doorbell::Doorbell;
use crate::prefetch::prefetch_for_write;
use crate::ring::{Capacity, Ends, Position};
use crate::sync::AtomicU32;

const UNIT: usize = 64;
const INLINE: usize = 116;
const LANES: usize = Lane::ALL.len();

/// All zeroes is a valid header.
#[repr(C)]
pub(crate) struct Header {
    pub(crate) bell: Doorbell,
    /// One more than the number of the first PE that was found to have failed.
    pub(crate) failed: AtomicUsize,
    /// The PE has begun an orderly shutdown, so its exit is no failure.
    pub(crate) leaving: AtomicBool,
    /// In the header of the host's first PE: when some PE should next look for dead ones, in milliseconds.
    pub(crate) next_check: AtomicU64,
    ends: [Ends; LANES],
}

/// A short message shares a cache line with its mark, so that it costs the receiver one miss.
#[repr(C, align(128))]
struct Slot {
    mark: AtomicU32,
    body: UnsafeCell<Body>,
}

#[repr(C)]
struct Body {
    from: u32,
    len: u32,
    inline: [u8; INLINE],
}

/// Where each lane's slots and units lie. It is the same in every arena of a job.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    lanes: [(Capacity, usize); LANES],
    pub(crate) max_message: usize,
    pub(crate) len: usize,
}

impl Layout {
    pub(crate) fn new(queue_size: usize) -> Self {
        let queue_size = queue_size.clamp(16 << 10, 64 << 20).next_power_of_two();
        let max_message = (queue_size / 4).min(lamellae_core::backend::wire::MAX_LONG_MESSAGE);
        let mut len = size_of::<Header>();
        let lanes = std::array::from_fn(|lane| {
            let bytes =
                if Lane::ALL[lane] == Lane::Barrier { (2 * max_message).next_power_of_two() } else { queue_size };
            let (slots, start) = (bytes / 1024, len);
            len += slots * size_of::<Slot>() + bytes;
            (Capacity { slots: slots as u32, units: (bytes / UNIT) as u32 }, start)
        });
        Self { lanes, max_message, len }
    }
}

/// One PE's inbox, as mapped here.
#[derive(Clone, Copy)]
pub(crate) struct Inbox<'a> {
    base: NonNull<u8>,
    layout: &'a Layout,
}

#[inline]
fn units_for(len: usize) -> u32 {
    if len <= INLINE { 0 } else { len.div_ceil(UNIT) as u32 }
}

impl<'a> Inbox<'a> {
    /// # Safety
    /// `base` must be page-aligned and point, for `'a`, to `layout.len` reserved bytes that began as zeroes and are
    /// used only as an inbox of this layout.
    #[inline]
    pub(crate) unsafe fn new(base: NonNull<u8>, layout: &'a Layout) -> Self {
        Self { base, layout }
    }

    #[inline]
    pub(crate) fn header(self) -> &'a Header {
        // SAFETY: the header comes first, is valid when zeroed, and holds only atomics.
        unsafe { self.base.cast().as_ref() }
    }

    #[inline]
    fn slot(self, lane: Lane, at: Position) -> &'a Slot {
        let (capacity, start) = self.layout.lanes[lane as usize];
        // SAFETY: the masked index is among the lane's slots, which are aligned and valid for any bytes.
        unsafe { self.base.add(start).cast::<Slot>().add((at.slot & (capacity.slots - 1)) as usize).as_ref() }
    }

    /// Where the bytes of a message of `len` that was placed at `at` go.
    #[inline]
    fn bytes(self, lane: Lane, at: Position, len: usize) -> *mut u8 {
        if len <= INLINE {
            // SAFETY: only an address is taken, inside the slot.
            return unsafe { &raw mut (*self.slot(lane, at).body.get()).inline }.cast();
        }
        let (capacity, start) = self.layout.lanes[lane as usize];
        let unit = (at.unit & (capacity.units - 1)) as usize;
        self.base.as_ptr().wrapping_add(start + capacity.slots as usize * size_of::<Slot>() + unit * UNIT)
    }

    /// Adds a message, and returns its length, or `None` if there is no room.
    #[inline]
    pub(crate) fn try_push(self, from: Pe, lane: Lane, parts: &[&[u8]]) -> Result<Option<usize>> {
        let len = message_len(parts, self.layout.max_message)?;
        let capacity = self.layout.lanes[lane as usize].0;
        let Some(at) = self.header().ends[lane as usize].reserve(units_for(len), capacity) else { return Ok(None) };
        let (slot, mut target) = (self.slot(lane, at), self.bytes(lane, at, len));
        // SAFETY: the reservation gives this thread the slot's body and `len` bytes at `target` until it publishes.
        unsafe {
            for part in parts {
                target.copy_from_nonoverlapping(part.as_ptr(), part.len());
                target = target.add(part.len());
            }
            (*slot.body.get()).from = from as u32;
            (*slot.body.get()).len = len as u32;
        }
        at.publish(&slot.mark);
        self.header().bell.ring();
        Ok(Some(len))
    }

    /// Readies the next slot for a push that is about to come, and returns the address of the slot after it.
    #[inline]
    pub(crate) fn prepare_push(self, lane: Lane) -> *const u8 {
        let tail = self.header().ends[lane as usize].tail();
        let [slot, next] = [tail, tail.after(0)].map(|at| std::ptr::from_ref(self.slot(lane, at)).cast::<u8>());
        prefetch_for_write(slot);
        prefetch_for_write(slot.wrapping_add(UNIT));
        next
    }

    /// Whether the next message is ready.
    #[inline]
    pub(crate) fn has_message(self, lane: Lane) -> bool {
        let head = self.header().ends[lane as usize].head();
        head.is_published(&self.slot(lane, head).mark)
    }

    /// Whether no message is ready or on its way.
    pub(crate) fn is_empty(self, lane: Lane) -> bool {
        self.header().ends[lane as usize].is_empty()
    }

    /// Lends the next message to `sink`, if it is ready. The message is used up even if `sink` panics.
    ///
    /// # Safety
    /// No other call to this on the same lane may be under way.
    #[inline]
    pub(crate) unsafe fn try_pop(self, lane: Lane, pes: usize, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        struct Release<'a>(&'a Ends, Position, u32);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.release(self.1, self.2);
            }
        }

        let ends = &self.header().ends[lane as usize];
        let head = ends.head();
        let slot = self.slot(lane, head);
        if !head.is_published(&slot.mark) {
            return Ok(false);
        }
        // SAFETY: a published body belongs to the one receiver.
        let (from, len) = unsafe { ((*slot.body.get()).from as Pe, (*slot.body.get()).len as usize) };
        if from >= pes || len > self.layout.max_message {
            return Err(Error::Corrupt(format!("a message claims {len} bytes from PE {from}")));
        }
        let at = head.place(units_for(len), self.layout.lanes[lane as usize].0);
        let _release = Release(ends, at, units_for(len));
        // SAFETY: `place` keeps a message of a checked length inside the area, and nobody writes it until its release.
        sink(from, unsafe { std::slice::from_raw_parts(self.bytes(lane, at, len), len) });
        Ok(true)
    }
}
