//! Memory of the program's that has a file under it, so that other PEs can map it.
//!
//! The contents are copied to a new file in memory, which is then mapped in their place for good. A forked child must not
//! share them with its parent, so it gets a file of its own in the same way.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::fs::{MemfdFlags, Mode, OFlags, SeekFrom, fstat, ftruncate, memfd_create, seek};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use serde::{Deserialize, Serialize};

use super::PAGE;
use crate::{Error, Result};

/// Pages of the program's, such as its globals, that can become [a region](crate::World::region_over).
#[derive(Clone, Copy, Debug)]
pub struct Shareable(usize);

/// The device and inode of a file.
type Identity = (u64, u64);

fn identity(file: &OwnedFd) -> Result<Identity, Errno> {
    fstat(file).map(|status| (status.st_dev, status.st_ino))
}

struct Entry {
    addresses: Range<usize>,
    file: OwnedFd,
    identity: Identity,
    /// The copy for the child of a fork that is under way.
    next: Option<Result<OwnedFd, Errno>>,
}

/// The standard library's lock is one word, so a child can release it whoever else was waiting.
static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

type Entries = MutexGuard<'static, Vec<Entry>>;

fn entries() -> Entries {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn refusal(errno: Errno) -> Error {
    Error::InvalidArgument(lamellae_core::Error::os("sharing the program's memory", errno).to_string())
}

/// A new file with the contents of `addresses`. Only the `parts` are read, and pages of zeroes take no memory.
///
/// # Safety
/// `addresses` must be whole, readable pages, and `parts` whole pages among them.
unsafe fn copy(addresses: &Range<usize>, parts: impl Iterator<Item = Range<usize>>) -> Result<OwnedFd, Errno> {
    let file = memfd_create("lamellae-shared", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, addresses.len() as u64)?;
    for offset in parts.flat_map(|part| part.step_by(PAGE)) {
        // A word at a time, because a sanitizer's `memmove` refuses to read the gaps between variables.
        let words = std::ptr::with_exposed_provenance_mut::<u64>(addresses.start + offset);
        // SAFETY: the caller's promise.
        let page: [u64; PAGE / 8] =
            std::array::from_fn(|at| unsafe { AtomicU64::from_ptr(words.add(at)) }.load(Relaxed));
        let is_used = page.iter().fold(0, |any, word| any | word) != 0;
        if is_used && rustix::io::pwrite(&file, bytemuck::bytes_of(&page), offset as u64)? != PAGE {
            return Err(Errno::NOMEM);
        }
    }
    Ok(file)
}

/// # Safety
/// Whatever uses `addresses` must be content with the file's contents instead.
unsafe fn map_over(addresses: &Range<usize>, file: &OwnedFd) -> Result<Identity, Errno> {
    let (first, access) = (std::ptr::with_exposed_provenance_mut(addresses.start), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the caller's promise.
    unsafe { mmap(first, addresses.len(), access, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
    identity(file)
}

impl Entry {
    /// The program may have closed the descriptor, and another file have taken its number.
    fn has_file(&self) -> bool {
        identity(&self.file) == Ok(self.identity)
    }

    /// The parts that may not be zero. Reading the others would give them memory.
    fn used(&self) -> impl Iterator<Item = Range<usize>> {
        let (len, has_file) = (self.addresses.len(), self.has_file());
        let part_from = move |offset: usize| {
            if !has_file {
                return (offset < len).then_some(offset..len);
            }
            let start = seek(&self.file, SeekFrom::Data(offset as u64)).ok()?;
            Some(start as usize..seek(&self.file, SeekFrom::Hole(start)).map_or(len, |end| end as usize))
        };
        std::iter::successors(part_from(0), move |last| part_from(last.end))
    }
}

impl Shareable {
    /// Puts a file under `pages`, which keep their address and contents. No job is needed, so a library's constructor can
    /// do it. The earlier that is, the better: a handler that was given to `pthread_atfork` before runs on the parent's pages.
    ///
    /// # Safety
    /// `pages` must be private, writable memory that lasts as long as the process, and no stack. During the call no other
    /// thread or signal handler may write to them, or wait on a futex in them.
    pub unsafe fn new(pages: NonNull<[u8]>) -> Result<Self> {
        let (start, page) = (pages.cast::<u8>().as_ptr().expose_provenance(), rustix::param::page_size());
        if pages.is_empty() || !(start | pages.len()).is_multiple_of(page) {
            return Err(Error::InvalidArgument(format!("only whole pages of {page} bytes can be shared")));
        }
        watch_forks();
        let (addresses, mut all) = (start..start + pages.len(), entries());
        // SAFETY: the caller's promise; and nothing here writes a global between the two steps.
        let (file, identity) = unsafe {
            let file = copy(&addresses, std::iter::once(0..pages.len())).map_err(refusal)?;
            let identity = map_over(&addresses, &file).map_err(refusal)?;
            (file, identity)
        };
        all.push(Entry { addresses, file, identity, next: None });
        Ok(Self(all.len() - 1))
    }

    pub(crate) fn address(self) -> FileAddress {
        let Entry { addresses, file, identity, .. } = &entries()[self.0];
        FileAddress {
            process: std::process::id(),
            descriptor: file.as_raw_fd(),
            identity: *identity,
            len: addresses.len(),
        }
    }
}

/// How a process of this host finds a [`Shareable`]'s file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct FileAddress {
    process: u32,
    descriptor: i32,
    identity: Identity,
    pub(crate) len: usize,
}

/// A mapping of a [`Shareable`]'s file, which is removed when this is dropped.
pub(crate) struct FileMapping(NonNull<c_void>, usize);

impl FileMapping {
    pub(crate) fn new(address: FileAddress) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", address.process, address.descriptor);
        if rustix::fs::stat(&path).map(|status| (status.st_dev, status.st_ino)) != Ok(address.identity) {
            return Err(Error::InvalidArgument(format!(
                "{path} does not lead to a PE's memory; run the PEs of a host in one container, and close no descriptor \
                 that the program did not open"
            )));
        }
        let file = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map_err(refusal)?;
        // SAFETY: the kernel picks an unused address.
        let base =
            unsafe { mmap(null_mut(), address.len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0) };
        Ok(Self(NonNull::new(base.map_err(refusal)?).expect("mmap gave an address"), address.len))
    }

    pub(crate) fn base(&self) -> NonNull<u8> {
        self.0.cast()
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: the whole of a mapping that `self` owns. The call is the C library's, so that registration caches hear of it.
        unsafe { libc::munmap(self.0.as_ptr(), self.1) };
    }
}

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<ManuallyDrop<Entries>>> = const { Cell::new(None) };
}

/// The handlers allocate nothing, because the program's own allocator may be locked for the fork.
fn watch_forks() {
    extern "C" fn before() {
        let mut all = entries();
        // SAFETY: the pages last as long as the process.
        all.iter_mut().for_each(|entry| entry.next = Some(unsafe { copy(&entry.addresses, entry.used()) }));
        FORKING.set(Some(ManuallyDrop::new(all)));
    }
    extern "C" fn in_parent() {
        let Some(mut all) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        all.iter_mut().for_each(|entry| entry.next = None);
    }
    extern "C" fn in_child() {
        let Some(mut all) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        for entry in all.iter_mut() {
            // SAFETY: the copy has the same contents, and this is the only thread.
            let moved = entry
                .next
                .take()
                .and_then(|next| next.and_then(|file| Ok((unsafe { map_over(&entry.addresses, &file) }?, file))).ok());
            let Some((identity, file)) = moved else {
                let _ = rustix::io::write(
                    rustix::stdio::stderr(),
                    b"lamellae: no memory or descriptor for a forked child's globals\n",
                );
                // SAFETY: ending the process at once is always sound.
                unsafe { libc::_exit(1) }
            };
            let (is_ours, parents) = (entry.has_file(), std::mem::replace(&mut entry.file, file));
            entry.identity = identity;
            if !is_ours {
                let _ = parents.into_raw_fd();
            }
        }
    }

    static HANDLERS: Once = Once::new();
    // SAFETY: in the child, the handler only makes system calls and releases its own lock.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}
