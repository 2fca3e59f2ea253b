//! Mappings of sparse files, and the reservation of their pages.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::backend::{discard_shared_pages, host_memory, spare_memory};
use lamellae_core::{Error, Result};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use shared_memory::{ShmemConf, ShmemError};

/// The size of a huge page, and the shortest range that is worth making of them.
pub(crate) const HUGE: usize = 2 << 20;
pub(crate) const LARGE: usize = 3 * HUGE;

/// Pages are reserved in steps of this many bytes, because a signal can undo the whole of one call.
const STEP: usize = 8 * HUGE;

const MAPPING: &str = "mapping shared memory";

/// A PE's arena, mapped into this process.
pub(crate) struct Arena {
    pub(crate) base: NonNull<u8>,
    pub(crate) len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never reads or writes through it.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

/// How long each arena may be when one process maps `count` of them, and `memory` bytes could back them.
pub(crate) fn span(count: usize, memory: u64) -> usize {
    // Some aarch64 kernels have 39-bit addresses.
    let addresses: u64 = if cfg!(target_arch = "x86_64") { 1 << 44 } else { 1 << 37 };
    let addresses = getrlimit(Resource::As).current.map_or(addresses, |limit| addresses.min(limit / 3));
    let file = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    memory.min(file).min(addresses / count as u64) as usize & !0xffff
}

impl Arena {
    /// Makes an arena without a name, for PEs in one process.
    pub(crate) fn anonymous(len: usize) -> Result<Backing> {
        let file =
            rustix::fs::memfd_create("lamellae", MemfdFlags::CLOEXEC).map_err(|e| Error::os("memfd_create", e))?;
        rustix::fs::ftruncate(&file, len as u64).map_err(|errno| Error::os("ftruncate", errno))?;
        Ok(Backing { arena: Arc::new(Self::map(&file)?), file, in_dev_shm: false })
    }

