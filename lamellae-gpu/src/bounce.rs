//! A ring of pinned memory, handed out and taken back in the same order.

use lamellae_core::Result;

use crate::{Device, DevicePtr, Pinned};

/// Every piece starts on a cache line.
const GRAIN: usize = 64;

/// A long copy goes in pieces of at most this, so that the CPU fills one while the device drains another.
const LARGEST_PIECE: usize = 512 << 10;

pub(crate) struct Bounce {
    memory: Pinned,
    len: usize,
    head: usize,
    used: usize,
}

impl Bounce {
    pub(crate) fn new(device: &Device, len: usize) -> Result<Self> {
        let len = len.max(4096) / (4 * GRAIN) * (4 * GRAIN);
        Ok(Self { memory: device.allocate_pinned(len)?, len, head: 0, used: 0 })
    }

    /// Room for some of `wanted` bytes, and for how many; `None` if the ring is full.
    pub(crate) fn take(&mut self, wanted: usize) -> Option<(DevicePtr, usize)> {
        if self.used == 0 || self.head == self.len {
            self.head = 0;
        }
        let room = (self.len - self.used).min(self.len - self.head).min(self.len / 4).min(LARGEST_PIECE);
        let (start, len) = (self.memory.device_ptr() + self.head as u64, wanted.min(room));
        self.head += len.next_multiple_of(GRAIN);
        self.used += len.next_multiple_of(GRAIN);
        (len > 0).then_some((start, len))
    }

    /// Takes back the oldest piece, which held `len` bytes.
    pub(crate) fn give_back(&mut self, len: usize) {
        self.used -= len.next_multiple_of(GRAIN);
    }
}
