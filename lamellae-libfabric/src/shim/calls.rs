//! The calls that the shim replaces.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::slice;

use lamellae_core::racy;
use lamellae_libfabric_sys::{
    self as sys, fi_addr_t, fi_info, fi_ioc, fi_msg, fi_msg_atomic, fi_msg_rma, fid, fid_cq, fid_domain, fid_ep,
    fid_fabric, fid_mr,
};

use super::{
    REGIONS, Region, SCRIBBLE, STATE, Verdict, check_local, check_remote, ensure, post, region, requires, rules, update,
};

/// Takes the advertised modes out of `info` again, so that the real provider keeps its own.
unsafe fn without_modes(info: *mut fi_info) -> *mut fi_info {
    // SAFETY: the description has its attributes.
    unsafe {
        (*info).mode &= !sys::FI_CONTEXT2;
        (*(*info).domain_attr).mr_mode &= !rules().mr_mode;
    }
    info
}

pub(crate) unsafe fn fi_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the real call's contract.
    unsafe { sys::fi_domain(fabric, without_modes(info), out, context) }
}

#[allow(clippy::too_many_arguments, reason = "libfabric's signature")]
pub(crate) unsafe fn fi_mr_reg(
    domain: *mut fid_domain,
    base: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    if rules().lockable.is_some_and(|limit| len > limit) {
        return -sys::FI_ENOMEM;
    }
    let page = rustix::param::page_size();
    let lead = base.addr() % page;
    let mut pages = vec![0; (lead + len).div_ceil(page)];
    // SAFETY: there is one byte for each page of the range.
    unsafe { libc::mincore(base.wrapping_byte_sub(lead).cast_mut(), lead + len, pages.as_mut_ptr()) };
    let backed = !requires(sys::FI_MR_ALLOCATED) || pages.iter().all(|page| page & 1 == 1);
    if let Err(code) = ensure(backed, "FI_MR_ALLOCATED: a page is not backed") {
        return code;
    }
    let key = if requires(sys::FI_MR_PROV_KEY) { lamellae_core::backend::random_u64().unwrap() } else { requested_key };
    // SAFETY: the real call's contract.
    let (code, mr) = unsafe { (sys::fi_mr_reg(domain, base, len, access, offset, key, flags, out, context), *out) };
    if code == 0 {
        let enabled = !requires(sys::FI_MR_ENDPOINT);
        REGIONS.lock().push(Region {
            mr: mr.addr(),
            base: base.expose_provenance(),
            len,
            access,
            key,
            endpoint: None,
            enabled,
        });
    }
    code
}

pub(crate) unsafe fn fi_mr_bind(mr: *mut fid_mr, to: *mut fid, flags: u64) -> c_int {
    // SAFETY: `to` is an open object.
    let to_endpoint = unsafe { (*to).fclass } == sys::FI_CLASS_EP as usize && flags == 0;
    let verdict = ensure(requires(sys::FI_MR_ENDPOINT) && to_endpoint, "FI_MR_ENDPOINT: a binding that is not allowed");
    verdict.map(|()| update(mr, |region| region.endpoint = Some(to.addr()))).err().unwrap_or(0)
}

pub(crate) unsafe fn fi_mr_enable(mr: *mut fid_mr) -> c_int {
    let bound = region(|region| region.mr == mr.addr() && region.endpoint.is_some()).is_some();
    let verdict = ensure(bound, "FI_MR_ENDPOINT: the region was enabled before it was bound");
    verdict.map(|()| update(mr, |region| region.enabled = true)).err().unwrap_or(0)
}

pub(crate) unsafe fn fi_mr_key(mr: *mut fid_mr) -> u64 {
    region(|region| region.mr == mr.addr() && region.enabled).map_or(sys::FI_KEY_NOTAVAIL, |region| region.key)
}

pub(crate) unsafe fn fi_mr_desc(mr: *mut fid_mr) -> *mut c_void {
    mr.cast()
}

