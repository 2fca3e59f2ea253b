//! The transport without the runtime. Each test starts this binary again as the PEs of a job, under `mpiexec.hydra`.

use std::process::Command;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use lamellae_core::bootstrap::{Pmi, Threads};
use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, CommInfo, CommMem, CommProgress, CommShutdown, Completion,
    Error, Lane, RemoteSegment, Segment, conformance,
};
use lamellae_rofi::{Options, Rofi};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Runs `program` on each PE of a job of each size. The shell puts `prefix` before the launcher's command.
fn job<F: Fn(&Pmi)>(prefix: &str, sizes: &[usize], program: F) {
    if let Some(pmi) = Pmi::from_env().unwrap() {
        program(&pmi);
        pmi.finalize().unwrap();
        println!("this PE passed");
        std::process::exit(0);
    }
    let test = std::any::type_name::<F>().split("::").nth(1).unwrap();
    for pes in sizes {
        let script = format!("{prefix} timeout -k 5 120 mpiexec.hydra -iface lo -n {pes} \"$@\"");
        let mut command = Command::new("sh");
        command.args(["-c", &script, "sh"]).arg(std::env::current_exe().unwrap());
        let output = command.args(["--exact", test, "--include-ignored", "--nocapture"]).output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && out.matches("this PE passed").count() == *pes, "{pes} PEs:\n{out}\n{err}");
        // A library from ROFI's own build system always says that it cannot find the data segment.
        let complains = err.lines().any(|line| line.contains("[ROFI") && !line.contains("symmetric data segment"));
        assert!(!complains || out.contains("ROFI may complain"), "{err}");
    }
}

fn open(pmi: &Pmi) -> Rofi {
    Rofi::open(pmi, &Options::default()).unwrap()
}

/// The segment that the other PE of a pair passes here.
fn exchange(pmi: &Pmi, rofi: &Rofi, mine: &Segment) -> RemoteSegment {
    let (keys, other) = (pmi.all_gather(&mine.key, &mut || drop(rofi.poll())).unwrap(), 1 - pmi.rank());
    rofi.attach(other, &keys[other]).unwrap()
}

fn conform(pmi: &Pmi, provider: &str) {
    let rofi = open(pmi);
    let chosen = rofi.provider().map(ToString::to_string);
    assert_eq!(chosen, (pmi.size() > 1).then(|| format!("{provider};ofi_rxm on lo")));
    assert_eq!([rofi.caps().once_per_process, rofi.caps().own_startup], [pmi.size() > 1; 2]);
    assert_eq!(conformance::run(&rofi).unwrap().not_run, ["direct pointers", "registered memory", "own collectives"]);
}

#[test]
fn it_conforms_over_tcp() {
    job("FI_PROVIDER=^net", &[1, 2, 3], |pmi| conform(pmi, "tcp"));
}

#[test]
fn it_conforms_over_net() {
    if !lamellae_rofi::providers().unwrap().iter().any(|provider| provider.name.starts_with("net;")) {
        return println!("not run: this libfabric has no `net` provider");
    }
    job("FI_PROVIDER=net,ofi_rxm", &[2], |pmi| conform(pmi, "net"));
}

#[test]
#[ignore = "slow"]
fn it_conforms_in_wider_jobs() {
    job("FI_PROVIDER=^net", &[5, 8], |pmi| conform(pmi, "tcp"));
}

/// `rofi_wait` would return here, because it counts a short put as complete once that has left.
#[test]
fn a_quiet_lasts_until_the_target_has_the_data() {
    job("", &[2], |pmi| {
        let rofi = open(pmi);
        let (link, mine, done) = (Blocking::new(&rofi).unwrap(), rofi.create_segment(8).unwrap(), Completion::new());
        let theirs = exchange(pmi, &rofi, &mine);
        pmi.all_gather(&[], &mut || ()).unwrap();
        if pmi.rank() == 0 {
            // SAFETY: both are inside the segment, which lasts until shutdown.
            unsafe {
                link.put(&theirs, 0, &[7]).unwrap();
                link.update(&theirs, 4, Atomic::new(AtomicType::U32, AtomicOp::Add, 9)).unwrap();
            }
            link.context().quiet(&done).unwrap();
            (0..10_000).for_each(|_| _ = rofi.poll().unwrap());
            assert!(done.status().is_pending(), "the target has not polled");
        }
        pmi.all_gather(&[], &mut || ()).unwrap();
        link.wait(&done).unwrap();
        pmi.all_gather(&[], &mut || drop(rofi.poll())).unwrap();
        // SAFETY: the segment is this long, and nobody is writing it.
        assert_eq!(unsafe { mine.base.unwrap().cast::<[u32; 2]>().read() }, [[0, 0], [7, 9]][pmi.rank()]);
        rofi.shutdown().unwrap();
    });
}

