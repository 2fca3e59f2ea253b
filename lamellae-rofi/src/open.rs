//! Starting a job. Whatever would make ROFI crash, hang or split the job is ruled out on every PE before it starts.

use std::ffi::CString;
use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Bootstrap, Caps, Error, Hosts, Interface, Lifeline, MessageBarrier, Pe, Result,
};
use lamellae_rofi_sys::libfabric::keeping_signal_handlers;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use crate::arena::{Arena, Segments};
use crate::calls::Calls;
use crate::engine::{Engine, Shared};
use crate::rings::{self, Rings};
use crate::sockets::{self, Sockets};
use crate::wire::{PROBE_WORD, Wire};
use crate::{Provider, Rofi, choose, failure};

/// How to open the transport.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// libfabric's provider: `tcp` or `net`. By default, the first that libfabric offers.
    pub provider: Option<String>,
    /// The network interface. By default, loopback if the job is on one host, and else one that the hosts share.
    pub domain: Option<String>,
    /// The bytes that all of a PE's segments may add up to. It is address space: a page takes memory once it is touched.
    /// By default, half of the host's memory or a quarter of `ulimit -v`. Every PE gets the least that any asks for.
    pub arena: Option<usize>,
    /// A peer whose host does not answer for this long, at least 4 seconds, has failed. Start-up may take as long, at least 10.
    /// 60 seconds if unset.
    pub link_timeout: Option<Duration>,
}

impl Options {
    fn link_timeout(&self) -> Duration {
        self.link_timeout.unwrap_or(Lifeline::DEFAULT_TIMEOUT)
    }
}

/// More descriptors than ROFI opens apart from its connections.
const SPARE_FILES: usize = 64;

/// Whether this process has called `rofi_init`, which cannot be undone.
static STARTED: AtomicBool = AtomicBool::new(false);

impl Rofi {
    /// Opens the transport. Collective.
    ///
    /// With several PEs, ROFI talks to the launcher over `PMI_FD` during the call. So `bootstrap` must describe the
    /// launcher's job, nothing else may use that socket meanwhile, and the call succeeds only once in a process.
    ///
    /// If start-up times out, the process must exit: ROFI is still running on a thread, and may be using that socket.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, pes, hosts) = (bootstrap.rank(), bootstrap.size(), Hosts::discover(bootstrap)?);
        let interface = Interface::choose(bootstrap, &hosts, options.domain.as_deref().as_slice())?;
        let detector = Lifeline::open(bootstrap, &hosts, interface.address, options.link_timeout())?;
        let (calls, arena, sockets, provider) = if pes == 1 {
            choose::check(options)?;
            (None, Arena::new(arena_len(options, pes))?, Sockets::new(pes)?, None)
        } else {
            let domain = options.domain.as_ref().unwrap_or(&interface.name);
            let (calls, arena, sockets, provider) = join(bootstrap, options, &hosts, domain)?;
            (Some(calls), arena, sockets, Some(provider))
        };
        let mut caps = Caps::new(rings::MAX_MESSAGE);
        (caps.once_per_process, caps.own_startup) = (calls.is_some(), calls.is_some());
        for (ty, op) in Atomic::kinds() {
            if calls.as_ref().is_none_or(|calls| calls.has_atomic(ty, op)) {
                caps.allow_atomic(ty, op);
            }
        }
        let (arena, sockets) = (Arc::new(arena), Arc::new(sockets));
        let wire = Wire::new(me, pes, calls, arena.clone(), sockets.clone());
        let engine = Engine::new(wire, Rings::new(me, pes, arena.clone()), detector);
        let shared = Arc::new(Shared::new(me, pes, engine, sockets)?);
        let segments = Mutex::new(Segments::new(rings::reserved(pes)..arena.len));
        Ok(Self { shared, arena, segments, hosts, caps, provider, barrier: MessageBarrier::default() })
    }
}

fn arena_len(options: &Options, pes: usize) -> usize {
    let host = rustix::system::sysinfo();
    let usual =
        (host.totalram * u64::from(host.mem_unit) / 2).min(getrlimit(Resource::As).current.unwrap_or(u64::MAX) / 4);
    options.arena.unwrap_or(usual as usize).min(1 << 60).next_multiple_of(64 << 10) + rings::reserved(pes)
}

/// Without PMI-1, ROFI would silently make each process a job of its own.
fn check_launcher(me: Pe, pes: usize) -> Result<()> {
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    let file = number("PMI_FD").and_then(|fd| std::fs::metadata(format!("/proc/self/fd/{fd}")).ok());
    if !file.is_some_and(|file| file.file_type().is_socket()) {
        Err(failure(
            "ROFI needs a launcher that offers PMI-1 on PMI_FD, and PMIx will not do; start the job with `lamellae-run` \
             or `mpiexec.hydra`, or use another backend",
        ))
    } else if (number("PMI_RANK"), number("PMI_SIZE")) != (Some(me), Some(pes)) {
        Err(failure(format!("ROFI joins the launcher's whole job, in which this is not PE {me} of {pes}")))
    } else if STARTED.load(Ordering::Relaxed) {
        Err(failure("a process can start ROFI only once"))
    } else {
        Ok(())
    }
}

