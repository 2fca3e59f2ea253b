//! The failure detector, which tells a dead or unreachable PE from one that is only slow.
//!
//! The PEs form a ring of idle TCP connections. A process that ends closes its connections at once. A host that cannot
//! be reached fails the kernel's keep-alive probes. The kernel answers those itself, so a PE that is computing, stopped
//! or in a debugger stays alive. The only data ever sent is the number of a PE that failed, which goes round the ring.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFlags, epoll};
use rustix::net;
use rustix::time::{ClockId, clock_gettime};

use crate::backend::random_u64;
use crate::bootstrap::all_gather_outcome;
use crate::cut_links::CutLinks;
use crate::socket::{CONNECTING, LEAST_TIMEOUT, accept_peer, is_ready, keep_alive};
use crate::{Bootstrap, Error, Hosts, Pe, Result};

/// How often [`Lifeline::check`] makes a system call.
const PERIOD: Duration = Duration::from_millis(10);

/// Added to the number of a PE whose host did not answer, so that whichever PE ends the job can say so.
const SILENT: u32 = 1 << 31;
/// Likewise, of a PE that the ring has not missed, but that the backend of some PE has.
const OUT_OF_REACH: u32 = 1 << 30;

/// A failure detector: idle TCP connections to a PE's two neighbours in a ring of all PEs.
///
/// Its descriptor is readable once a neighbour has failed, or has reported that another PE has.
#[derive(Debug)]
pub struct Lifeline {
    neighbours: Vec<(Pe, TcpStream)>,
    set: OwnedFd,
    me: Pe,
    pes: usize,
    timeout: Duration,
    next_check: Duration,
    cut_links: CutLinks,
    status: Result<()>,
    /// If that is an error: [`SILENT`], [`OUT_OF_REACH`], or zero for a PE that has left.
    mark: u32,
}

impl Lifeline {
    /// The time-out of a transport whose options give none.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// Joins the ring. Another host reaches this PE at `address`, and counts as lost when its kernel has not answered
    /// for `timeout`: at least 4 seconds, and for ever if over 24 days. Collective: if it fails on one PE it fails on all.
    pub fn open(bootstrap: &dyn Bootstrap, hosts: &Hosts, address: IpAddr, timeout: Duration) -> Result<Self> {
        let (me, pes) = (bootstrap.rank(), bootstrap.size());
        let (previous, next) = ((me + pes - 1) % pes, (me + 1) % pes);
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|errno| Error::os("epoll", errno));
        let (timeout, (neighbours, next_check, cut_links, mark)) = (timeout.max(LEAST_TIMEOUT), Default::default());
        let mut detector =
            set.map(|set| Self { neighbours, set, me, pes, timeout, next_check, cut_links, status: Ok(()), mark });
        if pes == 1 {
            return detector;
        }
        let is_far = |pe| hosts.host_of(pe) != hosts.host_of(me);
        let address = if is_far(previous) { address } else { Ipv4Addr::LOCALHOST.into() };
        let listener = TcpListener::bind((address, 0)).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let listener = listener.map_err(|error| Error::os("listening for a neighbour's TCP connection", error));
        let listener = listener.and_then(|(address, listener)| Ok((address, random_u64()?, listener)));
        let contact = listener.as_ref().map(|(address, secret, _)| format!("{address} {secret}").into());
        let contacts = all_gather_outcome(bootstrap, contact.map_err(Clone::clone), &mut || ())?;
        let (_, secret, listener) = listener?;

