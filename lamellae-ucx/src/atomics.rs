//! Our atomic operations in terms of UCP's, which treat words as unsigned integers.

use lamellae_core::{Atomic, AtomicOp, Blocking, Result, Transport};

use crate::ffi::*;

pub(crate) struct Native {
    pub(crate) opcode: ucp_atomic_op_t,
    /// The operand, and what the reply buffer holds to begin with. A 32-bit value is the low half, which comes first.
    pub(crate) words: [u64; 2],
    /// UCP has this operation only in its fetching form.
    pub(crate) must_fetch: bool,
}

pub(crate) fn translate(Atomic { ty, op, operand, expected, .. }: Atomic) -> Option<Native> {
    let (opcode, words, must_fetch) = match op {
        AtomicOp::Load => (UCP_ATOMIC_OP_ADD, [0, 0], true),
        AtomicOp::Store => (UCP_ATOMIC_OP_SWAP, [operand, 0], true),
        AtomicOp::CompareExchange => (UCP_ATOMIC_OP_CSWAP, [expected, operand], true),
        AtomicOp::Add if !ty.is_float() => (UCP_ATOMIC_OP_ADD, [operand, 0], false),
        AtomicOp::Sub if !ty.is_float() => (UCP_ATOMIC_OP_ADD, [operand.wrapping_neg(), 0], false),
        AtomicOp::And => (UCP_ATOMIC_OP_AND, [operand, 0], false),
        AtomicOp::Or => (UCP_ATOMIC_OP_OR, [operand, 0], false),
        AtomicOp::Xor => (UCP_ATOMIC_OP_XOR, [operand, 0], false),
        _ => return None,
    };
    Some(Native { opcode, words, must_fetch })
}

/// Tries each operation on a word of this PE, and returns a flag for each that works. In Debian 12's UCX, the fetching
/// bitwise ones leave a wrong value behind.
pub(crate) fn probe(transport: &dyn Transport) -> Result<Vec<u8>> {
    let (link, segment) = (Blocking::new(transport)?, transport.create_segment(8)?);
    let word = transport.attach(transport.my_pe(), &segment.key)?;
    let (before, mut after) = (0b1100u64, [0; 8]);
    let works = |(ty, op)| {
        let mut atomic = Atomic::new(ty, op, 0b1010);
        atomic.expected = before;
        // SAFETY: the segment holds an aligned word, which no other PE knows of.
        Ok(u8::from(
            translate(atomic).is_some()
                && unsafe {
                    link.put(&word, 0, &before.to_le_bytes())?;
                    let fetched = link.fetch(&word, 0, atomic)?;
                    link.get(&word, 0, &mut after)?;
                    (fetched, u64::from_le_bytes(after)) == (before, atomic.result(before))
                },
        ))
    };
    let flags = Atomic::kinds().map(works).collect::<Result<_>>()?;
    // SAFETY: every operation has finished.
    unsafe {
        transport.detach(&word);
        transport.destroy_segment(segment.id);
    }
    Ok(flags)
}
