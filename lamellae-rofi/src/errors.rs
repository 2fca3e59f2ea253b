//! A wrapper round the call with which ROFI reads an error from its completion queue.
//!
//! ROFI repeats an operation for as long as libfabric says "try again", which is for ever if the connection has ended. It gives
//! up only if that call fails, so the wrapper fails when the connection has. And ROFI only prints what it reads, so the wrapper
//! notes an operation that was dropped from a connection that goes on.

use std::cell::Cell;
use std::sync::OnceLock;

use lamellae_core::backend::local_failure;
use lamellae_core::{Pe, Result};
use lamellae_rofi_sys::Library;
use lamellae_rofi_sys::libfabric::{fi_cq_err_entry, fi_ops_cq, fid_cq};
use rustix::io::Errno;

use crate::failure;
use crate::sockets::Sockets;

/// How many pointers come before that to the queue, in ROFI's global state.
const QUEUE_FIELD: usize = 10;

type ReadError = unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize;

/// The provider's own function.
static READ_ERROR: OnceLock<ReadError> = OnceLock::new();

/// The first [local failure](local_failure) that an operation has ended with. A process starts ROFI only once.
static DROPPED: OnceLock<i32> = OnceLock::new();

thread_local! {
    /// The connections and the peer of the operation that this thread is starting.
    static STARTING: Cell<Option<(*const Sockets, Pe)>> = const { Cell::new(None) };
}

unsafe extern "C" fn read_error(queue: *mut fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize {
    // SAFETY: `while_connected` borrows the connections for as long as the pointer is there.
    let is_lost = STARTING.get().is_some_and(|(sockets, pe)| unsafe { &*sockets }.check(pe).is_err());
    let Some(original) = READ_ERROR.get().filter(|_| !is_lost) else {
        return -(Errno::CONNRESET.raw_os_error() as isize);
    };
    // SAFETY: these are the arguments that were meant for it, and ROFI has initialised the entry.
    let (count, code) = unsafe { (original(queue, entry, flags), (*entry).err.abs()) };
    if count > 0 && local_failure(code, 0).is_some() {
        DROPPED.get_or_init(|| code);
    }
    count
}

/// Fails if an operation of this PE, which is `me`, has been dropped. The answer to a later one would not show that.
pub(crate) fn check_none_dropped(me: Pe) -> Result<()> {
    DROPPED.get().and_then(|&errno| local_failure(errno, me)).map_or(Ok(()), |message| Err(failure(message)))
}

/// Puts the wrapper in place.
///
/// # Safety
/// ROFI must have started, and no other thread may be in it.
pub(crate) unsafe fn install(rofi: &Library) -> Result<()> {
    let unknown = || failure("this ROFI is not the version that the backend was written for");
    // SAFETY: in that version the symbol is a structure that starts with pointers, and the queue is open. The provider may
    // share its table among queues, so this one gets a copy, which lives as long as the process.
    unsafe {
        let queue = rofi
            .state()
            .ok_or_else(unknown)?
            .cast::<*mut fid_cq>()
            .add(QUEUE_FIELD)
            .read()
            .as_mut()
            .ok_or_else(unknown)?;
        let mut table: fi_ops_cq = queue.ops.read();
        let original = table.readerr.replace(read_error).ok_or_else(unknown)?;
        READ_ERROR.get_or_init(|| original);
        queue.ops = Box::leak(Box::new(table));
    }
    Ok(())
}

/// Runs `start`, which starts an operation on `pe`, and has it fail if the connection ends first.
pub(crate) fn while_connected(sockets: &Sockets, pe: Pe, start: impl FnOnce() -> Result<()>) -> Result<()> {
    STARTING.set(Some((sockets, pe)));
    let started = start();
    STARTING.set(None);
    started.or_else(|error| sockets.check(pe).and(Err(error)))
}
