//! libfabric's objects: one endpoint with its queue, address vector and memory regions.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, null_mut};

use lamellae_core::backend::{random_u64, wire};
use lamellae_core::{Atomic, AtomicOp, AtomicType, Error, Result};

use crate::atomics::translate;
use crate::choose::is_bare_tcp;
use crate::discover::Info;
use crate::ffi::{self, check, fi_addr_t, fi_cq_data_entry, fid};

/// What the provider allows and requires.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) max_transfer: usize,
    /// The longest payload that is worth a message, and so the room in a large slot.
    pub(crate) max_message: usize,
    pub(crate) inject: usize,
    pub(crate) transmit_depth: usize,
    pub(crate) receive_depth: usize,
    /// A write may complete before it is visible, whatever was asked for.
    pub(crate) needs_flush: bool,
    /// Local buffers must lie in a region. `cxi` would register others itself, and cache that beyond their life.
    pub(crate) needs_local_regions: bool,
    /// A write from any memory can carry a word of remote CQ data. Only TCP with no layer counts: `ofi_rxm` crashes the target
    /// of such a write if that is cut off.
    pub(crate) can_notify: bool,
    mr_mode: c_int,
    key_size: usize,
    atomics: bool,
}

impl Limits {
    pub(crate) fn requires(&self, mr_mode: c_int) -> bool {
        self.mr_mode & mr_mode != 0
    }
}

/// Names a memory region, by its first address and a serial number.
pub(crate) type RegionId = (usize, u64);

struct Region {
    mr: *mut ffi::fid_mr,
    len: usize,
}

/// The local side of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) base: *mut u8,
    pub(crate) len: usize,
    /// Its region's descriptor; null if the provider needs none.
    pub(crate) desc: *mut c_void,
    /// An `fi_context2` that the provider owns until the completion, which names it.
    pub(crate) context: *mut c_void,
}

/// A place in a peer's memory region: its key, and an address or offset as the provider requires.
pub(crate) type Route = [u64; 2];

/// What a read of the completion queue gave.
pub(crate) enum Reaped<'a> {
    Done(&'a [fi_cq_data_entry]),
    Failed { context: *mut c_void, flags: u64, code: c_int, cause: String },
}

/// What a transfer does.
#[derive(Clone, Copy)]
pub(crate) enum Rma {
    Read,
    /// It completes when it is visible, unless it [needs a flush](Limits::needs_flush).
    Write,
    /// A write with this remote CQ data. It completes when its buffer is reusable.
    Notify(u64),
}

