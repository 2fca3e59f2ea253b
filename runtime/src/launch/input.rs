//! Giving PE 0 the whole of the standard input, when a program has read some of it before it starts its own PEs.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{SeekFrom, seek, tell};
use rustix::io::ioctl_fionread;
use rustix::stdio::stdin;

use crate::{Error, Result};

/// How the standard input was when the process started.
enum Origin {
    /// It can be read again from here.
    Offset(u64),
    /// It is a pipe or a socket, and this gets an event when it is read.
    Watched(OwnedFd),
    /// It is one that cannot be watched, as when it is another user's, and this was its state.
    Unwatched(Level),
}

#[derive(Clone, Copy)]
struct Level {
    bytes: u64,
    has_ended: bool,
}

impl Level {
    fn now() -> Self {
        let mut input = [PollFd::from_borrowed_fd(stdin(), PollFlags::RDHUP)];
        let has_ended = poll(&mut input, Some(&Timespec::default())) == Ok(1);
        Self { bytes: ioctl_fionread(stdin()).unwrap_or(0), has_ended }
    }

    /// Whether there is less than at `start`, or the input has come to its end since and nothing is left.
    fn has_fallen_from(self, start: Self) -> bool {
        self.bytes < start.bytes || self.bytes == 0 && self.has_ended && !start.has_ended
    }
}

static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// The loader calls this before `main`, which may be the first to read.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_ORIGIN: extern "C" fn() = note_origin;

extern "C" fn note_origin() {
    let watch = || {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        inotify::add_watch(&watcher, "/proc/self/fd/0", WatchFlags::ACCESS | WatchFlags::ONESHOT).ok()?;
        Some(Origin::Watched(watcher))
    };
    let is_launched = ["PMI_FD", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some());
    let origin = match tell(stdin()) {
        Ok(offset) => Some(Origin::Offset(offset)),
        Err(rustix::io::Errno::SPIPE) if !is_launched && !stdin().is_terminal() => {
            watch().or_else(|| Some(Origin::Unwatched(Level::now())))
        }
        Err(_) => None,
    };
    origin.into_iter().for_each(|origin| drop(ORIGIN.set(origin)));
}

/// How PE 0 comes by the input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FirstPe {
    /// It starts from the top, as the others do, and finds the input whole.
    Restarts,
    /// It is a fork of this process, and so has what has been read.
    GoesOn,
}

pub(super) fn prepare() -> Result<FirstPe> {
    let is_read = match ORIGIN.get() {
        Some(&Origin::Offset(offset)) if seek(stdin(), SeekFrom::Start(offset)).is_ok() => {
            return Ok(FirstPe::Restarts);
        }
        Some(Origin::Watched(watcher)) if ioctl_fionread(watcher) == Ok(0) => return Ok(FirstPe::Restarts),
        Some(Origin::Watched(_)) => true,
        Some(&Origin::Unwatched(start)) => Level::now().has_fallen_from(start),
        // A terminal, most likely, whose user can type it again.
        _ => false,
    };
    // A fork would lack the other threads.
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        return Ok(FirstPe::GoesOn);
    }
    if is_read {
        return Err(Error::Startup(
            "the program has read its standard input, which is a pipe, and started threads before `lamellae::run`, so PE 0 \
             cannot have that input; read it inside `run`, or start the job with `lamellae-run`"
                .into(),
        ));
    }
    Ok(FirstPe::Restarts)
}
