//! The C functions of both drivers, and those through which a test looks inside.

#![allow(clippy::too_many_arguments, reason = "the drivers fix the signatures")]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::memory::{CAPACITY, Handle, Kind};
use crate::work::{KERNELS, Work};
use crate::*;

thread_local! {
    /// The device of the current CUDA context, whose handle is that number plus one.
    static CONTEXT: Cell<Option<i32>> = const { Cell::new(None) };
    static HIP_DEVICE: Cell<i32> = const { Cell::new(0) };
}

static FLUSH_REGISTERS: [AtomicU32; 8] = [const { AtomicU32::new(0) }; 8];

fn device_count() -> i32 {
    std::env::var("STANDIN_DEVICES").map_or(2, |count| count.parse().expect("a number of devices"))
}

fn has_signals() -> bool {
    std::env::var_os("STANDIN_NO_SIGNALS").is_none()
}

fn known(device: i32) -> Outcome<i32> {
    require((0..device_count()).contains(&device), INVALID_DEVICE).map(|()| device)
}

fn bus(device: i32) -> String {
    let domain = if std::env::var_os("STANDIN_HIDDEN").is_some() { std::process::id() } else { 0 };
    format!("{domain:04x}:{:02x}:00.0", 0x40 + device)
}

/// Counts a call, and runs it unless it is to fail. `body` gets the thread's device.
fn enter(name: &str, operation: &'static str, body: impl Fn(&mut Machine, Outcome<i32>) -> Outcome) -> u32 {
    let (mut machine, is_cuda) = (machine(), name.starts_with("cu"));
    *machine.calls.entry(operation).or_default() += 1;
    if is_cuda && !machine.initialized && operation != "init" {
        return NOT_INITIALIZED;
    }
    if machine.fault.take_if(|fault| fault == operation).is_some() {
        return LAUNCH_FAILED;
    }
    if matches!(operation, "allocate" | "free" | "pin" | "query" | "synchronize")
        && let Err(code) = machine.captures.forbid_unsafe_call()
    {
        return code;
    }
    let device = if is_cuda { CONTEXT.get().ok_or(INVALID_CONTEXT) } else { Ok(HIP_DEVICE.get()) };
    let pause = || std::thread::sleep(std::time::Duration::from_millis(1));
    loop {
        match body(&mut machine, device) {
            Err(BLOCKED) if is_cuda && operation == "module" => pause(),
            Err(BLOCKED) => {
                drop(machine);
                pause();
                machine = crate::machine();
            }
            outcome => return outcome.err().unwrap_or(0),
        }
    }
}

/// Exports each body under one or two names. `operation` is what a test calls it.
macro_rules! export {
    (|$m:ident, $device:ident| $($operation:ident: $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(export!(@each $m $device $operation ($($parameters)*) $body $($name)+);)*
    };
    (@each $m:ident $device:ident $operation:ident $parameters:tt $body:block $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables, unused_unsafe)]
        unsafe extern "C" fn $name $parameters -> u32 {
            // SAFETY: the caller's pointers are as valid as the real function needs them to be.
            enter(stringify!($name), stringify!($operation), |$m, $device| unsafe { $body; Ok(()) })
        }
    )+};
}

unsafe fn write_text(out: *mut c_char, room: i32, text: &str) -> Outcome {
    require(text.len() < room as usize, INVALID_VALUE)?;
    // SAFETY: the caller gave that much room.
    unsafe { out.copy_from(format!("{text}\0").as_ptr().cast(), text.len() + 1) };
    Ok(())
}

unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller gave a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

fn copy(m: &mut Machine, device: i32, target: u64, source: u64, len: u64, stream: u64) -> Outcome {
    m.memory.find(target, len).and(m.memory.find(source, len))?;
    push(m, device, stream, Work::Copy { target, source, len })
}

/// Work on a capturing stream would go into a graph. Nothing that is tested means to do that, so it spoils the capture.
fn push(m: &mut Machine, device: i32, stream: u64, work: Work) -> Outcome {
    m.captures.forbid_on(stream, CAPTURE_UNSUPPORTED)?;
    m.queues.push(&m.memory, device, stream, work)
}

fn check_word(m: &Machine, word: u64, flags: u32) -> Outcome {
    require(word.is_multiple_of(8) && flags == 0, INVALID_VALUE).and(m.memory.find(word, 8).map(drop))
}

