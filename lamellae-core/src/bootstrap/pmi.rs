//! A client for the PMI-1 wire protocol, which `lamellae-run`, MPICH's Hydra and Slurm's `pmi2` plug-in serve.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::launcher::{self, Launcher, wait};
use super::siblings::has_one_ended;
use crate::socket::is_ready;
use crate::{Bootstrap, Error, Pe, Result};

/// One line of the PMI-1 wire protocol, `cmd=NAME key=value ...`, for clients and for launchers that serve it.
#[derive(Clone, Copy, Debug)]
pub struct PmiLine<'a>(pub &'a str);

impl<'a> PmiLine<'a> {
    /// The longest line that either side accepts.
    pub const MAX_LEN: usize = 1 << 16;

    /// The value of the field `key`.
    pub fn get(self, key: &str) -> Option<&'a str> {
        self.0.split_ascii_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    /// Writes bytes in the characters that a value may hold.
    pub fn encode(bytes: &[u8]) -> String {
        bytes.iter().fold(String::new(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
    }

    /// Undoes [`encode`](Self::encode).
    pub fn decode(text: &str) -> Option<Vec<u8>> {
        let digit = |digit: Option<&u8>| char::from(*digit?).to_digit(16);
        text.as_bytes().chunks(2).map(|pair| Some((digit(pair.first())? << 4 | digit(pair.get(1))?) as u8)).collect()
    }
}

/// A connection to a PMI-1 launcher. Each of its all-gathers takes a request for every PE.
#[derive(Debug)]
pub struct Pmi {
    rank: Pe,
    size: usize,
    store: String,
    /// Characters of data in one value. Hydra silently cuts longer ones, so data goes in chunks.
    chunk: usize,
    /// Whether the launcher shows the message of an abort, as `lamellae-run` does.
    shows_aborts: bool,
    /// Whether an MPI library may have the same connection.
    may_be_shared: bool,
    socket: UnixStream,
    /// The answers, and the number of exchanges so far.
    session: Mutex<(BufReader<UnixStream>, u64)>,
}

impl Pmi {
    /// Connects through the socket that `PMI_FD` names, or returns `None` if that is not set. The socket belongs to
    /// the process, so this works once.
    pub fn from_env() -> Result<Option<Self>> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        if std::env::var_os("PMI_FD").is_none() {
            return Ok(None);
        }
        let number = |name: &str| {
            let value = std::env::var(name).unwrap_or_default();
            value.parse::<u32>().map_err(|_| Error::Bootstrap(format!("{name} is {value:?}, not a number")))
        };
        let (fd, rank, size) = (number("PMI_FD")? as RawFd, number("PMI_RANK")?, number("PMI_SIZE")?);
        if TAKEN.swap(true, Ordering::Relaxed) {
            return Err(Error::Bootstrap(
                "a launched process runs one job at a time, and a second only under `lamellae-run` or LAMELLAE_PES"
                    .into(),
            ));
        }
        // SAFETY: the descriptor is not -1, and is only asked what it is, which is harmless if it is closed. If it is a socket,
        // the launcher gave it to the process for good.
        let socket = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let Some(socket) = socket.filter(|&socket| rustix::net::sockopt::socket_type(socket).is_ok()) else {
            return Err(Error::Bootstrap(format!(
                "PMI_FD={fd} is not an open socket; a wrapper must pass it on, and a program that is no PE needs PMI_FD and PMI_SIZE unset"
            )));
        };
        // An MPI library in the process uses the same descriptor, and closes it.
        rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::CLOEXEC).map_err(|errno| Error::os("fcntl", errno))?;
        let own = socket.try_clone_to_owned().map_err(|error| Error::os("dup", error))?;
        let pmi = Self::connect(own.into(), rank as Pe, size as usize)?;
        Ok(Some(Self { may_be_shared: !pmi.shows_aborts, ..pmi }))
    }

