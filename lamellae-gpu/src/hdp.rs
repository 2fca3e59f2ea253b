//! The policy for the host data path (HDP) of AMD devices.
//!
//! Writes that reach such a device over PCIe, from the CPU or from another device, can stay in the HDP's cache, where its
//! kernels do not see them. A store to a register flushes it. A device for which the driver names no register is
//! coherent, and a flush then costs one load.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use parking_lot::Mutex;

use crate::driver::{Driver, Status};

#[derive(PartialEq)]
struct Register(NonNull<u32>);

// SAFETY: the driver maps the register for the whole process, and for as long as that lives.
unsafe impl Send for Register {}

pub(crate) struct HostDataPath {
    enabled: bool,
    needed: AtomicBool,
    /// This device's, and those of the peers whose memory it maps.
    registers: Mutex<Vec<Register>>,
}

impl HostDataPath {
    pub(crate) fn new(enabled: bool) -> Self {
        Self { enabled, needed: AtomicBool::new(false), registers: Mutex::default() }
    }

    pub(crate) fn include(&self, driver: &dyn Driver, bus: &CStr) -> Result<(), Status> {
        if self.enabled
            && let Some(register) = driver.flush_register(bus)?.map(Register)
        {
            let mut registers = self.registers.lock();
            if !registers.contains(&register) {
                registers.push(register);
            }
            self.needed.store(true, Release);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_needed(&self) -> bool {
        self.needed.load(Acquire)
    }

    #[inline]
    pub(crate) fn flush(&self) {
        if !self.is_needed() {
            return;
        }
        fence(SeqCst);
        for Register(register) in &*self.registers.lock() {
            // SAFETY: a mapped register. A PCIe read cannot pass a write, so the flush has arrived when the read returns.
            unsafe {
                register.write_volatile(1);
                register.read_volatile();
            }
        }
    }
}
