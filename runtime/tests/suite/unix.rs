//! Our launcher among wrappers, children, signals and terminals.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use lamellae::{Builder, Sum, World};
use rustix::process::{Pid, Signal, kill_process};

use crate::faults::{check_nothing_is_left, introduce};
use crate::harness::{be_a_pe, check_finished, command, is_job, observe};
use crate::launcher::finish;

/// The command of the test `F` under `lamellae-run`, with each PE started by the words of `wrapper`.
fn wrapped<F>(test: &F, pes: usize, wrapper: &[&str]) -> Command {
    let (plain, mut job) = (command(test, pes), Command::new(env!("CARGO_BIN_EXE_lamellae-run")));
    job.args(["-n", &pes.to_string()]).args(wrapper).arg(std::env::current_exe().unwrap());
    job.args(plain.get_args().skip_while(|word| *word != "--exact"))
        .env("TEST_IS_JOB", "1")
        .env_remove("RUST_BACKTRACE");
    job.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    job
}

/// Two shells, each of which waits for what it starts.
const SHELLS: [&str; 8] = ["sh", "-c", "\"$@\"; exit $?", "sh", "sh", "-c", "\"$@\"; exit $?", "sh"];

/// The next `count` lines of the job that start with `start`.
fn await_lines(job: &mut Child, start: &str, count: usize) -> String {
    let lines = BufReader::with_capacity(1, job.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let found: Vec<_> = lines.filter(|line| line.starts_with(start)).take(count).collect();
    assert_eq!(found.len(), count);
    found.join("\n")
}

#[test]
fn nothing_outlives_a_failed_job() {
    let program = |world: &World| {
        let daemon =
            Command::new("sh").args(["-c", "setsid sleep 1000 <&- 2>&- & echo left? /proc/$!/fd/1"]).status()?;
        introduce(world)?;
        assert!(daemon.success() && world.my_pe() != 1);
        loop {
            std::thread::park();
        }
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let job = finish(wrapped(&program, 3, &SHELLS).spawn().unwrap(), b"");
    assert_eq!(job.status.code(), Some(101), "{job:?}");
    check_nothing_is_left(&job.stdout, 6);
}

#[test]
fn pes_behind_wrappers_die_with_the_launcher() {
    let program = |world: &World| {
        introduce(world)?;
        loop {
            std::thread::park();
        }
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let mut job = wrapped(&program, 3, &SHELLS).spawn().unwrap();
    let introductions = await_lines(&mut job, "left? ", 3);
    job.kill().and_then(|()| job.wait()).unwrap();
    check_nothing_is_left(&introductions, 3);
}

/// Prints each signal, and ends some time after the one that asks for that.
fn count_signals(world: &World) -> anyhow::Result<()> {
    static SEEN: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];
    extern "C" fn note(signal: i32) {
        SEEN[signal as usize].fetch_add(1, SeqCst);
    }
    let signals = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGINT, libc::SIGTERM];
    // SAFETY: the handler only adds to an atomic.
    signals.iter().for_each(|&signal| _ = unsafe { libc::signal(signal, note as *const () as usize) });
    let seen = || signals.map(|signal| SEEN[signal as usize].load(SeqCst));
    for awaited in [0..2, 2..4] {
        world.barrier().map(|()| println!("ready"))?;
        while seen()[awaited.clone()].iter().sum::<usize>() < if awaited.start == 0 { 2 } else { 1 } {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    // This is longer than the usual grace.
    std::thread::sleep(Duration::from_millis(1200));
    world.barrier().map(|()| println!("seen {:?}", seen()))?;
    Ok(())
}

/// Makes the slave the job's controlling terminal, and returns the master.
fn give_terminal(job: &mut Command) -> std::fs::File {
    let (mut master, mut slave, none) = (0, 0, std::ptr::null_mut::<u8>());
    // SAFETY: the two descriptors are new, the other arguments may be null, and the closure only makes system calls.
    unsafe {
        assert_eq!(libc::openpty(&raw mut master, &raw mut slave, none.cast(), none.cast(), none.cast()), 0);
        job.stdin(OwnedFd::from_raw_fd(slave));
        job.pre_exec(|| {
            Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
        });
        std::fs::File::from_raw_fd(master)
    }
}

#[test]
fn each_signal_reaches_each_pe_once() {
    let program = |world: &World| count_signals(world);
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    for (wrapper, is_typed) in [(&SHELLS[..], false), (&[], true)] {
        let mut command = wrapped(&program, 3, wrapper);
        let terminal = is_typed.then(|| give_terminal(&mut command));
        let mut job = command.env("LAMELLAE_GRACE_SECONDS", "100").spawn().unwrap();
        let launcher = Pid::from_child(&job);
        await_lines(&mut job, "ready", 3);
        [Signal::USR1, Signal::USR2].into_iter().for_each(|signal| kill_process(launcher, signal).unwrap());
        await_lines(&mut job, "ready", 3);
        match terminal.as_ref() {
            Some(mut terminal) => terminal.write_all(b"\x03").unwrap(),
            None => kill_process(launcher, Signal::TERM).unwrap(),
        }
        let (job, (status, seen)) =
            (finish(job, b""), if is_typed { (130, "[1, 1, 1, 0]") } else { (143, "[1, 1, 0, 1]") });
        assert_eq!((job.status.code(), job.stdout.matches(seen).count()), (Some(status), 3), "{job:?}");
    }
}

#[test]
fn pes_keep_their_grace_when_their_wrappers_die_of_the_signal() {
    let program = |world: &World| count_signals(world);
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let mut job = wrapped(&program, 3, &SHELLS).env("LAMELLAE_GRACE_SECONDS", "100").process_group(0).spawn().unwrap();
    let launcher = Pid::from_child(&job);
    await_lines(&mut job, "ready", 3);
    [Signal::USR1, Signal::USR2].into_iter().for_each(|signal| kill_process(launcher, signal).unwrap());
    await_lines(&mut job, "ready", 3);
    rustix::process::kill_process_group(launcher, Signal::TERM).unwrap();
    let job = finish(job, b"");
    assert!(job.stdout.matches("seen").count() == 3 && job.stderr.contains("the job was ended by SIGTERM"), "{job:?}");
}

#[test]
fn a_deadlock_of_threads_that_cannot_return_ends_the_process() {
    let program = |world: &World| {
        let (_sender, receiver) = std::sync::mpsc::channel::<()>();
        (world.my_pe() == 2).then(|| receiver.recv());
        Ok(world.barrier()?)
    };
    if is_job() {
        be_a_pe(Builder::new().backend(lamellae::Backend::Local).pes(3), program);
    }
    let mut job = Command::new(std::env::current_exe().unwrap());
    job.args(wrapped(&program, 1, &[]).get_args().skip(3)).env("TEST_IS_JOB", "1").stderr(Stdio::piped());
    let job = finish(job.stdout(Stdio::piped()).spawn().unwrap(), b"");
    assert!(job.status.code() == Some(1) && job.stderr.contains("`PE 2` blocked outside the runtime"), "{job:?}");
}

#[test]
fn a_job_starts_with_sigchld_ignored_and_through_the_loader() {
    let program = |world: &World| Ok(world.barrier()?);
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let (maps, mut ignoring) = (std::fs::read_to_string("/proc/self/maps").unwrap(), wrapped(&program, 2, &[]));
    // SAFETY: the closure only makes a system call.
    unsafe { ignoring.pre_exec(|| (libc::signal(libc::SIGCHLD, libc::SIG_IGN), Ok(())).1) };
    let mut loaded = Command::new(maps.split_whitespace().find(|word| word.contains("/ld-")).unwrap());
    loaded.args(ignoring.get_args().skip(2)).envs([("TEST_IS_JOB", "1"), ("LAMELLAE_PES", "2")]).stdout(Stdio::piped());
    for mut command in [ignoring, loaded] {
        let job = finish(command.spawn().unwrap(), b"");
        assert!(job.status.success(), "{job:?}");
        check_finished(&job.stdout, 2);
    }
}

/// PEs that cannot see each other's descriptors meet through files with names.
#[test]
fn pes_that_hide_their_descriptors_share_memory() {
    let program = |world: &World| {
        let has_name = std::fs::read_to_string("/proc/self/maps")?.contains("/dev/shm/lamellae-");
        assert!(has_name && world.all_reduce(1, Sum)? == 3);
        Ok(introduce(world)?)
    };
    if is_job() {
        // SAFETY: these only take rights away from this process.
        assert!(unsafe {
            (libc::getuid() != 0 || libc::setuid(65_534) == 0) && libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
        });
        be_a_pe(Builder::new().backend(lamellae::Backend::Shmem), program);
    }
    let job = finish(wrapped(&program, 3, &[]).spawn().unwrap(), b"");
    assert!(job.status.success(), "{job:?}");
    check_nothing_is_left(&job.stdout, 3);
}

#[test]
fn a_program_that_a_pe_starts_is_a_job_of_its_own() {
    if let Ok(pes) = std::env::var("TEST_INNER") {
        let (builder, pes) = (Builder::new().backend(lamellae::Backend::Shmem), pes.parse().unwrap());
        return assert_eq!(builder.pes(pes).run(|world| world.all_reduce(1, Sum)), Ok(pes));
    }
    let job = observe(Builder::new(), 2, |world| {
        for pes in ["1", "2", "3"] {
            let inner =
                Command::new("sh").args(&SHELLS[1..]).args(std::env::args_os()).env("TEST_INNER", pes).output()?;
            assert!(inner.status.success(), "{inner:?}");
        }
        Ok(world.barrier()?)
    });
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 2);
}

#[test]
fn bound_pes_share_the_processors_out_and_unbound_ones_keep_them_all() {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let allowed = || Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| sched_getaffinity(None).unwrap().is_set(cpu)));
    let program = |world: &World| {
        let shares = world.all_gather_varying(allowed())?;
        let mut all = shares.concat();
        all.sort_unstable();
        println!("processors {all:?}");
        Ok(())
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let (pes, whole) = (allowed().len().min(64), allowed());
    let unbound = Vec::from_iter(whole.iter().flat_map(|&cpu| vec![cpu; pes]));
    for (bind, expected) in [("on", whole), ("off", unbound)] {
        let job = finish(command(&program, pes).env("LAMELLAE_BIND", bind).spawn().unwrap(), b"");
        assert!(job.status.success() && job.stdout.contains(&format!("processors {expected:?}")), "{job:?}");
    }
}
