//! The functions, types and constants of `libcuda`, under the names that `cuda.h` gives them.

#![expect(non_snake_case)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use crate::driver::table::table;
use crate::driver::{IpcHandle, Status};

type CUresult = c_uint;
#[expect(non_camel_case_types)]
type CUdevice_attribute = c_uint;
type CUstreamCaptureMode = c_uint;
type CUstreamCaptureStatus = c_uint;
type CUdeviceptr = u64;
type CUcontext = *mut c_void;
type CUstream = *mut c_void;
type CUevent = *mut c_void;
type CUmodule = *mut c_void;
type CUfunction = *mut c_void;

#[repr(C)]
pub(super) struct CUipcMemHandle(pub(super) IpcHandle);

/// The `waitValue` member of the header's union, at the size of the whole.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct CUstreamBatchMemOpParams {
    pub(super) operation: c_uint,
    pub(super) address: CUdeviceptr,
    pub(super) value64: u64,
    pub(super) flags: c_uint,
    pub(super) rest: [u64; 2],
}

table! {
    const CU_STREAM_NON_BLOCKING = 1;
    const CU_EVENT_DISABLE_TIMING = 2;
    const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1;
    const CU_MEMHOSTALLOC_PORTABLE = 1;
    const CU_MEMHOSTREGISTER_PORTABLE = 1;
    const CU_MEMHOSTREGISTER_DEVICEMAP = 2;
    const CU_STREAM_MEM_OP_WAIT_VALUE_64 = 4;
    const CU_STREAM_WAIT_VALUE_GEQ = 0;
    const CU_STREAM_WRITE_VALUE_DEFAULT = 0;
    const CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS = 122;

    fn cuGetErrorName(CUresult, *mut *const c_char);
    fn cuInit(c_uint);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut c_int, c_int);
    fn cuDeviceGetName(*mut c_char, c_int, c_int);
    fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, c_int);
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, c_int);
    fn cuCtxGetCurrent(*mut CUcontext);
    fn cuCtxSetCurrent(CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    fn cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
    fn cuMemFree_v2(CUdeviceptr);
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    fn cuMemFreeHost(*mut c_void);
    fn cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    fn cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    fn cuMemHostUnregister(*mut c_void);
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    fn cuIpcCloseMemHandle(CUdeviceptr);
    fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamQuery(CUstream);
    fn cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    fn cuStreamSynchronize(CUstream);
    fn cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventQuery(CUevent);
    fn cuModuleLoadData(*mut CUmodule, *const c_void);
    fn cuModuleUnload(CUmodule);
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    fn cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );

    optional fn cuStreamWriteValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    optional fn cuStreamBatchMemOp_v2(CUstream, c_uint, *mut CUstreamBatchMemOpParams, c_uint);
}

#[test]
#[ignore = "not run: it needs cuda.h on the C include path"]
fn the_table_matches_the_header() {
    macro_rules! offset {
        ($field:ident) => {
            (
                concat!("__builtin_offsetof(CUstreamBatchMemOpParams, waitValue.", stringify!($field), ")"),
                std::mem::offset_of!(CUstreamBatchMemOpParams, $field) as u32,
            )
        };
    }
    let others = [
        ("CUDA_SUCCESS", Status::SUCCESS),
        ("CUDA_ERROR_OUT_OF_MEMORY", Status::OUT_OF_MEMORY),
        ("CUDA_ERROR_NOT_INITIALIZED", Status::NOT_INITIALIZED),
        ("CUDA_ERROR_NO_DEVICE", Status::NO_DEVICE),
        ("CUDA_ERROR_NOT_READY", Status::NOT_READY),
        ("CUDA_ERROR_NOT_SUPPORTED", Status::NOT_SUPPORTED),
        ("CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", Status::CAPTURE_IMPLICIT),
        ("CUDA_ERROR_CAPTURED_EVENT", Status::CAPTURED_EVENT),
        ("CU_STREAM_CAPTURE_MODE_RELAXED", crate::driver::CAPTURE_RELAXED),
        ("CU_STREAM_CAPTURE_STATUS_NONE", 0),
        ("sizeof(CUipcMemHandle)", size_of::<CUipcMemHandle>() as u32),
        ("sizeof(CUstreamBatchMemOpParams)", size_of::<CUstreamBatchMemOpParams>() as u32),
        offset!(operation),
        offset!(address),
        offset!(value64),
        offset!(flags),
        ("sizeof(CUresult) + sizeof(CUdevice_attribute)", 8),
        ("sizeof(CUstreamCaptureMode) + sizeof(CUstreamCaptureStatus)", 8),
        ("sizeof(CUdeviceptr) + sizeof(CUcontext) + sizeof(CUstream)", 24),
        ("sizeof(CUevent) + sizeof(CUmodule) + sizeof(CUfunction)", 24),
    ];
    crate::driver::table::check::against("#include <cuda.h>", "CUresult", FUNCTIONS, &[CONSTANTS, &others].concat());
}
