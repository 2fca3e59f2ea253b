//! Cycles among some PEs. They are certain only in an executable with no handler of its own, so this is one.

#[path = "suite/deadlocks/model.rs"]
mod model;

use std::ops::Range;

use model::Program;

fn check(seeds: Range<u64>) {
    let is_early = |&seed: &u64| {
        let program = Program::new(seed, false);
        let (ending, knot) = (program.run(None, true), program.knot());
        assert_eq!(ending.report.is_some(), program.is_stuck() || !knot.is_empty(), "{:?}\n{program}", ending.report);
        // A peer's load leaves a task on a PE that holds its guard, and then nothing is certain.
        let report = ending.report.unwrap_or_default();
        assert!(ending.was_early != knot.is_empty() || report.contains("handler or task"), "{report}\n{program}");
        ending.was_early
    };
    let (all, early) = (seeds.clone().count(), seeds.filter(is_early).count());
    assert!(early > all / 10, "{early} of {all} were ended early");
}

#[test]
fn random_programs() {
    check(0..100);
}

#[test]
#[ignore = "slow"]
fn thousands_of_random_programs() {
    check(100..2000);
}
