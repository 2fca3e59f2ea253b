//! What a job costs apart from its work, and whether cost and memory stay flat at ten times the operations.

use std::time::Instant;

use anyhow::{Context, Result};

use super::samples::{Samples, short};
use super::{BENCH, LINKS, Link, output};

const BUILD: &str = "target/cold-build";
const MANIFEST: &str = r#"
[package]
name = "program"
edition = "2024"

[dependencies]
anyhow = "1"
lamellae = { path = "../../runtime" }
serde = { version = "1", features = ["derive"] }

[workspace]
"#;

pub fn measure(runs: usize) -> Result<()> {
    let mut samples = Samples::default();
    for run in 1..=runs {
        eprintln!("costs: run {run} of {runs}");
        samples.add("lamellae", &output(&format!("{BENCH} startup && LAMELLAE_PES=2 {BENCH} idle"))?)?;
        samples.add("lamellae", &output(&format!("LAMELLAE_PES=8 {BENCH} --scale 10 barrier"))?)?;
        samples.add_named(&output("peers/run crowd")?)?;
    }
    samples.add("lamellae", &cold_build()?)?;
    println!("\n## Costs\n\n| Cost | Unit | Measured |\n|---|---|---|");
    for kernel in &samples.0 {
        let values = kernel.programs.iter().map(|(program, series)| format!("{} {program}", series.spread()));
        println!("| {} | {} | {} |", kernel.name, kernel.unit, values.collect::<Vec<_>>().join("; "));
    }
    LINKS.iter().try_for_each(|link| tenfold(link, runs))
}

/// Builds the README's program from nothing, as a crate of its own.
fn cold_build() -> Result<String> {
    let readme = std::fs::read_to_string("README.md")?;
    let program =
        readme.split("```").find_map(|block| block.strip_prefix("rust")).context("the README has no program")?;
    output(&format!("rm -rf {BUILD} && mkdir -p {BUILD}/src && cp Cargo.lock {BUILD}"))?;
    std::fs::write(format!("{BUILD}/Cargo.toml"), MANIFEST)?;
    std::fs::write(format!("{BUILD}/src/main.rs"), program)?;
    let start = Instant::now();
    let log = output(&format!("cd {BUILD} && cargo build --release --target-dir target 2>&1"))?;
    let (seconds, crates) = (start.elapsed().as_secs_f64(), log.matches("Compiling ").count());
    std::fs::remove_dir_all(BUILD)?;
    Ok(format!("cold_build {seconds} s\ncrates_built {crates} crates"))
}

/// Each kernel has jobs of its own, so that the peak of memory is its own.
fn tenfold(link: &Link, runs: usize) -> Result<()> {
    let (backend, mut rows) = (link.backends[0], String::new());
    let names = output(&format!("LAMELLAE_PES=2 {BENCH} --scale 1000 all"))?;
    for name in names.lines().filter_map(|line| line.split(' ').next()) {
        eprintln!("{name} at ten times the operations");
        let mut samples = Samples::default();
        for times in (0..runs).flat_map(|_| ["1", "10"]) {
            samples.add(times, &link.ours(backend, &format!("--times {times} {name}"))?)?;
        }
        let [speed, memory] = [0, 1].map(|line| ["1", "10"].map(|times| &samples.0[line].programs[times]));
        let ([small, large], cost) = (memory.map(|it| short(it.median())), samples.0[0].lead(speed[0], speed[1]));
        rows += &format!("| `{name}` | {cost:.2} | {small} | {large} |\n");
    }
    println!("\n| Kernel, over {backend} | Cost of an operation at 10× over 1× | MiB at 1× | MiB at 10× |");
    print!("|---|---|---|---|\n{rows}");
    Ok(())
}
