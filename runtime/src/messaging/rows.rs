//! The encoded requests that a [packer](super::packer) has for each PE.

use std::sync::Arc;

use lamellae_core::Pe;

use crate::codec::{self, Spare, Step};
use crate::error::{Thin, ThinResult};
use crate::lifetimes::{Exports, Imports, Lifetimes};
use crate::{Error, Wire};

/// A longer request gains nothing from a row.
const LONGEST: usize = 2048;

#[derive(Default)]
pub(super) struct Row {
    pub(super) bytes: Vec<u8>,
    pub(super) check: u64,
    pub(super) is_listed: bool,
}

impl Row {
    #[cold]
    fn list(&mut self, pe: Pe, listed: &mut Vec<Pe>) {
        listed.extend((!std::mem::replace(&mut self.is_listed, true)).then_some(pe));
    }
}

#[cold]
fn note_full(pe: Pe, full: &mut Vec<Pe>) {
    full.extend((full.last() != Some(&pe)).then_some(pe));
}

/// A request that is the last of its row.
#[derive(Clone, Copy)]
pub(crate) struct Pushed {
    pub(crate) pe: Pe,
    pub(crate) check: u64,
    pub(crate) len: usize,
}

/// A row for each PE of the world.
pub(crate) struct Rows {
    pub(super) rows: Box<[Row]>,
    /// Every PE whose row holds something, and perhaps others.
    pub(super) listed: Vec<Pe>,
    /// A row of this many bytes is full.
    batch: usize,
    /// The PEs whose rows have been pushed to since they were full, some of them more than once.
    pub(super) full: Vec<Pe>,
    /// Why a request that was taken earlier could not be pushed, if one could not.
    pub(super) refusal: Option<Thin>,
    lifetimes: Arc<Lifetimes>,
}

impl Rows {
    pub(super) fn new(lifetimes: &Arc<Lifetimes>, batch: usize) -> Self {
        let rows = (0..lifetimes.base.pes).map(|_| Row::default()).collect();
        Self { rows, listed: Vec::new(), batch, full: Vec::new(), refusal: None, lifetimes: lifetimes.clone() }
    }

    /// The bytes in a full row.
    pub(crate) fn batch(&self) -> usize {
        self.batch
    }

    /// Whether a row is ready to leave.
    #[inline]
    pub(crate) fn has_full(&self) -> bool {
        !self.full.is_empty()
    }

    /// The bytes of a request that has just been pushed.
    pub(crate) fn last(&self, Pushed { pe, len, .. }: Pushed) -> &[u8] {
        let bytes = &self.rows[pe].bytes;
        &bytes[bytes.len() - len..]
    }

    /// Adds requests that are encoded already.
    #[inline]
    pub(crate) fn push_encoded(&mut self, pe: Pe, check: u64, parts: &[&[u8]]) -> Pushed {
        self.push_with(pe, check, |bytes| parts.iter().for_each(|part| bytes.extend_from_slice(part)))
    }

    /// Adds the requests that `append` does.
    #[inline(always)]
    pub(crate) fn push_with(&mut self, pe: Pe, check: u64, append: impl FnOnce(&mut Vec<u8>)) -> Pushed {
        let row = &mut self.rows[pe];
        let start = row.bytes.len();
        if !row.is_listed {
            row.list(pe, &mut self.listed);
        }
        append(&mut row.bytes);
        row.check = row.check.wrapping_add(check);
        if row.bytes.len() >= self.batch {
            note_full(pe, &mut self.full);
        }
        Pushed { pe, check, len: row.bytes.len() - start }
    }

    /// Adds a request whose length the receiver knows, in two parts.
    #[inline(always)]
    pub(crate) fn push_bytes(&mut self, pe: Pe, [first, second]: [&[u8]; 2]) -> Pushed {
        self.push_with(pe, 0, |bytes| {
            bytes.extend_from_slice(first);
            bytes.extend_from_slice(second);
        })
    }

