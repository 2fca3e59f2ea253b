//! Safe code that tries to break the runtime: it forgets, re-enters, panics in odd places, and sends what is too large.

use std::cell::Cell;
use std::panic::resume_unwind;

use lamellae::{Builder, Bytes, Error, OneSidedRegion, Sum, Team, World};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::harness::{job, job_with, pattern, ring};

/// A panic's payload that panics again when it is dropped.
struct Grenade;

impl Drop for Grenade {
    fn drop(&mut self) {
        resume_unwind(Box::new(Grenade));
    }
}

#[derive(Serialize)]
struct Booby(bool);

impl<'de> Deserialize<'de> for Booby {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if bool::deserialize(deserializer)? { resume_unwind(Box::new(Grenade)) } else { Ok(Self(false)) }
    }
}

message!(Throw(suspend: bool) -> () = |world| {
    if suspend {
        world.spawn(async {}).await.unwrap();
    }
    resume_unwind(Box::new(Grenade))
});

message!(FetchBooby(is_armed: bool) -> Booby = |_| Booby(is_armed));

#[test]
fn a_panic_whose_payload_panics_is_still_one_error() {
    job(|world| {
        let next = ring(world).1;
        // A sender decodes a copy only of its first value of a kind.
        world.call(next, FetchBooby(false))?;
        assert_error!(world.call(next, FetchBooby(true)), Error::Panicked { .. }, "decoding a reply");
        assert_error!(world.call(next, Throw(false)), Error::Panicked { .. }, "Throw");
        assert_error!(world.call(next, Throw(true)), Error::Panicked { .. }, "Throw");
        assert_error!(world.spawn(async { resume_unwind(Box::new(Grenade)) }).wait(), Error::Panicked { .. });
        Ok(())
    });
}

/// Tries to wait while it is being encoded, and while it is being decoded.
struct Meddler(World);

impl Serialize for Meddler {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        assert_error!(self.0.barrier(), Error::WouldDeadlock { .. }, "`Serialize`");
        assert_error!(self.0.send(0, Throw(false)), Error::WouldDeadlock { .. });
        assert_eq!(self.0.one_sided_region::<u8>(9).and_then(|region| region.part().to_vec()), Ok(vec![0; 9]));
        self.0.poll().unwrap();
        Team::serialize(&self.0, serializer)
    }
}

impl<'de> Deserialize<'de> for Meddler {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let team = Team::deserialize(deserializer)?;
        assert_error!(team.barrier(), Error::WouldDeadlock { .. });
        Ok(Self(team.world().clone()))
    }
}

message!(Meddle(meddler: Meddler) -> Meddler = |_| meddler);

#[test]
fn an_operator_or_a_codec_that_waits_gets_an_error() {
    job(|world| {
        world.call(ring(world).1, Meddle(Meddler(world.clone())))?;
        assert_eq!(world.all_gather_value(Meddler(world.clone()))?.len(), world.num_pes());
        for len in [1, 500] {
            let inner = world.clone();
            let add = move |left: usize, right: usize| {
                assert_error!(inner.barrier(), Error::WouldDeadlock { .. }, "operator");
                left + right
            };
            assert_eq!(world.all_reduce(vec![1; len], add.clone())?[0], world.num_pes());
            assert_eq!(world.scan(vec![1; len], add)?[0], world.my_pe() + 1);
        }
        Ok(())
    });
}

#[test]
fn forgotten_operations_keep_their_buffers_and_finish() {
    job_with(Builder::new().log(lamellae::LogLevel::Off), |world| {
        let ((me, next, previous), region) = (ring(world), world.region::<u64>(5000)?);
        std::mem::forget(region.at(next).put_async(0, pattern(me, 5000)));
        std::mem::forget(region.at(next).get_async(0, 5000));
        std::mem::forget((world.all_reduce_async(pattern(me, 5000), Sum), world.context()?));
        // If one of those had let go of its buffer, this would take its place.
        let decoys = vec![vec![7u64; 5000]; 8];
        world.quiesce()?;
        assert!(region.local().to_vec()? == pattern(previous, 5000) && decoys.concat() == [7; 40_000]);
        Ok(())
    });
}

#[derive(Clone, Copy)]
#[repr(C, align(8192))]
struct Wide([u8; 8192]);

// SAFETY: it is bytes, with no padding.
unsafe impl bytemuck::Zeroable for Wide {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Wide {}

/// Sends a real handle, and then one that it makes up: an index in the frame's table, an offset and a length.
#[derive(Deserialize)]
struct Forgery(OneSidedRegion<Wide>, OneSidedRegion<Wide>);

thread_local!(static WINDOW: Cell<(u32, usize, usize)> = Cell::default());

impl Serialize for Forgery {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0, WINDOW.get()).serialize(serializer)
    }
}

message!(Measure(forgery: Forgery) -> usize = |_| forgery.0.len() + forgery.1.len());

#[test]
fn a_made_up_window_must_be_inside_its_region_and_aligned() {
    job(|world| {
        // Its alignment gives it a pool of its own, at whose start it lies.
        let region = world.one_sided_region::<Wide>(2)?;
        let measure = |window| {
            WINDOW.set(window);
            world.call(ring(world).1, Measure(Forgery(region.clone(), region.clone())))
        };
        assert_eq!(measure((0, 8192, 1))?, 3);
        for window in [(1, 0, 1), (0, 0, 3), (0, 8192, 2), (0, usize::MAX, 1), (0, 0, 1 << 60), (0, 4096, 1)] {
            assert_error!(measure(window), Error::Decode(_));
        }
        Ok(())
    });
}

#[derive(Serialize, Deserialize)]
struct Chain(Option<Box<Chain>>);

impl Chain {
    fn new(links: usize) -> Self {
        (0..links).fold(Self(None), |rest, _| Self(Some(Box::new(rest))))
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(mut next) = self.0.take() {
            self.0 = next.0.take();
        }
    }
}

/// It is written as bytes, and read as a length and then a chain.
#[derive(Serialize)]
struct Coil(Bytes);

impl<'de> Deserialize<'de> for Coil {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <(u64, Chain)>::deserialize(deserializer).map(|_| Self(vec![0].into()))
    }
}

message!(Return(chain: Chain, _coil: Option<Coil>, _ballast: Bytes) -> Chain = |_| chain);

#[test]
fn values_that_are_too_deep_or_too_large_are_refused() {
    job(|world| {
        let call = |links, coil, len| world.call(ring(world).1, Return(Chain::new(links), coil, vec![0; len].into()));
        assert_eq!(std::iter::successors(Some(&call(128, None, 0)?), |chain| chain.0.as_deref()).count(), 129);
        assert_error!(call(300_000, None, 0), Error::Encode(_), "nested too deeply");
        assert_error!(call(0, Some(Coil(vec![1; 300_000].into())), 0), Error::Encode(_), "Return");
        assert_error!(world.all_gather_value(Chain::new(300_000)), Error::Encode(_), "nested too deeply");
        // Nothing touches these pages.
        assert_error!(call(0, None, (1 << 30) + 1), Error::Encode(_), "limit of 1073741824 bytes");
        Ok(())
    });
}
