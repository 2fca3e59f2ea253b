//! Starting operations and reaping their completions. Everything here runs under the transport's lock.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use lamellae_core::backend::wire::{self, Frame};
use lamellae_core::backend::{MessageQueues, copy, local_failure};
use lamellae_core::{Atomic, Error, Lane, Lifeline, Mapping, Pe, Result, racy};

use crate::connections::Connections;
use crate::endpoint::{Endpoint, Local, Reaped, Rma, Route};
use crate::ffi::{self, fi_addr_t};
use crate::flush::Flushes;
use crate::memory;
use crate::request::Request;
use crate::slots::{self, Slots};

/// The longest single transfer, so that others get their turn on the link.
pub(crate) const MAX_CHUNK: usize = 16 << 20;
/// How soon to try again what the provider refused with `FI_EAGAIN`, since nothing announces that it has room.
pub(crate) const RETRY: Duration = Duration::from_millis(1);
/// While every poll has completions, one in so many checks for failures.
const POLLS_PER_CHECK: u8 = 8;

#[derive(Clone, Copy)]
enum Kind {
    /// A message, or a put that carries one.
    Send,
    Transfer,
    /// A get into the slot's buffer, to be copied to its real target.
    StagedGet(*mut u8, usize),
    Atomic,
    /// A read that shows the puts before it to be visible.
    Flush,
}

/// Whether a completion with these flags is that of a peer's put, and of none of this PE's operations.
fn is_notification(flags: u64) -> bool {
    const BOTH: u64 = ffi::FI_REMOTE_WRITE | ffi::FI_REMOTE_CQ_DATA;
    flags & BOTH == BOTH
}

struct Operation {
    pe: Pe,
    kind: Kind,
    request: Option<Request>,
}

// SAFETY: the target of a staged get is lent to the transport, on whichever thread completes it.
unsafe impl Send for Operation {}

/// What this PE knows of the job once the PEs have met.
pub(crate) struct Job {
    pub(crate) me: Pe,
    pub(crate) key: u64,
    pub(crate) addresses: Vec<fi_addr_t>,
    pub(crate) probe_areas: Vec<Route>,
    pub(crate) detector: Lifeline,
    pub(crate) connections: Option<Connections>,
}

/// An endpoint with the memory that it uses. The endpoint is declared first, so that it closes first.
pub(crate) struct Port {
    pub(crate) endpoint: Endpoint,
    slots: Slots,
    _probe_area: Mapping,
}

impl Port {
    /// Also returns the route to this PE's probe area: two words, which peers read to make first contact or to flush,
    /// and on which one of them tries atomics.
    pub(crate) fn new(mut endpoint: Endpoint) -> Result<(Self, Route)> {
        let (probe_area, slots) = (Mapping::new(16)?, Slots::new(&mut endpoint)?);
        let (base, len) = (probe_area.base(), probe_area.size());
        let mut port = Self { endpoint, slots, _probe_area: probe_area };
        memory::prepare(&port.endpoint.limits, base, len)?;
        // SAFETY: the port drops the endpoint before the probe area.
        let (_, route) = unsafe { port.endpoint.register(base.as_ptr(), len, true) }?;
        Ok((port, route))
    }
}

pub(crate) struct Engine {
    pub(crate) port: Port,
    pub(crate) queues: MessageQueues,
    pub(crate) detector: Lifeline,
    connections: Option<Connections>,
    in_flight: usize,
    me: Pe,
    key: u64,
    addresses: Vec<fi_addr_t>,
    probe_areas: Vec<Route>,
    flushes: Flushes,
    /// What each busy slot is doing.
    operations: Vec<Option<Operation>>,
    /// When first contact has to be made. A provider may say "try again" for ever about a PE that it cannot reach.
    pub(crate) contact_by: Option<Instant>,
    /// Every PE has finished its work, so a lost connection is only a peer that left first.
    pub(crate) leaving: bool,
    /// Until then, a peer that has gone is taken to have left first, and the failure detector is not asked.
    pub(crate) lenient_until: Option<Instant>,
    /// When to wake the tasks that were told "would block", if nothing else does.
    pub(crate) retry_at: Option<Instant>,
    /// The number of sleeps since the last activity.
    pub(crate) idle_sleeps: u32,
    /// The number of polls since the last completion.
    pub(crate) idle_polls: u32,
    /// The number of polls, all with completions, since the last check for failures.
    unchecked_polls: u8,
    /// Finished operations with the bits they fetched, to be reported once the lock is released.
    pub(crate) finished: Vec<(Request, Option<u64>)>,
    /// Something happened that a sleeping thread or task may be waiting for.
    pub(crate) wake: bool,
}

