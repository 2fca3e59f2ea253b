//! A bootstrap for PEs that are threads of one process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Bootstrap, Error, Pe, Result};

/// One thread's end of an in-process bootstrap. Dropping it fails the others' pending and later exchanges.
#[derive(Debug)]
pub struct Threads {
    rank: Pe,
    size: usize,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Debug, Default)]
struct State {
    round: u64,
    offers: Vec<(Pe, Vec<u8>)>,
    /// The result of the last round. The next cannot end before every thread has copied it.
    result: Vec<Vec<u8>>,
    failure: Option<Error>,
}

impl Threads {
    /// The ends for a job of `size` PEs, in rank order.
    pub fn group(size: usize) -> Vec<Self> {
        let shared = Arc::<(Mutex<State>, Condvar)>::default();
        (0..size).map(|rank| Self { rank, size, shared: shared.clone() }).collect()
    }
}

impl Bootstrap for Threads {
    fn rank(&self) -> Pe {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        let (state, changed) = &*self.shared;
        let mut state = state.lock();
        let round = state.round;
        state.offers.push((self.rank, mine.to_vec()));
        if state.offers.len() == self.size {
            state.offers.sort();
            state.result = state.offers.drain(..).map(|(_, bytes)| bytes).collect();
            state.round += 1;
            changed.notify_all();
        }
        while state.round == round {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            changed.wait_for(&mut state, Duration::from_millis(1));
            MutexGuard::unlocked(&mut state, &mut *idle);
        }
        Ok(state.result.clone())
    }

    fn abort(&self, _status: u8, message: &str) {
        self.shared.0.lock().failure.get_or_insert(Error::PeerFailed { pe: self.rank, cause: message.into() });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.abort(1, "its thread left the job");
    }
}
