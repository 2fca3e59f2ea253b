//! Signals and waits in the order of a stream.

use super::*;

/// Passes blocks round the ring with no host synchronization. Each round's block is copied aside by the stream, right
/// after its wait, so a signal that overtook its data leaves a wrong copy.
pub(crate) fn pass_blocks(world: &World, len: usize, rounds: usize) -> Result<()> {
    let ((me, next, previous), stream) = (ring(world), world.gpu()?.stream()?);
    let (inbox, words) = (world.device_region::<u64>(len)?, world.device_region::<u64>(2)?);
    let (mine, kept) = (filled(world, &pattern(me, len * rounds))?, world.device_region::<u64>(len * rounds)?);
    let (filled, emptied) = (0, 1);
    for round in 0..rounds {
        let (block, number) = (mine.sub_region(round * len..(round + 1) * len)?, round as u64 + 1);
        words.wait_until_at_least(&stream, emptied, number - 1)?;
        inbox.at(next).on(&stream).put_signal_from(0, &block, words.at(next), filled, number)?;
        words.wait_until_at_least(&stream, filled, number)?;
        kept.local().on(&stream).put_from(round * len, &inbox)?;
        words.at(previous).on(&stream).signal(emptied, number)?;
    }
    assert!(kept.local().on(&stream).to_vec()? == pattern(previous, len * rounds), "a signal overtook its data");
    world.barrier()?;
    assert_eq!(words.local().to_vec()?, [rounds as u64; 2]);
    Ok(())
}

/// Many puts and signals are on their way at once, so each signal must keep behind its own put and the earlier signals.
pub(crate) fn send_ahead(world: &World, len: usize, rounds: usize) -> Result<()> {
    let ((me, next, previous), device) = (ring(world), world.gpu()?);
    let (mine, inbox) = (filled(world, &pattern(me, len * rounds))?, world.device_region::<u64>(len * rounds)?);
    let (word, stream, context) = (filled(world, &[0])?, device.stream()?, world.context()?);
    if me % 2 == 0 {
        for round in 0..rounds {
            let (block, part) = (mine.sub_region(round * len..(round + 1) * len)?, inbox.at(next).via(&context));
            part.on(&stream).put_signal_from(round * len, &block, word.at(next), 0, round as u64 + 1)?;
        }
    } else {
        let (expected, mut seen) = (pattern(previous, len * rounds), 0);
        while seen < rounds {
            let now = word.local().get_value(0)? as usize;
            assert!(now >= seen, "signal {seen} overtook signal {now}");
            let arrived = inbox.sub_region(seen * len..now * len)?.local().to_vec()?;
            assert!(arrived == expected[seen * len..now * len], "signal {now} overtook its data");
            seen = now;
        }
    }
    world.barrier_all()?;
    assert_eq!(word.local().get_value(0)?, (me % 2 * rounds) as u64);
    Ok(())
}

#[test]
fn signals_that_are_sent_ahead_keep_their_order() {
    job(2, |world| send_ahead(world, 3, 300).and_then(|()| send_ahead(world, 200_000, 12)));
}

#[test]
fn data_is_whole_when_its_signal_is_seen() {
    job(2, |world| pass_blocks(world, 0, 2).and_then(|()| pass_blocks(world, 100, 150)));
}

#[test]
fn data_in_many_pieces_is_whole_with_tiny_rings() {
    job_with(Builder::new().pes(3).gpu_events(2).gpu_staging(64 << 10), |world| pass_blocks(world, 5001, 4));
}

#[test]
fn a_pe_signals_itself() {
    job(1, |world| pass_blocks(world, 3, 5));
}

