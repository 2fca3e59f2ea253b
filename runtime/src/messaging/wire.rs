//! The layout of a frame: what one message on the bulk lane holds, after its [`Sequence`] number.
//!
//! A frame is a series of *runs*. Each has a [`Header`] and then records of one kind for one handler:
//!
//! | Kind | Record |
//! |---|---|
//! | send | the encoded message |
//! | call | a ticket (8 bytes), a length (4), the encoded message |
//! | reply | the call's ticket, a length with [`FAULT`] set if it failed, the encoded output or fault |
//! | table | the objects that the frame's handles refer to; at most one run |
//! | staged | where to fetch the real frame, which was too long for a message; the only run |

use crate::Error;
use crate::codec::{take, take_slice};
use crate::error::ThinResult;

/// Counts the frames from one PE to another, and wraps round.
pub(crate) type Sequence = u32;

/// A run's tag, its count of records, and their length in bytes.
pub(crate) type Header = [u32; 3];

pub(crate) const SEND: u32 = 0;
pub(crate) const CALL: u32 = 1;
pub(crate) const REPLY: u32 = 2;
pub(crate) const TABLE: u32 = 3;
pub(crate) const STAGED: u32 = 7;
/// Not a tag: no run is open.
pub(crate) const NO_RUN: u32 = u32::MAX;

pub(crate) const FAULT: u32 = 1 << 31;

/// The most records in one run.
pub(crate) const MAX_COUNT: u32 = 1 << 14;

/// The tag of a send or call for a handler.
#[inline]
pub(crate) fn tag(kind: u32, handler: u32) -> u32 {
    handler << 2 | kind
}

/// The inverse of [`tag`], if it is one.
#[inline]
pub(crate) fn handler_of(tag: u32) -> Option<(u32, u32)> {
    (tag & 3 <= CALL).then_some((tag & 3, tag >> 2))
}

/// The bytes of a call or reply before its value.
pub(crate) const PREFIX: usize = 12;

#[inline(always)]
pub(crate) fn prefix(ticket: u64, len: u32) -> [u8; PREFIX] {
    bytemuck::cast([ticket as u32, (ticket >> 32) as u32, len])
}

/// Takes a run off the front of a frame: its tag, count and records.
#[inline(always)]
pub(crate) fn take_run<'a>(frame: &mut &'a [u8]) -> ThinResult<(u32, u32, &'a [u8])> {
    let [tag, count, len] = take::<Header>(frame)?;
    if count > MAX_COUNT {
        return Err(Error::Decode(format!("a run claims {count} messages")).into());
    }
    Ok((tag, count, take_slice(frame, len as usize)?))
}

/// Takes a call or reply off the front of a run: its ticket, whether it is a fault, and its value.
#[inline(always)]
pub(crate) fn take_record<'a>(run: &mut &'a [u8]) -> ThinResult<(u64, bool, &'a [u8])> {
    let (ticket, len) = (take(run)?, take::<u32>(run)?);
    Ok((ticket, len & FAULT != 0, take_slice(run, (len & !FAULT) as usize)?))
}
