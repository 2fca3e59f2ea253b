//! Puts and gets over TCP, as eager active messages.
//!
//! UCX emulates its own with messages too, but copies the data at both ends, and needs a second round trip to flush a put. Here
//! the data goes from where it is to the socket, in *pieces* that each name their target. A *transfer* holds a slot until it has
//! been answered: a get by its data, and a put by an empty piece. Nothing relies on the order in which pieces arrive.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::ptr::{null, null_mut, with_exposed_provenance, with_exposed_provenance_mut};

use lamellae_core::backend::wire;
use lamellae_core::{Completion, Error, Pe, Result, racy};

use crate::engine::Engine;
use crate::ffi::*;
use crate::requests::{Kind, Operation, StreamId};

/// The id of these messages.
pub(crate) const TRANSFER: u32 = 1;

/// The most data in one message, which takes a system call. It just fits in six of the kernel's largest packets.
const PIECE: usize = 6 * (63 << 10);

/// The default of `UCX_TCP_TX_SEG_SIZE`, which has room for a piece and its headers. UCX would copy a piece once more if it had to
/// cut it up.
pub(crate) const SEGMENT: &str = "384K";

/// The longest transfer, which takes a quarter of a PE's window.
const MAX_TRANSFER: usize = 16 * PIECE;

/// Up to this length UCX's own get is quicker, since it is answered inside UCX.
pub(crate) const SHORT_GET: usize = 16 << 10;

const PUT: u64 = 0;
const GET: u64 = 1;
const ANSWER: u64 = 2;

/// It travels after the job's key.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    kind: u64,
    /// The PE that started the transfer, and its slot on that PE's worker.
    origin: Pe,
    slot: usize,
    /// The bytes of the whole transfer, and the addresses of the first of them that this message is about.
    len: usize,
    source: usize,
    target: usize,
}

/// The transfers that have reached one worker.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// How many bytes have come of each that has more pieces to come, by its endpoint and slot. An answer has no endpoint.
    partial: HashMap<(ucp_ep_h, usize), usize>,
    /// Those that are whole, for [`Engine::conclude`].
    pub(crate) whole: VecDeque<(ucp_ep_h, Header)>,
}

impl Arrivals {
    /// Stores a message's `data`. Returns `false` if it lacks the job's key.
    ///
    /// # Safety
    /// A message with the key must come from [`Engine::transfer_over_tcp`] or [`Engine::conclude`].
    pub(crate) unsafe fn accept(&mut self, job_key: u64, endpoint: ucp_ep_h, header: &[u8], data: &[u8]) -> bool {
        let Some(([_, kind, words @ ..], _)) = wire::unpack::<7>(header).filter(|(words, _)| words[0] == job_key)
        else {
            return false;
        };
        let [origin, slot, len, source, target] = words.map(|word| word as usize);
        if !data.is_empty() {
            // SAFETY: the origin's caller has vouched for the target, until the transfer is answered.
            unsafe { racy::copy(data.as_ptr(), with_exposed_provenance_mut(target), data.len()) };
        }
        if kind != GET && data.len() < len {
            let arrived = self.partial.remove(&(endpoint, slot)).unwrap_or(0) + data.len();
            if arrived < len {
                self.partial.insert((endpoint, slot), arrived);
                return true;
            }
        }
        self.whole.push_back((endpoint, Header { kind, origin, slot, len, source, target }));
        true
    }
}

