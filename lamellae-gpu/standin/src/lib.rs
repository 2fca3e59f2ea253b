//! A stand-in for `libcuda` and `libamdhip64`, so that the code which calls them can be tested without a GPU.
//!
//! It is stricter than the real drivers:
//!
//! - A device address faults if the CPU touches it, and new memory holds rubbish.
//! - Queued work is done only when its stream is synchronized, or when the stream or an event after the work has been
//!   queried three times.
//! - IPC works between real processes, and refuses a handle of the calling process.
//! - CUDA calls need a current context. A stream or event of another device, and a wrong flag, are refused.
//! - What the drivers' manuals leave undefined aborts the process: freeing memory that is open elsewhere, and work that
//!   touches memory which has gone. So does a copy of host memory that is not pinned, which a real driver may block in.
//!
//! It also has the habits of the real drivers that can hang or fail a program:
//!
//! - HIP's streams of one priority share four in-order queues. Destroying a stream waits for its queue.
//! - Waiting for a word in HIP's coarse-grained memory aborts, because the wait might never see it change.
//! - CUDA's streams share `CUDA_DEVICE_MAX_CONNECTIONS` queues, or four. If waits hold them all, other work goes behind one.
//! - Loading a module waits for the device. With CUDA, every other call waits meanwhile.
//! - Registered host memory has another address on the device.
//! - During a graph capture, the calls that conflict with it fail and spoil it.
//!
//! It cannot run GPU code. A kernel is a function here with the same name, which must occur in the loaded image.
//!
//! `STANDIN_DEVICES` sets the number of devices (2), and `STANDIN_COHERENT` takes their flush registers away. With
//! `STANDIN_HIDDEN`, no two processes see the same devices. `STANDIN_NO_SIGNALS` takes away CUDA's stream
//! memory operations and HIP's fine-grained memory. Tests reach the functions named `standin_*` through the loader.

mod capture;
mod exports;
mod memory;
mod queue;
mod work;

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const INVALID_HANDLE: u32 = 400;
const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;
const LAUNCH_FAILED: u32 = 719;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const CAPTURED_EVENT: u32 = 907;
/// No driver's code: the call has to wait for a kernel, and is made again once other threads have had a turn.
const BLOCKED: u32 = u32::MAX;

type Outcome<T = ()> = Result<T, u32>;

#[derive(Default)]
struct Machine {
    initialized: bool,
    memory: memory::Spaces,
    queues: queue::Queues,
    captures: capture::Captures,
    /// How often each operation has been called.
    calls: BTreeMap<&'static str, u64>,
    /// An operation whose next call fails.
    fault: Option<String>,
}

fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);
    MACHINE.lock().expect("a panic in a C function aborts")
}

fn require(condition: bool, code: u32) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

fn violation(what: &str) -> ! {
    eprintln!("stand-in GPU driver: {what}");
    std::process::abort()
}
