//! The rows of the test matrix. The default run has to stay under 40 minutes on two slow cores; the rest is `long`.

use crate::api;
use crate::needs::{
    AARCH64, API_TOOLCHAIN, C_COMPILERS, GPU, HIP_HEADERS, HYDRA, LIBFABRIC, MICROMAMBA, NAMESPACES, NFTABLES, NUMPY,
    Need, PIP, ROFI, UCX, VALGRIND,
};
use crate::row::Row;
use crate::{openshmem, rdma_rows, startup};

/// The features that take a system library.
pub const NETWORKS: &[(&str, Need)] = &[("libfabric", LIBFABRIC), ("ucx", UCX), ("rofi", ROFI)];
/// The other features of `lamellae`.
const OTHER_FEATURES: &[&str] = &["shmem", "pmix", "gpu", "tokio", "files", "grid", "raw"];
/// The tests that hold on every backend and under every launcher of processes.
pub const EVERYTHING: &str = "portable:: concurrent:: faults:: launched::";
/// A sample of those, for rows that differ from another only in how the PEs find or reach each other.
pub const SAMPLE: &str = "portable::ordering:: portable::teams:: portable::maps:: faults::a_pe_ launched::";
const RANDOM: &str = "random::programs_of_real";
const ROUTED: &str = "LAMELLAE_ROUTING=on";
pub const RUN: &str = "lamellae-run";

/// The runtime's and the examples' tests, in one build.
pub struct Build {
    features: String,
}

impl Build {
    /// Runs the modules or tests of the suite that `filters` name.
    pub fn suite(&self, filters: &str) -> String {
        self.test(&format!("--test suite --test programs -- {filters}"))
    }

    pub fn test(&self, arguments: &str) -> String {
        format!("cargo test -q -p lamellae -p lamellae-examples --features '{}' {arguments}", self.features)
    }
}

/// The network features whose libraries are installed.
pub fn networks() -> Vec<&'static str> {
    NETWORKS.iter().filter(|(_, need)| need.is_met()).map(|(feature, _)| *feature).collect()
}

pub fn rows() -> Vec<Row> {
    // Every row that takes a feature shares this build, which has each network whose library is installed.
    let full = Build { features: [&networks(), OTHER_FEATURES].concat().join(" ") };
    let groups = [one_host, startup::rows, libfabric, ucx, rofi, gpu, rdma_rows::rows];
    lints().into_iter().chain(groups.iter().flat_map(|group| group(&full))).chain(openshmem::rows()).collect()
}

fn lints() -> Vec<Row> {
    let all: Vec<_> = NETWORKS.iter().map(|(_, need)| *need).collect();
    let alone = |feature: &str| {
        let command = format!("cargo clippy -q -p lamellae --no-default-features --features {feature} -- -D warnings");
        Row { long: feature != "libfabric", ..Row::new(format!("clippy, {feature} alone"), command) }
    };
    let mut rows = vec![
        Row::new("rustfmt", "cargo fmt --all --check"),
        Row::new("imports follow the layers", "cargo xtask layers"),
        Row::new("clippy, default features", "cargo clippy -q --all-targets -- -D warnings"),
        Row::new("clippy, all features", "cargo clippy -q --workspace --all-features --all-targets -- -D warnings")
            .needs(&all),
        Row::new("rustdoc", format!("RUSTDOCFLAGS='-D warnings' cargo {}", api::DOCUMENT)).needs(&all),
        Row::new("the public API against its listing", "cargo xtask api").needs(api::NEEDS),
    ];
    rows.extend(NETWORKS.iter().map(|(feature, need)| alone(feature).needs(&[*need])));
    rows.push(Row::new(
        "a missing library's package is named",
        "ROFI_DIR=/nonexistent cargo check -q -p lamellae-rofi-sys 2>&1 | grep 'cargo xtask setup rofi' && \
         export PKG_CONFIG_LIBDIR=/nonexistent PKG_CONFIG_PATH= && \
         cargo check -q -p lamellae-libfabric-sys 2>&1 | grep 'Install `libfabric-dev`' && \
         cargo check -q -p lamellae-ucx-sys 2>&1 | grep 'Install `libucx-dev`'",
    ));
    rows.extend(OTHER_FEATURES.iter().map(|feature| alone(feature)));
    rows
}

