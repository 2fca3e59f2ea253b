//! Making calls, and matching replies to them.

use std::any::type_name;
use std::cell::UnsafeCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Poll;

use lamellae_core::Pe;
use serde::de::DeserializeOwned;

use super::reply::Fault;
use super::wire::{CALL, tag, take_record};
use super::{Am, table};
use crate::error::ThinResult;
use crate::progress::{Filler, Slot, check_may_wait};
use crate::runtime::Runtime;
use crate::{Error, Pending, Result, codec};

/// Where a reply goes, whatever its type. Whoever takes one out of the table must [deliver](Self::deliver) to it.
pub(super) enum Expectant {
    Pending(Arc<dyn Fill>),
    /// A [`Waiter`], and the function that fills one of its type.
    Blocked(*const (), unsafe fn(*const (), &Runtime, ThinResult<&[u8]>)),
}

// SAFETY: a waiter's output is `Send`, and its thread leaves it to whoever holds this.
unsafe impl Send for Expectant {}

pub(super) trait Fill: Send + Sync {
    fn fill_from(&self, reply: ThinResult<&[u8]>);
}

impl<T: DeserializeOwned + Send> Fill for Slot<T> {
    fn fill_from(&self, reply: ThinResult<&[u8]>) {
        self.fill(decode(&self.rt, reply).map_err(Error::from));
    }
}

#[inline(always)]
fn decode<T: DeserializeOwned>(rt: &Runtime, reply: ThinResult<&[u8]>) -> ThinResult<T> {
    let bytes = reply?;
    rt.guard("decoding a reply", || Ok(codec::decode_whole(bytes)?))?
}

impl Expectant {
    #[inline]
    fn deliver(self, rt: &Runtime, reply: ThinResult<&[u8]>) -> ThinResult<()> {
        match self {
            // SAFETY: the waiter's thread stays in its call until the waiter is filled, which happens only here.
            Self::Blocked(waiter, fill) => unsafe { fill(waiter, rt, reply) },
            // If the caller has gone, this drops the output.
            Self::Pending(slot) => rt.guard("a destructor", move || slot.fill_from(reply))?,
        }
        Ok(())
    }
}

/// A place for the reply to a blocking call, on the caller's stack: it costs no allocation, count or lock.
struct Waiter<T> {
    /// Written once by the holder of the expectant; the caller's after `filled` is set.
    reply: UnsafeCell<Option<ThinResult<T>>>,
    filled: AtomicBool,
}

/// # Safety
/// `waiter` must be an unfilled `Waiter<T>` that nobody else fills. It may be gone as soon as it is filled.
unsafe fn fill_waiter<T: DeserializeOwned>(waiter: *const (), rt: &Runtime, reply: ThinResult<&[u8]>) {
    let (waiter, reply) = (waiter.cast::<Waiter<T>>(), decode(rt, reply));
    // SAFETY: the caller's promise.
    unsafe {
        (*waiter).reply.get().write(Some(reply));
        (*waiter).filled.store(true, Release);
    }
}

/// Keeps a call from being left, by an error or a panic, while another thread may still fill its waiter.
struct Expecting<'a> {
    rt: &'a Runtime,
    ticket: u64,
    filled: &'a AtomicBool,
}

impl Drop for Expecting<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.filled.load(Acquire) && self.rt.ams.calls.claim().redeem(self.ticket).is_none() {
            while !self.filled.load(Acquire) {
                std::thread::yield_now();
            }
        }
    }
}

impl Runtime {
    #[inline]
    #[track_caller]
    pub(super) fn call<A: Am>(&self, pe: Pe, message: &A) -> Result<A::Output> {
        check_may_wait("call")?;
        self.engine.check()?;
        let waiter = Waiter { reply: UnsafeCell::new(None::<ThinResult<A::Output>>), filled: AtomicBool::new(false) };
        let ticket =
            self.ams.calls.claim().issue(Expectant::Blocked((&raw const waiter).cast(), fill_waiter::<A::Output>));
        let expecting = Expecting { rt: self, ticket, filled: &waiter.filled };
        self.emit_now(pe, tag(CALL, table::id::<A>()), ticket, message)?;
        let answered = poll_fn(|_| {
            if waiter.filled.load(Acquire) {
                return Poll::Ready(Ok(()));
            }
            Filler::Reply(pe, type_name::<A>).describe_stall(self);
            Poll::Pending
        });
        self.wait("call", answered)?;
        drop(expecting);
        Ok(waiter.reply.into_inner().expect("a filled waiter has its reply")?)
    }

    #[inline]
    pub(super) fn start_call<A: Am>(&self, pe: Pe, message: &A) -> Result<Pending<A::Output>> {
        self.engine.check()?;
        let slot = Slot::new(self, Filler::Reply(pe, type_name::<A>));
        let ticket = self.ams.calls.claim().issue(Expectant::Pending(slot.clone()));
        let sent = self.emit(pe, tag(CALL, table::id::<A>()), Some((ticket, 0)), message);
        sent.inspect_err(|_| drop(self.ams.calls.claim().redeem(ticket)))?;
        Ok(Pending::slot(slot))
    }

    /// Hands each reply of a run to its call.
    #[inline]
    pub(super) fn receive_replies(&self, from: Pe, mut records: &[u8]) -> ThinResult<()> {
        #[cold]
        fn explain(from: Pe, fault: &[u8]) -> Error {
            codec::decode_whole::<(Fault, String)>(fault)
                .map_or_else(|error| error, |(fault, handler)| fault.into_error(from, &handler))
        }

        while !records.is_empty() {
            let (ticket, is_fault, bytes) = take_record(&mut records)?;
            let call = self.ams.calls.claim().redeem(ticket);
            let call = call.ok_or_else(|| Error::Decode("it answers a call that was not made".into()))?;
            call.deliver(self, if is_fault { Err(explain(from, bytes).into()) } else { Ok(bytes) })?;
        }
        Ok(())
    }

    /// Fails every call that is waiting.
    pub(crate) fn fail_calls(&self, error: &Error) {
        let calls = self.ams.calls.claim().drain();
        // The job has ended already, so a further failure has nowhere to go.
        calls.into_iter().for_each(|call| drop(call.deliver(self, Err(error.clone().into()))));
    }
}
