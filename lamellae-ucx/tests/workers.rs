//! Several contexts at once, each with a worker of its own.

mod common;

use std::ptr::NonNull;
use std::sync::Barrier;
use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, CommInfo, CommMem, CommProgress, CommShutdown, Completion,
    Error, RemoteSegment,
};
use lamellae_ucx::Ucx;

use crate::common::{SHARED_MEMORY, TCP, job, options, share};

fn atomic(op: AtomicOp, operand: u64) -> Atomic {
    Atomic::new(AtomicType::U64, op, operand)
}

/// Runs `pe` with every PE's part of 1 MiB: over TCP, over mapped memory, and over shared-memory queues.
fn each_way(pes: usize, pe: fn(&Ucx, &[RemoteSegment])) {
    for (transports, registered) in [(TCP, false), (SHARED_MEMORY, false), (SHARED_MEMORY, true)] {
        job(pes, move |bootstrap| {
            let mut memory = vec![0u64; 1 << 17];
            let ucx = Ucx::open(bootstrap, &options(transports)).unwrap();
            let mut parts = share(&ucx, bootstrap, 1 << 20).1;
            if registered {
                // SAFETY: the memory outlives the transport, and is used only through it.
                let segment = unsafe { ucx.register(NonNull::from(&mut memory[..]).cast(), 1 << 20) }.unwrap();
                let keys = bootstrap.all_gather(&segment.key, &mut || drop(ucx.poll())).unwrap();
                parts = keys.iter().enumerate().map(|(pe, key)| ucx.attach(pe, key).unwrap()).collect();
            }
            pe(&ucx, &parts);
            ucx.shutdown().unwrap();
        });
    }
}

