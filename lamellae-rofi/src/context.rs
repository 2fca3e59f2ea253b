//! A stream of operations. ROFI has only one, so every context is a handle to the same.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Atomic, Completion, Context, Error, Lane, Pe, RemoteSegment, Result, message_len};

use crate::engine::Shared;
use crate::rings::MAX_MESSAGE;
use crate::wire::{Source, Wire};

/// A put up to this long is copied, so that its source is reusable without a round trip.
const COPIED: usize = 8 << 10;
/// The most that one operation moves, which bounds how long a copy to this PE itself holds the lock.
const LONGEST: usize = 4 << 20;

pub(crate) struct RofiContext(pub(crate) Arc<Shared>);

impl RofiContext {
    /// Starts an operation of `len` bytes at `offset` in `segment`, if there is room. `start` gets the offset in the arena.
    fn start(
        &self,
        (segment, offset, len): (&RemoteSegment, usize, usize),
        start: impl FnOnce(&mut Wire, usize) -> Result<()>,
    ) -> Result<usize> {
        self.0.while_open(|engine| {
            if !engine.wire.has_room(segment.pe)? {
                return Ok(0);
            }
            start(&mut engine.wire, segment.route[0] as usize + offset)?;
            self.0.bytes.fetch_add(len as u64, Relaxed);
            Ok(len)
        })
    }
}

// SAFETY: each operation names just its own ranges. A token is used only when a probe has shown the operation complete, or
// when ROFI, which has no thread, will never be called again.
unsafe impl Context for RofiContext {
    unsafe fn try_put(
        &self,
        target: &RemoteSegment,
        offset: usize,
        source: *const u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        let (len, kind) = (len.min(LONGEST), if len <= COPIED { Source::Copied } else { Source::Borrowed(done) });
        // SAFETY: the caller's promise; an attached segment lies in the arena.
        self.start((target, offset, len), |wire, at| unsafe { wire.put(target.pe, at, source, len, kind) })
    }

    unsafe fn try_get(
        &self,
        source: &RemoteSegment,
        offset: usize,
        target: *mut u8,
        len: usize,
        done: &Completion,
    ) -> Result<usize> {
        let len = len.min(LONGEST);
        // SAFETY: as for a put.
        self.start((source, offset, len), |wire, at| unsafe { wire.get(source.pe, at, target, len, done) })
    }

    unsafe fn try_atomic(
        &self,
        target: &RemoteSegment,
        offset: usize,
        atomic: Atomic,
        fetch: Option<&Completion>,
    ) -> Result<bool> {
        // SAFETY: as for a put; segments start on a page.
        let start = |wire: &mut Wire, at| unsafe { wire.atomic(target.pe, at, atomic, fetch) };
        Ok(self.start((target, offset, atomic.ty.size()), start)? > 0)
    }

    fn try_send(&self, pe: Pe, lane: Lane, parts: &[&[u8]]) -> Result<bool> {
        if pe >= self.0.pes {
            return Err(Error::Unreachable(pe));
        }
        let len = message_len(parts, MAX_MESSAGE)?;
        let sent = self.0.while_open(|engine| engine.rings.send(&mut engine.wire, pe, lane, parts, len))?;
        if sent {
            self.0.bytes.fetch_add(len as u64, Relaxed);
            if pe == self.0.me {
                self.0.engine.sleeper.wake();
            }
        }
        Ok(sent)
    }

    fn try_receive(&self, lane: Lane, sink: &mut dyn FnMut(Pe, &[u8])) -> Result<bool> {
        let message = self.0.while_open(|engine| {
            engine.announced[lane as usize] = false;
            engine.rings.receive(&mut engine.wire, lane)
        })?;
        Ok(message.map(|(pe, bytes)| sink(pe, &bytes)).is_some())
    }

    fn quiet(&self, done: &Completion) -> Result<()> {
        self.0.with(|engine| engine.wire.quiet(done))
    }
}
