//! Heat spreading round a ring, on GPUs: a kernel takes each step, and the PEs swap their edge cells between kernels.
//!
//!     LAMELLAE_PES=2 halo [--barriers] [CELLS_PER_PE [STEPS [IMAGE]]]
//!
//! Each edge goes with a signal, for which the neighbour's stream waits, so the host only queues the steps. With
//! `--barriers`, or on a device that has no signals, the hosts meet at every step instead.
//!
//! The cells never leave the devices until the end, when they are checked against a serial run. The kernel for NVIDIA
//! is built in. For AMD, compile `diffuse.hip` and give the result as IMAGE.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use lamellae::gpu::{DeviceRegion, Stream, Vendor};
use lamellae::{Min, World};

const THREADS: usize = 256;

/// The signal words of a PE. Each counts the edges that have come from one side.
const FROM_LEFT: usize = 0;
const FROM_RIGHT: usize = 1;

fn main() -> Result<()> {
    let (barriers, arguments): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--barriers");
    let number = |index: usize, default| arguments.get(index).map_or(Ok(default), |text| text.parse::<u32>());
    lamellae::run(|world| {
        let usage = "usage: halo [--barriers] [CELLS_PER_PE [STEPS [IMAGE]]]";
        let (cells, steps) = (number(0, 100_000).context(usage)?, number(1, 200).context(usage)?);
        ensure!(cells > 0 && arguments.len() <= 3, usage);
        let image = match (arguments.get(2), world.gpu()?.vendor()) {
            (Some(path), _) => std::fs::read(path).with_context(|| format!("cannot read {path}"))?,
            (None, Vendor::Cuda) => include_bytes!("diffuse.ptx").into(),
            (None, _) => {
                bail!("compile the kernel with `hipcc --genco diffuse.hip -o diffuse.co`, and give it as IMAGE")
            }
        };
        simulate(world, cells as usize, steps, &image, !barriers.is_empty())
    })
}

fn simulate(world: &World, cells: usize, steps: u32, image: &[u8], barriers: bool) -> Result<()> {
    let (device, first) = (world.gpu()?, world.my_pe() * cells);
    // SAFETY: the image is the built-in text, or the compiler's output for `diffuse.hip`.
    let (diffuse, stream) = (unsafe { device.load_kernel(image, c"diffuse") }?, device.stream()?);
    let start: Vec<_> = (0..world.num_pes() * cells).map(|cell| (cell * 37 % 101) as f64).collect();

    // A PE's cells are 1 to `cells`. The two beside them hold copies of its neighbours' edges.
    let (mut now, mut next) = (world.device_region::<f64>(cells + 2)?, world.device_region::<f64>(cells + 2)?);
    now.local().put(1, &start[first..][..cells])?;
    let signals = world.device_region::<u64>(2)?;
    let use_signals = world.all_reduce(u8::from(!barriers && device.has_signals()), Min)? == 1;
    world.barrier()?;
    let began = Instant::now();
    for step in 1..=steps {
        if use_signals {
            swap_edges(&now, &signals, step.into(), &stream)?;
        } else {
            swap_edges_and_meet(&now, &stream)?;
        }
        let arguments = [next.device_ptr(), now.device_ptr(), cells as u64];
        // SAFETY: the kernel takes these three, and stays inside `cells + 2` elements of each region.
        unsafe { diffuse.launch(&stream, cells.div_ceil(THREADS) as u32, THREADS as u32, &arguments) }?;
        std::mem::swap(&mut now, &mut next);
    }
    stream.synchronize()?;
    let step_time = began.elapsed() / steps.max(1);

    let mine = now.local().on(&stream).to_vec()?;
    ensure!(mine[1..=cells] == serial(start, steps)[first..][..cells], "the result differs from the serial run");
    world.barrier()?;
    if world.my_pe() == 0 {
        println!("{step_time:.1?} a step, with {}", if use_signals { "signals" } else { "barriers" });
        println!("{steps} steps of {} cells on {} matches the serial run", world.num_pes() * cells, device.name());
    }
    Ok(())
}

/// Queues the sending of this PE's edge cells, and a wait for its neighbours'.
///
/// No signal has to say that a neighbour is ready for them: the two grids take turns, and its last edge came after the
/// kernel that last read this grid.
fn swap_edges(
    grid: &DeviceRegion<f64>,
    signals: &DeviceRegion<u64>,
    step: u64,
    stream: &Stream,
) -> lamellae::Result<()> {
    let (me, pes, cells) = (grid.team().my_pe(), grid.team().num_pes(), grid.len() - 2);
    let (left, right) = ((me + pes - 1) % pes, (me + 1) % pes);
    let (first, last) = (grid.sub_region(1..=1)?, grid.sub_region(cells..=cells)?);
    grid.at(left).on(stream).put_signal_from(cells + 1, &first, signals.at(left), FROM_RIGHT, step)?;
    grid.at(right).on(stream).put_signal_from(0, &last, signals.at(right), FROM_LEFT, step)?;
    signals.wait_until_at_least(stream, FROM_LEFT, step)?;
    signals.wait_until_at_least(stream, FROM_RIGHT, step)
}

/// The same with a barrier, in which the host waits for the last kernel and for the edges.
fn swap_edges_and_meet(grid: &DeviceRegion<f64>, stream: &Stream) -> lamellae::Result<()> {
    let (team, cells) = (grid.team(), grid.len() - 2);
    let (me, pes) = (team.my_pe(), team.num_pes());
    grid.at((me + pes - 1) % pes).on(stream).put_from(cells + 1, &grid.sub_region(1..=1)?)?;
    grid.at((me + 1) % pes).on(stream).put_from(0, &grid.sub_region(cells..=cells)?)?;
    team.barrier()
}

fn serial(mut ring: Vec<f64>, steps: u32) -> Vec<f64> {
    for _ in 0..steps {
        let padded = [&ring[ring.len() - 1..], &ring, &ring[..1]].concat();
        ring =
            padded.array_windows().map(|[left, middle, right]| ((left + right) + (middle + middle)) * 0.25).collect();
    }
    ring
}
