//! Messages between two neighbours in the tree.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::bootstrap::launcher::wait;
use crate::socket::is_ready;
use crate::{Error, Pe, Result};

/// A message is a word, a length and that many bytes. The word is this, or else a PE that failed, and the bytes say how.
const DATA: usize = usize::MAX;

pub(super) struct Link {
    pub(super) pe: Pe,
    pub(super) socket: OwnedFd,
}

impl Link {
    pub(super) fn send(&self, bytes: &[u8], idle: &mut dyn FnMut()) -> Result<()> {
        let sent = Stream { link: self, idle }.write_all(&message(DATA, bytes));
        // The neighbour may have reported which PE failed before it disconnected.
        sent.map_err(|error| self.receive(idle).err().unwrap_or_else(|| self.lost(&error)))
    }

    pub(super) fn receive(&self, idle: &mut dyn FnMut()) -> Result<Vec<u8>> {
        let read = |mut stream: Stream<'_>| {
            let (mut header, mut bytes) = ([[0; 8]; 2], Vec::new());
            stream.read_exact(header.as_flattened_mut())?;
            let [word, len] = header.map(usize::from_le_bytes);
            // The buffer grows with what arrives, not with what the header claims.
            let is_whole = stream.take(len as u64).read_to_end(&mut bytes)? == len;
            if is_whole { Ok((word, bytes)) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
        };
        match read(Stream { link: self, idle }).map_err(|error| self.lost(&error))? {
            (DATA, bytes) => Ok(bytes),
            (pe, cause) => Err(Error::PeerFailed { pe, cause: String::from_utf8_lossy(&cause).into() }),
        }
    }

    /// Tells the neighbour who failed, if that needs no wait.
    pub(super) fn pass_on(&self, error: &Error) {
        if let Error::PeerFailed { pe, cause } = error {
            let _ = net::send(&self.socket, &message(*pe, cause.as_bytes()), SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }

    fn lost(&self, error: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let cause = match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => "it left the job during start-up".into(),
            _ => format!("its host stopped answering during start-up ({error}): it is down, or a link is"),
        };
        Error::PeerFailed { pe: self.pe, cause }
    }
}

fn message(word: usize, bytes: &[u8]) -> Vec<u8> {
    [&word.to_le_bytes(), &bytes.len().to_le_bytes(), bytes].concat()
}

/// A link's bytes. It calls `idle` while it waits, for room too: the neighbour may need this PE's transport before it reads.
struct Stream<'a> {
    link: &'a Link,
    idle: &'a mut dyn FnMut(),
}

impl Stream<'_> {
    fn when(&mut self, ready: PollFlags, mut call: impl FnMut(&OwnedFd) -> Result<usize, Errno>) -> io::Result<usize> {
        let socket = &self.link.socket;
        let mut attempt = |pause| is_ready(socket.as_fd(), ready, pause).then(|| call(socket));
        Ok(wait(Some(self.idle), |pause| attempt(pause).filter(|result| *result != Err(Errno::AGAIN)))?)
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when(PollFlags::IN, |socket| Ok(net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT)?.0))
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(PollFlags::OUT, |socket| net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
