//! The GPU programs, on the stand-in drivers.

#[path = "../../runtime/tests/suite/launcher.rs"]
#[expect(dead_code, reason = "the other suites use the rest")]
mod launcher;

use std::path::Path;

use launcher::Finished;

fn run(program: &str, pes: usize, arguments: &[&str], variables: &[(&str, &str)]) -> Finished {
    let name = format!("standin-{}-{}", std::process::id(), std::thread::current().name().unwrap());
    let (folder, program) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), Path::new(program));
    let library = std::env::current_exe().unwrap().with_file_name("liblamellae_gpu_standin.so");
    std::fs::create_dir_all(&folder).unwrap();
    for link in ["libcuda.so", "libcuda.so.1", "libamdhip64.so"] {
        std::os::unix::fs::symlink(&library, folder.join(link)).unwrap();
    }
    let mut command = launcher::command("self", program.parent().unwrap(), pes, program);
    command.args(arguments).env("LD_LIBRARY_PATH", &folder).envs(variables.iter().copied());
    let job = launcher::finish(command.spawn().unwrap(), b"");
    std::fs::remove_dir_all(folder).unwrap();
    job
}

#[test]
fn halo_matches_its_serial_run() {
    // The stand-in only looks for the kernel's name in an image.
    let image = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/halo/diffuse.hip");
    for (pes, shortcut) in [(1, "on"), (2, "on"), (3, "on"), (3, "off")] {
        for (driver, arguments) in [("cuda", &["300", "20"][..]), ("hip", &["1", "20", image])] {
            let variables = [("LAMELLAE_GPU", driver), ("LAMELLAE_NODE_SHORTCUT", shortcut)];
            let job = run(env!("CARGO_BIN_EXE_halo"), pes, arguments, &variables);
            // The stand-in for HIP has a host data path, which a kernel cannot flush.
            let stores = (driver, shortcut) == ("cuda", "on");
            assert_matches(&job, if stores { "with signals from the kernel" } else { "with signals after copies" });
        }
    }
    assert_matches(&run(env!("CARGO_BIN_EXE_halo"), 3, &["1", "20"], &[]), "with signals from the kernel");
    assert_matches(&run(env!("CARGO_BIN_EXE_halo"), 3, &["--copies", "300", "20"], &[]), "with signals after copies");
}

/// The threads' streams are more than can wait at once.
#[test]
fn halo_runs_on_more_threads_than_the_driver_has_queues() {
    let variables = [("LAMELLAE_BACKEND", "local"), ("STANDIN_DEVICES", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "3")];
    assert_matches(&run(env!("CARGO_BIN_EXE_halo"), 5, &["300", "50"], &variables), "with signals from the kernel");
}

fn assert_matches(job: &Finished, how: &str) {
    let says_both = job.stdout.contains(how) && job.stdout.ends_with("matches the serial run\n");
    assert!(job.status.success() && says_both, "{job:?}");
}

#[test]
fn halo_uses_barriers_if_it_is_told_to_or_has_no_signals() {
    let halo = env!("CARGO_BIN_EXE_halo");
    assert_matches(&run(halo, 3, &["--barriers", "300", "20"], &[]), "with barriers");
    assert_matches(&run(halo, 2, &["300", "20"], &[("STANDIN_NO_SIGNALS", "1")]), "with barriers");
    assert_matches(&run(halo, 2, &["300", "20"], &[("CUDA_DEVICE_MAX_CONNECTIONS", "1")]), "with barriers");
}

#[test]
#[cfg(feature = "cudarc")]
fn cudarc_buffers_go_round_the_ring() {
    for (pes, shortcut) in [(1, "on"), (3, "on"), (2, "off")] {
        let job = run(env!("CARGO_BIN_EXE_beside_cudarc"), pes, &[], &[("LAMELLAE_NODE_SHORTCUT", shortcut)]);
        assert!(job.status.success() && job.stdout.contains("values between cudarc buffers"), "{job:?}");
    }
}

#[test]
fn halo_says_when_there_is_no_gpu() {
    let job = run(env!("CARGO_BIN_EXE_halo"), 2, &[], &[("STANDIN_DEVICES", "0")]);
    assert!(job.status.code() == Some(1) && job.stderr.contains("cannot use a GPU: no GPU number 0"), "{job:?}");
}

#[test]
fn the_benchmarks_print_the_bare_driver_beside_each_figure() {
    let job = run(env!("CARGO_BIN_EXE_bench"), 2, &["--scale", "1000", "gpu_put8", "gpu_putbw"], &[]);
    let names: Vec<_> = job.stdout.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(job.status.success() && names == ["gpu_put8", "gpu_put8_bare", "gpu_putbw", "gpu_putbw_bare"], "{job:?}");
}