    /// Makes a file in `/dev/shm` that never has a name, so that nothing can leave it behind.
    pub(crate) fn unnamed(len: usize) -> Result<Backing> {
        let file =
            rustix::fs::open("/dev/shm", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        let file = file.map_err(|errno| Error::os("opening /dev/shm", errno))?;
        rustix::fs::ftruncate(&file, len as u64).map_err(|errno| Error::os("ftruncate", errno))?;
        Ok(Backing { arena: Arc::new(Self::map(&file)?), file, in_dev_shm: true })
    }

    /// Creates the file `name` in `/dev/shm`, with mode 0600. The caller unlinks it.
    pub(crate) fn create(name: &str, len: usize) -> Result<Backing> {
        let mut created = ShmemConf::new().os_id(name).size(len).create().map_err(|error| match error {
            ShmemError::MapCreateFailed(errno)
            | ShmemError::MapOpenFailed(errno)
            | ShmemError::UnknownOsError(errno) => Error::Os { call: MAPPING, errno: errno as i32 },
            other => Error::Backend { backend: "shmem", message: other.to_string() },
        })?;
        created.set_owner(false);
        // Its mapping is not aligned for huge pages.
        drop(created);
        let file = reopen(&format!("/dev/shm{name}"))?;
        Ok(Backing { arena: Arc::new(Self::map(&file)?), file, in_dev_shm: true })
    }

    /// Maps a peer's file.
    pub(crate) fn open(path: &str) -> Result<Self> {
        Self::map(&reopen(path)?)
    }

    /// Maps the whole of `file`, at a multiple of [`HUGE`].
    fn map(file: &OwnedFd) -> Result<Self> {
        let len = rustix::fs::fstat(file).map_err(|errno| Error::os("fstat", errno))?.st_size as usize;
        let (access, fixed) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the first mapping is new, and the other calls replace or remove only parts of it.
        unsafe {
            let room = mmap_anonymous(std::ptr::null_mut(), len + HUGE, ProtFlags::empty(), MapFlags::PRIVATE);
            let room = room.map_err(|errno| Error::os(MAPPING, errno))?;
            let skip = room.addr().wrapping_neg() % HUGE;
            let base = mmap(room.byte_add(skip), len, access, fixed, file, 0);
            let kept = if base.is_ok() { len } else { 0 };
            let _ = (munmap(room, skip), munmap(room.byte_add(skip + kept), len + HUGE - skip - kept));
            let base = base.map_err(|errno| Error::os(MAPPING, errno))?;
            Ok(Self { base: NonNull::new(base.cast()).expect("mmap gave an address"), len })
        }
    }

    /// The address of `len` bytes at `offset`, if they lie inside the arena.
    pub(crate) fn range(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset is inside the mapping or at its end.
        (offset.checked_add(len)? <= self.len).then(|| unsafe { self.base.add(offset) })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and whoever points into it holds the arena. The call is the C
        // library's, so that registration caches hear of it.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

fn reopen(path: &str) -> Result<OwnedFd> {
    let file = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    file.map_err(|errno| Error::os("opening a file in /dev/shm", errno))
}

/// The path in an [address](Backing::address), if it leads to that file here too. It does not from another namespace of
/// process ids, or without the right to look at the owner.
pub(crate) fn follow(address: &[u8]) -> Result<String> {
    let is_right = |(path, file): &(&str, &str)| rustix::fs::stat(*path).is_ok_and(|it| identity(&it) == *file);
    let found = str::from_utf8(address).ok().and_then(|address| address.split_once(' ')).filter(is_right);
    found.map(|(path, _)| path.into()).ok_or_else(|| Error::Unsupported("reaching a peer's file through /proc".into()))
}

fn identity(file: &rustix::fs::Stat) -> String {
    format!("{}:{}", file.st_dev, file.st_ino)
}

/// This PE's own arena, and the file behind it.
pub(crate) struct Backing {
    pub(crate) arena: Arc<Arena>,
    file: OwnedFd,
    in_dev_shm: bool,
}

impl Backing {
    /// How another process can [find](follow) the file while this one lives.
    pub(crate) fn address(&self) -> Vec<u8> {
        let file = rustix::fs::fstat(&self.file).map(|it| identity(&it)).unwrap_or_default();
        format!("/proc/{}/fd/{} {file}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// Gives an unused range real pages, so that touching it cannot raise SIGBUS. A long one for which there is no memory is
    /// refused, where the kernel would kill a process.
    pub(crate) fn reserve(&self, offset: usize, len: usize) -> Result<()> {
        // Asking first spares the host from filling its memory only to find that out.
        if self.room().is_some_and(|(free, _)| len as u64 > free) {
            return Err(self.exhausted(len, true));
        }
        let mut is_huge = len >= LARGE && offset.is_multiple_of(HUGE);
        let result = (0..len).step_by(STEP).try_for_each(|done| {
            // It asks at every step, because the host's other PEs are often doing the same.
            if len >= STEP && (len - done) as u64 > spare_memory() {
                let detail = format!(
                    "this job may use {} bytes of the host's memory, and too few of them are left; allocate less, use more \
                     hosts, or raise the job's limit (`srun --mem`, or `docker run --memory`)",
                    host_memory()
                );
                return Err(Error::OutOfMemory { requested: len, detail });
            }
            let (start, step) = (offset + done, STEP.min(len - done));
            // The kernel may have no such pages, or no such call. Small ones then fill the gaps.
            is_huge = is_huge && (0..step / HUGE).all(|page| self.make_huge(start + page * HUGE));
            let allocate = || rustix::fs::fallocate(&self.file, FallocateFlags::empty(), start as u64, step as u64);
            rustix::io::retry_on_intr(allocate).map_err(|errno| match errno {
                Errno::NOSPC | Errno::NOMEM => self.exhausted(len, errno == Errno::NOSPC),
                errno => Error::os("fallocate", errno),
            })
        });
        result.inspect_err(|_| self.discard(offset, len))
    }

    /// Turns an empty range into a huge page, which is several times quicker to get, touch and free than small ones.
    /// `/dev/shm` is seldom mounted to give them, but any range that has a page can be collapsed into one.
    fn make_huge(&self, offset: usize) -> bool {
        const MADV_COLLAPSE: libc::c_int = 25;
        let has_page = |_: &_| rustix::io::pwrite(&self.file, &[0], offset as u64).is_ok();
        // SAFETY: the range is inside the arena, and this advice changes no contents.
        let collapse = |first: NonNull<u8>| unsafe { libc::madvise(first.as_ptr().cast(), HUGE, MADV_COLLAPSE) } == 0;
        self.arena.range(offset, HUGE).filter(has_page).is_some_and(collapse)
    }

    /// Gives back the pages of a range that starts on a page and that nobody uses; it reads as zeroes when next reserved.
    pub(crate) fn discard(&self, offset: usize, len: usize) {
        if let Some(base) = self.arena.range(offset, len) {
            // SAFETY: the range is inside the arena, which is a shared mapping.
            unsafe { discard_shared_pages(base, len) };
        }
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Shared memory always supports this, and it needs no resources.
        let _ = rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, flags, offset as u64, len as u64));
    }

    /// Free and total bytes of the file system, if it has a limit.
    fn room(&self) -> Option<(u64, u64)> {
        let stats = rustix::fs::fstatvfs(&self.file).ok().filter(|stats| stats.f_blocks > 0)?;
        Some((stats.f_bavail * stats.f_frsize, stats.f_blocks * stats.f_frsize))
    }

    /// The error for a request of `requested` bytes that found no room. If the file system said that it `is_full`, it
    /// may have room again by now, because peers that failed with it have given theirs back.
    pub(crate) fn exhausted(&self, requested: usize, is_full: bool) -> Error {
        let span = rustix::fs::fstat(&self.file).map_or(0, |stat| stat.st_size);
        let detail = match self.room() {
            Some((free, total)) if self.in_dev_shm && (is_full || requested as u64 > free) => format!(
                "/dev/shm has {free} of {total} bytes free for all the PEs of this host; allocate less, or enlarge it \
                 (`mount -o remount,size=SIZE /dev/shm`, or `docker run --shm-size SIZE`)"
            ),
            _ => format!(
                "a PE can hold {span} bytes in all, which the host's memory, /dev/shm, `ulimit -v` and `ulimit -f` \
                 decide; allocate less, or raise them"
            ),
        };
        Error::OutOfMemory { requested, detail }
    }
}

/// The failure detector. Each PE locks its own byte of one file, and the kernel unlocks it when the process ends.
pub(crate) struct Liveness(File);

impl Liveness {
    /// Takes the lock of `pe` in the file at `path`.
    pub(crate) fn join(path: &str, pe: usize) -> Result<Self> {
        let liveness = Self(reopen(path)?.into());
        liveness.lock(libc::F_OFD_SETLK, pe).map_err(|error| Error::os("locking a file in /dev/shm", error))?;
        Ok(liveness)
    }

    /// Whether another PE's process has ended. It counts as alive if the lock cannot be tested.
    pub(crate) fn is_dead(&self, pe: usize) -> bool {
        self.lock(libc::F_OFD_GETLK, pe).is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK)
    }

    fn lock(&self, command: libc::c_int, pe: usize) -> std::io::Result<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: pe as _, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
        let status = unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw mut lock) };
        if status == 0 { Ok(lock) } else { Err(std::io::Error::last_os_error()) }
    }
}
