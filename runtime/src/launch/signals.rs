//! The signals that the launcher passes on.

use std::io;
use std::sync::mpsc::Sender;

use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::{Event, spawn};

/// Those that end the job.
pub(super) const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// A signal that the launcher has had.
#[derive(Clone, Copy)]
pub(super) struct Caught {
    pub(super) number: i32,
    /// A key has sent it to the terminal's whole group of processes.
    pub(super) is_typed: bool,
}

impl Caught {
    pub(super) fn ends_job(self) -> bool {
        ENDING.contains(&self.number)
    }

    /// Sends it to `pid`, unless that has had it too.
    pub(super) fn pass_to(self, pid: Pid) {
        if !(self.is_typed && getpgid(Some(pid)) == Ok(getpgrp())) {
            Signal::from_named_raw(self.number).inspect(|&signal| _ = kill_process(pid, signal));
        }
    }
}

pub(super) struct Signals(SignalsInfo<WithRawSiginfo>);

impl Signals {
    /// A hang-up or a quit that is ignored, as under `nohup`, stays so for the PEs too.
    pub(super) fn catch() -> io::Result<Self> {
        // SAFETY: all zeroes is a valid `sigaction`, and with a null new value the call only reads.
        let is_heeded = |&signal: &i32| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction != libc::SIG_IGN
        };
        let heeded = [SIGHUP, SIGQUIT].into_iter().filter(is_heeded);
        SignalsInfo::new(heeded.chain([SIGINT, SIGTERM, SIGUSR1, SIGUSR2])).map(Self)
    }

    pub(super) fn report(mut self, events: Sender<Event>) -> io::Result<()> {
        let event = |info: libc::siginfo_t| {
            let is_typed = info.si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT].contains(&info.si_signo);
            Event::Signalled(Caught { number: info.si_signo, is_typed })
        };
        spawn::thread(move || self.0.forever().try_for_each(|info| events.send(event(info)))).map(drop)
    }
}

pub(super) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