export! {
    |m, device|
    init: hipInit (flags: u32) {
        require(flags == 0, INVALID_VALUE).and(require(device_count() > 0, INVALID_DEVICE))?
    }
    init: cuInit (flags: u32) {
        require(flags == 0, INVALID_VALUE).and(require(device_count() > 0, NO_DEVICE))?;
        if !std::mem::replace(&mut m.initialized, true) {
            let asked = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").map(|count| count.parse().expect("a number"));
            m.queues.connections = asked.unwrap_or(4);
        }
    }
    count: cuDeviceGetCount | hipGetDeviceCount (out: *mut i32) { *out = device_count() }
    device: cuDeviceGet | hipDeviceGet (out: *mut i32, ordinal: i32) { *out = known(ordinal)? }
    name: cuDeviceGetName | hipDeviceGetName (out: *mut c_char, room: i32, of: i32) {
        known(of).and(write_text(out, room, "stand-in"))?
    }
    bus: cuDeviceGetPCIBusId | hipDeviceGetPCIBusId (out: *mut c_char, room: i32, of: i32) {
        write_text(out, room, &bus(known(of)?))?
    }
    bus: hipDeviceGetByPCIBusId (out: *mut i32, id: *const c_char) {
        *out = (0..device_count()).find(|&device| bus(device) == text(id)).ok_or(INVALID_VALUE)?
    }
    attribute: hipDeviceGetAttribute (out: *mut *mut u32, attribute: u32, of: i32) {
        require(attribute == 10_005 && out.is_aligned(), INVALID_VALUE)?;
        let register = FLUSH_REGISTERS[known(of)? as usize].as_ptr();
        *out = if std::env::var_os("STANDIN_COHERENT").is_some() { std::ptr::null_mut() } else { register };
    }
    attribute: cuDeviceGetAttribute (out: *mut i32, attribute: u32, of: i32) {
        *out = known(of).map(|_| i32::from(attribute == 122 && has_signals()))?
    }
    context: cuDevicePrimaryCtxRetain (out: *mut u64, of: i32) { *out = known(of)? as u64 + 1 }
    context: cuCtxGetCurrent (out: *mut u64) { *out = device.map_or(0, |device| device as u64 + 1) }
    context: cuCtxSetCurrent (context: u64) { CONTEXT.set(context.checked_sub(1).map(|device| device as i32)) }
    context: hipGetDevice (out: *mut i32) { *out = device? }
    context: hipSetDevice (to: i32) { HIP_DEVICE.set(known(to)?) }

    info: cuMemGetInfo_v2 | hipMemGetInfo (free: *mut u64, total: *mut u64) {
        (*free, *total) = device.map(|_| (CAPACITY - m.memory.used(Kind::Own), CAPACITY))?
    }
    allocate: cuMemAlloc_v2 (out: *mut u64, len: u64) { device?; *out = m.memory.allocate(Kind::Own, len)? }
    allocate: hipExtMallocWithFlags (out: *mut u64, len: u64, flags: u32) {
        require(flags <= 1, INVALID_VALUE)?;
        require(flags == 0 || has_signals(), OUT_OF_MEMORY)?;
        *out = if flags == 1 { m.memory.allocate(Kind::Own, len) } else { m.memory.allocate_coarse(len) }?;
    }
    free: cuMemFree_v2 | hipFree (address: u64) { device?; m.memory.release(Kind::Own, address)? }
    pin: cuMemHostAlloc | hipHostMalloc (out: *mut u64, len: u64, flags: u32) {
        device.and(require(flags == 1, INVALID_VALUE))?;
        *out = m.memory.allocate(Kind::Pinned, len)?;
    }
    unpin: cuMemFreeHost | hipHostFree (address: u64) { device?; m.memory.release(Kind::Pinned, address)? }
    pin: cuMemHostRegister_v2 | hipHostRegister (address: u64, len: u64, flags: u32) {
        device.and(require(flags == 3, INVALID_VALUE))?;
        m.memory.register(address, len)?;
    }
    address: cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer (out: *mut u64, host: u64, flags: u32) {
        *out = device.and(require(flags == 0, INVALID_VALUE)).and(m.memory.on_device(host))?
    }
    unpin: cuMemHostUnregister | hipHostUnregister (address: u64) {
        device?;
        m.memory.release(Kind::Registered, m.memory.on_device(address)?)?;
    }
    export: cuIpcGetMemHandle | hipIpcGetMemHandle (out: *mut Handle, address: u64) {
        out.write_unaligned(device.and(m.memory.export(address))?)
    }
    open: cuIpcOpenMemHandle_v2 (out: *mut u64, handle: Handle, flags: u32) {
        device.and(require(flags == 1, INVALID_VALUE))?;
        *out = m.memory.import(handle)?;
    }
    // The flag's value is that of HIP 5.2.
    open: hipIpcOpenMemHandle (out: *mut u64, handle: Handle, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        *out = m.memory.import(handle)?;
    }
    close: cuIpcCloseMemHandle | hipIpcCloseMemHandle (address: u64) {
        device?;
        m.memory.release(Kind::Imported, address)?;
    }

    stream: cuCtxGetStreamPriorityRange | hipDeviceGetStreamPriorityRange (least: *mut i32, greatest: *mut i32) {
        (*least, *greatest) = device.map(|_| (0, -1))?
    }
    create_stream: cuStreamCreateWithPriority (out: *mut u64, flags: u32, priority: i32) {
        require(flags == 1, INVALID_VALUE)?;
        *out = m.queues.create_stream(device?, None);
    }
    create_stream: hipStreamCreateWithPriority (out: *mut u64, flags: u32, priority: i32) {
        require(flags == 1, INVALID_VALUE)?;
        *out = m.queues.create_stream(device?, Some(priority));
    }
    stream: cuStreamDestroy_v2 (stream: u64) { m.queues.destroy_stream(&m.memory, stream, false)? }
    stream: hipStreamDestroy (stream: u64) { m.queues.destroy_stream(&m.memory, stream, true)? }
    stream: cuStreamQuery | hipStreamQuery (stream: u64) { m.queues.query_stream(&m.memory, stream)? }
    capture: cuStreamBeginCapture_v2 | hipStreamBeginCapture (stream: u64, mode: u32) { m.captures.begin(stream, mode)? }
    capture: cuStreamEndCapture | hipStreamEndCapture (stream: u64, graph: *mut u64) {
        *graph = m.captures.end(stream).map(|()| 0)?
    }
    capture: cuStreamIsCapturing | hipStreamIsCapturing (stream: u64, out: *mut u32) {
        *out = m.captures.has(stream).into()
    }
    capture: cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode (mode: *mut u32) {
        *mode = capture::MODE.replace(*mode)
    }
    synchronize: cuStreamSynchronize | hipStreamSynchronize (stream: u64) { m.queues.run_stream(&m.memory, stream)? }
    synchronize: cuCtxSynchronize | hipDeviceSynchronize () { m.queues.run_device(&m.memory, device?)? }
    copy: cuMemcpyAsync (target: u64, source: u64, len: u64, stream: u64) {
        copy(m, device?, target, source, len, stream)?
    }
    copy: hipMemcpyAsync (target: u64, source: u64, len: u64, kind: u32, stream: u64) {
        require(kind == 4, INVALID_VALUE)?;
        copy(m, device?, target, source, len, stream)?;
    }
    fill: cuMemsetD8Async | hipMemsetD8Async (target: u64, byte: u8, len: u64, stream: u64) {
        m.memory.find(target, len)?;
        push(m, device?, stream, Work::Fill { target, byte, len })?;
    }
    write: cuStreamWriteValue64_v2 | hipStreamWriteValue64 (stream: u64, word: u64, value: u64, flags: u32) {
        check_word(m, word, flags)?;
        push(m, device?, stream, Work::Write { word, value })?;
    }
    wait: cuStreamBatchMemOp_v2 (stream: u64, count: u32, operations: *const [u32; 12], flags: u32) {
        require((1..256).contains(&count) && flags == 0, INVALID_VALUE)?;
        for operation in (0..count as usize).map(|at| operations.add(at)) {
            let [_, word, least] = *operation.cast::<[u64; 3]>();
            require((*operation)[0] == 4, INVALID_VALUE).and(check_word(m, word, (*operation)[6]))?;
            push(m, device?, stream, Work::Wait { word, least })?;
        }
    }
    wait: hipStreamWaitValue64 (stream: u64, word: u64, least: u64, flags: u32, mask: u64) {
        check_word(m, word, flags).and(require(mask == u64::MAX, INVALID_VALUE))?;
        push(m, device?, stream, Work::Wait { word, least })?;
    }

    event: cuEventCreate | hipEventCreateWithFlags (out: *mut u64, flags: u32) {
        require(flags == 2, INVALID_VALUE)?;
        *out = m.queues.create_event(device?);
    }
    destroy_event: cuEventDestroy_v2 | hipEventDestroy (event: u64) { m.queues.destroy_event(event)? }
    record: cuEventRecord | hipEventRecord (event: u64, stream: u64) { device?; m.queues.record(event, stream)? }
    query: cuEventQuery (event: u64) { m.queues.query(&m.memory, event)? }
    // HIP asks whether the stream is capturing now, and not whether it was at the record.
    query: hipEventQuery (event: u64) {
        m.captures.forbid_on(m.queues.stream_of(event), CAPTURED_EVENT)?;
        m.queues.query(&m.memory, event)?;
    }

    // What `cudarc` needs besides, in the example that uses it. A copy of pageable memory waits for its stream.
    context: cuDevicePrimaryCtxRelease_v2 (of: i32) { known(of)? }
    create_stream: cuStreamCreate (out: *mut u64, flags: u32) { *out = m.queues.create_stream(device?, None) }
    stream: cuStreamWaitEvent (stream: u64, event: u64, flags: u32) {
        if ![0, stream].contains(&m.queues.stream_of(event)) {
            violation("the stand-in cannot make one stream wait for another");
        }
    }
    copy: cuMemcpyHtoDAsync_v2 (target: u64, source: *const u8, len: u64, stream: u64) {
        m.queues.run_stream(&m.memory, stream).and(m.memory.find(target, len))?.copy_from(source, len as usize)
    }
    copy: cuMemcpyDtoHAsync_v2 (target: *mut u8, source: u64, len: u64, stream: u64) {
        m.queues.run_stream(&m.memory, stream).and(m.memory.find(source, len))?.copy_to(target, len as usize)
    }

    module: cuModuleLoadData | hipModuleLoadData (out: *mut u64, image: *const c_char) {
        m.queues.run_device(&m.memory, device?)?;
        *out = m.queues.load(text(image));
    }
    module: cuModuleUnload | hipModuleUnload (module: u64) { m.queues.unload(module)? }
    module: cuModuleGetFunction | hipModuleGetFunction (out: *mut u64, module: u64, name: *const c_char) {
        *out = m.queues.function(module, &text(name))?
    }
    launch: cuLaunchKernel | hipModuleLaunchKernel (
        function: u64, blocks: u32, rows: u32, layers: u32, threads: u32, height: u32, depth: u32, shared: u32,
        stream: u64, values: *const *const u64, extra: u64
    ) {
        let is_line = [rows, layers, height, depth] == [1; 4];
        require(is_line && blocks > 0 && (1..=1024).contains(&threads) && extra == 0, INVALID_VALUE)?;
        let count = if KERNELS[function as usize - 1] == "diffuse" { 8 } else { 3 };
        let arguments = std::array::from_fn(|at| if at < count { **values.add(at) } else { 0 });
        let threads = u64::from(blocks) * u64::from(threads);
        push(m, device?, stream, Work::Kernel { function, threads, arguments })?;
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: u32) -> *const c_char {
    if code == LAUNCH_FAILED { c"an injected failure" } else { c"a refusal of the stand-in" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, out: &mut *const c_char) -> u32 {
    *out = hipGetErrorName(code);
    0
}

/// Makes the next call of an operation fail.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_fail(operation: *const c_char) -> u64 {
    // SAFETY: the caller gives a C string.
    machine().fault = Some(unsafe { text(operation) });
    0
}

/// How often an operation has been called; or `queued` work, `imported` bytes, or a bit for each device that has been
/// `flushed` since that was last asked.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_count(what: *const c_char) -> u64 {
    // SAFETY: the caller gives a C string.
    match unsafe { text(what) }.as_str() {
        "queued" => machine().queues.waiting(),
        "imported" => machine().memory.used(Kind::Imported),
        "flushed" => FLUSH_REGISTERS.iter().rev().fold(0, |bits, word| bits << 1 | u64::from(word.swap(0, SeqCst))),
        operation => machine().calls.get(operation).copied().unwrap_or(0),
    }
}
