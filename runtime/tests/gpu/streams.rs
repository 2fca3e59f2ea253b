//! The program's streams: kernels that spin, graph capture, and the streams and buffers of another library.

use super::*;

#[test]
fn another_librarys_stream_and_buffer_are_the_local_end() {
    job_with(Builder::new().pes(2).gpu_staging(64 << 10), |world| {
        const LEN: usize = 9000;
        let ((me, next, previous), device) = (ring(world), world.gpu()?);
        let (mine, inbox) = (filled(world, &pattern(me, LEN))?, world.device_region::<u64>(2 * LEN)?);
        let (theirs, memory) = (device.stream()?, device.allocate(8 * LEN)?);
        let (buffer, part) = (memory.device_ptr(), inbox.at(next));
        // SAFETY: the buffer has `LEN` words. It and the stream outlive the barrier.
        unsafe {
            let stream = device.stream_from_raw(theirs.as_raw());
            mine.at(next).get_into_raw(0, buffer, LEN)?;
            part.put_from_raw(0, buffer, LEN)?;
            mine.at(previous).on(&stream).get_into_raw(1, buffer, LEN - 1)?;
            part.on(&stream).put_from_raw(LEN, buffer, LEN - 1)?;
            part.put_from_raw(2 * LEN, 0, 0)?;
            assert!(matches!(part.put_from_raw(0, 0, 1), Err(Error::InvalidArgument(_))));
            assert!(matches!(part.get_into_raw(LEN + 1, buffer, LEN), Err(Error::OutOfBounds { .. })));
            assert!(matches!(part.put_from_raw(0, buffer, usize::MAX), Err(Error::OutOfBounds { .. })));
            world.barrier()?;
        }
        assert!(inbox.local().to_vec()? == [&pattern(me, LEN), &pattern(me, LEN)[1..], &[0]].concat());
        Ok(())
    });
}

/// The capture is in global mode, which forbids every thread to query an event unless that thread opts out.
#[test]
fn a_graph_capture_and_transfers_leave_each_other_alone() {
    job(2, |world| {
        let ((me, next, previous), device) = (ring(world), world.gpu()?);
        let (mine, inbox) = (filled(world, &pattern(me, 10))?, world.device_region::<u64>(30)?);
        let (theirs, context) = (device.stream()?, world.context()?);
        // SAFETY: the stream outlives the barrier.
        let stream = unsafe { device.stream_from_raw(theirs.as_raw()) };
        inbox.at(next).via(&context).on(&stream).put_from(0, &mine)?;
        drivers::while_capturing(&theirs, || {
            let refusals = [
                inbox.at(next).on(&stream).put_from(0, &mine),
                inbox.at(next).on(&stream).get_value(0).map(drop),
                inbox.at(next).on(&stream).signal(0, 1),
                inbox.wait_until_at_least(&stream, 0, 1),
            ];
            for refusal in refusals {
                assert!(matches!(&refusal, Err(Error::InvalidArgument(why)) if why.contains("graph")), "{refusal:?}");
            }
            std::thread::scope(|scope| scope.spawn(|| inbox.at(next).put_from(10, &mine)).join().unwrap())?;
            inbox.at(next).put_from(20, &mine).and_then(|()| world.quiet())
        })?;
        world.barrier()?;
        assert_eq!(inbox.local().to_vec()?, pattern(previous, 10).repeat(3));
        Ok(())
    });
}

/// Each PE has kernels on more streams than HIP has hardware queues, and its handles to the streams have gone.
#[test]
fn spinning_kernels_on_many_dropped_streams_hold_up_no_copy() {
    job(2, |world| {
        let ((me, next, previous), device, context) = (ring(world), world.gpu()?, world.context()?);
        let (flag, mine, inbox) = (filled(world, &[0])?, filled(world, &[me as u64])?, filled(world, &[9; 8])?);
        // SAFETY: the image is text.
        let spin = unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }?;
        for at in 0..8 {
            let stream = device.stream()?;
            if at < 4 {
                // The engine then has the stream's last handle, and drops it while the kernel spins.
                inbox.local().via(&context).on(&stream).put_from(at, &mine)?;
            }
            // SAFETY: the kernel reads one word of a region that outlives it.
            unsafe { spin.launch(&stream, 1, 1, &[0, flag.device_ptr(), 1]) }?;
        }
        inbox.at(next).put(4, &[me as u64; 4]).and_then(|()| world.quiet()).and_then(|()| world.sync())?;
        assert_eq!(inbox.local().to_vec()?[4..], [previous as u64; 4]);
        flag.at(next).put_value(0, 1).and_then(|()| world.barrier())?;
        assert_eq!(inbox.local().to_vec()?[..4], [me as u64; 4]);
        Ok(())
    });
}

/// Loading may wait for the kernel that spins, and the peer lets that go only after it has been served.
#[test]
fn a_pe_serves_transfers_while_it_loads_a_kernel() {
    job(2, |world| {
        let (device, flag, data) = (world.gpu()?, filled(world, &[0])?, filled(world, &[7; 40])?);
        // SAFETY: the image is text.
        let (stream, spin) = (device.stream()?, unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }?);
        if world.my_pe() == 1 {
            // SAFETY: the kernel reads one word of a region that outlives it, and the image is text.
            unsafe {
                spin.launch(&stream, 1, 1, &[0, flag.device_ptr(), 1])?;
                world.sync()?;
                drop(device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one")?);
            }
        } else {
            world.sync()?;
            // By now PE 1 is inside the load.
            std::thread::sleep(Duration::from_millis(200));
            assert_eq!(data.at(1).to_vec()?, [7; 40]);
            flag.at(1).signal(0, 1)?;
        }
        Ok(world.barrier()?)
    });
}

