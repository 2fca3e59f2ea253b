//! Runs a test in fresh processes, once for each driver. The runtime's GPU tests use this file too.
//!
//! The drivers are the two stand-ins. With `GPU_TEST_REAL=1` it is the machine's own, and a test fails if there is no
//! GPU; the tests in modules named `standin` have to be skipped then.

use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use lamellae_gpu::{Stream, Vendor};

/// `add_one(target, source, count)` sets each 64-bit word of `target` to that of `source` plus one.
pub const ADD_ONE: &str = "
.version 6.0
.target sm_52
.address_size 64
.visible .entry add_one(.param .u64 target, .param .u64 source, .param .u64 count) {
    .reg .pred %past;
    .reg .b32 %block, %width, %thread;
    .reg .b64 %index, %limit, %at, %word;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %width, %index;
    ld.param.u64 %limit, [count];
    setp.ge.u64 %past, %index, %limit;
    @%past ret;
    ld.param.u64 %at, [source];
    mad.lo.u64 %at, %index, 8, %at;
    ld.u64 %word, [%at];
    add.u64 %word, %word, 1;
    ld.param.u64 %at, [target];
    mad.lo.u64 %at, %index, 8, %at;
    st.u64 [%at], %word;
    ret;
}";

/// `spin(_, source, count)` returns when the 64-bit word at `source` is `count`.
pub const SPIN: &str = "
.version 6.0
.target sm_52
.address_size 64
.visible .entry spin(.param .u64 target, .param .u64 source, .param .u64 count) {
    .reg .pred %differs;
    .reg .b64 %at, %wanted, %word;
    ld.param.u64 %at, [source];
    ld.param.u64 %wanted, [count];
again:
    ld.volatile.u64 %word, [%at];
    setp.ne.u64 %differs, %word, %wanted;
    @%differs bra again;
    ret;
}";

pub fn is_real() -> bool {
    std::env::var_os("GPU_TEST_REAL").is_some()
}

/// In a process that a test started, a folder that all of them share.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os("GPU_TEST_FOLDER").map(PathBuf::from)
}

/// The stand-in that this process is to use.
pub fn vendor() -> Option<Vendor> {
    std::env::var("LAMELLAE_GPU").ok().map(|name| if name == "hip" { Vendor::Hip } else { Vendor::Cuda })
}

/// One run of the calling test on one driver.
pub struct Run {
    folder: PathBuf,
    standin: Option<Vendor>,
    children: Vec<Child>,
}

/// The runs to make.
pub fn runs() -> impl Iterator<Item = Run> {
    let standins = if is_real() { vec![None] } else { vec![Some(Vendor::Cuda), Some(Vendor::Hip)] };
    standins.into_iter().map(|standin| {
        let folder =
            std::env::temp_dir().join(format!("lamellae-gpu-{:x}", lamellae_core::backend::random_u64().unwrap()));
        std::fs::create_dir(&folder).unwrap();
        let run = Run { folder, standin, children: Vec::new() };
        if standin.is_some() {
            let library = std::env::current_exe().unwrap().with_file_name("liblamellae_gpu_standin.so");
            assert!(library.exists(), "{} was not built", library.display());
            run.install(&library);
        }
        run
    })
}

impl Run {
    /// Has `library` pass for both drivers.
    pub fn install(&self, library: &Path) {
        ["libcuda.so.1", "libamdhip64.so"].into_iter().for_each(|name| self.install_as(name, library));
    }

    pub fn install_as(&self, name: &str, library: &Path) {
        let _ = std::fs::remove_file(self.folder.join(name));
        std::os::unix::fs::symlink(library, self.folder.join(name)).unwrap();
    }

    /// Starts the calling test again.
    pub fn start(&mut self, variables: &[(&str, &str)]) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
        if let Some(vendor) = self.standin {
            command.env("LAMELLAE_GPU", vendor.to_string()).env("LD_LIBRARY_PATH", &self.folder);
        }
        let log = std::fs::File::options().create(true).append(true).open(self.folder.join("log")).unwrap();
        command.env("GPU_TEST_FOLDER", &self.folder).envs(variables.iter().copied()).stdin(Stdio::null());
        self.children.push(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// Waits for the processes, and returns how they ended and what they printed.
    pub fn finish(mut self) -> (Vec<ExitStatus>, String) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while self.children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let log = std::fs::read_to_string(self.folder.join("log")).unwrap();
        let log = format!("with the stand-in {:?}:\n{log}", self.standin);
        let status = |child: &mut Child| child.try_wait().unwrap().unwrap_or_else(|| panic!("timed out {log}"));
        let statuses = self.children.iter_mut().map(status).collect();
        assert!(log.contains("running 1 test"), "the test did not start {log}");
        (statuses, log)
    }

    /// The same, where every process must succeed.
    pub fn pass(self) -> String {
        let (statuses, log) = self.finish();
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?} {log}");
        log
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}

/// A function of the driver's library, which is loaded if it has not been.
fn find(vendor: Vendor, function: &str) -> *mut c_void {
    let (library, name) =
        (if vendor == Vendor::Hip { c"libamdhip64.so" } else { c"libcuda.so.1" }, CString::new(function));
    // SAFETY: both are C strings, and a driver's initialisers are sound.
    let found = unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_NOW), name.unwrap().as_ptr()) };
    assert!(!found.is_null(), "the driver has no {function}");
    found
}

/// Starts CUDA's driver, as another library would. With `LAMELLAE_GPU=hip` it does nothing.
#[allow(dead_code, reason = "only the runtime's tests use it")]
pub fn start_cuda() {
    if vendor() != Some(Vendor::Hip) {
        // SAFETY: that is the function's type.
        let init: unsafe extern "C" fn(u32) -> u32 = unsafe { std::mem::transmute(find(Vendor::Cuda, "cuInit")) };
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { init(0) }, 0);
    }
}

/// Runs `body` while `stream` captures a graph in global mode. The capture must not be spoiled.
pub fn while_capturing<T>(stream: &Stream, body: impl FnOnce() -> T) -> T {
    let (vendor, mut graph) = (stream.device().vendor(), 0);
    let [begin, end] = match vendor {
        Vendor::Hip => ["hipStreamBeginCapture", "hipStreamEndCapture"],
        _ => ["cuStreamBeginCapture_v2", "cuStreamEndCapture"],
    };
    // SAFETY: these are the functions' types in both drivers, and the stream is live.
    unsafe {
        let begin: unsafe extern "C" fn(*mut c_void, u32) -> u32 = std::mem::transmute(find(vendor, begin));
        let end: unsafe extern "C" fn(*mut c_void, &mut u64) -> u32 = std::mem::transmute(find(vendor, end));
        assert_eq!(begin(stream.as_raw(), 0), 0);
        let result = body();
        assert_eq!(end(stream.as_raw(), &mut graph), 0, "the capture was spoiled");
        result
    }
}

fn probe(function: &str, argument: &str) -> u64 {
    assert!(!is_real(), "not run: this test needs the stand-in; pass `--skip standin`");
    // SAFETY: the library is the stand-in, whose probes all have this type.
    unsafe {
        let function: unsafe extern "C" fn(*const c_char) -> u64 = std::mem::transmute(find(Vendor::Cuda, function));
        function(CString::new(argument).unwrap().as_ptr())
    }
}

/// Reads one of the stand-in's counters.
pub fn count(what: &str) -> u64 {
    probe("standin_count", what)
}

/// Makes the stand-in fail the next call of `operation`.
pub fn fail_next(operation: &str) {
    probe("standin_fail", operation);
}
