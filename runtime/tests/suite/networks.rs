//! What having network backends in the build does, and does not do, to a process.

use lamellae::{Backend, Builder, World};

use crate::harness::{be_a_pe, command, is_job, observe};
use crate::launcher::finish;

/// The signals that have a handler. It leaves out the C library's own, which it takes when a thread is started.
fn caught_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() & 0x7fff_ffff
}

#[test]
fn a_shared_memory_job_loads_no_network_library() {
    let job = observe(Builder::new().backend(Backend::Shmem), 2, |_| {
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let loaded = ["libfabric.so", "libucp.so", "libucs.so", "librofi.so"].map(|name| maps.contains(name));
        assert_eq!(loaded, [false; 4]);
        // Rust's own, which report a stack overflow.
        assert_eq!(caught_signals(), 1 << (libc::SIGSEGV - 1) | 1 << (libc::SIGBUS - 1));
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn no_backend_takes_a_signal() {
    let before = caught_signals();
    let program = move |_: &World| {
        assert_eq!(caught_signals(), before);
        Ok(())
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let backends = [
        ("shmem", true),
        ("libfabric", cfg!(feature = "libfabric")),
        ("ucx", cfg!(feature = "ucx")),
        ("rofi", cfg!(feature = "rofi")),
    ];
    for (backend, _) in backends.into_iter().filter(|backend| backend.1) {
        let job = finish(command(&program, 2).env("LAMELLAE_BACKEND", backend).spawn().unwrap(), b"");
        assert!(job.status.success(), "{backend}: {job:?}");
    }
}

/// With no launcher to end the job, the transport itself has to notice.
#[cfg(feature = "ucx")]
#[test]
fn ucx_notices_a_dead_process() {
    use lamellae_core::{Bootstrap, CommProgress, bootstrap::Pmi};
    let test = || ();
    if is_job() {
        let pmi = Pmi::from_env().unwrap().unwrap();
        let ucx = lamellae_ucx::Ucx::open(&pmi, &Default::default()).unwrap();
        // UCX 1.13 aborts if it answers the first contact of a PE that has died, so those are over first.
        ucx.barrier().and_then(|()| ucx.barrier()).unwrap();
        pmi.all_gather(&[], &mut || drop(ucx.poll())).and_then(|_| pmi.finalize()).unwrap();
        match pmi.rank() {
            0 => std::process::exit(0),
            1 => return println!("{:?}", std::iter::repeat_with(|| ucx.poll()).find(Result::is_err)),
            _ => return println!("{:?}", ucx.barrier()),
        }
    }
    for transports in ["tcp,self", "sm,self"] {
        let job = finish(command(&test, 4).env("UCX_TLS", transports).spawn().unwrap(), b"");
        assert_eq!(job.stdout.matches("PeerFailed { pe: 0").count(), 3, "{job:?}");
    }
}
