//! Copying a long payload into staging memory, which the receiver's cache still holds from last time.
//!
//! If the two cores share a cache, plain stores are fastest. If they do not, taking each line back is several times slower
//! than streaming past the caches. The scheduler can change which it is at any time, so the copier times both.

use std::time::Instant;

/// A payload of this many bytes or more goes through the copier.
pub(super) const LONG: usize = 256 << 10;

/// One copy in this many uses the way that was slower, in case it no longer is.
const TRIAL: u8 = 32;

#[derive(Default)]
pub(super) struct Copier {
    /// The latest seconds per byte of plain and of streaming stores.
    costs: [f32; 2],
    copies: u8,
}

impl Copier {
    /// # Safety
    /// `target` must be valid for as many bytes as `source` has, which is at least [`LONG`], and not overlap it.
    #[inline(never)]
    pub(super) unsafe fn copy(&mut self, source: &[u8], target: *mut u8) {
        self.copies = (self.copies + 1) % TRIAL;
        let (streams, start) = ((self.costs[1] < self.costs[0]) != (self.copies == 0), Instant::now());
        // SAFETY: the caller's promise.
        unsafe {
            if streams {
                stream(source, target)
            } else {
                target.copy_from_nonoverlapping(source.as_ptr(), source.len())
            }
        }
        // One interruption should not change the choice, so a cost rises slowly, though it falls at once.
        let (cost, latest) =
            (&mut self.costs[usize::from(streams)], start.elapsed().as_secs_f32() / source.len() as f32);
        *cost = if *cost == 0.0 { latest } else { latest.min(*cost * 1.25) };
    }
}

/// # Safety
/// `target` must be valid for as many bytes as `source` has, which is at least 64, and not overlap it.
unsafe fn stream(source: &[u8], target: *mut u8) {
    let (head, rest) = source.split_at(target.addr().wrapping_neg() % 64);
    let (lines, tail) = if cfg!(all(target_arch = "x86_64", not(lamellae_portable))) {
        rest.as_chunks::<64>()
    } else {
        (&[][..], rest)
    };
    // SAFETY: the three parts cover the target, whose lines are aligned; the fence ends the streaming stores.
    unsafe {
        target.copy_from_nonoverlapping(head.as_ptr(), head.len());
        #[cfg(all(target_arch = "x86_64", not(lamellae_portable)))]
        {
            use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
            let words = target.add(head.len()).cast::<__m128i>();
            for (index, line) in lines.iter().enumerate() {
                let line = line.as_ptr().cast::<[__m128i; 4]>().read_unaligned();
                (0..4).for_each(|word| _mm_stream_si128(words.add(4 * index + word), line[word]));
            }
            _mm_sfence();
        }
        target.add(head.len() + size_of_val(lines)).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_copy_exactly_at_any_alignment() {
        let (source, mut copier) = (Vec::from_iter((0..LONG + 70).map(|at| (at % 251 + 1) as u8)), Copier::default());
        for shift in 0..70 {
            let (mut target, len) = (vec![0; LONG + 150], LONG + shift);
            // SAFETY: the target has room for `len` bytes from `shift` on.
            unsafe { copier.copy(&source[..len], target[shift..].as_mut_ptr()) };
            assert!(target[shift..][..len] == source[..len] && target[shift + len] == 0, "{shift}");
        }
        assert!(copier.costs.iter().all(|&cost| cost > 0.0));
    }
}