    /// The same for several. Many virtual machines let no load pass a store whose address is unknown, so this finds all the places first.
    #[inline(always)]
    pub(crate) fn push_several<const N: usize>(&mut self, pes: [Pe; N], requests: [[&[u8]; 2]; N]) {
        let (rows, batch, total) =
            (&mut *self.rows, self.batch, requests.as_flattened().iter().map(|part| part.len()).sum());
        let is_ready =
            |row: &Row| row.is_listed && row.bytes.len() < batch && row.bytes.capacity() - row.bytes.len() >= total;
        if !pes.iter().all(|&pe| is_ready(&rows[pe])) {
            std::hint::cold_path();
            return pes.into_iter().zip(requests).for_each(|(pe, request)| _ = self.push_bytes(pe, request));
        }
        let mut places = [std::ptr::null_mut(); N];
        // SAFETY: each row has room for all the requests, so none moves. Nothing reads one before its new bytes are written.
        unsafe {
            for ((place, pe), [first, second]) in places.iter_mut().zip(pes).zip(requests) {
                let bytes = &mut rows[pe].bytes;
                *place = bytes.as_mut_ptr().add(bytes.len());
                bytes.set_len(bytes.len() + first.len() + second.len());
            }
            for (place, [first, second]) in places.into_iter().zip(requests) {
                place.copy_from_nonoverlapping(first.as_ptr(), first.len());
                place.add(first.len()).copy_from_nonoverlapping(second.as_ptr(), second.len());
            }
        }
    }

    /// Adds `request` to the row of `pe` after its length. It takes none that holds a handle, nor a long one that `may_go_alone`.
    #[inline(always)]
    pub(crate) fn push<T: Wire>(
        &mut self,
        pe: Pe,
        check: u64,
        request: &T,
        may_go_alone: bool,
    ) -> ThinResult<Option<Pushed>> {
        let row = &mut self.rows[pe];
        let start = row.bytes.len();
        if let Some((prefix, rest)) = row.bytes.spare_capacity_mut().split_at_mut_checked(4)
            && let (room, mut spare) = (rest.len(), Spare(rest))
            && row.is_listed
            && Step::Compact.take(request, &mut spare)
            && !Exports::discard_any()
        {
            let len = room - spare.0.len();
            prefix.write_copy_of_slice(&(len as u32).to_le_bytes());
            // SAFETY: the prefix and the request were just written.
            unsafe { row.bytes.set_len(start + 4 + len) };
            row.check = row.check.wrapping_add(check);
            if start + len >= self.batch {
                note_full(pe, &mut self.full);
            }
            return Ok(Some(Pushed { pe, check, len: 4 + len }));
        }
        let is_long = may_go_alone && codec::size(request) > LONGEST;
        self.push_slowly(pe, check, is_long, &|bytes| codec::encode_to_vec(request, bytes))
    }

    /// For the outcome of pushing a request whose caller has returned. If it was not pushed, the packer's group fails.
    #[inline(always)]
    pub(crate) fn or_refuse(&mut self, pushed: ThinResult<Option<Pushed>>) -> Option<Pushed> {
        #[cold]
        fn refuse(refusal: &mut Option<Thin>, error: Option<Thin>) {
            let cause = "a `Copy` type cannot own the handle that it serializes; put the handle in a field";
            refusal.get_or_insert_with(|| error.unwrap_or_else(|| Error::Encode(cause.into()).into()));
        }

        match pushed {
            Ok(Some(pushed)) => return Some(pushed),
            unpushed => refuse(&mut self.refusal, unpushed.err()),
        }
        None
    }

    /// Takes back a request that has just been pushed.
    pub(crate) fn pop(&mut self, Pushed { pe, check, len }: Pushed) {
        let row = &mut self.rows[pe];
        row.bytes.truncate(row.bytes.len() - len);
        row.check = row.check.wrapping_sub(check);
    }

    /// For a request that is the first of its row, does not fit in its capacity, or needs a trial.
    #[cold]
    #[inline(never)]
    fn push_slowly(
        &mut self,
        pe: Pe,
        check: u64,
        is_long: bool,
        encode: &dyn Fn(&mut Vec<u8>) -> crate::Result<()>,
    ) -> ThinResult<Option<Pushed>> {
        if Exports::discard_any() || is_long {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(64);
        let encoded = Imports::own(&self.lifetimes).lend(|| encode(&mut bytes));
        if Exports::discard_any() {
            return Ok(None);
        }
        encoded?;
        Ok(Some(self.push_encoded(pe, check, &[&(bytes.len() as u32).to_le_bytes(), &bytes])))
    }
}
