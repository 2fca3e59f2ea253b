//! Cases that need much memory or time. The matrix runs them; plain `cargo test` does not.

use lamellae::{Builder, OneSidedRegion, Sum};

use crate::harness::{check_finished, job, observe, ring};

#[test]
#[ignore = "needs 9 GiB of memory"]
fn transfers_longer_than_32_bits_can_count() {
    let job = observe(Builder::new(), 2, |world| {
        let region = (world.my_pe() == 1).then(|| world.one_sided_region((1 << 32) + 1)).transpose()?;
        let region: OneSidedRegion<u8> = world.broadcast_value(1, region)?;
        let mut buffer = vec![0; if world.my_pe() == 0 { region.len() } else { return Ok(()) }];
        for (mark, len) in [(1, (1 << 31) + 1), (2, (1 << 32) + 1)] {
            // A mark in every page, and in the last byte.
            let marked = || (0..len).step_by(4093).chain([len - 1]);
            marked().for_each(|at| buffer[at] = mark);
            region.part().put(0, &buffer[..len])?;
            world.quiet()?;
            marked().for_each(|at| buffer[at] = 0);
            region.part().get(0, &mut buffer[..len])?;
            assert!(marked().all(|at| buffer[at] == mark), "{len} bytes");
        }
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 2);
}

#[test]
#[ignore = "starts 500 jobs at each size"]
fn restarts_never_hang() {
    for _ in 0..500 {
        job(|world| {
            let word = world.region::<usize>(1)?;
            word.at(ring(world).1).add(0, 1)?;
            world.barrier()?;
            assert_eq!(world.all_reduce(word.local().load(0)?, Sum)?, world.num_pes());
            std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..3000)));
            Ok(())
        });
    }
}

#[test]
#[ignore = "takes 4 GiB of memory"]
fn a_batch_of_values_may_be_larger_than_any_message() {
    let job = observe(Builder::new(), 2, |world| {
        let map = world.distributed_map()?;
        let keys = Vec::from_iter((0..).filter(|key| map.owner(key) == 1).take(300 * (1 - world.my_pe())));
        keys.iter().try_for_each(|&key: &u32| map.insert(key, lamellae::Bytes::from(vec![key as u8; 4 << 20])))?;
        for (key, value) in keys.iter().zip(map.batch_get(keys.clone())?) {
            assert!(value.is_some_and(|value| value.len() == 4 << 20 && value[99] == *key as u8));
        }
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 2);
}
