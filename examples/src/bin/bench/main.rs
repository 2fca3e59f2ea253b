//! Benchmarks through the public API with default settings. Every kernel checks its result.
//!
//! PE 0 prints one line for each: `name value unit`.

#[cfg(feature = "gpu")]
mod gpu;
mod irregular;
mod kernels;
mod soak;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kernels::{Bench, KERNELS};

fn usage() -> String {
    let names: Vec<_> = KERNELS.iter().map(|kernel| kernel.0).collect();
    format!(
        "usage: bench [--scale N] KERNEL...   N divides the round counts; use 20 over TCP\n       \
         bench [--scale N] all\n       bench startup\n       bench soak SECONDS\nkernels: {}\n\
         with the `gpu` feature, in a run of their own: gpu_put8 gpu_putbw",
        names.join(" ")
    )
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let launched = ["PMI_RANK", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some());
    if arguments == ["startup"] && !launched {
        return startup();
    }
    lamellae::run(|world| match arguments[..] {
        // Under a launcher, the whole job is the kernel, and whoever started it holds the clock.
        ["startup" | "startup-job"] => Ok(world.barrier()?),
        ["soak", seconds] => {
            let time = seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            soak::run(world, time.with_context(usage)?)
        }
        ["--scale", scale, ref names @ ..] => {
            run(&Bench { world, scale: scale.parse().ok().filter(|&scale| scale > 0).with_context(usage)? }, names)
        }
        ref names => run(&Bench { world, scale: 1 }, names),
    })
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
        ["all"] => KERNELS.iter().collect(),
        _ => names.iter().map(find).collect::<Result<Vec<_>>>()?,
    };
    ensure!(bench.world.num_pes() > 1, "the kernels need two PEs or more; set LAMELLAE_PES=2");
    for (name, unit, kernel) in chosen {
        let value = kernel(bench).with_context(|| format!("kernel {name}"))?;
        if bench.world.my_pe() == 0 {
            println!("{name} {value:.2} {unit}");
        }
    }
    Ok(())
}

/// Times whole jobs that start, meet and exit, and prints the median.
fn startup() -> Result<()> {
    let mut job = Command::new(std::env::current_exe()?);
    job.arg("startup-job").env("LAMELLAE_PES", std::env::var("LAMELLAE_PES").unwrap_or_else(|_| "2".into()));
    let mut time = |_| {
        let start = Instant::now();
        let output = job.output()?;
        ensure!(output.status.success(), "a job failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(start.elapsed())
    };
    let mut times = (0..21).map(&mut time).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("startup {:.2} ms", times[times.len() / 2].as_secs_f64() * 1e3);
    Ok(())
}
