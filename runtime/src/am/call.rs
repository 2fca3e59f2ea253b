//! Making calls.

use std::any::type_name;
use std::cell::UnsafeCell;
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};

use lamellae_core::Pe;
use serde::de::DeserializeOwned;

use super::Am;
use super::handler::tag_of;
use crate::base::{Base, Mode, Progress, check_may_wait};
use crate::error::ThinResult;
use crate::messaging::wire::CALL;
use crate::messaging::{Fill, ReplyTarget, decode_reply};
use crate::pending::{Filler, Slot};
use crate::runtime::Runtime;
use crate::{Error, Pending, Result};

impl<T: DeserializeOwned + Send> Fill for Slot<T> {
    fn fill_from(&self, reply: ThinResult<&[u8]>) {
        self.fill(decode_reply(&self.rt, reply).map_err(Error::from));
    }
}

/// A place for the reply to a blocking call, on the caller's stack: it costs no allocation, count or lock.
struct Waiter<T> {
    /// Written once by the holder of the reply's target; the caller's after `filled` is set.
    reply: UnsafeCell<Option<ThinResult<T>>>,
    filled: AtomicBool,
}

/// # Safety
/// `waiter` must be an unfilled `Waiter<T>` that nobody else fills. It may be gone as soon as it is filled.
unsafe fn fill_waiter<T: DeserializeOwned>(waiter: *const (), base: &Base, reply: ThinResult<&[u8]>) {
    let (waiter, reply) = (waiter.cast::<Waiter<T>>(), decode_reply(base, reply));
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
    fn drop(&mut self) {
        if !self.filled.load(Acquire) && self.rt.messaging.withdraw(self.ticket).is_none() {
            while !self.filled.load(Acquire) {
                std::thread::yield_now();
            }
        }
    }
}

#[inline]
#[track_caller]
pub(super) fn call<A: Am>(rt: &Runtime, pe: Pe, message: &A) -> Result<A::Output> {
    check_may_wait("call")?;
    rt.check()?;
    let waiter = Waiter { reply: UnsafeCell::new(None::<ThinResult<A::Output>>), filled: AtomicBool::new(false) };
    let ticket = rt.messaging.expect_reply(ReplyTarget::Blocked((&raw const waiter).cast(), fill_waiter::<A::Output>));
    let expecting = Expecting { rt, ticket, filled: &waiter.filled };
    rt.messaging.emit_now(rt, pe, tag_of::<A, CALL>(), ticket, message)?;
    let answered = &mut |_: &mut Context<'_>| {
        if waiter.filled.load(Acquire) {
            return Poll::Ready(());
        }
        Filler::Reply(pe, type_name::<A>).describe_stall(rt);
        Poll::Pending
    };
    rt.flush()?;
    rt.wait_loop(Mode::Handlers, Some(("call", Location::caller())), answered)?;
    std::mem::forget(expecting);
    Ok(waiter.reply.into_inner().expect("a filled waiter has its reply")?)
}

#[inline]
pub(super) fn start_call<A: Am>(rt: &Runtime, pe: Pe, message: &A) -> Result<Pending<A::Output>> {
    rt.check()?;
    let slot = Slot::new(rt, Filler::Reply(pe, type_name::<A>));
    rt.messaging.start_call(rt, (pe, tag_of::<A, CALL>()), message, slot.clone(), || ())?;
    Ok(Pending::slot(slot))
}
