//! Puts and gets without RDMA, as eager active messages.
//!
//! UCX emulates its own with messages too. But it copies the data at both ends, may store a word twice, and needs a second round
//! trip to flush a put. Here the data goes from where it is to the socket, in *pieces* that each name their target. A transfer holds
//! a slot until it has been answered: a get by its data, and a put by an empty piece. Nothing relies on the order of the pieces.
//! A put that notifies is one piece, and has no answer.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{null, null_mut, with_exposed_provenance, with_exposed_provenance_mut};

use lamellae_core::backend::wire;
use lamellae_core::{Completion, Error, Pe, Result, racy};

use crate::engine::Engine;
use crate::ffi::{self, *};
use crate::requests::{Kind, Operation, StreamId};
use crate::worker::Events;

/// The id of these messages.
pub(crate) const TRANSFER: u32 = 1;

/// The most data in one message, which takes a system call. It just fits in six of the kernel's largest packets.
pub(crate) const PIECE: usize = 6 * (63 << 10);

/// The default of `UCX_TCP_TX_SEG_SIZE`, which has room for a piece and its headers. UCX would copy a piece once more if it had to
/// cut it up.
pub(crate) const SEGMENT: &str = "384K";

/// The longest transfer. The pieces of such a put take a quarter of a PE's window.
const MAX_TRANSFER: usize = 16 * PIECE;

/// Up to this length UCX's own get is quicker, by about 4%.
pub(crate) const SHORT_GET: usize = 16 << 10;

const PUT: u64 = 0;
const GET: u64 = 1;
const ANSWER: u64 = 2;
const NOTIFY: u64 = 3;

#[derive(Clone, Copy)]
struct Header {
    job_key: u64,
    kind: u64,
    /// The transfer's slot on the worker that started it, or the immediate data of a put that notifies.
    slot: usize,
    /// The bytes of the whole transfer, and the addresses of the first of them that this message is about.
    len: usize,
    source: usize,
    target: usize,
}

/// A header as it travels.
type Words = [u64; 6];

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let ([job_key, kind, rest @ ..], _): (Words, _) = wire::unpack(bytes)?;
        let [slot, len, source, target] = rest.map(|word| word as usize);
        Some(Self { job_key, kind, slot, len, source, target })
    }

    /// The header and the data of each message, of which there is at least one.
    fn pieces(self) -> impl Iterator<Item = (Words, *const c_void, usize)> {
        let Self { job_key, kind, slot, len, source, target } = self;
        let total = if kind == GET { 0 } else { len };
        (0..total.max(1)).step_by(PIECE).map(move |at| {
            let words = [job_key, kind, slot as u64, len as u64, (source + at) as u64, (target + at) as u64];
            let data = if total == 0 { null() } else { with_exposed_provenance(source + at) };
            (words.map(u64::to_le), data, PIECE.min(total - at))
        })
    }
}

impl Engine {
    /// Starts a put to `remote` on `pe`, or else a get from there, and returns how many bytes it took on.
    ///
    /// # Safety
    /// As for [`try_put`](lamellae_core::Context::try_put) or [`try_get`](lamellae_core::Context::try_get).
    pub(crate) unsafe fn transfer_by_messages(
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
        let (job_key, slot) = (self.worker.events.borrow().job_key, self.requests.begin(operation));
        // SAFETY: the caller's promise.
        unsafe { self.send_pieces((pe, endpoint), Header { job_key, kind, slot, len, source, target }, done) }?;
        Ok(len)
    }

    /// Starts a put to `target` on `pe` that carries `notification`. This must be the main worker, which has the message queues.
    ///
    /// # Safety
    /// As for [`try_put_notify`](lamellae_core::Context::try_put_notify).
    pub(crate) unsafe fn put_notify(
        &mut self,
        (pe, target): (Pe, usize),
        (source, len): (*const u8, usize),
        notification: [u8; 4],
        done: &Completion,
    ) -> Result<bool> {
        let (endpoint, mut events) = (self.peers.endpoint(pe)?, self.worker.events.borrow_mut());
        let carried = events.queues.immediate_for(self.me, pe, notification).filter(|_| self.requests.has_room(pe));
        let Some((frame, immediate)) = carried else { return Ok(false) };
        events.queues.sent(pe, frame, notification.len());
        let (job_key, slot, source) = (events.job_key, immediate as usize, source.expose_provenance());
        drop(events);
        // A put to this PE arrives inside the call.
        self.wake |= pe == self.me;
        // SAFETY: the caller's promise.
        unsafe { self.send_pieces((pe, endpoint), Header { job_key, kind: NOTIFY, slot, len, source, target }, done) }?;
        Ok(true)
    }

    /// # Safety
    /// Unless this is a get, its source must be readable until `done` finishes.
    unsafe fn send_pieces(&mut self, (pe, endpoint): (Pe, ucp_ep_h), whole: Header, done: &Completion) -> Result<()> {
        let Header { kind, len, source, .. } = whole;
        // A C program's wild pointer is to fault here. If the kernel found it, UCX would report a lost peer.
        for at in (0..len).step_by(4096).chain([len - 1]).filter(|_| kind != GET) {
            // SAFETY: the caller vouches for the source.
            unsafe { racy::copy_one(with_exposed_provenance::<u8>(source + at), std::hint::black_box(&mut 0)) };
        }
        let (ucp, mut parameters) = (self.worker.ucp, self.worker.parameters());
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = UCP_AM_SEND_FLAG_EAGER | if kind == NOTIFY { 0 } else { UCP_AM_SEND_FLAG_REPLY };
        for (header, data, count) in whole.pieces() {
            let words = &mut self.requests.next_buffers().words;
            words.clear();
            words.extend(header);
            // SAFETY: the piece's own slot keeps the header until it has been sent, and the caller vouches for the data.
            let returned = unsafe {
                ucp.ucp_am_send_nbx(
                    endpoint,
                    TRANSFER,
                    words.as_ptr().cast(),
                    size_of::<Words>(),
                    data,
                    count,
                    &parameters,
                )
            };
            self.track(returned, pe, None, (kind != GET).then_some((Kind::Transfer, done)))?;
        }
        Ok(())
    }
}

