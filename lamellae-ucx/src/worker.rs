//! A UCP context with its one worker, and the callbacks through which that reports.
//!
//! UCX runs the callbacks inside our calls to it, so [`Events`] must not be borrowed during one.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::slice;

use lamellae_core::backend::rdma;
use lamellae_core::backend::{MessageQueues, wire};
use lamellae_core::{Error, Result};

use crate::config::without_prefix;
use crate::ffi::{self, *};
use crate::transfer::{self, Arrivals, TRANSFER};

/// The id of the active message whose data is a [frame](wire).
pub(crate) const MESSAGE: u32 = 0;

/// What the callbacks have seen.
pub(crate) struct Events {
    pub(crate) job_key: u64,
    pub(crate) pes: usize,
    pub(crate) queues: MessageQueues,
    pub(crate) arrivals: Arrivals,
    pub(crate) completed: Vec<(*mut c_void, ucs_status_t)>,
    pub(crate) lost: Option<(ucp_ep_h, ucs_status_t)>,
    pub(crate) corrupt: Option<Error>,
}

impl Events {
    /// Until this is called, every message is refused.
    pub(crate) fn expect_messages(&mut self, pes: usize, max_message: usize) {
        (self.pes, self.queues) = (pes, MessageQueues::new(pes, max_message));
    }
}

pub(crate) struct Context {
    pub(crate) ucp: Ucp,
    pub(crate) handle: ucp_context_h,
    /// UCX has taken an RDMA port, whose card moves data without a worker being driven.
    pub(crate) has_rdma: bool,
    pub(crate) has_tcp: bool,
    pub(crate) has_shared_memory: bool,
}

impl Context {
    /// If UCX refuses one of the `settings` that is an error, but not one of the `defaults`. UCX 1.13 refuses only a bad
    /// value for one of UCP's own: it keeps any other name for its transports, and warns if none of them takes it.
    pub(crate) fn open(defaults: &[(String, String)], settings: &[(String, String)], pes: usize) -> Result<Self> {
        let (ucp, mut config, mut handle) = (ffi::library()?, null_mut(), null_mut());
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: the call only writes the three numbers.
        unsafe { ucp.ucp_get_version(&mut major, &mut minor, &mut release) };
        let parameters = ucp_params_t {
            field_mask: (UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS)
                .into(),
            features: (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP)
                .into(),
            // A request holds the index of its operation.
            request_size: size_of::<usize>(),
            estimated_num_eps: pes,
            ..Default::default()
        };
        // SAFETY: the configuration is used only between its reading and its release, and UCX copies the strings.
        unsafe {
            check("reading the UCX_ variables", ucp.ucp_config_read(null(), null(), &mut config))?;
            let change = |(name, value): &(String, String)| {
                let spelt = if (major, minor) < (1, 17) { without_prefix(name) } else { name };
                let [key, text] = [spelt, value].map(|text| CString::new(text).unwrap_or_default());
                check(&format!("setting {name} to {value}"), ucp.ucp_config_modify(config, key.as_ptr(), text.as_ptr()))
            };
            defaults.iter().for_each(|default| drop(change(default)));
            let changed = settings.iter().try_for_each(change);
            let init = || ucp.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &mut handle);
            let opened = changed.and_then(|()| {
                let status = lamellae_core::backend::load::keeping_signal_handlers(init);
                check("finding transports within UCX_TLS and UCX_NET_DEVICES", status)
            });
            ucp.ucp_config_release(config);
            opened?;
        }
        let mut context = Self { ucp, handle, has_rdma: false, has_tcp: false, has_shared_memory: false };
        let description = context.describe()?;
        let resources = || description.split_whitespace().filter_map(|word| word.split_once('/'));
        context.has_rdma = rdma::ports().iter().any(|port| resources().any(|(_, device)| device == port.name));
        context.has_tcp = resources().any(|(transport, _)| transport == "tcp");
        context.has_shared_memory = resources().any(|(transport, _)| matches!(transport, "posix" | "sysv"));
        Ok(context)
    }

    /// Text that names each resource as `transport/device`. No call that every version has gives them as data.
    fn describe(&self) -> Result<String> {
        let (mut buffer, mut len) = (null_mut(), 0);
        // SAFETY: the context is open. Once the stream is closed, the buffer is ours and holds `len` bytes.
        unsafe {
            let stream = libc::open_memstream(&mut buffer, &mut len);
            if stream.is_null() {
                return Err(Error::os("open_memstream", std::io::Error::last_os_error()));
            }
            self.ucp.ucp_context_print_info(self.handle, stream.cast());
            libc::fclose(stream);
            let text = String::from_utf8_lossy(slice::from_raw_parts(buffer.cast(), len)).into_owned();
            libc::free(buffer.cast());
            Ok(text)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the worker and the segments hold on to the context, so they are gone.
        unsafe { self.ucp.ucp_cleanup(self.handle) };
    }
}

pub(crate) struct Worker {
    pub(crate) ucp: Ucp,
    handle: Cell<ucp_worker_h>,
    pub(crate) context: Rc<Context>,
    pub(crate) events: RefCell<Events>,
    /// Dropping the worker leaks it, with its context.
    is_abandoned: Cell<bool>,
}

