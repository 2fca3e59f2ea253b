//! Our own launcher, start-up, shared memory's limits, and jobs inside one process.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use lamellae::{Backend, Builder, Collective, Error, Sum, World};
use lamellae_core::bootstrap::Pmi;
use lamellae_core::{Bootstrap, CommProgress, conformance};
use lamellae_shmem::{Options, Shmem};
use rustix::process::{Resource, Rlimit, Signal, kill_process, setrlimit};

use crate::concurrent::foreign_block_on;
use crate::harness::{be_a_pe, command, is_job, observe};
use crate::launcher::{Finished, finish, pe_counts};
use crate::patterns::drop_late;

fn lamellae_run(arguments: &[&str], input: &[u8]) -> Finished {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lamellae-run"));
    finish(
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
        input,
    )
}

#[test]
fn shared_memory_and_pmi_conform_between_processes() {
    let test = || ();
    if is_job() {
        let pmi = Pmi::from_env().unwrap().unwrap();
        let all = pmi.all_gather(&vec![pmi.rank() as u8; 3000 * pmi.rank()], &mut || ()).unwrap();
        assert!(all.iter().enumerate().all(|(rank, bytes)| *bytes == vec![rank as u8; 3000 * rank]));
        assert_eq!(
            conformance::run(&Shmem::open(&pmi, &Options::default()).unwrap()).unwrap().not_run,
            ["registered memory"]
        );
        return pmi.finalize().unwrap();
    }
    for pes in pe_counts() {
        let job = finish(command(&test, pes).spawn().unwrap(), b"");
        assert!(job.status.success() && job.stdout.matches("1 passed").count() == pes, "{job:?}");
    }
}

