//! The transport contract and its failures, with threads as PEs. They share a host, so TCP stays on loopback.

mod common;

use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, CommInfo, CommMem, CommProgress, CommShutdown, Completion,
    Error, Lane, conformance,
};
use lamellae_ucx::Ucx;

use crate::common::{SHARED_MEMORY, TCP, job, options, share};

fn conforms(transports: &'static str) {
    for pes in [1, 2, 3, 8] {
        job(pes, move |bootstrap| {
            let ucx = Ucx::open(bootstrap, &options(transports)).unwrap();
            assert_eq!((ucx.name(), ucx.bytes_moved()), ("ucx", 0));
            for part in share(&ucx, bootstrap, 4096).1 {
                assert_eq!(part.direct.is_some(), transports == SHARED_MEMORY || part.pe == ucx.my_pe());
            }
            assert_eq!(conformance::run(&ucx).unwrap().not_run, ["own collectives"]);
            assert!(ucx.bytes_moved() > 1 << 20 && ucx.atomic_op_avail(AtomicType::I32, AtomicOp::Sub));
            assert!(AtomicType::ALL.iter().all(|&ty| ucx.atomic_avail(ty)));
        });
    }
}

#[test]
fn tcp_conforms() {
    conforms(TCP);
}

#[test]
fn shared_memory_conforms() {
    conforms(SHARED_MEMORY);
}

#[test]
fn it_opens_twice_at_once_and_again() {
    for transports in [TCP, SHARED_MEMORY] {
        job(2, move |bootstrap| {
            assert_eq!(conformance::run_instances(|| Ucx::open(bootstrap, &options(transports))), Ok(true));
        });
    }
}

