//! The async face, under tokio and under an executor of a few lines.

mod common;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Bootstrap, CommInfo, CommProgress, CommShutdown, Error, Lane, RemoteSegment, Result,
};
use lamellae_libfabric::{AsyncContext, Driver, Libfabric, Options};
use rustix::event::{PollFd, PollFlags};
use tokio::io::unix::AsyncFd;

const MIB: usize = 1 << 20;

/// Runs `driver` under tokio, and counts its turns.
async fn drive(driver: Driver, turns: Arc<AtomicUsize>) -> Result<()> {
    // SAFETY: a driver owns its descriptor, and never changes it.
    let driver = unsafe { AsyncFd::register(driver) }.unwrap();
    let readable = || async {
        turns.fetch_add(1, Relaxed);
        driver.readable().await.map(|mut guard| guard.clear_ready())
    };
    driver.get_ref().run(readable).await
}

async fn round_trip(link: AsyncContext, target: RemoteSegment, task: usize) -> Result<u64> {
    let (data, offset) = (vec![task as u8 + 1; 1 + task * 999], 64 + task * 65536);
    // SAFETY: the segment outlives the shutdown, and the counter is aligned.
    unsafe {
        let data = link.put(&target, offset, data).await?;
        link.quiet().await?;
        assert!(link.get(&target, offset, vec![0; data.len()]).await? == data);
        link.fetch(&target, 0, Atomic::new(AtomicType::U64, AtomicOp::Add, 1)).await
    }
}

async fn exercise(link: AsyncContext, target: RemoteSegment) -> Result<()> {
    let tasks: Vec<_> = (0..60).map(|task| tokio::spawn(round_trip(link.clone(), target, task))).collect();
    let mut tickets = Vec::new();
    for task in tasks {
        tickets.push(task.await.unwrap()?);
    }
    tickets.sort();
    assert_eq!(tickets, Vec::from_iter(0..60));

    // SAFETY: the segment outlives the shutdown.
    unsafe {
        assert!(link.put(&target, target.len, vec![0]).await.is_err());
        assert!(link.get(&target, usize::MAX, vec![0; 2]).await.is_err());
        assert_eq!(link.get(&target, target.len, vec![]).await, Ok(vec![]));
        // The future is dropped in mid-flight, and its memory would be reused at once if it had been freed.
        let _ = pin!(link.put(&target, 4 * MIB, vec![7; 12 * MIB])).poll(&mut Context::from_waker(Waker::noop()));
        let scribble = std::hint::black_box(vec![9u8; 12 * MIB]);
        link.quiet().await?;
        assert!(link.get(&target, 4 * MIB, scribble).await?.iter().all(|&byte| byte == 7));
    }

    // Far more than the window, to a receiver that starts late.
    let send = async {
        for number in 0..300u32 {
            link.send(target.pe, Lane::Bulk, &number.to_le_bytes().repeat(5000)).await?;
        }
        Ok(())
    };
    let receive = async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let mut sum = 0;
        for _ in 0..300 {
            sum += u32::from_le_bytes(*link.receive(Lane::Bulk).await?.1.last_chunk().unwrap());
        }
        Ok::<_, Error>(sum)
    };
    assert_eq!(tokio::try_join!(send, receive)?, ((), (0..300).sum()));
    link.send(target.pe, Lane::Control, &[]).await?;
    link.receive(Lane::Control).await.map(drop)
}

#[test]
fn under_tokio() {
    for (options, workers) in [(Options::default(), 2), (common::options("tcp"), 0), (common::options("shm"), 0)] {
        common::job(2, move |bootstrap| {
            let fabric = Libfabric::open(bootstrap, &options).unwrap();
            let (_, parts) = common::share(&fabric, bootstrap, 16 * MIB);
            let mut builder = match workers {
                0 => tokio::runtime::Builder::new_current_thread(),
                _ => tokio::runtime::Builder::new_multi_thread(),
            };
            builder.worker_threads(workers.max(1)).enable_all().build().unwrap().block_on(async {
                let turns = Arc::new(AtomicUsize::new(0));
                let driver = tokio::spawn(drive(fabric.driver().unwrap(), turns.clone()));
                exercise(fabric.async_context(), parts[1 - fabric.my_pe()]).await.unwrap();
                let (link, before) = (fabric.async_context(), turns.load(Relaxed));
                tokio::time::timeout(Duration::from_millis(200), link.receive(Lane::Bulk)).await.unwrap_err();
                let limit = if fabric.provider().name.starts_with("tcp") { 20 } else { 600 };
                assert!(turns.load(Relaxed) - before < limit, "an idle driver does not sleep");
                let waiter = tokio::spawn(async move { link.receive(Lane::Bulk).await });
                tokio::task::yield_now().await;
                fabric.shutdown().unwrap();
                assert_eq!((driver.await.unwrap(), waiter.await.unwrap()), (Ok(()), Err(Error::Closed)));
            });
        });
    }
}

#[test]
fn under_a_loop_around_poll() {
    common::job(2, |bootstrap| {
        let fabric = Libfabric::open(bootstrap, &Options::default()).unwrap();
        let (_, parts) = common::share(&fabric, bootstrap, MIB);
        let driver = fabric.driver().unwrap();
        let mut work = pin!(round_trip(fabric.async_context(), parts[1 - fabric.my_pe()], 3));
        let mut progress = pin!(driver.run(std::future::pending));
        let mut task = Context::from_waker(Waker::noop());
        while work.as_mut().poll(&mut task).map(|ticket| assert_eq!(ticket, Ok(0))).is_pending() {
            assert_eq!(progress.as_mut().poll(&mut task), Poll::Pending);
            let moment = Duration::from_millis(1).try_into().unwrap();
            rustix::event::poll(&mut [PollFd::new(&driver, PollFlags::IN)], Some(&moment)).unwrap();
        }
        fabric.shutdown().unwrap();
    });
}

struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn first_contact_needs_no_driver() {
    common::job(4, |bootstrap| {
        let options = common::options("tcp");
        let fabric = Libfabric::open(bootstrap, &options).unwrap();
        // PE 2 is not a neighbour of PE 0, so the provider turns the message away until it has connected.
        if fabric.my_pe() == 0 {
            let (link, wakes) = (fabric.async_context(), Arc::new(Wakes(AtomicUsize::new(0))));
            let (mut send, waker) = (pin!(link.send(2, Lane::Control, &[])), Waker::from(wakes.clone()));
            while send.as_mut().poll(&mut Context::from_waker(&waker)).map(Result::unwrap).is_pending() {
                while wakes.0.swap(0, Relaxed) == 0 {
                    let (ticket, start) = (fabric.arm(&[]), Instant::now());
                    ticket.into_iter().for_each(|ticket| fabric.sleep(ticket, Duration::from_secs(40)));
                    assert!(start.elapsed() < Duration::from_secs(30), "nothing woke the task");
                    fabric.poll().unwrap();
                }
            }
        }
        bootstrap.all_gather(&[], &mut || drop(fabric.poll())).unwrap();
        fabric.shutdown().unwrap();
    });
}
