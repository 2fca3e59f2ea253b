//! Loading and launching a kernel, for programs that use no other GPU library.

use std::ffi::{CStr, c_void};

use lamellae_core::{Error, Result};

use crate::driver::Raw;
use crate::{Device, Stream};

/// A function that runs on a device. It is dropped as [`Memory`](crate::Memory) is.
#[derive(Debug)]
#[must_use]
pub struct Kernel {
    device: Device,
    module: Raw,
    function: Raw,
}

impl Device {
    /// Loads the kernel called `name` from `image`: PTX text or a cubin for CUDA, a code object for HIP.
    ///
    /// It waits for the device's running work, so load every kernel before anything waits for a peer.
    ///
    /// # Safety
    /// A binary image must be whole, because the driver trusts the lengths inside it.
    pub unsafe fn load_kernel(&self, image: &[u8], name: &CStr) -> Result<Kernel> {
        let image = [image, &[0]].concat();
        // CUDA would wait inside the load, under a lock that every other thread's copies need.
        self.wait_until_idle();
        // SAFETY: text ends with a zero, and the caller vouches for anything else.
        let module = self.create(|driver, out| unsafe { driver.load_module(out, image.as_ptr().cast()) })?;
        let mut kernel = Kernel { device: self.clone(), module, function: 0 };
        // SAFETY: the module is live, and the call writes one handle.
        let function = self.create(|driver, out| unsafe { driver.function(out, module, name.as_ptr()) });
        kernel.function = function.map_err(|cause| Error::Backend {
            backend: self.vendor().name(),
            message: format!(
                "cannot load the kernel {name:?}; check its name, and that it is `extern \"C\"` ({cause})"
            ),
        })?;
        Ok(kernel)
    }
}

impl Kernel {
    /// Queues a run on `stream`, with `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// The kernel must take exactly these arguments, each 8 bytes wide, and touch only memory that stays alive until it
    /// is done.
    pub unsafe fn launch(&self, stream: &Stream, blocks: u32, threads: u32, arguments: &[u64]) -> Result<()> {
        let mut values: Vec<_> = arguments.iter().map(|value| std::ptr::from_ref(value) as *mut c_void).collect();
        let stream = stream.as_raw() as Raw;
        // SAFETY: the caller's promise; the driver copies the values before it returns.
        self.device.call(|driver| unsafe { driver.launch(self.function, blocks, threads, stream, values.as_mut_ptr()) })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        let module = self.module;
        // SAFETY: it was loaded once, and is unloaded once.
        self.device.release_or_defer(move |driver| unsafe { driver.unload_module(module) });
    }
}
