//! Jobs on a bootstrap that the caller supplies.

use std::time::Duration;

use lamellae::{Bootstrap, Builder, Error, Sum, TransportError, World};
use lamellae_core::bootstrap::Threads;

/// What `pe` returns on each of three threads, in rank order.
fn on_each<T: Send + 'static>(pe: fn(Threads) -> T) -> Vec<T> {
    let start = |bootstrap| {
        let (sender, outcome) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(pe(bootstrap)));
        outcome
    };
    let outcomes: Vec<_> = Threads::group(3).into_iter().map(start).collect();
    outcomes.iter().map(|outcome| outcome.recv_timeout(Duration::from_secs(60)).unwrap()).collect()
}

#[test]
fn one_bootstrap_serves_a_job_that_fails_and_then_one_that_works() {
    let outcomes = on_each(|bootstrap| {
        let fail = |world: &World| if world.my_pe() == 2 { Err(Error::Forked) } else { world.barrier() };
        let failed = Builder::new().run_with(&bootstrap, fail);
        (failed, Builder::new().run_with(&bootstrap, |world| Ok((world.my_pe(), world.all_reduce(1, Sum)?))))
    });
    for (pe, (failed, worked)) in outcomes.into_iter().enumerate() {
        assert!(matches!((pe, &failed), (2, Err(Error::Forked)) | (0 | 1, Err(Error::PeerFailed { pe: 2, .. }))));
        assert_eq!(worked, Ok::<_, Error>((pe, 3)));
    }
}

#[test]
fn a_setting_that_is_wrong_on_one_pe_fails_every_pe() {
    let outcomes = on_each(|bootstrap| {
        let builder = if bootstrap.rank() == 1 { Builder::new().workers(1 << 20) } else { Builder::new() };
        builder.run_with(&bootstrap, |world| world.barrier())
    });
    assert_error!(&outcomes[1], Error::Setting { .. }, "LAMELLAE_WORKERS");
    assert_error!(&outcomes[0], Error::PeerFailed { pe: 1, .. }, "LAMELLAE_WORKERS");
    assert_eq!(outcomes[0], outcomes[2]);
}

/// Gives the blocks last first.
struct Backwards(Threads);

impl Bootstrap for Backwards {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>, TransportError> {
        Ok(self.0.all_gather(mine, idle)?.into_iter().rev().collect())
    }

    fn abort(&self, _: u8, _: &str) {
        panic!("the caller's job was aborted");
    }
}

#[test]
fn a_bootstrap_that_breaks_its_contract_is_refused() {
    for outcome in on_each(|bootstrap| Builder::new().run_with(&Backwards(bootstrap), |world| world.barrier())) {
        assert_error!(outcome, Error::Transport(_), "in rank order");
    }
}