fn one_host(full: &Build) -> Vec<Row> {
    let plain = Build { features: String::new() };
    let fuzzed = "cargo test -q --lib --test suite -- damaged only_what_was_encoded";
    // The sparse arenas have to fit in valgrind's address space, and a leak check would read every page of them.
    let valgrind = "ulimit -v 33554432; \
        TEST_WRAPPER=valgrind VALGRIND_OPTS='-q --error-exitcode=9 --fair-sched=yes --leak-check=no'";
    let portable = "RUSTFLAGS='--cfg lamellae_portable -C debug-assertions=off' CARGO_TARGET_DIR=target/portable";
    let emulated = "xtask/aarch64 -p lamellae-core -p lamellae-shmem -p lamellae --lib --test suite -- \
        portable:: assembly_and_portable both_ways";
    let small_shm = "unshare --mount sh -c 'mount -t tmpfs -o size=64M tmpfs /dev/shm && exec \"$@\"' sh";
    // Only the files are there, so nothing is killed if the limit is passed.
    let small_group = "unshare --mount sh -c 'mount -t tmpfs tmpfs /sys/fs/cgroup && (cd /sys/fs/cgroup && mkdir memory && \
        echo 0 > memory.swap.max && echo 268435456 | tee memory.max memory/memory.limit_in_bytes > memory/memory.memsw.limit_in_bytes) && exec \"$@\"' sh";
    vec![
        Row::new(
            "loom: ring, doorbell, buffer hand-over, open lock",
            "export RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR=target/loom && \
             cargo clippy -q -p lamellae-shmem -p lamellae --lib --tests -- -D warnings && \
             cargo test -q -p lamellae-shmem -p lamellae --lib -- ring:: doorbell:: claim:: words::",
        ),
        Row::new("shmem, and the units", "unset TEST_LAUNCHER; cargo test -q").on("1 2 3", RUN),
        Row::new("shmem, a sample", plain.suite(SAMPLE)).on("8", RUN),
        Row::new("shmem", plain.suite(EVERYTHING)).on("5 8", RUN).long(),
        Row::new("programs that must not compile", "cargo test -q -p lamellae --test forbidden")
            .needs(&[API_TOOLCHAIN]),
        Row::new("files, with NumPy", plain.suite("--ignored numpy")).on("1 3 4", RUN).needs(&[NUMPY]),
        Row::new("files, a full disk", format!("unshare --mount {}", plain.suite("--ignored files::a_full_disk")))
            .on("3", RUN)
            .needs(&[NAMESPACES]),
        Row::new(
            "shmem, a memory limit",
            format!("TEST_SMALL_GROUP=1 {small_group} {}", plain.suite("memory_runs_out")),
        )
        .on("2", RUN)
        .needs(&[NAMESPACES]),
        embedded("shmem"),
        Row::new("shmem, a sample", plain.suite(SAMPLE)).on("2", "self"),
        Row::new("shmem", plain.suite(EVERYTHING)).on("2 8", "self").long(),
        Row::new("shmem, a sample", plain.suite(&format!("{SAMPLE} pmi_conform"))).on("3", "hydra"),
        Row::new("shmem", plain.suite(EVERYTHING)).on("1 3", "hydra").long(),
        Row::new("shmem, a sample", full.suite(SAMPLE)).on("3", "openmpi"),
        Row::new("shmem", full.suite(EVERYTHING)).on("3", "openmpi").long(),
        Row::new(
            "tokio",
            format!("{} && {}", full.suite("with_tokio:: faults::deadlocks"), full.test("--doc -- Tokio")),
        )
        .on("1 3", RUN),
        Row::new("one binary with every backend", full.suite("networks:: embedded:: fabric::ucx_")).on("2", RUN),
        Row::new(
            "shmem, 64 MiB of /dev/shm",
            format!(
                "TEST_SMALL_SHM=1 {small_shm} {}",
                plain.suite(
                    "--test-threads 1 --include-ignored portable:: launched:: pressure::idle_pools_go_back_before \
                     pressure::collectives_go_on"
                )
            ),
        )
        .on("4", RUN)
        .needs(&[NAMESPACES]),
        Row::new("shmem, 4 GiB transfers, 500 restarts", plain.suite("--ignored slow::")).on("3", RUN).long(),
        Row::new("local", plain.suite("portable:: concurrent::")).on("1 2 5", "threads"),
        Row::new("local", plain.suite("portable:: concurrent::")).on("3 8", "threads").long(),
        Row::new("local and sim, 16 to 600 PEs", plain.suite("--ignored --nocapture scale::")).long(),
        Row::new("sim", plain.suite("portable::")).on("1 2 3", "sim"),
        Row::new("sim", plain.suite("portable::")).on("5 8", "sim").long(),
        Row::new("sim, routed", format!("{ROUTED} {}", plain.suite("portable::"))).on("3", "sim"),
        Row::new("sim, routed", format!("{ROUTED} {}", plain.suite("portable::"))).on("2 5 8", "sim").long(),
        Row::new(
            "sim, routed, 2,000 random programs",
            format!("{ROUTED} TEST_SEEDS=0..2000 {}", plain.suite("random::programs_agree")),
        )
        .long(),
        Row::new("sim, routed, 1,024 PEs", "cargo xtask scale 1024").long(),
        Row::new(
            "sim, 2,000 random programs",
            format!("TEST_SEEDS=200..2200 {}", plain.suite("random::programs_agree")),
        )
        .long(),
        Row::new(
            "sim, 6,600 programs that may deadlock",
            plain.test("--test suite --test cycles -- --ignored thousands_of"),
        )
        .long(),
        Row::new("parsers, 20 times the fuzzing", format!("TEST_FUZZ=20 {fuzzed}")).long(),
        Row::new(
            "shmem, no CPU's own instructions",
            format!("{portable} {}", plain.test("--test suite -- portable::")),
        )
        .on("3", RUN)
        .long(),
        Row::new("local, aarch64 under QEMU", emulated).on("3", "threads").needs(&[AARCH64]).long(),
        Row::new("used from outside: git, packages, install", "cargo xtask check-install").long(),
        Row::new("shmem, valgrind", format!("{valgrind} {}", plain.test("--test suite -- portable::")))
            .on("2", RUN)
            .needs(&[VALGRIND])
            .long(),
    ]
}

