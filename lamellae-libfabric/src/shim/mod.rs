//! Stands between the backend and the `tcp` provider in unit tests, and makes the provider as strict as hardware.
//!
//! Each function here replaces the libfabric call of the same name, and has that call's safety contract. It checks the
//! arguments against the calling thread's [`Rules`], taken from `fi_mr(3)` and `fi_getinfo(3)`, and turns them into what
//! `tcp` expects. A broken rule is recorded, and the call fails. Each PE must stay on one thread.

mod calls;
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

pub(crate) use calls::*;
use lamellae_libfabric_sys::{self as sys, fi_context2, fi_info, fid_mr};
use parking_lot::Mutex;

/// Edits a message on its way out.
type Tamper = fn(&mut Vec<u8>);

#[derive(Clone, Copy, Debug, Default)]
struct Rules {
    mr_mode: c_int,
    context2: bool,
    max_transfer: Option<usize>,
    /// Enforce the rules without advertising them, so that the backend is bound to break them.
    secret: bool,
    /// Say "try again" to every third operation.
    congested: bool,
    /// Refuse longer registrations, as a limit on locked memory does.
    lockable: Option<usize>,
    tamper: Option<Tamper>,
    /// Behave as this provider does. Under `verbs;ofi_rxm`, a write reaches memory only when a read follows it. Under
    /// `cxi`, an unregistered buffer, which it would cache, and a short completion queue each break a rule.
    provider: Option<&'static str>,
}

#[derive(Default)]
struct State {
    rules: Rules,
    violations: Vec<String>,
    posts: usize,
    /// The contexts that the provider owns.
    contexts: Vec<*mut c_void>,
    /// Tampered messages, which must outlive their sends.
    forged: HashMap<*mut c_void, Vec<u8>>,
    /// The writes that each peer's card has acknowledged and still holds, with the addresses that they are for.
    unplaced: HashMap<sys::fi_addr_t, Vec<(usize, Vec<u8>)>>,
}

thread_local!(static STATE: RefCell<State> = RefCell::default());

#[derive(Clone, Copy)]
struct Region {
    mr: usize,
    base: usize,
    len: usize,
    access: u64,
    key: u64,
    /// The endpoint that it is bound to.
    endpoint: Option<usize>,
    enabled: bool,
}

/// The regions of every PE in the process.
static REGIONS: Mutex<Vec<Region>> = Mutex::new(Vec::new());

/// What the provider leaves in a context while it owns it.
const SCRIBBLE: [u8; size_of::<fi_context2>()] = [0xa5; _];

type Verdict<T = ()> = Result<T, c_int>;

fn rules() -> Rules {
    STATE.with_borrow(|state| state.rules)
}

/// The provider that the backend should take `tcp` for.
pub(crate) fn disguise() -> Option<&'static str> {
    rules().provider.filter(|_| !rules().secret)
}

fn requires(mode: c_int) -> bool {
    rules().mr_mode & mode != 0
}

fn ensure(holds: bool, rule: &str) -> Verdict {
    if !holds {
        STATE.with_borrow_mut(|state| state.violations.push(rule.into()));
    }
    if holds { Ok(()) } else { Err(-sys::FI_EINVAL) }
}

fn region(matches: impl Fn(&Region) -> bool) -> Option<Region> {
    REGIONS.lock().iter().copied().find(matches)
}

fn update(mr: *mut fid_mr, change: impl FnOnce(&mut Region)) {
    REGIONS.lock().iter_mut().find(|region| region.mr == mr.addr()).map(change);
}

impl Region {
    fn covers(&self, address: usize, len: usize) -> bool {
        address.checked_sub(self.base).is_some_and(|offset| offset + len <= self.len)
    }
}

/// Checks a local buffer and its descriptor.
fn check_local(buffer: *const c_void, len: usize, desc: *mut c_void, access: u64) -> Verdict {
    ensure(rules().max_transfer.is_none_or(|limit| len <= limit), "max_msg_size: the transfer is too long")?;
    let region = region(|region| region.mr == desc.addr() && region.enabled && region.access & access == access);
    let registered = region.is_some_and(|region| region.covers(buffer.addr(), len));
    ensure(registered || rules().provider != Some("cxi"), "cxi: the provider would cache this buffer")?;
    ensure(registered || !requires(sys::FI_MR_LOCAL), "FI_MR_LOCAL: the descriptor does not cover the buffer")
}

/// Checks a remote range, and returns its offset in the region.
fn check_remote(key: u64, address: u64, len: usize, access: u64) -> Verdict<u64> {
    let Some(region) = region(|region| region.key == key && region.access & access == access) else {
        return ensure(false, "FI_MR_PROV_KEY: no region has this key").map(|()| 0);
    };
    ensure(region.enabled, "FI_MR_ENDPOINT: the region is not enabled")?;
    let absolute = address as usize + if requires(sys::FI_MR_VIRT_ADDR) { 0 } else { region.base };
    ensure(region.covers(absolute, len), "FI_MR_VIRT_ADDR: the address is outside the region")?;
    Ok((absolute - region.base) as u64)
}

/// Runs `call`, and takes `context` over if that succeeds.
fn post(context: *mut c_void, call: impl FnOnce() -> Verdict<isize>) -> isize {
    let (posts, busy) = STATE.with_borrow_mut(|state| {
        state.posts += 1;
        (state.posts, state.contexts.iter().any(|other| other.addr().abs_diff(context.addr()) < SCRIBBLE.len()))
    });
    if rules().congested && posts % 3 == 0 {
        return -sys::FI_EAGAIN as isize;
    }
    let usable = !rules().context2 || !context.is_null() && !busy;
    let code = ensure(usable, "FI_CONTEXT2: the context is missing or in use").and_then(|()| call());
    if code == Ok(0) && rules().context2 {
        // SAFETY: in this mode the context is an `fi_context2` that is now the provider's.
        unsafe { context.cast::<[u8; SCRIBBLE.len()]>().write(SCRIBBLE) };
        STATE.with_borrow_mut(|state| state.contexts.push(context));
    }
    code.unwrap_or_else(|code| code as isize)
}

/// Adds the rules to what `fi_getinfo` found, or finds nothing if the hints do not accept them.
pub(crate) unsafe fn advertise(hints: &fi_info, list: *mut fi_info) -> *mut fi_info {
    let rules = rules();
    let mode = if rules.context2 { sys::FI_CONTEXT2 } else { 0 };
    // SAFETY: the hints and every node of the list have their attributes.
    unsafe {
        if rules.mr_mode & !(*hints.domain_attr).mr_mode != 0 || mode & !hints.mode != 0 {
            return null_mut();
        }
        let mut node = list;
        while let Some(info) = node.as_mut().filter(|_| !rules.secret) {
            info.mode |= mode;
            (*info.domain_attr).mr_mode |= rules.mr_mode;
            (*info.ep_attr).max_msg_size = rules.max_transfer.unwrap_or((*info.ep_attr).max_msg_size);
            node = info.next;
        }
    }
    list
}
