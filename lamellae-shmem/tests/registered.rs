//! Segments of shared memory that a network has registered too, as in a job with several PEs on each of several hosts.
#![cfg(not(loom))]

use std::ptr::NonNull;

use lamellae_core::{Blocking, CommMem, Error, Result, Transport, sim};
use lamellae_shmem::{Options, Shmem};

const LEN: usize = 1 << 20;

/// Registers the memory at `base`, puts `value` into it through the network, and returns what the CPU then sees there.
///
/// # Safety
/// The memory must be [`LEN`] bytes that nothing else uses.
unsafe fn put_through(network: &dyn Transport, base: NonNull<u8>, value: u8) -> Result<u8> {
    // SAFETY: the caller's promise; and the put is complete before the segment is destroyed.
    unsafe {
        let (segment, link) = (network.register(base, LEN)?, Blocking::new(network)?);
        link.put(&network.attach(0, &segment.key)?, LEN - 1, &[value])?;
        link.quiet()?;
        network.destroy_segment(segment.id);
        Ok(base.add(LEN - 1).read())
    }
}

#[test]
fn no_cached_registration_outlives_a_segment() {
    let outcome = sim::run(1, &sim::Options::new(1), |network| {
        let shmem = Shmem::local(1, &Options::default()).unwrap().remove(0);
        [1, 2, 3].map(|round| {
            let segment = shmem.create_segment(LEN).unwrap();
            // SAFETY: the segment is this long, and is destroyed only after the network has finished with it.
            unsafe {
                let seen = put_through(&*network, segment.base.unwrap(), round);
                shmem.destroy_segment(segment.id);
                (segment.base.unwrap().addr(), seen)
            }
        })
    });
    let address = outcome.results[0][0].0;
    assert_eq!(outcome.results[0], [1, 2, 3].map(|round| (address, Ok(round))));
}

#[test]
fn the_simulated_cache_does_not_hear_of_a_hole_in_a_file() {
    use rustix::{fs, mm};
    let outcome = sim::run(1, &sim::Options::new(1), |network| {
        let file = fs::memfd_create("pages", fs::MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, LEN as u64).unwrap();
        let (access, hole) = (
            mm::ProtFlags::READ | mm::ProtFlags::WRITE,
            fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE,
        );
        // SAFETY: a new mapping of this length, which is never unmapped.
        unsafe {
            let base = mm::mmap(std::ptr::null_mut(), LEN, access, mm::MapFlags::SHARED, &file, 0).unwrap();
            let base = NonNull::new(base.cast()).unwrap();
            assert_eq!([1, 2].map(|value| put_through(&*network, base, value)), [Ok(1), Ok(2)]);
            fs::fallocate(&file, hole, 0, LEN as u64).unwrap();
            put_through(&*network, base, 3)
        }
    });
    assert!(matches!(&outcome.results[0], Err(Error::Corrupt(why)) if why.contains("outlived its pages")));
}