/// PE 1 starts only when PE 0 has queued everything, so none of PE 0's calls can have waited.
#[test]
fn a_pe_queues_all_its_kernels_and_signals_ahead() {
    job(2, |world| {
        let ((me, next, _), device) = (ring(world), world.gpu()?);
        let (count, word, stream) = (filled(world, &[0])?, filled(world, &[0])?, device.stream()?);
        // SAFETY: the image is text.
        let add_one = unsafe { device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one") }?;
        if me == 1 {
            world.sync()?;
        }
        for turn in (me as u64..10).step_by(2) {
            word.wait_until_at_least(&stream, 0, turn)?;
            // SAFETY: one word of a region that outlives the kernel.
            unsafe { add_one.launch(&stream, 1, 1, &[count.device_ptr(), count.device_ptr(), 1]) }?;
            count.at(next).on(&stream).put_signal_from(0, &count, word.at(next), 0, turn + 1)?;
        }
        if me == 0 {
            world.sync()?;
        }
        world.barrier()?;
        assert_eq!(count.local().get_value(0)?, 10);
        Ok(())
    });
}

#[test]
fn no_quiet_waits_for_a_wait_and_a_signal_with_no_stream_follows_its_puts() {
    job(2, |world| {
        let ((me, next, previous), stream) = (ring(world), world.gpu()?.stream()?);
        let (inbox, word) = (world.device_region::<u64>(100_000)?, filled(world, &[0])?);
        word.wait_until_at_least(&stream, 0, 5).and_then(|()| world.barrier())?;
        inbox.at(next).put(0, &pattern(me, 100_000))?;
        word.at(next).signal(0, i64::MAX as u64)?;
        assert!(inbox.local().on(&stream).to_vec()? == pattern(previous, 100_000));
        Ok(world.barrier()?)
    });
}

/// The stream must still be waiting when all the words but one are large enough.
#[test]
fn a_wait_for_all_words_ends_with_the_last_and_leaves_out_the_others() {
    job(1, |world| {
        let (stream, context, one) = (world.gpu()?.stream()?, world.context()?, filled(world, &[1])?);
        for (len, last) in [(1, 0), (8, 7), (9, 8), (21, 0), (21, 11)] {
            let (words, passed) = (filled(world, &vec![0; len + 2])?, filled(world, &[0])?);
            words.sub_region(0..0)?.wait_until_all_at_least(&stream, 3)?;
            words.sub_region(1..=len)?.wait_until_all_at_least(&stream, 3)?;
            passed.local().via(&context).on(&stream).put_from(0, &one)?;
            (0..len).try_for_each(|at| words.local().signal(1 + at, if at == last { 2 } else { 3 + at as u64 }))?;
            world.quiet()?;
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(passed.local().get_value(0)?, 0, "{len} {last}");
            words.local().signal(1 + last, 3).and_then(|()| context.quiet())?;
            assert_eq!(passed.local().get_value(0)?, 1);
        }
        Ok(())
    });
}

/// They are more than the driver's queue holds.
#[test]
fn a_wait_for_thousands_of_words_lets_their_put_through() {
    job(2, |world| {
        let (words, stream) = (filled(world, &[0; 20_000])?, world.gpu()?.stream()?);
        if world.my_pe() == 0 {
            words.wait_until_all_at_least(&stream, 1)?;
            assert!(words.local().on(&stream).to_vec()? == [1; 20_000]);
        } else {
            std::thread::sleep(Duration::from_millis(200));
            words.at(0).put(0, &[1; 20_000])?;
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn a_bad_signal_is_an_error_and_moves_no_data() {
    job(2, |world| {
        let ((_, next, _), stream) = (ring(world), world.gpu()?.stream()?);
        let (mine, inbox, word) = (filled(world, &[7; 4])?, filled(world, &[0; 4])?, filled(world, &[0])?);
        let put =
            |index, signals, at, value| inbox.at(next).on(&stream).put_signal_from(index, &mine, signals, at, value);
        assert!(matches!(put(1, word.at(next), 0, 1), Err(Error::OutOfBounds { .. })));
        assert!(matches!(put(0, word.at(next), 1, 1), Err(Error::OutOfBounds { .. })));
        assert!(matches!(put(0, word.at(2), 0, 1), Err(Error::InvalidPe { .. })));
        assert!(matches!(put(0, word.local(), 0, 1), Err(Error::InvalidArgument(_))));
        assert!(matches!(put(0, word.at(next), 0, 1 << 63), Err(Error::InvalidArgument(_))));
        assert!(matches!(word.wait_until_at_least(&stream, 1, 1), Err(Error::OutOfBounds { .. })));
        assert!(matches!(word.wait_until_at_least(&stream, 0, u64::MAX), Err(Error::InvalidArgument(_))));
        world.barrier()?;
        assert_eq!((inbox.local().to_vec()?, word.local().get_value(0)?), (vec![0; 4], 0));
        Ok(())
    });
}

#[test]
fn a_job_ends_with_waits_that_nobody_signals() {
    job(2, |world| {
        let (words, stream) = (filled(world, &[0; 11])?, world.gpu()?.stream()?);
        (1..4).try_for_each(|value| words.wait_until_at_least(&stream, 0, value))?;
        Ok(words.wait_until_all_at_least(&stream, 4)?)
    });
}

/// The PEs are threads, so no launcher kills the one that is left waiting.
#[test]
fn a_failed_job_lets_a_waiting_stream_go() {
    let program = |world: &World| {
        let (word, stream) = (filled(world, &[0])?, world.gpu()?.stream()?);
        word.wait_until_at_least(&stream, 0, 1).and_then(|()| world.sync())?;
        anyhow::ensure!(world.my_pe() == 0, "PE 1 gives up");
        stream.synchronize()?;
        Ok(world.barrier()?)
    };
    if drivers::folder().is_none() {
        return drivers::runs().for_each(|mut run| {
            run.start(&[]);
            run.pass();
        });
    }
    let carriers = lamellae_shmem::Shmem::local(2, &Default::default()).unwrap();
    let run = |carrier| Builder::new().gpu_device(0).run_on(std::sync::Arc::new(carrier), program);
    std::thread::scope(|scope| {
        let pes: Vec<_> = carriers.into_iter().map(|carrier| scope.spawn(move || run(carrier))).collect();
        assert!(pes.into_iter().all(|pe| pe.join().unwrap().is_err()));
    });
}

/// The other thread's quiet must cover this thread's ordinary put, and neither the put nor the signal behind the wait.
#[test]
fn another_threads_quiet_leaves_out_what_is_queued_on_a_stream() {
    job(2, |world| {
        let ((me, next, previous), stream) = (ring(world), world.gpu()?.stream()?);
        let (mine, inbox) = (filled(world, &[me as u64])?, filled(world, &[9; 2])?);
        let (go, arrived) = (filled(world, &[0])?, filled(world, &[0])?);
        go.wait_until_at_least(&stream, 0, 1)?;
        inbox.at(next).on(&stream).put_signal_from(0, &mine, arrived.at(next), 0, 1)?;
        inbox.at(next).put_value(1, me as u64)?;
        let other_thread = || {
            world.quiet().and_then(|()| world.fence())?;
            assert_eq!(inbox.at(next).to_vec()?, [9, me as u64]);
            go.local().signal(0, 1)
        };
        std::thread::scope(|scope| scope.spawn(other_thread).join().unwrap())?;
        world.barrier()?;
        assert_eq!((inbox.local().to_vec()?, arrived.local().get_value(0)?), (vec![previous as u64; 2], 1));
        Ok(())
    });
}

#[test]
fn a_signal_with_no_stream_follows_the_puts_of_the_thread_that_a_task_has_left() {
    job(1, |world| {
        let (inbox, word) = (filled(world, &[0; 8])?, filled(world, &[0])?);
        (0..8).try_for_each(|at| inbox.local().put_value(at, 1))?;
        std::thread::scope(|scope| scope.spawn(|| word.local().signal(0, 1)).join().unwrap())?;
        assert!(world.gpu_stats().in_flight <= 1, "the signal was queued before the puts were complete");
        Ok(world.barrier()?)
    });
}

#[test]
fn an_error_ends_the_job_though_it_drops_a_kernel_and_memory_during_a_wait() {
    let program = |world: &World| {
        let (device, word) = (world.gpu()?, filled(world, &[0])?);
        // SAFETY: the image is text.
        let _kernel = unsafe { device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one") }?;
        let _memory = (device.allocate(8)?, device.allocate_pinned(8)?);
        word.wait_until_at_least(&device.stream()?, 0, 1)?;
        anyhow::bail!("the program gives up")
    };
    observe(Builder::new(), program, |passed, log| assert!(!passed && log.contains("the program gives up"), "{log}"));
}
