//! The launcher: starts the PEs of a job on this host, and ends them all if one fails.

mod cli;
mod descriptors;
mod output;
mod server;
mod spawn;

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

pub use cli::launcher_main;
pub(crate) use descriptors::raise_descriptor_limit;
use output::{Output, Stream};
use rustix::process::{Pid, Signal, kill_process};
use server::Server;
use signal_hook::consts::{SIGINT, SIGTERM};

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
}

struct Member {
    child: Child,
    joined: bool,
    finished: bool,
    exit: Option<ExitStatus>,
}

/// Runs this program again as `pes` PEs, and returns the job's exit status.
pub(crate) fn run_self(pes: usize) -> Result<u8> {
    // The link stays good when the file has been replaced, but would give the processes the name "exe".
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    run(pes, || {
        let (mut command, mut arguments) = (Command::new(&program), std::env::args_os());
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command
    })
}

/// Runs `pes` copies of `command`, and returns the job's exit status.
fn run(pes: usize, command: impl Fn() -> Command) -> Result<u8> {
    let server = Arc::new(Server::new(format!("{JOB_PREFIX}{:016x}", lamellae_core::random_u64()?), pes));
    let (output, (events, inbox)) = (Arc::<Output>::default(), channel());
    let (mut members, mut pumps, forward) = (Vec::new(), Vec::new(), events.clone());
    let mut start = || {
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        let forward = forward.clone();
        spawn::thread(move || signals.forever().try_for_each(|signal| forward.send(Event::Signalled(signal))))?;
        for pe in 0..pes {
            let mut command = command();
            command.env_remove("LAMELLAE_PES");
            let (child, socket) = spawn::start(command, pe, pes)?;
            let member = members.push_mut(Member { child, joined: false, finished: false, exit: None });
            pumps.extend(spawn::watch((&mut member.child, socket), pe, &server, &output, &events)?);
        }
        Ok(())
    };
    let outcome = start().map(|()| supervise(&mut members, &inbox));
    for member in members.iter_mut().filter(|member| member.exit.is_none()) {
        let _ = member.child.kill();
    }
    members.iter_mut().for_each(|member| drop(member.child.wait()));
    #[cfg(feature = "shmem")]
    if !matches!(outcome, Ok((0, _))) {
        lamellae_shmem::remove_job_files(&server.name);
    }
    output.closing.store(true, SeqCst);
    pumps.into_iter().for_each(|pump| drop(pump.join()));
    let (status, message) = outcome.map_err(|error: std::io::Error| {
        let program = command().get_program().to_string_lossy().into_owned();
        Error::Startup(lamellae_core::Error::os("starting", error).to_string().replacen(
            "starting",
            &format!("running {program}"),
            1,
        ))
    })?;
    if let Some(message) = message {
        let _ = output.write(Stream::Err, usize::MAX, format!("{message}\n").as_bytes());
    }
    Ok(status)
}

/// Follows the job until every PE has exited or it has to end. Returns its status, and why if it failed.
fn supervise(members: &mut [Member], events: &Receiver<Event>) -> (u8, Option<String>) {
    let mut status = 0;
    while members.iter().any(|member| member.exit.is_none()) {
        match events.recv().expect("the launcher holds a sender") {
            Event::Joined(pe) => members[pe].joined = true,
            Event::Finished(pe) => members[pe].finished = true,
            Event::Failed(status, message) => return (status, Some(message)),
            Event::Signalled(signal) => {
                interrupt(members, events, signal);
                return (128 + signal as u8, Some(format!("lamellae: the job was ended by {}", signal_name(signal))));
            }
            Event::Exited(pe) => {
                let exit = members[pe].child.wait().unwrap_or(ExitStatus::from_raw(1 << 8));
                members[pe].exit = Some(exit);
                match (exit.signal(), exit.code().unwrap_or(1) as u8) {
                    (Some(signal), _) => {
                        return (
                            128 + signal as u8,
                            Some(format!("lamellae: PE {pe} was killed by {}", signal_name(signal))),
                        );
                    }
                    (None, code) if members[pe].finished && status == 0 => status = code,
                    (None, code @ 1..) if !members[pe].finished => {
                        return (code, Some(format!("lamellae: PE {pe} exited with status {code}")));
                    }
                    _ => {}
                }
            }
        }
        // A program that never joins may exit when it likes; but once one PE has joined, it waits for all.
        if members.iter().any(|member| member.joined)
            && let Some(pe) = members.iter().position(|member| member.exit.is_some() && !member.finished)
        {
            return (
                1,
                Some(format!(
                    "lamellae: PE {pe} exited with status 0 while the job still needed it; return from `lamellae::run` instead"
                )),
            );
        }
    }
    (status, None)
}

/// Passes `signal` on, and gives the PEs a moment to act on it.
fn interrupt(members: &[Member], events: &Receiver<Event>, signal: i32) {
    let running: Vec<_> = members.iter().filter(|member| member.exit.is_none()).collect();
    for member in &running {
        let _ = kill_process(Pid::from_child(&member.child), if signal == SIGINT { Signal::INT } else { Signal::TERM });
    }
    let deadline = Instant::now() + GRACE;
    let events = std::iter::from_fn(|| events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    events.filter(|event| matches!(event, Event::Exited(_))).take(running.len()).for_each(drop);
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
