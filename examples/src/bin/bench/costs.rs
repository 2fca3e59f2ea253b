//! What a job costs apart from its work: start-up, waiting, and memory.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lamellae::{Max, World};

/// A size in KiB from the kernel's status of this process, such as `VmRSS`.
pub fn status_kib(name: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next());
    Ok(field.with_context(|| format!("the kernel gives no {name}"))?.parse()?)
}

/// Times whole jobs that start, meet and exit, and prints the median.
pub fn startup() -> Result<()> {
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

/// The time that this process's threads have run for.
fn cpu_time() -> Result<Duration> {
    let thread = |folder: std::io::Result<std::fs::DirEntry>| {
        let fields = std::fs::read_to_string(folder?.path().join("schedstat"))?;
        Ok(Duration::from_nanos(fields.split(' ').next().unwrap_or_default().parse()?))
    };
    std::fs::read_dir("/proc/self/task")?.map(thread).sum()
}

/// PE 0 sleeps for 3 seconds while the others wait in a barrier. Prints the most that any of them used.
pub fn idle(world: &World) -> Result<()> {
    const TIME: Duration = Duration::from_secs(3);
    world.barrier()?;
    let before = cpu_time()?;
    if world.my_pe() == 0 {
        std::thread::sleep(TIME);
    }
    world.barrier()?;
    let share = if world.my_pe() == 0 { 0.0 } else { (cpu_time()? - before).div_duration_f64(TIME) };
    let [share, kib] = world.all_reduce([share, status_kib("VmRSS")? as f64], Max)?;
    if world.my_pe() == 0 {
        println!("idle_cpu {:.2} %\nidle_memory {:.2} MiB", 100.0 * share, kib / 1024.0);
    }
    Ok(())
}
