//! The launcher: starts the PEs of a job on this host, and ends them all if one fails.

mod binding;
mod cli;
mod descriptors;
mod input;
mod lines;
mod output;
mod processes;
mod relay;
mod server;
mod signals;
mod spawn;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

pub use cli::launcher_main;
pub(crate) use descriptors::raise_descriptor_limit;
use input::FirstPe;
use output::Output;
use processes::Descendants;
pub(crate) use processes::parent_of;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use server::Server;
use signals::{Caught, Signals};
use spawn::Seat;

pub(crate) use self::binding::allowed_cpus;
use crate::settings::LaunchSettings;
use crate::{Error, Result};

/// How the names of this launcher's jobs begin.
pub(crate) const JOB_PREFIX: &str = "lamrun";

enum Event {
    /// A PE has begun to use PMI, so it will wait for the others. It is this process, if that is known.
    Joined(usize, Option<Pid>),
    /// A PE has left the job in good order, and nobody waits for it any more.
    Finished(usize),
    Exited(Pid, ExitStatus),
    /// The job must end with this status and message.
    Failed(u8, String),
    /// A PE has asked for the job to end here, as a success.
    Stopped,
    Signalled(Caught),
    /// All of the standard error, or of the standard output, has been passed on.
    Relayed {
        is_errors: bool,
    },
}

struct Member {
    pid: Pid,
    /// The process that has joined the job, which may be below a wrapper.
    joiner: Option<Pid>,
    /// How many jobs it has joined, and how many of them it has left in good order.
    joined: u32,
    finished: u32,
    /// Once it has been reaped.
    exit: Option<ExitStatus>,
}

/// How a job ended.
struct Ending {
    status: u8,
    /// The message, if it was cut short.
    cause: Option<String>,
    is_signalled: bool,
}

impl Ending {
    fn failed(status: u8, cause: String) -> Self {
        Self { status, cause: Some(cause), is_signalled: false }
    }

    fn signalled(signal: i32) -> Self {
        let cause = format!("lamellae: the job was ended by {}", signals::name(signal));
        Self { is_signalled: true, ..Self::failed(128 + signal as u8, cause) }
    }
}

/// Runs this program as `pes` PEs, and exits with the job's status. It returns `Ok` only in a fork that is to be PE 0.
pub(crate) fn run_self(pes: usize, settings: LaunchSettings) -> Result<()> {
    // The link stays good when the file has been replaced, but would give the processes the name "exe".
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let words = command_line();
    let command = || {
        let (mut command, mut arguments) = (Command::new(&program), words.iter().cloned());
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command
    };
    launch(pes, settings, command, input::prepare()?)?.map_or(Ok(()), |status| std::process::exit(status.into()))
}

/// The words that started this process. Under `ld.so ./program`, the executable is the loader, which hides its own words.
fn command_line() -> Vec<OsString> {
    let (own, whole) = (Vec::from_iter(std::env::args_os()), std::fs::read("/proc/self/cmdline").unwrap_or_default());
    let words = whole.strip_suffix(&[0]).unwrap_or_default().split(|&byte| byte == 0);
    let all = Vec::from_iter(words.map(|word| OsStr::from_bytes(word).to_owned()));
    if all.len() > own.len() && all.ends_with(own.get(1..).unwrap_or_default()) { all } else { own }
}

/// Runs `pes` copies of `command`, and returns the job's exit status.
fn run(pes: usize, settings: LaunchSettings, command: impl Fn() -> Command) -> Result<u8> {
    Ok(launch(pes, settings, command, FirstPe::Restarts)?.expect("no PE is a fork"))
}

/// Returns the job's exit status, or `None` in a PE that is a fork.
fn launch(pes: usize, settings: LaunchSettings, command: impl Fn() -> Command, first: FirstPe) -> Result<Option<u8>> {
    let server = Arc::new(Server::new(format!("{JOB_PREFIX}{:016x}", lamellae_core::backend::random_u64()?), pes));
    let (mut members, (events, inbox), descendants) = (Vec::new(), channel(), Descendants::adopt());
    let shares = binding::shares(pes, settings);
    let mut start = || -> io::Result<_> {
        let (mut output, mut sockets, mut signals) = (Output::new()?, Vec::new(), None);
        for pe in 0..pes {
            let (ours, socket) = UnixStream::pair()?;
            rustix::net::sockopt::set_socket_passcred(&ours, true)?;
            let seat = Seat { pe, pes, socket, pipes: output.add_pipes()?, cores: shares.get(pe).copied() };
            let pid = match (pe, first) {
                // SAFETY: `input::prepare` found no other thread, and the launcher has yet to start any.
                (0, FirstPe::GoesOn) => unsafe { seat.fork() }?,
                _ => Some(seat.spawn(command())?),
            };
            let Some(pid) = pid else { return Ok(None) };
            members.push(Member { pid, joiner: None, joined: 0, finished: 0, exit: None });
            sockets.push(ours);
            if pe == 0 {
                // Not sooner, because a fork would keep the handlers.
                signals = Some(Signals::catch()?);
            }
        }
        // The threads come last, because each makes every later fork slower.
        signals.map(|signals| signals.report(events.clone())).transpose()?;
        processes::reap(events.clone())?;
        for (pe, socket) in sockets.into_iter().enumerate() {
            let (server, events) = (server.clone(), events.clone());
            spawn::thread(move || server.serve(pe, &socket, &events))?;
        }
        output.start(&events).map(Some)
    };
    let Some(started) = start().transpose() else { return Ok(None) };
    let outcome = started.map(|relays| (relays, supervise(&mut members, &descendants, settings.grace, &inbox)));
    if !matches!(outcome, Ok((_, Ending { status: 0, .. }))) || members.iter().any(|member| member.exit.is_none()) {
        members.iter().filter(|it| it.exit.is_none()).for_each(|member| _ = kill_process(member.pid, Signal::KILL));
        descendants.kill();
        #[cfg(feature = "shmem")]
        lamellae_shmem::remove_job_files(&server.name);
    }
    let (relays, ending) = outcome.map_err(|error| {
        let program = command().get_program().to_string_lossy().into_owned();
        Error::Startup(lamellae_core::Error::os("starting", error).to_string().replacen(
            "starting",
            &format!("running {program}"),
            1,
        ))
    })?;
    Ok(Some(relays.finish(ending, &inbox)))
}

