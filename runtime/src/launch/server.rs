//! The launcher's side of PMI-1.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;

use lamellae_core::bootstrap::PmiLine;
use parking_lot::{Condvar, Mutex};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::Pid;

use super::Event;

/// A socket that passes credentials, and the process that last wrote to it.
struct Requests<'a> {
    socket: &'a UnixStream,
    sender: Option<Pid>,
}

impl Read for Requests<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut extras = RecvAncillaryBuffer::new(&mut room);
        let len = recvmsg(self.socket, &mut [IoSliceMut::new(buffer)], &mut extras, RecvFlags::empty())?.bytes;
        if len > 0
            && let Some(RecvAncillaryMessage::ScmCredentials(sender)) = extras.drain().next()
        {
            self.sender = Some(sender.pid);
        }
        Ok(len)
    }
}

/// The key-value store and the barrier of one job.
pub(super) struct Server {
    pub(super) name: String,
    pes: usize,
    store: Mutex<HashMap<String, String>>,
    /// How many times a PE has entered the barrier.
    entries: Mutex<usize>,
    released: Condvar,
}

impl Server {
    pub(super) fn new(name: String, pes: usize) -> Self {
        Self { name, pes, store: Mutex::default(), entries: Mutex::new(0), released: Condvar::new() }
    }

    /// Answers `pe` until it hangs up. An event is sent before its answer, so it comes before the PE's exit.
    pub(super) fn serve(&self, pe: usize, socket: &UnixStream, events: &Sender<Event>) {
        let (mut requests, mut line) = (BufReader::new(Requests { socket, sender: None }), String::new());
        while (&mut requests).take(PmiLine::MAX_LEN as u64).read_line(&mut line).is_ok() && line.ends_with('\n') {
            let answer = self.answer(pe, requests.get_ref().sender, PmiLine(&line), |event| drop(events.send(event)));
            if answer.is_some_and(|answer| { socket }.write_all(format!("cmd={answer}\n").as_bytes()).is_err()) {
                break;
            }
            line.clear();
        }
        let _ = socket.shutdown(std::net::Shutdown::Both);
    }

    fn answer(&self, pe: usize, sender: Option<Pid>, request: PmiLine<'_>, tell: impl Fn(Event)) -> Option<String> {
        Some(match (request.get("cmd"), request.get("key"), request.get("value")) {
            (Some("init"), ..) => {
                tell(Event::Joined(pe, sender));
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0 server=lamellae".into()
            }
            (Some("get_maxes"), ..) => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0".into(),
            (Some("get_appnum"), ..) => "appnum appnum=0 rc=0".into(),
            (Some("get_universe_size"), ..) => format!("universe_size size={} rc=0", self.pes),
            (Some("get_my_kvsname"), ..) => format!("my_kvsname kvsname={} rc=0", self.name),
            (Some("put"), Some(key), Some(value)) => {
                self.store.lock().insert(key.into(), value.into());
                "put_result rc=0 msg=success".into()
            }
            (Some("get"), Some(key), _) => match self.store.lock().get(key) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found".into(),
            },
            (Some("barrier_in"), ..) => {
                let mut entries = self.entries.lock();
                *entries += 1;
                let full = entries.next_multiple_of(self.pes);
                if *entries == full {
                    self.released.notify_all();
                }
                self.released.wait_while(&mut entries, |entries| *entries < full);
                "barrier_out rc=0".into()
            }
            (Some("finalize"), ..) => {
                tell(Event::Finished(pe));
                "finalize_ack rc=0".into()
            }
            (Some("abort"), ..) if [request.get("exitcode"), request.get("message")] == [Some("0"), Some("")] => {
                tell(Event::Stopped);
                return None;
            }
            (Some("abort"), ..) => {
                let status = request.get("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1).max(1);
                let message = request.get("message").and_then(PmiLine::decode);
                let message = message
                    .map_or(format!("lamellae: PE {pe} aborted the job"), |text| String::from_utf8_lossy(&text).into());
                tell(Event::Failed(status, message));
                return None;
            }
            _ => "error rc=-1 msg=unknown_request".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use super::*;

    /// What a server for one PE answers, and the events that it passes on.
    fn converse(requests: &[u8]) -> (String, Vec<Event>) {
        let ((mut client, socket), (events, heard)) = (UnixStream::pair().unwrap(), std::sync::mpsc::channel());
        client.write_all(requests).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        Server::new("job".into(), 1).serve(0, &socket, &events);
        (std::io::read_to_string(client).unwrap(), heard.try_iter().collect())
    }

    #[test]
    fn damaged_requests_get_one_line_each_and_an_abort_never_succeeds() {
        let sessions = [
            "cmd=init pmi_version=1\ncmd=get_maxes\ncmd=get_my_kvsname\ncmd=get_universe_size\ncmd=finalize\n",
            "cmd=put kvsname=job key=a value=e00\ncmd=barrier_in\ncmd=get kvsname=job key=a\ncmd=get key=b\n",
            "cmd=abort exitcode=101 message=6e6f\n",
        ];
        assert!(converse(sessions[1].as_bytes()).0.contains("value=e00\ncmd=get_result rc=-1"));
        lamellae_core::fuzz::fuzz(&sessions, 5000, |requests| {
            let (answers, events) = converse(requests);
            assert!(answers.lines().all(|line| line.starts_with("cmd=") && PmiLine(line).get("rc").is_some()));
            assert!(answers.lines().count() <= requests.iter().filter(|&&byte| byte == b'\n').count());
            assert!(!events.iter().any(|event| matches!(event, Event::Failed(0, _))));
        });
    }

    #[test]
    fn a_line_over_the_limit_ends_the_conversation() {
        let line = |len| format!("cmd=put key=a value={}\ncmd=finalize\n", "0".repeat(len));
        assert_eq!(converse(line(PmiLine::MAX_LEN - 100).as_bytes()).0.lines().count(), 2);
        assert_eq!(converse(line(PmiLine::MAX_LEN).as_bytes()).0, "");
    }
}
