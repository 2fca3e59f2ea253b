//! The crate alone, between real processes. These run on the stand-ins and on real hardware.

mod common;
mod standin;

use std::sync::Arc;

use common::{Node, Pe, drivers, get, job, put, settle};
use lamellae_core::{Blocking, CommMem, CommProgress, CommShutdown, Completion, Error, Lane, conformance, wait_until};
use lamellae_gpu::{Address, Device, DeviceHeap, Gpu, OpenError, Transfer};
use lamellae_shmem::Shmem;

fn conform(gpu: &Gpu) {
    let not_run = ["direct pointers", "registered memory", "atomic operations", "contended atomics", "own collectives"];
    assert_eq!(conformance::run(gpu).unwrap().not_run, not_run);
}

#[test]
fn two_processes_conform() {
    job(2, |pe| conform(&pe.open().gpu));
}

#[test]
fn three_processes_conform_with_tiny_rings() {
    job(3, |pe| conform(&pe.open_with(|options| (options.events, options.staging) = (2, 64 << 10)).gpu));
}

/// Threads as PEs reach each other without IPC, because a process cannot open its own handles.
#[test]
fn two_threads_conform() {
    job(1, |_| {
        let (options, carriers) = (common::options(), Shmem::local(2, &Default::default()).unwrap());
        let open = |carrier| Gpu::open(Arc::new(carrier), &Device::open(&options).unwrap(), &options).unwrap();
        let gpus: Vec<_> = carriers.into_iter().map(open).collect();
        std::thread::scope(|scope| gpus.iter().for_each(|gpu| drop(scope.spawn(|| conform(gpu)))));
    });
}

#[test]
fn ten_thousand_puts_before_one_quiet() {
    job(2, |pe| {
        let Node { gpu, .. } = pe.open();
        let ((_, own, next), link) = (pe.ring(&gpu, 80_000), Blocking::new(&gpu).unwrap());
        (0..10_000).for_each(|index| put(&link, &next, index, &[(index + pe.next) as u64]).unwrap());
        settle(&gpu, &link);
        assert!(get(&link, &own).unwrap().into_iter().eq((pe.me as u64..).take(10_000)));
        let stats = gpu.engine().stats();
        assert_eq!((stats.in_flight, stats.high_water, stats.events), (0, 400, 400));
        gpu.shutdown().unwrap();
    });
}

#[test]
fn a_thousand_reallocations_keep_data_right_and_memory_flat() {
    job(2, |pe| {
        let Node { gpu, device } = pe.open();
        let (link, mut addresses, mut free) = (Blocking::new(&gpu).unwrap(), Vec::new(), Vec::new());
        for round in 0..1000 {
            let (segment, own, next) = pe.ring(&gpu, 4096);
            put(&link, &next, 1, &[round, pe.next as u64]).unwrap();
            settle(&gpu, &link);
            assert_eq!(get(&link, &own).unwrap()[..4], [0, round, pe.me as u64, 0]);
            addresses.push(DeviceHeap::mapped(&own));
            free.push(device.memory_info().unwrap().0);
            assert!(gpu.heap().segments() <= 3);
            // No barrier: the owner may well get there before the importer.
            gpu.heap().destroy(segment.id);
            gpu.heap().detach(&next);
        }
        assert!(free[10] <= free[990] + (16 << 20), "free memory fell from {} to {}", free[10], free[990]);
        addresses.sort();
        addresses.dedup();
        assert!(addresses.len() < 500, "addresses were hardly reused, so the test shows nothing");
        gpu.shutdown().unwrap();
    });
}

