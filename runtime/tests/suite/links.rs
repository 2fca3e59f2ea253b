//! What a network backend makes of a cut link, a firewall and a stopped PE. Run these one at a time, under `xtask/hosts`.

use std::process::Command;
use std::time::{Duration, Instant};

use lamellae::{Builder, Bytes, Sum, World};

use crate::harness::{Program, check_finished, observe};

const LINK_TIME: Duration = Duration::from_secs(4);

fn builder() -> Builder {
    assert!(std::env::var_os("TEST_HOSTS").is_some(), "not run: this test needs the hosts of xtask/hosts");
    Builder::new().link_timeout(LINK_TIME)
}

/// Runs `nft` on both hosts.
fn firewall(commands: &str) {
    for rank in ["0", "1"] {
        let mut nft = Command::new(std::env::var_os("TEST_WRAPPER").unwrap());
        assert!(nft.env("PMI_RANK", rank).args(["nft", commands]).status().unwrap().success(), "nft {commands}");
    }
}

/// Applies `rules` to the packets that either host receives.
fn filter(rules: &[&str]) {
    let chain = "add table inet cut; add chain inet cut input { type filter hook input priority 0; }";
    let set = "add set inet cut flows { type inet_service . inet_service; flags dynamic; }";
    firewall(
        &rules.iter().fold(format!("{chain}; {set}"), |all, rule| format!("{all}; add rule inet cut input {rule}")),
    );
}

message!(Ballast(_bytes: Bytes) -> () = |_| {});

/// In the middle of traffic, packets vanish by these `rules`, and neither kernel is told.
fn cut_amid_traffic(world: &World, rules: &[&str]) -> anyhow::Result<()> {
    let region = world.region::<u8>(100_000)?;
    for round in 0.. {
        if round == 20 && world.my_pe() == 1 {
            filter(rules);
        }
        region.put_all(0, &[1; 100_000])?;
        world.barrier()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_cut_link_ends_the_job_after_the_link_timeout() {
    check_cut(|world| cut_amid_traffic(world, &["drop"]));
}

/// Only connections that carry data are cut. So the ring stays whole, as it does when the link joins hosts that are not neighbours.
#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_cut_that_spares_the_ring_ends_the_job_too() {
    let rules = [
        "meta length > 200 add @flows { tcp sport . tcp dport } add @flows { tcp dport . tcp sport }",
        "tcp sport . tcp dport @flows drop",
    ];
    check_cut(|world| cut_amid_traffic(world, &rules));
}

fn check_cut(program: impl Program) {
    let (start, job) = (Instant::now(), observe(builder(), 2, program));
    let took = start.elapsed();
    firewall("delete table inet cut");
    assert!(!job.status.success() && job.stderr.contains("has not answered for 4s"), "{job:?}");
    // The last probe that was answered may be a second older than the cut.
    assert!(took >= LINK_TIME - Duration::from_secs(1), "{took:?}");
}

/// One packet is answered by a reset, as when a firewall has forgotten its connection. A new connection can then be made.
#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_reset_that_loses_a_message_ends_the_job() {
    check_reset(|world| call_across_a_reset(world, 0, FIRST, 1100), "connection");
}

#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_reset_in_the_middle_of_a_message_ends_the_job() {
    check_reset(|world| call_across_a_reset(world, 0, SECOND, 60_000), "connect");
}

/// Only the caller's host hears of it, and the other PE has long since sent all that it had to.
#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_reset_after_a_silence_ends_the_job() {
    check_reset(|world| call_across_a_reset(world, 12, FIRST, 1100), "connect");
}

/// The root may have finished the broadcast by then, since nothing answers its puts.
#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_reset_that_loses_the_end_of_a_long_block_ends_the_job() {
    check_reset(|world| broadcast_across_a_reset(world, "quota over 200000 bytes"), "connect");
}

#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_reset_in_the_middle_of_a_long_block_ends_the_job() {
    check_reset(|world| broadcast_across_a_reset(world, SECOND), "connect");
}

const FIRST: &str = "limit rate 1/day burst 1 packets";
const SECOND: &str = "limit rate over 1/day burst 1 packets";