impl Engine {
    pub(crate) fn new(port: Port, job: Job) -> Self {
        let Job { me, key, addresses, probe_areas, detector, connections } = job;
        Self {
            queues: MessageQueues::new(addresses.len(), port.endpoint.limits.max_message),
            port,
            detector,
            connections,
            in_flight: 0,
            me,
            key,
            addresses,
            probe_areas,
            flushes: Flushes::default(),
            operations: (0..slots::COUNT).map(|_| None).collect(),
            contact_by: None,
            leaving: false,
            lenient_until: None,
            retry_at: None,
            idle_sleeps: 0,
            idle_polls: 0,
            unchecked_polls: 0,
            finished: Vec::new(),
            wake: false,
        }
    }

    /// Takes a slot with `len` bytes of buffer and has `post` hand it to the provider. Once that has succeeded, the
    /// operation is given the result of `request`. Returns `false` for "would block".
    fn start(
        &mut self,
        (pe, kind, len): (Pe, Kind, usize),
        request: impl FnOnce() -> Option<Request>,
        post: impl FnOnce(&mut Endpoint, fi_addr_t, Local) -> isize,
    ) -> Result<bool> {
        let Port { endpoint, slots, .. } = &mut self.port;
        let Some(slot) = slots.take(len) else { return Ok(false) };
        let code = post(endpoint, self.addresses[pe], slots.local(slot, len)) as i32;
        if code == 0 {
            (self.in_flight, self.idle_sleeps) = (self.in_flight + 1, 0);
            self.operations[slot] = Some(Operation { pe, kind, request: request() });
            self.connections.iter_mut().for_each(|connections| connections.note_success(pe));
            return Ok(true);
        }
        slots.give_back(slot);
        match -code {
            ffi::FI_EAGAIN => self.connections.iter_mut().for_each(|connections| connections.note_refusal(pe)),
            ffi::FI_ENOSYS | ffi::FI_EOPNOTSUPP if matches!(kind, Kind::Atomic) => {
                return Err(Error::Unsupported("an atomic operation that the provider lacks".into()));
            }
            libc::ENOTCONN | libc::ECONNRESET | libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::EPIPE => {
                return Err(Error::PeerFailed { pe, cause: ffi::explain(code) });
            }
            _ => return Err(ffi::failure(format!("cannot start an operation on PE {pe}: {}", ffi::explain(code)))),
        }
        Ok(false)
    }

    /// Starts a put, or else a get, and returns how many bytes it took on. `request` is told whether the provider or the
    /// engine will still use `buffer`.
    ///
    /// # Safety
    /// `buffer` must be valid for `len` bytes now, and in that case until the request completes.
    pub(crate) unsafe fn transfer(
        &mut self,
        put: bool,
        (pe, route): (Pe, Route),
        (buffer, len): (*mut u8, usize),
        request: impl FnOnce(bool) -> Request,
    ) -> Result<usize> {
        let len = len.min(self.port.endpoint.limits.max_transfer).min(MAX_CHUNK);
        // A short put is copied, so that its source is free at once and not after a round trip.
        let in_place = if put && len <= slots::SMALL { None } else { self.port.endpoint.desc(buffer, len) };
        let (len, staged) =
            if in_place.is_some() { (len, 0) } else { (len.min(wire::MAX_MESSAGE), len.min(wire::MAX_MESSAGE)) };
        let kind = if put || in_place.is_some() { Kind::Transfer } else { Kind::StagedGet(buffer, len) };
        let (needs_flush, mut unflushed) = (put && self.port.endpoint.limits.needs_flush, None);
        let request = || {
            let mut request = request(!put || in_place.is_some());
            unflushed = needs_flush.then(|| request.split_off_quiet());
            Some(request)
        };
        // SAFETY: the slot holds `staged` bytes and stays taken until the completion. The caller vouches for `buffer`.
        let started = self.start((pe, kind, staged), request, |endpoint, address, slot| unsafe {
            if put && in_place.is_none() {
                racy::copy(buffer, slot.base, len);
            }
            let local = in_place.map_or(slot, |desc| Local { base: buffer, len, desc, ..slot });
            endpoint.transfer(if put { Rma::Write } else { Rma::Read }, address, route, local)
        })?;
        unflushed.into_iter().for_each(|request| self.flushes.note_put(pe, request));
        Ok(if started { len } else { 0 })
    }

