//! `lamellae-run --check`. `TEST_NETWORK` names the backend between hosts, if the PEs are on several.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::launcher;
use crate::launcher::{Finished, command, finish, pe_counts};

const RUN: &str = env!("CARGO_BIN_EXE_lamellae-run");

/// The cells of the rows under the heading that starts with `first`.
fn table<'j>(job: &'j Finished, first: &str) -> Vec<Vec<&'j str>> {
    let rows = job.stdout.lines().skip_while(|line| !line.starts_with(first)).skip(1);
    let cells = |row: &'j str| row.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect();
    rows.take_while(|row| !row.is_empty()).map(cells).collect()
}

#[test]
fn the_check_names_every_host_and_times_every_link() {
    let network = std::env::var("TEST_NETWORK").ok();
    for pes in pe_counts() {
        let mut command = command(&launcher(), Path::new(RUN).parent().unwrap(), pes, Path::new(RUN));
        let job = finish(command.args(["--check", "0"]).spawn().unwrap(), b"");
        assert!(job.status.success() && job.stdout.ends_with("The check passed\n"), "{job:?}");
        assert!(job.stdout.contains("Soak: 6 rounds"), "{job:?}");

        let (hosts, within, between) = (table(&job, "Host "), table(&job, "Within "), table(&job, "From "));
        let sizes = hosts.iter().map(|host| host[1].parse::<usize>().unwrap());
        assert_eq!(
            (sizes.clone().sum::<usize>(), sizes.filter(|&pes| pes > 1).count()),
            (pes, within.len()),
            "{job:?}"
        );
        let provider = network.as_deref().unwrap_or("shared memory");
        assert!(hosts.iter().all(|host| host[2].to_lowercase().starts_with(provider)), "{job:?}");
        assert_eq!(between.len(), if network.is_some() { hosts.len().max(2) } else { 0 }, "{job:?}");
        // That is the card of the test's hosts.
        assert!(between.iter().all(|link| link[5] == "link0"), "{job:?}");
        for link in within.iter().chain(&between) {
            let figure = |(cell, unit): (&&str, &str)| cell.strip_suffix(unit)?.parse::<f64>().ok();
            let figures = link[2..].iter().zip([" us", " us", " GB/s"]).filter_map(figure);
            assert_eq!(figures.filter(|figure| figure.is_normal()).count(), 3, "{job:?}");
        }
    }
}

#[test]
fn without_a_launcher_it_starts_its_own_pes_and_explains_misuse() {
    let run = |arguments: &[&str], heap_size: &str| {
        let mut command = Command::new(RUN);
        command.args(arguments).env("LAMELLAE_HEAP_SIZE", heap_size).stdout(Stdio::piped()).stderr(Stdio::piped());
        finish(command.spawn().unwrap(), b"")
    };
    for (arguments, first) in
        [(&["--check", "0.1"][..], "2 PE(s) on 1"), (&["-n", "3", "--check", "0"], "3 PE(s) on 1")]
    {
        let job = run(arguments, "");
        assert!(job.status.success() && job.stdout.starts_with(first), "{job:?}");
    }
    for (arguments, heap_size, status, words) in [
        (&["--check", "-1"][..], "", 2, "a number of seconds"),
        (&["-n", "0", "--check"], "", 2, "from 1 to"),
        (&["--check"], "lots", 1, "LAMELLAE_HEAP_SIZE"),
    ] {
        let job = run(arguments, heap_size);
        assert!(job.status.code() == Some(status) && job.stderr.contains(words) && job.stdout.is_empty(), "{job:?}");
    }
}
