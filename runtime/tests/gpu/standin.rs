//! What only a stand-in can show: injected failures, counts of calls, and missing drivers.

use super::*;

#[test]
fn a_hostile_fabric_relays_everything() {
    if drivers::folder().is_none() {
        return drivers::runs().for_each(|mut run| {
            run.start(&[]);
            run.pass();
        });
    }
    for (seed, pes, hosts) in [(1, 2, 2), (2, 3, 3), (3, 4, 2)] {
        let mut options = sim::Options::new(seed);
        options.hosts = hosts;
        let program = |world: &World| {
            assert_eq!(world.device_region::<u8>(1)?.at(ring(world).1).device_ptr()?, None);
            quiet_covers_gets_into_the_device(world)?;
            signals::pass_blocks(world, 3001, 3)?;
            if pes % 2 == 0 {
                signals::send_ahead(world, 1500, 20)?;
            }
            every_mix(world, &[1, 3001]).and_then(|()| fence_and_contexts(world)).and_then(|()| collectives(world))
        };
        let builder = Builder::new().gpu_device(0).gpu_staging(128 << 10).node_shortcut(true);
        let outcome = sim::run(pes, &options, |transport| builder.clone().run_on(transport, program));
        outcome.results.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn a_full_ring_drains_and_its_high_water_mark_is_logged() {
    let program = |world: &World| {
        let region = world.device_region::<u8>(1)?;
        Ok((0..100).try_for_each(|_| region.local().put_value(0, 1))?)
    };
    let check = |passed, log: &str| assert!(passed && log.contains("at most 7 of 7 events"), "{log}");
    observe(Builder::new().gpu_events(7).log(lamellae::LogLevel::Info), program, check);
}

fn failure_ends_the_job(operation: &str) {
    let program = |world: &World| {
        let region = world.device_region::<u64>(1)?;
        if world.my_pe() == 1 {
            drivers::fail_next(operation);
        }
        world.sync()?;
        region.at(ring(world).1).put_value(0, 1)?;
        Ok(world.barrier()?)
    };
    let check = |passed: bool, log: &str| assert!(!passed && log.contains("an injected failure"), "{log}");
    observe(Builder::new().pes(2), program, check);
}

#[test]
fn a_failed_copy_ends_the_job_with_its_cause() {
    failure_ends_the_job("copy");
}

#[test]
fn a_failed_record_ends_the_job_with_its_cause() {
    failure_ends_the_job("record");
}

#[test]
fn a_failed_query_ends_the_job_with_its_cause() {
    failure_ends_the_job("query");
}

#[test]
fn a_part_that_cannot_be_imported_is_relayed_with_a_warning() {
    let program = |world: &World| {
        let (me, next, previous) = ring(world);
        world.gpu()?;
        if me == 1 {
            drivers::fail_next("open");
        }
        let region = world.device_region::<u64>(100)?;
        assert_eq!(region.at(next).device_ptr()?.is_none(), me == 1 || is_relayed());
        region.at(next).put(0, &pattern(me, 100)).and_then(|()| world.barrier())?;
        assert_eq!(region.local().to_vec()?, pattern(previous, 100));
        Ok(())
    };
    let warned = |log: &str| log.contains("PE 1 cannot map the GPU memory of PE 0") && log.contains("injected");
    let check = |passed: bool, log: &str| assert!(passed && warned(log) != log.contains("\"off\""), "{log}");
    observe(Builder::new().pes(2), program, check);
}

#[test]
fn a_part_that_cannot_be_exported_is_relayed_with_a_warning() {
    let program = |world: &World| {
        let (me, next, previous) = ring(world);
        world.gpu()?;
        if me == 0 {
            drivers::fail_next("export");
        }
        let region = world.device_region::<u64>(100)?;
        assert_eq!(region.at(next).device_ptr()?.is_none(), me == 1 || is_relayed());
        region.at(next).put(0, &pattern(me, 100)).and_then(|()| world.barrier())?;
        assert_eq!(region.local().to_vec()?, pattern(previous, 100));
        // The data's region is relayed to PE 0, and the signals' is mapped.
        if me == 0 {
            drivers::fail_next("export");
        }
        signals::pass_blocks(world, 1000, 5)
    };
    let warned = |log: &str| log.contains("PE 1 cannot map the GPU memory of PE 0") && log.contains("export failed");
    let check = |passed: bool, log: &str| assert!(passed && warned(log) != log.contains("\"off\""), "{log}");
    observe(Builder::new().pes(2), program, check);
}

#[test]
fn one_pe_needs_no_export() {
    job(1, |world| {
        world.gpu()?;
        drivers::fail_next("export");
        every_mix(world, &[1])
    });
}

#[test]
fn a_signal_to_a_mapped_peer_needs_the_host_only_for_a_flush() {
    job(2, |world| {
        let (word, stream) = (filled(world, &[0])?, world.gpu()?.stream()?);
        word.wait_until_at_least(&stream, 0, 1)?;
        word.at(ring(world).1).on(&stream).signal(0, 2)?;
        let is_direct = !is_relayed() && drivers::vendor() == Some(lamellae::gpu::Vendor::Cuda);
        assert_eq!(drivers::count("write"), u64::from(is_direct));
        world.sync()?;
        word.local().via(&world.context()?).signal(0, 1)?;
        Ok(world.barrier()?)
    });
}

#[test]
fn a_device_without_signals_refuses_them_and_the_job_goes_on() {
    if drivers::folder().is_none() {
        return drivers::runs().for_each(|mut run| {
            run.start(&[("STANDIN_NO_SIGNALS", "1")]);
            run.pass();
        });
    }
    job(1, |world| {
        let (word, stream) = (filled(world, &[0])?, world.gpu()?.stream()?);
        for refusal in [word.local().signal(0, 1), word.wait_until_at_least(&stream, 0, 1)] {
            assert!(matches!(&refusal, Err(Error::Gpu { detail, .. }) if detail.contains("update")), "{refusal:?}");
        }
        every_mix(world, &[1])
    });
}

#[test]
fn an_absent_driver_fails_the_allocation_and_the_job_goes_on() {
    if drivers::folder().is_none() {
        return drivers::runs().for_each(|mut run| {
            run.install("/nowhere".as_ref());
            run.start(&[]);
            run.pass().lines().filter(|line| line.contains("not run")).for_each(|line| println!("{line}"));
        });
    }
    let program = |world: &World| {
        let outcome = world.device_region::<u8>(1);
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        if maps.contains("/libcuda.so") || maps.contains("/libamdhip64.so") {
            println!("not run: this machine has a driver for {:?}", drivers::vendor());
        } else {
            let Err(Error::Gpu { pe: 0, detail, .. }) = outcome else { panic!("{outcome:?}") };
            assert!(detail.contains("cannot be loaded") && detail.contains("LD_LIBRARY_PATH"), "{detail}");
        }
        assert_eq!(world.all_reduce(1, Sum)?, 2);
        anyhow::Ok(())
    };
    Builder::new().pes(2).run(program).unwrap();
}

#[test]
fn trimming_gives_dropped_regions_back_to_the_driver() {
    job(2, |world| {
        let before = world.gpu()?.memory_info()?;
        drop(world.device_region::<u8>(5 << 20)?);
        world.trim_gpu()?;
        assert_eq!((world.gpu()?.memory_info()?, drivers::count("imported")), (before, 0));
        Ok(())
    });
}

#[test]
fn one_pe_without_a_device_fails_the_allocation_on_all() {
    job(2, |world| {
        if world.my_pe() == 1 {
            drivers::fail_next("init");
        }
        assert!(matches!(world.device_region::<u8>(1), Err(Error::Gpu { pe: 1, .. })));
        every_mix(world, &[1])
    });
}

/// The stand-in has 1 GiB.
#[test]
fn memory_that_was_just_dropped_can_be_allocated_again() {
    job(2, |world| {
        let rest = world.gpu()?.allocate(1016 << 20)?;
        (0..20).try_for_each(|_| world.device_region::<u8>(5 << 20).map(drop))?;
        (0..3).try_for_each(|_| drop_late(world, world.device_region::<u8>(5 << 20)?))?;
        drop(rest);
        Ok(())
    });
}

#[test]
fn every_ordering_call_flushes_the_host_data_path_on_hip() {
    job(2, |world| {
        let _region = world.device_region::<u8>(1)?;
        let expected = match drivers::vendor() {
            Some(lamellae::gpu::Vendor::Hip) if is_relayed() => 1 << world.my_pe(),
            Some(lamellae::gpu::Vendor::Hip) => 0b11,
            _ => 0,
        };
        for call in [World::fence, World::quiet, World::sync_all, World::barrier_all] {
            drivers::count("flushed");
            call(world)?;
            assert_eq!(drivers::count("flushed"), expected);
        }
        Ok(())
    });
}

#[test]
fn a_job_that_uses_no_gpu_loads_no_driver() {
    job(2, |world| {
        world.region::<u8>(1)?.at(0).put_value(0, 1).and_then(|()| world.barrier())?;
        assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("standin.so"));
        Ok(())
    });
}