pub(crate) unsafe fn fi_close(object: *mut fid) -> c_int {
    if region(|region| region.endpoint == Some(object.addr())).is_some() {
        return -sys::FI_EBUSY;
    }
    REGIONS.lock().retain(|region| region.mr != object.addr());
    // SAFETY: the real call's contract.
    let code = unsafe { sys::fi_close(object) };
    ensure(code == 0, "fi_close: the object is still in use").err().unwrap_or(0)
}

pub(crate) unsafe fn fi_cq_open(
    domain: *mut fid_domain,
    attributes: &mut sys::fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    let is_short = rules().provider == Some("cxi") && (1..131_072).contains(&attributes.size);
    // SAFETY: the real call's contract.
    let open = |()| unsafe { sys::fi_cq_open(domain, attributes, out, context) };
    ensure(!is_short, "cxi: the completion queue is shorter than the default").map_or_else(|code| code, open)
}

pub(crate) unsafe fn fi_cq_read(cq: *mut fid_cq, entries: *mut c_void, room: usize) -> isize {
    // SAFETY: the real call's contract; the backend's queue has this format, and each context is still valid.
    unsafe {
        let count = sys::fi_cq_read(cq, entries, room);
        for entry in slice::from_raw_parts(entries.cast::<sys::fi_cq_data_entry>(), count.max(0) as usize) {
            let intact = !rules().context2 || *entry.op_context.cast::<[u8; SCRIBBLE.len()]>() == SCRIBBLE;
            let _ = ensure(intact, "FI_CONTEXT2: the context was written while the provider owned it");
            STATE.with_borrow_mut(|state| state.contexts.retain(|context| *context != entry.op_context));
        }
        count
    }
}

pub(crate) unsafe fn fi_recv(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    desc: *mut c_void,
    from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    post(context, || {
        check_local(buffer, len, desc, sys::FI_RECV)?;
        // SAFETY: the real call's contract.
        Ok(unsafe { sys::fi_recv(ep, buffer, len, null_mut(), from, context) })
    })
}

pub(crate) unsafe fn fi_sendmsg(ep: *mut fid_ep, message: &fi_msg, mut flags: u64) -> isize {
    // SAFETY: the real call's contract, with one buffer. A tampered copy lives until its context is used again.
    post(message.context, || unsafe {
        let mut iov = *message.msg_iov;
        check_local(iov.iov_base, iov.iov_len, *message.desc, sys::FI_SEND)?;
        if let Some(tamper) = rules().tamper {
            let mut bytes = slice::from_raw_parts(iov.iov_base.cast::<u8>(), iov.iov_len).to_vec();
            tamper(&mut bytes);
            (iov.iov_base, iov.iov_len, flags) = (bytes.as_mut_ptr().cast(), bytes.len(), flags & !sys::FI_INJECT);
            STATE.with_borrow_mut(|state| state.forged.insert(message.context, bytes));
        }
        Ok(sys::fi_sendmsg(ep, &fi_msg { msg_iov: &iov, desc: &mut null_mut(), ..*message }, flags))
    })
}

unsafe fn transfer(message: &fi_msg_rma, [local, remote]: [u64; 2], call: impl FnOnce(&fi_msg_rma) -> isize) -> isize {
    post(message.context, || {
        // SAFETY: the message has one buffer and one remote range.
        let (iov, desc, mut target) = unsafe { (*message.msg_iov, *message.desc, *message.rma_iov) };
        check_local(iov.iov_base, iov.iov_len, desc, local)?;
        target.addr = check_remote(target.key, target.addr, target.len, remote)?;
        Ok(call(&fi_msg_rma { desc: &mut null_mut(), rma_iov: &target, ..*message }))
    })
}

pub(crate) unsafe fn fi_writemsg(ep: *mut fid_ep, message: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the real call's contract.
    unsafe {
        transfer(message, [sys::FI_WRITE, sys::FI_REMOTE_WRITE], |message| match rules().provider {
            Some("verbs;ofi_rxm") => write_late(ep, message),
            _ => sys::fi_writemsg(ep, message, flags),
        })
    }
}

