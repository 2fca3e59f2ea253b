//! A PMIx client, for Open MPI's `mpirun` and Slurm's `srun --mpi=pmix`. It loads the system's `libpmix` when it is used.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};

use libloading::Library;

use super::launcher::{self, Launcher, wait};
use crate::{Bootstrap, Error, Pe, Result};

// The types and constants of the PMIx standard's ABI, which is the same from version 2 on.
const SUCCESS: c_int = 0;
const OPERATION_SUCCEEDED: c_int = -157;
const WILDCARD: u32 = u32::MAX - 1;
const GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// A tag and a union, which holds a number at its start, or else a pointer and a length.
#[repr(C)]
struct Value {
    kind: u16,
    data: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Callback = unsafe extern "C" fn(c_int, *mut c_void);

struct Api {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize, Callback, *mut c_void) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers are harmless, and each field has the type that the standard gives its
        // symbol. The library starts a thread, so it is never unloaded.
        unsafe {
            let library: &Library = Box::leak(Box::new(Library::new("libpmix.so.2")?));
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                abort: *library.get(b"PMIx_Abort")?,
                explain: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function takes any status, and returns a static string.
        let cause = unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy();
        Err(Error::Bootstrap(format!("{call} failed: {cause}")))
    }

    /// Passes the value under `key` to `read`, if it is of this kind, and frees it.
    fn get<T>(&self, process: &Process, key: &CStr, kind: u16, read: impl FnOnce([usize; 3]) -> T) -> Result<T> {
        let mut value = null_mut();
        // SAFETY: the arguments are valid. On success the value, and a byte object's bytes, are ours, from `malloc`.
        unsafe {
            self.check("PMIx_Get", (self.get)(process, key.as_ptr(), null(), 0, &raw mut value))?;
            if value.is_null() || (*value).kind != kind {
                return Err(Error::Bootstrap(format!("{key:?} has the wrong type")));
            }
            let result = read((*value).data);
            if kind == BYTE_OBJECT {
                libc::free(std::ptr::with_exposed_provenance_mut((*value).data[0]));
            }
            libc::free(value.cast());
            Ok(result)
        }
    }
}

/// A connection to a PMIx launcher. Each of its all-gathers may take a request for every PE.
pub struct Pmix {
    api: Api,
    me: Process,
    size: usize,
    rounds: AtomicU64,
}

impl Pmix {
    /// Connects to the launcher, or returns `None` if `PMIX_RANK` is not set. This works once in a process.
    pub fn from_env() -> Result<Option<Self>> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        if std::env::var_os("PMIX_RANK").is_none() {
            return Ok(None);
        }
        if TAKEN.swap(true, Relaxed) {
            return Err(Error::Bootstrap("a launched process can join its job only once".into()));
        }
        let fix = "install libpmix2, or add the launcher's own to LD_LIBRARY_PATH";
        let api = Api::load().map_err(|error| Error::Bootstrap(format!("cannot load libpmix.so.2: {error}; {fix}")))?;
        let mut me = Process { namespace: [0; _], rank: 0 };
        // SAFETY: `me` is a place for the call to write, and there are no options.
        api.check("PMIx_Init", unsafe { (api.init)(&raw mut me, null(), 0) })?;
        let size =
            api.get(&Process { rank: WILDCARD, ..me }, c"pmix.job.size", UINT32, |data| data[0] as u32 as usize)?;
        Ok(Some(Self { api, me, size, rounds: AtomicU64::new(0) }))
    }
}

fn qualified(key: &str) -> Result<CString> {
    CString::new(format!("lamellae.{key}")).map_err(|_| Error::Bootstrap(format!("{key:?} cannot be a key")))
}

impl Launcher for Pmix {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        // One byte in front, because libraries differ on empty objects.
        let (key, padded) = (qualified(key)?, [&[0], value].concat());
        let mut value = Value { kind: BYTE_OBJECT, data: [padded.as_ptr().expose_provenance(), padded.len(), 0] };
        // SAFETY: the library copies the key and the value before it returns.
        self.api.check("PMIx_Put", unsafe { (self.api.put)(GLOBAL, key.as_ptr(), &raw mut value) })?;
        // SAFETY: the library is initialised.
        self.api.check("PMIx_Commit", unsafe { (self.api.commit)() })
    }

    fn get(&self, pe: Pe, key: &str) -> Result<Vec<u8>> {
        let copy = |[bytes, len, _]: [usize; 3]| match len.checked_sub(1) {
            // SAFETY: a byte object is a pointer to that many bytes.
            Some(len) => unsafe { std::slice::from_raw_parts((bytes + 1) as *const u8, len) }.to_vec(),
            None => Vec::new(),
        };
        self.api.get(&Process { rank: pe as u32, ..self.me }, &qualified(key)?, BYTE_OBJECT, copy)
    }

    fn fence(&self, idle: Option<&mut dyn FnMut()>) -> Result<()> {
        /// The library may read the arguments until it calls back, so the callback frees them.
        struct Request(Process, Info, Sender<c_int>);

        unsafe extern "C" fn finished(status: c_int, request: *mut c_void) {
            // SAFETY: this is the box that `fence` gave up, and the callback runs once.
            let _ = unsafe { Box::from_raw(request.cast::<Request>()) }.2.send(status);
        }

        let (sender, outcome) = channel();
        let mut collect = Info { key: [0; _], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
        collect.key[..12].copy_from_slice(b"pmix.collect");
        let request = Box::into_raw(Box::new(Request(Process { rank: WILDCARD, ..self.me }, collect, sender)));
        // SAFETY: the arguments live until the callback, which the library makes only if it returns success.
        unsafe {
            match (self.api.fence)(&raw const (*request).0, 1, &raw const (*request).1, 1, finished, request.cast()) {
                SUCCESS => {}
                OPERATION_SUCCEEDED => finished(SUCCESS, request.cast()),
                failure => finished(failure, request.cast()),
            }
        }
        let status = wait(idle, |pause| match outcome.recv_timeout(pause) {
            Err(RecvTimeoutError::Timeout) => None,
            status => Some(status.unwrap_or(-1)),
        });
        self.api.check("PMIx_Fence", status)
    }
}

impl Bootstrap for Pmix {
    fn rank(&self) -> Pe {
        self.me.rank as Pe
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        launcher::all_gather(self, self.rounds.fetch_add(1, Relaxed), mine, idle)
    }

    fn abort(&self, status: u8, message: &str) {
        // Launchers do not reliably show the message.
        super::show(message);
        // SAFETY: the message is a C string, and no processes means the whole job.
        unsafe { (self.api.abort)(status.into(), c"a PE failed".as_ptr(), null(), 0) };
    }

    fn finalize(&self) -> Result<()> {
        // SAFETY: there are no options.
        self.api.check("PMIx_Finalize", unsafe { (self.api.finalize)(null(), 0) })
    }
}

impl std::fmt::Debug for Pmix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pmix").field("rank", &self.me.rank).field("size", &self.size).finish_non_exhaustive()
    }
}
