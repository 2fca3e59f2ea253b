//! The job's standard output and standard error, from its start to the launcher's last words.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use rustix::stdio::{stderr, stdout};

use super::relay::{Closer, Relay};
use super::{Ending, Event, spawn};

/// A job that has failed waits this long, twice, for a reader of its standard output that takes nothing.
const PATIENCE: Duration = Duration::from_millis(300);

/// A relay for each stream, so that a stalled reader of one does not hold up the other. If they are one file, there is only
/// that of standard error, which keeps the order between them.
pub(super) struct Output {
    out: Option<Relay>,
    err: Relay,
}

impl Output {
    pub(super) fn new() -> io::Result<Self> {
        let [out, err] = [stdout(), stderr()].map(|file| rustix::fs::fstat(file).map(|it| (it.st_dev, it.st_ino)));
        Ok(Self { out: (out? != err?).then(|| Relay::new(stdout())).transpose()?, err: Relay::new(stderr())? })
    }

    /// The standard output and standard error of another PE.
    pub(super) fn add_pipes(&mut self) -> io::Result<[OwnedFd; 2]> {
        Ok([self.out.as_mut().unwrap_or(&mut self.err).add_pipe()?, self.err.add_pipe()?])
    }

    /// Starts passing output on. If any cannot be written, the job fails.
    pub(super) fn start(self, events: &Sender<Event>) -> io::Result<Relays> {
        let start = |relay: Relay, is_errors: bool| {
            let (closer, events) = (relay.closer(), events.clone());
            let name = if is_errors { "error" } else { "output" };
            let report = move |error| Event::Failed(1, format!("lamellae: cannot write to standard {name}: {error}"));
            let thread = spawn::thread(move || {
                relay.run(|error| drop(events.send(report(error))));
                events.send(Event::Relayed { is_errors })
            });
            thread.map(|_| Some(closer))
        };
        Ok(Relays { out: self.out.map_or(Ok(None), |out| start(out, false))?, err: start(self.err, true)? })
    }
}

/// The relays that are running.
pub(super) struct Relays {
    out: Option<Arc<Closer>>,
    err: Option<Arc<Closer>>,
}

impl Relays {
    /// Once every PE has exited: passes on the rest of their output, and then the cause of a failure. Returns the status.
    pub(super) fn finish(mut self, mut ending: Ending, events: &Receiver<Event>) -> u8 {
        self.out.iter().for_each(|out| out.close(String::new()));
        // A job has not succeeded until its output is written.
        while self.out.is_some() && ending.cause.is_none() {
            self.hear(events.recv().expect("the launcher holds a sender"), &mut ending);
        }
        self.err.iter().for_each(|err| err.close(ending.cause.as_ref().map_or(String::new(), |it| format!("{it}\n"))));
        let mut stalls = 0;
        while stalls < 2 && (self.out.is_some() || self.err.is_some()) {
            let Ok(event) = events.recv_timeout(PATIENCE) else {
                if ending.cause.is_some() {
                    let running = || self.out.iter().chain(&self.err);
                    running().for_each(|relay| relay.make_room());
                    // Only a signal makes the launcher give up on its own message.
                    let may_leave = self.err.is_none() || ending.is_signalled;
                    stalls = if may_leave && running().all(|relay| relay.is_stalled()) { stalls + 1 } else { 0 };
                }
                continue;
            };
            self.hear(event, &mut ending);
        }
        ending.status
    }

    fn hear(&mut self, event: Event, ending: &mut Ending) {
        match event {
            Event::Relayed { is_errors: true } => self.err = None,
            Event::Relayed { is_errors: false } => self.out = None,
            Event::Failed(status, cause) if ending.cause.is_none() => *ending = Ending::failed(status, cause),
            Event::Signalled(signal) if signal.ends_job() => *ending = Ending::signalled(signal.number),
            _ => {}
        }
    }
}
