//! Delivery completion for a provider that lacks it.
//!
//! Under `verbs` a write completes when the target's card has acknowledged it, which may be before it is in memory.
//! `ofi_rxm` accepts `FI_DELIVERY_COMPLETE` and adds nothing. A read on the same connection cannot pass the write, so a
//! put counts as visible once a later read from its PE has completed. The puts that start during one read share the next.

use std::collections::BTreeMap;

use lamellae_core::Pe;

use crate::request::Request;

/// The puts that are not yet known to be visible, by target.
#[derive(Default)]
pub(crate) struct Flushes {
    /// No read has started since these did.
    waiting: BTreeMap<Pe, Vec<Request>>,
    /// The read that follows these is in flight.
    covered: BTreeMap<Pe, Vec<Request>>,
}

impl Flushes {
    pub(crate) fn note_put(&mut self, pe: Pe, request: Request) {
        self.waiting.entry(pe).or_default().push(request);
    }

    /// The first PE, at or after `from`, to which a read should start now.
    pub(crate) fn due(&self, from: Pe) -> Option<Pe> {
        self.waiting.range(from..).map(|(&pe, _)| pe).find(|pe| !self.covered.contains_key(pe))
    }

    pub(crate) fn read_started(&mut self, pe: Pe) {
        self.covered.extend(self.waiting.remove_entry(&pe));
    }

    /// Returns the puts that are now visible.
    pub(crate) fn read_completed(&mut self, pe: Pe) -> Vec<Request> {
        self.covered.remove(&pe).unwrap_or_default()
    }

    pub(crate) fn into_requests(self) -> impl Iterator<Item = Request> {
        self.waiting.into_values().chain(self.covered.into_values()).flatten()
    }
}
