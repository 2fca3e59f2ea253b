//! What start-up asks of the launcher and of the system; a caller's own bootstrap; and `lamellae-run --check`.

mod check;
mod given;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use lamellae::{Builder, Sum, World};
use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, getppid, kill_process, setrlimit};

use crate::harness::{be_a_pe, check_finished, command, is_job, launcher, observe, rank};
use crate::launcher::{finish, pe_counts};

/// In a PE: stands between the runtime and a PMI-1 launcher, and shows `see` each request before passing it on.
fn intercept_pmi(mut see: impl FnMut(&str) + Send + 'static) {
    let Ok(descriptor) = std::env::var("PMI_FD") else { return };
    let (runtime, ours) = UnixStream::pair().unwrap();
    // SAFETY: nothing has used the launcher's socket yet, and the test harness's other thread only waits for this one.
    let launcher = unsafe {
        std::env::set_var("PMI_FD", runtime.into_raw_fd().to_string());
        UnixStream::from_raw_fd(descriptor.parse().unwrap())
    };
    std::thread::spawn(move || {
        let mut answers = BufReader::new(&launcher).lines().map_while(Result::ok);
        for request in BufReader::new(&ours).lines().map_while(Result::ok) {
            see(&request);
            (&launcher).write_all(format!("{request}\n").as_bytes()).unwrap();
            let Some(answer) = answers.next() else { break };
            (&ours).write_all(format!("{answer}\n").as_bytes()).unwrap();
        }
    });
}

/// The packets of data that this process has sent by TCP over loopback. That is how libpmix reaches its daemon, with at
/// least a packet for each request. The failure detector of a network backend may add one.
fn loopback_packets() -> u32 {
    let packets = |descriptor| {
        // SAFETY: the descriptor is only asked questions, which is harmless whatever it is, and is never closed. The
        // structure is all numbers, and the call writes no more than `len` bytes of it.
        unsafe {
            let peer = std::mem::ManuallyDrop::new(std::net::TcpStream::from_raw_fd(descriptor)).peer_addr();
            let (mut info, mut len) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut len);
            if peer.is_ok_and(|peer| peer.ip().is_loopback()) { info.tcpi_data_segs_out } else { 0 }
        }
    };
    let files = std::fs::read_dir("/proc/self/fd").unwrap();
    files.map(|file| packets(file.unwrap().file_name().to_str().unwrap().parse().unwrap())).sum()
}

/// Prints the most requests that a PE made. They are counted on the wire, not by the runtime.
#[test]
fn a_pe_makes_at_most_20_requests_to_the_launcher() {
    let program = |world: &World| {
        // The request to finalise is still to come.
        if std::env::var_os("PMIX_RANK").is_some() {
            println!("requests: {}", loopback_packets() + 1);
        }
        assert_eq!(world.all_reduce(1, Sum)?, world.num_pes());
        Ok(())
    };
    if is_job() {
        let mut count = 0;
        intercept_pmi(move |request| {
            count += 1;
            if request == "cmd=finalize" {
                println!("requests: {count}");
            }
        });
        be_a_pe(Builder::new().heap_size(4096).queue_size(16 << 10), program);
    }
    for pes in pe_counts() {
        let job = finish(command(&program, pes).spawn().unwrap(), b"");
        let counts = job.stdout.lines().filter_map(|line| line.strip_prefix("requests: ")?.parse().ok());
        let counts: Vec<usize> = counts.collect();
        assert!(job.status.success() && counts.len() == pes, "{job:?}");
        println!("{pes} PEs under {}: at most {} requests", launcher(), counts.iter().max().unwrap());
        assert!(counts.iter().all(|count| (4..=20).contains(count)), "{counts:?}");
    }
}

