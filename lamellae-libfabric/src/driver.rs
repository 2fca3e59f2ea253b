//! Progress as a future, for any executor that can wait on a file descriptor.

use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fmt, io, mem};

use lamellae_core::{Error, Result};
use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::Libfabric;
use crate::engine::RETRY;
use crate::futures::register_waker;
use crate::shared::Shared;
use crate::wakeup::provider_is_ready;

/// Completes the futures of [`AsyncContext`](crate::AsyncContext)s and serves peers.
///
/// Its [descriptor](AsFd) joins the provider's with a timer, so an executor has to supply one thing only: a way to wait
/// until that is readable.
#[must_use]
pub struct Driver {
    shared: Arc<Shared>,
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("descriptor", &self.epoll).finish_non_exhaustive()
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl AsRawFd for Driver {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

impl Libfabric {
    /// Makes a driver for this transport. One is enough.
    pub fn driver(&self) -> Result<Driver> {
        let open = || {
            let epoll = self.shared.wakeup.epoll()?;
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            for descriptor in [&timer, &self.shared.detector] {
                epoll::add(&epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            io::Result::Ok(Driver { shared: self.shared.clone(), epoll, timer })
        };
        open().map_err(|error| Error::os("opening a driver's descriptors", error))
    }
}

impl Driver {
    /// Drives the transport until it is shut down, or fails.
    ///
    /// `readable` makes a future that waits until this driver's descriptor is readable. With an edge-triggered reactor,
    /// that future also clears the readiness. It may finish early, and may be dropped unfinished.
    pub async fn run<F: Future<Output = io::Result<()>>>(&self, mut readable: impl FnMut() -> F) -> Result<()> {
        loop {
            let busy = match self.shared.poll() {
                Err(Error::Closed) => return Ok(()),
                other => other?,
            };
            // The first poll of this turn arms and waits. Whatever causes a second ends the turn.
            let (mut wait, mut waited) = (pin!(readable()), false);
            let fired = poll_fn(|task| {
                let first = !mem::replace(&mut waited, true);
                if first && (busy || !self.arm(task.waker())?) {
                    // There is more to do, after the executor's other tasks have had their turn.
                    task.waker().wake_by_ref();
                    return Poll::Pending;
                }
                match wait.as_mut().poll(task) {
                    Poll::Pending if first => Poll::Pending,
                    Poll::Pending => Poll::Ready(Ok(false)),
                    Poll::Ready(result) => Poll::Ready(result.map(|()| true).map_err(|e| Error::os("the reactor", e))),
                }
            });
            if fired.await? {
                let retriers = mem::take(&mut self.shared.tasks.lock().retriers);
                retriers.into_iter().for_each(Waker::wake);
            }
        }
    }

    /// Returns whether it is safe to wait on the descriptor.
    fn arm(&self, waker: &Waker) -> Result<bool> {
        let retrying = {
            let mut tasks = self.shared.tasks.lock();
            register_waker(&mut tasks.drivers, waker);
            !tasks.retriers.is_empty()
        };
        // An edge-triggered reactor would not report data that the provider has left unread.
        let idle = self.shared.arm(&[], Some(&self.epoll)).is_some() && !provider_is_ready(&self.epoll);
        // A timer that is running is left alone when tasks wait to retry, or frequent turns would put it off for ever.
        let failed = |errno| Error::os("setting a timer", errno);
        let left = time::timerfd_gettime(&self.timer).map_err(failed)?.it_value;
        let left = Duration::try_from(left).ok().filter(|left| retrying && !left.is_zero()).unwrap_or(Duration::MAX);
        let sleep_limit =
            self.shared.sleep_limit().min(left).min(if retrying { RETRY } else { Duration::from_secs(3600) });
        // Zero would stop the timer.
        let it_value =
            Timespec { tv_sec: sleep_limit.as_secs() as i64, tv_nsec: sleep_limit.subsec_nanos().max(1).into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map_err(failed)?;
        Ok(idle)
    }
}
