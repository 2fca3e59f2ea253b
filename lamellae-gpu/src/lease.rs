//! How an owner knows that no other process has its memory open.
//!
//! Freeing an allocation before its importers have closed it is undefined behaviour in both drivers. So each heap has an
//! empty, nameless file, in which the byte at a segment's id stands for that segment. An importer holds a read lock on
//! the byte. The owner frees once it gets the write lock, which it keeps, so that a stale key is refused. This takes no
//! message, and the kernel drops the locks of a process that dies.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use bytemuck::{Pod, Zeroable};
use lamellae_core::backend::random_u64;
use lamellae_core::{Error, Result};
use rustix::fs::{MemfdFlags, memfd_create};

/// Where to find a heap's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Owner {
    nonce: u64,
    process: u32,
    descriptor: i32,
}

impl Owner {
    pub(crate) fn is_this_process(self) -> bool {
        self.process == std::process::id()
    }
}

/// One opening of a heap's file. Its locks are its own, even within a process.
#[derive(Debug)]
pub(crate) struct Leases(File);

fn name(nonce: u64) -> String {
    format!("lamellae-gpu-{nonce:016x}")
}

impl Leases {
    /// Makes this opening's locks last until the process exits.
    pub(crate) fn keep_for_good(&self) {
        std::mem::forget(self.0.try_clone());
    }

    pub(crate) fn create() -> Result<(Self, Owner)> {
        let nonce = random_u64()?;
        let file = memfd_create(name(nonce), MemfdFlags::CLOEXEC).map_err(|errno| Error::os("memfd_create", errno))?;
        let owner = Owner { nonce, process: std::process::id(), descriptor: file.as_raw_fd() };
        Ok((Self(file.into()), owner))
    }

    /// `None` if this process cannot see the owner: it has gone, or is in another container.
    pub(crate) fn open(owner: Owner) -> Result<Option<Self>> {
        let path = format!("/proc/{}/fd/{}", owner.process, owner.descriptor);
        if !std::fs::read_link(&path).is_ok_and(|target| target.to_string_lossy().contains(&name(owner.nonce))) {
            return Ok(None);
        }
        File::open(path).map(|file| Some(Self(file))).map_err(|error| Error::os("opening a peer's lease file", error))
    }

    /// For an importer. Returns `false` if the segment has been freed.
    pub(crate) fn hold(&self, segment: u64) -> Result<bool> {
        self.lock(segment, libc::F_RDLCK)
    }

    /// For an importer. If it fails, the lock goes when the file is closed.
    pub(crate) fn let_go(&self, segment: u64) {
        let _ = self.lock(segment, libc::F_UNLCK);
    }

    /// For the owner. Returns `false` if an importer still holds the segment.
    pub(crate) fn revoke(&self, segment: u64) -> bool {
        self.lock(segment, libc::F_WRLCK) == Ok(true)
    }

    fn lock(&self, segment: u64, kind: i32) -> Result<bool> {
        let range = libc::flock { l_type: kind as i16, l_whence: 0, l_start: segment as i64, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and the call only reads `range`.
        if unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) } == 0 {
            return Ok(true);
        }
        match io::Error::last_os_error() {
            error if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            error => Err(Error::os("locking a GPU segment's lease", error)),
        }
    }
}