fn give_up_while_kernels_spin(builder: Builder) {
    let program = |world: &World| {
        let (device, flag) = (world.gpu()?, filled(world, &[0])?);
        let (stream, _memory) = (device.stream()?, (device.allocate(8)?, device.allocate_pinned(8)?));
        // SAFETY: the image is text.
        let spin = unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }?;
        world.sync()?;
        // SAFETY: the kernel reads one word of a region, which is not freed while it runs.
        unsafe { spin.launch(&stream, 1, 1, &[0, flag.device_ptr(), 1]) }?;
        world.sync()?;
        anyhow::ensure!(world.my_pe() == 1, "the program gives up");
        Ok(world.barrier()?)
    };
    observe(builder.pes(2), program, |passed, log| assert!(!passed && log.contains("the program gives up"), "{log}"));
}

#[test]
fn an_error_ends_the_job_though_kernels_spin() {
    give_up_while_kernels_spin(Builder::new());
}

#[test]
fn an_error_ends_a_job_of_threads_though_kernels_spin() {
    give_up_while_kernels_spin(Builder::new().backend(lamellae::Backend::Local).gpu_device(0));
}

/// Each PE's first stream has more puts behind a wait than there are events or pinned buffers. The signal that it waits for
/// comes from another thread's stream.
#[test]
fn a_stream_that_waits_starves_no_other() {
    job_with(Builder::new().pes(2).gpu_events(16), |world| {
        let ((me, next, previous), device) = (ring(world), world.gpu()?);
        let (mine, inbox, word) = (filled(world, &[me as u64])?, filled(world, &[9; 31])?, filled(world, &[0])?);
        let (first, second) = (device.stream()?, device.stream()?);
        std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(300));
                inbox.at(next).on(&second).put_signal_from(30, &mine, word.at(next), 0, 1)
            });
            word.wait_until_at_least(&first, 0, 1)?;
            (0..30).try_for_each(|at| inbox.at(next).on(&first).put_from(at, &mine))?;
            other.join().unwrap()
        })?;
        world.barrier_all()?;
        assert_eq!(inbox.local().to_vec()?, [previous as u64; 31]);
        Ok(())
    });
}

/// The kernel calls every function of the header, and counts what is wrong.
#[test]
#[ignore = "not run: it needs a GPU, and RING_KERNEL set to the compiled `ring.cu`"]
fn the_kernel_header_works_between_pes() {
    // These are as in `ring.cu`.
    const FILLED: usize = 0;
    const WRONG: usize = 9;
    let (len, rounds, image) = (1000, 20, std::fs::read(std::env::var("RING_KERNEL").unwrap()).unwrap());
    job_with(Builder::new().pes(3).node_shortcut(true), |world| {
        let (device, pes) = (world.gpu()?, world.num_pes());
        let (data, words) = (filled(world, &vec![0; 3 * len])?, filled(world, &[0; WRONG + 1])?);
        // The entry after the last PE's stands for a part that is not mapped.
        let table = |region: &DeviceRegion<u64>| {
            let parts = (0..pes).map(|pe| region.at(pe).device_ptr().unwrap().unwrap());
            filled(world, &Vec::from_iter(parts.chain([0])))
        };
        let (data_parts, word_parts, stream) = (table(&data)?, table(&words)?, device.stream()?);
        let [me, pes, len] = [world.my_pe(), pes, len].map(|number| number as u64);
        // SAFETY: the image is a compiler's output, and the kernel stays inside the regions, which outlive the barrier.
        unsafe {
            let kernel = device.load_kernel(&image, c"ring")?;
            kernel.launch(&stream, 1, 96, &[data_parts.device_ptr(), word_parts.device_ptr(), me, pes, len, rounds])?;
            stream.synchronize().map_err(Error::from).and_then(|()| world.barrier())?;
        }
        let words = words.local().to_vec()?;
        assert_eq!((words[FILLED], words[WRONG]), (rounds, 0));
        Ok(())
    });
}

/// PE 1 has a kernel that waits for PE 0, which first needs PE 1 to free regions, run handlers and serve transfers.
#[test]
fn a_kernel_that_waits_for_a_peer_holds_nothing_else_up() {
    job_with(Builder::new().pes(2).gpu_events(16), |world| {
        let (device, flag, data) = (world.gpu()?, filled(world, &[0])?, filled(world, &[7; 40])?);
        let (inbox, freed, sent) = (filled(world, &[0; 40])?, filled(world, &[0])?, filled(world, &[0])?);
        // SAFETY: the image is text.
        let (stream, spin) = (device.stream()?, unsafe { device.load_kernel(drivers::SPIN.as_bytes(), c"spin") }?);
        if world.my_pe() == 1 {
            // SAFETY: the kernel reads one word of a region that outlives it.
            unsafe { spin.launch(&stream, 1, 1, &[0, flag.device_ptr(), 1]) }?;
        }
        let sent = (world.my_pe() == 0).then_some(sent);
        drop(freed);
        world.quiesce()?;
        if let Some(sent) = sent {
            // By now PE 1 has used every event or slot that its stream may have.
            std::thread::sleep(Duration::from_millis(200));
            for _ in 0..3 {
                assert_eq!(world.call(1, Stamp(sent.clone()))?, 1);
            }
            flag.at(1).put_value(0, 1)?;
        } else {
            let context = world.context()?;
            for at in 0..40 {
                inbox.at(0).via(&context).on(&stream).put_from(at, &data.sub_region(at..=at)?)?;
                // In one's own memory, a copy takes an event and no slot.
                inbox.local().via(&context).on(&stream).put_from(at, &data.sub_region(at..=at)?)?;
            }
        }
        world.barrier()?;
        assert_eq!(inbox.local().to_vec()?, [7; 40]);
        Ok(())
    });
}