#[test]
fn a_pe_sleeps_while_it_waits_for_a_late_one() {
    const LATE: Duration = Duration::from_millis(700);
    let program = |_: &World| Ok(());
    if is_job() && rank() == 0 {
        // The thread that waits for the launcher is this one, whose wake-ups another thread counts meanwhile.
        let status = format!("/proc/self/task/{}/status", rustix::thread::gettid().as_raw_nonzero());
        std::thread::spawn(move || {
            let [before, after] = [LATE / 4, LATE / 2].map(|pause| {
                std::thread::sleep(pause);
                let status = std::fs::read_to_string(&status).unwrap();
                let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
                count.unwrap().trim().parse::<u32>().unwrap()
            });
            println!("woke {}", after - before);
        });
    }
    if is_job() {
        // PE 1 is late until PE 0 has counted, however busy the machine is.
        while rank() == 1 && !std::fs::exists(std::env::var_os("TEST_GO").unwrap()).unwrap() {
            std::thread::sleep(Duration::from_millis(10));
        }
        be_a_pe(Builder::new(), program);
    }
    let go = format!("{}/go-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut job = command(&program, 2).env("TEST_GO", &go).spawn().unwrap();
    let (stdout, signal) = (BufReader::new(job.stdout.take().unwrap()), go.clone());
    let counter = std::thread::spawn(move || {
        let counts = stdout.lines().filter_map(|line| line.unwrap().strip_prefix("woke ")?.parse::<u32>().ok());
        counts.inspect(|_| std::fs::write(&signal, "").unwrap()).last()
    });
    let job = finish(job, b"");
    assert!(job.status.success(), "{job:?}");
    std::fs::remove_file(go).unwrap();
    let woke = counter.join().unwrap().unwrap();
    assert!(woke < 30, "it woke {woke} times in {:?}", LATE / 2);
}

/// Kills this process if it ever makes the system call `call` with a first argument other than `allowed`.
fn forbid(call: libc::c_long, allowed: libc::c_int) {
    let instruction = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0);
    let mut filter = [
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 0, 3),
        load(std::mem::offset_of!(libc::seccomp_data, args)),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, allowed as u32, 1, 0),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let filter = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: these only take rights away from this thread and those that it starts, and the filter outlives its call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter), 0);
    }
}

#[test]
fn a_job_on_one_host_opens_no_network_socket() {
    let program = |world: &World| Ok(world.barrier()?);
    if is_job() {
        forbid(libc::SYS_socket, libc::AF_UNIX);
        be_a_pe(Builder::new(), program);
    }
    let job = finish(command(&program, 5).spawn().unwrap(), b"");
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 5);
}

/// In a PE: kills `victim` at the request of PE 1 that `TEST_REQUESTS` counts to. PE 1 of 5 has a parent and a child.
fn kill_at_request(victim: Pid) {
    let mut left: usize = std::env::var("TEST_REQUESTS").unwrap().parse().unwrap();
    intercept_pmi(move |_| {
        left = left.wrapping_sub(usize::from(rank() == 1));
        if left == 0 {
            kill_process(victim, Signal::KILL).unwrap();
        }
    });
}

#[test]
fn a_pe_killed_at_any_request_ends_the_job() {
    let program = |_: &World| Ok(());
    if is_job() {
        kill_at_request(getpid());
        be_a_pe(Builder::new(), program);
    }
    // The last job, in which the count is never reached, succeeds.
    let jobs = (1..=21).map(|count| command(&program, 5).env("TEST_REQUESTS", count.to_string()).spawn().unwrap());
    let killed = jobs.map(|job| finish(job, b"")).take_while(|job| !job.status.success()).inspect(|job| {
        assert_eq!((job.status.code(), &*job.stderr), (Some(137), "lamellae: PE 1 was killed by SIGKILL\n"));
    });
    assert!((8..=20).contains(&killed.count()));
}

#[test]
fn no_pe_outlives_a_launcher_that_is_killed_at_any_request() {
    let program = |_: &World| Ok(());
    if is_job() {
        kill_at_request(getppid().unwrap());
        be_a_pe(Builder::new(), program);
    }
    // Every PE inherits one end, so the other reads as closed once all have gone.
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    for count in 1..=12 {
        let (mut command, theirs) = (command(&program, 5), theirs.try_clone().unwrap());
        // SAFETY: the closure only makes a system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || Ok(rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?)) };
        let job = finish(command.env("TEST_REQUESTS", count.to_string()).spawn().unwrap(), b"");
        assert_eq!(job.status.code(), None, "{job:?}");
    }
    drop(theirs);
    ours.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(ours.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_pe_killed_between_exchanges_over_the_tree_leaves_no_file() {
    let program = |_: &World| Ok(());
    if is_job() && rank() == 1 {
        intercept_pmi(|request| println!("{request}"));
        // It reserves its first pages just after it has made its file.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        forbid(libc::SYS_fallocate, -1);
    }
    let job = observe(Builder::new(), 5, program);
    assert_eq!(job.stderr, "lamellae: PE 1 was killed by SIGSYS\n");
    let name = job.stdout.split_whitespace().find_map(|word| word.strip_prefix("kvsname=")).unwrap();
    let mut files = std::fs::read_dir("/dev/shm").unwrap().map(|file| file.unwrap().file_name());
    assert_eq!(files.find(|file| file.to_string_lossy().contains(name)), None);
}

#[test]
fn a_soft_limit_on_open_files_is_raised() {
    let (program, low) = (|world: &World| Ok(world.barrier()?), Rlimit { current: Some(16), maximum: Some(200) });
    if is_job() {
        // The launcher has raised its own, and a PE inherits that.
        setrlimit(Resource::Nofile, low).unwrap();
        be_a_pe(Builder::new(), program);
    }
    let mut command = command(&program, 20);
    // SAFETY: the closure only makes a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, low)?)) };
    let job = finish(command.spawn().unwrap(), b"");
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 20);
}
