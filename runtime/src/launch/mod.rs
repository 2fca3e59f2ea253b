//! The launcher: starts the PEs of a job on this host, and ends them all if one fails.

mod cli;
mod descriptors;
mod input;
mod lines;
mod output;
mod relay;
mod server;
mod spawn;

use std::io;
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
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use server::Server;
use signal_hook::consts::{SIGINT, SIGTERM};
use spawn::Seat;

use crate::{Error, Result};

/// How the names of this launcher's jobs begin.
pub(crate) const JOB_PREFIX: &str = "lamrun";

/// How long the PEs have to handle an interruption before they are killed.
const GRACE: Duration = Duration::from_secs(1);

enum Event {
    /// A PE has begun to use PMI, so it will wait for the others.
    Joined(usize),
    /// A PE has left the job in good order, and nobody waits for it any more.
    Finished(usize),
    Exited(usize),
    /// The job must end with this status and message.
    Failed(u8, String),
    Signalled(i32),
    /// All of the standard error, or of the standard output, has been passed on.
    Relayed {
        is_errors: bool,
    },
}

struct Member {
    pid: Pid,
    /// How many jobs it has joined, and how many of them it has left in good order.
    joined: u32,
    finished: u32,
    /// Once it has been reaped.
    exit: Option<ExitStatus>,
}

impl Member {
    fn reap(&mut self) -> ExitStatus {
        let status = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
        *self.exit.insert(ExitStatus::from_raw(status.ok().flatten().map_or(1 << 8, |(_, status)| status.as_raw())))
    }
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
        let cause = format!("lamellae: the job was ended by {}", signal_name(signal));
        Self { is_signalled: true, ..Self::failed(128 + signal as u8, cause) }
    }
}

/// Runs this program as `pes` PEs, and exits with the job's status. It returns `Ok` only in a fork that is to be PE 0.
pub(crate) fn run_self(pes: usize) -> Result<()> {
    // The link stays good when the file has been replaced, but would give the processes the name "exe".
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let command = || {
        let (mut command, mut arguments) = (Command::new(&program), std::env::args_os());
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command
    };
    launch(pes, command, input::prepare()?)?.map_or(Ok(()), |status| std::process::exit(status.into()))
}

/// Runs `pes` copies of `command`, and returns the job's exit status.
fn run(pes: usize, command: impl Fn() -> Command) -> Result<u8> {
    Ok(launch(pes, command, FirstPe::Restarts)?.expect("no PE is a fork"))
}

/// Returns the job's exit status, or `None` in a PE that is a fork.
fn launch(pes: usize, command: impl Fn() -> Command, first: FirstPe) -> Result<Option<u8>> {
    let server = Arc::new(Server::new(format!("{JOB_PREFIX}{:016x}", lamellae_core::backend::random_u64()?), pes));
    let (mut members, (events, inbox)) = (Vec::new(), channel());
    let mut start = || -> io::Result<_> {
        let (mut output, mut sockets, mut signals) = (Output::new()?, Vec::new(), None);
        for pe in 0..pes {
            let (ours, socket) = UnixStream::pair()?;
            let seat = Seat { pe, pes, socket, pipes: output.add_pipes()? };
            let pid = match (pe, first) {
                // SAFETY: `input::prepare` found no other thread, and the launcher has yet to start any.
                (0, FirstPe::GoesOn) => unsafe { seat.fork() }?,
                _ => Some(seat.spawn(command())?),
            };
            let Some(pid) = pid else { return Ok(None) };
            members.push(Member { pid, joined: 0, finished: 0, exit: None });
            sockets.push(ours);
            if pe == 0 {
                // Not sooner, because a fork would keep the handlers.
                signals = Some(signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?);
            }
        }
        // The threads come last, because each makes every later fork slower.
        if let Some((mut signals, events)) = signals.map(|signals| (signals, events.clone())) {
            spawn::thread(move || signals.forever().try_for_each(|signal| events.send(Event::Signalled(signal))))?;
        }
        for (pe, (member, socket)) in members.iter().zip(sockets).enumerate() {
            spawn::watch(pe, member.pid, socket, &server, &events)?;
        }
        output.start(&events).map(Some)
    };
    let Some(started) = start().transpose() else { return Ok(None) };
    let outcome = started.map(|relays| (relays, supervise(&mut members, &inbox)));
    let mut running: Vec<_> = members.iter_mut().filter(|member| member.exit.is_none()).collect();
    running.iter().for_each(|member| _ = kill_process(member.pid, Signal::KILL));
    running.iter_mut().for_each(|member| _ = member.reap());
    #[cfg(feature = "shmem")]
    if !matches!(outcome, Ok((_, Ending { status: 0, .. }))) {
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
fn supervise(members: &mut [Member], events: &Receiver<Event>) -> Ending {
    let mut status = 0;
    while members.iter().any(|member| member.exit.is_none()) {
        match events.recv().expect("the launcher holds a sender") {
            // ROFI greets the launcher too, within the same job.
            Event::Joined(pe) => members[pe].joined = members[pe].finished + 1,
            Event::Finished(pe) => members[pe].finished = members[pe].joined,
            Event::Failed(status, cause) => return Ending::failed(status, cause),
            Event::Signalled(signal) => {
                interrupt(members, events, signal);
                return Ending::signalled(signal);
            }
            Event::Relayed { .. } => unreachable!("a relay ends only after a failure, or when it is closed"),
            Event::Exited(pe) => {
                let (exit, Member { joined, finished, .. }) = (members[pe].reap(), &members[pe]);
                let has_finished = *joined > 0 && finished >= joined;
                match (exit.signal(), exit.code().unwrap_or(1) as u8) {
                    (Some(signal), _) => {
                        let cause = format!("lamellae: PE {pe} was killed by {}", signal_name(signal));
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
            let fix = "return from `lamellae::run`, or finish the guard of `init`, as often as the others";
            return Ending::failed(
                code.max(1) as u8,
                format!("lamellae: PE {pe} exited with status {code} while the job still needed it; {fix}"),
            );
        }
    }
    Ending { status, cause: None, is_signalled: false }
}

/// Passes `signal` on, and gives the PEs a moment to act on it.
fn interrupt(members: &[Member], events: &Receiver<Event>, signal: i32) {
    let running: Vec<_> = members.iter().filter(|member| member.exit.is_none()).collect();
    for member in &running {
        let _ = kill_process(member.pid, if signal == SIGINT { Signal::INT } else { Signal::TERM });
    }
    let deadline = Instant::now() + GRACE;
    let events = std::iter::from_fn(|| events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    events.filter(|event| matches!(event, Event::Exited(_))).take(running.len()).for_each(drop);
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