/// The variables that send all of a job's traffic through `backend`, and fail a job that moved no bytes through it.
pub fn only(backend: &str) -> String {
    format!("LAMELLAE_BACKEND={backend} LAMELLAE_NODE_SHORTCUT=off TEST_NETWORK={backend}")
}

/// The variables and wrapper for that many hosts, with shared memory inside each and `backend` between them.
fn on_hosts(backend: &str, hosts: usize) -> String {
    format!("LAMELLAE_BACKEND={backend} TEST_NETWORK={backend} xtask/hosts with {hosts}")
}

/// The suite, or a sample of it, on two hosts.
fn mixed(full: &Build, backend: &str, filters: &str) -> Row {
    let (extent, command) = (if filters == EVERYTHING { "" } else { ", a sample" }, on_hosts(backend, 2));
    Row::new(format!("{backend} and shmem mixed, two hosts{extent}"), format!("{command} {}", full.suite(filters)))
        .on("4", RUN)
        .needs(&[NAMESPACES])
}

/// The same with routing, on hosts of two, two and one PE; random programs too; and the tests of gateways.
fn routed(full: &Build, backend: &str, filters: &str) -> Row {
    let (extent, hosts) = (if filters == EVERYTHING { "" } else { ", a sample" }, on_hosts(backend, 3));
    let seeds = if filters == EVERYTHING { "TEST_SEEDS=0..200" } else { "" };
    let (suite, gateways) = (full.suite(&format!("{filters} {RANDOM}")), full.suite("--ignored gateways::"));
    let command = format!("{ROUTED} {seeds} {hosts} {suite} && {hosts} {gateways}");
    Row::new(format!("{backend}, routed, three hosts{extent}"), command).on("5", RUN).needs(&[NAMESPACES])
}

/// The example that has its own runtime, on `backend` alone.
fn embedded(backend: &str) -> Row {
    let command = format!("cargo test -q -p lamellae-embed --no-default-features --features {backend} --test programs");
    Row::new(format!("{backend} embedded in another runtime"), command)
}

