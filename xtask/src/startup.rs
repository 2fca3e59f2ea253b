//! The matrix's rows for start-up: requests to launchers, the cluster check, Slurm, and a job inside an MPI program.

use crate::matrix::{Build, RUN, SAMPLE};
use crate::needs::{HYDRA, LIBFABRIC, MPICH_HEADERS, NAMESPACES, SLURM, UCX};
use crate::row::Row;

const REQUESTS: &str = "startup::a_pe_makes_at_most";
const CHECK: &str = "startup::check::the_check";
/// This test knows only how one or two hosts share the PEs. The check's covers Slurm's three.
const LAYOUT: &str = "the_teams_of_the_hosts";
/// Left alone, UCX sees that the hosts are one machine, and uses shared memory.
const TCP: &str = "UCX_TLS=tcp,self";

pub fn rows(full: &Build) -> Vec<Row> {
    let requests = || Row::new("requests to the launcher", full.suite(&format!("--nocapture {REQUESTS}")));
    let two_hosts = |backend: &str, filters: &str| {
        let command = format!("LAMELLAE_BACKEND={backend} TEST_NETWORK={backend} {TCP} xtask/hosts with 2");
        let command = format!("{command} {}", full.suite(&format!("--nocapture {filters}")));
        Row::new(format!("{backend}, start-up and --check, two hosts"), command).on("5", RUN).needs(&[NAMESPACES])
    };
    let slurm = |protocol: &str| {
        let cluster = format!("SLURM_MPI_TYPE={protocol} TEST_NETWORK=libfabric {TCP} xtask/slurm");
        let steps = [
            // Cargo cannot download anything from inside the cluster.
            full.suite("--list >/dev/null"),
            format!("{cluster} {}", full.suite(&format!("--test-threads 1 {CHECK} {SAMPLE} --skip {LAYOUT}"))),
            format!("TEST_PES=32 {cluster} {}", full.suite(&format!("--nocapture {REQUESTS}"))),
        ];
        let row = Row::new(format!("libfabric, three Slurm nodes, --mpi={protocol}"), steps.join(" && "));
        row.on("5", "srun").needs(&[LIBFABRIC, NAMESPACES, SLURM]).long()
    };
    vec![
        requests().on("32", RUN),
        requests().on("256", RUN).long(),
        requests().on("32", "openmpi"),
        requests().on("256", "openmpi").long(),
        requests().on("32 256", "hydra").long(),
        two_hosts("libfabric", &format!("{CHECK} {REQUESTS}")).needs(&[LIBFABRIC]),
        two_hosts("ucx", CHECK).needs(&[UCX]),
        slurm("pmi2"),
        slurm("pmix"),
        beside_mpi(),
    ]
}

/// The example is a workspace of its own, so this row lints it too. It starts from the main one's versions of crates.
fn beside_mpi() -> Row {
    let cargo = |verb: &str| format!("cargo {verb} -q --manifest-path examples/mpi/Cargo.toml");
    let job = |backend: &str| {
        format!(
            "LAMELLAE_BACKEND={backend} LAMELLAE_OFI_PROVIDER=tcp timeout 120 mpiexec.hydra -iface lo -n 5 \
             target/mpi/debug/lamellae-beside-mpi >target/mpi/said && cat target/mpi/said && \
             test $(grep -c 'over {backend}: Lamellae and MPI agree' target/mpi/said) = 3"
        )
    };
    let steps = [
        "export MPICC=mpicc.mpich CARGO_TARGET_DIR=target/mpi UCX_TLS=sm,self LAMELLAE_NODE_SHORTCUT=off".into(),
        "cp Cargo.lock examples/mpi".into(),
        cargo("fmt") + " --check",
        cargo("clippy") + " --features libfabric -- -D warnings",
        cargo("build") + " --features libfabric",
        job("shmem"),
        job("libfabric"),
    ];
    Row::new("shmem and libfabric inside an MPI program", steps.join(" && "))
        .needs(&[HYDRA, MPICH_HEADERS, LIBFABRIC])
        .long()
}
