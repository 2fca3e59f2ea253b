//! A fixed pool of provider contexts and staging buffers, shared by all peers.

use std::ffi::c_void;

use lamellae_core::backend::wire;
use lamellae_core::{Mapping, Result};

use crate::endpoint::{Endpoint, Local};
use crate::ffi;
use crate::memory;

/// The buffer size of the many slots that carry atomics, short transfers and operations on the caller's own buffer.
pub(crate) const SMALL: usize = 256;

const RECEIVES: usize = 32;
const LARGES: usize = 48;
const SMALLS: usize = 512;
/// The most operations in flight at once.
pub(crate) const COUNT: usize = RECEIVES + LARGES + SMALLS;

const CONTEXT: usize = size_of::<ffi::fi_context2>();

/// Slots are numbered: receives, then large, then small. The memory holds all their contexts, then their buffers.
pub(crate) struct Slots {
    memory: Mapping,
    desc: *mut c_void,
    /// The buffer size of the slots that carry whole messages.
    pub(crate) large_size: usize,
    large: Vec<usize>,
    small: Vec<usize>,
    /// Receive slots that the provider does not hold.
    pub(crate) unposted: Vec<usize>,
}

// SAFETY: the descriptor is only ever handed back to the endpoint, which is `Send`.
unsafe impl Send for Slots {}

impl Slots {
    pub(crate) fn new(endpoint: &mut Endpoint) -> Result<Self> {
        let (limits, large_size) = (endpoint.limits, wire::HEADER + endpoint.limits.max_message);
        let memory = Mapping::new(Self::offset(COUNT, large_size))?;
        if limits.needs_local_regions {
            memory::prepare(&limits, memory.base(), memory.size())?;
            // SAFETY: the engine drops the endpoint before the slots.
            unsafe { endpoint.register(memory.base().as_ptr(), memory.size(), false) }?;
        }
        Ok(Self {
            desc: endpoint.desc(memory.base().as_ptr(), memory.size()).unwrap_or_default(),
            memory,
            large_size,
            large: (RECEIVES..RECEIVES + LARGES).collect(),
            small: (RECEIVES + LARGES..COUNT).take(limits.transmit_depth.max(1)).collect(),
            unposted: (0..RECEIVES).take(limits.receive_depth.max(1)).collect(),
        })
    }

    fn offset(slot: usize, large_size: usize) -> usize {
        let stride = large_size.next_multiple_of(64);
        COUNT * CONTEXT + slot.min(RECEIVES + LARGES) * stride + slot.saturating_sub(RECEIVES + LARGES) * SMALL
    }

    pub(crate) fn is_receive(slot: usize) -> bool {
        slot < RECEIVES
    }

    /// A free slot with room for `len` bytes, which is at most the large size.
    pub(crate) fn take(&mut self, len: usize) -> Option<usize> {
        if len <= SMALL { self.small.pop() } else { self.large.pop() }
    }

    pub(crate) fn give_back(&mut self, slot: usize) {
        match slot {
            _ if Self::is_receive(slot) => self.unposted.push(slot),
            _ if slot < RECEIVES + LARGES => self.large.push(slot),
            _ => self.small.push(slot),
        }
    }

    /// The slot's context, and the first `len` bytes of its buffer, which is aligned to 64.
    pub(crate) fn local(&self, slot: usize, len: usize) -> Local {
        let at = |offset| self.memory.base().as_ptr().wrapping_add(offset);
        Local {
            base: at(Self::offset(slot, self.large_size)),
            len,
            desc: self.desc,
            context: at(slot * CONTEXT).cast(),
        }
    }

    /// The slot that a completion names, if it names one.
    pub(crate) fn of_context(&self, context: *mut c_void) -> Option<usize> {
        Some(context.addr().checked_sub(self.memory.base().addr().get())? / CONTEXT).filter(|&slot| slot < COUNT)
    }
}