impl Worker {
    pub(crate) fn open(context: Context) -> Result<Rc<Self>> {
        let (ucp, mut handle) = (context.ucp, null_mut());
        let parameters = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        // SAFETY: the context is open.
        check("ucp_worker_create", unsafe { ucp.ucp_worker_create(context.handle, &parameters, &mut handle) })?;
        // Only the main worker gets messages, so no other keeps an account for each PE.
        let (job_key, pes, arrivals, completed, lost, corrupt) = Default::default();
        let events = Events { job_key, pes, queues: MessageQueues::new(1, 0), arrivals, completed, lost, corrupt };
        let (context, events) = (Rc::new(context), events.into());
        let worker = Rc::new(Self { ucp, handle: handle.into(), context, events, is_abandoned: false.into() });
        let fields = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
        for (id, cb) in [(MESSAGE, Some(on_message as _)), (TRANSFER, Some(on_transfer as _))] {
            let handler = ucp_am_handler_param_t {
                field_mask: (fields | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG).into(),
                id,
                flags: UCP_AM_FLAG_WHOLE_MSG,
                cb,
                arg: worker.argument(),
            };
            // SAFETY: the handler's argument lives as long as the worker.
            check("ucp_worker_set_am_recv_handler", unsafe { ucp.ucp_worker_set_am_recv_handler(handle, &handler) })?;
        }
        Ok(worker)
    }

    /// Null once the worker has been destroyed.
    pub(crate) fn handle(&self) -> ucp_worker_h {
        self.handle.get()
    }

    /// Closes every endpoint without waiting for its peer, and cancels its operations.
    pub(crate) fn destroy(&self) {
        if !self.handle().is_null() {
            // SAFETY: the handle is forgotten here, and the events outlive the call.
            unsafe { self.ucp.ucp_worker_destroy(self.handle.replace(null_mut())) };
        }
    }

    /// Has the worker leaked instead of destroyed. It must never be driven again, and no network card may serve it.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.set(true);
    }

    /// What every callback takes.
    fn argument(&self) -> *mut c_void {
        (&raw const self.events).cast_mut().cast()
    }

    /// Parameters that have a request's completion noted in the events.
    pub(crate) fn parameters(&self) -> ucp_request_param_t {
        let op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        let mut parameters = ucp_request_param_t { op_attr_mask, user_data: self.argument(), ..Default::default() };
        parameters.cb.send = Some(on_completion);
        parameters
    }

    pub(crate) fn error_handler(&self) -> ucp_err_handler_t {
        ucp_err_handler_t { cb: Some(on_loss), arg: self.argument() }
    }

    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (null_mut(), 0);
        // SAFETY: the address has `len` bytes until it is released.
        unsafe {
            check("ucp_worker_get_address", self.ucp.ucp_worker_get_address(self.handle(), &mut address, &mut len))?;
            let bytes = slice::from_raw_parts(address.cast(), len).to_vec();
            self.ucp.ucp_worker_release_address(self.handle(), address);
            Ok(bytes)
        }
    }

    /// A descriptor that becomes readable when an armed worker has work.
    pub(crate) fn descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: the descriptor is open as long as the worker is.
        unsafe {
            check("ucp_worker_get_efd", self.ucp.ucp_worker_get_efd(self.handle(), &mut descriptor))?;
            BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().map_err(|error| Error::os("dup", error))
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_abandoned.get() { std::mem::forget(self.context.clone()) } else { self.destroy() }
    }
}

/// # Safety
/// `argument` must come from [`Worker::argument`] of a live worker.
unsafe fn events<'w>(argument: *mut c_void) -> std::cell::RefMut<'w, Events> {
    // SAFETY: the caller's promise.
    unsafe { &*argument.cast::<RefCell<Events>>() }.borrow_mut()
}

unsafe extern "C" fn on_completion(request: *mut c_void, status: ucs_status_t, argument: *mut c_void) {
    // SAFETY: UCX passes back what it was given.
    unsafe { events(argument) }.completed.push((request, status));
}

unsafe extern "C" fn on_loss(argument: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: UCX passes back what it was given.
    unsafe { events(argument) }.lost.get_or_insert((endpoint, status));
}

/// The header or the data of a message. It is empty if that offers a rendezvous, which no PE asks for.
///
/// # Safety
/// These must be what UCX passed to a callback that is still running.
unsafe fn eager(bytes: *const c_void, len: usize, details: &ucp_am_recv_param_t) -> &[u8] {
    let is_here = len > 0 && details.recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
    // SAFETY: the caller's promise.
    if is_here { unsafe { slice::from_raw_parts(bytes.cast(), len) } } else { &[] }
}

unsafe extern "C" fn on_transfer(
    argument: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: UCX passes back what it was given, with a message.
    unsafe {
        let (events, details) = (&*argument.cast::<RefCell<Events>>(), &*details);
        let can_reply = details.recv_attr & u64::from(UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
        let endpoint = if can_reply { details.reply_ep } else { null_mut() };
        transfer::receive(events, endpoint, eager(header, header_len, details), eager(data, len, details));
    }
    UCS_OK
}

unsafe extern "C" fn on_message(
    argument: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: UCX passes back what it was given, with a message.
    let (mut events, bytes) = unsafe { (events(argument), eager(data, len, &*details)) };
    let accepted = wire::parse(bytes, events.job_key, events.pes).and_then(|opened| match opened {
        Some((pe, frame, payload)) => events.queues.accept(pe, frame, &[payload]),
        // A new endpoint's first message is empty.
        None if len == 0 => Ok(()),
        None => {
            tracing::warn!(len, "refused a message that lacks this job's key");
            Ok(())
        }
    });
    if let Err(error) = accepted {
        events.corrupt.get_or_insert(error);
    }
    UCS_OK
}