#[test]
fn arguments_input_and_status_pass_through() {
    let script = r#"echo "$PMI_RANK [$1] [$2] $(cat)""#;
    let job = lamellae_run(&["-n", "2", "sh", "-c", script, "sh", "a  b", "-n"], b"typed");
    let mut lines: Vec<_> = job.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!((lines, job.status.code()), (vec!["0 [a  b] [-n] typed", "1 [a  b] [-n] "], Some(0)));
    let job = lamellae_run(&["-n", "3", "sh", "-c", r#"[ "$PMI_RANK" = 2 ] && exit 7; exec sleep 100"#], b"");
    assert_eq!((job.status.code(), job.stderr.as_str()), (Some(7), "lamellae: PE 2 exited with status 7\n"));
}

#[test]
fn a_status_chosen_after_the_job_passes_through() {
    let test = || ();
    if is_job() {
        std::process::exit(lamellae::run(|world| Ok::<_, Error>(5 * world.my_pe() as i32)).unwrap());
    }
    assert_eq!(finish(command(&test, 2).spawn().unwrap(), b"").status.code(), Some(5));
}

#[test]
fn misuse_of_the_launcher_is_explained() {
    for (arguments, status, words) in [
        (&["-n", "0", "true"][..], 2, "from 1 to"),
        (&["true"], 2, "Usage"),
        (&["-n", "2", "/no/such/program"], 127, "/no/such/program"),
    ] {
        let job = lamellae_run(arguments, b"");
        assert!(job.status.code() == Some(status) && job.stderr.contains(words), "{job:?}");
    }
    let info = lamellae_run(&["--info"], b"").stdout;
    assert!(["shmem", "/dev/shm", "LAMELLAE_HEAP_SIZE"].iter().all(|word| info.contains(word)), "{info}");
}

#[test]
fn lines_of_different_pes_do_not_mix() {
    let job = observe(Builder::new(), 3, |world| {
        let letter = [b'A' + world.my_pe() as u8];
        for _ in 0..20 {
            for _ in 0..3 {
                std::io::stderr().write_all(&letter.repeat(30_000))?;
                world.barrier()?;
            }
            eprintln!();
        }
        Ok(std::io::stderr().write_all(&letter.repeat(90_000))?)
    });
    assert!(job.status.success() && job.stderr.lines().count() == 63);
    assert!(job.stderr.lines().all(|line| line == line[..1].repeat(90_000)));
}

/// Dies just after the arenas have been created, when files with names would still have them.
struct Doomed(Pmi, std::sync::atomic::AtomicUsize);

impl Bootstrap for Doomed {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> lamellae_core::Result<Vec<Vec<u8>>> {
        if self.1.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 3 && self.rank() == 1 {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            maps.lines().filter(|line| line.contains("/dev/shm/")).for_each(|line| println!("{line}"));
            kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        self.0.all_gather(mine, idle)
    }

    fn abort(&self, status: u8, message: &str) {
        self.0.abort(status, message);
    }

    fn job_name(&self) -> Option<&str> {
        self.0.job_name()
    }
}

#[test]
fn a_pe_killed_during_start_up_leaves_no_file() {
    let test = || ();
    if is_job() {
        return drop(Shmem::open(&Doomed(Pmi::from_env().unwrap().unwrap(), 0.into()), &Options::default()));
    }
    let job = finish(command(&test, 3).spawn().unwrap(), b"");
    let files = Vec::from_iter(job.stdout.lines().filter(|line| line.contains("/dev/shm/")));
    assert!(job.status.code() == Some(137) && files.len() == 3, "{job:?}");
    assert!(files.iter().all(|file| file.ends_with("(deleted)")), "{job:?}");
}

/// With no launcher to end the job, the transport itself has to notice, even if it is only ever polled.
#[test]
fn shared_memory_notices_a_dead_process() {
    let test = || ();
    if is_job() {
        let pmi = Pmi::from_env().unwrap().unwrap();
        let transport = Shmem::open(&pmi, &Options::default()).unwrap();
        pmi.finalize().unwrap();
        match pmi.rank() {
            0 => std::process::exit(0),
            1 => return println!("{:?}", transport.barrier()),
            _ => return println!("{:?}", std::iter::repeat_with(|| transport.poll()).find(Result::is_err)),
        }
    }
    let job = finish(command(&test, 3).spawn().unwrap(), b"");
    assert_eq!(job.stdout.matches("PeerFailed { pe: 0").count(), 2, "{job:?}");
}

#[test]
fn start_up_errors_name_their_cause() {
    let program = |_: &World| Ok(());
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let missing = if cfg!(feature = "libfabric") { "a backend in this build" } else { "the `libfabric` feature" };
    for (name, value, words) in [
        ("LAMELLAE_HEAP_SIZE", "lots", "LAMELLAE_HEAP_SIZE is \"lots\", but must be a whole number of bytes"),
        ("LAMELLAE_BACKEND", if cfg!(feature = "libfabric") { "pigeon" } else { "libfabric" }, missing),
        ("LAMELLAE_BACKEND", "local", "for threads of one process"),
    ] {
        let job = finish(command(&program, 3).env(name, value).spawn().unwrap(), b"");
        assert!(!job.status.success() && job.stderr.lines().count() == 1 && job.stderr.contains(words), "{job:?}");
    }
    let job = finish(command(&program, 3).env("LAMELLAE_WORKER", "2").spawn().unwrap(), b"");
    assert_eq!(job.stderr, "lamellae: LAMELLAE_WORKER is not a setting; did you mean LAMELLAE_WORKERS?\n");

    let arguments: Vec<_> = command(&program, 1).get_args().skip(3).map(ToOwned::to_owned).collect();
    let mut cases =
        vec![("SLURM_STEP_NUM_TASKS", "--mpi=pmi2"), ("PALS_LOCAL_SIZE", "--pmi=pmix"), ("PMI_FD", "PMI_RANK")];
    cases.extend((!cfg!(feature = "pmix")).then_some(("PMIX_RANK", "the `pmix` feature")));
    for (name, words) in cases {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let job = finish(
            alone
                .args(&arguments)
                .env("TEST_IS_JOB", "1")
                .env(name, "4")
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
            b"",
        );
        assert!(!job.status.success() && job.stderr.contains(words), "{job:?}");
    }
}

#[test]
fn a_job_fits_itself_into_a_small_address_space() {
    if is_job() {
        setrlimit(Resource::As, Rlimit { current: Some(2 << 30), maximum: None }).unwrap();
    }
    let job = observe(Builder::new(), 4, |world| {
        assert_error!(world.region::<u8>(1 << 30), Error::OutOfMemory { .. }, "ulimit -v");
        // Idle pools are given back, so these fit one after another although they would not together.
        for mebibytes in [100, 110, 120] {
            assert_eq!(world.region::<u8>(mebibytes << 20)?.at(0).get_value(0)?, 0);
        }
        Ok((0..3).try_for_each(|_| drop_late(world, world.region::<u8>(120 << 20)?))?)
    });
    assert!(job.status.success(), "{job:?}");
}

/// The peak, less the pages of files. A kernel with large folios maps tens of megabytes of this binary, used or not.
pub fn resident_kib() -> usize {
    let mut status = String::new();
    std::fs::File::open("/proc/self/status").unwrap().read_to_string(&mut status).unwrap();
    let field = |name| status.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap();
    field("VmHWM:") - field("RssFile:")
}

message!(Forward(bytes: lamellae::Bytes, hops: u8) -> () = |world| match hops.checked_sub(1) {
    Some(hops) => world.send((world.my_pe() + 1) % world.num_pes(), Forward(bytes, hops)).unwrap(),
    None => (0..bytes.len() / 64).for_each(|_| std::hint::spin_loop()),
});

#[test]
fn floods_use_flat_memory() {
    let job = observe(Builder::new(), 3, |world| {
        for len in [100, 200_000] {
            let bytes = lamellae::Bytes::from(vec![1; len]);
            (0..300_000_000 / len)
                .take_while(|_| world.my_pe() == 0)
                .try_for_each(|_| world.send(1, Forward(bytes.clone(), 1)))?;
            world.quiesce()?;
            // A slow receiver lets handlers queue 32 MiB, for which the staging heap doubles up to 64 MiB.
            assert!(resident_kib() < 80 << 10, "{} KiB after 300 MB of {len}-byte messages", resident_kib());
        }
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn a_map_is_copied_under_its_guard_in_flat_memory() {
    let job = observe(Builder::new().backlog_limit(8 << 20), 2, |world| {
        let (from, to) = (world.distributed_map::<usize, ()>()?, world.distributed_map()?);
        (0..20_000).filter(|_| world.my_pe() == 0).try_for_each(|key| from.insert(key, ()))?;
        from.count()?;
        // This one's handler needs the guard that the other PE is about to take, or has.
        let other = (0..).find(|key| from.owner(key) != world.my_pe()).unwrap();
        let (guard, mut look_up) = (from.local(), None);
        for (done, key) in guard.keys().enumerate() {
            to.insert(key % 100, lamellae::Bytes::from(vec![1; 10_000]))?;
            look_up = look_up.or_else(|| (done == 100).then(|| from.get_async(other)));
        }
        drop(guard);
        assert_eq!((look_up.unwrap().wait()?, to.count()?), (Some(()), 100));
        assert!(resident_kib() < 64 << 10, "{} KiB after 100 MB of writes", resident_kib());
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn a_parallel_loop_under_the_guard_of_a_map_may_write_to_it() {
    use rayon::prelude::*;

    let job = observe(Builder::new(), 2, |world| {
        let (map, len) = (world.distributed_map::<u64, u64>()?, 200_000);
        map.batch_insert((0..len).map(|key| (key, 0)))?;
        map.count()?;
        let guard = map.local();
        guard.par_iter().filter(|entry| *entry.0 < len).try_for_each(|(key, _)| map.insert(key + len, *key))?;
        drop(guard);
        assert_eq!((map.count()?, map.get(len + 7)?), (2 * len as usize, Some(7)));
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn a_key_whose_hash_differs_between_processes_is_an_error() {
    #[derive(PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    struct Salted(u32);
    impl std::hash::Hash for Salted {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            (self.0, std::process::id()).hash(state);
        }
    }

    let job = observe(Builder::new(), 3, |world| {
        for only_own in [false, true] {
            let map = world.distributed_map()?;
            let keys = (0..1000).map(Salted).filter(|key| !only_own || map.owner(key) == world.my_pe());
            keys.filter(|_| world.my_pe() == 0).try_for_each(|key| map.insert(key, ()))?;
            assert_error!(map.count(), Error::Decode(_) | Error::InvalidArgument(_), "the `Hash` of", "Salted");
        }
        let map = world.distributed_map::<_, ()>()?;
        let far = (0..).map(Salted).find(|key| map.owner(key) != world.my_pe()).unwrap();
        assert_error!(map.get(far), Error::Decode(_), "the `Hash` of", "Salted");
        assert_error!(map.batch_get((0..1000).map(Salted)), Error::Decode(_), "the `Hash` of", "Salted");
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn a_waiting_pe_sleeps() {
    let job = observe(Builder::new(), 2, |world| {
        let used = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let (flag, before) = (world.region::<u32>(1)?, used());
        let pause = || std::thread::sleep(Duration::from_millis(if world.my_pe() == 1 { 500 } else { 0 }));
        pause();
        world.barrier()?;
        pause();
        flag.at(0).add(0, 1)?;
        flag.at(1).add(0, 1)?;
        flag.local().wait_until(0, |flag| flag == 2)?;
        assert!(Duration::try_from(used() - before)? < Duration::from_millis(250), "it spun");
        assert!(world.collective_avail(Collective::Barrier) && world.collective_avail(Collective::AllToAll));
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
}

#[test]
fn handles_that_outlive_the_job_give_errors() {
    let program =
        |world: &World| Ok::<_, Error>((world.clone(), world.region::<u64>(1)?, world.darc(5)?, world.context()?));
    let (world, region, darc, context) = Builder::new().log(lamellae::LogLevel::Off).run(program).unwrap();
    assert_eq!(*darc, 5);
    assert_error!(region.at(0).put_value(0, 1), Error::Closed);
    assert_error!(region.local().wait_until(0, |_| false), Error::Closed);
    assert_error!(world.send(0, Forward(Default::default(), 0)), Error::Closed);
    assert_error!(world.barrier_async().wait(), Error::Closed);
    assert_error!(world.all_reduce(1, Sum), Error::Closed);
    assert_error!(world.one_sided_region::<u8>(1), Error::Closed);
    assert_error!(context.quiet(), Error::Closed);
    assert_error!(
        lamellae::run(|next| next.broadcast_value(0, Some(darc.clone())).map(drop)),
        Error::Encode(_),
        "earlier job"
    );
}

#[test]
fn threads_as_pes_report_the_first_failure() {
    let run = |program: fn(&World) -> anyhow::Result<()>| Builder::new().backend(Backend::Local).pes(3).run(program);
    let error = run(|world| if world.my_pe() == 2 { bail!("no luck") } else { Ok(world.barrier()?) }).unwrap_err();
    assert_eq!(error.to_string(), "PE 2 failed: no luck");
    let panicking =
        |world: &World| if world.my_pe() == 1 { std::panic::resume_unwind(Box::new(7)) } else { Ok(world.barrier()?) };
    assert_eq!(std::panic::catch_unwind(|| run(panicking)).unwrap_err().downcast_ref(), Some(&7));
}

#[test]
fn an_embedded_job_fails_futures_on_another_executor() {
    let mut transports = Shmem::local(2, &Options::default()).unwrap().into_iter();
    let (first, second) = (transports.next().unwrap(), transports.next().unwrap());
    let (sender, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        sender.send(Builder::new().run_on(Arc::new(first), |world| foreign_block_on(world.barrier_async())))
    });
    let fail = |_: &World| {
        std::thread::sleep(Duration::from_millis(100));
        Err::<(), _>(Error::Forked)
    };
    assert_error!(Builder::new().run_on(Arc::new(second), fail), Error::Forked);
    assert_error!(outcome.recv_timeout(Duration::from_secs(60)).unwrap(), Error::PeerFailed { pe: 1, .. });
}
