//! What the transport does to its process. There is one test, so that nothing else runs beside it.

mod common;

use std::time::{Duration, Instant};

use lamellae_core::{Bootstrap, CommInfo, CommProgress, CommShutdown};
use lamellae_libfabric::{Libfabric, Options};
use rustix::time::{ClockId, clock_gettime};

fn signal_handlers() -> Vec<usize> {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the current one.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

fn names(folder: &str) -> Vec<String> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

#[test]
fn it_loads_late_idles_cheaply_and_leaves_no_handler_thread_or_file() {
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so"));
    let handlers = signal_handlers();
    for options in [Options::default(), common::without_atomics(), common::options("tcp"), common::options("shm")] {
        let threads = names("/proc/self/task").len();
        common::job(2, move |bootstrap| {
            let fabric = Libfabric::open(bootstrap, &options).unwrap();
            fabric.barrier().unwrap();
            let (start, before, span) = (Instant::now(), cpu_time(), Duration::from_secs(1));
            while let Some(left) = span.checked_sub(start.elapsed()) {
                fabric.poll().unwrap();
                if let Some(ticket) = fabric.arm(&[]) {
                    fabric.sleep(ticket, left);
                }
            }
            let used = cpu_time() - before;
            println!("{} used {used:?} while idle for {span:?}", fabric.provider());
            assert!(used < span / 20);
            if fabric.my_pe() == 0 {
                assert!(names("/proc/self/task").len() <= threads + bootstrap.size());
                assert!(!names("/dev/shm").iter().any(|name| name.starts_with(&format!("{}:", std::process::id()))));
            }
            fabric.shutdown().unwrap();
        });
    }
    assert_eq!(signal_handlers(), handlers);
}
