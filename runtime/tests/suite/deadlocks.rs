//! A job is ended if and only if it cannot go on. One that hung instead would run out of virtual time.

mod model;

use std::ops::Range;

use lamellae::SharedRegion;
use model::Program;

message!(Await(signals: SharedRegion<u64>, count: u64) -> bool = |_| {
    signals.local().wait_until_async(0, move |sum| sum >= count).await.is_ok()
});

fn check(seeds: Range<u64>) {
    let ask: model::Ask = |world, pe, signals, count| world.call(pe, Await(signals.clone(), count)).map(drop);
    let is_ended = |&seed: &u64| {
        let (program, has_bystander) = (Program::new(seed, true), seed % 8 == 2);
        let ending = program.run(Some(ask), has_bystander);
        assert_eq!(ending.report.is_some(), program.is_stuck(), "{:?}\n{program}", ending.report);
        // This executable has handlers, with which the bystander might have broken any cycle.
        assert!(!ending.was_early && (ending.report.is_some() || program.knot().is_empty()), "{program}");
        ending.report.is_some()
    };
    let (all, ended) = (seeds.clone().count(), seeds.filter(is_ended).count());
    assert!(ended > all / 8 && all - ended > all / 8, "{ended} of {all} were ended");
}

#[test]
fn random_programs() {
    check(0..300);
}

#[test]
#[ignore = "slow"]
fn thousands_of_random_programs() {
    check(300..5000);
}
