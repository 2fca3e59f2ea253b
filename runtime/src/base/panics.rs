//! Catching panics, and seeing to it that each is reported once.
//!
//! In a launched job, the panic hook [leaves](defer) a panic to the runtime, which reports it with the PE's number when it
//! has unwound that far. One that does not get there, because it is caught or held up, is printed a little later.

use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind};
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae_core::Pe;
use lamellae_core::backend::print_line;
use parking_lot::Mutex;

use super::thread_mark;
use crate::{Error, Result};

/// How long a panic has to reach the runtime.
pub(crate) const UNWINDING: Duration = Duration::from_secs(1);

thread_local! {
    /// Where this thread last panicked, if that was deferred.
    static SITE: Cell<Option<String>> = const { Cell::new(None) };
}

/// The deferred panics that have not been reported: the mark of each one's thread, its time and its text.
static UNREPORTED: Mutex<Vec<(usize, Instant, String)>> = Mutex::new(Vec::new());

/// For the panic hook of `pe`. A second panic on a thread may abort the process, so it brings out the first.
pub(crate) fn defer(pe: Pe, panic: &PanicHookInfo<'_>) {
    print_own();
    let (site, text) = (panic.location().map(ToString::to_string), panic.payload_as_str().unwrap_or(NO_MESSAGE));
    let line = format!("PE {pe} panicked: {text} (at {})\n", site.as_deref().unwrap_or("an unknown place"));
    UNREPORTED.lock().push((thread_mark(), Instant::now(), line));
    let _ = SITE.try_with(|own| own.set(site));
}

fn take_unreported(is_due: impl Fn(usize, Instant) -> bool) -> String {
    UNREPORTED.lock().extract_if(.., |(thread, time, _)| is_due(*thread, *time)).map(|(.., line)| line).collect()
}

fn print(lines: &str) {
    lines.strip_suffix('\n').into_iter().for_each(print_line);
}

/// Prints this thread's unreported panic, if it has one.
pub(crate) fn print_own() {
    print(&take_unreported(|thread, _| thread == thread_mark()));
}

/// Prints the unreported panics of at least this `age`.
pub(crate) fn print_older(age: Duration) {
    print(&take_unreported(|_, time| time.elapsed() >= age));
}

const NO_MESSAGE: &str = "(no message)";

/// The text of a panic that has reached the runtime, which has to report it.
pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    let (text, _) = (text.unwrap_or(NO_MESSAGE), take_unreported(|thread, _| thread == thread_mark()));
    SITE.take().map_or_else(|| text.into(), |site| format!("{text} (at {site})"))
}

/// The message of a panic that ends here. Dropping its payload may panic again, and so on for ever.
#[cold]
pub(crate) fn take_message(panic: Box<dyn Any + Send>) -> String {
    let message = panic_message(&*panic);
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
    message
}

/// Awaits `future`, and turns a panic in it into the panic's message. An `async fn` would hold several copies of it.
pub(crate) fn catching<F: Future + Unpin>(future: F) -> impl Future<Output = Result<F::Output, String>> + Unpin {
    let mut future = Some(future);
    poll_fn(move |cx| {
        let step = || {
            let output = future.as_mut().map_or(Poll::Pending, |future| Pin::new(future).poll(cx));
            future.take_if(|_| output.is_ready());
            output.map(Ok)
        };
        catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| Poll::Ready(Err(take_message(panic))))
    })
}

/// Awaits a task of `pe`, and turns a panic in it into an error.
pub(crate) fn catching_task<T>(
    pe: Pe,
    task: impl Future<Output = Result<T>> + Unpin,
) -> impl Future<Output = Result<T>> + Unpin {
    let (mut task, panicked) = (catching(task), move |message| Error::Panicked { pe, what: "a task".into(), message });
    poll_fn(move |cx| Pin::new(&mut task).poll(cx).map(|outcome| outcome.map_err(panicked).flatten()))
}
