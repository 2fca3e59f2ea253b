use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lamellae::{Am, Builder, Bytes, Darc, Error, Mutex, Sum, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use crate::harness::{job, job_with, pattern, ring};

#[derive(Serialize, Deserialize)]
struct Echo<T>(T);

impl<T: Serialize + DeserializeOwned + Send + 'static> Am for Echo<T> {
    type Output = (usize, T);

    async fn run(self, world: &World) -> (usize, T) {
        (world.my_pe(), self.0)
    }
}

#[test]
fn generic_messages_go_to_one_pe_to_all_and_to_oneself() {
    job(|world| {
        let ((me, next, _), pes) = (ring(world), world.num_pes());
        let map = BTreeMap::from([(String::from("é"), vec![Some(-1.5), None])]);
        assert_eq!(world.call(next, Echo(map.clone()))?, (next, map));
        assert_eq!((world.call(me, Echo(7u8))?, world.call(next, Echo(()))?), ((me, 7), (next, ())));
        assert_eq!(world.call_all(Echo('x'))?, Vec::from_iter((0..pes).map(|pe| (pe, 'x'))));
        let calls: Vec<_> = (0..3000).map(|number| world.call_async(number % pes, Echo(number))).collect();
        for (number, call) in calls.into_iter().enumerate().rev() {
            assert_eq!(call.wait()?, (number % pes, number));
        }
        assert_error!(world.send(pes, Echo(())), Error::InvalidPe { .. });
        assert_error!(world.call_async(pes, Echo(())).wait(), Error::InvalidPe { .. });
        Ok(())
    });
}

#[test]
fn payloads_on_both_sides_of_every_limit() {
    job(|world| {
        let (me, next, _) = ring(world);
        for len in [0, 2040, 4060, 4096, 16_384, 32_768, 65_500, 65_536, 300_000] {
            let bytes = Bytes::from(Vec::from_iter((0..len).map(|index| (index * 7 + me) as u8)));
            let (small, words) =
                (world.call_async(next, Echo(len)), world.call_async(next, Echo(pattern(me, len / 8))));
            assert!(world.call(next, Echo(bytes.clone()))?.1.into_vec() == *bytes, "{len} bytes");
            assert!(words.wait()?.1 == pattern(me, len / 8) && small.wait()?.1 == len, "{len} bytes");
        }
        Ok(())
    });
}

/// A network may read such payloads where they lie. There are more here than it takes in one message.
#[test]
fn long_payloads_arrive_whole_among_short_ones_and_after_a_failed_one() {
    job(|world| {
        let (me, next, _) = ring(world);
        let payload = |len: usize| Bytes::from(bytemuck::cast_slice(&pattern(me + len, len / 8)).to_vec());
        let lens = [300_000, 8, 270_000, 4000, 280_000, 290_000, 0, 310_000, 320_000];
        assert_error!(world.send(next, Echo((payload(400_000), Awkward(0, true)))), Error::Encode(_));
        // Each call holds 4 MB of shared memory, with its reply.
        let at_once = if std::env::var_os("TEST_SMALL_SHM").is_some() { 1 } else { 3 };
        let calls = Vec::from_iter((0..at_once).map(|_| world.call_async(next, Echo(lens.map(payload)))));
        for call in calls {
            assert!(call.wait()?.1 == lens.map(payload));
        }
        Ok(())
    });
}

message!(Fibonacci(n: u64) -> u64 = |world| {
    if n < 2 {
        return n;
    }
    let calls = [1, 2].map(|back| world.call_async((world.my_pe() + back) % world.num_pes(), Fibonacci(n - back as u64)));
    let [first, second] = calls;
    first.await.unwrap() + second.await.unwrap()
});

#[test]
fn handlers_await_further_messages() {
    job(|world| {
        let elsewhere = world.clone();
        let task = world.spawn(async move { elsewhere.call_async(0, Fibonacci(7)).await });
        assert_eq!(world.block_on(async { world.call_async(ring(world).1, Fibonacci(13)).await })??, 233);
        assert_eq!(task.wait()??, 13);
        Ok(())
    });
}

