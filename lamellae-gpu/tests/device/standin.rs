//! What only a stand-in can show: injected failures, counts of calls, and missing drivers.

use std::task::Poll;

use lamellae_core::{Blocking, CommMem, CommProgress, CommShutdown, Completion, Error};
use lamellae_gpu::{CopyEngine, Device, DeviceHeap, Memory, OpenError, Stream, Vendor};

use crate::common::drivers::{self, count, fail_next};
use crate::common::{self, Node, Pe, get, job, job_with, put, settle};

#[test]
fn a_failed_call_reaches_every_owner_and_leaves_no_copy_running() {
    job(1, |pe| {
        for operation in ["event", "copy", "record", "query"] {
            let Node { gpu, .. } = pe.open();
            let ((_, own, _), context) = (pe.ring(&gpu, 64), gpu.open_context().unwrap());
            let ([earlier, quiet, last], mut word) = ([(); 3].map(|()| Completion::new()), 7u64);
            let target = (&raw mut word).cast();
            // SAFETY: inside the segment, and the word outlives the failure.
            let start = |done| unsafe { context.try_get(&own, 0, target, 8, done) };
            start(&earlier).and_then(|_| context.quiet(&quiet)).unwrap();
            fail_next(operation);
            let error = start(&last).and_then(|_| gpu.poll()).unwrap_err();
            assert!(error.to_string().contains("an injected failure (719)"), "{error}");
            assert_eq!([earlier.status(), quiet.status()], [(); 2].map(|()| Poll::Ready(Err(error.clone()))));
            assert!(last.status().is_ready());
            assert_eq!((count("queued"), gpu.engine().stats().in_flight, word), (0, 0, 7), "{operation}");
            assert_eq!((gpu.poll(), start(&last)), (Err(error.clone()), Err(error)));
        }
    });
}

#[test]
fn a_failed_allocation_or_import_leaves_nothing_behind() {
    job(2, |pe| {
        let Node { gpu, device } = pe.open();
        let before = device.memory_info().unwrap();
        for operation in ["allocate", "fill"] {
            fail_next(operation);
            assert!(gpu.create_segment(64).is_err() && device.memory_info().unwrap() == before);
        }
        let (segment, key) = pe.create(&gpu, 64);
        fail_next("open");
        assert!(gpu.attach(pe.next, &key).is_err());
        gpu.barrier().unwrap();
        gpu.heap().destroy(segment.id);
        gpu.heap().reclaim();
        assert_eq!(device.memory_info().unwrap(), before);
        gpu.shutdown().unwrap();
    });
}

#[test]
fn handles_open_once_events_are_reused_and_idle_polls_call_nothing() {
    job(2, |pe| {
        let Node { gpu, .. } = pe.open_with(|options| options.events = 5);
        let ((segment, key), link) = (pe.create(&gpu, 800), Blocking::new(&gpu).unwrap());
        gpu.attach(pe.me, &segment.key).unwrap();
        assert_eq!(count("open"), 0);
        let (first, opens) = (gpu.attach(pe.next, &key).unwrap(), count("open"));
        let second = gpu.attach(pe.next, &key).unwrap();
        assert_eq!(count("open"), opens);
        (0..100).for_each(|index| put(&link, &first, index, &[1]).unwrap());
        settle(&gpu, &link);
        let calls = [count("query"), count("context")];
        (0..100).for_each(|_| drop(gpu.poll()));
        assert_eq!(([count("query"), count("context")], count("event")), (calls, 5));
        gpu.heap().detach(&first);
        gpu.heap().reclaim();
        assert_eq!(get(&link, &second).unwrap(), [1; 100]);
        gpu.heap().detach(&second);
        gpu.heap().reclaim();
        assert_eq!(count("imported"), 0);
        gpu.shutdown().unwrap();
    });
}