impl Engine {
    /// Starts a put to `remote` on `pe`, or else a get from there, and returns how many bytes it took on.
    ///
    /// # Safety
    /// As for [`try_put`](lamellae_core::Context::try_put) or [`try_get`](lamellae_core::Context::try_get).
    pub(crate) unsafe fn transfer_over_tcp(
        &mut self,
        put: bool,
        stream: StreamId,
        (pe, remote): (Pe, usize),
        (buffer, len): (*mut u8, usize),
        done: &Completion,
    ) -> Result<usize> {
        if !self.requests.has_room(pe) {
            return Ok(0);
        }
        let (endpoint, local, len) = (self.peers.endpoint(pe)?, buffer.expose_provenance(), len.min(MAX_TRANSFER));
        let token = (!put).then(|| (Kind::Transfer, done.begin()));
        let operation = Operation { pe, stream: Some(stream), token, request: null_mut(), then_read: false };
        let (kind, source, target) = if put { (PUT, local, remote) } else { (GET, remote, local) };
        let header = Header { kind, origin: self.me, slot: self.requests.begin(operation), len, source, target };
        // SAFETY: the caller's promise.
        unsafe { self.send_pieces(endpoint, pe, header, put.then_some(done)) }.map(|()| len)
    }

    /// Answers a transfer that has arrived whole, or ends the one that it is the answer to.
    pub(crate) fn conclude(&mut self, endpoint: ucp_ep_h, header: Header) -> Result<()> {
        let Header { kind, origin, slot, len, .. } = header;
        match kind {
            ANSWER if self.requests.awaits_answer(slot) => {
                self.requests.end(slot);
                self.wake = true;
                Ok(())
            }
            PUT | GET if origin < self.peers.len() && !endpoint.is_null() => {
                let answer = Header { kind: ANSWER, len: if kind == GET { len } else { 0 }, ..header };
                // SAFETY: the source of a get stays alive until all of this has reached its origin.
                unsafe { self.send_pieces(endpoint, origin, answer, None) }
            }
            _ => Err(Error::Corrupt("a message over UCX belongs to no put or get".into())),
        }
    }

    /// Sends at least one message. `done` finishes when the source is reusable.
    ///
    /// # Safety
    /// Except for a get, the source must be readable until then.
    unsafe fn send_pieces(
        &mut self,
        endpoint: ucp_ep_h,
        pe: Pe,
        header: Header,
        done: Option<&Completion>,
    ) -> Result<()> {
        let Header { kind, origin, slot, len, source, target } = header;
        let (job_key, mut parameters) = (self.worker.events.borrow().job_key, self.worker.parameters());
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = UCP_AM_SEND_FLAG_EAGER | if kind == ANSWER { 0 } else { UCP_AM_SEND_FLAG_REPLY };
        let total = if kind == GET { 0 } else { len };
        for at in (0..total.max(1)).step_by(PIECE) {
            let words = &mut self.requests.next_buffers().words;
            words.clear();
            words.extend([job_key, kind].map(u64::to_le));
            words.extend([origin, slot, len, source + at, target + at].map(|word| (word as u64).to_le()));
            let (header, header_len) = (words.as_ptr().cast(), size_of_val(&words[..]));
            let data: *const c_void = if total == 0 { null() } else { with_exposed_provenance(source + at) };
            let (ucp, count) = (self.worker.ucp, PIECE.min(total - at));
            // SAFETY: the slot keeps the header until the operation ends, and the caller vouches for the data.
            let returned =
                unsafe { ucp.ucp_am_send_nbx(endpoint, TRANSFER, header, header_len, data, count, &parameters) };
            self.track(returned, pe, None, done.map(|done| (Kind::Transfer, done)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_count_in_any_order_and_only_with_the_key() {
        let (mut arrivals, mut memory) = (Arrivals::default(), [0u8; 4]);
        let target = memory.as_mut_ptr().expose_provenance() as u64;
        let mut deliver = |job_key, at, data: &[u8]| {
            let header = wire::pack(&[job_key, ANSWER, 0, 5, 4, 0, target + at]);
            // SAFETY: each piece lies inside `memory`.
            (unsafe { arrivals.accept(7, null_mut(), &header, data) }, arrivals.whole.len())
        };
        assert_eq!(deliver(7, 3, &[4]), (true, 0));
        assert_eq!(deliver(8, 1, &[9, 9, 9]), (false, 0));
        assert_eq!(deliver(7, 0, &[1, 2, 3]), (true, 1));
        assert_eq!((memory, arrivals.partial.len()), ([1, 2, 3, 4], 0));
    }
}
