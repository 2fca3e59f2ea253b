//! One thread's messages to one PE start in the order sent, and its writes to one key apply in order.

use lamellae::update::Update;
use lamellae::{Builder, Bytes, Darc, Mutex, World};

use crate::harness::{job, job_with, ring};

type Log = Darc<Mutex<Vec<usize>>>;

message!(Note(log: Log, number: usize, _ballast: Bytes) -> () = |_| log.lock().push(number));

message!(Ask(log: Log, number: usize) -> Bytes = |_| {
    log.lock().push(number);
    vec![0; 9000].into()
});

#[test]
fn messages_start_in_order_whatever_their_sizes() {
    job(|world| {
        let (next, log) = (ring(world).1, world.darc(Mutex::default())?);
        for number in 0..150 {
            let len = [100_000, 0, 3000, 0, 300_000, 20_000, 0][number % 7];
            world.send(next, Note(log.clone(), number, vec![0; len].into()))?;
            if number % 3 == 0 {
                world.flush()?;
            }
        }
        world.quiesce()?;
        assert_eq!(*log.lock(), Vec::from_iter(0..150));
        Ok(())
    });
}

#[test]
fn sends_do_not_overtake_calls_that_wait_for_room_to_reply() {
    job_with(Builder::new().backlog_limit(64 << 10).queue_size(16 << 10), |world| {
        let (next, log) = (ring(world).1, world.darc(Mutex::default())?);
        let mut calls = Vec::new();
        for number in (0..200).step_by(2) {
            calls.push(world.call_async(next, Ask(log.clone(), number)));
            world.send(next, Note(log.clone(), number + 1, Bytes::default()))?;
        }
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
        world.quiesce()?;
        assert_eq!(*log.lock(), Vec::from_iter(0..200));
        Ok(())
    });
}

message!(Count(log: Log) -> () = |world| {
    for number in 0..300 {
        world.send(world.my_pe(), Append(log.clone(), number)).unwrap();
        world.spawn(async {}).await.unwrap();
    }
});

#[derive(serde::Serialize, serde::Deserialize)]
struct Append(Log, usize);

impl lamellae::Am for Append {
    type Output = ();

    const IS_SERIAL: bool = true;

    async fn run(self, _: &World) {
        self.0.lock().push(self.1);
    }
}

#[test]
fn a_handler_that_moves_between_threads_keeps_its_order() {
    job_with(Builder::new().workers(2), |world| {
        let log = world.darc(Mutex::default())?;
        world.send(ring(world).1, Count(log.clone()))?;
        world.quiesce()?;
        assert_eq!(*log.lock(), Vec::from_iter(0..300));
        Ok(())
    });
}

struct Push;

impl Update<Vec<usize>> for Push {
    type Operand = usize;

    fn apply(list: &mut Vec<usize>, number: usize) {
        list.push(number);
    }
}

fn write_in_order(world: &World) -> anyhow::Result<()> {
    let (texts, lists, me) = (world.distributed_map()?, world.distributed_map::<_, Vec<_>>()?, world.my_pe());
    for key in (0..20).map(|key| (me, key)) {
        texts.insert(key, "x".repeat(100_000))?;
        texts.insert(key, "new".into())?;
        let (read, removed) = (texts.get_async(key), texts.remove_async(key));
        texts.insert(key, "last".into())?;
        assert_eq!([read.wait()?, removed.wait()?, texts.get(key)?], ["new", "new", "last"].map(|it| Some(it.into())));
    }
    (0..2000).try_for_each(|number| lists.update(Push, me, number))?;
    assert_eq!(lists.get(me)?, Some(Vec::from_iter(0..2000)));
    Ok(())
}

#[test]
#[expect(clippy::redundant_closure, reason = "the closure names the test")]
fn writes_to_one_key_apply_in_order() {
    job(|world| write_in_order(world));
}

#[test]
#[expect(clippy::redundant_closure, reason = "the closure names the test")]
fn writes_to_one_key_apply_in_order_with_workers() {
    job_with(Builder::new().workers(2), |world| write_in_order(world));
}