/// Dropping it discards every operation in flight.
pub(crate) struct Endpoint {
    pub(crate) limits: Limits,
    fabric: *mut ffi::fid_fabric,
    domain: *mut ffi::fid_domain,
    av: *mut ffi::fid_av,
    cq: *mut ffi::fid_cq,
    ep: *mut ffi::fid_ep,
    regions: BTreeMap<RegionId, Region>,
    serial: u64,
}

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use the objects, one at a time, which `&mut self` ensures.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Opens an endpoint of the `provider` that `info` describes, whose queue has room for `depth` completions.
    pub(crate) fn open(info: &Info, provider: &str, depth: usize, pes: usize) -> Result<Self> {
        #[cfg(test)]
        let provider = crate::shim::disguise().unwrap_or(provider);
        // `cxi` sizes the card's event queue by this, and unexpected messages fill that too. Zero gives its default.
        let depth = if provider == "cxi" { 0 } else { depth };
        let (library, info) = (ffi::library()?, info.as_ptr());
        // SAFETY: the description is valid, each object is used only once its opening has succeeded, and `drop` closes
        // those that are not null.
        ffi::keeping_signal_handlers(|| unsafe {
            // Each operation names its completion level. As a default, delivery could cost every message an answer.
            (*(*info).tx_attr).op_flags = 0;
            let needs_local_regions = provider == "cxi" || (*(*info).domain_attr).mr_mode & ffi::FI_MR_LOCAL != 0;
            let limits = Limits {
                max_transfer: (*(*info).ep_attr).max_msg_size,
                max_message: if is_bare_tcp(provider) { wire::MAX_LONG_MESSAGE } else { wire::MAX_MESSAGE },
                inject: (*(*info).tx_attr).inject_size,
                transmit_depth: (*(*info).tx_attr).size,
                receive_depth: (*(*info).rx_attr).size,
                needs_flush: provider == "verbs;ofi_rxm",
                needs_local_regions,
                can_notify: is_bare_tcp(provider) && !needs_local_regions && (*(*info).domain_attr).cq_data_size >= 8,
                mr_mode: (*(*info).domain_attr).mr_mode,
                key_size: (*(*info).domain_attr).mr_key_size,
                atomics: (*info).caps & ffi::FI_ATOMIC != 0,
            };
            let (fabric, domain, av, cq, ep) = Default::default();
            let mut it = Self { limits, fabric, domain, av, cq, ep, regions: BTreeMap::new(), serial: 0 };
            check("fi_fabric", (library.fi_fabric)((*info).fabric_attr, &mut it.fabric, null_mut()))?;
            check("fi_domain", ffi::fi_domain(it.fabric, info, &mut it.domain, null_mut()))?;
            // A domain that names a type may refuse the other. Either will do, since each address is stored.
            let named = (*(*info).domain_attr).av_type;
            let type_ = if named == ffi::FI_AV_UNSPEC { ffi::FI_AV_TABLE } else { named };
            let mut av = ffi::fi_av_attr { type_, count: pes, ..Default::default() };
            check("fi_av_open", ffi::fi_av_open(it.domain, &mut av, &mut it.av, null_mut()))?;
            let mut open_queue = |wait_obj| {
                let mut cq =
                    ffi::fi_cq_attr { size: depth, format: ffi::FI_CQ_FORMAT_DATA, wait_obj, ..Default::default() };
                check("fi_cq_open", ffi::fi_cq_open(it.domain, &mut cq, &mut it.cq, null_mut()))
            };
            open_queue(ffi::FI_WAIT_FD).or_else(|_| open_queue(ffi::FI_WAIT_NONE))?;
            check("fi_endpoint", ffi::fi_endpoint(it.domain, info, &mut it.ep, null_mut()))?;
            check("fi_ep_bind", ffi::fi_ep_bind(it.ep, it.av.cast(), 0))?;
            check("fi_ep_bind", ffi::fi_ep_bind(it.ep, it.cq.cast(), ffi::FI_TRANSMIT | ffi::FI_RECV))?;
            match ffi::fi_enable(it.ep) {
                code if code == -ffi::FI_EINVAL && provider == "verbs;ofi_rxm" => Err(ffi::failure(
                    "fi_enable failed: Invalid argument; the completion queue may be longer than the card allows: \
                     start the job with FI_UNIVERSE_SIZE set to its number of PEs, or less",
                )),
                code => check("fi_enable", code).map(|()| it),
            }
        })
    }

    /// A copy of the descriptor that becomes readable when there is work, if the provider has one.
    pub(crate) fn descriptor(&mut self) -> Result<Option<OwnedFd>> {
        let mut fd: c_int = -1;
        // SAFETY: the queue's wait object is a descriptor or nothing, so at most one `int` is written.
        if unsafe { ffi::fi_control(self.cq.cast(), ffi::FI_GETWAIT as c_int, (&raw mut fd).cast()) } != 0 || fd < 0 {
            return Ok(None);
        }
        // SAFETY: the descriptor is open as long as the queue is.
        unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().map(Some).map_err(|error| Error::os("dup", error))
    }

    /// Whether it is safe to sleep on the [descriptor](Self::descriptor), which must exist.
    pub(crate) fn may_sleep(&mut self) -> bool {
        // SAFETY: the queue is open on this fabric.
        unsafe { ffi::fi_trywait(self.fabric, &mut self.cq.cast::<fid>(), 1) == 0 }
    }

    pub(crate) fn name(&mut self) -> Result<Vec<u8>> {
        let mut name = vec![0; 512];
        let mut len = name.len();
        // SAFETY: `name` has room for `len` bytes.
        check("fi_getname", unsafe { ffi::fi_getname(self.ep.cast(), name.as_mut_ptr().cast(), &mut len) })?;
        name.truncate(len);
        Ok(name)
    }

    /// Learns a peer's [name](Self::name). No connection is made yet.
    pub(crate) fn insert(&mut self, name: &[u8]) -> Result<fi_addr_t> {
        // The provider decides how much to read, so give it an aligned and terminated copy with room to spare.
        let (mut padded, mut address) = (vec![0u64; 65], ffi::FI_ADDR_UNSPEC);
        // SAFETY: at most 512 bytes go into a buffer of 520, which then holds one address.
        let count = unsafe {
            ptr::copy_nonoverlapping(name.as_ptr(), padded.as_mut_ptr().cast(), name.len().min(512));
            ffi::fi_av_insert(self.av, padded.as_ptr().cast(), 1, &mut address, 0, null_mut())
        };
        check("fi_av_insert", if count == 0 { -ffi::FI_EADDRNOTAVAIL } else { count }).map(|()| address)
    }

    /// Registers memory for local use and, if `remote`, for peers, who reach its first byte by the route returned.
    ///
    /// # Safety
    /// The memory, which is not empty, must stay valid until it is deregistered or the endpoint is dropped.
    pub(crate) unsafe fn register(&mut self, base: *mut u8, len: usize, remote: bool) -> Result<(RegionId, Route)> {
        let access = ffi::FI_SEND | ffi::FI_RECV | ffi::FI_READ | ffi::FI_WRITE;
        let access = if remote { access | ffi::FI_REMOTE_READ | ffi::FI_REMOTE_WRITE } else { access };
        let (mut mr, mut key, mut code) = (null_mut(), 0, 0);
        // A short random key may be taken already.
        for _ in 0..16 {
            key = random_u64()? >> (64 - 8 * self.limits.key_size.clamp(1, 8));
            // SAFETY: the caller vouches for the memory.
            code = unsafe { ffi::fi_mr_reg(self.domain, base.cast(), len, access, 0, key, 0, &mut mr, null_mut()) };
            if code != -(ffi::FI_ENOKEY as c_int) {
                break;
            }
        }
        if code == 0 && self.limits.requires(ffi::FI_MR_ENDPOINT) {
            // SAFETY: the region was just opened, and nothing uses it yet.
            unsafe {
                code = ffi::fi_mr_bind(mr, self.ep.cast(), 0);
                code = if code == 0 { ffi::fi_mr_enable(mr) } else { code };
                if code != 0 {
                    ffi::fi_close(mr.cast());
                }
            }
        }
        if code != 0 {
            let detail = format!("libfabric cannot register it: {}", ffi::explain(code));
            return Err(Error::OutOfMemory { requested: len, detail });
        }
        if self.limits.requires(ffi::FI_MR_PROV_KEY) {
            // SAFETY: the region is open and enabled.
            key = unsafe { ffi::fi_mr_key(mr) };
        }
        self.serial += 1;
        let id = (base.addr(), self.serial);
        self.regions.insert(id, Region { mr, len });
        Ok((id, [key, if self.limits.requires(ffi::FI_MR_VIRT_ADDR) { base.addr() as u64 } else { 0 }]))
    }

    pub(crate) fn deregister(&mut self, id: RegionId) -> Result<()> {
        // SAFETY: the region is open, and leaves the table.
        self.regions.remove(&id).map_or(Ok(()), |region| check("fi_close", unsafe { ffi::fi_close(region.mr.cast()) }))
    }

    /// The descriptor to pass with a local buffer, or `None` if the provider cannot use the buffer where it is.
    pub(crate) fn desc(&mut self, base: *const u8, len: usize) -> Option<*mut c_void> {
        if !self.limits.needs_local_regions {
            return Some(null_mut());
        }
        // Only the nearest region is tried. If regions overlap, a miss costs a copy and nothing more.
        let ((start, _), region) = self.regions.range(..=(base.addr(), u64::MAX)).next_back()?;
        // SAFETY: the region is open.
        (base.addr() - start + len <= region.len).then(|| unsafe { ffi::fi_mr_desc(region.mr) })
    }

    /// Whether the provider claims the fetching form of this operation, which is the only form used.
    pub(crate) fn claims(&mut self, ty: AtomicType, op: AtomicOp) -> bool {
        let (Some((datatype, op, _)), mut count) = (translate(Atomic::new(ty, op, 0)), 0) else { return false };
        let valid = if op == ffi::FI_CSWAP { ffi::fi_compare_atomicvalid } else { ffi::fi_fetch_atomicvalid };
        // SAFETY: the endpoint is open, and its table of atomic calls is used only if it has one.
        unsafe {
            self.limits.atomics
                && !(*self.ep).atomic.is_null()
                && valid(self.ep, datatype, op, &mut count) == 0
                && count > 0
        }
    }

    fn inject_flag(&self, len: usize) -> u64 {
        if len <= self.limits.inject { ffi::FI_INJECT } else { 0 }
    }

    /// Posts a buffer for one message from anyone.
    ///
    /// # Safety
    /// Here and in the calls below, `local` must stay valid until the completion or until the endpoint is dropped.
    pub(crate) unsafe fn receive(&mut self, local: Local) -> isize {
        // SAFETY: the caller's promise.
        unsafe { ffi::fi_recv(self.ep, local.base.cast(), local.len, local.desc, ffi::FI_ADDR_UNSPEC, local.context) }
    }

    /// Sends a message, which completes as soon as its buffer is reusable.
    ///
    /// # Safety
    /// See [`receive`](Self::receive).
    pub(crate) unsafe fn send(&mut self, addr: fi_addr_t, local: Local) -> isize {
        let Local { base, len, mut desc, context } = local;
        let iov = ffi::iovec { iov_base: base.cast(), iov_len: len };
        let message = ffi::fi_msg { msg_iov: &iov, desc: &mut desc, iov_count: 1, addr, context, data: 0 };
        // SAFETY: the caller's promise.
        unsafe { ffi::fi_sendmsg(self.ep, &message, ffi::FI_COMPLETION | self.inject_flag(len)) }
    }

    /// Starts a read or a write.
    ///
    /// # Safety
    /// See [`receive`](Self::receive).
    pub(crate) unsafe fn transfer(&mut self, rma: Rma, addr: fi_addr_t, [key, at]: Route, local: Local) -> isize {
        let Local { base, len, mut desc, context } = local;
        let message = ffi::fi_msg_rma {
            msg_iov: &ffi::iovec { iov_base: base.cast(), iov_len: len },
            desc: &mut desc,
            iov_count: 1,
            addr,
            rma_iov: &ffi::fi_rma_iov { addr: at, len, key },
            rma_iov_count: 1,
            context,
            data: if let Rma::Notify(data) = rma { data } else { 0 },
        };
        let flags = ffi::FI_COMPLETION | self.inject_flag(len);
        // SAFETY: the caller's promise.
        unsafe {
            match rma {
                Rma::Read => ffi::fi_readmsg(self.ep, &message, ffi::FI_COMPLETION),
                Rma::Write => ffi::fi_writemsg(self.ep, &message, flags | ffi::FI_DELIVERY_COMPLETE),
                Rma::Notify(_) => ffi::fi_writemsg(self.ep, &message, flags | ffi::FI_REMOTE_CQ_DATA),
            }
        }
    }

    /// Starts an atomic operation, whose result lands in the first word of `local`. It always fetches, because an answer
    /// is the one proof of delivery that every provider gives.
    ///
    /// # Safety
    /// See [`receive`](Self::receive). `local` must hold three aligned words.
    pub(crate) unsafe fn atomic(&mut self, addr: fi_addr_t, [key, at]: Route, atomic: Atomic, local: Local) -> isize {
        let Some((datatype, op, operand)) = translate(atomic) else { return -ffi::FI_EOPNOTSUPP as isize };
        let word = |index: usize| ffi::fi_ioc { addr: local.base.wrapping_add(8 * index).cast(), count: 1 };
        let (mut result, mut descs) = (word(0), [local.desc; 3]);
        let [for_result, for_operand, for_expected] = descs.each_mut();
        let message = ffi::fi_msg_atomic {
            msg_iov: &word(1),
            desc: for_operand,
            iov_count: 1,
            addr,
            rma_iov: &ffi::fi_rma_ioc { addr: at, count: 1, key },
            rma_iov_count: 1,
            datatype,
            op,
            context: local.context,
            data: 0,
        };
        // Without the level, `cxi` answers before the new value has reached the target's memory.
        let flags = ffi::FI_COMPLETION | ffi::FI_DELIVERY_COMPLETE;
        // SAFETY: the caller's promise. Both targets are little-endian, so a narrow value starts its word.
        unsafe {
            local.base.cast::<[u64; 3]>().write([0, operand, atomic.expected]);
            if op == ffi::FI_CSWAP {
                ffi::fi_compare_atomicmsg(
                    self.ep,
                    &message,
                    &word(2),
                    for_expected,
                    1,
                    &mut result,
                    for_result,
                    1,
                    flags,
                )
            } else {
                ffi::fi_fetch_atomicmsg(self.ep, &message, &mut result, for_result, 1, flags)
            }
        }
    }

    /// Drives the provider, and reads completions into `entries`.
    #[inline]
    pub(crate) fn reap<'a>(&mut self, entries: &'a mut [MaybeUninit<fi_cq_data_entry>]) -> Result<Reaped<'a>> {
        // SAFETY: the queue has this entry format, and writes no more entries than fit.
        let mut code = unsafe { ffi::fi_cq_read(self.cq, entries.as_mut_ptr().cast(), entries.len()) } as c_int;
        if code == -(ffi::FI_EAVAIL as c_int) {
            let mut entry = ffi::fi_cq_err_entry::default();
            // SAFETY: `entry` is valid, and asks for no provider data to be copied.
            code = unsafe { ffi::fi_cq_readerr(self.cq, &mut entry, 0) } as c_int;
            if code > 0 {
                let cause = format!("{} (provider error {})", ffi::explain(entry.err), entry.prov_errno);
                return Ok(Reaped::Failed {
                    context: entry.op_context,
                    flags: entry.flags,
                    code: entry.err.abs(),
                    cause,
                });
            }
        }
        if code == -ffi::FI_EAGAIN {
            return Ok(Reaped::Done(&[]));
        }
        // SAFETY: it has written that many entries.
        check("fi_cq_read", code).map(|()| Reaped::Done(unsafe { entries[..code as usize].assume_init_ref() }))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: each object is open or null, is closed once, and outlives those opened on it.
        let close = |object: *mut fid| object.is_null() || unsafe { ffi::fi_close(object) } == 0;
        // Operations in flight use the regions, so the endpoint goes first, unless regions bound to it keep it open.
        let closed = close(self.ep.cast());
        for region in self.regions.values() {
            close(region.mr.cast());
        }
        let rest = [if closed { null_mut() } else { self.ep.cast() }, self.av.cast(), self.cq.cast()];
        for object in rest.into_iter().chain([self.domain.cast(), self.fabric.cast()]) {
            if !close(object) {
                tracing::warn!("libfabric refused to close one of its objects");
            }
        }
    }
}
