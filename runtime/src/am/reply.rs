//! Answering calls.

use std::any::type_name;

use lamellae_core::Pe;
use serde::{Deserialize, Serialize};

use super::Am;
use super::wire::{FAULT, REPLY};
use crate::error::ThinResult;
use crate::runtime::Runtime;
use crate::{Error, Result, Wire};

/// Who waits for a handler's output.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) pe: Pe,
    pub(super) ticket: u64,
    /// The call ends its frame, so this reply takes the others with it now.
    pub(super) is_last: bool,
}

/// Why a call has no output.
#[derive(Serialize, Deserialize)]
pub(super) enum Fault {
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
    pub(super) fn into_error(self, pe: Pe, handler: &str) -> Error {
        match self {
            Self::Panicked(message) => Error::Panicked { pe, what: format!("the handler of `{handler}`"), message },
            Self::Decode(cause) => Error::Decode(cause),
            Self::Encode(cause) => Error::Encode(format!("the reply to `{handler}`: {cause}")),
        }
    }
}

impl Runtime {
    /// Passes on how a handler of `A` ended. A fault that has no caller is returned.
    #[inline(always)]
    pub(super) fn answer<A: Am>(&self, caller: Option<Caller>, outcome: Result<A::Output, Fault>) -> ThinResult<()> {
        let fault = match (caller, outcome) {
            (None, Ok(_)) => return Ok(()),
            (Some(caller), Ok(output)) => match self.reply(caller, &output) {
                Ok(()) => return self.guard("a destructor", || drop(output)),
                Err(error) => Error::from(error).into(),
            },
            (_, Err(fault)) => fault,
        };
        self.answer_fault(caller, fault, type_name::<A>())
    }

    #[inline]
    fn reply<T: Wire>(&self, Caller { pe, ticket, is_last }: Caller, output: &T) -> ThinResult<()> {
        if is_last { self.emit_now(pe, REPLY, ticket, output) } else { self.emit(pe, REPLY, Some((ticket, 0)), output) }
    }

    #[cold]
    fn answer_fault(&self, caller: Option<Caller>, fault: Fault, handler: &str) -> ThinResult<()> {
        match caller {
            Some(Caller { pe, ticket, .. }) => {
                self.emit(pe, REPLY, Some((ticket, FAULT)), &(fault, handler.to_owned()))
            }
            None => Err(fault.into_error(self.me, handler).into()),
        }
    }
}
