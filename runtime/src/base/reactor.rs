//! Lending tokio's timers and I/O to handlers and to the program (feature `tokio`).
//!
//! A handler runs on whichever thread is waiting, and that may be the very thread that drives the program's own tokio
//! runtime. So handlers always get a runtime that has a thread to itself. There is one for the process, and it is never
//! shut down, because the program may keep sockets and tasks on it after the job.

#[cfg(not(feature = "tokio"))]
pub(crate) use absent::*;
#[cfg(feature = "tokio")]
pub(crate) use present::*;

#[cfg(not(feature = "tokio"))]
mod absent {
    pub(crate) fn start() -> crate::Result<()> {
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn for_handlers<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    pub(crate) use for_handlers as for_program;

    #[inline(always)]
    pub(crate) fn holds_back_wakers() -> bool {
        false
    }

    pub(crate) use holds_back_wakers as is_one_of_several_workers;

    pub(crate) fn parked_thread() -> i32 {
        0
    }
}

#[cfg(feature = "tokio")]
mod present {
    use std::pin::pin;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicI32};
    use std::sync::{Arc, OnceLock};
    use std::task::{Context, Poll, Wake, Waker};

    use parking_lot::Mutex;
    use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

    use crate::base::threads::own_tid;
    use crate::{Error, Result};

    static RUNTIME: OnceLock<Runtime> = OnceLock::new();

    static PARKED: AtomicI32 = AtomicI32::new(0);

    /// The id of the runtime's thread while it has no task to run, or else zero.
    pub(crate) fn parked_thread() -> i32 {
        PARKED.load(Relaxed)
    }

    /// Starts the process's runtime, unless an earlier PE has.
    pub(crate) fn start() -> Result<()> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock();
        if RUNTIME.get().is_none() {
            let mut builder = Builder::new_multi_thread();
            // A task that sends may run handlers, so it gets the stack that they get elsewhere.
            let built = builder.worker_threads(1).thread_name("lamellae-tokio").thread_stack_size(8 << 20).enable_all();
            built.on_thread_park(|| PARKED.store(own_tid(), Relaxed)).on_thread_unpark(|| PARKED.store(0, Relaxed));
            let refused = |error| Error::Startup(format!("no tokio runtime for handlers: {error}; raise `ulimit -n`"));
            let runtime = built.build().map_err(refused)?;
            RUNTIME.get_or_init(|| runtime);
        }
        Ok(())
    }

    /// Runs `body`, which polls handlers or tasks, in the process's runtime.
    #[inline]
    pub(crate) fn for_handlers<T>(body: impl FnOnce() -> T) -> T {
        let ours = RUNTIME.get().filter(|ours| match Handle::try_current() {
            Ok(current) => current.id() != ours.handle().id(),
            // A thread that is exiting can enter nothing.
            Err(error) => error.is_missing_context(),
        });
        let _entered = ours.map(Runtime::enter);
        without_budget(body)
    }

    /// Runs the job's closure. It keeps the caller's runtime, if that makes progress while this thread is blocked.
    pub(crate) fn for_program<T>(main: impl FnOnce() -> T) -> T {
        let has_workers = Handle::try_current().is_ok_and(|own| own.runtime_flavor() == RuntimeFlavor::MultiThread);
        if has_workers && !holds_back_wakers() { without_budget(main) } else { for_handlers(main) }
    }

    /// Tokio allows a task so many operations, and then refuses them until the task yields. One that is blocked in a
    /// call of ours never does.
    #[inline]
    fn without_budget<T>(body: impl FnOnce() -> T) -> T {
        let once = pin!(tokio::task::coop::unconstrained(async { body() }));
        match once.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => unreachable!("the future awaits nothing"),
        }
    }

    /// Whether tokio may move the task that this thread is running to another.
    pub(crate) fn is_one_of_several_workers() -> bool {
        Handle::try_current().is_ok_and(|own| own.metrics().num_workers() > 1) && holds_back_wakers()
    }

    /// Whether this thread is one of a tokio scheduler's. There, `yield_now` leaves its waker with the scheduler, which
    /// does not run again while the thread is blocked in a call of ours.
    pub(crate) fn holds_back_wakers() -> bool {
        #[derive(Default)]
        struct Probe(AtomicBool);
        impl Wake for Probe {
            fn wake(self: Arc<Self>) {
                self.0.store(true, Relaxed);
            }
        }
        thread_local! {
            /// A scheduler keeps one waker once, however often in a row it gets it.
            static PROBE: (Arc<Probe>, Waker) = {
                let probe = Arc::<Probe>::default();
                (probe.clone(), probe.into())
            };
        }
        let ask = |(probe, waker): &(Arc<Probe>, Waker)| {
            probe.0.store(false, Relaxed);
            pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)).is_pending() && !probe.0.load(Relaxed)
        };
        PROBE.try_with(ask).unwrap_or(false)
    }
}
