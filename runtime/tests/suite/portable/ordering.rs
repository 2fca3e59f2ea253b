//! A litmus test for each promise of ordering. Each counts the times that it saw the promise broken, and can be run with
//! the call that makes the promise left out; `simulated` checks that it then does see that.

use anyhow::Result;
use lamellae::{Builder, Error, Signal, Sum, World};

use crate::harness::{job, job_with, ring};

pub type Litmus = fn(&World, bool) -> Result<usize>;

pub const ALL: &[(&str, Litmus)] = &[
    ("fence orders a put after a put", |world, on| {
        flag_follows_data(world, |flag, round| {
            if on {
                world.fence()?
            }
            flag.put_value(0, round)
        })
    }),
    ("fence orders an atomic after a put", |world, on| {
        flag_follows_data(world, |flag, round| {
            if on {
                world.fence()?
            }
            flag.store(0, round)
        })
    }),
    ("fence orders a put after an atomic", put_after_atomic),
    ("fence orders a long put after short ones", long_after_short),
    ("fence orders a fetch after a put", fetch_after_put),
    ("a signal follows its data", signal),
    ("quiet completes", |world, on| third_party_sees(world, None, || if on { world.quiet() } else { Ok(()) })),
    ("quiet_async completes", |world, on| {
        third_party_sees(world, None, || if on { world.quiet_async().wait() } else { Ok(()) })
    }),
    ("a context's quiet completes it", |world, on| {
        let context = world.context()?;
        third_party_sees(world, Some(&context), || if on { context.quiet() } else { world.quiet() })
    }),
    ("quiet_all completes every context", |world, on| {
        third_party_sees(world, Some(&world.context()?), || if on { world.quiet_all() } else { world.quiet() })
    }),
    ("barrier_all completes", |world, on| {
        third_party_sees(world, Some(&world.context()?), || if on { world.barrier_all() } else { world.sync_all() })
    }),
    ("releasing a lock completes", |world, on| {
        let lock = world.split(Some(world.my_pe()), 0)?.unwrap().distributed_lock()?;
        third_party_sees(world, Some(&world.context()?), || if on { lock.lock()?.unlock() } else { Ok(()) })
    }),
    ("quiesce completes", |world, on| third_party_sees(world, None, || if on { world.quiesce() } else { Ok(()) })),
    ("quiet completes gets", finished_gets),
    ("dropping a context completes it", dropped_context),
];

const ROUNDS: u64 = 25;
const LEN: usize = 24;

fn stale(words: Vec<u64>, round: u64) -> usize {
    usize::from(words.iter().any(|&word| word != round))
}

/// Many small puts, so that some are slow.
fn scribble(part: lamellae::Part<'_, u64>, round: u64) -> lamellae::Result<()> {
    (0..LEN).try_for_each(|index| part.add(index, 0).and_then(|()| part.put_value(LEN + index, round)))
}