/// A firewall resets a connection at the long packet `which`.
fn plan_reset(which: &str) {
    filter(&[&format!("meta length > 1000 meta l4proto tcp {which} reject with tcp reset")]);
}

/// After so many `seconds`, the first PE makes a call of `len` bytes.
fn call_across_a_reset(world: &World, seconds: u64, which: &str, len: usize) -> anyhow::Result<()> {
    world.barrier()?;
    if world.my_pe() == 0 {
        std::thread::sleep(Duration::from_secs(seconds));
        plan_reset(which);
        world.call(1, Ballast(vec![0; len].into()))?;
    }
    Ok(world.barrier()?)
}

fn broadcast_across_a_reset(world: &World, which: &str) -> anyhow::Result<()> {
    let mut block = vec![u8::from(world.my_pe() == 0); 250_000];
    // The socket's buffer grows until it holds a whole block.
    (0..20).try_for_each(|_| world.broadcast(0, &mut vec![0u8; 1 << 20]).map(drop))?;
    world.barrier()?;
    if world.my_pe() == 0 {
        plan_reset(which);
    }
    world.broadcast(0, &mut block)?;
    anyhow::ensure!(!block.contains(&0), "the broadcast ended without its data");
    Ok(world.barrier()?)
}

fn check_reset(program: impl Program, cause: &str) {
    let job = observe(builder(), 2, program);
    firewall("delete table inet cut");
    assert!(!job.status.success() && job.stderr.to_lowercase().contains(cause), "{job:?}");
    assert!(["provider reports", "without its data"].iter().all(|wrong| !job.stderr.contains(wrong)), "{job:?}");
}

#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_connection_that_cannot_be_made_ends_the_job() {
    check_no_connection(|world| call_all_behind_a_firewall(world, "drop"));
}

#[test]
#[ignore = "needs two hosts and `nft`"]
fn a_connection_that_is_refused_ends_the_job() {
    check_no_connection(|world| call_all_behind_a_firewall(world, "reject with tcp reset"));
}

/// The first PE calls every other, once new connections between the hosts get this `verdict`.
fn call_all_behind_a_firewall(world: &World, verdict: &str) -> anyhow::Result<()> {
    world.barrier()?;
    if world.my_pe() == 0 {
        filter(&[&format!("iifname link0 tcp flags & (syn | ack) == syn {verdict}")]);
        (1..world.num_pes()).try_for_each(|pe| world.call(pe, Ballast(Vec::new().into())))?;
    }
    Ok(world.barrier()?)
}

/// Of eight PEs, some are no partners of the first in start-up or in a barrier.
fn check_no_connection(program: impl Program) {
    let job = observe(builder(), 8, program);
    firewall("delete table inet cut");
    assert!(
        !job.status.success() && ["connect", "has not answered"].iter().any(|cause| job.stderr.contains(cause)),
        "{job:?}"
    );
}

#[test]
#[ignore = "needs two hosts"]
fn a_stopped_pe_is_waited_for() {
    let job = observe(builder(), 4, |world| {
        let (region, start) = (world.region::<u8>(8 << 20)?, Instant::now());
        world.barrier()?;
        if world.my_pe() == 1 {
            let script = format!("kill -STOP $PPID; sleep {}; kill -CONT $PPID", 2 * LINK_TIME.as_secs());
            assert!(Command::new("sh").args(["-c", &script]).status()?.success());
        } else {
            // This is more than the sockets hold, and for some PEs it is the first contact.
            std::thread::sleep(Duration::from_millis(500));
            world.send(1, Ballast(vec![0; 20_000].into()))?;
            region.at(1).put(0, &vec![7; 8 << 20])?;
        }
        world.quiesce()?;
        assert!(start.elapsed() >= 2 * LINK_TIME && region.at(1).get_value((8 << 20) - 1)? == 7);
        assert_eq!(world.all_reduce(1, Sum)?, 4);
        Ok(())
    });
    assert!(job.status.success(), "{job:?}");
    check_finished(&job.stdout, 4);
}