#[test]
fn threads_put_get_and_count_at_once() {
    const THREADS: usize = 4;
    const ROUNDS: usize = 20;
    each_way(3, |ucx, parts| {
        let together = Barrier::new(THREADS);
        let work = |thread: usize| {
            let (link, offset) = (Blocking::new(ucx).unwrap(), (1 + ucx.my_pe() * THREADS + thread) << 16);
            together.wait();
            for (round, part) in (0..ROUNDS).flat_map(|round| parts.iter().map(move |part| (round, part))) {
                let data = vec![(round * THREADS + thread + 1) as u8; [8, 100, 60_000][round % 3]];
                let (mut seen, fence) = (vec![0; data.len()], Completion::new());
                // SAFETY: every range is inside the segment.
                unsafe {
                    link.put(part, offset, &data).unwrap();
                    link.context().fence(&fence).and_then(|()| link.wait(&fence)).unwrap();
                    let first = link.fetch(part, offset, atomic(AtomicOp::Load, 0)).unwrap();
                    assert_eq!(first.to_le_bytes(), data[..8]);
                    link.get(part, offset, &mut seen).unwrap();
                    link.fetch(part, 0, atomic(AtomicOp::Add, 1)).unwrap();
                }
                assert!(seen == data, "round {round} of thread {thread} on PE {}", part.pe);
            }
        };
        // The second set of threads gets the workers of the first.
        for _ in 0..2 {
            std::thread::scope(|scope| (0..THREADS).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        }
        ucx.barrier().unwrap();
        // SAFETY: the word is inside the segment.
        let count = unsafe { Blocking::new(ucx).unwrap().fetch(&parts[ucx.my_pe()], 0, atomic(AtomicOp::Load, 0)) };
        assert_eq!(count, Ok((2 * 3 * THREADS * ROUNDS) as u64));
    });
}

/// Each thread's worker numbers its transfers alike, and short segments make UCX cut the pieces up again.
#[test]
fn long_transfers_of_several_workers_arrive_whole_over_tcp() {
    const ROOM: usize = 8 << 20;
    const PIECE: usize = 378 << 10;
    for segment in [None, Some("8K")] {
        job(2, move |bootstrap| {
            let mut options = options(TCP);
            options.settings.extend(segment.map(|size| ("TCP_TX_SEG_SIZE".into(), size.into())));
            let ucx = Ucx::open(bootstrap, &options).unwrap();
            let part = &share(&ucx, bootstrap, 3 * ROOM).1[1 - ucx.my_pe()];
            let work = |thread: usize| {
                let (link, start) = (Blocking::new(&ucx).unwrap(), thread * ROOM + thread);
                for len in [1, 16 << 10, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE, 16 * PIECE, 16 * PIECE + 1] {
                    let mut expected = Vec::from_iter((0..len).map(|at| ((at + len + thread) % 251 + 1) as u8));
                    let (mut source, mut seen) = (expected.clone(), vec![255; len + 1]);
                    // SAFETY: both ranges are inside the segment.
                    unsafe {
                        link.put(part, start, &source).unwrap();
                        source.fill(0);
                        link.quiet().unwrap();
                        link.get(part, start, &mut seen).unwrap();
                    }
                    expected.push(0);
                    assert!(seen == expected, "{len} bytes of thread {thread}");
                }
            };
            std::thread::scope(|scope| (0..3).for_each(|thread| drop(scope.spawn(move || work(thread)))));
            ucx.shutdown().unwrap();
        });
    }
}

#[test]
fn quiet_all_covers_dropped_contexts_even_more_than_there_are_workers() {
    each_way(2, |ucx, parts| {
        let (target, done, data) = (&parts[1 - ucx.my_pe()], Completion::new(), [7; 30_000]);
        let contexts: Vec<_> = (0..20).map(|_| ucx.open_context().unwrap()).collect();
        for (index, context) in contexts.iter().enumerate() {
            // SAFETY: every range is inside the segment, and the source outlives the wait.
            unsafe {
                let taken = context.try_put(target, 8 + index * data.len(), data.as_ptr(), data.len(), &done);
                assert_eq!(taken, Ok(data.len()));
                assert_eq!(context.try_atomic(target, 0, atomic(AtomicOp::Add, 1), None), Ok(true));
            }
        }
        drop(contexts);
        let (link, mut seen) = (Blocking::new(ucx).unwrap(), vec![0; 8 + 20 * data.len()]);
        ucx.quiet_all(&done).and_then(|()| link.wait(&done)).and_then(|_| ucx.barrier()).unwrap();
        // SAFETY: the range is inside the segment.
        unsafe { link.get(&parts[ucx.my_pe()], 0, &mut seen) }.unwrap();
        assert_eq!(seen[..8], 20u64.to_le_bytes());
        assert!(seen[8..].iter().all(|&byte| byte == 7));
    });
}

#[test]
fn a_reply_to_any_worker_ends_a_sleep() {
    each_way(2, |ucx, parts| {
        let links = [(); 3].map(|()| Blocking::new(ucx).unwrap());
        for round in 0..6 {
            ucx.barrier().unwrap();
            if ucx.my_pe() == 1 {
                std::thread::sleep(Duration::from_millis(50));
                continue;
            }
            let (context, done, start) = (links[round % 3].context(), Completion::new(), Instant::now());
            // SAFETY: the word is inside the segment.
            assert_eq!(unsafe { context.try_atomic(&parts[1], 0, atomic(AtomicOp::Add, 1), Some(&done)) }, Ok(true));
            while done.status().is_pending() {
                if let (Some(ticket), Poll::Pending) = (ucx.arm(&[]), done.status()) {
                    ucx.sleep(ticket, Duration::from_secs(20));
                }
                ucx.poll().unwrap();
            }
            assert!(start.elapsed() < Duration::from_secs(20), "a wake-up was lost");
            assert_eq!(done.status(), Poll::Ready(Ok(round as u64)));
        }
    });
}

#[test]
fn workers_follow_segments_that_come_and_go() {
    for transports in [TCP, SHARED_MEMORY] {
        job(2, move |bootstrap| {
            let ucx = Ucx::open(bootstrap, &options(transports)).unwrap();
            let links = [(); 3].map(|()| Blocking::new(&ucx).unwrap());
            for _ in 0..12 {
                let (segment, parts) = share(&ucx, bootstrap, 4096);
                // SAFETY: the word is inside the segment, which every PE has finished with after the barrier.
                unsafe {
                    for (count, link) in (0..).zip(&links) {
                        assert_eq!(link.fetch(&parts[1 - ucx.my_pe()], 0, atomic(AtomicOp::Add, 1)), Ok(count));
                    }
                    ucx.barrier().unwrap();
                    parts.iter().for_each(|part| ucx.detach(part));
                    ucx.destroy_segment(segment.id);
                }
            }
            ucx.shutdown().unwrap();
        });
    }
}

#[test]
fn closing_fails_the_operations_of_every_worker() {
    job(2, |bootstrap| {
        let mut room = [[0; 4096]; 3];
        let ucx = Ucx::open(bootstrap, &options(TCP)).unwrap();
        let target = share(&ucx, bootstrap, 4096).1[1];
        // From here on PE 1 serves nothing.
        bootstrap.all_gather(&[], &mut || ()).unwrap();
        if ucx.my_pe() == 0 {
            let started = room.each_mut().map(|room| {
                let (context, done) = (ucx.open_context().unwrap(), Completion::new());
                // SAFETY: the range is inside the segment, and the buffer outlives the transport.
                assert_eq!(unsafe { context.try_get(&target, 0, room.as_mut_ptr(), 4096, &done) }, Ok(4096));
                (context, done)
            });
            ucx.poll().unwrap();
            ucx.force_shutdown();
            for (context, done) in started {
                assert_eq!(done.status(), Poll::Ready(Err(Error::Closed)));
                assert_eq!(context.quiet(&Completion::new()), Err(Error::Closed));
            }
        }
        bootstrap.all_gather(&[], &mut || ()).unwrap();
    });
}