fn join(
    bootstrap: &dyn Bootstrap,
    options: &Options,
    hosts: &Hosts,
    domain: &str,
) -> Result<(Calls, Arena, Sockets, Provider)> {
    let (me, pes) = (bootstrap.rank(), bootstrap.size());
    let prepare = || {
        check_launcher(me, pes).and_then(|()| choose::check(options))?;
        if domain == "lo" && hosts.num_hosts() > 1 {
            return Err(failure("the domain `lo` cannot reach other hosts; name another, or none"));
        }
        // If ROFI could not map the arena on one PE, the others would wait for it.
        let len = Arena::new(arena_len(options, pes))?.len;
        // ROFI ignores a failure to open its endpoint, and then crashes.
        let spare =
            (0..SPARE_FILES + 3 * pes).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect::<Result<Vec<_>, _>>();
        drop(spare.map_err(|errno| Error::os("opening as many files as ROFI needs", errno))?);
        let choice = choose::pick(&choose::offers()?, options.provider.as_deref(), domain)?;
        Ok((len, choice, sockets::connections()?, Sockets::new(pes)?))
    };
    let prepared: Result<_> = prepare();
    let offer =
        prepared.as_ref().map(|(len, (provider, _), ..)| [&len.to_le_bytes(), provider.terms().as_bytes()].concat());
    let offers = all_gather_outcome(bootstrap, offer.map_err(Error::clone), &mut || ())?;
    let (mut len, (provider, names), before, mut sockets) = prepared?;
    for (pe, offer) in offers.iter().enumerate() {
        let (theirs, terms) =
            offer.split_first_chunk().ok_or_else(|| Error::Corrupt("a peer's offer is short".into()))?;
        provider.check_peer(pe, terms)?;
        len = len.min(usize::from_le_bytes(*theirs));
    }

    let started = start_in_time(names, len, (me, pes), options.link_timeout().max(Duration::from_secs(10)));
    let started = started.and_then(|(calls, arena)| {
        let mut mine = sockets::connections()?;
        mine.retain(|ends, _| !before.contains_key(ends));
        Ok((calls, arena, mine))
    });
    let labels = started.as_ref().map(|(.., mine)| Vec::from_iter(mine.keys().map(String::as_str)).join("\n").into());
    // SAFETY: the arena is alive, and the puts of start-up are from it.
    let mut serve = || started.iter().for_each(|(calls, ..)| unsafe { calls.flush() });
    let all = all_gather_outcome(bootstrap, labels.map_err(Error::clone), &mut serve)?;
    let (calls, arena, mine) = started?;
    let watched = (0..pes).filter(|&pe| pe != me).try_for_each(|pe| {
        // SAFETY: the provider closes a connection only inside ROFI's calls.
        unsafe { sockets.watch(pe, &mine, &String::from_utf8_lossy(&all[pe])) }
    });
    all_gather_outcome(bootstrap, watched.map(|()| Vec::new()), &mut || ())?;
    Ok((calls, arena, sockets, provider))
}

/// ROFI's start-up spins for ever if a peer cannot be reached, so it runs on a thread that can be left behind.
fn start_in_time(
    names: [Option<String>; 2],
    len: usize,
    place: (Pe, usize),
    timeout: Duration,
) -> Result<(Calls, Arena)> {
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(failure("a process can start ROFI only once"));
    }
    let (sender, outcome) = mpsc::channel();
    keeping_signal_handlers(|| {
        let thread = std::thread::Builder::new().name("lamellae-rofi".into());
        let thread = thread.spawn(move || drop(sender.send(start(names, len, place))));
        let thread = thread.map_err(|error| Error::os("starting a thread", error))?;
        let started = outcome.recv_timeout(timeout).map_err(|_| {
            failure(format!(
                "ROFI has not connected the PEs within {timeout:?}; if they are all running, name a domain on which they \
                 reach each other, or raise the timeout"
            ))
        })?;
        let _ = thread.join();
        started
    })
}

/// Starts ROFI and connects every pair of PEs, because the first operation on a peer blocks until that peer polls.
fn start(names: [Option<String>; 2], len: usize, (me, pes): (Pe, usize)) -> Result<(Calls, Arena)> {
    let names = names.map(|name| name.and_then(|name| CString::new(name).ok()));
    // SAFETY: `STARTED` makes this the only call, the launcher and the provider have been checked, and the thread that
    // owns the bootstrap is waiting for this one.
    let (calls, arena) = unsafe { Calls::start(names.each_ref().map(Option::as_deref), len) }?;
    if calls.place() != (me, pes) || !calls.has_atomic(AtomicType::U64, AtomicOp::Load) {
        return Err(failure(format!("ROFI did not start as PE {me} of {pes} with atomics; rebuild it for PMI-1")));
    }
    let probe_word = arena.at(PROBE_WORD);
    // SAFETY: the probe word is in the arena, and every write to it is of the same byte.
    unsafe {
        probe_word.write(1);
        (1..pes).try_for_each(|step| calls.put((me + step) % pes, probe_word, probe_word, 1))?;
        calls.barrier();
    }
    Ok((calls, arena))
}
