//! Heat spreading round a ring, on GPUs: a kernel takes each step, and the PEs swap their edge cells between kernels.
//!
//!     LAMELLAE_PES=2 halo [--barriers | --copies] [CELLS_PER_PE [STEPS [IMAGE]]]
//!
//! Each edge goes with a signal, for which the neighbour's stream waits, so the host only queues the steps. The kernel
//! stores both itself if the neighbour's memory is mapped. Otherwise, or with `--copies`, they are queued after it. With
//! `--barriers`, or on a device that has no signals, the hosts meet at every step instead.
//!
//! The cells never leave the devices until the end, when they are checked against a serial run. The kernel for NVIDIA
//! is built in. For AMD, compile `diffuse.hip` and give the result as IMAGE.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use lamellae::gpu::{DeviceRegion, Vendor};
use lamellae::{Min, World};

const THREADS: usize = 256;

/// The signal words of a PE. Each counts the edges that have come from one side.
const FROM_LEFT: usize = 0;
const FROM_RIGHT: usize = 1;

/// How the edges travel, from the way that needs least of a device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Exchange {
    Barriers,
    Copies,
    Stores,
}

const EXCHANGES: [Exchange; 3] = [Exchange::Barriers, Exchange::Copies, Exchange::Stores];

fn main() -> Result<()> {
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let number = |index: usize, default| arguments.get(index).map_or(Ok(default), |text| text.parse::<u32>());
    lamellae::run(|world| {
        let usage = "usage: halo [--barriers | --copies] [CELLS_PER_PE [STEPS [IMAGE]]]";
        let (cells, steps) = (number(0, 100_000).context(usage)?, number(1, 200).context(usage)?);
        ensure!(cells > 0 && arguments.len() <= 3, usage);
        let wanted = match flags.concat().as_str() {
            "--barriers" => Exchange::Barriers,
            "--copies" => Exchange::Copies,
            "" => Exchange::Stores,
            _ => bail!(usage),
        };
        let image = match (arguments.get(2), world.gpu()?.vendor()) {
            (Some(path), _) => std::fs::read(path).with_context(|| format!("cannot read {path}"))?,
            (None, Vendor::Cuda) => include_bytes!("diffuse.ptx").into(),
            (None, _) => {
                bail!("compile the kernel with `hipcc --genco diffuse.hip -o diffuse.co`, and give it as IMAGE")
            }
        };
        simulate(world, cells as usize, steps, &image, wanted)
    })
}

fn simulate(world: &World, cells: usize, steps: u32, image: &[u8], wanted: Exchange) -> Result<()> {
    let (device, first) = (world.gpu()?, world.my_pe() * cells);
    // SAFETY: the image is the built-in text, or the compiler's output for `diffuse.hip`.
    let (diffuse, stream) = (unsafe { device.load_kernel(image, c"diffuse") }?, device.stream()?);
    let start: Vec<_> = (0..world.num_pes() * cells).map(|cell| (cell * 37 % 101) as f64).collect();

    // A PE's cells are 1 to `cells`. The two beside them hold copies of its neighbours' edges.
    let (mut now, mut next) = (world.device_region::<f64>(cells + 2)?, world.device_region::<f64>(cells + 2)?);
    now.local().put(1, &start[first..][..cells])?;
    let signals = world.device_region::<u64>(2)?;
    let best = match (device.has_signals(), device.needs_flush()) {
        (false, _) => Exchange::Barriers,
        (true, true) => Exchange::Copies,
        (true, false) => Exchange::Stores,
    };
    let exchange = EXCHANGES[usize::from(world.all_reduce(wanted.min(best) as u8, Min)?)];
    let edges = Edge::both(world, cells);
    // A kernel's signal could overtake one that the host still has to send, so it stores an edge for both grids or neither.
    let stores = |edge: &Edge| {
        let both = edge.addresses(&now, &signals)?.zip(edge.addresses(&next, &signals)?);
        anyhow::Ok(both.filter(|_| exchange == Exchange::Stores).map(|(now, next)| [now, next]))
    };
    let stores = [stores(&edges[0])?, stores(&edges[1])?];
    world.barrier()?;

    // No signal has to say that a neighbour is ready for an edge: the two grids take turns, and its last edge came after
    // its last read of this ghost.
    let began = Instant::now();
    for step in 1..=u64::from(steps) {
        for (edge, _) in edges.iter().zip(stores).filter(|(_, stores)| step == 1 || stores.is_none()) {
            let (part, cell) = (now.at(edge.to).on(&stream), now.sub_region(edge.cell..=edge.cell)?);
            match exchange {
                Exchange::Barriers => part.put_from(edge.ghost, &cell)?,
                _ => part.put_signal_from(edge.ghost, &cell, signals.at(edge.to), edge.signal, step)?,
            }
        }
        if exchange == Exchange::Barriers {
            world.barrier()?;
        } else {
            signals.wait_until_all_at_least(&stream, step)?;
        }
        let [left, right] = stores.map(|grids| grids.unwrap_or_default()[step as usize % 2]);
        let arguments =
            [next.device_ptr(), now.device_ptr(), cells as u64, left[0], left[1], right[0], right[1], step + 1];
        // SAFETY: the kernel takes these eight. It stays inside `cells + 2` elements of each grid, and the edges' words.
        unsafe { diffuse.launch(&stream, cells.div_ceil(THREADS) as u32, THREADS as u32, &arguments) }?;
        std::mem::swap(&mut now, &mut next);
    }
    stream.synchronize()?;
    let step_time = began.elapsed() / steps.max(1);

    let mine = now.local().on(&stream).to_vec()?;
    ensure!(mine[1..=cells] == serial(start, steps)[first..][..cells], "the result differs from the serial run");
    world.barrier()?;
    if world.my_pe() == 0 {
        let how = match exchange {
            Exchange::Barriers => "barriers",
            _ if stores.contains(&None) => "signals after copies",
            _ => "signals from the kernel",
        };
        println!("{step_time:.1?} a step, with {how}");
        println!("{steps} steps of {} cells on {} matches the serial run", world.num_pes() * cells, device.name());
    }
    Ok(())
}

/// One of this PE's two edge cells, and where it goes.
struct Edge {
    cell: usize,
    to: usize,
    /// The neighbour's copy of the cell.
    ghost: usize,
    /// The neighbour's word that counts the copies.
    signal: usize,
}

impl Edge {
    fn both(world: &World, cells: usize) -> [Self; 2] {
        let (me, pes) = (world.my_pe(), world.num_pes());
        [
            Self { cell: 1, to: (me + pes - 1) % pes, ghost: cells + 1, signal: FROM_RIGHT },
            Self { cell: cells, to: (me + 1) % pes, ghost: 0, signal: FROM_LEFT },
        ]
    }

    /// Where a kernel stores the cell and its signal, if both are mapped.
    fn addresses(&self, grid: &DeviceRegion<f64>, signals: &DeviceRegion<u64>) -> Result<Option<[u64; 2]>> {
        let parts = grid.at(self.to).device_ptr()?.zip(signals.at(self.to).device_ptr()?);
        Ok(parts.map(|(cells, words)| [cells + 8 * self.ghost as u64, words + 8 * self.signal as u64]))
    }
}

fn serial(mut ring: Vec<f64>, steps: u32) -> Vec<f64> {
    for _ in 0..steps {
        let padded = [&ring[ring.len() - 1..], &ring, &ring[..1]].concat();
        ring =
            padded.array_windows().map(|[left, middle, right]| ((left + right) + (middle + middle)) * 0.25).collect();
    }
    ring
}
