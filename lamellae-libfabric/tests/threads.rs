//! Many threads on one transport.

mod common;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::{Duration, Instant};

use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, CommInfo, CommProgress, CommShutdown, Completion, Lane,
    RemoteSegment,
};
use lamellae_libfabric::{Libfabric, Options};

/// Waits without spinning, so that one lost wake-up costs seconds.
fn sleep_until(fabric: &Libfabric, lanes: &[Lane], mut ready: impl FnMut() -> bool) {
    loop {
        fabric.poll().unwrap();
        let ticket = fabric.arm(lanes);
        if ready() {
            return;
        }
        if let Some(ticket) = ticket {
            fabric.sleep(ticket, Duration::from_secs(60));
        }
    }
}

fn has_atomics(fabric: &Libfabric) -> bool {
    !["net", "tcp"].contains(&&*fabric.provider().name)
}

fn work(fabric: &Libfabric, target: &RemoteSegment, worker: usize) {
    let link = Blocking::new(fabric).unwrap();
    for round in 0..200 {
        let (data, offset, done) = (vec![round as u8; 1 + round * 150], 64 + worker * 32768, Completion::new());
        let mut copy = vec![0xff; data.len()];
        // SAFETY: each worker has its own range of the segment, which outlives the threads.
        unsafe {
            link.put(target, offset, &data).unwrap();
            if has_atomics(fabric) {
                link.update(target, 0, Atomic::new(AtomicType::U64, AtomicOp::Add, 1)).unwrap();
            }
            link.context().quiet(&done).unwrap();
            sleep_until(fabric, &[], || done.status() == Poll::Ready(Ok(0)));
            link.get(target, offset, &mut copy).unwrap();
        }
        assert!(copy == data);
        link.send(target.pe, Lane::Bulk, &data).unwrap();
        sleep_until(fabric, &[Lane::Bulk], || link.context().try_receive(Lane::Bulk, &mut |_, _| ()).unwrap());
    }
}

#[test]
fn workers_and_a_service_thread_miss_no_wake_up() {
    for options in [Options::default(), common::without_atomics(), common::options("tcp"), common::options("shm")] {
        common::job(2, move |bootstrap| {
            let fabric = &Libfabric::open(bootstrap, &options).unwrap();
            let (segment, parts) = common::share(fabric, bootstrap, 1 << 17);
            let (target, stop, start) = (&parts[1 - fabric.my_pe()], AtomicBool::new(false), Instant::now());
            std::thread::scope(|scope| {
                scope.spawn(|| sleep_until(fabric, &[], || stop.load(SeqCst)));
                for worker in [0, 1, 2].map(|worker| scope.spawn(move || work(fabric, target, worker))) {
                    worker.join().unwrap();
                }
                fabric.barrier().unwrap();
                stop.store(true, SeqCst);
                fabric.wake();
            });
            assert!(start.elapsed() < Duration::from_secs(30));
            fabric.shutdown().unwrap();
            // SAFETY: the segment outlives the shutdown, after which nothing writes to it.
            let sum = unsafe { segment.base.unwrap().cast::<u64>().read() };
            assert_eq!(sum, if has_atomics(fabric) { 600 } else { 0 });
        });
    }
}

#[test]
fn arming_does_not_swallow_the_wake_up_of_an_earlier_ticket() {
    common::job(2, |bootstrap| {
        let options = common::options("tcp");
        let fabric = Libfabric::open(bootstrap, &options).unwrap();
        let ticket = loop {
            fabric.poll().unwrap();
            if let Some(ticket) = fabric.arm(&[]) {
                break ticket;
            }
        };
        bootstrap.all_gather(&[], &mut || ()).unwrap();
        if fabric.my_pe() == 1 {
            Blocking::new(&fabric).unwrap().send(0, Lane::Control, &[]).unwrap();
        } else {
            // These stand for other threads, which arm, find their own condition met, and leave without polling.
            while fabric.arm(&[]).is_some() {
                std::thread::yield_now();
            }
            std::thread::sleep(Duration::from_millis(50));
            assert_eq!([fabric.arm(&[]), fabric.arm(&[])], [None; 2]);
            let start = Instant::now();
            fabric.sleep(ticket, Duration::from_secs(40));
            assert!(start.elapsed() < Duration::from_secs(30), "slept although there was work");
        }
        bootstrap.all_gather(&[], &mut || drop(fabric.poll())).unwrap();
        fabric.shutdown().unwrap();
    });
}
