//! Sending calls, and matching replies to them.

use std::sync::Arc;

use lamellae_core::Pe;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Messaging;
use super::deferred::{with_depth, without_depth};
use super::wire::take_record;
use crate::base::{Base, Progress};
use crate::error::ThinResult;
use crate::{Error, Wire, codec};

/// Where a reply goes, whatever its type. Whoever takes one out of the table must [deliver](Self::deliver) to it.
pub(crate) enum ReplyTarget {
    Pending(Arc<dyn Fill>),
    /// A place on the stack of a blocked caller, and the function that fills one of its type.
    Blocked(*const (), unsafe fn(*const (), &Base, ThinResult<&[u8]>)),
}

// SAFETY: a blocked caller's output is `Send`, and its thread leaves the place to whoever holds this.
unsafe impl Send for ReplyTarget {}

pub(crate) trait Fill: Send + Sync {
    fn fill_from(&self, reply: ThinResult<&[u8]>);
}

#[inline(always)]
pub(crate) fn decode_reply<T: DeserializeOwned>(base: &Base, reply: ThinResult<&[u8]>) -> ThinResult<T> {
    let bytes = reply?;
    base.guard("decoding a reply", || Ok(codec::decode_whole(bytes)?))?
}

impl ReplyTarget {
    #[inline]
    fn deliver(self, base: &Base, reply: ThinResult<&[u8]>) -> ThinResult<()> {
        match self {
            // SAFETY: the caller stays in its call until its place is filled, which happens only here.
            Self::Blocked(place, fill) => unsafe { fill(place, base, reply) },
            // If the caller has gone, this drops the output.
            Self::Pending(slot) => base.guard("a destructor", move || slot.fill_from(reply))?,
        }
        Ok(())
    }
}

/// Why a call has no output.
#[derive(Serialize, Deserialize)]
pub(crate) enum Fault {
    Panicked(String),
    Decode(String),
    Encode(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Decode(cause) => Self::Decode(cause),
            Error::Encode(cause) => Self::Encode(cause),
            other => Self::Encode(other.to_string()),
        }
    }
}

impl Fault {
    pub(crate) fn into_error(self, pe: Pe, handler: &str) -> Error {
        match self {
            Self::Panicked(message) => Error::Panicked { pe, what: format!("the handler of `{handler}`"), message },
            Self::Decode(cause) => Error::Decode(cause),
            Self::Encode(cause) => Error::Encode(format!("the reply to `{handler}`: {cause}")),
        }
    }
}

impl Messaging {
    /// Returns the ticket for a call whose reply goes to `target`.
    #[inline(always)]
    pub(crate) fn expect_reply(&self, target: ReplyTarget) -> u64 {
        with_depth(self.calls.claim().issue(target))
    }

    /// Takes a call's target back, unless somebody is delivering to it, or has.
    #[inline]
    pub(crate) fn withdraw(&self, ticket: u64) -> Option<ReplyTarget> {
        self.calls.claim().redeem(without_depth(ticket))
    }

    /// Adds a call to this thread's frame for `pe`. If that fails or panics, `unsent` is called, and `target` gets nothing.
    #[inline(always)]
    pub(crate) fn start_call<T: Wire>(
        &self,
        rt: &impl Progress,
        (pe, tag): (Pe, u32),
        message: &T,
        target: Arc<dyn Fill>,
        unsent: impl Fn(),
    ) -> ThinResult<()> {
        struct Unsent<'a, F: Fn()>(&'a Messaging, u64, F);
        impl<F: Fn()> Drop for Unsent<'_, F> {
            fn drop(&mut self) {
                self.0.withdraw(self.1).inspect(|_| (self.2)());
            }
        }

        let guard = Unsent(self, self.expect_reply(ReplyTarget::Pending(target)), unsent);
        self.emit(rt, pe, tag, Some((guard.1, 0)), message).map(|()| std::mem::forget(guard))
    }

    /// Hands each reply of a run to its call.
    #[inline(always)]
    pub(super) fn receive_replies(&self, from: Pe, mut records: &[u8]) -> ThinResult<()> {
        #[cold]
        fn explain(from: Pe, fault: &[u8]) -> Error {
            codec::decode_whole::<(Fault, String)>(fault)
                .map_or_else(|error| error, |(fault, handler)| fault.into_error(from, &handler))
        }

        while !records.is_empty() {
            let (ticket, is_fault, bytes) = take_record(&mut records)?;
            let call =
                self.withdraw(ticket).ok_or_else(|| Error::Decode("it answers a call that was not made".into()))?;
            call.deliver(&self.base, if is_fault { Err(explain(from, bytes).into()) } else { Ok(bytes) })?;
        }
        Ok(())
    }

    /// Fails every call that is waiting.
    pub(super) fn fail_calls(&self, error: &Error) {
        let calls = self.calls.claim().drain();
        // The job has ended already, so a further failure has nowhere to go.
        calls.into_iter().for_each(|call| drop(call.deliver(&self.base, Err(error.clone().into()))));
    }
}