    /// Greets the launcher at the other end of `socket`.
    pub fn connect(socket: UnixStream, rank: Pe, size: usize) -> Result<Self> {
        if rank >= size {
            return Err(Error::Bootstrap(format!("it gave rank {rank} in a job of {size}")));
        }
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).map_err(|errno| Error::os("fcntl", errno))?;
        let answers = BufReader::new(socket.try_clone().map_err(|error| Error::os("dup", error))?);
        let session = Mutex::new((answers, 0));
        let mut pmi = Self {
            rank,
            size,
            store: String::new(),
            chunk: 0,
            shows_aborts: false,
            may_be_shared: false,
            socket,
            session,
        };
        let greeting = pmi.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init", None)?;
        pmi.shows_aborts = PmiLine(&greeting).get("server") == Some("lamellae");
        let limits = pmi.ask("cmd=get_maxes", "maxes", None)?;
        let longest = PmiLine(&limits).get("vallen_max").and_then(|len| len.parse::<usize>().ok());
        // Some launchers hold the whole request, not just the value, to that length.
        pmi.chunk = longest.unwrap_or(0).clamp(128, 1024) / 4 * 2;
        let store = pmi.ask("cmd=get_my_kvsname", "my_kvsname", None)?;
        pmi.store = PmiLine(&store).get("kvsname").ok_or_else(|| unexpected(&store))?.into();
        Ok(pmi)
    }

    /// Greets the launcher again after [`finalize`](Bootstrap::finalize), for another job. Only `lamellae-run` is known to
    /// allow that.
    pub fn rejoin(&self) -> Result<Self> {
        Self::connect(self.socket.try_clone().map_err(|error| Error::os("dup", error))?, self.rank, self.size)
    }

    fn tell(&self, request: &str) -> Result<()> {
        (&self.socket).write_all(format!("{request}\n").as_bytes()).map_err(|error| Error::Bootstrap(error.to_string()))
    }

    /// If it `watches`, this fails once another process of the host has ended. One look could be too early, because that
    /// may have had its own answer.
    fn wait_for_answer(&self, idle: Option<&mut dyn FnMut()>, watches: bool) -> Result<()> {
        const LOOK: Duration = Duration::from_millis(500);
        let (mut due, mut was_missing) = (Instant::now() + LOOK, false);
        wait(idle, |pause| {
            if is_ready(self.socket.as_fd(), PollFlags::IN, if watches { pause.min(LOOK) } else { pause }) {
                return Some(Ok(()));
            }
            (watches && Instant::now() >= due).then_some(())?;
            let is_missing = has_one_ended(&self.socket) == Some(true);
            due = Instant::now() + LOOK;
            let cause =
                "a process that it started on this host ended before it joined; every one must call `lamellae::run`";
            (std::mem::replace(&mut was_missing, is_missing) && is_missing).then(|| Err(Error::Bootstrap(cause.into())))
        })
    }

    fn ask(&self, request: &str, expected: &str, idle: Option<&mut dyn FnMut()>) -> Result<String> {
        let answers = &mut self.session.lock().0;
        self.tell(request)?;
        if answers.buffer().is_empty() {
            self.wait_for_answer(idle, expected == "barrier_out" && !self.shows_aborts)?;
        }
        let mut answer = String::new();
        match answers.take(PmiLine::MAX_LEN as u64).read_line(&mut answer) {
            Ok(0) => return Err(Error::Bootstrap("it closed the connection, so the job is ending".into())),
            Ok(_) => {}
            Err(error) => return Err(Error::Bootstrap(error.to_string())),
        }
        let line = PmiLine(&answer);
        let good = answer.ends_with('\n') && line.get("cmd") == Some(expected) && line.get("rc").unwrap_or("0") == "0";
        if good { Ok(answer) } else { Err(unexpected(&answer)) }
    }
}

/// A value goes in chunks. Each starts with `m` if more follow, or `e` at the end.
impl Launcher for Pmi {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        let text = PmiLine::encode(value);
        let parts = text.len().div_ceil(self.chunk).max(1);
        for part in 0..parts {
            let chunk = &text[part * self.chunk..text.len().min((part + 1) * self.chunk)];
            let mark = if part + 1 < parts { 'm' } else { 'e' };
            let key = format!("lam-{key}-{}-{part}", self.rank);
            self.ask(&format!("cmd=put kvsname={} key={key} value={mark}{chunk}", self.store), "put_result", None)?;
        }
        Ok(())
    }

    fn fence(&self, idle: Option<&mut dyn FnMut()>) -> Result<()> {
        self.ask("cmd=barrier_in", "barrier_out", idle).map(drop)
    }

    fn get(&self, pe: Pe, key: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for part in 0.. {
            let request = format!("cmd=get kvsname={} key=lam-{key}-{pe}-{part}", self.store);
            let answer = self.ask(&request, "get_result", None)?;
            let value = PmiLine(&answer).get("value").and_then(|value| value.split_at_checked(1));
            let (mark, chunk) = value.ok_or_else(|| unexpected(&answer))?;
            bytes.extend(PmiLine::decode(chunk).ok_or_else(|| unexpected(&answer))?);
            if mark != "m" {
                break;
            }
        }
        Ok(bytes)
    }
}

