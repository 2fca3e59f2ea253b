//! Collectives through memory that every member of a group maps.
//!
//! Each member owns a control block in its arena. A collective is a series of steps, each of which is a flat barrier: a
//! member posts the step's number in a slot of its block, and waits until all the others have. Two slots alternate, which
//! is enough because no member can get two steps ahead.
//!
//! | Offset in a block | Holds | Reserved |
//! |---|---|---|
//! | 0 | The two slots, and the `WAITING` flag | From the start |
//! | `SCRATCH` | The scratch area of [`reduce`] | At first use |
//! | `BUFFERS` | The two buffers of [`exchange`], and of a medium all-reduce | At first use |

mod exchange;
mod reduce;

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::task::Poll;

use lamellae_core::backend::{copy, prefetch};
use lamellae_core::{AllReduce, Collectives, Error, Pe, Result, Verdict};

use crate::node::Node;
use crate::prefetch::prefetch_for_write;

const CACHE_LINE: usize = 64;
/// A member that awaits a post of up to so many lines fetches them all at each look, so that their misses overlap. With more, it
/// would take lines away while they are still being written.
const WATCHED_LINES: usize = 5;

const SMALL: usize = 1008;
const CHUNK: usize = 128 << 10;
/// Where a block says that its owner is waiting for a step, and so wants to be woken if it sleeps.
const WAITING: usize = 2 * size_of::<Slot>();
const SCRATCH: usize = 4096;
const BUFFERS: usize = SCRATCH + CHUNK;
const BLOCK: usize = BUFFERS + 2 * CHUNK;

/// Data is reduced in pieces of this size, which stay in the first cache.
const PIECE: usize = 2048;

#[repr(C, align(128))]
struct Slot {
    step: AtomicU32,
    body: UnsafeCell<Body>,
}

#[repr(C, packed(4))]
struct Body {
    /// Whether the member has reserved the memory that this collective needs.
    has_memory: u32,
    signature: u64,
    data: [u8; SMALL],
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    /// Waiting for every member to have copied in the chunk that starts here.
    Copied(usize),
    /// Waiting for every member to have reduced its share of the chunk that starts here.
    Reduced(usize),
}

/// One member's part in the collectives of a group.
pub(crate) struct Group {
    node: Arc<Node>,
    members: Vec<Pe>,
    rank: usize,
    offset: usize,
    /// Every member's block, once connected.
    blocks: Vec<NonNull<u8>>,
    has_scratch: bool,
    has_buffers: bool,
    step: u32,
    /// How many cache lines its latest post to each slot filled.
    lines: [usize; 2],
    /// How many members, in order, are known to have posted the current step.
    arrived: usize,
    has_fenced: bool,
    phase: Phase,
    /// What it last posted. A peer's read may take the slot's line out of this core's cache, so it never reads that back.
    posted: Body,
}

// SAFETY: the pointers are into mappings that `node` keeps, and nothing here belongs to a thread.
unsafe impl Send for Group {}

impl Group {
    pub(crate) fn new(node: Arc<Node>, members: &[Pe], rank: usize) -> Result<Self> {
        let offset = node.space.take(BLOCK, SCRATCH)?;
        let (members, blocks) = (members.to_vec(), Vec::new());
        Ok(Self {
            node,
            members,
            rank,
            offset,
            blocks,
            has_scratch: false,
            has_buffers: false,
            step: 0,
            lines: [0; 2],
            arrived: 0,
            has_fenced: true,
            phase: Phase::Idle,
            posted: Body { has_memory: 0, signature: 0, data: [0; SMALL] },
        })
    }

    fn slot(&self, rank: usize) -> &Slot {
        self.slot_at(rank, self.step)
    }

    fn slot_at(&self, rank: usize, step: u32) -> &Slot {
        // SAFETY: a block begins with two reserved slots, which are valid for any bytes.
        unsafe { self.blocks[rank].cast::<Slot>().add(step as usize % 2).as_ref() }
    }

    fn waiting(&self, rank: usize) -> &AtomicBool {
        // SAFETY: a reserved byte of the block, which began as zero and is only used as this flag.
        unsafe { self.blocks[rank].add(WAITING).cast().as_ref() }
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.rank;
        (0..self.members.len()).filter(move |&rank| rank != me)
    }

