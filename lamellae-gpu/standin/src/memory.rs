//! Device memory, pinned memory and IPC.
//!
//! An allocation is a file that is mapped twice: once inaccessibly, which gives its device address, and once for the
//! stand-in's own copies. An importer opens the same file, and holds a shared lock on it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::{INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Outcome, require, violation};

pub(crate) const CAPACITY: u64 = 1 << 30;

/// The process, its descriptor and the file's inode.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Handle([u64; 8]);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Own,
    Imported,
    Pinned,
    Registered,
}

struct Space {
    kind: Kind,
    len: u64,
    /// Where the bytes really are.
    backing: u64,
    file: Option<File>,
    /// Whether it is HIP's ordinary memory, which is current only between kernels.
    coarse: bool,
}

#[derive(Default)]
pub(crate) struct Spaces(BTreeMap<u64, Space>);

fn map(file: &File, len: u64, protection: i32) -> u64 {
    // SAFETY: a new mapping, at an address that the kernel picks.
    let address =
        unsafe { libc::mmap(std::ptr::null_mut(), len as usize, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    assert_ne!(address, libc::MAP_FAILED);
    address as u64
}

impl Spaces {
    pub(crate) fn used(&self, kind: Kind) -> u64 {
        self.0.values().filter(|space| space.kind == kind).map(|space| space.len).sum()
    }

    pub(crate) fn allocate(&mut self, kind: Kind, len: u64) -> Outcome<u64> {
        require(len > 0, INVALID_VALUE)?;
        require(len <= CAPACITY - self.used(kind), OUT_OF_MEMORY)?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"standin".as_ptr(), libc::MFD_CLOEXEC) };
        require(descriptor >= 0, OUT_OF_MEMORY)?;
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all_at(&[0xcd; 16 << 10], 0).and_then(|()| file.set_len(len)).map_err(|_| OUT_OF_MEMORY)?;
        Ok(self.add(kind, file, len))
    }

    fn add(&mut self, kind: Kind, file: File, len: u64) -> u64 {
        let backing = map(&file, len, libc::PROT_READ | libc::PROT_WRITE);
        let address = if kind == Kind::Pinned { backing } else { map(&file, len, libc::PROT_NONE) };
        self.0.insert(address, Space { kind, len, backing, file: Some(file), coarse: false });
        address
    }

    pub(crate) fn allocate_coarse(&mut self, len: u64) -> Outcome<u64> {
        let address = self.allocate(Kind::Own, len)?;
        self.0.entry(address).and_modify(|space| space.coarse = true);
        Ok(address)
    }

    pub(crate) fn is_coarse(&self, address: u64) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(_, space)| space.coarse)
    }

    /// Gives host memory a device address of its own, which faults on the host.
    pub(crate) fn register(&mut self, host: u64, len: u64) -> Outcome {
        let is_apart = |space: &Space| space.backing + space.len <= host || host + len <= space.backing;
        require(len > 0 && self.0.values().all(is_apart), INVALID_VALUE)?;
        let file = File::open("/dev/zero").map_err(|_| OUT_OF_MEMORY)?;
        let space = Space { kind: Kind::Registered, len, backing: host, file: None, coarse: false };
        self.0.insert(map(&file, len, libc::PROT_NONE), space);
        Ok(())
    }

    /// The device's address for the start of pinned or registered memory.
    pub(crate) fn on_device(&self, host: u64) -> Outcome<u64> {
        self.0.iter().find(|(_, space)| space.backing == host).map(|(&address, _)| address).ok_or(INVALID_VALUE)
    }

    pub(crate) fn release(&mut self, kind: Kind, address: u64) -> Outcome {
        require(self.0.get(&address).is_some_and(|space| space.kind == kind), INVALID_VALUE)?;
        let Some(Space { file, len, backing, .. }) = self.0.remove(&address) else { return Ok(()) };
        if kind == Kind::Own && file.as_ref().is_some_and(|file| file.try_lock().is_err()) {
            violation("memory was freed while another process had it open");
        }
        for mapping in [address].into_iter().chain((address != backing && file.is_some()).then_some(backing)) {
            // SAFETY: `add` or `register` made the mapping, and nothing else refers to it.
            unsafe { libc::munmap(mapping as _, len as usize) };
        }
        Ok(())
    }

    pub(crate) fn export(&self, address: u64) -> Outcome<Handle> {
        let own = self.0.get(&address).filter(|space| space.kind == Kind::Own);
        let file = own.and_then(|space| space.file.as_ref()).ok_or(INVALID_VALUE)?;
        let inode = file.metadata().map_err(|_| INVALID_VALUE)?.ino();
        Ok(Handle([std::process::id().into(), file.as_raw_fd() as u64, inode, 0, 0, 0, 0, 0]))
    }

    pub(crate) fn import(&mut self, Handle([process, descriptor, inode, ..]): Handle) -> Outcome<u64> {
        require(process != u64::from(std::process::id()), INVALID_CONTEXT)?;
        let path = format!("/proc/{process}/fd/{descriptor}");
        let facts = std::fs::metadata(&path).ok().filter(|facts| facts.ino() == inode).ok_or(INVALID_HANDLE)?;
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)?;
        file.try_lock_shared().map_err(|_| INVALID_HANDLE)?;
        Ok(self.add(Kind::Imported, file, facts.len()))
    }

    /// Where `len` bytes at `address` really are, if they lie inside one allocation.
    pub(crate) fn find(&self, address: u64, len: u64) -> Outcome<*mut u8> {
        let inside = self.0.range(..=address).next_back().filter(|(start, space)| address < *start + space.len);
        let Some((start, space)) = inside else {
            violation("an address is in neither device memory nor pinned memory; perhaps it has been freed")
        };
        require(address + len <= start + space.len, INVALID_VALUE)?;
        Ok((space.backing + (address - start)) as *mut u8)
    }
}
