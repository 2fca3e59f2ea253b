//! What only a stand-in can show: injected failures, counts of calls, and missing drivers.

use std::task::Poll;

use lamellae_core::{Blocking, CommMem, CommProgress, CommShutdown, Completion};
use lamellae_gpu::{Device, DeviceHeap, OpenError, Vendor};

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
