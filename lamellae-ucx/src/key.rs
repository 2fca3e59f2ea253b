//! The key of a segment.

use lamellae_core::Pe;
use lamellae_core::backend::wire;

/// What a peer needs to attach a segment.
pub(crate) struct Key<'k> {
    pub(crate) owner: Pe,
    /// Never repeats on one PE.
    pub(crate) serial: u64,
    pub(crate) base: u64,
    pub(crate) len: u64,
    /// The PEs of the owner's host may be able to map it.
    pub(crate) shared: bool,
    pub(crate) packed: &'k [u8],
}

impl<'k> Key<'k> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let details = (self.owner as u64) << 32 | (self.packed.len() as u64) << 1 | u64::from(self.shared);
        let body = [&wire::pack(&[self.serial, self.base, self.len, details]), self.packed].concat();
        [wire::pack(&[checksum(&body)]), body].concat()
    }

    pub(crate) fn decode(bytes: &'k [u8]) -> Option<Self> {
        let (_, body) = wire::unpack(bytes).filter(|&([sum], body)| sum == checksum(body))?;
        let ([serial, base, len, details], packed) = wire::unpack(body)?;
        let key = Self { owner: (details >> 32) as Pe, serial, base, len, shared: details & 1 == 1, packed };
        (!packed.is_empty() && packed.len() == details as u32 as usize >> 1).then_some(key)
    }
}

/// FNV-1a. UCX trusts a packed key, so a damaged one must not reach it. This detects accidents, not forgery.
fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
