use std::alloc::Layout;

use lamellae::{Builder, Error, OneSidedRegion, SharedRegion};

use crate::harness::{job, job_with, pattern, ring};

#[test]
fn puts_and_gets_of_every_length() {
    job(|world| {
        let ((me, next, previous), pes) = (ring(world), world.num_pes());
        for len in [0, 1, pes - 1, pes + 1, 511, 513, 20_000] {
            let region = world.region::<u64>(len)?;
            assert_eq!((region.len(), region.at(next).to_vec()?), (len, vec![0; len]));
            world.sync()?;
            region.at(next).put(0, &pattern(me, len))?;
            world.barrier()?;
            assert_eq!(region.local().to_vec()?, pattern(previous, len));
            assert_eq!(region.at(next).get_async(0, len).wait()?, pattern(me, len));
            world.sync()?;
            assert_eq!(region.at(me).put_async(0, pattern(9, len)).wait()?, pattern(9, len));
            world.barrier()?;
            assert_eq!(region.at(previous).to_vec()?, pattern(9, len));
        }
        Ok(())
    });
}

/// Each team has a heap of its own, so every round gets new pages, most likely at the last round's addresses.
#[test]
fn puts_arrive_in_memory_that_is_freed_and_used_again() {
    job(|world| {
        let (me, next, previous) = ring(world);
        for round in 0..4 {
            let team = world.split(Some(0), 0)?.expect("every PE has a colour");
            let region = team.region::<u64>(20_000)?;
            region.at(next).put(0, &pattern(me + round, 20_000))?;
            team.barrier()?;
            assert!(region.local().to_vec()? == pattern(previous + round, 20_000), "a put was lost in round {round}");
            drop((region, team));
            world.quiesce()?;
        }
        Ok(())
    });
}

#[test]
fn unaligned_buffers_odd_elements_and_a_reused_source() {
    job(|world| {
        let (me, next, previous) = ring(world);
        let (bytes, triples) = (world.region::<u8>(9000)?, world.region::<[u16; 3]>(2)?);
        let mut source = [me as u8 + 1; 8200];
        bytes.at(next).put(3, &source[1..])?;
        source.fill(0);
        triples.at(next).put_value(1, [1, 2, me as u16])?;
        world.barrier()?;
        bytes.at(next).get(2, &mut source[5..8])?;
        assert_eq!(source[4..9], [0, 0, me as u8 + 1, me as u8 + 1, 0]);
        assert_eq!(bytes.local().to_vec()?.iter().filter(|&&byte| byte == previous as u8 + 1).count(), 8199);
        assert_eq!(triples.at(next).get_value(1)?, [1, 2, me as u16]);
        Ok(())
    });
}

#[test]
fn put_all_reaches_every_pe() {
    job(|world| {
        let (me, pes) = (world.my_pe(), world.num_pes());
        let region = world.region::<usize>(2 * pes)?;
        region.put_all(me, &[me])?;
        assert_eq!(region.put_all_async(pes + me, vec![pes + me]).wait()?, [pes + me]);
        world.barrier()?;
        assert_eq!(region.local().to_vec()?, Vec::from_iter(0..2 * pes));
        Ok(())
    });
}

#[test]
fn strided_transfers() {
    job(|world| {
        let (next, region) = (ring(world).1, world.region::<i32>(10)?);
        region.at(next).put_strided(1, 4, &[1, -1, 2, -1, 3], 2)?;
        region.at(next).put_strided(10, 4, &[], 2)?;
        world.barrier()?;
        assert_eq!(region.local().to_vec()?, [0, 1, 0, 0, 0, 2, 0, 0, 0, 3]);
        let mut column = [7; 7];
        region.at(next).get_strided(1, 4, &mut column, 3)?;
        assert_eq!(column, [1, 7, 7, 2, 7, 7, 3]);
        assert_error!(region.at(next).get_strided(2, 4, &mut column, 3), Error::OutOfBounds { .. });
        assert_error!(region.at(next).put_strided(0, usize::MAX, &column, 1), Error::OutOfBounds { .. });
        assert_error!(region.at(next).put_strided(0, 0, &column, 1), Error::InvalidArgument(_));
        Ok(())
    });
}

