//! Starting one PE.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

pub(super) fn thread<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    std::thread::Builder::new().stack_size(256 << 10).spawn(body)
}

/// What a PE is given.
pub(super) struct Seat {
    pub(super) pe: usize,
    pub(super) pes: usize,
    /// Its end of its PMI socket.
    pub(super) socket: UnixStream,
    /// Its standard output and standard error.
    pub(super) pipes: [OwnedFd; 2],
    /// The cores that it is bound to, if it is.
    pub(super) cores: Option<CpuSet>,
}

impl Seat {
    /// The job's id is that of the `launcher`'s process.
    fn variables(&self, launcher: Pid) -> [(&'static str, String); 4] {
        let socket = self.socket.as_raw_fd().to_string();
        [
            ("PMI_FD", socket),
            ("PMI_JOBID", launcher.to_string()),
            ("PMI_RANK", self.pe.to_string()),
            ("PMI_SIZE", self.pes.to_string()),
        ]
    }

    /// Starts `command` as the PE.
    pub(super) fn spawn(self, mut command: Command) -> io::Result<Pid> {
        command.env_remove("LAMELLAE_PES").envs(self.variables(getpid()));
        let (Self { pe, socket, pipes: [out, err], cores, .. }, launcher) = (self, getpid());
        command.stdin(if pe == 0 { Stdio::inherit() } else { Stdio::null() }).stdout(out).stderr(err);
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(move || join(&socket, launcher, cores)) };
        command.spawn().map(|child| Pid::from_child(&child))
    }

    /// Forks this process as the PE. It returns `None` there.
    ///
    /// # Safety
    /// The process must have no other thread.
    pub(super) unsafe fn fork(self) -> io::Result<Option<Pid>> {
        let launcher = getpid();
        io::stdout().flush()?;
        // SAFETY: the caller's promise.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            child => return Ok(Pid::from_raw(child)),
        }
        join(&self.socket, launcher, self.cores)?;
        rustix::stdio::dup2_stdout(&self.pipes[0]).and_then(|()| rustix::stdio::dup2_stderr(&self.pipes[1]))?;
        // SAFETY: the child has no other thread.
        unsafe {
            std::env::remove_var("LAMELLAE_PES");
            self.variables(launcher).into_iter().for_each(|(name, value)| std::env::set_var(name, value));
        }
        let _ = self.socket.into_raw_fd();
        Ok(None)
    }
}

/// In a new PE: binds it, keeps its socket open, and has it die with the launcher.
fn join(socket: &UnixStream, launcher: Pid, cores: Option<CpuSet>) -> io::Result<()> {
    // A core may have gone offline. The PE then runs unbound.
    let _ = cores.map(|cores| sched_setaffinity(None, &cores));
    rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::empty())?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}
