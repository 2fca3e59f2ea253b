//! Where the program made a call, for the errors and reports that name it.

use std::cell::Cell;
use std::panic::Location;

use crate::{Error, Result};

/// Where a call was made. Give a public function `#[track_caller]`, and that is in the program.
pub(crate) type Site = &'static Location<'static>;

thread_local! {
    static FOREIGN_CALL: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The call of a binding for another language that this thread is in.
pub(crate) fn foreign_call() -> Option<&'static str> {
    FOREIGN_CALL.get()
}

/// Runs `body` as the binding's `call`. Reports of mismatches, stalls and deadlocks then show that name, and no line of Rust.
#[cfg(feature = "raw")]
#[inline]
pub fn named<R>(call: &'static str, body: impl FnOnce() -> R) -> R {
    struct Restore<'a>(&'a Cell<Option<&'static str>>, Option<&'static str>);
    impl Drop for Restore<'_> {
        #[inline]
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    FOREIGN_CALL.with(|current| {
        let _restore = Restore(current, current.replace(Some(call)));
        body()
    })
}

/// Whether `site` would mean something to the program's author.
pub(crate) fn is_in_program(site: Site) -> bool {
    const SOURCES: &str = file!().split_at(file!().len() - "base/call_site.rs".len()).0;
    foreign_call().is_none() && !site.file().starts_with(SOURCES)
}

/// A public function's name, and where it was called.
#[derive(Clone, Copy)]
pub(crate) struct CallSite(pub(crate) &'static str, pub(crate) Site);

impl CallSite {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn new(call: &'static str) -> Self {
        Self(call, Location::caller())
    }

    /// Names this call in an index error that names none of the program's yet.
    #[cold]
    pub(crate) fn blame(self, mut error: Error) -> Error {
        if let Error::OutOfBounds { call: call @ None, .. } = &mut error {
            *call = is_in_program(self.1).then_some((self.0, self.1));
        }
        error
    }

    #[inline(always)]
    pub(crate) fn check<T>(self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.blame(error))
    }
}
