//! Passing the PEs' output on to one file, in the order in which it was written.
//!
//! Each PE writes to a pipe of its own, which tells its lines from the others'. The pipe keeps writes apart and holds one
//! at a time, and `epoll` lists pipes in the order in which they became ready. So a write that followed another, on any
//! PE, is also read after it.

use std::io::{self, IsTerminal};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use super::lines::{HOLD, Lines};

/// Stands for the launcher among the writers.
const LAUNCHER: usize = usize::MAX;

/// How much is gathered for one write while more keeps coming.
const BATCH: usize = 64 << 10;

pub(super) struct Relay {
    file: BorrowedFd<'static>,
    epoll: OwnedFd,
    /// By writer. One that has ended is `None`.
    pipes: Vec<Option<OwnedFd>>,
    lines: Lines,
    closer: Arc<Closer>,
    /// The relay's clock runs from here, and stands while the file takes its time.
    epoch: Instant,
    has_failed: bool,
}

/// The launcher's hold on a relay that is running.
pub(super) struct Closer {
    file: BorrowedFd<'static>,
    event: OwnedFd,
    last_words: Mutex<String>,
}

impl Closer {
    /// Has the relay pass on what has been written so far and then `last_words`, and end.
    pub(super) fn close(&self, last_words: String) {
        *self.last_words.lock() = last_words;
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// If the file is a pipe, makes room in it for the rest, which its reader can then take after the launcher has gone.
    pub(super) fn make_room(&self) {
        let _ = fcntl_setpipe_size(self.file, 1 << 20);
    }

    pub(super) fn is_stalled(&self) -> bool {
        readiness(self.file, Some(&Timespec::default())).is_ok_and(|flags| flags.is_empty())
    }
}

fn readiness(file: BorrowedFd<'_>, timeout: Option<&Timespec>) -> rustix::io::Result<PollFlags> {
    let mut files = [PollFd::new(&file, PollFlags::OUT)];
    retry_on_intr(|| poll(&mut files, timeout)).map(|_| files[0].revents())
}

impl Relay {
    pub(super) fn new(file: BorrowedFd<'static>) -> io::Result<Self> {
        let (epoll, event) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&epoll, &event, EventData::new_u64(LAUNCHER as u64), EventFlags::IN)?;
        let (closer, mut lines) = (Arc::new(Closer { file, event, last_words: Mutex::default() }), Lines::default());
        lines.is_terminal = file.is_terminal();
        Ok(Self { file, epoll, pipes: Vec::new(), lines, closer, epoch: Instant::now(), has_failed: false })
    }

    pub(super) fn closer(&self) -> Arc<Closer> {
        self.closer.clone()
    }

    /// Adds a writer, and returns its end of its pipe.
    pub(super) fn add_pipe(&mut self) -> io::Result<OwnedFd> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::DIRECT)?;
        fcntl_setpipe_size(&ours, 1)?;
        // If the file's reader has gone, the writer finds out as it would alone.
        if !readiness(self.file, Some(&Timespec::default()))?.contains(PollFlags::ERR) {
            let writer = EventData::new_u64(self.pipes.len() as u64);
            epoll::add(&self.epoll, &ours, writer, EventFlags::IN | EventFlags::ET)?;
            self.pipes.push(Some(ours));
        }
        Ok(theirs)
    }

    /// Runs until it is closed. It tells `report` if output is lost, and from then on drops the rest.
    pub(super) fn run(mut self, report: impl Fn(io::Error)) {
        self.relay(&report).unwrap_or_else(&report);
        (0..self.pipes.len()).for_each(|writer| self.lines.end(writer));
        self.lines.add(LAUNCHER, self.closer.last_words.lock().as_bytes(), Duration::ZERO);
        self.flush(&report);
    }

    fn relay(&mut self, report: &impl Fn(io::Error)) -> io::Result<()> {
        let (mut events, mut bytes, mut is_holding) = (Vec::with_capacity(64), Vec::new(), false);
        loop {
            let longest =
                if self.lines.merged.is_empty() { is_holding.then_some(HOLD / 2) } else { Some(Duration::ZERO) };
            let timeout = longest.and_then(|longest| Timespec::try_from(longest).ok());
            events.clear();
            retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()))?;
            for event in &events {
                match event.data.u64() as usize {
                    LAUNCHER => return Ok(()),
                    writer => self.read(writer, { event.flags }.contains(EventFlags::HUP), &mut bytes)?,
                }
            }
            is_holding = self.lines.show_watched(self.epoch.elapsed());
            if events.is_empty() || self.lines.merged.len() >= BATCH {
                self.flush(report);
            }
        }
    }

    /// Takes what is in a pipe now, and no more: a later write has to wait for its own turn.
    fn read(&mut self, writer: usize, has_ended: bool, bytes: &mut Vec<u8>) -> io::Result<()> {
        let Some(pipe) = &self.pipes[writer] else { return Ok(()) };
        bytes.resize(ioctl_fionread(pipe)? as usize, 0);
        let mut filled = 0;
        while filled < bytes.len() {
            filled += retry_on_intr(|| rustix::io::read(pipe, &mut bytes[filled..]))?;
        }
        self.lines.add(writer, bytes, self.epoch.elapsed());
        if has_ended {
            self.lines.end(writer);
            self.pipes[writer] = None;
        }
        Ok(())
    }

    fn flush(&mut self, report: &impl Fn(io::Error)) {
        let (mut rest, began) = (&self.lines.merged[..], Instant::now());
        while !rest.is_empty() && !self.has_failed {
            match rustix::io::write(self.file, rest) {
                Ok(written) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => _ = readiness(self.file, None),
                // The reader wants no more. With their pipes closed, the PEs find out as they would alone.
                Err(Errno::PIPE) => {
                    self.pipes.fill_with(|| None);
                    self.has_failed = true;
                }
                Err(error) => {
                    report(error.into());
                    self.has_failed = true;
                }
            }
        }
        self.lines.merged.clear();
        self.epoch += began.elapsed();
    }
}
