//! Timing our kernels in turn with those of `peers/`.

use anyhow::Result;

use super::samples::{Kernel, Samples, Series, short};
use super::{Link, output};

const HARDWARE: &str = "floor";

/// With a backend's name after it, the program that makes the same calls straight on that backend's library.
const DIRECT: &str = "direct-";

/// Runs the kernels, or with `sweep` the sizes, of every program in turn, `runs` times.
pub fn collect(link: &Link, sweep: bool, runs: usize) -> Result<Samples> {
    let (mut samples, (ours, theirs)) = (Samples::default(), if sweep { ("sweep", "sweep") } else { ("all", "") });
    for run in 1..=runs {
        eprintln!("{} {ours}: run {run} of {runs}", link.name);
        for backend in link.backends {
            samples.add(backend, &link.ours(backend, ours)?)?;
        }
        samples.add_named(&output(&format!("peers/run {} {theirs}", link.name))?)?;
    }
    Ok(samples)
}

pub fn compare(link: &Link, runs: usize) -> Result<()> {
    let samples = collect(link, false, runs)?;
    let ours: String = link.backends.iter().map(|backend| format!(" Over {backend} | Times better |")).collect();
    let has_hardware = samples.0.iter().any(|kernel| kernel.programs.contains_key(HARDWARE));
    let head =
        format!("| Kernel | Unit | Best peer |{ours}{}", if has_hardware { " Hardware | Times better |" } else { "" });
    println!("\n## {}\n\n{head}\n{}|", link.title, "|---".repeat(head.matches('|').count() - 1));
    for kernel in &samples.0 {
        let best = best_peer(kernel, link);
        let peer = best.map_or(String::new(), |(name, series)| format!("{} {name}", series.spread()));
        print!("| `{}` | {} | {peer} |", kernel.name, kernel.unit);
        let ours = link.backends.iter().map(|&backend| &kernel.programs[backend]);
        let lead = |ours, other: Option<_>| other.map_or(String::new(), |it| format!("{:.2}", kernel.lead(ours, it)));
        ours.clone().for_each(|ours| print!(" {} | {} |", ours.spread(), lead(ours, best.map(|best| best.1))));
        for ours in ours.filter(|_| has_hardware) {
            let hardware = kernel.programs.get(HARDWARE);
            print!(" {} | {} |", hardware.map_or(String::new(), |it| short(it.median())), lead(ours, hardware));
        }
        println!();
    }
    print_overheads(&samples, link);
    Ok(())
}

fn best_peer<'k>(kernel: &'k Kernel, link: &Link) -> Option<(&'k String, &'k Series)> {
    let is_peer = |name: &str| name != HARDWARE && !name.starts_with(DIRECT) && !link.backends.contains(&name);
    kernel.programs.iter().filter(|(name, _)| is_peer(name)).max_by(|a, b| kernel.lead(a.1, b.1).total_cmp(&1.0))
}

fn print_overheads(samples: &Samples, link: &Link) {
    let mut rows = String::new();
    for (backend, kernel) in link.backends.iter().flat_map(|backend| samples.0.iter().map(move |it| (backend, it))) {
        let Some(direct) = kernel.programs.get(&format!("{DIRECT}{backend}")) else { continue };
        let ratio = kernel.lead(direct, &kernel.programs[*backend]);
        rows += &format!("| {backend} | `{}` | {} | {ratio:.2} |\n", kernel.name, direct.spread());
    }
    if !rows.is_empty() {
        print!("\n| Library | Kernel | Called directly, ns | Our time over that |\n|---|---|---|---|\n{rows}");
    }
}
