//! An MPI communicator as a Lamellae bootstrap. Copy this file into your program.

use lamellae::{Bootstrap, TransportError};
use mpi::Count;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use send_wrapper::SendWrapper;

/// A bootstrap has to be `Send` and `Sync`, which a communicator is not. `run_with` uses it only on the calling thread,
/// and the wrapper checks that.
pub struct Mpi<'c>(SendWrapper<&'c SimpleCommunicator>);

impl<'c> Mpi<'c> {
    pub fn new(communicator: &'c SimpleCommunicator) -> Self {
        Self(SendWrapper::new(communicator))
    }
}

impl Bootstrap for Mpi<'_> {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>, TransportError> {
        // A peer may need this PE's transport before it can come, so no call blocks until all are known to be here.
        let mut arrival = self.0.immediate_barrier();
        while let Err(pending) = arrival.test() {
            arrival = pending;
            idle();
            std::thread::yield_now();
        }
        let mut counts: Vec<Count> = vec![0; self.size()];
        self.0.all_gather_into(&(mine.len() as Count), &mut counts[..]);
        let starts: Vec<_> =
            counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect();
        let mut all = vec![0; counts.iter().sum::<Count>() as usize];
        self.0.all_gather_varcount_into(mine, &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]));
        Ok(starts
            .iter()
            .zip(&counts)
            .map(|(&start, &count)| all[start as usize..][..count as usize].to_vec())
            .collect())
    }

    fn abort(&self, status: u8, message: &str) {
        eprintln!("{message}");
        self.0.abort(status.into())
    }
}
