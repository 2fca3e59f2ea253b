//! Answering calls.

use std::any::type_name;

use lamellae_core::Pe;

use super::Am;
use crate::error::ThinResult;
use crate::messaging::Fault;
use crate::messaging::wire::{FAULT, REPLY};
use crate::runtime::Runtime;
use crate::team::Private;
use crate::{Error, Wire};

/// Who waits for a handler's output.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) pe: Pe,
    pub(super) ticket: u64,
    /// The call ends a frame that came direct, so this reply takes the others back the same way, now.
    pub(super) is_last: bool,
}

/// Passes on the output of a handler of `A`.
#[inline(always)]
pub(super) fn answer<A: Am>(rt: &Runtime, caller: Option<&Caller>, mut output: A::Output) -> ThinResult<()> {
    let fault = match (A::take_decode_error(&mut output, Private), caller) {
        (Some(cause), _) => Fault::Decode(cause),
        (None, None) => return Ok(()),
        (None, Some(&caller)) => match reply(rt, caller, &output) {
            Ok(()) => return rt.guard("a destructor", || drop(output)),
            Err(error) => Error::from(error).into(),
        },
    };
    answer_fault(rt, caller.copied(), fault, type_name::<A>())
}

#[inline(always)]
fn reply<T: Wire>(rt: &Runtime, Caller { pe, ticket, is_last }: Caller, output: &T) -> ThinResult<()> {
    match is_last {
        true => rt.messaging.emit_now(rt, pe, REPLY, ticket, output),
        false => rt.messaging.emit(rt, pe, REPLY, Some((ticket, 0)), output),
    }
}

/// A fault that has no caller is returned.
#[cold]
pub(super) fn answer_fault(rt: &Runtime, caller: Option<Caller>, fault: Fault, handler: &str) -> ThinResult<()> {
    let Some(Caller { pe, ticket, .. }) = caller else { return Err(fault.into_error(rt.me, handler).into()) };
    rt.messaging.emit(rt, pe, REPLY, Some((ticket, FAULT)), &(fault, handler.to_owned()))
}
