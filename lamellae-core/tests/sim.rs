//! The simulated fabric keeps the contract, breaks every promise that the contract does not make, and repeats itself.
#![cfg(all(feature = "sim", feature = "conformance"))]

use std::time::Duration;

use lamellae_core::sim::{self, Atomics, Options};
use lamellae_core::{Atomic, AtomicOp, AtomicType, Blocking, Completion, Error, Lane, conformance};

fn conform(pes: usize, seed: u64, atomics: Atomics) -> u64 {
    let mut options = Options::new(seed);
    options.atomics = atomics;
    let outcome = sim::run(pes, &options, |transport| conformance::run(&*transport).unwrap());
    assert!(
        outcome
            .results
            .iter()
            .all(|report| report.passed.contains(&"fence") && report.not_run.contains(&"direct pointers"))
    );
    assert_eq!(outcome.results[0].passed.contains(&"contended atomics"), atomics != Atomics::None);
    outcome.trace
}

#[test]
fn it_conforms() {
    for (pes, atomics) in
        [(1, Atomics::All), (2, Atomics::None), (3, Atomics::Few), (5, Atomics::Few), (8, Atomics::All)]
    {
        conform(pes, pes as u64, atomics);
    }
}

#[test]
fn one_seed_gives_one_trace() {
    let traces = [7, 7, 8].map(|seed| conform(2, seed, Atomics::Few));
    assert!(traces[0] == traces[1] && traces[0] != traces[2], "{traces:?}");
}

#[test]
fn messages_are_reordered() {
    let outcome = sim::run(1, &Options::new(1), |transport| {
        let link = Blocking::new(&*transport).unwrap();
        (0..8).for_each(|number| link.send(0, Lane::Bulk, &[number]).unwrap());
        (0..8).map(|_| link.receive(Lane::Bulk).unwrap().1[0]).collect::<Vec<_>>()
    });
    assert!(!outcome.results[0].is_sorted());
}

#[test]
fn its_atomics_lose_updates_of_the_cpu() {
    let mut options = Options::new(1);
    options.atomics = Atomics::All;
    let outcome = sim::run(1, &options, |transport| {
        let (link, segment) = (Blocking::new(&*transport).unwrap(), transport.create_segment(8).unwrap());
        let (target, word) = (transport.attach(0, &segment.key).unwrap(), segment.base.unwrap().as_ptr());
        let (add, done, mut adds) = (Atomic::new(AtomicType::U64, AtomicOp::Add, 1), Completion::new(), 20);
        // SAFETY: an aligned word of a segment that is never destroyed, and only one thread runs.
        unsafe {
            (0..20).try_for_each(|_| link.update(&target, 0, add)).and_then(|()| link.context().quiet(&done)).unwrap();
            while done.status().is_pending() {
                add.apply(word);
                adds += 1;
                transport.poll().unwrap();
            }
            (word.cast::<u64>().read(), adds)
        }
    });
    assert!(outcome.results[0].0 < outcome.results[0].1, "{:?}", outcome.results);
}

#[test]
fn a_hang_becomes_an_error_that_names_the_seed() {
    let mut options = Options::new(42);
    options.time_limit = Duration::from_millis(50);
    let outcome = sim::run(1, &options, |transport| Blocking::new(&*transport)?.receive(Lane::Control));
    assert!(matches!(&outcome.results[0], Err(Error::Backend { message, .. }) if message.contains("seed 42")));
}