    /// Starts a put that carries `notification`, on a provider that [can](crate::endpoint::Limits::can_notify).
    ///
    /// # Safety
    /// `source` must be readable for `len` bytes until the request completes.
    pub(crate) unsafe fn put_notify(
        &mut self,
        (pe, route): (Pe, Route),
        (source, len): (*const u8, usize),
        notification: [u8; 4],
        request: impl FnOnce() -> Request,
    ) -> Result<bool> {
        let Some((frame, immediate)) = self.queues.immediate_for(self.me, pe, notification) else { return Ok(false) };
        // SAFETY: the caller's promise; a write only reads its buffer.
        let post = |endpoint: &mut Endpoint, address, slot| unsafe {
            let local = Local { base: source.cast_mut(), len, desc: ptr::null_mut(), ..slot };
            endpoint.transfer(Rma::Notify(immediate), address, route, local)
        };
        let started = self.start((pe, Kind::Send, 0), || Some(request()), post)?;
        if started {
            self.queues.sent(pe, frame, notification.len());
        }
        Ok(started)
    }

    /// Starts a read behind the puts that have none. Their own completions bring the poll that calls this.
    #[inline(never)]
    fn flush(&mut self) -> Result<()> {
        let mut from = 0;
        while let Some(pe) = self.flushes.due(from) {
            let probe_area = self.probe_areas[pe];
            // SAFETY: the slot holds a word, and stays taken until the completion.
            let post =
                |endpoint: &mut Endpoint, to, slot| unsafe { endpoint.transfer(Rma::Read, to, probe_area, slot) };
            if self.start((pe, Kind::Flush, 8), || None, post)? {
                self.flushes.read_started(pe);
            }
            from = pe + 1;
        }
        Ok(())
    }

    /// Whether the provider has finished every operation and message, and every put is visible.
    pub(crate) fn is_drained(&self) -> bool {
        self.in_flight == 0 && self.flushes.due(0).is_none()
    }

    pub(crate) fn atomic(
        &mut self,
        (pe, route): (Pe, Route),
        atomic: Atomic,
        request: impl FnOnce() -> Request,
    ) -> Result<bool> {
        // SAFETY: the slot is aligned, holds three words, and stays taken until the completion.
        let post = |endpoint: &mut Endpoint, address, slot| unsafe { endpoint.atomic(address, route, atomic, slot) };
        self.start((pe, Kind::Atomic, 24), || Some(request()), post)
    }

    /// Sends `parts`, which add up to `len` bytes and fit in a message.
    pub(crate) fn send(&mut self, pe: Pe, lane: Lane, parts: &[&[u8]], len: usize) -> Result<bool> {
        self.queues.frame_for(pe, lane, len).map_or(Ok(false), |frame| self.send_frame(pe, frame, parts))
    }

    fn send_frame(&mut self, pe: Pe, frame: Frame, parts: &[&[u8]]) -> Result<bool> {
        let (key, me) = (self.key, self.me);
        let len = wire::HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let post = |endpoint: &mut Endpoint, address, slot: Local| {
            // SAFETY: the slot holds `len` bytes, and nothing else uses it yet.
            let bytes = unsafe { slice::from_raw_parts_mut(slot.base, len) };
            parts.iter().fold(wire::HEADER, |at, part| {
                copy(&mut bytes[at..at + part.len()], part);
                at + part.len()
            });
            wire::write_header(bytes, key, me, frame);
            // SAFETY: the slot stays taken until the completion.
            unsafe { endpoint.send(address, slot) }
        };
        let sent = pe == me || self.start((pe, Kind::Send, len), || None, post)?;
        if sent {
            self.queues.sent(pe, frame, len - wire::HEADER);
        }
        if pe == me {
            self.wake = true;
            self.queues.accept(me, frame, parts)?;
        }
        Ok(sent)
    }

