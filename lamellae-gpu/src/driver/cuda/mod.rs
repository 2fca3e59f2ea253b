//! NVIDIA's driver API, through a table of loaded functions.

mod queues;
mod table;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{LazyLock, OnceLock};

use lamellae_core::backend::with_environment;
use libloading::Library;
use queues::Environment;
use table::*;

use super::table::{call, forward, open};
use super::{Driver, IpcHandle, Raw, Status, WORDS_IN_A_WAIT, words};

/// The name with a version comes first, because a toolkit has a stub under the other.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| open(&["libcuda.so.1", "libcuda.so"]));

/// Known once the driver has started.
static HARDWARE_QUEUES: OnceLock<usize> = OnceLock::new();

pub(super) struct Cuda(Table);

impl Cuda {
    pub(super) fn load() -> Result<Self, String> {
        let table = Table::load(LIBRARY.as_ref().ok_or("libcuda.so.1 cannot be loaded")?);
        table.map(Self).map_err(|name| format!("libcuda has no `{name}`, so it is too old or is not the driver"))
    }
}

impl Driver for Cuda {
    fn error_name(&self, code: u32) -> Option<&'static CStr> {
        let mut name = null();
        // SAFETY: on success the driver gives a static string.
        unsafe { call!(self, cuGetErrorName(code, &raw mut name)).ok().ok().map(|()| CStr::from_ptr(name)) }
    }

    fn context(&self, device: c_int) -> Result<Raw, Status> {
        let mut context = null_mut();
        // SAFETY: the driver checks the device, and writes one pointer.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&raw mut context, device)) }.ok().map(|()| context as Raw)
    }

    unsafe fn enter(&self, context: Raw) -> Result<Option<Raw>, Status> {
        let mut current = null_mut();
        // SAFETY: the first call writes one pointer, and the caller vouches for the context.
        unsafe {
            call!(self, cuCtxGetCurrent(&raw mut current)).ok()?;
            if current as Raw == context {
                return Ok(None);
            }
            call!(self, cuCtxSetCurrent(context as _)).ok()?;
        }
        Ok((!current.is_null()).then_some(current as Raw))
    }

    fn flush_register(&self, _bus: &CStr) -> Result<Option<NonNull<u32>>, Status> {
        Ok(None)
    }

    /// A driver that is too old to have the operations does not know the attribute.
    fn has_signals(&self, device: c_int) -> bool {
        let (mut has, attribute) = (0, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS);
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuDeviceGetAttribute(&raw mut has, attribute, device)) }.ok().is_ok() && has != 0
    }

    fn hardware_queues(&self) -> usize {
        *HARDWARE_QUEUES.get().expect("a device is opened after the driver has started")
    }

    /// Unless another library has started the driver, this asks for more hardware queues than the default.
    unsafe fn init(&self, processes: usize) -> Status {
        // SAFETY: the call writes at most one integer.
        let is_first = || unsafe { self.device_count(&mut 0) }.code == Status::NOT_INITIALIZED;
        let start = || {
            // SAFETY: the method has the contract of the function that it calls.
            let status = unsafe { call!(self, cuInit(0)) };
            HARDWARE_QUEUES.get_or_init(|| Environment::now().count());
            status
        };
        with_environment(|| Vec::from_iter(Environment::now().request(processes).filter(|_| is_first())), start)
    }

    unsafe fn wait_for_words(&self, first: Raw, count: usize, least: u64, stream: Raw) -> Status {
        let (operation, flags) = (CU_STREAM_MEM_OP_WAIT_VALUE_64, CU_STREAM_WAIT_VALUE_GEQ);
        let mut waits =
            [CUstreamBatchMemOpParams { operation, address: 0, value64: least, flags, rest: [0; 2] }; WORDS_IN_A_WAIT];
        waits.iter_mut().zip(words(first, count)).for_each(|(wait, word)| wait.address = word);
        // SAFETY: the method has the contract of the function that it calls, which copies the list.
        unsafe { call!(self, cuStreamBatchMemOp_v2(stream as _, count as c_uint, waits[..count].as_mut_ptr(), 0)) }
    }

    fn capture_hides_earlier_events(&self) -> bool {
        false
    }

    forward! {
        device_count(out: *mut c_int) => cuDeviceGetCount(out);
        device(out: *mut c_int, ordinal: c_int) => cuDeviceGet(out, ordinal);
        device_name(out: *mut c_char, len: c_int, device: c_int) => cuDeviceGetName(out, len, device);
        bus_id(out: *mut c_char, len: c_int, device: c_int) => cuDeviceGetPCIBusId(out, len, device);
        memory_info(free: *mut usize, total: *mut usize) => cuMemGetInfo_v2(free, total);
        synchronize_device() => cuCtxSynchronize();
        allocate(out: *mut Raw, len: usize) => cuMemAlloc_v2(out, len);
        free(memory: Raw) => cuMemFree_v2(memory);
        allocate_pinned(out: *mut Raw, len: usize) => cuMemHostAlloc(out.cast(), len, CU_MEMHOSTALLOC_PORTABLE);
        free_pinned(memory: Raw) => cuMemFreeHost(memory as _);
        pin(memory: Raw, len: usize) =>
            cuMemHostRegister_v2(memory as _, len, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
        pinned_address(out: *mut Raw, memory: Raw) => cuMemHostGetDevicePointer_v2(out, memory as _, 0);
        unpin(memory: Raw) => cuMemHostUnregister(memory as _);
        export(out: *mut IpcHandle, memory: Raw) => cuIpcGetMemHandle(out.cast(), memory);
        import(out: *mut Raw, handle: IpcHandle) =>
            cuIpcOpenMemHandle_v2(out, CUipcMemHandle(handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        close(memory: Raw) => cuIpcCloseMemHandle(memory);
        exchange_capture_mode(mode: *mut c_uint) => cuThreadExchangeStreamCaptureMode(mode);
        priorities(least: *mut c_int, greatest: *mut c_int) => cuCtxGetStreamPriorityRange(least, greatest);
        create_stream(out: *mut Raw, priority: c_int) =>
            cuStreamCreateWithPriority(out.cast(), CU_STREAM_NON_BLOCKING, priority);
        query_stream(stream: Raw) => cuStreamQuery(stream as _);
        capture_status(out: *mut c_uint, stream: Raw) => cuStreamIsCapturing(stream as _, out);
        destroy_stream(stream: Raw) => cuStreamDestroy_v2(stream as _);
        synchronize(stream: Raw) => cuStreamSynchronize(stream as _);
        copy(target: Raw, source: Raw, len: usize, stream: Raw) => cuMemcpyAsync(target, source, len, stream as _);
        zero(target: Raw, len: usize, stream: Raw) => cuMemsetD8Async(target, 0, len, stream as _);
        write_word(word: Raw, value: u64, stream: Raw) =>
            cuStreamWriteValue64_v2(stream as _, word, value, CU_STREAM_WRITE_VALUE_DEFAULT);
        create_event(out: *mut Raw) => cuEventCreate(out.cast(), CU_EVENT_DISABLE_TIMING);
        destroy_event(event: Raw) => cuEventDestroy_v2(event as _);
        record(event: Raw, stream: Raw) => cuEventRecord(event as _, stream as _);
        query(event: Raw) => cuEventQuery(event as _);
        load_module(out: *mut Raw, image: *const c_void) => cuModuleLoadData(out.cast(), image);
        unload_module(module: Raw) => cuModuleUnload(module as _);
        function(out: *mut Raw, module: Raw, name: *const c_char) => cuModuleGetFunction(out.cast(), module as _, name);
        launch(function: Raw, blocks: u32, threads: u32, stream: Raw, values: *mut *mut c_void) =>
            cuLaunchKernel(function as _, blocks, 1, 1, threads, 1, 1, 0, stream as _, values, null_mut());
    }
}