fn links(full: &Build, backend: &str) -> Row {
    // ROFI makes all its connections at start-up.
    let skipped = if backend == "rofi" { "--skip a_connection_that" } else { "" };
    let tests = full.suite(&format!("--ignored --test-threads 1 links:: {skipped}"));
    let command = format!("LAMELLAE_NODE_SHORTCUT=off {} {tests}", on_hosts(backend, 2));
    Row::new(format!("{backend}, a cut link and a stopped PE"), command).on("2 4", RUN).needs(&[NAMESPACES, NFTABLES])
}

fn libfabric(full: &Build) -> Vec<Row> {
    let over = |provider: &str, filters: &str| {
        let command = format!("{} LAMELLAE_OFI_PROVIDER={provider} {}", only("libfabric"), full.suite(filters));
        Row::new(format!("libfabric {provider}"), command)
    };
    let default = |filters| Row::new("libfabric default", format!("{} {}", only("libfabric"), full.suite(filters)));
    let rows = [
        Row::new("libfabric alone: conformance, shim, async", "cargo test -q -p lamellae-libfabric"),
        Row::new("libfabric alone, two hosts", "cargo test -q -p lamellae-libfabric --test namespaces -- --ignored")
            .needs(&[NAMESPACES]),
        embedded("libfabric"),
        default(EVERYTHING).on("2", RUN),
        default(EVERYTHING).on("1 3", RUN).long(),
        over("'tcp;ofi_rxm'", EVERYTHING).on("2 3", RUN).long(),
        Row { subject: "libfabric default, a sample".into(), ..default(SAMPLE) }.on("5 8", RUN).long(),
        Row { subject: "libfabric default, 4 GiB transfers, 500 restarts".into(), ..default("--ignored slow::") }
            .on("2", RUN)
            .long(),
        over("shm", EVERYTHING).on("2 3", RUN).long(),
        default(EVERYTHING).on("2", "hydra").long(),
        default("launched::").on("2", "openmpi"),
        mixed(full, "libfabric", SAMPLE),
        mixed(full, "libfabric", EVERYTHING).long(),
        routed(full, "libfabric", EVERYTHING).long(),
        links(full, "libfabric"),
        Row::new(
            "libfabric tcp, gpu stand-ins",
            format!("LAMELLAE_BACKEND=libfabric LAMELLAE_OFI_PROVIDER=tcp {}", full.test("--test gpu")),
        )
        .long(),
    ];
    rows.map(|row| row.needs(&[LIBFABRIC])).into()
}

fn ucx(full: &Build) -> Vec<Row> {
    let over = |transport: &str, subject: &str, filters: &str| {
        let command = format!("{} UCX_TLS={transport},self {}", only("ucx"), full.suite(filters));
        Row::new(format!("ucx {transport}{subject}"), command)
    };
    let alone = Row::new("ucx alone: conformance, lost peers", "cargo test -q -p lamellae-ucx");
    let apart = format!("{} xtask/hosts with 2 {}", only("ucx"), full.suite(EVERYTHING));
    let newest = format!(
        "new=$PWD/target/ucx-1.22 && (test -d $new/lib || micromamba create -q -y -p $new -c conda-forge ucx=1.22) && \
         export LD_LIBRARY_PATH=$new/lib && {} && {} && PKG_CONFIG_PATH=$new/lib/pkgconfig {}",
        over("tcp", "", EVERYTHING).script,
        over("sm", "", EVERYTHING).script,
        alone.script,
    );
    let rows = [
        alone,
        embedded("ucx"),
        over("tcp", "", EVERYTHING).on("3", RUN),
        over("tcp", "", EVERYTHING).on("1 5", RUN).long(),
        over("tcp", ", a sample", SAMPLE).on("8", RUN).long(),
        over("tcp", "", EVERYTHING).on("2", "hydra").long(),
        over("tcp", "", "launched::").on("2", "openmpi"),
        over("tcp", ", 4 GiB transfers, 500 restarts", "--ignored slow::").on("3", RUN).long(),
        over("sm", ", a sample", SAMPLE).on("2", RUN),
        over("sm", "", EVERYTHING).on("1 2 8", RUN).long(),
        Row::new("ucx tcp and sm, two hosts", apart).on("4", RUN).needs(&[NAMESPACES]).long(),
        mixed(full, "ucx", EVERYTHING).long(),
        routed(full, "ucx", SAMPLE),
        routed(full, "ucx", EVERYTHING).long(),
        links(full, "ucx"),
        Row::new(
            "ucx tcp, gpu stand-ins",
            format!("LAMELLAE_BACKEND=ucx UCX_TLS=tcp,self {}", full.test("--test gpu")),
        )
        .long(),
        Row::new("ucx 1.22: tcp, sm, and alone", newest).on("3", RUN).needs(&[MICROMAMBA]).long(),
    ];
    rows.map(|row| row.needs(&[UCX])).into()
}

