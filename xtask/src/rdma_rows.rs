//! The rows that run over software RDMA, on the emulated hosts of `xtask/rdma`, and on other versions of libfabric.

use crate::matrix::{Build, EVERYTHING, RUN, only};
use crate::needs::{LIBFABRIC, MICROMAMBA, SOFT_ROCE, UCX};
use crate::row::Row;

/// The test that a stale registration fails.
const REUSE: &str = "portable::regions::puts_arrive_in_memory_that_is_freed";
const KILLED: &str = "fabric::the_others_hear";
/// The portable tests in parts that each fit a row's time limit under emulation. The last takes whatever is left.
const PORTABLE: [(&str, &str); 2] = [
    ("containers and collectives", "portable::arrays:: portable::maps:: portable::collectives::"),
    (
        "the other portable tests",
        "portable:: --skip portable::arrays:: --skip portable::maps:: --skip portable::collectives::",
    ),
];

/// A row that boots the two hosts and runs `steps` there. Two PEs are one a host, and four are two a host.
fn emulated(subject: &str, pes: &'static str, backend: &str, steps: &[String]) -> Row {
    let script = format!("TEST_NETWORK={backend} xtask/rdma/cluster with sh -c \"{}\"", steps.join(" && "));
    Row::new(subject, script).on(pes, "hydra").needs(&[SOFT_ROCE])
}

/// Has `row` load its library from a package of conda-forge, such as `ucx=1.22`, while the build stays Debian's.
fn with_conda(package: &str, row: Row) -> Row {
    let script = format!(
        "new=$PWD/target/{} && (test -d $new/lib || micromamba create -q -y -p $new -c conda-forge {package}) && \
         export LD_LIBRARY_PATH=$new/lib && {}",
        package.replace('=', "-"),
        row.script
    );
    Row { script, ..row }.needs(&[MICROMAMBA]).long()
}

pub fn rows(full: &Build) -> Vec<Row> {
    let suite = |filters: &str| full.test(&format!("--test suite -- --include-ignored {filters}"));
    let examples = |filters: &str| full.test(&format!("--test programs -- {filters}"));
    let verbs = |subject: &str, pes, steps: &[String]| {
        emulated(&format!("libfabric {subject}"), pes, "libfabric", steps).needs(&[LIBFABRIC])
    };
    let transport = suite(&format!("fabric:: {REUSE} --skip fabric::ucx_"));
    // A site may turn the cache on, or the shared receive queue off.
    let cached = format!("FI_MR_CACHE_MAX_COUNT=1024 {}", suite(REUSE));
    let own_queues = format!("FI_OFI_RXM_USE_SRX=0 {}", suite("fabric::the_transport"));
    let over_tcp = |version: &str, filters: &str| {
        let script = format!("{} LAMELLAE_OFI_PROVIDER=tcp {}", only("libfabric"), full.suite(filters));
        let row = Row::new(format!("libfabric {version} tcp, built against Debian's"), script);
        with_conda(&format!("libfabric={version}"), row).on("2", RUN).needs(&[LIBFABRIC])
    };
    let ucx = |step: &String| format!("LAMELLAE_BACKEND=ucx {step}");

    let sample = [
        format!("TEST_PES=2 {}", suite("fabric::the_transport")),
        suite(&format!("{REUSE} {KILLED}")),
        format!("TEST_PES=4 {cached}"),
        examples("launched::stencil launched::the_soak"),
    ];
    let mut rows = vec![verbs("verbs, a sample", "2 4", &sample)];
    for pes in ["2", "4"] {
        let (transport, examples) = (transport.clone(), examples("launched::"));
        let steps = [transport.clone(), examples.clone()];
        let newest =
            verbs("2.6 verbs, built against Debian's", pes, &[transport.clone(), cached.clone(), examples.clone()]);
        let rc_verbs = emulated("ucx 1.22 rc_verbs", pes, "ucx", &steps.each_ref().map(ucx)).needs(&[UCX]);
        rows.push(verbs("verbs: conformance, examples", pes, &[transport, own_queues.clone(), examples]).long());
        rows.extend(PORTABLE.map(|(part, filters)| verbs(&format!("verbs: {part}"), pes, &[suite(filters)]).long()));
        rows.extend([with_conda("libfabric=2.6", newest), with_conda("ucx=1.22", rc_verbs)]);
    }
    rows.extend([over_tcp("2.6", EVERYTHING), over_tcp("1.15", "launched::")]);
    rows
}