        let mut add = |pe, stream: Result<TcpStream>| {
            let added = detector.as_mut().map_err(|error| error.clone()).and_then(|it| it.add(pe, stream?, is_far(pe)));
            all_gather_outcome(bootstrap, added.map(|()| Vec::new()), &mut || ())
        };
        add(next, connect(next, &contacts[next]))?;
        let accepted = accept_peer(&[listener], &[secret]).map(|(_, stream)| stream.into());
        add(previous, accepted.map_err(|error| Error::os("accepting a neighbour's TCP connection", error)))?;
        let far = (0..pes).filter(|&pe| is_far(pe)).filter_map(|pe| Some((parse(&contacts[pe])?.0.ip(), pe)));
        let mut detector = detector?;
        detector.cut_links.hosts = far.filter(|(address, _)| !address.is_loopback()).collect();
        Ok(detector)
    }

    fn add(&mut self, pe: Pe, stream: TcpStream, is_far: bool) -> Result<()> {
        let configure = || {
            stream.set_nonblocking(true)?;
            if is_far {
                keep_alive(&stream, self.timeout)?;
            }
            std::io::Result::Ok(epoll::add(&self.set, &stream, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
        };
        configure().map_err(|error| Error::os("setting up a TCP connection", error))?;
        self.neighbours.push((pe, stream));
        Ok(())
    }

    /// Returns an error if a PE has failed. It is cheap enough for every poll, because it checks only every 10 ms.
    #[inline]
    pub fn check(&mut self) -> Result<()> {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        let now = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        if now < self.next_check {
            return Ok(());
        }
        self.next_check = now + PERIOD;
        if let Some(pe) = self.cut_links.find(now, self.timeout).filter(|_| self.status.is_ok()) {
            let cause =
                format!("its host has not answered for {:?}: the link from PE {} is down", self.timeout, self.me);
            (self.status, self.mark) = (Err(Error::PeerFailed { pe, cause }), SILENT);
        }
        self.check_now()
    }

    /// Returns an error if a PE has failed. It always looks.
    pub fn check_now(&mut self) -> Result<()> {
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, timeout: Duration) -> Result<()> {
        if self.status.is_ok() && is_ready(self.as_fd(), PollFlags::IN, timeout) {
            self.status = self.read();
        }
        self.status.clone()
    }

    fn read(&mut self) -> Result<()> {
        for &mut (pe, ref mut stream) in &mut self.neighbours {
            let mut word = [0; 4];
            let (outcome, word) = (stream.read(&mut word), u32::from_le_bytes(word));
            let (mark, timeout) = (word & (SILENT | OUT_OF_REACH), self.timeout);
            self.mark = mark;
            let (pe, cause) = match (outcome, (word - mark) as Pe) {
                (Err(error), _) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                (Ok(4), failed) if failed < self.pes => {
                    let cause = match mark {
                        SILENT => format!(
                            "its host has not answered for {timeout:?}, PE {pe} reports: it is down, or a link is"
                        ),
                        _ if failed == self.me => format!("a connection to it has failed, PE {pe} reports"),
                        OUT_OF_REACH => format!("it is gone, or a connection to it has failed, PE {pe} reports"),
                        _ if failed == pe => "it closed its transport without an orderly shutdown".into(),
                        _ => format!("PE {pe} reports that it is gone"),
                    };
                    (failed, cause)
                }
                (Err(error), _) if error.kind() != ErrorKind::ConnectionReset => {
                    self.mark = SILENT;
                    (pe, format!("its host has not answered for {timeout:?} ({error}): it is down, or a link is"))
                }
                _ => (pe, "its process ended".into()),
            };
            return Err(Error::PeerFailed { pe, cause });
        }
        Ok(())
    }

    /// Tells the neighbours that this PE is leaving because of `error`, and returns the root cause. A peer whose
    /// connection broke may only have left because another PE died, so the ring gets 100 ms to say so.
    pub fn cut(&mut self, mut error: Error) -> Error {
        if matches!(error, Error::PeerFailed { .. } | Error::Backend { .. }) && !self.neighbours.is_empty() {
            error = self.wait(Duration::from_millis(100)).err().unwrap_or(error);
        }
        let word = match error {
            Error::PeerFailed { pe, .. } => pe as u32 | if self.status.is_ok() { OUT_OF_REACH } else { self.mark },
            _ => self.me as u32,
        };
        for (_, stream) in self.neighbours.drain(..) {
            let _ = net::send(&stream, &word.to_le_bytes(), net::SendFlags::NOSIGNAL);
        }
        error
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

/// A PE's address and secret.
fn parse(contact: &[u8]) -> Option<(SocketAddr, u64)> {
    let (address, secret) = str::from_utf8(contact).ok()?.split_once(' ')?;
    Some((address.parse().ok()?, secret.parse().ok()?))
}

fn connect(pe: Pe, contact: &[u8]) -> Result<TcpStream> {
    let (address, secret) =
        parse(contact).ok_or_else(|| Error::Corrupt("a PE's address was damaged at start-up".into()))?;
    TcpStream::connect_timeout(&address, CONNECTING)
        .and_then(|mut stream| stream.write_all(&secret.to_le_bytes()).map(|()| stream))
        .map_err(|error| {
            if error.raw_os_error() == Some(libc::EMFILE) {
                return Error::os("connecting to a neighbour", error);
            }
            let cause = format!("no TCP connection to {address} ({error}); allow those, or name another interface");
            Error::PeerFailed { pe, cause }
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::Threads;

    #[test]
    fn the_first_to_leave_is_blamed_all_round_the_ring() {
        let pe = |bootstrap: Threads| {
            let (hosts, timeout) = (Hosts::from_labels([0; 6]), Duration::from_secs(1));
            let mut detector = Lifeline::open(&bootstrap, &hosts, Ipv4Addr::LOCALHOST.into(), timeout).unwrap();
            assert_eq!(detector.check(), Ok(()));
            bootstrap.all_gather(&[], &mut || ()).unwrap();
            if bootstrap.rank() != 2 {
                assert!(is_ready(detector.as_fd(), PollFlags::IN, Duration::from_secs(30)));
                let error = detector.cut(Error::PeerFailed { pe: 0, cause: "a broken connection".into() });
                assert!(matches!(error, Error::PeerFailed { pe: 2, .. }), "{error}");
            }
        };
        std::thread::scope(|scope| Threads::group(6).into_iter().for_each(|end| drop(scope.spawn(move || pe(end)))));
    }
}
