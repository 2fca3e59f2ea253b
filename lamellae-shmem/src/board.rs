//! Barrier and all-reduce through memory that every member of a group maps.
//!
//! Each member owns a *board*. A collective is a series of steps; in each, a member posts a notice
//! on its board and waits for the notices of all the others. Two notices alternate, which is enough because nobody can
//! get two steps ahead.
//!
//! A small all-reduce is one step, with the data in the notice. A large one goes chunk by chunk through the board's
//! scratch areas: each member offers the others their shares of the chunk (one step), reduces its own share and writes
//! the result over each offer (a second step), and copies the results from its own area. Writing to the lines that were
//! just read moves each line between two caches twice, where a separate area would take four moves.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::task::Poll;

use lamellae_core::{AllReduce, Collectives, Combine, Error, Pe, Result, Verdict};

use crate::node::Node;

const SMALL: usize = 1008;
const CHUNK: usize = 128 << 10;
/// Where a board says that its owner is waiting for a step, and so wants to be woken if it sleeps.
const WAITING: usize = 2 * size_of::<Notice>();
const SCRATCH: usize = 4096;
const BOARD: usize = SCRATCH + CHUNK;

/// Scratch data is copied and reduced in pieces of this size, which stay in the first cache. They are also too short for
/// the C library's `rep movsb`, which is several times slower on some CPUs when the two ends are not equally aligned.
const PIECE: usize = 2048;

#[repr(C, align(128))]
struct Notice {
    step: AtomicU32,
    body: UnsafeCell<Body>,
}

#[repr(C, packed(4))]
struct Body {
    /// Whether the member has its scratch area.
    able: u32,
    signature: u64,
    data: [u8; SMALL],
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    /// Waiting after the offers for the chunk that starts here; a small all-reduce has only this phase.
    Offered(usize),
    /// Waiting after the result for the chunk that starts here.
    Reduced(usize),
}

pub(crate) struct Board {
    node: Arc<Node>,
    members: Vec<Pe>,
    rank: usize,
    offset: usize,
    /// Every member's board, once connected.
    boards: Vec<NonNull<u8>>,
    has_scratch: bool,
    step: u32,
    /// How many members, in order, are known to have posted the current step.
    arrived: usize,
    phase: Phase,
}

// SAFETY: the pointers are into mappings that `node` keeps, and nothing here belongs to a thread.
unsafe impl Send for Board {}

impl Board {
    pub(crate) fn new(node: Arc<Node>, members: &[Pe], rank: usize) -> Result<Self> {
        let offset = node.space.take(BOARD, SCRATCH)?;
        let (members, boards) = (members.to_vec(), Vec::new());
        Ok(Self { node, members, rank, offset, boards, has_scratch: false, step: 0, arrived: 0, phase: Phase::Idle })
    }

    fn notice(&self, rank: usize) -> &Notice {
        // SAFETY: a board begins with two reserved notices, which are valid for any bytes.
        unsafe { self.boards[rank].cast::<Notice>().add(self.step as usize % 2).as_ref() }
    }

    fn waiting(&self, rank: usize) -> &AtomicBool {
        // SAFETY: a reserved byte of the board, which began as zero and is only used as this flag.
        unsafe { self.boards[rank].add(WAITING).cast().as_ref() }
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.rank;
        (0..self.members.len()).filter(move |&rank| rank != me)
    }