message!(Spread(count: Darc<AtomicU64>, depth: u32, ballast: Bytes) -> () = |world| {
    let seen = count.fetch_add(1, Relaxed) as usize;
    for branch in (0..2).filter(|_| depth > 0) {
        world.send((seen + branch) % world.num_pes(), Spread(count.clone(), depth - 1, ballast.clone())).unwrap();
    }
});

message!(Nothing() -> () = |_| {});

#[test]
fn everybody_floods_everybody_through_tiny_queues() {
    job_with(Builder::new().queue_size(16 << 10), |world| {
        let (pes, count) = (world.num_pes(), world.darc(AtomicU64::new(0))?);
        for number in 0..3000 {
            let ballast = vec![0; if number % 500 == 0 { 9000 } else { number % 50 }];
            world.send(number % pes, Spread(count.clone(), 2, ballast.into()))?;
        }
        world.send_all(Spread(count.clone(), 7, Bytes::default()))?;
        (0..40_000).try_for_each(|_| world.send(0, Nothing()))?;
        world.quiesce_async().wait()?;
        assert_eq!(world.all_reduce(count.load(Relaxed), Sum)?, (pes * (3000 * 7 + pes * 255)) as u64);
        Ok(())
    });
}

message!(Gush(count: Darc<AtomicU64>) -> u64 = |world| {
    let send = || world.send(world.my_pe(), Spread(count.clone(), 0, vec![0; 500].into()));
    let (sent, error) = (0..).find_map(|sent| Some((sent, send().err()?))).unwrap();
    assert!(matches!(error, Error::BacklogFull { limit: 65_536, .. }), "{error}");
    sent
});

#[test]
fn a_handler_that_overfills_the_backlog_is_told_and_loses_nothing() {
    job_with(Builder::new().backlog_limit(64 << 10), |world| {
        let count = world.darc(AtomicU64::new(0))?;
        let sent = world.call(ring(world).1, Gush(count.clone()))?;
        world.quiesce()?;
        assert_eq!(world.all_reduce(count.load(Relaxed), Sum)?, world.all_reduce(sent, Sum)?);
        Ok(())
    });
}

message!(Divide(by: u32, suspend: bool) -> u32 = |world| {
    if suspend {
        world.call_async(0, Nothing()).await.unwrap();
    }
    // Unwinding without the hook keeps the test's output clean.
    12u32.checked_div(by).unwrap_or_else(|| std::panic::resume_unwind(Box::new("no divisor")))
});

#[test]
fn a_panic_reaches_its_caller_and_spares_the_rest_of_the_batch() {
    job(|world| {
        let next = ring(world).1;
        for suspend in [false, true] {
            let [before, bad, after] = [3, 0, 4].map(|by| world.call_async(next, Divide(by, suspend)));
            assert_error!(bad.wait(), Error::Panicked { .. }, "no divisor", "Divide", &format!("PE {next}"));
            assert_eq!((before.wait()?, after.wait()?), (4, 3));
        }
        assert_error!(world.call_all_async(Divide(0, false)).wait(), Error::Panicked { pe: 0, .. });
        assert_error!(
            world.spawn(async { std::panic::resume_unwind(Box::new("in a task")) }).wait(),
            Error::Panicked { .. },
            "in a task"
        );
        Ok(())
    });
}

message!(Block(word: lamellae::SharedRegion<u64>) -> u64 = |world| {
    assert_error!(world.barrier(), Error::WouldDeadlock { .. }, "`barrier` cannot wait inside a handler");
    assert_error!(world.call(0, Nothing()), Error::WouldDeadlock { .. });
    assert_error!(world.quiesce(), Error::WouldDeadlock { .. });
    assert_error!(world.region::<u8>(1), Error::WouldDeadlock { .. });
    assert_error!(word.local().wait_until(0, |_| true), Error::WouldDeadlock { .. });
    assert_error!(world.block_on(async {}), Error::WouldDeadlock { .. });
    // One-sided operations need no handler to run, so they are allowed.
    let target = word.at(ring(world).1);
    target.put_value(0, 40).and_then(|()| world.quiet()).and_then(|()| target.fetch_add(0, 2)).unwrap();
    target.get_value(0).unwrap()
});

