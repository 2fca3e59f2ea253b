//! Builds the C and C++ programs beside this file against an installed library, and runs them as jobs.
//!
//! `TEST_OPENSHMEM` is the folder that `cargo xtask install-openshmem` filled. `TEST_PES` lists the sizes of the jobs,
//! `TEST_LAUNCHER` may be `hydra` or `openmpi`, `TEST_WRAPPER` is given each PE's command, and `TEST_NETWORK` names a
//! backend that must carry the traffic.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::Duration;

const WARNINGS: &str = "-Wall -Wextra -Wno-misleading-indentation -Werror";

fn installed() -> PathBuf {
    std::env::var_os("TEST_OPENSHMEM").expect("not run: set TEST_OPENSHMEM to the installed library").into()
}

fn sizes() -> Vec<usize> {
    std::env::var("TEST_PES").unwrap_or("2".into()).split(',').map(|pes| pes.parse().unwrap()).collect()
}

/// Runs a shell command in the folder of the test programs, with the library's tools first on the path.
fn shell(script: &str) -> Output {
    let path = format!("{}/bin:{}", installed().display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("timeout");
    command.args(["-k", "5", "180", "sh", "-c", script]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests"));
    command.env("PATH", path).env("PKG_CONFIG_PATH", installed().join("lib/pkgconfig")).output().unwrap()
}

fn texts(output: &Output) -> [String; 2] {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

fn succeed(script: &str) -> String {
    let output = shell(script);
    assert!(output.status.success(), "`{script}` ended with {}: {:#?}", output.status, texts(&output));
    texts(&output)[0].clone()
}

/// Makes the program `name` with `command`, unless that has been done since the library was installed.
fn build_with(name: &str, source: &str, command: &str) -> String {
    static BUILDING: Mutex<()> = Mutex::new(());
    let (_alone, program) = (BUILDING.lock(), Path::new(env!("CARGO_TARGET_TMPDIR")).join(name).display().to_string());
    let inputs = [source, "check.h", &installed().join("bin/oshrun").display().to_string()]
        .map(|input| format!("[ {program} -nt {input} ]"));
    succeed(&format!("{} || {command} {WARNINGS} -o {program}", inputs.join(" && ")));
    program
}

fn build(name: &str) -> String {
    build_with(name, &format!("{name}.c"), &format!("oshcc -std=gnu11 -O1 {name}.c"))
}

fn has_own_launcher() -> bool {
    !matches!(std::env::var("TEST_LAUNCHER").as_deref(), Ok("hydra" | "openmpi"))
}

fn job(pes: usize, words: &str) -> String {
    let launcher = match std::env::var("TEST_LAUNCHER").as_deref() {
        // The emulated hosts of `xtask/rdma` name their own interface.
        Ok("hydra") => "mpiexec.hydra -iface ${HYDRA_IFACE:-lo}",
        Ok("openmpi") => "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
        _ => "oshrun",
    };
    format!("{launcher} -np {pes} $TEST_WRAPPER {words}")
}

fn passes(program: &str, case: &str) {
    for pes in sizes() {
        assert_eq!(succeed(&job(pes, &format!("{program} {case}"))), "done\n", "{case} on {pes} PEs");
    }
}

macro_rules! cases {
    ($($test:ident: $program:ident $case:ident;)*) => {$(
        #[test]
        fn $test() {
            passes(&build(stringify!($program)), stringify!($case));
        }
    )*};
}

cases! {
    puts_and_gets_of_every_shape_arrive: one_sided transfers;
    atomics_lose_no_update: one_sided atomics;
    signals_follow_their_data_and_waits_compare_by_type: one_sided waits;
    threads_share_locks_and_any_number_of_contexts: one_sided threads;
    threads_may_be_cancelled_and_may_call_as_they_exit: one_sided leavers;
    collectives_on_teams_and_active_sets_give_the_right_elements: collectives teams;
    broadcasts_in_a_row_reach_a_slow_pe: collectives broadcasts;
    operators_keep_the_precision_and_sign_of_their_types: collectives operators;
    threads_use_one_active_set_at_once: collectives threads;
    the_heap_grows_and_keeps_its_blocks_apart: process heap;
    globals_survive_threads_forks_and_the_end: process globals;
    exit_handlers_can_use_the_library: process at_exit;
    the_librarys_threads_take_no_signal: process signals;
    start_pes_needs_no_finalize: process start_pes;
}

/// The addresses of PEs from the 129th on are kept apart.
#[test]
#[ignore = "starts 130 processes"]
fn transfers_reach_every_pe_of_a_wide_host() {
    assert_eq!(succeed(&job(130, &format!("{} transfers", build("one_sided")))), "done\n");
}

#[test]
fn cxx_has_overloads_and_a_tool_can_replace_a_routine() {
    passes(&build_with("profiled", "profiled.cpp", "oshc++ -std=c++11 -pedantic profiled.cpp"), "");
}

#[test]
#[ignore = "needs MPICH's headers and launcher"]
fn mpi_shares_the_launcher() {
    let program = build_with("beside_mpi", "beside_mpi.c", "LAMELLAE_CC=mpicc.mpich oshcc beside_mpi.c");
    ["MS-sm", "MS-ms", "SM-sm", "SM-ms", "MS-m"].into_iter().for_each(|order| passes(&program, order));
}

#[test]
fn the_network_carries_the_traffic_that_it_is_meant_to() {
    let output =
        shell(&format!("LAMELLAE_STATS=on SHMEM_DEBUG=1 {}", job(2, &format!("{} transfers", build("one_sided")))));
    let ([printed, report], backend) = (texts(&output), std::env::var("TEST_NETWORK").unwrap_or("shmem".into()));
    assert!(printed == "done\n" && report.contains(&format!("PE 1 of 2 uses {backend},")), "{report}");
    let carried =
        report.lines().find_map(|line| line.split_once("the backend carried ")?.1.split(' ').next()?.parse().ok());
    assert!(backend == "shmem" || carried > Some(3 << 20), "{report}");
}

#[test]
fn installed_library_writes_each_line_at_once() {
    // Each write to such a socket arrives as one message.
    let (writes, stderr) = UnixDatagram::pair().unwrap();
    let mut command = Command::new("timeout");
    command.args(["180", &build("process"), "heap"]).envs([("SHMEM_INFO", "1"), ("SHMEM_DEBUG", "1")]);
    let mut child = command.stdout(Stdio::null()).stderr(OwnedFd::from(stderr)).spawn().unwrap();
    writes.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let (mut lines, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        let status = child.try_wait().unwrap();
        while let Ok(len) = writes.recv(&mut buffer) {
            lines.push(String::from_utf8_lossy(&buffer[..len]).into_owned());
        }
        if let Some(status) = status {
            assert!(status.success() && lines.iter().any(|line| line.contains("is done")), "{lines:?}");
            return assert!(lines.iter().all(|line| line.len() > 1 && line.ends_with('\n')), "{lines:?}");
        }
    }
}

#[test]
fn installed_static_library_and_pkg_config_serve_a_plain_compiler() {
    let flags = "$(pkg-config --cflags --libs lamellae-openshmem)";
    passes(&build_with("plain", "process.c", &format!("cc -no-pie process.c {flags}")), "again");
    let archive = installed().join("lib/liblamellae-openshmem.a");
    let command = format!("cc process.c $(pkg-config --cflags lamellae-openshmem) {} -lm", archive.display());
    let program = build_with("static", "process.c", &command);
    ["globals", "again"].into_iter().for_each(|case| passes(&program, case));
    assert_eq!(succeed(&format!("{program} globals && LAMELLAE_PES=3 {program} heap")), "done\ndone\n");
}

#[test]
fn installed_headers_name_only_routines_that_link() {
    let declared = succeed(
        "echo '#include <pshmem.h>' | oshcc -std=c89 -pedantic -Wno-long-long -Werror -E -P -xc - | grep noplt",
    );
    let heads = declared.lines().filter_map(|line| line.rsplit_once('(')?.0.rsplit([' ', '*']).next());
    let names = BTreeSet::from_iter(heads);
    let exported = succeed(&format!("nm -D --defined-only -j {}/lib/liblamellae-openshmem.so", installed().display()));
    assert!(names.len() > 3400 && names == exported.lines().collect(), "{} are declared", names.len());

    let source = format!("{}/names.c", env!("CARGO_TARGET_TMPDIR"));
    let list: String = names.iter().map(|name| format!("(void (*)(void)){name},\n")).collect();
    std::fs::write(
        &source,
        format!("#include <pshmem.h>\nvoid (*all[])(void) = {{{list}}};\nint main(void) {{ return !all[0]; }}\n"),
    )
    .unwrap();
    succeed(&build_with("names", &source, &format!("oshcc -std=c99 -pedantic {source}")));
}

#[test]
fn global_exit_ends_busy_pes_with_its_status_and_their_output() {
    for (pes, status) in sizes().into_iter().flat_map(|pes| [(pes, 0), (pes, 5)]) {
        let output = shell(&job(pes, &format!("{} global_exit {status}", build("process"))));
        let [printed, errors] = texts(&output);
        assert_eq!(output.status.code(), Some(status), "{errors}");
        assert_eq!(
            (printed.matches("unfinished line").count(), printed.matches("handler ran").count()),
            (pes, 1),
            "{printed}"
        );
        assert_eq!(errors.matches("lamellae: ").count(), usize::from(status != 0), "{errors}");
    }
}

#[test]
fn a_mistake_ends_the_job_with_one_message_that_names_the_call() {
    for (case, expected) in [
        ("bad_pe", &["PE 1 failed: `shmem_long_p`: there is no PE 2 in a team of 2"][..]),
        ("negative_pe", &["`shmem_getmem`: there is no PE -1"]),
        ("not_symmetric", &["`shmem_long_put`: `dest` is", "not symmetric"]),
        ("too_long", &["`shmem_long_get`", "past the end"]),
        ("overflow", &["`shmem_long_put`", "overflow"]),
        ("misaligned", &["`shmem_int_atomic_inc`", "aligned to its 4 bytes"]),
        ("double_free", &["`shmem_free`", "free already"]),
        ("stale_context", &["`shmem_ctx_long_p`", "destroyed"]),
        ("bad_cmp", &["`shmem_long_test`: `cmp` is 77"]),
        ("outside_set", &["`shmem_barrier`: this PE is not in the active set"]),
        ("not_held", &["`shmem_clear_lock`: this PE does not hold"]),
        ("types", &["mismatched", "PE 0 called `shmem_double_sum_reduce`", "PE 1 called `shmem_long_sum_reduce`"]),
        ("sizes", &["`shmem_malloc` (size 8", "`shmem_malloc` (size 9"]),
        ("roots", &["`shmem_broadcast64` (bytes 8, root 0)", "root 1"]),
        ("lengths", &["`shmem_broadcast64` (bytes 8, root 0)", "(bytes 16, root 0)"]),
        ("no_root", &["`shmem_broadcast64` (bytes 8, root 0)", "(bytes 8, root 1)"]),
        ("skips_broadcast", &["`shmem_broadcast64` (bytes 8, root 0)", "`shmem_barrier_all`"]),
        ("team_roots", &["mismatched", "broadcast"]),
        ("skips_barrier", &["`shmem_barrier_all`", "`shmem_finalize`"]),
        ("returns_early", &["`shmem_barrier_all`", "PE 1 called `exit`"]),
        ("deadlock", &["deadlock", "`shmem_long_wait_until`", "`shmem_barrier_all`"]),
        ("held_twice", &["deadlock", "`shmem_set_lock` for a lock that this PE holds"]),
        ("crash", &["PE 1 was killed by SIGSEGV"]),
        ("signal", &["PE 1 was killed by SIGSEGV"]),
    ] {
        // Other launchers report a crash in their own words, and show the message of every PE that has found a mismatch.
        if !has_own_launcher() && expected[0].contains("SIGSEGV") {
            continue;
        }
        let output = shell(&job(2, &format!("{} {case}", build("faults"))));
        let [printed, errors] = texts(&output);
        assert!(output.status.code().is_some_and(|code| ![0, 124].contains(&code)), "{case}: {}", output.status);
        assert!(expected.iter().all(|part| errors.contains(part)) && !errors.contains(".rs:"), "{case}: {errors}");
        assert!(
            !has_own_launcher() || (&*printed, errors.matches("lamellae: ").count()) == ("so far\n", 1),
            "{case}: {errors}"
        );
    }
}

#[test]
fn a_put_from_a_wild_pointer_is_blamed_on_its_caller() {
    let output = shell(&job(2, &format!("{} bad_source", build("faults"))));
    let [_, errors] = texts(&output);
    assert!(output.status.code().is_some_and(|code| ![0, 124].contains(&code)), "{}", output.status);
    // Over TCP it may be the kernel that reads the source.
    let causes = ["PE 1 was killed by SIGSEGV", "its buffer on PE 1 is not valid memory"];
    assert!(!has_own_launcher() || causes.iter().any(|cause| errors.contains(cause)), "{errors}");
    assert!(!errors.contains("PE 0 failed: an operation"), "{errors}");
}

#[test]
fn installed_library_refuses_early_calls_and_bad_variables() {
    let program = build("faults");
    for (script, expected) in [
        (format!("{program} before_init"), "`shmem_barrier_all`: the library is not initialized"),
        (format!("SMA_SYMMETRIC_SIZE=lots {program} none"), "`shmem_init`: SMA_SYMMETRIC_SIZE is \"lots\""),
        (format!("{program} not_held"), "PE 0 failed: `shmem_clear_lock`"),
    ] {
        let output = shell(&script);
        assert!(output.status.code() == Some(1) && texts(&output)[1].contains(expected), "{:?}", texts(&output));
    }
    let output =
        shell(&format!("oshrun -np 2 -x SHMEM_INFO=1 -x SHMEM_SYMMETRIC_SIZE=.5t --oversubscribe {program} none"));
    assert!(output.status.success() && texts(&output)[1].matches("OpenSHMEM 1.5").count() == 1, "{:?}", texts(&output));
}

#[test]
fn installed_launcher_keeps_python_from_holding_its_output_back() {
    for (setting, expected) in [("-u PYTHONUNBUFFERED", "1\n"), ("PYTHONUNBUFFERED=", "\n")] {
        assert_eq!(texts(&shell(&format!("env {setting} oshrun -np 1 printenv PYTHONUNBUFFERED")))[0], expected);
    }
}