fn rofi(full: &Build) -> Vec<Row> {
    let over = |subject: &str, variables: &str, filters: &str| {
        Row::new(format!("rofi {subject}"), format!("{} {variables} {}", only("rofi"), full.suite(filters)))
    };
    let alone = |subject: &str, arguments: &str| {
        Row::new(format!("rofi alone{subject}"), format!("cargo test -q -p lamellae-rofi {arguments}")).needs(&[HYDRA])
    };
    let rows = [
        alone(": conformance, refusals, lost peers", ""),
        alone(", 5 and 8 PEs", "--test processes -- --ignored wider").long(),
        over("tcp, a sample", "", &format!("{SAMPLE} portable::regions:: rofi::")).on("2", RUN),
        over("tcp", "", EVERYTHING).on("1 2", RUN).long(),
        over("tcp, a sample", "", SAMPLE).on("5 8", RUN).long(),
        over("tcp", "", "launched::stencil").on("3", "self"),
        over("tcp", "", "faults::a_pe_ launched::").on("2", "hydra"),
        over("tcp", "", EVERYTHING).on("3", "hydra").long(),
        over("net", "FI_PROVIDER=net,ofi_rxm", EVERYTHING).on("2", RUN).long(),
        over("tcp, 4 GiB transfers, 500 restarts", "", "--ignored slow::").on("2", RUN).long(),
        over("is refused", "", "--ignored rofi::").on("2", "openmpi"),
        mixed(full, "rofi", "portable::atomics:: launched::the_soak"),
        mixed(full, "rofi", EVERYTHING).long(),
        routed(full, "rofi", SAMPLE).long(),
        links(full, "rofi").long(),
        Row::new("rofi tcp, gpu stand-ins", format!("LAMELLAE_BACKEND=rofi {}", full.test("--test gpu"))).long(),
    ];
    rows.map(|row| row.needs(&[LIBFABRIC, ROFI])).into()
}

fn gpu(full: &Build) -> Vec<Row> {
    let ignored = |filter: &str| format!("cargo test -q -p lamellae-gpu --lib --test header -- --ignored {filter}");
    // NVIDIA's own packages of `cuda.h` and NVRTC, which need no GPU.
    let with_cuda = "cuda=$PWD/target/cuda-13.5 && (test -d $cuda/nvidia || python3 -m pip install -q --no-deps \
        --target $cuda 'nvidia-cuda-runtime==13.5.76' 'nvidia-cuda-nvrtc==13.5.79') && \
        C_INCLUDE_PATH=$cuda/nvidia/cu13/include LD_LIBRARY_PATH=$cuda/nvidia/cu13/lib";
    vec![
        Row::new("gpu alone, stand-in CUDA and HIP", "cargo test -q -p lamellae-gpu"),
        Row::new("gpu, HIP table against its headers", ignored("hip::")).needs(&[HIP_HEADERS]),
        Row::new("gpu, CUDA table against cuda.h; NVRTC", format!("{with_cuda} {}", ignored("cuda:: nvrtc")))
            .needs(&[C_COMPILERS, PIP]),
        Row::new("gpu, the kernel header on the CPU", ignored("on_the_cpu")).needs(&[C_COMPILERS]),
        Row::new("gpu over shmem and sim, stand-ins", full.test("--test gpu")),
        Row::new(
            "gpu beside cudarc, stand-in",
            "cargo test -q -p lamellae-examples --features cudarc --test gpu cudarc",
        )
        .long(),
        Row::new("gpu, real hardware", "cargo xtask gpu-bundle && target/gpu-bundle/run").needs(&[GPU]),
    ]
}
