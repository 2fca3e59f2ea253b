//! One worker's endpoint to each PE and the keys of its segments, both made on first use.

use std::ptr::{NonNull, null, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use lamellae_core::backend::wire;
use lamellae_core::{Error, Pe, Result};

use crate::ffi::*;
use crate::key::Key;
use crate::worker::{MESSAGE, Worker};

/// How many keys of one PE are kept while nobody has them attached. Each large message attaches its sender's pool.
const IDLE_KEYS: usize = 4;
/// A longer mapping is not kept, because it holds on to its memory after the owner has destroyed the segment.
const IDLE_MAPPING: u64 = 64 << 20;

/// What a PE tells the others at start-up.
pub(crate) struct PeerInfo {
    /// A random number. That of PE 0 is the job's key.
    pub(crate) nonce: u64,
    /// That of its main worker.
    pub(crate) address: Vec<u8>,
    /// The key of a word that peers read to flush their writes. It is empty unless the PE has RDMA.
    pub(crate) flush_word: Vec<u8>,
}

impl PeerInfo {
    pub(crate) fn encode(&self) -> Vec<u8> {
        [&wire::pack(&[self.nonce, self.address.len() as u64])[..], &self.address, &self.flush_word].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let parts =
            wire::unpack(bytes).and_then(|([nonce, len], rest)| Some((nonce, rest.split_at_checked(len as usize)?)));
        let short = || Error::Corrupt("a PE's worker address was cut short at start-up".into());
        let (nonce, (address, flush_word)) = parts.filter(|(_, (address, _))| !address.is_empty()).ok_or_else(short)?;
        Ok(Self { nonce, address: address.into(), flush_word: flush_word.into() })
    }
}

/// An unpacked remote key.
pub(crate) struct Rkey {
    worker: Rc<Worker>,
    handle: ucp_rkey_h,
}

impl Rkey {
    /// Where `address` of the owner is in this process, if it is mapped here. It is for as long as this key lives.
    pub(crate) fn pointer(&self, address: u64) -> Option<NonNull<u8>> {
        let mut local = null_mut();
        // SAFETY: the key is alive.
        let status = unsafe { self.worker.ucp.ucp_rkey_ptr(self.handle, address, &mut local) };
        NonNull::new(local.cast()).filter(|_| status == UCS_OK)
    }
}

impl Drop for Rkey {
    fn drop(&mut self) {
        // A key that outlives its worker is leaked, along with its mapping.
        if !self.worker.handle().is_null() {
            // SAFETY: the key's operations are over, and its endpoint is open.
            unsafe { self.worker.ucp.ucp_rkey_destroy(self.handle) };
        }
    }
}

struct Attachment {
    serial: u64,
    len: u64,
    users: usize,
    packed: Vec<u8>,
    rkey: Option<Rkey>,
    mapped: Option<NonNull<u8>>,
}

#[derive(Default)]
struct Peer {
    endpoint: Option<NonNull<ucp_ep>>,
    attachments: Vec<Attachment>,
    /// The key and address of its flush word, once that has been read.
    flush_word: Option<(Rkey, u64)>,
}

pub(crate) struct Peers {
    me: Pe,
    all: Vec<Peer>,
    infos: Arc<[PeerInfo]>,
    worker: Rc<Worker>,
}

impl Peers {
    pub(crate) fn new(worker: Rc<Worker>, me: Pe, infos: Arc<[PeerInfo]>) -> Self {
        Self { me, all: infos.iter().map(|_| Peer::default()).collect(), infos, worker }
    }

    #[inline]
    pub(crate) fn endpoint(&mut self, pe: Pe) -> Result<ucp_ep_h> {
        self.all[pe].endpoint.map_or_else(|| self.connect(pe), |endpoint| Ok(endpoint.as_ptr()))
    }

    #[cold]
    fn connect(&mut self, pe: Pe) -> Result<ucp_ep_h> {
        let (peer, mut endpoint) = (&mut self.all[pe], null_mut());
        // UCX's mode for peer failures is not used: it rules out some transports, and in UCX 1.22 all atomics. Without
        // it the handler is best effort: UCX promises no call, so it is the failure detector that finds every failure.
        let parameters = ucp_ep_params_t {
            field_mask: (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER).into(),
            address: self.infos[pe].address.as_ptr().cast(),
            err_handler: self.worker.error_handler(),
            ..Default::default()
        };
        // SAFETY: the address is a worker's, as the bootstrap delivered it.
        match unsafe { self.worker.ucp.ucp_ep_create(self.worker.handle(), &parameters, &mut endpoint) } {
            UCS_OK => peer.endpoint = NonNull::new(endpoint),
            status => {
                let fix = "if it is alive, check that UCX_TLS and UCX_NET_DEVICES leave a way to it";
                return Err(Error::PeerFailed {
                    pe,
                    cause: format!("UCX cannot reach it: {}; {fix}", explain(status)),
                });
            }
        }
        if pe != self.me {
            self.wire_up(endpoint);
        }
        Ok(endpoint)
    }

    /// Has UCX exchange a new endpoint's id with its peer, by an empty message that asks for a way to reply. If UCX started
    /// that later, behind a full TCP socket, it would drop its queued answer to the peer's own connection request.
    fn wire_up(&self, endpoint: ucp_ep_h) {
        let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY);
        let (parameters, ucp) = (ucp_request_param_t { op_attr_mask, flags, ..Default::default() }, self.worker.ucp);
        // SAFETY: the endpoint is open, and the message has no bytes. A request that is freed goes on by itself, and a
        // failure shows in the endpoint's next operation.
        unsafe {
            let request = ucp.ucp_am_send_nbx(endpoint, MESSAGE, null(), 0, null(), 0, &parameters);
            immediate(request).is_none().then(|| ucp.ucp_request_free(request));
        }
    }

    pub(crate) fn owner_of(&self, endpoint: ucp_ep_h) -> Pe {
        self.all.iter().position(|peer| peer.endpoint == NonNull::new(endpoint)).unwrap_or(self.me)
    }

    pub(crate) fn unpack(&mut self, pe: Pe, packed: &[u8]) -> Result<Rkey> {
        let (endpoint, mut handle) = (self.endpoint(pe)?, null_mut());
        // SAFETY: the endpoint is open, and `packed` is the whole of a key that its PE packed.
        match unsafe { self.worker.ucp.ucp_ep_rkey_unpack(endpoint, packed.as_ptr().cast(), &mut handle) } {
            UCS_OK => Ok(Rkey { worker: self.worker.clone(), handle }),
            status => Err(failure(format!("cannot attach a segment of PE {pe}: {}", explain(status)))),
        }
    }

    pub(crate) fn has_flush_word(&self, pe: Pe) -> bool {
        !self.infos[pe].flush_word.is_empty()
    }

    /// The endpoint, key and address for a read of the flush word of `pe`.
    pub(crate) fn flush_word(&mut self, pe: Pe) -> Result<(ucp_ep_h, ucp_rkey_h, u64)> {
        let (rkey, address) = match self.all[pe].flush_word.take() {
            Some(known) => known,
            None => {
                let infos = self.infos.clone();
                let damaged = || Error::Corrupt(format!("the key that PE {pe} gave at start-up is damaged"));
                let key = Key::decode(&infos[pe].flush_word).ok_or_else(damaged)?;
                (self.unpack(pe, key.packed)?, key.base)
            }
        };
        let handle = self.all[pe].flush_word.insert((rkey, address)).0.handle;
        Ok((self.endpoint(pe)?, handle, address))
    }

    #[cfg(test)]
    pub(crate) fn has_read_flush_word(&self, pe: Pe) -> bool {
        self.all[pe].flush_word.is_some()
    }

    /// Returns where the segment is in this process, if `may_map` and UCX can map it.
    pub(crate) fn attach(&mut self, pe: Pe, key: &Key<'_>, may_map: bool) -> Result<Option<NonNull<u8>>> {
        if let Some(known) = self.all[pe].attachments.iter_mut().find(|known| known.serial == key.serial) {
            known.users += 1;
            return Ok(known.mapped);
        }
        let no_room = |error| match error {
            Error::Backend { message, .. } => Error::OutOfMemory { requested: key.len as usize, detail: message },
            other => other,
        };
        let rkey = may_map.then(|| self.unpack(pe, key.packed).map_err(no_room)).transpose()?;
        let mapped = rkey.as_ref().and_then(|rkey| rkey.pointer(key.base));
        let (serial, len, packed) = (key.serial, key.len, key.packed.to_vec());
        self.all[pe].attachments.push(Attachment { serial, len, users: 1, packed, rkey, mapped });
        Ok(mapped)
    }

    /// No key is destroyed if `pe` is `busy`, because a queued operation may use it. A later call catches up.
    /// If any was, this returns the serials that are left.
    pub(crate) fn detach(&mut self, pe: Pe, serial: u64, busy: bool) -> Option<Vec<u64>> {
        let attachments = &mut self.all[pe].attachments;
        attachments.iter_mut().filter(|it| it.serial == serial).for_each(|it| it.users -= 1);
        if busy {
            return None;
        }
        let before = attachments.len();
        attachments.retain(|it| it.users > 0 || it.mapped.is_none() || it.len <= IDLE_MAPPING);
        for _ in IDLE_KEYS..attachments.iter().filter(|it| it.users == 0).count() {
            attachments.iter().position(|it| it.users == 0).map(|oldest| attachments.remove(oldest));
        }
        (attachments.len() < before).then(|| attachments.iter().map(|it| it.serial).collect())
    }

    /// The packed key of a segment, if it is known here.
    #[inline]
    pub(crate) fn packed(&self, pe: Pe, serial: u64) -> Option<&[u8]> {
        self.all[pe].attachments.iter().find(|it| it.serial == serial).map(|it| &*it.packed)
    }

    /// Copies a key that the main worker has attached.
    pub(crate) fn learn(&mut self, pe: Pe, serial: u64, packed: Vec<u8>) {
        self.all[pe].attachments.push(Attachment { serial, len: 0, users: 0, packed, rkey: None, mapped: None });
    }

    /// Destroys the keys of `pe` apart from `kept`. No operation on it may be unfinished.
    pub(crate) fn forget(&mut self, pe: Pe, kept: &[u64]) {
        self.all[pe].attachments.retain(|it| kept.contains(&it.serial));
    }

    /// The endpoint and key for an operation on an attached segment.
    #[inline]
    pub(crate) fn route(&mut self, pe: Pe, serial: u64) -> Result<(ucp_ep_h, ucp_rkey_h)> {
        let index = self.all[pe].attachments.iter().position(|it| it.serial == serial);
        let index =
            index.ok_or_else(|| failure(format!("an operation names a segment of PE {pe} that is not attached")))?;
        let handle = match &self.all[pe].attachments[index] {
            Attachment { rkey: Some(rkey), .. } => rkey.handle,
            Attachment { packed, .. } => {
                let rkey = self.unpack(pe, &packed.clone())?;
                self.all[pe].attachments[index].rkey.insert(rkey).handle
            }
        };
        Ok((self.endpoint(pe)?, handle))
    }
}
