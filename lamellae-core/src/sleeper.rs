//! Sleeping on file descriptors, for transports whose library wakes through one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::{Error, Result, Ticket};

/// The longest sleep of a thread for which no eventfd could be opened.
const UNWAKEABLE: Duration = Duration::from_millis(1);

/// Implements `arm`, `sleep` and `wake` of [`CommProgress`](crate::CommProgress) for any number of threads.
#[derive(Debug)]
pub struct FdSleeper(Mutex<State>);

/// Each sleeper has an eventfd to itself. A shared one would stay readable until the slowest had been given a core, and the
/// others would spin meanwhile.
#[derive(Debug)]
struct State {
    wakes: u64,
    /// The eventfds of the sleepers that nobody has woken.
    asleep: Vec<Arc<OwnedFd>>,
    spare: Vec<Arc<OwnedFd>>,
}

fn open_eventfd() -> Result<Arc<OwnedFd>> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Arc::new).map_err(|e| Error::os("eventfd", e))
}

impl FdSleeper {
    /// Opens the descriptor through which [`wake`](Self::wake) reaches a sleeper. Threads that sleep at once open more.
    pub fn new() -> Result<Self> {
        Ok(Self(Mutex::new(State { wakes: 0, asleep: Vec::new(), spare: vec![open_eventfd()?] })))
    }

    /// Marks the moment from which a wake counts.
    pub fn arm(&self) -> Ticket {
        Ticket(self.0.lock().wakes)
    }

    /// Sleeps until one of `descriptors` is readable, a wake follows `ticket`, or `timeout` passes. Returns whether
    /// one is readable.
    pub fn sleep(&self, ticket: Ticket, descriptors: &[BorrowedFd<'_>], timeout: Duration) -> bool {
        let mut state = self.0.lock();
        if state.wakes != ticket.0 {
            return false;
        }
        let eventfd = state.spare.pop().or_else(|| open_eventfd().ok());
        state.asleep.extend(eventfd.clone());
        drop(state);
        let timeout = if eventfd.is_some() { timeout } else { timeout.min(UNWAKEABLE) };
        let all = descriptors.iter().copied().chain(eventfd.as_ref().map(AsFd::as_fd));
        let mut all: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An interrupted or failed poll is an early return, which the contract allows.
        let _ = poll(&mut all, Timespec::try_from(timeout).ok().as_ref());
        let (theirs, ours) = all.split_at(descriptors.len());
        let [is_readable, is_woken] = [theirs, ours].map(|fds| fds.iter().any(|fd| !fd.revents().is_empty()));
        if let Some(eventfd) = eventfd {
            // A wake that comes later than this only ends the next sleep early.
            if is_woken {
                let _ = rustix::io::read(&eventfd, &mut [0; 8]);
            }
            let mut state = self.0.lock();
            state.asleep.retain(|other| !Arc::ptr_eq(other, &eventfd));
            state.spare.push(eventfd);
        }
        is_readable
    }

    /// Ends every sleep whose ticket is older than this call.
    pub fn wake(&self) {
        let mut state = self.0.lock();
        state.wakes += 1;
        if !state.asleep.is_empty() {
            // A woken thread may take this one's core at once, so the lock is released first.
            let asleep = std::mem::take(&mut state.asleep);
            drop(state);
            for eventfd in asleep {
                let _ = rustix::io::write(&eventfd, &1u64.to_ne_bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_wake_ends_every_sleep_and_no_later_one() {
        let (sleeper, moment) = (FdSleeper::new().unwrap(), Duration::from_millis(20));
        let sleep = |timeout| {
            let began = Instant::now();
            sleeper.sleep(sleeper.arm(), &[], timeout);
            began.elapsed()
        };
        std::thread::scope(|scope| {
            let threads = [(); 3].map(|()| scope.spawn(|| sleep(Duration::from_secs(60))));
            while sleeper.0.lock().asleep.len() < threads.len() {
                std::thread::yield_now();
            }
            sleeper.wake();
            assert!(sleep(moment) >= moment, "the others' wake ended this sleep");
            assert!(threads.into_iter().all(|thread| thread.join().unwrap() < Duration::from_secs(30)));
        });
    }
}