#[test]
fn bad_arguments_touch_nothing() {
    job(|world| {
        let (next, pes, region) = (ring(world).1, world.num_pes(), world.region::<u32>(4)?);
        assert_error!(region.at(pes).put(0, &[1]), Error::InvalidPe { .. }, &format!("no PE {pes}"));
        assert_error!(
            region.at(next).put(2, &[1; 3]),
            Error::OutOfBounds { start: 2, len: 3, size: 4, .. },
            "in `put`",
            file!()
        );
        assert_error!(region.at(next).put_value(usize::MAX, 1), Error::OutOfBounds { .. }, "`put_value`", file!());
        assert_error!(
            region.at(next).get_async(1, usize::MAX).wait(),
            Error::OutOfBounds { .. },
            "`get_async`",
            file!()
        );
        assert_error!(region.at(next).fetch_add(4, 1), Error::OutOfBounds { .. }, "`fetch_add`", file!());
        assert_error!(region.put_all_async(4, vec![1]).wait(), Error::OutOfBounds { .. }, "`put_all_async`", file!());
        assert_error!(region.local().wait_until(4, |_| true), Error::OutOfBounds { .. }, "`wait_until`", file!());
        assert_error!(region.sub_region(2..=usize::MAX), Error::OutOfBounds { .. });
        assert_error!(region.sub_region(5..), Error::OutOfBounds { .. }, "`sub_region`", file!());
        assert_error!(region.sub_region(1..3)?.at(next).put(1, &[1, 1]), Error::OutOfBounds { size: 2, .. });
        assert_error!(world.region::<u64>(usize::MAX / 4), Error::InvalidArgument(_), "overflow");
        assert_error!(world.region::<()>(1), Error::InvalidArgument(_), "no bytes");
        assert_error!(world.one_sided_region::<[u8; 0]>(1), Error::InvalidArgument(_), "no bytes");
        assert_error!(world.region_aligned::<u8>(1, 48), Error::InvalidArgument(_), "power of two");
        world.barrier()?;
        assert_eq!(region.local().to_vec()?, [0; 4]);
        Ok(())
    });
}

message!(Fill(region: OneSidedRegion<u32>, value: u32) -> bool = |_| {
    region.part().put(0, &vec![value; region.len()]).unwrap();
    matches!(region.local(), Err(Error::NotLocal { owner, .. }) if owner == region.owner())
});

message!(Peek(region: SharedRegion<u32>) -> Vec<u32> = |_| region.local().to_vec().unwrap());

#[test]
fn sub_regions_work_on_arrival_and_outlive_their_parent() {
    job(|world| {
        let (me, next, _) = ring(world);
        let inbox = world.one_sided_region::<u32>(6)?;
        assert_eq!(world.call(next, Fill(inbox.sub_region(1..5)?.sub_region(1..=2)?, 8))?, next != me);
        let shared = world.region::<u32>(3)?;
        shared.local().put(0, &[1, 2, me as u32])?;
        let tail = { shared }.sub_region(1..)?;
        world.quiesce()?;
        assert_eq!(inbox.local()?.to_vec()?, [0, 0, 8, 8, 0, 0]);
        assert_eq!(world.call(next, Peek(tail))?, [2, next as u32]);
        Ok(())
    });
}

#[test]
fn casts_check_size_alignment_and_other_handles() {
    job(|world| {
        let (me, next, _) = ring(world);
        let words = world.region::<u32>(4)?;
        words.local().put(0, &[1, 0, 2, 0])?;
        let other = (me == world.num_pes() - 1).then(|| words.sub_region(..1));
        let refused = words.cast::<u64>().unwrap_err();
        assert!(
            matches!(refused.error(), Error::HandleShared { pe: Some(pe), .. } if pe + 1 == world.num_pes()),
            "{refused}"
        );
        drop(other);
        let refused = refused.into_handle().cast::<[u8; 3]>().unwrap_err();
        assert!(refused.to_string().contains("not a multiple of 3"));
        let words = refused.into_handle();
        world.call(next, Peek(words.clone()))?;
        world.quiesce()?;
        let longs = words.cast::<u64>()?;
        assert_eq!((longs.len(), longs.at(next).load(1)?), (2, 2));
        assert_eq!(longs.cast_async::<u8>().wait()??.len(), 16);

        let odd = world.one_sided_region::<u8>(20)?.sub_region(2..10)?;
        let refused = odd.cast::<u32>().unwrap_err();
        assert!(refused.to_string().contains("not aligned to 4"));
        let even = { refused.into_handle() }.sub_region(2..6)?.clone();
        let refused = even.clone().cast::<u32>().unwrap_err();
        assert!(matches!(Error::from(refused), Error::HandleShared { .. }));
        let word = even.cast::<u32>()?;
        world.call(next, Fill(word.clone(), 5))?;
        world.quiesce()?;
        assert_eq!(word.part().to_vec()?, [5]);
        Ok(())
    });
}

#[test]
fn any_alignment() {
    job(|world| {
        let (me, next, previous) = ring(world);
        for align in [1, 128, 4096, 1 << 16, 1 << 21] {
            let (shared, own) =
                (world.region_aligned::<u8>(3, align)?, world.one_sided_region_aligned::<u32>(3, align)?);
            shared.at(next).put_value(2, me as u8)?;
            world.call(next, Fill(own.clone(), 4))?;
            world.quiesce()?;
            // SAFETY: nothing is written after the quiesce.
            let (shared, own) = unsafe { (shared.local().as_slice()?, own.local()?.as_mut_slice()?) };
            assert_eq!((shared, &*own), (&[0, 0, previous as u8][..], &[4; 3][..]));
            assert_eq!((shared.as_ptr().addr() % align, own.as_ptr().addr() % align), (0, 0));
        }
        Ok(())
    });
}

