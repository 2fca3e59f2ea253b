//! Device memory, pinned host memory, and memory mapped from another process.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::{Error, Result};

use crate::driver::{Driver, IpcHandle, Raw, Status};
use crate::{Device, DevicePtr};

/// An allocation on a device. Dropping it waits for the device's running work, and then frees it. If a stream waits for
/// a signal, or the work takes over half a second, the drop returns, and it is freed later.
#[derive(Debug)]
#[must_use]
pub struct Memory {
    device: Device,
    address: DevicePtr,
}

/// Host memory that a device copies to and from by itself. It is dropped as [`Memory`] is; but one from
/// [`Device::pin`] waits for the device without a limit, unless it [keeps its owner](Self::keeping).
#[derive(Debug)]
#[must_use]
pub struct Pinned {
    device: Device,
    address: DevicePtr,
    /// The same as `address`, unless the driver only locked the memory.
    host: Raw,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Driver,
    Caller,
    Kept(Arc<dyn Any + Send + Sync>),
}

/// Another process's allocation, mapped here until this is dropped.
#[derive(Debug)]
pub(crate) struct Import {
    device: Device,
    pub(crate) address: DevicePtr,
}

impl Device {
    /// Allocates `len` bytes, whose contents are unspecified.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        // SAFETY: the call writes one pointer.
        let address = self.reserve(
            len,
            |driver, out| unsafe { driver.allocate(out, len.max(1)) },
            || {
                let free =
                    self.memory_info().map_or("too little".into(), |(free, total)| format!("{free} of {total} bytes"));
                format!("GPU {} has {free} free; drop device memory, or put fewer PEs on it", self.ordinal())
            },
        )?;
        Ok(Memory { device: self.clone(), address })
    }

    /// Allocates `len` bytes of pinned host memory, whose contents are unspecified.
    pub fn allocate_pinned(&self, len: usize) -> Result<Pinned> {
        // SAFETY: the call writes one pointer.
        let address =
            self.reserve(len, |driver, out| unsafe { driver.allocate_pinned(out, len.max(1)) }, cannot_pin)?;
        Ok(Pinned { device: self.clone(), address, host: address, owner: Owner::Driver })
    }

    /// Pins host memory that the caller owns.
    ///
    /// # Safety
    /// The `len` bytes at `base` must stay mapped until the result is dropped.
    pub unsafe fn pin(&self, base: NonNull<u8>, len: usize) -> Result<Pinned> {
        let host = base.as_ptr() as Raw;
        // SAFETY: the caller's promise.
        self.reserve(len, |driver, _| unsafe { driver.pin(host, len) }, cannot_pin)?;
        let mut pinned = Pinned { device: self.clone(), address: 0, host, owner: Owner::Caller };
        // SAFETY: the memory has been pinned, and the call writes one pointer.
        pinned.address = self.create(|driver, out| unsafe { driver.pinned_address(out, host) })?;
        Ok(pinned)
    }

    fn reserve(
        &self,
        requested: usize,
        call: impl FnOnce(&dyn Driver, *mut Raw) -> Status,
        shortage: impl FnOnce() -> String,
    ) -> Result<DevicePtr> {
        let mut address = 0;
        match self.with(|driver| call(driver, &raw mut address).ok()) {
            Ok(()) => Ok(address),
            Err(Status { code: Status::OUT_OF_MEMORY, .. }) => {
                Err(Error::OutOfMemory { requested, detail: shortage() })
            }
            Err(status) => Err(self.error(status)),
        }
    }

    /// # Safety
    /// The handle must be another process's, which must keep the memory until the result is dropped.
    pub(crate) unsafe fn import(&self, handle: IpcHandle) -> Result<Import> {
        // SAFETY: the caller's promise.
        let address = self.create(|driver, out| unsafe { driver.import(out, handle) })?;
        Ok(Import { device: self.clone(), address })
    }
}

fn cannot_pin() -> String {
    "the GPU driver cannot pin that much host memory; use smaller staging buffers, or raise `ulimit -l`".into()
}

impl Memory {
    /// Its first byte.
    pub fn device_ptr(&self) -> DevicePtr {
        self.address
    }

    pub(crate) fn export(&self) -> Result<IpcHandle, Status> {
        let mut handle = [0; _];
        // SAFETY: the address is that of a live allocation, and the call writes one handle.
        self.device.with(|driver| unsafe { driver.export(&raw mut handle, self.address) }.ok()).map(|()| handle)
    }
}

impl Pinned {
    /// Holds `owner` until the memory has been unpinned, so that a drop can leave that for later.
    ///
    /// # Safety
    /// The memory must stay mapped while `owner` lives.
    pub unsafe fn keeping(mut self, owner: Arc<dyn Any + Send + Sync>) -> Self {
        if let Owner::Caller = self.owner {
            self.owner = Owner::Kept(owner);
        }
        self
    }

    /// Its first byte, for the device. The CPU may not be able to use this address.
    pub fn device_ptr(&self) -> DevicePtr {
        self.address
    }

    /// Its first byte, for the CPU.
    pub fn as_ptr(&self) -> *mut u8 {
        self.host as *mut u8
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: it was allocated once, and is freed once.
        self.device.release_or_defer(move |driver| unsafe { driver.free(address) });
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let host = self.host;
        // SAFETY: it was pinned once, and is unpinned once, while it is mapped.
        let unpin = move |driver: &dyn Driver| unsafe { driver.unpin(host) };
        match std::mem::replace(&mut self.owner, Owner::Caller) {
            // SAFETY: it was allocated once, and is freed once.
            Owner::Driver => self.device.release_or_defer(move |driver| unsafe { driver.free_pinned(host) }),
            Owner::Caller => self.device.release(unpin),
            Owner::Kept(owner) => self.device.release_or_defer(move |driver| {
                let _owner = owner;
                unpin(driver)
            }),
        }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: it was opened once, and is closed once.
        self.device.release(|driver| unsafe { driver.close(self.address) });
    }
}
