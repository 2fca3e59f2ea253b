//! The transport contract, on the software providers.

mod common;

use lamellae_core::{AtomicOp, AtomicType, CommInfo, conformance};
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
    let bare = |name| lamellae_libfabric::providers().unwrap().iter().any(|provider| provider.name == name);
    let provider = if bare("tcp") { "tcp;" } else { "net;" };
    common::job(2, move |bootstrap| {
        let fabric = Libfabric::open(bootstrap, &common::options(provider)).unwrap();
        assert!(conformance::run(&fabric).unwrap().not_run.contains(&"atomic operations"));
    });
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
