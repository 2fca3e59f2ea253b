//! The engine lock, on an engine that only holds tokens.

use std::cell::Cell;
use std::task::Poll;

use lamellae_core::backend::{Engine, EngineLock, Report};
use lamellae_core::{Completion, Error, Lane, Token};

#[derive(Default)]
struct Tokens {
    finished: Vec<(Token, Option<u64>)>,
    unfinished: Vec<Token>,
}

impl Engine for Tokens {
    type Request = Token;

    fn report(&mut self) -> Report<Token> {
        Report::new(&mut self.finished, false, 1 << Lane::Bulk as u8)
    }

    fn close(&mut self, error: Error) -> (Error, Vec<Token>) {
        (Error::PeerFailed { pe: 3, cause: error.to_string() }, std::mem::take(&mut self.unfinished))
    }
}

#[test]
fn only_a_fatal_error_closes_and_every_later_call_gets_its_cause() {
    let (lock, fetch, pending) = (EngineLock::new(Tokens::default()).unwrap(), Completion::new(), Completion::new());
    lock.lock().unfinished.push(pending.begin());
    let refusal = Err::<(), _>(Error::Unsupported("this".into()));
    assert_eq!(lock.with(|_| refusal.clone(), |_| panic!("nothing happened")), refusal);
    assert!(lock.check().is_ok() && lock.may_receive(Lane::Bulk) && !lock.may_receive(Lane::Control));

    let (ticket, notified) = (lock.sleeper.arm(), Cell::new(0));
    let notify = |error: Option<&Error>| {
        assert!(error.is_some() && lock.try_lock().is_some());
        notified.set(notified.get() + 1);
    };
    lock.lock().finished.push((fetch.begin(), Some(7)));
    let cause = lock.with(|_| Err::<(), _>(Error::Closed), notify).unwrap_err();
    assert!(matches!(cause, Error::PeerFailed { pe: 3, .. }));
    assert_eq!([fetch.status(), pending.status()], [Poll::Ready(Ok(7)), Poll::Ready(Err(cause.clone()))]);
    assert!(lock.sleeper.arm() != ticket && lock.may_receive(Lane::Control));
    assert_eq!(lock.with::<()>(|_| panic!("a closed engine was used"), notify), Err(cause));
    assert_eq!(notified.get(), 2);
}
