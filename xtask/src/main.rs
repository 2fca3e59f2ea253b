//! The project's chores. Run them as `cargo xtask CHORE`.

mod api;
mod bench;
mod gpu_bundle;
mod install;
mod layers;
mod matrix;
mod needs;
mod openshmem;
mod rdma_rows;
mod row;
mod setup;
mod startup;
mod test_all;

use std::path::Path;

use anyhow::{Result, bail, ensure};

const USAGE: &str = "\
usage: cargo xtask test-all [OPTION...] [WORD...]  run the matrix, or the rows whose names hold every WORD;
                                                   --install installs what is missing, --long adds the slow rows
       cargo xtask api [--write]                   compare the public API with its listing in api/, or rewrite that
       cargo xtask layers                          check the runtime's imports against docs/architecture.md
       cargo xtask check-install [FEATURE...]      use the crates from outside: by git URL, packaged, and installed
       cargo xtask bench [PART...] [RUNS]          shm, tcp: time the kernels beside MPI and OpenSHMEM; sweep: plot
                                                   sizes; programs: beside serial ones; costs; openshmem: the C
                                                   library beside Open MPI's; routing: on and off. All by default
       cargo xtask scale PES [OPTION...]           count a histogram's peers, memory and message sizes on that many
                                                   simulated PEs; --routing on|off, --skewed, --per-host, --updates
       cargo xtask install-openshmem [--debug] DIR build the OpenSHMEM library, with oshcc and oshrun, and put it in DIR
       cargo xtask setup rofi                      build the ROFI library in target/rofi
       cargo xtask gpu-bundle [FOLDER]             pack the GPU tests and benchmarks for a host without Rust";

fn main() -> Result<()> {
    let started_in = std::env::current_dir()?;
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test-all", ref rest @ ..] => {
            let (options, words): (Vec<&str>, Vec<&str>) = rest.iter().partition(|word| word.starts_with('-'));
            ensure!(options.iter().all(|option| ["--install", "--long"].contains(option)), USAGE);
            if options.contains(&"--install") {
                needs::install()?;
                if !needs::ROFI.is_met()
                    && let Err(error) = setup::rofi()
                {
                    eprintln!("warning: ROFI was not built, so its rows will not run: {error:#}");
                }
            }
            test_all::run(&words, options.contains(&"--long"))
        }
        ["api"] => api::run(false),
        ["api", "--write"] => api::run(true),
        ["layers"] => layers::run(),
        ["check-install", ref features @ ..] => install::check(features),
        ["bench", ref rest @ ..] => {
            let runs = rest.last().and_then(|runs| runs.parse().ok()).filter(|&runs| runs > 0);
            let parts = &rest[..rest.len() - usize::from(runs.is_some())];
            ensure!(parts.iter().all(|part| bench::PARTS.contains(part)), USAGE);
            bench::run(if parts.is_empty() { &bench::PARTS } else { parts }, runs)
        }
        ["install-openshmem", "--debug", folder] => openshmem::install(&started_in.join(folder), false),
        ["install-openshmem", folder] if !folder.starts_with('-') => openshmem::install(&started_in.join(folder), true),
        ["scale", ref rest @ ..] => {
            let arguments = ["run", "--quiet", "--release", "--package", "lamellae-examples", "--bin", "scale", "--"];
            let status = std::process::Command::new("cargo").args(arguments).args(rest).status()?;
            ensure!(status.success(), "the simulated job failed");
            Ok(())
        }
        ["setup", "rofi"] => setup::rofi(),
        ["gpu-bundle"] => gpu_bundle::run("target/gpu-bundle"),
        ["gpu-bundle", folder] => gpu_bundle::run(folder),
        _ => bail!(USAGE),
    }
}
