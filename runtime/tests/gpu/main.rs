//! Device regions, on the stand-in drivers or on real hardware.
//!
//! A job runs twice on each driver: with the parts mapped, and with them relayed through host buffers as between hosts.
//! `LAMELLAE_BACKEND` passes through, and picks the transport that relays.

#[path = "../../../lamellae-gpu/tests/device/common/drivers.rs"]
mod drivers;
#[path = "../suite/patterns.rs"]
mod patterns;
mod queues;
mod signals;
mod standin;
mod streams;

use std::time::Duration;

use anyhow::Result;
use lamellae::gpu::DeviceRegion;
use lamellae::{Am, Builder, Error, Sum, World};
use lamellae_core::sim;
use patterns::{drop_late, pattern, ring};
use serde::{Deserialize, Serialize};

const PATHS: [(&str, &str); 2] = [("LAMELLAE_NODE_SHORTCUT", "on"), ("LAMELLAE_NODE_SHORTCUT", "off")];

/// In a job's process, runs `program`. In the test's own, starts the jobs and gives `check` what each did.
fn observe(builder: Builder, program: impl Fn(&World) -> Result<()> + Sync, check: impl Fn(bool, &str)) {
    if drivers::folder().is_some() {
        return builder.run(program).unwrap();
    }
    for (mut run, path) in PATHS.into_iter().flat_map(|path| drivers::runs().map(move |run| (run, path))) {
        run.start(&[path]);
        let (statuses, log) = run.finish();
        check(statuses[0].success(), &format!("{path:?} {log}"));
    }
}

/// The job must succeed and say nothing, so a leak or a part that could not be mapped fails it too.
fn job_with(builder: Builder, program: impl Fn(&World) -> Result<()> + Sync) {
    observe(builder, program, |passed, log| assert!(passed && !log.contains("lamellae:"), "{log}"));
}

fn job(pes: usize, program: impl Fn(&World) -> Result<()> + Sync) {
    job_with(Builder::new().pes(pes), program);
}

fn is_relayed() -> bool {
    std::env::var("LAMELLAE_NODE_SHORTCUT").is_ok_and(|value| value == "off")
}

fn filled(world: &World, words: &[u64]) -> Result<DeviceRegion<u64>> {
    let region = world.device_region(words.len())?;
    region.local().put(0, words).and_then(|()| world.barrier())?;
    Ok(region)
}

/// Host and device memory at either end, to the next PE and to itself, blocking and not.
fn every_mix(world: &World, lengths: &[usize]) -> Result<()> {
    let (me, next, previous) = ring(world);
    for &len in lengths {
        let (mine, device) = (filled(world, &pattern(me, len))?, world.device_region::<u64>(4 * len + 2)?);
        let (host, scratch) = (world.region::<u64>(2 * len)?, world.device_region::<u64>(4 * len)?);
        let quarter = |number: usize| scratch.sub_region(number * len..(number + 1) * len);
        for (to, from) in [(next, previous), (me, me)] {
            let (part, sent) = (device.at(to), pattern(me, len));
            part.put(1, &sent)?;
            part.put_async(1 + len, sent.clone()).wait()?;
            part.put_from(1 + 2 * len, &mine)?;
            part.put_from_async(1 + 3 * len, &mine).wait()?;
            host.at(to).put_from(0, &mine)?;
            host.at(to).put_from_async(len, &mine).wait()?;
            world.barrier_all()?;
            assert!(device.local().to_vec()? == [&[0], &pattern(from, len).repeat(4)[..], &[0]].concat(), "{len}");
            assert!(host.local().to_vec()? == pattern(from, len).repeat(2), "{len}");
            scratch.local().put(0, &vec![0; 4 * len]).and_then(|()| world.quiet())?;
            let later = [part.get_into_async(1, &quarter(0)?), host.at(to).get_into_async(0, &quarter(1)?)];
            part.get_into(1 + len, &quarter(2)?)?;
            host.at(to).get_into(len, &quarter(3)?)?;
            later.into_iter().try_for_each(|get| get.wait())?;
            assert!(scratch.local().to_vec()? == sent.repeat(4) && part.get_async(1, len).wait()? == sent, "{len}");
            world.sync_all()?;
        }
    }
    Ok(())
}

#[test]
fn any_mix_of_host_and_device_on_two_pes() {
    job(2, |world| every_mix(world, &[0, 1, 700_001]));
}

