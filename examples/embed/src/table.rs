//! The runtime: a table of words on each PE, which any PE can read and write.
//!
//! A transport trusts its caller, so this is where indexes are checked and `unsafe` ends.

use anyhow::{Context, Result, ensure};
use lamellae_core::{Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, RemoteSegment, Transport};

/// Its segments last as long as the transport does.
pub struct Table<'t> {
    transport: &'t dyn Transport,
    link: Blocking<'t>,
    parts: Vec<RemoteSegment>,
    words: usize,
}

impl<'t> Table<'t> {
    /// Makes a table of zeroes. Collective.
    pub fn new(transport: &'t dyn Transport, bootstrap: &dyn Bootstrap, words: usize) -> Result<Self> {
        let segment = transport.create_segment(words.saturating_mul(8))?;
        // A peer may need this PE to poll. An error is final, so the next call reports it.
        let keys = bootstrap.all_gather(&segment.key, &mut || drop(transport.poll()))?;
        let parts = keys.iter().enumerate().map(|(pe, key)| transport.attach(pe, key)).collect::<Result<_, _>>()?;
        Ok(Self { transport, link: Blocking::new(transport)?, parts, words })
    }

    fn locate(&self, pe: usize, index: usize) -> Result<(&RemoteSegment, usize)> {
        let part = self.parts.get(pe).filter(|part| index < self.words.min(part.len / 8));
        Ok((part.with_context(|| format!("there is no word {index} on PE {pe}"))?, index * 8))
    }

    pub fn put(&self, pe: usize, index: usize, value: u64) -> Result<()> {
        let (part, offset) = self.locate(pe, index)?;
        // SAFETY: the word is inside an attached segment, which is never destroyed.
        Ok(unsafe { self.link.put(part, offset, &value.to_ne_bytes()) }?)
    }

    pub fn get(&self, pe: usize, index: usize) -> Result<u64> {
        let ((part, offset), mut bytes) = (self.locate(pe, index)?, [0; 8]);
        // SAFETY: as in `put`.
        unsafe { self.link.get(part, offset, &mut bytes) }?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn add(&self, pe: usize, index: usize, value: u64) -> Result<()> {
        let (part, offset) = self.locate(pe, index)?;
        ensure!(self.transport.atomic_op_avail(AtomicType::U64, AtomicOp::Add), "the transport has no atomic add");
        // SAFETY: as in `put`, and the word is aligned because the segment is.
        Ok(unsafe { self.link.update(part, offset, Atomic::new(AtomicType::U64, AtomicOp::Add, value)) }?)
    }

    /// Waits until every PE has come here, and all that they did before is visible.
    pub fn barrier(&self) -> Result<()> {
        self.link.quiet()?;
        Ok(self.transport.barrier()?)
    }
}
