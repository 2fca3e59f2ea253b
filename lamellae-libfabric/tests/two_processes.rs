//! A job of two processes: this test, and a copy of it that it starts with a socket as standard input.

mod common;

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use lamellae_core::{Blocking, Bootstrap, CommProgress, Error, Lane, Pe, Result, conformance};
use lamellae_libfabric::{Libfabric, Options};

const TEST: &str = "the_suite_passes_and_a_killed_peer_is_noticed_and_leaves_no_file";
/// Tells the copy which provider to use; empty for the default.
const ROLE: &str = "TWO_PROCESSES_PROVIDER";

struct Pair {
    rank: Pe,
    socket: UnixStream,
}

impl Pair {
    fn read(&self, len: usize, idle: &mut dyn FnMut()) -> Result<Vec<u8>> {
        let (mut bytes, mut at) = (vec![0; len], 0);
        while at < len {
            match (&self.socket).read(&mut bytes[at..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => idle(),
                Ok(0) | Err(_) => return Err(Error::Bootstrap("the other process is gone".into())),
                Ok(count) => at += count,
            }
        }
        Ok(bytes)
    }

    fn open(&self, provider: &str, timeout: u64) -> Libfabric {
        self.socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
        let mut options = if provider.is_empty() { Options::default() } else { common::options(provider) };
        options.link_timeout = Some(Duration::from_secs(timeout));
        Libfabric::open(self, &options).unwrap()
    }

    /// Passes the suite, and then opens a second transport.
    fn conform_and_reopen(&self, provider: &str) -> Libfabric {
        conformance::run(&self.open(provider, 20)).unwrap();
        let fabric = self.open(provider, 1);
        fabric.barrier().unwrap();
        fabric
    }
}

impl Bootstrap for Pair {
    fn rank(&self) -> Pe {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        (&self.socket).write_all(&[&mine.len().to_le_bytes(), mine].concat()).map_err(|e| Error::os("write", e))?;
        let len = usize::from_le_bytes(self.read(8, idle)?.try_into().unwrap());
        let mut all = vec![self.read(len, idle)?];
        all.insert(self.rank, mine.to_vec());
        Ok(all)
    }

    fn abort(&self, _status: u8, _message: &str) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

fn play_the_copy(provider: &str) {
    let pair = Pair { rank: 1, socket: std::io::stdin().as_fd().try_clone_to_owned().unwrap().into() };
    let fabric = pair.conform_and_reopen(provider);
    // It is killed in this wait. A kill inside the provider could leave one of shm's spin locks held.
    pair.all_gather(&[], &mut || drop(fabric.poll())).unwrap();
    let _ = pair.read(1, &mut || ());
}

fn play_the_original(provider: &str) {
    let (socket, theirs) = UnixStream::pair().unwrap();
    let mut copy = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", TEST])
        .env(ROLE, provider)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let pair = Pair { rank: 0, socket };
    let fabric = pair.conform_and_reopen(provider);
    pair.all_gather(&[], &mut || drop(fabric.poll())).unwrap();
    std::thread::sleep(Duration::from_millis(50));
    copy.kill().and_then(|()| copy.wait()).unwrap();
    let error = Blocking::new(&fabric).unwrap().receive(Lane::Control).unwrap_err();
    assert!(matches!(error, Error::PeerFailed { pe: 1, .. }), "{provider}: {error}");
    for entry in std::fs::read_dir("/dev/shm").unwrap() {
        assert!(!entry.unwrap().file_name().to_string_lossy().starts_with(&format!("{}:", copy.id())));
    }
}

#[test]
fn the_suite_passes_and_a_killed_peer_is_noticed_and_leaves_no_file() {
    common::job(1, |_| match std::env::var(ROLE) {
        Ok(provider) => play_the_copy(&provider),
        Err(_) => ["", "tcp", "shm"].into_iter().for_each(play_the_original),
    });
}
