//! Building the tree, in three steps with the launcher's barrier after each.
//!
//! 1. Every PE publishes which host it is on, and reads that of its parent and children.
//! 2. A parent listens, by TCP only if a child is on another host, and publishes where.
//! 3. A child connects. The kernel holds the connection, so after the barrier no parent waits for a PE that may be dead.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::time::Duration;

use super::link::Link;
use super::{Links, relatives};
use crate::backend::random_u64;
use crate::bootstrap::Launcher;
use crate::socket::{CONNECTING, accept_peer, keep_alive};
use crate::{Error, Interface, Pe, Result};

/// A parent listens on at most this many addresses, which keeps its contact information to a few of the launcher's values.
const ADDRESSES: usize = 8;

/// Where a parent listens.
#[derive(Debug, PartialEq)]
pub(super) struct Contact {
    /// A child's first word is this plus its rank.
    secret: u64,
    /// Names the Unix socket. That has no file, and every user of the host can see the name.
    name: u64,
    /// Each TCP listener, with the network that it is on.
    addresses: Vec<(SocketAddr, u128)>,
}

impl Contact {
    fn encode(&self) -> String {
        let addresses = self.addresses.iter().map(|(address, network)| format!(" {address} {network}"));
        format!("{} {}{}", self.secret, self.name, addresses.collect::<String>())
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let words: Vec<_> = str::from_utf8(bytes).ok()?.split(' ').collect();
        let ([[secret, name], addresses @ ..], []) = words.as_chunks() else { return None };
        let addresses = addresses.iter().map(|[address, network]| address.parse().ok().zip(network.parse().ok()));
        Some(Self {
            secret: secret.parse().ok()?,
            name: name.parse().ok()?,
            addresses: addresses.collect::<Option<_>>()?,
        })
    }

    fn unix_address(&self) -> io::Result<unix::SocketAddr> {
        unix::SocketAddr::from_abstract_name(format!("lamellae-{:016x}", self.name))
    }

    fn secret_of(&self, child: Pe) -> u64 {
        self.secret.wrapping_add(child as u64)
    }

    /// The addresses to try from a host with these interfaces, with those on a network that it is on first. An address
    /// that both hosts have belongs to a private bridge.
    pub(super) fn routes(&self, mine: &[Interface]) -> Vec<SocketAddr> {
        let mut routes = self.addresses.clone();
        routes.retain(|(address, _)| mine.iter().all(|interface| interface.address != address.ip()));
        routes.sort_by_key(|(_, network)| mine.iter().all(|interface| interface.network != *network));
        routes.into_iter().map(|(address, _)| address).collect()
    }
}

/// Links this PE, whose host has the identity `host`, to its parent and children. Collective.
pub(super) fn connect(launcher: &dyn Launcher, host: u64, named: &[&str], timeout: Duration) -> Result<Links> {
    let (me, host) = (launcher.rank(), host.to_le_bytes());
    let (parent, children) = relatives(me, launcher.size());
    launcher.put("host", &host)?;
    launcher.fence(None)?;
    let mut far = Vec::new();
    for &pe in parent.iter().chain(&children) {
        far.extend((launcher.get(pe, "host")? != host).then_some(pe));
    }

    let (mut contact, mut listeners) =
        (Contact { secret: random_u64()?, name: random_u64()?, addresses: vec![] }, vec![]);
    if children.iter().any(|child| !far.contains(child)) {
        let listener = contact.unix_address().and_then(|address| UnixListener::bind_addr(&address));
        listeners.push(listener.map_err(|error| Error::os("listening on a Unix socket", error))?.into());
    }
    if children.iter().any(|child| far.contains(child)) {
        listeners.extend(listen(&mut contact, named, me)?);
    }
    if !children.is_empty() {
        launcher.put("contact", contact.encode().as_bytes())?;
    }
    launcher.fence(None)?;

    let link = |pe: Pe, socket: OwnedFd| {
        let tune = || keep_alive(&socket, timeout).and(Ok(rustix::net::sockopt::set_tcp_nodelay(&socket, true)?));
        far.contains(&pe).then(tune).transpose().map_err(|error| Error::os("setting up a TCP connection", error))?;
        Ok(Link { pe, socket })
    };
    let parent = parent.map(|pe| link(pe, call(launcher, pe, far.contains(&pe))?)).transpose()?;
    launcher.fence(None)?;

    let secrets: Vec<_> = children.iter().map(|&child| contact.secret_of(child)).collect();
    let accept = |_| {
        let admitted = accept_peer(&listeners, &secrets);
        let (index, socket) = admitted.map_err(|error| Error::os("accepting a PE's connection", error))?;
        link(children[index], socket)
    };
    let mut children = (0..children.len()).map(accept).collect::<Result<Vec<_>>>()?;
    children.sort_by_key(|child| child.pe);
    Ok(Links { parent, children })
}

/// Listens on each address that another host might reach, and adds those to `contact`.
fn listen(contact: &mut Contact, named: &[&str], me: Pe) -> Result<Vec<OwnedFd>> {
    let (mut listeners, mut failure) = (Vec::new(), Interface::none_reaches(me));
    for interface in Interface::candidates(named)?.into_iter().take(ADDRESSES) {
        match TcpListener::bind((interface.address, 0)).and_then(|listener| Ok((listener.local_addr()?, listener))) {
            Ok((address, listener)) => {
                contact.addresses.push((address, interface.network));
                listeners.push(listener.into());
            }
            // An IPv6 address cannot be bound until it is known to be unique.
            Err(error) => failure = Error::os("listening for a PE's TCP connection", error),
        }
    }
    if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
}

/// Connects to `parent`, and says who is calling.
fn call(launcher: &dyn Launcher, parent: Pe, is_far: bool) -> Result<OwnedFd> {
    let contact = Contact::decode(&launcher.get(parent, "contact")?);
    let contact = contact.ok_or_else(|| Error::Corrupt("a PE's address was damaged at start-up".into()))?;
    let greeting = contact.secret_of(launcher.rank()).to_le_bytes();
    let classify = |error: io::Error, cause: String| match error.raw_os_error() {
        Some(libc::EMFILE) => Error::os("connecting to a PE", error),
        _ => Error::PeerFailed { pe: parent, cause },
    };
    if !is_far {
        let stream = contact.unix_address().and_then(|address| UnixStream::connect_addr(&address));
        return stream.and_then(|mut stream| stream.write_all(&greeting).map(|()| stream.into())).map_err(|error| {
            let cause = format!("no connection to its Unix socket at start-up ({error})");
            classify(error, cause)
        });
    }
    let (mut tried, mut failure) = (String::new(), Interface::none_reaches(parent));
    for address in contact.routes(&crate::interface::list()?) {
        let stream = TcpStream::connect_timeout(&address, CONNECTING / 3);
        match stream.and_then(|mut stream| stream.write_all(&greeting).map(|()| stream)) {
            Ok(stream) => return Ok(stream.into()),
            Err(error) => {
                tried += &format!(" to {address} ({error});");
                failure = classify(error, format!("no TCP connection{tried} allow those, or name another interface"));
            }
        }
    }
    Err(failure)
}