/// ROFI would spin in the call that starts one operation too many.
#[test]
fn a_target_that_does_not_poll_blocks_no_call() {
    job("", &[2], |pmi| {
        let (rofi, source) = (open(pmi), vec![3; 1 << 20]);
        let (link, done) = (Blocking::new(&rofi).unwrap(), Completion::new());
        let theirs = exchange(pmi, &rofi, &rofi.create_segment(source.len()).unwrap());
        pmi.all_gather(&[], &mut || ()).unwrap();
        if pmi.rank() == 0 {
            // SAFETY: the segment is as long as the source, which outlives the quiet.
            let put = |len| unsafe { link.context().try_put(&theirs, 0, source.as_ptr(), len, &done) }.unwrap();
            let taken = [8, source.len()].into_iter().cycle().take(5000).filter(|&len| put(len) > 0).count();
            assert!((2..1024).contains(&taken) && done.status().is_pending(), "it took {taken} puts");
        }
        pmi.all_gather(&[], &mut || ()).unwrap();
        link.quiet().and_then(|()| link.wait(&done)).unwrap();
        rofi.shutdown().unwrap();
    });
}

#[test]
fn a_shared_mapping_can_be_registered() {
    job("", &[2], |pmi| {
        let (rofi, access) = (open(pmi), ProtFlags::READ | ProtFlags::WRITE);
        let link = Blocking::new(&rofi).unwrap();
        // SAFETY: the mapping is never unmapped, and is read only after the put is complete.
        unsafe {
            let base = mmap_anonymous(ptr::null_mut(), 10_000, access, MapFlags::SHARED).unwrap();
            let base = NonNull::new(base.cast::<u8>()).unwrap();
            let mine = rofi.register(base, 10_000).unwrap();
            link.put(&exchange(pmi, &rofi, &mine), 9_999, &[5]).and_then(|()| link.quiet()).unwrap();
            rofi.barrier().unwrap();
            rofi.destroy_segment(mine.id);
            let reused = rofi.create_segment(10_000).unwrap();
            assert_eq!(reused.key[..8], mine.key[..8]);
            assert_eq!([base.add(9_999).read(), reused.base.unwrap().add(9_999).read()], [5, 0]);
        }
        rofi.shutdown().unwrap();
    });
}

#[test]
fn two_adjacent_mappings_cannot_be_registered_as_one() {
    let rofi = Rofi::open(&Threads::group(1)[0], &Options::default()).unwrap();
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the second mapping replaces half of the first, and neither is ever unmapped.
    unsafe {
        let base = mmap_anonymous(ptr::null_mut(), 2 * page, access, MapFlags::SHARED).unwrap();
        mmap_anonymous(base.byte_add(page), page, access, MapFlags::SHARED | MapFlags::FIXED).unwrap();
        let base = NonNull::new(base.cast::<u8>()).unwrap();
        assert!(matches!(rofi.register(base, page + 1), Err(Error::Unsupported(_))));
        rofi.register(base, page).unwrap();
    }
}