#[test]
fn any_mix_on_three_pes_with_tiny_rings() {
    job_with(Builder::new().pes(3).gpu_events(2).gpu_staging(64 << 10), |world| every_mix(world, &[3, 20_001]));
}

#[test]
fn any_mix_on_one_pe_and_on_threads() {
    for pes in [1, 2] {
        let builder = Builder::new().backend(lamellae::Backend::Local).pes(pes).gpu_device(0);
        job_with(builder, |world| every_mix(world, &[1000]));
    }
}

#[test]
fn ten_thousand_puts_before_one_quiet() {
    job(2, |world| {
        let ((me, next, _), region) = (ring(world), world.device_region::<usize>(10_000)?);
        (0..10_000).try_for_each(|index| region.at(next).put_value(index, index + next))?;
        world.quiet().and_then(|()| world.sync_all())?;
        assert!(region.local().to_vec()?.into_iter().eq((me..).take(10_000)));
        let stats = world.gpu_stats();
        assert!(stats.events == 400 && (1..=400).contains(&stats.high_water), "{stats:?}");
        Ok(())
    });
}

#[test]
fn a_thousand_reallocations_keep_data_right_and_memory_flat() {
    job(2, |world| {
        let ((me, next, _), mut free) = (ring(world), Vec::new());
        for round in 0..1000 {
            let region = world.device_region::<usize>(100)?;
            region.at(next).put(1, &[round, next]).and_then(|()| world.barrier())?;
            assert_eq!(region.local().to_vec()?[..4], [0, round, me, 0]);
            free.push(world.gpu()?.memory_info()?.0);
        }
        let [early, late] = [&free[10..60], &free[950..]].map(|free| *free.iter().max().unwrap());
        assert!(early <= late + (16 << 20), "free memory fell from {early} to {late}");
        Ok(())
    });
}

/// The flag is in host memory, and so takes another path than the data.
fn fence_and_contexts(world: &World) -> Result<()> {
    let ((me, next, previous), context) = (ring(world), world.context()?);
    let (data, flag) = (world.device_region::<u64>(5000)?, world.region::<u64>(1)?);
    for round in 1..=12 {
        if round % 3 == 0 {
            data.at(next).put(0, &pattern(me + round, 5000)).and_then(|()| world.fence())?;
        } else {
            data.at(next).via(&context).put(0, &pattern(me + round, 5000))?;
            if round % 3 == 1 { context.quiet_async().wait() } else { world.quiet_all() }?;
        }
        flag.at(next).put_value(0, round as u64)?;
        flag.local().wait_until(0, |seen| seen == round as u64)?;
        assert!(data.local().to_vec()? == pattern(previous + round, 5000), "a flag overtook its data");
        world.sync_all()?;
    }
    // The other way round, and through a context's own fence.
    let host = world.region::<u64>(5000)?;
    for round in 1..=6 {
        host.at(next).via(&context).put(0, &pattern(me + round, 5000)).and_then(|()| context.fence())?;
        data.at(next).via(&context).put_value(0, round as u64)?;
        while data.local().get_value(0)? != round as u64 {
            world.poll()?;
        }
        assert!(host.local().to_vec()? == pattern(previous + round, 5000), "a device flag overtook host data");
        world.barrier_all()?;
    }
    Ok(())
}

/// Nobody awaits the gets.
fn quiet_covers_gets_into_the_device(world: &World) -> Result<()> {
    let ((me, next, _), context) = (ring(world), world.context()?);
    let (host, device) = (world.region::<u64>(40_000)?, world.device_region::<u64>(30_000)?);
    host.local().put(0, &pattern(me, 40_000)).and_then(|()| world.barrier())?;
    for round in 0..3 {
        let part = if round == 0 { host.at(next).via(&context) } else { host.at(next) };
        drop(part.get_into_async(round, &device));
        match round {
            0 => context.quiet()?,
            1 => world.quiet()?,
            _ => world.barrier()?,
        }
        assert!(device.local().to_vec()? == pattern(next, 40_000)[round..][..30_000], "round {round}");
    }
    Ok(())
}

#[test]
fn quiet_and_barrier_complete_a_get_from_a_host_region() {
    job_with(Builder::new().pes(2).gpu_staging(64 << 10), quiet_covers_gets_into_the_device);
}