    fn post(&mut self, signature: u64, data: &[u8]) {
        assert!(data.len() <= SMALL);
        (self.step, self.arrived) = (self.step.wrapping_add(1), 0);
        let notice = self.notice(self.rank);
        let body = notice.body.get();
        // SAFETY: this member owns the notice, and every other finished reading it before posting the last step.
        unsafe {
            if !data.is_empty() {
                (&raw mut (*body).data).cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len());
            }
            ((*body).able, (*body).signature) = (self.has_scratch.into(), signature);
        }
        notice.step.store(self.step, Release);
    }

    fn has_posted(&self, rank: usize) -> bool {
        rank == self.rank || self.notice(rank).step.load(Acquire) == self.step
    }

    /// Whether everybody has posted. Whoever sees that wakes the others, so a sleeper is woken once per step.
    fn all_posted(&mut self) -> bool {
        while self.arrived < self.members.len() {
            if !self.has_posted(self.arrived) {
                self.waiting(self.rank).store(true, Relaxed);
                return false;
            }
            self.arrived += 1;
        }
        fence(SeqCst);
        self.waiting(self.rank).store(false, Relaxed);
        for rank in self.others() {
            // A PE that is not waiting here may still have armed its doorbell, for a thread that has no use for this.
            if let Ok(inbox) = self.node.inbox(self.members[rank])
                && inbox.header().bell.is_armed()
                && self.waiting(rank).load(SeqCst)
            {
                inbox.header().bell.ring();
            }
        }
        true
    }

    /// What `rank` posted in the current step, which it must have posted.
    fn body(&self, rank: usize) -> &Body {
        // SAFETY: the owner writes this notice again only after this member's next post, which needs `&mut self`.
        unsafe { &*self.notice(rank).body.get() }
    }

    /// A range of the scratch area of `rank`.
    fn scratch(&self, rank: usize, range: &Range<usize>) -> *mut [u8] {
        assert!(range.end <= CHUNK);
        std::ptr::slice_from_raw_parts_mut(self.boards[rank].as_ptr().wrapping_add(SCRATCH + range.start), range.len())
    }

    /// The chunk that begins at `start`, and a function from a rank to its share of that chunk.
    fn shares(&self, call: &AllReduce<'_>, start: usize) -> (Range<usize>, impl Fn(usize) -> Range<usize> + use<>) {
        let (element, members) = (call.element, self.members.len());
        let count = (call.data.len() - start).min(CHUNK) / element;
        let bound = move |rank: usize| count * rank / members * element;
        (start..start + count * element, move |rank| bound(rank)..bound(rank + 1))
    }

    fn offer(&mut self, call: &AllReduce<'_>, start: usize) {
        if !self.has_scratch {
            self.has_scratch = self.node.space.backing.reserve(self.offset + SCRATCH, CHUNK).is_ok();
        }
        let (chunk, share) = self.shares(call, start);
        let (input, mine) = (&call.input.unwrap_or(call.data)[chunk], share(self.rank));
        for range in [0..mine.start, mine.end..input.len()].into_iter().filter(|_| self.has_scratch) {
            // SAFETY: the area is reserved, and every member finished with it before posting its last result.
            copy(unsafe { &mut *self.scratch(self.rank, &range) }, &input[range]);
        }
        self.post(call.signature, &[]);
        self.phase = Phase::Offered(start);
    }

    fn reduce_share(&mut self, call: &mut AllReduce<'_>, start: usize) {
        let (chunk, share) = self.shares(call, start);
        let (mine, step) = (share(self.rank), (PIECE / call.element).max(1) * call.element);
        for piece in mine.clone().step_by(step).map(|at| at..mine.end.min(at + step)) {
            let result = &mut call.data[chunk.clone()][piece.clone()];
            if let Some(input) = call.input {
                result.copy_from_slice(&input[chunk.clone()][piece.clone()]);
            }
            // SAFETY: the owner reserved and filled the area before it posted, and leaves it until this member posts.
            let offer = |rank: usize| unsafe { &*self.scratch(rank % self.members.len(), &piece) };
            fold(call.combine, result, self.rank..self.rank + self.members.len(), &offer);
            for rank in self.others() {
                // SAFETY: as above, and the other members keep to their own shares.
                unsafe { &mut *self.scratch(rank, &piece) }.copy_from_slice(result);
            }
        }
        self.post(call.signature, &[]);
        self.phase = Phase::Reduced(start);
    }

    /// Copies the others' results, and returns the end of the chunk.
    fn collect(&self, call: &mut AllReduce<'_>, start: usize) -> usize {
        let (chunk, share) = self.shares(call, start);
        for rank in self.others() {
            // SAFETY: that member wrote its share before it posted, and leaves it until this member posts again.
            let result = unsafe { &*self.scratch(self.rank, &share(rank)) };
            copy(&mut call.data[chunk.clone()][share(rank)], result);
        }
        chunk.end
    }

    /// Every member folds the notices in rank order, and so gets the same bits.
    fn reduce_small(&self, call: &mut AllReduce<'_>) {
        let len = call.data.len();
        if len > 0 {
            call.data.copy_from_slice(&self.body(0).data[..len]);
            fold(call.combine, call.data, 0..self.members.len(), &|rank| &self.body(rank).data[..len]);
        }
    }

    fn finish(&mut self, verdict: Verdict) -> Poll<Verdict> {
        self.phase = Phase::Idle;
        Poll::Ready(verdict)
    }
}

