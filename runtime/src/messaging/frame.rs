//! A frame that is being filled for one PE.

use std::mem::ManuallyDrop;

use lamellae_core::Pe;

use super::Messaging;
use super::copier::{Copier, LONG};
use super::wire::{self, HAS_TABLE, Header, NO_RUN, PREFIX, REPLY};
use crate::codec::{self, MAX_VALUE, Sink, Spare, Step};
use crate::error::{Thin, ThinResult};
use crate::lifetimes::{Exports, Imports, Recipients};
use crate::rendezvous::{MAX_ZERO_COPIES, Payload, ZeroCopy};
use crate::{Error, Wire};

/// Bytes that grow in private memory while they could go in one message, and then move to the staging heap.
pub(super) struct Buffer {
    /// The first `len` of these `capacity` bytes are written or lent. They are `staged` if that is set, else `private`'s
    /// spare room.
    base: *mut u8,
    len: usize,
    capacity: usize,
    private: Vec<u8>,
    staged: Option<Box<Payload>>,
    to: Pe,
    copier: Copier,
    /// Why the buffer last failed to grow.
    failure: Option<Thin>,
}

// SAFETY: `base` points into memory that the buffer owns.
unsafe impl Send for Buffer {}

/// Appends to a buffer, which keeps none of it until it is told the new length.
struct Writer<'a> {
    next: *mut u8,
    end: *mut u8,
    buffer: &'a mut Buffer,
    service: &'a Messaging,
}

impl Drop for Writer<'_> {
    /// It is dropped only by a panic.
    #[inline(always)]
    fn drop(&mut self) {
        self.buffer.drop_zero_copies();
    }
}

impl Sink for Writer<'_> {
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> bool {
        if bytes.len() > self.end.addr() - self.next.addr() {
            let Some(room) = self.buffer.grow(self.service, self.next, bytes.len()) else { return false };
            (self.next, self.end) = room;
        }
        // SAFETY: the buffer owns the bytes from `next` to `end`, and there are enough.
        unsafe {
            if bytes.len() < LONG {
                self.next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            } else {
                self.buffer.place_long(self.service, bytes, self.next)
            }
            self.next = self.next.add(bytes.len());
        }
        true
    }
}

impl Buffer {
    /// Appends what `write` writes, or nothing if it panics or returns `false`. If that was because the buffer could not
    /// grow, take the [reason](Self::check).
    #[inline(always)]
    fn extend(&mut self, service: &Messaging, write: impl FnOnce(&mut Writer<'_>) -> bool) -> bool {
        let (next, end) = (self.base.wrapping_add(self.len), self.base.wrapping_add(self.capacity));
        let mut writer = Writer { next, end, buffer: self, service };
        let is_written = write(&mut writer);
        let Writer { next, buffer, .. } = &mut *ManuallyDrop::new(writer);
        if is_written {
            buffer.len = next.addr() - buffer.base.addr();
        } else {
            buffer.drop_zero_copies();
        }
        is_written
    }

    /// Fails if the buffer could not grow.
    fn check(&mut self) -> ThinResult<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Appends a value; with a `prefix`, after that.
    #[inline(always)]
    fn add<T: Wire, const N: usize>(
        &mut self,
        service: &Messaging,
        prefix: Option<[u8; N]>,
        value: &T,
        step: Step<'_>,
    ) -> bool {
        self.extend(
            service,
            #[inline(always)]
            |writer| prefix.is_none_or(|prefix| writer.append(&prefix)) && step.take(value, writer),
        )
    }

    /// The same, after the first step has failed.
    #[cold]
    #[inline(never)]
    fn add_by_trial<T: Wire, const N: usize>(
        &mut self,
        service: &Messaging,
        prefix: Option<[u8; N]>,
        value: &T,
    ) -> ThinResult<()> {
        self.check()?;
        let mut write = |step: Step<'_>| Ok(self.add(service, prefix, value, step) || self.check().map(|()| false)?);
        Ok(Imports::own(&service.lifetimes).lend(|| codec::encode_by_trial(value, &mut write))?)
    }

    /// Ends the zero-copy parts of a value that was not finished.
    #[cold]
    fn drop_zero_copies(&mut self) {
        self.staged.iter_mut().for_each(|payload| payload.zero_copies.retain(|part| part.range().end <= self.len));
    }

    /// Lends or copies a long payload.
    ///
    /// # Safety
    /// The buffer must have room for `bytes` at `target`, and they must be at least [`LONG`].
    #[inline(never)]
    unsafe fn place_long(&mut self, service: &Messaging, bytes: &[u8], target: *mut u8) {
        let (at, to) = (target.addr() - self.base.addr(), self.to);
        let zero_copies = self
            .staged
            .as_mut()
            .map(|payload| &mut payload.zero_copies)
            .filter(|zero_copies| zero_copies.len() < MAX_ZERO_COPIES);
        if let Some(zero_copies) = zero_copies
            && let Some(part) = ZeroCopy::new(&service.base, to, at, bytes)
        {
            zero_copies.push(part);
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.copier.copy(bytes, target) };
        }
    }

