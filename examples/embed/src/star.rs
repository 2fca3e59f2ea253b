//! A launcher and its bootstrap. PE 0 starts the other PEs, each with a socket to PE 0 as its standard input.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::Duration;

use lamellae_core::{Bootstrap, Error, Result};

pub struct Star {
    rank: usize,
    size: usize,
    /// On PE 0, a socket to each other PE, in order. Elsewhere, the one to PE 0.
    sockets: Vec<UnixStream>,
    children: Mutex<Vec<Child>>,
}

impl Star {
    /// Starts a job of `size` copies of this program or, in such a copy, joins it.
    pub fn start(size: usize) -> anyhow::Result<Self> {
        let rank = std::env::var("EMBED_RANK").map_or(Ok(0), |text| text.parse())?;
        let (mut sockets, mut children) = (Vec::new(), Vec::new());
        if rank > 0 {
            sockets.push(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
        } else {
            for child in 1..size {
                let ((ours, theirs), mut command) = (UnixStream::pair()?, Command::new(std::env::current_exe()?));
                command.arg(size.to_string()).env("EMBED_RANK", child.to_string()).stdin(OwnedFd::from(theirs));
                children.push(command.spawn()?);
                sockets.push(ours);
            }
        }
        sockets.iter().try_for_each(|socket| socket.set_read_timeout(Some(Duration::from_millis(1))))?;
        Ok(Self { rank, size, sockets, children: Mutex::new(children) })
    }

    fn exchange(&self, mine: &[u8], idle: &mut dyn FnMut()) -> io::Result<Vec<Vec<u8>>> {
        if self.rank > 0 {
            send(&self.sockets[0], mine)?;
            return (0..self.size).map(|_| receive(&self.sockets[0], idle)).collect();
        }
        let mut all = vec![mine.to_vec()];
        for socket in &self.sockets {
            all.push(receive(socket, idle)?);
        }
        for socket in &self.sockets {
            all.iter().try_for_each(|bytes| send(socket, bytes))?;
        }
        Ok(all)
    }
}

impl Bootstrap for Star {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        self.exchange(mine, idle).map_err(|error| Error::Bootstrap(error.to_string()))
    }

    fn abort(&self, _status: u8, message: &str) {
        eprintln!("{message}");
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// PE 0 waits for the others, so that its status is the job's.
    fn finalize(&self) -> Result<()> {
        for (child, pe) in self.children.lock().expect("nothing panics under the lock").iter_mut().zip(1..) {
            let status = child.wait().map_err(|error| Error::os("wait", error))?;
            if !status.success() {
                return Err(Error::PeerFailed { pe, cause: status.to_string() });
            }
        }
        Ok(())
    }
}

fn send(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn receive(socket: &UnixStream, idle: &mut dyn FnMut()) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    fill(socket, &mut len, idle)?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    fill(socket, &mut bytes, idle).map(|()| bytes)
}

fn fill(mut socket: &UnixStream, mut rest: &mut [u8], idle: &mut dyn FnMut()) -> io::Result<()> {
    while !rest.is_empty() {
        match socket.read(rest) {
            Ok(0) => return Err(io::Error::other("a PE has left the job")),
            Ok(len) => rest = &mut rest[len..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => idle(),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