/// Combines the offers of `ranks` into `result`, which holds the first. Many are combined pairwise, which keeps the
/// rounding error of floating-point numbers logarithmic.
fn fold<'a>(combine: Combine<'_>, result: &mut [u8], ranks: Range<usize>, offer: &impl Fn(usize) -> &'a [u8]) {
    if ranks.len() <= 8 {
        return ranks.skip(1).for_each(|rank| combine(result, offer(rank)));
    }
    let middle = ranks.start + ranks.len() / 2;
    let mut right = offer(middle).to_vec();
    fold(combine, result, ranks.start..middle, offer);
    fold(combine, &mut right, middle..ranks.end, offer);
    combine(result, &right);
}

fn copy(target: &mut [u8], source: &[u8]) {
    target.chunks_mut(PIECE).zip(source.chunks(PIECE)).for_each(|(target, source)| target.copy_from_slice(source));
}

impl Collectives for Board {
    fn key(&self) -> Vec<u8> {
        self.offset.to_le_bytes().to_vec()
    }

    unsafe fn connect(&mut self, keys: &[&[u8]]) -> Result<()> {
        let board = |(rank, &pe): (usize, &Pe)| {
            let offset = usize::from_le_bytes((*keys.get(rank)?).try_into().ok()?);
            self.node.arena(pe).ok()?.range(offset, BOARD).filter(|_| offset % SCRATCH == 0)
        };
        let boards = self.members.iter().enumerate().map(board).collect::<Option<_>>();
        self.boards = boards.ok_or_else(|| Error::Corrupt("the keys do not name a board on each member".into()))?;
        Ok(())
    }

    fn poll_all_reduce(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict> {
        let small = call.data.len() <= SMALL;
        loop {
            let phase = self.phase;
            match phase {
                Phase::Idle if small => {
                    self.post(call.signature, call.input.unwrap_or(call.data));
                    self.phase = Phase::Offered(0);
                }
                Phase::Idle => self.offer(call, 0),
                _ if !self.all_posted() => return Poll::Pending,
                Phase::Offered(0) if self.others().any(|rank| self.body(rank).signature != call.signature) => {
                    return self.finish(Verdict::Mismatch);
                }
                Phase::Offered(_) if small => {
                    self.reduce_small(call);
                    return self.finish(Verdict::Done);
                }
                Phase::Offered(0) if (0..self.members.len()).any(|rank| self.body(rank).able == 0) => {
                    return self.finish(Verdict::Declined);
                }
                Phase::Offered(start) => self.reduce_share(call, start),
                Phase::Reduced(start) => match self.collect(call, start) {
                    end if end == call.data.len() => return self.finish(Verdict::Done),
                    end => self.offer(call, end),
                },
            }
        }
    }

    fn missing(&self) -> Vec<Pe> {
        self.others().filter(|&rank| !self.has_posted(rank)).map(|rank| self.members[rank]).collect()
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // In the middle of a collective the others may still write to it, so it then goes with the arena.
        if matches!(self.phase, Phase::Idle) {
            self.node.give_back(self.offset);
        }
    }
}
