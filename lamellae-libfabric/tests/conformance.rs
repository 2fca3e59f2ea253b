//! The transport contract, on the software providers.

mod common;

use lamellae_core::{AtomicOp, AtomicType, Blocking, CommInfo, CommProgress, CommShutdown, Lane, conformance};
use lamellae_libfabric::{Libfabric, Options};

fn conforms(provider: &'static str, pes: usize) {
    let caps = common::job(pes, move |bootstrap| {
        let fabric = Libfabric::open(bootstrap, &common::options(provider)).unwrap();
        assert!(fabric.provider().name.starts_with(provider));
        assert!(fabric.provider().address.is_none_or(|address| address.is_loopback()));
        assert_eq!((fabric.name(), fabric.bytes_moved()), ("libfabric", 0));
        let report = conformance::run(&fabric).unwrap();
        assert_eq!(report.not_run, ["direct pointers", "own collectives"]);
        assert!(fabric.bytes_moved() > 1 << 20);
        fabric.caps().clone()
    });
    assert!(caps.iter().all(|other| *other == caps[0]));
    assert!(caps[0].atomic_op(AtomicType::F64, AtomicOp::Add) && caps[0].max_message >= 32 << 10);
    assert!(!caps[0].atomic_op(AtomicType::F64, AtomicOp::Max), "the provider's would keep a NaN");
}

#[test]
fn tcp() {
    [1, 2, 3, 8].into_iter().for_each(|pes| conforms("tcp", pes));
}

#[test]
fn the_default_provider() {
    common::job(3, |bootstrap| {
        let fabric = Libfabric::open(bootstrap, &Options::default()).unwrap();
        assert!(fabric.provider().address.is_some_and(|address| address.is_loopback()));
        assert!(conformance::run(&fabric).unwrap().passed.contains(&"contended atomics"));
    });
}

/// Without its layer, the provider that libfabric 1.17 calls `net` advertises atomics and has none.
#[test]
fn a_provider_without_atomics() {
    for pes in [2, 5] {
        common::job(pes, move |bootstrap| {
            let fabric = Libfabric::open(bootstrap, &common::without_atomics()).unwrap();
            assert!(["net", "tcp"].contains(&&*fabric.provider().name) && fabric.caps().max_message > 64 << 10);
            let report = conformance::run(&fabric).unwrap();
            assert!(report.not_run.contains(&"atomic operations") && fabric.caps().max_put_notify > 0);
        });
    }
}

/// The provider has to pick one of the two connections that each pair starts.
#[test]
fn pes_that_all_call_each_other_at_once_meet() {
    for pes in (4..8).cycle().take(20) {
        common::job(pes, move |bootstrap| {
            let fabric = Libfabric::open(bootstrap, &common::without_atomics()).unwrap();
            let (link, me) = (Blocking::new(&fabric).unwrap(), fabric.my_pe());
            let mut waiting = Vec::from_iter((0..pes).filter(|&pe| pe != me));
            let mut expected = waiting.clone();
            while !waiting.is_empty() {
                waiting.retain(|&pe| !link.context().try_send(pe, Lane::Bulk, &[&[me as u8]]).unwrap());
                fabric.poll().unwrap();
                std::thread::yield_now();
            }
            while !expected.is_empty() {
                let (from, message) = link.receive(Lane::Bulk).unwrap();
                assert_eq!(message, [expected.remove(expected.binary_search(&from).unwrap()) as u8]);
            }
            fabric.shutdown().unwrap();
        });
    }
}

#[test]
fn shm() {
    [1, 2, 3, 8].into_iter().for_each(|pes| conforms("shm", pes));
}

#[test]
fn it_opens_twice_at_once_and_again() {
    for provider in ["tcp", "shm"] {
        common::job(2, move |bootstrap| {
            assert_eq!(conformance::run_instances(|| Libfabric::open(bootstrap, &common::options(provider))), Ok(true));
        });
    }
}
