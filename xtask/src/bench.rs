//! Timing our kernels in turn with those of `peers/`. Only ratios from one run mean anything.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const HARDWARE: &str = "floor";

/// With a backend's name after it, the program that makes the same calls straight on that backend's library.
const DIRECT: &str = "direct-";

/// By kernel and then by program: each run's value, and the unit.
type Samples = BTreeMap<String, BTreeMap<String, (Vec<f64>, String)>>;

fn output(script: &str) -> Result<String> {
    let output =
        Command::new("sh").args(["-c", script]).stderr(Stdio::inherit()).output().context("cannot run the shell")?;
    ensure!(
        output.status.success(),
        "`{script}` failed; the peers need root, and Debian's libopenmpi-dev, libmpich-dev and iproute2"
    );
    Ok(String::from_utf8(output.stdout)?)
}

pub fn run(link: &str, runs: usize) -> Result<()> {
    let (backends, settings, scale): (&[_], _, _) = match link {
        "shm" => (&["shmem"], "", 1),
        _ => (&["ucx", "libfabric"], "LAMELLAE_NODE_SHORTCUT=off UCX_TLS=tcp,self", 20),
    };
    output(&format!("cargo build --release --target-dir target --bin bench --features {}", backends.join(",")))?;
    let (mut samples, mut order) = (Samples::new(), Vec::new());
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");
        let mut lines = String::new();
        for backend in backends {
            let bench = format!("LAMELLAE_PES=2 LAMELLAE_BACKEND={backend} {settings} target/release/bench");
            lines
                .extend(output(&format!("{bench} --scale {scale} all"))?.lines().map(|it| format!("{backend} {it}\n")));
        }
        for line in lines.lines().chain(output(&format!("peers/run {link} 1"))?.lines()) {
            let [program, kernel, value, unit] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            order.extend((run == 1 && program == backends[0]).then(|| kernel.to_owned()));
            let entry = samples.entry(kernel.into()).or_default().entry(program.into()).or_default();
            entry.0.push(value.parse()?);
            entry.0.sort_by(f64::total_cmp);
            entry.1 = unit.into();
        }
    }
    print_table(&samples, &order, backends);
    print_overheads(&samples, &order, backends);
    Ok(())
}

fn print_table(samples: &Samples, kernels: &[String], backends: &[&str]) {
    let ours: String = backends.iter().map(|backend| format!(" Over {backend} (range) | Times better |")).collect();
    println!("| Kernel | Unit | Best peer |{ours} Hardware |\n{}|", "|---".repeat(4 + 2 * backends.len()));
    for kernel in kernels {
        let programs = &samples[kernel];
        let unit = &programs[backends[0]].1;
        let speed = |value: f64| if unit == "ns" { value.recip() } else { value };
        let is_peer = |name: &str| name != HARDWARE && !name.starts_with(DIRECT) && !backends.contains(&name);
        let peers = programs.iter().filter(|(name, _)| is_peer(name));
        let peers = peers.map(|(name, (values, _))| (name, median(values)));
        let best = peers.max_by(|a, b| speed(a.1).total_cmp(&speed(b.1)));
        print!("| `{kernel}` | {unit} | {} |", best.map_or(String::new(), |it| format!("{} {}", short(it.1), it.0)));
        for (values, _) in backends.iter().map(|&backend| &programs[backend]) {
            let [middle, low, high] = [median(values), values[0], values[values.len() - 1]].map(short);
            let lead = best.map_or(String::new(), |it| format!("{:.2}", speed(median(values)) / speed(it.1)));
            print!(" {middle} ({low} to {high}) | {lead} |");
        }
        println!(" {} |", programs.get(HARDWARE).map_or(String::new(), |(values, _)| short(median(values))));
    }
}

fn print_overheads(samples: &Samples, kernels: &[String], backends: &[&str]) {
    let mut rows = String::new();
    for (backend, kernel) in backends.iter().flat_map(|backend| kernels.iter().map(move |kernel| (backend, kernel))) {
        let Some((direct, _)) = samples[kernel].get(&format!("{DIRECT}{backend}")) else { continue };
        let (direct, ours) = (median(direct), median(&samples[kernel][*backend].0));
        rows += &format!("| {backend} | `{kernel}` | {} | {:.2} |\n", short(direct), ours / direct);
    }
    if !rows.is_empty() {
        print!("\n| Library | Kernel | Called directly, ns | Our time over that |\n|---|---|---|---|\n{rows}");
    }
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

/// About three significant digits.
fn short(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 100.0) + usize::from(value < 10.0))
}
