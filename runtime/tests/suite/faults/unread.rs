//! An error that nobody will read ends the job, whether its holder is dropped or forgotten.

use lamellae::array::Layout;
use lamellae::{Builder, Pending, World};

use super::{Explode, Garble, Garbled, check_ended, doom, introduce, size};
use crate::harness::{be_a_pe, command, is_job};
use crate::launcher::finish;

const FAILURES: [(&str, &str); 6] = [
    ("panic", "boom"),
    ("decode", "it is from elsewhere"),
    ("index", "index 99"),
    ("batch", "index 99"),
    ("region", "index 99"),
    ("group", "boom"),
];

fn lose<T>(holder: T) {
    if std::env::var("TEST_HOLDER").unwrap() == "forgotten" {
        std::mem::forget(holder);
    }
}

#[test]
fn a_failure_with_no_reader_ends_the_job() {
    let program = |world: &World| {
        let (array, region) = (world.array::<u64>(4, Layout::Block)?, world.region::<u64>(1)?);
        introduce(world)?;
        doom();
        match std::env::var("TEST_FAILURE")?.as_str() {
            _ if world.my_pe() > 0 => {}
            "panic" => lose(world.call_all_async(Explode())),
            "decode" => lose::<Pending<()>>(world.call_async(1, Garble(Garbled(std::process::id())))),
            "index" => lose(array.store_async(99, 1)),
            "batch" => lose(array.batch_load_async([0, 99])),
            "region" => lose(region.at(1).put_async(99, vec![1])),
            _ => {
                let group = world.task_group();
                group.send(1, Explode()).map(|()| lose(group))?;
            }
        }
        Ok(())
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    for (failure, words) in FAILURES {
        for holder in ["dropped", "forgotten"] {
            let job = command(&program, size()).env("TEST_FAILURE", failure).env("TEST_HOLDER", holder).spawn();
            check_ended(&finish(job.unwrap(), b""), size(), 1, &["PE 0", words]);
        }
    }
}