/// The devices whose host data path a put to the next PE and its quiet flush, as bits.
fn flushed(pe: &Pe, hdp_flush: bool) -> u64 {
    let Node { gpu, .. } = pe.open_with(|options| options.hdp_flush = hdp_flush);
    let ((_, _, next), link, done) = (pe.ring(&gpu, 64), Blocking::new(&gpu).unwrap(), Completion::new());
    put(&link, &next, 0, &[1]).and_then(|()| link.context().quiet(&done)).unwrap();
    // Only a flush after the copy counts.
    count("flushed");
    link.wait(&done).unwrap();
    let flushed = count("flushed");
    gpu.shutdown().map(|()| flushed).unwrap()
}

#[test]
fn hip_flushes_its_own_device_and_its_peers() {
    job(2, |pe| {
        assert_eq!(flushed(pe, true), if drivers::vendor() == Some(Vendor::Hip) { 0b11 } else { 0 });
        assert_eq!(flushed(pe, false), 0);
    });
}

#[test]
fn coherent_hardware_is_not_flushed() {
    job_with(2, &[("STANDIN_COHERENT", "1")], |pe| assert_eq!(flushed(pe, true), 0));
}

#[test]
fn a_hidden_device_is_mapped_unless_it_needs_a_flush() {
    let attaches = |pe: &Pe| {
        let Node { gpu, .. } = pe.open();
        let attached = gpu.attach(pe.next, &pe.create(&gpu, 64).1).is_ok();
        gpu.shutdown().map(|()| attached).unwrap()
    };
    let check = |pe: &Pe| {
        let needs_flush = drivers::vendor() == Some(Vendor::Hip) && std::env::var_os("STANDIN_COHERENT").is_none();
        assert_eq!(attaches(pe), !needs_flush);
    };
    job_with(2, &[("STANDIN_HIDDEN", "1")], check);
    if drivers::folder().is_none() {
        job_with(2, &[("STANDIN_HIDDEN", "1"), ("STANDIN_COHERENT", "1")], check);
    }
}

#[test]
fn a_driver_with_no_device_is_an_error() {
    job_with(1, &[("STANDIN_DEVICES", "0")], |_| {
        assert!(matches!(Device::open(&Default::default()), Err(OpenError::NoDevice { count: 0, .. })));
        assert!(matches!(Device::open(&common::options()), Err(OpenError::NoDevice { count: 0, .. })));
    });
}

/// A library that is no driver.
fn no_driver() -> std::path::PathBuf {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap().into()
}

#[test]
fn the_driver_is_preferred_to_a_toolkits_stub() {
    if drivers::folder().is_some() {
        return assert_eq!(Some(Device::open(&common::options()).unwrap().vendor()), drivers::vendor());
    }
    for mut run in drivers::runs() {
        run.install_as("libcuda.so", &no_driver());
        run.start(&[]);
        run.pass();
    }
}

#[test]
fn a_dropped_stream_is_used_again_once_it_is_idle() {
    job(1, |_| {
        let device = Device::open(&common::options()).unwrap();
        let (memory, first) = (device.allocate(16).unwrap(), device.stream().unwrap());
        // SAFETY: two halves of an allocation, which waits for the device when it is dropped.
        unsafe { first.copy(memory.device_ptr(), memory.device_ptr() + 8, 8) }.unwrap();
        drop(first);
        (0..10).for_each(|_| drop(device.stream().unwrap()));
        assert_eq!(count("create_stream"), 2);
        drop(memory);
        let _both = [device.stream().unwrap(), device.stream().unwrap()];
        assert_eq!(count("create_stream"), 2);
    });
}

#[test]
fn a_library_that_is_no_driver_is_an_error() {
    if drivers::folder().is_some() {
        let error = Device::open(&Default::default()).unwrap_err();
        let names_both = ["libcuda has no", "libamdhip64 has no"].iter().all(|part| error.to_string().contains(part));
        return assert!(matches!(error, OpenError::NoDriver(_)) && names_both, "{error}");
    }
    for mut run in drivers::runs() {
        run.install(&no_driver());
        run.start(&[]);
        run.pass();
    }
}

