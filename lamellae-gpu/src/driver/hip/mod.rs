//! AMD's HIP runtime, through a table of loaded functions.

mod table;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libloading::Library;
use table::*;

use super::table::{call, forward, open};
use super::{Driver, IpcHandle, Raw, Status};

static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| open(&["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"]));

/// The functions, and whether an allocation has had to be coarse-grained.
pub(super) struct Hip(Table, AtomicBool);

impl Hip {
    pub(super) fn load() -> Result<Self, String> {
        let table = Table::load(LIBRARY.as_ref().ok_or("libamdhip64.so cannot be loaded")?);
        table
            .map(|table| Self(table, false.into()))
            .map_err(|name| format!("libamdhip64 has no `{name}`, so it is too old or is not the driver"))
    }
}

impl Driver for Hip {
    fn error_name(&self, code: u32) -> Option<&'static CStr> {
        // SAFETY: the runtime takes any code, and gives a static string.
        unsafe { (self.0.hipGetErrorName)(code).as_ref().map(|name| CStr::from_ptr(name)) }
    }

    /// HIP has a current device in place of a current context.
    fn context(&self, device: c_int) -> Result<Raw, Status> {
        Ok(device as Raw)
    }

    unsafe fn enter(&self, context: Raw) -> Result<Option<Raw>, Status> {
        let mut current = 0;
        // SAFETY: the first call writes one integer, and the second checks its argument.
        unsafe {
            call!(self, hipGetDevice(&raw mut current)).ok()?;
            if current as Raw == context {
                return Ok(None);
            }
            call!(self, hipSetDevice(context as c_int)).ok().map(|()| Some(current as Raw))
        }
    }

    fn flush_register(&self, bus: &CStr) -> Result<Option<NonNull<u32>>, Status> {
        let (mut device, mut register) = (0, null_mut::<u32>());
        // SAFETY: for this attribute the runtime writes a whole pointer through its `int *`, so it is given room for one.
        unsafe {
            call!(self, hipDeviceGetByPCIBusId(&raw mut device, bus.as_ptr())).ok()?;
            let out = (&raw mut register).cast();
            call!(self, hipDeviceGetAttribute(out, hipDeviceAttributeHdpMemFlushCntl, device)).ok()?;
        }
        Ok(NonNull::new(register))
    }

    /// The one flag that is allowed, `hipIpcMemLazyEnablePeerAccess`, is 0 in the headers of HIP 5.2 and 1 in later ones.
    unsafe fn import(&self, out: *mut Raw, handle: IpcHandle) -> Status {
        // SAFETY: the method has the contract of the function that it calls.
        let open = |flag| unsafe { call!(self, hipIpcOpenMemHandle(out.cast(), hipIpcMemHandle_t(handle), flag)) };
        Some(open(1)).filter(|status| status.code != hipErrorInvalidValue).unwrap_or_else(|| open(0))
    }

    /// With no device, the runtime fails to start and says that the device is invalid.
    unsafe fn init(&self, _processes: usize) -> Status {
        // SAFETY: the method has the contract of the function that it calls.
        let status = unsafe { call!(self, hipInit(0)) };
        if status.code == hipErrorInvalidDevice { Status { code: Status::NO_DEVICE, ..status } } else { status }
    }

    /// Coarse-grained memory is current only between kernels. It is the fallback for a device that has no other kind.
    unsafe fn allocate(&self, out: *mut Raw, len: usize) -> Status {
        // SAFETY: the method has the contract of the function that it calls.
        let allocate = |kind| unsafe { call!(self, hipExtMallocWithFlags(out.cast(), len, kind)) };
        Some(allocate(hipDeviceMallocFinegrained)).filter(|it| it.code != Status::OUT_OF_MEMORY).unwrap_or_else(|| {
            let status = allocate(hipDeviceMallocDefault);
            self.1.fetch_or(status.code == Status::SUCCESS, Relaxed);
            status
        })
    }

    /// The runtime's wait is a kernel that spins, so it needs fine-grained memory.
    fn has_signals(&self, _device: c_int) -> bool {
        !self.1.load(Relaxed)
    }

    /// Each priority has queues of its own.
    fn hardware_queues(&self) -> usize {
        usize::MAX
    }

    unsafe fn wait_for_words(&self, first: Raw, count: usize, least: u64, stream: Raw) -> Status {
        // SAFETY: the method has the contract of the function that it calls.
        let wait = |word| unsafe {
            call!(self, hipStreamWaitValue64(stream as _, word as _, least, hipStreamWaitValueGte, u64::MAX))
        };
        let failure = super::words(first, count).map(wait).find(|status| status.ok().is_err());
        failure.unwrap_or(Status { call: "hipStreamWaitValue64", code: Status::SUCCESS })
    }

    fn capture_hides_earlier_events(&self) -> bool {
        true
    }

    forward! {
        device_count(out: *mut c_int) => hipGetDeviceCount(out);
        device(out: *mut c_int, ordinal: c_int) => hipDeviceGet(out, ordinal);
        device_name(out: *mut c_char, len: c_int, device: c_int) => hipDeviceGetName(out, len, device);
        bus_id(out: *mut c_char, len: c_int, device: c_int) => hipDeviceGetPCIBusId(out, len, device);
        memory_info(free: *mut usize, total: *mut usize) => hipMemGetInfo(free, total);
        synchronize_device() => hipDeviceSynchronize();
        free(memory: Raw) => hipFree(memory as _);
        allocate_pinned(out: *mut Raw, len: usize) => hipHostMalloc(out.cast(), len, hipHostMallocPortable);
        free_pinned(memory: Raw) => hipHostFree(memory as _);
        pin(memory: Raw, len: usize) =>
            hipHostRegister(memory as _, len, hipHostRegisterPortable | hipHostRegisterMapped);
        pinned_address(out: *mut Raw, memory: Raw) => hipHostGetDevicePointer(out.cast(), memory as _, 0);
        unpin(memory: Raw) => hipHostUnregister(memory as _);
        export(out: *mut IpcHandle, memory: Raw) => hipIpcGetMemHandle(out.cast(), memory as _);
        close(memory: Raw) => hipIpcCloseMemHandle(memory as _);
        exchange_capture_mode(mode: *mut c_uint) => hipThreadExchangeStreamCaptureMode(mode);
        priorities(least: *mut c_int, greatest: *mut c_int) => hipDeviceGetStreamPriorityRange(least, greatest);
        create_stream(out: *mut Raw, priority: c_int) =>
            hipStreamCreateWithPriority(out.cast(), hipStreamNonBlocking, priority);
        query_stream(stream: Raw) => hipStreamQuery(stream as _);
        capture_status(out: *mut c_uint, stream: Raw) => hipStreamIsCapturing(stream as _, out);
        destroy_stream(stream: Raw) => hipStreamDestroy(stream as _);
        synchronize(stream: Raw) => hipStreamSynchronize(stream as _);
        copy(target: Raw, source: Raw, len: usize, stream: Raw) =>
            hipMemcpyAsync(target as _, source as _, len, hipMemcpyDefault, stream as _);
        zero(target: Raw, len: usize, stream: Raw) => hipMemsetD8Async(target as _, 0, len, stream as _);
        write_word(word: Raw, value: u64, stream: Raw) => hipStreamWriteValue64(stream as _, word as _, value, 0);
        create_event(out: *mut Raw) => hipEventCreateWithFlags(out.cast(), hipEventDisableTiming);
        destroy_event(event: Raw) => hipEventDestroy(event as _);
        record(event: Raw, stream: Raw) => hipEventRecord(event as _, stream as _);
        query(event: Raw) => hipEventQuery(event as _);
        load_module(out: *mut Raw, image: *const c_void) => hipModuleLoadData(out.cast(), image);
        unload_module(module: Raw) => hipModuleUnload(module as _);
        function(out: *mut Raw, module: Raw, name: *const c_char) =>
            hipModuleGetFunction(out.cast(), module as _, name);
        launch(function: Raw, blocks: u32, threads: u32, stream: Raw, values: *mut *mut c_void) =>
            hipModuleLaunchKernel(function as _, blocks, 1, 1, threads, 1, 1, 0, stream as _, values, null_mut());
    }
}
