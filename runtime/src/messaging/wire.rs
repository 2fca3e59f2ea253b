//! The layout of a frame: what one message on the bulk lane holds, after its [`Sequence`] number.
//!
//! A frame is a series of *runs*. Each has a [`Header`] and then records of one kind for one handler:
//!
//! | Kind | Record |
//! |---|---|
//! | send | the encoded message |
//! | call | a ticket (8 bytes), a length (4), the encoded message |
//! | reply | the call's ticket, a length with [`FAULT`] set if it failed, the encoded output or fault |
//! | staged | where to fetch the real frame, which was too long for a message; the only run |
//!
//! If the first run's count has [`HAS_TABLE`] set, the runs are followed by a table of the objects that their handles refer to,
//! and then its length (4 bytes).

use crate::Error;
use crate::codec::{take, take_slice};
use crate::error::{Thin, ThinResult};

/// Counts the frames from one PE to another, and wraps round.
pub(crate) type Sequence = u32;

/// A run's tag, its count of records, and their length in bytes.
pub(crate) type Header = [u32; 3];

pub(crate) const SEND: u32 = 0;
pub(crate) const CALL: u32 = 1;
pub(crate) const REPLY: u32 = 2;
pub(crate) const STAGED: u32 = 7;
/// Not a tag: no run is open.
pub(crate) const NO_RUN: u32 = u32::MAX;

pub(crate) const FAULT: u32 = 1 << 31;
pub(crate) const HAS_TABLE: u32 = 1 << 31;

/// The most records in one run.
pub(crate) const MAX_COUNT: u32 = 1 << 14;

/// The tag of a send or call for a handler.
#[inline]
pub(crate) fn tag(kind: u32, handler: u32) -> u32 {
    handler << 2 | kind
}

/// The handler in a [`tag`], if it is one.
#[inline]
pub(crate) fn handler_of(tag: u32) -> Option<u32> {
    (tag & 3 <= CALL).then_some(tag >> 2)
}

/// The bytes of a call or reply before its value.
pub(crate) const PREFIX: usize = 12;

#[inline(always)]
pub(crate) fn prefix(ticket: u64, len: u32) -> [u8; PREFIX] {
    bytemuck::cast([ticket as u32, (ticket >> 32) as u32, len])
}

/// Takes the table off the end of a frame. It is empty if there is none.
#[inline(always)]
pub(crate) fn take_table<'a>(frame: &mut &'a [u8]) -> ThinResult<&'a [u8]> {
    if take::<Header>(&mut &**frame)?[1] & HAS_TABLE == 0 {
        return Ok(&[]);
    }
    let table = frame
        .split_last_chunk()
        .and_then(|(rest, &len)| rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(len) as usize)?));
    let (runs, table) = table.ok_or_else(|| Error::Decode("a frame's table is longer than the frame".into()))?;
    *frame = runs;
    Ok(table)
}

/// Takes a run off the front of a frame: its tag, count and records.
#[inline(always)]
pub(crate) fn take_run<'a>(frame: &mut &'a [u8]) -> ThinResult<(u32, u32, &'a [u8])> {
    #[cold]
    fn too_many(count: u32) -> Thin {
        Error::Decode(format!("a run claims {count} messages")).into()
    }

    let [tag, count, len] = take::<Header>(frame)?;
    let count = count & !HAS_TABLE;
    if count > MAX_COUNT {
        return Err(too_many(count));
    }
    Ok((tag, count, take_slice(frame, len as usize)?))
}

/// Takes a call or reply off the front of a run: its ticket, whether it is a fault, and its value.
#[inline(always)]
pub(crate) fn take_record<'a>(run: &mut &'a [u8]) -> ThinResult<(u64, bool, &'a [u8])> {
    let (ticket, len) = (take(run)?, take::<u32>(run)?);
    Ok((ticket, len & FAULT != 0, take_slice(run, (len & !FAULT) as usize)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(header: Header, rest: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(&header), rest].concat()
    }

    #[test]
    fn a_frame_is_split_into_its_runs_and_its_table() {
        let whole = run([REPLY, 1 | HAS_TABLE, 1], &[6, 7, 8, 2, 0, 0, 0]);
        let frame = &mut &whole[..];
        assert_eq!((take_table(frame), take_run(frame)), (Ok(&[7, 8][..]), Ok((REPLY, 1, &[6][..]))));
        assert!(frame.is_empty());
    }

    #[test]
    fn a_damaged_frame_is_refused() {
        for bad in [
            run([REPLY, 0, 0], &[])[..11].to_vec(),
            run([REPLY, 1, u32::MAX], &[0; 8]),
            run([REPLY, u32::MAX >> 1, 0], &[]),
            run([REPLY, HAS_TABLE, 0], &[]),
            run([REPLY, HAS_TABLE, 0], &[7, 2, 0, 0, 0]),
            run([REPLY, HAS_TABLE, 0], &[255; 4]),
        ] {
            let frame = &mut &bad[..];
            let parsed = take_table(frame).and_then(|_| take_run(frame));
            assert!(matches!(parsed.map_err(Error::from), Err(Error::Decode(_))), "{bad:?}");
        }
    }
}
