//! The runtime under pressure: many waiters, handlers that make more work, and a host that is busy with other programs.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use lamellae::{Am, Bytes, Max, RwDarc, Sum, World};
use serde::{Deserialize, Serialize};

use crate::costs::status_kib;

/// Runs one of these at `size`, and prints its time and the largest peak memory of a PE.
pub fn run(world: &World, name: &str, size: u64) -> Result<()> {
    world.barrier()?;
    let start = Instant::now();
    match name {
        "waiters" => waiters(world, size, 0, Duration::ZERO)?,
        "held" => waiters(world, size, 4096, Duration::from_secs(3))?,
        "collectives" => collectives(world, size)?,
        "fan-out" => fan_out(world, size)?,
        "recursion" => recursion(world, size)?,
        "busy" => return busy(world, size),
        _ => bail!(crate::usage()),
    }
    let (seconds, kib) = (start.elapsed().as_secs_f64(), world.all_reduce(status_kib("VmHWM")?, Max)?);
    if world.my_pe() == 0 {
        println!("{name} {seconds:.3} s\nmemory {} MiB", kib >> 10);
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Add(RwDarc<u64>, Bytes);

impl Am for Add {
    type Output = ();

    async fn run(self, _: &World) {
        *self.0.write_async().await.expect("the job goes on") += 1 + self.1.len() as u64;
    }
}

/// The last PE sends `count` handlers with `len` bytes each to a lock of PE 0. That holds it for `time` or, if that is
/// zero, until all have been sent.
fn waiters(world: &World, count: u64, len: usize, time: Duration) -> Result<()> {
    let total = world.local_rw_darc(0)?;
    let guard = total.write()?;
    world.barrier()?;
    if world.my_pe() == world.num_pes() - 1 {
        (0..count).try_for_each(|_| world.send(0, Add(total.clone(), vec![1; len].into())))?;
    } else {
        std::thread::sleep(time);
    }
    if time.is_zero() {
        world.barrier()?;
    }
    drop(guard);
    world.quiesce()?;
    let sum = *total.read()?;
    ensure!(world.all_reduce(sum, Sum)? == count * (1 + len as u64), "a handler was lost");
    Ok(())
}

fn collectives(world: &World, count: u64) -> Result<()> {
    let pending: Vec<_> = (0..count).map(|number| world.all_reduce_async(number, Sum)).collect();
    for (number, sum) in (0..).zip(pending) {
        ensure!(sum.wait()? == number * world.num_pes() as u64, "a sum is wrong");
    }
    Ok(())
}

static LEAVES: AtomicU64 = AtomicU64::new(0);

#[derive(Serialize, Deserialize)]
struct Split(u64);

impl Am for Split {
    type Output = ();

    async fn run(self, world: &World) {
        let Some(depth) = self.0.checked_sub(1) else {
            LEAVES.fetch_add(1, Relaxed);
            return;
        };
        for step in [1, 2] {
            world.send((world.my_pe() + step) % world.num_pes(), Split(depth)).expect("the backlog has room");
        }
    }
}

/// Each handler sends two more, `depth` deep.
fn fan_out(world: &World, depth: u64) -> Result<()> {
    world.send(world.my_pe(), Split(depth))?;
    world.quiesce()?;
    ensure!(world.all_reduce(LEAVES.load(Relaxed), Sum)? == (world.num_pes() as u64) << depth, "a handler was lost");
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Fibonacci(u64);

impl Am for Fibonacci {
    type Output = u64;

    async fn run(self, world: &World) -> u64 {
        if self.0 < 2 {
            return self.0;
        }
        let call =
            |less: usize| world.call_async((world.my_pe() + less) % world.num_pes(), Fibonacci(self.0 - less as u64));
        let (first, second) = (call(1), call(2));
        first.await.expect("the job goes on") + second.await.expect("the job goes on")
    }
}

fn recursion(world: &World, n: u64) -> Result<()> {
    let expected = (0..n).fold((0, 1), |(a, b), _| (b, a + b)).0;
    ensure!(world.my_pe() > 0 || world.call(0, Fibonacci(n))? == expected, "the number is wrong");
    Ok(world.barrier()?)
}

/// Keeps a core busy until standard input ends.
pub fn spin() -> Result<()> {
    std::thread::spawn(|| {
        loop {
            std::hint::black_box(());
        }
    });
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

/// `count` dependent loads from PE 1 beside two busy processes for each core, and as many round trips over a blocking socket.
fn busy(world: &World, count: u64) -> Result<()> {
    ensure!(world.num_pes() == 2, "this needs two PEs on one host");
    let (next, listener) = (world.region::<u64>(count as usize)?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    next.local().put(0, &Vec::from_iter(1..=count))?;
    let (port, is_first) = (world.broadcast(1, listener.local_addr()?.port())?, world.my_pe() == 0);
    let mut socket = if is_first { TcpStream::connect((Ipv4Addr::LOCALHOST, port))? } else { listener.accept()?.0 };
    socket.set_nodelay(true)?;
    let spinner = |_| Command::new(std::env::current_exe()?).arg("spin").stdin(Stdio::piped()).spawn();
    let mut spinners =
        (0..std::thread::available_parallelism()?.get()).map(spinner).collect::<Result<Vec<Child>, _>>()?;
    let time = |name: &str, work: &mut dyn FnMut() -> Result<u64>| {
        world.barrier()?;
        let start = Instant::now();
        ensure!(work()? == count, "the chain ended in the wrong place");
        world.barrier()?;
        Ok(is_first.then(|| println!("{name} {:.3} s", start.elapsed().as_secs_f64())))
    };
    time("sockets", &mut || {
        (0..count).try_fold(0u64, |at, _| {
            let mut word = at.to_le_bytes();
            if is_first {
                socket.write_all(&word).and_then(|()| socket.read_exact(&mut word))?;
            } else {
                socket.read_exact(&mut word)?;
                word = (u64::from_le_bytes(word) + 1).to_le_bytes();
                socket.write_all(&word)?;
            }
            Ok(u64::from_le_bytes(word))
        })
    })?;
    time("loads", &mut || match is_first {
        true => Ok((0..count).try_fold(0, |at, _| next.at(1).load(at as usize))?),
        false => Ok(count),
    })?;
    // Waiting closes each one's input.
    spinners.iter_mut().try_for_each(|spinner| Ok(spinner.wait().map(drop)?))
}
