//! What PMI-1 and PMIx have in common: a key-value store and a barrier.

use std::time::Duration;

use crate::{Bootstrap, Pe, Result};

/// A launcher's key-value store. Each call is a request to a daemon that serves every PE of its host.
pub trait Launcher: Bootstrap {
    /// Publishes `value` under this PE's `key`, which must be new and made of letters and digits.
    fn put(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for every PE, after which each can get what any has put. Without `idle` it sleeps until then.
    fn fence(&self, idle: Option<&mut dyn FnMut()>) -> Result<()>;

    /// What `pe` put under `key` before the last fence.
    fn get(&self, pe: Pe, key: &str) -> Result<Vec<u8>>;
}

/// An all-gather through the store alone, which takes a request for each PE. `round` must be new.
pub(super) fn all_gather(
    launcher: &dyn Launcher,
    round: u64,
    mine: &[u8],
    idle: &mut dyn FnMut(),
) -> Result<Vec<Vec<u8>>> {
    let key = round.to_string();
    launcher.put(&key, mine)?;
    launcher.fence(Some(idle))?;
    (0..launcher.size())
        .map(|pe| if pe == launcher.rank() { Ok(mine.to_vec()) } else { launcher.get(pe, &key) })
        .collect()
}

/// Repeats `sleep`, which is told how long it may last, until that has an answer. It calls `idle` in between: after a
/// millisecond at first, and less often as the wait goes on. Without `idle` there is nothing to wake up for.
pub(super) fn wait<T>(mut idle: Option<&mut dyn FnMut()>, mut sleep: impl FnMut(Duration) -> Option<T>) -> T {
    let mut pause = if idle.is_some() { Duration::from_millis(1) } else { Duration::MAX };
    loop {
        if let Some(answer) = sleep(pause) {
            return answer;
        }
        if let Some(idle) = &mut idle {
            idle();
            pause = (pause + pause / 8).min(Duration::from_millis(50));
        }
    }
}