    #[inline(always)]
    fn extend_from_slice(&mut self, service: &Messaging, bytes: &[u8]) -> ThinResult<()> {
        if self.extend(service, |writer| writer.append(bytes)) { Ok(()) } else { self.check() }
    }

    /// Makes room for `more` bytes after `next`, and returns where that room starts and ends.
    #[cold]
    fn grow(&mut self, service: &Messaging, next: *mut u8, more: usize) -> Option<(*mut u8, *mut u8)> {
        let used = next.addr() - self.base.addr();
        self.reallocate(service, used, used.saturating_add(more)).map_err(|error| self.failure = Some(error)).ok()?;
        Some((self.base.wrapping_add(used), self.base.wrapping_add(self.capacity)))
    }

    fn reallocate(&mut self, service: &Messaging, used: usize, needed: usize) -> ThinResult<()> {
        if needed - self.len > MAX_VALUE {
            return Err(
                Error::Encode(format!("it is over the limit of {MAX_VALUE} bytes; split it, or use a region")).into()
            );
        }
        // SAFETY: the writer has written the first `used` bytes, or lent them out of a segment, which is never uninitialised.
        let written = unsafe { std::slice::from_raw_parts(self.base, used) };
        if needed <= service.max_frame {
            let mut private = Vec::with_capacity(needed.next_power_of_two().clamp(256, service.max_frame));
            private.extend_from_slice(written);
            self.private = private;
            (self.base, self.capacity) = (self.private.as_mut_ptr(), self.private.capacity());
        } else {
            let len = (needed + 4096).max(2 * used).min(self.len + MAX_VALUE);
            let mut payload = service.rendezvous.new_payload(len, true)?;
            // SAFETY: the payload is new, longer than `used`, and known to no other PE.
            unsafe { payload.base().copy_from_nonoverlapping(written.as_ptr(), used) };
            payload.zero_copies = self.staged.take().map(|old| old.zero_copies).unwrap_or_default();
            (self.base, self.capacity, self.staged) = (payload.base(), len, Some(payload.into()));
        }
        Ok(())
    }

