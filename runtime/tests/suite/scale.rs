//! What one PE holds and sends, at 16, 64 and 256 PEs. `--nocapture` shows the figures.

use lamellae::array::Layout;
use lamellae::update::Store;
use lamellae::{Backend, Builder, Result, Sum, World};
use lamellae_core::sim::{self, Options};

use crate::meter::HELD;

const SIZES: [usize; 3] = [16, 64, 256];

message!(Greet() -> () = |_| {});

/// Runs some stages, and after each notes the private bytes that this thread holds, and the messages and
/// bytes that the stage sent.
fn stages(world: &World) -> Result<Vec<(&'static str, [i64; 3])>> {
    let (mut rows, mut before) = (Vec::with_capacity(8), [0; 2]);
    let mut note = |name| {
        let sent =
            world.traffic().iter().fold([0; 2], |sum, pe| [sum[0] + pe.operations as i64, sum[1] + pe.bytes as i64]);
        rows.push((name, [HELD.get() as i64, sent[0] - before[0], sent[1] - before[1]]));
        before = sent;
    };
    note("start-up");
    world.barrier()?;
    note("barrier");
    assert_eq!(world.all_reduce(1, Sum)?, world.num_pes());
    note("all-reduce");
    let region = world.region::<u64>(1)?;
    note("region");
    let _team = world.split(Some(0), 0)?;
    note("split");
    world.send_all(Greet()).and_then(|()| region.at(0).add(0, 1)).and_then(|()| world.quiesce())?;
    note("send to all, quiesce");
    assert_eq!(region.at(0).load(0)?, world.num_pes() as u64);
    Ok(rows)
}

/// Prints the most that any PE had of each figure, at each size, and returns the same.
fn table(name: &str, run: impl Fn(usize) -> Vec<Vec<(&'static str, [i64; 3])>>) -> Vec<(&'static str, [[i64; 3]; 3])> {
    let runs = SIZES.map(run);
    let most = |stage: usize, figure: usize| {
        runs.each_ref().map(|pes| pes.iter().map(|pe| pe[stage].1[figure]).max().unwrap())
    };
    let rows = runs[0][0].iter().enumerate().map(|(stage, row)| (row.0, [0, 1, 2].map(|figure| most(stage, figure))));
    let show = |(stage, [held, messages, bytes]): &(&str, [[i64; 3]; 3])| {
        println!("{name}, {stage}: holds {held:?} bytes; sent {messages:?} messages, {bytes:?} bytes");
    };
    rows.inspect(show).collect()
}

#[test]
#[ignore = "starts 512 threads"]
fn private_memory_grows_linearly_with_threads_as_pes() {
    let rows = table("threads", |pes| {
        let results = parking_lot::Mutex::new(Vec::new());
        // The other PEs' threads are new, and the first has also opened every transport.
        let program =
            |world: &World| stages(world).map(|rows| results.lock().extend((world.my_pe() > 0).then_some(rows)));
        Builder::new().backend(Backend::Local).pes(pes).run(program).unwrap();
        results.into_inner()
    });
    for (stage, [[small, _, large], ..]) in rows {
        assert!(large - small < 240 * 2048, "{stage}: over 2 KiB for each further PE");
    }
}

/// A round of a batch reaches so many PEs in several goes.
#[test]
#[ignore = "simulates 600 PEs"]
fn batches_to_hundreds_of_pes_keep_their_answers_in_order() {
    let mut options = Options::new(0);
    (options.hosts, options.steady_latency) = (20, Some(std::time::Duration::from_micros(1)));
    let program = |world: &World| {
        let (array, map) = (world.array::<usize>(1 << 20, Layout::Cyclic)?, world.distributed_map::<usize, usize>()?);
        if world.my_pe() == 7 {
            let indices = Vec::from_iter((0..50_000).map(|at| at * 7919 % array.len()));
            array.batch_update(Store, indices.iter().map(|&index| (index, index)))?;
            map.batch_insert(indices.iter().map(|&key| (key, key)))?;
            assert!(array.batch_load(&indices)? == indices);
            assert!(map.batch_get(indices.clone())?.into_iter().eq(indices.into_iter().map(Some)));
        }
        world.barrier()
    };
    sim::run(600, &options, |transport| Builder::new().heap_size(4096).run_on(transport, program).unwrap());
}

#[test]
#[ignore = "simulates 256 PEs"]
fn messages_grow_logarithmically_with_a_host_for_each_pe() {
    let rows = table("network", |pes| {
        let run = |transport| Builder::new().heap_size(4096).run_on(transport, stages).unwrap();
        sim::run(pes, &Options::new(0), run).results
    });
    for (stage, [_, [_, middle, large], _]) in &rows[..5] {
        assert!(3 * large <= 4 * middle, "{stage}: {middle} messages at 64 PEs, and {large} at 256");
    }
}
