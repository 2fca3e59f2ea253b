//! Benchmarks through the public API with default settings. Every kernel checks its result.
//!
//! PE 0 prints one line for each: `name value unit`.

mod costs;
#[cfg(feature = "gpu")]
mod gpu;
mod irregular;
mod kernels;
mod messages;
mod pressure;
mod soak;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kernels::{Bench, KERNELS};
use lamellae::Max;

fn usage() -> String {
    let names: Vec<_> = KERNELS.iter().map(|kernel| kernel.0).collect();
    format!(
        "\
usage: bench [OPTION...] KERNEL...   run these kernels, or `all`
       bench [OPTION...] sweep       puts and messages of 8 bytes to 16 MiB
       bench startup | idle          the cost of a job that does nothing, or of a PE that waits
       bench soak SECONDS
       bench pressure CASE SIZE      waiters, held, collectives, fan-out, recursion or busy
options: --scale N   divide the round counts by N; use 20 over TCP
         --times N   multiply them by N, and report the peak memory, less the kernels' lists of indices
kernels: {}
with the `gpu` feature, in a run of their own: gpu_put8 gpu_putbw",
        names.join(" ")
    )
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let launched = ["PMI_RANK", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some());
    if arguments == ["startup"] && !launched {
        return costs::startup();
    }
    if arguments == ["spin"] {
        return pressure::spin();
    }
    lamellae::run(|world| match arguments[..] {
        // Under a launcher, the whole job is the kernel, and whoever started it holds the clock.
        ["startup" | "startup-job"] => Ok(world.barrier()?),
        ["soak", seconds] => {
            let time = seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            soak::run(world, time.with_context(usage)?)
        }
        ["pressure", name, size] => pressure::run(world, name, size.parse().with_context(usage)?),
        ["idle"] => costs::idle(world),
        _ => {
            let (mut names, mut scale, mut times) = (&arguments[..], None, None);
            while let [option @ ("--scale" | "--times"), count, rest @ ..] = names {
                let count = count.parse().ok().filter(|&count| count > 0).with_context(usage)?;
                (*if *option == "--scale" { &mut scale } else { &mut times }, names) = (Some(count), rest);
            }
            let bench = Bench { world, scale: scale.unwrap_or(1), times: times.unwrap_or(1), lists: 0.into() };
            ensure!(names.is_empty() || world.num_pes() > 1, "the kernels need two PEs or more; set LAMELLAE_PES=2");
            run(&bench, names)?;
            times.map_or(Ok(()), |_| report_memory(&bench))
        }
    })
}

fn report(bench: &Bench<'_>, name: &str, value: f64, unit: &str) {
    if bench.world.my_pe() == 0 {
        println!("{name} {value:.0$} {unit}", if value < 1.0 { 6 } else { 2 });
    }
}

fn report_memory(bench: &Bench<'_>) -> Result<()> {
    let bytes = (costs::status_kib("VmHWM")? << 10).saturating_sub(bench.lists.get() as u64);
    report(bench, "memory", bench.world.all_reduce(bytes, Max)? as f64 / f64::from(1 << 20), "MiB");
    Ok(())
}

/// `putbw` and `am_bw` at each power of two, with the round counts of the C programs.
fn sweep(bench: &Bench<'_>) -> Result<()> {
    for len in (3..=24).map(|power| 1usize << power) {
        let rounds = ((512 << 20) / len as u64).min(kernels::ROUNDS / 4).max(8 * bench.scale);
        report(bench, &format!("put_{len}"), kernels::put_and_quiet(bench, len, rounds)?, "GB/s");
        report(bench, &format!("am_{len}"), messages::stream(bench, len, rounds)?, "GB/s");
    }
    Ok(())
}

fn run(bench: &Bench<'_>, names: &[&str]) -> Result<()> {
    #[cfg(feature = "gpu")]
    if names.first().is_some_and(|name| name.starts_with("gpu_")) {
        return gpu::run(bench, names);
    }
    let find = |name: &&str| {
        KERNELS.iter().find(|kernel| kernel.0 == *name).with_context(|| format!("no kernel `{name}` here\n{}", usage()))
    };
    let chosen = match names {
        [] => bail!(usage()),
        ["sweep"] => return sweep(bench),
        ["all"] => KERNELS.iter().collect(),
        _ => names.iter().map(find).collect::<Result<Vec<_>>>()?,
    };
    for (name, unit, kernel) in chosen {
        report(bench, name, kernel(bench).with_context(|| format!("kernel {name}"))?, unit);
    }
    Ok(())
}