message!(Push(list: Darc<Mutex<Vec<usize>>>, value: usize) -> () = |_| list.lock().push(value));

#[test]
fn waiting_in_a_handler_or_under_a_lock_is_an_error() {
    job(|world| {
        assert_eq!(world.call(ring(world).1, Block(world.region(1)?))?, 42);
        let list = world.darc(Mutex::new(Vec::new()))?;
        let guard = list.lock();
        (0..20_000).try_for_each(|value| world.send(world.my_pe(), Push(list.clone(), value)))?;
        assert_error!(world.quiesce(), Error::WouldDeadlock { .. }, "lamellae::Mutex");
        assert!(guard.is_empty() && list.try_lock().is_none());
        drop(guard);
        let holding = async {
            let _guard = list.lock();
            std::future::pending::<()>().await;
        };
        assert_error!(world.block_on(holding), Error::WouldDeadlock { .. });
        world.quiesce()?;
        assert_eq!(list.lock().iter().sum::<usize>(), (0..20_000).sum::<usize>());
        Ok(())
    });
}

/// Writes some bytes, and then fails as its number says: with an error, by being unreadable, or by panicking.
#[derive(Deserialize)]
struct Awkward(u8, #[expect(dead_code)] bool);

impl Serialize for Awkward {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_tuple(2)?;
        serde::ser::SerializeTuple::serialize_element(&mut fields, &(self.0, 7u8))?;
        match self.0 {
            0 => Err(serde::ser::Error::custom("it declines")),
            1 => serde::ser::SerializeTuple::end(fields),
            _ => std::panic::resume_unwind(Box::new(())),
        }
    }
}

message!(AnswerAwkwardly(how: u8) -> Awkward = |_| Awkward(how, true));

#[derive(Serialize, Deserialize)]
#[serde(from = "std::num::NonZeroU8")]
struct NonZero(u8);

impl From<std::num::NonZeroU8> for NonZero {
    fn from(number: std::num::NonZeroU8) -> Self {
        Self(number.get())
    }
}

message!(AnswerWith(number: u8) -> NonZero = |_| NonZero(number));

#[test]
fn a_value_that_cannot_travel_spoils_only_its_own_message() {
    job(|world| {
        let next = ring(world).1;
        let before = world.call_async(next, Echo(Some(1).ok_or(Awkward(0, true)).ok()));
        assert_error!(world.send(next, Echo(Awkward(0, true))), Error::Encode(_), "it declines");
        assert_error!(world.call(next, Echo((Bytes::from(vec![0; 99_999]), Awkward(0, true)))), Error::Encode(_));
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| world.send(next, Echo(Awkward(2, true)))))
                .is_err()
        );
        assert_error!(world.call(next, Echo(Awkward(1, true))), Error::Encode(_), "Awkward");
        // Once a value of the type has proven good, only the receiver decodes.
        world.call(next, Echo(NonZero(1)))?;
        assert_error!(world.call(next, Echo(NonZero(0))), Error::Decode(_), "NonZero");
        world.call(next, AnswerWith(1))?;
        assert_error!(world.call(next, AnswerWith(0)), Error::Decode(_), "NonZero");
        assert_error!(world.call(next, AnswerAwkwardly(0)), Error::Encode(_), "the reply", "it declines");
        assert_error!(world.call(next, AnswerAwkwardly(1)), Error::Encode(_));
        assert_error!(world.call(next, AnswerAwkwardly(2)), Error::Panicked { .. });
        assert_eq!((before.wait()?.1, world.call(next, Echo(2))?.1), (Some(1), 2));
        Ok(())
    });
}
