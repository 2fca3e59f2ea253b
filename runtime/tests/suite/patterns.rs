//! Who sends to whom, and what. The GPU tests use this file too.

/// This PE, the next and the previous.
pub fn ring(team: &lamellae::Team) -> (usize, usize, usize) {
    let (me, pes) = (team.my_pe(), team.num_pes());
    (me, (me + 1) % pes, (me + pes - 1) % pes)
}

/// Data that differs from PE to PE and from place to place.
pub fn pattern(pe: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (pe * 1_000_003 + index * 7 + 1) as u64).collect()
}
