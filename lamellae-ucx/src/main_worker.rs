//! The PE's main worker. Peers know only its address, so it carries every message and serves every incoming operation.

use lamellae_core::backend::wire::{self, Frame};
use lamellae_core::backend::{self, Report};
use lamellae_core::{Error, Lane, Lifeline, Pe, Result, Token};

use crate::engine::Engine;
use crate::ffi::*;
use crate::segments::Segments;
use crate::worker::MESSAGE;

/// The worker is dropped before the memory that it may use.
pub(crate) struct MainWorker {
    pub(crate) engine: Engine,
    pub(crate) segments: Segments,
    pub(crate) detector: Lifeline,
    /// Every PE has finished its work, so a lost connection is only a peer that left first.
    pub(crate) leaving: bool,
}

// SAFETY: the segments share their `Rc` only with the engine, and move with it.
unsafe impl Send for MainWorker {}

impl backend::Engine for MainWorker {
    type Request = Token;

    #[inline]
    fn report(&mut self) -> Report<Token> {
        let lanes = self.engine.worker.events.borrow().queues.waiting_lanes();
        self.engine.report(lanes)
    }

    fn close(&mut self, error: Error) -> (Error, Vec<Token>) {
        let cause = self.detector.cut(error);
        (if self.leaving { Error::Closed } else { cause }, self.engine.close(self.is_orderly()))
    }
}

impl MainWorker {
    /// Whether no peer can be connecting to this PE any more.
    pub(crate) fn is_orderly(&self) -> bool {
        self.leaving || self.engine.worker.events.borrow().pes == 1
    }

    /// Sends `parts`, which add up to `len` bytes and fit in a message.
    pub(crate) fn send(&mut self, pe: Pe, lane: Lane, parts: &[&[u8]], len: usize) -> Result<bool> {
        let frame = self
            .engine
            .worker
            .events
            .borrow()
            .queues
            .frame_for(pe, lane, len)
            .filter(|_| self.engine.requests.has_room(pe));
        frame.map_or(Ok(false), |frame| self.send_frame(pe, frame, parts, len).map(|()| true))
    }

    fn send_frame(&mut self, pe: Pe, frame: Frame, parts: &[&[u8]], len: usize) -> Result<()> {
        let mut events = self.engine.worker.events.borrow_mut();
        events.queues.sent(pe, frame, len);
        if pe == self.engine.me {
            self.engine.wake = true;
            return events.queues.accept(pe, frame, parts);
        }
        let bytes = &mut self.engine.requests.next_buffers().bytes;
        bytes.clear();
        bytes.extend_from_slice(&[0; wire::HEADER]);
        parts.iter().for_each(|part| backend::append(bytes, part));
        wire::write_header(bytes, events.job_key, self.engine.me, frame);
        drop(events);
        let (endpoint, mut parameters) = (self.engine.peers.endpoint(pe)?, self.engine.worker.parameters());
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = UCP_AM_SEND_FLAG_EAGER;
        let (ucp, data, len) = (self.engine.worker.ucp, bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the slot keeps the bytes until the operation ends.
        let returned = unsafe { ucp.ucp_am_send_nbx(endpoint, MESSAGE, std::ptr::null(), 0, data, len, &parameters) };
        self.engine.track(returned, pe, None, None).map(drop)
    }

    pub(crate) fn receive(&mut self, lane: Lane) -> Result<Option<(Pe, Vec<u8>)>> {
        let mut events = self.engine.worker.events.borrow_mut();
        let (message, due) =
            (events.queues.take(lane), events.queues.has_credit().then(|| events.queues.take_credit()).flatten());
        drop(events);
        if let Some((pe, credit)) = due.filter(|_| !self.leaving) {
            self.send_frame(pe, credit, &[], 0)?;
        }
        Ok(message)
    }

    /// Returns whether anything happened.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<bool> {
        // This comes first, because UCX may abort the process when it replies to a PE that has died since it asked.
        self.detector.check()?;
        self.engine.poll()
    }

    /// Returns whether the descriptors will announce the next event.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // Bad news also ends the sleep, so this can wait for its usual time.
        self.detector.check()?;
        self.engine.arm()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lamellae_core::backend::MessageQueues;
    use lamellae_core::bootstrap::Threads;
    use lamellae_core::{Blocking, CommInfo, CommShutdown};

    use super::*;
    use crate::{Options, Ucx};

    /// Sends to PE 1 what a PE of another job would.
    fn send_from_another_job(main: &mut MainWorker) {
        let mut queues = MessageQueues::new(2, wire::MAX_LONG_MESSAGE);
        let mut change_jobs = |main: &MainWorker| {
            let mut events = main.engine.worker.events.borrow_mut();
            events.job_key ^= 1;
            std::mem::swap(&mut events.queues, &mut queues);
        };
        change_jobs(main);
        assert_eq!(main.send(1, Lane::Bulk, &[b"stray"], 5), Ok(true));
        change_jobs(main);
    }

    #[test]
    fn a_message_without_the_key_is_dropped_and_the_job_goes_on() {
        let (sender, receiver) = std::sync::mpsc::channel();
        for (bootstrap, sender) in Threads::group(2).into_iter().zip(std::iter::repeat(sender)) {
            std::thread::spawn(move || {
                let options = Options { settings: vec![("TLS".into(), "tcp,self".into())], ..Options::default() };
                let ucx = Ucx::open(&bootstrap, &options).unwrap();
                if ucx.my_pe() == 0 {
                    send_from_another_job(&mut ucx.shared.main.lock());
                }
                let link = Blocking::new(&ucx).unwrap();
                link.send(1 - ucx.my_pe(), Lane::Bulk, b"ours").unwrap();
                let (_, first) = link.receive(Lane::Bulk).unwrap();
                drop(link);
                let closed = ucx.shutdown();
                // Once the test has ended, UCX's exit handlers may free what this uses.
                drop(ucx);
                sender.send((first, closed)).unwrap();
            });
        }
        for _ in 0..2 {
            assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok((b"ours".to_vec(), Ok(()))));
        }
    }
}
