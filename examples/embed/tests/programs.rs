//! The tiny runtime as real processes. They share a host, so the networks stay on loopback.
#![cfg(any(feature = "shmem", feature = "libfabric", feature = "ucx"))]

use std::process::Command;

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn runs_without_the_runtime(backend: &str, program: &str) {
    for (pes, sum) in [("1", 1), ("2", 5), ("5", 55)] {
        // Left alone, UCX would take shared memory.
        let said = output(Command::new("timeout").args(["60", program, pes]).env("UCX_TLS", "tcp,self"));
        let rest = said.strip_prefix(&format!("{pes} PEs, sum {sum}, "));
        let bytes = rest.and_then(|rest| rest.strip_suffix(&format!(" bytes through {backend}\n"))?.parse().ok());
        // PE 0 alone makes a put, an add and two gets.
        assert!(bytes >= Some(32), "{said}");
    }

    let arguments = "tree --offline -p lamellae-embed -e normal --prefix none --no-default-features --features";
    let tree = output(Command::new(env!("CARGO")).args(arguments.split(' ')).arg(backend));
    let ours = tree.lines().filter_map(|line| line.split(' ').next()).filter(|name| name.starts_with("lamellae"));
    let ours = std::collections::BTreeSet::from_iter(ours.map(|name| name.trim_end_matches("-sys")));
    assert_eq!(ours, ["lamellae-embed", "lamellae-core", &format!("lamellae-{backend}")].into(), "{tree}");
}

#[test]
#[cfg(feature = "shmem")]
fn shmem() {
    runs_without_the_runtime("shmem", env!("CARGO_BIN_EXE_embed-shmem"));
}

#[test]
#[cfg(feature = "libfabric")]
fn libfabric() {
    runs_without_the_runtime("libfabric", env!("CARGO_BIN_EXE_embed-libfabric"));
}

#[test]
#[cfg(feature = "ucx")]
fn ucx() {
    runs_without_the_runtime("ucx", env!("CARGO_BIN_EXE_embed-ucx"));
}
