//! The library's rows in the test matrix.

use crate::matrix::{NETWORKS, RUN, networks, only};
use crate::needs::{C_COMPILERS, LIBFABRIC, MPICH_HEADERS, NAMESPACES, SOFT_ROCE, UCX};
use crate::row::Row;

const FOLDER: &str = "target/openshmem";

/// The tests that have nothing to do with the launcher or the backend.
const ELSEWHERE: &str = "--skip installed_";

/// A row that installs the library, unless no source has changed since, and runs the tests that `filters` name under `wrapper`.
fn row(subject: &str, wrapper: &str, filters: &str) -> Row {
    let sources = "runtime/src lamellae-* xtask/src Cargo.lock";
    let install = format!(
        "{{ [ -z \"$(find {sources} -newer {FOLDER}/bin/oshrun 2>&1)\" ] || cargo xtask install-openshmem --debug {FOLDER}; }}"
    );
    // The unit tests start no job, so they would fail a wrapper's check that there was traffic.
    let units = if wrapper.is_empty() { "--lib" } else { "" };
    let test =
        format!("cargo test -q -p lamellae-openshmem --features '{}' {units} --test programs", networks().join(" "));
    let script = format!("{install} && TEST_OPENSHMEM=$PWD/{FOLDER} {wrapper} {test} -- {filters}");
    Row::new(format!("openshmem, {subject}"), script).needs(&[C_COMPILERS])
}

pub fn rows() -> Vec<Row> {
    let sample = format!("{ELSEWHERE} --skip a_mistake --skip the_heap");
    let mut rows = vec![
        row("shmem", "", "").on("1 2 3 4", RUN),
        row("shmem, a wide host", "", "--ignored a_wide_host").on("130", RUN),
        row("shmem", "", ELSEWHERE).on("3", "hydra"),
        row("beside MPICH", "UCX_TLS=sm,self", "--ignored mpi_shares").on("3", "hydra").needs(&[MPICH_HEADERS]),
        row("shmem", "", "globals exit start_pes").on("2", "openmpi"),
    ];
    for &(backend, need) in NETWORKS {
        let filters = if backend == "libfabric" { ELSEWHERE } else { &sample };
        rows.push(row(backend, &format!("{} UCX_TLS=tcp,self", only(backend)), filters).on("2", RUN).needs(&[need]));
    }
    let mixed = |backend: &str| {
        let wrapper = format!("LAMELLAE_BACKEND={backend} TEST_NETWORK={backend} xtask/hosts with 2");
        row(&format!("{backend} and shmem mixed, two hosts"), &wrapper, &sample).on("4", RUN).needs(&[NAMESPACES])
    };
    // The emulated hosts would take minutes to compile the programs, so the first row's build is used.
    let verbs =
        row("libfabric verbs", "TEST_NETWORK=libfabric xtask/rdma/cluster with", &format!("{sample} --test-threads 1"));
    let verbs = Row { script: format!("(unset TEST_LAUNCHER; {}) && {}", rows[0].script, verbs.script), ..verbs };
    rows.extend([
        // It takes three PEs for a long broadcast to be scattered and gathered.
        row("libfabric, collectives", &only("libfabric"), "broadcasts_ collectives_on")
            .on("3", RUN)
            .needs(&[LIBFABRIC]),
        mixed("libfabric").needs(&[LIBFABRIC]),
        mixed("ucx").needs(&[UCX]).long(),
        verbs.on("2", "hydra").needs(&[LIBFABRIC, SOFT_ROCE]).long(),
    ]);
    rows
}
