//! Who sends to whom, what, and when. The GPU tests use this file too.

use std::time::Duration;

/// This PE, the next and the previous.
pub fn ring(team: &lamellae::Team) -> (usize, usize, usize) {
    let (me, pes) = (team.my_pe(), team.num_pes());
    (me, (me + 1) % pes, (me + pes - 1) % pes)
}

/// Data that differs from PE to PE and from place to place.
pub fn pattern(pe: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (pe * 1_000_003 + index * 7 + 1) as u64).collect()
}

/// Leaves `value` to the progress thread, which is held up while dropping it as if it had lost its core.
pub fn drop_late<T: Send + Sync + 'static>(world: &lamellae::World, value: T) -> lamellae::Result<()> {
    struct Delay;
    impl Drop for Delay {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(60));
        }
    }
    drop(world.darc((Delay, value))?);
    std::thread::sleep(Duration::from_millis(30));
    Ok(())
}