#[test]
fn the_owner_frees_only_after_the_importer_has_closed() {
    job(2, |pe| {
        let Node { gpu, .. } = pe.open();
        let ((segment, key), link) = (pe.create(&gpu, 64), Blocking::new(&gpu).unwrap());
        let [first, second] = [(); 2].map(|()| gpu.attach(pe.next, &key).unwrap());
        gpu.barrier().unwrap();
        gpu.heap().destroy(segment.id);
        gpu.heap().detach(&first);
        gpu.heap().reclaim();
        gpu.barrier().unwrap();
        gpu.heap().reclaim();
        put(&link, &second, 0, &[7; 8]).unwrap();
        assert_eq!((get(&link, &second).unwrap(), gpu.heap().segments()), (vec![7; 8], 1));
        gpu.barrier().unwrap();
        gpu.heap().detach(&second);
        gpu.heap().reclaim();
        gpu.barrier().unwrap();
        gpu.heap().reclaim();
        assert_eq!(gpu.heap().segments(), 0);
        gpu.barrier().unwrap();
        assert!(gpu.attach(pe.next, &key).unwrap_err().to_string().contains("has freed"));
        gpu.shutdown().unwrap();
    });
}

#[test]
fn a_kernel_stores_to_a_peer_and_a_copy_follows_it_on_its_stream() {
    job(2, |pe| {
        let Node { gpu, device } = pe.open();
        let ((_, own, next), link) = (pe.ring(&gpu, 8 * 3000), Blocking::new(&gpu).unwrap());
        let (here, there, stream) = (DeviceHeap::mapped(&own), DeviceHeap::mapped(&next), device.stream().unwrap());
        let mut copy = Transfer::new(Address::Device(there + 8000), Address::Device(there + 16_000), 8000);
        copy.stream = Some(&stream);
        put(&link, &own, 0, &[10 * pe.next as u64; 1000]).and_then(|()| link.quiet()).unwrap();
        let done = Completion::new();
        // SAFETY: the kernel and the copy stay inside the two segments.
        unsafe {
            let kernel = device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one").unwrap();
            kernel.launch(&stream, 4, 256, &[there + 8000, here, 1000]).unwrap();
            assert_eq!(gpu.engine().try_copy(copy, Some(&done)), Ok(8000));
            link.wait(&done).unwrap();
        }
        gpu.barrier().unwrap();
        assert_eq!(get(&link, &own).unwrap()[1000..], [10 * pe.me as u64 + 1; 2000]);
        gpu.shutdown().unwrap();
    });
}

#[test]
fn a_kernel_reaches_host_memory_that_the_caller_pinned() {
    job(1, |pe| {
        let (Node { device, .. }, mut words) = (pe.open(), Vec::from_iter(0..1000u64));
        let (stream, base) = (device.stream().unwrap(), std::ptr::NonNull::from(&mut words[..]).cast());
        // SAFETY: the kernel stays inside the vector, which outlives it and the pinning.
        unsafe {
            let pinned = device.pin(base, 8000).unwrap();
            let kernel = device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one").unwrap();
            kernel.launch(&stream, 4, 256, &[pinned.device_ptr(), pinned.device_ptr(), 1000]).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(pinned.as_ptr(), base.as_ptr());
        }
        assert!(words.into_iter().eq(1..=1000));
    });
}

#[test]
fn a_kernel_spins_until_a_peer_signals_and_a_capture_is_refused() {
    job(2, |pe| {
        let Node { gpu, device } = pe.open();
        let ((_, own, next), link) = (pe.ring(&gpu, 16), Blocking::new(&gpu).unwrap());
        let (here, there, stream) = (DeviceHeap::mapped(&own), DeviceHeap::mapped(&next), device.stream().unwrap());
        let (engine, done) = (gpu.engine(), Completion::new());
        let refusal = drivers::while_capturing(&stream, || engine.try_mark(&stream, 0, &done));
        assert!(matches!(refusal, Err(Error::Unsupported(_))));
        // SAFETY: the image is text, and every word is inside one of the two segments.
        unsafe {
            let spin = device.load_kernel(drivers::SPIN.as_bytes(), c"spin").unwrap();
            spin.launch(&stream, 1, 1, &[0, here, 1]).unwrap();
            assert_eq!(engine.try_signal(Some(&stream), (there + 8, 2), 0, None), Ok(true));
            assert_eq!(engine.try_wait(&stream, (here + 8, 1), 2), Ok(1));
            assert_eq!(engine.try_mark(&stream, 0, &done), Ok(true));
            assert!(get(&link, &own).unwrap() == [0, 0] && done.status().is_pending());
            gpu.barrier().unwrap();
            assert_eq!(engine.try_signal(None, (there, 1), 0, None), Ok(true));
            link.wait(&done).unwrap();
        }
        assert_eq!(get(&link, &own).unwrap(), [1, 2]);
        gpu.shutdown().unwrap();
    });
}

