//! Whether the current thread is somewhere that it must not wait for handlers.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::{Error, Result};

/// A place from which running handlers could deadlock.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Handler,
    Mutex,
    /// Under the guard of a map's entries.
    Map,
    /// The program's code that an array calls under its lock.
    Array,
    /// The program's code that a collective calls while it runs.
    Collective,
}

thread_local! {
    /// How deep the thread is in each kind of place.
    static DEPTH: [Cell<u32>; 5] = const { [const { Cell::new(0) }; 5] };
    /// How many work pools of several PEs the thread is running the tasks of.
    static POOLS: Cell<u32> = const { Cell::new(0) };
    /// The table of handles of the message that the thread is encoding, if it is. Only `objects` writes or follows it.
    pub(crate) static ENCODING: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) };
}

/// A number that no other live thread has.
#[inline]
pub(crate) fn thread_mark() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Whether this thread is inside a `Serialize` that the runtime called.
#[inline]
pub(crate) fn is_encoding() -> bool {
    !ENCODING.get().is_null()
}

/// The thread is in a [`Place`] while this lives.
pub(crate) struct Inside(Place, PhantomData<*const ()>);

impl Inside {
    #[inline]
    pub(crate) fn new(place: Place) -> Self {
        DEPTH.with(|depth| depth[place as usize].update(|depth| depth + 1));
        Self(place, PhantomData)
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        DEPTH.with(|depth| depth[self.0 as usize].update(|depth| depth - 1));
    }
}

/// The thread runs the tasks of a work pool while this lives. Which PE runs one is chance, so it has no place among collectives.
pub(crate) struct InPool(PhantomData<*const ()>);

impl InPool {
    pub(crate) fn new() -> Self {
        POOLS.set(POOLS.get() + 1);
        Self(PhantomData)
    }

    /// Whether the thread is in a task, and not in a handler that runs between two or while one waits.
    #[inline]
    pub(crate) fn is_in_task() -> bool {
        POOLS.get() > 0 && !in_handler()
    }
}

impl Drop for InPool {
    fn drop(&mut self) {
        POOLS.set(POOLS.get() - 1);
    }
}

/// Where the thread is, with the fix, if it must not run handlers there.
#[inline]
fn forbidden() -> Option<&'static str> {
    let depths = depths();
    (is_encoding() || depths.iter().fold(0, |any, depth| any | depth) != 0).then(name_place)
}

/// In the order of [`Place`].
#[inline(always)]
fn depths() -> [u32; 5] {
    DEPTH.with(|depth| depth.each_ref().map(Cell::get))
}

#[cold]
fn name_place() -> &'static str {
    let is_in = |place| depths()[place as usize] > 0;
    match () {
        () if is_encoding() => IN_ENCODER,
        () if is_in(Place::Collective) => {
            "inside a collective's operator or `Deserialize`; do it before or after the collective"
        }
        () if is_in(Place::Handler) => "inside a handler or task; await the `_async` form instead",
        () if is_in(Place::Array) => "inside an array's update or reduction; do it before or after that",
        () if is_in(Place::Map) => {
            "while this thread has the guard from a map's `local()`, which lasts to the end of its statement; collect what you \
             need from it first"
        }
        () => "under a `lamellae::Mutex` that a handler may need; drop the guard first",
    }
}

pub(crate) const IN_ENCODER: &str = "inside `Serialize`; do it before sending";

pub(crate) fn in_handler() -> bool {
    DEPTH.with(|depth| depth[Place::Handler as usize].get() > 0)
}

/// Whether a lock is all that keeps this thread from running handlers.
pub(crate) fn is_only_locked() -> bool {
    !is_encoding() && matches!(depths(), [0, mutex, map, array, 0] if mutex | map | array != 0)
}

#[inline]
pub(crate) fn may_wait() -> bool {
    forbidden().is_none()
}

/// Fails if `call`, which runs handlers while it waits, must not be made here. It fails whether or not the call would
/// have had to wait, so that the mistake shows on the first run.
#[inline]
pub(crate) fn check_may_wait(call: &'static str) -> Result<()> {
    forbidden().map_or(Ok(()), |place| Err(Error::WouldDeadlock { call, place }))
}
