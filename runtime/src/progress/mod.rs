//! Waiting, waking and tasks. What one pass of progress does is decided above, in `runtime`.

mod backoff;
mod claim;
mod engine;
mod pending;
mod place;
mod post;
pub(crate) mod reactor;
mod service;
mod stall;
mod tasks;
mod tickets;
mod unread;
mod wait;

pub(crate) use backoff::{Backoff, Patience};
pub(crate) use claim::{Claim, Claimed};
pub(crate) use engine::{DROVE_TRANSPORT, Engine, RAN_HANDLERS};
pub use pending::Pending;
pub(crate) use pending::{Filler, Slot};
pub(crate) use place::{
    ENCODING, IN_ENCODER, Inside, Place, check_may_wait, in_handler, is_encoding, is_only_locked, may_wait, thread_mark,
};
pub(crate) use post::{Control, Post};
pub(crate) use stall::Stalls;
pub(crate) use tasks::{Duty, PANIC_SITE, Tasks, catching, catching_task, panic_message, take_message};
pub(crate) use tickets::Tickets;
pub(crate) use unread::{Unread, UnreadErrors};
pub(crate) use wait::{Cue, DOZE, Mode, STEP, Unwinding};
