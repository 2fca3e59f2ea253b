//! Sleeping on file descriptors, for transports whose library wakes through one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::{Error, Result, Ticket};

/// Implements `arm`, `sleep` and `wake` of [`CommProgress`](crate::CommProgress) for any number of threads.
#[derive(Debug)]
pub struct FdSleeper {
    eventfd: OwnedFd,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    wakes: u64,
    sleepers: usize,
    /// The eventfd is readable. The last sleeper to leave clears it, so that none misses it.
    is_signalled: bool,
}

impl FdSleeper {
    /// Opens the descriptor through which [`wake`](Self::wake) reaches sleepers.
    pub fn new() -> Result<Self> {
        let eventfd =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|e| Error::os("eventfd", e))?;
        Ok(Self { eventfd, state: Mutex::default() })
    }

    /// Marks the moment from which a wake counts.
    pub fn arm(&self) -> Ticket {
        Ticket(self.state.lock().wakes)
    }

    /// Sleeps until one of `descriptors` is readable, a wake follows `ticket`, or `timeout` passes. Returns whether
    /// one is readable.
    pub fn sleep(&self, ticket: Ticket, descriptors: &[BorrowedFd<'_>], timeout: Duration) -> bool {
        let mut state = self.state.lock();
        if state.wakes != ticket.0 {
            return false;
        }
        state.sleepers += 1;
        drop(state);
        let all = descriptors.iter().copied().chain([self.eventfd.as_fd()]);
        let mut all: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An interrupted or failed poll is an early return, which the contract allows.
        let _ = poll(&mut all, Timespec::try_from(timeout).ok().as_ref());
        let mut state = self.state.lock();
        state.sleepers -= 1;
        if state.sleepers == 0 && std::mem::take(&mut state.is_signalled) {
            let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
        all[..descriptors.len()].iter().any(|descriptor| !descriptor.revents().is_empty())
    }

    /// Ends every sleep whose ticket is older than this call.
    pub fn wake(&self) {
        let mut state = self.state.lock();
        state.wakes += 1;
        if state.sleepers > 0 && !std::mem::replace(&mut state.is_signalled, true) {
            let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        }
    }
}