/// Keeps the bytes for [`place_writes`], and gets the completion from a read of one byte into the context.
unsafe fn write_late(ep: *mut fid_ep, message: &fi_msg_rma) -> isize {
    // SAFETY: the message has one buffer and one remote range; its context is the provider's, and `tcp` does not use it.
    unsafe {
        let (source, target) = (*message.msg_iov, *message.rma_iov);
        let (spare, first) =
            (sys::iovec { iov_base: message.context, iov_len: 1 }, sys::fi_rma_iov { len: 1, ..target });
        let code =
            sys::fi_readmsg(ep, &fi_msg_rma { msg_iov: &spare, rma_iov: &first, ..*message }, sys::FI_COMPLETION);
        if code == 0 {
            let address = region(|region| region.key == target.key).unwrap().base + target.addr as usize;
            let bytes = slice::from_raw_parts(source.iov_base.cast::<u8>(), source.iov_len).to_vec();
            STATE.with_borrow_mut(|state| state.unplaced.entry(message.addr).or_default().push((address, bytes)));
        }
        code
    }
}

/// Moves the writes that `peer`'s card holds into its memory, as a read on the same connection does.
fn place_writes(peer: fi_addr_t) {
    for (address, bytes) in STATE.with_borrow_mut(|state| state.unplaced.remove(&peer)).into_iter().flatten() {
        // Holding the list keeps the region registered, and so its memory alive.
        let regions = REGIONS.lock();
        if regions.iter().any(|region| region.covers(address, bytes.len())) {
            // SAFETY: the PEs are threads of this process, and the range is in a region that peers may write.
            unsafe { racy::copy(bytes.as_ptr(), std::ptr::with_exposed_provenance_mut(address), bytes.len()) };
        }
    }
}

pub(crate) unsafe fn fi_readmsg(ep: *mut fid_ep, message: &fi_msg_rma, flags: u64) -> isize {
    place_writes(message.addr);
    // SAFETY: the real call's contract.
    unsafe { transfer(message, [sys::FI_READ, sys::FI_REMOTE_READ], |message| sys::fi_readmsg(ep, message, flags)) }
}

/// `others` are the result and comparison buffers, with their descriptors.
unsafe fn atomic(
    message: &fi_msg_atomic,
    others: &[(*const fi_ioc, *mut *mut c_void)],
    call: impl FnOnce(&fi_msg_atomic) -> isize,
) -> isize {
    let len = if matches!(message.datatype, sys::FI_INT32 | sys::FI_UINT32 | sys::FI_FLOAT) { 4 } else { 8 };
    // SAFETY: every list in the call has one entry.
    post(message.context, || unsafe {
        let check = |&(word, desc): &(*const fi_ioc, *mut *mut c_void)| -> Verdict {
            check_local((*word).addr, len, *desc, sys::FI_READ | sys::FI_WRITE)
        };
        others.iter().chain([&(message.msg_iov, message.desc)]).try_for_each(check)?;
        let mut target = *message.rma_iov;
        target.addr = check_remote(target.key, target.addr, len, sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE)?;
        Ok(call(&fi_msg_atomic { desc: &mut null_mut(), rma_iov: &target, ..*message }))
    })
}

pub(crate) unsafe fn fi_fetch_atomicmsg(
    ep: *mut fid_ep,
    message: &fi_msg_atomic,
    result: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the real call's contract.
    unsafe {
        atomic(message, &[(result, result_desc)], |message| {
            sys::fi_fetch_atomicmsg(ep, message, result, &mut null_mut(), count, flags)
        })
    }
}

#[allow(clippy::too_many_arguments, reason = "libfabric's signature")]
pub(crate) unsafe fn fi_compare_atomicmsg(
    ep: *mut fid_ep,
    message: &fi_msg_atomic,
    compare: *const fi_ioc,
    compare_desc: *mut *mut c_void,
    compares: usize,
    result: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    results: usize,
    flags: u64,
) -> isize {
    let none = &mut null_mut();
    // SAFETY: the real call's contract.
    unsafe {
        atomic(message, &[(compare, compare_desc), (result, result_desc)], |message| {
            sys::fi_compare_atomicmsg(ep, message, compare, none, compares, result, none, results, flags)
        })
    }
}
