//! Broadcast, all-gather and all-to-all: copy in, one step, copy out, for each chunk.
//!
//! Each member has two buffers that only it writes, and that alternate with the steps as the slots do. So it fills one
//! while the others still read the other, and may go on to the next collective without waiting for them.

use std::ops::Range;
use std::task::Poll;

use lamellae_core::Verdict;

use super::{BUFFERS, CACHE_LINE, CHUNK, Group, Phase, copy};

impl Group {
    pub(super) fn broadcast(&mut self, root: usize, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        assert!(root < self.members.len(), "the root is not a member");
        let len = if self.rank == root { input.len() } else { output.len() };
        let write = |buffer: &mut [u8], range: Range<usize>| copy(&mut buffer[..range.len()], &input[range]);
        self.pipeline((len, CHUNK), root..root + 1, write, |_, buffer, range| {
            copy(&mut output[range.clone()], &buffer[..range.len()]);
        })
    }

    pub(super) fn all_gather(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        let (me, members, len) = (self.rank, self.members.len(), input.len());
        assert_eq!(output.len(), len * members, "the output must hold a block for each member");
        let write = |buffer: &mut [u8], range: Range<usize>| copy(&mut buffer[..range.len()], &input[range]);
        let poll = self.pipeline((len, CHUNK), 0..members, write, |rank, buffer, range| {
            copy(&mut output[rank * len..][range.clone()], &buffer[..range.len()]);
        });
        if poll == Poll::Ready(Verdict::Done) {
            copy(&mut output[me * len..][..len], input);
        }
        poll
    }

    pub(super) fn all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> Poll<Verdict> {
        let (me, members) = (self.rank, self.members.len());
        // The parts of a buffer that different members read share no cache line.
        let (len, stride) = (input.len() / members, CHUNK / (members - 1).max(1) / CACHE_LINE * CACHE_LINE);
        assert!(input.len() == len * members && output.len() == input.len(), "both must hold a block for each member");
        if stride == 0 {
            return Poll::Ready(Verdict::Declined);
        }
        // Where the buffer of `from` holds the part for `to`. It has none for `from` itself.
        let place =
            |from: usize, to: usize| (to - usize::from(to > from)) * stride.min(len.next_multiple_of(CACHE_LINE));
        let write = |buffer: &mut [u8], range: Range<usize>| {
            for to in (0..members).filter(|&to| to != me) {
                copy(&mut buffer[place(me, to)..][..range.len()], &input[to * len..][range.clone()]);
            }
        };
        let poll = self.pipeline((len, stride), 0..members, write, |from, buffer, range| {
            copy(&mut output[from * len..][range.clone()], &buffer[place(from, me)..][..range.len()]);
        });
        if poll == Poll::Ready(Verdict::Done) {
            copy(&mut output[me * len..][..len], &input[me * len..][..len]);
        }
        poll
    }

    /// Moves blocks of `len` bytes, at most `stride` bytes of each in a step. For each such range, each of the `senders`
    /// fills its buffer with `write`, and after the step every other member is given that buffer to `read`.
    fn pipeline(
        &mut self,
        (len, stride): (usize, usize),
        senders: Range<usize>,
        write: impl Fn(&mut [u8], Range<usize>),
        mut read: impl FnMut(usize, &[u8], Range<usize>),
    ) -> Poll<Verdict> {
        let (range, sends) = (|start: usize| start..len.min(start + stride), senders.contains(&self.rank));
        loop {
            let mut next = 0;
            if let Phase::Copied(start) = self.phase {
                if !self.all_posted() {
                    return Poll::Pending;
                }
                if start == 0 && !self.all_have_memory() {
                    return self.finish(Verdict::Declined);
                }
                for rank in senders.clone().filter(|&rank| rank != self.rank) {
                    // SAFETY: a sender has reserved its buffer, and writes it again only after this member's next post.
                    read(rank, unsafe { &*self.buffer(rank, self.step) }, range(start));
                }
                next = range(start).end;
                if next == len {
                    return self.finish(Verdict::Done);
                }
            }
            let has_memory = !sends || self.fill_buffer(|buffer| write(buffer, range(next)));
            self.post(has_memory, 0, &[]);
            self.phase = Phase::Copied(next);
        }
    }

    /// Lends this member's buffer for the next step to `write`, or returns `false` if there is no memory for it.
    pub(super) fn fill_buffer(&mut self, write: impl FnOnce(&mut [u8])) -> bool {
        self.has_buffers =
            self.has_buffers || self.node.space.backing.reserve(self.offset + BUFFERS, 2 * CHUNK).is_ok();
        if self.has_buffers {
            // SAFETY: the buffer is reserved, and every member finished reading it before posting the last step.
            write(unsafe { &mut *self.buffer(self.rank, self.step.wrapping_add(1)) });
        }
        self.has_buffers
    }

    /// The buffer that `rank` fills before it posts `step`.
    pub(super) fn buffer(&self, rank: usize, step: u32) -> *mut [u8] {
        let offset = BUFFERS + step as usize % 2 * CHUNK;
        std::ptr::slice_from_raw_parts_mut(self.blocks[rank].as_ptr().wrapping_add(offset), CHUNK)
    }
}
