//! Signals, limits, users and binaries: what is around the job.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use lamellae::{Builder, Bytes, Darc, Error, LogLevel, SharedRegion, Sum, World};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use super::{check_nothing_is_left, introduce, is_ours, size};
use crate::harness::{be_a_pe, check_finished, command, is_job, launcher, observe, pattern, rank, ring};
use crate::launcher::{Finished, finish};

#[test]
fn signals_to_the_launcher_leave_nothing_and_spare_another_job() {
    let program = |world: &World| {
        introduce(world)?;
        let mut line = String::new();
        std::io::stdin().read_line(&mut line)?;
        Ok(world.barrier()?)
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    if !is_ours() {
        return println!("not run: what another launcher does with a signal is its own affair");
    }
    let start = || {
        let mut job = command(&program, 3).spawn().unwrap();
        let lines = BufReader::new(job.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        (lines.filter(|line| line.starts_with("left? ")).take(3).collect::<Vec<_>>().join("\n"), job)
    };
    let (_, bystander) = start();
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let (introductions, mut job) = start();
        let _still_open = job.stdin.take();
        kill_process(Pid::from_child(&job), signal).unwrap();
        assert_eq!(finish(job, b"").status.code(), status);
        check_nothing_is_left(&introductions, 3);
    }
    assert!(finish(bystander, b"go\n").status.success());
}

/// Another launcher may lose the message on a busy machine.
fn check_refused(job: &Finished, words: &str) {
    assert!(!job.status.success() && (job.stderr.contains(words) || !is_ours()), "{job:?}");
}

#[test]
fn different_binaries_are_refused() {
    let program = |_: &World| Ok(());
    if is_job() {
        if let Some(twin) = std::env::var_os("TEST_TWIN").filter(|_| rank() == 1) {
            panic!("{}", Command::new(twin).args(std::env::args_os().skip(1)).env_remove("TEST_TWIN").exec());
        }
        be_a_pe(Builder::new(), program);
    }
    // The same program with another build id, as a rebuild would give it.
    let this = std::env::current_exe().unwrap();
    let bytes = std::fs::read(&this).unwrap();
    let id = bytes.windows(8).position(|window| window == b"\x03\0\0\0GNU\0").expect("a build id") + 8;
    let twin = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("twin-{}", std::process::id()));
    // Written by another process, so that no child of this one inherits it open and keeps it from running.
    let script =
        format!(r#"cp "$0" "$1" && printf '\\{:o}' | dd of="$1" bs=1 seek={id} conv=notrunc status=none"#, !bytes[id]);
    assert!(Command::new("sh").args(["-c", &script]).args([&this, &twin]).status().unwrap().success());
    let job = finish(command(&program, 2).env("TEST_TWIN", &twin).spawn().unwrap(), b"");
    std::fs::remove_file(twin).unwrap();
    check_refused(&job, "PE 0 and PE 1 run different binaries");
}

#[test]
fn a_setting_that_is_wrong_on_one_pe_is_named() {
    let job = observe(if rank() == 1 { Builder::new().workers(1 << 20) } else { Builder::new() }, size(), |_| Ok(()));
    check_refused(&job, "PE 1 failed: LAMELLAE_WORKERS is \"1048576\"");
}

fn limit(resource: Resource, to: u64) {
    setrlimit(resource, Rlimit { current: Some(to), maximum: Some(to) }).unwrap();
}

#[test]
fn too_few_open_files_is_explained() {
    if !is_job() && !is_ours() {
        return println!("not run: another launcher's client needs files of its own");
    }
    if is_job() && rank() == 1 {
        limit(Resource::Nofile, 6);
    }
    let job = observe(Builder::new(), 8, |_| Ok(()));
    assert!(!job.status.success() && job.stderr.contains("ulimit -n"), "{job:?}");
    assert_eq!(job.stderr.matches("lamellae: ").count(), 1, "{job:?}");
}

/// Becomes a user who is not root, has no capability and may lock no memory, in a container that forbids tracing.
fn give_up_privileges() {
    limit(Resource::Memlock, 0);
    let instruction = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for call in [libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd] {
        filter.push(instruction(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        filter.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    filter.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let filter = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: these only take rights away from this process, and the filter outlives its call.
    unsafe {
        assert!(libc::getuid() != 0 || libc::setgid(65_534) == 0 && libc::setuid(65_534) == 0);
        // As for a process that was started as that user.
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter), 0);
    }
}

message!(Reflect(bytes: Bytes) -> Bytes = |_| bytes);

#[test]
fn a_job_needs_no_privilege() {
    if !is_job() && launcher() == "openmpi" {
        return println!("not run: PMIx refuses a process that has changed its user");
    }
    if is_job() && rank() != usize::MAX {
        give_up_privileges();
    }
    let job = observe(Builder::new(), size(), |world| {
        let ((me, next, _), region) = (ring(world), world.region::<u64>(300_000)?);
        region.at(next).put(0, &pattern(me, 300_000)).and_then(|()| world.barrier())?;
        assert!(region.at(next).to_vec()? == pattern(me, 300_000) && region.at(next).fetch_add(0, 1)? > 0);
        assert!(*world.call(next, Reflect(vec![7; 1 << 20].into()))? == [7; 1 << 20]);
        assert_eq!(world.all_reduce(vec![1; 100_000], Sum)?[99_999], world.num_pes());
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, size());
}

#[test]
fn handles_in_a_static_do_not_hold_up_the_exit_and_then_give_errors() {
    static KEPT: OnceLock<(World, SharedRegion<u64>, Darc<u8>)> = OnceLock::new();
    let program = |world: &World| {
        let handles = (world.clone(), world.region(1)?, world.darc(5)?);
        KEPT.get_or_init(|| handles).1.at(ring(world).1).put_value(0, 1)
    };
    if is_job() {
        Builder::new().log(LogLevel::Off).run(program).unwrap();
        let (world, region, darc) = KEPT.get().unwrap();
        assert_error!(region.at(ring(world).1).get_value(0), Error::Closed);
        assert_error!(region.local().fetch_add(0, 1), Error::Closed);
        assert_error!(world.call(ring(world).1, Reflect(Bytes::default())), Error::Closed);
        assert_error!(world.barrier(), Error::Closed);
        return println!("the value is still {}", **darc);
    }
    let job = finish(command(&program, size()).spawn().unwrap(), b"");
    assert!(job.status.success() && job.stdout.matches("the value is still 5").count() == size(), "{job:?}");
}
