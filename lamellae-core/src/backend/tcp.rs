//! What the kernel says of the TCP connections that a network library has made.

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::net::{SocketAddrAny, getsockname};

/// The states of `tcp_info`.
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const CLOSE: u8 = 7;

/// The libraries listen on ports that the kernel picks, from here up. A call to a lower one is the program's own affair.
const EPHEMERAL: u16 = 32768;

/// One of this process's TCP connections, or an attempt at one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TcpConnection {
    /// The other end's address.
    pub peer: SocketAddr,
    /// This end's port, which tells it from an earlier connection to the same peer.
    pub port: u16,
    /// Whether it has been made, and neither end has closed it.
    pub is_established: bool,
    /// Whether the peer's kernel is silent, although this one has asked it more than once.
    pub(crate) is_unanswered: bool,
    pub(crate) fd: RawFd,
}

impl TcpConnection {
    /// All of them, or `None` if there is no `/proc`.
    pub fn all() -> Option<Vec<Self>> {
        let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
        Some(entries.filter_map(|entry| Self::of(entry.file_name().to_str()?.parse().ok()?)).collect())
    }

    fn of(fd: RawFd) -> Option<Self> {
        // SAFETY: the descriptor is not -1, and is only asked about itself, which is harmless if it has been closed. All
        // zeroes is a valid value of both structs, and the kernel writes at most the given length of each.
        let (local, peer, info) = unsafe {
            let local = getsockname(BorrowedFd::borrow_raw(fd)).ok()?;
            let (mut info, mut peer) = std::mem::zeroed::<(libc::tcp_info, libc::sockaddr_storage)>();
            let ask = |level, name, answer, mut len| {
                (libc::getsockopt(fd, level, name, answer, &raw mut len) == 0).then_some(())
            };
            ask(libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), size_of_val(&info) as libc::socklen_t)?;
            // Unlike `getpeername`, this answers while the socket is connecting. It takes only the exact length.
            ask(libc::SOL_SOCKET, libc::SO_PEERNAME, (&raw mut peer).cast(), local.addr_len())?;
            let peer = SocketAddrAny::read((&raw const peer).cast(), local.addr_len());
            (local, peer, info)
        };
        let peer = SocketAddr::try_from(peer).ok().filter(|_| info.tcpi_state != CLOSE)?;
        // The last two are ages. A receiver that has no room refuses what is sent again, but says so.
        let is_resent_in_vain = info.tcpi_retransmits >= 2 && info.tcpi_last_ack_recv > info.tcpi_last_data_sent + 100;
        let is_calling_in_vain = info.tcpi_state == SYN_SENT && info.tcpi_total_retrans > 0 && peer.port() >= EPHEMERAL;
        Some(Self {
            peer,
            port: SocketAddr::try_from(local).ok()?.port(),
            is_established: info.tcpi_state == ESTABLISHED,
            is_unanswered: is_resent_in_vain || is_calling_in_vain || info.tcpi_probes >= 3,
            fd,
        })
    }
}