/// A task may start a get on one thread, and call quiet on another. Nobody awaits the gets.
#[test]
fn a_quiet_on_another_thread_completes_gets_into_the_device() {
    job_with(Builder::new().pes(2).gpu_staging(64 << 10), |world| {
        let ((me, next, _), target) = (ring(world), world.device_region::<u64>(30_000)?);
        let (host, device) = (world.region::<u64>(40_000)?, filled(world, &pattern(me, 40_000))?);
        host.local().put(0, &pattern(me, 40_000)).and_then(|()| world.barrier())?;
        for round in 0..4 {
            drop(match round % 2 {
                0 => host.at(next).get_into_async(round, &target),
                _ => device.at(next).get_into_async(round, &target),
            });
            let quiet_and_read = || {
                if round < 2 { world.quiet() } else { world.quiet_async().wait() }?;
                target.local().to_vec()
            };
            let got = std::thread::scope(|scope| scope.spawn(quiet_and_read).join().unwrap())?;
            assert!(got == pattern(next, 40_000)[round..][..30_000], "round {round}");
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn a_device_that_is_chosen_late_carries_data() {
    job(2, |world| {
        let (me, next, previous) = ring(world);
        // A real host may have only one.
        let device = world.select_gpu(1 - me).or_else(|_| world.select_gpu(0))?;
        let region = filled(world, &[0; 100])?;
        region.at(next).put(0, &pattern(me, 100)).and_then(|()| world.barrier())?;
        assert_eq!((region.local().to_vec()?, world.gpu()?.ordinal()), (pattern(previous, 100), device.ordinal()));
        Ok(())
    });
}

#[test]
fn fence_and_quiet_order_device_data_before_a_host_flag() {
    job(2, fence_and_contexts);
}

#[test]
fn threads_put_while_another_calls_quiet() {
    job(2, |world| {
        let ((me, next, _), region) = (ring(world), world.device_region::<usize>(900)?);
        let put = |first| (first..900).step_by(3).try_for_each(|index| region.at(next).put_value(index, index + next));
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|first| scope.spawn(move || put(first)));
            while !threads.iter().all(|thread| thread.is_finished()) {
                world.quiet_all()?;
                std::thread::yield_now();
            }
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        world.barrier()?;
        assert!(region.local().to_vec()?.into_iter().eq((me..).take(900)));
        Ok(())
    });
}

#[test]
fn a_target_that_computes_still_serves() {
    job(2, |world| {
        let (region, done) = (world.device_region::<u64>(100_000)?, world.region::<u32>(1)?);
        if world.my_pe() == 1 {
            // A plain get of its own memory makes no progress.
            while done.local().get_value(0)? == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        } else {
            region.at(1).put(0, &pattern(0, 100_000)).and_then(|()| world.quiet())?;
            assert!(region.at(1).to_vec()? == pattern(0, 100_000));
            done.at(1).put_value(0, 1)?;
        }
        Ok(world.barrier()?)
    });
}

fn collectives(world: &World) -> Result<()> {
    let (me, pes) = (world.my_pe(), world.num_pes());
    for len in [0, 1, 30_001] {
        let region = filled(world, &pattern(me, len))?;
        world.all_reduce(&region, Sum)?;
        let add = |sums: Vec<u64>, pe| sums.iter().zip(pattern(pe, len)).map(|(sum, word)| sum + word).collect();
        assert!(region.local().to_vec()? == (0..pes).fold(vec![0; len], add));
        region.local().put(0, &pattern(me, len))?;
        drop(world.broadcast_async(pes - 1, region.clone()).wait()?);
        assert!(region.local().to_vec()? == pattern(pes - 1, len));
    }
    Ok(())
}

#[test]
fn broadcast_and_all_reduce() {
    job(3, collectives);
}

#[test]
fn kernels_and_transfers_keep_the_order_of_their_stream() {
    job(2, |world| {
        let ((me, next, previous), device) = (ring(world), world.gpu()?);
        let (mine, inbox, stream) = (filled(world, &[me as u64; 1000])?, world.device_region(1000)?, device.stream()?);
        // SAFETY: the image is text.
        let kernel = unsafe { device.load_kernel(drivers::ADD_ONE.as_bytes(), c"add_one") }?;
        // SAFETY: every region here has 1,000 words, and outlives the kernel.
        let add_one = |target, source| unsafe { kernel.launch(&stream, 4, 256, &[target, source, 1000]) };
        let bump = || add_one(mine.device_ptr(), mine.device_ptr());
        bump()?;
        inbox.at(next).on(&stream).put_from(0, &mine)?;
        bump()?;
        assert_eq!(mine.local().on(&stream).get_value(999)?, me as u64 + 2);
        world.barrier()?;
        assert_eq!(inbox.local().to_vec()?, [previous as u64 + 1; 1000]);
        bump()?;
        inbox.at(next).on(&stream).get_into(0, &mine)?;
        bump()?;
        assert_eq!(mine.local().on(&stream).to_vec()?, [me as u64 + 2; 1000]);
        world.barrier()?;
        let peer = inbox.at(next).device_ptr()?;
        assert_eq!(peer.is_none(), is_relayed());
        if let Some(peer) = peer {
            add_one(peer, peer).and_then(|()| stream.synchronize())?;
            world.barrier()?;
            assert_eq!(inbox.local().to_vec()?, [previous as u64 + 2; 1000]);
        }
        Ok(())
    });
}

#[derive(Serialize, Deserialize)]
struct Stamp(DeviceRegion<u64>);

impl Am for Stamp {
    type Output = u64;

    async fn run(self, world: &World) -> u64 {
        self.0.at(0).put_value(0, world.my_pe() as u64).unwrap();
        world.quiet_async().await.unwrap();
        self.0.at(0).get_async(0, 1).await.unwrap()[0]
    }
}

#[test]
fn a_handle_in_a_message_outlives_its_region_and_a_team_has_its_own() {
    job(3, |world| {
        let (me, next, _) = ring(world);
        let piece = world.device_region::<u64>(3)?.sub_region(me..=me)?;
        assert_eq!(world.call(next, Stamp(piece))?, next as u64);
        if let Some(team) = world.split_strided(2, -2, 2)? {
            let region = team.device_region::<usize>(1)?;
            region.at(1 - team.my_pe()).put_value(0, me).and_then(|()| team.barrier())?;
            assert_eq!(region.local().get_value(0)?, 2 - me);
        }
        Ok(())
    });
}

#[test]
fn bad_input_is_an_error_and_the_job_goes_on() {
    job(2, |world| {
        let (me, next, _) = ring(world);
        assert!(matches!(world.select_gpu(1000), Err(Error::Gpu { pe, .. }) if pe == me));
        assert_eq!(world.select_gpu(0)?.ordinal(), 0);
        assert!(matches!(world.select_gpu(1), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.device_region::<u8>(1 << 50), Err(Error::OutOfMemory { pe: 0, .. })));
        assert!(matches!(world.device_region::<u64>(usize::MAX), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.device_region::<()>(1), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.device_region::<u8>(me), Err(Error::Mismatch { .. })));
        let (region, host) = (filled(world, &[5; 8])?, world.region::<u64>(8)?);
        assert!(matches!(region.at(2).put_value(0, 1), Err(Error::InvalidPe { .. })));
        assert!(matches!(region.at(next).put(7, &[1, 1]), Err(Error::OutOfBounds { .. })));
        assert!(matches!(region.at(next).get_async(1, usize::MAX).wait(), Err(Error::OutOfBounds { .. })));
        assert!(matches!(region.at(next).put_from(1, &region), Err(Error::OutOfBounds { .. })));
        assert!(matches!(host.at(next).get_into(1, &region), Err(Error::OutOfBounds { .. })));
        assert!(matches!(region.local().put_from(1, &region.sub_region(..4)?), Err(Error::InvalidArgument(_))));
        world.barrier()?;
        assert_eq!(region.local().to_vec()?, [5; 8]);
        Ok(())
    });
}

#[test]
fn a_peer_that_dies_ends_the_job() {
    let program = |world: &World| {
        let region = world.device_region::<u64>(100_000)?;
        for round in 0.. {
            region.at(ring(world).1).put(0, &pattern(round, 100_000)).and_then(|()| world.quiet())?;
            if round == 5 && world.my_pe() == 1 {
                // SAFETY: it only ends this process.
                unsafe { libc::raise(libc::SIGKILL) };
            }
        }
        Ok(())
    };
    observe(Builder::new().pes(2), program, |passed, log| assert!(!passed && log.contains("PE 1 was killed"), "{log}"));
}
