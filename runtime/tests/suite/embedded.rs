//! Jobs on a transport that the test has opened, with no launcher that would end them.

use std::sync::Arc;
use std::time::Duration;

use lamellae::{Builder, Bytes, Transport, World};
use lamellae_core::bootstrap::Pmi;
use lamellae_core::{Blocking, Bootstrap, Lane};

use crate::concurrent::foreign_block_on;
use crate::harness::{command, is_job};
use crate::launcher::finish;

type Open = fn(&Pmi) -> Arc<dyn Transport>;

const TRANSPORTS: &[(&str, Open)] = &[
    ("shmem", |pmi| Arc::new(lamellae_shmem::Shmem::open(pmi, &Default::default()).unwrap())),
    #[cfg(feature = "libfabric")]
    ("libfabric", |pmi| Arc::new(lamellae_libfabric::Libfabric::open(pmi, &Default::default()).unwrap())),
    #[cfg(feature = "ucx")]
    ("ucx", |pmi| Arc::new(lamellae_ucx::Ucx::open(pmi, &Default::default()).unwrap())),
];

/// Runs `program` on five PEs over each transport of this build, and returns what each job's PEs ended with.
fn embedded(program: impl Fn(&World, &dyn Transport) -> lamellae::Result<()>) -> Vec<String> {
    if is_job() {
        let (pmi, name) = (Pmi::from_env().unwrap().unwrap(), std::env::var("TEST_TRANSPORT").unwrap());
        let transport = TRANSPORTS.iter().find(|transport| transport.0 == name).unwrap().1(&pmi);
        pmi.finalize().unwrap();
        let result = Builder::new().run_on(transport.clone(), |world| program(world, &*transport));
        println!("{name}, PE {}: {result:?}", pmi.rank());
        std::process::exit(0);
    }
    let start = |name| command(&program, 5).env("TEST_TRANSPORT", name).env("UCX_TLS", "tcp,self").spawn().unwrap();
    TRANSPORTS.iter().map(|transport| finish(start(transport.0), b"").stdout).collect()
}

message!(Never() -> () = |_| std::future::pending().await);

#[test]
fn every_wait_of_an_embedded_job_fails_when_a_peer_dies() {
    let results = embedded(|world, _| {
        let (flag, lock) = (world.region::<u32>(1)?, world.distributed_lock()?);
        let _held = (world.my_pe() == 0).then(|| lock.lock());
        world.barrier()?;
        match world.my_pe() {
            0 => std::thread::sleep(Duration::from_millis(100)),
            1 => return world.call(0, Never()),
            2 => return flag.local().wait_until(0, |flag| flag == 1).map(drop),
            3 => return lock.lock().map(drop),
            _ => return foreign_block_on(world.barrier_async()),
        }
        std::process::exit(0)
    });
    for result in results {
        assert_eq!(result.matches("Err(PeerFailed: PE 0 failed").count(), 4, "{result}");
    }
}

message!(Echo(payload: Bytes) -> Bytes = |_| payload);

#[test]
fn long_transfers_fail_when_their_peer_dies() {
    let results = embedded(|world, _| {
        let (region, mut buffer) = (world.region::<u8>(4 << 20)?, vec![1; 4 << 20]);
        let (rounds, payload) = (world.region::<u32>(5)?, Bytes::from(buffer.clone()));
        if world.my_pe() == 0 {
            (1..5).try_for_each(|pe| rounds.local().wait_until(pe, |rounds| rounds >= 2).map(drop))?;
            std::process::exit(0)
        }
        loop {
            match world.my_pe() {
                1 => region.at(0).get(0, &mut buffer)?,
                2 => region.at(0).put(0, &buffer)?,
                _ => drop(world.call(0, Echo(payload.clone()))?),
            }
            rounds.at(0).add(world.my_pe(), 1)?;
            world.quiet()?;
        }
    });
    for result in results {
        assert_eq!(result.matches("Err(PeerFailed: PE 0 failed").count(), 4, "{result}");
    }
}

#[test]
fn a_corrupt_frame_from_another_process_fails_every_pe() {
    let results = embedded(|world, transport| {
        if world.my_pe() == 0 {
            Blocking::new(transport)?.send(1, Lane::Bulk, &[0xf0; 12])?;
        }
        world.block_on(std::future::pending())
    });
    for result in results {
        assert!(
            result.contains("PE 1: Err(Decode: ") && result.matches("PeerFailed: PE 1 failed").count() == 4,
            "{result}"
        );
    }
}
