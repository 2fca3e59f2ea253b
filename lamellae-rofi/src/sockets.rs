//! Watching the TCP connections under ROFI.
//!
//! ROFI has nothing to sleep on, and does not report a lost peer: the next operation would spin for ever. The kernel knows both,
//! so the PEs compare their open connections to find the one between each pair. These are never read or written here.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use lamellae_core::{Error, Pe, Result};
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{Shutdown, getpeername, getsockname};

use crate::failure;

const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The process's connections, each under its own and its peer's address and port, with a space between them.
pub(crate) fn connections() -> Result<BTreeMap<String, RawFd>> {
    // The scope of an address differs from host to host.
    let plain = |address| SocketAddr::try_from(address).ok().map(|it| SocketAddr::new(it.ip(), it.port()));
    let describe = |entry: std::fs::DirEntry| {
        let fd: RawFd = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: it is not -1, and is only asked for its addresses, which is harmless if it has been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        Some((format!("{} {}", plain(getsockname(socket).ok()?)?, plain(getpeername(socket).ok()??)?), fd))
    };
    let entries = std::fs::read_dir("/proc/self/fd").map_err(|error| Error::os("listing /proc/self/fd", error))?;
    Ok(entries.flatten().filter_map(describe).collect())
}

/// The error for a connection that has ended.
pub(crate) fn connection_lost(pe: Pe) -> Error {
    Error::PeerFailed { pe, cause: "its connection ended: it died or gave up".into() }
}

pub(crate) struct Sockets {
    epoll: OwnedFd,
    /// A copy of the descriptor of each peer's connection, which outlasts the provider's.
    peers: Vec<Option<OwnedFd>>,
}

/// What the connections have to report.
#[derive(Default)]
pub(crate) struct Events {
    /// Data has arrived, or a full connection has room again.
    pub(crate) traffic: bool,
    pub(crate) lost: Option<Pe>,
}

impl Sockets {
    /// Watches nothing yet.
    pub(crate) fn new(pes: usize) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|errno| Error::os("epoll_create", errno))?;
        Ok(Self { epoll, peers: (0..pes).map(|_| None).collect() })
    }

    /// Watches the one of `mine` whose other end is a line of `theirs`, the connections of `pe`.
    ///
    /// # Safety
    /// A connection in `mine` that leads to `pe` must stay open during the call.
    pub(crate) unsafe fn watch(&mut self, pe: Pe, mine: &BTreeMap<String, RawFd>, theirs: &str) -> Result<()> {
        let reversed = |line: &str| line.split_once(' ').and_then(|(own, peer)| mine.get(&format!("{peer} {own}")));
        let found: Vec<_> = theirs.lines().filter_map(reversed).collect();
        let [&fd] = found[..] else {
            return Err(failure(format!(
                "ROFI should have made one TCP connection to PE {pe}, but {} were found; it cannot run through address \
                 translation, or while the program connects PEs by other means",
                found.len()
            )));
        };
        // SAFETY: the caller's promise.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        let set_up = || {
            // A child that held the connection open would hide this PE's death.
            rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::CLOEXEC)?;
            // Data counts for as long as it is unread, but room only when it appears, which takes two entries.
            let copy = rustix::io::fcntl_dupfd_cloexec(socket, 0)?;
            epoll::add(&self.epoll, &copy, EventData::new_u64(pe as u64), EventFlags::IN | EventFlags::RDHUP)?;
            epoll::add(&self.epoll, socket, EventData::new_u64(pe as u64), EventFlags::OUT | EventFlags::ET)?;
            Ok(copy)
        };
        self.peers[pe] = Some(set_up().map_err(|errno: rustix::io::Errno| Error::os("watching a connection", errno))?);
        Ok(())
    }

    /// Readable when there are [events](Self::poll).
    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(crate) fn poll(&self) -> Events {
        let (mut events, mut found) = ([MaybeUninit::<Event>::uninit(); 32], Events::default());
        // What an interrupted call misses, the next one finds.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&NOW)) {
            let ended = EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR;
            found.traffic = !events.is_empty();
            found.lost =
                events.iter().find(|event| { event.flags }.intersects(ended)).map(|event| event.data.u64() as Pe);
        }
        found
    }

    /// Fails if the connection to `pe` has ended. The kernel shows that before the provider can know it.
    pub(crate) fn check(&self, pe: Pe) -> Result<()> {
        let Some(socket) = &self.peers[pe] else { return Ok(()) };
        match rustix::io::retry_on_intr(|| {
            rustix::event::poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&NOW))
        }) {
            Ok(0) => Ok(()),
            Ok(_) => Err(connection_lost(pe)),
            Err(errno) => Err(Error::os("poll", errno)),
        }
    }

    /// Stops reporting a peer that has left in good order.
    pub(crate) fn forget(&self, pe: Pe) {
        self.peers[pe].iter().for_each(|socket| _ = epoll::delete(&self.epoll, socket));
    }

    /// Ends every connection, which tells the peers.
    pub(crate) fn disconnect(&self) {
        self.peers.iter().flatten().for_each(|socket| _ = rustix::net::shutdown(socket, Shutdown::Both));
    }
}
