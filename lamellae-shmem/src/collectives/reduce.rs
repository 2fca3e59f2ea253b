//! Barrier and all-reduce.
//!
//! A small all-reduce is one step, with the data in the slots; and so is a medium one, with the data in the buffers.
//!
//! A large one is a reduce-scatter and an all-gather for each chunk, through the scratch areas: each member copies the chunk
//! to its area (one step), reduces its own share of every area and writes the result back over each (a second step), and
//! copies the results from its own area. Writing to the lines that were just read moves each line between two caches twice,
//! where a separate area would take four moves.

use std::ops::Range;
use std::task::Poll;

use lamellae_core::{AllReduce, Combine, Verdict};

use super::{CHUNK, Group, PIECE, Phase, SCRATCH, SMALL, copy};

/// An all-reduce is medium if a member would read no more than this of the others' data. That takes less than a second step.
const MEDIUM: usize = 4096;

impl Group {
    #[inline]
    pub(super) fn all_reduce(&mut self, call: &mut AllReduce<'_>) -> Poll<Verdict> {
        let small = call.data.len() <= SMALL;
        let medium = call.data.len() * (self.members.len() - 1).max(1) <= MEDIUM;
        loop {
            let phase = self.phase;
            match phase {
                Phase::Idle if small => {
                    self.post(self.has_scratch, call.signature, call.input.unwrap_or(call.data));
                    self.phase = Phase::Copied(0);
                }
                Phase::Idle if medium => self.offer_whole(call),
                Phase::Idle => self.copy_in(call, 0),
                _ if !self.all_posted() => return Poll::Pending,
                Phase::Copied(0) if self.others().any(|rank| self.body(rank).signature != call.signature) => {
                    return self.finish(Verdict::Mismatch);
                }
                Phase::Copied(_) if small => {
                    self.reduce_small(call);
                    return self.finish(Verdict::Done);
                }
                Phase::Copied(0) if !self.all_have_memory() => {
                    return self.finish(Verdict::Declined);
                }
                Phase::Copied(_) if medium => {
                    self.reduce_whole(call);
                    return self.finish(Verdict::Done);
                }
                Phase::Copied(start) => self.reduce_share(call, start),
                Phase::Reduced(start) => match self.copy_out(call, start) {
                    end if end == call.data.len() => return self.finish(Verdict::Done),
                    end => self.copy_in(call, end),
                },
            }
        }
    }

    fn offer_whole(&mut self, call: &AllReduce<'_>) {
        let input = call.input.unwrap_or(call.data);
        let has_memory = self.fill_buffer(|buffer| copy(&mut buffer[..input.len()], input));
        self.post(has_memory, call.signature, &[]);
        self.phase = Phase::Copied(0);
    }

    /// Every member folds the buffers in rank order, and so gets the same bits.
    fn reduce_whole(&self, call: &mut AllReduce<'_>) {
        let (len, own) = (call.data.len(), call.input);
        let input_of = |rank: usize| match own {
            Some(own) if rank == self.rank => own,
            // SAFETY: every member has reserved and filled its buffer, and writes it again only after this member's next post.
            _ => unsafe { &(&*self.buffer(rank, self.step))[..len] },
        };
        if self.rank != 0 || own.is_some() {
            copy(call.data, input_of(0));
        }
        fold(call.combine, call.data, 0..self.members.len(), &input_of);
    }

    /// A range of the scratch area of `rank`.
    fn scratch(&self, rank: usize, range: &Range<usize>) -> *mut [u8] {
        assert!(range.end <= CHUNK);
        std::ptr::slice_from_raw_parts_mut(self.blocks[rank].as_ptr().wrapping_add(SCRATCH + range.start), range.len())
    }

    /// The chunk that begins at `start`, and a function from a rank to its share of that chunk.
    fn shares(&self, call: &AllReduce<'_>, start: usize) -> (Range<usize>, impl Fn(usize) -> Range<usize> + use<>) {
        let (element, members) = (call.element, self.members.len());
        let count = (call.data.len() - start).min(CHUNK) / element;
        let bound = move |rank: usize| count * rank / members * element;
        (start..start + count * element, move |rank| bound(rank)..bound(rank + 1))
    }

    fn copy_in(&mut self, call: &AllReduce<'_>, start: usize) {
        if !self.has_scratch {
            self.has_scratch = self.node.space.backing.reserve(self.offset + SCRATCH, CHUNK).is_ok();
        }
        let (chunk, share) = self.shares(call, start);
        let (input, mine) = (&call.input.unwrap_or(call.data)[chunk], share(self.rank));
        for range in [0..mine.start, mine.end..input.len()].into_iter().filter(|_| self.has_scratch) {
            // SAFETY: the area is reserved, and every member finished with it before posting its last result.
            copy(unsafe { &mut *self.scratch(self.rank, &range) }, &input[range]);
        }
        self.post(self.has_scratch, call.signature, &[]);
        self.phase = Phase::Copied(start);
    }

    fn reduce_share(&mut self, call: &mut AllReduce<'_>, start: usize) {
        let (chunk, share) = self.shares(call, start);
        let (mine, step) = (share(self.rank), (PIECE / call.element).max(1) * call.element);
        for piece in mine.clone().step_by(step).map(|at| at..mine.end.min(at + step)) {
            let result = &mut call.data[chunk.clone()][piece.clone()];
            if let Some(input) = call.input {
                copy(result, &input[chunk.clone()][piece.clone()]);
            }
            // SAFETY: the owner reserved and filled the area before it posted, and leaves it until this member posts.
            let input_of = |rank: usize| unsafe { &*self.scratch(rank % self.members.len(), &piece) };
            fold(call.combine, result, self.rank..self.rank + self.members.len(), &input_of);
            for rank in self.others() {
                // SAFETY: as above, and the other members keep to their own shares.
                copy(unsafe { &mut *self.scratch(rank, &piece) }, result);
            }
        }
        self.post(self.has_scratch, call.signature, &[]);
        self.phase = Phase::Reduced(start);
    }

    /// Copies the others' results, and returns the end of the chunk.
    fn copy_out(&self, call: &mut AllReduce<'_>, start: usize) -> usize {
        let (chunk, share) = self.shares(call, start);
        for rank in self.others() {
            // SAFETY: that member wrote its share before it posted, and leaves it until this member posts again.
            let result = unsafe { &*self.scratch(self.rank, &share(rank)) };
            copy(&mut call.data[chunk.clone()][share(rank)], result);
        }
        chunk.end
    }

    /// Every member folds the slots in rank order, and so gets the same bits.
    fn reduce_small(&self, call: &mut AllReduce<'_>) {
        let len = call.data.len();
        if len > 0 {
            call.data.copy_from_slice(&self.body(0).data[..len]);
            fold(call.combine, call.data, 0..self.members.len(), &|rank| &self.body(rank).data[..len]);
        }
    }
}

/// Combines the inputs of `ranks` into `result`, which holds the first. Many are combined pairwise, which keeps the
/// rounding error of floating-point numbers logarithmic.
fn fold<'a>(combine: Combine<'_>, result: &mut [u8], ranks: Range<usize>, input_of: &impl Fn(usize) -> &'a [u8]) {
    if ranks.len() <= 8 {
        return ranks.skip(1).for_each(|rank| combine(result, input_of(rank)));
    }
    let middle = ranks.start + ranks.len() / 2;
    let mut right = input_of(middle).to_vec();
    fold(combine, result, ranks.start..middle, input_of);
    fold(combine, &mut right, middle..ranks.end, input_of);
    combine(result, &right);
}
