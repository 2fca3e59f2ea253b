//! Graph capture: which calls conflict with it. No graph is built.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread::ThreadId;

use crate::{CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, INVALID_VALUE, Outcome, require};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    pub(crate) static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

struct Capture {
    mode: u32,
    thread: ThreadId,
    spoiled: bool,
}

/// The captures that are under way, by stream.
#[derive(Default)]
pub(crate) struct Captures(BTreeMap<u64, Capture>);

impl Captures {
    pub(crate) fn begin(&mut self, stream: u64, mode: u32) -> Outcome {
        let capture = Capture { mode, thread: std::thread::current().id(), spoiled: false };
        require(mode <= RELAXED && self.0.insert(stream, capture).is_none(), INVALID_VALUE)
    }

    pub(crate) fn end(&mut self, stream: u64) -> Outcome {
        require(!self.0.remove(&stream).ok_or(INVALID_VALUE)?.spoiled, CAPTURE_INVALIDATED)
    }

    pub(crate) fn has(&self, stream: u64) -> bool {
        self.0.contains_key(&stream)
    }

    /// Fails with `code` if `stream` is capturing.
    pub(crate) fn forbid_on(&mut self, stream: u64, code: u32) -> Outcome {
        require(self.0.get_mut(&stream).map(|capture| capture.spoiled = true).is_none(), code)
    }

    /// Fails if this thread's mode forbids the calls that the manuals call potentially unsafe.
    pub(crate) fn forbid_unsafe_call(&mut self) -> Outcome {
        let (mine, mut outcome) = (MODE.get(), Ok(()));
        for capture in self.0.values_mut().filter(|capture| mine != RELAXED && capture.mode != RELAXED) {
            if capture.thread == std::thread::current().id() || (mine, capture.mode) == (GLOBAL, GLOBAL) {
                (capture.spoiled, outcome) = (true, Err(CAPTURE_UNSUPPORTED));
            }
        }
        outcome
    }
}