/// PE 1 meets its `fate` while PE 0 waits for a get, and PE 0 must hear of it.
fn survive(pmi: &Pmi, fate: impl Fn(&Rofi)) {
    println!("ROFI may complain");
    let rofi = open(pmi);
    let (link, mut buffer) = (Blocking::new(&rofi).unwrap(), vec![0; 1 << 20]);
    let theirs = exchange(pmi, &rofi, &rofi.create_segment(buffer.len()).unwrap());
    if pmi.rank() == 1 {
        link.receive(Lane::Control).unwrap();
        return fate(&rofi);
    }
    link.send(1, Lane::Control, &[]).unwrap();
    // SAFETY: the segment is this long, and a get from a PE that has gone fails.
    let error = std::iter::repeat_with(|| unsafe { link.get(&theirs, 0, &mut buffer) }).find_map(Result::err).unwrap();
    assert!(matches!(error, Error::PeerFailed { pe: 1, .. }), "{error}");
    assert_eq!((link.send(1, Lane::Control, &[]), rofi.shutdown()), (Err(error.clone()), Err(error)));
}

#[test]
fn a_peer_that_exits_is_an_error() {
    job("", &[2], |pmi| {
        survive(pmi, |_| {
            // The launcher would otherwise end the other PE too.
            pmi.finalize().unwrap();
            println!("this PE passed");
            std::process::exit(0);
        });
    });
}

#[test]
fn a_peer_that_gives_up_is_an_error() {
    job("", &[2], |pmi| {
        survive(pmi, Rofi::force_shutdown);
        pmi.all_gather(&[], &mut || ()).unwrap();
    });
}

#[test]
fn it_loads_late_idles_cheaply_and_leaves_no_handler_or_thread() {
    job("", &[2], |pmi| {
        let status = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            Vec::from_iter(
                status
                    .lines()
                    .filter(|line| line.starts_with("SigCgt") || line.starts_with("Threads"))
                    .map(String::from),
            )
        };
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("librofi") && !maps.contains("libfabric.so"));
        let (before, rofi) = (status(), open(pmi));
        let (start, mut rounds) = (Instant::now(), 0);
        while let Some(left) = Duration::from_secs(1).checked_sub(start.elapsed()) {
            rofi.poll().unwrap();
            rofi.arm(&[]).inspect(|&ticket| rofi.sleep(ticket, left));
            rounds += 1;
        }
        assert!(rounds < 300, "it woke {rounds} times");
        assert_eq!(status(), before);
        rofi.shutdown().unwrap();
        assert!(Rofi::open(pmi, &Options::default()).err().unwrap().to_string().contains("only once"));
    });
}

#[test]
fn what_would_crash_or_hang_rofi_is_refused_on_every_pe() {
    job("FI_PROVIDER=shm", &[2], |pmi| {
        let refusal = |change: fn(&mut Options)| {
            let mut options = Options::default();
            change(&mut options);
            Rofi::open(pmi, &options).err().unwrap().to_string()
        };
        assert!(refusal(|_| ()).contains("libfabric offers it nothing"));
        assert!(refusal(|options| options.provider = Some("shm".into())).contains("only on tcp and net"));
        assert!(refusal(|options| options.arena = Some(usize::MAX)).contains("lower LAMELLAE_ROFI_ARENA"));
        setrlimit(Resource::Nofile, Rlimit { current: Some(30), maximum: Some(30) }).unwrap();
        assert!(refusal(|_| ()).contains("ulimit -n"));
    });
}

#[test]
fn several_pes_need_pmi_1() {
    std::thread::scope(|scope| {
        for pe in Threads::group(2) {
            scope.spawn(move || {
                assert!(Rofi::open(&pe, &Options::default()).err().unwrap().to_string().contains("PMI-1"))
            });
        }
    });
}

#[test]
fn a_full_arena_names_its_setting_and_recovers() {
    let mut options = Options::default();
    options.arena = Some(1 << 20);
    let rofi = Rofi::open(&Threads::group(1)[0], &options).unwrap();
    let all = rofi.create_segment(1 << 20).unwrap();
    let error = rofi.create_segment(1).unwrap_err();
    assert!(
        matches!(&error, Error::OutOfMemory { detail, .. } if detail.contains("raise LAMELLAE_ROFI_ARENA")),
        "{error}"
    );
    // SAFETY: nobody uses it.
    unsafe { rofi.destroy_segment(all.id) };
    assert_eq!(rofi.create_segment(1 << 20).unwrap().key, all.key);
}