fn flag_follows_data(
    world: &World,
    raise: impl Fn(lamellae::Part<'_, u64>, u64) -> lamellae::Result<()>,
) -> Result<usize> {
    let (next, data, flag, mut broken) = (ring(world).1, world.region::<u64>(LEN)?, world.region::<u64>(1)?, 0);
    for round in 1..=ROUNDS {
        (0..LEN).try_for_each(|index| data.at(next).put_value(index, round))?;
        raise(flag.at(next), round)?;
        flag.local().wait_until(0, |flag| flag == round)?;
        broken += stale(data.local().to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

fn put_after_atomic(world: &World, on: bool) -> Result<usize> {
    let (next, data, flag, mut broken) = (ring(world).1, world.region::<u64>(LEN)?, world.region::<u64>(1)?, 0);
    let context = world.context()?;
    for round in 1..=ROUNDS {
        (0..LEN).try_for_each(|index| data.at(next).via(&context).add(index, 1))?;
        if on {
            context.fence()?;
        }
        flag.at(next).via(&context).put_value(0, round)?;
        flag.local().wait_until(0, |flag| flag == round)?;
        broken += stale(data.local().to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

/// Where short puts travel as messages, a long one takes another path.
fn long_after_short(world: &World, on: bool) -> Result<usize> {
    let (next, data, mut broken) = (ring(world).1, world.region::<u64>(3000)?, 0);
    for round in 1..=ROUNDS {
        (0..LEN).try_for_each(|index| data.at(next).put_value(index, 0))?;
        if on {
            world.fence()?;
        }
        data.at(next).put(0, &[round; 3000])?;
        world.barrier()?;
        broken += stale(data.local().to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

fn fetch_after_put(world: &World, on: bool) -> Result<usize> {
    flag_follows_data(world, |flag, _| {
        if on {
            world.fence()?
        }
        flag.fetch_add(0, 1).map(drop)
    })
}

fn signal(world: &World, on: bool) -> Result<usize> {
    let (next, data, flag, mut broken) = (ring(world).1, world.region::<u64>(3000)?, world.region::<u64>(1)?, 0);
    for round in 1..=ROUNDS {
        let (target, payload) = (data.at(next), vec![round; 3000]);
        match (on, round % 2) {
            (true, 0) => target.put_signal(0, &payload, flag.at(next), 0, Signal::Store(round))?,
            (true, _) => drop(target.put_signal_async(0, payload, flag.at(next), 0, Signal::Add(1))),
            (false, _) => {
                drop(target.put_async(0, payload));
                flag.at(next).store(0, round)?;
            }
        }
        flag.local().wait_until(0, |flag| flag == round)?;
        broken += stale(data.local().to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

/// After `complete`, a PE that hears from the writer by another path finds the data.
fn third_party_sees(
    world: &World,
    context: Option<&lamellae::Context>,
    complete: impl Fn() -> lamellae::Result<()>,
) -> Result<usize> {
    let (next, data, mut broken) = (ring(world).1, world.region::<u64>(2 * LEN)?, 0);
    for round in 1..=ROUNDS {
        scribble(context.map_or(data.at(next), |context| data.at(next).via(context)), round)?;
        complete()?;
        world.sync_all()?;
        broken += stale(data.sub_region(LEN..)?.at(next).to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

/// A get that is complete cannot see a later put.
fn finished_gets(world: &World, on: bool) -> Result<usize> {
    let (next, data, mut broken) = (ring(world).1, world.region::<u64>(1)?, 0);
    for round in 0..ROUNDS {
        let early = data.at(next).get_async(0, 1);
        if on {
            world.quiet()?;
        }
        data.at(next).put_value(0, round + 1)?;
        broken += stale(early.wait()?, round);
        world.quiet()?;
    }
    Ok(broken)
}

fn dropped_context(world: &World, on: bool) -> Result<usize> {
    let (next, data, mut broken) = (ring(world).1, world.region::<u64>(2 * LEN)?, 0);
    for round in 1..=ROUNDS {
        let context = world.context()?;
        scribble(data.at(next).via(&context), round)?;
        let _kept = (!on).then_some(context);
        broken += stale(data.sub_region(LEN..)?.at(next).to_vec()?, round);
        world.barrier()?;
    }
    Ok(broken)
}

#[test]
fn every_promise_holds() {
    job(|world| {
        for (promise, litmus) in ALL {
            assert_eq!(world.all_reduce(litmus(world, true)?, Sum)?, 0, "{promise}");
        }
        Ok(())
    });
}

/// With software RMA these share messages, and on the simulated fabric they take more batches than may be unacknowledged at once.
#[test]
fn many_gets_and_fetches_at_once_each_get_their_own_answer() {
    job(|world| {
        let ((_, next, _), words, count) = (ring(world), world.region::<u32>(5000)?, world.region::<u64>(1)?);
        words.local().put(0, &Vec::from_iter(0..5000))?;
        world.barrier()?;
        let spans = (0..1200).map(|at| (at % 900, [1, 3, 500, 1024, 1025][at % 5]));
        let start = |(first, len)| (words.at(next).get_async(first, len), count.at(next).fetch_add_async(0, 1));
        let (started, mut tickets) = (Vec::from_iter(spans.clone().map(start)), Vec::new());
        for ((first, len), (get, ticket)) in spans.zip(started) {
            assert!(get.wait()?.into_iter().eq(first as u32..(first + len) as u32), "{len} from {first}");
            tickets.push(ticket.wait()?);
        }
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..1200));
        Ok(world.barrier()?)
    });
}

/// Over TCP these go as one message, as several, by the transport, and partly so once the window is full.
#[test]
fn a_flood_of_signalled_puts_of_any_length_arrives_whole() {
    job(|world| {
        let ((me, next, previous), flag) = (ring(world), world.region::<u64>(1)?);
        let lens = [4097, 15_808, 15_809, 31_616, 31_617, 142_273].into_iter().chain([142_272; 30]);
        let data = world.region::<u8>(1 + lens.clone().sum::<usize>())?;
        let pattern = |pe: usize| (1..251).cycle().skip(pe).take(data.len() - 1);
        let (all, mut at) = (Vec::from_iter(pattern(me)), 0);
        for (number, len) in lens.clone().enumerate() {
            let (target, source, flag) = (data.at(next), &all[at..][..len], flag.at(next));
            match number {
                ..5 => target.put_signal(1 + at, source, flag, 0, Signal::Add(1))?,
                _ => drop(target.put_signal_async(1 + at, source.to_vec(), flag, 0, Signal::Add(1))),
            }
            at += len;
        }
        flag.local().wait_until(0, |flag| flag == lens.clone().count() as u64)?;
        assert!(data.local().to_vec()?.into_iter().eq([0].into_iter().chain(pattern(previous))));
        Ok(world.barrier()?)
    });
}

#[test]
fn a_signal_must_go_where_the_data_goes() {
    job(|world| {
        let ((me, next, _), words) = (ring(world), world.region::<u64>(2)?);
        assert_error!(
            words.at(next).put_signal(0, &[1], words.at(next), 2, Signal::Add(1)),
            Error::OutOfBounds { .. },
            "`put_signal`"
        );
        assert_error!(
            words.at(next).put_signal_async(1, vec![1; 2], words.at(next), 0, Signal::Add(1)).wait(),
            Error::OutOfBounds { .. }
        );
        if me != next {
            assert_error!(
                words.at(next).put_signal(0, &[1], words.at(me), 1, Signal::Add(1)),
                Error::InvalidArgument(_)
            );
        }
        world.barrier()?;
        assert_eq!(words.local().to_vec()?, [0, 0]);
        Ok(())
    });
}

#[test]
fn contexts_run_out_and_come_back() {
    job_with(Builder::new().context_limit(2), |world| {
        let (first, second, word) = (world.context()?, world.context()?, world.region::<u8>(1)?);
        assert_error!(world.context(), Error::ContextsExhausted { limit: 2, .. }, "LAMELLAE_CONTEXT_LIMIT");
        drop(first);
        let (third, target) = (world.context()?, word.at(ring(world).1));
        target.via(&third).put_value(0, 4)?;
        third.quiet_async().wait()?;
        assert_eq!(target.via(&second).get_value(0)?, 4);
        Ok(world.quiet_all_async().wait()?)
    });
}