#[test]
fn transports_that_are_missing_or_do_not_meet_are_an_error_on_every_pe() {
    for (transports, words) in [([TCP, "nonesuch"], "UCX_TLS"), ([TCP, SHARED_MEMORY], "UCX cannot reach it")] {
        for error in job(2, move |bootstrap| Ucx::open(bootstrap, &options(transports[bootstrap.rank()])).unwrap_err())
        {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn a_forced_shutdown_reaches_every_pe_and_leaves_mappings_in_place() {
    for transports in [TCP, SHARED_MEMORY] {
        job(6, move |bootstrap| {
            let ucx = Ucx::open(bootstrap, &options(transports)).unwrap();
            let (_, parts) = share(&ucx, bootstrap, 4096);
            if ucx.my_pe() == 2 {
                ucx.force_shutdown();
            }
            let error = Blocking::new(&ucx).and_then(|link| link.receive(Lane::Bulk)).unwrap_err();
            assert!(
                matches!((ucx.my_pe(), &error), (2, Error::Closed) | (_, Error::PeerFailed { pe: 2, .. })),
                "{error}"
            );
            assert_eq!((ucx.poll(), ucx.shutdown()), (Err(error.clone()), Err(error)));
            // SAFETY: the segments are still attached, and nobody writes to them.
            assert!(parts.iter().filter_map(|part| part.direct).all(|byte| unsafe { byte.read() } == 0));
        });
    }
}

#[test]
fn a_peer_that_does_not_poll_holds_up_no_other_and_is_waited_for_until_it_dies() {
    job(3, |bootstrap| {
        let (start, ucx) = (Instant::now(), Ucx::open(bootstrap, &options(TCP)).unwrap());
        let (_, parts) = share(&ucx, bootstrap, 1 << 20);
        let (link, other) = (Blocking::new(&ucx).unwrap(), Blocking::new(&ucx).unwrap());
        let (data, mut room, add) =
            (vec![1; 1 << 20], vec![0; 1 << 20], Atomic::new(AtomicType::U64, AtomicOp::Add, 1));
        let [transfers, quiet] = [(); 2].map(|()| Completion::new());
        // SAFETY: every range is inside its segment, and the buffers outlive the transport's failure.
        unsafe {
            link.put(&parts[1], 0, &[1]).and_then(|()| link.quiet()).and_then(|()| ucx.barrier()).unwrap();
            bootstrap.all_gather(&[], &mut || drop(ucx.poll())).unwrap();
            if ucx.my_pe() == 1 {
                return std::thread::sleep(Duration::from_secs(3));
            }
            std::thread::sleep(Duration::from_millis(300));
            assert!(link.context().try_atomic(&parts[1], 0, add, Some(&transfers)).unwrap());
            assert!(link.context().try_get(&parts[1], 0, room.as_mut_ptr(), room.len(), &transfers).unwrap() > 0);
            while link.context().try_put(&parts[1], 0, data.as_ptr(), data.len(), &transfers).unwrap() > 0 {}
            link.context().quiet(&quiet).unwrap();
            other.put(&parts[2 - ucx.my_pe()], 0, &data).and_then(|()| other.quiet()).unwrap();
        }
        let error = ucx.shutdown().unwrap_err();
        assert!(matches!(error, Error::PeerFailed { pe: 1, .. }) && start.elapsed().as_secs() >= 3, "{error}");
        assert_eq!([transfers.status(), quiet.status()], [Poll::Ready(Err(error.clone())), Poll::Ready(Err(error))]);
    });
}

#[test]
fn attaching_again_maps_nothing_new_and_a_damaged_key_is_refused() {
    job(2, |bootstrap| {
        let ucx = Ucx::open(bootstrap, &options(SHARED_MEMORY)).unwrap();
        let (segment, other) = (ucx.create_segment(4096).unwrap(), 1 - ucx.my_pe());
        let key = &bootstrap.all_gather(&segment.key, &mut || ()).unwrap()[other];
        assert!((0..key.len()).all(|len| ucx.attach(other, &key[..len]).is_err()));
        assert!(ucx.attach(other, &segment.key).is_err(), "a key was accepted for the wrong PE");
        for bit in 0..8 * key.len() {
            let mut damaged = key.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(ucx.attach(other, &damaged), Err(Error::Corrupt(_))), "bit {bit}");
        }
        let gone = ucx.create_segment(4096).unwrap();
        // SAFETY: nobody has attached it.
        unsafe { ucx.destroy_segment(gone.id) };
        assert!(matches!(ucx.attach(ucx.my_pe(), &gone.key), Err(Error::Corrupt(_))));
        let first = ucx.attach(other, key).unwrap();
        // SAFETY: it was just attached, and is not used.
        unsafe { ucx.detach(&first) };
        // This would be likely to take the address, if that were free.
        ucx.create_segment(4096).unwrap();
        assert_eq!(ucx.attach(other, key).unwrap().direct, first.direct);
        ucx.shutdown().unwrap();
    });
}

#[test]
fn single_words_arrive_whatever_their_alignment() {
    job(2, |bootstrap| {
        let ucx = Ucx::open(bootstrap, &options(TCP)).unwrap();
        let (target, link) = (share(&ucx, bootstrap, 4096).1[1 - ucx.my_pe()], Blocking::new(&ucx).unwrap());
        let (mut expected, mut seen) = ([0; 4096], [0; 4096]);
        // SAFETY: every range is inside the segment.
        unsafe {
            for index in 0..200 {
                let (offset, word) = (index * 16 + index % 9, [1, 2, 3, 4, 5, 6, 7, 8].map(|byte| byte + index as u8));
                let word = &word[..4 << (index % 2)];
                expected[offset..][..word.len()].copy_from_slice(word);
                link.put(&target, offset, word).unwrap();
            }
            link.quiet().and_then(|()| link.get(&target, 0, &mut seen)).unwrap();
        }
        assert_eq!(seen, expected);
        ucx.shutdown().unwrap();
    });
}

#[test]
fn staggered_shutdowns_never_fail() {
    for transports in [TCP, SHARED_MEMORY] {
        job(4, move |bootstrap| {
            for round in 0..5 {
                let ucx = Ucx::open(bootstrap, &options(transports)).unwrap();
                let link = Blocking::new(&ucx).unwrap();
                (0..4).for_each(|pe| link.send(pe, Lane::Bulk, &[0; 20_000]).unwrap());
                std::thread::sleep(Duration::from_millis(((ucx.my_pe() + round) % 4 * 5) as u64));
                ucx.shutdown().unwrap();
            }
        });
    }
}

#[test]
fn a_fetched_value_outlasts_other_operations_on_its_completion() {
    job(2, |bootstrap| {
        let ucx = Ucx::open(bootstrap, &options(TCP)).unwrap();
        let (target, link) = (share(&ucx, bootstrap, 4096).1[1 - ucx.my_pe()], Blocking::new(&ucx).unwrap());
        let (done, load, mut room) = (Completion::new(), Atomic::new(AtomicType::U64, AtomicOp::Load, 0), [0; 64]);
        // SAFETY: every range is inside the segment, and the buffer outlives the wait.
        unsafe {
            link.put(&target, 0, &77u64.to_le_bytes()).and_then(|()| link.quiet()).unwrap();
            assert!(link.context().try_atomic(&target, 0, load, Some(&done)).unwrap());
            assert_eq!(link.context().try_get(&target, 0, room.as_mut_ptr(), 64, &done), Ok(64));
        }
        link.context().quiet(&done).unwrap();
        assert_eq!(link.wait(&done), Ok(77));
        ucx.shutdown().unwrap();
    });
}

/// What this guards against is an abort, so it runs in a process of its own.
#[test]
fn requests_from_a_pe_that_has_since_died_are_an_error_and_no_abort() {
    if std::env::var_os("TEST_IS_CHILD").is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg("has_since_died").env("TEST_IS_CHILD", "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    job(2, |bootstrap| {
        let ucx = Ucx::open(bootstrap, &options(TCP)).unwrap();
        let (target, mut room) = (share(&ucx, bootstrap, 1 << 20).1[0], vec![0; 1 << 20]);
        ucx.barrier().unwrap();
        bootstrap.all_gather(&[], &mut || drop(ucx.poll())).unwrap();
        bootstrap.all_gather(&[], &mut || ()).unwrap();
        if ucx.my_pe() == 1 {
            let (context, done) = (ucx.open_context().unwrap(), Completion::new());
            let add = Atomic::new(AtomicType::U64, AtomicOp::Add, 1);
            for _ in 0..16 {
                // SAFETY: both ranges are inside the segment, and the buffer outlives the transport.
                unsafe {
                    assert!(context.try_atomic(&target, 0, add, Some(&done)).unwrap());
                    assert!(context.try_get(&target, 0, room.as_mut_ptr(), room.len(), &done).unwrap() > 0);
                }
            }
            drop((ucx, context));
            return drop(bootstrap.all_gather(&[], &mut || ()));
        }
        bootstrap.all_gather(&[], &mut || ()).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert!(matches!(ucx.poll(), Err(Error::PeerFailed { pe: 1, .. })));
        // SAFETY: the word is this PE's own, and nobody writes to it any more.
        assert_eq!(unsafe { target.direct.unwrap().cast::<u64>().read() }, 0, "a dead PE's request was served");
    });
}

#[test]
fn segments_are_zeroed_however_ucx_allocates() {
    for methods in [None, Some("heap")] {
        job(2, move |bootstrap| {
            let mut options = options(TCP);
            options.settings.extend(methods.map(|methods| ("ALLOC_PRIO".into(), methods.into())));
            let ucx = Ucx::open(bootstrap, &options).unwrap();
            for len in [8192, 2 << 20].repeat(4) {
                let segment = ucx.create_segment(len).unwrap();
                // SAFETY: the segment has this length, and no other PE knows of it.
                unsafe {
                    let bytes = std::slice::from_raw_parts_mut(segment.base.unwrap().as_ptr(), len);
                    assert!(*bytes == vec![0; len], "{len} bytes by {methods:?}");
                    bytes.fill(0xff);
                    ucx.destroy_segment(segment.id);
                }
            }
            ucx.shutdown().unwrap();
        });
    }
}
