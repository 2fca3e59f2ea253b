//! Every process under the launcher: the PEs, their wrappers, and whatever those start.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

use super::{Event, spawn};

/// The parent of the process with this id.
pub(crate) fn parent_of(pid: i32) -> Option<i32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name comes first, and may hold anything.
    str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace().nth(1)?.parse().ok()
}

pub(super) struct Descendants {
    /// The children that this process had before the job, such as a shell's `>(tee log)`.
    earlier: Vec<Pid>,
}

impl Descendants {
    /// From now on, a descendant whose parent ends becomes a child of this process.
    pub(super) fn adopt() -> Self {
        let _ = set_child_subreaper(Some(getpid()));
        // SAFETY: the default action runs no code. With the signal ignored, the kernel would discard each child's status.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        let mut this = Self { earlier: Vec::new() };
        // This spares most jobs a look at every process of the host.
        if !matches!(wait(WaitOptions::NOHANG), Err(rustix::io::Errno::CHILD)) {
            this.earlier = this.all();
        }
        this
    }

    /// Those of the job. It finds none if `/proc` is that of another namespace, whose ids mean other processes.
    pub(super) fn all(&self) -> Vec<Pid> {
        let is_ours = std::fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*getpid().to_string());
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten().filter(|_| is_ours);
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for pid in entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)) {
            children
                .entry(parent_of(pid.as_raw_pid()))
                .or_default()
                .extend((!self.earlier.contains(&pid)).then_some(pid));
        }
        let (mut found, mut next) = (vec![getpid()], 0);
        while let Some(parent) = found.get(next) {
            found.extend(children.remove(&Some(parent.as_raw_pid())).unwrap_or_default());
            next += 1;
        }
        found.split_off(1)
    }

    /// Kills them, and returns once none is left that this process may signal. One that a debugger holds is left to that.
    pub(super) fn kill(&self) {
        let deadline = Instant::now() + Duration::from_secs(10);
        while Instant::now() < deadline
            && self.all().into_iter().filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).count() > 0
        {
            std::thread::sleep(Duration::from_millis(1));
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        }
    }
}

/// Reports the exit of each child, until there is none.
pub(super) fn reap(events: Sender<Event>) -> io::Result<()> {
    let exits = std::iter::from_fn(|| rustix::io::retry_on_intr(|| wait(WaitOptions::empty())).ok()?);
    let mut exits = exits.map(|(pid, status)| Event::Exited(pid, ExitStatus::from_raw(status.as_raw())));
    spawn::thread(move || exits.try_for_each(|exit| events.send(exit))).map(drop)
}
