//! Errors that wait for the program to ask for them. If it never will, the job ends with them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Base, Tickets};
use crate::{Error, Result};

/// Copies of a PE's unread errors, which show those whose holders were forgotten.
#[derive(Default)]
pub(crate) struct UnreadErrors(Mutex<Tickets<Error>>);

pub(crate) struct Unread(Box<Inner>);

struct Inner {
    error: Error,
    /// `None` if the error only says that the job is ending.
    copy: Option<(Arc<Base>, u64)>,
}

impl Unread {
    #[cold]
    pub(crate) fn new(base: &Arc<Base>, error: Error) -> Self {
        let matters = !base.has_ended() && error != Error::Closed;
        let copy = matters.then(|| (base.clone(), base.unread.0.lock().issue(error.clone())));
        Self(Box::new(Inner { error, copy }))
    }

    #[cold]
    pub(crate) fn read(mut self) -> Error {
        self.0.copy.take().inspect(|(base, ticket)| drop(base.unread.0.lock().redeem(*ticket)));
        self.0.error.clone()
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        // A panic has more to say. If the program survives it, the end of the job finds the copy.
        if let Some((base, _)) = self.0.copy.take().filter(|(base, _)| !base.has_ended() && !std::thread::panicking()) {
            base.fail(self.0.error.clone());
        }
    }
}

impl Base {
    /// For the end of the job: fails it if an error is still unread.
    pub(crate) fn check_unread(&self) -> Result<()> {
        let first = self.unread.0.lock().values_mut().next().cloned();
        first.map_or(Ok(()), |error| Err(self.fail(error)))
    }
}
