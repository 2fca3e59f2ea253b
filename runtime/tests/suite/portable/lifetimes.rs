use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use lamellae::{Darc, Error, Mutex, OneSidedRegion, SharedRegion, Sum};

use crate::harness::{Disguise, job, ring};

/// Counts its own drop.
pub struct Token(Arc<AtomicUsize>);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

type Cargo = (Darc<Token>, SharedRegion<u64>, OneSidedRegion<u64>);
type Shelf = Darc<Mutex<Vec<Cargo>>>;

// Passes the only handles on from PE to PE, using them at each, and leaves them on the last one's shelf.
message!(Relay(cargo: Cargo, shelf: Shelf, hops: usize) -> () = |world| {
    assert_eq!(cargo.0.0.load(SeqCst), 0);
    cargo.1.at(0).add(0, 1).and_then(|()| cargo.2.part().add(0, 1)).unwrap();
    match hops.checked_sub(1) {
        Some(hops) => world.send((world.my_pe() + hops) % world.num_pes(), Relay(cargo, shelf, hops)).unwrap(),
        None => shelf.lock().push(cargo),
    }
});

#[test]
fn values_live_until_the_last_handle_anywhere_goes() {
    job(|world| {
        let (pes, drops, shelf) =
            (world.num_pes(), Arc::new(AtomicUsize::new(0)), world.darc_async(Mutex::default()).wait()?);
        let cargo = (world.darc(Token(drops.clone()))?, world.region(8)?, world.one_sided_region(8)?);
        world.send(ring(world).1, Relay(cargo, shelf.clone(), 20))?;
        world.quiesce()?;
        let in_use = || {
            anyhow::Ok((
                drops.load(SeqCst),
                world.symmetric_heap()?.bytes_in_use(),
                world.one_sided_heap()?.bytes_in_use(),
            ))
        };
        assert_eq!(in_use()?, (0, 64, 64));
        world.sync()?;
        let arrived = std::mem::take(&mut *shelf.lock());
        assert_eq!(world.all_reduce(arrived.len(), Sum)?, pes);
        for (_, shared, own) in arrived {
            assert_eq!((shared.at(0).load(0)?, own.part().load(0)?), (21 * pes as u64, 21));
        }
        world.quiesce()?;
        assert_eq!(in_use()?, (1, 0, 0));
        Ok(())
    });
}

message!(Total(regions: Vec<OneSidedRegion<u32>>, darcs: Vec<Darc<Token>>) -> u32 = |_| {
    drop(darcs);
    regions.iter().step_by(100).map(|region| region.part().get_value(0).unwrap()).sum()
});

#[test]
fn many_handles_travel_and_go_at_once() {
    job(|world| {
        let drops = Arc::new(AtomicUsize::new(0));
        let darcs = (0..30).map(|_| world.darc(Token(drops.clone()))).collect::<Result<Vec<_>, _>>()?;
        let regions = (0..3000).map(|_| world.one_sided_region(1)).collect::<Result<Vec<_>, _>>()?;
        regions.iter().try_for_each(|region| region.part().put_value(0, 2))?;
        assert_eq!(world.call(ring(world).1, Total(regions, darcs))?, 60);
        world.quiesce()?;
        assert_eq!((drops.load(SeqCst), world.one_sided_heap()?.bytes_in_use()), (30, 0));
        Ok(())
    });
}

/// A put through a handle that is dropped at once must not land in the region that reuses its memory.
#[test]
fn a_block_is_reused_only_after_its_puts_have_landed() {
    job(|world| {
        for _ in 0..40 {
            let region = world.region::<u64>(16)?;
            assert_eq!(region.local().to_vec()?, [0; 16]);
            world.sync()?;
            (0..16).try_for_each(|index| region.at(ring(world).1).put_value(index, 9))?;
        }
        assert_eq!(world.symmetric_heap()?.pools().len(), 1);
        Ok(())
    });
}

/// Without atomics in the network, the update is a request to oneself, which arrives after the handle has gone.
#[test]
fn an_owner_may_drop_its_region_right_after_updating_it() {
    job(|world| {
        (0..20).try_for_each(|_| world.one_sided_region::<u64>(1)?.part().add(0, 1))?;
        world.quiesce()?;
        assert_eq!(world.one_sided_heap()?.bytes_in_use(), 0);
        Ok(())
    });
}

message!(Unmask(_darc: Disguise<Darc<u8>, Darc<u64>>) -> () = |_| {});

message!(Widen(_region: Disguise<SharedRegion<u32>, SharedRegion<u64>>) -> () = |_| {});

#[test]
fn handles_cannot_be_forged_or_smuggled() {
    job(|world| {
        let (next, darc, region) = (ring(world).1, world.darc(1u8)?, world.region::<u32>(8)?);
        let foreign = bincode::config::standard();
        assert!(bincode::serde::encode_to_vec(&darc, foreign).unwrap_err().to_string().contains("only as part of"));
        assert!(bincode::serde::decode_from_slice::<Darc<u8>, _>(&[0], foreign).is_err());
        assert_error!(world.call(next, Unmask(Disguise::Written(darc))), Error::Encode(_), "is not to a `", "u64");
        let narrow = Disguise::Written(region.sub_region(..2)?);
        assert_error!(world.call(next, Widen(narrow)), Error::Encode(_), "region of `u64`");
        drop(region);
        world.quiesce()?;
        assert_eq!(world.symmetric_heap()?.bytes_in_use(), 0);
        Ok(())
    });
}

message!(Touch(token: Darc<Token>) -> () = |_| drop(token));

/// Each PE owes its neighbour a decrement, which keeps both leases alive until one of them sends it.
#[test]
fn a_value_that_pes_have_sent_each_other_goes_without_a_quiesce() {
    job(|world| {
        let drops = Arc::new(AtomicUsize::new(0));
        let token = world.darc(Token(drops.clone()))?;
        (0..300).try_for_each(|_| world.call(ring(world).1, Touch(token.clone())))?;
        world.barrier()?;
        drop(token);
        while drops.load(SeqCst) == 0 {
            world.poll()?;
        }
        Ok(())
    });
}
