//! The check that a transport has no global state.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::run;
use crate::{Blocking, Lane, Result, Transport};

/// Checks that two transports can be open in one process without meeting, that each outlives the other, and that one
/// can be opened again, also when none is left. `open` opens this PE's transport. Collective.
///
/// Returns `false`, for "not run", if the transport can be opened only [once](crate::Caps::once_per_process) or is
/// [cooperative](crate::Caps::cooperative).
///
/// # Panics
/// If the transport breaks a promise.
pub fn run_instances<T: Transport>(open: impl Fn() -> Result<T>) -> Result<bool> {
    let first = open()?;
    if first.caps().once_per_process || first.caps().cooperative {
        return first.shutdown().map(|()| false);
    }
    // This message waits in the first for the whole life of the second, whose suite would trip over it.
    let link = Blocking::new(&first)?;
    link.send((first.my_pe() + 1) % first.num_pes(), Lane::Control, b"for the first")?;
    let third = while_polling(&first, || run(&open()?).and_then(|_| open()))?;
    while_polling(&third, || {
        assert_eq!(link.receive(Lane::Control)?.1, b"for the first");
        first.barrier()?;
        run(&first)
    })?;
    drop(link);
    drop(first);
    run(&third)?;
    drop(third);
    run(&open()?).map(|_| true)
}

/// Runs `work` while another thread polls `idle`, where a slower peer may still be waiting for this PE.
fn while_polling<T>(idle: &dyn Transport, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) && idle.poll().is_ok() {
            }
        });
        work()
    })
}
