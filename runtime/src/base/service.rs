//! The trait behind which each protocol keeps its state.

use std::time::Duration;

use lamellae_core::{Completion, Pe};

use super::{Progress, Stream};
use crate::error::ThinResult;
use crate::{Error, Result};

/// What a waiting thread does for others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It drives the transport and the control lane, and runs none of the user's code. That is enough for any put, get
    /// or atomic to finish, so this kind of wait is safe anywhere.
    Transport,
    /// It also runs handlers and tasks.
    Handlers,
}

/// One protocol. Calls are dispatched statically, so a method that a service leaves out costs nothing.
pub(crate) trait Service {
    /// Handles a control message from the same service on another PE. It never waits, or runs the program's code.
    fn receive(&self, from: Pe, kind: u8, body: &[u8]) -> Result<()>;

    /// Does what can be done now, and returns whether that was anything. An error ends the job.
    #[inline(always)]
    fn poll(&self, _rt: &impl Progress, _mode: Mode) -> ThinResult<bool> {
        Ok(false)
    }

    /// How long a thread may sleep, if no event of the transport's wakes it.
    #[inline(always)]
    fn longest_sleep(&self, _mode: Mode) -> Duration {
        Duration::MAX
    }

    /// Whether the service will do nothing until a message or a call comes, that a quiet would not wait for.
    fn is_at_rest(&self) -> bool {
        self.longest_sleep(Mode::Handlers) == Duration::MAX
    }

    /// Whether it is certain that [`start_quiet`](Self::start_quiet) would find nothing to wait for.
    #[inline(always)]
    fn is_quiet(&self) -> bool {
        true
    }

    /// Holds `done` until the service's operations on `stream`, or on every stream, are complete.
    fn start_quiet(&self, _stream: Option<&Stream>, _done: &Completion) -> Result<()> {
        Ok(())
    }

    /// Fails whoever waits for the service, because the job has ended with `error`.
    fn abort(&self, _error: &Error) {}

    /// Drops every handle and all memory that the service holds, after the job has ended.
    fn clear(&self) {}
}

/// The error for a control message that no service sends.
pub(crate) fn unknown_kind(kind: u8) -> Error {
    Error::Decode(format!("{kind} is no kind of message"))
}