/// The other tests prove little unless the stand-in is as strict as it claims.
#[test]
fn the_standin_is_late_and_its_memory_is_out_of_the_hosts_reach() {
    let Some(pe) = Pe::here(1) else {
        for (statuses, log) in common::start(1, &[]).map(drivers::Run::finish) {
            assert_eq!(std::os::unix::process::ExitStatusExt::signal(&statuses[0]), Some(libc::SIGSEGV), "{log}");
        }
        return;
    };
    let Node { gpu, .. } = pe.open();
    let (_, own, _) = pe.ring(&gpu, 64);
    put(&Blocking::new(&gpu).unwrap(), &own, 0, &[1]).unwrap();
    assert_eq!(count("queued"), 1);
    // SAFETY: the process is meant to die here, and to leave no core file.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        (DeviceHeap::mapped(&own) as *const u8).read_volatile();
    }
}

/// A stream, an engine, and two words that are zero.
fn ready_to_wait() -> (Stream, CopyEngine, Memory) {
    let device = Device::open(&common::options()).unwrap();
    let (stream, words) = (device.stream().unwrap(), device.allocate(16).unwrap());
    let engine = CopyEngine::new(&device, &common::options()).unwrap();
    [0, 8].into_iter().for_each(|offset| store(&stream, words.device_ptr() + offset, 0));
    (stream, engine, words)
}

/// Writes a word of device memory through an idle stream.
fn store(stream: &Stream, word: u64, value: u64) {
    static SOURCES: std::sync::Mutex<Vec<lamellae_gpu::Pinned>> = std::sync::Mutex::new(Vec::new());
    let source = stream.device().allocate_pinned(8).unwrap();
    // SAFETY: both are live words until the stream has been synchronized.
    unsafe {
        source.as_ptr().cast::<u64>().write(value);
        stream.copy(source.device_ptr(), word, 8).and_then(|()| stream.synchronize()).unwrap();
    }
    // Dropping it could wait for the other streams.
    SOURCES.lock().unwrap().push(source);
}

#[test]
fn what_is_dropped_during_a_wait_is_released_after_it() {
    job(1, |_| {
        let (stream, engine, words) = ready_to_wait();
        let device = stream.device();
        let free = device.memory_info().unwrap();
        // SAFETY: the image is text.
        let kernel = unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }.unwrap();
        let resources = (kernel, device.allocate(2 << 20).unwrap(), device.allocate_pinned(8).unwrap());
        // SAFETY: the word outlives the wait.
        assert_eq!(unsafe { engine.try_wait(&stream, (words.device_ptr(), 1), 1) }, Ok(1));
        drop(resources);
        assert_ne!(device.memory_info().unwrap(), free);
        engine.close(&Error::Closed);
        drop(engine);
        assert_eq!(device.memory_info().unwrap(), free);
    });
}

#[test]
fn a_wait_whose_event_was_not_recorded_is_let_go() {
    job(1, |_| {
        let (stream, engine, words) = ready_to_wait();
        fail_next("record");
        // SAFETY: the word outlives the wait.
        assert!(unsafe { engine.try_wait(&stream, (words.device_ptr(), 1), 1) }.is_err());
        stream.synchronize().unwrap();
        assert_eq!(count("queued"), 0);
    });
}

/// The signal lowers the word again after `close` has given up.
#[test]
fn a_wait_behind_a_long_kernel_is_let_go_when_the_engine_is_dropped() {
    job(1, |_| {
        let (stream, engine, words) = ready_to_wait();
        let (device, word, flag) = (stream.device(), words.device_ptr(), words.device_ptr() + 8);
        // SAFETY: the image is text.
        let spin = unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }.unwrap();
        // SAFETY: both words outlive the stream's work.
        unsafe {
            spin.launch(&stream, 1, 1, &[0, flag, 1]).unwrap();
            assert!(engine.try_signal(Some(&stream), (word, 1), 0, None).unwrap());
            assert_eq!(engine.try_wait(&stream, (word, 1), 2), Ok(1));
        }
        engine.close(&Error::Closed);
        store(&device.stream().unwrap(), flag, 1);
        drop(engine);
        assert_eq!(count("queued"), 0);
    });
}
