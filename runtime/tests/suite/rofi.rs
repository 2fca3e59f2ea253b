//! What ROFI's limits look like to a program.

use lamellae::{Backend, Builder, Error};

use crate::harness::{job_with, observe};

#[test]
fn a_full_arena_is_an_error_on_every_pe_and_the_job_goes_on() {
    job_with(Builder::new().backend(Backend::Rofi).rofi_arena(32 << 20), |world| {
        assert_error!(world.region::<u8>(40 << 20), Error::OutOfMemory { .. }, "LAMELLAE_ROFI_ARENA");
        let region = world.region::<u64>(1 << 20)?;
        region.at(0).add(0, 1)?;
        world.barrier()?;
        assert_eq!(region.at(0).load(0)?, world.num_pes() as u64);
        Ok(())
    });
}

#[test]
#[ignore = "needs TEST_LAUNCHER=openmpi and the `pmix` feature"]
fn a_launcher_with_only_pmix_is_refused() {
    let job = observe(Builder::new().backend(Backend::Rofi), 2, |_| Ok(()));
    assert!(!job.status.success() && job.stderr.contains("needs a launcher that offers PMI-1"), "{job:?}");
}
