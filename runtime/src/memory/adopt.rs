//! Putting shared pages under memory that the program already has, so that peers can map it, and taking them away again.
//!
//! The contents are copied, and the new pages then replace the old in one system call. Two things need care. Another thread
//! that writes meanwhile must not lose the write, so the range is read-only and such a thread waits in a signal handler.
//! And a forked child must not share the range with its parent, so it gets a copy.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, MremapFlags, ProtFlags, mmap_anonymous, mprotect, mremap, mremap_fixed};
use rustix::time::{ClockId, clock_gettime};

use super::PAGE;
use crate::{Error, Result};

/// The address and length of whole pages.
type Span = (usize, usize);

fn pointer(span: Span) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(span.0)
}

/// A mapping, which is removed when this is dropped.
pub(super) struct Pages(Span);

impl Pages {
    fn new(len: usize, sharing: MapFlags) -> Result<Self, Errno> {
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap_anonymous(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, sharing) }?;
        Ok(Self((base.expose_provenance(), len)))
    }

    /// Zeroed pages that can be mapped a second time.
    pub(super) fn shared(len: usize) -> Result<Self> {
        Self::new(len, MapFlags::SHARED).map_err(refusal)
    }

    pub(super) fn base(&self) -> NonNull<u8> {
        NonNull::new(pointer(self.0).cast()).expect("a mapping has an address")
    }

    /// Copies `span` to these pages, which are zero and as long. What is zero there stays untouched here.
    ///
    /// # Safety
    /// `span` must be readable.
    unsafe fn fill_from(&self, span: Span) {
        for offset in (0..span.1).step_by(PAGE) {
            // SAFETY: a page of each range.
            unsafe {
                let page = pointer(span).byte_add(offset).cast::<u64>();
                if (0..PAGE / 8).any(|word| page.add(word).read_volatile() != 0) {
                    lamellae_core::racy::copy(page.cast(), self.base().as_ptr().add(offset), PAGE);
                }
            }
        }
    }

    /// # Safety
    /// `span` must be as long, and whatever uses it must be content with these pages instead.
    unsafe fn move_to(self, span: Span) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { mremap_fixed(pointer(self.0), span.1, span.1, MremapFlags::MAYMOVE, pointer(span)) }?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the whole of a mapping that `self` owns. The call is the C library's, so that registration caches hear of it.
        unsafe { libc::munmap(pointer(self.0), self.0.1) };
    }
}

fn refusal(errno: Errno) -> Error {
    lamellae_core::Error::os("sharing the program's memory", errno).into()
}

/// The ranges that are shared now. The lock also keeps moves apart from each other and from forks.
static ADOPTED: Mutex<Vec<Span>> = Mutex::new(Vec::new());

fn adopted() -> MutexGuard<'static, Vec<Span>> {
    ADOPTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A range of the program's that has shared pages under it.
pub(super) struct Adopted(Span);

impl Adopted {
    /// # Safety
    /// `memory` must be whole, writable pages that outlive the result, and hold no thread's stack. `shared` must be as many
    /// zeroed pages, which outlive it too.
    pub(super) unsafe fn new(memory: NonNull<[u8]>, shared: NonNull<u8>) -> Result<Self> {
        std::hint::black_box(&AT_LOAD);
        let (span, mut all) = ((memory.cast::<u8>().as_ptr().expose_provenance(), memory.len()), adopted());
        // SAFETY: an old length of zero maps the same pages again, and leaves the first mapping alone.
        let alias = unsafe { mremap(shared.as_ptr().cast(), 0, span.1, MremapFlags::MAYMOVE) }.map_err(refusal)?;
        // SAFETY: the caller's promise.
        unsafe { replace(span, Pages((alias.expose_provenance(), span.1))) }.map_err(refusal)?;
        all.push(span);
        Ok(Self(span))
    }

    /// Gives the range private pages with the same contents. If it returns `false`, the shared ones must be kept.
    pub(super) fn release(self) -> bool {
        let mut all = adopted();
        // SAFETY: the promise of `new`.
        let moved = Pages::new(self.0.1, MapFlags::PRIVATE).and_then(|private| unsafe { replace(self.0, private) });
        moved.map(|()| all.retain(|&span| span != self.0)).is_ok()
    }
}

/// The addresses from the lowest that has been moved to the highest, and until which second a fault there is due to a move.
static MOVED: [AtomicUsize; 2] = [AtomicUsize::new(usize::MAX), AtomicUsize::new(0)];
static MOVING_UNTIL: AtomicI64 = AtomicI64::new(0);