/// Follows the job until every PE has exited or it has to end.
fn supervise(members: &mut [Member], descendants: &Descendants, grace: Duration, events: &Receiver<Event>) -> Ending {
    let mut status = 0;
    while members.iter().any(|member| member.exit.is_none()) {
        match events.recv().expect("the launcher holds a sender") {
            // ROFI greets the launcher too, within the same job.
            Event::Joined(pe, joiner) => (members[pe].joined, members[pe].joiner) = (members[pe].finished + 1, joiner),
            Event::Finished(pe) => members[pe].finished = members[pe].joined,
            Event::Failed(status, cause) => return Ending::failed(status, cause),
            Event::Stopped => break,
            Event::Signalled(signal) if signal.ends_job() => {
                return wind_down(members, descendants, events, signal, grace);
            }
            Event::Signalled(signal) => pass_on(members, descendants, signal),
            Event::Relayed { .. } => unreachable!("a relay ends only after a failure, or when it is closed"),
            Event::Exited(pid, exit) => {
                let Some(pe) = note_exit(members, pid, exit) else { continue };
                let Member { joined, finished, .. } = &members[pe];
                let has_finished = *joined > 0 && finished >= joined;
                match (exit.signal(), exit.code().unwrap_or(1) as u8) {
                    (Some(signal), _) => {
                        if let Some(own) =
                            signals::ENDING.contains(&signal).then(|| own_signal(members, events)).flatten()
                        {
                            return wind_down(members, descendants, events, own, grace);
                        }
                        let cause = format!("lamellae: PE {pe} was killed by {}", signals::name(signal));
                        return Ending::failed(128 + signal as u8, cause);
                    }
                    (None, code) if has_finished && status == 0 => status = code,
                    (None, code @ 1..) if !has_finished => {
                        return Ending::failed(code, format!("lamellae: PE {pe} exited with status {code}"));
                    }
                    _ => {}
                }
            }
        }
        // A program that never joins may exit when it likes; but once one PE has joined, it waits for all.
        let jobs = members.iter().map(|member| member.joined).max().unwrap_or(0);
        let early =
            |(pe, member): (usize, &Member)| Some((pe, member.exit.filter(|_| member.finished < jobs)?.code()?));
        if let Some((pe, code)) = members.iter().enumerate().find_map(early) {
            let fix = "return from `lamellae::run`, finish the guard of `init`, or call `shmem_finalize`, as often as the others";
            return Ending::failed(
                code.max(1) as u8,
                format!("lamellae: PE {pe} exited with status {code} while the job still needed it; {fix}"),
            );
        }
    }
    Ending { status, cause: None, is_signalled: false }
}

/// Sends `signal` to each PE. That is the process that joined the job, and not a wrapper above it, which the signal might end.
fn pass_on(members: &[Member], descendants: &Descendants, signal: Caught) {
    let alive = descendants.all();
    let target = |member: &Member| {
        member.joiner.filter(|pid| alive.contains(pid)).or(member.exit.is_none().then_some(member.pid))
    };
    members.iter().filter_map(target).for_each(|pid| signal.pass_to(pid));
}

/// For a PE that has died of a signal that ends jobs: the launcher's own, if the whole group has had it.
fn own_signal(members: &mut [Member], events: &Receiver<Event>) -> Option<Caught> {
    loop {
        match events.recv_timeout(Duration::from_millis(100)).ok()? {
            Event::Signalled(signal) if signal.ends_job() => return Some(signal),
            Event::Exited(pid, exit) => drop(note_exit(members, pid, exit)),
            _ => {}
        }
    }
}

/// Passes on a `signal` that ends the job, and gives the PEs `grace` to act on it. A second Ctrl-C cuts that short.
fn wind_down(
    members: &mut [Member],
    descendants: &Descendants,
    events: &Receiver<Event>,
    signal: Caught,
    grace: Duration,
) -> Ending {
    pass_on(members, descendants, signal);
    // A PE may outlive its wrapper, and need not be the launcher's child.
    let is_running =
        |member: &Member| member.exit.is_none() || member.joiner.is_some_and(|pid| test_kill_process(pid).is_ok());
    let deadline = Instant::now() + grace;
    while members.iter().any(is_running) && Instant::now() < deadline {
        match events.recv_timeout(Duration::from_millis(10)) {
            Ok(Event::Exited(pid, exit)) => drop(note_exit(members, pid, exit)),
            Ok(Event::Signalled(signal)) if !signal.ends_job() => pass_on(members, descendants, signal),
            Ok(Event::Signalled(Caught { is_typed: true, .. })) => break,
            _ => {}
        }
    }
    Ending::signalled(signal.number)
}

/// Returns the PE, unless the process is an orphan that the launcher has adopted.
fn note_exit(members: &mut [Member], pid: Pid, exit: ExitStatus) -> Option<usize> {
    let pe = members.iter().position(|member| member.pid == pid && member.exit.is_none())?;
    members[pe].exit = Some(exit);
    Some(pe)
}
