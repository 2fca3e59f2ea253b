//! The limit on how deeply a value may be nested.

/// The most stack that encoding and decoding one value may take, which is the limit on nesting. Decoding takes several
/// times more for each level, and a value that was sent should not be refused on arrival.
pub(super) const ENCODER_STACK: isize = 192 << 10;
pub(super) const DECODER_STACK: isize = 1 << 20;

pub(super) const TOO_DEEP: &str = "it is nested too deeply; send a list or tree as a vector of its nodes";

/// Where the stack was when the encoding or decoding of a value began.
#[derive(Clone, Copy)]
pub(super) struct Depth(isize);

impl Depth {
    /// Within one function this is one value to the compiler, so a check of a flat value is optimised away.
    #[inline(always)]
    pub(super) fn here() -> Self {
        if cfg!(lamellae_portable) {
            return Self::here_portably();
        }
        let pointer;
        // SAFETY: it only reads the stack pointer.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, rsp", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mov {}, sp", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        }
        Self(pointer)
    }

    /// The same to within a stack frame, without assembly.
    #[inline(always)]
    fn here_portably() -> Self {
        let local = 0u8;
        Self(std::hint::black_box(&raw const local).addr() as isize)
    }

    /// Every level of a value has a tag or a length, so it is enough to ask this for each read or write.
    #[inline(always)]
    pub(super) fn exceeds(self, limit: isize) -> bool {
        self.0.wrapping_sub(Self::here().0) > limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assembly_and_portable_stack_depths_agree() {
        #[inline(never)]
        fn deeper(here: fn() -> Depth) -> isize {
            let filler = std::hint::black_box([0u8; 64 << 10]);
            let depth = std::hint::black_box(here)().0;
            std::hint::black_box(&filler);
            depth
        }
        assert!((Depth::here().0 - Depth::here_portably().0).abs() < 4096);
        for here in [Depth::here, Depth::here_portably] {
            assert!((60 << 10..256 << 10).contains(&(here().0 - deeper(here))));
        }
    }
}
