//! Jobs that go wrong end in errors, on every PE.

mod common;

use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae_core::{Blocking, Bootstrap, CommInfo, CommMem, CommProgress, CommShutdown, Completion, Error, Lane};
use lamellae_libfabric::{Libfabric, Options};

#[test]
fn an_unknown_provider_on_one_pe_is_an_error_on_all() {
    let errors = common::job(3, |bootstrap| {
        let provider = if bootstrap.rank() == 1 { "nonesuch" } else { "tcp" };
        Libfabric::open(bootstrap, &common::options(provider)).unwrap_err()
    });
    assert!(matches!(
        errors[..],
        [Error::PeerFailed { pe: 1, .. }, Error::Backend { .. }, Error::PeerFailed { pe: 1, .. }]
    ));
    for text in errors.iter().map(Error::to_string) {
        assert!(text.contains("nonesuch") && text.contains("tcp;ofi_rxm on lo (127.0.0.1)"), "{text}");
    }
}

#[test]
fn different_providers_are_an_error() {
    let errors = common::job(2, |bootstrap| {
        Libfabric::open(bootstrap, &common::options(["tcp", "shm"][bootstrap.rank()])).unwrap_err().to_string()
    });
    assert!(errors.iter().all(|text| text.contains("no provider joins all the PEs")), "{errors:?}");
}

#[test]
fn a_shutdown_does_not_pass_for_a_barrier() {
    let outcomes = common::job(3, |bootstrap| {
        let fabric = Libfabric::open(bootstrap, &common::options("tcp")).unwrap();
        if fabric.my_pe() == 1 { fabric.shutdown() } else { fabric.barrier() }.unwrap_err().to_string()
    });
    assert!(outcomes.iter().any(|error| error.contains("PE 1 called `shutdown`")), "{outcomes:?}");
}

#[test]
fn a_forced_shutdown_reaches_every_pe() {
    for options in [Options::default(), common::without_atomics(), common::options("tcp")] {
        let errors = common::job(6, move |bootstrap| {
            let fabric = Libfabric::open(bootstrap, &options).unwrap();
            if fabric.my_pe() == 2 {
                fabric.force_shutdown();
            }
            let (start, error) = (Instant::now(), Blocking::new(&fabric).and_then(|link| link.receive(Lane::Bulk)));
            assert!(start.elapsed() < Duration::from_secs(30), "it took as long as a link's time-out");
            assert_eq!((fabric.poll().err(), fabric.shutdown().err()), (error.clone().err(), error.clone().err()));
            error.unwrap_err()
        });
        for (pe, error) in errors.iter().enumerate() {
            assert!(matches!((pe, error), (2, Error::Closed) | (_, Error::PeerFailed { pe: 2, .. })), "{error}");
        }
    }
}

#[test]
fn a_peer_that_does_not_poll_is_waited_for_until_it_dies() {
    common::job(2, |bootstrap| {
        let mut options = common::options("tcp");
        options.link_timeout = Some(Duration::from_secs(1));
        let fabric = Libfabric::open(bootstrap, &options).unwrap();
        let (_, parts) = common::share(&fabric, bootstrap, 4096);
        let start = Instant::now();
        bootstrap.all_gather(&[], &mut || ()).unwrap();
        if fabric.my_pe() == 1 {
            return std::thread::sleep(Duration::from_secs(3));
        }
        let (link, quiet) = (Blocking::new(&fabric).unwrap(), Completion::new());
        // SAFETY: inside the segment, whose owner never serves the put.
        unsafe { link.put(&parts[1], 0, &[1]) }.unwrap();
        link.context().quiet(&quiet).unwrap();
        let error = fabric.shutdown().unwrap_err();
        assert!(matches!(error, Error::PeerFailed { pe: 1, .. }) && start.elapsed().as_secs() >= 3, "{error}");
        assert_eq!(quiet.status(), Poll::Ready(Err(error)));
    });
}

#[test]
fn a_wrong_memory_key_touches_nothing() {
    common::job(2, |bootstrap| {
        let mut options = Options::default();
        options.link_timeout = Some(Duration::from_secs(2));
        let fabric = Libfabric::open(bootstrap, &options).unwrap();
        let (segment, mut parts) = common::share(&fabric, bootstrap, 4096);
        assert!(parts[0].route[0].abs_diff(parts[1].route[0]) > 1 << 16, "the keys look predictable");
        assert!(fabric.attach(1 - fabric.my_pe(), &segment.key).is_err(), "a key was accepted for the wrong PE");
        if fabric.my_pe() == 0 {
            parts[1].route[0] ^= 1;
            let link = Blocking::new(&fabric).unwrap();
            // SAFETY: the provider checks keys, and the range would lie inside the segment anyway.
            assert!(unsafe { link.put(&parts[1], 0, &[1]) }.and_then(|()| link.quiet()).is_err());
        }
        bootstrap.all_gather(&[], &mut || drop(fabric.poll())).unwrap();
        // SAFETY: the segment outlives a failure of its transport, and nothing is in flight.
        assert_eq!(unsafe { segment.base.unwrap().read() }, 0);
    });
}

#[test]
fn staggered_shutdowns_never_fail() {
    for options in [Options::default(), common::without_atomics(), common::options("tcp"), common::options("shm")] {
        common::job(4, move |bootstrap| {
            for round in 0..5 {
                let fabric = Libfabric::open(bootstrap, &options).unwrap();
                let link = Blocking::new(&fabric).unwrap();
                (0..4).for_each(|pe| link.send(pe, Lane::Bulk, &[0; 20_000]).unwrap());
                std::thread::sleep(Duration::from_millis(((fabric.my_pe() + round) % 4 * 5) as u64));
                fabric.shutdown().unwrap();
            }
        });
    }
}
