//! More streams that wait than the driver has hardware queues.

use lamellae::gpu::Stream;

use super::*;

fn streams(world: &World, count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| Ok(world.gpu()?.stream()?)).collect()
}

/// Each of PE 0's streams waits, and a few then send, which takes a queue for copies too. PE 1 signals only after PE 0
/// has served a get and a put.
fn serve_while_waiting(world: &World, count: usize) -> Result<()> {
    const SENDERS: usize = 5;
    let (streams, words) = (streams(world, count)?, filled(world, &vec![0; count])?);
    let (data, inbox) = (filled(world, &pattern(world.my_pe(), SENDERS))?, filled(world, &[0; SENDERS])?);
    if world.my_pe() == 0 {
        for (at, stream) in streams.iter().enumerate() {
            words.wait_until_at_least(stream, at, 1)?;
            if at < SENDERS {
                inbox.at(1).on(stream).put_from(at, &data.sub_region(at..=at)?)?;
            }
        }
    } else {
        // By now PE 0 has queued all that it can.
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(data.at(0).to_vec()?, pattern(0, SENDERS));
        inbox.at(0).put(0, &pattern(1, SENDERS))?;
        (0..count).try_for_each(|at| words.at(0).signal(at, 1))?;
    }
    world.barrier()?;
    assert_eq!(inbox.local().to_vec()?, pattern(1 - world.my_pe(), SENDERS));
    Ok(())
}

#[test]
fn a_pe_serves_transfers_while_forty_streams_wait() {
    job(2, |world| serve_while_waiting(world, 40));
}

/// The driver then has its default number of queues.
#[test]
fn so_does_one_whose_driver_another_library_has_started() {
    if drivers::folder().is_some() {
        drivers::start_cuda();
    }
    job(2, |world| serve_while_waiting(world, 12));
}

/// That is a stream for each neighbour in three dimensions. A PE's signals come after all of its waits.
#[test]
fn twenty_six_streams_wait_at_once() {
    job(2, |world| {
        let ((me, next, previous), streams) = (ring(world), streams(world, 26)?);
        let (words, inbox, kept) = (filled(world, &[0; 26])?, filled(world, &[0; 26])?, filled(world, &[0; 26])?);
        for (at, stream) in streams.iter().enumerate() {
            words.wait_until_at_least(stream, at, 1)?;
        }
        world.barrier()?;
        for (at, stream) in streams.iter().enumerate() {
            kept.local().on(stream).put_from(at, &inbox.sub_region(at..=at)?)?;
        }
        let context = world.context()?;
        inbox.at(next).via(&context).put(0, &pattern(me, 26))?;
        (0..26).try_for_each(|at| words.at(next).via(&context).signal(at, 1))?;
        world.barrier_all()?;
        assert_eq!(kept.local().to_vec()?, pattern(previous, 26));
        Ok(())
    });
}

/// A card has too few queues to give each of these the most.
#[test]
fn two_dozen_pes_share_a_device() {
    job_with(Builder::new().pes(24).gpu_device(0).gpu_staging(64 << 10), |world| signals::pass_blocks(world, 1, 1));
}

#[test]
fn a_job_ends_with_as_many_waiting_streams_as_it_may_have() {
    job(1, |world| {
        let (word, streams) = (filled(world, &[0])?, streams(world, 31)?);
        Ok(streams.iter().try_for_each(|stream| word.wait_until_at_least(stream, 0, 1))?)
    });
}

#[test]
fn a_wait_that_finds_no_queue_is_reported_with_the_fix() {
    let program = |world: &World| {
        let (word, streams) = (filled(world, &[0])?, streams(world, 32)?);
        if world.my_pe() == 0 {
            streams.iter().try_for_each(|stream| word.wait_until_at_least(stream, 0, 1))?;
            println!("the driver is {}", world.gpu()?.vendor());
        } else {
            std::thread::sleep(Duration::from_millis(1500));
            word.at(0).signal(0, 1)?;
        }
        Ok(world.barrier()?)
    };
    observe(Builder::new().pes(2).stall_time(Duration::from_millis(300)), program, |passed, log| {
        let is_reported = log.contains("in a wait for a GPU signal") && log.contains("CONNECTIONS=32");
        assert!(passed && is_reported == log.contains("the driver is cuda"), "{log}");
    });
}