/// What the process did about a fault before.
static EARLIER_ACTION: AtomicPtr<libc::sigaction> = AtomicPtr::new(null_mut());

fn seconds() -> i64 {
    clock_gettime(ClockId::Monotonic).tv_sec
}

/// Has a write that met a move tried again. At any other fault it steps aside, and the earlier action gets that. It is never
/// removed otherwise, because a thread may have faulted and not yet have been signalled.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid description, the earlier action is leaked, and a handler may make these calls.
    unsafe {
        let (is_fault, address) = ((*info).si_code > 0, (*info).si_addr().addr());
        let is_moved = (MOVED[0].load(SeqCst)..MOVED[1].load(SeqCst)).contains(&address);
        if is_fault && is_moved && seconds() <= MOVING_UNTIL.load(SeqCst) {
            return rustix::thread::sched_yield();
        }
        libc::sigaction(signal, EARLIER_ACTION.load(SeqCst), null_mut());
        if !is_fault {
            libc::raise(signal);
        }
    }
}

fn catch_faults() {
    // SAFETY: zero is a valid action, and `on_fault` has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let (mut earlier, mut action) = (zeroed::<libc::sigaction>(), zeroed::<libc::sigaction>());
        (action.sa_sigaction, action.sa_flags) = ((on_fault as *const ()).addr(), libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(libc::SIGSEGV, null_mut(), &mut earlier);
        if earlier.sa_sigaction != action.sa_sigaction {
            EARLIER_ACTION.store(Box::into_raw(Box::new(earlier)), SeqCst);
            libc::sigaction(libc::SIGSEGV, &action, null_mut());
        }
    }
}

/// Copies `span` to the zeroed `pages`, and puts those in its place.
///
/// # Safety
/// As for [`Adopted::new`], and the caller must hold [`ADOPTED`].
unsafe fn replace(span: Span, pages: Pages) -> Result<(), Errno> {
    catch_faults();
    MOVED[0].fetch_min(span.0, SeqCst);
    MOVED[1].fetch_max(span.0 + span.1, SeqCst);
    MOVING_UNTIL.store(i64::MAX, SeqCst);
    // SAFETY: the caller's promise. This thread writes no global while the range, which may hold them all, is read-only; and
    // it runs no signal handler, which might.
    let moved = unsafe {
        let (mut all, mut blocked) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut blocked);
        let moved = mprotect(pointer(span), span.1, MprotectFlags::READ).and_then(|()| {
            pages.fill_from(span);
            pages.move_to(span)
        });
        let _ = mprotect(pointer(span), span.1, MprotectFlags::READ | MprotectFlags::WRITE);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, null_mut());
        moved
    };
    MOVING_UNTIL.store(seconds() + 1, SeqCst);
    moved
}

/// The list, and a copy of each range that there was memory for.
type Forking = (MutexGuard<'static, Vec<Span>>, Vec<Result<(Span, Pages), Errno>>);

thread_local! {
    static FORKING: Cell<Option<Forking>> = const { Cell::new(None) };
}

/// The handlers that are registered first run last before a fork and first in its child. So these see what the program's
/// own do beforehand, and those cannot write to the parent afterwards.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = watch_forks;

extern "C" fn watch_forks() {
    extern "C" fn before() {
        let all = adopted();
        let copy = |&span: &Span| {
            let copy = Pages::new(span.1, MapFlags::PRIVATE)?;
            // SAFETY: a range is readable while it is listed.
            unsafe { copy.fill_from(span) };
            Ok((span, copy))
        };
        let copies = all.iter().map(copy).collect();
        let _ = FORKING.try_with(|forking| forking.set(Some((all, copies))));
    }
    extern "C" fn in_parent() {
        let _ = FORKING.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        let Ok(Some((mut all, copies))) = FORKING.try_with(Cell::take) else { return };
        for copy in copies {
            // SAFETY: the copy has the range's contents, and this is the only thread.
            if copy.and_then(|(span, copy)| unsafe { copy.move_to(span) }).is_err() {
                let _ =
                    rustix::io::write(rustix::stdio::stderr(), b"lamellae: no memory for a forked child's globals\n");
                // SAFETY: ending the process at once is always sound.
                unsafe { libc::_exit(1) }
            }
        }
        all.clear();
    }

    // SAFETY: in the child, the handler only makes system calls, frees memory and releases its own lock.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}