    /// Replaces bytes that have been written.
    #[inline]
    fn patch(&mut self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.len);
        // SAFETY: inside the written part.
        unsafe { self.base.add(at).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The bytes of a buffer that fits in a message, and so has no zero-copy parts.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are written, and `base` is not null even when there are none.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    /// Empties the buffer, and frees its memory.
    pub(super) fn release(&mut self) {
        self.private = Vec::new();
        self.reset();
    }

    /// Empties the buffer, and gives up the staged block, if its bytes were in one.
    #[inline(always)]
    pub(super) fn reset(&mut self) -> Option<Box<Payload>> {
        (self.base, self.len, self.capacity) = (self.private.as_mut_ptr(), 0, self.private.capacity());
        self.staged.take()
    }
}

/// The longest record after which a frame may be [extended](Frame::extend).
const SHORT: usize = 256;

pub(super) struct Frame {
    /// The tag of the open run. A frame with none is empty.
    pub(super) tag: u32,
    /// The records in that run.
    pub(super) count: u32,
    pub(super) buffer: Buffer,
    /// It is full at this many bytes.
    batch: u32,
    /// The length that it may be [extended](Self::extend) to, within the buffer's capacity. It is zero while no run is open.
    limit: u32,
    exports: Exports,
    run_start: usize,
    /// Records in the runs that have been closed.
    earlier: u64,
    /// The progress thread's tick when the first run was opened.
    pub(super) opened: u64,
    /// Whether the outbox lists this frame as one to look at.
    pub(super) listed: bool,
    /// Whether it holds a message that ignores its receiver's pause.
    pub(super) is_relayed: bool,
}

impl Frame {
    pub(super) fn new(service: &Messaging, to: Pe, batch: usize) -> Self {
        let base = std::ptr::dangling_mut();
        let buffer = Buffer {
            base,
            len: 0,
            capacity: 0,
            private: Vec::new(),
            staged: None,
            to,
            copier: Copier::default(),
            failure: None,
        };
        let exports = Exports::new(&service.lifetimes, Recipients::One(to));
        Self {
            tag: NO_RUN,
            count: 0,
            buffer,
            batch: batch as u32,
            limit: 0,
            exports,
            run_start: 0,
            earlier: 0,
            opened: 0,
            listed: false,
            is_relayed: false,
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.buffer.len >= self.batch as usize
    }

    #[inline(always)]
    pub(super) fn open_run(&mut self, service: &Messaging, tag: u32) -> ThinResult<()> {
        self.close_run();
        let start = self.buffer.len;
        self.buffer.extend_from_slice(service, &[0; size_of::<Header>()])?;
        self.note_run(tag, start);
        self.limit = 0;
        Ok(())
    }

    /// Makes the run whose header is at `start` the open one.
    #[inline(always)]
    fn note_run(&mut self, tag: u32, start: usize) {
        (self.earlier, self.run_start, self.tag, self.count) = (self.earlier + u64::from(self.count), start, tag, 0);
    }

    /// The header of the open run, if it ended now.
    #[inline(always)]
    fn header(&self) -> Header {
        [self.tag, self.count, (self.buffer.len - self.run_start - size_of::<Header>()) as u32]
    }

    /// [`open_run`](Self::open_run), with its code kept out of a loop of sends.
    #[inline(never)]
    pub(super) fn change_run(&mut self, service: &Messaging, tag: u32) -> ThinResult<()> {
        self.open_run(service, tag)
    }

    #[inline(always)]
    fn close_run(&mut self) {
        if self.tag != NO_RUN {
            let header = self.header();
            self.buffer.patch(self.run_start, bytemuck::bytes_of(&header));
        }
    }

    /// Adds a record to the open run; with `prefix`, after that ticket and a length that carries those flags.
    #[inline(always)]
    pub(super) fn add<T: Wire>(
        &mut self,
        service: &Messaging,
        prefix: Option<(u64, u32)>,
        value: &T,
    ) -> ThinResult<()> {
        let (start, _encoding) = (self.buffer.len, self.exports.collect());
        let ticket = prefix.map(|(ticket, _)| wire::prefix(ticket, 0));
        if !self.buffer.add(service, ticket, value, Step::Compact) {
            self.buffer.add_by_trial(service, ticket, value)?;
        }
        if let Some((_, flags)) = prefix {
            self.buffer.patch(start + 8, &((self.buffer.len - start - PREFIX) as u32 | flags).to_le_bytes());
        }
        self.count += 1;
        Ok(())
    }

    /// For a frame that is not full, and that somebody is going to ship. Its last record, which began at `start`, is taken as
    /// a sign of the next's length: a long one would often be encoded in vain.
    #[inline(always)]
    pub(super) fn allow_extension(&mut self, start: usize) {
        let is_allowed = self.tag != REPLY && self.buffer.len - start <= SHORT;
        self.limit = if is_allowed { self.buffer.capacity.min(self.batch as usize - 1) as u32 } else { 0 };
    }

    /// Adds a record with no prefix, if nothing need be done but to open a run of `tag`: no growth, trial or shipping.
    #[inline(always)]
    pub(super) fn extend<T: Wire>(&mut self, tag: u32, value: &T) -> bool {
        if self.tag != tag && !self.follow_run(tag) {
            return false;
        }
        let Some(room) = (self.limit as usize).checked_sub(self.buffer.len) else { return false };
        // SAFETY: the buffer owns that much, and its capacity does not shrink while a run is open.
        let mut spare =
            Spare(unsafe { std::slice::from_raw_parts_mut(self.buffer.base.add(self.buffer.len).cast(), room) });
        let _encoding = self.exports.collect();
        if !Step::Compact.take(value, &mut spare) {
            return false;
        }
        (self.buffer.len, self.count) = (self.limit as usize - spare.0.len(), self.count + 1);
        true
    }

    /// [`open_run`](Self::open_run), if the frame may be extended by that much.
    #[inline(always)]
    fn follow_run(&mut self, tag: u32) -> bool {
        let (start, len) = (self.buffer.len, self.buffer.len + size_of::<Header>());
        if len > self.limit as usize {
            return false;
        }
        // SAFETY: there is a limit only while a run is open, and both headers are below it.
        unsafe {
            self.buffer.base.add(self.run_start).cast::<Header>().write_unaligned(self.header());
            self.buffer.base.add(start).cast::<Header>().write_unaligned([0; 3]);
        }
        self.note_run(tag, start);
        self.buffer.len = len;
        true
    }

    /// Appends `bytes` to the last record, which is a call that starts at `start`.
    pub(super) fn extend_call(&mut self, service: &Messaging, start: usize, bytes: &[u8]) -> ThinResult<()> {
        self.buffer.extend_from_slice(service, bytes)?;
        self.buffer.patch(start + 8, &((self.buffer.len - start - PREFIX) as u32).to_le_bytes());
        Ok(())
    }

    /// Empties a frame that has no whole record.
    #[cold]
    pub(super) fn discard(&mut self) {
        (self.tag, self.limit) = (NO_RUN, 0);
        self.buffer.reset();
        self.exports.discard();
    }

    /// Completes the bytes, counts the exports, and returns the number of records. Reset the buffer next.
    #[inline(always)]
    pub(super) fn seal(&mut self, service: &Messaging) -> ThinResult<u64> {
        let records = self.earlier + u64::from(self.count);
        self.close_run();
        if !self.exports.is_empty() {
            self.add_table(service)?;
        }
        (self.tag, self.count, self.earlier, self.limit) = (NO_RUN, 0, 0, 0);
        Ok(records)
    }

    #[inline(never)]
    fn add_table(&mut self, service: &Messaging) -> ThinResult<()> {
        let table = self.exports.commit(&service.lifetimes);
        // SAFETY: the buffer starts with a header, which has been written.
        let count = unsafe { self.buffer.base.cast::<Header>().read_unaligned() }[1];
        self.buffer.patch(size_of::<u32>(), &(count | HAS_TABLE).to_ne_bytes());
        self.buffer.extend_from_slice(service, &table)?;
        self.buffer.extend_from_slice(service, &(table.len() as u32).to_le_bytes())
    }
}