    fn post(&mut self, has_memory: bool, signature: u64, data: &[u8]) {
        assert!(data.len() <= SMALL);
        (self.step, self.arrived, self.has_fenced) = (self.step.wrapping_add(1), 0, false);
        self.lines[self.step as usize % 2] = (size_of::<Slot>() - SMALL + data.len()).div_ceil(CACHE_LINE);
        let slot = self.slot(self.rank);
        let body = slot.body.get();
        // SAFETY: this member owns the slot, and every other finished reading it before posting the last step.
        unsafe {
            if !data.is_empty() {
                (&raw mut (*body).data).cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len());
            }
            ((*body).has_memory, (*body).signature) = (has_memory.into(), signature);
        }
        slot.step.store(self.step, Release);
        self.waiting(self.rank).store(true, Relaxed);
        (self.posted.has_memory, self.posted.signature) = (has_memory.into(), signature);
        if !data.is_empty() {
            self.posted.data[..data.len()].copy_from_slice(data);
        }
    }

    fn has_posted(&self, rank: usize) -> bool {
        rank == self.rank || self.slot(rank).step.load(Acquire) == self.step
    }

    /// The cache lines after the first that a post of `step` fills in the slot of `rank`, if it is as long as this member's was.
    #[inline(always)]
    fn data_lines(&self, rank: usize, step: u32) -> impl Iterator<Item = *const u8> + use<> {
        let slot = std::ptr::from_ref(self.slot_at(rank, step)).cast::<u8>();
        (1..self.lines[step as usize % 2]).map(move |line| slot.wrapping_add(line * CACHE_LINE))
    }

    #[inline(always)]
    fn count_arrivals(&mut self) -> bool {
        while self.arrived < self.members.len() && self.has_posted(self.arrived) {
            self.arrived += 1;
        }
        let is_complete = self.arrived == self.members.len();
        if !is_complete && (2..=WATCHED_LINES).contains(&self.lines[self.step as usize % 2]) {
            self.data_lines(self.arrived, self.step).for_each(prefetch);
        }
        is_complete
    }

    /// Whether everybody has posted.
    ///
    /// Each member makes a fence after its post. Whoever's comes last then sees every post, and wakes the sleepers; one
    /// that arms its doorbell after that sees every post too. So a member that has had to wait wakes nobody.
    #[inline(always)]
    fn all_posted(&mut self) -> bool {
        // The first look comes before the fence, so that its cache misses overlap that of the post.
        let mut is_complete = self.count_arrivals();
        if !std::mem::replace(&mut self.has_fenced, true) {
            fence(SeqCst);
            is_complete = self.count_arrivals();
            if is_complete {
                self.wake_others();
            }
        }
        if is_complete {
            self.waiting(self.rank).store(false, Relaxed);
            // Everybody has finished with the other slot, which takes the next post.
            prefetch_for_write(self.slot_at(self.rank, self.step.wrapping_add(1)));
            self.data_lines(self.rank, self.step.wrapping_add(1)).for_each(prefetch_for_write);
        }
        is_complete
    }

    fn wake_others(&self) {
        for rank in self.others() {
            // A PE that is not waiting here may still have armed its doorbell, for a thread that has no use for this.
            if let Ok(inbox) = self.node.inbox(self.members[rank])
                && inbox.header().bell.is_armed()
                && self.waiting(rank).load(SeqCst)
            {
                inbox.header().bell.ring();
            }
        }
    }

    /// What `rank` posted in the current step, which it must have posted.
    fn body(&self, rank: usize) -> &Body {
        if rank == self.rank {
            return &self.posted;
        }
        // SAFETY: the owner writes this slot again only after this member's next post, which needs `&mut self`.
        unsafe { &*self.slot(rank).body.get() }
    }

    /// Whether every member has reserved the memory that the current collective needs. All must have posted.
    fn all_have_memory(&self) -> bool {
        (0..self.members.len()).all(|rank| self.body(rank).has_memory != 0)
    }

    fn finish(&mut self, verdict: Verdict) -> Poll<Verdict> {
        self.phase = Phase::Idle;
        Poll::Ready(verdict)
    }
}

impl Collectives for Group {
    fn key(&self) -> Vec<u8> {
        self.offset.to_le_bytes().to_vec()
    }

    unsafe fn connect(&mut self, keys: &[&[u8]]) -> Result<()> {
        let block = |(rank, &pe): (usize, &Pe)| {
            let offset = usize::from_le_bytes((*keys.get(rank)?).try_into().ok()?);
            self.node.arena(pe).ok()?.range(offset, BLOCK).filter(|_| offset % SCRATCH == 0)
        };
        let blocks = self.members.iter().enumerate().map(block).collect::<Option<_>>();
        self.blocks = blocks.ok_or_else(|| Error::Corrupt("the keys do not name a block on each member".into()))?;
        Ok(())
    }

    fn poll_all_reduce(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict> {
        self.all_reduce(call)
    }

    fn poll_broadcast(&mut self, root: usize, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        self.broadcast(root, input, output)
    }

    fn poll_all_gather(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        self.all_gather(input, output)
    }

    fn poll_all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        self.all_to_all(input, output)
    }

    fn steps(&self) -> Option<u64> {
        Some(self.step.into())
    }

    fn missing(&self) -> Vec<Pe> {
        self.others().filter(|&rank| !self.has_posted(rank)).map(|rank| self.members[rank]).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // In the middle of a collective the others may still write to it, so it then goes with the arena.
        if matches!(self.phase, Phase::Idle) {
            self.node.give_back(self.offset);
        }
    }
}
