//! The functions, types and constants of `libamdhip64`, under the names that its headers give them.

#![expect(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use crate::driver::table::table;
use crate::driver::{IpcHandle, Status};

type hipError_t = c_uint;
type hipMemcpyKind = c_uint;
type hipDeviceAttribute_t = c_uint;
type hipStreamCaptureMode = c_uint;
type hipStreamCaptureStatus = c_uint;
type hipStream_t = *mut c_void;
type hipEvent_t = *mut c_void;
type hipModule_t = *mut c_void;
type hipFunction_t = *mut c_void;

#[repr(C)]
pub(super) struct hipIpcMemHandle_t(pub(super) IpcHandle);

table! {
    const hipErrorInvalidValue = Status::INVALID_VALUE;
    const hipErrorInvalidDevice = 101;
    const hipDeviceMallocDefault = 0;
    const hipDeviceMallocFinegrained = 1;
    const hipStreamWaitValueGte = 0;
    const hipStreamNonBlocking = 1;
    const hipEventDisableTiming = 2;
    const hipHostMallocPortable = 1;
    const hipHostRegisterPortable = 1;
    const hipHostRegisterMapped = 2;
    const hipMemcpyDefault = 4;
    const hipDeviceAttributeHdpMemFlushCntl = 10_005;

    fn hipGetErrorName(hipError_t) -> *const c_char;
    fn hipInit(c_uint);
    fn hipGetDeviceCount(*mut c_int);
    fn hipDeviceGet(*mut c_int, c_int);
    fn hipDeviceGetName(*mut c_char, c_int, c_int);
    fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    fn hipDeviceGetByPCIBusId(*mut c_int, *const c_char);
    fn hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
    fn hipGetDevice(*mut c_int);
    fn hipSetDevice(c_int);
    fn hipMemGetInfo(*mut usize, *mut usize);
    fn hipDeviceSynchronize();
    fn hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int);
    fn hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint);
    fn hipFree(*mut c_void);
    fn hipHostMalloc(*mut *mut c_void, usize, c_uint);
    fn hipHostFree(*mut c_void);
    fn hipHostRegister(*mut c_void, usize, c_uint);
    fn hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint);
    fn hipHostUnregister(*mut c_void);
    fn hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void);
    fn hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint);
    fn hipIpcCloseMemHandle(*mut c_void);
    fn hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int);
    fn hipStreamQuery(hipStream_t);
    fn hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus);
    fn hipStreamWriteValue64(hipStream_t, *mut c_void, u64, c_uint);
    fn hipStreamWaitValue64(hipStream_t, *mut c_void, u64, c_uint, u64);
    fn hipStreamDestroy(hipStream_t);
    fn hipStreamSynchronize(hipStream_t);
    fn hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);
    fn hipMemsetD8Async(*mut c_void, c_uchar, usize, hipStream_t);
    fn hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
    fn hipEventDestroy(hipEvent_t);
    fn hipEventRecord(hipEvent_t, hipStream_t);
    fn hipEventQuery(hipEvent_t);
    fn hipModuleLoadData(*mut hipModule_t, *const c_void);
    fn hipModuleUnload(hipModule_t);
    fn hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    fn hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    );

    optional fn hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode);
}

#[test]
#[ignore = "not run: it needs the HIP headers (libamdhip64-dev) on the C include path"]
fn the_table_matches_the_headers() {
    let others = [
        ("hipSuccess", Status::SUCCESS),
        ("hipErrorOutOfMemory", Status::OUT_OF_MEMORY),
        ("hipErrorNoDevice", Status::NO_DEVICE),
        ("hipErrorNotReady", Status::NOT_READY),
        ("hipErrorNotSupported", Status::NOT_SUPPORTED),
        ("hipErrorStreamCaptureImplicit", Status::CAPTURE_IMPLICIT),
        ("hipErrorCapturedEvent", Status::CAPTURED_EVENT),
        ("hipStreamCaptureModeRelaxed", crate::driver::CAPTURE_RELAXED),
        ("hipStreamCaptureStatusNone", 0),
        ("(hipIpcMemLazyEnablePeerAccess | 1)", 1),
        ("sizeof(hipIpcMemHandle_t)", size_of::<hipIpcMemHandle_t>() as u32),
        ("sizeof(hipError_t) + sizeof(hipMemcpyKind) + sizeof(hipDeviceAttribute_t)", 12),
        ("sizeof(hipStreamCaptureMode) + sizeof(hipStreamCaptureStatus)", 8),
        ("sizeof(hipStream_t) + sizeof(hipEvent_t) + sizeof(hipModule_t) + sizeof(hipFunction_t)", 32),
    ];
    let prelude = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>";
    crate::driver::table::check::against(prelude, "hipError_t", FUNCTIONS, &[CONSTANTS, &others].concat());
}