/// The pieces that have reached one worker.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// How many bytes have come of each transfer that has more to come, by its endpoint and slot. An answer has no endpoint.
    partial: HashMap<(ucp_ep_h, usize), usize>,
    /// The slots of this worker's transfers that have been answered.
    pub(crate) answered: Vec<usize>,
}

impl Arrivals {
    /// Counts a message with `count` bytes of data, and returns whether it is the last of its transfer.
    fn is_last(&mut self, endpoint: ucp_ep_h, Header { kind, slot, len, .. }: Header, count: usize) -> bool {
        if kind == GET || count == len {
            return true;
        }
        let arrived = self.partial.remove(&(endpoint, slot)).unwrap_or(0) + count;
        self.partial.extend((arrived < len).then_some(((endpoint, slot), arrived)));
        arrived >= len
    }
}

/// Takes a message, whose sender can be answered through `endpoint` unless that is null.
///
/// # Safety
/// Call it only in UCX's callback, with what that was given. Afterwards UCX may destroy the endpoint, and tell nobody.
pub(crate) unsafe fn receive(events: &RefCell<Events>, endpoint: ucp_ep_h, header: &[u8], data: &[u8]) {
    let Some(header) = Header::parse(header).filter(|header| header.job_key == events.borrow().job_key) else {
        return tracing::warn!(len = data.len(), "refused a put or get that lacks this job's key");
    };
    if !data.is_empty() {
        // SAFETY: only this job's PEs have the key. The origin's caller vouches for the target until all of it has arrived.
        unsafe { racy::copy(data.as_ptr(), with_exposed_provenance_mut(header.target), data.len()) };
    }
    if !events.borrow_mut().arrivals.is_last(endpoint, header, data.len()) {
        return;
    }
    let answered = match header.kind {
        ANSWER => return events.borrow_mut().arrivals.answered.push(header.slot),
        NOTIFY => events.borrow_mut().queues.accept_immediate(header.slot as u64),
        // SAFETY: this is the callback, and the origin's caller vouches for the source of a get until it has all of it.
        PUT | GET if !endpoint.is_null() => unsafe { answer(endpoint, header) },
        _ => Err(stray()),
    };
    if let Err(error) = answered {
        events.borrow_mut().corrupt.get_or_insert(error);
    }
}

pub(crate) fn stray() -> Error {
    Error::Corrupt("a message over UCX belongs to no put or get".into())
}

/// An answer takes no slot, so it holds up nothing of its sender's own. The origin's window bounds how many there are.
///
/// # Safety
/// The endpoint must be open, and the source of a get readable until its origin has all of it.
unsafe fn answer(endpoint: ucp_ep_h, request: Header) -> Result<()> {
    unsafe extern "C" fn on_sent(request: *mut c_void, _: ucs_status_t, header: *mut c_void) {
        // SAFETY: UCX has finished with both, and the header is the box that it was given.
        unsafe {
            drop(Box::from_raw(header.cast::<Words>()));
            Library::get().into_iter().for_each(|ucp| ucp.ucp_request_free(request));
        }
    }

    let (ucp, len) = (ffi::library()?, if request.kind == GET { request.len } else { 0 });
    let op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    let mut parameters = ucp_request_param_t { op_attr_mask, flags: UCP_AM_SEND_FLAG_EAGER, ..Default::default() };
    parameters.cb.send = Some(on_sent);
    for (header, data, count) in (Header { kind: ANSWER, len, ..request }).pieces() {
        let header = Box::into_raw(Box::new(header));
        parameters.user_data = header.cast();
        // SAFETY: the caller's promise. The callback frees the header, unless the call ends at once.
        let status = unsafe {
            let returned =
                ucp.ucp_am_send_nbx(endpoint, TRANSFER, header.cast(), size_of::<Words>(), data, count, &parameters);
            immediate(returned).inspect(|_| drop(Box::from_raw(header)))
        };
        match status {
            None | Some(UCS_OK) => {}
            Some(status) if is_local(status) => return check("answering a put or get", status),
            // The origin has lost its connection, or the failure detector will find it gone.
            Some(_) => break,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use lamellae_core::backend::MessageQueues;

    use super::*;

    #[test]
    fn pieces_count_in_any_order_and_only_with_the_key() {
        let (pes, arrivals, completed, lost, corrupt) = Default::default();
        let queues = MessageQueues::new(1, 0);
        let events = RefCell::new(Events { job_key: 7, pes, queues, arrivals, completed, lost, corrupt });
        let mut memory = [0u8; 4];
        let target = memory.as_mut_ptr().expose_provenance() as u64;
        let deliver = |job_key, at, data: &[u8]| {
            // SAFETY: each piece lies inside `memory`, and an answer uses no endpoint.
            unsafe { receive(&events, null_mut(), &wire::pack(&[job_key, ANSWER, 5, 4, 0, target + at]), data) };
            events.borrow().arrivals.answered.clone()
        };
        assert_eq!(deliver(7, 3, &[4]), []);
        assert_eq!(deliver(8, 1, &[9, 9, 9]), []);
        assert_eq!(deliver(7, 0, &[1, 2, 3]), [5]);
        assert_eq!((memory, events.borrow().arrivals.partial.len()), ([1, 2, 3, 4], 0));
    }
}