/// Whether this process has called `MPI_Init`.
fn has_started_mpi() -> bool {
    type Initialized = unsafe extern "C" fn(*mut libc::c_int) -> libc::c_int;
    let mut flag = 0;
    // SAFETY: the MPI standard gives the function this type, and allows it on any thread at any time.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Initialized".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Initialized>>(found).map(|initialized| initialized(&mut flag));
    }
    flag != 0
}

fn unexpected(answer: &str) -> Error {
    Error::Bootstrap(format!("unexpected answer {:?}", answer.trim_end().chars().take(200).collect::<String>()))
}

impl Bootstrap for Pmi {
    fn rank(&self) -> Pe {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        let round = {
            let rounds = &mut self.session.lock().1;
            *rounds += 1;
            *rounds
        };
        launcher::all_gather(self, round, mine, idle)
    }

    fn abort(&self, status: u8, message: &str) {
        let mut request = format!("cmd=abort exitcode={status}");
        if self.shows_aborts {
            let shown = &message.as_bytes()[..message.len().min(PmiLine::MAX_LEN / 4)];
            let _ = write!(request, " message={}", PmiLine::encode(shown));
        } else {
            super::show(message);
            // Hydra drops the output that it has not yet passed on when the request arrives.
            std::thread::sleep(Duration::from_millis(100));
        }
        // If the launcher is gone there is nobody left to tell.
        let _ = self.tell(&request);
    }

    fn job_name(&self) -> Option<&str> {
        Some(&self.store)
    }

    fn finalize(&self) -> Result<()> {
        // The launcher hangs up on the first farewell, and `MPI_Finalize` cannot do without its own.
        if self.may_be_shared && has_started_mpi() {
            return Ok(());
        }
        self.ask("cmd=finalize", "finalize_ack", None).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_and_values_parse() {
        let line = PmiLine("cmd=get_result  rc=0 value=e00ff\n");
        assert_eq!((line.get("cmd"), line.get("value"), line.get("val")), (Some("get_result"), Some("e00ff"), None));
        assert_eq!(PmiLine::decode(&PmiLine::encode(&[0, 10, 255])), Some(vec![0, 10, 255]));
        assert_eq!(["0", "zz", "aéa", "+f"].map(PmiLine::decode), [const { None }; 4]);
    }

    #[cfg(feature = "sim")]
    #[test]
    fn only_what_was_encoded_decodes() {
        crate::fuzz::fuzz(&["00ff10", "7f"], 20_000, |input| {
            let text = String::from_utf8_lossy(input);
            assert!(PmiLine::decode(&text).is_none_or(|bytes| PmiLine::encode(&bytes).eq_ignore_ascii_case(&text)));
        });
    }

    #[cfg(feature = "sim")]
    #[test]
    fn damaged_answers_are_errors_or_harmless() {
        let session = "cmd=response_to_init rc=0 server=lamellae\ncmd=maxes vallen_max=1024\ncmd=my_kvsname kvsname=job\n\
            cmd=put_result rc=0\ncmd=barrier_out\ncmd=get_result rc=0 value=m00ff\ncmd=get_result value=e07\ncmd=finalize_ack\n";
        crate::fuzz::fuzz(&[session], 5000, |answers| {
            let (client, mut server) = UnixStream::pair().unwrap();
            server.write_all(answers).and_then(|()| server.shutdown(std::net::Shutdown::Write)).unwrap();
            let gather = |pmi: Pmi| pmi.all_gather(&[1], &mut || ()).and_then(|all| pmi.finalize().map(|()| all));
            match Pmi::connect(client, 0, 2).and_then(gather) {
                Ok(all) => assert!(all[0] == [1] && (answers != session.as_bytes() || all[1] == [0, 255, 7])),
                Err(error) => assert!(matches!(error, Error::Bootstrap(_)) && answers != session.as_bytes(), "{error}"),
            }
        });
    }

    #[test]
    fn a_launcher_that_refuses_or_hangs_up_is_an_error() {
        for (answer, expected) in [("cmd=response_to_init rc=-1\n", "rc=-1"), ("", "closed the connection")] {
            let (client, mut server) = UnixStream::pair().unwrap();
            server.write_all(answer.as_bytes()).unwrap();
            server.shutdown(std::net::Shutdown::Write).unwrap();
            assert!(Pmi::connect(client, 0, 1).unwrap_err().to_string().contains(expected));
        }
    }
}