#[test]
fn heaps_grow_report_and_reuse() {
    job_with(Builder::new().heap_size(8192), |world| {
        let (me, next, _) = ring(world);
        let (small, large) = (Layout::new::<[u8; 8192]>(), Layout::new::<[u8; 8193]>());
        for report in [world.symmetric_heap()?, world.one_sided_heap()?] {
            assert_eq!((report.pools().len(), report.pools()[0].bytes(), report.bytes_in_use()), (1, 8192, 0));
            assert!(report.would_fit(small) && !report.would_fit(large));
        }
        let mut held = Vec::new();
        for len in [512, 512, 3000, 8, 40_000] {
            let (shared, own) = (world.region_async::<u64>(len).wait()?, world.one_sided_region::<u32>(2 * len)?);
            shared.at(next).put(0, &pattern(me + len, len))?;
            world.call(next, Fill(own.clone(), len as u32))?;
            held.push((shared, own));
        }
        world.quiesce()?;
        for (shared, own) in &held {
            assert_eq!(shared.at(next).to_vec()?, pattern(me + shared.len(), shared.len()));
            assert_eq!(own.part().to_vec()?, vec![shared.len() as u32; own.len()]);
        }
        for report in [world.symmetric_heap()?, world.one_sided_heap()?] {
            assert!(report.pools().len() > 2 && report.bytes_in_use() == 8 * 44_032, "{report:?}");
        }
        drop(held);
        world.quiesce()?;
        let report = world.symmetric_heap_async().wait()?;
        assert!(report.bytes_in_use() == 0 && report.would_fit(large) && world.one_sided_heap()?.bytes_in_use() == 0);
        // The two halves of the first pool have coalesced, and come back zeroed.
        let (shared, own) = (world.region::<u64>(1024)?, world.one_sided_region::<u64>(1024)?);
        assert_eq!((shared.local().to_vec()?, own.part().to_vec()?), (vec![0; 1024], vec![0; 1024]));
        assert_eq!(world.symmetric_heap()?.pools()[0].bytes_in_use(), 8192);
        Ok(())
    });
}

#[test]
fn a_small_block_after_a_large_one_gets_a_small_pool_and_many_get_few() {
    job_with(Builder::new().heap_size(4096), |world| {
        let reserved = |report: lamellae::HeapReport| report.pools().iter().map(|pool| pool.bytes()).sum::<usize>();
        let held = [world.region::<u8>(1 << 20)?, world.region(10_000)?];
        assert!(reserved(world.symmetric_heap()?) < (1 << 20) + (1 << 18));
        let many = (0..1000).map(|_| world.one_sided_region::<u8>(1000)).collect::<lamellae::Result<Vec<_>>>()?;
        assert!(world.one_sided_heap()?.pools().len() < 12);
        drop((held, many));
        Ok(())
    });
}

#[test]
fn the_job_goes_on_after_memory_runs_out() {
    job(|world| {
        assert_error!(world.region::<u8>(1 << 50), Error::OutOfMemory { .. }, "1125899906842624 bytes");
        assert_error!(world.one_sided_region::<u8>(1 << 50), Error::OutOfMemory { .. });
        if std::env::var_os("TEST_SMALL_SHM").is_some() {
            assert_error!(
                world.region::<u8>(30 << 20),
                Error::OutOfMemory { .. },
                "31457280 bytes",
                "/dev/shm has",
                "--shm-size"
            );
        }
        if std::env::var_os("TEST_SMALL_GROUP").is_some() {
            assert_error!(world.region::<u8>(300 << 20), Error::OutOfMemory { .. }, "may use 268435456 bytes", "--mem");
        }
        assert_eq!(world.region::<u8>(3 << 20)?.at(0).get_value((3 << 20) - 1)?, 0);
        Ok(())
    });
}

message!(Idle(_number: u8) -> () = |_| {});

#[test]
fn traffic_is_counted_per_pe() {
    job(|world| {
        let (next, region) = (ring(world).1, world.region::<u32>(100)?);
        let before = world.traffic();
        region.at(next).put(0, &[1; 100])?;
        region.at(next).get_value(0)?;
        region.at(next).add(0, 1)?;
        for (pe, (before, after)) in before.iter().zip(world.traffic()).enumerate() {
            let sent = (after.operations - before.operations, after.bytes - before.bytes);
            assert_eq!(sent, if pe == next { (3, 408) } else { (0, 0) });
        }
        let before = world.traffic()[next];
        (0..10).try_for_each(|_| world.send(next, Idle(7)))?;
        world.flush()?;
        let after = world.traffic()[next];
        assert!(after.operations == before.operations + 10 && after.bytes > before.bytes);
        Ok(())
    });
}