#[test]
fn waits_do_not_run_far_ahead_and_closing_ends_them() {
    job(1, |pe| {
        let Node { gpu, device } = pe.open();
        let (word, stream) = (DeviceHeap::mapped(&pe.ring(&gpu, 8).1), device.stream().unwrap());
        // SAFETY: the word is the whole segment.
        let queued =
            (1..).take_while(|&least| unsafe { gpu.engine().try_wait(&stream, (word, 1), least) }.unwrap() > 0);
        assert_eq!(queued.count(), 128);
        gpu.force_shutdown();
        stream.synchronize().unwrap();
    });
}

#[test]
fn any_thread_may_call_and_shutdown_drains() {
    job(1, |pe| {
        let Node { gpu, .. } = pe.open();
        let (_, own, _) = std::thread::scope(|scope| scope.spawn(|| pe.ring(&gpu, 8 * 800)).join().unwrap());
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let link = Blocking::new(&gpu).unwrap();
                scope
                    .spawn(move || (thread..800).step_by(4).for_each(|at| put(&link, &own, at, &[at as u64]).unwrap()));
            }
        });
        let (context, done, mut words) = (gpu.open_context().unwrap(), Completion::new(), vec![0u64; 800]);
        // SAFETY: the whole segment, and a vector that outlives the shutdown.
        let mut start = || unsafe { context.try_get(&own, 0, words.as_mut_ptr().cast(), 6400, &done) };
        wait_until(&gpu, &[], || Ok((start()? == 6400).then_some(()))).unwrap();
        gpu.shutdown().unwrap();
        assert!(done.status() == Ok(0).into() && words.into_iter().eq(0..800));
    });
}

#[test]
fn a_dead_peer_fails_waiting_calls_and_releases_its_imports() {
    let Some(pe) = Pe::here(2) else {
        for (statuses, log) in common::start(2, &[]).map(drivers::Run::finish) {
            assert!(statuses[0].success() && statuses[1].code().is_none(), "{statuses:?} {log}");
        }
        return;
    };
    let Node { gpu, .. } = pe.open();
    let ((segment, _, next), link) = (pe.ring(&gpu, 4096), Blocking::new(&gpu).unwrap());
    put(&link, &next, 0, &[1]).unwrap();
    settle(&gpu, &link);
    if pe.me == 1 {
        link.receive(Lane::Control).unwrap();
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    link.send(1, Lane::Control, &[]).unwrap();
    assert!(matches!(link.receive(Lane::Control), Err(Error::PeerFailed { pe: 1, .. })));
    assert!(matches!(put(&link, &next, 0, &[2]), Err(Error::PeerFailed { pe: 1, .. })));
    gpu.heap().destroy(segment.id);
    while gpu.heap().segments() > 0 {
        gpu.heap().reclaim();
    }
}

#[test]
fn a_device_that_is_not_there_is_an_error() {
    job(1, |_| {
        let mut options = common::options();
        options.device = Device::count(&options).unwrap();
        let error = Device::open(&options).unwrap_err();
        assert!(matches!(error, OpenError::NoDevice { wanted, count, .. } if wanted == count), "{error}");
    });
}
