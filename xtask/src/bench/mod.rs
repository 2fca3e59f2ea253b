//! Benchmarks, which print Markdown tables. Only ratios from one run mean anything.

mod costs;
mod openshmem;
mod peers;
mod programs;
mod routing;
mod samples;
mod sweep;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// What `cargo xtask bench` can be asked for, in the order that it runs them all.
pub const PARTS: [&str; 7] = ["shm", "tcp", "sweep", "programs", "costs", "openshmem", "routing"];

const ISOLATED: &str = "PEERS_ISOLATED";
const BENCH: &str = "target/release/bench";

/// How PEs reach each other.
struct Link {
    /// As `peers/run` knows it.
    name: &'static str,
    title: &'static str,
    backends: &'static [&'static str],
    settings: &'static str,
    /// What the round counts are divided by.
    scale: usize,
}

const LINKS: [Link; 2] = [
    Link { name: "shm", title: "Shared memory", backends: &["shmem"], settings: "", scale: 1 },
    Link {
        name: "tcp",
        title: "TCP on loopback",
        backends: &["ucx", "libfabric"],
        settings: "LAMELLAE_NODE_SHORTCUT=off UCX_TLS=tcp,self",
        scale: 20,
    },
];

impl Link {
    /// Runs our `bench` on two PEs.
    fn ours(&self, backend: &str, arguments: &str) -> Result<String> {
        let Self { settings, scale, .. } = self;
        output(&format!("LAMELLAE_PES=2 LAMELLAE_BACKEND={backend} {settings} {BENCH} --scale {scale} {arguments}"))
    }
}

fn output(script: &str) -> Result<String> {
    let output =
        Command::new("sh").args(["-c", script]).stderr(Stdio::inherit()).output().context("cannot run the shell")?;
    ensure!(
        output.status.success(),
        "`{script}` failed; the benchmarks need root, and Debian's libopenmpi-dev, openmpi-bin, libmpich-dev, mpich, \
         libfabric-dev, libucx-dev, libclang-dev and iproute2"
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs `parts`, taking medians of `runs` runs or of each part's own number.
pub fn run(parts: &[&str], runs: Option<usize>) -> Result<()> {
    if std::env::var_os(ISOLATED).is_none() {
        output("cargo build --release --target-dir target -p lamellae-examples -p lamellae --features ucx,libfabric")?;
        // One network namespace gives us and the peers the same loopback, and keeps every library on it.
        let error = Command::new("unshare")
            .args(["--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"])
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(ISOLATED, "1")
            .exec();
        bail!("cannot run `unshare`: {error}; install util-linux");
    }
    for &part in parts {
        match LINKS.iter().find(|link| link.name == part) {
            Some(link) => peers::compare(link, runs.unwrap_or(11))?,
            None if part == "sweep" => sweep::plot(runs.unwrap_or(3))?,
            None if part == "programs" => programs::compare(runs.unwrap_or(5))?,
            None if part == "openshmem" => openshmem::compare(runs.unwrap_or(7))?,
            None if part == "routing" => routing::compare(runs.unwrap_or(5))?,
            None => costs::measure(runs.unwrap_or(3))?,
        }
    }
    Ok(())
}