    pub(crate) fn receive(&mut self, lane: Lane) -> Result<Option<(Pe, Vec<u8>)>> {
        let message = self.queues.take(lane);
        if self.queues.has_credit() {
            self.return_credit()?;
            // A thread that is asleep must shorten its sleep, to try again.
            self.wake |= self.queues.has_credit();
        }
        Ok(message)
    }

    fn return_credit(&mut self) -> Result<()> {
        while let Some((pe, frame)) = self.queues.take_credit() {
            if !self.leaving && !self.send_frame(pe, frame, &[])? {
                self.queues.defer_credit(pe, frame);
                break;
            }
        }
        Ok(())
    }

    /// Returns whether anything happened.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<bool> {
        // Posting the buffers that the last poll emptied has waited until their messages were answered.
        if !self.port.slots.unposted.is_empty() {
            self.post_receives()?;
        }
        let mut entries = [MaybeUninit::uninit(); 8];
        let entries = match self.port.endpoint.reap(&mut entries)? {
            Reaped::Done(entries) => entries,
            Reaped::Failed { context, flags, code, cause } => {
                return self.failed(context, flags, code, cause).map(|()| true);
            }
        };
        for entry in entries {
            (self.idle_sleeps, self.wake) = (0, true);
            self.complete(entry)?;
        }
        if self.port.endpoint.limits.needs_flush {
            self.flush()?;
        }
        if self.queues.has_credit() {
            self.return_credit()?;
        }
        // The clocks can wait until what has arrived is answered.
        self.unchecked_polls = if entries.is_empty() { 0 } else { (self.unchecked_polls + 1) % POLLS_PER_CHECK };
        if self.unchecked_polls == 0 {
            self.check_failures()?;
        }
        self.wake |= self.retry_at.take_if(|at| *at <= Instant::now()).is_some();
        Ok(self.wake)
    }

    fn complete(&mut self, entry: &ffi::fi_cq_data_entry) -> Result<()> {
        if is_notification(entry.flags) {
            return self.queues.accept_immediate(entry.data);
        }
        let Some(slot) = self.port.slots.of_context(entry.op_context) else { return Ok(()) };
        let buffer = self.port.slots.local(slot, 0).base;
        if Slots::is_receive(slot) {
            self.port.slots.give_back(slot);
            // SAFETY: the provider has finished with the slot, which is posted again only after this call.
            let bytes = unsafe { slice::from_raw_parts(buffer, entry.len.min(self.port.slots.large_size)) };
            match wire::parse(bytes, self.key, self.addresses.len())? {
                Some((pe, frame, payload)) => self.queues.accept(pe, frame, &[payload])?,
                None => tracing::warn!(len = entry.len, "refused a message that lacks this job's key"),
            }
        } else if let Some(Operation { pe, kind, request }) = self.operations[slot].take() {
            self.port.slots.give_back(slot);
            self.in_flight -= 1;
            let mut fetched = None;
            match kind {
                // SAFETY: the provider has filled the slot, and the target is lent until the request completes.
                Kind::StagedGet(target, len) => unsafe { racy::copy(buffer, target, len) },
                // SAFETY: the provider has written the slot's first word.
                Kind::Atomic => fetched = Some(unsafe { ptr::read(buffer.cast()) }),
                Kind::Flush => {
                    self.finished.extend(self.flushes.read_completed(pe).into_iter().map(|request| (request, None)))
                }
                Kind::Send | Kind::Transfer => {}
            }
            self.finished.extend(request.map(|request| (request, fetched)));
        }
        Ok(())
    }

    #[cold]
    fn failed(&mut self, context: *mut std::ffi::c_void, flags: u64, code: i32, cause: String) -> Result<()> {
        let is_cut_off =
            [ffi::FI_ECANCELED, libc::ENOTCONN, libc::ECONNRESET, libc::ETIMEDOUT, libc::EPIPE].contains(&code);
        match self.port.slots.of_context(context) {
            // It is none of this PE's operations. The failure detector or the numbers of the frames will show whose it was.
            _ if is_notification(flags) && local_failure(code, self.me).is_none() => {
                tracing::warn!(cause, "a put into this PE was cut off");
                Ok(())
            }
            // No PE of this job sends more than a buffer holds. A receive that is cut off does not name its sender, so the failure
            // detector or the numbers of the frames have to show whether that was a PE.
            Some(slot) if Slots::is_receive(slot) && (code == ffi::FI_ETRUNC as i32 || is_cut_off) => {
                tracing::warn!(cause, "refused a message");
                self.port.slots.give_back(slot);
                self.post_receives()
            }
            // A card's provider may give `EINVAL` for a peer that has gone.
            _ if let Some(message) = local_failure(code, self.me)
                && code != libc::EINVAL =>
            {
                Err(ffi::failure(message))
            }
            slot => Err(match self.failed_target(slot) {
                Some(pe) => Error::PeerFailed { pe, cause: format!("an operation on it ended with: {cause}") },
                None => ffi::failure(format!("the provider reports: {cause}")),
            }),
        }
    }

    /// The target of a failed operation. The shm provider may not say which that was, but if all have the same target
    /// there is no doubt.
    fn failed_target(&self, slot: Option<usize>) -> Option<Pe> {
        let operations = slot.map_or(&self.operations[..], |slot| &self.operations[slot..=slot]);
        let mut targets = operations.iter().flatten().map(|operation| operation.pe);
        targets.next().filter(|&first| targets.all(|pe| pe == first))
    }

    #[inline(never)]
    fn post_receives(&mut self) -> Result<()> {
        let Port { endpoint, slots, .. } = &mut self.port;
        while let Some(&slot) = slots.unposted.last() {
            let local = slots.local(slot, slots.large_size.min(endpoint.limits.max_transfer));
            // SAFETY: the slot is the provider's until its completion.
            match unsafe { endpoint.receive(local) } as i32 {
                code if code == -ffi::FI_EAGAIN => break,
                code => ffi::check("fi_recv", code)?,
            }
            slots.unposted.pop();
        }
        Ok(())
    }

    fn check_failures(&mut self) -> Result<()> {
        if self.contact_by.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(ffi::failure("the next PE did not answer at start-up; name another provider or domain"));
        }
        if self.time_to_check().is_zero() {
            self.check_connections()?;
        }
        if self.lenient_until.is_some_and(|until| Instant::now() < until) { Ok(()) } else { self.detector.check() }
    }

    #[inline]
    fn time_to_check(&self) -> Duration {
        self.connections.as_ref().filter(|_| !self.leaving).map_or(Duration::MAX, Connections::time_to_check)
    }

    #[cold]
    fn check_connections(&mut self) -> Result<()> {
        self.connections.iter_mut().try_for_each(|connections| connections.check(self.in_flight > 0))?;
        let sends = self.operations.iter().flatten().filter(|operation| matches!(operation.kind, Kind::Send));
        let unfinished = Vec::from_iter(sends.map(|operation| operation.pe));
        let mut probes = self.queues.check_for_losses()?.into_iter().filter(|(pe, _)| !unfinished.contains(pe));
        probes.try_for_each(|(pe, probe)| self.send_frame(pe, probe, &[]).map(drop))
    }

    /// The longest that the transport may go unpolled. Unless a descriptor is sure to wake it, that grows with idleness.
    pub(crate) fn sleep_limit(&mut self, exact_wakeup: bool) -> Duration {
        self.idle_sleeps = self.idle_sleeps.saturating_add(1);
        if !exact_wakeup {
            Duration::from_micros(10 * u64::from(self.idle_sleeps.min(200)))
        } else if self.contact_by.is_some()
            || self.retry_at.is_some()
            || self.queues.has_credit()
            || self.flushes.due(0).is_some()
            || !self.port.slots.unposted.is_empty()
        {
            RETRY
        } else {
            self.time_to_check()
        }
    }

    /// Closes the endpoint. Returns the requests of the operations that were discarded, whose buffers are now free.
    pub(crate) fn close(self) -> Vec<Request> {
        drop(self.port);
        self.operations
            .into_iter()
            .filter_map(|operation| operation?.request)
            .chain(self.flushes.into_requests())
            .collect()
    }
}
