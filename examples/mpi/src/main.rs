//! An MPI program that hands one irregular phase to Lamellae: a histogram by remote atomics, which MPI then checks.
//! It does that on the world's communicator, and again on each half of it.

mod bootstrap;

use anyhow::{Context, Result, ensure};
use bootstrap::Mpi;
use lamellae::Builder;
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives};

const BINS_PER_RANK: usize = 100;
const SAMPLES_PER_RANK: usize = 10_000;

fn main() -> Result<()> {
    // Lamellae has threads of its own, none of which calls MPI.
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).context("MPI is running already")?;
    let world = universe.world();
    let half = world.split_by_color(Color::with_value(world.rank() % 2)).context("this rank is in no half")?;
    for (name, communicator) in [("world", &world), ("half", &half)] {
        if let Err(error) = histogram(name, communicator) {
            // Other ranks may be in an MPI call, which knows nothing of this failure.
            eprintln!("rank {}: {error:#}", world.rank());
            world.abort(1);
        }
    }
    Ok(())
}

fn histogram(name: &str, communicator: &SimpleCommunicator) -> Result<()> {
    let (rank, ranks) = (communicator.rank() as usize, communicator.size() as usize);
    let samples = (0..SAMPLES_PER_RANK).map(|index| (index * index + rank) % (BINS_PER_RANK * ranks));

    let (bins, backend) = Builder::new().run_with(&Mpi::new(communicator), |world| {
        let bins = world.region::<u64>(BINS_PER_RANK)?;
        samples.clone().try_for_each(|bin| bins.at(bin / BINS_PER_RANK).add(bin % BINS_PER_RANK, 1))?;
        // The two libraries mix freely: Lamellae completes the updates, and MPI waits for the other ranks.
        world.quiet()?;
        communicator.barrier();
        anyhow::Ok((bins.local().to_vec()?, world.backend()))
    })?;

    let (mut counts, mut expected) = (vec![0u64; BINS_PER_RANK * ranks], vec![0u64; BINS_PER_RANK]);
    samples.for_each(|bin| counts[bin] += 1);
    communicator.reduce_scatter_block_into(&counts[..], &mut expected[..], SystemOperation::sum());
    ensure!(bins == expected, "Lamellae counted {bins:?}, and MPI {expected:?}");
    if rank == 0 {
        println!("{name} of {ranks} over {backend}: Lamellae and MPI agree");
    }
    Ok(())
}
